"""What fusion must know of normalisations whose statistics take a kernel of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.sizes import Shape, Symbol
from stoker.optimize.flow import users_of


def across_memory(graph: Graph) -> set[Value]:
    """The statistics of each channel of a convolution's result. Its channels lie side by side, so a row does not."""
    channels_last: set[Value] = set()
    found: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.primitive, p.Conv):
            channels_last.add(node.output)
        elif isinstance(node.primitive, p.Reduce):
            if node.inputs[0] in channels_last and 1 not in node.primitive.axes and node.output.shape[1] != 1:
                found.add(node.output)
        elif isinstance(node.primitive, p.Map | p.View | p.Reshape | p.Pad | p.Concat):
            value, is_joined = node.output, isinstance(node.primitive, p.Concat)
            if any(x in found and x.count == value.count for x in node.inputs):
                found.add(value)
            elif any(x in channels_last and (is_joined or x.shape[:2] == value.shape[:2]) for x in node.inputs):
                channels_last.add(value)
    return found


def stored_differences(graph: Graph, stored: Collection[Value], statistics: Collection[Value]) -> dict[Value, Value]:
    """Each stored `x - mean` that a variance squares, with its mean. It costs less to subtract again."""
    differences = {
        node.output: node.inputs[1]
        for node in graph.nodes
        if isinstance(node.primitive, p.Map) and node.primitive.op == "sub" and node.output in stored
        if node.inputs[1] in statistics and node.inputs[1].count != node.output.count
    }
    users = users_of(graph) if differences else {}
    return {
        x: mean
        for x, mean in differences.items()
        if None not in users[x] and any(user and user.inputs == (x, x) for user in users[x])
    }


def scatters_columns(index: Shape, column: Symbol | None) -> bool:
    """Whether an anchor's neighbouring columns are far apart in every layout of a tensor that has them at `index`."""
    if column is None:
        return False
    first, second = ([sizes.substitute(at, {column: step}) for at in index] for step in (0, 1))
    return all(after - before != 1 for before, after in zip(first, second, strict=True))


def is_cast(node: Node) -> bool:
    return isinstance(node.primitive, p.Map) and node.primitive.op == "cast"


def is_reduced(value: Value, nodes: Sequence[Node], users: Mapping[Value, Sequence[int]]) -> bool:
    """Whether a reduction reads the value, or a cast of it. `users` are positions among the nodes."""
    readers = [nodes[at] for at in users[value] if at < len(nodes)]
    return any(isinstance(node.primitive, p.Reduce) for node in readers) or any(
        is_reduced(node.output, nodes, users) for node in filter(is_cast, readers)
    )
