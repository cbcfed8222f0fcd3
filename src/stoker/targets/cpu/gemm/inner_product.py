"""Products that put the adders to work as well as the multipliers, by Winograd's inner product of 1968:

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms are summed once for each row and each column, so two additions stand in for one multiplication.
Recent processors add and multiply in separate pipes, and so exceed their peak rate of multiply-adds this way.

The identity is accurate only for operands of like size, so both are scaled, by powers of two, which is exact:

- term k by the typical size of its weights, which moves any imbalance between features to the left operand;
- then each column of the weights, at load time, and each row, as it arrives, to a typical size of 1.

Every other pair also changes sign on both sides, so that the extra terms cancel even if all inputs are positive.
An infinite input gives NaN in its row, and in that row alone.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT32
from stoker.ir.graph import Value as Tensor
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Candidate, Launch
from stoker.native import F32, I32, Value, host_machine
from stoker.targets.cpu.gemm import arithmetic
from stoker.targets.cpu.gemm.blocking import gemm_launches
from stoker.targets.cpu.gemm.macrokernel import RESIDENT_BYTES, PackedGemm, multiply
from stoker.targets.cpu.gemm.microkernel import PAIRED_RUN, Tile
from stoker.targets.cpu.gemm.packing import Panels, Terms
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Scratch, Setting, address, each_step, grain, scratch, thread_axis
from stoker.targets.cpu.staging import Stage, arranged

_EXPONENT_BITS = 0x7F800000
_INVERSE_BITS = 0x7F000000  # Less the bits of a power of two, they are those of its inverse.
_TOLERANCE = 1e-5
_FEWEST_TERMS, _FEWEST_COLUMNS, _FEWEST_ROWS, _FEWEST_PRODUCTS = 64, 64, 16, 1 << 23
_BLOCK_BYTES = 24 << 10
_AVX512_SHAPES = ((8, 3), (7, 3), (12, 2), (10, 2))
_OVERHEAD_ROWS = 0.5


def paired_tile(right: Panels, rows: Size, setting: Setting) -> Tile | None:
    """Two words of each vector stay in registers, and one vector goes unpaired so that both kinds of pipe are busy."""
    machine, usual_rows, columns = setting.machine, setting.hint(rows), setting.hint(right.columns)
    if not machine.has("fma") or not _is_pairable(right, rows, setting):
        return None
    # Those steps are in assembly, which llvmlite parses only for the architecture that it runs on.
    has_avx512 = machine.has("avx512f") and machine.lanes == 16 and host_machine().architecture == "x86_64"
    shapes = _AVX512_SHAPES if has_avx512 else [(5, 2)]
    tiles = (Tile(arithmetic.FLOATS, machine.lanes, *shape, shape[1] - 1, has_avx512) for shape in shapes)

    def cycles(tile: Tile) -> float:
        """Whole tiles are computed, however few of their rows and columns exist."""
        count = math.ceil(usual_rows / tile.rows) * math.ceil(columns / tile.width)
        return count * (tile.rows + _OVERHEAD_ROWS) * (tile.vectors + 1)

    return min(tiles, key=cycles)


def _power_of_two(size: Tensor) -> Tensor:
    """The greatest that is at most `size`: 0 for 0, and 1 if it is not finite."""
    bits = functions.bitcast(size, INT32) & _EXPONENT_BITS
    return functions.where(functions.equal(bits, _EXPONENT_BITS), 1.0, functions.bitcast(bits, FLOAT32))


def _inverse(scale: Tensor) -> Tensor:
    return functions.where(functions.equal(scale, 0.0), 0.0, 1.0 / scale)


@dataclass(frozen=True)
class _Weights:
    """One buffer: the panels, and where each column's scale and correction and each term's factor start."""

    buffer: Buffer
    scales: int
    corrections: int
    factors: int


def _balanced_weights(right: Panels, tile: Tile, depth: int, panels: int) -> _Weights:
    width, factor_lines = tile.width, math.ceil(depth / tile.width)

    def source(panel: Size, term: Size, lane: Size) -> tuple[Sequence[Size], Size]:
        column = panel * width + lane
        index = right.index((0,) * len(right.batch), (0,) * len(right.taps), term, column)
        return index, sizes.less(column, right.columns)

    # The parts are lines of a panel's width from the start, so that each is computed straight into its place.
    def lines(x: Tensor) -> Tensor:
        return shaping.reshape(shaping.expand(x, (panels, depth, width)), (panels * depth, 1, width))

    def arrange(constant: Tensor) -> Tensor:
        w = arranged(constant, (panels, depth, width), source)
        is_negated = shaping.indexed((depth, 1), lambda term, _: sizes.equal(term % 4, 3), BOOL)
        typical = _power_of_two(functions.mean(functions.absolute(w), (0, 2)))
        factors = typical * functions.where(is_negated, -1.0, 1.0)
        scales = _power_of_two(functions.mean(functions.absolute(w * _inverse(factors)), [1]))
        packed = lines(w) * lines(_inverse(factors)) * lines(_inverse(scales))
        terms = shaping.reshape(packed, (panels, depth, width))
        even, odd = (shaping.narrow(terms, 1, first, depth // 2, 2) for first in (0, 1))
        listed = shaping.pad(shaping.reshape(factors, (depth,)), [0], [-depth % width])
        parts = (
            packed,
            scales,
            functions.reduce("add", even * odd, [1]),
            shaping.reshape(listed, (factor_lines, 1, width)),
        )
        return shaping.concat(parts, 0)

    columns = panels * width
    return _Weights(right.operand.packed(arrange), *(columns * (depth + part) for part in range(3)))


@dataclass(frozen=True)
class _Prepared:
    """Scaled copies of as many rows as there are `slots`, interleaved by tile; then each one's scale and correction."""

    memory: Scratch
    slots: Size

    def offsets(self, depth: int) -> tuple[Size, Size]:
        return self.memory.offset, self.memory.offset + self.slots * depth


@dataclass(frozen=True)
class _Pairing:
    terms: Terms
    tile: Tile
    columns: int
    depth: int
    weights: _Weights
    setting: Setting

    def prepare(self, scope: Scope, prepared: _Prepared, first: Value, start: Value, stop: Value) -> None:
        """Fills the slots from `start` to `stop`. Slot 0 is for row `first`, and the last row fills any left over."""
        f, height = scope.f, self.tile.rows
        copies, statistics = (address(scope, prepared.memory.buffer, at) for at in prepared.offsets(self.depth))
        last = scope.writer.argument(self.terms.rows) - 1
        with f.loop(start, stop) as slot:
            target = copies.at(slot // height * height * self.depth + slot % height * PAIRED_RUN, F32)
            for at, number in enumerate(self._copy_row(scope, f.minimum(first + slot, last), target)):
                f.store(number, statistics.at(2 * slot + at, F32))

    def _copy_row(self, scope: Scope, position: Value, target: Value) -> tuple[Value, Value]:
        """Returns the row's scale and correction."""
        f, terms, row = scope.f, self.terms, sizes.new_axis(self.terms.rows)
        vector = F32.vector(math.gcd(self.depth, 4 * self.tile.lanes))
        start = address(scope.at({row: position}), terms.left, terms.left_offset(row.size))
        factors = address(scope.at({}), self.weights.buffer, self.weights.factors)

        def weighted(term: Value) -> Value:
            return f.load(vector, start.at(term, F32)) * f.load(vector, factors.at(term, F32))

        size, correction = f.variable(0, vector), f.variable(0, vector)
        with f.loop(0, self.depth, vector.lanes) as term:
            size.value += f.intrinsic("fabs", weighted(term))
        typical = f.minimum(2.0**126, f.reduce("add", size.value) * (1 / self.depth))
        scale = (typical.bitcast(I32) & _EXPONENT_BITS).bitcast(F32)
        inverse = f.select(scale == 0, 0, (_INVERSE_BITS - scale.bitcast(I32)).bitcast(F32))
        with f.loop(0, self.depth, vector.lanes) as term:
            scaled = weighted(term) * inverse
            for at in range(0, vector.lanes, PAIRED_RUN):
                run = f.shuffle(scaled, scaled, range(at, at + PAIRED_RUN))
                f.store(run, target.at((term + at) * self.tile.rows, F32))
            partners = f.shuffle(scaled, scaled, [lane ^ 1 for lane in range(vector.lanes)])
            correction.value = f.fma(scaled, partners, correction.value)
        return scale, f.reduce("add", correction.value) * 0.5

    def gemm(self, prepared: _Prepared, first: Size, rows: Size) -> PackedGemm:
        """For the rows from `first` on."""
        tile, weights, buffer = self.tile, self.weights, prepared.memory.buffer
        copies, statistics = prepared.offsets(self.depth)

        def restore(scope: Scope, row: Size, column: Value, start: int, total: Value) -> Value:
            f, of_row = scope.f, address(scope, buffer, statistics + 2 * row)

            def of_columns(offset: int) -> Value:
                return f.load(total.type, address(scope, weights.buffer, offset).at(column, F32))

            is_paired = f.lane_numbers(I32.vector(total.type.lanes)) >= tile.width - tile.paired * tile.lanes - start
            total = f.select(is_paired, total - of_columns(weights.corrections) - f.load(F32, of_row.at(1, F32)), total)
            return total * of_columns(weights.scales) * f.load(F32, of_row)

        return PackedGemm(
            tile,
            rows,
            self.columns,
            self.depth,
            buffer,
            lambda row: copies + row * self.depth,
            weights.buffer,
            0,
            lambda row, column: self.terms.stores(first + row, column),
            adjust=restore,
        )


def _is_pairable(right: Panels, rows: Size, setting: Setting) -> bool:
    """Whether the weights suit, and the product is large enough to repay a pass over its left operand.

    Convolutions with windows are left out: pairing them tripled the error of Piper, which magnifies any rounding.
    """
    known, usual_rows = sizes.static((right.depth, right.columns)), setting.hint(rows)
    return (
        known is not None
        and right.operand.is_constant
        and right.operand.dtype == FLOAT32
        and sizes.product(right.batch + right.taps) == 1
        and known[0] % PAIRED_RUN == 0
        and known[0] >= _FEWEST_TERMS
        and known[1] >= _FEWEST_COLUMNS
        and usual_rows >= _FEWEST_ROWS
        and usual_rows * math.prod(known) >= _FEWEST_PRODUCTS
    )


def paired_candidates(name: str, terms: Terms, right: Panels, tile: Tile, stage: Stage) -> Iterator[Candidate]:
    setting = stage.setting
    columns, depth = setting.hint(right.columns), setting.hint(right.depth)
    weights = _balanced_weights(right, tile, depth, math.ceil(columns / tile.width))
    pairing = _Pairing(terms, tile, columns, depth, weights, setting)
    rows = setting.hint(terms.rows)
    # Only some processors gain, so the estimate leaves it to a measurement to prefer this.
    cost = 1.2 * setting.seconds(dataclasses.replace(tile, paired=0).cycles(rows, columns, depth))
    is_resident = columns * depth * FLOAT32.itemsize <= 2 * RESIDENT_BYTES
    by_rows = is_resident and rows >= tile.rows * 4 * setting.threads
    memory, launches = (_by_rows if by_rows else _by_columns)(name, pairing)
    yield Candidate(
        f"{name} {tile} by {'rows' if by_rows else 'columns'}",
        lambda: [*stage.launches(), *launches()],
        cost,
        workspace=stage.workspace + memory.nbytes,
        tolerance=_TOLERANCE,
    )


def _by_columns(name: str, pairing: _Pairing) -> tuple[Buffer, Callable[[], list[Launch]]]:
    rows, setting, tile = pairing.terms.rows, pairing.setting, pairing.tile
    slots = sizes.round_up(rows, tile.rows)
    prepared = _Prepared(Scratch(Buffer(FLOAT32, (slots, pairing.depth + 2), name="scaled rows"), 0), slots)

    def launches() -> list[Launch]:
        writer, per_task = KernelWriter(setting.machine, "scale"), grain(tile.rows * pairing.depth // 2)
        with each_step(Scope(writer), tile.count(rows), per_task) as number:
            pairing.prepare(Scope(writer), prepared, writer.f.value(0), number * tile.rows, (number + 1) * tile.rows)
        gemm = pairing.gemm(prepared, 0, rows)
        return [
            writer.launch(sizes.ceil_div(tile.count(rows), per_task)),
            *gemm_launches(name, gemm, [], setting, streams=True),
        ]

    return prepared.memory.buffer, launches


def _by_rows(name: str, pairing: _Pairing) -> tuple[Buffer, Callable[[], list[Launch]]]:
    rows, tile, thread = pairing.terms.rows, pairing.tile, thread_axis()
    most = tile.rows * min(max(_BLOCK_BYTES // (tile.rows * pairing.depth * FLOAT32.itemsize), 2), 6)
    prepared = _Prepared(scratch(thread, most * (pairing.depth + 2), "scaled rows"), most)
    first, count = Symbol("first"), Symbol("count", 1, most)

    def launches() -> list[Launch]:
        writer = KernelWriter(pairing.setting.machine, name)
        f, scope = writer.f, Scope(writer).at({thread: writer.thread})
        with f.loop(writer.begin * most, writer.end * most, most) as start:
            height = f.minimum(writer.argument(rows) - start, most)
            block = scope.at({first: start, count: height})
            pairing.prepare(block, prepared, start, f.value(0), block.size(sizes.round_up(count.size, tile.rows)))
            multiply(block, pairing.gemm(prepared, first.size, count.size))
        return [writer.launch(sizes.ceil_div(rows, most))]

    return prepared.memory.buffer, launches
