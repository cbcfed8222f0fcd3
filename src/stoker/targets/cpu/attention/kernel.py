"""Attention as one kernel. A thread packs one head's keys and values, and then takes its queries a block at a time.

For each block it computes the scores of the keys in their `Band`, the softmax of each row, and the weighted values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.bands import Band
from stoker.loops.kernels import THREADS, Candidate, Launch
from stoker.loops.nests import count_of, store
from stoker.loops.regions import Region
from stoker.native import F32, Value
from stoker.targets.cpu.attention.one_query import MOST_QUERIES, one_query_launch
from stoker.targets.cpu.attention.packing import Head, pack_keys, pack_values
from stoker.targets.cpu.attention.softmax import SPARE, softmax
from stoker.targets.cpu.epilogue import Stores, accumulator
from stoker.targets.cpu.gemm import arithmetic, microkernel
from stoker.targets.cpu.gemm.macrokernel import PackedGemm, Span, multiply
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Setting, address, each_step, grain, scratch, thread_axis, unravel
from stoker.targets.cpu.staging import Stage

_BLOCK_ROWS = 48
_TASKS_PER_THREAD = 4


def attention_candidates(region: Region, scores: Scores, setting: Setting) -> Iterator[Candidate]:
    head_sizes = sizes.static(x.shape[3] for x in region.operands)
    kinds = {arithmetic.widened(operand.dtype, FLOAT32) for operand in region.operands}
    if head_sizes is not None and kinds == {arithmetic.FLOATS}:
        kernel = _Kernel(region, scores, setting, *head_sizes[1:])
        yield Candidate(f"attention {kernel.scoring}", kernel.launches, kernel.cost, workspace=kernel.workspace)


class _Kernel:
    def __init__(self, region: Region, scores: Scores, setting: Setting, depth: int, width: int) -> None:
        self._region, self._scores, self._machine = region, scores, setting.machine
        self._depth, self._width = depth, width
        q, k, v = region.operands
        images, heads, queries, keys = map(scalars.extent_of, scores.axes)
        self._queries, self._keys, self._head = queries, keys, (scores.axes[0].size, scores.axes[1].size)
        kind = self._kind = arithmetic.for_floats((q.dtype, k.dtype, v.dtype), depth, setting.machine)
        self._stage, self._thread, key_words = Stage(setting), thread_axis(), sizes.ceil_div(keys, kind.group)
        self._q = q.placement
        if q.dtype != kind.left:
            self._q = self._stage.arrange(q, q.shape, lambda *index: (index, 1), FLOAT32)
        rows, columns = queries if isinstance(queries, int) else 24, max(setting.hint(keys), 64)
        self.scoring = microkernel.tiles_for(kind, setting.machine, rows, columns, depth // kind.group)[0]
        self._mixing = microkernel.tiles_for(kind, setting.machine, rows, width, setting.hint(key_words))[0]
        tallest = max(self.scoring.rows, self._mixing.rows)
        self._block_rows = -(-_BLOCK_ROWS // tallest) * tallest

        # A row of scores ends in spare room. An odd number of cache lines keeps rows out of each other's cache sets.
        self._stride = sizes.round_up(keys, 32) + SPARE + 16
        value_count = key_words * kind.group * sizes.round_up(width, self._mixing.width)
        self._packed_keys = scratch(self._thread, sizes.round_up(keys, self.scoring.width) * depth, "keys", kind.right)
        self._packed_values = scratch(self._thread, value_count, "values", kind.right)
        self._stored = self._weights = scratch(self._thread, self._block_rows * self._stride, "scores")
        if kind.left != FLOAT32:
            self._weights = scratch(self._thread, self._block_rows * self._stride, "weights", kind.left)
        memory = dict.fromkeys((self._packed_keys, self._packed_values, self._stored, self._weights))
        self.workspace = self._stage.workspace + sizes.total(each.buffer.nbytes for each in memory)

        self._blocks = sizes.ceil_div(queries, self._block_rows)
        # A head is divided only where the threads would otherwise be short of work, since each part packs it again.
        wanted = sizes.ceil_div(_TASKS_PER_THREAD * THREADS.size, sizes.maximum(images * heads, 1))
        self._parts = sizes.minimum(self._blocks, wanted)
        self._cycles = (queries + 8) * keys * ((depth + width) // kind.group + 32) // (2 * setting.machine.lanes)
        self.cost = setting.seconds(setting.hint(self._cycles * images * heads))

        self._first, self._count = sizes.new_axis(queries, "first"), Symbol("count", 1, self._block_rows)
        self._rows = queries if isinstance(queries, int) and self._blocks == 1 else self._count.size
        self._length = Symbol("length")
        self._packed = self._length.size if scores.band and scores.band.always_hides else keys

    def launches(self) -> list[Launch]:
        is_few = sizes.less_equal(self._queries, MOST_QUERIES)
        few = self._region, self._scores, self._machine, self._stored, self._thread, is_few
        return [
            *([one_query_launch(*few)] if is_few != 0 else []),
            *(self._in_blocks(1 - is_few) if is_few != 1 else []),
        ]

    def _in_blocks(self, is_wanted: Size) -> list[Launch]:
        writer, per_task = (
            KernelWriter(self._machine, "attention"),
            grain(self._cycles // sizes.maximum(self._parts, 1)),
        )
        f, axes = writer.f, [*self._scores.axes[:2], sizes.new_axis(self._parts)]
        factors = f.stack(F32, self._block_rows)
        with each_step(Scope(writer), count_of(axes), per_task) as step:
            scope = self._pack(unravel(Scope(writer).at({self._thread: writer.thread}), step, axes))
            queries, blocks, parts = (writer.argument(n) for n in (self._queries, self._blocks, self._parts))
            # The parts take the blocks in turn, since under a causal mask the later ones have more keys.
            with f.loop(scope.size(axes[2].size), blocks, parts) as block:
                first = block * self._block_rows
                self._block(scope, first, f.minimum(queries - first, self._block_rows), factors)
        return [*self._stage.launches(), writer.launch(sizes.ceil_div(count_of(axes), per_task) * is_wanted)]

    def _pack(self, scope: Scope) -> Scope:
        """Packs the keys and values that any query may see."""
        band, (_, k, v) = self._scores.band, self._region.operands
        if band and band.always_hides:
            scope = scope.at({self._length: self._span(scope, band, scope.f.value(0), scope.size(self._queries))[1]})
        head = self._head[0], self._head[1] // self._scores.group
        pack_keys(scope, Head(k.placement, head, self._packed, self._depth), self.scoring, self._packed_keys)
        pack_values(scope, Head(v.placement, head, self._packed, self._width), self._mixing, self._packed_values)
        return scope

    def _span(self, scope: Scope, band: Band, first: Value, count: Value) -> Span:
        """The keys that these queries may see, from the start of a panel."""
        f = scope.f
        start, stop = f.variable(scope.writer.argument(self._keys)), f.variable(f.value(0))
        with f.loop(first, first + count) as query:
            row = scope.at({self._scores.axes[2]: query})
            start.value = f.minimum(start.value, row.value(band.first))
            stop.value = f.maximum(stop.value, row.value(band.stop))
        return f.minimum(start.value, stop.value) // self.scoring.width * self.scoring.width, stop.value

    def _block(self, scope: Scope, first: Value, count: Value, factors: Value) -> None:
        f, band, keys = scope.f, self._scores.band, scope.writer.argument(self._keys)
        scope = scope.at({self._first: first, self._count: count})
        span = None if band is None else self._span(scope, band, first, count)
        if band is None or span is None or band.always_hides:
            self._weigh(scope, span, factors)
        else:
            start, stop = map(f.variable, span)
            with f.loop(0, 2):
                least_peak = self._weigh(scope, (start.value, stop.value), factors)
                with f.when((least_peak > band.floor) | (stop.value - start.value == keys)):
                    f.break_()
                start.value, stop.value = f.value(0), keys
            span = start.value, stop.value
        self._mix(scope, span, factors)

    def _weigh(self, scope: Scope, span: Span | None, factors: Value) -> Value:
        """Computes the weights of these keys, or of all. Gives the least of the rows' largest scores."""
        f, scope, attention, tile = scope.f, scope.at({}), self._scores.attention, self.scoring

        def score(row: Size, key: Size) -> Stores:
            product = scalars.apply("mul", accumulator(FLOAT32, row, key), scalars.literal(attention.scale, FLOAT32))
            value = self._scores.at((*self._head, self._first.size + row, key), product)
            return [store(self._stored.buffer, self._stored.offset + row * self._stride + key, value)]

        gemm = PackedGemm(
            tile,
            self._rows,
            self._keys,
            self._depth // self._kind.group,
            self._q.buffer,
            lambda row: self._q.at((*self._head, self._first.size + row, 0)),
            self._packed_keys.buffer,
            self._packed_keys.offset,
            score,
        )
        keys = scope.writer.argument(self._keys)
        start, stop = span or (f.value(0), keys)
        multiply(scope, gemm, panels=span and (start // tile.width, (stop + tile.width - 1) // tile.width))
        line, least_peak = sizes.new_axis(self._block_rows), f.variable(math.inf, F32)
        with f.loop(0, scope.size(self._count.size)) as row:
            source, target = (
                address(scope.at({line: row}), each.buffer, each.offset + line.size * self._stride)
                for each in (self._stored, self._weights)
            )
            peak, factor = softmax(scope.writer, attention, source, target, self._kind.left, (start, stop), keys)
            f.store(factor, factors.at(row, F32))
            least_peak.value = f.minimum(peak, least_peak.value)
        return least_peak.value

    def _mix(self, scope: Scope, span: Span | None, factors: Value) -> None:
        f, tile, group = scope.f, self._mixing, self._kind.group
        all_words = sizes.ceil_div(self._packed, group)
        skipped, words, panel = Symbol("skipped"), Symbol("words"), Symbol("panel")
        # A panel holds all the keys, where `PackedGemm` expects the next one after those that it is told of.
        gap = 0 if span is None else (skipped.size + panel.size * (all_words - words.size)) * group * tile.width
        gemm = PackedGemm(
            tile,
            self._rows,
            self._width,
            all_words if span is None else words.size,
            self._weights.buffer,
            lambda row: self._weights.offset + row * self._stride + (0 if span is None else skipped.size * group),
            self._packed_values.buffer,
            self._packed_values.offset + gap,
            lambda row, column: self._region.epilogue((*self._head, self._first.size + row, column)),
            adjust=lambda scope, row, _column, _start, total: total * f.load(F32, factors.at(scope.size(row), F32)),
        )
        if span is None:
            multiply(scope, gemm)
            return
        start, stop = span
        scope = scope.at({skipped: start // group, words: (stop - start + group - 1) // group})
        with f.loop(0, scope.size(gemm.panels)) as number:
            multiply(scope.at({panel: number}), gemm, panels=(number, number + 1))
