"""onnxruntime's packing mode, in which an encoder's tokens lie in one list without their padding.

`offsets[sequence, position]` lists the places of the real tokens in the padded batch, and then those of the padding.
"""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import INT32, INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.ops.attention import attend, join_heads, split_heads
from stoker.onnx.ops.contrib import plus
from stoker.onnx.ops.fused_attention import parts
from stoker.onnx.registry import contrib_op


def _places(offsets: Value, count: Size) -> Value:
    shaping.require(sizes.less_equal(count, offsets.count), "it has {} tokens for {} places", count, offsets.count)
    return shaping.narrow(shaping.reshape(functions.cast(offsets, INT64), (offsets.count,)), 0, 0, count)


def _packed(x: Value, offsets: Value, count: Size) -> Value:
    return shaping.take(shaping.reshape(x, (offsets.count, x.shape[2])), _places(offsets, count), 0)


@contrib_op("RemovePadding")
def remove_padding(x: Value, lengths: Value) -> list[Value]:
    batch, length, _ = x.shape
    lengths = functions.clip(functions.cast(shaping.with_shape(lengths, (batch,)), INT64), 0, length)
    is_padding = functions.cast(shaping.iota((batch, length), 1) >= shaping.unsqueeze(lengths, 1), INT32)
    offsets = shaping.reshape(
        functions.sorted_positions(shaping.reshape(is_padding, (batch * length,)), 0), (batch, length)
    )
    ends = shaping.pad(functions.prefix_scan("add", lengths, 0), [1], [0])
    integers = (functions.cast(each, INT32) for each in (offsets, ends, functions.reduce("max", lengths, [0])))
    return [_packed(x, offsets, control.read_count(lengths, batch * length)), *integers]


@contrib_op("RestorePadding")
def restore_padding(x: Value, offsets: Value) -> Value:
    rows, zeros = (
        shaping.unsqueeze(_places(offsets, x.shape[0]), 1),
        shaping.full((offsets.count, x.shape[1]), 0, x.dtype),
    )
    return shaping.reshape(functions.scatter(zeros, x, rows, shaping.iota(x.shape, 1)), (*offsets.shape, x.shape[1]))


def _attend(
    tokens: Sequence[Value], offsets: Value, ends: Value, bias: Value | None, num_heads: int, scale: float
) -> Value:
    batch, length = offsets.shape
    q, k, v = (split_heads(restore_padding(x, offsets), num_heads) for x in tokens)
    ends = functions.cast(shaping.with_shape(ends, (batch + 1,)), INT64)
    lengths = shaping.unsqueeze(shaping.narrow(ends, 0, 1, batch) - shaping.narrow(ends, 0, 0, batch), 1, 2, 3)
    y = attend(q, k, v, bias, scale or None, [shaping.iota((length,), 0) < lengths])
    return _packed(join_heads(y), offsets, tokens[0].shape[0])


@contrib_op("PackedAttention")
def packed_attention(
    x: Value,
    weights: Value,
    bias: Value,
    offsets: Value,
    ends: Value,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
) -> Value:
    tokens = parts(functions.matmul(x, weights) + bias, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    return _attend(tokens, offsets, ends, attention_bias, num_heads, scale)


@contrib_op("PackedMultiHeadAttention")
def packed_multi_head_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    offsets: Value,
    ends: Value,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Value:
    if key is None or value is None:
        count, heads, _, size = query.shape
        tokens = parts(shaping.reshape(shaping.move_axis(query, 2, 1), (count, 3 * heads * size)), [heads * size] * 3)
    else:
        tokens = [query, key, value]
    if bias is not None:
        tokens = list(map(plus, tokens, parts(bias, [x.shape[1] for x in tokens])))
    return _attend(tokens, offsets, ends, attention_bias, num_heads, scale)


@contrib_op("GatedRelativePositionBias")
def gated_relative_position_bias(
    query: Value,
    query_bias: Value,
    position_bias: Value,
    weights: Value,
    bias: Value,
    factors: Value,
    offsets: Value | None = None,
    *,
    num_heads: int,
) -> Value:
    query = query if offsets is None else restore_padding(query, offsets)
    logits = functions.matmul(split_heads(query + query_bias, num_heads), weights) + bias
    halves = parts(logits, [logits.shape[3] // 2] * 2)
    update, reset = (functions.sigmoid(functions.reduce("add", half, [3])) for half in halves)
    return (update * (reset * factors - 1) + 2) * position_bias
