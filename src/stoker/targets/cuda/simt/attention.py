"""Flash attention on a `Multiplier`. A warp takes some of a block's queries through the keys in their `Band`.

Keys and values are double-buffered as a GEMM's operands are. Each step's product with the values starts from zero and
is then added to the rescaled result, so no fragment of `wmma` is ever touched.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.bands import Band
from stoker.loops.kernels import Guard, Launch
from stoker.loops.nests import parts_of
from stoker.loops.regions import Region
from stoker.loops.scalars import Accumulator, Scalar, extent_of
from stoker.native import I32, Value
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.operations import approximable_parts
from stoker.targets.cuda.simt import operations
from stoker.targets.cuda.simt.multipliers import SLAB, Half2, Multiplier, widened
from stoker.targets.cuda.simt.operations import LOG2_E
from stoker.targets.cuda.simt.scope import Run, Scope
from stoker.targets.cuda.simt.staging import Commit, Layout, Panels, Stage, double_buffer
from stoker.targets.cuda.simt.thread import WARP, Thread, lanes_of

_GROUP = 32
"""The columns of the result that are multiplied at a time."""


@dataclass(frozen=True)
class Tile:
    """`depth` and `width` cover a head of the keys and of the values."""

    queries: int
    keys: int
    warps: int
    depth: int
    width: int

    def layouts(self, multiplier: Multiplier) -> list[Layout]:
        """Of the queries, the weights, the keys and the values."""
        shapes = (self.queries, self.depth), (self.queries, self.keys), (self.keys, self.depth), (self.width, self.keys)
        return [multiplier.layout(*shape) for shape in shapes]

    def shared_bytes(self, multiplier: Multiplier) -> int:
        q, weights, k, v = (layout.bytes for layout in self.layouts(multiplier))
        return q + weights + 2 * (k + v) + self.warps * multiplier.scratch_bytes

    def __str__(self) -> str:
        return f"attention {self.queries}x{self.keys} w{self.warps}"


def attention_launches(
    region: Region, scores: Scores, multiplier: Multiplier, tile: Tile, gpu: GpuModel, guard: Guard | None
) -> list[Launch]:
    return [_Kernel(region, scores, multiplier, tile, gpu, guard).launch()]


class _Kernel:
    def __init__(
        self, region: Region, scores: Scores, multiplier: Multiplier, tile: Tile, gpu: GpuModel, guard: Guard | None
    ) -> None:
        self._scores, self._multiplier, self._tile = scores, multiplier, tile
        self._f = f = Thread("attention", tile.warps, guard)
        # Scores need more digits than sums in FP16 have. Weights that add up to at most 1 cannot overflow those.
        self._scoring = widened(multiplier.left, gpu) if isinstance(multiplier, Half2) else multiplier
        self._shrink = tile.keys if isinstance(multiplier, Half2) else 1
        batch, head, self._query, self._key = scores.axes
        q, k, v = region.operands
        term, self._column = sizes.new_axis(q.shape[3]), sizes.new_axis(region.shape[3])
        self._stores = region.epilogue([axis.size for axis in (batch, head, self._query, self._column)])
        images, heads, queries, _ = region.shape
        groups = sizes.ceil_div(queries, tile.queries)
        self._blocks = images * heads * groups
        at_batch, at_head, group = f.place_in_grid([images, heads, groups])
        # Under a causal mask the last queries take longest, so those start first.
        self._first_query = (f.size(groups - 1) - group) * tile.queries
        self._scope = scope = Scope(f, (item.buffer for item in self._stores)).at({batch: at_batch, head: at_head})

        self._layouts = layouts = tile.layouts(multiplier)
        self._q = Stage(
            scope, q.element([x.size for x in (batch, head, self._query, term)]), self._query, term, layouts[0]
        )
        shared_head = batch.size, head.size // scores.group, self._key.size
        self._k = Stage(scope, k.element((*shared_head, term.size)), self._key, term, layouts[2])
        self._v = Stage(
            scope, v.element((*shared_head, self._column.size)), self._column, self._key, layouts[3], transposes=True
        )
        self._queries, self._weights = Panels(layouts[0], f.shared), Panels(layouts[1], f.shared + layouts[0].bytes)
        self._buffers, self._buffer_bytes = self._weights.start + layouts[1].bytes, layouts[2].bytes + layouts[3].bytes
        self._scratch = self._buffers + 2 * self._buffer_bytes + f.warp * multiplier.scratch_bytes

        self._height = tile.queries // tile.warps
        self._own_rows = [f.warp * self._height + (f.lane >> 2) + row for row in range(0, self._height, 8)]
        self._row_max = [f.variable(-math.inf) for _ in self._own_rows]
        self._row_sum = [f.variable(0.0) for _ in self._own_rows]
        self._result = multiplier.zeros(f, self._height, tile.width)

    def launch(self) -> Launch:
        f, tile, band = self._f, self._tile, self._scores.band
        tiles = f.size(sizes.ceil_div(extent_of(self._key), tile.keys))
        start, count, limit = self._span(band) if band else (f.size(0), tiles, None)

        def first_key(step: Value) -> Value:
            """From the band's start on, and then round to the tiles before it."""
            return (
                f.select(start + step < tiles, start + step, start + step - tiles) * tile.keys
                if band
                else step * tile.keys
            )

        self._q.fetch(self._first_query, f.size(0))(self._queries)
        with f.when(tiles > 0):
            self._commit(self._fetch(first_key(f.size(0)), limit), self._buffers)
        f.barrier()
        stop = count if band is None or band.always_hides else tiles
        with f.loop(0, stop) as step:
            if band and not band.always_hides:
                # A finite mask hides a key only beside a better one.
                is_hidden = functools.reduce(lambda a, b: a | b, (~(x.value > band.floor) for x in self._row_max))
                with f.when(step == count), f.when(~f.barrier_any(is_hidden)):
                    f.break_()
            current, following = double_buffer(f, self._buffers, self._buffer_bytes, step)
            fetched = self._fetch(first_key(f.minimum(step + 1, stop - 1)), limit)
            self._step(first_key(step), *self._panels(current))
            self._commit(fetched, following)
            f.barrier()
        self._finish()
        return f.launch(self._blocks, tile.shared_bytes(self._multiplier))

    def _span(self, band: Band) -> tuple[Value, Value, Value | None]:
        """The first tile of keys in any query's band, how many there are, and where the values that count end."""
        f, width = self._f, self._tile.keys
        rows = [self._at_query(f.lane + row)[0] for row in range(0, self._tile.queries, WARP)]

        def over_rows(edge: Scalar, pick: Callable[[Value, Value], Value]) -> Value:
            own = functools.reduce(pick, (row.scalar(edge).cast(I32) for row in rows))
            return self._over_lanes(own, pick, (1, 2, 4, 8, 16)).cast(f.index)

        length = over_rows(band.stop, f.maximum)
        stop = f.divide(length + (width - 1), width)[0]
        start = f.minimum(f.divide(over_rows(band.first, f.minimum), width)[0], stop)
        # Beyond a run-time length the memory may hold anything, and even a weight of zero would pass a NaN on.
        return start, stop - start, length if band.always_hides else None

    def _over_lanes(self, x: Value, combine: Callable[[Value, Value], Value], bits: Sequence[int] = (1, 2)) -> Value:
        """By default, over the four lanes that share a row."""
        for bit in bits:
            x = combine(x, self._f.exchange(x, bit))
        return x

    def _at_query(self, row: Value, scope: Scope | None = None) -> tuple[Scope, Value]:
        """The scope of one of the block's rows, and whether that is a query."""
        f, scope, rows = self._f, scope or self._scope.afresh(), self._tile.queries
        position = self._first_query + f.minimum(row, rows - 1).cast(f.index)
        inside = scope.is_inside(self._query, position, rows)
        return scope.at({self._query: scope.clamped(self._query, position, rows)}), inside

    # The main loop

    def _fetch(self, first: Value, limit: Value | None) -> tuple[Commit, Commit]:
        zero = self._f.size(0)
        return self._k.fetch(first, zero), self._v.fetch(zero, first, limit=limit)

    def _panels(self, start: Value) -> tuple[Panels, Panels]:
        return Panels(self._layouts[2], start), Panels(self._layouts[3], start + self._layouts[2].bytes)

    def _commit(self, fetched: tuple[Commit, Commit], start: Value) -> None:
        for commit, panels in zip(fetched, self._panels(start), strict=True):
            commit(panels)

    def _step(self, first: Value, keys: Panels, values: Panels) -> None:
        f, tile, multiplier, own = self._f, self._tile, self._multiplier, self._f.warp * self._height
        places = self._score_places(first)
        products = self._scoring.zeros(f, self._height, tile.keys)
        self._scoring.multiply(f, products, self._queries.from_row(own), keys)
        rows = enumerate(zip(places, self._scoring.values(f, products, self._scratch), strict=True))
        rescales = [self._online_softmax(number, self._row_scores(*row)) for number, row in rows]
        f.warp_barrier()
        for column in range(0, tile.width, _GROUP):
            sums = multiplier.zeros(f, self._height, min(_GROUP, tile.width - column))
            multiplier.multiply(f, sums, self._weights.from_row(own), values.from_row(column))
            for results, added, rescale in zip(
                self._result, multiplier.values(f, sums, self._scratch), rescales, strict=True
            ):
                for result, value in zip(results[column // 4 :], added, strict=False):
                    result.value = f.intrinsic("fma", result.value, rescale, value)

    def _score_places(self, first: Value) -> list[list[tuple[Scope, Value]]]:
        """For each of a thread's rows and pairs of keys: the scope, with its loads started, and which keys exist."""
        f, run, width = self._f, Run(self._key, 2), self._tile.keys
        scope, parts = self._scope.along(run).afresh(), list(scalars.walk([self._scores.element]))
        pairs = [f.divide(first, 2)[0] + ((f.lane & 3) + pair).cast(f.index) for pair in range(0, width // 2, 4)]
        inside = [scope.is_inside(self._key, 2 * at + f.lane_numbers(f.index.vector(2)), width) for at in pairs]
        is_whole = sizes.known_multiple(extent_of(self._key)) % width == 0
        pairs = pairs if is_whole else [f.minimum(at, f.size(extent_of(run.chunk) - 1)) for at in pairs]
        found = []
        for row in self._own_rows:
            on_row = self._at_query(row, scope)[0]
            found.append([(on_row.at({run.chunk: at}), exists) for at, exists in zip(pairs, inside, strict=True)])
            for place, _ in found[-1] if sum(isinstance(part, scalars.Load) for part in parts) == 1 else ():
                place.fetch(parts)
        return found

    def _row_scores(self, places: Sequence[tuple[Scope, Value]], products: Sequence[Value]) -> list[Value]:
        f, scores, found = self._f, self._scores, []
        for number, (place, exists) in enumerate(places):
            place.give(scores.product, f.joined(products[2 * number : 2 * number + 2]) * scores.attention.scale)
            found += lanes_of(f.select(exists, place.scalar(scores.element).splat(2), -math.inf))
        return found

    def _online_softmax(self, number: int, scores: Sequence[Value]) -> Value:
        """Leaves a row's weights in shared memory, and gives what to rescale its earlier ones by."""
        f, row_max, row_sum = self._f, self._row_max[number], self._row_sum[number]
        larger = functools.partial(f.intrinsic, "maxnum")
        largest = self._over_lanes(functools.reduce(larger, scores, row_max.value), larger)
        shift = f.select(largest == -math.inf, 0.0, largest)
        weights = [f.approximate("ex2", (score - shift) * LOG2_E) for score in scores]
        rescale = f.approximate("ex2", (row_max.value - shift) * LOG2_E)
        row_max.value, row_sum.value = largest, sum(weights, row_sum.value * rescale)
        dtype = self._multiplier.left
        for pair in range(0, len(weights), 2):
            both = f.joined(weights[pair : pair + 2])
            both = operations.cast(f, both * (1 / self._shrink) if self._shrink > 1 else both, FLOAT32, dtype)
            byte = (4 * pair + 2 * (f.lane & 3)) * dtype.itemsize
            f.write("shared", both, self._weights.at(self._own_rows[number], byte))
        return rescale

    # The epilogue

    def _finish(self) -> None:
        f, attention, run = self._f, self._scores.attention, Run(self._column, 2)
        scope, chunks = self._scope.along(run).afresh(), self._tile.width // 2
        scope.approximable = approximable_parts(self._stores)
        accumulators = [part for part in parts_of(self._stores) if isinstance(part, Accumulator)]
        for row, row_sum, results in zip(self._own_rows, self._row_sum, self._result, strict=True):
            total = self._over_lanes(row_sum.value, lambda a, b: a + b)
            is_kept = f.size(extent_of(self._key)) != 0
            if attention.zero_nan_rows or attention.zero_masked_rows:
                is_kept = total > 0 if attention.zero_nan_rows else total != 0
            factor, (on_row, is_query) = float(self._shrink) / total, self._at_query(row, scope)
            for pair in range(0, len(results), 2):
                chunk = ((f.lane & 3) + 2 * pair).cast(f.index)
                place = on_row.at({run.chunk: scope.clamped(run.chunk, chunk, chunks)})
                for part in accumulators:
                    place.give(
                        part, f.select(is_kept, f.joined([x.value for x in results[pair : pair + 2]]) * factor, 0.0)
                    )
                place.store_all(self._stores, is_query & scope.is_inside(run.chunk, chunk, chunks))


def covering(extent: sizes.Size) -> int | None:
    """The extent of a tile that covers a head, if that has a bound."""
    most = sizes.bounds(extent)[1]
    return -(-int(most) // SLAB) * SLAB if math.isfinite(most) else None
