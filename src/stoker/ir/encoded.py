"""Weights that stay encoded: the nodes that decode them from codes, scales and zero points are not folded.

So the portable graph holds the codes. Kernels decode them as they load, or a recipe does when the engine loads.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.dtypes import ARITHMETIC, FLOATS, INT8, UINT8, Array
from stoker.ir.evaluate import evaluate
from stoker.ir.graph import Graph, Node, Primitive, Value
from stoker.ir.storage import LEAST_COMPRESSED

STEPS = (p.Map, p.View, p.Reshape, p.Gather, p.Concat, p.Pad)
"""What a decoding is made of."""

_MOST_STEPS = 40
_MOST_GROWTH = 4
_is_decoded: weakref.WeakKeyDictionary[Value, bool] = weakref.WeakKeyDictionary()


def starts_decoding(primitive: Primitive, inputs: Sequence[Value]) -> bool:
    """Whether a node widens a large constant matrix of codes."""
    codes = inputs[0].array if isinstance(primitive, p.Map) else None
    if not isinstance(primitive, p.Map) or codes is None or codes.ndim < 2 or codes.size < LEAST_COMPRESSED:
        return False
    if primitive.op == "cast":
        return codes.dtype in (INT8, UINT8) and primitive.dtype in FLOATS
    return primitive.op == "bitcast" and codes.dtype not in ARITHMETIC


def repeats_in_blocks(primitive: Primitive, inputs: Sequence[Value]) -> bool:
    """Whether a node gives each element of a large matrix its block's scale or zero point."""
    if not isinstance(primitive, p.View) or len(primitive.shape) < 2:
        return False
    atoms = (atom for formula in primitive.index for monomial, _ in sizes.terms_of(formula) for atom in monomial)
    is_blocked = {atom.op for atom in atoms if isinstance(atom, sizes.Operation)} == {"//"}
    count = sizes.product(primitive.shape)
    return is_blocked and sizes.at_most(LEAST_COMPRESSED, count) and not sizes.at_most(count, inputs[0].count)


def derivation(value: Value) -> Graph | None:
    """The few nodes that compute a value from constants alone, if none gives far more than the largest of those."""
    nodes: dict[Node, None] = {}
    pending, largest = [value], 0
    while pending:
        last = pending[-1]
        if last.array is not None or last.node in nodes:
            pending.pop()
        elif last.node is None or not isinstance(last.primitive, STEPS) or len(nodes) + len(pending) > _MOST_STEPS:
            return None
        elif unknown := [x for x in last.node.inputs if x.array is None and x.node not in nodes]:
            pending.append(unknown[0])
        else:
            largest = max([largest, *(x.array.size for x in last.node.inputs if x.array is not None)])
            nodes[last.node] = None
    is_modest = all(sizes.at_most(node.output.count, _MOST_GROWTH * largest) for node in nodes)
    is_fixed = is_modest and all(node.symbols().issubset(p.AXES) for node in nodes)
    return Graph((), tuple(nodes), (value,)) if is_fixed else None


def is_decoded(value: Value) -> bool:
    """Whether it is a constant that was left unfolded for the sake of its codes."""
    if value not in _is_decoded:
        nodes = graph.nodes if (graph := derivation(value)) else ()
        _is_decoded[value] = any(starts_decoding(node.primitive, node.inputs) for node in nodes)
    return _is_decoded[value]


def derived_array(value: Value) -> Array | None:
    """The elements of a constant, or of a value that has a `derivation`."""
    graph = derivation(value)
    return None if graph is None else evaluate(graph, [])[0]
