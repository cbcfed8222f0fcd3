"""Rules on a few neighbouring element-wise nodes and views."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INTEGERS, DType
from stoker.ir.functions import scalar_constant
from stoker.ir.graph import Node, Value
from stoker.ir.sizes import Size
from stoker.ir.trace import emit
from stoker.optimize.flow import viewed
from stoker.optimize.rules import constants
from stoker.optimize.rules.driver import Match, op_of, rule
from stoker.optimize.rules.operands import repeats_along, without_repeats

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "or": 0, "xor": 0, "min": math.inf, "max": -math.inf}
_ONE_SIDED = ("sub", "div", "pow")
_WHOLE_BITS = {FLOAT32: 24, FLOAT64: 53}


def _without_neutral(node: Node) -> tuple[Value, Value] | None:
    """The result without an operand that equals the operation's neutral element, and that operand."""
    op, (left, right) = op_of(node) or "", node.inputs
    neutral = (1 if left.dtype == BOOL else -1) if op == "and" else _NEUTRAL[op]
    for x, other in [(left, right)] if op in _ONE_SIDED else [(left, right), (right, left)]:
        if scalar_constant(other) == neutral:
            return shaping.expand(x, node.output.shape), other
    return None


@rule(*_NEUTRAL, "and")
def drop_neutral_operand(match: Match, *_: Value) -> Value | None:
    """x - 0 == x * 1 == x, and their kin."""
    found, op = _without_neutral(match.node), op_of(match.node)
    if found is None:
        return None
    x, array = found[0], viewed(found[1]).array
    assert array is not None
    keeps_sign = x.dtype not in FLOATS or op not in ("add", "sub") or np.all(np.signbit(array) == (op == "add"))
    return x if keeps_sign else None


@rule("add", changes_rounding=True)
def drop_zero_bias(match: Match, *_: Value) -> Value | None:
    """x + 0 == x, but for the sign of a zero."""
    found = _without_neutral(match.node)
    return None if found is None else found[0]


@rule("where")
def decide_where(match: Match, condition: Value, then: Value, otherwise: Value) -> Value | None:
    """where(true, a, b) == where(c, a, a) == a, and where(not c, a, b) == where(c, b, a)."""
    known = True if then is otherwise else scalar_constant(condition)
    if known is not None:
        return shaping.expand(then if known else otherwise, match.node.output.shape)
    negation = match.producer(condition, "not", uses=None)
    return None if negation is None else functions.where(negation.inputs[0], otherwise, then)


@rule(p.Index)
def fill_with_constant(match: Match) -> Value | None:
    """A formula that is a number gives that number everywhere."""
    value = match.node.output
    assert isinstance(value.primitive, p.Index)
    number = value.primitive.formula
    if not isinstance(number, int) or not 0 <= number <= 1:
        return None
    return shaping.full(value.shape, number, value.dtype)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if narrow in INTEGERS and wide in FLOATS:
        return 8 * narrow.itemsize <= _WHOLE_BITS.get(wide, 8)
    return narrow == BOOL or (narrow in HALVES and wide in _WHOLE_BITS) or bool(np.can_cast(narrow, wide, "safe"))


@rule("cast")
def skip_lossless_cast(match: Match, x: Value) -> Value | None:
    """cast(cast(x)) == cast(x) when the inner one loses nothing."""
    inner = match.producer(x, "cast", uses=None)
    if inner is None or not _holds_all(x.dtype, inner.inputs[0].dtype):
        return None
    return functions.cast(inner.inputs[0], match.node.output.dtype)


@rule("pow")
def expand_small_power(match: Match, x: Value, exponent: Value) -> Value | None:
    """x ** 2 == x * x, and the like. No two libraries round a power alike."""

    def root() -> Value:
        # Unlike a square root, the power is positive at -0 and at minus infinity.
        return functions.absolute(functions.where(functions.equal(x, -math.inf), x, functions.sqrt(x)))

    forms: dict[float, Callable[[], Value]] = {
        2: lambda: x * x,
        3: lambda: x * x * x,
        4: lambda: (x * x) * (x * x),
        0.5: root,
        -0.5: lambda: 1 / root(),
        -1: lambda: 1 / x,
        -2: lambda: 1 / x / x,
    }
    form = forms.get(scalar_constant(exponent) or 0)
    return None if form is None else shaping.expand(form(), match.node.output.shape)


@rule(p.Map)
def broadcast_last(match: Match, *operands: Value) -> Value | None:
    """f(broadcast(x)) == broadcast(f(x)), which keeps a mask as small as its source."""
    shape = match.node.output.shape
    # Constants go last, since they take longest to examine.
    ordered = sorted(operands, key=lambda x: x.array is not None)
    axes = [axis for axis, n in enumerate(shape) if n != 1 and all(repeats_along(x, axis) for x in ordered)]
    if not axes:
        return None
    return shaping.expand(emit(match.node.primitive, *(without_repeats(x, axes) for x in operands)), shape)


@rule(p.View)
def compose_views(match: Match, x: Value) -> Value | None:
    """A view of a view is one view, and a view of everything in place is none."""
    view = match.node.primitive
    assert isinstance(view, p.View)
    if match.producer(x, p.View, uses=None) is None and view.shape != x.shape:
        return None
    return shaping.view(x, view.shape, lambda *at: view.at(at))


@rule(p.Concat)
def roll_by_indexing(match: Match, *parts: Value) -> Value | None:
    """concat(x[s:], x[:s]) == x[(i + s) % n], which is a view and so is never copied."""
    concat, shape = match.node.primitive, match.node.output.shape
    assert isinstance(concat, p.Concat)
    slices = [node for part in parts if (node := match.producer(part, p.View, uses=None)) is not None]
    if len(parts) != 2 or len(slices) != 2 or slices[0].inputs != slices[1].inputs:
        return None
    (end, start), axis, extent = slices, concat.axis, shape[concat.axis]
    assert isinstance(end.primitive, p.View) and isinstance(start.primitive, p.View)
    shift, places = parts[1].shape[axis], [place.size for place in p.AXES[: len(shape)]]
    # With a single position, a slice's index no longer says along which axis it runs. And the last axis is the one
    # that vectors run along, where two masked loads beat a modulo.
    is_plain = axis < len(shape) - 1 and isinstance(extent, int) and isinstance(shift, int) and 1 < shift < extent - 1
    whole = start.primitive
    if not is_plain or end.primitive.index != whole.at(shaping.with_extent(places, axis, places[axis] + shift)):
        return None
    return shaping.view(
        end.inputs[0], shape, lambda *at: whole.at(shaping.with_extent(at, axis, (at[axis] + shift) % extent))
    )


@rule(p.Concat)
def rejoin_slices(match: Match, *parts: Value) -> Value | None:
    """concat(x[:s], x[s:], y) == concat(x, y), so that x is written in its place and not copied there."""
    concat = match.node.primitive
    assert isinstance(concat, p.Concat)
    axis = concat.axis
    for first, part in enumerate(parts):
        if (start := match.producer(part, p.View, uses=None)) is None or (x := start.inputs[0]).rank != part.rank:
            continue
        covered: Size = 0
        for last in range(first, len(parts)):
            if not _is_slice(parts[last], x, axis, covered):
                break
            covered += parts[last].shape[axis]
            if covered == x.shape[axis]:
                return shaping.concat([*parts[:first], x, *parts[last + 1 :]], axis)
    return None


def _is_slice(part: Value, x: Value, axis: int, start: Size) -> bool:
    view = part.primitive
    if not isinstance(view, p.View) or part.node is None or part.node.inputs[0] is not x:
        return False
    index = [0 if extent == 1 else sizes.new_axis(extent).size for extent in part.shape]
    is_whole = shaping.with_extent(part.shape, axis) == shaping.with_extent(x.shape, axis)
    return is_whole and view.at(index) == shaping.with_extent(index, axis, index[axis] + start)


@rule(p.Reshape)
def compose_reshapes(match: Match, x: Value) -> Value | None:
    inner = match.producer(x, p.Reshape, uses=None)
    if inner is None or inner.inputs[0].count != match.node.output.count:
        return None
    return shaping.reshape(inner.inputs[0], match.node.output.shape)


@rule("div", changes_rounding=True)
def name_softmax(match: Match, weights: Value, total: Value) -> Value | None:
    """exp(x - max(x)) / sum(exp(x - max(x))) == softmax(x)."""
    summing, power = match.producer(total, p.Reduce), match.producer(weights, "exp", uses=2)
    if summing is None or power is None or summing.inputs[0] is not weights:
        return None
    assert isinstance(summing.primitive, p.Reduce)
    if summing.primitive.op != "add":
        return None
    (x,), axes = power.inputs, summing.primitive.axes
    shift = match.producer(x, "sub")
    peak = match.producer(shift.inputs[1], p.Reduce) if shift else None
    if shift and peak and peak.primitive == p.Reduce("max", axes) and peak.inputs[0] is shift.inputs[0]:
        return functions.softmax(shift.inputs[0], axes)
    return None


@rule(p.Softmax)
def keep_softmax_in_shape(match: Match, rows: Value) -> Value | None:
    """softmax(flatten(x)) == flatten(softmax(x)) along the last axis. Converters from older opsets leave the former."""
    flattening = match.producer(rows, p.Reshape)
    if flattening is None or rows.rank != 2 or match.node.primitive != p.Softmax((1,)):
        return None
    (x,) = flattening.inputs
    is_same_rows = x.rank > 2 and x.shape[-1] == rows.shape[-1] and x.shape[-2] != rows.shape[-2]
    return shaping.reshape(functions.softmax(x, (x.rank - 1,)), rows.shape) if is_same_rows else None


@rule(p.Gather)
def gather_by_formula(match: Match, x: Value, *indices: Value) -> Value | None:
    """A gather is a view once its indices have turned out to be formulas that stay in range."""
    result = shaping.gather(x, *indices)
    return result if result.type == match.node.output.type else None


RULES = (
    fill_with_constant,
    drop_neutral_operand,
    drop_zero_bias,
    decide_where,
    skip_lossless_cast,
    constants.subtract_by_adding,
    name_softmax,
    keep_softmax_in_shape,
    constants.divide_by_power_of_two,
    constants.divide_by_multiplying,
    constants.divide_once_per_row,
    constants.join_biases,
    constants.join_biases_of_bytes,
    constants.join_scales,
    constants.requantize_in_one_step,
    constants.drop_loose_bound,
    constants.join_upper_bounds,
    expand_small_power,
    broadcast_last,
    roll_by_indexing,
    rejoin_slices,
    gather_by_formula,
    compose_views,
    compose_reshapes,
)
