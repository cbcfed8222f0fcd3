"""A recurrence as one kernel. A sequence, which is one group's block of rows, is taken through all steps by a team.

Each member has a share of the columns, whose weights so stay in its cache. It takes them forwards and backwards in
turn, so that if they exceed the cache, the part that is still there is used first. A member claims its share in each
round, and those that others are late for. Nobody waits for a thread that has not started, so any number will do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT64
from stoker.ir.graph import Value as Tensor
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, whole
from stoker.loops.kernels import THREADS, Candidate, Launch
from stoker.loops.nests import Nest, Store, store
from stoker.loops.recurrence import Recurrence
from stoker.loops.regions import Region
from stoker.loops.scalars import Load, Scalar, Substitution, extent_of
from stoker.native import I32, I64, Function, Value
from stoker.targets.cpu.epilogue import Stores, accumulator, first_lanes
from stoker.targets.cpu.gemm import arithmetic, microkernel
from stoker.targets.cpu.gemm.macrokernel import PackedGemm, TileWriter
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.nests import render_nest
from stoker.targets.cpu.pool import pause
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import CACHE_LINE, CYCLE, Setting, address, scratch, thread_axis, unravel

_MOST_ROWS = 48
"""So many share a pass over the weights, which then takes longer to multiply than to fetch."""
_TILES_OFFERED = 2
_LINE = 2 * CACHE_LINE // INT64.itemsize
_PATIENCE, _SPINS_PER_YIELD = 128, 1024
# For estimates, and the least that is worth handing to another member.
_MEETING_CYCLES, _CACHE_BYTES, _BYTES_PER_CYCLE = 1000, 1 << 20, 8


@dataclass(frozen=True)
class _Plan:
    """With `in_turn`, all threads take one sequence after another. With `splits_rows`, they rather take one each."""

    tile: Tile
    in_turn: bool
    splits_rows: bool

    def __str__(self) -> str:
        return f"recurrence {self.tile}{' in turn' * self.in_turn}{' by rows' * self.splits_rows}"


def recurrence_candidates(region: Region, recurrence: Recurrence, setting: Setting) -> Iterator[Candidate]:
    kind = arithmetic.for_floats((x.dtype for x in region.operands), recurrence.width, setting.machine)
    rows = min(setting.hint(extent_of(recurrence.row)), _MOST_ROWS)
    manners = [(False, False), (False, True), (True, False)] if setting.threads > 1 else [(False, False)]
    tiles = microkernel.tiles_for(kind, setting.machine, rows, recurrence.width, recurrence.width // kind.group)
    for in_turn, splits_rows in manners:
        if not (in_turn and recurrence.groups == 1) and not (splits_rows and rows == 1):
            plans = (_Plan(tile, in_turn, splits_rows) for tile in tiles)
            kernels = {plan: _Kernel(region, recurrence, plan, setting) for plan in plans}
            for plan, kernel in sorted(kernels.items(), key=lambda pair: pair[1].cost)[:_TILES_OFFERED]:
                yield Candidate(str(plan), kernel.launches, kernel.cost)


class _Kernel:
    def __init__(self, region: Region, recurrence: Recurrence, plan: _Plan, setting: Setting) -> None:
        self._region, self._recurrence, self._setting, self._tile = region, recurrence, setting, plan.tile
        tile, rows, width, groups = plan.tile, extent_of(recurrence.row), recurrence.width, recurrence.groups
        gates = [phase.gates for phase in recurrence.phases]
        self._panels, self._words = -(-width // tile.width), width // tile.arithmetic.group
        self._blocks = sizes.ceil_div(rows, _MOST_ROWS)
        if plan.splits_rows:
            self._blocks = sizes.maximum(self._blocks, sizes.minimum(sizes.ceil_div(THREADS.size, groups), rows))
        self._first, self._count = sizes.new_axis(rows, "first"), Symbol("count", 1, _MOST_ROWS)
        self._rows = rows if isinstance(rows, int) and self._blocks == 1 else self._count.size
        sequences, height = groups * self._blocks, sizes.ceil_div(rows, sizes.maximum(self._blocks, 1))

        work = sum(gates) * self._panels * tile.vectors * self._words * sizes.maximum(height, 2) // 2
        threads = THREADS.size if plan.in_turn else THREADS.size // sizes.maximum(sequences, 1)
        most = sizes.minimum(work // (2 * _MEETING_CYCLES * len(gates)), self._panels)
        self._members = sizes.maximum(sizes.minimum(threads, most), 1)
        self._member, self._block = sizes.new_axis(self._members), sizes.new_axis(self._blocks)

        self._thread, self._slot = thread_axis(), sizes.new_axis(2)
        self._sums = scratch(self._thread, _MOST_ROWS * max(gates) * tile.width, "sums")
        # An odd length keeps the rows out of each other's cache sets.
        stride = sizes.round_up(width, 32) + 16
        self._exchange = whole(Buffer(tile.arithmetic.left, (2, groups, rows, stride), name="exchange"))
        self._meetings = whole(Buffer(INT64, (groups, self._blocks, self._members + 1, _LINE), name="meetings"))

        def hint(size: Size) -> int:
            return setting.hint(sizes.substitute(size, {THREADS: setting.threads}))

        members, turns = hint(self._members), -(-hint(sequences * self._members) // setting.threads)
        own = sum(gates) * -(-self._panels // members)
        uncached = max(own * self._words * tile.step_bytes - _CACHE_BYTES, 0)
        # Only the first tile's pass over a panel hides the time that fetching it takes.
        each_pass = own * tile.cycles(hint(height), tile.width, self._words) / (passes := hint(tile.count(height)))
        step = max(each_pass, uncached / _BYTES_PER_CYCLE) + (passes - 1) * each_pass
        self.cost = CYCLE * hint(extent_of(recurrence.step)) * turns * (step + _MEETING_CYCLES * (members > 1))

    def launches(self) -> list[Launch]:
        recurrence, meetings, machine = self._recurrence, self._meetings.buffer, self._setting.machine
        word = sizes.new_axis(meetings.count)
        nests = [
            Nest(recurrence.axes, (), (*recurrence.start, self._handing(recurrence.first, 0))),
            Nest((word,), (), (Store(meetings, word.size, scalars.literal(0, INT64)),)),
        ]
        writer, axes = KernelWriter(machine, "recurrence"), (self._member, recurrence.group, self._block)
        with writer.f.loop(writer.begin, writer.end) as task:
            self._sequence(unravel(Scope(writer).at({self._thread: writer.thread}), task, axes))
        start = [launch for nest in nests for launch in render_nest(nest, machine, self._setting.hints)]
        return [*start, writer.launch(sizes.product(map(extent_of, axes)))]

    def _handing(self, value: Scalar, slot: Size) -> Store:
        index = slot, *(axis.size for axis in self._recurrence.axes)
        rounded = scalars.convert(scalars.convert(value, self._region.operands[0].dtype), FLOAT32)
        return store(self._exchange.buffer, self._exchange.at(index), rounded)

    def _sequence(self, scope: Scope) -> None:
        """A sequence has a count of the shares that are done, and for each share the first round that is unclaimed."""
        f, recurrence, size = scope.f, self._recurrence, scope.writer.argument
        rows, blocks, members = size(extent_of(recurrence.row)), size(self._blocks), size(self._members)
        block, member = scope.size(self._block.size), scope.size(self._member.size)
        first = block * rows // blocks
        scope = scope.at({self._first: first, self._count: (block + 1) * rows // blocks - first})
        done = address(scope, self._meetings.buffer, self._meetings.at((recurrence.group.size, self._block.size, 0, 0)))
        rounds, patience = size(extent_of(recurrence.step) * len(recurrence.phases)), f.variable(_PATIENCE)
        with f.while_():
            number = f.atomic_load(I64, done) // members
            with f.when(number >= rounds):
                f.break_()
            with f.loop(0, members) as turn:
                with f.when(turn == 1):
                    self._wait(f, done, (number + 1) * members, patience.value)
                    patience.value = _PATIENCE
                with f.when(f.atomic_load(I64, done) >= (number + 1) * members):
                    f.break_()
                share = (member + turn) % members
                claim = done.at((share + 1) * _LINE, I64)
                with f.when(f.atomic_load(I64, claim) == number), f.when(f.compare_exchange(claim, number, number + 1)):
                    self._share(scope, number, share, members)
                    f.atomic_update("add", done, 1)
                    patience.value = f.select(turn > 0, 0, patience.value)
            with f.while_(lambda: ~self._wait(f, done, (number + 1) * members, f.value(_SPINS_PER_YIELD))):
                f.call("sched_yield", returns=I32)

    def _wait(self, f: Function, done: Value, wanted: Value, spins: Value) -> Value:
        """Spins for a while, and tells whether the count was reached."""
        with f.loop(0, spins):
            with f.when(f.atomic_load(I64, done) >= wanted):
                f.break_()
            pause(f, self._setting.machine)
        return f.atomic_load(I64, done) >= wanted

    def _share(self, scope: Scope, number: Value, share: Value, members: Value) -> None:
        f, count = scope.f, len(self._recurrence.phases)
        step = number // count
        start, stop = (each * self._panels // members for each in (share, share + 1))
        scope = scope.at({self._recurrence.step: step, self._slot: number & 1})
        for phase in range(count):
            with f.when(number % count == phase), f.loop(0, stop - start) as at:
                panel = f.select(step & 1 == 0, start + at, stop - 1 - at)
                self._prefetch_for_finish(scope, phase, panel)
                self._multiply(scope, phase, panel, step & 1 == 0)
                self._finish(scope, phase, panel)

    def _packed(self, phase: int) -> Buffer:
        """As `[groups, panels, gates, words, columns, word]`."""
        recurrence, tile, dtype = self._recurrence, self._tile, self._region.operands[phase].dtype
        kind, gates = tile.arithmetic, recurrence.phases[phase].gates

        def arrange(weights: Tensor) -> Tensor:
            padded = shaping.pad(recurrence.matrices(weights), [0] * 4, [0, 0, 0, -recurrence.width % tile.width])
            cut = shaping.reshape(padded, (recurrence.groups, self._words, kind.group, gates, self._panels, tile.width))
            return functions.cast(functions.cast(shaping.transpose(cut, (0, 4, 3, 1, 5, 2)), dtype), kind.right)

        return self._region.operands[phase].packed(arrange)

    def _sum_at(self, phase: int, row: Size, column: Size) -> Size:
        return self._sums.offset + row * self._recurrence.phases[phase].gates * self._tile.width + column

    def _multiply(self, scope: Scope, phase: int, panel: Value, is_forwards: Value) -> None:
        """Sets aside the sums of each gate for one panel's columns."""
        f, recurrence, tile, packed = scope.f, self._recurrence, self._tile, self._packed(phase)
        gates, group = recurrence.phases[phase].gates, recurrence.group.size

        def set_aside(row: Size, column: Size) -> Stores:
            return [store(self._sums.buffer, self._sum_at(phase, row, column), accumulator(FLOAT32, row, column))]

        def row_start(row: Size) -> Size:
            return self._exchange.at((self._slot.size, group, self._first.size + row, 0))

        offset, left = whole(packed).at((group, 0, 0, 0, 0, 0)), self._exchange.buffer
        gemm = PackedGemm(tile, self._rows, gates * tile.width, self._words, left, row_start, packed, offset, set_aside)
        scope = scope.at({})
        weights, each, tiles = address(scope, packed, offset), scope.size(gemm.panel_bytes), scope.size(gemm.tiles)
        writer = TileWriter(scope, gemm)
        # The weights are one stream, which the processor follows by itself. Prefetching them only took time.
        with f.loop(0, gates) as turn, f.loop(0, tiles) as number:
            gate = f.select(is_forwards, turn, gates - 1 - turn)
            writer.write(number, gate * tile.width, weights + (panel * gates + gate) * each, None)

    def _prefetch_for_finish(self, scope: Scope, number: int, panel: Value) -> None:
        """Starts to fetch what only this step reads or writes, and so is in no cache."""
        f, recurrence, phase, width = scope.f, self._recurrence, self._recurrence.phases[number], self._tile.width
        accesses: list[Load | Store] = [*phase.loads, *phase.stores]
        places = [
            (each.buffer, each.offset)
            for each in accesses
            if recurrence.step in sizes.symbols_of([each.offset])
            and scalars.stride_along(each.offset, recurrence.column) == 1
        ]
        first = scope.at({}).size(self._first.size)
        with f.loop(first, first + scope.at({}).size(self._rows)) as row:
            line = scope.at({recurrence.row: row, recurrence.column: panel * width})
            for buffer, offset in dict.fromkeys(places):
                for at in range(0, width * buffer.dtype.itemsize, CACHE_LINE):
                    f.prefetch(address(line, buffer, offset) + at, locality=2)

    def _finish(self, scope: Scope, number: int, panel: Value) -> None:
        f, recurrence, tile, phase = scope.f, self._recurrence, self._tile, self._recurrence.phases[number]
        # Two vectors at once interleave their instructions, which hides the latency of the activations.
        lanes = tile.lanes * (2 if tile.vectors % 2 == 0 else 1)
        column, start = recurrence.column, Symbol("start")
        line, within = recurrence.row.size - self._first.size, column.size - start.size
        sums = {
            recurrence.sums(gate): scalars.load(
                self._sums.buffer, self._sum_at(number, line, gate * tile.width + within)
            )
            for gate in range(phase.gates)
        }
        stores = [self._handing(phase.handed, 1 - self._slot.size), *phase.stores]
        stores = [item.substituted(Substitution({}, sums)) for item in stores]
        scope = scope.at({start: panel * tile.width})
        first, stop = scope.size(self._first.size), f.minimum((panel + 1) * tile.width, recurrence.width)
        with f.loop(first, first + scope.size(self._rows)) as row, f.loop(panel * tile.width, stop, lanes) as at:
            mask = first_lanes(f, stop - at, lanes) if recurrence.width % lanes else None
            lanes = lanes if recurrence.width > 1 else 1
            place = {recurrence.row: row, column: at}
            scope.at(place, along=column, lanes=lanes, mask=mask).store(stores)
