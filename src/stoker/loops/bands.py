"""Finds the band of keys outside which an attention's score is masked, however the mask is spelt.

Each comparison in the score that changes just once along the keys is tried: if interval arithmetic shows that the
score is hopelessly low on one side of it, kernels may skip that side. That covers causal and sliding-window masks,
and lengths or positions that come from data.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, DType
from stoker.ir.operations import compute
from stoker.ir.sizes import Expr, Operation, Size, Symbol
from stoker.loops import scalars
from stoker.loops.scalars import Accumulator, Apply, Literal, Load, Position, Scalar, Substitution, apply, literal

_HIGHEST_FILL = -1e3
_LOWEST = float(ml_dtypes.finfo(FLOAT32).min)
_UNDERFLOW = 128
"""A score this far below the largest has a weight of exactly zero in float32."""
_ROUNDING = 0.99
"""The intervals are exact, and a kernel's score may have been rounded, even to 16 bits."""

_LOGIC = {"min": "and", "max": "or", "select": "where", "==": "eq", "<": "lt"}

_Interval = tuple[float, float]
_ANYTHING = -math.inf, math.inf


@dataclass(frozen=True)
class Band:
    """A query's keys before `first` and from `stop` on are masked. Both are int64, from 0 to the number of keys.

    A finite mask hides a key only beside a better one. So the keys outside the band still count in a row whose largest
    score inside it is not above `floor`, which is minus infinity for a mask that always hides.
    """

    first: Scalar
    stop: Scalar
    floor: float
    inside: Scalar
    """The score within the band, where those comparisons need not be made."""
    is_enough: Scalar | None
    """Whether a query's last key in the band scores above `floor`, whatever its product. None if a product decides."""

    @property
    def always_hides(self) -> bool:
        return self.floor == -math.inf


def find_band(score: Scalar, key: Symbol, dtype: DType) -> Band | None:
    # An added mask is taken to outweigh any score if it is near the least number of the model's type.
    reach = float(ml_dtypes.finfo(dtype).max) / 8
    conditions = [part for part in scalars.walk([score]) if isinstance(part, Position) and _is_condition(part.size)]
    score = Substitution({}, {x: scalars.convert(_spelt_out(x.size), x.dtype) for x in conditions}).scalar(score)
    keys = scalars.position(scalars.extent_of(key), INT64)
    firsts, stops, ceilings, inside = [literal(0, INT64)], [keys], [], {}
    for comparison, edge, holds_before in _edges(score, key):
        for limits, masked in ((firsts, holds_before), (stops, not holds_before)):
            if (ceiling := _intervals(score, {comparison: masked}, reach)[score][1]) <= _HIGHEST_FILL:
                limits.append(edge)
                ceilings.append(ceiling)
                inside[comparison] = not masked
                break
    if not ceilings:
        return None
    first, stop = (functools.reduce(functools.partial(apply, op), x) for op, x in (("max", firsts), ("min", stops)))
    floor = -math.inf if max(ceilings) == -math.inf else max(*ceilings, _LOWEST) * _ROUNDING + _UNDERFLOW
    within = _simplified(score, _intervals(score, inside, reach))
    return Band(first, stop, floor, within, _is_enough(within, key, first, stop, floor, reach))


def _is_enough(score: Scalar, key: Symbol, first: Scalar, stop: Scalar, floor: float, reach: float) -> Scalar | None:
    if floor == -math.inf:
        return literal(True, BOOL)
    if floor >= -reach:
        return None
    last = apply("max", apply("sub", stop, literal(1, INT64)), literal(0, INT64))
    at_last = {key: scalars.Lookup(last, scalars.extent_of(key)).size}
    products = [part for part in scalars.walk([score]) if isinstance(part, Accumulator)]
    ends = (
        Substitution(at_last, {x: literal(end, x.dtype) for x in products}).scalar(score) for end in (-reach, reach)
    )
    above = (apply("lt", literal(floor, score.dtype), end) for end in ends)
    return functools.reduce(functools.partial(apply, "and"), above, apply("lt", first, stop))


def _spelt_out(condition: Size) -> Scalar:
    """A condition on positions, with its logic as operations on its comparisons."""
    terms = sizes.terms_of(condition)
    atom = condition.atom if isinstance(condition, Expr) else None
    if isinstance(atom, Operation) and atom.op in _LOGIC and all(map(_is_condition, atom.operands)):
        return apply(_LOGIC[atom.op], *map(_spelt_out, atom.operands))
    if len(terms) == 1 and len(atoms := terms[0][0]) > 1 and all(_is_condition(atom.size) for atom in atoms):
        return functools.reduce(functools.partial(apply, "and"), (_spelt_out(atom.size) for atom in atoms))
    if len(terms) == 2 and len(sizes.terms_of(1 - condition)) == 1 and _is_condition(1 - condition):
        return apply("not", _spelt_out(1 - condition))
    return scalars.position(condition, BOOL)


def _is_condition(size: Size) -> bool:
    return sizes.within(size, 2)


def _edges(score: Scalar, key: Symbol) -> Iterator[tuple[Scalar, Scalar, bool]]:
    """Each comparison that changes once along the keys: the first key after that, and whether it holds before."""
    zero, one, at_first_key = literal(0, INT64), literal(1, INT64), Substitution({key: 0})
    for part in scalars.walk([score]):
        match part:
            case Position(size=Expr(atom=Operation(op="<", operands=operands))) if part.dtype == BOOL:
                op, sides = "lt", [scalars.position(side, INT64) for side in operands]
            case Apply(op="lt" | "le" as op, arguments=arguments) if arguments[0].dtype in (INT32, INT64):
                sides = [scalars.convert(side, INT64) for side in arguments]
            case _:
                continue
        if (slope := _slope(apply("sub", *sides), key)) in (1, -1):
            left, right = map(at_first_key.scalar, sides)
            keys = scalars.position(scalars.extent_of(key), INT64)
            edge = apply("sub", right, left) if slope == 1 else apply("sub", left, right)
            if (op == "le") == (slope == 1):
                edge = apply("add", apply("min", edge, keys), one)
            yield part, apply("min", apply("max", edge, zero), keys), slope == 1


def _slope(x: Scalar, key: Symbol) -> float:
    """How much an integer grows from one key to the next; NaN if that is not known."""
    match x:
        case _ if key not in x.symbols:
            return 0
        case Position(size=size) if isinstance(stride := scalars.stride_along(size, key), int):
            return stride
        case Apply(op="add" | "sub" as op, arguments=(left, right)):
            return _slope(left, key) + _slope(right, key) * (1 if op == "add" else -1)
        case Apply(op="neg", arguments=(operand,)):
            return -_slope(operand, key)
        case Apply(op="cast", arguments=(operand,)) if {x.dtype, operand.dtype} <= {INT32, INT64}:
            return _slope(operand, key)
    return math.nan


def _intervals(score: Scalar, assumed: Mapping[Scalar, bool], reach: float) -> dict[Scalar, _Interval]:
    """Bounds on each part of the score, if no product and no float in memory is beyond `reach`."""
    found: dict[Scalar, _Interval] = {}
    for part in scalars.walk([score]):
        interval = _ANYTHING
        if part in assumed or isinstance(part, Literal):
            number = float(part.value if isinstance(part, Literal) else assumed[part])
            interval = number, number
        elif isinstance(part, Apply):
            interval = _interval_of(part, *(found[x] for x in part.arguments))
        if part.dtype == BOOL:
            interval = interval if interval in ((0, 0), (1, 1)) else (0, 1)
        elif part.dtype not in FLOATS and not 0 <= interval[0] <= interval[1] <= 1:
            interval = -(2.0**64), 2.0**64  # Integers wrap, so only flags are followed.
        elif isinstance(part, Accumulator | Load):
            interval = -reach, reach
        found[part] = interval
    return found


@np.errstate(over="ignore")
def _interval_of(part: Apply, *operands: _Interval) -> _Interval:
    (a, b), (c, d) = operands[0], operands[-1]
    ends: tuple[float, ...] = _ANYTHING
    match part.op:
        case op if all(low == high for low, high in operands):
            pairs = zip(operands, part.arguments, strict=True)
            ends = (float(compute(op, part.dtype, *(np.asarray(low).astype(x.dtype) for (low, _), x in pairs))),)
        case "where":
            ends = (*(operands[1] if b else ()), *(() if a else operands[2]))
        case "cast" if part.dtype in FLOATS or part.arguments[0].dtype == BOOL:
            ends = a, b
        case "tanh" | "sigmoid":
            ends = -1, 1
        case "add":
            ends = a + c, b + d
        case "sub":
            ends = a - d, b - c
        case "neg":
            ends = -a, -b
        case "mul":
            ends = a * c, a * d, b * c, b * d
        case "div" if part.dtype in FLOATS and (c > 0 or d < 0):
            ends = a / c, a / d, b / c, b / d
        case "min" | "and" if part.op == "min" or part.dtype == BOOL:
            ends = min(a, c), min(b, d)
        case "max" | "or" if part.op == "max" or part.dtype == BOOL:
            ends = max(a, c), max(b, d)
    return _ANYTHING if any(map(math.isnan, ends)) else (min(ends), max(ends))


def _simplified(score: Scalar, intervals: Mapping[Scalar, _Interval]) -> Scalar:
    """The score without the conditions that the intervals decide, and without what then does nothing."""
    made: dict[Scalar, Scalar] = {}
    for part, (low, high) in intervals.items():
        if part.dtype == BOOL and low == high:
            made[part] = literal(low, BOOL)
        elif isinstance(part, Apply) and part.op not in ("cast", "bitcast"):
            operands = [made[x] for x in part.arguments]
            neutral = {"add": 0, "and": 1, "or": 0}.get(part.op) if part.op != "and" or part.dtype == BOOL else None
            rest = [x for x in operands if not (isinstance(x, Literal) and x.value == neutral)]
            made[part] = rest[0] if len(rest) == 1 < len(operands) else apply(part.op, *operands)
        else:
            made[part] = part
    return made[score]
