"""The tiles that are worth trying for a GEMM, from the GPU's properties and the GEMM's sizes."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Store, count_of
from stoker.loops.scalars import Apply
from stoker.targets.cuda.gemm import cost_model, tma
from stoker.targets.cuda.gemm.cost_model import Work
from stoker.targets.cuda.gemm.multistage import multistage_launches
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.scheduler import partial_sums
from stoker.targets.cuda.gemm.staging import after_staging
from stoker.targets.cuda.gemm.tiles import SplitK, Tile
from stoker.targets.cuda.gemm.warp_specialized import consumer_registers, warp_specialized_launch
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.setting import LINE_BYTES, Setting, last_resort
from stoker.targets.cuda.tiling import power_of_two

_ROWS = (16, 32, 64, 128, 256)
_COLUMNS = (16, 32, 64, 96, 128, 160, 192, 256)
_DEPTH_BYTES = (32, 64, 128, 256, 512)
_SPLITS = (2, 4, 8)
_MOST_HELD_BYTES = 256
_AMPERES_SHARED_BYTES = 163 << 10
_STAGES = (2, 3, 4, 6)
_MOST_STAGES, _ENOUGH_STAGES = 8, 4
_WORTH_TUNING = 1 << 21
_MOST_OFFERED = 32
_MOST_DECODING_ROWS = 32
"""Taller tiles take wgmma. With a B that is decoded in registers, Triton 3.6's code for it is not to be trusted."""
_WIDEST_FUSED = 32
_WIDEST_INT8_WGMMA = 224
_LIKENESS = 1.04


@dataclass(frozen=True)
class _Space:
    """All that the choice of tiles depends on, so that equal layers are ranked once."""

    work: Work
    gpu: GpuModel
    least_k: int
    most_rows: int
    computes_a: bool
    splits_b: bool
    """Whether the kernel has to split B for 3xTF32, which wgmma could then not read."""
    has_tma_rows: bool
    tma_box_channels: int
    """If windows can be copied, a number that divides their channels; else 0."""

    def fits(self, tile: Tile, blocks: int = 1) -> bool:
        return cost_model.resident_blocks(self.work, tile, self.gpu) >= blocks

    @property
    def has_wgmma(self) -> bool:
        return self.gpu.sm == 90 and not self.splits_b

    @property
    def split(self) -> SplitK:
        return SplitK.CLUSTER if self.gpu.has_tma else SplitK.KERNEL


def _space_of(gemm: Gemm, setting: Setting) -> _Space:
    work, gpu, loops = cost_model.work_of(gemm, setting), setting.gpu, gemm.main_loops
    is_flat = gpu.has_tma and all(tma.can_use_tma(each, boxed=False) for each in loops)
    is_boxed = gpu.has_tma and not is_flat and all(tma.can_use_tma(each, boxed=True) for each in loops)
    channels = math.gcd(*(sizes.known_multiple(x.window.source.shape[1]) for x in loops if x.window and is_boxed))
    # Few rows at the hinted sizes say little about how many there may be.
    most_rows = work.m if isinstance(count_of(gemm.m), int) else max(work.m, 32)
    most_rows = min(most_rows, _MOST_DECODING_ROWS) if gemm.b.encoding else most_rows
    splits_b = gemm.arithmetic.splits and not gemm.b.low
    return _Space(work, gpu, gemm.arithmetic.least_k, most_rows, gemm.computes_a, splits_b, is_flat, channels)


def _up_to(choices: Sequence[int], extent: int) -> list[int]:
    """The choices up to the first that covers the extent."""
    return list(choices[: 1 + sum(choice < extent for choice in choices)])


def _shapes(space: _Space) -> Iterator[Tile]:
    work = space.work
    depths = _up_to([depth for n in _DEPTH_BYTES if (depth := n // work.itemsize) >= space.least_k], min(work.depths))
    if not work.on_tensor_cores:
        depths = depths[:2]
    elif math.gcd(*work.depths) * work.itemsize % LINE_BYTES == 0:
        # As CUTLASS does before Hopper, half a line is tried too: large tiles then have room for three stages or more.
        least = LINE_BYTES if space.gpu.shared_bytes_per_block > _AMPERES_SHARED_BYTES else LINE_BYTES // 2
        depths = [depth for depth in depths if depth * work.itemsize >= least]
    for rows, columns in itertools.product(
        _up_to(_ROWS, space.most_rows), _up_to(_COLUMNS, max(work.n, _COLUMNS[0] * work.gates))
    ):
        if work.on_tensor_cores or (rows * columns <= 128 * 64 and columns.bit_count() == 1):
            # Without wgmma, a step's A stays in registers from one part of the columns to the next.
            holds_a = space.gpu.sm < 90 and columns.bit_count() > 1
            for depth, warps in itertools.product(depths, (4, 8) if rows >= 128 else (4,)):
                if not holds_a or depth * work.itemsize <= _MOST_HELD_BYTES:
                    yield Tile(rows, columns, depth, warps, 1)


@functools.lru_cache(maxsize=256)
def _best_box(extents: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box of so many pixels that wastes least at the edges; of equals, the widest."""
    powers = [1 << bit for bit in range(rows.bit_length())]
    boxes = (box for box in itertools.product(powers, repeat=len(extents)) if math.prod(box) == rows)
    return min(boxes, key=lambda box: (math.prod(-(-n // step) for n, step in zip(extents, box, strict=True)), box))


def _computing_tiles(space: _Space) -> Iterator[Tile]:
    """For an A that is computed. In other tiles, Triton has several warps compute the same elements."""
    work = space.work
    columns = _up_to(_COLUMNS, max(work.n, _COLUMNS[0] * work.gates))[-1]
    if columns <= _WIDEST_FUSED:
        yield from (Tile(rows, columns, 32, 4, 1) for rows in (64, 128))
    for depth in (64, 128):
        splits = power_of_two(-(-work.k // depth), 2 * _SPLITS[-1])
        tile = Tile(16, min(max(columns, 32), 64), depth, 8, 1, splits, space.split)
        if splits in _SPLITS and cost_model.tile_count(work, tile) * splits <= 2 * space.gpu.multiprocessors:
            yield tile


def _tiles(space: _Space) -> Iterator[Tile]:
    if space.has_tma_rows and space.has_wgmma:
        yield from _cooperative_tiles(space)
    if space.work.passes > 1 and space.has_wgmma:
        yield from _cooperative_3xtf32_tiles(space)
    for shape in _shapes(space):
        yield from _schedules(shape, space)
        if shape.m >= 64 and shape.k * space.work.itemsize >= LINE_BYTES // 2:
            if space.has_tma_rows:
                yield from _schedules(shape._replace(tma=True), space)
            elif space.tma_box_channels and space.tma_box_channels % shape.k == 0:
                yield from _schedules(shape._replace(tma=True, box=_best_box(space.work.row_shape, shape.m)), space)


def _cooperative_tiles(space: _Space) -> Iterator[Tile]:
    """Three consumers make a height that is no power of two, whose tiles may fill the multiprocessors more evenly."""
    work = space.work
    for subtiles, columns in itertools.product((2, 3), _up_to(_COLUMNS, max(work.n, _COLUMNS[0] * work.gates))[2:]):
        shape = Tile(64 * subtiles, columns, LINE_BYTES // work.itemsize, 4, 1, tma=True, subtiles=subtiles)
        count = cost_model.tile_count(work, shape)
        if shape.m * columns <= 192 * 192 and 2 * count > space.gpu.multiprocessors:
            yield from _specialized(shape, count, cost_model.step_count(work, shape), space)


def _cooperative_3xtf32_tiles(space: _Space) -> Iterator[Tile]:
    """One consumer leaves the tensor cores idle while it splits A, so two are offered for windows and split-K too."""
    work, rows, depth = space.work, 128, LINE_BYTES // space.work.itemsize
    if space.has_tma_rows or (space.tma_box_channels and space.tma_box_channels % depth == 0):
        box = () if space.has_tma_rows else _best_box(work.row_shape, rows)
        shape = Tile(rows, _up_to((64, 128), work.n)[-1], depth, 4, 1, tma=True, box=box, subtiles=2)
        yield from (tile for tile in _schedules(shape, space) if tile.consumers)


def _schedules(shape: Tile, space: _Space) -> Iterator[Tile]:
    work, gpu = space.work, space.gpu
    count, steps = cost_model.tile_count(work, shape), cost_model.step_count(work, shape)
    for splits in (1, *(n for n in _SPLITS if n < 2 * steps and count * n <= 2 * gpu.multiprocessors)):
        shared, most = shape._replace(split_k=splits, split=space.split), -(-steps // splits)
        is_pipelined = most > 1 and gpu.tensor_core_dtypes
        # With two stages and no wgmma, Triton keeps one buffer, so a copy cannot overlap the multiplications.
        depths = _STAGES[gpu.sm < 90 :]
        for stages in {min(stages, most + 1) for stages in depths} if is_pipelined else {1}:
            yield shared._replace(stages=stages)
        if shape.tma and space.has_wgmma and shape.n >= 32:
            yield from _specialized(shared, count * splits, most, space)


def _specialized(shape: Tile, blocks: int, steps: int, space: _Space) -> Iterator[Tile]:
    persistent_blocks = space.gpu.multiprocessors if blocks > space.gpu.multiprocessors else 0
    if (persistent_blocks and shape.split_k > 1) or shape.m * shape.n > 128 * 32 * shape.warps * shape.subtiles:
        return
    if space.work.itemsize == 1 and not space.work.is_float8 and shape.n > _WIDEST_INT8_WGMMA:
        return
    if space.work.passes > 1 and (shape.n // space.work.gates).bit_count() > 1:
        return
    has_room_for_two = shape.subtiles == 1 and shape.m * shape.n <= 128 * 128
    most = _MOST_STAGES if persistent_blocks else min(max(steps, 2), _MOST_STAGES)
    for consumers in (1, 2) if persistent_blocks and has_room_for_two else (shape.subtiles,):
        budget = consumer_registers(shape._replace(consumers=consumers))
        if (space.work.passes > 1 or space.work.shortcut_k) and cost_model.registers(space.work, shape) > budget:
            continue
        tile = shape._replace(stages=most, consumers=consumers, persistent_blocks=persistent_blocks)
        if persistent_blocks:
            yield from _persistent(tile, space)
        else:
            # The deepest ring, and a shallower one that leaves room for the next kernel to start.
            for deepest in _deepest_ring(tile, space):
                yield from (deepest, *_deepest_ring(deepest._replace(stages=deepest.stages - 1), space, 2))


def _deepest_ring(tile: Tile, space: _Space, resident: int = 1) -> list[Tile]:
    rings = (tile._replace(stages=stages) for stages in range(tile.stages, 1, -1))
    return list(itertools.islice((ring for ring in rings if space.fits(ring, resident)), 1))


def _persistent(shape: Tile, space: _Space) -> Iterator[Tile]:
    tiles = _deepest_ring(shape, space)
    # Four threads' results of 32 bits fill a sector of the cache, and the other consumer hides their latency.
    if space.work.result_itemsize >= 4 and shape.ping_pong > 1 and all(x.stages < _ENOUGH_STAGES for x in tiles):
        tiles += _deepest_ring(shape._replace(direct=True), space)
    yield from tiles
    if shape.persistent_blocks % 2 == 0 and not shape.box and space.work.m > shape.m:
        yield from (tile._replace(multicast=2) for tile in tiles)


@functools.lru_cache(maxsize=1024)
def _ranked(space: _Space) -> list[tuple[float, Tile]]:
    """Best first. Of tiles that differ only in details, just one is kept, so that those timed are unlike."""
    tiles = filter(space.fits, _computing_tiles(space) if space.computes_a else _tiles(space))
    tiles = filter(lambda tile: tile.n % (_COLUMNS[0] * space.work.gates) == 0, tiles)
    if space.work.shortcut_k:
        tiles = filter(lambda tile: tile.split_k == 1, tiles)
    timed = sorted(
        ((cost_model.seconds(space.work, tile, space.gpu), tile) for tile in tiles), key=lambda pair: pair[0]
    )
    families: dict[object, tuple[float, Tile]] = {}
    kinds: Counter[object] = Counter()
    for cost, tile in timed:
        kind = tile.tma, bool(tile.consumers), tile.split_k > 1, bool(tile.persistent_blocks) and tile.subtiles > 1
        consumer_warps = tile.ping_pong * tile.warps if tile.consumers else 0
        family = tile.m, tile.n, tile.split_k, tile.tma, tile.direct, consumer_warps
        if family not in families:
            # An estimate errs alike for a whole kind of kernel, so each further one of a kind is set back.
            families[family] = cost * _LIKENESS ** kinds[kind], tile
            kinds[kind] += 1
    return sorted(families.values(), key=lambda pair: pair[0])


def ranked_tiles(gemm: Gemm, setting: Setting) -> list[tuple[float, Tile]]:
    space = _space_of(gemm, setting)
    work = space.work
    ranked = [(cost, tile._replace(n=tile.n // work.gates, gates=work.gates)) for cost, tile in _ranked(space)]
    is_large = work.batch * work.m * work.n * work.k >= _WORTH_TUNING
    # Any limit on the workspace leaves one.
    unsplit = [pair for pair in ranked if pair[1].split_k == 1]
    return list(dict.fromkeys([*ranked[: _MOST_OFFERED if is_large else 1], *unsplit[:1]]))


def gemm_candidates(gemm: Gemm, setting: Setting) -> Iterator[Candidate]:
    return after_staging(gemm, setting, _main_loops(gemm, setting))


def _main_loops(gemm: Gemm, setting: Setting) -> Iterator[Candidate]:
    extents = [count_of((*gemm.batch, *gemm.m, gemm.n)), gemm.b.k_extent]
    computed = [Store(gemm.stores[0].buffer, 0, x) for x in (gemm.a.element, gemm.b.element) if isinstance(x, Apply)]
    guard = fast_guard([*gemm.stores, *computed], extents, gemm.operands)

    def launches(tile: Tile) -> list[Launch]:
        if tile.consumers:
            return [warp_specialized_launch(gemm, tile, setting, guard)]
        return multistage_launches(gemm, tile, setting, guard)

    def cost_with(tile: Tile, registers: int) -> float:
        whole = tile._replace(n=tile.columns, gates=1)
        return cost_model.seconds(cost_model.work_of(gemm, setting), whole, setting.gpu, held=registers)

    for cost, tile in ranked_tiles(gemm, setting):
        partial = partial_sums(gemm, tile) if tile.split_k > 1 else None
        # Split-K pays only while the tiles are too few to fill the GPU.
        is_few = sizes.less_equal(partial.shape[0], 8 * setting.gpu.multiprocessors) if partial else 1
        yield Candidate(
            f"{gemm.kind} {tile}{gemm.arithmetic.label}",
            functools.partial(launches, tile),
            cost,
            Guard(guard.condition * is_few, guard.aligned),
            partial.nbytes if partial else 0,
            cost_with=None if tile.consumers else functools.partial(cost_with, tile),
        )


def any_size(gemm: Gemm, setting: Setting) -> Candidate:
    columns = _up_to((16, 32, 64), setting.hint(gemm.n_extent))[-1]
    rows = 64 if setting.hint(count_of(gemm.m)) > 32 and not gemm.b.encoding else 32
    # With 64-bit addresses, operands that are held as float32 would spill from a deeper step.
    is_narrow = gemm.b.encoding or (gemm.arithmetic.on_tensor_cores and gemm.arithmetic.itemsize < 4)
    tile = Tile(rows, columns, 32 if is_narrow else gemm.arithmetic.least_k, 4, 2, gates=gemm.gates)
    return last_resort(gemm.kind, functools.partial(multistage_launches, gemm, tile, setting, None))
