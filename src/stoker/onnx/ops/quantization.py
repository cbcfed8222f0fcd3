"""Quantised tensors. All are converted by `quantize` and `dequantize`, so rules need to match only one spelling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOATS, INT8, INT32, INTEGERS, UINT8, DType, working_dtype
from stoker.ir.graph import Value
from stoker.ir.low_precision import FLOAT8, NARROW_INTEGERS, convert
from stoker.ir.sizes import Size
from stoker.ir.trace import folding_constants
from stoker.onnx.ops.convolution import sliding, with_bias
from stoker.onnx.ops.numerics import is_zero
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of


def quantize(x: Value, scale: Value | None, zero: Value | None, dtype: DType, *, saturate: bool = True) -> Value:
    """`cast(clip(round(x / scale) + zero))`, where a float type neither rounds nor clips before its cast."""
    is_integer = dtype in INTEGERS or dtype in NARROW_INTEGERS
    y = x if scale is None else x / convert(scale, x.dtype)
    y = functions.cast(y, working_dtype(y.dtype))
    y = functions.round_even(y) if is_integer else y
    if zero is not None and not is_zero(convert(zero, y.dtype)):
        y = y + convert(zero, y.dtype)
    if is_integer:
        limits = ml_dtypes.iinfo(dtype)
        y = functions.clip(y, limits.min, limits.max)
    return convert(y, dtype, saturate=saturate)


def dequantize(x: Value, scale: Value, zero: Value | None) -> Value:
    """`(cast(x) - zero) * scale`, in float32."""
    # Even small weights stay bytes for now, so that a rule can multiply them as such. See `ir.encoded` for the rest.
    with folding_constants(x.dtype not in (INT8, UINT8, FLOAT8) or x.rank < 2):
        y = convert(x, FLOAT32)
    if zero is not None and not is_zero(convert(zero, FLOAT32)):
        y = y - convert(zero, FLOAT32)
    return y * convert(scale, FLOAT32)


def _placed(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point of the whole tensor, of each position on an axis or of each block, ready to broadcast."""
    if parameter.count == 1:
        return shaping.reshape(parameter, ())
    axis = x.resolve_axis(axis)
    extent = x.shape[axis]
    if block == 0:
        return shaping.reshape(parameter, (parameter.count, *[1] * (x.rank - 1 - axis)))
    blocks = shaping.with_shape(parameter, shaping.with_extent(x.shape, axis, sizes.ceil_div(extent, block)))
    return shaping.remap_axis(blocks, axis, extent, lambda at: at // block)


@onnx_op("QuantizeLinear")
@onnx_op("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8
    if zero is not None:
        dtype, zero = zero.dtype, _placed(zero, x, axis, block_size)
    if precision:
        x = functions.cast(x, dtype_of(precision))
    elif x.dtype not in FLOATS or x.dtype != scale.dtype:
        x = functions.cast(x, FLOAT32)
    return quantize(x, _placed(scale, x, axis, block_size), zero, dtype, saturate=saturate)


@onnx_op("DequantizeLinear")
@onnx_op("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    is_symmetric = zero is None or (zero.array is not None and not zero.array.astype(FLOAT32).any())
    zero = None if zero is None or is_symmetric else _placed(zero, x, axis, block_size)
    y = dequantize(x, _placed(scale, x, axis, block_size), zero)
    return convert(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    low, high = (
        functions.apply(op, shaping.reshape(functions.reduce(op, x, range(x.rank)), ()), 0) for op in ("min", "max")
    )
    scale = functions.where(functions.equal(low, high), 1, (high - low) / 255)
    zero = quantize(-low, scale, None, UINT8)
    return quantize(x, scale, zero, UINT8), scale, zero


def _per_row(parameter: Value) -> Value:
    return shaping.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter


def _as_matrices(a: Value, b: Value) -> tuple[Value, Value, list[int]]:
    """Vectors as a row and a column, and the axes that their product then has too many."""
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    return shaping.with_rank(a, 2), _per_row(b), added


@onnx_op("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """The bytes are multiplied as they are, and sums of rows and columns make up for the zero points."""
    a, b, added = _as_matrices(a, b)
    y = functions.matmul(a, b)
    rows, columns = (functions.reduce("add", functions.cast(x, INT32), [axis]) for x, axis in ((a, -1), (b, -2)))
    if a_zero is not None and not is_zero(a_zero):
        shift = functions.cast(_per_row(a_zero), INT32)
        y, rows = y - shift * columns, rows - shift * a.shape[-1]
    if b_zero is not None and not is_zero(b_zero):
        y = y - rows * functions.cast(b_zero, INT32)
    return shaping.squeeze(y, *added)


@onnx_op("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, group: int, **attributes: Any
) -> Value:
    movement = sliding(x, w.shape[2:], **attributes)
    shift = None if x_zero is None or is_zero(x_zero) else shaping.reshape(x_zero, ())
    if shift is not None:
        x = shaping.pad(x, (0, 0, *movement["before"]), (0, 0, *movement["after"]), shift)
        no_padding: Sequence[Size] = (0,) * (x.rank - 2)
        movement = {**movement, "before": no_padding, "after": no_padding}
    y = functions.conv(x, w, groups=group, **movement)
    filters = functions.cast(w, INT32)
    if w_zero is not None and not is_zero(w_zero):
        sums = functions.conv(x, shaping.full((group, *w.shape[1:]), 1, w.dtype), groups=group, **movement)
        sums = shaping.remap_axis(sums, 1, w.shape[0], lambda channel: channel // (w.shape[0] // group))
        w_zero = functions.cast(w_zero, INT32)
        y, filters = y - sums * _placed(w_zero, y, 1), filters - _placed(w_zero, w, 0)
    if shift is not None:
        y = y - _placed(functions.reduce("add", filters, range(1, w.rank)), y, 1) * functions.cast(shift, INT32)
    return y


def _requantize(sums: Value, scales: tuple[Value, Value, Value], zero: Value) -> Value:
    first, second, output = (convert(scale, FLOAT32) for scale in scales)
    return quantize(functions.cast(sums, FLOAT32) * (first * second / output), None, zero, zero.dtype)


@onnx_op("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    a, b, added = _as_matrices(a, b)
    if a.dtype in INTEGERS and b.dtype in INTEGERS:
        sums = matmul_integer(a, b, a_zero, b_zero)
    else:
        one = functions.as_value(1, FLOAT32)
        sums = functions.matmul(dequantize(a, one, _per_row(a_zero)), dequantize(b, one, b_zero))
    return shaping.squeeze(_requantize(sums, (_per_row(a_scale), b_scale, _per_row(y_scale)), _per_row(y_zero)), *added)


@onnx_op("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    group: int,
    **attributes: Any,
) -> Value:
    sums = with_bias(conv_integer(x, w, x_zero, w_zero, group=group, **attributes), bias)
    return _requantize(sums, (x_scale, _placed(w_scale, sums, 1), y_scale), y_zero)
