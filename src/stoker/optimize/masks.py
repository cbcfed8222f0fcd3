"""Constants that are really formulas of position: an exporter's folded ranges, and causal or windowed masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.ir import sizes
from stoker.ir.dtypes import ARITHMETIC, INT32, INT64, Array
from stoker.ir.sizes import Size


@dataclass(frozen=True)
class BandMatrix:
    """Matrices that hold `inside` where `low <= column - row <= high`, and `outside` elsewhere."""

    low: int
    high: int
    inside: Array
    outside: Array

    def holds(self, *index: Size) -> Size:
        distance = index[-1] - index[-2]
        return sizes.less_equal(self.low, distance) * sizes.less_equal(distance, self.high)


def as_band_matrix(array: Array | None) -> BandMatrix | None:
    if array is None or array.ndim < 2 or min(array.shape[-2:]) < 2 or not array.size or array.dtype not in ARITHMETIC:
        return None
    bits = array.view(f"u{array.itemsize}")
    corner = (0,) * (array.ndim - 2)
    first = bits[corner]
    diagonals = np.concatenate([first[:0:-1, 0], first[0]])
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(changes) not in (1, 2) or (len(changes) == 2 and diagonals[0] != diagonals[-1]):
        return None
    if not (bits == np.lib.stride_tricks.sliding_window_view(diagonals, first.shape[1])[::-1]).all():
        return None
    start, stop, *_ = *map(int, changes), len(diagonals)
    values, rows = diagonals.view(array.dtype), len(first)
    return BandMatrix(start - rows + 1, stop - rows, values[start, ...], values[0, ...])


def as_progression(array: Array | None, index: Sequence[Size]) -> Size | None:
    """The element at `index` of integers that count up or down along their one long axis."""
    if array is None or array.dtype not in (INT32, INT64) or array.size < 2 or array.size not in array.shape:
        return None
    flat = array.reshape(-1)
    start, step = int(flat[0]), int(flat[1]) - int(flat[0])
    is_count = abs(step) == 1 and abs(start) < 2**30 and bool((np.diff(flat) == step).all())
    return start + step * index[array.shape.index(array.size)] if is_count else None
