"""The 8-bit operators that onnxruntime's quantisers and optimiser write."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from stoker.errors import ModelError
from stoker.ir import functions, shaping
from stoker.ir.dtypes import FLOAT32, INT32, INT64, UINT32, UNSIGNED
from stoker.ir.graph import Value
from stoker.onnx.attributes import forwarded
from stoker.onnx.ops import activations, normalization, pooling, recurrent
from stoker.onnx.ops.channels_last import in_layout
from stoker.onnx.ops.contrib import embedded
from stoker.onnx.ops.quantization import (
    dequantize,
    dynamic_quantize_linear,
    matmul_integer,
    quantize,
    quantized_conv,
)
from stoker.onnx.registry import contrib_op


def _scalar(x: Value | None) -> Value | None:
    return None if x is None else shaping.reshape(x, ())


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, shaping.reshape(scale, ()), _scalar(zero))


def _rounded(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize(y, _scalar(scale), _scalar(zero), like.dtype if zero is None else zero.dtype)


def _register_unary(name: str, function: Callable[..., Value]) -> None:
    @contrib_op(name)
    def unary(
        x: Value, scale: Value, zero: Value | None, y_scale: Value, y_zero: Value | None, **attributes: Any
    ) -> Value:
        return _rounded(forwarded(function)(_real(x, scale, zero), **attributes), y_scale, y_zero, x)


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @contrib_op(name)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None,
    ) -> Value:
        return _rounded(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), y_scale, y_zero, a)


def _sigmoid(x: Value) -> Value:
    return functions.sigmoid(x)


def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha=alpha)


def _softmax(x: Value, *, axis: int = -1, opset: int = 13) -> Value:
    return normalization.softmax(x, axis=axis, opset=opset)


def _average_pool(x: Value, *, channels_last: bool = False, **attributes: Any) -> Value:
    return in_layout(channels_last, lambda x: forwarded(pooling.average_pool)(x, **attributes), x)


def _global_average_pool(x: Value, *, channels_last: bool = False) -> Value:
    return in_layout(channels_last, pooling.global_average_pool, x)


def _reduce_mean(x: Value, *, axes: Sequence[int] = (), keepdims: bool = True) -> Value:
    chosen = axes or range(x.rank)
    return functions.mean(x, chosen) if keepdims else shaping.squeeze(functions.mean(x, chosen), *chosen)


_register_binary("QLinearAdd", operator.add)
_register_binary("QLinearMul", operator.mul)
_register_unary("QLinearSigmoid", _sigmoid)
_register_unary("QLinearLeakyRelu", _leaky_relu)
_register_unary("QLinearSoftmax", _softmax)
_register_unary("QLinearAveragePool", _average_pool)
_register_unary("QLinearGlobalAveragePool", _global_average_pool)
_register_unary("QLinearReduceMean", _reduce_mean)


def _reals(operands: Sequence[Value]) -> list[Value]:
    if not operands or len(operands) % 3 or None in operands:
        raise ModelError("each of its tensors needs a scale and a zero point")
    return [_real(*operands[at : at + 3]) for at in range(0, len(operands), 3)]


@contrib_op("QLinearConcat")
def quantized_concat(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    return shaping.concat([_rounded(x, y_scale, y_zero, y_zero) for x in _reals(operands)], axis)


@contrib_op("QLinearWhere")
def quantized_where(condition: Value, *operands: Value) -> Value:
    *sides, y_scale, y_zero = operands
    return _rounded(functions.where(condition, *_reals(sides)), y_scale, y_zero, y_zero)


@contrib_op("QLinearConv")
def quantized_conv_in_any_layout(
    x: Value, *operands: Value, group: int = 1, channels_last: bool = False, **attributes: Any
) -> Value:
    return in_layout(channels_last, lambda x: quantized_conv(x, *operands, group=group, **attributes), x)


@contrib_op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    scale = functions.cast(a_scale, FLOAT32) * functions.cast(b_scale, FLOAT32)
    y = functions.cast(functions.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32) * scale, b_scale.dtype)
    return y if bias is None else y + bias


@contrib_op("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@contrib_op("MatMulInteger16")
def matmul_integer_16(a: Value, b: Value) -> Value:
    y = functions.matmul(functions.cast(a, INT32), functions.cast(b, INT32))
    return functions.cast(y, UINT32) if a.dtype in UNSIGNED and b.dtype in UNSIGNED else y


@contrib_op("QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    left, right = (shaping.transpose(x, (1, 0) if turned else (0, 1)) for x, turned in ((a, transA), (b, transB)))
    sums = matmul_integer(left, right, a_zero, b_zero)
    sums = functions.cast(sums if c is None else sums + shaping.stretch(c, sums.shape), FLOAT32)
    scale = a_scale * b_scale * alpha
    if y_scale is None:
        return sums * scale
    return quantize(sums * (scale / y_scale), None, _scalar(y_zero), a.dtype if y_zero is None else y_zero.dtype)


@contrib_op("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_hidden: Value | None,
    initial_memory: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value | None,
    r_scale: Value,
    r_zero: Value | None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> list[Value]:
    """Only the weights are rounded. Rounding the state in each step, as onnxruntime does, would add an error."""

    def weights(codes: Value, scale: Value, zero: Value | None) -> Value:
        shape = (scale.shape[0], scale.count // scale.shape[0], 1) if scale.rank else ()
        zero = None if zero is None else shaping.reshape(zero, shape)
        return dequantize(shaping.swap_last_axes(codes), shaping.reshape(scale, shape), zero)

    operands = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), bias, lengths
    return recurrent.lstm(
        x, *operands, initial_hidden, initial_memory, peepholes, input_forget=input_forget, **attributes
    )


@contrib_op("QEmbedLayerNormalization")
def quantized_embedding(
    words: Value, segments: Value | None, *operands: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    tables, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]

    def real(which: int, rows: Value | None = None) -> Value:
        table, scale = tables[which], scales[which]
        if table is None or scale is None:
            raise ModelError("an embedding or its scale is missing")
        return _real(
            table if rows is None else shaping.take(table, functions.cast(rows, INT64), 0), scale, zeros[which]
        )

    total = real(0, words) + real(1, shaping.iota(words.shape, 1))
    return embedded(total if segments is None else total + real(2, segments), real(3), real(4), mask, epsilon)[:2]
