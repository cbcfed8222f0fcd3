"""Makes one GEMM of the two that a gate multiplies, so that its epilogue sees both and neither reaches memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from stoker.ir import primitives as p
from stoker.ir import shaping
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.trace import emit, originating, retrace
from stoker.optimize.flow import graphs_in, users_of
from stoker.optimize.gates import column_axis
from stoker.optimize.rules.driver import log_rewrite, merged_origin, op_of
from stoker.optimize.rules.joining import joinable, joined
from stoker.optimize.rules.operands import weight_axis


def _meet(pair: Sequence[Node], users: Mapping[Value, Sequence[Node | None]], order: Mapping[Node, int]) -> bool:
    """Whether both results flow into one value by element-wise nodes alone."""
    first = pair[0]
    waiting = {user for anchor in pair for user in users[anchor.output]}
    while waiting and all(user in order for user in waiting):
        node = min((user for user in waiting if user), key=order.__getitem__)
        if not op_of(node) or node.origin.pins != first.origin.pins or node.output.shape != first.output.shape:
            return False
        if not (waiting := waiting - {node}):
            return True
        waiting |= set(users[node.output])
    return False


def _pairs(graph: Graph) -> list[list[Node]]:
    users, pairs = users_of(graph), []
    for inner in graphs_in(graph):
        order = {node: position for position, node in enumerate(inner.nodes)}
        alike: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in inner.nodes:
            if isinstance(node.primitive, p.MatMul | p.Conv) and column_axis(node) is not None:
                x, w = node.inputs
                if (spelling := joinable(w, weight_axis(node))) and node.origin.pins.output_type is None:
                    alike[x, node.primitive, node.origin.pins, spelling, w.shape].append(node)
        pairs += [pair for pair in alike.values() if len(pair) == 2 and _meet(pair, users, order)]
    return pairs


def merge_gates(graph: Graph) -> Graph:
    """f(x @ a, x @ b) takes the two halves of x @ [a, b]."""
    pairs = {pair[0]: pair for pair in _pairs(graph)}
    halves: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if (pair := pairs.get(node)) and (axis := column_axis(node)) is not None:
            origin, width = merged_origin(pair, node), node.output.shape[axis]
            log_rewrite("merge_gates", origin)
            with originating(origin):
                weights = joined([anchor.inputs[1] for anchor in pair], weight_axis(node))
                both = emit(node.primitive, inputs[0], weights)
                halves.update((each, shaping.narrow(both, axis, at * width, width)) for at, each in enumerate(pair))
        return [halves[node]] if node in halves else None

    return retrace(graph, visit) if pairs else graph
