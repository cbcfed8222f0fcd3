"""The macrokernel: the loops over the tiles of a GEMM whose B is packed into panels, and its epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.sizes import Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import THREADS
from stoker.loops.nests import Store, parts_of
from stoker.loops.scalars import Load, lookups_in
from stoker.native import I64, PTR, Function, Value
from stoker.targets.cpu.epilogue import Columns, Stores, first_lanes, pieces
from stoker.targets.cpu.gemm import microkernel
from stoker.targets.cpu.gemm.arithmetic import WORD
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import CACHE_LINE, address

Span = tuple[Value, Value]

# A right operand of up to this size stays in a core's own cache while the rows pass by.
RESIDENT_BYTES = 160 << 10
K_BLOCK_BYTES = 96 << 10
"""Of a panel. The next block arrives meanwhile, and the left operand streams through the same cache."""
_SHORT_DEPTH, _SHORTEST_PREFETCHED_DEPTH = 128, 32
_WORDS_PER_LISTED_LINE = 12
"""In a longer sum, going round the list costs more than the stall that it saves."""
_FILL_BUFFERS = 12
"""The misses that a core can have open. A further prefetch stalls it until one is served."""


@dataclass(frozen=True)
class PackedGemm:
    """`stores(row, column)` gets the sum, over the taps and their `words`, of the row's words times the column's.

    Offsets and strides are in elements, and may use axes that the caller binds. The right operand is packed as
    `[panels][taps][words][tile.width]`. `adjust(scope, row, column, start, sums)` may correct the sums from that
    column on, which lie `start` columns into the tile; it needs a known number of columns.
    """

    tile: Tile
    m: Size
    n: Size
    words: Size
    a: Buffer
    a_offset: Callable[[Size], Size]
    b: Buffer
    b_offset: Size
    stores: Callable[[Size, Size], Stores]
    taps: tuple[tuple[int, Size], ...] = ()
    adjust: Callable[[Scope, Size, Value, int, Value], Value] | None = None

    @property
    def k_words(self) -> Size:
        return self.words * math.prod(count for count, _ in self.taps)

    @property
    def panel_bytes(self) -> Size:
        return self.k_words * self.tile.step_bytes

    @property
    def tiles(self) -> Size:
        return self.tile.count(self.m)

    @property
    def panels(self) -> Size:
        return self.tile.panels(self.n)


def multiply(
    scope: Scope, gemm: PackedGemm, tiles: Span | None = None, panels: Span | None = None, prefetch_lines: int = 0
) -> None:
    """Computes some tiles of some panels, or all. With `prefetch_lines`, each panel fetches the next as it goes."""
    f, tile, scope = scope.f, gemm.tile, scope.at({})
    first_tile, stop_tile = tiles or (f.value(0), scope.size(gemm.tiles))
    right, panel_bytes = address(scope, gemm.b, gemm.b_offset), scope.size(gemm.panel_bytes)
    pace = tile.unroll * tile.step_bytes // f.maximum(stop_tile - first_tile, 1)
    writer = TileWriter(scope, gemm)
    with f.loop(*(panels or (0, scope.size(gemm.panels)))) as panel:
        words = right + panel * panel_bytes
        prefetch = (
            microkernel.Prefetch(f.variable(words + panel_bytes), pace, prefetch_lines) if prefetch_lines else None
        )
        with f.loop(first_tile, stop_tile) as number:
            writer.write(number, panel * tile.width, words, prefetch)


def multiply_in_blocks(scope: Scope, gemm: PackedGemm, tiles: Span, panel: Value, most_tiles: int) -> None:
    """One panel that is too long for the cache, by blocks of K. Each sum still takes its terms in the same order."""
    f, tile, scope = scope.f, gemm.tile, scope.at({})
    words = address(scope, gemm.b, gemm.b_offset) + panel * scope.size(gemm.panel_bytes)
    depth, count = scope.size(gemm.words), K_BLOCK_BYTES // tile.step_bytes // tile.unroll * tile.unroll
    each = tile.rows * tile.step_bytes
    sums = f.stack(tile.arithmetic.word, most_tiles * tile.rows * tile.width, align=CACHE_LINE)
    f.zero(sums, (tiles[1] - tiles[0]) * each)
    pace, writer = tile.unroll * tile.step_bytes // f.maximum(tiles[1] - tiles[0], 1), TileWriter(scope, gemm)
    with f.loop(0, depth, count) as first:
        stop = f.minimum(first + count, depth)
        ahead = f.variable(words + stop * tile.step_bytes)
        prefetch = microkernel.Prefetch(ahead, pace, microkernel.prefetch_lines(tile, most_tiles))
        with f.loop(*tiles) as number:
            own = sums + (number - tiles[0]) * each
            writer.write_block(number, panel * tile.width, words, (first, stop), own, prefetch)


class TileWriter:
    """Writes the code for one tile: a branch for each height, and the epilogue."""

    def __init__(self, scope: Scope, gemm: PackedGemm) -> None:
        self._scope, self._gemm, self._row = scope, gemm, sizes.new_axis(gemm.m, "row")
        self._offset = gemm.a_offset(self._row.size)
        self._columns = Columns(gemm.n, lambda column: gemm.stores(self._row.size, column))
        self._item, tile = gemm.a.dtype.itemsize, gemm.tile
        taps = [(count, scope.size(stride * self._item)) for count, stride in gemm.taps]
        self._depth = microkernel.Depth(scope.size(gemm.words), taps)
        self._short, self._taller = (scope.size(part) for part in sizes.divide(gemm.m, gemm.tiles))
        self._sums = scope.f.stack(tile.arithmetic.word, max(tile.rows, tile.gemv_panels) * tile.width, align=64)

    def write(self, number: Value, column: Value, words: Value, prefetch: microkernel.Prefetch | None) -> None:
        f, gemm, tile = self._scope.f, self._gemm, self._gemm.tile
        if tile.paired:
            first, heights = number * tile.rows, [tile.rows]
            height = f.minimum(self._scope.at({}).size(gemm.m) - first, tile.rows)
        else:
            first, heights = number * self._short + f.minimum(number, self._taller), tile.heights(gemm.m)
            height = self._short + (number < self._taller).cast(self._short.type)
        listed = self._prefetch_for_epilogue(first, column)
        for rows, least in _by_height(f, height, heights, isinstance(gemm.m, int) and not tile.paired):
            starts = self._starts(first, height, rows, least)
            if rows != heights[0] or not self._is_short:
                microkernel.accumulate_aside(
                    self._scope.writer,
                    tile,
                    starts,
                    [words],
                    self._depth,
                    prefetch,
                    self._sums,
                    is_usual=rows in heights[:2],
                    spacing=self._spacing(least if rows in heights[:2] else 1),
                    table=listed.table if listed else None,
                )
                continue
            sums = microkernel.accumulate(f, tile, starts, [words], self._depth, prefetch, listed=listed)
            remaining = self._scope.at({}).size(gemm.n) - column
            with f.when((height == rows) & (remaining >= tile.width)):
                for at, line in enumerate(sums):
                    for vector, total in enumerate(line):
                        self._finish(first + at, column, vector * tile.lanes, total)
                f.continue_()
            self._set_aside(sums)
        self._finish_from_memory(self._sums, first, height, column)

    def write_block(
        self, number: Value, column: Value, words: Value, terms: Span, sums: Value, prefetch: microkernel.Prefetch
    ) -> None:
        """Adds some of the terms to a tile's `sums`, and does the epilogue after the last."""
        f, gemm, tile = self._scope.f, self._gemm, self._gemm.tile
        first = number * self._short + f.minimum(number, self._taller)
        height = self._short + (number < self._taller).cast(self._short.type)
        panel, depth = words + terms[0] * tile.step_bytes, microkernel.Depth(terms[1] - terms[0])
        with f.when(terms[1] == self._depth.words):
            self._prefetch_for_epilogue(first, column, may_list=False)
        for rows, least in _by_height(f, height, heights := tile.heights(gemm.m), isinstance(gemm.m, int)):
            starts = [start + terms[0] * WORD for start in self._starts(first, height, rows, least)]
            microkernel.accumulate_aside(
                self._scope.writer,
                tile,
                starts,
                [panel],
                depth,
                prefetch,
                sums,
                is_usual=rows in heights[:2],
                spacing=self._spacing(least if rows in heights[:2] else 1),
                adds=True,
            )
        with f.when(terms[1] == self._depth.words):
            self._finish_from_memory(sums, first, height, column)

    def write_gemv(self, first_panel: Value) -> None:
        """One row at a time against several panels, each of which the processor prefetches as a stream of its own."""
        f, gemm, tile, scope = self._scope.f, self._gemm, self._gemm.tile, self._scope.at({})
        count, right = scope.size(gemm.panels), address(scope, gemm.b, gemm.b_offset)
        numbers = (f.minimum(first_panel + at, count - 1) for at in range(tile.gemv_panels))
        panels = [right + number * scope.size(gemm.panel_bytes) for number in numbers]
        with f.loop(0, scope.size(gemm.m)) as row:
            start = self._start(f.value(0)) + row * microkernel.PAIRED_RUN * WORD if tile.paired else self._start(row)
            microkernel.accumulate_aside(scope.writer, tile, [start], panels, self._depth, None, self._sums)
            with f.loop(0, f.minimum(count - first_panel, tile.gemv_panels)) as at:
                sums = self._sums + at * tile.step_bytes
                self._finish_from_memory(sums, row, f.value(1), (first_panel + at) * tile.width)

    def write_sums(self, sums: Sequence[Sequence[Value]], first: Value, height: Value, column: Value) -> None:
        """The epilogue for the first rows of a tile, whose sums the caller has computed."""
        self._set_aside(sums)
        self._finish_from_memory(self._sums, first, height, column)

    def _prefetch_for_epilogue(
        self, first: Value, column: Value, *, may_list: bool = True
    ) -> microkernel.PrefetchList | None:
        """Starts to fetch the tile's part of any residual and of the result, whose rows lie far apart.

        Where those are too many lines to fetch at once, it gives a list of them for the microkernel.
        """
        f, gemm, tile = self._scope.f, self._gemm, self._gemm.tile
        places = list(self._epilogue_places(first, column))
        lines = [[(at, line) for at in range(tile.rows) for line in range(0, size, CACHE_LINE)] for *_, size in places]
        has_registers = tile.lanes == 16 and tile.rows <= microkernel.MOST_FREE_ROWS and not tile.paired
        total = sum(map(len, lines))
        is_short = not gemm.taps and sizes.at_most(gemm.words, total * _WORDS_PER_LISTED_LINE)
        count = min(len(places), 2) if may_list and has_registers and is_short and total > _FILL_BUFFERS else 0
        for (start, stride, _), own in zip(places[count:], lines[count:], strict=True):
            for at, line in own:
                f.prefetch(start + (stride * at + line))
        if not count:
            return None
        table, half = f.stack(PTR, microkernel.LISTED_LINES, align=CACHE_LINE), microkernel.LISTED_LINES // 2
        for part, number in enumerate((0, count - 1)):
            (start, stride, _), own = places[number], (lines[number] + lines[number][-1:] * half)[:half]
            rows, offsets = (f.vector(each, I64) for each in zip(*own, strict=True))
            f.store(start + (rows * stride + offsets), table.at(part * half, PTR))
        steps = max(int(min(sizes.bounds(gemm.words)[1], _SHORT_DEPTH * 2)) // tile.unroll, 1)
        return microkernel.PrefetchList(table, 1 << (math.ceil(count * half / steps) - 1).bit_length())

    def _epilogue_places(self, first: Value, column: Value) -> Iterator[tuple[Value, Value, int]]:
        """For each tensor worth prefetching: the tile's address, its rows' stride and their length, in bytes."""
        gemm, tile, across = self._gemm, self._gemm.tile, sizes.new_axis(self._gemm.n)
        if not sizes.at_most(_SHORTEST_PREFETCHED_DEPTH, gemm.k_words) or sizes.at_most(gemm.m, 2 * tile.rows):
            return
        stores = gemm.stores(self._row.size, across.size)
        accesses: list[Store | Load] = [*(part for part in parts_of(stores) if isinstance(part, Load)), *stores]
        for buffer, offset in dict.fromkeys((each.buffer, each.offset) for each in accesses):
            is_private = THREADS in sizes.symbols_of(buffer.shape)
            is_plain = not lookups_in([offset]) and sizes.stride_along(offset, across) == 1
            if not is_private and is_plain and (stride := sizes.stride_along(offset, self._row)) not in (None, 0):
                scope, item = self._scope.at({self._row: first, across: column}), buffer.dtype.itemsize
                yield address(scope, buffer, offset), scope.size(stride * item), tile.width * item

    def _set_aside(self, sums: Sequence[Sequence[Value]]) -> None:
        microkernel.set_aside(self._scope.f, sums, self._sums)

    @property
    def _is_short(self) -> bool:
        """Whether the sums take so little time that whole tiles should be finished straight from their registers."""
        gemm = self._gemm
        is_large = not sizes.at_most(gemm.m, 2 * gemm.tile.rows - 1) and sizes.at_most(gemm.tile.width, gemm.n)
        return is_large and sizes.at_most(gemm.k_words, _SHORT_DEPTH)

    def _spacing(self, rows: int) -> tuple[int, int]:
        """With an address for each row, LLVM's code for Arm spills. On x86 that is as fast, and serves more layers."""
        stride = sizes.stride_along(self._offset, self._row)
        is_wanted = self._scope.writer.machine.architecture == "aarch64" and rows > 1
        return (rows, stride * self._item) if is_wanted and isinstance(stride, int) else (1, 0)

    def _start(self, position: Value) -> Value:
        return microkernel.opaque(
            self._scope.f, address(self._scope.at({self._row: position}), self._gemm.a, self._offset)
        )

    def _starts(self, first: Value, height: Value, rows: int, least: int) -> list[Value]:
        """The addresses of a tile's rows, which are at least `least`. Those beyond `height` repeat the last."""
        f, starts, stride = self._scope.f, [self._start(first)], sizes.stride_along(self._offset, self._row)
        for at in range(1, rows):
            if self._gemm.tile.paired:
                starts.append(starts[0] + at * microkernel.PAIRED_RUN * WORD)
            elif at < least and stride is not None:
                starts.append(starts[0] + self._scope.at({}).size(at * stride * self._item))
            else:
                starts.append(self._start(first + (at if at < least else f.minimum(at, height - 1))))
        return starts

    def _finish(self, row: Value, column: Value, start: Value | int, total: Value, mask: Value | None = None) -> None:
        """The epilogue for a vector that lies `start` columns into the tile."""
        line, adjust = self._scope.at({self._row: row}), self._gemm.adjust
        if adjust is not None:
            assert isinstance(start, int)
            total = adjust(line, self._row.size, column + start, start, total)
        self._columns.store(line, column + start, total, mask)

    def _finish_from_memory(self, sums: Value, first: Value, height: Value, column: Value) -> None:
        """A loop over the rows, so that the code is written once for all heights."""
        f, columns, tile = self._scope.f, self._gemm.n, self._gemm.tile
        word = tile.arithmetic.word

        def finish(at: Value, start: Value | int, width: int, mask: Value | None = None) -> None:
            total = f.load(word.vector(width), sums.at(at * tile.width + start, word))
            self._finish(first + at, column, start, total, mask)

        # Two vectors at once interleave their instructions, which hides the latency of a long activation function.
        widest = tile.lanes * (2 if tile.vectors % 2 == 0 else 1)

        def finish_known(count: int) -> None:
            with f.loop(0, height) as at:
                for start, width in pieces(count, widest):
                    finish(at, start, width)

        if sizes.known_multiple(columns) % tile.width == 0:
            finish_known(tile.width)
        elif isinstance(columns, int) and columns < tile.width:
            finish_known(columns)
        else:
            remaining = self._scope.at({}).size(columns) - column
            with f.when(remaining >= tile.width):
                finish_known(tile.width)
            with f.otherwise():
                if isinstance(columns, int):
                    finish_known(columns % tile.width)
                else:
                    with f.loop(0, height) as at, f.loop(0, remaining, tile.lanes) as start:
                        finish(at, start, tile.lanes, first_lanes(f, remaining - start, tile.lanes))


def _by_height(f: Function, height: Value, heights: Sequence[int], exact: bool) -> Iterator[tuple[int, int]]:
    """Opens a branch for each height of tile, and gives that with the least number of rows that take the branch."""
    tallest, *others = heights
    if not others:
        yield tallest, tallest if exact else 1
        return
    with f.when(height > others[0]):
        yield tallest, others[0] + 1
    with f.otherwise():
        yield from _by_height(f, height, others, exact)
