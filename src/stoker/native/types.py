"""The types of native values: LLVM's scalars and vectors, with signedness added."""

from __future__ import annotations

import struct
from functools import cached_property, lru_cache
from typing import ClassVar, Literal

import ml_dtypes
import numpy as np

Kind = Literal["signed", "unsigned", "float", "bfloat", "pointer", "void"]


class Type:
    """A scalar type, or a vector of `lanes` of them. Equal types are one object, since every instruction asks."""

    kind: Kind
    bits: int
    lanes: int
    _made: ClassVar[dict[tuple[Kind, int, int], Type]] = {}

    def __new__(cls, kind: Kind, bits: int, lanes: int = 1) -> Type:
        if (made := cls._made.get((kind, bits, lanes))) is None:
            made = super().__new__(cls)
            made.kind, made.bits, made.lanes = kind, bits, lanes
            made = cls._made.setdefault((kind, bits, lanes), made)
        return made

    def __repr__(self) -> str:
        return f"Type({self.kind!r}, {self.bits}, {self.lanes})"

    def vector(self, lanes: int) -> Type:
        """The same element in `lanes` lanes. One lane is a scalar."""
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes)

    @cached_property
    def element(self) -> Type:
        return self.vector(1)

    @cached_property
    def is_float(self) -> bool:
        return self.kind in ("float", "bfloat")

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @cached_property
    def bytes(self) -> int:
        return -(-self.bits * self.lanes // 8)

    @cached_property
    def text(self) -> str:
        if self.lanes > 1:
            return f"<{self.lanes} x {self.element.text}>"
        if self.is_integer:
            return f"i{self.bits}"
        if self.kind == "float":
            return {16: "half", 32: "float", 64: "double"}[self.bits]
        return "ptr" if self.kind == "pointer" else self.kind

    @cached_property
    def suffix(self) -> str:
        """How this type is spelled in the name of an overloaded intrinsic."""
        prefix = {"float": "f", "bfloat": "bf"}.get(self.kind, "i")
        element = "p0" if self.kind == "pointer" else f"{prefix}{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    def __str__(self) -> str:
        return self.text

    def wrap(self, number: int) -> int:
        """`number` modulo this integer type's range."""
        lowest = -(1 << self.bits - 1) if self.is_signed else 0
        return (number - lowest) % (1 << self.bits) + lowest

    def literal(self, number: float) -> str:
        """How LLVM spells `number`, in every lane."""
        if self.lanes > 1:
            return f"splat ({self.element.text} {self.element.literal(number)})"
        if self.kind == "pointer":
            return f"inttoptr (i64 {number} to ptr)" if number else "null"
        if self.is_integer:
            return str(self.wrap(int(number)))
        return _float_literal(self, float(number).hex())


@lru_cache(maxsize=1024)
def _float_literal(of: Type, number: str) -> str:
    """Every float type is spelled as the bits of a double, which must be exact in the narrower type."""
    narrow = ml_dtypes.bfloat16 if of.kind == "bfloat" else np.dtype(f"float{of.bits}").type
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", float(narrow(float.fromhex(number)))).hex().upper()


VOID = Type("void", 0)
PTR = Type("pointer", 64)
BOOL = Type("unsigned", 1)
I8, I16, I32, I64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("unsigned", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
BF16 = Type("bfloat", 16)
