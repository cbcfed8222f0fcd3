"""Arithmetic in float64 that tracks how far a right float32 implementation may be from it."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

ULP = 2.0**-23
TINY, HUGE = 1e-35, 1e35
"""Outside these, whether a step underflows or overflows depends on the order of the steps."""


@dataclass(frozen=True)
class Bounded:
    """`wide` is all in float64. `value` is rounded to float32 after each step, and a right result is within `slack`.

    An infinite slack allows anything. Where a tensor `is_exact`, IEEE 754 leaves no choice, and the slack is 0.
    """

    wide: np.ndarray
    value: np.ndarray
    slack: np.ndarray
    is_exact: bool = True
    has_signed_zeros: bool = True

    @staticmethod
    def of(array):
        array = np.float32(array).astype(float)
        return Bounded(array, array, np.zeros_like(array))

    def moved(self, move):
        return replace(self, wide=move(self.wide), value=move(self.value), slack=move(self.slack))

    def corners(self):
        """The ends of each element's interval, and its point nearest to zero, where poles and kinks are."""
        low, high = self.value - self.slack, self.value + self.slack
        middle = np.where(self.slack > 0, np.clip(0, low, high), self.value)
        zeros = [] if self.has_signed_zeros else [np.where(middle == 0, -middle, middle)]
        return [low, np.where(self.slack > 0, high, low), middle, *zeros]


def distance(a, b):
    """0 between equal infinities and between NaNs, and infinite between those and anything else."""
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _finite(x):
    return np.where(np.isfinite(x), x, 0)


def _rounded(wide, value, slack, ulps, **traits):
    if ulps:
        size = abs(_finite(value))
        slack = np.where(size > HUGE, np.inf, slack + ulps * ULP * size + TINY * ((size > 0) & (size < TINY)))
    return Bounded(wide, np.float32(value).astype(float), slack, is_exact=not ulps, **traits)


def pointwise(function, *operands, ulps=0, floor=0.0):
    """`ulps` and `floor` are the relative and the absolute error of a function that is not rounded correctly."""
    operands = [x if isinstance(x, Bounded) else Bounded.of(x) for x in operands]
    value = function(*(x.value for x in operands))
    slack = np.where(np.isfinite(value), floor, 0.0)
    for corner in itertools.product(*(x.corners() for x in operands)):
        slack = np.maximum(slack, distance(function(*corner), value))
    for x in operands:
        slack = np.where(np.isinf(x.slack), np.inf, slack)
    ulps = ulps or 2 * (not all(x.is_exact for x in operands))
    has_signed_zeros = not ulps and function not in (np.maximum, np.minimum)
    has_signed_zeros &= all(x.has_signed_zeros for x in operands)
    return _rounded(function(*(x.wide for x in operands)), value, slack, ulps, has_signed_zeros=has_signed_zeros)


def summed(function, x, weights=1.0):
    """`function(x, weights)` sums products of the two, in any order."""
    weights = np.asarray(weights, float)
    size = function(abs(_finite(x.value)) + _finite(x.slack), abs(weights))
    slack = function(_finite(x.slack), abs(weights)) + 16 * ULP * size + TINY * (size > 0)
    is_unknown = (size > HUGE) | (function(np.isinf(x.slack) * 1.0, np.ones_like(weights)) > 0)
    results = function(x.wide, weights), function(x.value, weights)
    slack = np.where(is_unknown, np.inf, np.where(np.isfinite(results[1]), slack, 0))
    return _rounded(*results, slack, 1, has_signed_zeros=False)


def greatest(function, x):
    """`function` takes maxima, and so moves no further than its operands."""
    return replace(x.moved(function), slack=np.maximum(function(x.slack), 0), has_signed_zeros=False)


def chosen(condition, then, otherwise):
    parts = (np.where(condition.value, getattr(then, part), getattr(otherwise, part)) for part in ("value", "slack"))
    value, slack = parts
    return Bounded(
        np.where(condition.wide, then.wide, otherwise.wide),
        value,
        np.where(condition.slack >= 0.5, np.inf, slack),
        then.is_exact and otherwise.is_exact and condition.is_exact,
        then.has_signed_zeros and otherwise.has_signed_zeros,
    )
