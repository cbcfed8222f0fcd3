"""Which elements of its operands a node reads for one element of its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import shaping, sizes
from stoker.ir.graph import Node, Primitive, Value
from stoker.ir.primitives import Concat, Conv, Pad, Reshape, View
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.scalars import extent_of


@dataclass(frozen=True)
class Space:
    """Fresh loop axes over a shape. An axis of length 0 or 1 gets none, and its index is 0."""

    index: Shape

    @staticmethod
    def over(shape: Sequence[Size]) -> Space:
        return Space(tuple(sizes.new_axis(extent).size for extent in shape))

    def axes(self, order: Sequence[int] | None = None) -> tuple[Symbol, ...]:
        index = self.index if order is None else [self.index[axis] for axis in order]
        return tuple(axis for position in index if (axis := sizes.as_symbol(position)) is not None)


def loop_axes_in(index: Sequence[Size]) -> frozenset[Symbol]:
    return sizes.axes_of(index)


def broadcast_index(operand: Value, index: Sequence[Size]) -> Shape:
    return tuple(0 if extent == 1 else at for extent, at in zip(operand.shape, index, strict=False))


def reshaped_index(index: Sequence[Size], shape: Shape, new_shape: Shape) -> Shape:
    """The same element's index after a reshape. Runs of axes with equal products are mapped on their own."""
    result: list[Size] = []
    start = 0
    for stop in range(1, len(shape)):
        count = sizes.product(shape[start:stop])
        ends = range(len(result) + 1, len(new_shape))
        end = next((end for end in ends if sizes.product(new_shape[len(result) : end]) == count), None)
        if end is not None:
            offset = sizes.dot(index[start:stop], sizes.strides_of(shape[start:stop]))
            result += sizes.unravel(offset, new_shape[len(result) : end])
            start = stop
    offset = sizes.dot(index[start:], sizes.strides_of(shape[start:]))
    return (*result, *sizes.unravel(offset, new_shape[len(result) :]))


def updates_shape(scatter: Node) -> Shape:
    return shaping.broadcast_shape(*(value.shape for value in scatter.inputs[1:]))


def is_view(value: Value) -> bool:
    return isinstance(value.primitive, View | Reshape)


def source_index(node: Node, index: Sequence[Size]) -> Shape:
    """The operand's index, for a `View` or `Reshape`."""
    if isinstance(node.primitive, View):
        return node.primitive.at(index)
    return reshaped_index(index, node.output.shape, node.inputs[0].shape)


def result_index(node: Node, index: Sequence[Size]) -> Shape | None:
    """Where the operand's element at `index` goes, if the node moves each element to exactly one place."""
    source, result = node.inputs[0].shape, node.output.shape
    if isinstance(node.primitive, Reshape):
        return reshaped_index(index, source, result)
    places = shaping.permutation_of(node.primitive, source)
    if places is None:
        return None
    return tuple(index[places.index(axis)] if axis in places else 0 for axis in range(len(result)))


def pieces(node: Node, index: Sequence[Size]) -> list[tuple[Value, Shape, Size]]:
    """For a `Pad` or `Concat`: each operand, its index, and the condition under which it is the one that is read."""
    if isinstance(node.primitive, Pad):
        x, fill = node.inputs
        inner = tuple(at - before for at, before in zip(index, node.primitive.before, strict=True))
        amounts = zip(inner, x.shape, node.primitive.before, node.primitive.after, strict=True)
        inside = sizes.product(
            (1 if before == 0 else sizes.less_equal(0, at)) * (1 if after == 0 else sizes.less(at, extent))
            for at, extent, before, after in amounts
        )
        return [(x, inner, inside), (fill, (), 1)]
    assert isinstance(node.primitive, Concat)
    axis, found = node.primitive.axis, []
    at = index[axis]
    for number, part in enumerate(node.inputs):
        below_end = 1 if number == len(node.inputs) - 1 else sizes.less(at, part.shape[axis])
        inside = below_end * (sizes.less_equal(0, at) if number else 1)
        found.append((part, shaping.with_extent(index, axis, at), inside))
        at = at - part.shape[axis]
    return found


class ReductionAxes:
    """The axes that one kernel's reductions run over. Equal reductions share them, and so share their loads."""

    def __init__(self, own: Sequence[Symbol]) -> None:
        self._own = own
        self._made: dict[Shape, tuple[Symbol, ...]] = {}

    def spread(self, x: Value, reduced: Sequence[int], index: Sequence[Size]) -> tuple[tuple[Symbol, ...], Shape]:
        """The axes, and the index of the operand x, for the element at `index` of its reduction."""
        extents = tuple(x.shape[axis] for axis in reduced)
        rows = loop_axes_in(index)
        axes = tuple(axis for axis in self._own if axis not in rows)
        if tuple(map(extent_of, axes)) != extents:
            axes = self._made.setdefault(extents, tuple(sizes.new_axis(extent, "k") for extent in extents))
        chosen = dict(zip(reduced, axes, strict=True))
        return axes, tuple(chosen[axis].size if axis in chosen else at for axis, at in enumerate(index))


def natural_order(anchor: Primitive | None, rank: int) -> tuple[int, ...]:
    """The order in memory, outermost first, that suits an anchor's operands and result."""
    return (0, *range(2, rank), 1) if isinstance(anchor, Conv) else tuple(range(rank))


def order_following(index: Sequence[Size], axes: Sequence[Symbol]) -> tuple[int, ...]:
    """The order of a tensor's axes in which loops over `axes`, outermost first, walk its memory at `index`."""

    def speed(position: int) -> tuple[int, bool]:
        """The innermost loop that moves it, and whether its first step does: `i % n` is faster than `i // n`."""
        used = sizes.symbols_of([index[position]])
        depth = max((depth for depth, axis in enumerate(axes) if axis in used), default=-1)
        ends = {sizes.substitute(index[position], {axes[depth]: step}) for step in (0, 1)} if depth >= 0 else ()
        return depth, len(ends) > 1

    return tuple(sorted(range(len(index)), key=speed))
