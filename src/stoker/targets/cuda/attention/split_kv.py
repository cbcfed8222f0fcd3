"""Split-KV attention, for a few queries and many keys (flash decoding).

The queries of all heads that share keys are the rows of one tile, so each key is read once. Several blocks share a
head's keys, and what they leave is combined in their order: by a second kernel, or by themselves if they are a cluster.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Load, Scalar, extent_of
from stoker.targets.cuda.attention.flash import LEAST, operand_bytes
from stoker.targets.cuda.blocks import flattened, lanes, program_index
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.operands import GemmOperand
from stoker.targets.cuda.gemm.scheduler import along, block_of
from stoker.targets.cuda.operations import approximable_parts, type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import LINE_BYTES, SUPPORT, Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.tiling import power_of_two

_MOST_ROWS, _WIDEST, _MOST_SPLITS, _LARGEST_CLUSTER = 64, 256, 64, 8
_FEWEST_KEYS = 128
_STEP_BYTES = 32 << 10
"""Of the keys and values that a block takes at once."""
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class _Tile:
    rows: int
    keys: int
    splits: int
    depth: int
    width: int
    is_cluster: bool


def split_kv_candidates(
    region: Region, scores: Scores, arithmetic: Arithmetic, setting: Setting, guard: Guard
) -> Iterator[tuple[Candidate, Size]]:
    """Each with the condition that the queries are few enough for it."""
    (_, k, v), rows = region.operands, region.shape[2] * scores.group
    keys, heads = setting.hint(k.shape[2]), setting.hint(sizes.product(k.shape[:2]))
    gains = keys >= _FEWEST_KEYS and (heads < setting.gpu.multiprocessors or scores.group != 1)
    if not gains or setting.hint(rows) > _MOST_ROWS or not all(sizes.at_most(x.shape[3], _WIDEST) for x in (k, v)):
        return
    depth, width = (max(power_of_two(sizes.bounds(x.shape[3])[1], _WIDEST), LEAST) for x in (k, v))
    height, arithmetic = max(power_of_two(setting.hint(rows), _MOST_ROWS), LEAST), arithmetic.unsplit()
    longest = max(power_of_two(_STEP_BYTES // ((depth + width) * operand_bytes(arithmetic)), 128), LEAST)
    filling = max(power_of_two(setting.gpu.multiprocessors / heads, _MOST_SPLITS), 2)
    seconds = setting.gpu.seconds_to_move(heads * keys * (depth + width) * arithmetic.itemsize)
    ways = [(splits, False) for splits in (filling, min(2 * filling, _MOST_SPLITS), max(filling // 2, 2))]
    if setting.gpu.has_tma:
        ways.insert(1, (min(filling, _LARGEST_CLUSTER), True))
    for rank, (splits, is_cluster) in enumerate(dict.fromkeys(ways)):
        # Where the keys grow, a step has room for more than the hinted number.
        share = keys / splits * (1 if isinstance(k.shape[2], int) else 1.5)
        tile = _Tile(height, max(power_of_two(share, longest), LEAST), splits, depth, width, is_cluster)
        candidate = Candidate(
            f"attention split-kv {tile.rows}x{tile.keys} /{splits}{' cluster' * is_cluster}",
            _Kernels(region, scores, arithmetic, tile, setting, guard).launches,
            seconds * (1 + rank / 64),
            guard,
            _partial_results(region, tile).nbytes,
        )
        yield candidate, sizes.less_equal(rows, height)


def _partial_results(region: Region, tile: _Tile) -> Buffer:
    """For each query and split: the weighted values, then the largest score and the total weight, in a vector."""
    images, heads, queries, _ = region.shape
    return Buffer(
        FLOAT32, (images, heads, sizes.minimum(queries, tile.rows), tile.splits, tile.width + 4), name="splits"
    )


class _Kernels:
    def __init__(
        self, region: Region, scores: Scores, arithmetic: Arithmetic, tile: _Tile, setting: Setting, guard: Guard
    ) -> None:
        self._region, self._scores, self._arithmetic, self._tile = region, scores, arithmetic, tile
        self._setting, self._guard, self._partial = setting, guard, _partial_results(region, tile)
        self._batch, self._head, self._query, self._key = scores.axes
        self._shared = sizes.new_axis(region.operands[1].shape[1])

    def launches(self) -> list[Launch]:
        return [self._splits()] if self._tile.is_cluster else [self._splits(), self._combination()]

    def _slots(self, scope: Scope, split: str) -> str:
        _, heads, queries, splits, length = self._partial.shape
        row = (self._batch.size * heads + self._head.size) * queries + self._query.size
        return scope.block.value(
            f"{scope.parameters.pointer(self._partial)} + ({scope.size(row)} * {splits} + {split}) * {length}"
        )

    def _block(self, scope: Scope, x: Operand, at: tuple[Size, Size], shape: tuple[int, int], inside: Size = 1) -> str:
        term = sizes.new_axis(x.shape[3])
        scope = along(scope, term, lanes(scope, shape[1], 1, 2), shape[1])
        element = x.element((self._batch.size, *at, term.size), inside)
        return self._arithmetic.prepared(block_of(scope, GemmOperand(element, term), *shape))

    def _edge(self, scope: Scope, row: Symbol, edge: Scalar, op: str) -> str:
        term = scope.emit(f"{{}}.to({scope.parameters.index_type})", scope.scalar(edge))
        if row not in term.axes:
            return str(term)
        if inside := scope.mask([row]):
            term = scope.emit("tl.where({}, {}, {})", inside, term, scope.size(extent_of(self._key) * (op == "min")))
        return scope.block.value(f"tl.{op}({term})")

    def _share(self, scope: Scope, keys: str) -> str:
        """How many of these each split takes."""
        least = self._tile.splits * LEAST
        return scope.block.value(f"({keys} + {least - 1}) // {least} * {LEAST}")

    def _prefetch(self, scope: Scope, split: str) -> None:
        """The keys and values of the first step, supposing that no mask hides any, while the kernel before runs."""
        tile = self._tile
        first = f"{split} * {self._share(scope, scope.size(extent_of(self._key)).text)}"
        scope = along(scope, self._key, f"{first} + {lanes(scope, tile.keys, 0, 2)}", None)
        for x, length in zip(self._region.operands[1:], (tile.depth, tile.width), strict=True):
            term = sizes.new_axis(x.shape[3])
            element = x.element((self._batch.size, self._shared.size, self._key.size, term.size))
            for load in (part for part in scalars.walk([element]) if isinstance(part, Load)):
                line = LINE_BYTES // load.dtype.itemsize
                along(scope, term, f"{lanes(scope, -(-length // line), 1, 2)} * {line}", None).prefetch(load)

    def _splits(self) -> Launch:
        tile, scores, arithmetic, (q, k, v) = self._tile, self._scores, self._arithmetic, self._region.operands
        writer = self._setting.writer("attention_split", self._guard, yields=True)
        writer.use("stoker.targets.cuda.device.attention", "online_softmax")
        counts, value, line = (q.shape[0], k.shape[1], tile.splits), writer.body.block.value, writer.body.block.line
        batch, shared, split = program_index(writer.body, counts)
        whole = along(along(writer.body, self._batch, batch, 1), self._shared, shared, 1)
        row = sizes.new_axis(q.shape[2] * scores.group)
        query, member = sizes.divide(row.size, scores.group)
        whole = whole.where({self._head: self._shared.size * scores.group + member, self._query: query})
        scope = along(whole, row, lanes(whole, tile.rows, 0, 2), tile.rows)
        if self._setting.gpu.has_pdl:
            writer.use(SUPPORT, "prefetch_lines")
            self._prefetch(whole, split)
        writer.wait()
        queries = value(self._block(scope, q, (self._head.size, self._query.size), (tile.rows, tile.depth)))
        start, stop = "0", str(scope.size(extent_of(self._key)))
        if (band := scores.band) and band.always_hides:
            start, stop = self._edge(scope, row, band.first, "min"), self._edge(scope, row, band.stop, "max")
        share = self._share(scope, f"{stop} - {start}")
        start = value(f"{start} + {split} * {share}")
        scope.bind(limit := Symbol("limit"), value(f"tl.minimum({start} + {share}, {stop})"), in_range=True)
        line(f"row_max = tl.full(({tile.rows},), -float('inf'), tl.float32)")
        line(f"row_sum = tl.zeros(({tile.rows},), tl.float32)")
        line(f"result = {arithmetic.zeros(tile.rows, tile.width)}")

        loop = scope.nested(f"for first in range({start}, {scope.size(limit.size)}, {tile.keys}):")
        down, across = (along(loop, self._key, f"first + {lanes(loop, tile.keys, at, 2)}", None) for at in (0, 1))
        at, is_wanted = (self._shared.size, self._key.size), sizes.less(self._key.size, limit.size)
        keys = loop.block.value(self._block(down, k, at, (tile.keys, tile.depth), is_wanted))
        values = loop.block.value(self._block(down, v, at, (tile.keys, tile.width), is_wanted))
        products = arithmetic.multiply_add(queries, f"tl.trans({keys})", arithmetic.zeros(tile.rows, tile.keys))
        scaled = loop.block.value(f"{products} * {scores.attention.scale!r}")
        across.give(scores.product, Term(scaled, frozenset({row, self._key})))
        score = f"tl.broadcast_to({across.scalar(scores.element)}, {tile.rows}, {tile.keys})"
        score = f"tl.where({across.condition(is_wanted)}, {score}, -float('inf'))"
        loop.block.line(
            f"weights, rescale, row_max, row_sum = online_softmax({score}, row_max, row_sum, {_LOG2_E}, 0.0)"
        )
        weights = arithmetic.prepared(f"weights.to({type_name(v.dtype)})" if arithmetic.on_tensor_cores else "weights")
        loop.block.line(f"result = {arithmetic.multiply_add(weights, values, 'result * rescale')}")

        slots = value(f"tl.broadcast_to({self._slots(scope, split)}, {tile.rows}, 1)")
        inside = scope.mask([row])
        line(f"tl.store({slots} + {lanes(scope, tile.width, 1, 2)}, result, {inside})")
        line(f"tl.store({slots} + {tile.width}, row_max[:, None], {inside})")
        line(f"tl.store({slots} + {tile.width + 1}, row_sum[:, None], {inside})")
        if tile.is_cluster:
            writer.use(SUPPORT, "cluster_arrive", "cluster_wait")
            line("cluster_arrive()")
            line("cluster_wait()")
            loop = whole.nested(f"for row in range({split}, {whole.size(extent_of(row))}, {tile.splits}):")
            self._combine(along(loop, row, "row", 1))
        return writer.launch((sizes.product(counts),), warps=4, stages=2, cluster=tile.splits if tile.is_cluster else 1)

    def _combination(self) -> Launch:
        writer = self._setting.writer("attention_combine", self._guard, yields=True)
        count = sizes.product(self._region.shape[:3])
        writer.wait()
        self._combine(flattened(writer.body, self._scores.axes[:3], program_index(writer.body, [count])[0], 1)[0])
        return writer.launch((count,), warps=power_of_two(self._tile.splits * self._tile.width / 1024, 4))

    def _combine(self, scope: Scope) -> None:
        """For the scope's query."""
        tile, attention, value = self._tile, self._scores.attention, scope.block.value
        axes, column = self._scores.axes[:3], sizes.new_axis(self._region.shape[3])
        slots, columns = self._slots(scope, lanes(scope, tile.splits, 0, 2)), lanes(scope, tile.width, 1, 2)
        results, peaks, totals = (
            value(f"tl.load({slots} + {at}, cache_modifier='.cg')") for at in (columns, tile.width, tile.width + 1)
        )
        peak = value(f"tl.max({peaks}, 0, keep_dims=True)")
        factors = value(f"tl.exp2(({peaks} - tl.where({peak} == -float('inf'), 0.0, {peak})) * {_LOG2_E})")
        total, result = (value(f"tl.sum({x} * {factors}, 0, keep_dims=True)") for x in (totals, results))
        is_zero = f"{scope.size(extent_of(self._key))} == 0"
        if attention.zero_nan_rows or attention.zero_masked_rows:
            is_zero = f"~({total} > 0)" if attention.zero_nan_rows else f"{total} == 0"
        stores = self._region.epilogue([axis.size for axis in (*axes, column)])
        scope = along(scope, column, columns, tile.width)
        scope.approximable = approximable_parts(stores)
        scope.accumulator = Term(value(f"tl.where({is_zero}, 0.0, {result} * (1.0 / {total}))"), frozenset({column}))
        scope.store_all(stores)
