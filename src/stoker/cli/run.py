"""`stoker run`: run a model or an engine, and print its outputs and latency."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from stoker import Engine
from stoker.cli import options
from stoker.cli.console import say, say_json
from stoker.cli.engines import files_of, open_engine
from stoker.cli.groups import builds
from stoker.cli.inputs import gather_inputs, input_files
from stoker.cli.saving import check_writable, save_arrays
from stoker.files.fitting import Fitting

_SHOWN_VALUES = 6
_TIMED_SECONDS, _MOST_RUNS = 1.0, 1000


@builds
def run(
    source: options.ModelOrEngine,
    fitting: Fitting,
    settings: dict[str, Any],
    inputs: options.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Run a model or an engine, and print its outputs in brief and its latency.

    Example: stoker run model.onnx --input photo.jpg --output results.npz
    """
    check_writable([("--output", output)], chain(files_of(source), input_files(inputs)), settings)
    shapes = settings["shapes"]
    engine = open_engine(source, **settings)
    feed = gather_inputs(engine, inputs, shapes, fitting)
    results = engine.run(feed)
    if output is not None:
        save_arrays(output, results)
    outputs = [_summary(name, array) for name, array in results.items()]
    times = _milliseconds(engine, feed)
    latency = {"median_ms": statistics.median(times), "min_ms": min(times), "runs": len(times)}
    if as_json:
        given = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in feed.items()]
        say_json(
            {"device": engine.device, "inputs": given, "made_up": not inputs, "outputs": outputs, "latency": latency}
        )
        return
    for summary in outputs:
        _say_output(summary)
    where = "the GPU, copies included" if engine.device == "cuda" else f"the CPU, {engine.threads} thread(s)"
    say(f"Latency: {latency['median_ms']:.3f} ms (median of {len(times)} runs on {where}; best {min(times):.3f} ms)")


def _milliseconds(engine: Engine, feed: Mapping[str, Any]) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + _TIMED_SECONDS
    while not times or (len(times) < _MOST_RUNS and time.perf_counter() < deadline):
        start = time.perf_counter()
        engine.run(feed)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _summary(name: str, array: Any) -> dict[str, Any]:
    numbers = array.reshape(-1) if array.dtype.kind in "iub" else array.astype(np.float64).reshape(-1)
    finite = numbers[np.isfinite(numbers)]
    first = [x if math.isfinite(x) else str(x) for x in numbers[:_SHOWN_VALUES].tolist()]
    summary = {"name": name, "dtype": array.dtype.name, "shape": array.shape, "first": first}
    summary["not_finite"] = numbers.size - finite.size
    if finite.size:
        summary |= {"min": finite.min().item(), "max": finite.max().item(), "mean": float((finite / finite.size).sum())}
    return summary


def _say_output(output: Mapping[str, Any]) -> None:
    def brief(number: Any) -> str:
        return f"{number:.5g}" if isinstance(number, float) else str(number)

    facts = [f"{key} {brief(output[key])}" for key in ("min", "max", "mean") if key in output]
    facts += [f"{output['not_finite']} NaN or infinite"] if output["not_finite"] else []
    say(f"{output['name']}: {output['dtype']}{list(output['shape'])}  {', '.join(facts)}".rstrip())
    more = ", ..." if math.prod(output["shape"]) > _SHOWN_VALUES else ""
    say(f"  [{', '.join(map(brief, output['first']))}{more}]")
