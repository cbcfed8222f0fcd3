"""Flash attention. A block takes a tile of queries through the keys in their `Band`, with an online softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.bands import Band
from stoker.loops.kernels import Guard, Launch
from stoker.loops.nests import Store
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Load, Scalar, extent_of
from stoker.targets.cuda.blocks import lanes, program_index
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.operands import GemmOperand
from stoker.targets.cuda.gemm.scheduler import along, block_of
from stoker.targets.cuda.operations import approximable_parts, type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.tiling import power_of_two

LEAST = 16
"""The least extent of a `tl.dot`."""
_MOST_COLUMNS = 256
"""So many of a head's results fit in registers. A wider head is split among blocks, which all compute its scores."""
_MOST_QUERY_BYTES = 1024
"""A query of this size stays in shared memory. A longer one is read again for each tile of keys, a chunk at a time."""
_CHUNK = 64


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"attention {self.queries}x{self.keys} w{self.warps} s{self.stages}"


def _pieces(extent: Size, most: int) -> list[int]:
    """One or two powers of two that cover a head, such as 64 and 16 for 80, or else `most` of it."""
    length = sizes.bounds(extent)[1]
    whole = max(power_of_two(length, most), LEAST)
    rest = max(power_of_two(length - whole // 2, most), LEAST)
    return [whole // 2, rest] if rest < whole // 2 else [whole]


def operand_bytes(arithmetic: Arithmetic) -> int:
    """Of an element on its way into a product."""
    return arithmetic.itemsize if arithmetic.on_tensor_cores else FLOAT32.itemsize


def depth_pieces(depth: Size, arithmetic: Arithmetic) -> list[int]:
    most = _MOST_QUERY_BYTES // operand_bytes(arithmetic)
    return _pieces(depth, most) if sizes.at_most(depth, most) else [_CHUNK]


def column_pieces(columns: Size) -> list[int]:
    return _pieces(columns, _MOST_COLUMNS)


def flash_attention(
    region: Region, scores: Scores, arithmetic: Arithmetic, tile: Tile, setting: Setting, guard: Guard | None
) -> list[Launch]:
    return [FlashKernel(region, scores, arithmetic, tile, setting, guard).launch()]


class FlashKernel:
    def __init__(
        self, region: Region, scores: Scores, arithmetic: Arithmetic, tile: Tile, setting: Setting, guard: Guard | None
    ) -> None:
        self._region, self._scores, self._arithmetic, self._tile = region, scores, arithmetic, tile
        self._writer = setting.writer("attention", guard)
        self._writer.use("stoker.targets.cuda.device.attention", "online_softmax")
        arithmetic.declare(self._writer)
        self._q, self._k, self._v = region.operands
        self._batch, self._head, self._query, self._key = scores.axes
        self._term, self._column = sizes.new_axis(self._q.shape[3]), sizes.new_axis(region.shape[3])
        self._depths, self._widths = depth_pieces(self._q.shape[3], arithmetic), column_pieces(region.shape[3])
        self._holds_queries = sizes.at_most(self._q.shape[3], sum(self._depths))
        self._queries: list[str] = []
        self._first_column: str | None = None

    def launch(self) -> Launch:
        tile, scope, (images, heads, queries, columns) = self._tile, self._writer.body, self._region.shape
        groups, is_banded = sizes.ceil_div(queries, tile.queries), self._scores.band is not None
        counts = [images, groups, heads] if is_banded else [images, heads, groups]
        if not sizes.at_most(columns, sum(self._widths)):
            counts.append(sizes.ceil_div(columns, sum(self._widths)))
        batch, head, group, *part = program_index(scope, counts)
        if is_banded:
            # Under a causal mask the last queries take longest, so those of all heads start first.
            head, group = group, scope.block.value(f"{scope.size(groups - 1)} - {head}")
        if part:
            self._first_column = scope.block.value(f"{part[0]} * {sum(self._widths)}")
        scope = along(along(scope, self._batch, batch, 1), self._head, head, 1)
        rows = f"{group} * {tile.queries} + {lanes(scope, tile.queries, 0, 2)}"
        scope = along(scope, self._query, rows, tile.queries)
        self._writer.wait()
        if self._holds_queries:
            self._queries = self._query_blocks(scope, None)
        scope.block.line(f"row_max = tl.full(({tile.queries},), -float('inf'), tl.float32)")
        scope.block.line(f"row_sum = tl.zeros(({tile.queries},), tl.float32)")
        for number, width in enumerate(self._widths):
            scope.block.line(f"result{number} = {self._arithmetic.zeros(tile.queries, width)}")
        if self._scores.band:
            self._visit_band(scope, self._scores.band)
        else:
            self._visit_all(scope)
        self._finish(scope)
        return self._writer.launch((sizes.product(counts),), warps=tile.warps, stages=tile.stages)

    # The main loops

    def _visit_all(self, scope: Scope) -> None:
        keys, width, score = extent_of(self._key), self._tile.keys, self._scores.element
        is_plain = self._is_plain(score)
        # Where the number of keys is known, only a last, narrower step needs a mask.
        looped = keys - keys % width if isinstance(keys, int) else keys
        if looped != 0:
            loop = scope.nested(f"for first in range(0, {scope.size(looped)}, {width}):")
            self._step(loop, "first", width, 1 if isinstance(keys, int) else width, score, is_plain)
        if isinstance(rest := keys - looped, int) and rest:
            width = max(power_of_two(rest, width), LEAST)
            self._step(scope, str(looped), width, 1 if width == rest else None, score, is_plain)

    def _visit_band(self, scope: Scope, band: Band) -> None:
        """First the tiles that lie inside every row's band, then those that its edges cross, and rarely the others."""
        width, value, score = self._tile.keys, scope.block.value, self._scores.element
        length = self._over_rows(scope, band.stop, "max")
        stop = value(f"({length} + {width - 1}) // {width}")
        start = value(f"tl.minimum({self._over_rows(scope, band.first, 'min')} // {width}, {stop})")
        inner_start = value(
            f"tl.minimum(({self._over_rows(scope, band.first, 'max')} + {width - 1}) // {width}, {stop})"
        )
        inner_stop = value(f"tl.maximum({self._over_rows(scope, band.stop, 'min')} // {width}, {inner_start})")

        loop = scope.nested(f"for first in range({inner_start} * {width}, {inner_stop} * {width}, {width}):")
        self._step(loop, f"tl.multiple_of(first, {width})", width, 1, band.inside, self._is_plain(band.inside))
        if self._is_plain(band.inside):
            scope.block.line(f"row_max *= {self._scores.attention.scale!r}")

        loop, first = self._around(scope, start, inner_start, inner_stop, stop)
        is_wanted: Size = 1
        if band.always_hides and any(isinstance(part, Load) for part in scalars.walk([band.stop])):
            # Beyond a run-time length the memory may hold anything, and even a weight of zero would pass a NaN on.
            loop.bind(limit := Symbol("length"), length, in_range=True)
            is_wanted = sizes.less(self._key.size, limit.size)
        self._step(loop, first, width, width, score, is_plain=False, is_wanted=is_wanted)

        if not band.always_hides:
            is_hidden = scope.mask([self._query], Term(f"~(row_max[:, None] > {band.floor!r})"))
            is_needed = value(f"tl.max(tl.where({is_hidden}, 1, 0)) > 0")
            tiles = scope.size(sizes.ceil_div(extent_of(self._key), width))
            ends = (value(f"tl.where({is_needed}, {end}, {own})") for end, own in (("0", start), (tiles, stop)))
            loop, first = self._around(scope, next(ends), start, stop, next(ends), ", num_stages=1")
            self._step(loop, first, width, width, score, is_plain=False)

    def _over_rows(self, scope: Scope, edge: Scalar, op: str) -> str:
        """The "min" or "max" of an edge of the band, over the tile's queries."""
        term = scope.emit(f"{{}}.to({scope.parameters.index_type})", scope.scalar(edge))
        if self._query not in term.axes:
            return str(term)
        if inside := scope.mask([self._query]):
            term = scope.emit("tl.where({}, {}, {})", inside, term, scope.size(extent_of(self._key) * (op == "min")))
        return scope.block.value(f"tl.{op}({term})")

    def _around(self, scope: Scope, start: str, gap: str, resume: str, stop: str, more: str = "") -> tuple[Scope, str]:
        """A loop over the tiles from `start` to `gap` and from `resume` to `stop`, and each one's first key."""
        loop = scope.nested(f"for number in tl.range({start}, {stop} - {resume} + {gap}{more}):")
        return loop, loop.block.value(f"(number + tl.where(number < {gap}, 0, {resume} - {gap})) * {self._tile.keys}")

    def _is_plain(self, score: Scalar) -> bool:
        """Whether the scale can wait until the exponential. `row_max` is then not scaled either."""
        return score is self._scores.product and self._scores.attention.scale > 0

    def _step(
        self, scope: Scope, first: str, width: int, step: int | None, score: Scalar, is_plain: bool, is_wanted: Size = 1
    ) -> None:
        arithmetic, block = self._arithmetic, scope.block
        down = along(scope, self._key, f"{first} + {lanes(scope, width, 0, 2)}", step)
        across = along(scope, self._key, f"{first} + {lanes(scope, width, 1, 2)}", step)
        keys = self._key_blocks(down, self._k, self._term, self._depths, None, width) if self._holds_queries else []
        values = self._key_blocks(down, self._v, self._column, self._widths, self._first_column, width, is_wanted)
        scores = arithmetic.zeros(self._tile.queries, width)
        if self._holds_queries:
            scores = block.value(self._products(self._queries, keys, scores))
        else:
            scores = block.variable(scores)
            loop = down.nested(f"for term in range(0, {scope.size(extent_of(self._term))}, {_CHUNK}):")
            keys = self._key_blocks(loop, self._k, self._term, self._depths, "term", width)
            loop.block.line(f"{scores} = {self._products(self._query_blocks(loop, 'term'), keys, scores)}")
        self._weigh(across, scores, score, is_plain)
        weights = arithmetic.prepared(
            f"weights.to({type_name(self._v.dtype)})" if arithmetic.on_tensor_cores else "weights"
        )
        weights = block.variable(weights) if arithmetic.splits else weights
        for number, v in enumerate(map(arithmetic.prepared, values)):
            block.line(f"result{number} = {arithmetic.multiply_add(weights, v, f'result{number} * rescale')}")

    def _weigh(self, across: Scope, scores: str, score: Scalar, is_plain: bool) -> None:
        """From a tile's products to its `weights`, and to what the earlier results need to `rescale` by."""
        block, scale = across.block, self._scores.attention.scale
        if not is_plain:
            across.give(self._scores.product, Term(block.value(f"{scores} * {scale!r}"), frozenset(self._scores.axes)))
            scores = block.value(f"tl.broadcast({across.scalar(score)}, {scores})[0]")
        if inside := across.mask([self._key]):
            scores = block.value(f"tl.where({inside}, {scores}, -float('inf'))")
        factor = math.log2(math.e) * (scale if is_plain else 1)
        factors = f"{factor!r}, {2.0 ** round(math.log2(factor)) if is_plain else 0.0!r}"
        block.line(f"weights, rescale, row_max, row_sum = online_softmax({scores}, row_max, row_sum, {factors})")

    def _products(self, queries: Sequence[str], keys: Sequence[str], total: str) -> str:
        for q, k in zip(queries, keys, strict=True):
            total = self._arithmetic.multiply_add(q, self._arithmetic.prepared(f"tl.trans({k})"), total)
        return total

    def _finish(self, scope: Scope) -> None:
        attention, keys, block = self._scores.attention, extent_of(self._key), scope.block
        results = [f"result{number}" for number in range(len(self._widths))]
        if attention.zero_nan_rows or attention.zero_masked_rows:
            is_kept = block.variable("row_sum > 0" if attention.zero_nan_rows else "~(row_sum == 0)")
            results = [f"tl.where({is_kept}[:, None], {result}, 0.0)" for result in results]
            block.line(f"row_sum = tl.where({is_kept}, row_sum, 1.0)")
        elif not sizes.at_most(1, keys):
            block.line(f"row_sum += {scope.size(sizes.equal(keys, 0))}")
        stores = self._region.epilogue([axis.size for axis in (self._batch, self._head, self._query, self._column)])
        for result, piece in zip(
            results, self._split(scope, self._column, self._widths, self._first_column), strict=True
        ):
            result = block.value(self._stored(f"{result} * (1.0 / row_sum)[:, None]"))
            piece.approximable, piece.accumulator = (
                approximable_parts(stores),
                Term(result, frozenset({self._query, self._column})),
            )
            self._store(piece, stores)

    def _store(self, scope: Scope, stores: Sequence[Store]) -> None:
        scope.store_all(stores)

    def _stored(self, result: str) -> str:
        return result

    # Loading

    def _lanes(self, scope: Scope, length: int, dimension: int) -> str:
        return lanes(scope, length, dimension, 2)

    def _split(self, scope: Scope, axis: Symbol, widths: Sequence[int], first: str | None) -> list[Scope]:
        """A scope for each piece of a head. Where `first` is given, it is a multiple of the one piece's width."""
        found = []
        for number, width in enumerate(widths):
            start, positions = sum(widths[:number]), self._lanes(scope, width, 1)
            step = width if first else 1 if sizes.at_most(start + width, extent_of(axis)) else None
            found.append(along(scope, axis, f"{first or start} + {positions}", step))
        return found

    def _blocks(
        self, scope: Scope, element: Scalar, axis: Symbol, widths: Sequence[int], first: str | None, rows: int
    ) -> list[str]:
        pieces = zip(self._split(scope, axis, widths, first), widths, strict=True)
        blocks = (block_of(piece, GemmOperand(element, axis), rows, width) for piece, width in pieces)
        return list(blocks)

    def _query_blocks(self, scope: Scope, first: str | None) -> list[str]:
        element = self._q.element([axis.size for axis in (self._batch, self._head, self._query, self._term)])
        blocks = self._blocks(scope, element, self._term, self._depths, first, self._tile.queries)
        return [scope.block.value(self._arithmetic.prepared(block)) for block in blocks]

    def _key_blocks(
        self,
        scope: Scope,
        x: Operand,
        axis: Symbol,
        widths: Sequence[int],
        first: str | None,
        rows: int,
        is_wanted: Size = 1,
    ) -> list[str]:
        index = self._batch.size, self._head.size // self._scores.group, self._key.size, axis.size
        return self._blocks(scope, x.element(index, is_wanted), axis, widths, first, rows)
