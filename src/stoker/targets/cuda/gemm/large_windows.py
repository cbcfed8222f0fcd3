"""Depthwise convolution with a large window, which is bound by the multipliers and too long to unroll.

A thread takes a column of pixels, and loops over the window's columns. Each pixel that it loads then serves as many
results as the window is tall, or as the thread has.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from stoker.ir import functions, shaping, sizes
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.buffers import whole
from stoker.loops.contraction import Contraction, axes_over
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Nest, Store, count_of, parts_of
from stoker.loops.prologue import masked
from stoker.loops.regions import Region
from stoker.loops.scalars import Checked, Reduction, Scalar
from stoker.targets.cuda.blocks import flattened, lanes
from stoker.targets.cuda.gemm.depthwise import DTYPES, with_result
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.operations import approximable_parts
from stoker.targets.cuda.setting import Setting, last_resort
from stoker.targets.cuda.source import Term

_FEWEST_TAPS = 31
_MOST_UNROLLED, _MOST_HELD = 32, 128
_WARPS = 4


def has_large_window(contraction: Contraction) -> bool:
    conv, window = contraction.conv, sizes.static(contraction.window)
    is_depthwise = conv is not None and conv.groups > 1 and scalars.extent_of(contraction.channel) == 1
    return is_depthwise and math.prod(window or ()) >= _FEWEST_TAPS and contraction.a.operand.dtype in DTYPES


def _nest(region: Region, contraction: Contraction, height: int) -> Nest:
    """Its reductions all run over the same axes, and each step adds a column of the window."""
    (images, channels, lines, *rest), w, dtype = region.shape, contraction.b.operand, region.accumulator_dtype
    tall, *others = sizes.static(contraction.window) or ()
    pieces = -(-tall // _MOST_UNROLLED)
    unrolled = -(-tall // pieces)
    rows, (image, strip, *place, output) = axes_over((images, sizes.ceil_div(lines, height), *rest, channels))
    steps, (piece, *across) = axes_over((pieces, *others))
    axes, group = (*contraction.batch, *contraction.m, *contraction.taps), output // scalars.extent_of(contraction.n)

    def channels_last(constant: Value) -> Value:
        return shaping.move_axis(functions.cast(constant, w.dtype), 0, -1)

    packed = whole(w.packed(channels_last)) if w.is_constant else None

    def term(line: Size, tap: Size) -> Scalar:
        access, exists = contraction.a.where(axes, (group, image, line, *place, tap, *across)), sizes.less(tap, tall)
        inside = access.inside * sizes.in_range(access.index[2], access.operand.shape[2])
        element = scalars.convert(access.operand.element(access.index, inside), dtype)
        weight = (
            w.element((output, 0, tap, *across), exists)
            if packed is None
            else scalars.load(packed.buffer, packed.at((0, tap, *across, output)), exists)
        )
        element = scalars.choose(exists, element, scalars.literal(0, dtype))
        return scalars.apply("mul", element, scalars.convert(weight, dtype))

    stores: list[Store] = []
    for line in (strip * height + offset for offset in range(height) if sizes.less(offset, lines) != 0):
        terms = [term(line, piece * unrolled + tap) for tap in range(unrolled)]
        total = Reduction(dtype, "add", steps, functools.reduce(functools.partial(scalars.apply, "add"), terms))
        exists = sizes.less(line, lines)
        epilogue = region.epilogue((image, output, line, *place))
        guarded = [replace(item, value=masked(item.value, exists), mask=item.mask * exists) for item in epilogue]
        stores += with_result(guarded, total)
    return Nest(rows, (), tuple(stores))


def _terms(total: Scalar) -> list[Scalar]:
    return (
        [*_terms(total.operands[0]), total.operands[1]]
        if isinstance(total, scalars.Apply) and total.op == "add"
        else [total]
    )


def _launches(nest: Nest, each: int, setting: Setting, guard: Guard | None) -> list[Launch]:
    writer, block, reductions = setting.writer("depthwise", guard), 32 * _WARPS * each, nest.reductions
    scope = writer.body
    scope.approximable = approximable_parts(nest.stores)
    writer.wait()
    positions = scope.block.value(
        f"tl.program_id(0).to({scope.parameters.index_type}) * {block} + {lanes(scope, block, 0, 1)}"
    )
    scope, flat = flattened(scope, nest.rows, positions, block)
    zero = scope.scalar(scalars.literal(0, reductions[0].dtype))
    totals = [Term(scope.block.variable(f"tl.broadcast_to({zero}, {block})"), frozenset({flat})) for _ in reductions]
    loop = scope.nested(f"for step in range({scope.size(count_of(reductions[0].axes))}):")
    loop = flattened(loop, reductions[0].axes, loop.block.value(f"tl.cast(step, {scope.parameters.index_type})"), 1)[0]
    for products in zip(*(_terms(reduction.body) for reduction in reductions), strict=True):
        for total, product in zip(totals, products, strict=True):
            loop.block.line(f"{total} = {total} + {loop.scalar(product)}")
    for reduction, total in zip(reductions, totals, strict=True):
        scope.give(reduction, total)
    scope.store_all(nest.stores)
    return [writer.launch((sizes.ceil_div(count_of(nest.rows), block),), warps=_WARPS)]


def large_window_candidates(region: Region, contraction: Contraction, setting: Setting) -> Iterator[Candidate]:
    assert contraction.conv
    gpu, (images, channels, lines, *rest) = setting.gpu, map(setting.hint, region.shape)
    tall, *others = map(setting.hint, contraction.window)
    stride, gap = contraction.conv.strides[0], contraction.conv.dilations[0]
    plain = _nest(region, contraction, 1)
    guard, found = fast_guard(plain.stores), []
    may_fail = any(isinstance(part, Checked) for part in parts_of(plain.stores))  # Even on lines beyond the last.
    widest = math.gcd(sizes.known_multiple(region.shape[1]), 4)
    for height, each in itertools.product((1, 4, 7, 8, 14, 16), {widest, min(widest, 2)}):
        loads = tall + len({line * stride + tap * gap for line in range(height) for tap in range(tall)})
        # Instructions for each thread: loading, masking and widening, and the sums.
        steps = math.prod(others) * (loads * (each + 3) + height * tall * each) + 10 * height * each
        threads = images * -(-lines // height) * math.prod(rest) * channels / each
        is_safe = not may_fail or sizes.known_multiple(region.shape[2]) % height == 0
        if is_safe and (height + min(tall, _MOST_UNROLLED)) * each <= _MOST_HELD:
            found.append((steps * max(threads / (128 * gpu.multiprocessors), 2) / gpu.hertz, height, each))
    seconds = gpu.seconds_to_move(2 * setting.hint(sizes.product(region.shape)) * region.operands[0].dtype.itemsize)

    def launches(height: int, each: int) -> list[Launch]:
        return _launches(_nest(region, contraction, height), each, setting, guard)

    for cost, height, each in sorted(found)[:2]:
        yield Candidate(
            f"depthwise {height}x{each} looped", functools.partial(launches, height, each), seconds + cost, guard
        )
    yield last_resort("depthwise", functools.partial(_launches, plain, 1, setting, None))
