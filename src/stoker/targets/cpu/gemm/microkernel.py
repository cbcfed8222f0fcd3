"""The register-tiled micro-kernel under every matmul, convolution and attention.

A tile of sums stays in registers while words of the left operand's rows, read where they lie, meet a panel of the right
operand, which is packed as `[words][columns]`. Each sum takes its terms in one order whatever tile it falls in, so
results depend neither on the number of threads nor on the other rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from stoker.ir import sizes
from stoker.ir.sizes import Size
from stoker.native import I64, PTR, Function, Machine, Module, Value, Variable
from stoker.targets.cpu.gemm import inner_product_steps
from stoker.targets.cpu.gemm.arithmetic import FLOATS, WORD, Arithmetic
from stoker.targets.cpu.kernel import PLACEHOLDER, CpuKernel, KernelWriter, exported
from stoker.targets.cpu.setting import CACHE_LINE

Item = TypeVar("Item")

PAIRED_RUN = 8
"""A paired tile's rows are interleaved in runs of so many words, so that they are read as one stream."""

FEW_PASSES = 2
"""Over a panel. With so few, a GEMM waits on memory."""

LISTED_LINES = 64

_BUSY_SUMS = 8  # Two multipliers with a latency of four cycles.
_MOST_ROWS = 12  # Each row takes a general register, and x86-64 has 15.
_MOST_VECTORS = _MOST_STREAMS = 4
_STEPS_AHEAD = 12
MOST_FREE_ROWS, _CYCLES_PER_FURTHER_ROW = 9, 0.25
"""Measured on Skylake, where 12x32 is 5 to 13% slower than 9x48 and 6x64."""


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` registers of sums. The last `paired` vectors use `inner_product`."""

    arithmetic: Arithmetic
    lanes: int
    rows: int
    vectors: int
    paired: int = 0
    has_avx512: bool = False

    def __str__(self) -> str:
        return f"{self.arithmetic.name} {self.rows}x{self.width}{' inner-product' if self.paired else ''}"

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def unroll(self) -> int:
        return PAIRED_RUN if self.paired else 4

    @property
    def gemv_panels(self) -> int:
        """How many panels one row needs to keep the multipliers busy."""
        return min(math.ceil(_BUSY_SUMS / self.vectors), _MOST_STREAMS)

    @property
    def step_bytes(self) -> int:
        """What one word of each column of a panel takes."""
        return self.width * WORD

    @property
    def outruns_prefetcher(self) -> bool:
        """Whether it reads a panel faster than the processor, by itself, brings that from the second-level cache."""
        return self.lanes >= 8 and self.vectors > 1 and self.arithmetic is FLOATS and not self.paired

    def count(self, rows: Size) -> Size:
        return sizes.ceil_div(rows, self.rows)

    def panels(self, columns: Size) -> Size:
        return sizes.ceil_div(columns, self.width)

    def heights(self, rows: Size) -> list[int]:
        """The heights that need code, tallest first. Rows are dealt evenly, so that no tile is left nearly empty."""
        if isinstance(rows, int):
            count = max(math.ceil(rows / self.rows), 1)
            return sorted({max(rows // count, 1), max(math.ceil(rows / count), 1)}, reverse=True)
        heights = [self.rows, self.rows - 1][: self.rows]
        # Below this height a tile waits on the multipliers' latency, so that a shorter one would be no faster.
        shortest = math.ceil(_BUSY_SUMS / self.vectors)
        while heights[-1] > shortest:
            heights.append(max(heights[-1] * 2 // 3, shortest))
        # With a free batch, rows come a picture at a time, so that few heights can occur.
        step = sizes.known_multiple(rows)
        totals = range(step, max(self.rows**2, step) + step * self.rows, step)
        occurring = {height for total in totals for height in self.heights(total)}
        return sorted({min(each for each in heights if each >= height) for height in occurring}, reverse=True)

    def cycles(self, rows: int, columns: int, words: int) -> float:
        count = math.ceil(rows / self.rows)
        height = rows / count
        loads = height + self.vectors * 1.5
        per_word = max(height * self.vectors * self.arithmetic.cycles, _BUSY_SUMS + 1, loads) / 2 + loads / 50
        per_word += max(height - MOST_FREE_ROWS, 0) * _CYCLES_PER_FURTHER_ROW
        return count * math.ceil(columns / self.width) * (words * per_word + height * (self.vectors * 1.5 + 2) + 20)


def tiles_for(arithmetic: Arithmetic, machine: Machine, rows: int, columns: int, words: int) -> list[Tile]:
    """The tiles that fit the registers, likeliest first."""
    # Without fused multiply-adds, each product needs a register on its way to the sum.
    unfused = machine.architecture == "x86_64" and not machine.has("fma")
    free = machine.registers - 1 - max(arithmetic.spare_registers, unfused)
    if machine.architecture == "aarch64":
        free -= 3  # Arm multiplies by a lane, so LLVM loads several rows' words ahead.
    tiles = []
    for vectors in range(1, _MOST_VECTORS + 1):
        tiles.append(Tile(arithmetic, machine.lanes, min((free - vectors) // vectors, _MOST_ROWS), vectors))
    return sorted(tiles, key=lambda tile: tile.cycles(rows, columns, words))


@dataclass(frozen=True)
class Depth:
    """The terms of a sum: a run of `words`, at each of a window's `taps`, which are a count and a stride in bytes."""

    words: Value
    taps: Sequence[tuple[Value | int, Value]] = ()


@dataclass(frozen=True)
class Prefetch:
    """Fetches `lines` cache lines from `address` in each unrolled step, and moves on by `pace` bytes."""

    address: Variable
    pace: Value
    lines: int

    def advance(self, f: Function) -> None:
        for line in range(self.lines):
            f.prefetch(self.address.value + line * CACHE_LINE, locality=2)
        self.address.value += self.pace


@dataclass(frozen=True)
class PrefetchList:
    """Fetches `per_step` of the `LISTED_LINES` addresses in `table` in each unrolled step, round and round."""

    table: Value
    per_step: int = 1


def prefetch_lines(tile: Tile, passes: int) -> int:
    """The lines to fetch at a time for the next panel to arrive during so many passes over this one."""
    return math.ceil(tile.unroll * tile.step_bytes / CACHE_LINE / passes)


def opaque(f: Function, address: Value) -> Value:
    """The same address, from an empty piece of assembly. Otherwise LLVM may work it out again inside the inner loop."""
    return f.emit(PTR, f'call ptr asm "", "=r,0"({address})')


def accumulate(
    f: Function,
    tile: Tile,
    rows: Sequence[Value],
    panels: Sequence[Value],
    depth: Depth,
    prefetch: Prefetch | None = None,
    so_far: Value | None = None,
    *,
    listed: PrefetchList | None = None,
    looks_ahead: bool = False,
) -> list[list[Value]]:
    """The vectors of sums for each of `panels` and in it each of `rows`. Both are the addresses of first words.

    They start from zero, or from those that lie at `so_far` in the same order. With `looks_ahead`, the panel's coming
    words are fetched into the first-level cache.
    """
    word, multiply = tile.arithmetic.word, tile.arithmetic.step
    vector, columns, together = word.vector(tile.lanes), range(tile.vectors), 2 if tile.paired else 1
    sums = [[[f.variable(0, vector) for _ in columns] for _ in rows] for _ in panels]
    for at, total in enumerate(total for lines in sums for line in lines for total in line):
        if so_far is not None:
            total.value = f.load(vector, so_far.at(at, vector))
    cursors = [f.variable(panel) for panel in panels]
    add_pairs = inner_product_steps.add_from_memory if tile.has_avx512 else inner_product_steps.add_in_registers

    def add_terms(starts: Sequence[Value], panel: Value, steps: range, lines: list[list[Value]]) -> None:
        right = [[f.load(vector, panel.at(step * tile.vectors + at, vector)) for step in steps] for at in columns]
        start, stop = steps.start * tile.step_bytes, steps.stop * tile.step_bytes
        for line in range(start + -start % CACHE_LINE, stop, CACHE_LINE) if looks_ahead else ():
            f.prefetch(panel + (_STEPS_AHEAD * tile.step_bytes + line))
        for row, totals in zip(starts, lines, strict=True):
            words = [row + step * WORD for step in steps]
            if tile.paired:
                totals[:] = add_pairs(f, totals, words, right, tile.paired)
            else:
                left = f.load(word, *words).splat(tile.lanes)
                totals[:] = [multiply(f, total, left, *part) for total, part in zip(totals, right, strict=True)]

    def take(offset: Value, count: int) -> None:
        starts = [row + offset * (tile.rows if tile.paired else 1) for row in rows]
        totals = [[[each.value for each in line] for line in lines] for lines in sums]
        places = [cursor.value for cursor in cursors]
        for first in range(0, count, together):
            for panel, lines in zip(places, totals, strict=True):
                add_terms(starts, panel, range(first, first + together), lines)
        for variable, total in zip(_flat(sums), _flat(totals), strict=True):
            variable.value = total
        for cursor, panel in zip(cursors, places, strict=True):
            cursor.value = panel + count * tile.step_bytes

    def run(offset: Value) -> None:
        unrolled = depth.words & -tile.unroll
        if unrolled.known != 0:
            with f.loop(0, unrolled * WORD, tile.unroll * WORD) as position:
                if prefetch is not None:
                    prefetch.advance(f)
                if listed is not None:
                    entry = position // (tile.unroll * WORD) * listed.per_step & LISTED_LINES - 1
                    for at in range(listed.per_step):
                        f.prefetch(f.load(PTR, listed.table.at(entry, PTR).at(at, PTR)))
                take(offset + position, tile.unroll)
        if tile.paired:
            return  # Its rows are whole runs.
        if depth.words.known is None:
            with f.loop(unrolled, depth.words) as position:
                take(offset + position * WORD, 1)
        elif rest := int(depth.words.known) % tile.unroll:
            take(offset + unrolled * WORD, rest)

    def visit(offset: Value, taps: Sequence[tuple[Value | int, Value]]) -> None:
        if not taps:
            run(offset)
            return
        (count, stride), *inner = taps
        with f.loop(0, count) as tap:
            visit(offset + tap * stride, inner)

    visit(f.value(0), depth.taps)
    return [[total.value for total in line] for lines in sums for line in lines]


def _flat(panels: Sequence[Sequence[Sequence[Item]]]) -> list[Item]:
    return [item for lines in panels for line in lines for item in line]


def set_aside(f: Function, sums: Sequence[Sequence[Value]], target: Value) -> None:
    for at, total in enumerate(_flat([sums])):
        f.store(total, target.at(at, total.type))


def accumulate_aside(
    writer: KernelWriter,
    tile: Tile,
    rows: Sequence[Value],
    panels: Sequence[Value],
    depth: Depth,
    prefetch: Prefetch | None,
    target: Value,
    *,
    is_usual: bool = True,
    adds: bool = False,
    spacing: tuple[int, int] = (1, 0),
    table: Value | None = None,
) -> None:
    """As `accumulate` and `set_aside`, by a call of a function that all layers share. Compiling it is most of the work
    of compiling a GEMM, and the call takes a few cycles of a tile's thousands. One that `adds` starts from `target`.
    `spacing` builds in that so many of the first rows lie so many bytes apart. `table` is a `PrefetchList`'s.
    """
    taps = depth.taps or [(1, writer.f.value(0))]
    lines = prefetch.lines if prefetch else 0
    if not is_usual:
        lines = prefetch_lines(tile, FEW_PASSES)  # One version serves the heights that only odd sizes take.
    has_list = table is not None and is_usual
    callee = _shared_microkernel(tile, len(rows), len(panels), len(taps), lines, adds, spacing, has_list)
    fetched = (prefetch.address.value, prefetch.pace) if prefetch else (target, 0)
    numbers = depth.words, *(number for tap in taps for number in tap)
    reached = writer.call(
        callee, *fetched, target if table is None else table, *rows, *panels, target, *numbers, returns=PTR
    )
    if prefetch:
        prefetch.address.value = reached


@functools.cache
def _shared_microkernel(
    tile: Tile, height: int, streams: int, levels: int, lines: int, adds: bool, spacing: tuple[int, int], has_list: bool
) -> CpuKernel:
    """It returns the address that prefetching has reached."""
    module, pointers = Module(), height + streams + 1
    f = module.function(PLACEHOLDER.name, [PTR, I64, PTR, *[PTR] * pointers, *[I64] * (1 + 2 * levels)], PTR)
    address, pace, table, *rest = f.parameters
    (*starts, target), (words, *taps) = rest[:pointers], rest[pointers:]
    count, stride = (height, PAIRED_RUN * WORD) if tile.paired else spacing
    starts[:count] = [starts[0] + at * stride for at in range(count)]
    depth = Depth(words, list(zip(taps[::2], taps[1::2], strict=True)))
    prefetch = Prefetch(f.variable(address), pace, lines)
    so_far, looks_ahead = target if adds else None, tile.outruns_prefetcher and 2 * height > tile.rows
    operands, listed = (starts[:height], starts[height:], depth), PrefetchList(table) if has_list else None
    sums = accumulate(f, tile, *operands, prefetch if lines else None, so_far, listed=listed, looks_ahead=looks_ahead)
    set_aside(f, sums, target)
    f.return_(prefetch.address.value)
    return exported(module, f"microkernel_{height}x{tile.width}")
