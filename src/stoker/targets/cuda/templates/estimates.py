"""How long a product takes with a tile. It only has to put the best few tiles first."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from stoker.ir import sizes
from stoker.ir.dtypes import HALVES
from stoker.loops import scalars
from stoker.loops.nests import count_of, parts_of
from stoker.loops.scalars import Apply, Load, extent_of
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.templates.products import Product
from stoker.targets.cuda.templates.setting import Setting
from stoker.targets.cuda.templates.tiles import Split, Tile, parts

_REGISTERS = 1 << 16
_MOST_REGISTERS_PER_THREAD = 255


@dataclass(frozen=True)
class Work:
    """A product at the usual sizes."""

    batch: int
    row_shape: tuple[int, ...]
    columns: int
    depth: int
    itemsize: int
    on_tensor_cores: bool
    left_steps: int
    """Instructions for each element of the left factor; 0 if it is just copied."""
    left_loads: int
    is_masked: bool
    expanded_terms: int
    result_steps: int
    result_itemsize: int
    """Shared memory for each result, and for a residual that the copy engine brings."""
    result_bytes: int
    """What the epilogue loads and stores for each result."""
    memory_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)


def work_of(product: Product, setting: Setting) -> Work:
    left, results = list(scalars.walk([product.left.element])), list(parts_of(product.stores))
    rows = set(product.rows)
    loads = [part for part in left if isinstance(part, Load) and not rows.isdisjoint(part.symbols)]
    wide = [part.buffer for part in results if isinstance(part, Load) and part.symbols >= {product.column} | rows]
    touched = [*wide, *(item.buffer for item in product.stores)]
    expansion = product.expansion
    return Work(
        setting.usual(count_of(product.batch)),
        tuple(setting.usual(extent_of(axis)) for axis in product.rows),
        setting.usual(product.columns),
        setting.usual(product.left.depth),
        product.arithmetic.itemsize,
        product.arithmetic.on_tensor_cores,
        sum(isinstance(part, Apply) for part in left) + 8 * product.gathers,
        len(loads),
        any(load.mask != 1 for load in loads),
        setting.usual(extent_of(expansion.term)) * len(expansion.results) if expansion else 0,
        sum(isinstance(part, Apply) for part in results),
        sum(dtype.itemsize for dtype in {product.stores[0].buffer.dtype} | HALVES & {each.dtype for each in wide}),
        sum(buffer.dtype.itemsize for buffer in touched),
        setting.usual(sizes.total(buffer.nbytes for buffer in {*product.operands, *touched})),
    )


def tile_count(work: Work, tile: Tile) -> int:
    rows = zip(work.row_shape, tile.box, strict=True) if tile.box else [(work.rows, tile.rows)]
    return work.batch * math.prod(-(-extent // step) for extent, step in [*rows, (work.columns, tile.columns)])


def step_count(work: Work, tile: Tile) -> int:
    return -(-work.depth // (tile.depth * tile.splits))


def shared_bytes(work: Work, tile: Tile) -> int:
    itemsize = work.itemsize if work.on_tensor_cores else 4
    left = tile.rows * (tile.stages if not work.left_steps else 1)
    stages = (left + tile.columns * tile.stages) * tile.depth * itemsize
    expansion = (tile.rows + tile.depth * tile.stages // 9) * work.expanded_terms * itemsize
    result = tile.rows * tile.columns * work.result_itemsize * (tile.splits == 1)
    return (stages + result * tile.turns if tile.teams else max(stages + expansion, result * tile.copies)) + 1024


def registers(work: Work, tile: Tile) -> int:
    """For each thread."""
    threads = 32 * tile.warps * tile.bands
    left = tile.rows * tile.depth * (4 if work.left_steps > 16 else 1 if work.left_steps else 0)
    return (tile.rows * tile.columns * 5 // 4 + left) // threads + (32 if tile.copies else 56)


def resident_blocks(work: Work, tile: Tile, gpu: GpuModel) -> int:
    """How many blocks a multiprocessor holds at once; 0 if the tile is too large."""
    held = registers(work, tile)
    by_memory = (gpu.shared_bytes_per_block + 1024) // (shared_bytes(work, tile) + 1024)
    return (
        min(by_memory, _REGISTERS // (32 * tile.warps * tile.bands * held))
        if held <= _MOST_REGISTERS_PER_THREAD + 8
        else 0
    )


class Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted to timings of several hundred tiles on an H100."""

    # For each cycle that the tensor cores would take at their best.
    warpgroup_product: float = 0.81
    warp_product: float = 3.9
    # For each byte that comes from the cache.
    copied_byte: float = 0.00058
    loaded_byte: float = 0.0092
    masked_byte: float = 0.013
    shared_byte: float = 0.022
    """When all multiprocessors ask at once."""
    copied_row: float = 0.93
    # For each step of the sum, beyond its work.
    team_step: float = 4.2
    copied_step: float = 66
    loaded_step: float = 190
    latency: float = 280
    refill: float = 0.47
    """For each cycle that a step's operands take to arrive."""
    # For each element.
    left_instruction: float = 0.012
    result_instruction: float = 0.012
    result_byte: float = 0.035
    result_alone: float = 1.5
    """For each element of a thread, where nothing else runs meanwhile."""
    partial_sum: float = 0.48
    # For each block.
    start: float = 1100
    team_start: float = 360
    turn: float = 800
    dispatch: float = 180
    meeting: float = 880
    meeting_per_split: float = 35
    memory: float = 0.89
    """For each cycle that memory would take to deliver all operands, though the cache may hold some."""


COSTS = Costs()
_SECOND_KERNEL = 2500
_CLUSTERS_FILL = 0.9
"""A cluster must lie within one group of multiprocessors, which leaves some of them idle."""


def _together(*times: float) -> float:
    """Of things that overlap, though never perfectly."""
    return math.pow(sum(time**3 for time in times), 1 / 3)


def _multiplying(work: Work, tile: Tile, gpu: GpuModel, costs: Costs) -> float:
    operations = 2 * tile.rows * tile.depth
    if not work.on_tensor_cores:
        return operations * (tile.columns + 16) * (1 + 16 / tile.rows) / 200
    rate = gpu.tensor_operations * 2 / work.itemsize
    if gpu.sm == 90 and tile.rows >= 16 * tile.warps:
        # A narrow product waits for shared memory to deliver its left operand.
        columns = sum(max(part.length, 32 + part.length / 2) for part in parts(tile.columns))
        return costs.warpgroup_product * operations * (columns + 2 * work.expanded_terms) / rate
    slowness = costs.warp_product if gpu.sm == 90 else 1 + 32 / tile.rows + 32 / tile.columns
    return slowness * operations * (tile.columns + work.expanded_terms) / rate


def seconds(work: Work, tile: Tile, gpu: GpuModel, costs: Costs = COSTS) -> float:
    """A multiprocessor is bound by the work of all its blocks, or by the waits of those that run one after another."""
    area, steps, count = tile.rows * tile.columns, step_count(work, tile), tile_count(work, tile) * tile.splits
    is_cluster = tile.splits > 1 and tile.split is Split.CLUSTER
    resident = tile.turns if tile.workers else resident_blocks(work, tile, gpu)
    blocks = -(-count // gpu.multiprocessors)
    rounds = math.ceil(count / (resident * gpu.multiprocessors * (_CLUSTERS_FILL if is_cluster else 1)))

    lines = tile.rows * min(work.left_loads, 3) + tile.columns
    loaded = lines * min(tile.depth, work.depth) * work.itemsize
    loading = loaded * (costs.masked_byte if work.is_masked else costs.loaded_byte)
    if tile.copies:
        loading = loaded * costs.copied_byte + lines * costs.copied_row
    computing = tile.rows * tile.depth * work.left_steps * costs.left_instruction
    step = _together(_multiplying(work, tile, gpu, costs), loading) + computing
    finish = area * (work.result_steps * costs.result_instruction + work.result_bytes * costs.result_byte) / tile.splits
    meeting = 0.0
    if tile.splits > 1:
        finish += area * costs.partial_sum
        meeting = costs.meeting + costs.meeting_per_split * tile.splits + (0 if is_cluster else _SECOND_KERNEL)

    issue = costs.team_step if tile.teams else costs.copied_step if tile.copies else costs.loaded_step
    # A stage is free again only a step after its own, and then takes a round trip to fill.
    refill = (costs.latency + costs.refill * loading + 2 * step) / tile.stages
    waiting = _together(step + issue, refill if steps > tile.stages else 0) if tile.stages > 1 else step + costs.latency
    finish_alone = finish + area / (32 * tile.warps * tile.bands * tile.splits) * costs.result_alone
    start = costs.turn if tile.workers else costs.team_start if tile.teams else costs.start
    alone = start + (steps - 1) * waiting + step + finish_alone + meeting
    busy = blocks * (steps * step + finish + costs.dispatch)
    if tile.workers:
        busy = blocks * (steps * _together(step + issue, refill) + (0 if tile.turns > 1 else finish))
    crowded = count * (steps * loaded + area * 8 * (tile.splits > 1)) * costs.shared_byte / gpu.multiprocessors
    memory = costs.memory * work.memory_bytes / gpu.bytes_per_second * gpu.hertz
    cycles = _together(busy, rounds * alone, crowded, memory) + (costs.team_start if tile.workers else 0)
    return gpu.seconds_to_move(0) + cycles / gpu.hertz
