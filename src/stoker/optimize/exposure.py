"""Which tensors of the source model can be read from a stored value's memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.graph import Node, Value
from stoker.ir.primitives import AXES
from stoker.ir.sizes import Shape
from stoker.loops.buffers import Placement
from stoker.loops.regions import StoredTensor
from stoker.optimize import indexing
from stoker.optimize.memory import Memory, strided


def tensors_in(value: Value, memory: Memory, users: Mapping[Value, Sequence[Node | None]]) -> tuple[StoredTensor, ...]:
    """The value itself if it has a name. Or else what it was arranged from, or the parts that are cut from it."""
    placement = memory.placements[value]
    if value.names:
        return (StoredTensor(tuple(value.names), placement),)
    return tuple(_before(value, placement)) or tuple(_after(value, memory, users)) or (StoredTensor((), placement),)


def _before(value: Value, placement: Placement) -> Iterator[StoredTensor]:
    steps: list[Node] = []
    while not value.names and value.node is not None and indexing.is_view(value):
        steps.append(value.node)
        value = value.node.inputs[0]
    space = indexing.Space.over(value.shape)
    index: Shape | None = space.index
    for node in reversed(steps):
        index = None if index is None else indexing.result_index(node, index)
    if value.names and index is not None and (found := strided(placement, index, value.shape, space)):
        yield StoredTensor(tuple(value.names), found)


def _after(value: Value, memory: Memory, users: Mapping[Value, Sequence[Node | None]]) -> Iterator[StoredTensor]:
    known = sizes.symbols_of(value.shape)
    for node in users[value]:
        if node is None or len(node.outputs) != 1 or not indexing.is_view(node.output):
            continue
        # A size that is read from data later has no value yet.
        if not all(symbol in known or symbol in AXES for symbol in node.symbols()):
            continue
        if not node.output.names:
            yield from _after(node.output, memory, users)
        elif (placement := memory.locate_view(node.output)) is not None:
            yield StoredTensor(tuple(node.output.names), placement)
