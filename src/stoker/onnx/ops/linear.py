"""Matrix products and the determinant."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import FLOATS
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.attributes import forwarded
from stoker.onnx.ops.numerics import widen, widened
from stoker.onnx.registry import onnx_op


@onnx_op("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return functions.matmul(a, b)


def scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS or factor.is_integer() else widen(x) * factor


@onnx_op("Gemm")
@forwarded
def gemm(a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: bool, transB: bool) -> Value:
    left = shaping.swap_last_axes(a) if transA and a.rank > 1 else a
    right = shaping.transpose(b, (1, 0) if transB else (0, 1))
    y = scaled(functions.matmul(left, right), alpha)
    if c is not None and beta != 0:
        addend = shaping.stretch(scaled(c, beta), y.shape)
        y = y + addend if y.dtype == addend.dtype else widen(y) + widen(addend)
    return functions.cast(y, a.dtype)


def square_matrices(x: Value) -> Value:
    *batch, order, _ = x.shape
    return shaping.reshape(shaping.with_shape(x, (*batch, order, order)), (sizes.product(batch), order, order))


def pivoted(matrices: Value, step: Size) -> tuple[Value, Value]:
    """With the row `step` and the one from there on that is strongest in that column swapped, and which that was."""
    matrix, row, column = (shaping.iota(matrices.shape, axis) for axis in range(3))
    strength = functions.where(row >= step, functions.absolute(shaping.narrow(matrices, 2, step, 1)), -1)
    best = functions.arg_extreme("max", strength, 1)
    source = functions.where(functions.equal(row, best), step, row)
    return shaping.gather(matrices, matrix, functions.where(functions.equal(row, step), best, source), column), best


@onnx_op("Det")
@widened
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting."""
    matrices = square_matrices(x)

    def eliminate(step: Size, carried: Sequence[Value]) -> control.Round:
        (rest, best), product = pivoted(carried[0], step), carried[1]
        top = shaping.narrow(rest, 1, step, 1)
        pivot = shaping.narrow(top, 2, step, 1)
        factors = functions.where(functions.equal(pivot, 0), 0, shaping.narrow(rest, 2, step, 1) / pivot)
        signed = functions.where(functions.equal(best, step), pivot, -pivot)
        return control.Round([rest - factors * top, product * signed])

    ones = shaping.full((matrices.shape[0], 1, 1), 1, x.dtype)
    return shaping.reshape(control.loop(eliminate, [matrices, ones], limit=matrices.shape[1])[1], x.shape[:-2])
