"""Depthwise convolution. Lanes hold channels, and each vector of the input is loaded once for a tile of pixels.

Groups that are narrower than a vector are convolved alike: a shuffle spreads each channel over its group's lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, INT32
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Candidate, Launch
from stoker.loops.nests import count_of
from stoker.loops.regions import Operand, Region
from stoker.native import F32, PTR, U64, Value
from stoker.targets.cpu.epilogue import Columns, Stores
from stoker.targets.cpu.gemm import arithmetic
from stoker.targets.cpu.gemm.channels import each_vector, load_channels
from stoker.targets.cpu.gemm.microkernel import opaque
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Setting, address, each_step, grain, unravel
from stoker.targets.cpu.staging import Stage

_WIDEST_WINDOW, _MOST_TAPS = 64, 4096
# Bytes are multiplied as floats, which is exact while the sums stay below 2^24.
_MOST_BYTE_TAPS = 2**24 // 255**2
_PIXELS = 8


@dataclass(frozen=True)
class Depthwise:
    """`weights` are float32 `[vectors of channels][window][channels of a group][lanes]`."""

    conv: Conv
    window: Sequence[int]
    channels: int
    space: Shape
    width: Size
    weights: Buffer

    @property
    def group(self) -> int:
        return self.channels // self.conv.groups

    @property
    def pixels(self) -> int:
        """How many of a line's pixels are computed together."""
        width = self.width
        if not isinstance(width, int):
            return _PIXELS
        return min(width, _PIXELS - 1 if -width % (_PIXELS - 1) < -width % _PIXELS else _PIXELS)

    def line_cycles(self, lanes: int) -> Size:
        return self.width * math.ceil(self.channels / lanes) * (math.prod(self.window) * (3 * self.group - 1) // 4 + 3)


def is_depthwise(region: Region, conv: Conv, window: Sequence[int], lanes: int = 2) -> bool:
    """Given the `lanes` of a vector, it counts groups of up to half as many channels too."""
    x, w = region.operands
    group = w.shape[1]
    return (
        x.shape[1] == w.shape[0]
        and conv.groups > 1
        and isinstance(group, int)
        and lanes // 2 % group == 0
        and arithmetic.widened(x.dtype, w.dtype) is not None
        and window[-1] <= _WIDEST_WINDOW
        and math.prod(window) * group <= (_MOST_BYTE_TAPS if conv.dtype == INT32 else _MOST_TAPS)
    )


def describe(region: Region, conv: Conv, window: Sequence[int], stage: Stage) -> Depthwise:
    x, w = region.operands
    lanes, group = stage.setting.machine.lanes, stage.setting.hint(w.shape[1])
    channels = conv.groups * group

    def source(vector: Size, *rest: Size) -> tuple[Shape, Size]:
        channel = vector * lanes + rest[-1]
        return (channel, rest[-2], *rest[:-2]), sizes.less(channel, channels)

    weights = stage.arrange(w, (math.ceil(channels / lanes), *window, group, lanes), source, FLOAT32)
    return Depthwise(conv, window, channels, x.shape[2:], region.shape[-1], weights.buffer)


def convolve_line(
    scope: Scope,
    depthwise: Depthwise,
    line: Shape,
    source: tuple[Buffer, Callable[[Shape], Size], Size],
    stores: Callable[[Size, Size], Stores],
) -> None:
    """Computes the line of the output at `line`, its position along all but the last axis of space.

    `source` is the input's buffer, the offset of the line at such a position, and the stride of its pixels.
    """
    f, conv, lanes, pixels = scope.f, depthwise.conv, scope.writer.machine.lanes, depthwise.pixels
    (buffer, line_offset, pixel_stride), group = source, depthwise.group
    span, stride, dilation = depthwise.window[-1], conv.strides[-1], conv.dilations[-1]
    reach = sorted({pixel * stride + tap * dilation for pixel in range(pixels) for tap in range(span)})
    x = sizes.new_axis(depthwise.width, "x")
    columns = Columns(depthwise.channels, lambda channel: stores(x.size, channel))
    vector, step = F32.vector(lanes), scope.writer.argument(pixel_stride * buffer.dtype.itemsize)
    width, before, extent = map(scope.writer.argument, (depthwise.width, conv.before[-1], depthwise.space[-1]))
    lines, line_count = _lines_inside(scope, depthwise, line, buffer, line_offset)
    zeros = f.module.data(bytes(vector.bytes))

    def convolve(first: Value, doubtful: Collection[int], channel: Value, mask: Value | None) -> None:
        """Only the `doubtful` columns of the tile's reach may lie outside the image."""
        corner = first * stride - before
        offset = corner * step + channel * buffer.dtype.itemsize
        sums = [f.variable(0, vector) for _ in range(pixels)]
        with f.loop(0, line_count) as number:
            start, weights = (f.load(PTR, lines.at(2 * number + at, PTR)) for at in (0, 1))
            start, weights = opaque(f, start + offset), weights.at(channel * math.prod(depthwise.window) * group, F32)

            @cache
            def pixel_at(column: int) -> Value:
                pixel = start + column * step
                if column in doubtful:
                    pixel = f.select((corner + column).cast(U64) < extent.cast(U64), pixel, zeros)
                return load_channels(scope, pixel, buffer, mask)

            for member in range(group):
                factors = [f.load(vector, weights.at(at * group + member, vector)) for at in range(span)]
                spread = [lane - lane % group + member for lane in range(lanes)]
                for column in reach:
                    element = pixel_at(column) if group == 1 else f.shuffle(pixel_at(column), pixel_at(column), spread)
                    for place, total in enumerate(sums):
                        at, between = divmod(column - place * stride, dilation)
                        if 0 <= at < span and not between:
                            total.value = f.fma(element, factors[at], total.value)
        for place, total in enumerate(sums):
            is_sure = place == 0 or sizes.known_multiple(depthwise.width) % pixels == 0
            with nullcontext() if is_sure else f.when(first + place < width):
                columns.store(scope.at({x: first + place}), channel, total.value, mask)

    with f.loop(0, width, pixels) as first:
        last = (sizes.ceil_div(depthwise.width, pixels) - 1) * pixels * stride
        doubtful = [
            column
            for column in reach
            if not sizes.at_most(conv.before[-1], column)
            or not sizes.at_most(last + column + 1 - conv.before[-1], depthwise.space[-1])
        ]
        if len(doubtful) > span + 1:
            corner = first * stride - before
            with f.when((corner >= 0) & (corner + reach[-1] < extent)):
                each_vector(scope, depthwise.channels, partial(convolve, first, ()))
                f.continue_()
        each_vector(scope, depthwise.channels, partial(convolve, first, doubtful))


def _lines_inside(
    scope: Scope, depthwise: Depthwise, line: Shape, buffer: Buffer, line_offset: Callable[[Shape], Size]
) -> tuple[Value, Value]:
    """A list of the window's lines that are not padding, as their addresses and their weights'; and its length."""
    f, conv, (*window, span) = scope.f, depthwise.conv, depthwise.window
    tap = sizes.new_axis(math.prod(window), "tap")
    geometry = zip(line, sizes.unravel(tap.size, window), conv.strides, conv.dilations, conv.before, strict=False)
    place = tuple(at * step + offset * gap - before for at, offset, step, gap, before in geometry)
    entries, count = f.stack(PTR, 2 * math.prod(window)), f.variable(0)
    with f.loop(0, math.prod(window)) as number:
        inner, entry = scope.at({tap: number}), entries.at(2 * count.value, PTR)
        f.store(address(inner, buffer, line_offset(place)), entry)
        f.store(
            address(inner, depthwise.weights, tap.size * span * depthwise.group * scope.writer.machine.lanes),
            entry.at(1, PTR),
        )
        count.value += inner.size(sizes.product(map(sizes.in_range, place, depthwise.space)))
    return entries, count.value


def channels_last(stage: Stage, x: Operand) -> tuple[Buffer, Callable[[Size, Shape], Size], Size]:
    """The input's buffer, the offset of an image's line, and the stride of pixels, whose channels are neighbours."""
    placement = x.placement
    if placement.strides[1] == 1:
        return placement.buffer, lambda image, line: placement.at((image, 0, *line, 0)), placement.strides[-1]
    images, channels, *space = x.shape
    copy = stage.arrange(x, (images, *space, channels), lambda *i: ((i[0], i[-1], *i[1:-1]), 1), x.dtype)
    return copy.buffer, lambda image, line: copy.at((image, *line, 0, 0)), channels


def depthwise_candidates(region: Region, conv: Conv, window: Sequence[int], setting: Setting) -> Iterator[Candidate]:
    stage = Stage(setting)
    depthwise = describe(region, conv, window, stage)
    buffer, line_offset, pixel_stride = channels_last(stage, region.operands[0])
    axes = [sizes.new_axis(extent) for extent in (region.shape[0], *region.shape[2:-1])]
    image, *line = (axis.size for axis in axes)
    cycles = depthwise.line_cycles(setting.machine.lanes)

    def launches() -> list[Launch]:
        writer, per_task = KernelWriter(setting.machine, "depthwise"), grain(cycles)
        with each_step(Scope(writer), count_of(axes), per_task) as step:
            convolve_line(
                unravel(Scope(writer), step, axes),
                depthwise,
                tuple(line),
                (buffer, lambda place: line_offset(image, place), pixel_stride),
                lambda x, channel: region.epilogue((image, channel, *line, x)),
            )
        return [*stage.launches(), writer.launch(sizes.ceil_div(count_of(axes), per_task))]

    cost = setting.seconds(setting.hint(cycles * count_of(axes)))
    yield Candidate("depthwise", launches, cost, workspace=stage.workspace)
