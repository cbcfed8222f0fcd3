"""The cost model: how long a GEMM takes with a tile. It only has to put the best few tiles first."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, HALVES
from stoker.loops import scalars
from stoker.loops.nests import count_of, parts_of
from stoker.loops.scalars import Apply, Load, extent_of
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.tiles import SplitK, Tile, parts
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.setting import Setting

_REGISTERS = 1 << 16
MOST_REGISTERS_PER_THREAD = 255


@dataclass(frozen=True)
class Work:
    """A GEMM at the hinted sizes. Its N, and that of the tiles judged here, counts the columns of all gates."""

    batch: int
    row_shape: tuple[int, ...]
    n: int
    k: int
    itemsize: int
    on_tensor_cores: bool
    a_steps: int
    """Instructions for each element of A; 0 if it is just copied."""
    a_loads: int
    is_masked: bool
    expanded_terms: int
    result_steps: int
    result_itemsize: int
    """Shared memory for each result, and for a residual that TMA brings."""
    result_bytes: int
    """What the epilogue loads and stores for each result."""
    memory_bytes: int
    gates: int
    passes: int
    """Products for each of the GEMM's own: three in 3xTF32."""
    shortcut_k: int = 0
    """The terms of a shortcut, which has its own sums. They count in K."""
    is_float8: bool = False

    @property
    def depths(self) -> tuple[int, ...]:
        """Of each main loop."""
        return (self.shortcut_k, self.k - self.shortcut_k) if self.shortcut_k else (self.k,)

    @functools.cached_property
    def m(self) -> int:
        return math.prod(self.row_shape)


def work_of(gemm: Gemm, setting: Setting) -> Work:
    left, results = list(scalars.walk([gemm.a.element])), list(parts_of(gemm.stores))
    rows = set(gemm.m)
    loads = [part for part in left if isinstance(part, Load) and not rows.isdisjoint(part.symbols)]
    wide = [part.buffer for part in results if isinstance(part, Load) and part.symbols >= {gemm.n} | rows]
    touched = [*wide, *(item.buffer for item in gemm.stores)]
    expansion = gemm.expansion
    return Work(
        setting.hint(count_of(gemm.batch)),
        tuple(setting.hint(extent_of(axis)) for axis in gemm.m),
        setting.hint(gemm.n_extent) * gemm.gates,
        sum(setting.hint(each.a.k_extent) for each in gemm.main_loops),
        gemm.arithmetic.itemsize,
        gemm.arithmetic.on_tensor_cores,
        sum(isinstance(part, Apply) for part in left) + 8 * gemm.gathers,
        len(loads),
        any(load.mask != 1 for load in loads),
        setting.hint(extent_of(expansion.k)) * len(expansion.results) if expansion else 0,
        sum(isinstance(part, Apply) for part in results),
        sum(dtype.itemsize for dtype in {gemm.stores[0].buffer.dtype} | HALVES & {each.dtype for each in wide}),
        sum(buffer.dtype.itemsize for buffer in touched),
        setting.hint(sizes.total(buffer.nbytes for buffer in {*gemm.operands, *touched})),
        gemm.gates,
        3 if gemm.arithmetic.splits else 1,
        setting.hint(gemm.shortcut.gemm.a.k_extent) if gemm.shortcut else 0,
        gemm.arithmetic.itemsize == 1 and gemm.arithmetic.accumulator == FLOAT32,
    )


def tile_count(work: Work, tile: Tile) -> int:
    rows = (
        _box_count(work.row_shape, tile.box) if tile.box else -(-work.m // (tile.m * tile.multicast)) * tile.multicast
    )
    return work.batch * rows * -(-work.n // tile.n)


@functools.lru_cache(maxsize=256)
def _box_count(extents: tuple[int, ...], box: tuple[int, ...]) -> int:
    return math.prod(-(-extent // step) for extent, step in zip(extents, box, strict=True))


def step_count(work: Work, tile: Tile) -> int:
    step = tile.k * tile.split_k
    return -(-work.shortcut_k // step) - (work.shortcut_k - work.k) // step


def shared_bytes(work: Work, tile: Tile) -> int:
    itemsize = work.itemsize if work.on_tensor_cores else 4
    left = tile.m * (tile.stages if not work.a_steps else 1)
    stages = (left + tile.n * tile.stages * min(work.passes, 2)) * tile.k * itemsize
    expansion = (tile.m + tile.k * tile.stages // 9) * work.expanded_terms * itemsize
    result = tile.m * tile.n * work.result_itemsize * (tile.split_k == 1 and not tile.direct) // work.gates
    return (stages + result * tile.ping_pong if tile.consumers else max(stages + expansion, result * tile.tma)) + 1024


def registers(work: Work, tile: Tile) -> int:
    """For each thread."""
    threads = 32 * tile.warps * tile.subtiles
    left = tile.m * tile.k * (4 if work.a_steps > 16 else 1 if work.a_steps else 0)
    left += tile.m * tile.n * bool(work.shortcut_k)
    if work.passes > 1:
        left += tile.m * (tile.n + 3 * tile.k)
    return (tile.m * tile.n * 5 // 4 + left) // threads + (32 if tile.tma else 56)


def _registers_for_copies(work: Work, tile: Tile) -> int:
    """Before Hopper each 16 bytes of a step need their own addresses, and 3xTF32 splits B in registers too.

    The factors are from what ptxas gave GEMMs and convolutions for sm_87.
    """
    held = 3 * (tile.m + tile.n) * tile.k * work.itemsize // 16 * work.on_tensor_cores
    return (held + (tile.m + 4 * tile.n) * tile.k * (work.passes > 1)) // (32 * tile.warps)


def resident_blocks(work: Work, tile: Tile, gpu: GpuModel, held: int = 0) -> int:
    """How many blocks a multiprocessor holds at once; 0 if the tile is too large. `held` is `registers`, if known."""
    held = held or registers(work, tile) + (_registers_for_copies(work, tile) if gpu.sm < 90 else 0)
    # Before Hopper, Triton's last stage lies in registers.
    buffered = tile._replace(stages=max(tile.stages - 1, 1)) if gpu.sm < 90 else tile
    by_memory = (gpu.shared_bytes_per_block + 1024) // (shared_bytes(work, buffered) + 1024)
    return (
        min(by_memory, _REGISTERS // (32 * tile.warps * tile.subtiles * held))
        if held <= MOST_REGISTERS_PER_THREAD + 8
        else 0
    )


class Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted to several hundred tiles on an H100. See benchmarks/fit_costs.py."""

    # For each cycle that the tensor cores would take at their best.
    wgmma: float = 0.81
    mma: float = 3.9
    plain_float8: float = 2
    """How much longer FP8's wgmma takes in Triton's own main loop."""
    # For each byte that comes from the cache.
    copied_byte: float = 0.00058
    loaded_byte: float = 0.0092
    masked_byte: float = 0.013
    shared_byte: float = 0.022
    """When all multiprocessors ask at once."""
    copied_row: float = 0.93
    # For each step of the main loop, beyond its work.
    consumer_step: float = 4.2
    copied_step: float = 66
    loaded_step: float = 190
    latency: float = 280
    refill: float = 0.47
    """For each cycle that a step's operands take to arrive."""
    # For each element.
    a_instruction: float = 0.012
    result_instruction: float = 0.012
    result_byte: float = 0.035
    result_alone: float = 1.5
    """For each element of a thread, where nothing else runs meanwhile."""
    partial_sum: float = 0.48
    # For each block.
    start: float = 1100
    consumer_start: float = 360
    turn: float = 800
    dispatch: float = 180
    meeting: float = 880
    meeting_per_split: float = 35
    multicast_start: float = 1200
    multicast_share: float = 0.125
    """Of the cost of B's bytes, what multicast saves."""
    memory: float = 0.89
    """For each cycle that memory would take to deliver all operands, though the cache may hold some."""


COSTS = Costs()
_BEFORE_HOPPER = COSTS._replace(loaded_byte=1 / 48, masked_byte=1 / 40, latency=500)
"""Not fitted. There the cache gives a multiprocessor 32 to 64 bytes a cycle, and more loads have to wait for memory."""
_SECOND_KERNEL = 2500
_CLUSTERS_FILL = 0.9
"""A cluster must lie within one group of multiprocessors, which leaves some of them idle."""


def _together(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """Of things that overlap, though never perfectly."""
    return math.pow(a**3 + b**3 + c**3 + d**3, 1 / 3)


@functools.cache
def _wgmma_columns(n: int) -> float:
    """A wgmma with a small N waits for shared memory to deliver A."""
    return sum(max(part.length, 32 + part.length / 2) for part in parts(n))


def _multiplying(work: Work, tile: Tile, gpu: GpuModel, costs: Costs) -> float:
    operations = 2 * tile.m * tile.k
    if not work.on_tensor_cores:
        return operations * (tile.n + 16) * (1 + 16 / tile.m) / 200
    rate = gpu.tensor_operations * 2 / work.itemsize / work.passes
    if gpu.sm == 90 and tile.m >= 16 * tile.warps:
        rate /= costs.plain_float8 if work.is_float8 and not tile.consumers else 1
        return costs.wgmma * operations * (_wgmma_columns(tile.n) + 2 * work.expanded_terms) / rate
    slowness = costs.mma if gpu.sm == 90 else 1 + 32 / tile.m + 32 / tile.n
    return slowness * operations * (tile.n + work.expanded_terms) / rate


def _step_in_3xtf32(tile: Tile) -> float:
    """As an H200 timed consumers. A wgmma whose A is in registers costs much however narrow it is."""
    count = 3 * (tile.m // 64) * (tile.k // 8)
    return count * (27 + 0.21 * tile.n) * (1.27 if tile.subtiles == 1 else 1)


def seconds(work: Work, tile: Tile, gpu: GpuModel, costs: Costs | None = None, held: int = 0) -> float:
    """A multiprocessor is bound by the work of all its blocks, or by the waits of those that run one after another."""
    costs = costs or (COSTS if gpu.sm >= 90 else _BEFORE_HOPPER)
    area, steps, count = tile.m * tile.n, step_count(work, tile), tile_count(work, tile) * tile.split_k
    is_cluster = tile.split_k > 1 and tile.split is SplitK.CLUSTER
    resident = tile.ping_pong if tile.persistent_blocks else max(resident_blocks(work, tile, gpu, held), 1)
    blocks = -(-count // gpu.multiprocessors)
    rounds = math.ceil(count / (resident * gpu.multiprocessors * (_CLUSTERS_FILL if is_cluster else 1)))

    lines = tile.m * min(work.a_loads, 3) + tile.n * min(work.passes, 2)
    loaded = lines * min(tile.k, work.k) * work.itemsize
    loading = loaded * (costs.masked_byte if work.is_masked else costs.loaded_byte)
    if tile.tma:
        loading = loaded * costs.copied_byte + lines * costs.copied_row
    splitting = 4 * (work.passes - 1)
    computing = tile.m * tile.k * (work.a_steps + splitting) * costs.a_instruction
    step = _together(_multiplying(work, tile, gpu, costs), loading) + computing
    if work.passes > 1 and tile.consumers:
        step = _step_in_3xtf32(tile)
    finish = area * (work.result_steps * costs.result_instruction + work.result_bytes * costs.result_byte)
    finish /= tile.split_k * work.gates
    meeting = 0.0
    if tile.split_k > 1:
        finish += area * costs.partial_sum
        meeting = costs.meeting + costs.meeting_per_split * tile.split_k + (0 if is_cluster else _SECOND_KERNEL)

    issue = costs.consumer_step if tile.consumers else costs.copied_step if tile.tma else costs.loaded_step
    # A stage is free again only a step after its own, and then takes a round trip to fill.
    refill = (costs.latency + costs.refill * loading + 2 * step) / tile.stages
    waiting = _together(step + issue, refill if steps > tile.stages else 0) if tile.stages > 1 else step + costs.latency
    finish_alone = finish + area / (32 * tile.warps * tile.subtiles * tile.split_k) * costs.result_alone
    start = costs.turn if tile.persistent_blocks else costs.consumer_start if tile.consumers else costs.start
    alone = start + (steps - 1) * waiting + step + finish_alone + meeting
    busy = blocks * (steps * step + finish + costs.dispatch)
    if tile.persistent_blocks:
        # Without ping-pong, the ring fills up during the epilogue, which then has the multiprocessor to itself.
        refill, finish = (refill, 0) if tile.ping_pong > 1 else (refill - step / tile.stages, finish / 2)
        busy = blocks * (steps * _together(step + issue, refill) + finish)
    fetched = loaded * (1 - (tile.multicast > 1) * costs.multicast_share * (lines - tile.m) / lines)
    crowded = count * (steps * fetched + area * 8 * (tile.split_k > 1)) * costs.shared_byte / gpu.multiprocessors
    memory = costs.memory * work.memory_bytes / gpu.bytes_per_second * gpu.hertz
    cycles = _together(busy, rounds * alone, crowded, memory) + (costs.consumer_start if tile.persistent_blocks else 0)
    cycles += costs.multicast_start * (tile.multicast > 1)
    return gpu.seconds_to_move(0) + cycles / gpu.hertz
