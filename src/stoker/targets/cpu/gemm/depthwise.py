"""Depthwise convolution. Lanes hold channels, and each vector of the input is loaded once for a tile of pixels.

Groups that fit a vector take a turn for each of their channels. A turn is a depthwise convolution, after which the
sums rotate by one lane within their group, so that each meets every channel for one shuffle in a window.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, INT32
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import THREADS, Candidate, Launch
from stoker.loops.nests import count_of
from stoker.loops.regions import Operand, Region
from stoker.native import F32, PTR, U64, Value
from stoker.targets.cpu.epilogue import Columns, Stores
from stoker.targets.cpu.gemm import arithmetic
from stoker.targets.cpu.gemm.channels import each_vector, load_channels
from stoker.targets.cpu.gemm.microkernel import Prefetch, opaque
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import CACHE_LINE, Setting, address, each_step, grain, unravel
from stoker.targets.cpu.staging import Stage

Lane = TypeVar("Lane", int, Size)
Source = tuple[Buffer, Callable[[Shape], Size], Size]
"""The input's buffer, the offset of the line at a position, and the stride of its pixels."""

_WIDEST_WINDOW, _MOST_TAPS = 64, 4096
# Bytes are multiplied as floats, which is exact while the sums stay below 2^24.
_MOST_BYTE_TAPS = 2**24 // 255**2
_MOST_GROUPED_TAPS, _FEWEST_TAPS_FOR_WHOLE_VECTORS = 128, 5
_PIXELS, _MOST_PREFETCHES = 8, 8


@dataclass(frozen=True)
class Depthwise:
    """`weights` are float32 `[vectors of channels][turns][window][lanes]`."""

    conv: Conv
    window: Sequence[int]
    channels: int
    space: Shape
    width: Size
    weights: Buffer
    registers: int

    @property
    def group(self) -> int:
        return self.channels // self.conv.groups

    @property
    def pixels(self) -> int:
        """How many of a line's pixels are computed together."""
        width = self.width
        if not isinstance(width, int):
            return _PIXELS
        # Groups are bound by arithmetic, where more sums hide more of its latency.
        most = max(self.registers // 2, _PIXELS) if self.group > 1 else _PIXELS
        return min(width, min(range(most, _PIXELS - 2, -1), key=lambda count: -width % count))

    def line_cycles(self, lanes: int) -> Size:
        return (
            self.width
            * math.ceil(self.channels / lanes)
            * ((math.prod(self.window) + (self.group > 1)) * self.group // 2 + 3)
        )


def is_depthwise(region: Region, conv: Conv, window: Sequence[int], lanes: int = 1) -> bool:
    """Given the `lanes` of a vector, it counts groups that fit too. Where one fills it, a GEMM has no idle lanes, and
    is better for small windows and for types that it has other instructions for.
    """
    x, w = region.operands
    group, taps = w.shape[1], math.prod(window)
    may_fill = x.dtype == FLOAT32 and taps >= _FEWEST_TAPS_FOR_WHOLE_VECTORS
    return (
        x.shape[1] == w.shape[0]
        and conv.groups > 1
        and isinstance(group, int)
        and (group == 1 or (lanes % group == 0 and (group < lanes or may_fill) and taps <= _MOST_GROUPED_TAPS))
        and arithmetic.widened(x.dtype, w.dtype) is not None
        and window[-1] <= _WIDEST_WINDOW
        and taps * group <= (_MOST_BYTE_TAPS if conv.dtype == INT32 else _MOST_TAPS)
    )


def _turned(lane: Lane, turns: Lane, group: int) -> Lane:
    """The output whose sum lies in this lane after so many turns."""
    return lane // group * group + (lane + turns) % group


def describe(region: Region, conv: Conv, window: Sequence[int], stage: Stage) -> Depthwise:
    x, w = region.operands
    lanes, group = stage.setting.machine.lanes, stage.setting.hint(w.shape[1])
    channels = conv.groups * group

    def source(vector: Size, turn: Size, *rest: Size) -> tuple[Shape, Size]:
        *taps, lane = rest
        output = vector * lanes + _turned(lane, turn, group)
        return (output, lane % group, *taps), sizes.less(vector * lanes + lane, channels)

    weights = stage.arrange(w, (math.ceil(channels / lanes), group, *window, lanes), source, FLOAT32)
    return Depthwise(
        conv, window, channels, x.shape[2:], region.shape[-1], weights.buffer, stage.setting.machine.registers
    )


def convolve_line(
    scope: Scope,
    depthwise: Depthwise,
    line: Shape,
    source: Source,
    stores: Callable[[Size, Size], Stores],
) -> None:
    """Computes the line of the output at `line`, its position along all but the last axis of space."""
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
    streams = list(_coming_lines(scope, depthwise, line, source, stores)) if group > 1 else []
    patch = f.stack(vector, math.prod(depthwise.window[:-1]) * len(reach) * (group > 1), align=CACHE_LINE)

    def convolve(first: Value, doubtful: Collection[int], channel: Value, mask: Value | None) -> None:
        """Only the `doubtful` columns of the tile's reach may lie outside the image."""
        corner = first * stride - before
        offset = corner * step + channel * buffer.dtype.itemsize
        sums = [f.variable(0, vector) for _ in range(pixels)]

        def pixels_of(number: Value) -> Callable[[int], Value]:
            start = opaque(f, f.load(PTR, lines.at(2 * number, PTR)) + offset)

            def pixel_at(column: int) -> Value:
                pixel = start + column * step
                if column in doubtful:
                    pixel = f.select((corner + column).cast(U64) < extent.cast(U64), pixel, zeros)
                return load_channels(scope, pixel, buffer, mask)

            return pixel_at

        def add_line(number: Value, turn: Value | int, pixel_at: Callable[[int], Value]) -> None:
            weights = f.load(PTR, lines.at(2 * number + 1, PTR))
            weights = weights.at((channel * group + turn * lanes) * math.prod(depthwise.window), F32)
            factors = [f.load(vector, weights.at(at, vector)) for at in range(span)]
            for column in reach:
                element = pixel_at(column)
                for place, total in enumerate(sums):
                    at, between = divmod(column - place * stride, dilation)
                    if 0 <= at < span and not between:
                        total.value = f.fma(element, factors[at], total.value)

        if group == 1:
            with f.loop(0, line_count) as number:
                add_line(number, 0, pixels_of(number))
        else:
            # Pixels often lie a power of two apart, and would evict each other before the next turn.
            with f.loop(0, line_count) as number:
                pixel_at, copies = pixels_of(number), patch.at(number * len(reach), vector)
                for at, column in enumerate(reach):
                    f.store(pixel_at(column), copies.at(at, vector))
            with f.loop(0, group) as turn:
                with f.loop(0, line_count) as number:
                    for stream in streams:
                        stream.advance(f)
                    copies = opaque(f, patch.at(number * len(reach), vector))
                    add_line(number, turn, lambda column: f.load(vector, copies.at(reach.index(column), vector)))
                for total in sums:
                    total.value = f.shuffle(total.value, total.value, [_turned(at, 1, group) for at in range(lanes)])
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


def _coming_lines(
    scope: Scope, depthwise: Depthwise, line: Shape, source: Source, stores: Callable[[Size, Size], Stores]
) -> Iterator[Prefetch]:
    """What the next line will be the first to read or write, to be fetched during this one's turns.

    Tiles go across memory, which the processor's own prefetcher does not follow.
    """
    (buffer, line_offset, pixel_stride), conv, x = source, depthwise.conv, sizes.new_axis(depthwise.width)
    lanes, lines = scope.writer.machine.lanes, math.prod(depthwise.window[:-1])
    geometry = zip(line, depthwise.window, conv.strides, conv.dilations, conv.before, strict=False)
    last = [at * step + (taps - 1) * gap - before for at, taps, step, gap, before in geometry]
    # For each: its offset, the pixels for one of the output's, and their stride.
    places = [
        (
            buffer,
            line_offset(tuple(last)) + depthwise.space[-1] * pixel_stride,
            math.prod(conv.strides[-2:]),
            pixel_stride,
        )
    ]
    for item in stores(x.size, 0):
        if (stride := sizes.stride_along(item.offset, x)) is not None:
            places.append((item.buffer, sizes.substitute(item.offset, {x: 0}) + depthwise.width * stride, 1, stride))
    turns = math.ceil(depthwise.channels / lanes) * depthwise.group * lines
    for memory, offset, count, stride in places:
        if stride == depthwise.channels and THREADS not in sizes.symbols_of(memory.shape):
            pace = math.ceil(depthwise.pixels * count * depthwise.channels * memory.dtype.itemsize / turns)
            start = scope.f.variable(address(scope.at({}), memory, offset))
            yield Prefetch(start, scope.f.value(pace), min(math.ceil(pace / CACHE_LINE), _MOST_PREFETCHES))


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
            address(inner, depthwise.weights, tap.size * span * scope.writer.machine.lanes),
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
