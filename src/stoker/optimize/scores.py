"""An attention's score as an expression: which parts of its terms are computed inside the kernel, and how."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, working_dtype
from stoker.ir.graph import Node, Value
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.attention import Scores, scaled_product
from stoker.loops.buffers import Placement
from stoker.loops.scalars import Scalar
from stoker.optimize import indexing
from stoker.optimize.lowering import Lowering
from stoker.optimize.masks import as_band_matrix, as_progression

# Each head of each layer computes a term again, so a long or costly one is better stored. An exponential, which every
# score needs anyway, takes about this many steps.
_MAX_STEPS, _COSTLY_STEPS = 16, 8
_MAX_DEPTH, _MAX_MATRICES = 32, 2


def _score_shape(anchor: Node) -> Shape:
    q, k = anchor.inputs[:2]
    return (*q.shape[:3], k.shape[2])


@dataclass(frozen=True)
class _Part:
    """What computing a value inside the kernel takes."""

    stored: frozenset[Value] = frozenset()
    steps: frozenset[Node] = frozenset()
    is_positional: bool = False
    """It uses the key's position, so that it may tell which keys to skip."""
    matrices: int = 0
    """How many of its loads differ for each query and key."""


def stored_for_scores(anchor: Node, is_free: Callable[[Node], bool]) -> frozenset[Value]:
    """The values that an attention's terms read from memory. Only nodes that are `is_free` may be computed inside.

    Those are computed that spare a matrix of queries by keys, or that may tell which keys to skip.
    """
    axes = [sizes.new_axis(extent) for extent in _score_shape(anchor)]
    matrix_count = sizes.product(_score_shape(anchor)[2:])

    @functools.cache
    def visit(value: Value, index: Shape, depth: int) -> _Part:
        node, used = value.node, sizes.symbols_of(index)
        has_key, is_matrix = axes[3] in used, used.issuperset(axes[2:])
        is_formula = as_progression(value.array, index) is not None or as_band_matrix(value.array) is not None
        if is_formula or isinstance(value.primitive, p.Index):
            return _Part(is_positional=has_key)
        spanned = sizes.product(
            n for n, at in zip(value.shape, index, strict=True) if sizes.symbols_of([at]) & {*axes[2:]}
        )
        loaded = _Part(frozenset({value}), matrices=is_matrix and sizes.at_most(matrix_count, spanned))
        if node is None or depth == _MAX_DEPTH or not is_free(node):
            return loaded
        if indexing.is_view(value):
            return visit(node.inputs[0], indexing.source_index(node, index), depth + 1)
        if node.origin.pins != anchor.origin.pins:
            return loaded
        if isinstance(node.primitive, p.Map):
            parts = [visit(x, indexing.broadcast_index(x, index), depth + 1) for x in node.inputs]
        elif isinstance(node.primitive, p.Pad):
            parts = [visit(x, at, depth + 1) for x, at, _ in indexing.pieces(node, index)]
        else:
            return loaded
        whole = _Part(
            frozenset().union(*(part.stored for part in parts)),
            frozenset({node}).union(*(part.steps for part in parts)),
            any(part.is_positional for part in parts),
            sum(part.matrices for part in parts),
        )
        # A term as large as the scores would be written only to be read once.
        most_matrices = _MAX_MATRICES if value.count == sizes.product(_score_shape(anchor)) else 0
        is_useful = whole.is_positional or (is_matrix and whole.matrices <= most_matrices)
        return whole if is_useful and sum(map(_cost, whole.steps)) <= _MAX_STEPS else loaded

    index = [axis.size for axis in axes]
    return frozenset().union(*(visit(x, indexing.broadcast_index(x, index), 0).stored for x in anchor.inputs[3:]))


def _cost(node: Node) -> int:
    operation = OPERATIONS.get(node.primitive.op) if isinstance(node.primitive, p.Map) else None
    return _COSTLY_STEPS if operation and operation.costly else 1


class _ScoreLowering(Lowering):
    """Reads a constant that is a formula of position as that formula."""

    def _fetch(self, value: Value, index: Shape, mask: Size) -> Scalar:
        dtype = working_dtype(value.dtype)
        if (count := as_progression(value.array, index)) is not None:
            return scalars.position(count, dtype)
        if (band := as_band_matrix(value.array)) is None:
            return super()._fetch(value, index, mask)
        holds = band.holds(*index)
        if dtype == BOOL:
            return scalars.position(holds if band.inside else 1 - holds, BOOL)
        return scalars.choose(holds, scalars.literal(band.inside, dtype), scalars.literal(band.outside, dtype))


def lower_scores(anchor: Node, locate: Callable[[Value], Placement | None]) -> tuple[Scores, list[Node]]:
    """The scores of an attention, and the nodes that are computed in them."""
    attention, (q, k, _, *terms) = anchor.primitive, anchor.inputs
    assert isinstance(attention, p.Attention)
    axes, lowering = tuple(map(sizes.new_axis, _score_shape(anchor))), _ScoreLowering(locate)
    product = scaled_product(axes, q.dtype)
    elements = (lowering.at(term, [axis.size for axis in axes]) for term in terms)
    operands = [x if x.dtype == BOOL else scalars.convert(x, product.dtype) for x in elements]
    element = attention.modify(product, operands, scalars.apply)
    return Scores(attention, axes, element, q.dtype, q.shape[1] // k.shape[1]), list(lowering.nodes)
