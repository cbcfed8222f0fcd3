"""The inputs of a run: the user's files, or made-up ones."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker import Engine
from stoker.cli.console import note
from stoker.files.fitting import FRAME, Fitting, fitting_for
from stoker.files.tensors import read_inputs, with_shapes
from stoker.runtime import TensorInfo
from stoker.samples import made_up_inputs


def gather_inputs(
    engine: Engine, options: Sequence[str] | None, shapes: Mapping[str, Any], fitting: Fitting
) -> dict[str, Any]:
    ranges = {name: shape[1] for name, shape in shapes.items() if shape and isinstance(shape[0], tuple)}
    inputs: dict[str, Any] = {}
    if options or not engine.inputs:
        tensors, fitting = tensors_to_fill(engine, shapes), own_fitting(engine, fitting)
        for name, path in (named_file(engine, option) for option in options or ()):
            inputs |= read_inputs(path, tensors, fitting, name)
        return inputs
    inner = engine.header["picture"]["name"] if "frames" in engine.header else None
    inputs = made_up_inputs(
        engine, {name: x for name, x in {**shapes, **ranges}.items() if name == FRAME or name != inner}
    )
    listed = ", ".join(f"{name} {array.dtype.name}{list(array.shape)}" for name, array in inputs.items())
    note(f"No --input was given, so these inputs are made up, with sizes picked for any free axes: {listed}")
    return inputs


def tensors_to_fill(engine: Engine, shapes: Mapping[str, Any]) -> list[TensorInfo]:
    """A single `--shape` is also the size that pictures and raw bytes are fitted to."""
    return with_shapes(engine.inputs, {name: x for name, x in shapes.items() if not (x and isinstance(x[0], tuple))})


def own_fitting(engine: Engine, given: Fitting) -> Fitting:
    """What is left to do to a picture, if the engine takes frames."""
    if (frames := engine.header.get("frames")) and given != Fitting():
        built: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in frames["fitting"].items()}
        if given != Fitting(**built):
            note("The options for pictures have no effect on this engine: it has its own built in.")
    return fitting_for(engine.header, given)


def input_files(options: Sequence[str] | None) -> Iterator[str]:
    """What each `--input` may name. Before there is an engine, it is not known which equals sign ends the name."""
    for option in options or ():
        parts = option.split("=")
        yield from (os.path.expanduser("=".join(parts[start:])) for start in range(len(parts)))


def named_file(engine: Engine, option: str) -> tuple[str | None, Path]:
    """Both a name and a path may hold an equals sign."""
    for name in sorted((tensor.name for tensor in engine.inputs), key=len, reverse=True):
        if option.startswith(f"{name}="):
            return name, Path(option.removeprefix(f"{name}=")).expanduser()
    name, sign, path = option.partition("=")
    if sign and not Path(option).exists():
        return name, Path(path).expanduser()
    return None, Path(option).expanduser()
