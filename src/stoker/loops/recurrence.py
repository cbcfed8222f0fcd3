"""A recurrence: a loop whose every step multiplies some state by weights, and computes the next state from the sums.

The state is a matrix for each group. A group has its own weights, and rows never meet. Columns meet only in a GEMM's
left operand. So a kernel may deal the columns out once, keep their weights at hand, and exchange just that operand.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from stoker.ir import shaping, sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.graph import Value
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.nests import Store, count_of, parts_of
from stoker.loops.scalars import Gate, Load, Scalar, extent_of


@dataclass(frozen=True)
class Phase:
    """One GEMM of a step, with `gates` sums for each column. Its weights are the region's operand of the same number.

    `handed` is this column of the next phase's left operand. Like the stores, it mentions the sums as `Gate`s, and must
    be computed before any of them is done: they may replace what they load, though only at their own row and column.
    """

    gates: int
    stores: tuple[Store, ...]
    handed: Scalar

    @property
    def loads(self) -> Iterator[Load]:
        """Those that need not wait for the sums."""
        parts = dict.fromkeys([*parts_of(self.stores), *scalars.walk([self.handed])])
        return (part for part in parts if isinstance(part, Load) and not scalars.lookups_in(part.sizes))


@dataclass(frozen=True)
class Recurrence:
    """Do the `start` stores at each group, row and column, and hand `first` on. Then for each step do each phase."""

    step: Symbol
    group: Symbol
    row: Symbol
    column: Symbol
    start: tuple[Store, ...]
    first: Scalar
    phases: tuple[Phase, ...]

    @property
    def axes(self) -> tuple[Symbol, Symbol, Symbol]:
        return self.group, self.row, self.column

    @property
    def groups(self) -> int:
        return _known(extent_of(self.group))

    @property
    def width(self) -> int:
        """The number of columns, which is also the length of each sum."""
        return _known(extent_of(self.column))

    @property
    def operations(self) -> Size:
        return 2 * count_of((self.step, *self.axes)) * self.width * sum(phase.gates for phase in self.phases)

    def sums(self, gate: int) -> Scalar:
        made: Scalar = Gate(FLOAT32, tuple(axis.size for axis in (self.step, *self.axes)), gate)
        return made

    def matrices(self, weights: Value) -> Value:
        """A phase's weights as `[groups, terms, gates, columns]`."""
        return shaping.reshape(weights, (self.groups, self.width, weights.shape[-1] // self.width, self.width))


def _known(size: Size) -> int:
    (number,) = sizes.static([size]) or ()
    return number
