"""Flash attention for Hopper, in Gluon: a producer warp fills a ring by TMA, and consumer warpgroups run wgmma on it.

Each consumer has 64 of a tile's queries, and all share the keys and values. As in FlashAttention-3, a step's
softmax hides behind the product with the values of the step before. Having consumers take turns gained nothing more.
Blocks are persistent, and the producer runs ahead into the next tile. It also brings a padding mask's row.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, HALVES, INT32, DType
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.bands import Band
from stoker.loops.contraction import axes_over
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Store
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Load, Scalar
from stoker.targets.cuda.attention.flash import FlashKernel, Tile
from stoker.targets.cuda.attention.schedule import Visit, can_visit, visit_of
from stoker.targets.cuda.blocks import program_index
from stoker.targets.cuda.gemm import tma
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.scheduler import along
from stoker.targets.cuda.gemm.warp_specialized import HOPPER, registers_of_each
from stoker.targets.cuda.operations import type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.writer import PARAMETERS

_ROWS = 64
_WIDTHS = (64, 128)
_SUMS = f"accumulator_layout({_WIDTHS[0]}, 4, 2)"
_MOST_STAGES = 4
_BARRIER_BYTES = 512
_SPARE_REGISTERS = _PRODUCER_REGISTERS = 32
_FEWEST_SCORES_PER_MULTIPROCESSOR = 1 << 15
"""With fewer, a kernel's time goes to starting it."""


@dataclass(frozen=True)
class _Heads:
    q: tma.TmaTensor
    k: tma.TmaTensor
    v: tma.TmaTensor
    width: int
    """TMA fills a narrower head up with zeros."""


class _Stage(NamedTuple):
    position: str
    """How many have gone through the ring before."""
    slot: str
    first_key: str


def _query_stages(width: int) -> int:
    return _WIDTHS[-1] // width


def _rows_of_keys(scores: Scores) -> list[Scalar]:
    """The largest parts of the score that are read from memory for each key, and are the same for all queries."""
    _, _, query, key = scores.axes

    def is_row(part: Scalar) -> bool:
        is_read = any(isinstance(each, Load) for each in scalars.walk([part]))
        return is_read and key in part.symbols and query not in part.symbols

    roots = [scores.element, *([scores.band.inside] if scores.band else [])]
    wholes = (part for part in scalars.walk(roots) if query in part.symbols)
    return list(dict.fromkeys(part for whole in wholes for part in whole.operands if is_row(part)))


def _stored_type(row: Scalar) -> DType:
    return INT32 if row.dtype == BOOL else row.dtype


def _tensor(x: Operand) -> tma.TmaTensor | None:
    axes, index = axes_over(x.shape)
    return tma.tensor_of(x.element(index), [[axis] for axis in axes])


def _result_tensor(region: Region) -> tma.TmaTensor | None:
    """If TMA can store the results. Shared memory has room for those of up to 16 bits."""
    axes, index = axes_over(region.shape)
    first, *others = region.epilogue(index)
    is_plain = not others and first.buffer.dtype.itemsize <= 2 and first.value.dtype != BOOL
    return tma.tensor_of(first, [[axis] for axis in axes]) if is_plain else None


def warp_specialized_candidates(
    region: Region, scores: Scores, arithmetic: Arithmetic, setting: Setting, guard: Guard
) -> Iterator[Candidate]:
    gpu, (q, k, v) = setting.gpu, region.operands
    if not (gpu.sm == 90 and gpu.has_tma and arithmetic.on_tensor_cores and arithmetic.left in HALVES):
        return
    if scores.band and not can_visit(scores.band):
        return
    width = next((n for n in _WIDTHS if sizes.at_most(q.shape[3], n) and sizes.at_most(v.shape[3], n)), None)
    heads, queries, keys = map(setting.hint, (sizes.product(q.shape[:2]), q.shape[2], k.shape[2]))
    tensors = [tensor for tensor in map(_tensor, region.operands) if tensor]
    is_large = queries > _ROWS and heads * queries * keys >= _FEWEST_SCORES_PER_MULTIPROCESSOR * gpu.multiprocessors
    if width is None or len(tensors) < len(region.operands) or not is_large:
        return
    estimates, usual_score = [], scores.band.inside if scores.band else scores.element
    # Taller tiles waste more at a band's edges.
    for consumers in (2, 3, 4) if width == _WIDTHS[0] and not scores.band else (2, 3):
        # The scores, their weights from the step before, what a mask loads, and the results.
        per_key = 0.75 if usual_score is scores.product else 1
        spare = registers_of_each(consumers, _PRODUCER_REGISTERS) - _SPARE_REGISTERS - width // 2
        rows, step = consumers * _ROWS, 128 if 128 * per_key <= spare else 64
        stage = step * (2 * width * arithmetic.itemsize + sum(_stored_type(x).itemsize for x in _rows_of_keys(scores)))
        held = (_query_stages(width) + (width == _WIDTHS[0])) * rows * width * arithmetic.itemsize
        stages = min((gpu.shared_bytes_per_block - _BARRIER_BYTES - held) // stage, _MOST_STAGES * 128 // step)
        rounds = -(-heads * -(-queries // rows) // gpu.multiprocessors)
        # The tensor cores and the exponentials each take a sixteenth of a cycle for a score, and overlap in part.
        busy = rows * -(-keys // step) * step * (width / 64 + 1.5 / consumers + 32 / step) / 16
        estimates.append((rounds * (busy + 1000) / gpu.hertz, Tile(rows, step, 4, stages)))
    guard = Guard(guard.condition * sizes.less(0, k.shape[2] * q.shape[3]), guard.aligned)
    operands = _Heads(tensors[0], tensors[1], tensors[2], width)

    def launches(tile: Tile) -> list[Launch]:
        return [_Kernel(region, scores, arithmetic, tile, setting, guard, operands).launch()]

    for seconds, tile in estimates:
        name = f"{tile} tma warp-specialized"
        yield Candidate(name, functools.partial(launches, tile), gpu.seconds_to_move(0) + seconds, guard)


class _Kernel(FlashKernel):
    def __init__(
        self,
        region: Region,
        scores: Scores,
        arithmetic: Arithmetic,
        tile: Tile,
        setting: Setting,
        guard: Guard,
        heads: _Heads,
    ) -> None:
        super().__init__(region, scores, arithmetic, tile, setting, guard)
        self._writer.use(HOPPER, "*")
        self._widths, self._consumers = [heads.width], tile.queries // _ROWS
        self._layout, self._query_stages = _SUMS, _query_stages(heads.width)
        self._counts = [*region.shape[:2], sizes.ceil_div(region.shape[2], tile.queries)]
        self._grid, self._rows = setting.gpu.multiprocessors, _rows_of_keys(scores)
        self._sources = [
            tensor.descriptor(self._writer.parameters, (1, 1, rows), heads.width)
            for tensor, rows in ((heads.q, _ROWS), (heads.k, tile.keys), (heads.v, tile.keys))
        ]
        result = _result_tensor(region) if heads.width == _WIDTHS[0] else None
        self._result = result and result.descriptor(self._writer.parameters, (1, 1, _ROWS), heads.width)
        self._destination = ""

    def launch(self) -> Launch:
        writer, stages, consumers, (q, k, v) = self._writer, self._tile.stages, self._consumers, self._sources
        line, ahead = writer.body.block.line, self._query_stages
        line(f"asking = (stages_for({q}, {ahead * consumers}), barriers({ahead}), barriers({ahead}, {consumers}))")
        rows = "".join(f", rows_for({type_name(_stored_type(row))}, {stages}, {self._tile.keys})" for row in self._rows)
        line(f"memory = (stages_for({k}, {stages}), stages_for({v}, {stages}){rows})")
        outputs = f"stages_for({self._result}, {consumers})" if self._result else "asking[0]"
        line(f"ring = (asking, memory, {outputs}, barriers({stages}), barriers({stages}, {consumers}))")
        line("fence_barriers()")
        self._write_producer(writer.function("producer", ["ring"]))
        for consumer in range(consumers):
            self._write_consumer(writer.function(f"consumer{consumer}", ["ring"]), consumer)
        names = [*(f"consumer{consumer}" for consumer in range(consumers)), "producer"]
        jobs = ", ".join(f"({name}, (ring, {PARAMETERS}))" for name in names)
        registers = [*[registers_of_each(consumers, _PRODUCER_REGISTERS)] * (consumers - 1), _PRODUCER_REGISTERS]
        line(f"specialize([{jobs}], {[*[4] * (consumers - 1), 1]}, {registers})")
        line("keep_barriers(asking[1:] + ring[3:])")
        return writer.launch((sizes.minimum(sizes.product(self._counts), self._grid),), warps=4, gluon=True)

    def _each_tile(self, scope: Scope, warps: int) -> tuple[Scope, Visit, str, str, str]:
        """A loop over the block's tiles, and each one's keys, batch, head and first query."""
        grid, tile, (images, heads, groups) = self._grid, self._tile, self._counts
        scope.block.line("asking, memory, outputs, full, empty = ring")
        scope.block.line("queries, asked, taken = asking")
        scope.block.line("passed = tl.program_id(0) * 0")
        self._writer.wait(scope)

        def place(turn: str) -> str:
            """The blocks take tiles forwards and backwards by turns, which evens out those that get shorter."""
            return f"tl.where({turn} % 2 == 0, tl.program_id(0), {grid - 1} - tl.program_id(0))"

        whole, rest = (scope.size(each) for each in sizes.divide(sizes.product(self._counts), grid))
        whole_turns = scope.block.value(f"passed + {whole}")
        loop = scope.nested(f"for turn in range({whole_turns} + ({place(whole_turns)} < {rest}).to(tl.int32)):")
        loop.block.line(f"own, lap = turn % {self._query_stages}, turn // {self._query_stages}")
        number = f"(turn * {grid} + {place('turn')})"
        if self._scores.band:
            batch, group, head = program_index(loop, [images, groups, heads], number)
            group = f"({loop.size(groups - 1)} - {group})"
        else:
            batch, head, group = program_index(loop, self._counts, number)
        # The last images' keys were written last, so the cache still holds them.
        batch = loop.block.value(f"{loop.size(images - 1)} - {batch}")
        loop = along(along(loop, self._batch, batch, 1), self._head, head, 1)
        query = loop.block.value(f"{group} * {tile.queries}")
        return loop, visit_of(loop, self._scores, query, tile.queries, tile.keys, warps), batch, head, query

    def _stage(self, scope: Scope, visit: Visit, step: str) -> _Stage:
        position = scope.block.value(f"passed + {step}")
        first = scope.block.value(f"{visit.tile_at(f'({step})')} * {self._tile.keys}")
        return _Stage(position, scope.block.value(f"{position} % {self._tile.stages}"), first)

    def _write_producer(self, outer: Scope) -> None:
        tile, row_bytes = self._tile, self._widths[0] * self._arithmetic.itemsize
        scope, visit, batch, head, query = self._each_tile(outer, 1)

        def copy_keys(loop: Scope, step: str) -> None:
            position, slot, first = self._stage(loop, visit, step)
            positions = loop.block.value(f"lanes({tile.keys}, 1, row_layout(1, {tile.keys}, 1))")
            across = along(loop, self._key, f"{first} + {positions}", tile.keys)
            rows = [across.spread(across.scalar(row), across.size(self._key.size)) for row in self._rows]
            loop.block.line(f"wait(empty.index({slot}), {position} // {tile.stages} + 1)")
            for number, row in enumerate(rows, 2):
                loop.block.line(f"store_row(memory[{number}].index({slot}), {row})")
            loop.block.line(f"expect(full.index({slot}), {2 * tile.keys * row_bytes})")
            for number, source in enumerate(self._sources[1:]):
                corner = f"[{batch}, {head} // {scope.size(self._scores.group)}, {first}, 0]"
                loop.block.line(f"tma_load({source}, {corner}, full.index({slot}), memory[{number}].index({slot}))")

        copy_keys(scope, "0")
        scope.block.line("wait(taken.index(own), lap + 1)")
        scope.block.line(f"expect(asked.index(own), {tile.queries * row_bytes})")
        for consumer in range(self._consumers):
            corner = f"[{batch}, {head}, {query} + {consumer * _ROWS}, 0]"
            scope.block.line(f"tma_load({self._sources[0]}, {corner}, asked.index(own), {self._queries_of(consumer)})")
        copy_keys(scope.nested(f"for step in range(1, {visit.count}):"), "step")
        scope.block.line(f"passed += {visit.count}")

    def _queries_of(self, consumer: int) -> str:
        return f"queries.index(own * {self._consumers} + {consumer})"

    def _write_consumer(self, outer: Scope, consumer: int) -> None:
        self._layout = _SUMS
        tile, visit, batch, head, query = self._each_tile(outer, 4)

        def with_rows() -> Scope:
            rows = f"{query} + {consumer * _ROWS} + {self._lanes(tile, _ROWS, 0)}"
            return along(tile, self._query, rows, self._tile.queries)

        scope = with_rows()
        line = scope.block.line
        line(f"row_sum = zero_rows({_ROWS}, {_SUMS})")
        line("row_max = row_sum - float('inf')")
        line(f"result0 = zero_accumulator({_ROWS}, {self._widths[0]}, tl.float32, {_SUMS})")
        line("wait(asked.index(own), lap)")
        self._take_keys(scope.where({}), visit, "0", consumer)
        self._take_keys(scope.nested(f"for step in range(1, {visit.count}):"), visit, "step", consumer)
        line("release(taken.index(own))")
        last = self._stage(scope, visit, f"{visit.count} - 1").slot
        line(f"result0, = await_wgmma((wgmma_by_rows(result0, held, memory[1].index({last})),), 0)")
        line(f"release(empty.index({last}))")
        line(f"passed += {visit.count}")
        if self._result:
            corner = f"[{batch}, {head}, {query} + {consumer * _ROWS}, 0]"
            self._destination = f"{self._result}, {corner}, outputs.index({consumer})"
            outer.block.line("await_tma_stores()")
        elif self._widths[0] == _WIDTHS[0]:
            # Whole sectors are stored. Beside wider heads, shared memory has no room for the exchange.
            self._layout = f"vector_layout({self._widths[0]}, 4)"
        self._finish(with_rows())

    def _store(self, scope: Scope, stores: Sequence[Store]) -> None:
        if self._result:
            value = f"tl.broadcast({scope.scalar(stores[0].value)}, result0)[0]"
            scope.block.line("await_tma_stores()")
            scope.block.line(f"tma_store({self._destination}, {value})")
        else:
            scope.store_all(stores)

    def _stored(self, result: str) -> str:
        return f"in_layout({result}, {self._layout})"

    def _lanes(self, scope: Scope, length: int, dimension: int) -> str:
        return scope.block.value(f"lanes({length}, {dimension}, {self._layout})")

    def _take_keys(self, scope: Scope, visit: Visit, step: str, consumer: int) -> None:
        """This step's scores, and the weights `held` from the step before times their values."""
        line, width, dtype = scope.block.line, self._tile.keys, type_name(self._v.dtype)
        (position, slot, first), is_first = self._stage(scope, visit, step), step == "0"
        line(arrived := f"wait(full.index({slot}), {position} // {self._tile.stages})")
        zeros = f"zero_accumulator({_ROWS}, {width}, tl.float32, {_SUMS})"
        started = scope.block.variable(
            f"wgmma({zeros}, {self._queries_of(consumer)}, memory[0].index({slot}), {dtype}, False)"
        )
        if not is_first:
            before = self._stage(scope, visit, f"{step} - 1").slot
            line(f"mixed = wgmma_by_rows(result0, held, memory[1].index({before}))")
        scores = scope.block.variable(f"await_wgmma(({started},), {int(not is_first)})[0]")
        for number, row in enumerate(self._rows, 2):
            loaded = scope.block.variable(f"memory[{number}].index({slot}).load({_SUMS}).to({type_name(row.dtype)})")
            scope.give(row, Term(loaded, frozenset({self._key})))
        if self._scores.band and not is_first:
            self._weigh_in_band(scope, self._scores.band, f"{step} < {visit.edges}", first, scores)
        else:
            across = self._across(scope, first, is_whole=not is_first)
            self._weigh(across, scores, self._scores.element, self._is_plain(self._scores.element))
        if not is_first:
            # Waiting again ends a basic block. Within one, ptxas would wait for the values before the softmax.
            line("weights = computed_here(weights)")
            line(arrived)
            line("result0 = await_wgmma((mixed,), 0)[0] * rescale")
            line(f"release(empty.index({before}))")
        line(f"held = as_operand(weights, {dtype})")

    def _across(self, scope: Scope, first: str, *, is_whole: bool) -> Scope:
        width = self._tile.keys
        return along(scope, self._key, f"{first} + {self._lanes(scope, width, 1)}", 1 if is_whole else width)

    def _weigh_in_band(self, scope: Scope, band: Band, is_edge: str, first: str, scores: str) -> None:
        edge = scope.nested(f"if {is_edge}:")
        self._weigh(self._across(edge, first, is_whole=False), scores, self._scores.element, is_plain=False)
        inner, is_plain = scope.nested("else:"), self._is_plain(band.inside)
        scale = self._scores.attention.scale if is_plain else 1.0
        inner.block.line(f"row_max *= {1 / scale!r}")
        self._weigh(self._across(inner, first, is_whole=True), scores, band.inside, is_plain)
        inner.block.line(f"row_max *= {scale!r}")
