"""Finds the values whose rounding errors a model magnifies, so that FP16's 11 bits are too few for them."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.optimize.flow import is_anchor, upstream_of, viewed

_STEEP_GAIN = 4
"""Filters of this norm turn activations of ordinary size into logits near 100, whose last digit in FP16 is 1/16."""
_MOST_TAPS = 49


def _is_map(node: Node, *ops: str) -> bool:
    return isinstance(node.primitive, p.Map) and node.primitive.op in ops


def indices_and_phases(graph: Graph, operands: Container[Value]) -> set[Value]:
    """What becomes an index or a phase, back to the nearest product or its operand."""

    def needs_every_digit(node: Node) -> bool:
        is_index = _is_map(node, "cast") and node.output.dtype.kind in "iu" and node.output.dtype.itemsize > 2
        return is_index or isinstance(node.primitive, p.NMS) or _is_map(node, "floor", "ceil", "sin", "cos", "rem")

    return upstream_of(graph, needs_every_digit, lambda n: not (is_anchor(n) or any(x in operands for x in n.outputs)))


def spectra(graph: Graph) -> set[Value]:
    """What reaches a logarithm through filters and magnitudes alone, as in a spectrogram.

    A faint band is the difference of large terms, and the logarithm makes its error count as much as a loud one's.
    """

    def passes(node: Node) -> bool:
        if not isinstance(node.primitive, p.Map):
            return not isinstance(node.primitive, p.Attention)
        constants = [x.array for x in node.inputs if x.array is not None]
        if _is_map(node, "max"):
            return any(floor.any() for floor in constants)  # A floor under the logarithm, but not a ReLU.
        is_scaling = _is_map(node, "mul", "div", "pow") and (bool(constants) or node.inputs[0] is node.inputs[1])
        return is_scaling or _is_map(node, "add", "sub", "neg", "abs", "sqrt", "cast")

    return upstream_of(graph, lambda node: _is_map(node, "log"), passes)


def _has_steep_filters(anchor: Node) -> bool:
    weights = viewed(anchor.inputs[1]).array
    outputs = anchor.output.shape[1 if isinstance(anchor.primitive, p.Conv) else -1]
    if weights is None or weights.dtype != np.float32 or not isinstance(outputs, int):
        return False
    return bool(np.vdot(weights, weights) > _STEEP_GAIN**2 * outputs)


def before_steep_outputs(graph: Graph, leading: Container[Value]) -> set[Value]:
    """All that leads to a last layer of great gain with a sigmoid after it, as in a mask that is nearly binary.

    Where the sigmoid crosses a half, the absolute error of very large logits shows. `leading` values reach a product.
    """
    logits = upstream_of(graph, lambda n: _is_map(n, "sigmoid") and n.output not in leading, lambda n: not is_anchor(n))

    def is_steep(node: Node) -> bool:
        return is_anchor(node) and node.output in logits and node.output not in leading and _has_steep_filters(node)

    return upstream_of(graph, is_steep, lambda _: True)


def steep_depthwise_filters(graph: Graph, leading: Container[Value]) -> set[Value]:
    """Those on the way to probabilities. Their few large taps cancel, and no tensor core needs them rounded."""
    before = upstream_of(graph, lambda n: _is_map(n, "sigmoid", "exp") and n.output not in leading, lambda _: True)
    convs = (n for n in graph.walk() if isinstance(n.primitive, p.Conv) and n.primitive.groups > 1)
    return {
        weights
        for node in convs
        if node.output in before and (weights := node.inputs[1]).array is not None and not node.origin.pins.precision
        if weights.shape[1] == 1 and sizes.at_most(sizes.product(weights.shape[2:]), _MOST_TAPS)
        if _has_steep_filters(node)
    }
