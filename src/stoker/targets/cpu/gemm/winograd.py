"""Winograd's convolution F(m x m, 3 x 3), which needs 4 times fewer multiplications for m = 4 and 2.25 times for m = 2.

Tiles of the input are transformed, each of their points is multiplied by a matrix of transformed weights, and the
results are transformed back. The price is weights that are 4 or 1.8 times as large, and a little accuracy.
In a volume, the planes of a window count as further channels.

The rounding error of a result is in proportion to the largest point of its tile. So a result that is far smaller than
that, as beside an outlier, is computed again as a plain sum, and so is each result of a tile that is not finite.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.graph import Value as Tensor
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.ir.trace import constant
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import THREADS, Candidate, Launch
from stoker.loops.nests import store
from stoker.loops.regions import Region
from stoker.native import F32, I32, I64, PTR, Function, Value
from stoker.targets.cpu.elements import memory_type, sums_to_memory
from stoker.targets.cpu.epilogue import Columns, accumulator
from stoker.targets.cpu.gemm import arithmetic, microkernel
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.blocking import gemm_launches
from stoker.targets.cpu.gemm.channels import each_vector, load_channels
from stoker.targets.cpu.gemm.direct_sums import convolution_at, when_any
from stoker.targets.cpu.gemm.macrokernel import PackedGemm, multiply
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.gemm.winograd_transforms import FOUR, TWO, Transform
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import (
    Scratch,
    Setting,
    address,
    each_step,
    grain,
    is_worth_timing,
    scratch,
    thread_axis,
    unravel,
)
from stoker.targets.cpu.staging import arranged

_FEWEST_CHANNELS = 16
_MOST_FUSED_WEIGHT_BYTES = 3 << 20
_BLOCK_BYTES = 256 << 10
_BYTES_PER_CYCLE = 4  # What a core reads from memory.
_TOLERANCE = 2e-5
_CLOSE_ENOUGH = 1.15
_LEAST_SHARE = 2.0**-13
"""Of its tile's largest point, for a result to be right to a few thousandths. One in 1,000 is less by chance."""
_LEAST_SHARE_OF_TERM = 2.0**-14
"""Of the largest input times a typical weight. That is looser, but shows outliers that cancel among channels."""
_HEADROOM = 64.0
"""More than a tile has points, so that the limit overflows wherever transforming back can."""


@dataclass(frozen=True)
class _Winograd:
    """Transformed inputs and results lie as `[patch][point][channel]`, a patch being one tile of the image."""

    region: Region
    conv: Conv
    transform: Transform
    inputs: int
    outputs: int
    setting: Setting
    kind: Arithmetic

    @property
    def points(self) -> int:
        return self.transform.side**2

    @property
    def grid(self) -> Shape:
        images, _, *planes, height, width = self.region.shape
        return images, *planes, *(sizes.ceil_div(extent, self.transform.outputs) for extent in (height, width))

    @property
    def planes(self) -> Shape:
        """Of the window."""
        return self.region.operands[1].shape[2:-2]

    @property
    def channels(self) -> int:
        return self.inputs // self.setting.hint(sizes.product(self.planes))

    @property
    def room(self) -> int:
        """For a point's inputs, whose last vector is stored whole."""
        return self.inputs + -self.channels % self.setting.machine.lanes

    @property
    def patches(self) -> Size:
        return sizes.product(self.grid)

    @property
    def tile(self) -> Tile:
        rows = min(self.setting.hint(self.patches), 48)
        return microkernel.tiles_for(self.kind, self.setting.machine, max(rows, 12), self.outputs, self.words)[0]

    @property
    def words(self) -> int:
        return self.inputs // self.kind.group

    @property
    def weight_bytes(self) -> int:
        return self.points * self.words * self.outputs * arithmetic.WORD

    def transform_cycles(self, channels: int) -> int:
        return 4 * self.points * math.ceil(channels / self.setting.machine.lanes)

    @property
    def cycles(self) -> float:
        patches = self.setting.hint(self.patches)
        products = self.points * self.tile.cycles(patches, self.outputs, self.words)
        transforms = patches * self.transform_cycles(self.inputs + self.outputs)
        return max(products, self.weight_bytes / _BYTES_PER_CYCLE) + transforms

    def patch_size(self, channels: int) -> int:
        return self.points * _pitch(channels)

    def gemm(self, rows: Size, point: Symbol, source: Scratch, target: Scratch) -> PackedGemm:
        tile, w = self.tile, self.region.operands[1]
        shape = (3, 3, tile.panels(self.outputs), self.words, tile.width, self.kind.group)

        def filter_at(y: Size, x: Size, panel: Size, word: Size, lane: Size, part: Size) -> tuple[Shape, Size]:
            output = panel * tile.width + lane
            *planes, channel = sizes.unravel(word * self.kind.group + part, (*self.planes, self.channels))
            return (output, channel, *planes, y, x), sizes.less(output, self.outputs)

        # Weights that are rounded after the transform are spared a rounding before it.
        given = w.dtype if self.kind.right == FLOAT32 else FLOAT32

        def transformed(filters: Tensor) -> Tensor:
            taps = arranged(functions.cast(functions.cast(filters, given), FLOAT32), shape, filter_at)
            both_axes = constant(np.kron(self.transform.weights, self.transform.weights), FLOAT32)
            points = functions.matmul(both_axes, shaping.reshape(taps, (9, sizes.product(shape[2:]))))
            return functions.cast(points, self.kind.right)

        def offset(memory: Scratch, channels: int, patch: Size) -> Size:
            return memory.offset + patch * self.patch_size(channels) + point.size * _pitch(channels)

        return PackedGemm(
            tile,
            rows,
            self.outputs,
            self.words,
            source.buffer,
            lambda patch: offset(source, self.room, patch),
            w.packed(transformed),
            point.size * sizes.product(shape[2:]),
            lambda patch, column: [
                store(target.buffer, offset(target, self.outputs, patch) + column, accumulator(FLOAT32, patch, column))
            ],
        )

    def _corner(self, scope: Scope, patch: Value) -> tuple[Scope, Shape]:
        axes = [sizes.new_axis(extent) for extent in self.grid]
        *outer, y, x = (axis.size for axis in axes)
        return unravel(scope, patch, axes), (*outer, y * self.transform.outputs, x * self.transform.outputs)

    def forward(self, scope: Scope, patch: Value, target: Value) -> None:
        scope, (image, *planes, y, x) = self._corner(scope, patch)
        conv, tap = self.conv, sizes.new_axis(sizes.product(self.planes))
        steps = zip(
            planes, sizes.unravel(tap.size, self.planes), conv.strides, conv.dilations, conv.before, strict=False
        )
        read = [at * stride + offset * gap - before for at, offset, stride, gap, before in steps]
        with scope.f.loop(0, self.inputs // self.channels) as number:
            start = target.at(number * self.channels, memory_type(self.kind.left))
            self._forward_plane(scope.at({tap: number}), (image, *read, y, x), start)

    def _forward_plane(self, scope: Scope, corner: Shape, target: Value) -> None:
        f, side, source = scope.f, self.transform.side, self.region.operands[0].placement
        image, *planes, y, x = corner
        # Pixels outside the image lead to zeros. One table serves every vector of channels.
        table, line, item = f.stack(PTR, self.points), sizes.new_axis(side), source.buffer.dtype.itemsize
        zeros = f.module.data(bytes(self.channels * item))
        top, lefts = (
            y + line.size - self.conv.before[-2],
            f.vector(range(side), I64) + scope.size(x - self.conv.before[-1]),
        )
        with f.loop(0, side) as number:
            inner = scope.at({line: number})
            inside = sizes.product(map(sizes.in_range, (*planes, top), source.shape[2:]))
            width = inner.size(sizes.select(inside, source.shape[-1], 0))
            start = address(inner, source.buffer, source.at((image, 0, *planes, top, 0)))
            pixels = start + lefts * inner.size(source.strides[-1] * item)
            f.store(f.select((lefts >= 0) & (lefts < width), pixels, zeros), table.at(number * side, PTR))
        vector = F32.vector(self.setting.machine.lanes)
        halfway = f.stack(vector, self.points, align=64)

        def transform(channel: Value, mask: Value | None) -> None:
            with f.loop(0, side) as row:
                starts = (f.load(PTR, table.at(row * side + column, PTR)) for column in range(side))
                values = [load_channels(scope, start + channel * item, source.buffer, mask) for start in starts]
                for column, value in enumerate(self.transform.forward(f, values)):
                    f.store(value, halfway.at(row * side + column, vector))
            with f.loop(0, side) as at:
                values = [f.load(vector, halfway.at(at + row * side, vector)) for row in range(side)]
                for number, value in enumerate(self.transform.forward(f, values)):
                    stored = sums_to_memory(f, self.setting.machine, value, self.kind.left)
                    offset = (at + number * side) * _pitch(self.room) + channel
                    f.store(stored, target.at(offset, stored.type.element))

        each_vector(scope, self.channels, transform)

    def _largest_input(self, scope: Scope, transformed: Value, buffer: Buffer) -> Value:
        """Each pixel of a tile adds to its first, its second or its last point along each axis."""
        f, side, item = scope.f, self.transform.side, buffer.dtype.itemsize
        largest = f.variable(0, F32.vector(self.setting.machine.lanes))

        def visit(channel: Value, mask: Value | None) -> None:
            points = (row * side + column for row, column in itertools.product((0, 1, side - 1), repeat=2))
            starts = (transformed + (channel + point * _pitch(self.room)) * item for point in points)
            largest.value = _largest(f, [largest.value, *(load_channels(scope, at, buffer, mask) for at in starts)])

        each_vector(scope, self.inputs, visit)
        return f.reduce("maximum", largest.value)

    def _typical_weights(self, filters: Tensor) -> Tensor:
        means = functions.mean(functions.absolute(functions.cast(filters, FLOAT32)), range(1, filters.rank))
        return shaping.pad(shaping.reshape(means, (self.outputs,)), [0], [-self.outputs % self.setting.machine.lanes])

    def backward(self, scope: Scope, patch: Value, source: Value, transformed: Value, buffer: Buffer) -> None:
        """`source` has the patch's products, and `transformed`, in `buffer`, its inputs."""
        f, side, count, lanes = scope.f, self.transform.side, self.transform.outputs, self.setting.machine.lanes
        scope, (image, *planes, top, left) = self._corner(scope, patch)
        height, width = self.region.shape[-2:]
        y, x, output = sizes.new_axis(height, "y"), sizes.new_axis(width, "x"), sizes.new_axis(self.outputs)
        columns = Columns(self.outputs, lambda channel: self.region.epilogue((image, channel, *planes, y.size, x.size)))
        first_y, first_x = scope.size(top), scope.size(left)
        rows, room = f.minimum(scope.size(height) - first_y, count), scope.size(width) - first_x
        vector, gains = F32.vector(lanes), self.transform.gains
        halfway, results = f.stack(vector, count * side, align=64), f.stack(vector, count * count, align=64)
        least_input = self._largest_input(scope, transformed, buffer) * _LEAST_SHARE_OF_TERM
        typical_weights = scope.writer.argument(self.region.operands[1].packed(self._typical_weights))

        def if_inside(column: int) -> AbstractContextManager[None]:
            is_sure = column == 0 or sizes.known_multiple(width) % count == 0
            return nullcontext() if is_sure else f.when(room > column)

        def recompute(channel: Value, limits: Value) -> None:
            with f.loop(0, rows) as row, f.loop(0, f.minimum(room, count)) as column:
                pixel = results.at(row * count + column, vector)
                doubts = _is_below(f, f.load(vector, pixel), limits)
                with f.when(f.reduce("or", doubts)), f.loop(0, f.minimum(self.outputs - channel, lanes)) as lane:
                    inner = scope.at({y: first_y + row, x: first_x + column, output: channel + lane})
                    with f.when(doubts.cast(I32).lane(lane) != 0):
                        total = convolution_at(inner, self.region, (image, output.size, *planes, y.size, x.size))
                        f.store(total, pixel.at(lane, F32))

        def transform(channel: Value, mask: Value | None) -> None:
            largest, least = f.variable(0, vector), f.variable(math.inf, vector)
            with f.loop(0, side) as at:
                offsets = ((at + row * side) * _pitch(self.outputs) + channel for row in range(side))
                values = [f.load(vector, source.at(offset, F32)) for offset in offsets]
                points = [value * gain if gain != 1 else value for value, gain in zip(values, gains, strict=True)]
                largest.value = _largest(f, [largest.value, _largest(f, points) * f.vector(gains, F32).lane(at)])
                for number, value in enumerate(self.transform.backward(f, values)):
                    f.store(value, halfway.at(at + number * side, vector))
            with f.loop(0, rows) as row:
                values = [f.load(vector, halfway.at(row * side + column, vector)) for column in range(side)]
                for column, value in enumerate(self.transform.backward(f, values)):
                    f.store(value, results.at(row * count + column, vector))
                    with if_inside(column):
                        least.value = f.minimum(least.value, f.intrinsic("fabs", value))
            by_inputs = least_input * f.load(vector, typical_weights.at(channel, F32))
            limits = f.maximum(by_inputs, largest.value * _HEADROOM * (_LEAST_SHARE / _HEADROOM))
            doubts = _is_below(f, least.value, limits)
            with when_any(f, doubts if mask is None else doubts & mask):
                recompute(channel, limits)
            with f.loop(0, rows) as row:
                for column in range(count):
                    with if_inside(column):
                        value = f.load(vector, results.at(row * count + column, vector))
                        columns.store(scope.at({y: first_y + row, x: first_x + column}), channel, value, mask)

        each_vector(scope, self.outputs, transform)


def _largest(f: Function, values: Sequence[Value]) -> Value:
    """The greatest magnitude in each lane. Compared as integers, NaN is the greatest."""
    magnitudes = [f.intrinsic("fabs", value).bitcast(I32) for value in values]
    return functools.reduce(functools.partial(f.intrinsic, "smax"), magnitudes[::-1]).bitcast(F32)


def _is_below(f: Function, results: Value, limits: Value) -> Value:
    """Everything is below a limit that is not finite."""
    return ~(f.intrinsic("fabs", results) - limits >= 0)


def _pitch(channels: int) -> int:
    """An odd number of cache lines, so that a patch's points fall in different sets."""
    return (math.ceil(channels / 16) | 1) * 16


def winograd_candidates(region: Region, conv: Conv, window: Sequence[int], setting: Setting) -> Iterator[Candidate]:
    x, w = region.operands
    outputs, inputs = w.shape[:2]
    if not (
        tuple(window[-2:]) == (3, 3)
        and conv.strides[-2:] == conv.dilations[-2:] == (1, 1)
        and conv.groups == 1
        and w.is_constant
        and arithmetic.widened(x.dtype, w.dtype) is arithmetic.FLOATS
        and isinstance(inputs, int)
        and isinstance(outputs, int)
        and min(inputs, outputs) >= _FEWEST_CHANNELS
        and x.placement.strides[1] == 1
    ):
        return
    # The larger transform magnifies rounding errors, so it multiplies in float32 whatever the operands' type.
    kinds = (FOUR, arithmetic.FLOATS), (TWO, arithmetic.for_floats((x.dtype, w.dtype), inputs, setting.machine))
    terms = inputs * math.prod(window[:-2])
    choices = [_Winograd(region, conv, transform, terms, outputs, setting, kind) for transform, kind in kinds]
    least = min(choice.cycles for choice in choices)
    if not is_worth_timing(2 * least):
        return
    for choice in (each for each in choices if each.cycles <= _CLOSE_ENOUGH * least):
        if choice.weight_bytes <= _MOST_FUSED_WEIGHT_BYTES:
            yield _in_blocks(choice)
        if choice.weight_bytes > _BLOCK_BYTES:
            yield _in_stages(choice)


def _candidate(plan: _Winograd, how: str, launches: Callable[[], list[Launch]], *memory: Scratch) -> Candidate:
    name = f"winograd {plan.transform.outputs} {plan.tile} in {how}"
    workspace = sizes.total(each.buffer.nbytes for each in memory)
    return Candidate(name, launches, plan.setting.seconds(plan.cycles), workspace=workspace, tolerance=_TOLERANCE)


def _in_blocks(plan: _Winograd) -> Candidate:
    """One kernel, in which a thread takes a few patches through all three stages in its own cache."""
    patch_bytes = (plan.patch_size(plan.room) + plan.patch_size(plan.outputs)) * FLOAT32.itemsize
    most = plan.tile.rows * min(max(_BLOCK_BYTES // patch_bytes // plan.tile.rows, 2), 4)
    thread, point, count = thread_axis(), sizes.new_axis(plan.points), Symbol("count", 1, most)
    source = scratch(thread, most * plan.patch_size(plan.room), "transformed", plan.kind.left)
    target = scratch(thread, most * plan.patch_size(plan.outputs), "products")

    def launches() -> list[Launch]:
        writer = KernelWriter(plan.setting.machine, "winograd")
        f, scope = writer.f, Scope(writer).at({thread: writer.thread})
        even = sizes.ceil_div(plan.patches, most * THREADS.size) * THREADS.size
        blocks = sizes.minimum(even, plan.tile.count(plan.patches))
        patches, block_count = writer.argument(plan.patches), writer.argument(blocks)
        inputs, outputs = (address(scope, each.buffer, each.offset) for each in (source, target))

        def transformed(row: Value) -> Value:
            return inputs.at(row * plan.patch_size(plan.room), memory_type(plan.kind.left))

        with f.loop(writer.begin, writer.end) as block:
            first = block * patches // block_count
            rows = (block + 1) * patches // block_count - first
            with f.loop(0, rows) as row:
                plan.forward(scope, first + row, transformed(row))
            with f.loop(0, plan.points) as number:
                gemm = plan.gemm(count.size, point, source, target)
                lines = microkernel.prefetch_lines(plan.tile, most // plan.tile.rows)
                multiply(scope.at({point: number, count: rows}), gemm, prefetch_lines=lines)
            with f.loop(0, rows) as row:
                products = outputs.at(row * plan.patch_size(plan.outputs), F32)
                plan.backward(scope, first + row, products, transformed(row), source.buffer)
        return [writer.launch(blocks)]

    return _candidate(plan, "blocks", launches, source, target)


def _in_stages(plan: _Winograd) -> Candidate:
    """Three kernels, so that weights too large for any core's cache are read once."""
    source = Scratch(Buffer(plan.kind.left, (plan.patches, plan.patch_size(plan.room)), name="transformed"), 0)
    target = Scratch(Buffer(FLOAT32, (plan.patches, plan.patch_size(plan.outputs)), name="products"), 0)

    def over_patches(stage: Callable[..., None], channels: int, *memories: Scratch) -> Launch:
        writer, per_task = KernelWriter(plan.setting.machine, "winograd"), grain(plan.transform_cycles(channels))
        with each_step(Scope(writer), plan.patches, per_task) as patch:
            buffers = [memory.buffer for memory in memories]
            starts = (writer.argument(x) + patch * writer.argument(x.shape[1] * x.dtype.itemsize) for x in buffers)
            stage(Scope(writer), patch, *starts)
        return writer.launch(sizes.ceil_div(plan.patches, per_task))

    def launches() -> list[Launch]:
        point = sizes.new_axis(plan.points)
        gemm = plan.gemm(plan.patches, point, source, target)
        return [
            over_patches(plan.forward, plan.inputs, source),
            *gemm_launches("winograd", gemm, [point], plan.setting, streams=True),
            over_patches(functools.partial(plan.backward, buffer=source.buffer), plan.outputs, target, source),
        ]

    return _candidate(plan, "stages", launches, source, target)
