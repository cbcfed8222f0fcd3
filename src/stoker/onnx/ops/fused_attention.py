"""The attention operators that onnxruntime's optimiser and quantiser write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOAT64, INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.attributes import forwarded
from stoker.onnx.axes import extents, integer
from stoker.onnx.ops.attention import after_past, attend, distance_ahead, join_heads, rotary_embedding, split_heads
from stoker.onnx.ops.contrib import plus
from stoker.onnx.ops.qlinear import matmul_integer_to_float
from stoker.onnx.registry import contrib_op

_ROTARY_BASE = 10000.0


def _unpadded(mask: Value, q: Value, keys: Size) -> Value:
    """Which keys count, from flags for each key, or from each sequence's end and perhaps its start."""
    batch, _, queries, _ = q.shape
    if mask.rank in (2, 3):
        return shaping.unsqueeze(mask > 0, *range(1, 5 - mask.rank))
    if mask.rank == 4:
        # Megatron's mask is for the longest sequence.
        shaping.require(
            sizes.less_equal(keys, sizes.minimum(*mask.shape[2:])), "its mask is too small for {} keys", keys
        )
        return shaping.narrow(shaping.narrow(mask > 0, 2, keys - queries, queries), 3, 0, keys)
    has_starts, has_offsets = sizes.equal(mask.count, 2 * batch), sizes.equal(mask.count, 3 * batch + 2)
    fits = sizes.either(sizes.equal(mask.count, batch), sizes.either(has_starts, has_offsets))
    shaping.require(fits, "its mask has {} entries for {} sequences", mask.count, batch)
    limits = functions.cast(shaping.pad(mask, [0], [2 * batch - mask.count]), INT64)
    ends, starts = (shaping.unsqueeze(shaping.narrow(limits, 0, at, batch), 1, 2, 3) for at in (0, batch))
    key = shaping.iota((keys,), 0)
    return (key < ends) & (key >= starts * has_starts)


@forwarded
def attend_with_padding(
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
) -> tuple[Value, Value]:
    """The result, and the scores."""
    if mask is not None:
        counts = _unpadded(mask, q, k.shape[2])
        bias = plus(functions.where(counts, functions.as_value(0, q.dtype), mask_filter_value), bias)
    causal = [distance_ahead(q.shape[2], k.shape[2], past) <= 0] if unidirectional and q.shape[2] != 1 else []
    scores = functions.matmul(q, shaping.swap_last_axes(k))
    scores = plus(scores * scale if scale else scores / functions.sqrt(functions.as_value(q.shape[3], q.dtype)), bias)
    scores = functions.where(causal[0], scores, mask_filter_value) if causal else scores
    return join_heads(attend(q, k, v, bias, scale or None, causal)), scores


def parts(x: Value, widths: Sequence[Size]) -> list[Value]:
    x = shaping.with_shape(x, (*x.shape[:-1], sizes.total(widths)))
    return [shaping.narrow(x, -1, sizes.total(widths[:at]), width) for at, width in enumerate(widths)]


def _unstacked(x: Value, axis: int, count: int) -> list[Value]:
    x = shaping.with_shape(x, shaping.with_extent(x.shape, axis, count))
    return [shaping.squeeze(shaping.narrow(x, axis, at, 1), axis) for at in range(count)]


def _cached(past: Value | None, x: Value, length: Size | None) -> tuple[Value, Value]:
    """All keys or values so far, and the new cache. With a `length`, the cache has room beyond that many."""
    if past is None or length is None:
        joined = after_past(past, x)
        return joined, joined
    total = length + x.shape[2]
    shaping.require(
        sizes.less_equal(total, past.shape[2]), "its cache holds {} tokens, and not {}", past.shape[2], total
    )
    places = [shaping.iota(x.shape, axis) + (length if axis == 2 else 0) for axis in range(4)]
    cache = functions.scatter(past, x, *places, distinct=True)
    return shaping.narrow(cache, 2, 0, total), cache


def _length(given: Value | None) -> Size | None:
    return None if given is None else extents([integer(given)])[0]


def _turned(x: Value, start: Size, rotary_size: int) -> Value:
    """GPT-NeoX's rotary embedding."""
    turned = rotary_size or x.shape[3]
    rates = functions.power(_ROTARY_BASE, functions.cast(shaping.iota((turned // 2,), 0), FLOAT64) * -2 / turned)
    angles = functions.cast(shaping.iota((1, x.shape[2], 1), 1) + start, FLOAT64) * rates
    cosines, sines = (functions.cast(wave(angles), x.dtype) for wave in (functions.cos, functions.sin))
    return rotary_embedding(x, cosines, sines, interleaved=False, rotary_embedding_dim=rotary_size)


@forwarded
def _attend_to_projection(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    past_length: Size | None,
    beam_sources: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: bool = False,
    past_present_share_buffer: bool = False,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Value]:
    if past_present_share_buffer and past is not None and past_length is None:
        raise ModelError("it shares the buffer of its cache, and so needs the length of the past")
    widths: Sequence[Size] = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    q, k, v = (split_heads(x, num_heads) for x in parts(projected, widths))
    length = past_length if past_present_share_buffer else None
    start = 0 if past is None else past.shape[3] if length is None else length
    if do_rotary:
        q, k = (_turned(x, start, rotary_embedding_dim) for x in (q, k))
    before = (None, None) if past is None else _unstacked(past, 0, 2)
    (k, keys), (v, values) = _cached(before[0], k, length), _cached(before[1], v, length)
    if beam_sources is not None:
        k, v = _along_beams(k, beam_sources, start), _along_beams(v, beam_sources, start)
    y = attend_with_padding(q, k, v, mask, attention_bias, start, **attributes)[0]
    can_stack = keys.shape == values.shape
    return [y, shaping.concat([shaping.unsqueeze(x, 0) for x in (keys, values)], 0)] if can_stack else [y]


@contrib_op("Attention")
@contrib_op("DecoderMaskedSelfAttention")
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    beam_width: Value | None = None,
    beam_sources: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = plus(functions.matmul(x, weights), bias)
    return _attend_to_projection(
        projected, mask, past, attention_bias, _length(past_length), beam_sources, **attributes
    )


@contrib_op("QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_projection(projected, mask, past, None, None, **attributes)


def _along_beams(cache: Value, sources: Value, past: Size) -> Value:
    """The tokens of the past from the beams that `sources[sequence, beam, token]` names, then each beam's own."""
    beams = sources.shape[1]
    row, head, token, channel = (shaping.iota(cache.shape, axis) for axis in range(4))
    sources = shaping.reshape(functions.cast(sources, INT64), (cache.shape[0], 1, sources.shape[2], 1))
    sources = shaping.pad(sources, (0,) * 4, (0, 0, cache.shape[2] - sources.shape[2], 0))
    return shaping.gather(
        cache, functions.where(token < past, row / beams * beams + sources, row), head, token, channel
    )


@contrib_op("MultiHeadAttention")
@forwarded
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_sources: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    if key is None and query.rank == 3:
        heads = [split_heads(x, num_heads) for x in parts(query, [query.shape[2] // 3] * 3)]
    elif key is None:
        heads = _unstacked(shaping.move_axis(query, 2, 1), 3, 3)
    elif value is None:
        heads = [split_heads(query, num_heads), *_unstacked(shaping.move_axis(key, 2, 1), 3, 2)]
    else:
        heads = [split_heads(x, num_heads) if x.rank == 3 else x for x in (query, key, value)]
    if bias is not None:
        # Keys and values whose heads come split are a cache, and have had their bias.
        biased = 1 if key is not None and key.rank == 4 else 3
        for at, part in enumerate(parts(bias, [num_heads * x.shape[3] for x in heads])[:biased]):
            heads[at] = heads[at] + shaping.reshape(part, (num_heads, 1, heads[at].shape[3]))
    length = _length(past_length)
    (k, keys), (v, values) = _cached(past_key, heads[1], length), _cached(past_value, heads[2], length)
    past = k.shape[2] - heads[1].shape[2]
    if beam_sources is not None and past_key is not None:
        k, v = _along_beams(k, beam_sources, past), _along_beams(v, beam_sources, past)
    if mask is not None and mask.rank == 2 and length is not None:
        mask = shaping.pad(mask, (0, 0), (0, k.shape[2] - mask.shape[1]), 1)
    y, scores = attend_with_padding(heads[0], k, v, mask, attention_bias, past, **attributes)
    return [y, keys, values, scores]


@contrib_op("DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_width: Value | None = None,
    beam_sources: Value | None = None,
    bias: Value | None = None,
    *,
    past_present_share_buffer: bool = False,
    output_qk: bool = False,
    **attributes: Any,
) -> list[Value]:
    cache = past_key, past_value, past_length if past_present_share_buffer else None, beam_sources
    return multi_head_attention(query, key, value, bias, mask, attention_bias, *cache, **attributes)


@contrib_op("RelativePositionBias")
def relative_position_bias(
    table: Value, queries: Value, keys: Value, *, max_distance: int, is_bidirectional: bool = False
) -> Value:
    """T5's. The table is declared `[bucket, head]`, and stored the other way round."""
    buckets, heads = table.shape
    if not isinstance(buckets, int):
        raise UnsupportedError("its number of buckets must be known when building")
    rows, columns = extents([integer(queries), integer(keys)])
    ahead = distance_ahead(rows, columns, 0)
    each_way = buckets // 2 if is_bidirectional else buckets
    distance, exact = functions.absolute(ahead) if is_bidirectional else functions.maximum(-ahead, 0), each_way // 2
    growth = functions.log(functions.cast(functions.maximum(distance, 1), FLOAT32) / exact) / math.log(
        max_distance / exact
    )
    far = functions.minimum(functions.cast(growth * (each_way - exact), INT64) + exact, each_way - 1)
    bucket = functions.where(distance < exact, distance, far)
    bucket = functions.where(ahead > 0, bucket + each_way, bucket) if is_bidirectional else bucket
    return shaping.unsqueeze(shaping.take(shaping.reshape(table, (heads, buckets)), bucket, 1), 0)
