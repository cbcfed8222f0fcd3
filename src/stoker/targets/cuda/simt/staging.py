"""How a block's threads bring a tile of an operand through their registers into shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.ir.sizes import Symbol
from stoker.loops import scalars
from stoker.loops.scalars import Apply, Load, Scalar, extent_of
from stoker.native import I32, Value
from stoker.targets.cuda.setting import VECTOR_BYTES
from stoker.targets.cuda.simt.operations import type_of
from stoker.targets.cuda.simt.scope import Run, Scope
from stoker.targets.cuda.simt.thread import Thread

_BANKS_BYTES = 128
_WMMA_ALIGNMENT = _SECTOR_BYTES = 32
_MOST_LOADS_AHEAD = 2
"""For each element. An operand that is computed from more would not fit in registers during a step."""


@dataclass(frozen=True)
class Layout:
    """A tile in shared memory, as panels: each holds `width` bytes of K of every row, one row after another.

    Eight neighbouring rows of a panel are contiguous, so reading down a panel meets no bank conflict. For writing along
    a row to meet none, each panel has those rows in another order. That takes no padding, which on a T4 would cost
    the usual tiles their second block. `wmma` knows only strides, so a layout that `is_strided` skews its panels.
    """

    rows: int
    depth: int
    """In bytes."""
    width: int = VECTOR_BYTES
    is_strided: bool = False

    @property
    def panels(self) -> int:
        return self.depth // self.width

    @property
    def shift(self) -> int:
        """By how many bytes a row moves from one panel to the next."""
        return max(_BANKS_BYTES >> (self.panels - 1).bit_length(), _WMMA_ALIGNMENT if self.is_strided else self.width)

    @property
    def pitch(self) -> int:
        return self.rows * self.width + self.shift % _BANKS_BYTES * self.is_strided

    @property
    def bytes(self) -> int:
        return -(-self.panels * self.pitch // _BANKS_BYTES) * _BANKS_BYTES


@dataclass(frozen=True)
class Panels:
    layout: Layout
    start: Value

    def at(self, row: Value | int, byte: Value | int = 0, below: int = 0) -> Value:
        """The address of a byte of the row that is `below` this one, by a multiple of eight."""
        layout, width = self.layout, self.layout.width
        panel, within = byte >> width.bit_length() - 1, row * width
        if not layout.is_strided:
            within ^= panel * layout.shift & _BANKS_BYTES - 1
        return self.start + within + (panel * layout.pitch + (byte & width - 1)) + below * width

    def from_row(self, row: Value | int) -> Panels:
        """For a multiple of eight."""
        return replace(self, start=self.start + row * self.layout.width)


class Share(NamedTuple):
    """One of a thread's chunks of a tile. A thread that has none left repeats another's, and it is not its own."""

    row: Value
    chunk: Value
    is_own: Value


def shares(f: Thread, rows: int, chunks: int, *, down: bool = False) -> Iterator[Share]:
    """Neighbouring threads take neighbouring chunks of a row, or else go `down` the rows."""
    inner, outer = (rows, chunks) if down else (chunks, rows)
    number, count = f.number, rows * chunks
    slow, fast = f.divide(number, inner)
    for first in range(0, count, f.threads):
        if f.threads % inner:
            at, fast = f.divide(number + first, inner)
        else:
            at = slow + first // inner
        is_own = f.value(True)
        if first + f.threads > count:
            at, is_own = f.minimum(at, outer - 1), at < outer
        yield Share(fast, at, is_own) if down else Share(at, fast, is_own)


Commit = Callable[[Panels], None]


class Stage:
    """Tiles of an operand whose `element` runs along `row` and `k`. Terms beyond the last are zeros.

    If it `transposes`, memory is contiguous along the rows. If it `gathers`, it is along neither.
    """

    def __init__(
        self,
        scope: Scope,
        element: Scalar,
        row: Symbol,
        k: Symbol,
        layout: Layout,
        *,
        transposes: bool = False,
        gathers: bool = False,
    ) -> None:
        self._element, self._row, self._k, self._layout = element, row, k, layout
        self._itemsize = element.dtype.itemsize
        self._run = Run(row if transposes else k, VECTOR_BYTES // self._itemsize)
        self._scope, self._transposes, self._gathers = scope.along(self._run), transposes, gathers
        self._parts = list(scalars.walk([element]))
        source = element
        while isinstance(source, Apply) and source.op == "cast":
            (source,) = source.arguments
        self._is_load = isinstance(source, Load) and k in source.symbols

    def fetch(self, first_row: Value, first_k: Value, *, step: int = 0, limit: Value | None = None) -> Commit:
        """Starts the loads of a tile, and gives the function that writes it to shared memory.

        The tiles end on a multiple of `step` terms, by default their depth. A `limit` stands for the number of terms.
        """
        f, run, layout = self._scope.f, self._run, self._layout
        scope, depth, pending = self._scope.afresh(), layout.depth // self._itemsize, []
        is_whole = limit is None and isinstance(extent := extent_of(self._k), int) and extent % (step or depth) == 0
        limit = f.size(extent_of(self._k)) if limit is None else limit
        if self._transposes:
            for term, chunk, is_own in shares(f, depth, layout.rows // run.width, down=True):
                position, k = f.divide(first_row, run.width)[0] + chunk.cast(f.index), first_k + term.cast(f.index)
                at = scope.at({run.chunk: scope.clamped(run.chunk, position, layout.rows // run.width), self._k: k})
                pending.append((at, k, Share(chunk * run.width, term * self._itemsize, is_own)))
        else:
            for row, chunk, is_own in shares(f, layout.rows, layout.depth // VECTOR_BYTES, down=self._gathers):
                position = scope.clamped(self._row, first_row + row.cast(f.index), layout.rows)
                k = f.divide(first_k, run.width)[0] + chunk.cast(f.index)
                at = scope.at({self._row: position, run.chunk: k})
                pending.append((at, k * run.width, Share(row, chunk * VECTOR_BYTES, is_own)))
        if not is_whole:
            pending = [(at.only_if(k < limit), k, share) for at, k, share in pending]
        if sum(isinstance(part, Load) for part in self._parts) <= _MOST_LOADS_AHEAD:
            for at, _, _ in pending:
                at.fetch(self._parts)

        def commit(panels: Panels) -> None:
            for at, k, (row, byte, is_own) in pending:
                chunk = at.scalar(self._element).splat(run.width)
                if not (is_whole or self._is_load):
                    terms = k if self._transposes else k + f.lane_numbers(f.index.vector(run.width))
                    chunk = f.select(terms < limit, chunk, f.constant(0, type_of(self._element.dtype)))
                if self._transposes:
                    for lane in range(run.width):
                        f.write("shared", chunk.lane(lane), panels.at(row + lane, byte), is_own)
                else:
                    f.write("shared", chunk, panels.at(row, byte), is_own)

        return commit

    def prefetch(self, first_row: Value, first_k: Value) -> None:
        """Has the L2 cache fetch a later tile of an operand that lies in memory as it is. That takes no registers."""
        f, run, layout, scope = self._scope.f, self._run, self._layout, self._scope.afresh()
        if isinstance(self._element, Load) and not (self._transposes or self._gathers):
            for row, sector, _ in shares(f, layout.rows, layout.depth // _SECTOR_BYTES):
                position = scope.clamped(self._row, first_row + row.cast(f.index), layout.rows)
                chunk = f.divide(first_k, run.width)[0] + sector.cast(f.index) * (_SECTOR_BYTES // VECTOR_BYTES)
                at = scope.at({self._row: position, run.chunk: chunk})
                at.only_if(chunk < f.size(extent_of(run.chunk))).prefetch(self._element)


def runs_along(element: Scalar, axis: Symbol) -> bool:
    """Whether any of its loads is contiguous along the axis."""
    loads = (part for part in scalars.walk([element]) if isinstance(part, Load))
    return any(scalars.stride_along(load.offset, axis) == 1 for load in loads)


def double_buffer(f: Thread, start: Value, size: int, step: Value) -> tuple[Value, Value]:
    """Of two buffers of this size: the one that a step reads, and the one that it fills for the next."""
    offset = (step.cast(I32) & 1) * size
    return start + offset, start + size - offset
