"""Deformable convolution and attention, which read an image at places that the network computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import INT64
from stoker.ir.graph import Value
from stoker.ir.primitives import window_count
from stoker.ir.sizes import Size
from stoker.onnx.attributes import forwarded
from stoker.onnx.ops.convolution import sliding, with_bias
from stoker.onnx.ops.numerics import reduce_away, widen, widened
from stoker.onnx.ops.sampling import Image, component
from stoker.onnx.registry import onnx_op, plugin


@onnx_op("DeformConv")
def deformable_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    **attributes: Any,
) -> Value:
    batch, channels, *image = x.shape
    window, movement = w.shape[2:], sliding(x, w.shape[2:], **attributes)
    strides, gaps, before = movement["strides"], movement["dilations"], movement["before"]
    space = list(map(window_count, image, window, strides, gaps, before, movement["after"]))
    taps, rank = sizes.product(window), len(window)
    # The samples lie along the axes [image, group of offsets, channel within it, tap, *position].
    shape = (batch, offset_group, channels // offset_group, taps, *space)
    offsets = shaping.with_shape(offsets, (batch, offset_group * taps * rank, *space))
    offsets = widen(shaping.reshape(offsets, (batch, offset_group, 1, taps, rank, *space)))

    def coordinate(axis: int) -> Value:
        def regular(tap: Size, *at: Size) -> Size:
            return at[axis] * strides[axis] + sizes.unravel(tap, window)[axis] * gaps[axis] - before[axis]

        return functions.cast(shaping.indexed((taps, *space), regular), offsets.dtype) + component(offsets, 4, axis)

    source = Image.of(widen(x), shaping.iota(shape, 0), shaping.iota(shape, 1) * shape[2] + shaping.iota(shape, 2))
    samples = functions.cast(source.at([coordinate(axis) for axis in range(rank)]), x.dtype)
    if mask is not None:
        samples = samples * shaping.reshape(mask, shaping.with_extent(shape, 2, 1))
    columns = shaping.reshape(samples, (batch, channels * taps, *space))
    filters = shaping.reshape(w, (w.shape[0], w.shape[1] * taps, *[1] * rank))
    return with_bias(functions.conv(columns, filters, groups=group, **sliding(columns, [1] * rank)), bias)


def _pair(name: str, values: Sequence[int]) -> tuple[int, ...]:
    """A number for each of two axes. mmdeploy writes some paddings with each number twice."""
    if len(values) not in (1, 2, 4):
        raise ModelError(f"its {name} {list(values)} is not for two axes")
    return values[0], values[len(values) // 2]


@plugin("ModulatedDeformConv2d", "MMCVModulatedDeformConv2d")
@forwarded
def modulated_deformable_conv(
    x: Value,
    offsets: Value,
    mask: Value | None,
    w: Value,
    bias: Value | None = None,
    *,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    **ignored: object,
) -> Value:
    """Each exporter has its own names for the two counts of groups, so those are taken from the shapes."""
    counts = sizes.static((x.shape[1] // w.shape[1], offsets.shape[1] // (2 * sizes.product(w.shape[2:]))))
    if counts is None:
        raise ModelError("the channels of its input and of its offsets must be known when building")
    movement = {"strides": _pair("stride", stride), "pads": _pair("padding", padding) * 2}
    movement["dilations"] = _pair("dilation", dilation)
    return deformable_conv(x, w, offsets, bias, mask, group=counts[0], offset_group=counts[1], **movement)


@plugin("MMCVDeformConv2d")
def unmodulated_deformable_conv(x: Value, offsets: Value, w: Value, **attributes: Any) -> Value:
    return modulated_deformable_conv(x, offsets, None, w, **attributes)


@plugin("MultiscaleDeformableAttnPlugin_TRT")
@widened
def deformable_attention(
    values: Value, level_shapes: Value, level_starts: Value, places: Value, weights: Value, **ignored: object
) -> Value:
    """From `values[image, pixel, head, channel]`, in which the levels' rows follow each other."""
    batch, _, heads, channels = values.shape
    _, queries, _, levels, points, _ = places.shape
    shape = (batch, queries, heads, levels, points, channels)
    places = functions.cast(shaping.with_shape(places, (*shape[:5], 2)), values.dtype)
    level_shapes = functions.cast(shaping.with_shape(level_shapes, (levels, 2)), INT64)
    parts = component(level_shapes, 1, 0), component(level_shapes, 1, 1), functions.cast(level_starts, INT64)
    height, width, start = (shaping.reshape(part, (levels, 1, 1)) for part in parts)

    def read(row: Value, column: Value) -> Value:
        image, head, channel = (shaping.iota(shape, axis) for axis in (0, 2, 5))
        return shaping.gather(values, image, start + row * width + column, head, channel)

    extents = [functions.cast(extent, values.dtype) for extent in (height, width)]
    coordinates = [shaping.narrow(places, 5, 1 - axis, 1) * extent - 0.5 for axis, extent in enumerate(extents)]
    weights = functions.cast(shaping.reshape(weights, (*shape[:5], 1)), values.dtype)
    return reduce_away("add", Image(read, extents).at(coordinates) * weights, 3, 4)


@plugin("MMCVMultiScaleDeformableAttention")
def deformable_attention_with_joined_heads(*operands: Value, **ignored: object) -> Value:
    y = deformable_attention(*operands)
    return shaping.reshape(y, (*y.shape[:2], sizes.product(y.shape[2:])))
