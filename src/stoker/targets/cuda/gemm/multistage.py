"""The multistage main loop, which Triton pipelines: a block sums one tile, by MMA or plain FMA, and stores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stoker.ir import sizes
from stoker.ir.sizes import Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Guard, Launch
from stoker.loops.scalars import extent_of
from stoker.targets.cuda.gemm import pdl, tma
from stoker.targets.cuda.gemm.cost_model import MOST_REGISTERS_PER_THREAD
from stoker.targets.cuda.gemm.operands import Expansion, Gemm, GemmOperand
from stoker.targets.cuda.gemm.scheduler import (
    Results,
    TileCoordinates,
    along,
    block_of,
    decoded_block,
    lanes,
    lanes_of_words,
    partial_sums,
    tile_counts,
)
from stoker.targets.cuda.gemm.tiles import Part, SplitK, Tile, b_parts, parts
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import SUPPORT, Setting
from stoker.targets.cuda.source import Term


def multistage_launches(gemm: Gemm, tile: Tile, setting: Setting, guard: Guard | None) -> list[Launch]:
    first = Kernel(gemm, tile, setting, guard)
    if tile.split_k == 1:
        return [first.whole()]
    partial = partial_sums(gemm, tile)
    if tile.split is SplitK.CLUSTER:
        return [first.in_cluster(partial)]
    return [first.first_half(partial), Kernel(gemm, tile, setting, guard).second_half(partial)]


class Kernel:
    def __init__(self, gemm: Gemm, tile: Tile, setting: Setting, guard: Guard | None) -> None:
        self._gemm, self._tile, self._setting = gemm, tile, setting
        self._writer = setting.writer(gemm.kind, guard)
        # Given no limit, ptxas may spill to fit one more block. No other tile can take the place of that for any size.
        self._registers = MOST_REGISTERS_PER_THREAD if guard is None and 80 <= setting.gpu.sm < 90 else None
        gemm.arithmetic.declare(self._writer)
        self._blocks = sizes.product(tile_counts(gemm, tile)) * tile.split_k
        self._coords = TileCoordinates(gemm, tile, self._writer.body, "tl.program_id(0)")
        self._scope, self._parts = self._coords.scope, parts(tile.n)

    def whole(self) -> Launch:
        self._prefetch()
        results = self._wait()
        *others, totals = (self._sums(self._coords.of(gemm)) for gemm in self._gemm.main_loops)
        for each in results:
            if shortcut := self._gemm.shortcut:
                each.scope.give(shortcut.total, Term(others[0][each.part], each.axes))
            self._finish(each, totals)
        return self._launch()

    def in_cluster(self, partial: Buffer) -> Launch:
        self._prefetch()
        results = self._wait()
        self._leave(partial)
        self._writer.use(SUPPORT, "cluster_arrive", "cluster_wait")
        self._scope.block.line("cluster_arrive()")
        self._scope.block.line("cluster_wait()")
        self._gather(partial, results)
        return self._launch(cluster=self._tile.split_k)

    def first_half(self, partial: Buffer) -> Launch:
        self._prefetch()
        self._writer.wait()
        self._leave(partial)
        return self._launch()

    def second_half(self, partial: Buffer) -> Launch:
        self._gather(partial, self._wait())
        return self._writer.launch((self._blocks,), warps=self._tile.warps, stages=self._tile.stages)

    def _launch(self, cluster: int = 1) -> Launch:
        return self._writer.launch(
            (self._blocks,),
            warps=self._tile.warps,
            stages=self._tile.stages,
            cluster=cluster,
            unsigned=self._gemm.arithmetic.unsigned,
            registers=self._registers,
        )

    # Before the main loop

    def _prefetch(self) -> None:
        pdl.prefetch_weights(self._writer, self._gemm, self._blocks, self._setting)

    def _wait(self) -> list[Results]:
        results = [self._coords.results(part) for part in self._parts]
        scopes = [each.scope for each in results] if pdl.has_room(self._tile) and not self._gemm.shortcut else []
        pdl.wait_between_loads(self._writer.wait, self._gemm.stores, scopes)
        return results

    # The main loop

    def _sums(self, coords: TileCoordinates) -> dict[Part, str]:
        gemm, tile, scope = coords.gemm, self._tile, self._scope
        totals = {part: scope.block.variable(gemm.arithmetic.zeros(tile.m, part.length)) for part in b_parts(tile)}
        on_rows = coords.on_rows(scope, lanes(scope, tile.m, int(gemm.gathers)))[0]
        inputs = self._expansion_inputs(on_rows, gemm.expansion) if gemm.expansion else []
        loop = scope.nested(f"for step in range({coords.steps}):")
        first = coords.first_k(loop, "step")
        if tile.tma:
            source = tma.a_descriptor(gemm, tile, scope.parameters)
            left = loop.block.value(f"{source}.load({coords.a_corner(loop, first)}).reshape({tile.m}, {tile.k})")
        else:
            on_rows.block = loop.block
            left = self._a(gemm, on_rows, first, inputs)
        arithmetic = gemm.arithmetic
        is_rounded = tile.tma and arithmetic.is_tf32
        left = left if is_rounded else loop.block.value(arithmetic.prepared(left))
        for part, total in totals.items():
            right = self._b(gemm, coords, loop, first, part)
            if gemm.b.low:
                low = self._b(replace(gemm, b=replace(gemm.b, element=gemm.b.low)), coords, loop, first, part)
                right = f"({right}, {right}, {low})"
            elif arithmetic.splits or not (gemm.b.is_packed or is_rounded):
                right = arithmetic.prepared(right)
            loop.block.line(f"{total} = {arithmetic.multiply_add(left, right, total)}")
        return totals

    def _on_k(self, scope: Scope, axis: Symbol, first: str, dimension: int) -> Scope:
        tile = self._tile
        return along(scope, axis, f"{first} + {lanes(scope, tile.k, dimension)}", tile.k * tile.split_k)

    def _a(self, gemm: Gemm, scope: Scope, first: str, inputs: Sequence[Sequence[str]]) -> str:
        tile = self._tile
        if gemm.gathers:
            block = block_of(self._on_k(scope, gemm.a.k, first, 0), gemm.a, tile.k, tile.m)
            return scope.block.value(f"tl.trans({block})")
        scope = self._on_k(scope, gemm.a.k, first, 1)
        if expansion := gemm.expansion:
            on_columns = self._on_k(scope, expansion.n, first, 1)
            weights = [
                block_of(_on_part(on_columns, expansion.b.k, part, 0), expansion.b, part.length, tile.k)
                for part in self._expansion_parts(expansion)
            ]
            for (result, _), blocks in zip(expansion.results, inputs, strict=True):
                total = gemm.arithmetic.zeros(tile.m, tile.k)
                for left, right in zip(blocks, weights, strict=True):
                    total = scope.block.value(gemm.arithmetic.multiply_add(left, right, total))
                scope.give(result, Term(total, frozenset({gemm.a.k})))
        return block_of(scope, gemm.a, tile.m, tile.k)

    def _expansion_parts(self, expansion: Expansion) -> list[Part]:
        depth = sizes.round_up(extent_of(expansion.k), self._gemm.arithmetic.least_k)
        return parts(self._setting.hint(depth))

    def _expansion_inputs(self, scope: Scope, expansion: Expansion) -> list[list[str]]:
        term, rows = expansion.k, self._tile.m
        scopes = [(_on_part(scope, term, part, 1), part.length) for part in self._expansion_parts(expansion)]
        return [
            [block_of(at, GemmOperand(x, term), rows, length) for at, length in scopes] for _, x in expansion.results
        ]

    def _b(self, gemm: Gemm, coords: TileCoordinates, scope: Scope, first: str, part: Part) -> str:
        tile = self._tile
        if tile.tma:
            source = tma.b_descriptor(gemm, tile, part, scope.parameters)
            block = f"{source}.load({coords.b_corner(part, first)})"
            return scope.block.value(f"tl.trans({block}.reshape({part.length}, {tile.k}))")
        if gemm.b.encoding:
            scope = coords.on_columns(scope, part, lanes_of_words)
            return decoded_block(scope, gemm.b, first, tile.k, part.length, tile.k * tile.split_k)
        scope = self._on_k(coords.on_columns(scope, part), gemm.b.k, first, 0)
        return block_of(scope, gemm.b, tile.k, part.length)

    # The epilogue

    def _leave(self, partial: Buffer) -> None:
        for part, total in self._sums(self._coords).items():
            self._coords.leave(partial, part, total)

    def _gather(self, partial: Buffer, results: Sequence[Results]) -> None:
        totals = {part: self._coords.gather(partial, part) for part in b_parts(self._tile)}
        for each in results:
            each.given(totals).store_all(self._gemm.stores)

    def _finish(self, results: Results, totals: Mapping[Part, str]) -> None:
        gemm, tile, scope, part = self._gemm, self._tile, results.given(totals), results.part
        tensor = tma.result_tensor(gemm, boxed=False) if tile.tma and not tile.box else None
        if tensor is None:
            scope.store_all(gemm.stores)
            return
        target = tensor.descriptor(scope.parameters, (tile.m,), part.length)
        value = f"tl.broadcast_to({scope.scalar(gemm.stores[0].value)}, {tile.m}, {part.length})"
        value += f".reshape({'1, ' * len(tensor.batch)}{tile.m}, {part.length})" * bool(tensor.batch)
        scope.block.line(f"{target}.store({self._coords.result_corner(part)}, {value})")


def _on_part(scope: Scope, axis: Symbol, part: Part, dimension: int) -> Scope:
    is_whole = sizes.at_most(part.start + part.length, extent_of(axis))
    return along(scope, axis, f"{part.start} + {lanes(scope, part.length, dimension)}", 1 if is_whole else None)
