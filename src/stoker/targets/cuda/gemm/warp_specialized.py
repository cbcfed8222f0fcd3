"""Hopper's warp-specialized main loop: TMA and wgmma. It is written in Gluon, the lower level of Triton.

A producer warp has TMA fill a ring of stages in shared memory. It runs ahead of the consumer warpgroups: into the next
tile, and with the weights even into the time of the kernel before. Two consumers may take the block's tiles in
ping-pong, so that one's epilogue hides behind the other's main loop. Or they are cooperative: each takes a subtile of
every tile's rows, and they share its B.

With multicast, the two blocks of a cluster have the same columns. Their producers fetch B by turns, each for both, so a
stage is free only when the consumers of both have released it.

In 3xTF32 a stage holds both parts of B, and a consumer splits A in its registers.
"""

from __future__ import annotations

from typing import NamedTuple

from stoker.ir import sizes
from stoker.loops.kernels import Guard, Launch
from stoker.targets.cuda.gemm import pdl, tma
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.scheduler import Lanes, Results, TileCoordinates, partial_sums, step_count, tile_counts
from stoker.targets.cuda.gemm.tiles import Part, Tile, b_parts, parts
from stoker.targets.cuda.operations import type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import SUPPORT, Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.writer import PARAMETERS

HOPPER = "stoker.targets.cuda.device.hopper"
PRODUCER_REGISTERS, _MOST_REGISTERS = 40, 232
_REGISTERS_OF_ALL_GROUPS = 512
_FEW_COLUMNS = 32


def warp_specialized_launch(gemm: Gemm, tile: Tile, setting: Setting, guard: Guard) -> Launch:
    return _Kernel(gemm, tile, setting, guard).launch()


def consumer_registers(tile: Tile) -> int:
    return registers_of_each(tile.consumers * tile.warps // 4)


def registers_of_each(groups: int, producer: int = PRODUCER_REGISTERS) -> int:
    """Each warpgroup starts with an equal share, in steps of eight. The producer gives most of its own back."""
    total = _REGISTERS_OF_ALL_GROUPS // (groups + 1) // 8 * 8 * (groups + 1)
    return min((total - producer) // groups // 8 * 8, _MOST_REGISTERS)


def _lanes_in(layout: str) -> Lanes:
    return lambda scope, length, dimension: scope.block.value(f"lanes({length}, {dimension}, {layout})")


class _MainLoop(NamedTuple):
    """The descriptors of its operands, and how many of a tile's steps come before its own."""

    gemm: Gemm
    left: str
    rights: list[tuple[Part, str]]
    first_step: int


class _Kernel:
    def __init__(self, gemm: Gemm, tile: Tile, setting: Setting, guard: Guard) -> None:
        self._gemm, self._tile, self._setting = gemm, tile, setting
        self._writer = setting.writer(gemm.kind, guard)
        self._writer.use(HOPPER, "*")
        self._writer.use(SUPPORT, "cluster_arrive", "cluster_wait")
        self._parts, self._partial = parts(tile.n), partial_sums(gemm, tile)
        self._tiles = sizes.product(tile_counts(gemm, tile)) * tile.split_k
        self._blocks = sizes.minimum(self._tiles, tile.persistent_blocks) if tile.persistent_blocks else self._tiles
        boxed, parameters = bool(tile.box), self._writer.parameters
        self._result = tma.result_tensor(gemm, boxed=boxed) if tile.split_k == 1 and not tile.direct else None
        self._residual = tma.residual(gemm, boxed=boxed) if self._result else None
        halves = (False, True) if gemm.arithmetic.splits else (False,)
        self._loops: list[_MainLoop] = []
        self._steps = 0
        for each in gemm.main_loops:
            left = tma.a_descriptor(each, tile, parameters)
            rights = [
                (part, tma.b_descriptor(each, tile, part, parameters, is_low=is_low))
                for is_low in halves
                for part in b_parts(tile)
            ]
            self._loops.append(_MainLoop(each, left, rights, self._steps))
            self._steps += setting.hint(step_count(each, tile))
        gemm.arithmetic.declare(self._writer)
        self._release = "release_in_pair" if tile.multicast > 1 else "release"
        is_crowded = gemm.arithmetic.splits or gemm.shortcut
        self._has_room = pdl.has_room(tile) and not (is_crowded and tile.columns > _FEW_COLUMNS)

    def launch(self) -> Launch:
        tile, writer, first = self._tile, self._writer, self._loops[0]
        line = writer.body.block.line
        pdl.prefetch_weights(writer, self._gemm, self._blocks, self._setting)
        line(f"left = stages_for({first.left}, {tile.stages * tile.subtiles})")
        line(f"rights = ({''.join(f'stages_for({right}, {tile.stages}), ' for _, right in first.rights)})")
        outputs = [self._descriptor(self._result, part) for part in self._parts] if self._result else []
        line(f"outputs = ({''.join(f'stages_for({output}, {tile.consumers}), ' for output in outputs)})")
        residuals = "outputs"
        if self._residual and self._residual[0].dtype != self._gemm.stores[0].value.dtype:
            sources = (self._descriptor(self._residual[1], part) for part in self._parts)
            residuals = f"({''.join(f'stages_for({source}, {tile.consumers}), ' for source in sources)})"
        readers = tile.subtiles * tile.multicast
        line(f"ring = (left, rights, barriers({tile.stages}), barriers({tile.stages}, {readers}))")
        line(f"consumers = (outputs, {residuals}, barriers({tile.consumers}), barriers({tile.consumers}))")
        line("fence_barriers()")
        if tile.multicast > 1:
            line("cluster_arrive()")
        self._write_producer(writer.function("producer", ["ring"]))
        for consumer in range(tile.consumers):
            self._write_consumer(writer.function(f"consumer{consumer}", ["ring", "consumers"]), consumer)
        jobs = [f"(consumer{consumer}, (ring, consumers, {PARAMETERS}))" for consumer in range(tile.consumers)]
        # Every thread of a cluster has to come to its barrier, so there the producer takes no idle warps with it.
        warps = [*[tile.warps] * (tile.consumers - 1), 4 if tile.split_k > 1 else 1]
        registers = [*[consumer_registers(tile)] * (tile.consumers - 1), PRODUCER_REGISTERS]
        line(f"specialize([{', '.join(jobs)}, (producer, (ring, {PARAMETERS}))], {warps}, {registers})")
        line("keep_barriers(ring[2:] + consumers[2:])")
        return writer.launch(
            (self._blocks,),
            warps=tile.warps,
            cluster=tile.split_k * tile.multicast,
            unsigned=self._gemm.arithmetic.unsigned,
            gluon=True,
            # A small block leaves half of the registers to the next kernel.
            registers=128 if tile.consumers * tile.warps == 4 and self._has_room else None,
        )

    def _descriptor(self, tensor: tma.TmaTensor, part: Part) -> str:
        return tensor.descriptor(self._writer.parameters, self._tile.subtile, part.length)

    def _each_tile(self, scope: Scope, first: int, step: int) -> tuple[TileCoordinates, str]:
        """A loop over some of the block's tiles, and how many of them come before the one that it is at."""
        tile = self._tile
        if not tile.persistent_blocks:
            return TileCoordinates(self._gemm, tile, scope, "tl.program_id(0)"), "0"
        loop = scope.nested(f"for turn in range({first}, {self._turns(scope)}, {step}):")
        return TileCoordinates(self._gemm, tile, loop, f"(tl.program_id(0) + turn * {tile.persistent_blocks})"), "turn"

    def _turns(self, scope: Scope) -> str:
        """How many tiles a persistent block takes."""
        blocks = self._tile.persistent_blocks
        return f"({scope.size(self._tiles + blocks - 1)} - tl.program_id(0)) // {blocks}"

    def _write_producer(self, scope: Scope) -> None:
        gemm, tile, leading = self._gemm, self._tile, self._loops[0]
        scope.block.line("left, rights, full, empty = ring")
        count = (tile.m + sum(part.length for part, _ in leading.rights)) * tile.k * gemm.arithmetic.itemsize

        def copy_right(main: _MainLoop, coords: TileCoordinates, loop: Scope, slot: str, condition: str) -> None:
            first = coords.first_k(loop, "step")
            loop.block.line(f"expect(full.index({slot}), {count}, {condition})")
            copy = "tma_load"
            if tile.multicast > 1:
                copy, condition = "tma_multicast", f"({condition}) & ((step + tl.program_id(0)) % 2 == 0)"
            for number, (part, source) in enumerate(main.rights):
                target = f"full.index({slot}), rights[{number}].index({slot})"
                loop.block.line(f"{copy}({source}, {coords.b_corner(part, first)}, {target}, {condition})")

        if tile.multicast > 1:
            scope.block.line("cluster_wait()")  # Until the other block has set up its barriers.
        ahead = min(self._setting.hint(step_count(leading.gemm, tile)), tile.stages) if leading.gemm.b.is_packed else 0
        start = TileCoordinates(gemm, tile, scope, "tl.program_id(0)").of(leading.gemm)
        copy_right(leading, start, start.scope.nested(f"for step in range({ahead}):"), "step", "True")
        self._writer.wait(scope)

        whole, turn = self._each_tile(scope, 0, 1)
        for main in self._loops:
            coords = whole.of(main.gemm)
            loop = coords.scope.nested(f"for step in range({coords.steps}):")
            position = loop.block.value(f"{self._first_position(main, turn)} + step")
            slot = loop.block.value(f"{position} % {tile.stages}")
            loop.block.line(f"wait(empty.index({slot}), {position} // {tile.stages} + 1)")
            copy_right(main, coords, loop, slot, f"{position} >= {ahead}")
            for subtile in range(tile.subtiles):
                corner = coords.a_corner(loop, coords.first_k(loop, "step"), subtile)
                target = f"full.index({slot}), left.index({slot} * {tile.subtiles} + {subtile})"
                loop.block.line(f"tma_load({main.left}, {corner}, {target})")
        if tile.split_k > 1:
            scope.block.line("cluster_arrive()")
        if tile.multicast > 1:
            # A block may not end while the other can still arrive at its barriers.
            loop = scope.nested(f"for step in range({tile.stages}):")
            position = loop.block.value(f"{self._turns(scope)} * {self._steps} + step")
            loop.block.line(f"wait(empty.index({position} % {tile.stages}), {position} // {tile.stages} + 1)")

    def _first_position(self, main: _MainLoop, turn: str) -> str:
        """How many stages have gone through the ring before."""
        return f"{turn} * {self._steps} + {main.first_step}"

    def _layout(self, part: Part) -> str:
        tile = self._tile
        return f"accumulator_layout({part.length}, {tile.warps}, {self._gemm.arithmetic.itemsize})"

    def _write_consumer(self, outer: Scope, consumer: int) -> None:
        gemm, tile = self._gemm, self._tile
        outer.block.line("left, rights, full, empty = ring")
        outer.block.line("outputs, residuals, turns, loaded = consumers")
        if tile.persistent_blocks:
            self._writer.wait(outer)
        coords, turn = self._each_tile(outer, consumer % tile.ping_pong, tile.ping_pong)
        line, own = coords.scope.block.line, f"{turn} // {tile.ping_pong}"
        results = [coords.results(part, self._result_lanes(part), consumer % tile.subtiles) for part in self._parts]
        if not tile.persistent_blocks:
            given = [self._residual[0]] if self._residual else []
            scopes = [each.scope for each in results] if self._has_room else []
            pdl.wait_between_loads(lambda: self._writer.wait(outer), gemm.stores, scopes, given)
        if self._residual:
            self._request_residual(coords, consumer)
        if tile.ping_pong > 1:
            line(f"wait(turns.index({consumer}), {own} + {1 - consumer})")
        *others, totals = (self._sums(main, coords.of(main.gemm), turn, consumer) for main in self._loops)
        if gemm.shortcut:
            for each in results:
                each.scope.give(gemm.shortcut.total, Term(others[0][each.part], each.axes))
        if tile.split_k > 1:
            self._meet(coords, results, totals, consumer % tile.subtiles)
        elif self._result:
            self._tma_store(coords, results, totals, consumer, own)
            outer.block.line("await_tma_stores()")
        else:
            for each in results:
                each.given(totals).store_all(gemm.stores)

    def _result_lanes(self, part: Part) -> Lanes:
        tile = self._tile
        shared = f"row_layout({tile.m // (tile.split_k * tile.subtiles)}, {part.length}, {tile.warps})"
        return _lanes_in(shared if tile.split_k > 1 else self._layout(part))

    def _request_residual(self, coords: TileCoordinates, consumer: int) -> None:
        """If it has their type, it comes into the very memory from which the results will leave."""
        assert self._residual
        (load, tensor), tile, line = self._residual, self._tile, coords.scope.block.line
        line("await_tma_stores()")
        line(f"expect(loaded.index({consumer}), {tile.m // tile.subtiles * tile.n * load.dtype.itemsize})")
        for number, part in enumerate(self._parts):
            target = f"loaded.index({consumer}), residuals[{number}].index({consumer})"
            corner = coords.result_corner(part, consumer % tile.subtiles)
            line(f"tma_load({self._descriptor(tensor, part)}, {corner}, {target})")

    def _sums(self, main: _MainLoop, coords: TileCoordinates, turn: str, consumer: int) -> dict[Part, str]:
        tile, scope, dtype = self._tile, coords.scope, type_name(self._gemm.arithmetic.accumulator)
        rows, subtile = tile.m // tile.subtiles, consumer % tile.subtiles
        starts = (f"zero_accumulator({rows}, {part.length}, {dtype}, {self._layout(part)})" for part in b_parts(tile))
        totals = [scope.block.variable(start) for start in starts]
        start = self._first_position(main, turn)
        if self._gemm.arithmetic.splits:
            self._sum_in_3xtf32(coords, start, subtile, totals)
            self._pass_turn(main, scope, consumer)
            return dict(zip(b_parts(tile), totals, strict=True))
        listed = "".join(f"{total}, " for total in totals)
        loop = scope.nested(f"for step in range({coords.steps}):")
        position = loop.block.value(f"{start} + step")
        slot = loop.block.value(f"{position} % {tile.stages}")
        loop.block.line(f"wait(full.index({slot}), {position} // {tile.stages})")
        left = f"left.index({slot} * {tile.subtiles} + {subtile})"
        seen, started = self._gemm.arithmetic.seen_as, []
        for number, total in enumerate(totals):
            operands = f"{left}, rights[{number}].index({slot})"
            started.append(loop.block.variable(f"wgmma({total}, {operands}, {seen}, step > 0)"))
        # The stage before is free once no more than this step's products are under way.
        loop.block.line(f"{listed}= await_wgmma(({', '.join(started)},), {len(totals)})")
        if step_count(main.gemm, tile) != 1:
            loop.block.line(f"{self._release}(empty.index(({position} + {tile.stages - 1}) % {tile.stages}), step > 0)")
        self._pass_turn(main, scope, consumer)
        finished = [f"sum_{total}" for total in totals]
        scope.block.line(f"{', '.join(finished)}, = await_wgmma(({listed}), 0)")
        if tile.persistent_blocks or main is not self._loops[-1]:
            scope.block.line(f"{self._release}(empty.index(({start} + {coords.steps} - 1) % {tile.stages}))")
        return dict(zip(b_parts(tile), finished, strict=True))

    def _sum_in_3xtf32(self, coords: TileCoordinates, start: str, subtile: int, totals: list[str]) -> None:
        """A is split while another consumer's products are under way. One that is alone splits a step ahead."""
        tile, layout = self._tile, f"operand_layout({self._layout(self._parts[0])})"

        def stage(scope: Scope, step: str) -> tuple[str, str, str]:
            position = scope.block.value(f"{start} + {step}")
            slot = scope.block.value(f"{position} % {tile.stages}")
            return position, slot, f"left.index({slot} * {tile.subtiles} + {subtile})"

        def split(scope: Scope, step: str) -> str:
            position, slot, left = stage(scope, step)
            scope.block.line(waiting := f"wait(full.index({slot}), {position} // {tile.stages})")
            parts = scope.block.variable(f"pinned(split_tf32({left}.load({layout}))[1:])")
            # Waiting again ends a basic block. Within one, ptxas would wait for the products before it splits.
            scope.block.line(waiting)
            return parts

        is_alone = tile.subtiles == 1
        parts = split(coords.scope, "0") if is_alone else ""
        loop = coords.scope.nested(f"for step in range({coords.steps}):")
        (position, slot, left), started = stage(loop, "step"), []
        if not is_alone:
            loop.block.line(f"wait(full.index({slot}), {position} // {tile.stages})")
            parts = loop.block.variable(f"pinned(split_tf32({left}.load({layout}))[1:])")
        for number, total in enumerate(totals):
            high, low = (f"rights[{at}].index({slot})" for at in (number, number + len(totals)))
            started.append(loop.block.variable(f"wgmma_3xtf32({total}, {left}, {parts}, {high}, {low})"))
        if is_alone:
            following = split(loop, f"tl.minimum(step + 1, {coords.steps} - 1)")
        sums = loop.block.variable(f"await_wgmma(({', '.join(started)},), 0)")
        loop.block.line(f"{self._release}(empty.index({slot}))")
        if is_alone:
            loop.block.line(f"{parts} = pinned({following})")
        for number, total in enumerate(totals):
            loop.block.line(f"{total} += {sums}[{number}]")

    def _pass_turn(self, main: _MainLoop, scope: Scope, consumer: int) -> None:
        if self._tile.ping_pong > 1 and main is self._loops[-1]:
            scope.block.line(f"release(turns.index({1 - consumer}))")

    def _meet(self, coords: TileCoordinates, results: list[Results], totals: dict[Part, str], subtile: int) -> None:
        partial = self._partial
        for part, total in totals.items():
            coords.leave(partial, part, total, _lanes_in(self._layout(part)), subtile)
        coords.scope.block.line("cluster_arrive()")
        coords.scope.block.line("cluster_wait()")
        gathered = {part: coords.gather(partial, part, self._result_lanes(part), subtile) for part in totals}
        for each in results:
            each.given(gathered).store_all(self._gemm.stores)

    def _tma_store(
        self, coords: TileCoordinates, results: list[Results], totals: dict[Part, str], consumer: int, own: str
    ) -> None:
        assert self._result
        line, stored, subtile = coords.scope.block.line, self._gemm.stores[0].value, consumer % self._tile.subtiles
        line(f"wait(loaded.index({consumer}), {own})" if self._residual else "await_tma_stores()")
        for number, each in enumerate(results):
            scope, memory = each.given(totals), f"outputs[{number}].index({consumer})"
            if self._residual:
                residual = scope.block.variable(
                    f"residuals[{number}].index({consumer}).load({self._layout(each.part)})"
                )
                scope.give(self._residual[0], Term(residual, each.axes))
            value = f"tl.broadcast({scope.scalar(stored)}, {totals[each.part]})[0]"
            target = f"{self._descriptor(self._result, each.part)}, {coords.result_corner(each.part, subtile)}"
            line(f"tma_store({target}, {memory}, {value})")
