"""An output's error, in terms that fit it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stoker.ir.dtypes import Array
from stoker.runtime.comparison import (
    channel_error,
    field_scales,
    list_rows,
    matched,
    range_error,
    spare_rows,
    tied_share,
)
from stoker.verification.report import Comparison
from stoker.vision.agreement import Agreement

_TOP = 5
_MOST_DETECTIONS = 20_000
_MOST_WRONG_BOXES = 0.1
_IOU_GAIN = 4
"""A box loses overlap on each of its sides."""


@dataclass(frozen=True)
class Bar:
    """How near an output must come."""

    tolerance: float
    by_norm: bool = False
    """Bytes err a little everywhere and now and then by much, so they are judged by the L2 norm and not the worst."""
    channel_tolerance: float | None = None
    """Where a model rounds to bytes by itself, each channel is judged by the L2 norm, within this."""


def compare_all(
    got: Mapping[str, Array], want: Mapping[str, Array], bar: Bar, *, chosen: Container[str], ranked: Container[str]
) -> Iterator[Comparison]:
    lists = [name for name, array in want.items() if name in ranked and array.dtype.kind == "f"]
    lengths = {tuple(len(list_rows(side[name], want[name].shape)) for side in (got, want)) for name in lists}
    for name, array in want.items():
        found = compare(name, got[name], array, bar, is_chosen=name in chosen, is_ranked=name in ranked)
        # The number of detections follows its list, whose own comparison allows for those at the threshold.
        is_count = name in ranked and array.dtype.kind in "iu" and got[name].shape == array.shape
        if not found.passed and is_count and (got[name].sum(), array.sum()) in lengths:
            total, apart = max(int(array.sum()), 1), float(np.abs(got[name].astype(np.int64) - array).sum())
            spare = spare_rows(total, bar.tolerance)
            found = Comparison(name, apart <= spare, "share by which the count differs", apart / total, spare / total)
        yield found


def compare_boxes(boxes: Agreement, bar: Bar, share: float | None) -> tuple[Comparison, ...]:
    """`share` of them may be missed, and as many be new. In low precision, NMS may meet a near tie among a few."""
    if share is None:
        one = (bar.tolerance > 1e-3) / max(boxes.reference, 1 / _MOST_WRONG_BOXES)
        share = min(max(bar.tolerance, one), _MOST_WRONG_BOXES)
    found = max(boxes.found, 1)
    figures = (
        ("count", "share of boxes that are missed or new", boxes.error, share),
        ("boxes", "mean of 1 - IoU", (boxes.found - boxes.overlaps) / found, _IOU_GAIN * bar.tolerance),
        ("scores", "mean difference", boxes.score_gaps / found, bar.tolerance),
    )
    return tuple(Comparison(name, error <= limit, measure, error, limit) for name, measure, error, limit in figures)


def compare(name: str, got: Array, want: Array, bar: Bar, *, is_chosen: bool, is_ranked: bool) -> Comparison:
    """`is_chosen` outputs depend on comparing floats, and `is_ranked` ones on sorting them, as detections do."""
    is_float = want.dtype.kind not in "iub"
    if is_float and np.isnan(got.astype(np.float64)).any():
        return Comparison(
            name, False, "NaN, as a share of elements,", float(np.isnan(got.astype(np.float64)).mean()), 0
        )
    if got.dtype != want.dtype or got.shape != want.shape:
        measure = f"{got.dtype.name}{list(got.shape)} for {want.dtype.name}{list(want.shape)}; error"
        direct = Comparison(name, False, measure, math.inf, 0)
    elif is_float:
        direct = _compare_floats(name, got, want, bar)
    else:
        count = max(len(list_rows(x, ())) for x in (got, want)) if is_ranked else want.size
        error, limit = int((got != want).sum()) / max(count, 1), tied_share(bar.tolerance) if is_chosen else 0
        direct = Comparison(name, error <= limit, "share of integers that differ", error, limit)
    if direct.passed or not is_ranked or got.dtype != want.dtype or got.ndim != want.ndim:
        return direct
    ours, theirs = list_rows(got, want.shape), list_rows(want, want.shape)
    most = max(len(ours), len(theirs))
    if not 0 < most <= _MOST_DETECTIONS:
        return direct
    unmatched = most - matched(ours, theirs, field_scales(theirs) * bar.tolerance * is_float).sum()
    spare = spare_rows(most, bar.tolerance)
    measure = "share of rows with no match in any order"
    return Comparison(name, bool(unmatched <= spare), measure, float(unmatched / most), spare / most)


def _compare_floats(name: str, got: Array, want: Array, bar: Bar) -> Comparison:
    by_norm, limit = bar.by_norm, bar.tolerance
    if bar.channel_tolerance is None:
        error, place = channel_error(got, want, by_norm)
    else:
        error, place = channel_error(got, want, by_norm=True)
        if place is not None and error > max(bar.channel_tolerance, limit):
            by_norm, limit = True, bar.channel_tolerance
        else:
            error, place = range_error(got, want), None
    measure = "relative L2 error" if by_norm else "error over range"
    measure += "" if place is None else f" (at {place[1]} along axis {place[0]})"
    return Comparison(name, error <= limit, measure, error, limit, *_likeness(got, want))


def _likeness(got: Array, want: Array) -> tuple[float | None, float | None, float | None]:
    """The cosine, and for rows of scores the top-1 and top-5 agreement."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    sizes = float(np.linalg.norm(got)) * float(np.linalg.norm(want))
    if not 0 < sizes < math.inf:
        return None, None, None
    cosine = float(np.vdot(got, want)) / sizes
    if want.ndim not in (1, 2) or want.shape[-1] <= _TOP:
        return cosine, None, None
    ours, theirs = (np.argsort(-np.atleast_2d(x), axis=1, kind="stable")[:, :_TOP] for x in (got, want))
    shared = (ours[:, :, None] == theirs[:, None, :]).any(2)
    return cosine, float(np.mean(ours[:, 0] == theirs[:, 0])), float(shared.mean())
