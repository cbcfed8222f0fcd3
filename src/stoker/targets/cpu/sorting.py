"""The kernel for `Sort`. It picks the best of a row with a heap, and needs no workspace."""

from __future__ import annotations

from collections.abc import Callable

from stoker.ir import sizes
from stoker.ir.dtypes import DType
from stoker.ir.sizes import Size
from stoker.loops.buffers import Placement
from stoker.loops.kernels import Launch
from stoker.native import BOOL, I64, PTR, U64, Function, Machine, Type, Value
from stoker.targets.cpu.elements import from_memory, memory_type
from stoker.targets.cpu.kernel import KernelWriter

_ELEMENTS_PER_TASK = 2048


class _Ranking:
    """Orders the elements of a row.

    An entry is a word with an element's position in its low bits, and above them the leading bits of a key that rises
    with its rank. So most comparisons need no look at the row.
    """

    def __init__(self, writer: KernelWriter, dtype: DType, length: Size, descending: bool) -> None:
        self._writer, self._dtype, self._descending = writer, dtype, descending
        f = writer.f
        self._length = writer.argument(length)
        leading_zeros = f.call("llvm.ctlz.i64", self._length | 1, False, returns=U64)
        self._low_bits = f.constant(-1, U64) >> leading_zeros
        self._sift_down = self._write_sift_down()

    def element(self, f: Function, row: Value, position: Value) -> Value:
        stored = memory_type(self._dtype)
        return from_memory(f, self._writer.machine, f.load(stored, row.at(position, stored)), self._dtype)

    def position(self, entry: Value) -> Value:
        return (entry & self._low_bits).cast(I64)

    def precedes(self, row: Value, first: Value, second: Value) -> Value:
        return self._precedes(self._writer.f, row, self._low_bits, first, second)

    def _key(self, f: Function, x: Value) -> Value:
        unsigned = Type("unsigned", x.type.bits)
        sign = 1 << x.type.bits - 1
        if x.type.is_float:
            bits = (x + 0.0).bitcast(unsigned)  # The sum makes the two zeros equal.
            key = f.select(x != x, -1, f.select(bits >= sign, ~bits, bits | sign))
        else:
            key = x.cast(unsigned) ^ (sign if x.type.is_signed else 0)
        return (~key if self._descending else key).cast(U64) << 64 - x.type.bits

    def _precedes(self, f: Function, row: Value, low_bits: Value, first: Value, second: Value) -> Value:
        result = f.variable(first < second, BOOL)
        with f.when(first ^ second <= low_bits):
            left, right = (self._key(f, self.element(f, row, entry & low_bits)) for entry in (first, second))
            result.value = f.select(left == right, result.value, left < right)
        return result.value

    def _write_sift_down(self) -> Function:
        """Replaces the root of a heap, which is the entry that comes last."""
        f = self._writer.module.function("sift_down", [PTR, I64, U64, PTR, U64], internal=True, inline="never")
        heap, size, entry, row, low_bits = f.parameters
        hole = f.variable(0)
        with f.while_(lambda: 2 * hole.value + 1 < size):
            left = 2 * hole.value + 1
            right = f.minimum(left + 1, size - 1)
            first, second = (f.load(U64, heap.at(child, U64)) for child in (left, right))
            goes_right = self._precedes(f, row, low_bits, first, second)
            later = f.select(goes_right, second, first)
            with f.when(self._precedes(f, row, low_bits, later, entry)):
                f.break_()
            f.store(later, heap.at(hole.value, U64))
            hole.value = f.select(goes_right, right, left)
        f.store(entry, heap.at(hole.value, U64))
        return f

    def sort_best(self, row: Value, heap: Value, capacity: Value) -> Value:
        """Leaves in `heap` the first entries of the row, in order, up to `capacity` > 0. Returns how many."""
        f = self._writer.f
        size = f.variable(0)
        with f.loop(0, self._length) as position:
            element = self.element(f, row, position)
            entry = self._key(f, element) & ~self._low_bits | position.cast(U64)
            with f.when(size.value < capacity):
                self._sift_up(row, heap, size.value, entry)
                size.value += 1
            with f.otherwise(), f.when(self.precedes(row, entry, f.load(U64, heap))):
                f.call(self._sift_down.symbol, heap, capacity, entry, row, self._low_bits)
        with f.loop(1, size.value) as done:
            remaining = size.value - done
            last, displaced = f.load(U64, heap), f.load(U64, heap.at(remaining, U64))
            f.call(self._sift_down.symbol, heap, remaining, displaced, row, self._low_bits)
            f.store(last, heap.at(remaining, U64))
        return size.value

    def _sift_up(self, row: Value, heap: Value, size: Value, entry: Value) -> None:
        f = self._writer.f
        hole = f.variable(size)
        with f.while_(lambda: hole.value > 0):
            parent = (hole.value - 1) >> 1
            above = f.load(U64, heap.at(parent, U64))
            with f.when(self.precedes(row, entry, above)):
                f.break_()
            f.store(above, heap.at(hole.value, U64))
            hole.value = parent
        f.store(entry, heap.at(hole.value, U64))


def start_of(writer: KernelWriter, placement: Placement, elements: Value | int = 0) -> Value:
    offset = writer.argument(placement.offset) + elements
    return writer.argument(placement.buffer).at(offset, memory_type(placement.buffer.dtype))


def over_rows(writer: KernelWriter, rows: Size, length: Size, count: Size, body: Callable[[Value], None]) -> Launch:
    f, grain = writer.f, sizes.maximum(_ELEMENTS_PER_TASK // sizes.maximum(length, 1), 1)
    stop = f.minimum(writer.end * writer.argument(grain), writer.argument(rows))
    with f.loop(writer.begin * writer.argument(grain), stop) as row:
        body(row)
    return writer.launch(sizes.select(sizes.less(0, count), sizes.ceil_div(rows, grain), 0))


def sort_launch(machine: Machine, x: Placement, result: Placement, *, descending: bool) -> Launch:
    (rows, length), count = x.shape, result.shape[1]
    writer = KernelWriter(machine, "sort")
    f, ranking = writer.f, _Ranking(writer, x.buffer.dtype, length, descending)

    def sort_row(row: Value) -> None:
        heap = start_of(writer, result, row * writer.argument(count))
        source = start_of(writer, x, row * writer.argument(length))
        with f.loop(0, ranking.sort_best(source, heap, writer.argument(count))) as slot:
            f.store(ranking.position(f.load(U64, heap.at(slot, U64))), heap.at(slot, U64))

    return over_rows(writer, rows, length, count, sort_row)
