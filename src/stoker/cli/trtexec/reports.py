"""The lines that scripts search for, and the JSON files."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import stoker.tensorrt as trt
from stoker.cli.trtexec import files, log
from stoker.cli.trtexec.arguments import Options
from stoker.cli.trtexec.bindings import Array, Bindings, read_raw, spelled
from stoker.cli.trtexec.timing import Query, Trace
from stoker.cli.trtexec.values import TYPES, check_names, lookup
from stoker.files.overwriting import check_outputs
from stoker.runtime import RunError
from stoker.runtime.engine_file import save_atomically
from stoker.runtime.tensorrt.dtypes import from_numpy_dtype

_MOST_AVERAGES = 400
_SUMMARY = {
    "Latency": "latency",
    "Enqueue Time": "enqueue",
    "H2D Latency": "h2d",
    "GPU Compute Time": "compute",
    "D2H Latency": "d2h",
}


def percentile(ordered: Sequence[float], percent: float) -> float:
    beyond = math.floor((100 - percent) * len(ordered) / 100)
    return ordered[max(len(ordered) - 1 - beyond, 0)]


def _statistics(times: Sequence[float], percents: Sequence[float]) -> str:
    ordered = sorted(times)
    figures = [("min", ordered[0]), ("max", ordered[-1])]
    figures += [("mean", statistics.fmean(ordered)), ("median", statistics.median(ordered))]
    figures += [(f"percentile({percent:g}%)", percentile(ordered, percent)) for percent in percents]
    return ", ".join(f"{name} = {value:g} ms" for name, value in figures)


def _average(group: Sequence[Query]) -> str:
    compute, latency, enqueue = (
        statistics.fmean(getattr(query, name) for query in group) for name in ("compute", "latency", "enqueue")
    )
    return (
        f"Average on {len(group)} runs - GPU latency: {compute:g} ms - Host latency: {latency:g} ms "
        f"(enqueue {enqueue:g} ms)"
    )


def report_times(trace: Trace, options: Options) -> None:
    queries, size = trace.queries, options["avgRuns"]
    if not queries:
        raise RunError("No query was timed: the run was interrupted during its warm-up")
    seconds = (max(query.endD2hMs for query in queries) - queries[0].startH2dMs) / 1000
    log.info(f"Warmup completed {trace.warm_up_count} queries over {options['warmUp']:g} ms")
    log.info(f"Timing trace has {len(queries)} queries over {seconds:g} s")
    for line in ("", "=== Trace details ===", f"Trace averages of {size} runs:"):
        log.info(line)
    groups, half = len(queries) // size, _MOST_AVERAGES // 2
    for group in range(groups):
        if group < half or group >= groups - half:
            log.info(_average(queries[group * size : (group + 1) * size]))
        elif group == half:
            log.info(f"... Omitting {groups - _MOST_AVERAGES} lines")
    log.info()
    log.info("=== Performance summary ===")
    log.info(f"Throughput: {len(queries) / seconds if seconds else math.inf:g} qps")
    for label, name in _SUMMARY.items():
        log.info(f"{label}: {_statistics([getattr(query, name) for query in queries], options['percentile'])}")
    log.info(f"Total Host Walltime: {seconds:g} s")
    log.info(f"Total GPU Compute Time: {sum(query.compute for query in queries) / 1000:g} s")
    if options["exportTimes"]:
        files.write_json(options["exportTimes"], list(map(_record, queries)))


def _record(query: Query) -> dict[str, float]:
    spans = {"h2dMs": query.h2d, "computeMs": query.compute, "d2hMs": query.d2h, "latencyMs": query.latency}
    return query._asdict() | spans


class LayerTimes(trt.IProfiler):
    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        self.times[layer_name].append(ms)


def report_profile(times: Mapping[str, Sequence[float]], count: int, options: Options) -> None:
    totals = [sum(run) for run in zip(*times.values(), strict=False)] or [0.0]

    def row(name: str, runs: Sequence[float]) -> dict[str, Any]:
        share = 100 * sum(runs) / sum(totals) if sum(totals) else 0.0
        figures = sum(runs), statistics.fmean(runs), statistics.median(runs), share
        return {"name": name, **dict(zip(("timeMs", "averageMs", "medianMs", "percentage"), figures, strict=True))}

    rows = [row(name, runs) for name, runs in times.items()]
    files.write_json(options["exportProfile"], [{"count": count}, *rows])
    if options["dumpProfile"]:
        log.info()
        log.info(f"=== Profile ({count} iterations ) ===")
        log.info(f"{'Time(ms)':>11}{'Avg.(ms)':>13}{'Median(ms)':>13}{'Time(%)':>10}   Layer")
        for each in (*(each for each in rows if each["timeMs"]), row("Total", totals)):
            log.info("{timeMs:11.2f}{averageMs:13.4f}{medianMs:13.4f}{percentage:10.1f}   {name}".format(**each))


def report_engine(engine: trt.ICudaEngine, options: Options) -> None:
    inspector = engine.create_engine_inspector()
    if options["dumpLayerInfo"]:
        log.info("Layer Information:")
        log.info(inspector.get_engine_information(trt.LayerInformationFormat.ONELINE))
    if options["exportLayerInfo"]:
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        save_atomically(options["exportLayerInfo"], [text.encode(), b"\n"])
    for profile in range(engine.num_optimization_profiles if options["dumpOptimizationProfile"] else 0):
        for binding in (binding for binding in engine._description.bindings if binding.is_input):
            least, optimum, most = map(spelled, engine._description.input_range(binding, profile))
            log.info(f"Model input {binding.name} (profile {profile}): min={least}, opt={optimum}, max={most}")


def _numbers(array: Array) -> list[Any]:
    numbers: list[Any] = array.astype(np.float64 if array.dtype.kind in "fV" else np.int64).ravel().tolist()
    return numbers


def report_outputs(bindings: Bindings, options: Options) -> None:
    outputs = {name: bindings.tensor(name).read() for name in bindings.outputs}
    if options["dumpOutput"]:
        log.info("Output Tensors:")
        for name, array in outputs.items():
            log.info(f"{name}: ({spelled(array.shape)})")
            log.info(" ".join(f"{each:g}" if isinstance(each, float) else str(each) for each in _numbers(array)))
    if options["exportOutput"]:
        records = [{"name": name, "dimensions": spelled(x.shape), "values": _numbers(x)} for name, x in outputs.items()]
        files.write_json(options["exportOutput"], records)
    for name in (*bindings.inputs, *bindings.outputs) if options["dumpRawBindingsToFile"] else ():
        array, side = bindings.tensor(name).read(), "output" if name in outputs else "input"
        dtype = from_numpy_dtype(array.dtype)
        word = next((word for word, each in TYPES.items() if each is dtype), dtype.name.lower())
        parts = [name, side, *map(str, array.shape), word, "raw"]
        path = re.sub(r"[^A-Za-z0-9._,-]", "_", ".".join(parts))
        check_outputs([*files.outputs(options), ("--dumpRawBindingsToFile", path)], files.inputs(options))
        save_atomically(path, [array.tobytes()])
    _compare(outputs, options)


def _compare(outputs: Mapping[str, Array], options: Options) -> None:
    paths, algorithm, threshold = (options[f] for f in ("loadRefOutputs", "accuracyAlgorithm", "accuracyThreshold"))
    check_names(paths or {}, outputs, "output tensor")
    for name, array in outputs.items():
        if path := lookup(paths or {}, name):
            reference = read_raw(path, name, array.dtype, array.shape).astype(np.float64).ravel()
            loss = _loss(array.astype(np.float64).ravel(), reference, options) if array.size else 0
            log.info(f"Accuracy of {name}: {algorithm} = {loss:g}, with a threshold of {threshold:g}")
            if not loss <= threshold:
                raise RunError(f"Output {name} differs from '{path}' by more than --accuracyThreshold")


def _loss(actual: Array, reference: Array, options: Options) -> float:
    """l0 is the share of values out of tolerance; l1 and l2 are means, of the error and of its square."""
    error, norms = np.abs(actual - reference), np.linalg.norm(actual) * np.linalg.norm(reference)
    losses = {
        "l0": np.mean(~(error <= options["atol"] + options["rtol"] * np.abs(reference))),
        "l1": error.mean(),
        "l2": np.mean(error**2),
        "lInf": error.max(),
        "cos": 1 - actual @ reference / norms if norms else error.any(),
    }
    return float(losses[options["accuracyAlgorithm"]])
