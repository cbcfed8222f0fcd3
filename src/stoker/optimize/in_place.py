"""Which results may take over the memory of their first operand, so that only what is new has to be written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.sizes import Size, Symbol
from stoker.loops.hints import size_hint


def prefix_condition(concat: Node) -> Size:
    """Whether, row-major, a concatenation starts with its first part."""
    assert isinstance(concat.primitive, p.Concat)
    return sizes.product(sizes.equal(extent, 1) for extent in concat.output.shape[: concat.primitive.axis])


def extends_input(node: Node | None, graph: Graph) -> bool:
    """Whether it makes an output of the graph by appending to an input, and may find that input at its start."""
    if node is None or not isinstance(node.primitive, p.Concat):
        return False
    is_between_ends = node.inputs[0].node is None and node.inputs[0] in graph.inputs and node.output in graph.outputs
    return is_between_ends and prefix_condition(node) != 0


def updated_in_branches(node: Node, graph: Graph, users: Mapping[Value, Sequence[Node | None]]) -> dict[int, Value]:
    """By an If's result: the graph's input that each branch gives back or scatters into, and that only the If reads."""
    assert isinstance(node.primitive, p.If)
    inside, found = {inner for body in node.primitive.bodies for inner in body.walk()}, {}
    for at, results in enumerate(zip(*(body.outputs for body in node.primitive.bodies), strict=True)):
        x, other = (x.node.inputs[0] if x.node in inside and isinstance(x.primitive, p.Scatter) else x for x in results)
        is_returned = users[x].count(None) != results.count(x)
        if x is other and x in graph.inputs and not is_returned and inside.issuperset(filter(None, users[x])):
            found[at] = x
    return {} if node.primitive.symbols or len(set(found.values())) < len(found) else found


class Overwrite(NamedTuple):
    """The Scatter that may overwrite a value, and the result that ends the chain of such Scatters."""

    scatter: Node
    last: Value


class _Reads:
    """When the values of a graph are last read, by position. A node that is computed inside other kernels reads its
    operands when they do.
    """

    def __init__(self, graph: Graph, stored: Collection[Value]) -> None:
        self.own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs if value in stored)}
        self.last = dict.fromkeys(graph.outputs, len(graph.nodes))
        self.users: defaultdict[Value, list[tuple[int, Node]]] = defaultdict(list)
        self.scatters: list[tuple[int, Node]] = []
        """Those whose data is in memory that is the graph's own, latest first."""
        for position, node in reversed(list(enumerate(graph.nodes))):
            moment = self.last.get(node.output, position) if self.is_inlined(node) else position
            for value in node.operands:
                self.last[value] = max(self.last.get(value, 0), moment)
                self.users[value].append((position, node))
            if isinstance(node.primitive, p.Scatter) and node.inputs[0] in self.own:
                self.scatters.append((position, node))

    def is_inlined(self, node: Node) -> bool:
        return len(node.outputs) == 1 and node.output not in self.own


def _has_scatter(graph: Graph) -> bool:
    return any(isinstance(node.primitive, p.Scatter) for node in graph.nodes)


def worth_storing(
    graph: Graph, stored: Collection[Value], in_epilogues: Collection[Node], hints: Mapping[Symbol, int]
) -> set[Value]:
    """Values that read a Scatter's data, and are smaller than the copy that computing them after it would cost."""
    found: set[Value] = set()
    if not _has_scatter(graph):
        return found
    reads = _Reads(graph, stored)
    for position, scatter in reads.scatters:
        x = scatter.inputs[0]
        pending, reached, late = [x], {x}, set()
        while pending:
            value = pending.pop()
            for at, user in reads.users[value]:
                is_late = reads.is_inlined(user) and reads.last.get(user.output, 0) > position
                if at > position or (is_late and user in in_epilogues):
                    late.add(value)
                elif is_late and user.output not in reached:
                    pending.append(user.output)
                    reached.add(user.output)
        if size_hint(sizes.total(value.count for value in late), hints) < size_hint(x.count, hints):
            found |= late
    return found


def find_overwrites(graph: Graph, stored: Collection[Value], shared: Collection[Value]) -> dict[Value, Overwrite]:
    """For the values that nothing reads after a Scatter into them, and whose buffer is not `shared` with others."""
    found: dict[Value, Overwrite] = {}
    if not _has_scatter(graph):
        return found
    reads = _Reads(graph, stored)
    for position, node in reads.scatters:
        x, result = node.inputs[0], node.output
        if x not in shared and reads.last[x] == position:
            found[x] = Overwrite(node, found[result].last if result in found else result)
    return found
