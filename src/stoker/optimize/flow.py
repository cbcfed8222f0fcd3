"""Where the values of a graph come from and go to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOATS, INT8, UINT8
from stoker.ir.functions import scalar_constant
from stoker.ir.graph import Graph, Node, Value

_STEEP_FUNCTIONS = frozenset({"floor", "ceil", "rem", "log", "sqrt", "pow"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


def users_of(graph: Graph) -> defaultdict[Value, list[Node | None]]:
    """The nodes that read each value, in bodies too. None stands for leaving a graph as its output."""
    users: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.walk():
        for value in dict.fromkeys(node.inputs):
            users[value].append(node)
    for inner in graphs_in(graph):
        for value in inner.outputs:
            users[value].append(None)
    return users


def graphs_in(graph: Graph) -> list[Graph]:
    return [graph, *(body for node in graph.walk() for body in node.primitive.bodies)]


def is_anchor(node: Node) -> bool:
    return isinstance(node.primitive, p.MatMul | p.Conv | p.Attention)


def views_behind(value: Value) -> list[Value]:
    """The value, what it is a view of, and so on."""
    chain = [value]
    while (node := chain[-1].node) is not None and isinstance(node.primitive, p.View | p.Reshape):
        chain.append(node.inputs[0])
    return chain


def viewed(value: Value) -> Value:
    """What the value is a view of, or the value itself."""
    return views_behind(value)[-1]


def upstream_of(graph: Graph, is_sink: Callable[[Node], bool], passes: Callable[[Node], bool]) -> set[Value]:
    """The values that reach a sink by way of nodes that pass them on."""
    found: set[Value] = set()
    for node in reversed(list(graph.walk())):
        if is_sink(node) or (not found.isdisjoint(node.outputs) and passes(node)):
            found.update(node.inputs)
    return found


def _is_sum(node: Node) -> bool:
    """Whether the last bits of the result depend on an order of summation that no specification fixes."""
    primitive = node.primitive
    is_total = isinstance(primitive, p.Reduce) and primitive.op == "add" and node.output.dtype in FLOATS
    return is_total or is_anchor(node) or isinstance(primitive, p.Softmax)


def _magnified_by(node: Node) -> Sequence[Value]:
    """The operands whose last bit can change the result outright: at a step, a pole or the edge of a domain."""
    if node.primitive.bodies:
        return node.inputs
    if not isinstance(node.primitive, p.Map) or node.inputs[0].dtype not in FLOATS:
        return ()
    op = node.primitive.op
    if op in _COMPARISONS:
        # Activations test the sign, and are continuous there.
        is_harmless = node.inputs[0] is node.inputs[1] or any(scalar_constant(x) == 0 for x in node.inputs)
        return () if is_harmless else node.inputs
    if op in _STEEP_FUNCTIONS or (op == "cast" and node.output.dtype not in FLOATS):
        return node.inputs
    return node.inputs[1:] if op == "div" else ()


def tolerant_values(graph: Graph) -> set[Value]:
    """The values whose rounding a rewrite may change: they come from a sum, and nothing magnifies their last bits.

    All other arithmetic is done as the model writes it, so what cancels exactly there does so here.
    """
    nodes = list(graph.walk())
    inexact: set[Value] = set()
    for node in nodes:
        if (is_sum := _is_sum(node)) or not inexact.isdisjoint(node.inputs):
            # Quantised bytes stand for floats, whereas a wider integer is an index, and exact again.
            kinds = {*FLOATS, INT8, UINT8, *(x.dtype for x in node.inputs if x in inexact)}
            inexact.update(x for x in node.outputs if is_sum or x.dtype in kinds)
    roundings = {node for node in nodes if isinstance(node.primitive, p.Map) and node.primitive.op == "round"}
    magnified = {value for body in graphs_in(graph)[1:] for value in body.outputs}
    for node in reversed(nodes):
        magnified.update(_magnified_by(node))
        if not (magnified.isdisjoint(node.outputs) or node in roundings or _is_sum(node)):
            magnified.update(node.inputs)
    # Quantising moves a value far more than its last bit does, and the whole numbers that it gives are exact.
    return inexact - (magnified - {node.output for node in roundings})
