"""The fused operators that onnxruntime's optimiser writes into models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stoker.errors import UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import INT32, INT64
from stoker.ir.graph import Value
from stoker.onnx.attributes import forwarded
from stoker.onnx.ops import activations, convolution, linear, normalization
from stoker.onnx.ops.numerics import reduce_away, widen
from stoker.onnx.registry import contrib_op, default_values, find_operator, onnx_op

_ACTIVATION_OPSET = 10
"""The last in which Clip's limits are attributes."""
_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}


def plus(x: Value, addend: Value | None) -> Value:
    return x if addend is None else x + addend


@contrib_op("Gelu")
@contrib_op("BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(plus(x, bias))


@contrib_op("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(plus(x, bias), approximate="tanh")


@contrib_op("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@contrib_op("GemmFastGelu")
def gemm_fast_gelu(x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(functions.matmul(x, w), bias)


@contrib_op("BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    x, half = shaping.with_shape(x + bias, (*x.shape[:-1], x.shape[-1] // 2 * 2)), x.shape[-1] // 2
    return shaping.narrow(x, -1, 0, half) * activations.gelu(shaping.narrow(x, -1, half, half))


@contrib_op("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@contrib_op("BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, axis: int = 1, is_inner_broadcast: bool) -> Value:
    """A row of the bias serves neighbouring rows of x, or else the bias repeats as a whole."""
    axis = x.resolve_axis(axis)
    rows, length = sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])
    count = bias.count // length
    bias = shaping.reshape(bias, (count, length))
    bias = shaping.remap_axis(bias, 0, rows, lambda row: row // (rows // count) if is_inner_broadcast else row % count)
    return functions.softmax(x + shaping.reshape(bias, x.shape), range(axis, x.rank))


@contrib_op("FusedMatMul")
@contrib_op("TransposeMatMul")
@forwarded
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(x: Value, is_transposed: bool, has_rows_first: bool) -> Value:
        x = shaping.move_axis(x, 0, -2) if has_rows_first else x
        return shaping.swap_last_axes(x) if is_transposed and x.rank > 1 else x

    return linear.scaled(functions.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)), alpha)


def _activated(x: Value, name: str, attributes: dict[str, float]) -> Value:
    if not name:
        return x
    # The opset of a fused Softmax is not recorded. It is fused only where it takes one axis.
    opset = 13 if name == "Softmax" else _ACTIVATION_OPSET
    activation = find_operator("", name, opset)
    if activation is None:
        raise UnsupportedError(f"its activation '{name}' is not supported")
    result: Value = activation.call([x], attributes, default_values("", name, opset), opset=opset)[0]
    return result


@contrib_op("FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    parameters = dict(zip(_ACTIVATION_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return _activated(plus(convolution.conv(x, w, bias, **attributes), residual), activation, parameters)


def _pop_parameters(attributes: dict[str, Any]) -> dict[str, float]:
    prefix = "activation_"
    return {name.removeprefix(prefix): attributes.pop(name) for name in list(attributes) if prefix in name}


@contrib_op("FusedMatMulActivation")
def fused_matmul_activation(a: Value, b: Value, *, activation: str, **attributes: Any) -> Value:
    parameters = _pop_parameters(attributes)
    return _activated(fused_matmul(a, b, **attributes), activation, parameters)


@contrib_op("FusedGemm")
def fused_gemm(a: Value, b: Value, c: Value | None = None, *, activation: str = "", **attributes: Any) -> Value:
    parameters = _pop_parameters(attributes)
    return _activated(linear.gemm(a, b, c, **{**default_values("", "Gemm", 13), **attributes}), activation, parameters)


@contrib_op("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(x, bias) + skip
    return [*normalization.layer_normalization(total, scale, shift, epsilon=epsilon), total]


@onnx_op("SimplifiedLayerNormalization")
@contrib_op("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """RMSNormalization, and the inverse of its root."""
    mean_square = functions.mean(widen(x) * widen(x), range(x.resolve_axis(axis), x.rank))
    y = normalization.rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    return [y, 1 / functions.sqrt(mean_square + epsilon)]


@contrib_op("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, bias) + skip
    y, inverse_root = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return [y, shaping.full(inverse_root.shape, 0, inverse_root.dtype), inverse_root, total]


@contrib_op("EmbedLayerNormalization")
def embed_layer_normalization(
    words: Value,
    segments: Value | None = None,
    *operands: Value | None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    word_table, position_table, segment_table, scale, shift, mask, positions = (*operands, None, None, None)[:7]
    if word_table is None or position_table is None or scale is None:
        raise ValueError("an embedding or the scale is missing")
    positions = shaping.iota(words.shape, 1) if positions is None else positions
    total = shaping.take(word_table, functions.cast(words, INT64), 0)
    for table, rows in ((position_table, positions), (segment_table, segments)):
        if table is not None and rows is not None:
            total = total + shaping.take(table, functions.cast(rows, INT64), 0)
    return embedded(total, scale, shift, mask, epsilon)


def embedded(total: Value, scale: Value, shift: Value | None, mask: Value | None, epsilon: float) -> list[Value]:
    """From the sum of the embeddings: it normalised, the length of each sequence, and itself."""
    if mask is None:
        lengths = shaping.full(total.shape[:1], 0, INT32)
    else:
        lengths = reduce_away("add", functions.cast(functions.equal(mask, 1), INT32), 1)
    return [normalization.layer_normalization(total, scale, shift, epsilon=epsilon)[0], lengths, total]
