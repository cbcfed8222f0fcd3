"""Convolutions with so few outputs that they would leave most of a vector's lanes idle.

A run of neighbouring pixels is computed as the channels of one pixel. The window then covers the whole run, and each
pixel's filter lies at its own place in it, among zeros. Those turn an infinity elsewhere in the run into NaN, so a
result that is NaN is computed again as a plain sum.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, Array
from stoker.ir.graph import Value as Tensor
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.contraction import convolution
from stoker.loops.kernels import Candidate, Launch
from stoker.loops.nests import Nest, parts_of, store
from stoker.loops.regions import Operand, Region
from stoker.native import F32
from stoker.targets.cpu.epilogue import Stores, accumulator, first_lanes
from stoker.targets.cpu.gemm.direct import direct_candidates
from stoker.targets.cpu.gemm.direct_sums import convolution_at, when_any
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.nests import render_nest
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Setting, each_step, grain, is_worth_timing, unravel
from stoker.targets.cpu.staging import arranged

_LEAST_GAIN = 1.5


class _Shifted(Operand):
    """Each filter `run` times, each time `stride` further along the last axis."""

    array: Array | None = None
    is_constant = True

    def __init__(self, filters: Operand, run: int, stride: int) -> None:
        self._filters, self._stride, self.dtype = filters, stride, filters.dtype
        outputs, *rest, span = filters.shape
        self.shape = (run * outputs, *rest, span + (run - 1) * stride)

    @property
    def placement(self) -> Placement:
        return whole(self.packed(lambda x: x))

    def packed(self, arrange: Callable[[Tensor], Tensor]) -> Buffer:
        outputs, *_, span = self._filters.shape

        def source(column: Size, *rest: Size) -> tuple[Shape, Size]:
            tap = rest[-1] - column // outputs * self._stride
            return (column % outputs, *rest[:-1], tap), sizes.in_range(tap, span)

        return self._filters.packed(lambda x: arrange(arranged(x, self.shape, source)))


def toeplitz_candidates(region: Region, conv: Conv, window: Sequence[int], setting: Setting) -> Iterator[Candidate]:
    x, w = region.operands
    images, outputs, *space, width = region.shape
    if conv.groups != 1 or conv.dilations[-1] != 1 or not w.is_constant or not isinstance(outputs, int):
        return
    run, stride = max(setting.machine.lanes // outputs, 1), conv.strides[-1]
    cycles = setting.hint(sizes.product((images, *space, width, *w.shape[1:]))) / 2
    if run * window[-1] < _LEAST_GAIN * (window[-1] + (run - 1) * stride) or not is_worth_timing(cycles):
        return
    runs = sizes.ceil_div(width, run)
    sums = whole(Buffer(region.accumulator_dtype, (images, *space, runs * run * outputs), name="sums"))

    def set_aside(index: Sequence[Size]) -> Stores:
        image, column, *place, number = index
        offset = sums.at((image, *place, number * run * outputs + column))
        return [store(sums.buffer, offset, accumulator(sums.buffer.dtype, *index))]

    after = (*conv.after[:-1], conv.after[-1] + (run - 1) * stride)
    wide = dataclasses.replace(conv, strides=(*conv.strides[:-1], run * stride), after=after)
    shape = (images, run * outputs, *space, runs)
    problem = convolution(wide, x, _Shifted(w, run, stride), shape=shape, epilogue=set_aside)
    for inner in direct_candidates(problem, setting):

        def launches(inner: Candidate = inner) -> list[Launch]:
            repair = [_recomputing_nans(region, sums, setting)] if sums.buffer.dtype == FLOAT32 else []
            return [*inner.launches(), *repair, *render_nest(_finishing(region, sums), setting.machine, setting.hints)]

        yield Candidate(f"{inner.name}, toeplitz", launches, inner.cost, workspace=inner.workspace + sums.buffer.nbytes)


def _recomputing_nans(region: Region, sums: Placement, setting: Setting) -> Launch:
    writer, lanes = KernelWriter(setting.machine, "toeplitz"), setting.machine.lanes
    f, (images, outputs, *space, width) = writer.f, region.shape
    count, per_task = sizes.ceil_div(sums.buffer.count, lanes), grain(1)
    axes = [sizes.new_axis(extent) for extent in (images, *space, sums.shape[-1] // outputs, outputs)]
    image, *place, x, output = (axis.size for axis in axes)
    memory, end = writer.argument(sums.buffer), writer.argument(sums.buffer.count)
    with each_step(Scope(writer), count, per_task) as step:
        first = step * lanes
        totals = f.load(F32.vector(lanes), memory.at(first, F32), mask=first_lanes(f, end - first, lanes))
        with when_any(f, totals != totals), f.loop(first, f.minimum(first + lanes, end)) as position:
            scope, total = unravel(Scope(writer), position, axes), f.load(F32, memory.at(position, F32))
            with f.when((total != total) & (scope.size(x) < writer.argument(width))):
                f.store(convolution_at(scope, region, (image, output, *place, x)), memory.at(position, F32))
    return writer.launch(sizes.ceil_div(count, per_task))


def _finishing(region: Region, sums: Placement) -> Nest:
    """The epilogue, as a pass over the sums."""
    images, outputs, *space = region.shape
    axes = tuple(map(sizes.new_axis, (images, *space, outputs)))
    image, *place, x, channel = (axis.size for axis in axes)
    stores = region.epilogue((image, channel, *place, x))
    total = scalars.load(sums.buffer, sums.at((image, *place, x * outputs + channel)))
    accumulators = (part for part in parts_of(stores) if isinstance(part, scalars.Accumulator))
    loaded = scalars.Substitution({}, dict.fromkeys(accumulators, total))
    return Nest(axes, (), tuple(item.substituted(loaded) for item in stores))
