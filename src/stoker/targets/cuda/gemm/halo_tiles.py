"""Tiles for convolutions that hold their input in shared memory, with its halo, and what each is expected to take."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stoker.targets.cuda.gemm.cost_model import COSTS, Work
from stoker.targets.cuda.gpus import GpuModel

WGMMA_ROWS, CORE_ROWS = 64, 8
"""wgmma reads A as eight runs of eight rows, a fixed distance apart."""
_COLUMNS = (16, 32, 64, 128, 256)
_DEPTH_BYTES = (32, 64, 128)
_LONGEST_BOX = 256
_MOST_SUMS = 128 * 128
_MOST_A_STAGES, _MOST_B_STAGES = 4, 6
_CACHE_BYTES_PER_CYCLE = 30
_START_CYCLES, _STEP_CYCLES, _STORE_CYCLES, _BLOCK_CYCLES = 2200, 40, 500, 120


@dataclass(frozen=True)
class Stencil:
    """A convolution of stride 1 at the hinted sizes. The work's batch is its groups."""

    work: Work
    window: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def channels(self) -> int:
        return self.work.k // self.taps

    @property
    def patch(self) -> tuple[int, ...]:
        """The pixels of one wgmma, along each of M's axes."""
        last = (WGMMA_ROWS,) if len(self.window) == 1 else (CORE_ROWS, CORE_ROWS)
        return (1,) * (1 + len(self.window) - len(last)) + last


@dataclass(frozen=True)
class HaloTile:
    """A block computes `n` channels of a `box` of pixels. A step of its sum takes `k` channels of `taps` taps.

    Its consumers take tiles in ping-pong, or are `cooperative` and share each tile's patches. With no `b_stages`, all
    of its weights stay in shared memory.
    """

    stencil: Stencil
    box: tuple[int, ...]
    n: int
    k: int
    taps: int
    consumers: int
    cooperative: bool
    a_stages: int = 2
    b_stages: int = 0

    @property
    def halo_box(self) -> tuple[int, ...]:
        reach = ((taps - 1) * gap for taps, gap in zip(self.stencil.window, self.stencil.dilations, strict=True))
        return self.box[0], *(extent + more for extent, more in zip(self.box[1:], reach, strict=True))

    @property
    def a_blocks(self) -> int:
        """What a stage of the input takes, in blocks of a wgmma's rows."""
        return -(-math.prod(self.halo_box) // WGMMA_ROWS)

    @property
    def patches(self) -> list[tuple[int, ...]]:
        """Their corners within the box."""
        return list(itertools.product(*map(range, [0] * len(self.box), self.box, self.stencil.patch)))

    @property
    def sharers(self) -> int:
        return self.consumers if self.cooperative else 1

    @property
    def ping_pong(self) -> int:
        return self.consumers // self.sharers

    @property
    def chunks(self) -> int:
        return -(-self.stencil.channels // self.k)

    @property
    def steps(self) -> int:
        return self.chunks * self.stencil.taps // self.taps

    @property
    def column_tiles(self) -> int:
        return self.stencil.work.batch * -(-self.stencil.work.n // self.n)

    @property
    def count(self) -> int:
        boxes = (-(-extent // step) for extent, step in zip(self.stencil.work.row_shape, self.box, strict=True))
        return self.column_tiles * math.prod(boxes)

    def most_blocks(self, gpu: GpuModel) -> int:
        """A block that keeps its weights must keep to one tile of columns."""
        return gpu.multiprocessors - (0 if self.b_stages else gpu.multiprocessors % self.column_tiles)

    @property
    def shared_bytes(self) -> int:
        work = self.stencil.work
        rows = self.a_stages * self.a_blocks * WGMMA_ROWS + (self.b_stages or self.steps) * self.taps * self.n
        results = math.prod(self.box) * self.ping_pong * self.n * work.result_itemsize
        return rows * self.k * work.itemsize + results + 2048

    def __str__(self) -> str:
        return "".join(
            [
                f"({'x'.join(map(str, self.box))})x{self.n}x{self.k} t{self.taps} s{self.a_stages}",
                f"+{self.b_stages}" if self.b_stages else " resident",
                " ping-pong" * (self.ping_pong > 1),
                " cooperative" * self.cooperative,
            ]
        )


def seconds(tile: HaloTile, gpu: GpuModel) -> float:
    work, patches = tile.stencil.work, len(tile.patches)
    row_bytes, blocks = tile.k * work.itemsize, min(tile.count, tile.most_blocks(gpu))
    # A wgmma with a small N waits for shared memory to deliver A.
    each = max(tile.n / 2, 18 + tile.n / 4)
    multiplying = tile.steps * (tile.taps * patches * row_bytes / 32 * each + _STEP_CYCLES / tile.sharers)
    inputs, weights = tile.chunks * math.prod(tile.halo_box), tile.steps * tile.taps * tile.n
    row_cycles = max(row_bytes / _CACHE_BYTES_PER_CYCLE, 2 * COSTS.copied_row)
    loading = (inputs + weights * bool(tile.b_stages)) * row_cycles
    area = patches * WGMMA_ROWS * tile.n
    finish = _STORE_CYCLES + area * (work.result_steps * COSTS.result_instruction + work.result_bytes / 64)
    turn = math.hypot(multiplying, loading / 2) if loading < multiplying else math.hypot(loading, multiplying / 2)
    if work.a_steps:
        # A prologue's warpgroup takes its share of shared memory's time, and may not keep up.
        blocks_of_a = tile.chunks * tile.a_blocks
        computing = blocks_of_a * (_BLOCK_CYCLES + tile.k * work.a_steps / 2)
        turn = max(turn + blocks_of_a * row_bytes, computing + loading * (tile.a_stages < 3))
    turn = max(turn, (turn + finish) / 2) if tile.ping_pong > 1 else turn + finish
    first = _START_CYCLES + inputs / tile.chunks * row_cycles
    busy = first + -(-tile.count // blocks) * turn + finish * (tile.ping_pong > 1)
    memory = COSTS.memory * work.memory_bytes / gpu.bytes_per_second * gpu.hertz
    return gpu.seconds_to_move(0) + math.pow(busy**3 + memory**3, 1 / 3) / gpu.hertz


def _best_box(tile: HaloTile, patches: int) -> HaloTile | None:
    """The tile with the box of so many patches that wastes least at the edges; of equals, that with the least halo."""
    patch, divisors = tile.stencil.patch, [n for n in range(1, patches + 1) if patches % n == 0]
    counts = (each for each in itertools.product(divisors, repeat=len(patch)) if math.prod(each) == patches)
    tiles = (replace(tile, box=tuple(n * step for n, step in zip(each, patch, strict=True))) for each in counts)
    possible = (each for each in tiles if max(each.halo_box) <= _LONGEST_BOX)
    return min(possible, key=lambda each: (each.count, math.prod(each.halo_box)), default=None)


def _with_stages(tile: HaloTile, gpu: GpuModel) -> Iterator[HaloTile]:
    """The deepest rings that fit: with the weights resident, and with them passing through."""
    turns = -(-tile.count // gpu.multiprocessors)
    inputs = range(min(_MOST_A_STAGES, turns * tile.chunks), min(turns * tile.chunks, 2) - 1, -1)
    resident = [replace(tile, a_stages=count) for count in inputs if tile.column_tiles <= gpu.multiprocessors]
    rings = itertools.product(
        inputs[-2 if tile.stencil.work.a_steps else -1 :], range(min(_MOST_B_STAGES, tile.steps), 2, -1)
    )
    passing = [replace(tile, a_stages=a, b_stages=b) for a, b in rings]
    for options in (resident, passing):
        yield from itertools.islice((x for x in options if x.shared_bytes <= gpu.shared_bytes_per_block), 1)


def _tiles(stencil: Stencil, gpu: GpuModel) -> Iterator[HaloTile]:
    work = stencil.work
    columns = [n for n in _COLUMNS if n < 2 * max(work.n, _COLUMNS[0])]
    depths = [n // work.itemsize for n in _DEPTH_BYTES if n < 2 * max(stencil.channels * work.itemsize, 32)]
    if work.batch > 1:
        columns, depths = [n for n in columns if work.n % n == 0], [k for k in depths if stencil.channels % k == 0]
    if work.itemsize == 1 or work.a_steps:
        # A wgmma of bytes is never so wide, and beside a prologue ptxas finds too few registers for one.
        columns = [n for n in columns if n < _COLUMNS[-1]]
    for n, own, (consumers, cooperative) in itertools.product(columns, (1, 2, 4), ((1, False), (2, False), (2, True))):
        shape = HaloTile(stencil, (), n, 0, 1, consumers, cooperative)
        boxed = _best_box(shape, own * shape.sharers) if own * WGMMA_ROWS * n <= _MOST_SUMS else None
        if boxed and (consumers == 1 or cooperative or boxed.count > gpu.multiprocessors):
            for k, taps in itertools.product(depths, {1, stencil.window[-1]}):
                yield from _with_stages(replace(boxed, k=k, taps=taps), gpu)


@functools.lru_cache(maxsize=256)
def ranked_tiles(stencil: Stencil, gpu: GpuModel) -> list[tuple[float, HaloTile]]:
    """Best first. Of those with one shape and one division of labour, just one is kept."""
    families: dict[object, tuple[float, HaloTile]] = {}
    for cost, tile in sorted(((seconds(x, gpu), x) for x in _tiles(stencil, gpu)), key=lambda pair: pair[0]):
        families.setdefault((tile.box, tile.n, tile.consumers, tile.cooperative), (cost, tile))
    return list(families.values())
