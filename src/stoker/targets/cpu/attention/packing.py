"""Packing the keys and the values of one attention head into panels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Placement
from stoker.native import F32, U32, Function, Value
from stoker.targets.cpu.epilogue import first_lanes
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import CACHE_LINE, Scratch, address

ROWS_AHEAD = 8
"""A head's rows lie too far apart for the processor to prefetch them by itself."""


@dataclass(frozen=True)
class Head:
    """One matrix of an operand, `rows` by `length`."""

    placement: Placement
    index: tuple[Size, Size]
    rows: Size
    length: int

    def floats(self, scope: Scope, row: Value, first: Value, is_whole: bool) -> Value:
        """A vector of a row's elements as float32, with zeros beyond its end."""
        lanes = scope.writer.machine.lanes
        line, element = sizes.new_axis(self.rows), Symbol("element")
        loaded = scalars.load(self.placement.buffer, self.placement.at((*self.index, line.size, element.size)))
        mask = None if is_whole else first_lanes(scope.f, self.length - first, lanes)
        value = scope.at({line: row, element: first}, along=element, lanes=lanes, mask=mask).value(loaded)
        if value.type.lanes == 1 and mask is not None:  # With a stride of 0, one element is loaded without the mask.
            return scope.f.select(mask, value.splat(lanes), scope.f.constant(0, F32.vector(lanes)))
        return value.splat(lanes)

    def prefetch(self, scope: Scope, row: Value) -> None:
        """The row need not exist."""
        line, buffer = Symbol("line"), self.placement.buffer
        start = address(scope.at({line: row}), buffer, self.placement.at((*self.index, line.size, 0)))
        for offset in range(0, self.length * buffer.dtype.itemsize, CACHE_LINE):
            scope.f.prefetch(start + offset)

    def pairs(self, scope: Scope, row: Value, first: Value, is_whole: bool) -> Value:
        """A vector of a row's words as they lie, each of two 16-bit elements."""
        lanes, line = scope.writer.machine.lanes, sizes.new_axis(self.rows)
        start = address(scope.at({line: row}), self.placement.buffer, self.placement.at((*self.index, line.size, 0)))
        mask = None if is_whole else first_lanes(scope.f, self.length // 2 - first, lanes)
        return scope.f.load(F32.vector(lanes), start.at(first, F32), mask=mask)


def _transposed(f: Function, vectors: Sequence[Value]) -> list[Value]:
    """Transposes a square of lanes, by swapping ever smaller blocks across its diagonal."""
    rows, lanes = list(vectors), len(vectors)
    for block in (lanes >> level for level in range(1, lanes.bit_length())):
        low = [lane - block + lanes if lane & block else lane for lane in range(lanes)]
        for upper in (row for row in range(lanes) if not row & block):
            pair = rows[upper], rows[upper + block]
            rows[upper], rows[upper + block] = f.shuffle(*pair, low), f.shuffle(*pair, [at + block for at in low])
    return rows


def pack_keys(scope: Scope, keys: Head, tile: Tile, packed: Scratch) -> None:
    f, lanes, words = scope.f, tile.lanes, keys.length // tile.arithmetic.group
    load = keys.floats if tile.arithmetic.group == 1 else keys.pairs
    target, count = address(scope, packed.buffer, packed.offset), scope.size(keys.rows)
    with f.loop(0, scope.size(sizes.round_up(keys.rows, tile.width)), lanes) as key:
        column = target.at(key // tile.width * tile.width * words + key % tile.width, F32)
        with f.loop(key + lanes, key + 2 * lanes) as coming:
            keys.prefetch(scope, coming)
        rows = [f.minimum(key + lane, count - 1) for lane in range(lanes)]

        def transpose(first: Value, length: int) -> None:
            square = _transposed(f, [load(scope, row, first, length == lanes) for row in rows])
            for at, vector in enumerate(square[:length]):
                f.store(vector, column.at((first + at) * tile.width, F32))

        whole, rest = divmod(words, lanes)
        with f.loop(0, whole * lanes, lanes) as first:
            transpose(first, lanes)
        if rest:
            transpose(f.value(whole * lanes), rest)


def pack_values(scope: Scope, values: Head, tile: Tile, packed: Scratch) -> None:
    f, group, is_whole = scope.f, tile.arithmetic.group, values.length % tile.width == 0
    count, words = (scope.size(n) for n in (values.rows, sizes.ceil_div(values.rows, group)))
    target = address(scope, packed.buffer, packed.offset)
    with f.loop(0, words) as word:
        row = word * group
        for ahead in range(ROWS_AHEAD, ROWS_AHEAD + group):
            values.prefetch(scope, row + ahead)
        with f.loop(0, math.ceil(values.length / tile.width)) as panel:
            for start in range(0, tile.width, tile.lanes):
                first = panel * tile.width + start
                vector = values.floats(scope, row, first, is_whole)
                if group == 2:
                    following = values.floats(scope, f.minimum(row + 1, count - 1), first, is_whole)
                    vector = vector.bitcast(U32) >> 16 | f.select(row + 1 < count, following, 0).bitcast(U32)
                f.store(vector, target.at((panel * words + word) * tile.width + start, F32))
