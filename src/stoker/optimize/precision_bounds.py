"""Interval arithmetic on a graph's floats. It tells a gate, such as a hard sigmoid, from an activation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from stoker.ir import encoded
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOATS, INT32, INTEGERS, extremes
from stoker.ir.graph import Node, Value


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def times(self, other: Bounds) -> Bounds:
        corners = [a * b if a and b else 0 for a in self for b in other]
        return Bounds(min(corners), max(corners))

    def inverse(self) -> Bounds:
        return Bounds(1 / self.high, 1 / self.low) if self.low > 0 or self.high < 0 else Bounds()


_SUB_BYTE_CODES = Bounds(-8, 15)
_FIXED = {
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), Bounds(-1, 1)),
    "sigmoid": Bounds(0, 1),
    "atan": Bounds(-math.pi / 2, math.pi / 2),
}


def bounds_of_result(node: Node, bounds: Callable[[Value], Bounds]) -> Bounds:
    match node.primitive:
        case p.Map("cast") if node.inputs[0].dtype == INT32 and encoded.is_decoded(node.inputs[0]):
            return _SUB_BYTE_CODES
        case p.Map("cast") if (source := node.inputs[0].dtype) not in FLOATS:
            # Wider integers that become floats are masks, as a rule.
            return Bounds(*extremes(source)) if source in INTEGERS and source.itemsize <= 2 else Bounds(0, 1)
        case p.Map("mul") if node.inputs[0] is node.inputs[1]:
            return Bounds(0, bounds(node.inputs[0]).times(bounds(node.inputs[0])).high)
        case p.Map(op) if op not in ("where", "cast"):
            return _FIXED.get(op) or _of_map(op, bounds(node.inputs[0]), bounds(node.inputs[-1]))
        case p.Map() | p.View() | p.Reshape() | p.Pad() | p.Concat() | p.Gather() | p.Reduce("min" | "max"):
            lows, highs = zip(*(bounds(x) for x in node.inputs if x.dtype in FLOATS), strict=True)
            return Bounds(min(lows), max(highs))
    return Bounds()


def _of_map(op: str, a: Bounds, b: Bounds) -> Bounds:
    match op:
        case "add":
            return Bounds(a.low + b.low, a.high + b.high)
        case "sub":
            return Bounds(a.low - b.high, a.high - b.low)
        case "mul" | "div":
            return a.times(b if op == "mul" else b.inverse())
        case "min" | "max":
            return Bounds(*map(min if op == "min" else max, a, b))
        case "neg":
            return Bounds(-a.high, -a.low)
        case "abs":
            return Bounds(0, a.peak)
        case "sqrt":
            return Bounds(*(math.sqrt(max(end, 0)) for end in a))
        case "exp":
            return Bounds(0, 1 if a.high <= 0 else math.inf)
    return Bounds()
