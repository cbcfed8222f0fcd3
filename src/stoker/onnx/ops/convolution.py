"""Convolution, forward and transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.graph import Value
from stoker.ir.phases import Phases, convolve_in_phases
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


@dataclass(frozen=True)
class _Taps:
    """One axis of a transposed convolution. Outputs of one phase, their position modulo the stride, share taps."""

    taps: Size
    stride: int
    dilation: int

    @property
    def gap(self) -> int:
        """Between the inputs that an output reads."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def step(self) -> int:
        """Between the taps that make it."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def first_tap(self, output: Size) -> Size:
        return output % self.stride // (self.stride // self.step) * pow(self.gap, -1, self.step) % self.step

    def window(self, output: int) -> tuple[Size, Size]:
        """The first input that an output reads, and how many."""
        first = self.first_tap(output)
        count = (
            0 if output % (self.stride // self.step) else sizes.maximum(sizes.ceil_div(self.taps - first, self.step), 0)
        )
        last = output // self.stride - first * self.dilation // self.stride
        return (0, 0) if count == 0 else (last - (count - 1) * self.gap, count)


def _transposed(
    x: Value, w: Value, groups: int, movement: Sliding, starts: Sequence[Size], space: Sequence[Size]
) -> Value:
    """The part of the whole transposed convolution that begins at `starts` and has the sizes `space`."""
    inputs, outputs = w.shape[0] // groups, w.shape[1]
    taps = list(map(_Taps, w.shape[2:], movement["strides"], movement["dilations"]))
    # Phases count from the first output, unless only a run can tell where that is.
    origins = [start if isinstance(start, int) else 0 for start in starts]
    space = [sizes.maximum(extent, 0) for extent in space]
    axes = [
        Phases([own.window(origin + phase) for phase in range(own.stride)], own.gap, start - origin + extent)
        for own, origin, start, extent in zip(taps, origins, starts, space, strict=True)
    ]

    def filters(runs: Sequence[range]) -> Value:
        window = [axis.windows[run[0]][1] for axis, run in zip(axes, runs, strict=True)]
        channels = (groups, *map(len, runs), outputs)

        def source(channel: Size, within: Size, *at: Size) -> list[Size]:
            group, *phases, output = sizes.unravel(channel, channels)
            firsts = (
                own.first_tap(origin + run[0] + n)
                for own, origin, run, n in zip(taps, origins, runs, phases, strict=True)
            )
            places = (
                first + (count - 1 - tap) * own.step
                for first, own, count, tap in zip(firsts, taps, window, at, strict=True)
            )
            return [group * inputs + within, output, *places]

        return shaping.view(w, (sizes.product(channels), inputs, *window), source)

    y = convolve_in_phases(x, axes, filters, groups, outputs)
    for axis, (origin, start, extent) in enumerate(zip(origins, starts, space, strict=True), 2):
        y = shaping.narrow(y, axis, start - origin, extent)
    return y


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
