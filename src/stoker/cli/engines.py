"""Getting the engine that a command works on."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import stoker
from stoker.cli.console import note
from stoker.runtime.engine_file import MAGIC

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def is_engine(source: str) -> bool:
    try:
        with open(source, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return Path(source).suffix.lower() in _ENGINE_SUFFIXES


def files_of(*sources: str | None) -> Iterator[Path]:
    """The files that models or engines are read from."""
    for source in filter(None, sources):
        if os.path.isfile(source) and is_engine(source):
            yield Path(source)
        else:
            from stoker.onnx.reading import model_files  # An engine runs without the compiler's packages.

            yield from model_files(source)


def target_of(engine: stoker.Engine) -> dict[str, Any]:
    """The header's description of the target that runs here."""
    targets: list[dict[str, Any]] = engine.header["targets"]
    return next(target for target in targets if target["layers"] is engine.layers)


def build_engine(model: str, **options: Any) -> stoker.Engine:
    start = time.perf_counter()
    engine = stoker.build(model, **options)
    targets = ", ".join(f"{target['device']} ({target['architecture']})" for target in engine.header["targets"])
    note(f"Built {len(engine.layers)} layers for {targets} in {time.perf_counter() - start:.1f} s.")
    return engine


def _check_built_in(engine: stoker.Engine, options: Mapping[str, Any]) -> None:
    """An engine's frames and boxes are fixed. Passing over other wishes would give results that were not asked for."""
    detect = engine.header.get("detect", {})
    built = {
        **detect,
        "frames": engine.header.get("frames", {}).get("format"),
        "detect": bool(detect),
        "head": detect.get("head", {}).get("name"),
        "box_format": detect.get("head", {}).get("box_format"),
    }
    for name in (
        "frames",
        "detect",
        "head",
        "box_format",
        "score_threshold",
        "iou_threshold",
        "max_boxes",
        "class_agnostic",
    ):
        if options.get(name) is not None and options[name] is not False and options[name] != built.get(name):
            own = f"with {built[name]}" if built.get(name) else "without it"
            raise stoker.OptionError(
                f"--{name.replace('_', '-')} is built into an engine, and this one was built {own}.\n"
                "  Leave it out, or build the model again with it."
            )


def open_engine(source: str, *, device: str, threads: int | None, precision: str, **options: Any) -> stoker.Engine:
    """Load an engine, or build one from a model."""
    if not is_engine(source):
        return build_engine(source, device=device, threads=threads, precision=precision, **options)
    engine = stoker.load(source, device=device, threads=threads)
    _check_built_in(engine, options)
    for notice in engine.header.get("notices", ()):
        note(notice)
    if precision not in ("fp32", engine.header["precision"]):
        note(f"--precision has no effect on an engine: this one was built in {engine.header['precision']}.")
    return engine
