"""Gates: an epilogue that combines the two halves of a contraction's columns, as SwiGLU, GEGLU and GLU do."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import primitives as p
from stoker.ir import shaping
from stoker.ir.graph import Node
from stoker.ir.sizes import Shape

GATES = 2


def column_axis(anchor: Node) -> int | None:
    """The result's axis along N, if the anchor is a GEMM of known width that may have gates."""
    primitive, axis = anchor.primitive, anchor.output.rank - 1
    if isinstance(primitive, p.Conv):
        is_plain = all(each == 1 for each in (primitive.groups, *primitive.strides, *anchor.inputs[1].shape[2:]))
        axis = 1 if is_plain else -1
    elif not isinstance(primitive, p.MatMul):
        return None
    width = anchor.output.shape[axis]
    return axis if axis >= 0 and isinstance(width, int) and width > 0 and width % GATES == 0 else None


def keeps_columns(anchor: Node, node: Node) -> bool:
    """Whether a node may stand between the anchor and its gates."""
    places = (
        shaping.permutation_of(node.primitive, node.inputs[0].shape) if isinstance(node.primitive, p.View) else None
    )
    keeps_order = isinstance(node.primitive, p.Reshape) or bool(places and places[-1] == node.output.rank - 1)
    is_reshaped = isinstance(anchor.primitive, p.MatMul) and keeps_order
    return node.output.shape[-1:] == anchor.output.shape[-1:] if is_reshaped else isinstance(node.primitive, p.Map)


def gate_number(anchor: Node, node: Node) -> int | None:
    """Which half of the anchor's columns a node takes."""
    if (column := column_axis(anchor)) is None or not isinstance(node.primitive, p.View):
        return None
    whole = node.inputs[0].shape
    axis = len(whole) - anchor.output.rank + column
    if axis < 0 or whole[axis] != anchor.output.shape[column]:
        return None
    width = whole[axis] // GATES
    shape = shaping.with_extent(whole, axis, width)
    index = tuple(0 if extent == 1 else each.size for each, extent in zip(p.AXES, shape, strict=False))
    if node.output.shape != shape:
        return None
    halves = [shaping.with_extent(index, axis, index[axis] + number * width) for number in range(GATES)]
    return halves.index(taken) if (taken := node.primitive.at(index)) in halves else None


def gates_in(chain: Sequence[Node]) -> list[Node]:
    """The nodes of an epilogue that part its columns. They stand together, in their order."""
    return [node for node in chain[1:] if gate_number(chain[0], node) is not None]


def epilogue_shape(chain: Sequence[Node]) -> Shape:
    """The shape that an epilogue's index runs over: the anchor's result, or one gate of it."""
    shape, axis = chain[0].output.shape, column_axis(chain[0])
    return shape if axis is None or not gates_in(chain) else shaping.with_extent(shape, axis, shape[axis] // GATES)
