"""The kernel for `NMS`: greedy NMS, which needs no workspace.

It usually ends long before it has seen every candidate, so they come off a heap and are never sorted. Each is compared
with a vector of the boxes that were kept at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

from stoker.loops.buffers import Placement
from stoker.loops.kernels import Launch
from stoker.native import F32, I32, I64, PTR, U32, U64, Function, Machine, Value
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.sorting import over_rows, start_of

# What the stack holds. Further candidates take another pass over the scores, and further boxes are read one by one.
_HEAP, _PLANES = 2048, 1024
_POSITION = (1 << 32) - 1


class _Candidates:
    """A heap of words that rise with a candidate's rank: its score's bits, and below them its inverted position."""

    def __init__(self, writer: KernelWriter) -> None:
        self._f, self._lanes = writer.f, writer.machine.lanes
        self._heap, self.size = writer.f.stack(U64, _HEAP), writer.f.variable(0)
        self._sift_down = _write_sift_down(writer)

    def gather(self, scores: Value, length: Value, floor: Value, below: Value) -> Value:
        """Takes the best of those that score above `floor` and rank `below` this. Returns whether any were left out."""
        f, size, is_full = self._f, self.size, self._f.variable(False)
        size.value = 0
        with f.loop(0, length, self._lanes) as first:
            with f.when(first + self._lanes <= length):
                some = f.load(F32.vector(self._lanes), scores.at(first, F32))
                with f.when(~f.reduce("or", some > floor)):
                    f.continue_()
            with f.loop(first, f.minimum(first + self._lanes, length)) as position:
                score = f.load(F32, scores.at(position, F32))
                bits = (score + 0.0).bitcast(U32)  # The sum makes the two zeros equal.
                entry = (
                    f.select(bits >= 1 << 31, ~bits, bits | 1 << 31).cast(U64) << 32 | position.cast(U64) ^ _POSITION
                )
                is_admitted = (score > floor) & (entry < below)
                with f.when(size.value < _HEAP):
                    f.store(entry, self._heap.at(size.value, U64))
                    size.value += is_admitted.cast(I64)
                with f.otherwise(), f.when(is_admitted):
                    with f.when(~is_full.value):
                        self._heapify(worst_first=True)
                        is_full.value = True
                    with f.when(entry > f.load(U64, self._heap)):
                        self._sift(f.value(0), entry, worst_first=True)
        self._heapify(worst_first=False)
        return is_full.value

    def pop(self) -> Value:
        best = self._f.load(U64, self._heap)
        self.size.value -= 1
        self._sift(self._f.value(0), self._f.load(U64, self._heap.at(self.size.value, U64)), worst_first=False)
        return best

    def _heapify(self, *, worst_first: bool) -> None:
        parents = self.size.value >> 1
        with self._f.loop(0, parents) as done:
            hole = parents - 1 - done
            self._sift(hole, self._f.load(U64, self._heap.at(hole, U64)), worst_first=worst_first)

    def _sift(self, hole: Value, entry: Value, *, worst_first: bool) -> None:
        flip = self._f.constant(-worst_first, U64)
        self._f.call(self._sift_down.symbol, self._heap, self.size.value, hole, entry, flip)


def _write_sift_down(writer: KernelWriter) -> Function:
    """Puts an entry into a hole of a heap, whose root is the greatest once the bits of `flip` are inverted."""
    f = writer.module.function("sift_down", [PTR, I64, I64, U64, U64], internal=True, inline="never")
    heap, size, start, entry, flip = f.parameters
    hole = f.variable(start)
    with f.while_(lambda: 2 * hole.value + 1 < size):
        left = 2 * hole.value + 1
        first, second = (f.load(U64, heap.at(child, U64)) ^ flip for child in (left, f.minimum(left + 1, size - 1)))
        greater = f.intrinsic("umax", first, second)
        with f.when(greater <= entry ^ flip):
            f.break_()
        f.store(greater ^ flip, heap.at(hole.value, U64))
        hole.value = left + (second > first).cast(I64)
    f.store(entry, heap.at(hole.value, U64))
    return f


def nms_launch(
    machine: Machine, boxes: Placement, scores: Placement, overlap: Placement, floor: Placement, result: Placement
) -> Launch:
    (groups, classes, length), count = scores.shape, result.shape[2]
    writer = KernelWriter(machine, "suppress")
    f, lanes, candidates, capacity = writer.f, machine.lanes, _Candidates(writer), writer.argument(count)
    most_overlap, least_score = (f.load(F32, start_of(writer, each)) for each in (overlap, floor))
    planes = [f.stack(F32, _PLANES, align=64) for _ in range(4)]

    def suppress_row(row: Value) -> None:
        source = start_of(writer, scores, row * writer.argument(length))
        kept = start_of(writer, result, row * capacity)
        corners = start_of(writer, boxes, row // writer.argument(classes) * writer.argument(length) * 4)
        taken, previous = f.variable(0), f.variable(-1, U64)

        def box(position: Value) -> list[Value]:
            return [f.load(F32, corners.at(position * 4 + side, F32)) for side in range(4)]

        def is_beaten(candidate: Sequence[Value]) -> Value:
            beaten, near = f.variable(False), f.minimum(taken.value, _PLANES)
            with f.loop(0, near, lanes) as first:
                is_kept = f.lane_numbers(I32.vector(lanes)) < (near - first).cast(I32)
                others = [f.select(is_kept, f.load(F32.vector(lanes), plane.at(first, F32)), 0.0) for plane in planes]
                with f.when(f.reduce("or", (_intersection_over_union(f, candidate, others) > most_overlap) & is_kept)):
                    beaten.value = True
                    f.break_()
            with f.loop(_PLANES, f.select(beaten.value, 0, taken.value)) as slot:
                other = box(f.load(I64, kept.at(slot, I64)))
                with f.when(_intersection_over_union(f, candidate, other) > most_overlap):
                    beaten.value = True
                    f.break_()
            return beaten.value

        with f.while_():
            has_more = candidates.gather(source, writer.argument(length), least_score, previous.value)
            with f.while_(lambda: (candidates.size.value > 0) & (taken.value < capacity)):
                previous.value = candidates.pop()
                position = (~previous.value & _POSITION).cast(I64)
                with f.when(~is_beaten(candidate := box(position))):
                    with f.when(taken.value < _PLANES):
                        for side, plane in zip(candidate, planes, strict=True):
                            f.store(side, plane.at(taken.value, F32))
                    f.store(position, kept.at(taken.value, I64))
                    taken.value += 1
            with f.when(~has_more | (taken.value == capacity)):
                f.break_()
        with f.loop(taken.value, capacity) as slot:
            f.store(-1, kept.at(slot, I64))

    return over_rows(writer, groups * classes, length, count, suppress_row)


def _intersection_over_union(f: Function, first: Sequence[Value], second: Sequence[Value]) -> Value:
    def area(box: Sequence[Value]) -> Value:
        return (box[2] - box[0]) * (box[3] - box[1])

    height, width = (
        f.maximum(0.0, f.minimum(first[axis + 2], second[axis + 2]) - f.maximum(first[axis], second[axis]))
        for axis in (0, 1)
    )
    return height * width / (area(first) + area(second) - height * width)
