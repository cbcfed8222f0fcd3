"""Rules that multiply an element once where an upsampling or a broadcast has repeated it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import FLOAT64, FLOATS, Array
from stoker.ir.graph import Node, Value
from stoker.ir.phases import Phases, convolve_in_phases
from stoker.ir.trace import constant, emit
from stoker.optimize.rules.driver import Match, rule
from stoker.optimize.rules.operands import channel_axis, without_repeats
from stoker.optimize.rules.weights import stays_in_range

_FEWEST_REPEATS = 4
_MOST_PHASES = 16


def _upsampling(x: Value) -> tuple[Value, list[int]] | None:
    """What x repeats the pixels of, and how many times along each axis."""
    if x.node is None or not isinstance(view := x.primitive, p.View) or (source := x.node.inputs[0]).rank != x.rank:
        return None
    factors = sizes.static(new // old for new, old in zip(x.shape, source.shape, strict=True))
    if factors is None or factors[:2] != (1, 1) or 0 in factors:
        return None
    index = [sizes.new_axis(extent).size for extent in x.shape]
    repeats = view.at(index) == tuple(at // factor for at, factor in zip(index, factors, strict=True))
    fills = x.shape == tuple(old * factor for old, factor in zip(source.shape, factors, strict=True))
    return (source, list(factors[2:])) if repeats and fills else None


def _has_float_weights(anchor: Node) -> bool:
    return anchor.inputs[1].array is not None and anchor.inputs[1].dtype in FLOATS and anchor.inputs[1].count != 0


@rule(p.Conv, changes_rounding=True)
def convolve_before_upsampling(match: Match, x: Value, w: Value) -> Value | None:
    """Taps that meet copies of one pixel are one tap, with the sum of their weights: 3x3 after 2x becomes 2x2."""
    conv, found = match.node.primitive, _upsampling(x) if match.producer(x, p.View) else None
    assert isinstance(conv, p.Conv)
    before = sizes.static(conv.before)
    if found is None or before is None or not _has_float_weights(match.node) or set(conv.strides) != {1}:
        return None
    (source, factors), weights = found, w.array
    assert weights is not None
    if set(conv.dilations) != {1} or math.prod(factors) > _MOST_PHASES:
        return None
    # For each axis and phase, the pixel that each tap meets.
    met = [
        [(phase + np.arange(taps) - zeros) // factor for phase in range(factor)]
        for factor, taps, zeros in zip(factors, weights.shape[2:], before, strict=True)
    ]
    axes = [
        Phases([(int(at[0]), int(at[-1] - at[0]) + 1) for at in each], 1, extent)
        for each, extent in zip(met, match.node.output.shape[2:], strict=True)
    ]
    saving = math.prod(np.mean([len(at) / (at[-1] - at[0] + 1) for at in each]) for each in met)
    if saving < 1.5 or not stays_in_range(weights, weights.astype(FLOAT64) * math.prod(factors)):
        return None

    def of_phase(phases: Sequence[int]) -> Array:
        summed = weights.astype(FLOAT64)
        for number, (each, phase) in enumerate(zip(met, phases, strict=True), 2):
            summed = np.add.reduceat(summed, np.unique(each[phase], return_index=True)[1], number)
        return summed.reshape(conv.groups, -1, *summed.shape[1:])

    def filters(runs: Sequence[range]) -> Value:
        stacked = np.stack([of_phase(phases) for phases in itertools.product(*runs)], 1)
        return constant(stacked.reshape(-1, *stacked.shape[3:]), w.dtype)

    y = convolve_in_phases(source, axes, filters, conv.groups, w.shape[0] // conv.groups)
    return shaping.with_shape(y, match.node.output.shape)


def _is_pointwise(anchor: Node) -> bool:
    conv, w = anchor.primitive, anchor.inputs[1]
    if not isinstance(conv, p.Conv):
        return set(w.shape[:-2]) <= {1}
    return {conv.groups, *conv.strides, *w.shape[2:]} == {1} and {*conv.before, *conv.after} == {0}


def _multiplied_once(anchor: Node, part: Value, w: Value) -> Value | None:
    """`anchor(part, w)`, if the part repeats its rows."""
    axis = channel_axis(anchor)
    few = without_repeats(part, [other for other in range(part.rank) if other != axis])
    repeats = sizes.product(n for n, kept in zip(part.shape, few.shape, strict=True) if n != kept)
    if sizes.bounds(repeats)[1] >= _FEWEST_REPEATS:
        return emit(anchor.primitive, few, w)
    found = _upsampling(part) if isinstance(anchor.primitive, p.Conv) else None
    # The product is read in the part's place, so it should not be much wider.
    if found is None or math.prod(found[1]) < _FEWEST_REPEATS or not sizes.at_most(w.shape[0], w.shape[1]):
        return None
    product, factors = emit(anchor.primitive, found[0], w), (1, 1, *found[1])
    shape = shaping.with_extent(part.shape, 1, w.shape[0])
    return shaping.view(product, shape, lambda *at: [n // factor for n, factor in zip(at, factors, strict=True)])


@rule(p.Conv, p.MatMul, changes_rounding=True)
def multiply_before_repeating(match: Match, x: Value, w: Value) -> Value | None:
    """[a, repeat(b)] @ [v, w] == a @ v + repeat(b @ w), as where a global feature joins those of every point."""
    anchor, joining = match.node, match.producer(x, p.Concat)
    if not (_has_float_weights(anchor) and _is_pointwise(anchor)):
        return None
    axis, terms = channel_axis(anchor), 1 if isinstance(anchor.primitive, p.Conv) else w.rank - 2
    parts = joining.inputs if joining and joining.primitive == p.Concat(axis) else (x,)
    starts = sizes.static(sizes.running_totals(part.shape[axis] for part in parts))
    if starts is None or not any(isinstance(part.primitive, p.View) for part in parts):
        return None
    assert w.array is not None
    slices = np.split(w.array, starts[1:-1], terms)
    for number, part in enumerate(parts):
        if (once := _multiplied_once(anchor, part, constant(np.ascontiguousarray(slices[number])))) is not None:
            if len(parts) == 1:
                return shaping.expand(once, anchor.output.shape)
            others = shaping.concat([*parts[:number], *parts[number + 1 :]], axis)
            return (
                emit(anchor.primitive, others, constant(np.delete(w.array, range(*starts[number : number + 2]), terms)))
                + once
            )
    return None
