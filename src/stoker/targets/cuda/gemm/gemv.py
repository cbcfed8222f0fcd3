"""GEMV: a few rows times constant weights, at the speed of memory, whether those are floats or stay encoded.

A block takes a few columns through all of K, with its threads along K, so nothing is split across blocks. It asks for
its weights before it waits for the kernel ahead of it. A norm's reductions are its prologue: each block repeats them.
Blocks of elements have four dimensions: thread, panel, column in the panel, and term in the thread's run. Triton deals
out threads along the first dimension that is not contiguous, so all operands get one layout and none is converted.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, FLOATS
from stoker.ir.operations import identity_of
from stoker.ir.primitives import MatMul
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Store, count_of, gates_of
from stoker.loops.regions import Region
from stoker.loops.scalars import Apply, Load, Reduction, Scalar
from stoker.targets.cuda import blocks
from stoker.targets.cuda.gemm import pdl
from stoker.targets.cuda.gemm.operands import ENCODED_PANEL, Gemm, GemmOperand
from stoker.targets.cuda.gemm.scheduler import along
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.operations import approximable_parts, spell_operation
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import VECTOR_BYTES, Setting
from stoker.targets.cuda.source import Term

MOST_ROWS = 8
_ROWS_PER_BLOCK = 4
_FEWEST_WEIGHTS = 1 << 18
"""Fewer take less time than a launch, by any kernel."""
_HELD_VECTORS = 16
"""Each thread's loads in flight. They take half of the 128 registers that leave a multiprocessor 16 warps."""
_MOST_SUMS = 64
_MOST_REDUCED_STEPS = 16
_BUSY_WARPS = 10
_LANES_PER_CYCLE = 128
_INSTRUCTIONS_PER_PRODUCT = 3
"""With its share of loading A, of conversions and of the reduction across threads."""
_OFFERED = 4
_REPEATED_NORM = 1.1
"""On an H100, a norm that each block repeats added from 6% to 25%. So before a long GEMV, it runs by itself."""


@dataclass(frozen=True)
class GemvTile:
    """`m` rows by `panels * width` columns of each gate. A step takes `threads` runs of `run` terms."""

    m: int
    panels: int
    width: int
    threads: int
    run: int
    warps: int

    @property
    def n(self) -> int:
        return self.panels * self.width

    @property
    def k(self) -> int:
        return self.threads * self.run

    @property
    def reducing(self) -> GemvTile:
        """How the threads go through a reduction."""
        return self if self.run > 1 else replace(self, threads=32 * self.warps, run=4)

    def __str__(self) -> str:
        return f"gemv {self.m}x{self.n} w{self.warps}"


def has_few_rows(region: Region, setting: Setting) -> bool:
    """Whether it is a MatMul by large constant weights that will mostly run as a GEMV."""
    if not isinstance(region.anchor, MatMul) or not (weights := region.operands[1]).is_constant:
        return False
    is_large = weights.array is None or weights.array.size >= _FEWEST_WEIGHTS
    return is_large and setting.hint(sizes.product(region.shape[:-1])) <= MOST_ROWS


def takes(gemm: Gemm, setting: Setting) -> bool:
    is_plain = gemm.kind == "gemm" and gemm.arithmetic.itemsize > 1 and gemm.b.low is None
    is_large = gemm.b.is_packed and setting.hint(weight_count(gemm)) >= _FEWEST_WEIGHTS
    return is_plain and (is_large or gemm.b.encoding is not None)


def weight_count(gemm: Gemm) -> Size:
    return count_of((*gemm.batch, gemm.gate, gemm.n, gemm.b.k))


def decoding_guard(gemm: Gemm) -> Guard:
    extents = [count_of((*gemm.batch, *gemm.m, gemm.n)), gemm.b.k_extent]
    return fast_guard([*gemm.stores, *(Store(gemm.stores[0].buffer, 0, x) for x in gemm.elements)], extents)


def instruction_seconds(gemm: Gemm, per_weight: float, setting: Setting) -> float:
    rate = _LANES_PER_CYCLE * setting.gpu.multiprocessors * setting.gpu.hertz
    return setting.hint(weight_count(gemm)) * per_weight / rate


def _vectors_per_step(gemm: Gemm, tile: GemvTile) -> int:
    per_vector = 4 * gemm.b.encoding.per_word if gemm.b.encoding else VECTOR_BYTES // gemm.arithmetic.itemsize
    return max(gemm.gates * tile.n * tile.k // (32 * tile.warps * per_vector), 1)


def _tiles(gemm: Gemm, rows: int) -> Iterator[GemvTile]:
    vector, b = VECTOR_BYTES // gemm.arithmetic.itemsize, gemm.b
    for warps, count in itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16)):
        if b.encoding:
            yield GemvTile(rows, count, ENCODED_PANEL, 32 * warps, b.encoding.per_word, warps)
        elif isinstance(b.element, Load) and scalars.stride_along(b.element.offset, b.k) == 1:
            yield GemvTile(rows, count, 1, 32 * warps, vector, warps)
        elif 2 <= count <= 8:
            # With fewer elements than threads, Triton loads A straight into the weights' layout.
            yield GemvTile(rows, 1, count * vector, 16 * warps, 1, warps)


def _ranked(gemm: Gemm, rows: int, setting: Setting) -> list[GemvTile]:
    """The best keep the GPU busy, load their weights at once, and share each element of A among many columns."""
    k, n = setting.hint(gemm.b.k_extent), setting.hint(gemm.n_extent)
    reduced = max((setting.hint(count_of(each.axes)) for each in _reductions(gemm.a.element)), default=0)

    def unfitness(tile: GemvTile) -> float:
        steps, groups = -(-k // tile.k), -(-n // tile.n)
        warps = groups * setting.hint(count_of(gemm.batch)) * tile.warps
        idle = max(_BUSY_WARPS * setting.gpu.multiprocessors / warps, 1) ** 0.5
        rounds = math.ceil(steps * _vectors_per_step(gemm, tile) / _HELD_VECTORS)
        per_row, per_column = (2, 5) if gemm.b.encoding else (7, 3)  # They order the tiles as an H100 timed them.
        overhead = per_row / (gemm.gates * tile.n) + per_column / (steps * tile.run)
        return float(steps * tile.k / k * groups * tile.n / n * idle * (1 + rows * overhead) * rounds**0.2)

    def fits(tile: GemvTile) -> bool:
        sums = rows * gemm.gates * tile.n * tile.threads // (32 * tile.warps)
        return (
            sums <= _MOST_SUMS
            and _vectors_per_step(gemm, tile) <= _HELD_VECTORS
            and reduced <= _MOST_REDUCED_STEPS * tile.reducing.k
        )

    return sorted(filter(fits, _tiles(gemm, rows)), key=unfitness)


def _reductions(value: Scalar) -> list[Reduction]:
    return [part for part in scalars.walk([value]) if isinstance(part, Reduction)]


def _factored(a: GemmOperand) -> tuple[Scalar, Scalar]:
    """A's element as a float32, but for a factor of the whole row. So the sums need not wait for RMSNorm's."""
    one = scalars.literal(1, FLOAT32)

    def split(x: Scalar) -> tuple[Scalar, Scalar]:
        if _reductions(x) and a.k not in x.symbols:
            return one, scalars.convert(x, FLOAT32)
        if _reductions(x) and isinstance(x, Apply) and all(each.dtype in FLOATS for each in x.arguments):
            if x.op == "cast":
                return split(x.arguments[0])
            if x.op in ("mul", "div"):
                own, shared = (scalars.apply(x.op, *pair) for pair in zip(*map(split, x.arguments), strict=True))
                return own, shared
        return scalars.convert(x, FLOAT32), one

    own, shared = split(a.element)
    return (scalars.convert(a.element, FLOAT32), one) if _reductions(own) else (own, shared)


def gemv_candidates(gemm: Gemm, setting: Setting) -> list[Candidate]:
    """They hold for up to `MOST_ROWS` rows, and are made for the hinted number if that is no more."""
    reductions = _reductions(gemm.a.element)
    if any(gemm.a.k in x.symbols or not isinstance(count_of(x.axes), int) for x in reductions):
        return []
    m, guard = count_of(gemm.m), decoding_guard(gemm)
    hinted = setting.hint(m) if setting.hint(m) <= MOST_ROWS else 1
    passes = -(-hinted // _ROWS_PER_BLOCK)
    moving = setting.gpu.seconds_to_move(setting.hint(sizes.total(buffer.nbytes for buffer in gemm.operands)))
    per_weight = hinted + 3 * passes if gemm.b.encoding else _INSTRUCTIONS_PER_PRODUCT * hinted
    seconds = math.hypot(moving, instruction_seconds(gemm, per_weight, setting))
    seconds *= _REPEATED_NORM if reductions else 1
    return [
        Candidate(
            f"{tile}{' decoding' * bool(gemm.b.encoding)}",
            functools.partial(_launches, gemm, tile, setting, guard),
            seconds * (1 + rank / 64),
            Guard(guard.condition * sizes.less_equal(m, MOST_ROWS), guard.aligned),
            takes_few_rows=True,
        )
        for rank, tile in enumerate(_ranked(gemm, -(-hinted // passes), setting)[:_OFFERED])
    ]


def _launches(gemm: Gemm, tile: GemvTile, setting: Setting, guard: Guard) -> list[Launch]:
    return [_Kernel(gemm, tile, setting, guard).launch()]


def _runs(scope: Scope, tile: GemvTile, step: str) -> str:
    return scope.block.value(f"{step} * {tile.threads} + {blocks.lanes(scope, tile.threads, 0, 4)}")


def _terms(scope: Scope, tile: GemvTile, step: str) -> str:
    """A run is cut into vectors along the second dimension. Triton would deal a longer one to several threads."""
    length = min(tile.run, VECTOR_BYTES // FLOAT32.itemsize)
    vector, term = blocks.lanes(scope, tile.run // length, 1, 4), blocks.lanes(scope, length, 3, 4)
    return scope.block.value(f"{_runs(scope, tile, step)} * {tile.run} + {vector} * {length} + {term}")


class _Kernel:
    def __init__(self, gemm: Gemm, tile: GemvTile, setting: Setting, guard: Guard) -> None:
        self._gemm, self._tile, (self._element, self._row_factor) = gemm, tile, _factored(gemm.a)
        self._writer = setting.writer("gemv", guard, yields=True)
        self._run, self._place = sizes.new_axis(gemm.b.k_extent // tile.run), sizes.new_axis(tile.run)
        self._steps = -(-setting.hint(gemm.b.k_extent) // tile.k)
        self._held = min(self._steps, _HELD_VECTORS // _vectors_per_step(gemm, tile))
        self._counts = (
            count_of(gemm.batch),
            sizes.ceil_div(gemm.n_extent, tile.n),
            sizes.ceil_div(count_of(gemm.m), tile.m),
        )
        body = self._writer.body
        body.approximable = approximable_parts(gemm.stores, [gemm.a.element])
        if setting.gpu.has_pdl and not gemm.b.encoding:
            body.streamed = frozenset(part.buffer for part in scalars.walk([gemm.b.element]) if isinstance(part, Load))
        batch, column, row = blocks.program_index(body, self._counts)
        _, panel, lane, self._term = (
            blocks.lanes(body, length, dimension, 4)
            for dimension, length in enumerate((tile.threads, tile.panels, tile.width, tile.run))
        )
        scope = blocks.flattened(body, gemm.batch, batch, 1)[0]
        self._scope = along(scope, gemm.n, f"({column} * {tile.panels} + {panel}) * {tile.width} + {lane}", tile.n)
        self._rows = [
            blocks.flattened(self._scope, gemm.m, body.block.value(f"{row} * {tile.m} + {at}"), tile.m)[0]
            for at in range(tile.m)
        ]
        term = {gemm.b.k: self._run.size * tile.run + self._place.size}
        factors = (gemm.b.encoding.unscaled, gemm.b.encoding.scale) if gemm.b.encoding else (gemm.b.element,)
        self._factors = [scalars.convert(scalars.Substitution(term).scalar(x), FLOAT32) for x in factors]

    def launch(self) -> Launch:
        gemm, tile, scope = self._gemm, self._tile, self._scope
        loads = [part for part in scalars.walk(self._factors) if isinstance(part, Load)]
        for step in range(self._held):
            self._of_gates(scope, str(step), [load for load in loads if not scalars.lookups_in(load.sizes)])
        pdl.wait_between_loads(self._writer.wait, gemm.stores, self._rows)
        self._supply(self._element)
        zeros = f"tl.zeros(({tile.threads}, {tile.panels}, {tile.width}, 1), tl.float32)"
        totals = [[scope.block.variable(zeros) for _ in range(gemm.gates)] for _ in self._rows]
        for step in range(self._held):
            self._add(scope, str(step), totals)
        if self._held < self._steps:
            loop = scope.nested(f"for step in tl.range({self._held}, {self._steps}, loop_unroll_factor={self._held}):")
            self._add(loop, "step", totals)
        self._supply(self._row_factor)
        for row, sums in zip(self._rows, totals, strict=True):
            factor = row.scalar(self._row_factor)
            terms = [
                Term(row.block.value(f"tl.sum({x}, 0, keep_dims=True) * {factor}"), frozenset({gemm.n})) for x in sums
            ]
            row.accumulator = terms[0]
            for gate in gates_of(gemm.stores):
                row.give(gate, terms[gate.number])
        for row in self._rows:
            row.store_all(gemm.stores)
        return self._writer.launch((sizes.product(self._counts),), warps=tile.warps)

    def _supply(self, value: Scalar) -> None:
        for row, reduction in itertools.product(self._rows, _reductions(value)):
            row.give(reduction, self._reduce(row, reduction))

    def _of_gates(self, scope: Scope, step: str, parts: Sequence[Scalar]) -> list[list[Term]]:
        scope = along(
            along(scope, self._run, _runs(scope, self._tile, step), self._tile.threads), self._place, self._term, 1
        )
        gates = (scope.where({self._gemm.gate: gate}) for gate in range(self._gemm.gates))
        return [list(map(gate.scalar, parts)) for gate in gates]

    def _add(self, scope: Scope, step: str, totals: Sequence[Sequence[str]]) -> None:
        tile, a, weights = self._tile, self._gemm.a, self._of_gates(scope, step, self._factors)
        for row, sums in zip(self._rows, totals, strict=True):
            inner = row.where({})
            inner.block = scope.block
            terms = _terms(scope, tile, step)
            inner = along(inner, a.k, terms, tile.k)
            x = inner.spread(inner.scalar(self._element), Term(terms, frozenset({a.k})))
            if inside := inner.mask([a.k]):
                x = inner.emit("tl.where({}, {}, 0.0)", inside, x)
            x = inner.emit(f"{{}}.reshape({tile.threads}, 1, 1, {tile.run})", x)
            for total, (unscaled, *scale) in zip(sums, weights, strict=True):
                products = f"tl.sum({x} * {unscaled}, 3, keep_dims=True)"
                scope.block.line(f"{total} += {' * '.join(map(str, [products, *scale]))}")

    def _reduce(self, row: Scope, reduction: Reduction) -> Term:
        identity = row.scalar(scalars.literal(identity_of(reduction.op, reduction.dtype), reduction.dtype))
        total, combine = str(identity), spell_operation(reduction.op, reduction.dtype)
        tile = self._tile.reducing
        for step in range(-(-int(sizes.bounds(count_of(reduction.axes))[1]) // tile.k)):
            positions = _terms(row, tile, str(step))
            scope, axis = blocks.flattened(row, reduction.axes, positions, tile.k)
            terms = scope.spread(scope.scalar(reduction.body), Term(positions, frozenset({axis})))
            if inside := scope.mask([axis]):
                terms = scope.emit("tl.where({}, {}, {})", inside, terms, identity)
            total = row.block.value(combine.format(total, terms))
        for dimension in (3, 2, 1, 0):
            total = row.block.value(f"tl.reduce({total}, {dimension}, combine_{reduction.op})")
        return Term(total)
