"""Portable simplification: identities that hold on every target, applied before any choice of precision or layout."""

from __future__ import annotations

from stoker.ir.dtypes import INT8, UINT8
from stoker.ir.graph import Graph
from stoker.ir.low_precision import FLOAT8
from stoker.optimize.rules import attention, identities, integers, pooling, relative, repeats, weights
from stoker.optimize.rules.concatenations import compute_before_interleaving, nest_concatenations
from stoker.optimize.rules.driver import rewrite
from stoker.optimize.rules.gates import merge_gates
from stoker.optimize.rules.narrowing import compute_only_what_is_read
from stoker.optimize.rules.siblings import merge_siblings


def simplify(graph: Graph, *, has_float8: bool = False, has_winograd: bool = False) -> Graph:
    """FP8 is multiplied as such only if the device `has_float8`. Elsewhere its decoded values are, which is faster.

    One that `has_winograd` gains more from that than from the smaller windows of a convolution before its upsampling.
    """
    if any(value.dtype in (INT8, UINT8, FLOAT8) for node in graph.walk() for value in (*node.inputs, *node.outputs)):
        products = [integers.multiply_bytes, *[integers.multiply_float8] * has_float8]
        graph = rewrite(graph, (weights.fold_pad_into_conv, pooling.quantize_before_pooling, *products), fold=False)
    # Attention goes before the weights, because it applies a scale for free and a weight would have to be copied.
    graph = rewrite(graph, (*identities.RULES, *attention.RULES, relative.multiply_along_diagonals))
    graph = rewrite(graph, (*identities.RULES, weights.fold_scale_into_weights, weights.fold_pad_into_conv))
    # A query that is narrowed to one token is no longer a sibling of its keys and values.
    graph = merge_siblings(merge_gates(compute_only_what_is_read(graph)))
    last = weights.add_by_convolving, weights.fold_batch_into_rows, weights.keep_rows_in_order
    once = [
        weights.shuffle_whole_pixels,
        repeats.multiply_before_repeating,
        *[repeats.convolve_before_upsampling] * (not has_winograd),
    ]
    graph = rewrite(
        graph, (relative.share_repeated_weights, *once, *last, identities.drop_zero_bias, identities.compose_reshapes)
    )
    return compute_before_interleaving(nest_concatenations(graph))
