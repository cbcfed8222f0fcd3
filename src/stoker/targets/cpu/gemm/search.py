"""The few ways to run a matmul or direct convolution that are worth trying."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from stoker.ir import sizes
from stoker.ir.sizes import Size
from stoker.loops.kernels import Candidate, Launch
from stoker.loops.nests import count_of
from stoker.loops.regions import Operand
from stoker.targets.cpu.gemm import inner_product, microkernel
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.blocking import gemm_launches
from stoker.targets.cpu.gemm.macrokernel import RESIDENT_BYTES
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.gemm.packing import Panels, Terms
from stoker.targets.cpu.setting import Setting, is_worth_timing
from stoker.targets.cpu.staging import Stage

Describe = Callable[[Stage, Arithmetic, bool], Terms]
"""Gives the left side in an arithmetic's types. The flag asks for all rows in one matrix, where there is a choice."""

_CLOSE_ENOUGH = 1.04


def likely_tiles(kind: Arithmetic, right: Panels, rows: Size, setting: Setting) -> list[Tile]:
    """One tile, or two if the second is about as good and the product is large."""
    words = sizes.product(right.taps) * sizes.ceil_div(right.depth, kind.group)
    # A hint of one row says little about how many there will be.
    hinted_rows = rows if isinstance(rows, int) else max(setting.hint(rows), 24)
    shape = hinted_rows, setting.hint(right.columns), setting.hint(words)
    best, second, *_ = microkernel.tiles_for(kind, setting.machine, *shape)
    cycles = best.cycles(*shape)
    is_close = second.cycles(*shape) <= _CLOSE_ENOUGH * cycles
    is_large = is_worth_timing(cycles * setting.hint(sizes.product(right.batch)))
    return [best, second] if is_close and is_large else [best]


def gemm_candidates(
    name: str, left: Operand, right: Panels, rows: Size, describe: Describe, setting: Setting
) -> Iterator[Candidate]:
    kinds = right.arithmetics(left.dtype, setting.machine)
    paired = inner_product.paired_tile(right, rows, setting)
    if paired is not None:
        stage = Stage(setting)
        yield from inner_product.paired_candidates(name, describe(stage, paired.arithmetic, True), right, paired, stage)
    for kind in kinds:
        for tile in likely_tiles(kind, right, rows, setting)[: 1 if paired or len(kinds) > 1 else None]:
            stage = Stage(setting)
            yield _candidate(name, describe(stage, kind, False), right, tile, stage)


def _candidate(name: str, terms: Terms, right: Panels, tile: Tile, stage: Stage) -> Candidate:
    gemm, batches, setting = right.gemm(terms, tile, stage), count_of(terms.batch), stage.setting
    cycles = setting.hint(batches) * tile.cycles(*map(setting.hint, (gemm.m, gemm.n, gemm.k_words)))
    has_few_rows = setting.hint(gemm.tiles * batches) < 4 * setting.threads
    streams = has_few_rows or setting.hint(gemm.panel_bytes * gemm.panels) > RESIDENT_BYTES

    def launches() -> list[Launch]:
        return [*stage.launches(), *gemm_launches(name, gemm, terms.batch, setting, streams=streams)]

    label = f"{name} {tile} by {'columns' if streams else 'rows'}"
    return Candidate(label, launches, setting.seconds(cycles), workspace=stage.workspace)
