"""Doing an epilogue for a run of neighbouring columns, in the widest vectors that fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from stoker.ir import sizes
from stoker.ir.dtypes import DType
from stoker.ir.sizes import Size
from stoker.loops.nests import Store, gates_of
from stoker.loops.scalars import Accumulator, Scalar
from stoker.native import I32, Function, Value
from stoker.targets.cpu.scope import Scope

Stores: TypeAlias = Sequence[Store]


def accumulator(dtype: DType, *index: Size) -> Scalar:
    """What the stores of a template's own inner stages call the sum at `index`."""
    made: Scalar = Accumulator(dtype, index)
    return made


def first_lanes(f: Function, count: Value, lanes: int) -> Value:
    """The mask of the first `count` lanes, which may be more than there are."""
    return f.lane_numbers(I32.vector(lanes)) < f.minimum(count, lanes).cast(I32)


def pieces(count: int, lanes: int) -> Iterator[tuple[int, int]]:
    """The start and width of vectors that cover `count` columns exactly."""
    start = 0
    while start < count:
        width = min(lanes, 1 << (count - start).bit_length() - 1)
        yield start, width
        start += width


class Columns:
    """Runs `stores_at(column)` for vectors that start at a multiple of their width.

    The column is spelt as a vector's number and a lane, so that dividing it among attention heads or groups leaves
    the lanes next to each other.
    """

    def __init__(self, count: Size, stores_at: Callable[[Size], Stores]) -> None:
        self._count, self._stores_at = count, stores_at
        self._gates = max(len(gates_of(stores_at(sizes.new_axis(count).size))), 1)
        self._made: dict[int, tuple[sizes.Symbol, sizes.Symbol, Stores]] = {}

    def store(self, scope: Scope, first: Value, sums: Value, mask: Value | None = None) -> None:
        width, lanes = sums.type.lanes, sums.type.lanes // self._gates
        if width not in self._made:
            vector, lane = sizes.new_axis(sizes.ceil_div(self._count, width)), sizes.new_axis(lanes)
            self._made[width] = vector, lane, self._stores_at(vector.size * width + lane.size * self._gates)
        vector, lane, stores = self._made[width]
        axes = {vector: first >> width.bit_length() - 1, lane: scope.f.value(0)}
        scope.at(axes, along=lane, lanes=lanes, mask=mask, accumulator=sums).store(stores)
