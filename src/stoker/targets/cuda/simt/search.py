"""The tiles that are offered on a `Multiplier`, and their estimates.

Nothing here is fitted to a GPU that we could time. It follows from each GPU's published rates, and from the registers
that `ptxas` gives a kernel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from stoker.ir import sizes
from stoker.loops.attention import Scores
from stoker.loops.contraction import Contraction, axes_over
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Store, count_of
from stoker.loops.regions import Region
from stoker.loops.scalars import Apply
from stoker.targets.cuda.gemm.cost_model import Work, work_of
from stoker.targets.cuda.gemm.offers import offered_for
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.nests import nest_candidates
from stoker.targets.cuda.setting import VECTOR_BYTES, Setting, last_resort
from stoker.targets.cuda.simt import attention
from stoker.targets.cuda.simt.gemm import Tile, double_buffered_launch
from stoker.targets.cuda.simt.multipliers import SLAB, Half2, Multiplier, Wmma
from stoker.targets.cuda.simt.rewriting import gemms_for, split_along_k
from stoker.targets.cuda.simt.thread import WARP

_WARP_EXTENTS = (16, 32, 48, 64)
_WARP_GRIDS = ((1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (2, 4), (4, 2))
_DEPTH_BYTES = (32, 64, 128, 256)
_SPLITS = (2, 4, 8)
_MOST_OFFERED = 12
_FEW_TILES = 8
"""With no more along M, the blocks that share weights ask for them together, so each step would wait for memory."""
_MOST_REGISTERS = 240
"""By our estimate, which leaves `ptxas` some room below 255."""
_HALF2_TOLERANCE = 2e-3

# Round figures for these generations, in cycles. Times that overlap, though never perfectly, add up by `hypot`.
_LATENCY = 500
_BARRIER = 60
_L2_BYTES_PER_CYCLE = 32
_BURST_BYTES = 64
"""A shorter run of memory takes as long."""


def _covering(choices: tuple[int, ...], extent: int) -> tuple[int, ...]:
    return choices[: 1 + sum(choice < extent for choice in choices)]


def _product_cycles(multiplier: Multiplier, gpu: GpuModel, warps: int, rows: int, columns: int, terms: int) -> float:
    """For so many warps, each with a tile of its own: the multipliers' time and shared memory's."""
    count, depth = warps * rows * columns, terms * multiplier.left.itemsize
    multiplying = count * terms / multiplier.rate
    if multiplier.on_tensor_cores:
        # Two lanes hold each element of an FP16 fragment of `wmma`.
        read = (rows + columns) * depth * (2 if isinstance(multiplier, Wmma) and depth > terms else 1)
    else:
        read = (rows // 8 + columns // 4) * depth * 16
        folding = 3 * count if isinstance(multiplier, Half2) else 0
        widening = warps * (4 * rows + 8 * columns) * terms if multiplier.name == "fma" and depth < 4 * terms else 0
        multiplying += (folding + widening) / gpu.float_lanes
    return math.hypot(multiplying, warps * read / gpu.shared_bytes_per_cycle)


def _seconds(gpu: GpuModel, blocks: int, resident: int, warps: int, steps: int, step: float, rest: float) -> float:
    """A multiprocessor is bound by the work of all its blocks, or by the waits of those that run one after another."""
    busy = -(-blocks // gpu.multiprocessors) * (steps * (step + _BARRIER) + rest)
    # One warp keeps only its own quarter of the multiprocessor busy.
    slowness = max(4 / warps, 1)
    alone = steps * (max(_LATENCY, slowness * step) + _BARRIER + step / 4) + 2 * _LATENCY + slowness * rest
    return math.hypot(busy, -(-blocks // (resident * gpu.multiprocessors)) * alone) / gpu.hertz


# GEMM


def _registers(work: Work, multiplier: Multiplier, tile: Tile) -> int:
    rows, columns = tile.m // tile.down, tile.n // tile.across
    sums = rows * columns // WARP * (2 if isinstance(multiplier, Half2) else 1)
    fragments = rows // 2 + 16 if not multiplier.on_tensor_cores or isinstance(multiplier, Wmma) else rows // 2
    fragments += 32 * (work.itemsize == 1 and not multiplier.on_tensor_cores)  # As ptxas 11.8 allocates for dp4a.
    chunks = (tile.m * min(work.a_loads, 2) + tile.n) * tile.k * work.itemsize // (VECTOR_BYTES * WARP * tile.warps)
    return sums + fragments + (7 if work.is_masked or work.a_steps else 5) * chunks + 24


def _gemm_seconds(work: Work, multiplier: Multiplier, gpu: GpuModel, tile: Tile, registers: int) -> float:
    steps, counts = -(-work.k // tile.k), (-(-work.m // tile.m), -(-work.n // tile.n))
    resident = max(gpu.resident_blocks(tile.warps, registers, tile.shared_bytes(multiplier, steps == 1)), 1)
    depth = tile.k * work.itemsize
    product = _product_cycles(multiplier, gpu, tile.warps, tile.m // tile.down, tile.n // tile.across, tile.k)
    loading = (tile.m * min(work.a_loads, 3) + tile.n) * max(depth, _BURST_BYTES) / _L2_BYTES_PER_CYCLE
    staging = (tile.m + tile.n) * depth / gpu.shared_bytes_per_cycle + tile.m * tile.k * work.a_steps / gpu.float_lanes
    finish = (work.result_steps + 4) / gpu.float_lanes + work.result_bytes / _L2_BYTES_PER_CYCLE
    finish = tile.m * tile.n * (finish / work.gates + 8 / gpu.shared_bytes_per_cycle)
    step, blocks = math.hypot(product, loading) + staging, work.batch * math.prod(counts)
    # The blocks stream through the larger operand once, and the smaller one again and again unless the cache holds it.
    smaller, passes = (work.m, counts[1]) if tile.rows_first else (work.n, counts[0])
    again: float = smaller * work.k * work.itemsize
    again *= (
        work.batch
        * (passes - 1)
        / max(resident * gpu.multiprocessors * passes / blocks, 1)
        * (2 * again > gpu.l2_bytes)
    )
    memory = (work.memory_bytes + again) / gpu.bytes_per_second
    return gpu.seconds_to_move(0) + math.hypot(_seconds(gpu, blocks, resident, tile.warps, steps, step, finish), memory)


def _tiles(work: Work, multiplier: Multiplier, gpu: GpuModel, most_rows: int) -> Iterator[Tile]:
    depths = _covering(tuple(n for n in _DEPTH_BYTES if n <= multiplier.most_depth), work.k * work.itemsize)
    for (down, across), rows, columns, depth in itertools.product(_WARP_GRIDS, _WARP_EXTENTS, _WARP_EXTENTS, depths):
        tile = Tile(rows * down, columns * across, depth // work.itemsize, down, across, rows_first=work.m < work.n)
        if (
            rows == 48
            or tile.m >= 2 * max(most_rows, SLAB * down)
            or tile.n >= 2 * max(work.n, SLAB * across * work.gates)
        ):
            continue
        registers, shared = _registers(work, multiplier, tile), tile.shared_bytes(multiplier, False)
        if (
            tile.n % (8 * work.gates) == 0
            and registers <= _MOST_REGISTERS
            and gpu.resident_blocks(tile.warps, registers, shared)
        ):
            yield replace(tile, prefetches=work.m <= _FEW_TILES * tile.m and work.k > 2 * tile.k)


@functools.lru_cache(maxsize=1024)
def _ranked(work: Work, multiplier: Multiplier, gpu: GpuModel, most_rows: int) -> list[tuple[float, Tile]]:
    """Best first, and only the best of those that cover the same results."""
    tiles = _tiles(work, multiplier, gpu, most_rows)
    timed = ((_gemm_seconds(work, multiplier, gpu, tile, _registers(work, multiplier, tile)), tile) for tile in tiles)
    families: dict[tuple[int, int], tuple[float, Tile]] = {}
    for cost, tile in sorted(timed, key=lambda pair: pair[0]):
        families.setdefault((tile.m, tile.n), (cost, tile))
    return list(families.values())[:_MOST_OFFERED]


def _work(gemm: Gemm, setting: Setting) -> tuple[Work, int]:
    """And the most rows that a tile should cover: few at the hinted sizes say little about how many there may be."""
    work = work_of(gemm, setting)
    return work, work.m if isinstance(count_of(gemm.m), int) else max(work.m, 32)


def gemm_candidates(gemm: Gemm, multiplier: Multiplier, setting: Setting) -> Iterator[Candidate]:
    gpu, (work, most_rows) = setting.gpu, _work(gemm, setting)
    yield from _candidates(gemm, multiplier, setting, _MOST_OFFERED)
    for _, tile in _ranked(work, multiplier, gpu, most_rows)[:1]:
        # Split-K pays only while the tiles are too few to fill the GPU.
        blocks = work.batch * -(-work.m // tile.m) * -(-work.n // tile.n)
        for splits in (n for n in _SPLITS if blocks * n <= 4 * gpu.multiprocessors):
            if split := split_along_k(gemm, splits):
                yield from _candidates(split, multiplier, setting, 2, f" split-K {splits}")


def _candidates(
    gemm: Gemm, multiplier: Multiplier, setting: Setting, most: int, suffix: str = ""
) -> Iterator[Candidate]:
    gpu, (work, most_rows) = setting.gpu, _work(gemm, setting)
    computed = [Store(gemm.stores[0].buffer, 0, x) for x in (gemm.a.element, gemm.b.element) if isinstance(x, Apply)]
    extents = [count_of((*gemm.batch, *gemm.m, gemm.n)), gemm.b.k_extent]
    own = guard = fast_guard([*gemm.stores, *computed], extents, gemm.operands)
    before, after = (next(nest_candidates(nests, setting.hints, gpu), None) for nests in (gemm.staging, gemm.finishing))
    around = [each for each in (before, after) if each]
    for each in around:
        guard = Guard(guard.condition * each.guard.condition, (*guard.aligned, *each.guard.aligned))
    scratch = [item.buffer for nest in gemm.staging for item in nest.stores] + [gemm.stores[0].buffer] * bool(after)
    workspace = sizes.total(buffer.nbytes for buffer in scratch)
    extra = (
        (len(around) - 1) * gpu.seconds_to_move(0) + gpu.seconds_to_move(2 * setting.hint(workspace)) if around else 0
    )

    def launches(tile: Tile) -> list[Launch]:
        main = double_buffered_launch(gemm, multiplier, tile, gpu, own)
        return [*(before.launches() if before else ()), main, *(after.launches() if after else ())]

    def cost_with(tile: Tile, registers: int) -> float:
        return _gemm_seconds(work, multiplier, gpu, tile, registers) + extra

    for cost, tile in _ranked(work, multiplier, gpu, most_rows)[:most]:
        yield Candidate(
            f"{gemm.kind} {tile} {multiplier.name}{suffix}",
            functools.partial(launches, tile),
            cost + extra,
            guard,
            workspace,
            _HALF2_TOLERANCE * isinstance(multiplier, Half2),
            cost_with=functools.partial(cost_with, tile),
        )


def _main_loops(multiplier: Multiplier, gemm: Gemm, setting: Setting) -> Iterator[Candidate]:
    return gemm_candidates(gemm, multiplier, setting)


def contraction_candidates(contraction: Contraction, multiplier: Multiplier, setting: Setting) -> Iterator[Candidate]:
    """The last of them takes any size. It reads the same packed weights as the others, so those are held once."""
    found = list(gemms_for(contraction, multiplier, setting.gpu))
    for gemm, each in found:
        yield from offered_for(gemm, setting, functools.partial(_main_loops, each))
    gemm, each = found[0]
    columns = gemm.gates * SLAB * (2 if setting.hint(gemm.n_extent) > SLAB and gemm.gates < 3 else 1)
    tile = Tile(64, columns, max(32 // each.left.itemsize, SLAB), 4, 1)
    resort = last_resort(gemm.kind, lambda: [double_buffered_launch(gemm, each, tile, setting.gpu, None)])
    yield replace(resort, tolerance=_HALF2_TOLERANCE * isinstance(each, Half2))


# Attention


def _attention_seconds(
    region: Region, multiplier: Multiplier, setting: Setting, tile: attention.Tile, registers: int
) -> float:
    gpu, (q, k, _), rows = setting.gpu, region.operands, tile.queries // tile.warps
    heads, queries, keys = map(setting.hint, (sizes.product(q.shape[:2]), q.shape[2], k.shape[2]))
    resident = max(gpu.resident_blocks(tile.warps, registers, tile.shared_bytes(multiplier)), 1)
    step = _product_cycles(multiplier, gpu, tile.warps, rows, tile.keys, tile.depth)
    step += _product_cycles(multiplier, gpu, tile.warps, rows, tile.width, tile.keys)
    step += tile.queries * (10 * tile.keys + tile.width) / gpu.float_lanes
    step += tile.keys * (tile.depth + tile.width) * multiplier.left.itemsize / _L2_BYTES_PER_CYCLE
    blocks, steps, rest = heads * -(-queries // tile.queries), -(-keys // tile.keys), tile.queries * tile.width / 4
    return gpu.seconds_to_move(0) + _seconds(gpu, blocks, resident, tile.warps, steps, step, rest)


def _attention_tiles(region: Region, multiplier: Multiplier, gpu: GpuModel) -> Iterator[tuple[attention.Tile, int]]:
    """Each with the registers that we expect it to take."""
    depth, width = (attention.covering(x.shape[3]) for x in region.operands[1:])
    if depth is None or width is None:
        return
    for rows, warps, keys in itertools.product((16, 32), (2, 4, 8), (16, 32, 64)):
        tile = attention.Tile(rows * warps, keys, warps, depth, width)
        fetched = keys * (depth + width) * multiplier.left.itemsize // (3 * WARP * warps)
        registers = rows * (width + 2 * keys + 32) // WARP + fetched + 48
        if registers <= _MOST_REGISTERS and gpu.resident_blocks(warps, registers, tile.shared_bytes(multiplier)):
            yield tile, registers


def attention_candidates(region: Region, scores: Scores, multiplier: Multiplier, setting: Setting) -> list[Candidate]:
    """None for a head that is too large, or has no bound."""
    gpu, keys = setting.gpu, region.operands[1].shape[2]
    stores = [*region.epilogue(axes_over(region.shape)[1]), Store(region.result.buffer, 0, scores.element)]
    guard = fast_guard(stores, [sizes.product(region.shape), keys], [x.placement.buffer for x in region.operands])
    found = []
    for tile, registers in _attention_tiles(region, multiplier, gpu):
        cost_with = functools.partial(_attention_seconds, region, multiplier, setting, tile)
        launches = functools.partial(attention.attention_launches, region, scores, multiplier, tile, gpu, guard)
        tolerance = _HALF2_TOLERANCE * isinstance(multiplier, Half2)
        found.append(
            Candidate(
                f"{tile} {multiplier.name}", launches, cost_with(registers), guard, 0, tolerance, cost_with=cost_with
            )
        )
    return sorted(found, key=lambda candidate: candidate.cost)
