"""What calibration keeps of a tensor. It takes the same memory however many samples have gone by."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from stoker.ir.dtypes import Array

_BINS = 2048
_LEVELS = 128
PERCENTILE = 99.999
_MOST_COUNTED = 1 << 19
"""Of a larger tensor, the histogram takes an even spread of about this many elements."""


class Histogram:
    """Counts of magnitudes other than zero. When one does not fit, neighbouring bins merge and the range doubles."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._limit = 0.0
        self._counts = np.zeros(_BINS)

    def add(self, array: Array) -> None:
        peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        if peak == 0:
            return
        self.peak, self._limit = max(self.peak, peak), self._limit or peak
        while self._limit < peak:
            self._counts = np.concatenate([self._counts.reshape(-1, 2).sum(1), np.zeros(_BINS // 2)])
            self._limit *= 2
        stride = array.size // _MOST_COUNTED + 1
        while math.gcd(stride, array.size) != 1:
            stride += 1  # Or else it would visit only some channels or columns.
        magnitudes = np.abs(array.reshape(-1)[::stride])
        bins = (magnitudes[magnitudes != 0] / self._limit * _BINS).astype(np.intp)
        self._counts += stride * np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)

    def threshold(self, method: str, percentile: float = PERCENTILE) -> float:
        """The magnitude at which to clip."""
        if method == "minmax" or not self._counts.any():
            return self.peak
        if method == "percentile":
            totals = np.cumsum(self._counts)
            end = int(np.searchsorted(totals, totals[-1] * percentile / 100)) + 1
        else:
            end = min(range(_BINS, _LEVELS - 1, -8), key=self._divergence)
        return min(self.peak, end * self._limit / _BINS)

    def error(self, threshold: float) -> float:
        """The relative L2 error of clipping at a magnitude and rounding to `_LEVELS` levels below it."""
        centres = (np.arange(_BINS) + 0.5) * self._limit / _BINS
        errors = np.where(centres > threshold, centres - threshold, np.minimum(centres, threshold / _LEVELS / 12**0.5))
        return math.sqrt(self._counts @ errors**2 / max(self._counts @ centres**2, 1e-300))

    def _divergence(self, end: int) -> float:
        """The information lost by clipping at a bin and keeping only `_LEVELS` levels below it."""
        kept = self._counts[:end]
        clipped = kept.copy()
        clipped[-1] += self._counts[end:].sum()
        # With hardly anything below the threshold both distributions are one spike, and would look alike.
        if kept.sum() < 0.99 * clipped.sum():
            return math.inf
        used = clipped > 0
        levels = (np.arange(end) * _LEVELS // end)[used]
        coarse = np.bincount(levels, kept[used])[levels] / np.bincount(levels)[levels]
        exact, coarse = clipped[used] / clipped.sum(), np.maximum(coarse / kept.sum(), 1e-12)
        return float(np.sum(exact * np.log(exact / coarse)))


class SamplePeaks:
    """The largest magnitude of each sample, counted by powers of two, and which sample has the largest of all."""

    def __init__(self) -> None:
        self.greatest, self.label = 0.0, ""
        self._exponents: Counter[int] = Counter()

    def add(self, array: Array, label: str) -> None:
        if peak := float(np.abs(array).max(initial=0, where=np.isfinite(array))):
            self._exponents[math.ceil(math.log2(peak))] += 1
            if peak > self.greatest:
                self.greatest, self.label = peak, label

    @property
    def usual(self) -> float:
        """A power of two that at least half of the samples stay within. Those that are all zeros do not count."""
        exponents = sorted(self._exponents)
        totals = np.cumsum([self._exponents[each] for each in exponents])
        return 2.0 ** exponents[np.searchsorted(totals, totals[-1] / 2)] if exponents else 0.0


class Channels:
    """The extremes and the first two moments of each channel, which lie along `axis`."""

    def __init__(self, axis: int, count: int) -> None:
        self.axis = axis
        self.low, self.high = np.zeros(count), np.zeros(count)
        self._sums, self._squares, self._rows = np.zeros(count), np.zeros(count), 0

    def add(self, array: Array) -> None:
        if array.size == 0:
            return
        axis = self.axis % array.ndim
        x = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
        low, high = x.min((0, 2)), x.max((0, 2))
        self.low, self.high = (np.minimum(self.low, low), np.maximum(self.high, high)) if self._rows else (low, high)
        self._sums += x.sum((0, 2), dtype=np.float64)
        self._squares += np.einsum("ijk,ijk->j", x, x)
        self._rows += x.shape[0] * x.shape[2]

    @property
    def mean(self) -> Array:
        return self._sums / max(self._rows, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(self._squares / max(self._rows, 1) - self.mean**2).clip(min=0)
