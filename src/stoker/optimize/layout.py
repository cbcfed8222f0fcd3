"""Layout: in which order a stored value's axes lie in memory. It changes strides, and never the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.graph import Primitive
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Placement, Storage, ordered_strides
from stoker.loops.hints import size_hint
from stoker.loops.scalars import Load, Scalar, extent_of
from stoker.optimize.indexing import Space

_MAX_STEM_CHANNELS = 4


def order_of_reads(element: Scalar, space: Space, hints: Mapping[Symbol, int]) -> tuple[int, ...]:
    """The order in which the largest tensor that `element` reads lies, so that a layout spreads to its users."""
    axes = space.axes()
    loads = [
        part
        for part in scalars.walk([element])
        if isinstance(part, Load) and part.buffer.storage is not Storage.WEIGHT and part.symbols.issuperset(axes)
    ]
    order = list(range(len(space.index)))
    if not loads or len(axes) < 2:
        return tuple(order)
    largest = max(loads, key=lambda load: (load.buffer.is_aligned, size_hint(load.buffer.count, hints)))
    places = [place for place in order if sizes.as_symbol(space.index[place])]
    steps = {place: _mean_step(largest.offset, axis, hints) for place, axis in zip(places, axes, strict=True)}
    for place, axis in zip(places, sorted(places, key=lambda place: -steps[place]), strict=True):
        order[place] = axis
    return tuple(order)


def _mean_step(offset: Size, axis: Symbol, hints: Mapping[Symbol, int]) -> float:
    """How far the offset moves for a step along the axis. An index from data is taken to follow the axes behind it."""
    span = max(size_hint(extent_of(axis), hints) - 1, 1)

    def offset_at(position: int) -> int:
        values = {symbol: hints.get(symbol, 0) for symbol in sizes.symbols_of([offset])}
        lookups = (lookup for lookup in scalars.lookups_in([offset]) if axis in lookup.scalar.symbols)
        return sizes.evaluate(offset, values | dict.fromkeys([axis, *lookups], position))

    return abs(offset_at(span) - offset_at(0)) / span


def order_of(placement: Placement, hints: Mapping[Symbol, int]) -> tuple[int, ...]:
    steps = [abs(size_hint(stride, hints)) or float("inf") for stride in placement.strides]
    return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))


def is_dense(placement: Placement) -> bool:
    """Whether a tensor is the whole of its buffer, row-major."""
    row_major = ordered_strides(placement.shape, range(len(placement.shape)))
    is_whole = placement.offset == 0 and placement.buffer.count == sizes.product(placement.shape)
    return is_whole and placement.strides == row_major


def is_stem_input(anchor: Primitive, number: int, placement: Placement) -> bool:
    return (
        isinstance(anchor, p.Conv)
        and number == 0
        and placement.buffer.storage is Storage.INPUT
        and sizes.at_most(placement.shape[1], _MAX_STEM_CHANNELS)
    )


def suits(anchor: Primitive, number: int, placement: Placement) -> bool:
    """Whether an operand lies as `Region` promises."""
    contiguous: Sequence[int]
    if isinstance(anchor, p.Attention):
        contiguous = [-1]
    elif isinstance(anchor, p.MatMul):
        contiguous = [-1, -2] if number == 1 else [-1]
    elif isinstance(anchor, p.Conv):
        contiguous = [1]
    else:
        return is_dense(placement)
    return any(placement.shape[axis] == 1 or placement.strides[axis] == 1 for axis in contiguous)
