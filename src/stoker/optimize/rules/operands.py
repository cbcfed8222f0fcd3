"""Questions that several rules ask of an operand."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import FLOATS, Array
from stoker.ir.graph import Node, Value

_MAX_COMPARED_ELEMENTS = 1 << 20


def split_constant(node: Node) -> tuple[Value, Value] | None:
    """The variable and the constant operand of a commutative operation."""
    left, right = node.inputs
    if (left.array is None) == (right.array is None):
        return None
    return (left, right) if left.array is None else (right, left)


def channel_axis(anchor: Node) -> int:
    """The axis of a MatMul's or Conv's result that runs over the weights' outputs."""
    return 1 if isinstance(anchor.primitive, p.Conv) else anchor.output.rank - 1


def weight_axis(anchor: Node) -> int:
    """The axis of the weights that `channel_axis` runs along."""
    return 0 if isinstance(anchor.primitive, p.Conv) else anchor.inputs[1].rank - 1


def as_vector(value: Value, axis: int) -> Array | None:
    """A constant that varies along `axis` alone, as a vector. It has length 1 if the constant does not vary at all."""
    if value.array is None or any(extent != 1 for at, extent in enumerate(value.shape) if at != axis):
        return None
    return value.array.reshape(-1)


def along(axis: int, rank: int) -> tuple[int, ...]:
    """The shape that lays a vector along an axis."""
    return tuple(-1 if at == axis else 1 for at in range(rank))


def repeats_along(value: Value, axis: int) -> bool:
    """Whether the value is known to be the same all along an axis."""
    if value.rank == 0 or value.shape[axis] == 1:
        return True
    if value.array is not None:
        first = value.array[(*[slice(None)] * axis, slice(1))]
        if not 0 < value.array.size <= _MAX_COMPARED_ELEMENTS or not (value.array == first).all():
            return False
        return value.dtype not in FLOATS or bool((np.signbit(value.array) == np.signbit(first)).all())
    match value.primitive:
        case p.View(_, index):
            return value.shape[axis] != 0 and p.AXES[axis] not in sizes.symbols_of(index)
        case p.Index(formula):
            return p.AXES[axis] not in sizes.symbols_of([formula])
    return False


def without_repeats(value: Value, axes: Sequence[int] | None = None) -> Value:
    """The value with length 1 on those of these axes, or of all, along which it repeats."""
    axes = [axis for axis in range(value.rank) if (axes is None or axis in axes) and repeats_along(value, axis)]
    return shaping.view(value, [1 if axis in axes else n for axis, n in enumerate(value.shape)], lambda *at: at)
