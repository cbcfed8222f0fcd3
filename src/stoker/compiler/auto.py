"""`precision="auto"`: the fastest mix of precisions whose error, on samples held out from calibration, is in budget."""

from __future__ import annotations

import dataclasses
import logging
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir

from stoker.compiler.options import BuildOptions
from stoker.compiler.pins import precision_pin
from stoker.compiler.quantization import Findings, examine
from stoker.errors import OptionError
from stoker.ir.dtypes import Array
from stoker.quantize.calibration import Builder
from stoker.quantize.insertion import Group
from stoker.quantize.samples import Sample, read_samples
from stoker.runtime import Engine, InputError, RunError
from stoker.runtime.comparison import channel_error
from stoker.vision.agreement import WIDEST_TIE, Agreement, agreement

DEFAULT_TOLERANCE = 0.1
"""The worst relative L2 error allowed on any output or channel. It keeps a cosine of 0.995."""

_HOLD_OUT_EVERY = 4
_MOST_HELD_OUT = 32
_MOST_BISECTIONS = 4
_TIMED_RUNS, _TIMED_SECONDS = 15, 1.0
_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Mix:
    """A precision, and the layers that take bytes within it."""

    precision: str
    findings: Findings

    @property
    def byte_layers(self) -> int:
        return sum(len(group.layers) for group in self.findings.groups)


def relative_error(outputs: Mapping[str, Array], reference: Mapping[str, Array]) -> float:
    """The largest relative L2 error of any output or channel; for integers, the share of elements that differ."""

    def of(got: Array, want: Array) -> float:
        if got.shape != want.shape:
            return 1.0
        if want.dtype.kind in "iub":
            return float(np.mean(got != want)) if want.size else 0.0
        return channel_error(got, want, by_norm=True)[0]

    return float(np.max([of(outputs[name], want) for name, want in reference.items()]))


def choose_mix(
    model: onnx_ir.Model,
    options: BuildOptions,
    *,
    floats: Sequence[str],
    build_reference: Builder,
    build_calibration: Builder,
    build_mix: Callable[[Mix, BuildOptions], Engine],
) -> tuple[Mix, dict[str, Any]]:
    """The mix, and a record of what was measured. `floats` are the floating precisions that the device has."""
    if options.calibration is None:
        raise OptionError(
            "precision 'auto' needs samples to judge accuracy on. Pass calibration= (--calibration FOLDER)."
        )
    if options.metric is not None and options.tolerance is None:
        raise OptionError("a metric needs a tolerance: the largest mean error that it may report.")
    reference = build_reference(model)
    held_out: list[tuple[Sample, dict[str, Array]]] = []
    samples = _holding_out(read_samples(options.calibration, reference.inputs), reference, held_out)
    findings = examine(model, dataclasses.replace(options, calibration=samples), build_calibration)
    for _ in samples:
        pass  # Ranges from a cache leave the samples unread.
    if not held_out:
        raise OptionError("precision 'auto' needs at least 2 samples: it judges on some that calibration did not see.")
    judge = _Judge(held_out, options, build_mix)
    pinned = [group for group in findings.groups if any(precision_pin(layer.node) for layer in group.layers)]
    free = sorted((group for group in findings.groups if group not in pinned), key=lambda group: group.noise)

    def mix(precision: str, groups: Sequence[Group]) -> Mix:
        return Mix(precision, dataclasses.replace(findings, groups=[*pinned, *groups]))

    # The noisiest layers are the first to go back to floating point.
    finalists, fits, fails, count = [], 0, len(free) + 1, len(free)
    for _ in range(1 + _MOST_BISECTIONS):
        if count in (fits, fails):
            break
        fits, fails = (count, fails) if judge.accepts(mix("int8", free[:count])) else (fits, count)
        count = (fits + fails) // 2
    if fits:
        finalists.append(mix("int8", free[:fits]))
    finalists.append(next((mix(p, []) for p in floats if p == "fp32" or judge.accepts(mix(p, []))), mix("fp32", [])))
    return judge.fastest(finalists), judge.record(findings.samples)


def _holding_out(
    samples: Iterable[tuple[str, Sample]], reference: Engine, held_out: list[tuple[Sample, dict[str, Array]]]
) -> Iterator[Sample]:
    for number, (label, sample) in enumerate(samples):
        try:
            outputs = reference.run(sample)
        except (InputError, RunError) as error:
            raise type(error)(f"{label} does not fit the model: {error}") from None
        if number % _HOLD_OUT_EVERY == 1 and len(held_out) < _MOST_HELD_OUT:
            held_out.append(({name: array.copy() for name, array in sample.items()}, outputs))
        else:
            yield sample


class _Judge:
    def __init__(
        self,
        held_out: Sequence[tuple[Sample, Mapping[str, Array]]],
        options: BuildOptions,
        build: Callable[[Mix, BuildOptions], Engine],
    ) -> None:
        self._held_out, self._options, self._build = held_out, options, build
        self._tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        self._trials: dict[tuple[str, int], dict[str, Any]] = {}
        self._chosen: dict[str, Any] = {}
        self._selection = options.detect.selection if options.detect and not options.metric else None
        if self._selection and not any(want["count"].any() for _, want in held_out):
            raise OptionError(
                "precision 'auto' judges a detector by its boxes, and it finds none in the held-out samples.\n"
                "  Give pictures of what it detects, and check the options for pictures, such as --mean and --std."
            )

    def accepts(self, mix: Mix) -> bool:
        """Accuracy does not depend on tuning, so this build does none."""
        trial = self._measure(mix, self._build(mix, dataclasses.replace(self._options, optimization_level=0)))
        return bool(trial["within_budget"])

    def fastest(self, finalists: Sequence[Mix]) -> Mix:
        trials = []
        for mix in finalists:
            engine = self._build(mix, self._options)
            trials.append(self._measure(mix, engine))
            trials[-1]["ms"] = 1e3 * _seconds(engine, self._held_out[0][0])
        best = min(range(len(trials)), key=lambda at: (not trials[at]["within_budget"], trials[at]["ms"]))
        self._chosen = trials[best]
        if not self._chosen["within_budget"]:
            _log.warning(
                "No precision keeps within the tolerance of %g; check the pins and the metric.", self._tolerance
            )
        return finalists[best]

    def record(self, calibrated: int) -> dict[str, Any]:
        own = "the share of boxes that are missed or new" if self._selection else "the worst relative L2 error"
        return {
            "metric": "the mean of the user's metric" if self._options.metric else own,
            "tolerance": self._tolerance,
            "calibration_samples": calibrated,
            "held_out_samples": len(self._held_out),
            "chosen": self._chosen,
            "trials": list(self._trials.values()),
        }

    def _measure(self, mix: Mix, engine: Engine) -> dict[str, Any]:
        metric = self._options.metric
        pairs = ((engine.run(sample), want) for sample, want in self._held_out)
        if self._selection:
            boxes = Agreement.total(agreement(*pair, self._selection.score_threshold, WIDEST_TIE) for pair in pairs)
            error, outcome, details = boxes.error, str(boxes), {"detections": boxes.to_json()}
        else:
            errors = [float((metric or relative_error)(*pair)) for pair in pairs]
            error = float(np.mean(errors) if metric else np.max(errors))
            outcome, details = f"error {error:.3g}", {}
        _log.info("%s with %d layer(s) in INT8: %s.", mix.precision, mix.byte_layers, outcome)
        trial = self._trials[mix.precision, mix.byte_layers] = {
            "precision": mix.precision,
            "int8_layers": mix.byte_layers,
            "error": error if np.isfinite(error) else None,
            "within_budget": error <= self._tolerance,
            **details,
        }
        return trial


def _seconds(engine: Engine, sample: Sample) -> float:
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS:
        start = time.perf_counter()
        engine.run(sample)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
