"""Depthwise convolution. Each thread takes a few channels of a few pixels in a column, whose windows overlap."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, HALVES, INT8, UINT8
from stoker.ir.graph import Value
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.buffers import whole
from stoker.loops.contraction import axes_over, contraction_of
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Nest, Store, count_of, parts_of
from stoker.loops.regions import Region
from stoker.loops.scalars import Accumulator, Scalar, Substitution
from stoker.targets.cuda.blocks import flattened, lanes
from stoker.targets.cuda.gemm.pdl import wait_between_loads
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.operations import approximable_parts
from stoker.targets.cuda.setting import VECTOR_BYTES, Setting, last_resort

_MOST_TAPS = 81
_MOST_LOADS = 64
_WARPS = 4
DTYPES = HALVES | {FLOAT32, INT8, UINT8}

Source = Callable[[Shape, Size], Scalar]
"""Gives the input's element at an index, or zero unless the condition holds."""


def is_depthwise(region: Region) -> bool:
    conv = region.anchor
    if not isinstance(conv, Conv) or conv.groups == 1:
        return False
    x, w = region.operands
    taps = sizes.static(w.shape[2:])
    return w.shape[1] == 1 and bool(taps) and 0 < math.prod(taps or ()) <= _MOST_TAPS and {x.dtype, w.dtype} <= DTYPES


def with_result(stores: Sequence[Store], result: Scalar) -> tuple[Store, ...]:
    """An epilogue whose accumulator is given."""
    given: dict[Scalar, Scalar] = {part: result for part in parts_of(stores) if isinstance(part, Accumulator)}
    substitution = Substitution({}, given)
    return tuple(item.substituted(substitution) for item in stores)


def depthwise_stores(region: Region, index: Shape, source: Source | None = None) -> tuple[Store, ...]:
    """The whole region at one index. Bytes too are summed in float32, which is exact for so few."""
    contraction, (x, w), (image, output, *place) = contraction_of(region), region.operands, index
    assert contraction
    source, axes = source or x.element, (*contraction.batch, *contraction.m, *contraction.taps)
    group = output // scalars.extent_of(contraction.n)

    def channels_last(constant: Value) -> Value:
        return shaping.move_axis(functions.cast(constant, w.dtype), 0, -1)

    def weight(tap: Sequence[int]) -> Scalar:
        if not w.is_constant:
            return w.element((output, 0, *tap))
        return scalars.load(packed.buffer, packed.at((0, *tap, output)))

    packed = whole(w.packed(channels_last)) if w.is_constant else w.placement
    terms = []
    for tap in itertools.product(*map(range, sizes.static(w.shape[2:]) or ())):
        access = contraction.a.where(axes, (group, image, *place, *tap))
        element = source(access.index, access.inside)
        terms.append(scalars.apply("mul", scalars.convert(element, FLOAT32), scalars.convert(weight(tap), FLOAT32)))
    total = functools.reduce(functools.partial(scalars.apply, "add"), terms)
    return with_result(region.epilogue(index), scalars.convert(total, region.accumulator_dtype))


def _nest(region: Region, height: int) -> Nest:
    images, channels, lines, *rest = region.shape
    axes, (image, subtile, *place, channel) = axes_over((images, sizes.ceil_div(lines, height), *rest, channels))
    stores = [
        item
        for line in range(height)
        for item in depthwise_stores(region, (image, channel, subtile * height + line, *place))
    ]
    return Nest(axes, (), tuple(stores))


def _launches(
    nests: Callable[[int], Nest], height: int, each: int, setting: Setting, guard: Guard | None
) -> list[Launch]:
    nest, writer, block = nests(height), setting.writer("depthwise", guard), 32 * _WARPS * each
    scope = writer.body
    scope.approximable = approximable_parts(nest.stores)
    first = f"tl.program_id(0).to({scope.parameters.index_type}) * {block}"
    scope = flattened(scope, nest.rows, scope.block.value(f"{first} + {lanes(scope, block, 0, 1)}"), block)[0]
    wait_between_loads(writer.wait, nest.stores, [scope])
    scope.store_all(nest.stores)
    return [writer.launch((sizes.ceil_div(count_of(nest.rows), block),), warps=_WARPS)]


def depthwise_candidates(region: Region, setting: Setting) -> Iterator[Candidate]:
    conv, (x, w), gpu = region.anchor, region.operands, setting.gpu
    assert isinstance(conv, Conv)
    nests = functools.cache(functools.partial(_nest, region))
    guard = fast_guard(nests(1).stores)
    count, taps = setting.hint(sizes.product(region.shape)), setting.hint(sizes.product(w.shape[2:]))
    seconds = gpu.seconds_to_move((count + setting.hint(sizes.product(x.shape))) * x.dtype.itemsize)
    widest = math.gcd(sizes.known_multiple(region.shape[1]), VECTOR_BYTES // max(x.dtype.itemsize, 2))
    tall, found = setting.hint(w.shape[2]), []
    for height, each in itertools.product((1, 2, 4, 7), {widest, max(widest // 2, 1), max(widest // 4, 1)}):
        loads = taps // tall * min((height - 1) * conv.strides[0] + tall, height * tall)
        if height == 1 or (sizes.known_multiple(region.shape[2]) % height == 0 and loads * each <= 4 * _MOST_LOADS):
            # Instructions for each thread: loading, widening and masking, then the sums and their epilogues.
            steps = (loads + taps) * (each + 4) + height * each * (taps + 6) + 40
            threads = count / (height * each)
            cycles = steps * max(threads / (128 * gpu.multiprocessors), 3)
            found.append((seconds + cycles / gpu.hertz, height, each))
    for cost, height, each in sorted(found)[: 4 if count >= 1 << 14 else 1]:
        launches = functools.partial(_launches, nests, height, each, setting, guard)
        yield Candidate(f"depthwise {height}x{each}", launches, cost, guard)
    yield last_resort("depthwise", functools.partial(_launches, nests, 1, 1, setting, None))
