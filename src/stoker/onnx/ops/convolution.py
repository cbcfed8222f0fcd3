"""Convolution, forward and transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.graph import Value
from stoker.ir.primitives import window_count
from stoker.ir.sizes import Size
from stoker.onnx.attributes import forwarded
from stoker.onnx.axes import extents
from stoker.onnx.ops.numerics import per_channel, reduce_away
from stoker.onnx.registry import onnx_op


class Sliding(TypedDict):
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Size]
    after: Sequence[Size]


@forwarded
def sliding(
    x: Value,
    window: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
) -> Sliding:
    """How a window moves over x, from the attributes that convolution and pooling share."""
    rank = len(window)
    if any(sizes.equal(said, found) == 0 for said, found in zip(kernel_shape, window, strict=False)):
        raise ModelError(f"its kernel_shape is {list(kernel_shape)}, and its weights have {list(window)}")
    if min((1, *strides, *dilations)) < 1:
        raise ModelError("its strides and dilations must be positive")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    if auto_pad in ("NOTSET", "", "VALID"):
        pads = pads if pads and auto_pad != "VALID" else (0,) * (2 * rank)
        return Sliding(strides=strides, dilations=dilations, before=pads[:rank], after=pads[rank:])
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"its auto_pad '{auto_pad}' is unknown")
    totals = [
        sizes.maximum((sizes.ceil_div(extent, stride) - 1) * stride + (taps - 1) * gap + 1 - extent, 0)
        for extent, taps, stride, gap in zip(x.shape[2:], window, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return Sliding(strides=strides, dilations=dilations, before=before, after=after)


def with_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(shaping.with_shape(bias, y.shape[1:2]), y)


@onnx_op("Conv")
@forwarded
def conv(x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **movement: Any) -> Value:
    return with_bias(functions.conv(x, w, groups=group, **sliding(x, w.shape[2:], **movement)), bias)


def _spread(w: Value, axis: int, gap: int) -> Value:
    """With `gap - 1` zeros after each tap."""
    if gap == 1:
        return w
    after = [gap - 1 if at == axis + 1 else 0 for at in range(w.rank + 1)]
    padded = shaping.pad(shaping.unsqueeze(w, axis + 1), [0] * len(after), after)
    return shaping.reshape(padded, shaping.with_extent(w.shape, axis, w.shape[axis] * gap))


def _filters_by_phase(w: Value, strides: Sequence[int], groups: int) -> Value:
    """The filters of the plain convolution whose channels are `[group, *phase, output]`.

    Outputs at the same position modulo the stride, their phase, are made by the same taps of a transposed filter.
    """
    inputs, outputs = w.shape[0] // groups, w.shape[1]
    window = [sizes.ceil_div(taps, stride) for taps, stride in zip(w.shape[2:], strides, strict=True)]
    missing = [taps * stride - have for taps, stride, have in zip(window, strides, w.shape[2:], strict=True)]

    def source(channel: Size, within: Size, *taps: Size) -> list[Size]:
        group, *phases, output = sizes.unravel(channel, (groups, *strides, outputs))
        parts = zip(window, taps, strides, phases, strict=True)
        return [group * inputs + within, output, *((n - 1 - tap) * stride + phase for n, tap, stride, phase in parts)]

    shape = (groups * sizes.product(strides) * outputs, inputs, *window)
    return shaping.view(shaping.pad(w, [0] * w.rank, [0, 0, *missing]), shape, source)


def _transposed(
    x: Value, w: Value, groups: int, movement: Sliding, starts: Sequence[Size], space: Sequence[Size]
) -> Value:
    """The part of the whole transposed convolution that begins at `starts` and has the sizes `space`."""
    strides, outputs = movement["strides"], w.shape[1]
    gaps = [gap if stride == 1 else 1 for gap, stride in zip(movement["dilations"], strides, strict=True)]
    for axis, (gap, kept) in enumerate(zip(movement["dilations"], gaps, strict=True), 2):
        w = _spread(w, axis, gap // kept)
    filters = _filters_by_phase(w, strides, groups)
    before, after, offsets = [], [], []
    for axis, (start, stride) in enumerate(zip(starts, strides, strict=True)):
        reach = (filters.shape[2 + axis] - 1) * gaps[axis]
        skipped = sizes.minimum(start // stride, reach)
        before.append(reach - skipped)
        after.append(sizes.maximum((start + space[axis] - 1) // stride + 1 - x.shape[2 + axis], 0))
        offsets.append(start - skipped * stride)
    y = functions.conv(
        x, filters, strides=[1] * len(strides), dilations=gaps, before=before, after=after, groups=groups
    )

    def source(image: Size, channel: Size, *at: Size) -> list[Size]:
        places = [sizes.divide(n + offset, stride) for n, offset, stride in zip(at, offsets, strides, strict=True)]
        group, output = (0, channel) if groups == 1 else sizes.divide(channel, outputs)
        parts = (group, *(phase for _, phase in places), output)
        return [image, sizes.dot(parts, sizes.strides_of((groups, *strides, outputs))), *(at for at, _ in places)]

    return shaping.view(y, (x.shape[0], groups * outputs, *(sizes.maximum(n, 0) for n in space)), source)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    fits = sizes.equal(x.shape[1], w.shape[0]) * sizes.equal(w.shape[0] % group, 0) * int(x.rank == w.rank)
    message = f"an input of shape {shaping.braces(x.shape)} does not fit weights of shape {shaping.braces(w.shape)}"
    shaping.require(fits, f"{message} in {group} group(s)", *x.shape, *w.shape)
    rank = x.rank - 2
    movement = sliding(x, w.shape[2:], auto_pad="VALID" if auto_pad == "VALID" else "NOTSET", **attributes)
    starts, space = [], []
    for axis, extra in enumerate(output_padding or (0,) * rank):
        extent, stride = x.shape[2 + axis], movement["strides"][axis]
        whole = (extent - 1) * stride + (w.shape[2 + axis] - 1) * movement["dilations"][axis] + 1 + extra
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else extent * stride
            excess = sizes.maximum(whole - wanted, 0)
            starts.append(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2)
            space.append(wanted)
        else:
            starts.append(movement["before"][axis])
            space.append(whole - movement["before"][axis] - movement["after"][axis])
    return with_bias(_transposed(x, w, group, movement, starts, space), bias)


@onnx_op("Col2Im")
def columns_to_image(x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> Value:
    space, window = extents(image_shape), extents(block_shape)
    movement, rank = sliding(x, window, **attributes), len(space)
    strides, gaps, before = movement["strides"], movement["dilations"], movement["before"]
    counts = list(map(window_count, space, window, strides, gaps, before, movement["after"]))
    channels = x.shape[1] // sizes.maximum(sizes.product(window), 1)
    blocks = shaping.reshape(x, (x.shape[0], channels, *window, *counts))
    shaping.require(sizes.less(0, sizes.product(counts)), "no block fits into the image")

    def blocks_at(at: Sequence[Size]) -> list[tuple[Size, Size]]:
        """For each axis, the block whose tap lands on a pixel, and by how much it misses."""
        return [sizes.divide(at[n] + before[n] - at[rank + n] * gaps[n], strides[n]) for n in range(rank)]

    def source(image: Size, channel: Size, *at: Size) -> list[Size]:
        nearest = (sizes.clamp(block, 0, count - 1) for (block, _), count in zip(blocks_at(at), counts, strict=True))
        return [image, channel, *at[rank:], *nearest]

    def lands(*at: Size) -> Size:
        pairs = zip(blocks_at(at), counts, strict=True)
        return sizes.product(sizes.in_range(block, count) * sizes.equal(miss, 0) for (block, miss), count in pairs)

    taps = shaping.view(blocks, (x.shape[0], channels, *space, *window), source)
    landed = functions.where(shaping.indexed((*space, *window), lands, BOOL), taps, 0)
    return reduce_away("max" if x.dtype == BOOL else "add", landed, *range(2 + rank, taps.rank))
