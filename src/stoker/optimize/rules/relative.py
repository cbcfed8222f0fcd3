"""Rules for the terms of relative position that an attention adds to its scores, as in Shaw et al. and DeBERTa."""

from __future__ import annotations

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import Array
from stoker.ir.folding import known_array, known_formula
from stoker.ir.graph import Value
from stoker.ir.trace import constant, emit
from stoker.optimize import indexing
from stoker.optimize.indexing import Space
from stoker.optimize.rules.driver import Match, rule

_MOST_GROWTH = 4
"""Multiplying so many times the columns takes about as long as a lookup for each result."""
_ALIGNED_COLUMNS = 16


def _unrepeated(a: Value, b: Value) -> tuple[Value, Value] | None:
    """If b repeats some constant matrices along its batch: the operands with that axis cut in two, and one of each."""
    view = b.primitive
    if b.rank != 3 or not isinstance(view, p.View) or b.node is None or a.shape[0] != b.shape[0]:
        return None
    (source,) = b.node.inputs
    period = source.count // sizes.maximum(b.shape[1] * b.shape[2], 1)
    if source.array is None or not isinstance(period, int) or period < 1 or b.shape[0] % period != 0:
        return None
    repeat, member, *matrix = Space.over((b.shape[0] // period, period, *b.shape[1:])).index
    if view.at((repeat * period + member, *matrix)) != view.at((member, *matrix)):
        return None
    once = shaping.view(source, (1, period, *b.shape[1:]), lambda _, *at: view.at(at))
    return shaping.reshape(a, (a.shape[0] // period, period, *a.shape[1:])), once


@rule(p.MatMul)
def share_repeated_weights(match: Match, a: Value, b: Value) -> Value | None:
    """Each head's weights, repeated for every sequence of a batch, are broadcast instead."""
    operands = _unrepeated(a, b)
    return operands and shaping.reshape(emit(match.node.primitive, *operands), match.node.output.shape)


def _diagonals(indices: Value) -> Array | None:
    """From the bottom left to the top right, if these are all one constant Toeplitz matrix."""
    index = whole = Space.over(indices.shape).index
    shape = sizes.static(indices.shape[-2:])
    if indices.node is not None and indexing.is_view(indices):
        index, indices = indexing.source_index(indices.node, index), indices.node.inputs[0]
    is_one_matrix = index[-2:] == whole[-2:] and indices.shape[-2:] == shape and indices.count == sizes.product(shape)
    if not is_one_matrix or indices.count == 0 or (array := known_array(indices)) is None:
        return None
    matrix = array.reshape(array.shape[-2:])
    return np.concatenate([matrix[:0:-1, 0], matrix[0]]) if (matrix[1:, 1:] == matrix[:-1, :-1]).all() else None


@rule(p.Gather)
def multiply_along_diagonals(match: Match, x: Value, *indices: Value) -> Value | None:
    """(a @ b)[i, f(j - i)] == (a @ b[:, f])[i, j - i]. The lookup moves into the weights, and leaves a strided view."""
    product, result = match.producer(x, p.MatMul), match.node.output
    if product is None or result.shape[:-1] != x.shape[:-1] or indices[-1].shape[-2:] != result.shape[-2:]:
        return None
    index = Space.over(result.shape).index
    if any(known_formula(value, index) != at for value, at in zip(indices[:-1], index, strict=False)):
        return None
    a, b = _unrepeated(*product.inputs) or product.inputs
    if b.array is None or (picked := _diagonals(indices[-1])) is None:
        return None
    columns, rows = b.array.shape[-1], x.shape[-2]
    if len(picked) > _MOST_GROWTH * columns or picked.min() < -columns or picked.max() >= columns:
        return None
    picked = np.pad(picked, (0, -len(picked) % _ALIGNED_COLUMNS), "edge")
    wide = emit(product.primitive, a, constant(np.ascontiguousarray(b.array[..., picked])))
    shape = *wide.shape[:-1], result.shape[-1]
    skewed = shaping.view(wide, shape, lambda *at: [*at[:-1], at[-1] - at[-2] + rows - 1])
    return shaping.reshape(skewed, result.shape)
