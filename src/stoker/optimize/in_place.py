"""Which results may take over the memory of their first operand, so that only what is new has to be written."""

from __future__ import annotations

from collections.abc import Collection

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.sizes import Size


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


def _last_reads(graph: Graph, in_memory: Collection[Value]) -> dict[Value, int]:
    """By position. A node that is computed inside other kernels reads its operands when they do."""
    found = dict.fromkeys(graph.outputs, len(graph.nodes))
    for position, node in reversed(list(enumerate(graph.nodes))):
        is_inlined = len(node.outputs) == 1 and node.output not in in_memory
        moment = found.get(node.output, position) if is_inlined else position
        for value in node.operands:
            found[value] = max(found.get(value, 0), moment)
    return found


def last_versions(graph: Graph, stored: Collection[Value], shared: Collection[Value]) -> dict[Value, Value]:
    """For each value that a Scatter may overwrite, the result that ends its chain of such Scatters.

    It has to be in memory that is the graph's own and not `shared` with other values, and be read by nothing later.
    """
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs if value in stored)}
    last_reads = _last_reads(graph, own)
    found: dict[Value, Value] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        x = node.inputs[0] if isinstance(node.primitive, p.Scatter) else None
        if x in own and x not in shared and last_reads[x] == position:
            found[x] = found.get(node.output, node.output)
    return found
