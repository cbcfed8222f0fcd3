"""A normalisation that is quantised for one product, and is the residual of a later one, is stored only as bytes.

Its kernel leaves each row's statistics, and the later epilogue normalises again. That saves two fifths of its traffic.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from stoker.ir import primitives as p
from stoker.ir.graph import Node, Value
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Symbol
from stoker.loops import scalars
from stoker.loops.hints import size_hint
from stoker.loops.nests import store
from stoker.optimize import indexing
from stoker.optimize.flow import views_behind
from stoker.optimize.followers import OpenNest
from stoker.optimize.fusion import Fusion
from stoker.optimize.lowering import Lowering
from stoker.optimize.memory import Memory, laid_out

_FEWEST_ELEMENTS = 1 << 22
"""Fewer stay in a large GPU's cache, and the epilogue's further loads would cost more than the store."""
_MOST_STEPS = 6

Users = Mapping[Value, Sequence[Node | None]]


def _readers(value: Value, users: Users, fusion: Fusion) -> Iterator[Node | None]:
    for node in users[value]:
        if node is not None and isinstance(node.primitive, p.View | p.Reshape) and node.output not in fusion.stored:
            yield from _readers(node.output, users, fusion)
        else:
            yield node


def _is_cheap(node: Node) -> bool:
    if isinstance(node.primitive, p.Map):
        return node.primitive.op not in OPERATIONS or not OPERATIONS[node.primitive.op].costly
    return indexing.is_view(node.output) and node.inputs[0].count == node.output.count


def rematerialized(
    nest: OpenNest,
    memory: Memory,
    fusion: Fusion,
    users: Users,
    overwritten: Collection[Value],
    hints: Mapping[Symbol, int],
) -> OpenNest:
    """The nest with statistics in place of its first value, if that pays. In `memory` they take its place too."""
    value, followers = nest.value, nest.stores[1:]
    if size_hint(value.count, hints) < _FEWEST_ELEMENTS or any(item.buffer.dtype.itemsize > 1 for item in followers):
        return nest
    later = set(_readers(value, users, fusion)).difference(nest.nodes)
    assert value.node is not None
    pins = value.node.origin.pins
    if not any(later.issubset(chain[1:]) and chain[0].origin.pins == pins for chain in fusion.epilogues.values()):
        return nest

    lowering = Lowering(memory.locate, nest.space.axes())
    unrounded = lowering.compute(value.node, nest.space.index)
    steps = [node for node in lowering.nodes if node.output.count == value.count]
    operands = {x for node in steps for x in node.inputs if x.node not in steps}
    sources = [next(filter(memory.locate, views_behind(x)), x) for x in operands if x.count == value.count]
    if not all(map(_is_cheap, steps)) or sum(isinstance(node.primitive, p.Map) for node in steps) > _MOST_STEPS:
        return nest
    if len(sources) != 1 or sources[0] not in fusion.epilogues or sources[0] in overwritten:
        return nest
    statistics = [
        (x, index, element)
        for x, index, element in lowering.elements()
        if x in operands and any(isinstance(part, scalars.Reduction) for part in scalars.walk([element]))
    ]
    is_no_wider = memory.placements[sources[0]].buffer.dtype.itemsize <= nest.stores[0].buffer.dtype.itemsize
    if not (later and statistics and is_no_wider):
        return nest

    del memory.placements[value]
    memory.placements.update((x, laid_out(x, element.dtype)) for x, _, element in statistics)
    stores = [store(memory.placements[x].buffer, memory.placements[x].at(at), each) for x, at, each in statistics]
    exactly = scalars.Substitution({}, {scalars.convert(nest.stores[0].value, unrounded.dtype): unrounded})
    stores += [item.substituted(exactly) for item in followers]
    return dataclasses.replace(nest, stores=tuple(stores), tensors=nest.tensors[1:])
