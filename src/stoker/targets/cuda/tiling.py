"""How a nest is cut into blocks. These choices affect only speed."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.hints import count_hint, size_hint
from stoker.loops.nests import Nest, Store, count_of, parts_of
from stoker.loops.partials import LongReductions
from stoker.loops.scalars import Load, extent_of, stride_along
from stoker.targets.cuda.gpus import GpuModel

MOST_UNROLLED = 64
_SMALL_WINDOW = 9
_MOST_HELD = 8192
_LOOP_BLOCK = 2048
_WORTH_TUNING = 1 << 18
_MANY_TABLES = 2
_MANY_BLOCKS = 64
"""For each multiprocessor. An H100 starts fewer than one block a nanosecond, which then bounds a short row's kernel."""


@dataclass(frozen=True)
class PointwiseTiling:
    """Each lane has a point of its own, and goes through any reduction alone.

    Each group of axes is flattened into one dimension of the block.
    """

    groups: tuple[tuple[Symbol, ...], ...]
    block: tuple[int, ...]
    warps: int

    def __str__(self) -> str:
        return f"pointwise {'x'.join(map(str, self.block))} w{self.warps}"


@dataclass(frozen=True)
class ReductionTiling:
    """A block has `rows` rows and takes `width` of their elements at a time. `splits` blocks share each row."""

    rows: int
    width: int
    warps: int
    splits: int = 1
    backwards: bool = False
    """The last rows come first, since the cache still holds what the kernel before wrote last."""

    def __str__(self) -> str:
        return f"reduction {self.rows}x{self.width} w{self.warps}" + (
            f" split {self.splits}" if self.splits > 1 else ""
        )


Tiling = PointwiseTiling | ReductionTiling


def power_of_two(count: float, most: int) -> int:
    """The least power of two that holds `count`, but not above `most`."""
    return most if count >= most else 1 << (max(int(count), 1) - 1).bit_length()


def tilings(nest: Nest, hints: Mapping[Symbol, int], gpu: GpuModel) -> list[Tiling]:
    """The likeliest first. Only a split needs scratch memory, and an unsplit tiling always follows it."""
    if nest.ordered:
        return [PointwiseTiling((nest.rows,), (power_of_two(room_for(count_of(nest.rows), hints), 32),), 1)]
    found: Sequence[Tiling]
    if not nest.reductions or _is_window(nest, hints, gpu):
        found = _pointwise(nest, hints, gpu)
    else:
        found = _reductions(nest, hints, gpu)
    return list(dict.fromkeys(found))


def room_for(count: Size, hints: Mapping[Symbol, int]) -> float:
    """How long a block it is worth having. One that is too short for a larger size costs more than one too long."""
    return min(sizes.bounds(count)[1], max(size_hint(count, hints), 32))


def _contiguous_reads(nest: Nest, axes: Sequence[Symbol], hints: Mapping[Symbol, int]) -> Symbol | None:
    """The axis along which most of the loaded memory is contiguous."""
    votes: Counter[Symbol] = Counter()
    for load in parts_of(nest.stores):
        if isinstance(load, Load):
            moving = [axis for axis in axes if axis in load.symbols]
            for axis in moving:
                if stride_along(load.offset, axis) in (1, -1):
                    votes[axis] += min(count_hint(moving, hints), size_hint(load.buffer.count, hints))
                    break
    return max(votes, key=votes.__getitem__, default=None)


def _reads_along_rows(nest: Nest, hints: Mapping[Symbol, int]) -> bool:
    reduced = dict.fromkeys(axis for reduction in nest.reductions for axis in reduction.axes)
    return _contiguous_reads(nest, [*nest.rows, *reduced], hints) in nest.rows


def _is_window(nest: Nest, hints: Mapping[Symbol, int], gpu: GpuModel) -> bool:
    taps = sizes.static(count_of(reduction.axes) for reduction in nest.reductions)
    if taps is None or nest.columns:
        return False
    if max(taps) <= _SMALL_WINDOW:
        return True
    fills_the_gpu = count_hint(nest.rows, hints) >= 256 * gpu.multiprocessors
    return sum(taps) <= MOST_UNROLLED and fills_the_gpu and _reads_along_rows(nest, hints)


def _pointwise(nest: Nest, hints: Mapping[Symbol, int], gpu: GpuModel) -> list[PointwiseTiling]:
    axes = nest.rows + nest.columns
    count = count_hint(axes, hints)
    accesses: list[Load | Store] = [*nest.stores, *(part for part in parts_of(nest.stores) if isinstance(part, Load))]
    each = min(16 // min(access.buffer.dtype.itemsize for access in accesses), 8)
    if not nest.reductions:
        each = max(each, 4)
    while each > 1 and count < 128 * each * gpu.multiprocessors:
        each //= 2
    shapes = [(each, 4)]
    if count >= _WORTH_TUNING:
        shapes += [(each * 2, 4), (max(each // 2, 1), 8)]
    flat = [_cut_pointwise(nest, hints, 32 * warps * each, warps) for each, warps in shapes]
    return [*_around_tables(nest, hints, gpu), *flat]


def _around_tables(nest: Nest, hints: Mapping[Symbol, int], gpu: GpuModel) -> list[PointwiseTiling]:
    """Where each channel looks up several values, as in a normalisation, a thread keeps them for many pixels."""
    axes = nest.rows + nest.columns
    count = count_hint(axes, hints)
    if (
        len(axes) < 2
        or count < _WORTH_TUNING
        or nest.reductions
        or _contiguous_reads(nest, axes, hints) is not axes[-1]
    ):
        return []
    *outer, pixel, channel = axes
    loads = (part for part in parts_of(nest.stores) if isinstance(part, Load))
    width = math.gcd(sizes.known_multiple(extent_of(channel)), 64)
    if sum(channel in load.symbols and pixel not in load.symbols for load in loads) < _MANY_TABLES or width < 8:
        return []
    groups = (*([tuple(outer)] if outer else []), (pixel,), (channel,))
    areas = [area for area in (4096, 2048) if count >= 2 * area * gpu.multiprocessors]
    heights = [area // width for area in areas if area // width <= size_hint(extent_of(pixel), hints)]
    return [PointwiseTiling(groups, (*[1] * bool(outer), height, width), 4) for height in heights]


def _cut_pointwise(nest: Nest, hints: Mapping[Symbol, int], area: int, warps: int) -> PointwiseTiling:
    axes = nest.rows + nest.columns
    if len(axes) > 1:
        *outer, last = axes
        read = _contiguous_reads(nest, axes, hints)
        length = room_for(extent_of(last), hints)
        if read is not None and read is not last and not nest.reductions:
            # A square tile lets both the loads and the stores move whole cache lines.
            area = max(area, 1024)
            height = power_of_two(room_for(extent_of(read), hints), 32)
            width = power_of_two(length, area // height)
            groups = ((*(axis for axis in outer if axis is not read), read), (last,))
            return PointwiseTiling(groups, (area // width, width), warps)
        if not isinstance(extent_of(last), int):
            # Flattening would cost each element a division by a variable.
            width = power_of_two(length, min(area, 128))
            return PointwiseTiling((tuple(outer), (last,)), (area // width, width), warps)
    return PointwiseTiling((axes,), (area,), warps)


def _reductions(nest: Nest, hints: Mapping[Symbol, int], gpu: GpuModel) -> list[ReductionTiling]:
    passes = [count_of(nest.columns), *(count_of(reduction.axes) for reduction in nest.reductions)]
    length, count = max(size_hint(each, hints) for each in passes), count_hint(nest.rows, hints)
    room = max(room_for(each, hints) for each in passes)
    most_rows = room_for(count_of(nest.rows), hints)
    if _reads_along_rows(nest, hints):
        rows = power_of_two(most_rows, 64)
        while rows > 16 and count < rows * gpu.multiprocessors:
            rows //= 2
        width = power_of_two(room, _LOOP_BLOCK // rows)
    else:
        width = power_of_two(room, _MOST_HELD) if room <= _MOST_HELD else _LOOP_BLOCK
        rows = power_of_two(most_rows, max(1024 // width, 1))
        while rows * width > 256 and rows > 1 and count < rows * gpu.multiprocessors:
            rows //= 2
    plain = ReductionTiling(rows, width, min(max(rows * width // 256, 1), 16), backwards=True)
    found = [plain]
    blocks = max(-(-count // rows), 1)
    if length >= 8 * width and blocks < gpu.multiprocessors:
        splits = power_of_two(min(length // (2 * width), 4 * gpu.multiprocessors // blocks), min(width, 256))
        found.insert(0, dataclasses.replace(plain, splits=splits))
    elif count * length >= _WORTH_TUNING // 4 and plain.warps > 1:
        # A row that stays within one warp is reduced without shared memory.
        found.append(dataclasses.replace(plain, warps=max(plain.warps // 4, 1)))
        if count * length >= _WORTH_TUNING * 4 and width <= 1024:
            found.append(dataclasses.replace(plain, rows=rows * 4))
            if blocks >= _MANY_BLOCKS * gpu.multiprocessors:
                found = [found[-1], *(dataclasses.replace(plain, rows=rows * n, warps=1) for n in (2, 4)), plain]
    return found


def chunk_tilings(long: LongReductions, hints: Mapping[Symbol, int], gpu: GpuModel) -> list[ReductionTiling]:
    """For the first stage of long reductions. A block holds its chunks whole, and their length is its width."""
    length, beside = size_hint(long.length, hints), size_hint(long.side_by_side, hints)
    count = size_hint(long.nest.work, hints) // len(long.sums)
    rows = max(math.gcd(beside, 64), power_of_two(beside, 16))
    possible = [area for area in (8192, 4096, 2048, 1024) if length >= 2 * area // rows]
    areas = [area for area in possible if count >= area * gpu.multiprocessors] or possible[-1:]
    areas = [*areas[:2], *[16384] * (count >= 1 << 23 and length * rows >= 1 << 15)]
    return [ReductionTiling(rows, area // rows, 4, backwards=True) for area in areas]


def combining_tiling(nest: Nest, hints: Mapping[Symbol, int]) -> ReductionTiling:
    """For the second stage, which has few rows. A block takes one, and all of it at once if it can."""
    width = power_of_two(max(room_for(count_of(each.axes), hints) for each in nest.reductions), 2 * _MOST_HELD)
    return ReductionTiling(1, width, min(max(width // 128, 1), 16))
