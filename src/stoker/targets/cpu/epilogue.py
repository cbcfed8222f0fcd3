"""Doing an epilogue for a run of neighbouring columns, in the widest vectors that fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from stoker.ir import sizes
from stoker.ir.dtypes import DType
from stoker.ir.sizes import Size
from stoker.loops.nests import Store, gates_of, parts_of
from stoker.loops.scalars import Accumulator, Load, Scalar, stride_along
from stoker.native import I32, Function, Value
from stoker.targets.cpu.scope import Scope

Stores: TypeAlias = Sequence[Store]
_NARROWEST = 4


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
        self._contiguous: dict[int, bool] = {}

    def _for_width(self, width: int) -> tuple[sizes.Symbol, sizes.Symbol, Stores]:
        if width not in self._made:
            vector, lane = sizes.new_axis(sizes.ceil_div(self._count, width)), sizes.new_axis(width // self._gates)
            self._made[width] = vector, lane, self._stores_at(vector.size * width + lane.size * self._gates)
        return self._made[width]

    def _is_contiguous(self, width: int) -> bool:
        if width not in self._contiguous:
            _, lane, stores = self._for_width(width)
            offsets = [*(x.offset for x in stores), *(x.offset for x in parts_of(stores) if isinstance(x, Load))]
            self._contiguous[width] = all(stride_along(offset, lane) in (0, 1) for offset in offsets)
        return self._contiguous[width]

    def store(self, scope: Scope, first: Value, sums: Value, mask: Value | None = None) -> None:
        width, lanes = sums.type.lanes, sums.type.lanes // self._gates
        may_split = width > _NARROWEST and mask is None and self._gates == 1
        if may_split and not self._is_contiguous(width) and self._is_contiguous(_NARROWEST):
            # The columns go to several places, as the phases of a transposed convolution do. Halves beat a gather.
            for start in (0, width // 2):
                self.store(scope, first + start, scope.f.shuffle(sums, sums, range(start, start + width // 2)))
            return
        vector, lane, stores = self._for_width(width)
        axes = {vector: first >> width.bit_length() - 1, lane: scope.f.value(0)}
        scope.at(axes, along=lane, lanes=lanes, mask=mask, accumulator=sums).store(stores)
