"""The tiles that are offered for a recurrence. Each takes any number of steps and rows, so none has a guard."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from stoker.loops.kernels import Candidate
from stoker.loops.recurrence import Recurrence
from stoker.loops.regions import Region
from stoker.loops.scalars import extent_of
from stoker.targets.cuda.gemm.arithmetic import Arithmetic, arithmetic_for
from stoker.targets.cuda.recurrence.kernel import (
    LEAST_CHUNK,
    MOST_COLUMNS,
    Kernel,
    Tile,
    default_chunk,
    padded_depth,
    power_of_two,
)
from stoker.targets.cuda.setting import Setting

_MOST_OFFERED, _MOST_CHUNK = 8, 512
_MOST_HELD_DEPTH = 2048
"""Held weights are unrolled along the sum."""
_REGISTERS_FOR_BLOCKS = 160
"""Of a thread's 255."""
# In cycles, and bytes a cycle into one multiprocessor. They only order the tiles.
_EXCHANGE, _BARRIERS, _L2_RATE, _SHARED_RATE = 2300, 60, 32, 128


def recurrence_candidates(region: Region, recurrence: Recurrence, setting: Setting) -> Iterator[Candidate]:
    dtype, gpu = region.operands[0].dtype, setting.gpu
    steps, rows = map(extent_of, (recurrence.step, recurrence.row))
    arithmetic = arithmetic_for(dtype, dtype, steps * rows, setting)
    costs = {
        tile: cycles
        for tile in _tiles(recurrence, arithmetic, setting)
        if (cycles := _cycles(recurrence, tile, dtype.itemsize, setting)) is not None
    }
    ranked = sorted(costs, key=costs.__getitem__)[:_MOST_OFFERED]
    # This one fits any GPU.
    smallest = Tile(1, 4, default_chunk(recurrence.width), 1, 4, False, None)
    for tile in dict.fromkeys([*ranked, smallest]):
        kernel = Kernel(region, recurrence, tile, min(tile.units(recurrence), gpu.multiprocessors), setting)
        cycles = setting.hint(steps) * costs.get(tile, 2 * max(costs.values(), default=1))
        seconds = 4 * gpu.seconds_to_move(0) + cycles / gpu.hertz
        tolerance = tile.arithmetic.tolerance if tile.arithmetic else 0.0
        yield Candidate(str(tile), kernel.launches, seconds, workspace=kernel.workspace, tolerance=tolerance)


def _tiles(recurrence: Recurrence, arithmetic: Arithmetic | None, setting: Setting) -> Iterator[Tile]:
    rows, fewest_gates = setting.hint(extent_of(recurrence.row)), min(phase.gates for phase in recurrence.phases)
    for height, columns, holds in itertools.product(
        (1, 2, 4, 16, 32, 64), (2, 4, 8, 16, 32, MOST_COLUMNS), (True, False)
    ):
        is_gemv, sums = height < 16, columns * power_of_two(fewest_gates)
        if height > max(power_of_two(rows), 0 if is_gemv else 16) or columns > max(power_of_two(recurrence.width), 16):
            continue
        if sums >= (8 if is_gemv else 16) and (is_gemv or arithmetic):
            spread = recurrence.groups * -(-recurrence.width // columns)
            parts = max(min(-(-rows // height), setting.gpu.multiprocessors // spread), 1)
            # Every warp reads all of the left operand, so there are few where the sums allow.
            is_large = height * sums > 32 if is_gemv else sums > 32 and height * sums > 1024
            own = None if is_gemv else arithmetic
            for chunk in _chunks(recurrence.width, own, holds):
                yield Tile(height, columns, chunk, parts, 8 if is_large else 4, holds, own)


def _chunks(width: int, arithmetic: Arithmetic | None, holds: bool) -> list[int]:
    """Plain multipliers unroll a chunk, and 3xTF32's error grows with it. Otherwise a longer one saves barriers."""
    if arithmetic and not arithmetic.on_tensor_cores:
        return [LEAST_CHUNK]
    depth, usual = padded_depth(width), default_chunk(width)
    longest = min(depth & -depth, _MOST_CHUNK)
    return [usual, longest] if arithmetic and holds and not arithmetic.splits and longest > usual else [usual]


def _cycles(recurrence: Recurrence, tile: Tile, itemsize: int, setting: Setting) -> float | None:
    """For one step. None if a block has no room for the tile."""
    gpu, depth, threads = setting.gpu, padded_depth(recurrence.width), 32 * tile.warps
    counts = [tile.columns * power_of_two(phase.gates) for phase in recurrence.phases]
    weights, chunk = sum(counts) * depth, tile.chunk
    if tile.arithmetic is None:
        registers, shared = (tile.rows * max(counts) * chunk + weights * tile.holds) // threads, 0
        work = tile.rows * (weights / 64 + 8 * sum(counts))
    else:
        itemsize = (itemsize if tile.arithmetic.on_tensor_cores else 4) * (1 + tile.arithmetic.splits)
        registers = tile.rows * (max(counts) + depth * tile.holds * min(itemsize, 4) // 4) // threads
        staged = (tile.rows + max(counts)) * chunk
        shared = (weights + 2 * staged if tile.holds else 3 * staged) * itemsize
        rate = gpu.tensor_operations / itemsize**2 if tile.arithmetic.on_tensor_cores else 32
        work = tile.rows * weights / rate + (weights + tile.warps * tile.rows * depth) * itemsize / _SHARED_RATE
        work += len(counts) * depth / chunk * _BARRIERS
    if registers > _REGISTERS_FOR_BLOCKS or shared > gpu.shared_bytes_per_block:
        return None
    if tile.holds and depth > _MOST_HELD_DEPTH:
        return None
    units = -(-tile.units(recurrence) // gpu.multiprocessors)
    passes = -(-setting.hint(extent_of(recurrence.row)) // (tile.rows * tile.parts))
    streaming = weights * itemsize / _L2_RATE + len(counts) * depth / chunk * (300 if tile.holds else 100)
    each = len(counts) * (_EXCHANGE + tile.rows * (depth * itemsize / _L2_RATE + tile.columns / 2)) + work
    return passes * (units * each + (units - tile.holds) * streaming)
