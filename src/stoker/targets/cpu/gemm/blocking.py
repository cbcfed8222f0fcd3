"""Cache blocking: cutting a GEMM into tasks for the threads, or a GEMV where it has few rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.kernels import Launch
from stoker.loops.nests import count_of
from stoker.targets.cpu.gemm import microkernel
from stoker.targets.cpu.gemm.arithmetic import WORD
from stoker.targets.cpu.gemm.macrokernel import K_BLOCK_BYTES, PackedGemm, TileWriter, multiply, multiply_in_blocks
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Setting, each_step, grain, unravel

_LEFT_BLOCK_BYTES = 16 << 10
_BLOCK_ROWS, _FEWEST_BLOCK_ROWS = 256, 120
_RESIDENT_LEFT_BYTES = 360 << 10
"""So much of the left operand stays in a core's own cache beside two panels."""
_LEAST_K_BLOCKS = 3
_CARRIED_BYTES = 48 << 10
"""The sums that wait on the stack for the next block of K."""
_TASKS_PER_THREAD = 4
_GEMV_ROWS = 3
_SMALLEST_GEMV_BYTES, _ALWAYS_GEMV_BYTES = 32 << 10, 1 << 20


def gemm_launches(
    name: str, gemm: PackedGemm, batch: Sequence[Symbol], setting: Setting, *, streams: bool
) -> list[Launch]:
    """The product at every point of the `batch` axes.

    A small right operand stays in cache while the rows pass by. One that `streams` passes the rows, a panel at a time.
    Where that may be a matrix-vector product, it gets a kernel of its own, and one of the two launches is empty.
    """
    size, is_gemv = setting.hint(gemm.panel_bytes * gemm.panels), sizes.less_equal(gemm.m, _GEMV_ROWS)
    least = _SMALLEST_GEMV_BYTES if setting.hint(gemm.m) <= _GEMV_ROWS else _ALWAYS_GEMV_BYTES
    if not streams or gemm.taps or size < least:
        is_gemv = 0
    gemv = [_gemv_launch(name, gemm, batch, setting, is_gemv)] if is_gemv != 0 else []
    return gemv if is_gemv == 1 else [*gemv, _tiled_launch(name, gemm, batch, setting, streams, 1 - is_gemv)]


def _has_k_blocks(gemm: PackedGemm, setting: Setting) -> bool:
    """Whether a panel would leave the cache before its rows have passed."""
    is_deep = sizes.at_most(_LEAST_K_BLOCKS * K_BLOCK_BYTES, gemm.panel_bytes)
    return is_deep and not gemm.taps and not gemm.tile.paired and setting.hint(gemm.tiles) > microkernel.FEW_PASSES


def _block_tiles(gemm: PackedGemm, batches: Size, setting: Setting, streams: bool) -> int:
    """The tiles in a step: as many as cache allows, unless the threads would then be short of steps."""
    tile = gemm.tile
    if streams:
        rows = _CARRIED_BYTES // tile.step_bytes if _has_k_blocks(gemm, setting) else _BLOCK_ROWS
        # Rows that one block can hold are left so, since each further block reads all the weights again.
        if setting.hint(gemm.m) > _BLOCK_ROWS and not gemm.taps and not tile.paired:
            rows = min(max(_RESIDENT_LEFT_BYTES // (setting.hint(gemm.k_words) * WORD), _FEWEST_BLOCK_ROWS), rows)
        most, others = min(rows, _BLOCK_ROWS) // tile.rows, setting.hint(batches * gemm.panels)
    else:
        most, others = _LEFT_BLOCK_BYTES // (setting.hint(gemm.k_words) * WORD * tile.rows), setting.hint(batches)
    wanted = math.ceil(_TASKS_PER_THREAD * setting.threads / others)
    return max(min(most, setting.hint(gemm.tiles) // wanted) if wanted > 1 else most, 1)


def _tiled_launch(
    name: str, gemm: PackedGemm, batch: Sequence[Symbol], setting: Setting, streams: bool, is_wanted: Size
) -> Launch:
    writer, tile = KernelWriter(setting.machine, name), gemm.tile
    block_tiles = _block_tiles(gemm, count_of(batch), setting, streams)
    block = sizes.new_axis(sizes.ceil_div(gemm.tiles, block_tiles), "block")
    panel = sizes.new_axis(gemm.panels if streams else 1, "panel")
    axes = (*batch, block, panel)
    steps = count_of(axes) * sizes.less(0, gemm.n)
    area = sizes.minimum(gemm.m, block_tiles * tile.rows) * (1 if streams else gemm.panels)
    per_task = grain(sizes.maximum(area, 4) * tile.vectors * (gemm.k_words + 8) // 2)
    with each_step(Scope(writer), steps, per_task) as step:
        scope = unravel(Scope(writer), step, axes)
        number, tiles, count = (
            scope.size(block.size),
            writer.argument(gemm.tiles),
            writer.argument(count_of([block])),
        )
        span = number * tiles // count, (number + 1) * tiles // count
        if streams and _has_k_blocks(gemm, setting):
            multiply_in_blocks(scope, gemm, span, scope.size(panel.size), block_tiles)
        elif streams:
            # Few rows wait on memory, so where there may be few, enough is prefetched for them.
            fewest = max(int(sizes.bounds(gemm.tiles)[0]), microkernel.FEW_PASSES)
            first, passes = scope.size(panel.size), min(block_tiles, setting.hint(gemm.tiles), fewest)
            multiply(scope, gemm, span, (first, first + 1), microkernel.prefetch_lines(tile, passes))
        else:
            multiply(scope, gemm, span)
    return writer.launch(sizes.ceil_div(steps, per_task) * is_wanted)


def _gemv_launch(name: str, gemm: PackedGemm, batch: Sequence[Symbol], setting: Setting, is_wanted: Size) -> Launch:
    writer, tile = KernelWriter(setting.machine, f"{name}_gemv"), gemm.tile
    group = sizes.new_axis(sizes.ceil_div(gemm.panels, tile.gemv_panels))
    axes, per_task = (*batch, group), grain(gemm.k_words * tile.gemv_panels * tile.vectors)
    with each_step(Scope(writer), count_of(axes), per_task) as step:
        scope = unravel(Scope(writer), step, axes)
        TileWriter(scope, gemm).write_gemv(scope.size(group.size * tile.gemv_panels))
    return writer.launch(sizes.ceil_div(count_of(axes), per_task) * is_wanted)
