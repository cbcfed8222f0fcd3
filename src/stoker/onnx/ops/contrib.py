"""The fused operators that onnxruntime's optimiser writes into models."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from stoker.errors import UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import INT32, INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.ops import activations, convolution, linear, normalization
from stoker.onnx.ops.attention import after_past, attend, distance_ahead, join_heads, split_heads
from stoker.onnx.ops.numerics import reduce_away
from stoker.onnx.registry import default_values, find_operator, onnx_op

_contrib_op = functools.partial(onnx_op, domain="com.microsoft")

_ACTIVATION_OPSET = 10
"""The last in which Clip's limits are attributes."""
_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}


def _plus(x: Value, addend: Value | None) -> Value:
    return x if addend is None else x + addend


@_contrib_op("Gelu")
@_contrib_op("BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(_plus(x, bias))


@_contrib_op("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(_plus(x, bias), approximate="tanh")


@_contrib_op("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@_contrib_op("FusedMatMul")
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
    activation = find_operator("", name, _ACTIVATION_OPSET)
    if activation is None:
        raise UnsupportedError(f"its activation '{name}' is not supported")
    result: Value = activation.call([x], attributes, default_values("", name, _ACTIVATION_OPSET))[0]
    return result


@_contrib_op("FusedConv")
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
    return _activated(_plus(convolution.conv(x, w, bias, **attributes), residual), activation, parameters)


@_contrib_op("FusedGemm")
def fused_gemm(a: Value, b: Value, c: Value | None = None, *, activation: str = "", **attributes: Any) -> Value:
    prefix = "activation_"
    parameters = {name.removeprefix(prefix): attributes.pop(name) for name in list(attributes) if prefix in name}
    return _activated(linear.gemm(a, b, c, **{**default_values("", "Gemm", 13), **attributes}), activation, parameters)


@_contrib_op("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(x, bias) + skip
    return [*normalization.layer_normalization(total, scale, shift, epsilon=epsilon), total]


@_contrib_op("EmbedLayerNormalization")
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
    if mask is None:
        lengths = shaping.full(words.shape[:1], 0, INT32)
    else:
        lengths = reduce_away("add", functions.cast(functions.equal(mask, 1), INT32), 1)
    return [normalization.layer_normalization(total, scale, shift, epsilon=epsilon)[0], lengths, total]


def _unpadded(mask: Value, batch: Size, keys: Size) -> Value:
    """Which keys count, from flags for each key, or from each sequence's end and perhaps its start."""
    if mask.rank in (2, 3):
        return shaping.unsqueeze(mask > 0, *range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise UnsupportedError(f"its mask of shape {list(mask.shape)} is not supported")
    has_starts = sizes.equal(mask.count, 2 * batch)
    fits = sizes.either(sizes.equal(mask.count, batch), has_starts)
    shaping.require(fits, "its mask has {} entries for {} sequences", mask.count, batch)
    limits = functions.cast(shaping.pad(mask, [0], [2 * batch - mask.count]), INT64)
    ends, starts = (shaping.unsqueeze(shaping.narrow(limits, 0, at, batch), 1, 2, 3) for at in (0, batch))
    key = shaping.iota((keys,), 0)
    return (key < ends) & (key >= starts)


def _attend_with_padding(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    past: Size,
    *,
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Value:
    if mask is not None:
        counts = _unpadded(mask, q.shape[0], k.shape[2])
        bias = _plus(functions.where(counts, functions.as_value(0, q.dtype), mask_filter_value), bias)
    causal = [distance_ahead(q.shape[2], k.shape[2], past) <= 0] if unidirectional and q.shape[2] != 1 else []
    return join_heads(attend(q, k, v, bias, scale or None, causal))


def _parts(x: Value, widths: Sequence[Size]) -> list[Value]:
    x = shaping.with_shape(x, (*x.shape[:-1], sizes.total(widths)))
    return [shaping.narrow(x, -1, sizes.total(widths[:at]), width) for at, width in enumerate(widths)]


def _unstacked(x: Value, axis: int, count: int) -> list[Value]:
    x = shaping.with_shape(x, shaping.with_extent(x.shape, axis, count))
    return [shaping.squeeze(shaping.narrow(x, axis, at, 1), axis) for at in range(count)]


@_contrib_op("Attention")
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    output_count: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: bool = False,
    past_present_share_buffer: bool = False,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("its attributes do_rotary and past_present_share_buffer are not supported")
    projected = _plus(functions.matmul(x, weights), bias)
    q, k, v = (split_heads(x, num_heads) for x in _parts(projected, qkv_hidden_sizes or [weights.shape[1] // 3] * 3))
    if past is not None:
        k, v = map(after_past, _unstacked(past, 0, 2), (k, v))
    y = _attend_with_padding(q, k, v, mask, attention_bias, k.shape[2] - q.shape[2], **attributes)
    return [y] if output_count == 1 else [y, shaping.concat([shaping.unsqueeze(x, 0) for x in (k, v)], 0)]


@_contrib_op("MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    if key is None:
        heads = _unstacked(shaping.move_axis(query, 2, 1), 3, 3)
    elif value is None:
        heads = [split_heads(query, num_heads), *_unstacked(shaping.move_axis(key, 2, 1), 3, 2)]
    else:
        heads = [split_heads(x, num_heads) if x.rank == 3 else x for x in (query, key, value)]
    if bias is not None:
        # Keys and values whose heads come split are a cache, and have had their bias.
        biased = 1 if key is not None and key.rank == 4 else 3
        for at, part in enumerate(_parts(bias, [num_heads * x.shape[3] for x in heads])[:biased]):
            heads[at] = heads[at] + shaping.reshape(part, (num_heads, 1, heads[at].shape[3]))
    k, v = after_past(past_key, heads[1]), after_past(past_value, heads[2])
    past = 0 if past_key is None else past_key.shape[2]
    return [_attend_with_padding(heads[0], k, v, mask, attention_bias, past, **attributes), k, v]
