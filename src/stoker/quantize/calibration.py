"""Runs samples through a float32 engine of the model, and keeps statistics of its tensors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx_ir

from stoker.errors import ModelError
from stoker.ir.dtypes import FLOAT32, FLOATS, Array
from stoker.quantize.layers import QuantizedLayer
from stoker.quantize.nesting import tapped
from stoker.quantize.samples import Samples, read_samples
from stoker.quantize.statistics import PERCENTILE, Channels, Histogram, SamplePeaks
from stoker.runtime import Engine, InputError, RunError
from stoker.runtime.context import Pause

Builder: TypeAlias = Callable[[onnx_ir.Model], Engine]
"""Gives a float32 engine that runs on this machine."""

_log = logging.getLogger("stoker")
_LARGEST = float(np.finfo(FLOAT32).max)
_OUT_OF_SCALE = 16
"""A sample so many times as large as the others takes four of their eight bits."""


@dataclass
class Calibration:
    histograms: dict[str, Histogram] = field(default_factory=dict)
    channels: dict[tuple[str, int], Channels] = field(default_factory=dict)
    """By tensor and axis."""
    peaks: dict[str, float] = field(default_factory=dict)
    """The largest magnitude of each float tensor that the engine stored."""
    count: int = 0

    def ranges(self, method: str, percentile: float = PERCENTILE) -> dict[str, float]:
        return {name: histogram.threshold(method, percentile) for name, histogram in self.histograms.items()}

    def note_peaks(self, pause: Pause) -> None:
        for name, array in pause.read().items():
            if array.dtype in FLOATS and array.size:
                peak = max(float(array.max()), -float(array.min()))
                self.peaks[name] = max(self.peaks.get(name, 0), peak if peak <= _LARGEST else _LARGEST)


def measure(
    model: onnx_ir.Model,
    samples: Samples,
    build: Builder,
    *,
    tensors: Iterable[str] = (),
    layers: Iterable[QuantizedLayer] = (),
) -> Calibration:
    """Stream the samples once. Each of `tensors` gets a histogram, and each layer's input its channels' statistics.

    A tensor in a branch that no sample takes gets neither.
    """
    found, histograms = Calibration(), {name: Histogram() for name in tensors}
    channels: dict[str, dict[int, Channels]] = {name: {} for name in histograms}
    for layer in layers:
        channels.setdefault(layer.activation, {})[layer.channel_axis] = Channels(layer.channel_axis, layer.channels)

    def note(name: str, array: Array) -> None:
        is_finite = np.isfinite(array)
        if channels[name] and not is_finite.all():
            raise ModelError(
                f"on {label} the tensor '{name}' holds NaN or an infinite value, even in float32.\n"
                "  Remove the sample, or check its preprocessing."
            )
        for axis, each in channels[name].items():
            found.channels.setdefault((name, axis), each).add(array)
        if name in histograms:
            found.histograms.setdefault(name, histograms[name]).add(array if is_finite.all() else array[is_finite])

    with tapped(model, channels, note) as giving:
        engine = build(giving)
        scales = {each.name: SamplePeaks() for each in engine.inputs if each.dtype in FLOATS and channels}
        for label, sample in read_samples(samples, engine.inputs):
            try:
                arrays = {**sample, **engine.run(sample, observer=found.note_peaks)}
            except (InputError, RunError) as error:
                raise type(error)(f"{label} does not fit the model: {error}") from None
            found.count += 1
            for name in filter(arrays.__contains__, channels):
                note(name, arrays[name])
            for name in scales.keys() & sample.keys():
                scales[name].add(sample[name], label)
    _warn_of_scales(scales)
    return found


def _warn_of_scales(scales: Mapping[str, SamplePeaks]) -> None:
    for name, peaks in scales.items():
        if peaks.greatest > _OUT_OF_SCALE * peaks.usual:
            _log.warning(
                "In %s the input '%s' reaches %.3g, and in half of the samples or more it stays within %.3g. Ranges "
                "that cover both can make the engine's answers wrong for the smaller ones. Check that sample's "
                'preprocessing, or use precision="auto", which measures the error.',
                *(peaks.label, name, peaks.greatest, peaks.usual),
            )
