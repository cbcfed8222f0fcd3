"""The QOrdered operators, into which onnxruntime's optimiser fuses an encoder with symmetric 8-bit Q/DQ nodes."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.errors import UnsupportedError
from stoker.ir import functions, shaping
from stoker.ir.dtypes import FLOAT32, INT8
from stoker.ir.graph import Value
from stoker.onnx.ops import activations, normalization
from stoker.onnx.ops.attention import split_heads
from stoker.onnx.ops.contrib import plus
from stoker.onnx.ops.fused_attention import attend_with_padding
from stoker.onnx.ops.qlinear import matmul_integer_to_float
from stoker.onnx.ops.quantization import dequantize, quantize
from stoker.onnx.registry import contrib_op

_BY_COLUMNS, _BY_ROWS = 0, 1


def _check_orders(*orders: int) -> None:
    if any(order != _BY_ROWS for order in orders):
        raise UnsupportedError("its activations are in one of cuBLASLt's own orders, and not by rows")


def _rounded(y: Value, scale: Value) -> Value:
    return quantize(y, scale, None, INT8)


def _projected(x: Value, x_scale: Value, w: Value, w_scale: Value, bias: Value | None, order: int) -> Value:
    if order not in (_BY_COLUMNS, _BY_ROWS):
        raise UnsupportedError("its weights are in one of cuBLASLt's own orders")
    if order == _BY_COLUMNS:
        w = shaping.swap_last_axes(shaping.reshape(w, (*w.shape[:-2], w.shape[-1], w.shape[-2])))
    return matmul_integer_to_float(x, w, x_scale, w_scale, bias=bias)


@contrib_op("QOrderedMatMul")
def matmul(
    a: Value,
    a_scale: Value,
    b: Value,
    b_scale: Value,
    y_scale: Value,
    bias: Value | None = None,
    c: Value | None = None,
    c_scale: Value | None = None,
    *,
    order_A: int,
    order_B: int,
    order_Y: int,
) -> Value:
    _check_orders(order_A, order_Y)
    residual = None if c is None or c_scale is None else dequantize(c, c_scale, None)
    return _rounded(plus(_projected(a, a_scale, b, b_scale, bias, order_B), residual), y_scale)


@contrib_op("QOrderedGelu")
def gelu(x: Value, x_scale: Value, y_scale: Value, *, order_X: int = _BY_ROWS, order_Y: int = _BY_ROWS) -> Value:
    _check_orders(order_X, order_Y)
    return _rounded(activations.gelu(dequantize(x, x_scale, None)), y_scale)


@contrib_op("QOrderedLayerNormalization")
def layer_normalization(
    x: Value,
    x_scale: Value,
    scale: Value,
    shift: Value | None,
    y_scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    order_X: int = _BY_ROWS,
    order_Y: int = _BY_ROWS,
) -> Value:
    _check_orders(order_X, order_Y)
    y = normalization.layer_normalization(dequantize(x, x_scale, None), scale, shift, axis=axis, epsilon=epsilon)[0]
    return _rounded(y, y_scale)


@contrib_op("QOrderedAttention")
def attention(
    x: Value,
    x_scale: Value,
    *operands: Value,
    num_heads: int,
    order_input: int,
    order_weight: int,
    order_output: int,
    unidirectional: bool = False,
    qkv_hidden_sizes: Sequence[int] = (),
) -> Value:
    """Q, K and V are rounded. The scores and their softmax are never stored, and so are not."""
    _check_orders(order_input, order_output)
    scales, weights, weight_scales, biases = (operands[at : at + 3] for at in range(0, 12, 3))
    y_scale, (mask, past, bias) = operands[14], (*operands[15:], None, None, None)[:3]
    if past is not None:
        raise UnsupportedError("a past is not supported")
    q, k, v = (
        split_heads(
            dequantize(_rounded(_projected(x, x_scale, w, w_scale, addend, order_weight), scale), scale, None),
            num_heads,
        )
        for scale, w, w_scale, addend in zip(scales, weights, weight_scales, biases, strict=True)
    )
    bias = None if bias is None else functions.cast(bias, FLOAT32)
    return _rounded(attend_with_padding(q, k, v, mask, bias, 0, unidirectional=unidirectional)[0], y_scale)
