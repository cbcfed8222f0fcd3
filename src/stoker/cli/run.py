"""`stoker run`: run a model or an engine, and show its results and latency."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker import Engine, OptionError
from stoker.cli import options
from stoker.cli.console import note, say, say_json
from stoker.cli.engines import files_of, open_engine
from stoker.cli.groups import builds
from stoker.cli.inputs import gather_inputs, input_files, named_file, own_fitting, tensors_to_fill
from stoker.cli.results import interpret, say_found, say_summary, summary
from stoker.cli.saving import check_writable, save_arrays
from stoker.files.fitting import Fitting
from stoker.files.labels import read_labels
from stoker.files.tensors import PICTURE_SUFFIXES, files_of_samples, is_picture

_TIMED_SECONDS, _MOST_RUNS = 1.0, 1000
_OUTPUT_HELP = "A .npz of the outputs, the picture with its results drawn, JSON Lines (.jsonl), or a drawn video."


@builds
def run(
    source: options.ModelOrEngine,
    fitting: Fitting,
    settings: dict[str, Any],
    inputs: options.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)] = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Run a model or an engine, and show its results and latency. --input may also be a folder or a video.

    Example: stoker run yolo.onnx --frames rgb --letterbox --detect --input photo.jpg --output seen.jpg
    """
    from stoker.cli import shots, streams  # Pillow is slow to import, and other commands need none.
    from stoker.files.drawing import save_picture

    suffix, shapes = output.suffix.lower() if output else "", settings["shapes"]
    _check_files(source, inputs, output, settings)
    engine = open_engine(source, **settings)
    labels = read_labels(settings["labels"]) if settings["labels"] else engine.labels
    files = {option: named_file(engine, option) for option in inputs or ()}
    moving = [option for option, (_, path) in files.items() if _is_stream(path)]
    if len(moving) > 1:
        raise OptionError("only one --input can be a folder or a video. Give the others one file each.")
    shot, feed = shots.Shot("", {}), {}
    if main := next(iter(moving or [option for option, (_, path) in files.items() if is_picture(path)]), None):
        name, path = files.pop(main)
        feed = gather_inputs(engine, list(files), shapes, fitting) if files else {}
        draws = output is not None and suffix not in (*streams.LINES, ".npz")
        feeder = shots.Feeder(tensors_to_fill(engine, shapes), name, own_fitting(engine, fitting), draws)
        if moving:

            def infer(each: shots.Shot) -> dict[str, Any]:
                arrays = engine.run({**feed, **each.inputs})
                return interpret(engine, labels, arrays, each.placed) or {"outputs": _summaries(arrays)}

            streams.run_stream(path, feeder, infer, output, as_json)
            return
        shot = feeder.from_file(path, {"file": str(path)})
        feed = {**shot.inputs, **feed}
    else:
        feed = gather_inputs(engine, inputs, shapes, fitting)
    results = engine.run(feed)
    found, outputs = interpret(engine, labels, results, shot.placed), _summaries(results)
    if output is not None and suffix in PICTURE_SUFFIXES:
        save_picture(output, streams.drawn_shot(shot, found))
        note(f"Wrote {output}.")
    elif output is not None and suffix in streams.LINES:
        streams.save_lines(output, [(shot, found or {"outputs": outputs})])
        note(f"Wrote {output}.")
    elif output is not None:
        save_arrays(output, results)
    times = _milliseconds(engine, feed)
    latency = {"median_ms": statistics.median(times), "min_ms": min(times), "runs": len(times)}
    if as_json:
        given = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in feed.items()]
        facts = {"device": engine.device, "inputs": given, "made_up": not inputs}
        say_json({**facts, **found, "outputs": outputs, "latency": latency})
        return
    for each in () if "detections" in found else outputs:
        say_summary(each)
    say_found(found)
    where = "the GPU, copies included" if engine.device == "cuda" else f"the CPU, {engine.threads} thread(s)"
    say(f"Latency: {latency['median_ms']:.3f} ms (median of {len(times)} runs on {where}; best {min(times):.3f} ms)")


def _is_stream(path: Path) -> bool:
    from stoker.files.video import VIDEO_SUFFIXES

    return path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES


def _check_files(source: str, inputs: list[str] | None, output: Path | None, settings: Mapping[str, Any]) -> None:
    """Refuse before the build what cannot be done after it."""
    from stoker.cli.streams import LINES, check_output
    from stoker.files.video import VIDEO_SUFFIXES, WRITTEN_FORMATS, require_pyav

    paths, suffix = [Path(path) for path in input_files(inputs) if path], output.suffix.lower() if output else ""
    if any(map(_is_stream, paths)):
        check_output(output)
        output = output if suffix in (*LINES, *WRITTEN_FORMATS) else None
    elif suffix in VIDEO_SUFFIXES:
        raise OptionError(f"'{output}' would be a video, which needs a folder or a video as --input.")
    read = chain(files_of(source), *map(files_of_samples, paths))
    check_writable([("--output", output)], read, settings)
    if suffix in WRITTEN_FORMATS or any(path.suffix.lower() in VIDEO_SUFFIXES and path.is_file() for path in paths):
        require_pyav()


def _summaries(arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [summary(name, array) for name, array in arrays.items()]


def _milliseconds(engine: Engine, feed: Mapping[str, Any]) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + _TIMED_SECONDS
    while not times or (len(times) < _MOST_RUNS and time.perf_counter() < deadline):
        start = time.perf_counter()
        engine.run(feed)
        times.append((time.perf_counter() - start) * 1e3)
    return times
