"""The double-buffered main loop: while the warps multiply one step's tiles, the next step's are on their way.

There is no asynchronous copy before Ampere, so those wait in registers. The sums then pass through shared memory, a
slab at a time, so that the epilogue reads and writes whole runs of memory whatever the multiplier's layout.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.loops import scalars
from stoker.loops.kernels import Guard, Launch
from stoker.loops.nests import count_of, parts_of
from stoker.loops.scalars import Accumulator, Gate, Load, Reduction
from stoker.native import I32, Value
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.operations import approximable_parts
from stoker.targets.cuda.simt.multipliers import SLAB, Half2, Multiplier, Sums, widened
from stoker.targets.cuda.simt.scope import Run, Scope
from stoker.targets.cuda.simt.staging import Commit, Layout, Panels, Stage, double_buffer, runs_along, shares
from stoker.targets.cuda.simt.thread import Thread

_STEPS_AHEAD = 4
_RUN = 4
"""The results that a thread finishes at a time: 16 bytes of sums."""


@dataclass(frozen=True)
class Tile:
    """A block computes `m` by `n` sums, those of all gates, `k` terms at a time. Its warps are `down` by `across`."""

    m: int
    n: int
    k: int
    down: int
    across: int
    rows_first: bool = False
    """Whether blocks that run side by side share their columns, while A stays in the cache, or else their rows."""
    prefetches: bool = False
    """Whether B is asked into the L2 cache a few steps ahead."""

    @property
    def warps(self) -> int:
        return self.down * self.across

    @property
    def slab_pitch(self) -> int:
        """An odd multiple of 32 bytes, so that the pairs of four rows lie in different banks."""
        return 4 * self.n + 32

    def layouts(self, multiplier: Multiplier) -> tuple[Layout, Layout]:
        return multiplier.layout(self.m, self.k), multiplier.layout(self.n, self.k)

    def shared_bytes(self, multiplier: Multiplier, is_one_step: bool) -> int:
        stage = sum(layout.bytes for layout in self.layouts(multiplier))
        return max(stage if is_one_step else 2 * stage, SLAB * self.down * self.slab_pitch)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} w{self.down}x{self.across}"


def double_buffered_launch(
    gemm: Gemm, multiplier: Multiplier, tile: Tile, gpu: GpuModel, guard: Guard | None
) -> Launch:
    return _Kernel(gemm, multiplier, tile, gpu, guard).launch()


class _Kernel:
    def __init__(self, gemm: Gemm, multiplier: Multiplier, tile: Tile, gpu: GpuModel, guard: Guard | None) -> None:
        self._gemm, self._multiplier, self._tile, self._gpu = gemm, multiplier, tile, gpu
        self._f = f = Thread(gemm.kind, tile.warps, guard)
        self._columns, self._steps = tile.n // gemm.gates, sizes.ceil_div(gemm.a.k_extent, tile.k)
        self._counts = [
            count_of(gemm.batch),
            sizes.ceil_div(count_of(gemm.m), tile.m),
            sizes.ceil_div(gemm.n_extent, self._columns),
        ]
        order = -1 if tile.rows_first else 1
        batch, *place = f.place_in_grid([self._counts[0], *self._counts[1:][::order]])
        row, column = place[::order]
        self._first_row, self._first_column = row * tile.m, column * self._columns
        self._warp_row, self._warp_column = f.divide(f.warp, tile.across)
        scope, flat_batch = Scope(f, (item.buffer for item in gemm.stores)).flattened(gemm.batch)
        self._scope, self._row = scope.at({flat_batch: batch}).flattened(gemm.m)
        self._scope.approximable = approximable_parts(gemm.stores, [gemm.a.element])
        self._layouts = tile.layouts(multiplier)
        self._a = Stage(self._scope, gemm.a.element, self._row, gemm.a.k, self._layouts[0], gathers=gemm.gathers)
        b, layout = gemm.b, multiplier.layout(self._columns, tile.k)
        transposes = not runs_along(b.element, b.k) and runs_along(b.element, gemm.n)
        self._b = [
            Stage(self._scope.where({gemm.gate: gate}), b.element, gemm.n, b.k, layout, transposes=transposes)
            for gate in range(gemm.gates)
        ]

    def launch(self) -> Launch:
        f, tile, multiplier = self._f, self._tile, self._multiplier
        sums = multiplier.zeros(f, tile.m // tile.down, tile.n // tile.across)
        self._main_loop(sums)
        if isinstance(multiplier, Half2):
            self._mend_overflows(sums)
        self._epilogue(sums)
        return f.launch(sizes.product(self._counts), tile.shared_bytes(multiplier, self._steps == 1))

    # The main loop

    def _fetch(self, step: Value) -> list[Commit]:
        first = step * self._tile.k
        return [self._a.fetch(self._first_row, first), *(each.fetch(self._first_column, first) for each in self._b)]

    def _prefetch(self, step: Value) -> None:
        for each in self._b if self._tile.prefetches else ():
            each.prefetch(self._first_column, step * self._tile.k)

    def _panels(self, start: Value) -> tuple[Panels, Panels]:
        return Panels(self._layouts[0], start), Panels(self._layouts[1], start + self._layouts[0].bytes)

    def _commit(self, fetched: list[Commit], start: Value) -> None:
        a, b = self._panels(start)
        fetched[0](a)
        for gate, commit in enumerate(fetched[1:]):
            commit(b.from_row(gate * self._columns))
        self._f.barrier()

    def _multiply(self, multiplier: Multiplier, sums: Sums, start: Value) -> None:
        tile, (a, b) = self._tile, self._panels(start)
        a, b = (
            a.from_row(self._warp_row * (tile.m // tile.down)),
            b.from_row(self._warp_column * (tile.n // tile.across)),
        )
        multiplier.multiply(self._f, sums, a, b)

    def _main_loop(self, sums: Sums) -> None:
        f, size = self._f, sum(layout.bytes for layout in self._layouts)
        last = f.size(sizes.maximum(self._steps - 1, 0))
        fetched = self._fetch(f.size(0))
        for ahead in range(1, _STEPS_AHEAD):
            self._prefetch(f.size(ahead))
        self._commit(fetched, f.shared)
        if self._steps != 1:
            with f.loop(0, last) as step:
                current, following = double_buffer(f, f.shared, size, step)
                fetched = self._fetch(step + 1)
                self._prefetch(step + _STEPS_AHEAD)
                self._multiply(self._multiplier, sums, current)
                self._commit(fetched, following)
        self._multiply(self._multiplier, sums, double_buffer(f, f.shared, size, last)[0])

    def _mend_overflows(self, sums: Sums) -> None:
        """Sums a tile again in float32 if any of its sums is not finite, since FP16's range may be to blame."""
        f, every = self._f, list(itertools.chain(*sums))
        total = functools.reduce(operator.add, (each.value for each in every))
        with f.when(f.barrier_any(~(f.intrinsic("fabs", total) < math.inf))):
            for each in every:
                each.value = 0.0
            with f.loop(0, f.size(self._steps)) as step:
                self._commit(self._fetch(step), f.shared)
                self._multiply(widened(self._multiplier.left, self._gpu), sums, f.shared)
                f.barrier()

    # The epilogue

    def _mended(self, result: Scope, exact: Reduction, has_nan: Value, sums: Value) -> Value:
        f = self._f
        mended = f.variable(sums)
        with f.when(has_nan, is_rare=True):
            mended.value = f.constant(0, sums.type)
            scope, term = result.flattened(exact.axes)
            with f.loop(0, f.size(count_of(exact.axes))) as position:
                mended.value += scope.at({term: position}).afresh().scalar(exact.body)
        return mended.value

    def _epilogue(self, sums: Sums) -> None:
        f, gemm, tile, run = self._f, self._gemm, self._tile, Run(self._gemm.n, _RUN)
        parts, chunks = list(parts_of(gemm.stores)), self._columns // _RUN
        down = scalars.stride_along(gemm.stores[0].offset, gemm.n) != 1
        own = list(shares(f, SLAB * tile.down, chunks, down=down))
        scope, first = self._scope.along(run).afresh(), f.divide(self._first_column, _RUN)[0]
        places = {chunk.text: first + chunk.cast(f.index) for _, chunk, _ in own}
        columns = {key: scope.at({run.chunk: scope.clamped(run.chunk, at, chunks)}) for key, at in places.items()}
        for column in columns.values() if len(columns) == 1 else ():
            column.fetch(part for part in parts if isinstance(part, Load) and part.symbols.isdisjoint(gemm.m))
        total = functools.reduce(operator.add, (each.value for each in itertools.chain(*sums))) if gemm.exact else None
        has_nan = f.value(False) if total is None else f.barrier_any(total != total)
        corner = f.shared + self._warp_row * (SLAB * tile.slab_pitch) + self._warp_column * (4 * tile.n // tile.across)
        with f.loop(0, f.value(len(sums) // 2, I32)) as slab:
            results = []
            for row, chunk, is_own in own:
                within = (row >> 4) * (tile.m // tile.down) + slab * SLAB + (row & SLAB - 1)
                position = self._first_row + within.cast(f.index)
                result = columns[chunk.text].at({self._row: scope.clamped(self._row, position, tile.m)})
                result.fetch(parts)
                inside = scope.is_inside(self._row, position, tile.m) & is_own
                inside &= scope.is_inside(run.chunk, places[chunk.text], chunks)
                results.append((result, f.shared + row * tile.slab_pitch + chunk * (4 * _RUN), inside))
            f.barrier()
            for number in range(len(sums) // 2):
                with f.when(slab == number):
                    self._multiplier.spill(f, sums[2 * number : 2 * number + 2], corner, tile.slab_pitch)
            f.barrier()
            of = self._multiplier.accumulator.vector(_RUN)
            for result, address, inside in results:
                gates = [f.read("shared", of, address + 4 * self._columns * gate) for gate in range(gemm.gates)]
                gates = [self._mended(result, gemm.exact, has_nan, *gates)] if gemm.exact else gates
                for part in parts:
                    if isinstance(part, Accumulator):
                        result.give(part, gates[part.number if isinstance(part, Gate) else 0])
                result.store_all(gemm.stores, inside)
