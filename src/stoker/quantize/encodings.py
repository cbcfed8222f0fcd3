"""How an activation and the weights that multiply it become bytes."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.ir.dtypes import FLOAT16, FLOAT32, INT8, Array, DType, dtype_named
from stoker.ir.low_precision import FLOAT8
from stoker.quantize.layers import QuantizedLayer
from stoker.quantize.statistics import Channels

_STEPS = 255
_WEIGHT_LIMIT, _FLOAT8_LIMIT = 127, 448
_STRENGTHS = (0.0, 0.25, 0.5, 0.75)
_MOST_GAIN = 1 << 10


@dataclass(frozen=True, eq=False)
class Encoding:
    """`byte = round(x * gain / step) + zero_point`, with a `gain` for each channel along `axis`.

    The layers that read the bytes undo the gain in their weights, so that it costs nothing there.
    """

    step: float
    zero_point: int
    dtype: DType
    axis: int = 0
    gain: Array | None = None

    def along_axis(self, vector: Array, rank: int) -> Array:
        return vector.reshape(-1, *[1] * (rank - 1 - self.axis))

    def decode(self, codes: Array) -> Array:
        x = (codes.astype(FLOAT32) - self.zero_point) * np.float32(self.step)
        return np.asarray(x if self.gain is None else x / self.along_axis(self.gain, x.ndim))

    def bounds(self, shape: Sequence[int]) -> tuple[Array, Array]:
        """The least and the greatest number that each element of a tensor can be."""
        low, high = (-_FLOAT8_LIMIT, _FLOAT8_LIMIT) if self.dtype == FLOAT8 else (0, _STEPS)
        return self.decode(np.full(shape, low)), self.decode(np.full(shape, high))

    def to_json(self) -> dict[str, Any]:
        """For an engine's header. Gains are FP16 numbers, so that they take little room there."""
        packed = {} if self.gain is None else {"gain": base64.b64encode(self.gain.astype("<f2").tobytes()).decode()}
        return {"step": self.step, "zero_point": self.zero_point, "dtype": self.dtype.name, "axis": self.axis, **packed}

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> Encoding:
        gain = np.frombuffer(base64.b64decode(entry["gain"]), "<f2").astype(FLOAT32) if "gain" in entry else None
        return Encoding(entry["step"], entry["zero_point"], dtype_named(entry["dtype"]), entry["axis"], gain)


def encoding_of_range(low: float, high: float, dtype: DType, axis: int = 0, gain: Array | None = None) -> Encoding:
    """The encoding that covers a range, with zero exact. A symmetric range gets the middle byte as its zero."""
    low, high = min(low, 0), max(high, 0)
    is_symmetric = low == -high
    # FP8 loses nothing by leaving a binade free for what the samples did not show.
    exact = max(-low, high) * 2 / _FLOAT8_LIMIT if dtype == FLOAT8 else (high - low) / (_STEPS - is_symmetric)
    step = float(np.float32(exact)) if exact > 1e-30 else 1.0
    return Encoding(step, 0 if dtype == FLOAT8 else 128 if is_symmetric else round(-low / step), dtype, axis, gain)


def _by_group(vector: Array, blocks: Array) -> Array:
    return vector.reshape(len(blocks), 1, -1, 1)


class _Weights:
    """What the estimate of error needs from a layer's weights."""

    def __init__(self, layer: QuantizedLayer) -> None:
        blocks = layer.blocks
        self.taps = blocks.shape[3]
        self.peaks = np.abs(blocks).max(3, keepdims=True)
        self.energy = np.einsum("goit,goit->gi", blocks, blocks).reshape(-1).astype(np.float64)

    def noise(self, encoding: Encoding, channels: Channels) -> float:
        """The variance that rounding both operands adds to the outputs, as a share of their own."""
        gain = np.ones_like(self.energy) if encoding.gain is None else encoding.gain
        of_activations = encoding.step**2 * np.sum(self.energy / gain**2)
        steps = (self.peaks / _by_group(gain, self.peaks).astype(FLOAT32)).max((2, 3)) / _WEIGHT_LIMIT
        spread = (channels.variance * gain**2).reshape(len(steps), -1).sum(1) * self.taps
        of_weights = np.sum((steps.astype(np.float64) ** 2).sum(1) * spread)
        return float((of_activations + of_weights) / 12 / max(np.sum(channels.variance * self.energy), 1e-30))


def best_encoding(
    layers: Sequence[QuantizedLayer], channels: Channels, threshold: float, dtype: DType
) -> tuple[Encoding, float]:
    """The encoding with the least estimated noise for the layers that share an activation, and that noise.

    Smoothing gives each channel a gain, which moves the range of outlying channels from the activation to the weights.
    """
    weights = [_Weights(layer) for layer in layers]
    low, high = (np.clip(bound, -threshold, threshold).astype(np.float64) for bound in (channels.low, channels.high))
    candidates = [encoding_of_range(low.min(), high.max(), dtype)]
    reach = np.maximum(high, -low)
    norms = np.sqrt(sum(part.energy for part in weights))
    if dtype != FLOAT8 and reach.any() and np.any(norms):
        # A channel that was quiet in the samples may not stay so.
        reach, norms = np.maximum(reach, np.median(reach[reach > 0])), np.maximum(norms, 0.1 * np.mean(norms))
        for strength in _STRENGTHS:
            gain = norms ** (1 - strength) / reach**strength
            gain = np.clip(gain / np.median(gain), 1 / _MOST_GAIN, _MOST_GAIN).astype(FLOAT16).astype(FLOAT32)
            bounds = float((low * gain).min()), float((high * gain).max())
            candidates.append(encoding_of_range(*bounds, dtype, channels.axis, gain))
    noises = [sum(part.noise(candidate, channels) for part in weights) for candidate in candidates]
    best = min(range(len(noises)), key=noises.__getitem__)
    return candidates[best], noises[best] if math.isfinite(noises[best]) else math.inf


@dataclass(frozen=True)
class QuantizedWeights:
    codes: Array
    steps: Array
    correction: Array
    """What to add to each output, for the mean effect of rounding the weights."""


def quantize_weights(
    layer: QuantizedLayer, encoding: Encoding, channels: Channels | None, *, in_pairs: bool
) -> QuantizedWeights:
    """Symmetric bytes with a step for each output channel.

    With `in_pairs` the sum of two neighbouring inputs' weights fits a byte too. That costs about a third of a bit,
    and lets AVX2's fastest product of bytes be used with no risk that it saturates.
    """
    blocks = layer.blocks
    gain = _by_group(np.ones(layer.channels, FLOAT32) if encoding.gain is None else encoding.gain, blocks)
    smoothed = blocks / gain
    peaks = np.abs(smoothed).max((2, 3), keepdims=True)
    is_float = encoding.dtype == FLOAT8
    if in_pairs and not is_float:
        sums = np.abs(smoothed[:, :, :-1:2] + smoothed[:, :, 1::2])
        peaks = np.maximum(peaks, sums.max((2, 3), keepdims=True, initial=0))
    steps = np.where(peaks > 1e-30, peaks / (_FLOAT8_LIMIT if is_float else _WEIGHT_LIMIT), 1).astype(FLOAT32)
    codes = (smoothed / steps).astype(FLOAT8) if is_float else np.rint(smoothed / steps).astype(INT8)
    means = np.zeros(layer.channels, FLOAT32) if channels is None else channels.mean.astype(FLOAT32)
    errors = blocks - codes.astype(FLOAT32) * steps * gain
    correction = np.einsum("goit,gi->go", errors, means.reshape(len(blocks), -1))
    return QuantizedWeights(layer.from_blocks(codes), steps.reshape(-1), correction.reshape(-1))
