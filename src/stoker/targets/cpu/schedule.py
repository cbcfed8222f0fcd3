"""Choosing the loops of a nest: their order, the axis that vectors run along, and how the work is cut into tasks.

Costs are rough cycles at the hinted sizes. They steer only speed: every schedule is right for any sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Size, Symbol
from stoker.loops.nests import Nest, Store, count_of, parts_of
from stoker.loops.scalars import Apply, Literal, Load, Reduction, Scalar, extent_of, stride_along, symbols_behind
from stoker.native import Machine
from stoker.targets.cpu.access import SHUFFLED_STRIDES
from stoker.targets.cpu.scope import roots_of

# A few microseconds, which is what handing work to another thread and fetching its results costs.
_CYCLES_PER_TASK = 8000
# Optimising less work than this takes several milliseconds, and saves less than a launch costs.
_TINY_CYCLES = 400
# Or, for what runs only once, less than it takes.
_TINY_CYCLES_ONCE = 400_000
_ACCUMULATORS = 4
_LIGHT_BODY_CYCLES = 12
_CACHE_LINE_LANES = 16
_UNHINTED_SIZE = 64


@dataclass(frozen=True)
class Loop:
    """A loop that takes vectors of each of `widths` in turn, while they fit, and then single elements."""

    axis: Symbol
    widths: tuple[int, ...] = ()

    @property
    def step(self) -> int:
        return self.widths[0] if self.widths else 1

    @property
    def steps(self) -> Size:
        return sizes.ceil_div(extent_of(self.axis), self.step)


@dataclass(frozen=True)
class Schedule:
    """Each task is `grain` consecutive steps of the `shared` loops, and each step runs all the `private` ones.

    Of the shared loops only the last may have vectors. `repeatable` says that computing a point twice does no harm.
    """

    shared: tuple[Loop, ...]
    private: tuple[Loop, ...]
    reductions: Mapping[Reduction, tuple[Loop, ...]]
    grain: Size
    repeatable: bool
    is_tiny: bool


def schedule(nest: Nest, machine: Machine, hints: Mapping[Symbol, int], *, runs_once: bool = False) -> Schedule:
    return _Scheduler(nest, machine, hints, _TINY_CYCLES_ONCE if runs_once else _TINY_CYCLES).schedule()


def direct_parts(roots: Sequence[Scalar]) -> Iterator[Scalar]:
    """The parts of `roots`, without those inside reductions."""
    seen, stack = set(roots), list(dict.fromkeys(roots))
    while stack:
        yield (part := stack.pop())
        if not isinstance(part, Reduction):
            fresh = [each for each in dict.fromkeys(part.inputs) if each not in seen]
            seen.update(fresh)
            stack += fresh


def rereads(nest: Nest) -> list[Load]:
    """The loads from buffers that the nest also writes."""
    written = {item.buffer for item in nest.stores}
    return [part for part in parts_of(nest.stores) if isinstance(part, Load) and part.buffer in written]


def is_costly(scalar: Scalar) -> bool:
    return isinstance(scalar, Apply) and scalar.op in OPERATIONS and OPERATIONS[scalar.op].costly


def _division_count(size: Size, axis: Symbol) -> int:
    atoms = {atom for monomial, _ in sizes.terms_of(size) for atom in monomial if axis in atom.symbols}
    operations = [atom for atom in atoms if isinstance(atom, sizes.Operation)]
    return sum((each.op in ("//", "%")) + sum(_division_count(x, axis) for x in each.operands) for each in operations)


class _Scheduler:
    def __init__(self, nest: Nest, machine: Machine, hints: Mapping[Symbol, int], tiny_cycles: int) -> None:
        self._nest = nest
        self._hints = hints
        self._lanes = machine.lanes
        self._reductions = nest.reductions
        self._bodies = {reduction: list(direct_parts([reduction.body])) for reduction in self._reductions}
        self._body: list[Scalar | Store] = [*direct_parts(roots_of(nest.stores)), *nest.stores]
        self._rereads = rereads(nest)
        self._inner: dict[Reduction, Symbol | None] = dict.fromkeys(self._reductions)
        self._is_tiny = sizes.at_most(count_of(nest.rows) * self._cycles_per_row(None), tiny_cycles)
        if not self._is_tiny:
            self._inner = {reduction: self._best_inner_axis(reduction) for reduction in self._reductions}

    def schedule(self) -> Schedule:
        nest = self._nest
        choices = [] if self._is_tiny else [*self._vector_columns()[::-1], *nest.rows[::-1]]
        along = min([None, *choices], key=self._cost_per_row)
        rows, columns = list(nest.rows), list(nest.columns)
        group = rows if along in rows else columns
        across = None
        if along is not None:
            across = self._transposed_axis(along, group)
            for axis in filter(None, (along, across)):
                group.append(group.pop(group.index(axis)))

        def loops(axes: Sequence[Symbol]) -> list[Loop]:
            return [Loop(axis, self._outer_widths(axis, across) if axis is along else ()) for axis in axes]

        shared, private = loops(rows), loops(columns)
        cycles = self._cycles_per_row(along) * max([1, *(loop.step for loop in shared)]) // self._divisor(along)
        # Finding a step's position takes divisions, so short loops are left whole inside it.
        while shared and (shared[-1].axis is across or sizes.at_most(cycles * shared[-1].steps, _CYCLES_PER_TASK // 4)):
            private.insert(0, shared.pop())
            cycles *= private[0].steps
        reductions = {reduction: self._reduction_loops(reduction, along) for reduction in self._reductions}
        grain = sizes.maximum(_CYCLES_PER_TASK // sizes.maximum(cycles, 1), 1)
        repeatable = not self._rereads and not nest.ordered
        return Schedule(tuple(shared), tuple(private), reductions, grain, repeatable, self._is_tiny)

    def _vector_columns(self) -> Sequence[Symbol]:
        nest = self._nest
        if not nest.ordered:
            return nest.columns
        # The last column may go in vectors if each of its points keeps to an element of its own.
        offsets = {item.offset for item in nest.stores} | {load.offset for load in self._rereads}
        return [
            axis for axis in nest.columns[-1:] if len(offsets) == 1 and stride_along(nest.stores[0].offset, axis) == 1
        ]

    def _transposed_axis(self, along: Symbol, group: Sequence[Symbol]) -> Symbol | None:
        """An axis to run inside the vectors' loop, so that strided accesses use all of each cache line they fetch."""
        if self._nest.ordered or self._reductions:
            return None
        for part in self._body:
            if isinstance(part, Load | Store) and stride_along(part.offset, along) not in (None, -1, 0, 1):
                for axis in group:
                    if stride_along(part.offset, axis) == 1:
                        return axis
        return None

    # Widths

    def _widths(self, axis: Symbol, widest: int) -> tuple[int, ...]:
        extent = extent_of(axis)
        if isinstance(extent, int) and extent < widest:
            widest = 1 << max(extent, 1).bit_length() - 1
        if widest <= self._lanes or sizes.known_multiple(extent) % widest == 0:
            return (widest,) if widest > 1 else ()
        return widest, self._lanes

    def _outer_widths(self, axis: Symbol, across: Symbol | None) -> tuple[int, ...]:
        if across is not None:
            return self._widths(axis, max(self._lanes, _CACHE_LINE_LANES))
        varying = [reduction for reduction in self._reductions if axis in reduction.symbols]
        bodies: list[Sequence[Scalar | Store]] = [self._body, *(self._bodies[reduction] for reduction in varying)]
        several = bool(varying) and all(self._cycles(body, axis) <= 2 * _LIGHT_BODY_CYCLES for body in bodies)
        return self._widths(axis, self._lanes * (_ACCUMULATORS if several else 1))

    def _reduction_loops(self, reduction: Reduction, outer: Symbol | None) -> tuple[Loop, ...]:
        along = None if outer in reduction.symbols else self._inner[reduction]
        loops = [Loop(axis) for axis in reduction.axes if axis is not along]
        if along is not None:
            long = self._hint(extent_of(along)) >= 2 * _ACCUMULATORS * self._lanes
            several = long and self._cycles(self._bodies[reduction], along) <= _LIGHT_BODY_CYCLES
            loops.append(Loop(along, self._widths(along, self._lanes * (_ACCUMULATORS if several else 1))))
        return tuple(loops)

    # Costs

    def _hint(self, size: Size) -> int:
        values = {symbol: self._hints.get(symbol, _UNHINTED_SIZE) for symbol in sizes.symbols_of([size])}
        return max(sizes.evaluate(size, values), 1)

    def _useful_lanes(self, axis: Symbol | None) -> float:
        """How many elements a step along `axis` covers, on average."""
        if axis is None:
            return 1
        extent = self._hint(extent_of(axis))
        if extent < self._lanes and not isinstance(extent_of(axis), int):
            # The hint may be only a guess, and vectors do no harm where they go unused.
            return 1.5 + extent / self._lanes
        return extent / math.ceil(extent / min(self._lanes, 1 << extent.bit_length() - 1))

    def _divisor(self, along: Symbol | None) -> int:
        return round(self._useful_lanes(along)) if along in self._nest.rows else 1

    def _cycles(self, body: Sequence[Scalar | Store], along: Symbol | None) -> float:
        """For one step of a loop's body, with vectors along that axis if there is one."""
        cycles = 1.0
        for part in body:
            if isinstance(part, Load | Store):
                cycles += 1 if along is None else self._access_cycles(part, along)
            elif isinstance(part, Apply) and is_costly(part):
                cycles += 4 if part.op in ("div", "sqrt") else 12
            elif not isinstance(part, Literal):
                cycles += 0.5
        return cycles

    def _access_cycles(self, access: Load | Store, along: Symbol) -> float:
        stride, lanes = stride_along(access.offset, along), min(self._lanes, self._hint(extent_of(along)))
        masking = 2 * (along in symbols_behind([access.mask]))
        if stride is None:
            return masking + lanes * (1.25 + _division_count(access.offset, along) / 2)
        if stride == 1 or (isinstance(access, Load) and stride in (-1, 0)):
            return masking + 1
        if isinstance(access, Store):
            return masking + 1.5 * lanes
        return masking + (1 + stride if isinstance(stride, int) and stride in SHUFFLED_STRIDES else lanes)

    def _best_inner_axis(self, reduction: Reduction) -> Symbol | None:
        return min([None, *reduction.axes[::-1]], key=lambda axis: self._reduction_cycles(reduction, axis))

    def _reduction_cycles(self, reduction: Reduction, inner: Symbol | None) -> float:
        steps = self._hint(count_of(reduction.axes)) / self._useful_lanes(inner)
        return steps * (self._cycles(self._bodies[reduction], inner) + 1) + (0 if inner is None else 8)

    def _passes(self, along: Symbol | None) -> Iterator[tuple[Size, float]]:
        """For a step of the rows: how many points each pass over them has, and the cycles that each point takes."""
        for reduction in self._reductions:
            points = count_of(reduction.axes)
            if along in reduction.symbols:
                yield points, self._cycles(self._bodies[reduction], along) + 1
            else:
                yield points, self._reduction_cycles(reduction, self._inner[reduction]) / self._hint(points)
        lanes = self._useful_lanes(along) if along in self._nest.columns else 1
        yield count_of(self._nest.columns), self._cycles(self._body, along) / lanes

    def _cost_per_row(self, along: Symbol | None) -> float:
        total = sum(self._hint(points) * cycles for points, cycles in self._passes(along))
        return total / self._useful_lanes(along) if along in self._nest.rows else total

    def _cycles_per_row(self, along: Symbol | None) -> Size:
        return sizes.total(points * math.ceil(8 * cycles) for points, cycles in self._passes(along)) // 8
