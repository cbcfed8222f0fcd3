"""A convolution, a depthwise one and a pointwise one as a single kernel, or the last two alone.

The wide tensors between them are the largest in mobile networks. Here a thread goes down a band of the image and keeps
only a ring of the lines that the depthwise window covers, which stays in its cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stoker.ir import sizes
from stoker.ir.dtypes import working_dtype
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.contraction import Contraction, axes_over, contraction_of
from stoker.loops.kernels import THREADS, Candidate, Launch
from stoker.loops.nests import Store, parts_of, store
from stoker.loops.regions import Region
from stoker.targets.cpu.gemm import depthwise
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.direct import rows_of
from stoker.targets.cpu.gemm.macrokernel import RESIDENT_BYTES, PackedGemm, multiply
from stoker.targets.cpu.gemm.packing import Panels, Terms
from stoker.targets.cpu.gemm.search import likely_tiles
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Scratch, Setting, scratch, thread_axis, unravel
from stoker.targets.cpu.staging import Stage

_SMALLEST_BYTES = 256 << 10
_SHORTEST_LINE = 12
_LINES_PER_BAND = 28  # Each band computes its first lines again, so bands are few.
_BANDS_PER_THREAD = 4


def _feeds(producer: Region, consumer: Region) -> bool:
    """Whether the consumer's input is the producer's result, element for element, and it has no other use for it."""
    index, x = axes_over(producer.epilogue_shape)[1], consumer.operands[0]
    stores = producer.epilogue(index)
    loads = (
        part
        for part in parts_of(consumer.epilogue(axes_over(consumer.epilogue_shape)[1]))
        if isinstance(part, scalars.Load)
    )
    return (
        x.shape == producer.shape
        and not x.is_constant
        and [(item.buffer, item.offset, item.mask) for item in stores]
        == [(x.placement.buffer, x.placement.at(index), 1)]
        and all(load.buffer is not x.placement.buffer for load in loads)
    )


def _into(region: Region, index: Shape, memory: Scratch, offset: Size) -> list[Store]:
    """The region's epilogue, with its result sent to scratch memory."""
    (item,) = region.epilogue(index)
    value = scalars.convert(item.value, working_dtype(item.buffer.dtype))
    return [store(memory.buffer, memory.offset + offset, value)]


def _contraction(region: Region) -> Contraction:
    contraction = contraction_of(region)
    assert contraction
    return contraction


def _panels(region: Region) -> Panels:
    return Panels.of(_contraction(region))


def _arithmetic_of(region: Region, setting: Setting) -> Arithmetic | None:
    x, w = region.operands
    assert isinstance(region.anchor, Conv)
    shape = sizes.static(w.shape)
    if region.anchor.groups != 1 or shape is None or sizes.product(shape) == 0:
        return None
    if setting.hint(sizes.product(shape)) * w.dtype.itemsize > RESIDENT_BYTES:
        return None
    kinds = _panels(region).arithmetics(x.dtype, setting.machine)
    return next((kind for kind in kinds if not kind.left_shift), None)


def _line_gemm(region: Region, kind: Arithmetic, terms: Terms, stage: Stage) -> PackedGemm:
    right = _panels(region)
    return right.gemm(terms, likely_tiles(kind, right, terms.rows, stage.setting)[0], stage)


def bottleneck_candidates(regions: Sequence[Region], setting: Setting) -> Iterator[Candidate]:
    if not all(isinstance(r.anchor, Conv) and len(r.shape) == 4 and r.operands[1].is_constant for r in regions):
        return
    *before, middle, last = regions
    spatial, pointwise = middle.anchor, last.anchor
    assert isinstance(spatial, Conv) and isinstance(pointwise, Conv)
    window, x = sizes.static(middle.operands[1].shape[2:]), middle.operands[0]
    if (
        window is None
        or not depthwise.is_depthwise(middle, spatial, window)
        or spatial.dilations[0] != 1
        or last.operands[1].shape[2:] != (1, 1)
        or pointwise.strides != (1, 1)
        or any(pad != 0 for pad in pointwise.before + pointwise.after)
        or setting.hint(middle.shape[3]) < _SHORTEST_LINE
        or setting.hint(sizes.product(x.shape)) * x.dtype.itemsize < _SMALLEST_BYTES
        or not all(map(_feeds, regions, regions[1:]))
    ):
        return
    kinds = [kind for region in (*before, last) if (kind := _arithmetic_of(region, setting))]
    if len(kinds) == len(regions) - 1 and spatial.groups % kinds[-1].group == 0:
        yield _candidate(regions, kinds, spatial, window, setting)


def _candidate(
    regions: Sequence[Region], kinds: Sequence[Arithmetic], spatial: Conv, window: Sequence[int], setting: Setting
) -> Candidate:
    *before, middle, last = regions
    stage, thread, x = Stage(setting), thread_axis(), middle.operands[0]
    images, channels, height, width = middle.shape
    image, y, source_y = (sizes.new_axis(extent) for extent in (images, height, x.shape[2]))
    line = scratch(thread, width * channels, "line", kinds[-1].left)
    filtered = depthwise.describe(middle, spatial, window, stage)
    terms = Terms(
        [sizes.new_axis(1)],
        width,
        channels // kinds[-1].group,
        line.buffer,
        lambda column: line.offset + column * channels,
        lambda column, channel: last.epilogue((image.size, channel // last.gates, y.size, column)),
    )
    products, memory = [_line_gemm(last, kinds[-1], terms, stage)], [line]
    line_offset: Callable[[Size, Shape], Size]
    if before:
        (first,) = before
        ring = scratch(thread, window[0] * x.shape[3] * channels, "ring", x.dtype)

        def slot(place: Size) -> Size:
            return place % window[0] * x.shape[3] * channels

        whole = rows_of(_contraction(first), stage, kinds[0], (image, source_y))
        terms = replace(
            whole,
            stores=lambda column, channel: _into(
                first,
                (image.size, channel, source_y.size, column),
                ring,
                slot(source_y.size) + column * channels + channel,
            ),
        )
        products.insert(0, _line_gemm(first, kinds[0], terms, stage))
        memory.append(ring)
        buffer, line_offset, pixel_stride = ring.buffer, lambda _, place: ring.offset + slot(place[0]), channels
    else:
        buffer, line_offset, pixel_stride = depthwise.channels_last(stage, x)

    def launches() -> list[Launch]:
        writer, lines = KernelWriter(setting.machine, "bottleneck"), images * height
        share = sizes.clamp(lines // (THREADS.size * _LINES_PER_BAND), 1, _BANDS_PER_THREAD)
        bands = sizes.minimum(lines, share * THREADS.size)
        f, made = writer.f, writer.f.variable(0)
        start, stop = (task * writer.argument(lines) // writer.argument(bands) for task in (writer.begin, writer.end))
        with f.loop(start, stop) as number:
            scope = unravel(Scope(writer).at({thread: writer.thread}), number, (image, y))
            if before:
                top = scope.size(y.size * spatial.strides[0] - spatial.before[0])
                bottom = f.minimum(top + window[0], scope.size(x.shape[2]))
                known = f.select(scope.size(y.size) == 0, 0, made.value)
                with f.loop(f.maximum(top, known), bottom) as wanted:
                    multiply(scope.at({source_y: wanted}), products[0])
                made.value = f.maximum(bottom, 0)
            depthwise.convolve_line(
                scope,
                filtered,
                (y.size,),
                (buffer, lambda place: line_offset(image.size, place), pixel_stride),
                lambda at, channel: _into(middle, (image.size, channel, y.size, at), line, at * channels + channel),
            )
            multiply(scope, products[-1])
        return [*stage.launches(), writer.launch(bands)]

    per_line = (each.tile.cycles(*map(setting.hint, (each.m, each.n, each.k_words))) for each in products)
    cycles = sum(
        cost * setting.hint(images * region.shape[2]) for cost, region in zip(per_line, (*before, last), strict=True)
    )
    cycles += setting.hint(images * height * filtered.line_cycles(setting.machine.lanes))
    workspace = stage.workspace + sizes.total(each.buffer.nbytes for each in memory)
    return Candidate("bottleneck", launches, setting.seconds(cycles), workspace=workspace)
