"""A MatMul's weights that stay encoded in memory, and are decoded in registers.

Their element is any expression of constants: codes, scales, zero points, a table of levels. Each such constant is laid
out as `[batch, N / width, K / block, width]`, where `block` is the run of K over which it does not change. One of at
most 8 bits is packed into 32-bit words along K. So lanes along N load whole words side by side, and shift alike.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOATS, INT32, UINT8, Array, working_dtype
from stoker.ir.graph import Value
from stoker.ir.operations import compute
from stoker.ir.sizes import Operation, Shape, Size, Symbol
from stoker.ir.storage import bits_of
from stoker.loops import scalars
from stoker.loops.buffers import whole
from stoker.loops.regions import Decoding, Operand
from stoker.loops.scalars import Apply, Literal, Load, Scalar, Substitution, apply, extent_of, literal

_WORD_BITS, _HALF_WORD_BITS = 32, 16
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_MOST_GROWTH = 4
"""A constant that would be repeated more often than this is read where it lies."""


@dataclass(frozen=True)
class _Table:
    """A constant that is read at `offset`, seen as `[*batch, K / block, N]`. It has length 1 where it does not vary."""

    source: Operand
    offset: Size
    block: int
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        return bits_of(self.source.dtype)

    @property
    def per_word(self) -> int:
        return _WORD_BITS // self.bits if self.bits <= 8 and self.shape[-2] > 1 else 1


@dataclass(frozen=True)
class Integers:
    """The float32 `level` is `(code ^ flip) - flip`, for the unsigned codes that `load` reads."""

    level: Scalar
    load: Load
    flip: int


class PackedWeights:
    """The decoding's constants in panels of `width` columns. K is padded to whole words, and N to whole panels.

    A weight is `unscaled * scale`, where the scale stays the same over each `block` of K.
    """

    def __init__(self, decoding: Decoding, width: int) -> None:
        self._decoding, self.width = decoding, width
        tables = {load: _table_of(load, decoding) for load in _loads_in(decoding.value)}
        self._tables = {load: table for load, table in tables.items() if table}
        codes = [load for load, table in self._tables.items() if table.block == 1 and table.per_word > 1]
        self.per_word = max((self._tables[load].per_word for load in codes), default=1)
        """How many terms a word of codes holds."""
        self.integers = _integers_in(decoding.value, codes[0], self._tables[codes[0]].bits) if len(codes) == 1 else None
        self.value = self.unscaled = decoding.value
        self.scale, self.block = literal(1, FLOAT32), self._whole_words
        exact = _unrounded(decoding.value)
        factors = exact.arguments if isinstance(exact, Apply) and exact.op == "mul" else ()
        for unscaled, scale in zip(factors, factors[::-1], strict=True):
            if (block := self.run_of(scale)) > 1 and block % self.per_word == 0:
                self.unscaled, self.scale, self.block = unscaled, scale, block

    @property
    def _whole_words(self) -> int:
        return _number(sizes.round_up(extent_of(self._decoding.axes[-2]), self.per_word))

    def run_of(self, part: Scalar) -> int:
        """The run of K over which a part of the decoding stays the same."""
        k = self._decoding.axes[-2]
        if any(k in each.symbols and not each.operands and each not in self._tables for each in scalars.walk([part])):
            return 1
        return math.gcd(*(self._tables[x].block for x in _loads_in(part) if k in x.symbols)) or self._whole_words

    def at(self, part: Scalar, index: Sequence[Size]) -> Scalar:
        """A part of the decoding at `(*batch, k, n)`. In the padding it is that of some other weight."""
        axes, done = self._decoding.axes, dict[Scalar, Scalar]()
        inside = {axis: sizes.minimum(at, extent_of(axis) - 1) for axis, at in zip(axes, index, strict=True)}
        for load in _loads_in(part):
            if load in self._tables:
                element = self._looked_up(load, index)
            else:
                source, moved = self._decoding.constants[load.buffer], Substitution(inside, done)
                element = scalars.load(source.placement.buffer, moved.size(load.offset), moved.size(load.mask))
            done[load] = scalars.convert(element, load.dtype)
            if self.integers and load is self.integers.load:
                done[self.integers.level] = self._level(self.integers, index)
        return Substitution(inside, done).scalar(part)

    def word(self, load: Load, index: Sequence[Size]) -> Scalar:
        """What holds a constant's element: that itself, or an int32 of several."""
        table = self._tables[load]
        *batch, k, n = (0 if extent == 1 else at for at, extent in zip(index, table.shape, strict=True))
        if (load, self.width) not in (packed := self._decoding.packed):
            packed[load, self.width] = table.source.packed(functools.partial(self._arranged, table))
        panels, (panel, lane) = whole(packed[load, self.width]), sizes.divide(n, self.width)
        return scalars.load(panels.buffer, panels.at((*batch, panel, k // (table.block * table.per_word), lane)))

    def _looked_up(self, load: Load, index: Sequence[Size]) -> Scalar:
        table, word = self._tables[load], self.word(load, index)
        if table.per_word == 1:
            return word
        shifted = apply("shr", word, scalars.position(index[-2] // table.block % table.per_word * table.bits, INT32))
        return scalars.convert(scalars.low_bits(shifted, table.source.dtype), working_dtype(table.source.dtype))

    def _level(self, integers: Integers, index: Sequence[Size]) -> Scalar:
        """A code is left where it lies, under the exponent that makes its last bit worth 1: one LOP3 and one FADD."""
        bits = self._tables[integers.load].bits
        half, place = sizes.divide(index[-2] % self.per_word, _HALF_WORD_BITS // bits)
        shift = scalars.position(place * bits, INT32)
        exponent = scalars.position(_EXPONENT_BIAS + _FRACTION_BITS - place * bits, INT32)
        mask, flip = (apply("shl", literal(x, INT32), shift) for x in ((1 << bits) - 1, integers.flip))
        zero = apply("or", apply("shl", exponent, literal(_FRACTION_BITS, INT32)), flip)
        word = apply("shr", self.word(integers.load, index), scalars.position(half * _HALF_WORD_BITS, INT32))
        code = apply("xor", apply("and", word, mask), zero)
        return apply("sub", *(Apply(FLOAT32, "bitcast", (x,)) for x in (code, zero)))

    def _arranged(self, table: _Table, constant: Value) -> Value:
        axes, (*batch, rows, columns) = self._decoding.axes, table.shape
        flat, width = shaping.reshape(constant, (constant.count,)), self.width if columns > 1 else 1
        rows = -(-self._whole_words // table.block) if rows > 1 else 1
        shape = (*batch, -(-columns // width), -(-rows // table.per_word), width)

        def at_place(place: int) -> Value:
            def source(*index: Size) -> Shape:
                *outer, panel, word, lane = index
                wanted = (*outer, word * table.per_word + place, panel * width + lane)
                *outer, row, column = (sizes.minimum(at, n - 1) for at, n in zip(wanted, table.shape, strict=True))
                point = dict(zip(axes, (*outer, row * table.block, column), strict=True))
                return (sizes.clamp(sizes.substitute(table.offset, point), 0, flat.count - 1),)

            return shaping.view(flat, shape, source)

        if table.per_word == 1:
            first = at_place(0)
            return functions.cast(first, table.source.dtype) if table.bits >= 8 else functions.bitcast(first, UINT8)
        codes = (functions.cast(functions.bitcast(at_place(place), UINT8), INT32) for place in range(table.per_word))
        placed = ((code & (1 << table.bits) - 1) << place * table.bits for place, code in enumerate(codes))
        return functools.reduce(operator.or_, placed)


def _number(size: Size) -> int:
    assert isinstance(size, int)
    return size


def _loads_in(value: Scalar) -> list[Load]:
    return [part for part in scalars.walk([value]) if isinstance(part, Load)]


def _unrounded(value: Scalar) -> Scalar:
    while isinstance(value, Apply) and value.op == "cast" and value.arguments[0].dtype in FLOATS:
        (value,) = value.arguments
    return value


def _integers_in(value: Scalar, load: Load, bits: int) -> Integers | None:
    """Tries every code on the first float that is computed from the codes alone."""
    codes = np.arange(1 << bits)
    known: dict[Scalar, Array] = {load: codes.astype(load.dtype)}
    for part in scalars.walk([value]):
        if isinstance(part, Literal):
            known[part] = np.asarray(part.value, part.dtype)
        elif isinstance(part, Apply) and all(x in known for x in part.arguments):
            levels = known[part] = compute(part.op, part.dtype, *(known[x] for x in part.arguments))
            for flip in (0, 1 << bits - 1) if part.dtype == FLOAT32 else ():
                if np.array_equal(levels, (codes ^ flip) - flip):
                    return Integers(part, load, flip)
    return None


def _divisors(size: Size) -> Iterator[int]:
    for atom in sizes.atoms_under([size]):
        if isinstance(atom, Operation) and atom.op == "//" and isinstance(atom.operands[1], int):
            yield atom.operands[1]


def _block_of(offset: Size, k: Symbol) -> int:
    """The longest run of K, from a multiple of itself, over which the offset is known not to change."""
    for block in sorted(_divisors(offset), reverse=True):
        number, within = sizes.new_axis(sizes.ceil_div(extent_of(k), block)), sizes.new_axis(block)
        if within not in sizes.symbols_of([sizes.substitute(offset, {k: number.size * block + within.size})]):
            return block
    return 1


def _table_of(load: Load, decoding: Decoding) -> _Table | None:
    if scalars.lookups_in(load.sizes) or load.mask != 1:
        return None
    k, used = decoding.axes[-2], sizes.symbols_of([load.offset])
    block = _block_of(load.offset, k)
    shape = tuple(-(-_number(extent_of(x)) // (block if x is k else 1)) if x in used else 1 for x in decoding.axes)
    is_compact = math.prod(shape) <= _MOST_GROWTH * _number(load.buffer.count)
    return _Table(decoding.constants[load.buffer], load.offset, block, shape) if is_compact else None
