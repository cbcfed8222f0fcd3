"""Rules that move work into the constant weights and the attributes of a MatMul or Conv."""

from __future__ import annotations

import dataclasses
import math

import ml_dtypes
import numpy as np

from stoker.ir import encoded, functions, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT16, FLOATS, Array, working_dtype
from stoker.ir.graph import Node, Value
from stoker.ir.trace import constant, emit
from stoker.optimize.rules.constants import is_modest, joined_biases
from stoker.optimize.rules.driver import Match, rule
from stoker.optimize.rules.operands import along, as_vector, channel_axis, split_constant, weight_axis

# Beyond this a scale could push weights out of FP16's range, whereas an epilogue applies it in float32.
_MAX_SCALE = 1 << 10


def _weighted(match: Match, value: Value) -> Node | None:
    anchor = match.producer(value, p.Conv, p.MatMul)
    return anchor if anchor and anchor.inputs[1].array is not None and anchor.inputs[1].dtype in FLOATS else None


@rule("mul", changes_rounding=True)
def fold_scale_into_weights(match: Match, *_: Value) -> Value | None:
    """(conv(x, w) + b) * s == conv(x, w * s) + b * s when s varies only by output channel. So too for a MatMul."""
    parts = split_constant(match.node)
    if parts is None:
        return None
    (product, scale), bias = parts, None
    addition = match.producer(product, "add")
    if addition is not None and (parts := split_constant(addition)) is not None:
        product, bias = parts
    anchor = _weighted(match, product)
    if anchor is None or product.shape != match.node.output.shape:
        return None
    (x, w), factors = anchor.inputs, as_vector(scale, channel_axis(anchor))
    if factors is None or not 1 / _MAX_SCALE <= np.abs(factors).max(initial=0) <= _MAX_SCALE:
        return None
    bias = None if bias is None else bias * scale
    assert w.array is not None
    with np.errstate(all="ignore"):
        scaled = w.array * factors.astype(working_dtype(w.dtype)).reshape(along(weight_axis(anchor), w.rank))
    if (bias is not None and not is_modest(bias)) or not stays_in_range(w.array, scaled):
        return None
    result = emit(anchor.primitive, x, constant(scaled, w.dtype))
    return result if bias is None else result + bias


def stays_in_range(weights: Array, scaled: Array) -> bool:
    """Whether scaling made no weight too large for FP16, and none zero, which would turn an infinite input into NaN."""
    size = np.abs(scaled)
    vanishes = (size < ml_dtypes.finfo(weights.dtype).smallest_subnormal) & (weights != 0)
    return bool(size.max(initial=0) <= np.finfo(FLOAT16).max) and not vanishes.any()


def _pointwise(match: Match, value: Value) -> tuple[Node, Value] | None:
    """The convolution of single pixels that gives the value, and its bias."""
    addition = match.producer(value, "add")
    product, bias = (addition and split_constant(addition)) or (value, constant(0, value.dtype))
    anchor = _weighted(match, product)
    if anchor is None or not isinstance(conv := anchor.primitive, p.Conv) or product.shape != value.shape:
        return None
    is_plain = {conv.groups, *conv.strides, *anchor.inputs[1].shape[2:]} == {1} and {*conv.before, *conv.after} == {0}
    return (anchor, bias) if is_plain else None


@rule("add", changes_rounding=True)
def add_by_convolving(match: Match, left: Value, right: Value) -> Value | None:
    """conv(x, v) + conv(y, w) == conv([x, y], [v, w]), if that moves less memory."""
    first, second = _pointwise(match, left), _pointwise(match, right)
    if first is None or second is None or left.shape != right.shape or first[0].primitive != second[0].primitive:
        return None
    (x, v), (y, w) = first[0].inputs, second[0].inputs
    # Apart, one result is written and read back. Together, at worst both inputs are read and written side by side.
    if not sizes.at_most(x.shape[1] + y.shape[1], left.shape[1]) or x.dtype != y.dtype:
        return None
    bias = joined_biases(first[1], second[1])
    if bias is None:
        return None
    return emit(first[0].primitive, shaping.concat([x, y], 1), shaping.concat([v, w], 1)) + bias


@rule(p.Conv)
def fold_pad_into_conv(match: Match, x: Value, w: Value) -> Value | None:
    """A convolution pads with zeros by itself."""
    conv, padding = match.node.primitive, match.producer(x, p.Pad, uses=None)
    if padding is None or functions.scalar_constant(padding.inputs[1]) != 0:
        return None
    assert isinstance(conv, p.Conv) and isinstance(padding.primitive, p.Pad)
    before, after = padding.primitive.before, padding.primitive.after
    amounts = (*before, *after, *conv.before, *conv.after)
    if (*before[:2], *after[:2]) != (0, 0, 0, 0) or not all(sizes.at_most(0, amount) for amount in amounts):
        return None
    wider = dataclasses.replace(
        conv,
        before=tuple(map(sizes.total, zip(conv.before, before[2:], strict=True))),
        after=tuple(map(sizes.total, zip(conv.after, after[2:], strict=True))),
    )
    result = emit(wider, padding.inputs[0], w)
    return result if result.shape == match.node.output.shape else None


@rule(p.MatMul)
def keep_rows_in_order(match: Match, a: Value, b: Value) -> Value | None:
    """Rows that are transposed on their way into a product may as well be transposed after it.

    PyTorch's attention puts the sequence before the batch and back again, and so the two transposes meet.
    """
    flattening = match.producer(a, p.Reshape, uses=None) if a.rank == 2 else None
    turning = match.producer(flattening.inputs[0], p.View, uses=None) if flattening else None
    places = shaping.permutation_of(turning.primitive, turning.inputs[0].shape) if turning else None
    if turning is None or places is None:
        return None
    x = turning.output
    lead = next((count for count in range(x.rank) if sizes.product(x.shape[:count]) == a.shape[0]), 0)
    order = [axis for axis in places if axis is not None and axis < lead]
    if order == sorted(order):
        return None
    order += [axis for axis in range(lead) if axis not in order]
    rows = shaping.transpose(x, [*order, *range(lead, x.rank)])
    product = emit(match.node.primitive, shaping.reshape(rows, a.shape), b)
    back = [*map(order.index, range(lead)), lead]
    result = shaping.transpose(shaping.reshape(product, (*rows.shape[:lead], b.shape[1])), back)
    return shaping.reshape(result, product.shape)


@rule(p.MatMul)
def fold_batch_into_rows(match: Match, a: Value, b: Value) -> Value | None:
    """Matrices that are all multiplied by one constant are the rows of one taller matrix."""
    if a.rank == 2 or any(extent != 1 for extent in b.shape[:-2]) or (b.array is None and not encoded.is_decoded(b)):
        return None
    rows = shaping.reshape(a, (sizes.product(a.shape[:-1]), a.shape[-1]))
    weights = shaping.reshape(b, b.shape[-2:]) if b.array is None else constant(b.array.reshape(b.array.shape[-2:]))
    return shaping.reshape(emit(match.node.primitive, rows, weights), match.node.output.shape)


@rule(p.View)
def shuffle_whole_pixels(match: Match, blocks: Value) -> Value | None:
    """PixelShuffle takes its channels as [channel, phase]. As [phase, channel], each new pixel is one run of them."""
    splitting = match.producer(blocks, p.Reshape) if blocks.rank == 6 else None
    order = (0, 1, 4, 2, 5, 3)
    places = tuple(None if extent == 1 else order.index(axis) for axis, extent in enumerate(blocks.shape[:6]))
    is_shuffle = splitting and match.node.output.shape == tuple(blocks.shape[axis] for axis in order)
    if splitting is None or not is_shuffle or shaping.permutation_of(match.node.primitive, blocks.shape) != places:
        return None
    (y,), counts = splitting.inputs, sizes.static(blocks.shape[1:4])
    addition = match.producer(y, "add")
    product, bias = (addition and split_constant(addition)) or (y, None)
    anchor = _weighted(match, product)
    if anchor is None or not isinstance(conv := anchor.primitive, p.Conv) or conv.groups != 1 or counts is None:
        return None
    if (
        counts[0] == 1
        or counts[1:] == (1, 1)
        or product.shape != y.shape
        or y.shape != (blocks.shape[0], sizes.product(counts), *blocks.shape[4:])
    ):
        return None
    (x, w), channels = anchor.inputs, np.arange(math.prod(counts)).reshape(counts).transpose(1, 2, 0).reshape(-1)
    assert w.array is not None
    y = emit(conv, x, constant(w.array[channels]))
    if bias is not None and bias.array is not None:
        y += constant(bias.array[:, channels]) if bias.rank and bias.shape[1] != 1 else bias
    phases_first = shaping.reshape(y, (y.shape[0], *counts[1:], counts[0], *y.shape[2:]))
    return shaping.transpose(phases_first, (0, 3, 4, 1, 5, 2))
