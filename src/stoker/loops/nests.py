"""The loop nest: the one form of kernel that every target can render, for any sizes and types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.scalars import Checked, Fault, Gate, Load, Lookup, Reduction, Scalar, Substitution, extent_of


@dataclass(frozen=True)
class Store:
    """`buffer[offset] = value` where the condition `mask` is 1. The value has the buffer's `memory_dtype`."""

    buffer: Buffer
    offset: Size
    value: Scalar
    mask: Size = 1

    def substituted(self, substitution: Substitution) -> Store:
        offset, mask = substitution.size(self.offset), substitution.size(self.mask)
        return Store(self.buffer, offset, substitution.scalar(self.value), mask)


def store(buffer: Buffer, offset: Size, value: Scalar, mask: Size = 1) -> Store:
    return Store(buffer, offset, scalars.convert(value, scalars.memory_dtype(buffer)), mask)


@dataclass(frozen=True)
class Nest:
    """For each point of `rows`: compute every `Reduction`, then do the stores for each point of `columns`.

    Axes are listed outermost first, and run from 0 to their `below`, which may be 0. Either list may be empty.
    A reduction never depends on a column or on the axes of another, though it may use another's result; so they run one
    after another, in the order of `reductions`. A reduction's axes may be the very symbols that are the columns.

    Rows are independent of each other. So are columns, unless the nest is `ordered`: then they run in order, and a load
    sees the stores of earlier columns. That is how scatters and scans are written.
    """

    rows: tuple[Symbol, ...]
    columns: tuple[Symbol, ...]
    stores: tuple[Store, ...]
    ordered: bool = False

    @property
    def reductions(self) -> list[Reduction]:
        return [scalar for scalar in parts_of(self.stores) if isinstance(scalar, Reduction)]

    @property
    def updates_in_place(self) -> bool:
        """Whether what it leaves in memory depends on what was there, or on indices that may collide."""
        loaded = {part.buffer for part in parts_of(self.stores) if isinstance(part, Load)}
        return self.ordered or any(item.buffer in loaded or scalars.lookups_in([item.offset]) for item in self.stores)

    @property
    def arguments(self) -> tuple[Buffer | Symbol | Fault, ...]:
        axes = self.rows + self.columns
        return arguments_of(self.stores, axes, [extent_of(axis) for axis in axes])

    @property
    def work(self) -> Size:
        """About how many scalar steps the whole nest takes."""
        passes = sizes.total(count_of(reduction.axes) for reduction in self.reductions)
        return count_of(self.rows) * (count_of(self.columns) + passes)


def count_of(axes: Iterable[Symbol]) -> Size:
    return sizes.product(map(extent_of, axes))


def parts_of(stores: Sequence[Store]) -> Iterator[Scalar]:
    """Every scalar that the stores need, operands first."""
    lookups = scalars.lookups_in(size for item in stores for size in (item.offset, item.mask))
    return scalars.walk([*(lookup.scalar for lookup in lookups), *(item.value for item in stores)])


def gates_of(stores: Sequence[Store]) -> list[Gate]:
    return [part for part in parts_of(stores) if isinstance(part, Gate)]


def arguments_of(
    stores: Sequence[Store], bound: Iterable[Symbol], extra: Iterable[Size] = ()
) -> tuple[Buffer | Symbol | Fault, ...]:
    """What a kernel that does these stores must be given: buffers, run-time sizes and faults, in a stable order.

    `bound` are the symbols that the kernel itself sets, and `extra` any further sizes that it computes.
    """
    parts = list(parts_of(stores))
    buffers = [*(part.buffer for part in parts if isinstance(part, Load)), *(item.buffer for item in stores)]
    formulas = [*extra, *(size for item in stores for size in (item.offset, item.mask))]
    symbols = scalars.symbols_behind(formulas).union(*(item.value.symbols for item in stores)).difference(bound)
    outer = sorted((symbol for symbol in symbols if not isinstance(symbol, Lookup)), key=lambda symbol: symbol.serial)
    faults = [part.fault for part in parts if isinstance(part, Checked)]
    return tuple(dict.fromkeys([*buffers, *outer, *faults]))
