"""The transforms of Winograd's convolution with a window of three."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker.native import Function, Value

_Line = Callable[[Function, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Transform:
    """The three transforms along one axis, for `outputs` results."""

    outputs: int
    weights: Sequence[Sequence[float]]
    forward: _Line
    backward: _Line
    gains: Sequence[float]
    """The most that `backward` multiplies each point by."""

    @property
    def side(self) -> int:
        return self.outputs + 2


def _forward_four(f: Function, d: Sequence[Value]) -> list[Value]:
    near, far = f.fma(d[2], -4, d[4]), f.fma(d[1], -4, d[3])
    even, odd = d[4] - d[2], d[3] - d[1]
    first, last = f.fma(d[0] - d[2], 4, even), f.fma(odd, -4, d[5] - d[3])
    return [first, near + far, near - far, f.fma(odd, 2, even), f.fma(odd, -2, even), last]


def _backward_four(f: Function, m: Sequence[Value]) -> list[Value]:
    sum_one, gap_one, sum_two, gap_two = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = f.fma(gap_two, 8, gap_one) + m[5]
    return [m[0] + sum_one + sum_two, f.fma(gap_two, 2, gap_one), f.fma(sum_two, 4, sum_one), last]


# They evaluate polynomials at 0, 1, -1, 2, -2 and infinity, or without the twos.
FOUR = Transform(
    4,
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    _forward_four,
    _backward_four,
    [1, 1, 1, 8, 8, 1],
)
TWO = Transform(
    2,
    [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    lambda _, d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
    lambda _, m: [m[0] + m[1] + m[2], m[1] - m[2] - m[3]],
    [1, 1, 1, 1],
)
