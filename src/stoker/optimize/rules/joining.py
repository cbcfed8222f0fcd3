"""Setting weights side by side. Encoded ones are joined code by code and scale by scale, and so stay encoded."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

from stoker.ir import encoded, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.graph import Node, Primitive, Value
from stoker.ir.trace import emit


def joinable(weights: Value, axis: int) -> Hashable | None:
    """Equal for weights that can be joined along this axis, and None for what is no constant."""
    return _spelling(weights, axis) if weights.array is not None or encoded.is_decoded(weights) else None


def joined(parts: Sequence[Value], axis: int) -> Value:
    node = parts[0].node
    if node is None:
        return shaping.concat(list(parts), axis)
    columns = zip(*(part.node.inputs for part in parts if part.node), strict=True)
    sources = zip(columns, _source_axes(node, axis) or (), strict=True)
    inputs = [column[0] if at is None else joined(column, at) for column, at in sources]
    return emit(_with_extent(node.primitive, axis, sizes.total(part.shape[axis] for part in parts)), *inputs)


def _spelling(value: Value, axis: int | None) -> Hashable | None:
    if axis is None:
        return value if value.array is None else (value.type, value.array.tobytes())
    if value.node is None:
        return value.dtype, shaping.with_extent(value.shape, axis)
    axes = _source_axes(value.node, axis)
    inputs = tuple(map(_spelling, value.node.inputs, axes or ()))
    return None if axes is None or None in inputs else (_with_extent(value.node.primitive, axis, 1), inputs)


def _with_extent(primitive: Primitive, axis: int, extent: sizes.Size) -> Primitive:
    if isinstance(primitive, p.View | p.Reshape):
        return dataclasses.replace(primitive, shape=shaping.with_extent(primitive.shape, axis, extent))
    return primitive


def _source_axes(node: Node, axis: int) -> list[int | None] | None:
    """For each input, its axis that becomes this one of the result, or None if it is the same all along that."""
    shape, source = node.output.shape, node.inputs[0].shape
    match node.primitive:
        case p.Map() | p.Gather():
            axes = [axis if x.rank == len(shape) and x.shape[axis] == shape[axis] else None for x in node.inputs]
            return [None, *axes[1:]] if isinstance(node.primitive, p.Gather) else axes
        case p.View(_, index):
            found = [at for at, formula in enumerate(index) if p.AXES[axis] in sizes.symbols_of([formula])]
            found = found if len(found) == 1 and index[found[0]] == p.AXES[axis].size else []
        case p.Reshape():
            found = [at for at in range(len(source)) if sizes.product(source[:at]) == sizes.product(shape[:axis])]
        case _:
            return None
    whole: list[int | None] = [at for at in found if source[at] == shape[axis]]
    return whole[:1] or None
