"""Rules that gather the constants of neighbouring element-wise nodes into fewer and cheaper steps."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from stoker.ir import functions, shaping
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INTEGERS, Array
from stoker.ir.functions import scalar_constant
from stoker.ir.graph import Value
from stoker.ir.operations import compute
from stoker.optimize.flow import viewed
from stoker.optimize.rules.driver import Match, op_of, rule
from stoker.optimize.rules.operands import split_constant, without_repeats

_MAX_STEPS = 6
_LARGE_ADDEND = 1024
"""A larger one is there to absorb what it is added to, as a mask does, or to round it."""
_LOST_SHARE = 2.0**-16
"""How much of a bias may be lost by adding it to another first."""
_MOST_QUANTIZATION_STEPS = 1 << 14
"""Float32 holds a term of this size to a thousandth of a step."""


@rule("sub")
def subtract_by_adding(match: Match, x: Value, amount: Value) -> Value | None:
    """x - c == x + -c, which the other rules know."""
    return x + -amount if amount.array is not None and x.array is None and x.dtype in FLOATS else None


def _is_ordinary(array: Array | None) -> bool:
    """Whether a constant that a rule computed is far from both overflow and underflow."""
    return array is not None and bool(np.all((np.abs(array) < 1e30) & (np.abs(array) > 1e-30)))


def is_modest(bias: Value, limit: float = _LARGE_ADDEND) -> bool:
    """Whether a constant is small enough to be added at another time than the model does."""
    return bias.array is not None and bool(np.all(np.abs(bias.array) <= limit))


@rule("div")
def divide_by_power_of_two(match: Match, x: Value, divisor: Value) -> Value | None:
    """x / 2^n == x * 2^-n."""
    if x.dtype != FLOAT32 or divisor.array is None or not _is_ordinary(divisor.array):
        return None
    return x * (1 / divisor) if np.all(np.abs(np.frexp(divisor.array)[0]) == 0.5) else None


@rule("div", changes_rounding=True)
def divide_by_multiplying(match: Match, x: Value, divisor: Value) -> Value | None:
    """x / c == x * (1 / c). A mean is still divided, so that the mean of equal numbers cancels them."""
    if x.dtype != FLOAT32 or not _is_ordinary(divisor.array) or isinstance(viewed(x).primitive, p.Reduce):
        return None
    return x * (1 / divisor)


@rule("div", changes_rounding=True)
def divide_once_per_row(match: Match, x: Value, divisor: Value) -> Value | None:
    """x / sqrt(v) == x * (1 / sqrt(v)), where v is broadcast. No root is so small that its reciprocal overflows."""
    is_broadcast = x.array is None and x.dtype == FLOAT32 and divisor.shape != match.node.output.shape
    return x * (1 / divisor) if is_broadcast and op_of(divisor.node) == "sqrt" else None


def _joined(op: str, first: Value, second: Value) -> Value | None:
    """Two constants as one, unless that would be larger than both."""
    assert first.array is not None and second.array is not None
    count = math.prod(np.broadcast_shapes(first.array.shape, second.array.shape))
    return functions.apply(op, first, second) if count <= max(first.array.size, second.array.size) else None


def joined_biases(first: Value, second: Value) -> Value | None:
    """Their sum, unless it loses the second, which is all that is left where the first cancels: an epsilon, say."""
    total = _joined("add", first, second) if is_modest(first) and is_modest(second) else None
    if total is None:
        return None
    assert first.array is not None and second.array is not None and total.array is not None
    before, after, added = (x.astype(FLOAT64) for x in (first.array, total.array, second.array))
    return total if np.all(np.abs(after - before - added) <= _LOST_SHARE * np.abs(added).max(initial=0)) else None


def _joined_scales(first: Value, second: Value) -> Value | None:
    """Their product, unless it overflows or underflows. The first may hold zeros."""
    if not _is_ordinary(second.array):
        return None
    product = first if scalar_constant(first) == 0 and second.count == 1 else _joined("mul", first, second)
    if product is None:
        return None
    assert first.array is not None and product.array is not None
    return product if _is_ordinary(np.where(first.array == 0, 1, product.array)) else None


@rule("add", changes_rounding=True)
def join_biases(match: Match, *_: Value) -> Value | None:
    """(x + a) + b == x + (a + b) for the result of a MatMul or Conv, which has been rounded as much already."""
    outer = split_constant(match.node)
    node = match.producer(outer[0], "add") if outer and outer[0].dtype == FLOAT32 else None
    inner = split_constant(node) if node else None
    if outer is None or inner is None or not isinstance(viewed(inner[0]).primitive, p.MatMul | p.Conv):
        return None
    bias = joined_biases(inner[1], outer[1])
    return None if bias is None else inner[0] + bias


@rule("add", changes_rounding=True)
def join_biases_of_bytes(match: Match, *_: Value) -> Value | None:
    """(n * s + a) + b == n * s + (a + b) for a sum n of 8-bit products, whose own error is far larger."""
    outer = split_constant(match.node)
    node = match.producer(outer[0], "add") if outer and outer[0].dtype == FLOAT32 else None
    inner = split_constant(node) if node else None
    scaling = match.producer(inner[0], "mul") if inner else None
    factors = split_constant(scaling) if scaling else None
    if outer is None or inner is None or factors is None or not (is_modest(inner[1]) and is_modest(outer[1])):
        return None
    cast = match.producer(factors[0], "cast")
    product = viewed(cast.inputs[0] if cast else factors[0]).node
    if product is None or not isinstance(product.primitive, p.MatMul | p.Conv) or product.inputs[0].dtype.itemsize > 1:
        return None
    bias = _joined("add", inner[1], outer[1])
    return None if bias is None else inner[0] + bias


@rule("mul", changes_rounding=True)
def join_scales(match: Match, *_: Value) -> Value | None:
    """(x * a) * s == x * (a * s)."""
    outer = split_constant(match.node)
    node = match.producer(outer[0], "mul") if outer and outer[0].dtype == FLOAT32 else None
    inner = split_constant(node) if node else None
    scale = _joined_scales(inner[1], outer[1]) if inner and outer else None
    return None if inner is None or scale is None else inner[0] * scale


_Affine: TypeAlias = tuple[Value, Value | None]
"""A variable term, and a constant that is yet to be added to it."""


def _total(terms: _Affine) -> Value:
    return terms[0] if terms[1] is None else terms[0] + terms[1]


def _plus(terms: _Affine, bias: Value | None) -> _Affine | None:
    if bias is not None and not is_modest(bias, _MOST_QUANTIZATION_STEPS):
        return None
    if bias is None or terms[1] is None:
        return terms[0], terms[1] if bias is None else bias
    joined = _joined("add", terms[1], bias)
    return (_total(terms), bias) if joined is None else (terms[0], joined)


def _scaled_integers(match: Match, x: Value, scale: Value) -> _Affine | None:
    """`cast(n) * scale`. A constant that was subtracted from a sum of bytes joins the bias, and then costs nothing."""
    cast = match.producer(x, "cast", uses=None)
    if cast is None or cast.inputs[0].dtype not in INTEGERS or not is_modest(scale, _MOST_QUANTIZATION_STEPS):
        return None
    shift = match.producer(cast.inputs[0], "sub") if cast.inputs[0].dtype == INT32 else None
    if shift is not None and isinstance(shift.inputs[0].primitive, p.MatMul | p.Conv):
        total, offset = (functions.cast(each, FLOAT32) for each in shift.inputs)
        is_by_channel = offset.array is not None and sum(extent != 1 for extent in offset.shape) <= 1
        if is_by_channel and (terms := _plus((total * scale, None), -offset * scale)) is not None:
            return terms
    return x * scale, None


def _scaled_terms(match: Match, x: Value, scale: Value, depth: int) -> _Affine | None:
    """`x * scale` with no multiplication but those of the integers that x is decoded from."""
    node = match.producer(x, "mul", "add", "max", "min") if depth else None
    if node is None:
        return _scaled_integers(match, x, scale)
    op, parts = op_of(node) or "", split_constant(node)
    if parts is None:
        left = _scaled_terms(match, node.inputs[0], scale, depth - 1) if op == "add" else None
        right = None if left is None else _scaled_terms(match, node.inputs[1], scale, depth - 1)
        return None if left is None or right is None else _plus((left[0] + right[0], left[1]), right[1])
    joined = _joined_scales(parts[1], scale)
    if joined is None or (op in ("max", "min") and not (scale.array is not None and (scale.array > 0).all())):
        return None
    inner = _scaled_terms(match, parts[0], joined if op == "mul" else scale, depth - 1)
    if inner is None or op == "mul":
        return inner
    return _plus(inner, joined) if op == "add" else (functions.apply(op, _total(inner), without_repeats(joined)), None)


@rule("round", changes_rounding=True)
def requantize_in_one_step(match: Match, x: Value) -> Value | None:
    """round(max(n * a + b, c) * s) == round(max(n * as + bs, cs)) for integers n, and so for sums of such terms."""
    node = match.producer(x, "mul") if x.dtype == FLOAT32 else None
    parts = split_constant(node) if node else None
    terms = _scaled_terms(match, *parts, 2 * _MAX_STEPS) if parts else None
    return None if terms is None or _total(terms).type != x.type else functions.round_even(_total(terms))


def _least(value: Value, depth: int) -> float:
    """A number that no element is below."""
    node = value.node if depth else None
    parts = split_constant(node) if node is not None and op_of(node) in ("max", "min", "add") else None
    if node is not None and op_of(node) == "round":
        return float(np.rint(_least(node.inputs[0], depth - 1)))
    if parts is None or parts[1].array is None or not parts[1].array.size:
        return -math.inf
    # In float32, as the nodes compute it. NumPy passes on a NaN, which no bound then exceeds.
    inner, bound = np.array(_least(parts[0], depth - 1), FLOAT32), np.asarray(parts[1].array.min())
    return float(compute(op_of(node) or "", FLOAT32, inner, bound))


@rule("max")
def drop_loose_bound(match: Match, *_: Value) -> Value | None:
    """max(x, c) == x where x is never below c, as when a ReLU's output is quantised."""
    parts = split_constant(match.node)
    bound = scalar_constant(parts[1]) if parts and parts[0].dtype == FLOAT32 else None
    if parts is None or bound is None or not _least(parts[0], _MAX_STEPS) >= bound:
        return None
    return shaping.expand(parts[0], match.node.output.shape)


@rule("min")
def join_upper_bounds(match: Match, *_: Value) -> Value | None:
    """min(round(min(x, c)), n) == round(min(x, min(c, n))) for a whole n, as when a ReLU6's output is quantised."""
    outer = split_constant(match.node)
    limit = scalar_constant(outer[1]) if outer and outer[0].dtype == FLOAT32 else None
    rounding = match.producer(outer[0], "round") if outer and limit is not None and limit % 1 == 0 else None
    clip = match.producer(rounding.inputs[0], "min") if rounding else None
    inner = split_constant(clip) if clip else None
    if outer is None or inner is None:
        return None
    return functions.apply("round", functions.minimum(inner[0], functions.minimum(inner[1], outer[1])))
