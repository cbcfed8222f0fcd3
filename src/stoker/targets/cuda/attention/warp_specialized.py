"""Flash attention for Hopper, in Gluon: a producer warp fills a ring by TMA, and consumer warpgroups run wgmma on it.

Each consumer has 64 of a tile's queries in its registers, and all share the keys and values. They drift apart, so one's
softmax hides behind another's products. Blocks are persistent, and the producer runs ahead into the next tile.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import HALVES
from stoker.ir.sizes import Size
from stoker.loops.attention import Scores
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Scalar, extent_of
from stoker.targets.cuda.attention.flash import FlashKernel, Tile
from stoker.targets.cuda.blocks import program_index
from stoker.targets.cuda.gemm import tma
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.scheduler import along
from stoker.targets.cuda.gemm.warp_specialized import HOPPER, PRODUCER_REGISTERS, registers_of_each
from stoker.targets.cuda.operations import type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.writer import PARAMETERS

_ROWS = 64
_WIDTHS = (64, 128)
_MOST_STAGES = 4
_SPARE_REGISTERS = 40
_FEWEST_SCORES_PER_MULTIPROCESSOR = 1 << 15
"""With fewer, a kernel's time goes to starting it."""


@dataclass(frozen=True)
class _Heads:
    q: tma.TmaTensor
    k: tma.TmaTensor
    v: tma.TmaTensor
    width: int
    """TMA fills a narrower head up with zeros."""


def _tensor(x: Operand) -> tma.TmaTensor | None:
    axes = [sizes.new_axis(extent) for extent in x.shape]
    return tma.tensor_of(x.element([axis.size for axis in axes]), [[axis] for axis in axes])


def warp_specialized_candidates(
    region: Region, scores: Scores, arithmetic: Arithmetic, setting: Setting, guard: Guard
) -> Iterator[Candidate]:
    gpu, (q, k, v) = setting.gpu, region.operands
    if not (gpu.sm == 90 and gpu.has_tma and arithmetic.on_tensor_cores and arithmetic.left in HALVES) or scores.band:
        return
    width = next((n for n in _WIDTHS if sizes.at_most(q.shape[3], n) and sizes.at_most(v.shape[3], n)), None)
    heads, queries, keys = map(setting.hint, (sizes.product(q.shape[:2]), q.shape[2], k.shape[2]))
    tensors = [tensor for tensor in map(_tensor, region.operands) if tensor]
    is_large = queries > _ROWS and heads * queries * keys >= _FEWEST_SCORES_PER_MULTIPROCESSOR * gpu.multiprocessors
    if width is None or len(tensors) < len(region.operands) or not is_large:
        return
    estimates = []
    for consumers, step in ((2, 128), (3, 128), (3, 64)):
        held = (step + width) // 2 + width // 4 + step // 8 * (scores.element is not scores.product)
        if held + _SPARE_REGISTERS <= registers_of_each(consumers):
            rows, stage = consumers * _ROWS, 2 * step * width * arithmetic.itemsize
            stages = min(
                (gpu.shared_bytes_per_block - 1024 - rows * width * arithmetic.itemsize) // stage, _MOST_STAGES
            )
            rounds = -(-heads * -(-queries // rows) // gpu.multiprocessors)
            # The tensor cores and the exponentials each take a sixteenth of a cycle for a score, and overlap in part.
            busy = rows * -(-keys // step) * step * (width / 64 + 1.5 / consumers + 8 / step) / 16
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
        self._layout = f"accumulator_layout({_WIDTHS[0]}, 4, 2)"
        self._counts = [*region.shape[:2], sizes.ceil_div(region.shape[2], tile.queries)]
        self._grid, self._steps = setting.gpu.multiprocessors, sizes.ceil_div(extent_of(self._key), tile.keys)
        self._sources = [
            tensor.descriptor(self._writer.parameters, (1, 1, rows), heads.width)
            for tensor, rows in ((heads.q, _ROWS), (heads.k, tile.keys), (heads.v, tile.keys))
        ]

    def launch(self) -> Launch:
        writer, stages, consumers, (q, k, v) = self._writer, self._tile.stages, self._consumers, self._sources
        line = writer.body.block.line
        line(f"asking = (stages_for({q}, {consumers}), barriers(1), barriers(1, {consumers}))")
        line(f"memory = (stages_for({k}, {stages}), stages_for({v}, {stages}))")
        line(f"ring = (asking, memory, barriers({stages}), barriers({stages}, {consumers}))")
        line("fence_barriers()")
        self._write_producer(writer.function("producer", ["ring"]))
        for consumer in range(consumers):
            self._write_consumer(writer.function(f"consumer{consumer}", ["ring"]), consumer)
        names = [*(f"consumer{consumer}" for consumer in range(consumers)), "producer"]
        jobs = ", ".join(f"({name}, (ring, {PARAMETERS}))" for name in names)
        registers = [*[registers_of_each(consumers)] * (consumers - 1), PRODUCER_REGISTERS]
        line(f"specialize([{jobs}], {[*[4] * (consumers - 1), 1]}, {registers})")
        return writer.launch((sizes.minimum(sizes.product(self._counts), self._grid),), warps=4, gluon=True)

    def _each_tile(self, scope: Scope) -> tuple[Scope, str, str, str]:
        """A loop over the block's tiles, and each one's batch, head and first query."""
        scope.block.line("asking, memory, full, empty = ring")
        scope.block.line("queries, asked, taken = asking")
        self._writer.wait(scope)
        count = f"({scope.size(sizes.product(self._counts) + self._grid - 1)} - tl.program_id(0)) // {self._grid}"
        loop = scope.nested(f"for turn in range({count}):")
        batch, head, group = program_index(loop, self._counts, f"(tl.program_id(0) + turn * {self._grid})")
        return loop, batch, head, loop.block.value(f"{group} * {self._tile.queries}")

    def _stage(self, scope: Scope, first: str) -> tuple[str, str]:
        """The ring's slot for the keys from `first` on, and how often it has been filled before."""
        position = scope.block.value(f"turn * {scope.size(self._steps)} + {first} // {self._tile.keys}")
        return scope.block.value(f"{position} % {self._tile.stages}"), f"{position} // {self._tile.stages}"

    def _write_producer(self, outer: Scope) -> None:
        tile, row_bytes = self._tile, self._widths[0] * self._arithmetic.itemsize
        scope, batch, head, query = self._each_tile(outer)
        scope.block.line("wait(taken.index(0), turn + 1)")
        scope.block.line(f"expect(asked.index(0), {tile.queries * row_bytes})")
        for consumer in range(self._consumers):
            corner = f"[{batch}, {head}, {query} + {consumer * _ROWS}, 0]"
            scope.block.line(f"tma_load({self._sources[0]}, {corner}, asked.index(0), queries.index({consumer}))")
        loop = scope.nested(f"for first in range(0, {scope.size(extent_of(self._key))}, {tile.keys}):")
        slot, phase = self._stage(loop, "first")
        loop.block.line(f"wait(empty.index({slot}), {phase} + 1)")
        loop.block.line(f"expect(full.index({slot}), {2 * tile.keys * row_bytes})")
        for number, source in enumerate(self._sources[1:]):
            corner = f"[{batch}, {head} // {scope.size(self._scores.group)}, first, 0]"
            loop.block.line(f"tma_load({source}, {corner}, full.index({slot}), memory[{number}].index({slot}))")

    def _write_consumer(self, outer: Scope, consumer: int) -> None:
        scope, batch, head, query = self._each_tile(outer)
        scope = along(along(scope, self._batch, batch, 1), self._head, head, 1)
        rows = f"{query} + {consumer * _ROWS} + {self._lanes(scope, _ROWS, 0)}"
        scope = along(scope, self._query, rows, self._tile.queries)
        line, keys, width = scope.block.line, extent_of(self._key), self._tile.keys
        line("wait(asked.index(0), turn)")
        line(f"q = queries.index({consumer}).load(operand_layout({self._layout}, 2))")
        line("fence_barriers()")
        line("release(taken.index(0))")
        line(f"row_sum = zero_rows({_ROWS}, {self._layout})")
        line("row_max = row_sum - float('inf')")
        line(f"result0 = zero_accumulator({_ROWS}, {self._widths[0]}, tl.float32, {self._layout})")
        # Only the last tile of keys needs a mask.
        is_whole, score = sizes.known_multiple(keys) % width == 0, self._scores.element
        looped = keys if is_whole else (self._steps - 1) * width
        loop = scope.nested(f"for first in range(0, {scope.size(looped)}, {width}):")
        self._step(loop, "first", width, 1, score, self._is_plain(score))
        if not is_whole:
            self._step(scope, scope.size(looped).text, width, None, score, self._is_plain(score))
        self._finish(scope)

    def _lanes(self, scope: Scope, length: int, dimension: int) -> str:
        return scope.block.value(f"lanes({length}, {dimension}, {self._layout})")

    def _step(
        self, scope: Scope, first: str, width: int, step: int | None, score: Scalar, is_plain: bool, is_wanted: Size = 1
    ) -> None:
        block, (slot, phase), dtype = scope.block, self._stage(scope, first), type_name(self._v.dtype)
        block.line(f"wait(full.index({slot}), {phase})")
        zeros = f"zero_accumulator({_ROWS}, {width}, tl.float32, {self._layout})"
        scores = block.variable(f"await_wgmma((wgmma({zeros}, q, memory[0].index({slot}), {dtype}, False),), 0)[0]")
        self._weigh(along(scope, self._key, f"{first} + {self._lanes(scope, width, 1)}", step), scores, score, is_plain)
        block.line(f"result0 = wgmma_of_sums(result0 * rescale, weights.to({dtype}), memory[1].index({slot}))")
        block.line(f"release(empty.index({slot}))")
