"""How far an output is from its reference: each channel on its own scale, and a detector's list in any order."""

from typing import Iterator, Optional, Tuple

import numpy as np

_TINY = 1e-30
_FLOAT32_NOISE = 1e-6
"""Of an output's largest magnitude. A channel that is smaller holds only what cancellation left."""
_LEEWAY = 2
"""The worst of many channels errs more than the whole does."""
_ODDS = 1000
"""Against a sound output's having a channel that looks smaller by chance than it is taken for."""
_TAIL_GAIN, _TAIL_FLOOR = 30, 1e-3
"""The relative error of a faint probability is the absolute error of its logit, which may be as large as this."""
_MOST_PICTURE_CHANNELS = 4
_MOST_FIELDS = 8


def _finite(array: np.ndarray) -> np.ndarray:
    wide = array.astype(np.float64)
    return np.where(np.isfinite(wide), wide, 0)


def peak(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.abs(_finite(array)).max()) if array.size else 0.0


def difference(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """In magnitude: zero where both hold the same infinity, and NaN where either is NaN."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    return np.asarray(np.abs(np.subtract(got, want, out=np.zeros_like(got), where=got != want)))


def norm_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(difference(got, want))) / max(float(np.linalg.norm(_finite(want))), _TINY)


def range_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(difference(got, want).max()) / max(peak(want), _TINY) if want.size else 0.0


def tied_share(tolerance: float) -> float:
    """How many of the choices that a model makes among near ties may fall the other way."""
    return tolerance if tolerance <= 1e-3 else min(5 * tolerance, 0.25)


def _channels(array: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _scales(channels: np.ndarray) -> np.ndarray:
    """The magnitude against which each channel is judged. It is infinite if too few values show it."""
    low, high = channels.min(1), channels.max(1)
    peaks, spreads = np.maximum(high, -low), high - low
    with np.errstate(all="ignore"):
        # Where channels barely vary, as the logits of like pictures do, one may lie near zero throughout by chance.
        own = np.maximum(peaks, spreads * np.median((peaks / spreads)[peaks > 0]))
        is_fraction = (low * high >= 0) & (peaks <= 1)
        if is_fraction.any():
            top = peaks[is_fraction].max()
            own = np.where(is_fraction, np.maximum(own, np.clip(own * _TAIL_GAIN, top * _TAIL_FLOOR, top)), own)
        scales = _LEEWAY * own * (_ODDS * len(channels)) ** (1 / (channels != 0).sum(1))
    return np.where(scales > 0, scales, np.inf)


def _channel_scales(want: np.ndarray) -> Iterator[Tuple[int, np.ndarray]]:
    """Any axis may hold the channels, but for the height and width of a picture."""
    axes = [axis for axis, length in enumerate(want.shape) if 1 < length < want.size]
    if want.ndim == 4 and min(want.shape[1], want.shape[3]) <= _MOST_PICTURE_CHANNELS:
        axes = [axis for axis in axes if want.shape[axis] <= _MOST_PICTURE_CHANNELS]
    for axis in axes if want.any() else ():
        yield axis, _scales(_channels(want, axis))


def element_scales(want: np.ndarray) -> np.ndarray:
    """The magnitude against which each element is judged: that of its smallest channel."""
    want, whole = _finite(want), peak(want)
    found = np.full(want.shape, max(whole, _TINY))
    for axis, scales in _channel_scales(want):
        along = scales.reshape([-1 if other == axis else 1 for other in range(want.ndim)])
        found = np.minimum(found, np.maximum(along, whole * _TAIL_FLOOR))
    return found


def channel_error(got: np.ndarray, want: np.ndarray, by_norm: bool) -> Tuple[float, Optional[Tuple[int, int]]]:
    """The worst relative error, of the whole or of one channel, and that channel's axis and index.

    It is the largest difference over the largest magnitude, or `by_norm` the ratio of their L2 norms.
    """
    if not want.size:
        return 0.0, None
    errors, whole, place = difference(got, want), peak(want), None
    worst = (norm_error if by_norm else range_error)(got, want)
    errors, want = np.maximum(errors - _FLOAT32_NOISE * whole, 0), _finite(want)
    for axis, scales in _channel_scales(want) if np.isfinite(worst) else ():
        each = _channels(errors, axis)
        if by_norm:
            magnitudes = np.maximum(np.abs(_channels(want, axis)), _TINY)
            relative = np.linalg.norm(each, axis=1) / np.linalg.norm(magnitudes, axis=1) * magnitudes.max(1) / scales
        else:
            relative = each.max(1) / scales
        if relative.max() > worst:
            worst, place = float(relative.max()), (axis, int(relative.argmax()))
    return worst, place


def list_rows(array: np.ndarray, like: Tuple[int, ...]) -> np.ndarray:
    """The entries of a list that is shaped like so, without its padding. A short last axis holds their fields."""
    has_fields = len(like) > 1 and array.shape[-1:] == like[-1:] and (len(like) > 2 or like[-1] <= _MOST_FIELDS)
    rows = array.astype(np.float64).reshape(-1, like[-1] if has_fields and like[-1] else 1)
    return np.asarray(rows[((rows != 0) & (rows != -1)).any(1)])


def field_scales(rows: np.ndarray) -> np.ndarray:
    return np.asarray(element_scales(rows).max(0)) if len(rows) else np.ones(rows.shape[1])


def matched(got: np.ndarray, want: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Which of the wanted rows have a partner of their own that is within `allowed` in every field."""
    free, found = np.ones(len(got), bool), np.zeros(len(want), bool)
    for number, row in enumerate(want if len(got) and got.shape[1:] == want.shape[1:] else ()):
        with np.errstate(invalid="ignore"):
            gaps = np.where(got == row, 0, np.abs(got - row) / np.maximum(allowed, _TINY)).max(1)
        nearest = int(np.where(free & (gaps <= 1), gaps, np.inf).argmin())
        if free[nearest] and gaps[nearest] <= 1:
            free[nearest], found[number] = False, True
    return found


def spare_rows(count: int, tolerance: float) -> float:
    """How many entries of a list may lack a partner. In low precision one may always lie at the threshold."""
    return max(tied_share(tolerance) * count, tolerance > 1e-3 and count > 3)
