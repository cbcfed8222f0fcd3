"""Products that put the adders to work as well as the multipliers, by Winograd's inner product of 1968:

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms are summed once for each row and each column, so two additions stand in for one multiplication.
Recent processors add and multiply in separate pipes, and so exceed their peak rate of multiply-adds this way.

The identity is accurate only for operands of like size, so both are scaled, by powers of two, which is exact:

- term k by the typical size of its weights, which moves any imbalance between features to the left operand;
- then each column of the weights, at load time, and each row, as it arrives, to a typical size of 1.

Every other pair also changes sign on both sides, so that the extra terms cancel even if all inputs are positive.

The rounding error is in proportion to those extra terms. So a result that is far smaller, as beside an outlier that
its column ignores, is computed again as a plain sum, and so is each result of a row or a column that is not finite.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT32
from stoker.ir.graph import Value as Tensor
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Candidate, Launch
from stoker.native import F32, I32, PTR, Value, host_machine
from stoker.targets.cpu.epilogue import pieces
from stoker.targets.cpu.gemm import arithmetic
from stoker.targets.cpu.gemm.blocking import gemm_launches
from stoker.targets.cpu.gemm.direct_sums import when_any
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
_PENALTY_IN_SHARED_PIPES = 1.7
"""Measured on Skylake, as the median over ResNet-50's layers. It won none of them."""
_LEAST_SHARE = 2.0**-13
"""Of the extra terms, for a result to be right to a few thousandths. By chance, few in 10,000 are less."""
_LARGEST_ROW_SCALE = 2.0**24
"""Dividing by more could turn a number that is not denormal into 0."""
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**40
"""The second keeps a weight from underflowing beside a huge one, so that scaling back gives it exactly."""
_ROW_STATISTICS = 3
_PARTIAL_SUMS = 4


def paired_tile(right: Panels, rows: Size, setting: Setting) -> Tile | None:
    """Two words of each vector stay in registers, and one vector goes unpaired so that both kinds of pipe are busy."""
    machine, hinted_rows, columns = setting.machine, setting.hint(rows), setting.hint(right.columns)
    if not machine.has("fma") or not _is_pairable(right, rows, setting):
        return None
    # Those steps are in assembly, which llvmlite parses only for the architecture that it runs on.
    has_avx512 = machine.has("avx512f") and machine.lanes == 16 and host_machine().architecture == "x86_64"
    shapes = _AVX512_SHAPES if has_avx512 else [(5, 2)]
    tiles = (Tile(arithmetic.FLOATS, machine.lanes, *shape, shape[1] - 1, has_avx512) for shape in shapes)

    def cycles(tile: Tile) -> float:
        """Whole tiles are computed, however few of their rows and columns exist."""
        count = math.ceil(hinted_rows / tile.rows) * math.ceil(columns / tile.width)
        return count * (tile.rows + _OVERHEAD_ROWS) * (tile.vectors + 1)

    return min(tiles, key=cycles)


def _scale_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A power of two near the mean magnitude. It is 0 for zeros alone."""
    total = functions.reduce("add", functions.absolute(x), axes)
    mean = total / sizes.product(x.shape[axis] for axis in axes)
    power = functions.bitcast(functions.bitcast(mean, INT32) & _EXPONENT_BITS, FLOAT32)
    limited = functions.where(power < math.inf, functions.clip(power, _SMALLEST_SCALE, _LARGEST_SCALE), 1.0)
    return functions.where(functions.equal(total, 0.0), 0.0, limited)


def _inverse(scale: Tensor) -> Tensor:
    return functions.where(functions.equal(scale, 0.0), 0.0, 1.0 / scale)


@dataclass(frozen=True)
class _Weights:
    """One buffer: the panels, and where each column's scale, correction and limit and each term's factor start."""

    buffer: Buffer
    scales: int
    corrections: int
    limits: int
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
        factors = _scale_of(w, (0, 2)) * functions.where(is_negated, -1.0, 1.0)
        scales = _scale_of(w * _inverse(factors), [1])
        packed = lines(w) * lines(_inverse(factors)) * lines(_inverse(scales))
        terms = shaping.reshape(packed, (panels, depth, width))
        even, odd = (shaping.narrow(terms, 1, first, depth // 2, 2) for first in (0, 1))
        listed = shaping.pad(shaping.reshape(factors, (depth,)), [0], [-depth % width])
        corrections = functions.reduce("add", even * odd, [1])
        extra = functions.absolute(corrections) + functions.reduce("max", functions.absolute(even * odd), [1])
        limits = functions.where(functions.equal(scales, 0.0), -math.inf, extra * _LEAST_SHARE)
        parts = packed, scales, corrections, limits, shaping.reshape(listed, (factor_lines, 1, width))
        return shaping.concat(parts, 0)

    columns = panels * width
    return _Weights(right.operand.packed(arrange), *(columns * (depth + part) for part in range(4)))


@dataclass(frozen=True)
class _Prepared:
    """Scaled copies of as many rows as there are `slots`, interleaved by tile; then each one's statistics."""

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
    right: Panels
    setting: Setting

    @functools.cached_property
    def weights(self) -> _Weights:
        return _balanced_weights(self.right, self.tile, self.depth, math.ceil(self.columns / self.tile.width))

    def prepare(self, scope: Scope, prepared: _Prepared, first: Value, start: Value, stop: Value) -> None:
        """Fills the slots from `start` to `stop`. Slot 0 is for row `first`, and the last row fills any left over."""
        f, height = scope.f, self.tile.rows
        copies, statistics = (address(scope, prepared.memory.buffer, at) for at in prepared.offsets(self.depth))
        last = scope.writer.argument(self.terms.rows) - 1
        with f.loop(start, stop) as slot:
            target = copies.at(slot // height * height * self.depth + slot % height * PAIRED_RUN, F32)
            for at, number in enumerate(self._copy_row(scope, f.minimum(first + slot, last), target)):
                f.store(number, statistics.at(_ROW_STATISTICS * slot + at, F32))

    def _copy_row(self, scope: Scope, position: Value, target: Value) -> tuple[Value, Value, Value]:
        """Returns the row's scale, its correction, and its part of the limit that a paired result must exceed.

        That is NaN if scaling does not suit the row, so that none of its results are trusted.
        """
        f, terms, row = scope.f, self.terms, sizes.new_axis(self.terms.rows)
        vector = F32.vector(math.gcd(self.depth, 4 * self.tile.lanes))
        start = address(scope.at({row: position}), terms.left, terms.left_offset(row.size))
        factors = address(scope.at({}), self.weights.buffer, self.weights.factors)

        def weighted(term: Value) -> Value:
            return f.load(vector, start.at(term, F32)) * f.load(vector, factors.at(term, F32))

        size, correction, peak = (f.variable(0, vector) for _ in range(3))
        with f.loop(0, self.depth, vector.lanes) as term:
            size.value += f.intrinsic("fabs", weighted(term))
        total = f.reduce("add", size.value)
        typical = f.minimum(2.0**126, total * (1 / self.depth))
        scale = (typical.bitcast(I32) & _EXPONENT_BITS).bitcast(F32)
        inverse = f.select(scale == 0, 0, (_INVERSE_BITS - scale.bitcast(I32)).bitcast(F32))
        with f.loop(0, self.depth, vector.lanes) as term:
            scaled = weighted(term) * inverse
            for at in range(0, vector.lanes, PAIRED_RUN):
                run = f.shuffle(scaled, scaled, range(at, at + PAIRED_RUN))
                f.store(run, target.at((term + at) * self.tile.rows, F32))
            partners = f.shuffle(scaled, scaled, [lane ^ 1 for lane in range(vector.lanes)])
            pairs = scaled * partners
            correction.value += pairs
            peak.value = f.maximum(peak.value, f.intrinsic("fabs", pairs))
        paired = f.reduce("add", correction.value) * 0.5
        extra = math.sqrt(self.depth) + f.intrinsic("fabs", paired) + f.reduce("maximum", peak.value)
        limit = f.select((scale > 0) & (scale <= _LARGEST_ROW_SCALE), extra * _LEAST_SHARE, math.nan)
        return scale, paired, f.select(total == 0, -math.inf, limit)

    def _plain_sums(self, scope: Scope, row: Size, column: Value, scales: Value) -> Value:
        """The row as it was given, times some columns of one panel, scaled back. It is written once for each width."""
        module, vector, width = scope.f.module, scales.type, self.tile.width
        name = f"plain_sums_{vector.lanes}"
        if name not in module.functions:
            f = module.function(name, [PTR, PTR, PTR, vector], vector, internal=True, inline="never")
            inputs, factors, words, of_columns = f.parameters
            totals = [f.variable(0, vector) for _ in range(_PARTIAL_SUMS)]
            with f.loop(0, self.depth, _PARTIAL_SUMS) as first:
                for at, total in enumerate(totals):
                    given, factor = (f.load(F32, each.at(first + at, F32)) for each in (inputs, factors))
                    weights = f.load(vector, words.at((first + at) * width, F32)) * of_columns * factor
                    total.value = f.fma(given, weights, total.value)
            f.return_(functools.reduce(operator.add, (total.value for total in totals)))
        scope = scope.at({})
        start = address(scope, self.terms.left, self.terms.left_offset(row))
        panel = address(scope, self.weights.buffer, 0).at(column // width * width * self.depth + column % width, F32)
        factors = address(scope, self.weights.buffer, self.weights.factors)
        return scope.f.call(name, start, factors, panel, scales, returns=vector)

    def gemm(self, prepared: _Prepared, first: Size, rows: Size) -> PackedGemm:
        """For the rows from `first` on."""
        tile, weights, buffer = self.tile, self.weights, prepared.memory.buffer
        copies, statistics = prepared.offsets(self.depth)

        def restore(scope: Scope, row: Size, column: Value, start: int, totals: Value) -> Value:
            f, of_row = scope.f, address(scope, buffer, statistics + _ROW_STATISTICS * row)
            scale, correction, limit = (f.load(F32, of_row.at(at, F32)) for at in range(_ROW_STATISTICS))
            result, parts, tests = f.variable(0, totals.type), [], []
            for at, count in pieces(totals.type.lanes, tile.lanes):
                total, doubts = f.shuffle(totals, totals, range(at, at + count)), limit != limit
                scales, corrections, limits = (
                    f.load(total.type, address(scope, weights.buffer, offset + at).at(column, F32))
                    for offset in (weights.scales, weights.corrections, weights.limits)
                )
                if start + at >= tile.width - tile.paired * tile.lanes:
                    total = total - corrections - correction
                    doubts = ~(f.intrinsic("fabs", total) > limits + limit)
                    tests.append(doubts)
                f.store(total * scales * scale, result.address.at(at, F32))
                parts.append((at, scales, doubts))
            with when_any(f, functools.reduce(operator.or_, tests or [limit != limit])):
                for at, scales, doubts in parts:
                    with f.when(f.reduce("or", doubts)):
                        sums, place = (
                            self._plain_sums(scope, first + row, column + at, scales),
                            result.address.at(at, F32),
                        )
                        f.store(f.select(doubts, sums, f.load(sums.type, place)), place)
            return result.value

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
    known, hinted_rows = sizes.static((right.depth, right.columns)), setting.hint(rows)
    return (
        known is not None
        and right.operand.is_constant
        and right.operand.dtype == FLOAT32
        and sizes.product(right.batch + right.taps) == 1
        and known[0] % PAIRED_RUN == 0
        and known[0] >= _FEWEST_TERMS
        and known[1] >= _FEWEST_COLUMNS
        and hinted_rows >= _FEWEST_ROWS
        and hinted_rows * math.prod(known) >= _FEWEST_PRODUCTS
    )


def paired_candidates(name: str, terms: Terms, right: Panels, tile: Tile, stage: Stage) -> Iterator[Candidate]:
    setting = stage.setting
    columns, depth = setting.hint(right.columns), setting.hint(right.depth)
    pairing = _Pairing(terms, tile, columns, depth, right, setting)
    rows = setting.hint(terms.rows)
    # Only some processors gain, so the estimate leaves it to a measurement to prefer this.
    penalty = _PENALTY_IN_SHARED_PIPES if setting.machine.adds_in_multipliers else 1.2
    cost = penalty * setting.seconds(dataclasses.replace(tile, paired=0).cycles(rows, columns, depth))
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
    prepared = _Prepared(
        Scratch(Buffer(FLOAT32, (slots, pairing.depth + _ROW_STATISTICS), name="scaled rows"), 0), slots
    )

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
    prepared = _Prepared(scratch(thread, most * (pairing.depth + _ROW_STATISTICS), "scaled rows"), most)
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
