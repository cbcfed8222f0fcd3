"""MatMuls in float32 whose weights stay encoded, or in 16 bits.

A GEMV decodes them in registers, and a GEMM a panel at a time into scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.contraction import Contraction
from stoker.loops.decoding import PackedWeights
from stoker.loops.kernels import Candidate, Launch
from stoker.loops.nests import count_of
from stoker.loops.regions import Decoding
from stoker.loops.scalars import Load, Scalar, Substitution, extent_of
from stoker.native import F32, Value
from stoker.targets.cpu.gemm.arithmetic import FLOATS, WORD
from stoker.targets.cpu.gemm.direct import rows_of
from stoker.targets.cpu.gemm.macrokernel import PackedGemm, TileWriter
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.gemm.packing import Panels
from stoker.targets.cpu.gemm.search import likely_tiles
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import CACHE_LINE, Setting, address, each_step, grain, scratch, thread_axis, unravel
from stoker.targets.cpu.staging import Stage

GEMV_VECTORS = 4  # Their sums, words and scales fill AVX2's registers.
GEMV_ROWS = 2  # The GEMV decodes for each row anew.
_BLOCK_ROWS = 256
_DECODING_CYCLES = 2
"""For each vector."""
_PREFETCHED_BYTES = 2048
"""The processor's own prefetcher stops at the end of each page."""


class WeightVectors:
    """Packed weights as vectors of columns, in the microkernel's order of columns, at a word of K and a place in it."""

    def __init__(self, contraction: Contraction, decoding: Decoding, setting: Setting) -> None:
        self.right, self.lanes, n = Panels.of(contraction), setting.machine.lanes, decoding.axes[-1]
        self.depth = setting.hint(self.right.depth)
        *self._outer, _, column = self.right.index(tuple(axis.size for axis in contraction.batch), (), 0, n.size)
        in_order = replace(decoding, value=Substitution({n: column}).scalar(decoding.value), packed={})
        self.packed = packed = PackedWeights(in_order, GEMV_VECTORS * self.lanes)
        vectors = sizes.round_up(self.right.columns, packed.width) // self.lanes
        extents = sizes.ceil_div(self.depth, packed.per_word), packed.per_word, vectors, self.lanes
        self._word, self.place, self._vector, self._lane = map(sizes.new_axis, extents)

    @property
    def index(self) -> tuple[Size, ...]:
        k = self._word.size * self.packed.per_word + self.place.size
        return *self._outer, k, self._vector.size * self.lanes + self._lane.size

    def floats(self, part: Scalar) -> Scalar:
        return scalars.convert(self.packed.at(part, self.index), FLOAT32)

    def scopes(self, scope: Scope, word: Value, first: Value, count: int) -> list[Scope]:
        """For `count` vectors from the `first`, which is a multiple of that. Any beyond the last panel repeat."""
        f, is_whole = scope.f, GEMV_VECTORS % count == 0
        last = scope.size(extent_of(self._vector) - 1)
        numbers = (first + at if is_whole else f.minimum(first + at, last) for at in range(count))
        axes = ({self._word: word, self._vector: number, self._lane: f.value(0)} for number in numbers)
        return [scope.at(each, along=self._lane, lanes=self.lanes) for each in axes]

    def prefetch(self, scopes: Sequence[Scope], part: Scalar) -> None:
        """Asks for what lies ahead of the largest constant that the part reads."""
        loads = [x for x in scalars.walk([part]) if isinstance(x, Load) and self.place not in x.symbols]
        for load in sorted(loads, key=lambda load: sizes.bounds(load.buffer.nbytes)[1])[-1:]:
            for scope in scopes[:: max(CACHE_LINE // (self.lanes * load.buffer.dtype.itemsize), 1)]:
                scope.f.prefetch(address(scope, load.buffer, load.offset) + _PREFETCHED_BYTES)


def decoding_candidates(contraction: Contraction, weights: WeightVectors, setting: Setting) -> Iterator[Candidate]:
    kernels = _Kernels(contraction, weights, setting)
    is_gemv = sizes.less_equal(kernels.terms.rows, GEMV_ROWS)
    tiles = likely_tiles(FLOATS, weights.right, kernels.terms.rows, setting) if is_gemv != 1 else []
    for tile in tiles[: 1 if setting.hint(kernels.terms.rows) <= GEMV_ROWS else None]:
        yield kernels.candidate(tile, is_gemv)
    # It needs no scratch memory, so any limit on the workspace leaves it.
    gemv = kernels.candidate(None, 1)
    yield gemv if is_gemv == 1 else replace(gemv, cost=math.inf)


class _Kernels:
    def __init__(self, contraction: Contraction, weights: WeightVectors, setting: Setting) -> None:
        self._setting, self._stage, self._weights = setting, Stage(setting), weights
        self._lanes, self._depth, self._thread = weights.lanes, weights.depth, thread_axis()
        self.terms = rows_of(contraction, self._stage, FLOATS, ())

    def candidate(self, tile: Tile | None, is_gemv: Size) -> Candidate:
        setting, gemm = self._setting, self._gemm(tile or Tile(FLOATS, self._lanes, 1, GEMV_VECTORS))
        m, n = setting.hint(gemm.m), setting.hint(gemm.n)
        decoding = _DECODING_CYCLES * self._depth * n / self._lanes
        cycles = decoding * m
        if tile and m > GEMV_ROWS:
            cycles = tile.cycles(m, n, self._depth) + decoding * math.ceil(m / _BLOCK_ROWS)

        def launches() -> list[Launch]:
            gemv = [self._gemv(is_gemv)] if is_gemv != 0 else []
            return [*self._stage.launches(), *gemv, *([self._tiled(gemm, 1 - is_gemv)] if tile else [])]

        seconds = setting.seconds(cycles * setting.hint(count_of(self.terms.batch)))
        workspace = self._stage.workspace + (gemm.b.nbytes if tile else 0)
        return Candidate(f"gemm {tile} decoding" if tile else "gemv decoding", launches, seconds, workspace=workspace)

    def _gemm(self, tile: Tile) -> PackedGemm:
        terms, panel = self.terms, scratch(self._thread, self._depth * tile.width, "decoded panel")
        left, right = (terms.left, terms.left_offset), (panel.buffer, panel.offset)
        return PackedGemm(tile, terms.rows, self._weights.right.columns, terms.words, *left, *right, terms.stores)

    def _each_term(
        self,
        scopes: Callable[[Value], list[Scope]],
        element: Scalar,
        span: tuple[Value, int],
        use: Callable[[Value, list[Value]], None],
    ) -> None:
        """Gives `use` the number and the vectors of each term in a span, which is a first word and a count of terms."""
        (first, count), weights, per_word = span, self._weights, self._weights.packed.per_word

        def take(word: Value, places: int) -> None:
            vectors = scopes(word)
            weights.prefetch(vectors, element)
            for vector in vectors:
                vector.hoist([element], {weights.place})
            for place in range(places):
                use(
                    word * per_word + place,
                    [x.at({weights.place: place}).value(element).splat(self._lanes) for x in vectors],
                )

        with scopes(first)[0].f.loop(first, first + count // per_word) as word:
            take(word, per_word)
        if count % per_word:
            take(first + count // per_word, count % per_word)

    def _row_times(self, scope: Scope, row: Value, first_vector: Value) -> list[Value]:
        """A block's products are summed before they are scaled."""
        f, weights, packed, vector = scope.f, self._weights, self._weights.packed, F32.vector(self._lanes)
        unscaled, scale = weights.floats(packed.unscaled), weights.floats(packed.scale)
        totals = [f.variable(0, vector) for _ in range(GEMV_VECTORS)]

        def scopes(word: Value) -> list[Scope]:
            return weights.scopes(scope, word, first_vector, GEMV_VECTORS)

        def add_block(number: Value, length: int) -> None:
            first, sums = number * (packed.block // packed.per_word), [f.variable(0, vector) for _ in totals]

            def add(k: Value, vectors: list[Value]) -> None:
                x = f.load(F32, row + k * WORD).splat(self._lanes)
                for part, weight in zip(sums, vectors, strict=True):
                    part.value = f.fma(x, weight, part.value)

            self._each_term(scopes, unscaled, (first, length), add)
            for total, part, at in zip(totals, sums, scopes(first), strict=True):
                total.value = f.fma(part.value, at.at({weights.place: 0}).value(scale).splat(self._lanes), total.value)

        blocks, rest = divmod(self._depth, packed.block)
        with f.loop(0, blocks) as number:
            add_block(number, packed.block)
        if rest:
            add_block(f.value(blocks), rest)
        return [total.value for total in totals]

    def _gemv(self, is_wanted: Size) -> Launch:
        writer = KernelWriter(self._setting.machine, "gemv_decoding")
        gemm = self._gemm(Tile(FLOATS, self._lanes, 1, GEMV_VECTORS))
        panel, row = sizes.new_axis(gemm.panels, "panel"), sizes.new_axis(gemm.m, "row")
        axes, per_task = (*self.terms.batch, panel, row), grain(self._depth * GEMV_VECTORS * _DECODING_CYCLES)
        with each_step(Scope(writer), count_of(axes), per_task) as step:
            scope = unravel(Scope(writer), step, axes)
            start, number = address(scope, gemm.a, gemm.a_offset(row.size)), scope.size(panel.size)
            sums = self._row_times(scope, start, number * GEMV_VECTORS)
            TileWriter(scope, gemm).write_sums([sums], scope.size(row.size), scope.f.value(1), number * gemm.tile.width)
        return writer.launch(sizes.ceil_div(count_of(axes), per_task) * is_wanted)

    def _tiled(self, gemm: PackedGemm, is_wanted: Size) -> Launch:
        writer, tile, weights = KernelWriter(self._setting.machine, "gemm_decoding"), gemm.tile, self._weights
        blocks = sizes.ceil_div(gemm.tiles, _BLOCK_ROWS // tile.rows)
        f, block, panel = writer.f, sizes.new_axis(blocks, "block"), sizes.new_axis(gemm.panels, "panel")
        axes = (*self.terms.batch, block, panel)
        per_task = grain(self._depth * tile.vectors * (_DECODING_CYCLES + sizes.minimum(gemm.m, _BLOCK_ROWS) // 2))
        with each_step(Scope(writer), count_of(axes), per_task) as step:
            scope = unravel(Scope(writer), step, axes).at({self._thread: writer.thread})
            words, number = address(scope, gemm.b, gemm.b_offset), scope.size(panel.size)

            def scopes(word: Value) -> list[Scope]:
                return weights.scopes(scope, word, number * tile.vectors, tile.vectors)

            def set_aside(k: Value, vectors: list[Value]) -> None:
                for at, weight in enumerate(vectors):
                    f.store(weight, words.at(k * tile.vectors + at, weight.type))

            self._each_term(scopes, weights.floats(weights.packed.value), (f.value(0), self._depth), set_aside)
            tiles = TileWriter(scope, gemm)
            with f.loop(*(scope.size((block.size + end) * gemm.tiles // blocks) for end in (0, 1))) as at:
                tiles.write(at, number * tile.width, words, None)
        return writer.launch(sizes.ceil_div(count_of(axes), per_task) * is_wanted)
