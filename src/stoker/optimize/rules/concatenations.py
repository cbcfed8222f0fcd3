"""Rewrites that let anchors write straight into a concatenation, with all of their epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.sizes import Shape
from stoker.ir.trace import emit, originating, retrace
from stoker.optimize.flow import graphs_in, users_of, viewed
from stoker.optimize.rules.driver import log_rewrite

_LONGEST_CHAIN = 32


def nest_concatenations(graph: Graph) -> Graph:
    """[a, b, c] == [[a, b], c], where [a, b] is needed too. So all layers of a dense block share one buffer."""
    joins = [node for node in graph.walk() if isinstance(node.primitive, p.Concat)]
    known = {(node.primitive, node.inputs, node.origin.pins): node for node in joins}
    inner: dict[Node, tuple[Node, bool]] = {}
    for node in joins:
        for parts, is_first in ((node.inputs[:-1], True), (node.inputs[1:], False)):
            if shorter := known.get((node.primitive, parts, node.origin.pins)):
                inner.setdefault(node, (shorter, is_first))

    def nested(node: Node, inputs: Sequence[Value]) -> Value:
        after: list[tuple[Value, bool]] = []
        while node in inner:
            node, is_first = inner[node]
            after.append((inputs[-1 if is_first else 0], is_first))
            inputs = inputs[:-1] if is_first else inputs[1:]
        whole = emit(node.primitive, *inputs)
        for part, is_first in reversed(after):
            whole = emit(node.primitive, *((whole, part) if is_first else (part, whole)))
        return whole

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in inner:
            return None
        log_rewrite("nest_concatenations", node.origin)
        return [shaping.with_shape(nested(node, inputs), node.output.shape)]

    return retrace(graph, visit) if inner else graph


def _is_interleaving(node: Node, users: Mapping[Value, Sequence[Node | None]]) -> bool:
    """Whether it ends what `phases.convolve_in_phases` makes of several convolutions."""

    def is_phase(value: Value) -> bool:
        source = viewed(value)
        is_joined = isinstance(value.primitive, p.Concat) and value.node and all(map(is_phase, value.node.inputs))
        return len(users[value]) == 1 and bool(is_joined or isinstance(source.primitive, p.Conv))

    if not isinstance(node.primitive, p.Reshape) or not isinstance(node.inputs[0].primitive, p.Concat):
        return False
    shape = node.inputs[0].shape
    merged = (*shape[:2], *(length * stride for length, stride in zip(shape[2::2], shape[3::2], strict=False)))
    return len(shape) % 2 == 0 and node.output.shape == merged and is_phase(node.inputs[0])


def _chain_after(first: Node, users: Mapping[Value, Sequence[Node | None]], graph: Graph) -> list[Node]:
    """The element-wise nodes that follow, up to the last value through which all of them flow."""
    positions: dict[Node | None, int] = {node: position for position, node in enumerate(graph.nodes)}
    chain, length, waiting = [first], 1, list[int]()
    while len(chain) < _LONGEST_CHAIN:
        for user in users[chain[-1].output]:
            if (position := positions.get(user, len(positions))) not in waiting:
                heapq.heappush(waiting, position)
        if not waiting or (position := heapq.heappop(waiting)) == len(positions):
            break
        node = graph.nodes[position]
        if not isinstance(node.primitive, p.Map) or node.output.shape != first.output.shape:
            break
        if node.origin.pins != first.origin.pins or node.origin.pins.output_type:
            break
        chain.append(node)
        length = length if waiting else len(chain)
    return chain[:length]


def _for_each_part(value: Value, change: Callable[[Value, Shape], Value], corner: Shape) -> Value:
    """The concatenations' result with each part changed, which is told where it starts."""
    if value.node is None or not isinstance(concat := value.primitive, p.Concat):
        return change(value, corner)
    starts = sizes.running_totals(part.shape[concat.axis] for part in value.node.inputs)
    corners = (shaping.with_extent(corner, concat.axis, corner[concat.axis] + start) for start in starts)
    return emit(concat, *(_for_each_part(x, change, at) for x, at in zip(value.node.inputs, corners, strict=False)))


def compute_before_interleaving(graph: Graph) -> Graph:
    """f(interleave(a, b)) == interleave(f(a), f(b)), so that f is the epilogue of each phase's convolution."""
    users = users_of(graph)
    found = (_chain_after(n, users, g) for g in graphs_in(graph) for n in g.nodes if _is_interleaving(n, users))
    chains: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    for chain in found:
        if len(chain) > 1 and taken.isdisjoint(chain):
            chains[chain[-1]] = chain
            taken.update(chain)
    operands: dict[Node, tuple[Value, ...]] = {}

    def visit(last: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        operands[last] = inputs
        if last not in chains:
            return None
        log_rewrite("compute_before_interleaving", last.origin)
        first, *rest = chains[last]
        (joined,) = operands[first]

        def changed(part: Value, corner: Shape) -> Value:
            values = {first.output: part}
            for node in rest:
                pairs = zip(node.inputs, operands[node], strict=True)
                with originating(node.origin):
                    own = [values[old] if old in values else _part_of(new, joined, part, corner) for old, new in pairs]
                    values[node.output] = emit(node.primitive, *own)
            return values[last.output]

        with originating(first.origin):
            return [emit(first.primitive, _for_each_part(joined, changed, (0,) * joined.rank))]

    return retrace(graph, visit) if chains else graph


def _part_of(x: Value, joined: Value, part: Value, corner: Shape) -> Value:
    """What a part meets of a tensor that broadcasts against the interleaved whole."""
    if x.rank == 0:
        return x
    extents = (*x.shape[:2], *(n for n in x.shape[2:] for _ in range(2)))
    shape = [1 if extent == 1 else own for extent, own in zip(extents, part.shape, strict=True)]

    def source(*at: sizes.Size) -> list[sizes.Size]:
        at = tuple(own + start for own, start in zip(at, corner, strict=True))
        return [*at[:2], *(at[axis] * joined.shape[axis + 1] + at[axis + 1] for axis in range(2, len(at), 2))]

    return shaping.view(x, shape, source)
