"""TensorRT's stock plugins. Those for boxes, regions and deformed filters are with their families.

A plugin's weights are attributes. TensorRT ignores the attributes that a plugin does not ask for, and so do these.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT32, INT64, Array
from stoker.ir.graph import Value
from stoker.ir.trace import constant
from stoker.onnx.ops import activations, normalization, resize, selection
from stoker.onnx.ops.numerics import per_channel, widen, widened
from stoker.onnx.ops.sampling import component, counting
from stoker.onnx.registry import plugin


def _vector(weights: Value | Array, like: Value) -> Value:
    given = weights if isinstance(weights, Value) else constant(weights)
    return functions.cast(shaping.reshape(given, (given.count,)), like.dtype)


@plugin("GroupNormalizationPlugin")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int = 1, eps: float = 1e-5, **ignored: object
) -> Value:
    scale, bias = _vector(scale, x), _vector(bias, x)
    return normalization.group_normalization(x, scale, bias, num_groups=num_groups, epsilon=eps, opset=21)


@plugin("InstanceNormalization_TRT", "TRTInstanceNormalization", "MMCVInstanceNormalization")
def instance_normalization(
    x: Value,
    scales: Value | Array,
    bias: Value | Array,
    *,
    epsilon: float = 1e-5,
    relu: bool = False,
    alpha: float = 0.0,
    **ignored: object,
) -> Value:
    y = normalization.instance_normalization(x, _vector(scales, x), _vector(bias, x), epsilon=epsilon)
    return activations.leaky_relu(y, alpha=alpha) if relu else y


@plugin("Normalize_TRT")
@widened
def normalize(x: Value, *, weights: Array, acrossSpatial: bool, eps: float, **ignored: object) -> Value:
    total = functions.reduce("add", x * x, range(1, x.rank) if acrossSpatial else [1])
    return x / functions.sqrt(total + eps) * per_channel(_vector(weights, x), x)


@plugin("Clip_TRT")
def clip(x: Value, *, clipMin: float, clipMax: float, **ignored: object) -> Value:
    return functions.clip(x, clipMin, clipMax)


@plugin("LReLU_TRT")
def leaky_relu(x: Value, *, negSlope: float, **ignored: object) -> Value:
    return activations.leaky_relu(x, alpha=negSlope)


def _along_hidden(weights: Array, x: Value) -> Value:
    """For the plugins of TensorRT's BERT, whose tensors are `[position, sequence, hidden, 1, 1]`."""
    return shaping.unsqueeze(_vector(weights, x), *range(1, x.rank - 2))


@plugin("CustomGeluPluginDynamic")
def gelu(x: Value, *, bias: Array | None = None, **ignored: object) -> Value:
    return activations.gelu(x if bias is None else x + _along_hidden(bias, x), approximate="tanh")


@plugin("CustomSkipLayerNormPluginDynamic")
def skip_layer_normalization(
    x: Value, skip: Value, *, gamma: Array, beta: Array, bias: Array | None = None, **ignored: object
) -> Value:
    total = x + skip if bias is None else x + skip + _along_hidden(bias, x)
    # The form without padding has no axis for the sequence.
    axis = 1 if x.rank == 4 and x.shape[2:] == (1, 1) else min(2, x.rank - 1)
    scale, shift = (shaping.reshape(_vector(part, x), x.shape[axis:]) for part in (gamma, beta))
    return normalization.layer_normalization(total, scale, shift, axis=axis, epsilon=1e-12)[0]


@plugin("CustomFCPluginDynamic")
def fully_connected(x: Value, *, W: Array, out_dims: int, **ignored: object) -> Value:
    weights = shaping.reshape(_vector(W, x), (W.size // out_dims, out_dims))
    y = functions.matmul(shaping.reshape(x, (*x.shape[:2], weights.shape[0])), weights)
    return shaping.unsqueeze(y, 3, 4)


@plugin("DisentangledAttention_TRT")
def disentangled_attention(
    content: Value, to_position: Value, from_position: Value, *, span: int, factor: float, **ignored: object
) -> Value:
    """DeBERTa-v2's scores. Distances beyond half the span share buckets, on a logarithmic scale."""
    length = content.shape[1]
    distance, half = functions.cast(shaping.indexed((length, length), lambda i, j: i - j), FLOAT32), span // 2
    # The factor keeps a distance on a bucket's edge from rounding into the next.
    steepness = (half - 1) / math.log((2 * span - 1) / half) * (1 - 1e-7)
    far = functions.ceil(functions.log(functions.absolute(distance) / half) * steepness) + half
    bucket = functions.where(functions.absolute(distance) <= half, distance, functions.where(distance < 0, -far, far))
    column = shaping.unsqueeze(functions.cast(functions.clip(bucket + span, 0, 2 * span - 1), INT64), 0)
    image, query, key = (shaping.iota(content.shape, axis) for axis in range(3))
    rows, columns = (shaping.gather(x, image, at, column) for x, at in ((to_position, query), (from_position, key)))
    return functions.cast((widen(content) + widen(rows) + widen(columns)) * factor, content.dtype)


@plugin("TopkLastDim")
def top_k(x: Value, *, k: int, is_largest: bool, axis: int = -1, **ignored: object) -> list[Value]:
    values, positions = selection.top_k(x, k, axis=axis, largest=is_largest)
    return [values, functions.cast(positions, INT32)]


@plugin("ResizeNearest_TRT")
def resize_nearest(x: Value, *, scale: float, **ignored: object) -> Value:
    return resize.upsample(x, [*[1.0] * (x.rank - 2), scale, scale], mode="nearest")


@plugin("FlattenConcat_TRT")
def flatten_concat(*parts: Value, axis: int = 1, **ignored: object) -> Value:
    if axis != 1:
        raise ModelError(f"it joins along the axis {axis}, and not the channels")
    return shaping.concat([shaping.reshape(x, (x.shape[0], sizes.product(x.shape[1:]), 1, 1)) for x in parts], 1)


@plugin("BatchTilePlugin_TRT")
def batch_tile(example: Value, x: Value, **ignored: object) -> Value:
    return shaping.expand(x, (example.shape[0], *x.shape[1:]))


@plugin("SpecialSlice_TRT")
def boxes_of_detections(x: Value, **ignored: object) -> Value:
    return shaping.narrow(shaping.with_shape(x, (*x.shape[:-1], 6)), -1, 0, 4)


@plugin("Reorg_TRT")
def reorg(x: Value, *, stride: int, **ignored: object) -> Value:
    """Darknet's reorg. It is a SpaceToDepth of the same memory taken as a wider image of fewer channels."""
    batch, channels, height, width = x.shape
    blocks = shaping.reshape(x, (batch, channels // stride**2, height, stride, width, stride))
    shape = (batch, channels * stride**2, height // stride, width // stride)
    return shaping.reshape(shaping.transpose(blocks, (0, 3, 5, 1, 2, 4)), shape)


@plugin("CoordConvAC")
def with_coordinates(x: Value, **ignored: object) -> Value:
    def plane(axis: int) -> Value:
        unit = counting(x.shape, axis, widen(x)) * 2 / sizes.maximum(x.shape[axis] - 1, 1) - 1
        return shaping.expand(functions.cast(unit, x.dtype), shaping.with_extent(x.shape, 1, 1))

    return shaping.concat([x, plane(2), plane(3)], 1)


@plugin("PillarScatterPlugin")
def pillar_scatter(
    pillars: Value, places: Value, counts: Value, *, dense_shape: Sequence[int], **ignored: object
) -> Value:
    batch, most, channels = pillars.shape
    height, width = dense_shape
    row, column = (component(functions.cast(places, INT64), 2, at) for at in (2, 3))
    is_valid = shaping.iota((batch, most), 1) < shaping.reshape(functions.cast(counts, INT64), (batch, 1))
    # The pillars that do not count land in a spare last pixel.
    pixel = shaping.unsqueeze(functions.where(is_valid, row * width + column, height * width), 2)
    shape = (batch, height * width + 1, channels)
    dense = functions.scatter(
        shaping.full(shape, 0, pillars.dtype), pillars, shaping.iota(shape, 0), pixel, shaping.iota(shape, 2)
    )
    return shaping.move_axis(
        shaping.reshape(shaping.narrow(dense, 1, 0, height * width), (batch, height, width, channels)), 3, 1
    )
