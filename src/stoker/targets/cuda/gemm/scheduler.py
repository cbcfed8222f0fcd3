"""The tile scheduler: a block's tile coordinates, and the scopes in which the tile is read and written."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.nests import count_of, gates_of
from stoker.loops.scalars import Apply, Gate, Load, Reduction, extent_of
from stoker.targets.cuda import blocks
from stoker.targets.cuda.gemm.operands import Gemm, GemmOperand, Window
from stoker.targets.cuda.gemm.tiles import Part, Tile
from stoker.targets.cuda.gemm.tma import batch_axes
from stoker.targets.cuda.operations import approximable_parts
from stoker.targets.cuda.pointwise import looped
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.source import Term

Lanes = Callable[[Scope, int, int], str]
"""The numbers up to a length, along one of a matrix's two dimensions."""


def lanes(scope: Scope, length: int, dimension: int) -> str:
    return blocks.lanes(scope, length, dimension, 2)


def along(scope: Scope, axis: Symbol, positions: str, step: int | None) -> Scope:
    """A scope with one more axis, whose positions end on a multiple of `step`, if given."""
    inner = scope.where({})
    is_whole = step is not None and sizes.known_multiple(extent_of(axis)) % step == 0
    inner.bind(axis, scope.block.value(positions), in_range=is_whole)
    return inner


def block_of(scope: Scope, operand: GemmOperand, height: int, width: int) -> str:
    """An operand's elements, with zeros beyond its last term."""
    element = operand.element
    block = scope.scalar(element)
    while isinstance(element, Apply) and element.op == "cast":
        (element,) = element.arguments
    is_masked = isinstance(element, Load) and operand.k in block.axes
    if not is_masked and (inside := scope.mask([operand.k])):
        block = scope.emit("tl.where({0}, {1}, tl.zeros_like({1}))", inside, block)
    return scope.block.value(f"tl.broadcast_to({block}, {height}, {width})")


def lanes_of_words(scope: Scope, length: int, dimension: int) -> str:
    """As `lanes`, where a matrix's rows are cut into words, and places in a word."""
    return blocks.lanes(scope, length, 2 * dimension, 3)


def decoded_block(scope: Scope, b: GemmOperand, first_k: str, height: int, width: int, step: int) -> str:
    """Encoded weights, of which each word is loaded once. Beyond K they are finite, and meet zeros of A."""
    assert b.encoding is not None
    per_word = b.encoding.per_word
    word, place = sizes.new_axis(b.k_extent // per_word), sizes.new_axis(per_word)
    words = height // per_word
    scope = along(scope, word, f"{first_k} // {per_word} + {lanes_of_words(scope, words, 0)}", step // per_word)
    scope = along(scope, place, blocks.lanes(scope, per_word, 1, 3), per_word)
    block = scope.where({b.k: word.size * per_word + place.size}).scalar(b.element)
    return scope.block.value(f"tl.broadcast_to({block}, {words}, {per_word}, {width}).reshape({height}, {width})")


def row_groups(gemm: Gemm, tile: Tile) -> list[tuple[Sequence[Symbol], int]]:
    """The rows' axes in groups that run as one, each with the tile's extent along it."""
    if not tile.box:
        return [(gemm.m, tile.m)]
    return [((axis,), extent) for axis, extent in zip(gemm.m, tile.box, strict=True)]


def tile_counts(gemm: Gemm, tile: Tile) -> list[Size]:
    """A cluster that multicasts is always whole, so its last tile may lie beyond M."""
    cluster = tile.multicast
    rows = (sizes.ceil_div(count_of(axes), extent * cluster) * cluster for axes, extent in row_groups(gemm, tile))
    return [count_of(gemm.batch), *rows, sizes.ceil_div(gemm.n_extent, tile.n)]


def step_count(gemm: Gemm, tile: Tile) -> Size:
    return sizes.ceil_div(gemm.a.k_extent, tile.k * tile.split_k)


def _skips_padding(window: Window, tile: Tile) -> bool:
    """A ring of stages is filled ahead with one line's steps, and a persistent block counts on equal tiles."""
    if not (tile.tma and tile.box) or tile.split_k > 1 or tile.persistent_blocks or window.conv.strides[0] != 1:
        return False
    line = sizes.product(window.taps[1:]) * window.source.shape[1]
    is_deep = isinstance(window.taps[0], int) and sizes.at_most(tile.stages * tile.k, line)
    return is_deep and window.conv.dilations[0] > 1 and sizes.at_most(2 * tile.box[1], window.conv.before[0])


def partial_sums(gemm: Gemm, tile: Tile) -> Buffer:
    shape = (sizes.product(tile_counts(gemm, tile)), tile.split_k, tile.m, tile.columns)
    return Buffer(gemm.arithmetic.accumulator, shape, name="partial sums")


class Results(NamedTuple):
    """The epilogue's scope for a part of the tile's columns, and the axes that its accumulator spans."""

    part: Part
    scope: Scope
    axes: frozenset[Symbol]
    gates: Sequence[Gate]
    exact: Reduction | None = None

    def given(self, totals: Mapping[Part, str]) -> Scope:
        self.scope.accumulator = Term(totals[self.part], self.axes)
        if self.exact:
            self.scope.accumulator = total = Term(self.scope.block.variable(totals[self.part]), self.axes)
            again = self.scope.nested(f"if has_nan({total}):")
            again.block.line(f"{total} = {looped(again, self.exact, [total])}")
        for gate in self.gates:
            self.scope.give(gate, Term(totals[self.part._replace(gate=gate.number)], self.axes))
        return self.scope


class TileCoordinates:
    """The tile of that `number`. Blocks that run side by side share their rows, while the weights stay in the cache."""

    def __init__(self, gemm: Gemm, tile: Tile, scope: Scope, number: str) -> None:
        self.gemm, self.tile = gemm, tile
        counts = [*tile_counts(gemm, tile), tile.split_k]
        if tile.split_k == 1 and sizes.at_most(2 * gemm.n_extent, gemm.a.k_extent) and gemm.is_pointwise:
            # The end of a wide input was written last, so that is what the cache still holds.
            number = f"({scope.size(sizes.product(counts) - 1)} - {number})"
        if tile.multicast > 1:
            clusters = [counts[0], counts[1] // tile.multicast, counts[2], tile.multicast]
            batch, row, column, rank = blocks.program_index(scope, clusters, number)
            rows, self.split = [f"({row} * {tile.multicast} + {rank})"], "0"
        else:
            batch, *rows, column, self.split = blocks.program_index(scope, counts, number)
        self.scope = blocks.flattened(scope, gemm.batch, batch, 1)[0]
        self.scope.approximable = approximable_parts(gemm.stores, [gemm.a.element])
        self._batch = {axis: self.scope.size(axis.size) for axis in gemm.batch if tile.tma and extent_of(axis) != 1}
        steps = zip(rows, row_groups(gemm, tile), strict=True)
        self.corner = [scope.block.value(f"{at} * {step}") for at, (_, step) in steps]
        self.first_column = scope.block.value(f"{column} * {tile.n}")
        self._skipped, self.steps = "0", scope.size(step_count(gemm, tile)).text
        if gemm.window and _skips_padding(gemm.window, tile):
            self._skip_padding(gemm.window)

    def _skip_padding(self, window: Window) -> None:
        """Leaves out the lines of a dilated window that meet nothing but padding, though never all of them."""
        scope, gap, lines = self.scope, window.conv.dilations[0], window.taps[0]
        top = scope.block.value(f"{self.corner[1]} - {scope.size(window.conv.before[0])}")
        above = f"tl.maximum({gap - self.tile.box[1]} - {top}, 0) // {gap}"
        first = scope.block.value(f"tl.minimum({above}, {lines - 1})")
        reached = f"tl.maximum({scope.size(window.source.shape[2] + gap - 1)} - {top}, 0) // {gap}"
        each = scope.size(step_count(self.gemm, self.tile) // lines)
        self._skipped = scope.block.value(f"{first} * {each}")
        self.steps = scope.block.value(f"tl.maximum(tl.minimum({reached}, {lines}) - {first}, 1) * {each}")

    def of(self, gemm: Gemm) -> TileCoordinates:
        """The same tile in one of the GEMM's `main_loops`."""
        if gemm is self.gemm:
            return self
        other = copy.copy(self)
        other.gemm, other._skipped, other.steps = gemm, "0", self.scope.size(step_count(gemm, self.tile)).text
        return other

    def first_k(self, scope: Scope, step: str) -> str:
        steps = scope.size(step_count(self.gemm, self.tile))
        return scope.block.value(f"({self.split} * {steps} + {self._skipped} + {step}) * {self.tile.k}")

    def on_rows(self, scope: Scope, within: str) -> tuple[Scope, frozenset[Symbol]]:
        """A scope at these of the tile's rows, and the axes that stand for them."""
        groups, found = row_groups(self.gemm, self.tile), []
        for place, (corner, (axes, extent)) in enumerate(zip(self.corner, groups, strict=True)):
            inner = math.prod(step for _, step in groups[place + 1 :])
            offset = f"({within}) // {inner} % {extent}" if len(groups) > 1 else within
            positions = scope.block.value(f"{corner} + {offset}")
            scope, axis = blocks.flattened(scope, axes, positions, extent * self.tile.multicast)
            found.append(axis)
        return scope, frozenset(found)

    def on_columns(self, scope: Scope, part: Part, lanes: Lanes = lanes) -> Scope:
        positions = f"{self.first_column} + {part.start} + {lanes(scope, part.length, 1)}"
        return along(scope.where({self.gemm.gate: part.gate}), self.gemm.n, positions, self.tile.n)

    def results(self, part: Part, lanes: Lanes = lanes, subtile: int = 0) -> Results:
        """Of the blocks that share a sum, each finishes some of the rows."""
        scope, axes = self.on_rows(self.scope, self._share(lanes, subtile))
        gemm = self.gemm
        return Results(part, self.on_columns(scope, part, lanes), axes | {gemm.n}, gates_of(gemm.stores), gemm.exact)

    def _share(self, lanes: Lanes, subtile: int = 0) -> str:
        count = self.tile.m // (self.tile.split_k * self.tile.subtiles)
        return f"({self.split} * {self.tile.subtiles} + {subtile}) * {count} + {lanes(self.scope, count, 0)}"

    # For TMA

    def a_corner(self, scope: Scope, first_k: str, subtile: int = 0) -> str:
        window = self.gemm.window
        if not (self.tile.box and window):
            return f"[{self._in_batch(self.gemm.a.element)}{', '.join(self._subtile_corner(subtile))}, {first_k}]"
        # A step beyond the last tap, which only a split takes, meets zeros in the other operand.
        term = sizes.new_axis(sizes.LARGEST)
        scope = along(scope, term, first_k, 1)
        *tap, channel = sizes.unravel(term.size, (*window.taps, window.source.shape[1]))
        conv, (image, *place) = window.conv, self._subtile_corner(subtile)
        shifts = [at * gap - before for at, gap, before in zip(tap, conv.dilations, conv.before, strict=True)]
        steps = zip(place, shifts, conv.strides, strict=True)
        moved = [f"{at} + {scope.size(shift // stride)}" for at, shift, stride in steps]
        if window.has_phases:
            line, pixel = (shift % stride for shift, stride in zip(shifts, conv.strides, strict=True))
            moved.insert(1, scope.size(line).text)
            channel += pixel * window.source.strides[3]
        return f"[{image}, {', '.join(moved)}, {scope.size(channel)}]"

    def b_corner(self, part: Part, first_k: str) -> str:
        column = f"{self.first_column} + {part.gate * self.gemm.n_extent + part.start}"
        return f"[{self._in_batch(self.gemm.b.element)}{column}, {first_k}]"

    def result_corner(self, part: Part, subtile: int = 0) -> str:
        batch = self._in_batch(self.gemm.stores[0])
        return f"[{batch}{', '.join(self._subtile_corner(subtile))}, {self.first_column} + {part.start}]"

    def _in_batch(self, access: object) -> str:
        return "".join(f"{self._batch[axis]}, " for axis in batch_axes(self.gemm, access))

    def _subtile_corner(self, subtile: int) -> list[str]:
        cut = self.tile.cut_axis
        return [
            f"{at} + {subtile * self.tile.subtile[cut]}" if axis == cut else at for axis, at in enumerate(self.corner)
        ]

    # For split-K

    def leave(self, partial: Buffer, part: Part, total: str, lanes: Lanes = lanes, subtile: int = 0) -> None:
        count = self.tile.m // self.tile.subtiles
        slots = self._slots(partial, self.split, f"{subtile * count} + {lanes(self.scope, count, 0)}", part, lanes)
        self.scope.block.line(f"tl.store({slots}, {total})")

    def gather(self, partial: Buffer, part: Part, lanes: Lanes = lanes, subtile: int = 0) -> str:
        """The sum of what the blocks have left, in their order."""
        rows = self._share(lanes, subtile)
        slots = (self._slots(partial, str(split), rows, part, lanes) for split in range(self.tile.split_k))
        return self.scope.block.value(" + ".join(f"tl.load({each}, cache_modifier='.cg')" for each in slots))

    def _slots(self, partial: Buffer, split: str, rows: str, part: Part, lanes: Lanes) -> str:
        row = f"((tl.program_id(0) - {self.split} + {split}) * {self.tile.m} + {rows})"
        column = f"{part.gate * self.tile.n + part.start} + {lanes(self.scope, part.length, 1)}"
        return f"{self.scope.parameters.pointer(partial)} + ({row} * {self.tile.columns} + {column})"
