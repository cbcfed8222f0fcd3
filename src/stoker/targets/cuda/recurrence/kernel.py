"""The kernel. A unit of work is some columns of one group, for some of the rows; it stays with one block throughout.

A block holds its first unit's weights on the chip, and streams those of any others from the L2 cache. It has others if
the weights exceed the GPU, or if fewer blocks run than were launched. Both ways add in one order, to the same bits.
Blocks exchange each left operand through memory that has a place for every step, and that starts with all bits set.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import INT16, INT32
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, whole
from stoker.loops.kernels import Launch
from stoker.loops.nests import Nest, Store
from stoker.loops.recurrence import Recurrence
from stoker.loops.regions import Region
from stoker.loops.scalars import Apply, Scalar, apply, extent_of, literal
from stoker.targets.cuda.blocks import lanes, program_index
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.scheduler import along
from stoker.targets.cuda.nests import render_nest
from stoker.targets.cuda.operations import type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.writer import KernelWriter

MOST_COLUMNS, LEAST_CHUNK = 64, 32
_DEVICE = "stoker.targets.cuda.device.persistent"
_USUAL_CHUNK = 128
_MOST_AWAITED_PER_THREAD = 64
_PAST_L1 = "cache_modifier='.cg'"
"""The L1 cache could hold a line from before it was written."""
_PATIENCE = 256
"""Round trips to the L2 cache, or about 0.1 ms, for which a block waits for the others to start."""


@dataclass(frozen=True)
class Tile:
    """The rows are dealt to `parts` units, and a sum takes a `chunk` of its terms at a time.

    With no `arithmetic`, threads share those terms, as in a GEMV.
    """

    rows: int
    columns: int
    chunk: int
    parts: int
    warps: int
    holds: bool
    arithmetic: Arithmetic | None

    def __str__(self) -> str:
        manner = f"{'persistent' if self.holds else 'streamed'}{self.arithmetic.label if self.arithmetic else ' gemv'}"
        return f"recurrence {manner} {self.rows}x{self.columns}x{self.chunk} p{self.parts} w{self.warps}"

    def units(self, recurrence: Recurrence) -> int:
        return recurrence.groups * -(-recurrence.width // self.columns) * self.parts


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def default_chunk(width: int) -> int:
    return min(max(power_of_two(width), LEAST_CHUNK), _USUAL_CHUNK)


def padded_depth(width: int) -> int:
    return -(-width // default_chunk(width)) * default_chunk(width)


class Kernel:
    def __init__(self, region: Region, recurrence: Recurrence, tile: Tile, blocks: int, setting: Setting) -> None:
        self._region, self._recurrence, self._setting = region, recurrence, setting
        self._tile, self._blocks = tile, blocks
        self._dtype, self._depth = region.operands[0].dtype, padded_depth(recurrence.width)
        self._bits = INT16 if self._dtype.itemsize == 2 else INT32
        steps, groups, rows = map(extent_of, (recurrence.step, recurrence.group, recurrence.row))
        self._slots = steps * len(recurrence.phases) + 1
        self._exchange = whole(Buffer(self._bits, (self._slots, groups, rows, self._depth), name="exchange"))
        self._counters = Buffer(INT32, (2,), name="team")
        self.workspace = self._exchange.buffer.nbytes

    def launches(self) -> list[Launch]:
        prepared = [
            launch for nest in self._start() for launch in render_nest(nest, self._setting.hints, self._setting.gpu)
        ]
        return [*prepared, self._steps()]

    def _encoded(self, x: Scalar) -> Scalar:
        """The operand's bits. The one NaN that has all of them set becomes another."""
        bits = Apply(self._bits, "bitcast", (scalars.convert(x, self._dtype),))
        return apply("where", apply("eq", bits, literal(-1, self._bits)), literal(-2, self._bits), bits)

    def _start(self) -> list[Nest]:
        recurrence, exchange = self._recurrence, self._exchange
        axes = tuple(map(sizes.new_axis, exchange.shape))
        blank = scalars.choose(
            sizes.less(axes[3].size, recurrence.width), literal(-1, self._bits), literal(0, self._bits)
        )
        blanks = (Store(exchange.buffer, exchange.at([axis.size for axis in axes]), blank),)
        first = Store(exchange.buffer, self._place(0), self._encoded(recurrence.first))
        counter_axis = sizes.new_axis(2)
        counter = Store(self._counters, counter_axis.size, literal(0, INT32))
        return [
            Nest(_moving(axes), (), blanks),
            Nest(_moving(recurrence.axes), (), (*recurrence.start, first)),
            Nest((counter_axis,), (), (counter,)),
        ]

    def _place(self, slot: Size) -> Size:
        return self._exchange.at((slot, *(axis.size for axis in self._recurrence.axes)))

    def _packed(self, phase: int) -> Buffer:
        """As `[groups, columns, gates, terms]`, padded with zeros so that all tiles share it and none needs a mask."""
        recurrence, gates = self._recurrence, self._recurrence.phases[phase].gates
        spare = 0, -recurrence.width % MOST_COLUMNS, power_of_two(gates) - gates, self._depth - recurrence.width

        def arrange(weights: Value) -> Value:
            turned = shaping.transpose(recurrence.matrices(weights), (0, 3, 2, 1))
            return functions.cast(shaping.pad(turned, [0] * 4, spare), self._dtype)

        return self._region.operands[phase].packed(arrange)

    def _steps(self) -> Launch:
        recurrence, tile = self._recurrence, self._tile
        writer = KernelWriter("recurrence", self._setting.gpu, int32=False)
        writer.use(_DEVICE, "await_written", "join_team")
        if tile.arithmetic:
            tile.arithmetic.declare(writer)
        counters, units = writer.parameters.pointer(self._counters), tile.units(recurrence)
        writer.body.block.line(f"member, members = join_team({counters}, {self._blocks}, {_PATIENCE})")
        team = writer.body.nested("if member < members:")
        own = self._unit(team, "member")
        held = [
            [self._weights(team, own, phase, str(first)) for first in range(0, self._depth, self._tile.chunk)]
            for phase in range(len(recurrence.phases) * tile.holds)
        ]
        loop = team.nested(f"for step in range({team.size(extent_of(recurrence.step))}):")
        loop = along(loop, recurrence.step, "tl.cast(step, tl.int64)", 1)
        for phase in range(len(recurrence.phases)):
            if tile.holds:
                self._rows(loop, own, phase, held[phase])
            others = loop.nested(f"for unit in range(member{' + members' * tile.holds}, {units}, members):")
            self._rows(others, self._unit(others, "unit"), phase, None)
        return writer.launch((self._blocks,), warps=tile.warps, contracts=False)

    def _unit(self, scope: Scope, number: str) -> list[str]:
        """Its group, its part of the rows, and its tile of columns."""
        counts = self._recurrence.groups, self._tile.parts, -(-self._recurrence.width // self._tile.columns)
        return program_index(scope, counts, number)

    def _sum_count(self, phase: int) -> int:
        return self._tile.columns * power_of_two(self._recurrence.phases[phase].gates)

    def _weights(self, scope: Scope, unit: Sequence[str], phase: int, first: str) -> str:
        buffer, count, (group, _, columns) = self._packed(phase), self._sum_count(phase), unit
        start = f"{group} * {sizes.product(buffer.shape[1:])} + {columns} * {count * self._depth} + {first}"
        offsets = f"{lanes(scope, count, 0, 2)} * {self._depth} + {lanes(scope, self._tile.chunk, 1, 2)}"
        loaded = scope.block.value(f"tl.load({scope.parameters.pointer(buffer)} + ({start}) + ({offsets}))")
        arithmetic = self._tile.arithmetic
        return scope.block.value(
            arithmetic.prepared(f"tl.trans({loaded})") if arithmetic else f"{loaded}.to(tl.float32)"
        )

    def _rows(self, scope: Scope, unit: Sequence[str], number: int, held: Sequence[str] | None) -> None:
        """One phase of one step, for a unit."""
        recurrence, tile, (group, part, columns) = self._recurrence, self._tile, unit
        phase, rows, stride = recurrence.phases[number], extent_of(recurrence.row), tile.rows * tile.parts
        first = scope.block.value(f"{part} * {tile.rows}")
        if not sizes.at_most(rows, stride):
            scope, first = scope.nested(f"for row in range({first}, {scope.size(rows)}, {stride}):"), "row"
        scope = along(scope, recurrence.group, group, 1)
        row = scope.block.value(f"{first} + {lanes(scope, tile.rows, 0, 2)}")
        scope = along(scope, recurrence.row, row, stride)
        scope = along(
            scope, recurrence.column, f"{columns} * {tile.columns} + {lanes(scope, tile.columns, 1, 2)}", tile.columns
        )
        for load in phase.loads:
            scope.scalar(load)
        slot = recurrence.step.size * len(recurrence.phases) + number
        start = scope.size(self._exchange.at((slot, recurrence.group.size, 0, 0)))
        lines = scope.block.value(
            f"{scope.parameters.pointer(self._exchange.buffer)} + {start} + {row} * {self._depth}"
        )
        sums = self._sums(scope, unit, number, held, lines, scope.block.value(f"{row} < {scope.size(rows)}"))
        for gate, block in enumerate(self._gates(scope, sums, self._sum_count(number))[: phase.gates]):
            scope.give(recurrence.sums(gate), Term(block, frozenset({recurrence.row, recurrence.column})))
        # The others wait for what is handed on, so that goes first.
        scope.store_all(
            [Store(self._exchange.buffer, self._place(slot + 1), self._encoded(phase.handed)), *phase.stores]
        )
        scope.block.line("tl.debug_barrier()")

    def _sums(
        self, scope: Scope, unit: Sequence[str], phase: int, held: Sequence[str] | None, lines: str, mask: str
    ) -> str:
        tile, arithmetic, count, chunk = self._tile, self._tile.arithmetic, self._sum_count(phase), self._tile.chunk

        def load(at: Scope, first: str | int, manner: str) -> str:
            return f"tl.load({lines} + ({first} + {lanes(at, chunk, 1, 2)}), {mask}, 0, {manner})"

        def add(at: Scope, bits: str, weights: str) -> None:
            x = f"{bits}.to({type_name(self._dtype)}, bitcast=True)"
            if arithmetic:
                at.block.line(f"{total} = {arithmetic.multiply_add(arithmetic.prepared(x), weights, total)}")
            else:
                at.block.line(f"{total} = multiply_add({x}.to(tl.float32)[:, None, :], {weights}[None, :, :], {total})")

        total = scope.block.variable(f"tl.zeros(({tile.rows}, {count}, {'' if arithmetic else chunk}), tl.float32)")
        firsts = range(0, self._depth, chunk)
        if held is not None and tile.rows * chunk >= 32 * tile.warps:
            # No two threads load the same element, so what one of them has seen is all that there is to see.
            blocks = self._polled(scope, [load(scope, first, "volatile=True") for first in firsts])
        else:
            self._await(scope, lines, mask)
            blocks = [scope.block.variable(load(scope, first, _PAST_L1)) for first in firsts if held is not None]
        scope.block.line("tl.debug_barrier()")
        for bits, weights in zip(blocks, held or (), strict=True):
            add(scope, bits, weights)
        if held is None:
            loop = scope.nested(
                f"for term in tl.range(0, {self._depth}, {chunk}, num_stages={1 if tile.holds else 3}):"
            )
            add(loop, load(loop, "term", _PAST_L1), self._weights(loop, unit, phase, "term"))
        return total if arithmetic else scope.block.variable(f"tl.sum({total}, 2)")

    @staticmethod
    def _polled(scope: Scope, loads: Sequence[str]) -> list[str]:
        blocks = list(map(scope.block.variable, loads))
        is_missing = " | ".join(f"({block} == -1)" for block in blocks)
        again = scope.nested(f"while tl.max(({is_missing}).to(tl.int32)) != 0:")
        for block, load in zip(blocks, loads, strict=True):
            again.block.line(f"{block} = {load}")
        return blocks

    def _await(self, scope: Scope, lines: str, mask: str) -> None:
        tile, depth = self._tile, self._depth
        width = min(power_of_two(depth), max(_MOST_AWAITED_PER_THREAD * 32 * tile.warps // tile.rows, self._tile.chunk))
        for first in range(0, depth, width):
            terms = scope.block.value(f"{first} + {lanes(scope, width, 1, 2)}")
            scope.block.line(f"await_written({lines} + {terms}, {mask} & ({terms} < {depth}))")

    def _gates(self, scope: Scope, sums: str, count: int) -> list[str]:
        """The gates take turns along the `count` columns."""
        if count == self._tile.columns:
            return [sums]
        pair = scope.block.variable(f"tl.split(tl.reshape({sums}, {self._tile.rows}, {count // 2}, 2))")
        even, odd = (self._gates(scope, scope.block.variable(f"{pair}[{half}]"), count // 2) for half in (0, 1))
        return [gate for both in zip(even, odd, strict=True) for gate in both]


def _moving(axes: Sequence[sizes.Symbol]) -> tuple[sizes.Symbol, ...]:
    return tuple(axis for axis in axes if extent_of(axis) != 1)
