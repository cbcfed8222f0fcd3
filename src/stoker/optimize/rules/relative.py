"""Rules for the terms of relative position that an attention adds to its scores, as in Shaw et al. and DeBERTa."""

from __future__ import annotations

import functools

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import Array
from stoker.ir.folding import known_array, known_formula
from stoker.ir.graph import Value
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.ir.trace import constant, emit
from stoker.optimize import indexing
from stoker.optimize.indexing import Space
from stoker.optimize.rules.driver import Match, rule

_MOST_GROWTH = 4
"""Multiplying so many times the columns takes about as long as a lookup for each result."""
_ALIGNED_COLUMNS, _MAX_DEPTH = 16, 48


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


def _constant_diagonals(matrices: Value) -> Array | None:
    """From the bottom left to the top right, if these are all one constant Toeplitz matrix."""
    index = whole = Space.over(matrices.shape).index
    shape = matrices.shape[-2:]
    if matrices.node is not None and indexing.is_view(matrices):
        index, matrices = indexing.source_index(matrices.node, index), matrices.node.inputs[0]
    is_one = index[-2:] == whole[-2:] and matrices.shape[-2:] == shape and matrices.count == sizes.product(shape)
    if not is_one or matrices.count == 0 or (array := known_array(matrices)) is None:
        return None
    matrix = array.reshape(array.shape[-2:])
    return np.concatenate([matrix[:0:-1, 0], matrix[0]]) if (matrix[1:, 1:] == matrix[:-1, :-1]).all() else None


def _computed_diagonals(matrices: Value, count: Size) -> Value | None:
    """The same, and then the last again up to `count`, if they are computed from the column less the row alone."""
    rows, columns = matrices.shape[-2:]
    row, distance = Symbol("row"), Symbol("distance", -sizes.LARGEST, sizes.LARGEST)

    @functools.cache
    def visit(x: Value, index: Shape, depth: int) -> Value | None:
        node = x.node
        if x.array is not None and x.count == 1:
            return constant(x.array.reshape(()))
        if isinstance(x.primitive, p.Index):
            formula = x.primitive.at(index)
            if row in sizes.symbols_of([formula]) or sizes.axes_of([formula]):
                return None
            last = rows + columns - 2
            return shaping.indexed(
                (count,), lambda at: sizes.substitute(formula, {distance: sizes.minimum(at, last) - rows + 1}), x.dtype
            )
        if node is None or depth == _MAX_DEPTH:
            return None
        if indexing.is_view(x):
            return visit(node.inputs[0], indexing.source_index(node, index), depth + 1)
        if not isinstance(node.primitive, p.Map):
            return None
        operands = [visit(each, indexing.broadcast_index(each, index), depth + 1) for each in node.inputs]
        return None if None in operands else emit(node.primitive, *(each for each in operands if each is not None))

    found = visit(matrices, (*Space.over(matrices.shape[:-2]).index, row.size, row.size + distance.size), 0)
    return None if found is None else shaping.expand(found, (count,))


def _picked_columns(b: Value, indices: Value) -> Value | None:
    """For each diagonal of the indices, the column of a constant that it names."""
    assert b.array is not None
    columns, count = b.array.shape[-1], sizes.round_up(sizes.total(indices.shape[-2:]) - 1, _ALIGNED_COLUMNS)
    if sizes.at_most(_MOST_GROWTH * columns + 1, count):
        return None
    if (known := _constant_diagonals(indices)) is not None:
        known = np.pad(known, (0, -len(known) % _ALIGNED_COLUMNS), "edge")
        is_in_range = -columns <= known.min() and known.max() < columns
        return constant(np.ascontiguousarray(b.array[..., known])) if is_in_range else None
    picked = _computed_diagonals(indices, count)
    return None if picked is None else shaping.take(b, picked, b.rank - 1)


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
    if b.array is None or result.count == 0 or (picked := _picked_columns(b, indices[-1])) is None:
        return None
    wide, rows = emit(product.primitive, a, picked), x.shape[-2]
    shape = *wide.shape[:-1], result.shape[-1]
    skewed = shaping.view(wide, shape, lambda *at: [*at[:-1], at[-1] - at[-2] + rows - 1])
    return shaping.reshape(skewed, result.shape)
