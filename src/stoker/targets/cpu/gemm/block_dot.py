"""MatMuls of 4- or 2-bit weights that allow rounding A to INT8, as MatMulNBits does at `accuracy_level` 4.

Each block of a row of A becomes a record: its bytes, its scale, and what takes the weights' zero point out of the sum.
A word of codes is masked into planes of four bytes each, so A's bytes are stored in the order of those planes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.contraction import Contraction, extents_of
from stoker.loops.decoding import Integers
from stoker.loops.kernels import Candidate, Launch
from stoker.loops.nests import Store, count_of
from stoker.loops.scalars import Apply, Scalar, extent_of
from stoker.native import F32, I8, I16, I32, U32, Function, Machine, Value
from stoker.targets.cpu.gemm import arithmetic
from stoker.targets.cpu.gemm.arithmetic import FLOATS, WORD
from stoker.targets.cpu.gemm.decoding import GEMV_VECTORS, WeightVectors
from stoker.targets.cpu.gemm.macrokernel import PackedGemm, TileWriter
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Setting, each_step, grain, unravel

_LONGEST_BLOCK, _SHORTEST_BLOCK = 32, 16
"""The products of the longest still sum within 16 bits."""
_GEMV_ROWS, _BLOCK_ROWS = 3, 128
_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in a float32's low bits."""
_LEAST_PEAK = 1e-36
_TOLERANCE = 2e-2
_PAIRWISE = {
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
}


class _Dot:
    """Sums products of small unsigned codes and signed bytes: by VNNI or SDOT, or else in pairs of 16 bits."""

    def __init__(self, machine: Machine) -> None:
        kinds = (arithmetic.fastest(left, INT8, machine, may_shift=False) for left in (UINT8, INT8))
        self._own = next((kind for kind in kinds if kind and kind.group == WORD), None)
        self._pairwise = (
            _PAIRWISE.get(machine.vector_bytes) if machine.vector_bytes < 64 or machine.has("avx512bw") else None
        )
        self.exists = bool(self._own or self._pairwise)
        self.sums = I32.vector(machine.lanes) if self._own else I16.vector(2 * machine.lanes)

    def add(self, f: Function, total: Value, codes: Value, x: Value) -> Value:
        if self._own:
            return self._own.step(f, total, codes, x)
        assert self._pairwise
        operands = (each.bitcast(I8.vector(each.type.bytes)) for each in (codes, x))
        return total + f.call(self._pairwise[0], *operands, returns=self.sums)

    def floats(self, f: Function, total: Value) -> Value:
        if not self._own and self._pairwise:
            total = f.call(self._pairwise[1], total, f.constant(1, self.sums), returns=I32.vector(self.sums.lanes // 2))
        return total.cast(F32)


def block_dot_candidates(contraction: Contraction, weights: WeightVectors, setting: Setting) -> Iterator[Candidate]:
    packed, integers, dot = weights.packed, weights.packed.integers, _Dot(setting.machine)
    if integers is None or packed.per_word <= WORD or count_of(contraction.batch) != 1 or not dot.exists:
        return
    level, zero = packed.unscaled, None
    if isinstance(level, Apply) and level.op == "sub":
        level, zero = level.arguments
    runs = packed.block, weights.depth, packed.run_of(zero) if zero else 0
    for block in (_LONGEST_BLOCK, _SHORTEST_BLOCK) if level is integers.level else ():
        if all(run % block == 0 for run in runs):
            yield _Kernels(contraction, weights, integers, zero, block, dot, setting).candidate()
            return


class _Kernels:
    def __init__(
        self,
        contraction: Contraction,
        weights: WeightVectors,
        integers: Integers,
        zero: Scalar | None,
        block: int,
        dot: _Dot,
        setting: Setting,
    ) -> None:
        self._contraction, self._weights, self._integers, self._zero = contraction, weights, integers, zero
        self._block, self._dot, self._setting, self._lanes = block, dot, setting, weights.lanes
        self._blocks, self._record = weights.depth // block, block + 2 * WORD
        self._planes, self._m = weights.packed.per_word // WORD, count_of(contraction.m)
        self._is_gemv = sizes.less_equal(self._m, _GEMV_ROWS)
        self._tile = Tile(FLOATS, self._lanes, 6 if setting.machine.registers == 32 else 4, 2)
        self._rows = sizes.select(self._is_gemv, self._m, sizes.round_up(self._m, self._tile.rows))
        self._records = Buffer(INT32, (self._rows, self._blocks, self._record // WORD), name="rounded rows")

    def candidate(self) -> Candidate:
        def launches() -> list[Launch]:
            tiles = {Tile(FLOATS, self._lanes, 1, GEMV_VECTORS): self._is_gemv, self._tile: 1 - self._is_gemv}
            return [self._rounding(), *(self._product(*each) for each in tiles.items() if each[1] != 0)]

        cycles = self._setting.hint(self._m * self._weights.right.columns) * self._weights.depth / (3 * self._lanes)
        seconds, workspace = self._setting.seconds(cycles), self._records.nbytes
        return Candidate("gemm int8 decoding", launches, seconds, workspace=workspace, tolerance=_TOLERANCE)

    def _rounding(self) -> Launch:
        writer, contraction, length = KernelWriter(self._setting.machine, "round_rows"), self._contraction, self._block
        f, (row, block, term) = writer.f, map(sizes.new_axis, (self._rows, self._blocks, length))
        # The rows that fill the last tile repeat the last.
        at = (
            *sizes.unravel(sizes.minimum(row.size, self._m - 1), extents_of(contraction.m)),
            block.size * length + term.size,
        )
        a = contraction.a.where(
            (*contraction.m, contraction.channel, *contraction.batch), (*at, *[0] * len(contraction.batch))
        )
        per_word, steps, per_task = self._planes * WORD, self._rows * self._blocks, grain(2 * length)
        order = [k - k % per_word + k % WORD * self._planes + k % per_word // WORD for k in range(length)]
        with each_step(Scope(writer), steps, per_task) as step:
            scope = unravel(Scope(writer), step, (row, block)).at({term: 0}, along=term, lanes=length)
            x = scope.value(scalars.convert(a.element, FLOAT32)).splat(length)
            peak = f.reduce("maximum", f.intrinsic("fabs", x))
            shifted = x * f.select(peak > _LEAST_PEAK, 127 / peak, 0) + _ROUNDER
            total = f.reduce("add", shifted - _ROUNDER)  # It is NaN unless the block is finite.
            scale, codes = peak * (1 / 127), shifted.bitcast(I32).cast(I8)
            record = writer.argument(self._records) + step * self._record
            f.store(f.shuffle(codes, codes, order), record)
            f.store(scale, record + length)
            f.store(scale * total * -(1 if self._zero else self._integers.flip), record + (length + WORD))
        return writer.launch(sizes.ceil_div(steps, per_task))

    def _product(self, tile: Tile, is_wanted: Size) -> Launch:
        writer, contraction = KernelWriter(self._setting.machine, "gemm_int8_decoding"), self._contraction

        def stores(row: Size, column: Size) -> Sequence[Store]:
            at = (*sizes.unravel(row, extents_of(contraction.m)), column // extent_of(contraction.gate))
            return contraction.stores(
                (*contraction.m, contraction.n, *contraction.batch), (*at, *[0] * len(contraction.batch))
            )

        records, columns, words = self._records, self._weights.right.columns, self._weights.depth
        gemm = PackedGemm(tile, self._m, columns, words, records, lambda row: row, records, 0, stores)
        f, blocks = writer.f, sizes.ceil_div(gemm.tiles, _BLOCK_ROWS // tile.rows)
        block, panel = sizes.new_axis(blocks, "block"), sizes.new_axis(gemm.panels, "panel")
        per_task = grain(words * tile.vectors * (1 + sizes.minimum(self._m, _BLOCK_ROWS)) // 3)
        with each_step(Scope(writer), blocks * gemm.panels, per_task) as step:
            scope = unravel(Scope(writer), step, (block, panel))
            number, tiles = scope.size(panel.size), TileWriter(scope, gemm)
            with f.loop(*(scope.size((block.size + end) * gemm.tiles // blocks) for end in (0, 1))) as at:
                first = at * tile.rows
                sums = self._sums(scope.at({}), tile, first, number * tile.vectors)
                tiles.write_sums(
                    sums, first, f.minimum(writer.argument(self._m) - first, tile.rows), number * tile.width
                )
        return writer.launch(sizes.ceil_div(blocks * gemm.panels, per_task) * is_wanted)

    def _sums(self, scope: Scope, tile: Tile, first_row: Value, first_vector: Value) -> list[list[Value]]:
        f, weights, dot, lanes = scope.f, self._weights, self._dot, self._lanes
        words, row_bytes = self._block // weights.packed.per_word, self._blocks * self._record
        word_of_codes = weights.packed.word(self._integers.load, weights.index)
        bits, each_byte = 8 // self._planes, 0x01010101
        totals = [[f.variable(0, F32.vector(lanes)) for _ in range(tile.vectors)] for _ in range(tile.rows)]
        start = scope.writer.argument(self._records) + first_row * row_bytes
        with f.loop(0, self._blocks) as block:
            record = start + block * self._record
            sums = [[f.variable(0, dot.sums) for _ in line] for line in totals]
            with f.loop(0, words) as word:
                vectors = weights.scopes(scope, block * words + word, first_vector, tile.vectors)
                weights.prefetch(vectors if tile.rows == 1 else (), word_of_codes)
                packed = [vector.value(word_of_codes).splat(lanes).bitcast(U32) for vector in vectors]
                for plane in range(self._planes):
                    codes = [
                        x >> plane * bits & each_byte * (2**bits - 1) ^ each_byte * self._integers.flip for x in packed
                    ]
                    for row, line in enumerate(sums):
                        x = f.load(I32, record + word * (self._planes * WORD) + (row * row_bytes + plane * WORD)).splat(
                            lanes
                        )
                        for part, each in zip(line, codes, strict=True):
                            part.value = dot.add(f, part.value, each, x)
            for at, vector in enumerate(weights.scopes(scope, block * words, first_vector, tile.vectors)):
                vector = vector.at({weights.place: 0})
                weights.prefetch([vector] if tile.rows == 1 else (), weights.floats(weights.packed.scale))
                scale = vector.value(weights.floats(weights.packed.scale)).splat(lanes)
                zero = vector.value(weights.floats(self._zero)) + self._integers.flip if self._zero else None
                for row, (line, parts) in enumerate(zip(totals, sums, strict=True)):
                    own, offset = (
                        f.load(F32, record + (row * row_bytes + self._block + n)).splat(lanes) for n in (0, WORD)
                    )
                    exact = f.fma(
                        dot.floats(f, parts[at].value), own, offset if zero is None else offset * zero.splat(lanes)
                    )
                    line[at].value = f.fma(exact, scale, line[at].value)
        return [[total.value for total in line] for line in totals]
