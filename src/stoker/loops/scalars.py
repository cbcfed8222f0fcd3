"""Expressions for one element. They are interned, so `is` finds common parts and a dictionary can memoise them.

Arithmetic never happens in a 16-bit float: only `Load`, `Store`, `cast` and `bitcast` meet those types. The 8-, 4- and
2-bit types appear as uint8, so a `Load` may have that type for a buffer of another. A bool in memory is a byte, 0 or 1.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, HALVES, INT32, UINT8, DType, working_dtype
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Expr, Size, Symbol
from stoker.ir.storage import SUB_BYTE
from stoker.loops.buffers import Buffer

_NO_SYMBOLS: frozenset[Symbol] = frozenset()
_instances: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        known = _instances.get(key)
        return _instances.setdefault(key, super().__call__(*fields)) if known is None else known


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=_Interned):
    """Give every field, by position."""

    dtype: DType
    symbols: frozenset[Symbol] = field(init=False, repr=False)
    """The loop axes and run-time sizes that this depends on, and any `Lookup` on the way to them."""
    inputs: tuple[Scalar, ...] = field(init=False, repr=False)
    """The data behind the indices that it uses, and its operands."""

    def __post_init__(self) -> None:
        inputs, found = self.operands, _NO_SYMBOLS
        if formulas := self.sizes:
            inputs, found = (*[each.scalar for each in lookups_in(formulas)], *inputs), sizes.symbols_of(formulas)
        found = found.union(*[part.symbols for part in inputs])
        object.__setattr__(self, "inputs", inputs)
        object.__setattr__(self, "symbols", found - set(self.axes) if isinstance(self, Reduction) else found)

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def sizes(self) -> tuple[Size, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    bits: bytes

    @property
    def value(self) -> Any:
        """A Python bool, int or float."""
        return np.frombuffer(self.bits, self.dtype).item()


@dataclass(frozen=True, eq=False)
class Position(Scalar):
    """A size or an index as an integer, or a condition as a bool."""

    size: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """`buffer[offset]` where the condition `mask` is 1. Elsewhere it is 0, and memory must not be touched."""

    buffer: Buffer
    offset: Size
    mask: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.offset, self.mask


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """One of `ir.operations`, `where`, `cast` and `bitcast` included."""

    op: str
    arguments: tuple[Scalar, ...]

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Reduction(Scalar):
    """`body` combined by `op` over `axes`, outermost first, each from 0 to its `below`. The order of terms is free."""

    op: str
    axes: tuple[Symbol, ...]
    body: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(map(extent_of, self.axes))


@dataclass(frozen=True)
class Fault:
    """A way for a kernel to fail. As an argument of a launch it becomes a non-zero integer code."""

    nodes: tuple[str, ...]
    message: str


@dataclass(frozen=True, eq=False)
class Checked(Scalar):
    """`value`. Where `condition` is false, the kernel also writes the fault's code to the status word, and goes on."""

    value: Scalar
    condition: Scalar
    fault: Fault

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.value, self.condition


@dataclass(frozen=True, eq=False)
class Accumulator(Scalar):
    """In an epilogue, the result of the matmul, convolution or attention. The template supplies it."""

    axes: tuple[Size, ...]
    """The index at which it is taken."""

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.axes


@dataclass(frozen=True, eq=False)
class Gate(Accumulator):
    """One of the several columns that an epilogue sees at once."""

    number: int


class Lookup(Symbol):
    """An index that comes from data: inside a size it stands for the int64 `scalar`, which lies in `0 <= . < below`."""

    __slots__ = ("scalar",)

    def __init__(self, scalar: Scalar, below: Size) -> None:
        super().__init__("lookup", below=below)
        self.scalar = scalar


def extent_of(axis: Symbol) -> Size:
    assert axis.below is not None
    return axis.below


def symbols_behind(formulas: Iterable[Size]) -> frozenset[Symbol]:
    formulas = list(formulas)
    return sizes.symbols_of(formulas).union(*(lookup.scalar.symbols for lookup in lookups_in(formulas)))


def lookups_in(formulas: Iterable[Size]) -> list[Lookup]:
    found = [symbol for symbol in sizes.axes_of(formulas) if isinstance(symbol, Lookup)]
    return sorted(found, key=lambda lookup: lookup.serial) if found else found


def stride_along(offset: Size, axis: Symbol) -> Size | None:
    """As `sizes.stride_along`, but aware that a lookup may vary with the axis."""
    if any(axis in lookup.scalar.symbols for lookup in lookups_in([offset])):
        return None
    return sizes.stride_along(offset, axis)


def literal(value: Any, dtype: DType) -> Scalar:
    with np.errstate(over="ignore"):
        made: Scalar = Literal(dtype, np.asarray(value).astype(dtype).tobytes())
    return made


def position(size: Size, dtype: DType) -> Scalar:
    return Position(dtype, size) if isinstance(size, Expr) else literal(size, dtype)


def convert(x: Scalar, dtype: DType) -> Scalar:
    if x.dtype == dtype:
        return x
    if isinstance(x, Apply) and x.op == "cast" and x.arguments[0].dtype == dtype and dtype in HALVES:
        return x.arguments[0]
    return Apply(dtype, "cast", (x,))


def apply(op: str, *arguments: Scalar) -> Scalar:
    if op == "where" and isinstance(arguments[0], Literal):
        return arguments[1] if arguments[0].value else arguments[2]
    return Apply(BOOL if op != "where" and OPERATIONS[op].compares else arguments[-1].dtype, op, arguments)


def choose(condition: Size, then: Scalar, otherwise: Scalar) -> Scalar:
    return apply("where", position(condition, BOOL), then, otherwise)


def memory_dtype(buffer: Buffer) -> DType:
    """The type in which kernels load and store a buffer's elements."""
    return buffer.dtype if buffer.dtype in HALVES else working_dtype(buffer.dtype)


def load(buffer: Buffer, offset: Size, mask: Size = 1) -> Scalar:
    """An element, widened to the type that kernels compute in."""
    if mask == 0 or buffer.count == 0:
        return literal(0, working_dtype(buffer.dtype))
    if buffer.per_byte > 1:
        byte, place = sizes.divide(offset, buffer.per_byte)
        shift = position(place * SUB_BYTE[buffer.dtype], INT32)
        shifted = apply("shr", convert(Load(UINT8, buffer, byte, mask), INT32), shift)
        return convert(low_bits(shifted, buffer.dtype), UINT8)
    return convert(Load(memory_dtype(buffer), buffer, offset, mask), working_dtype(buffer.dtype))


def low_bits(word: Scalar, dtype: DType) -> Scalar:
    """Without what lies above an element of a sub-byte type."""
    return apply("and", word, literal((1 << SUB_BYTE[dtype]) - 1, word.dtype)) if dtype in SUB_BYTE else word


def walk(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each distinct part once, after its operands and the lookups in its sizes."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        scalar, is_ready = stack.pop()
        if is_ready:
            yield scalar
        elif scalar not in seen:
            seen.add(scalar)
            stack.append((scalar, True))
            for part in reversed(scalar.inputs):
                if part not in seen:
                    stack.append((part, False))


class Substitution:
    """Replaces symbols, and whole scalars, throughout expressions.

    With `rebinds` it also replaces the axes of reductions: each by another axis, or by 0 to drop it.
    """

    def __init__(
        self, values: Mapping[Symbol, Size], scalars: Mapping[Scalar, Scalar] | None = None, *, rebinds: bool = False
    ) -> None:
        self._values = dict(values)
        self._done = dict(scalars or {})
        self._visits_all = rebinds or bool(scalars)

    def size(self, size: Size) -> Size:
        for lookup in lookups_in([size]):
            if lookup not in self._values:
                scalar = self.scalar(lookup.scalar)
                self._values[lookup] = (lookup if scalar is lookup.scalar else Lookup(scalar, extent_of(lookup))).size
        return sizes.substitute(size, self._values)

    def scalar(self, scalar: Scalar) -> Scalar:
        if scalar not in self._done:
            if not self._visits_all and scalar.symbols.isdisjoint(self._values):
                return scalar
            fields = [self._field(getattr(scalar, name)) for name in scalar.__match_args__]
            self._done[scalar] = (
                position(fields[1], fields[0]) if isinstance(scalar, Position) else type(scalar)(*fields)
            )
        return self._done[scalar]

    def axes(self, axes: Iterable[Symbol]) -> tuple[Symbol, ...]:
        renamed = (sizes.as_symbol(self._values[axis]) if axis in self._values else axis for axis in axes)
        return tuple(axis for axis in renamed if axis is not None)

    def _field(self, content: Any) -> Any:
        if isinstance(content, tuple) and content and isinstance(content[0], Symbol):
            return self.axes(content)
        if isinstance(content, tuple):
            return tuple(map(self._field, content))
        if isinstance(content, Scalar):
            return self.scalar(content)
        return self.size(content) if isinstance(content, Expr) else content
