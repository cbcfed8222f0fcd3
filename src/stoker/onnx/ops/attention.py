"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, INT64, DType
from stoker.ir.graph import Operand, Value
from stoker.ir.primitives import Attention, ScoreMod
from stoker.ir.sizes import Size
from stoker.ir.trace import emit
from stoker.onnx.ops.numerics import widen
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of


def split_heads(x: Value, heads: Size) -> Value:
    """From `[batch, position, heads * size]` to `[batch, heads, position, size]`."""
    if heads == 0:
        raise ModelError("it needs the number of heads for an input of three axes")
    batch, length, width = x.shape
    return shaping.move_axis(shaping.reshape(x, (batch, length, heads, width // heads)), 2, 1)


def join_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return shaping.reshape(shaping.move_axis(x, 1, 2), (batch, length, heads * size))


def after_past(past: Value | None, x: Value) -> Value:
    return x if past is None else shaping.concat([past, x], 2)


def _grouped(x: Value, q: Value) -> Value:
    """Keys or values, of which each head may serve several neighbouring heads of queries."""
    batch, heads = q.shape[:2]
    shaping.require(sizes.equal(heads % x.shape[1], 0), "{} heads of queries cannot share {}", heads, x.shape[1])
    return shaping.with_shape(x, (batch, *x.shape[1:]))


def _for_each_head(x: Value, q: Value) -> Value:
    x, heads = _grouped(x, q), q.shape[1]
    return x if heads == x.shape[1] else shaping.remap_axis(x, 1, heads, lambda head: head // (heads // x.shape[1]))


def _scaled(q: Value, scale: float | None) -> tuple[Value, float]:
    """The queries and the factor of their scores, which has gone into them if the size of a head is not known yet."""
    size = q.shape[3]
    if scale is not None:
        return q, scale
    if isinstance(size, int):
        return q, 1 / math.sqrt(max(size, 1))
    return q / functions.sqrt(functions.as_value(size, q.dtype)), 1.0


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    scale: float | None,
    allowed: Sequence[Value] = (),
    softcap: float = 0.0,
) -> Value:
    """Attention on tensors whose heads are split. A query that may see no key gives zeros.

    A query sees a key where all of `allowed` hold. Any other key's score is replaced, so its size does not matter.
    """
    k = shaping.with_shape(_grouped(k, q), (q.shape[0], *k.shape[1:3], q.shape[3]))
    v = shaping.with_shape(functions.cast(v, q.dtype), (*k.shape[:3], v.shape[3]))
    q, scale = _scaled(q, scale)
    mods: list[ScoreMod] = []
    terms: list[Value] = []
    if softcap > 0:
        scale /= softcap
        mods += [ScoreMod("tanh"), ScoreMod("mul")]
        terms.append(functions.as_value(softcap, widen(q).dtype))
    if bias is not None:
        mods.append(ScoreMod("add"))
        terms.append(bias)
    if allowed:
        mods.append(ScoreMod("where", 1))
        terms += [functools.reduce(operator.and_, allowed), functions.as_value(-math.inf, q.dtype)]
    attention = Attention(scale, zero_masked_rows=bias is not None or bool(allowed), mods=tuple(mods))
    return emit(attention, q, k, v, *(shaping.stretch(term, (*q.shape[:3], k.shape[2])) for term in terms))


def distance_ahead(queries: Size, keys: Size, offset: Operand) -> Value:
    """How far each key lies after each query, if the first query is at the position `offset`."""
    return shaping.indexed((queries, keys), lambda query, key: key - query) - offset


def _stages(
    q: Value,
    k: Value,
    bias: Value | None,
    scale: float | None,
    allowed: Sequence[Value],
    softcap: float,
    precision: DType,
) -> list[Value]:
    """The scores as they are, capped, biased, and as probabilities."""
    q, scale = _scaled(q, scale)
    scores = functions.matmul(q, shaping.swap_last_axes(_for_each_head(k, q))) * scale
    capped = functions.tanh(scores / softcap) * softcap if softcap > 0 else scores
    biased = capped if bias is None else capped + shaping.stretch(bias, scores.shape)
    for condition in allowed:
        biased = functions.where(shaping.stretch(condition, scores.shape), biased, -math.inf)
    weights = functions.softmax(functions.cast(biased, precision), [3])
    if bias is not None or allowed:
        weights = functions.where(functions.equal(functions.reduce("max", biased, [3]), -math.inf), 0, weights)
    # ONNX's own tests have the cap in the first stage too.
    return [capped, capped, biased, functions.cast(weights, q.dtype)]


@onnx_op("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: bool,
    softcap: float,
    qk_matmul_output_mode: int,
    output_count: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    is_joined = q.rank == 3
    if is_joined:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = after_past(past_key, k), after_past(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    offset: Operand = 0 if past_key is None else past_key.shape[2]
    bias, allowed = None, []
    if mask is not None:
        missing = shaping.with_extent((0,) * mask.rank, mask.rank - 1, keys - mask.shape[-1])
        if mask.dtype == BOOL:
            allowed.append(shaping.pad(mask, (0,) * mask.rank, missing, False))
        else:
            bias = shaping.pad(functions.cast(mask, q.dtype), (0,) * mask.rank, missing, -math.inf)
    if lengths is not None:
        lengths = shaping.unsqueeze(lengths, 1, 2, 3)
        offset = lengths - queries
        allowed.append(shaping.iota((keys,), 0) < lengths)
    if is_causal or right_window_size >= 0:
        allowed.append(distance_ahead(queries, keys, offset) <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(distance_ahead(queries, keys, offset) >= -left_window_size)
    precision = dtype_of(softmax_precision) if softmax_precision else q.dtype
    if output_count > 3 or precision.itemsize > widen(q).dtype.itemsize:
        stages = _stages(q, k, bias, scale, allowed, softcap, precision)
        y = functions.matmul(stages[-1], functions.cast(_for_each_head(v, q), q.dtype))
        return [join_heads(y) if is_joined else y, k, v, stages[qk_matmul_output_mode]]
    y = attend(q, k, v, bias, scale, allowed, softcap)
    return [join_heads(y) if is_joined else y, k, v]


@onnx_op("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: bool,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Value:
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    turned = rotary_embedding_dim or heads.shape[3]
    half = turned // 2
    shaping.require(sizes.equal(turned % 2, 0), "it cannot turn {} elements in pairs", turned)
    shaping.require(
        sizes.less_equal(turned, heads.shape[3]), "it cannot turn {} elements of {}", turned, heads.shape[3]
    )

    def pair_and_side(at: Size) -> tuple[Size, Size]:
        return sizes.divide(at, 2) if interleaved else (at % half, at // half)

    def table(angles: Value) -> Value:
        angles = angles if positions is None else shaping.take(angles, functions.cast(positions, INT64), 0)
        angles = shaping.unsqueeze(shaping.with_shape(angles, (*angles.shape[:2], half)), 1)
        return widen(shaping.remap_axis(angles, 3, turned, lambda at: pair_and_side(at)[0]))

    def partner(at: Size) -> Size:
        pair, side = pair_and_side(at)
        return pair * 2 + 1 - side if interleaved else pair + (1 - side) * half

    across = widen(shaping.remap_axis(heads, 3, turned, partner)) * table(sines)
    is_second = shaping.indexed((turned,), lambda at: sizes.equal(pair_and_side(at)[1], 1), BOOL)
    y = widen(shaping.narrow(heads, 3, 0, turned)) * table(cosines) + functions.where(is_second, across, -across)
    y = shaping.concat([functions.cast(y, x.dtype), shaping.narrow(heads, 3, turned, heads.shape[3] - turned)], 3)
    return join_heads(y) if x.rank == 3 else y
