"""The operators of the decoders that onnxruntime-genai exports: grouped-query attention and rotary embeddings."""

from __future__ import annotations

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import INT64
from stoker.ir.folding import known_sizes
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.axes import extents, integer
from stoker.onnx.ops import attention
from stoker.onnx.ops.attention import attend, distance_ahead, join_heads, split_heads
from stoker.onnx.ops.fused_attention import parts
from stoker.onnx.ops.normalization import rms_normalization
from stoker.onnx.registry import contrib_op
from stoker.onnx.state import is_state


def _turned(heads: Value, cosines: Value, sines: Value, positions: Value, interleaved: bool, turned: int = 0) -> Value:
    width = turned or 2 * cosines.shape[1]
    if not isinstance(width, int):
        raise UnsupportedError("the width of its tables of angles must be known when building")
    cosines, sines = (
        shaping.narrow(table, 1, 0, sizes.minimum(width // 2, table.shape[1])) for table in (cosines, sines)
    )
    return attention.rotary_embedding(
        heads, cosines, sines, positions, interleaved=interleaved, rotary_embedding_dim=width
    )


@contrib_op("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,
) -> Value:
    """One position is that of the first token. onnxruntime ignores `scale`, which is already in the tables."""
    if is_packed_batching:
        raise UnsupportedError("its attribute is_packed_batching is not supported")
    if x.rank == 3:
        heads = split_heads(x, num_heads if rotary_embedding_dim else x.shape[2] // (2 * cosines.shape[1]))
    else:
        heads = x
    if positions.rank < 2 or positions.count == 1:
        positions = shaping.reshape(functions.cast(positions, INT64), ()) + shaping.iota((1, heads.shape[2]), 1)
    y = _turned(heads, cosines, sines, positions, interleaved, rotary_embedding_dim)
    return join_heads(y) if x.rank == 3 else y


@contrib_op("GemmaRotaryEmbedding")
def gemma_rotary_embedding(angles: Value, q: Value, q_turned: Value, k: Value, k_turned: Value) -> list[Value]:
    cosines, sines = (
        shaping.unsqueeze(functions.cast(wave(angles), q.dtype), 1) for wave in (functions.cos, functions.sin)
    )
    return [q * cosines + q_turned * sines, k * cosines + k_turned * sines]


def _present(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """Each sequence's past, its new keys or values from its start on, and zeros. A cache with room keeps its size."""
    batch, heads, count, size = new.shape
    room = total if past is None else sizes.maximum(total, past.shape[2])
    shape, place = (batch, heads, room, size), shaping.iota((room, 1), 0)
    within = functions.clip(place - starts, 0, count - 1)
    fresh = shaping.gather(new, shaping.iota(shape, 0), shaping.iota(shape, 1), within, shaping.iota(shape, 3))
    fresh = functions.where(place < starts + count, fresh, 0)
    if past is None:
        return fresh
    past = shaping.with_shape(past, shaping.with_extent(shape, 2, past.shape[2]))
    return functions.where(place < starts, shaping.pad(past, (0,) * 4, (0, 0, room - past.shape[2], 0)), fresh)


def _extended(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """The same for a sequence's cache, which keeps whatever it holds beyond a row's end."""
    assert past is not None
    past = shaping.with_shape(past, shaping.with_extent(new.shape, 2, past.shape[2]))
    places = [shaping.iota(new.shape, axis) for axis in range(4)]
    places[2] += starts
    return functions.scatter(shaping.pad(past, (0,) * 4, (0, 0, total - past.shape[2], 0)), new, *places, distinct=True)


def _held(keys: Value | None, values: Value | None) -> Size | None:
    """The length of the cache, if a sequence carries it."""
    if keys is None or values is None or not (is_state(keys) and is_state(values)):
        return None
    lengths = keys.shape[2], values.shape[2]
    shaping.require(sizes.equal(*lengths), "its cache has {} keys and {} values", *lengths)
    return lengths[0]


def _total_in_sequence(given: Value, held: Size, count: Size) -> Size:
    """The host knows it. So it does not wait for the model's own, if only the GPU has that."""
    if (known := known_sizes(given)) is not None:
        message = (
            "its total length, which is the attention mask's, is {}, but the sequence holds {} positions and gets {}"
        )
        shaping.require(sizes.equal(known.item(), held + count), message, known.item(), held, count)
    return held + count


@contrib_op("GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: bool = False,
    sliding_window_cache: bool = False,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value]:
    held = _held(past_key, past_value)
    if qk_output or {k_quant_type, v_quant_type} != {"NONE"}:
        raise UnsupportedError("an output of its scores, and a cache that is quantised, are not supported")
    if sliding_window_cache and held is None:
        # A sequence keeps every position instead, and the window hides the old ones.
        raise UnsupportedError('a cache that slides is supported only in a build with state="auto" (--state auto)')
    if key is None or value is None:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = parts(query, [heads * size for heads in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if q_norm is not None and k_norm is not None:
        q, k = (rms_normalization(x, weights, epsilon=qk_norm_epsilon) for x, weights in ((q, q_norm), (k, k_norm)))
    batch, _, count, _ = q.shape
    total = extents([integer(total_length)])[0] if held is None else _total_in_sequence(total_length, held, count)
    lengths = shaping.reshape(functions.cast(last_places, INT64), (batch, 1, 1, 1)) + 1
    # A first prompt may be padded on the right. In any later call, each sequence ends with the new tokens.
    starts = (lengths - count) * (0 if past_key is None else sizes.less(count, total))
    is_cached = (starts >= 0) & (starts <= (0 if past_key is None else past_key.shape[2])) & (lengths <= total)
    if held is not None:
        starts = functions.where(is_cached, starts, held)  # A GPU goes on after a fault, and must spare the cache.
    starts = functions.ensure(starts, is_cached, "seqlens_k does not fit the cache or total_sequence_length")
    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("it has do_rotary, and no tables of cosines and sines")
        positions = (
            shaping.reshape(starts, (batch, 1)) + shaping.iota((1, count), 1) if positions is None else positions
        )
        q, k = (_turned(x, cosines, sines, positions, rotary_interleaved) for x in (q, k))
    extend = _present if held is None else _extended
    keys, values = extend(past_key, k, starts, total), extend(past_value, v, starts, total)
    k, v = shaping.narrow(keys, 2, 0, total), shaping.narrow(values, 2, 0, total)
    ahead = distance_ahead(count, total, starts)
    allowed = [shaping.iota((total,), 0) < lengths, *[ahead <= 0] * causal]
    allowed += [ahead > -local_window_size] * (local_window_size > 0)
    if bias is not None:
        bias = shaping.pad(bias, (0,) * 4, (0, 0, 0, sizes.minimum(total - bias.shape[3], 0)))
    if sinks is not None or smooth_softmax == 1:
        # A sink is one more key, which has a fixed score and no value.
        k, v = (shaping.pad(x, (0,) * 4, (0, 0, 1, 0)) for x in (k, v))
        allowed = [shaping.pad(x, (0,) * x.rank, (*[0] * (x.rank - 1), 1), True) for x in allowed]
        bias = None if bias is None else shaping.pad(bias, (0,) * 4, (0, 0, 0, 1))
        if sinks is not None:
            is_sink = functions.equal(shaping.iota((total + 1,), 0), total)
            bias = functions.where(is_sink, shaping.reshape(sinks, (num_heads, 1, 1)), 0 if bias is None else bias)
    return [join_heads(attend(q, k, v, bias, scale or None, allowed, softcap)), keys, values]
