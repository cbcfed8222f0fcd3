"""Rendering symbolic sizes, for scalars or for vectors of indices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from stoker.ir import floats
from stoker.ir.sizes import Atom, Operation, Size, Symbol, atoms_in, atoms_under, bounds, terms_of
from stoker.native.instructions import Instructions
from stoker.native.types import BOOL, F32, F64, I32, I64, U32, U64, Type
from stoker.native.values import Value

_EXACT_IN_FLOAT64 = 2**51


class SizeRenderer:
    """Writes the instructions that compute sizes. `resolve` gives each symbol's value: an integer or a vector of them.

    Results are remembered, so a renderer serves only while its earlier instructions are in scope and its symbols keep
    their values. In a kernel, `hoist` gives the value of a size that the host computes. Nothing traps, even where a
    symbol lies outside its bounds.
    """

    def __init__(
        self, f: Instructions, resolve: Callable[[Symbol], Value], hoist: Callable[[Size], Value] | None = None
    ) -> None:
        self._f = f
        self._resolve, self._hoist = resolve, hoist
        self._atoms: dict[Atom, Value] = {}

    def __call__(self, size: Size, of: Type = I64) -> Value:
        """The value of `size`, modulo the range of the element type `of`."""
        if isinstance(size, int):
            return self._f.constant(size, of)
        scalars, vectors = self._f.constant(0, of), []
        for monomial, coefficient in terms_of(size):
            term = self._f.constant(coefficient, of)
            factors = list(map(self._atom, monomial))
            for factor in sorted(factors, key=lambda value: value.type.lanes) if len(factors) > 1 else factors:
                term = factor.cast(of) * term
            if term.type.lanes > 1:
                vectors.append(term)
            else:
                scalars += term
        return sum(vectors, scalars)

    def condition(self, size: Size) -> Value:
        """Whether `size` is non-zero, as BOOL."""
        match terms_of(size):
            case ((monomial, 1),):
                holds = self._f.constant(True, BOOL)
                for atom in monomial:
                    value = self._atom(atom).cast(BOOL)
                    holds = value if holds.known else holds & value
                return holds
        return self(size, narrowest_type(size)) != 0

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._atoms and self._is_missing(atom):
            assert isinstance(atom, Symbol | Operation)
            for each in (
                [*atoms_under(atom.operands, self._is_missing), atom] if isinstance(atom, Operation) else [atom]
            ):
                assert isinstance(each, Symbol | Operation)
                self._atoms[each] = self._resolve(each) if isinstance(each, Symbol) else self._operation(each)
        return self._atoms[atom]

    def _is_missing(self, atom: Atom) -> bool:
        if self._hoist and atom not in self._atoms and isinstance(atom, Operation) and atom.is_hoisted:
            self._atoms[atom] = self._hoist(atom.size)
        return atom not in self._atoms

    def _operation(self, operation: Operation) -> Value:
        f, operands = self._f, operation.operands
        if operation.op in floats.OPERATIONS:
            return _on_floats(f, operation.op, *map(self, operands))
        if operation.op == "group":
            return self(operands[0])
        # Vectors of 32-bit integers take half the registers, and far fewer instructions to multiply or divide.
        in_lanes = any(self._atoms[atom].type.lanes > 1 for atom in atoms_in(operands))
        of = narrowest_type(*operands) if in_lanes else I64
        if operation.op == "select":
            return f.select(self.condition(operands[0]), self(operands[1], of), self(operands[2], of))
        left, right = (self(operand, of) for operand in operands)
        match operation.op:
            case "min":
                return f.minimum(left, right)
            case "max":
                return f.maximum(left, right)
            case "<":
                return left < right
            case "==":
                return left == right
        # No processor divides vectors of integers, though LLVM finds a way round for most constant divisors.
        is_cheap = isinstance(operands[1], int) and (of == I32 or operands[1].bit_count() == 1)
        if in_lanes and not is_cheap and _all_below(_EXACT_IN_FLOAT64, operands):
            quotient, remainder = _divide_as_floats(f, left.cast(I64), right.cast(I64))
        elif all(bounds(operand)[0] >= 0 for operand in operands):
            quotient, remainder = _divide_unsigned(f, left, right)
        else:
            quotient, remainder = _divide_rounding_down(f, left, right)
        return quotient if operation.op == "//" else remainder


def _on_floats(f: Instructions, op: str, *operands: Value) -> Value:
    if op == "float":
        return operands[0].cast(F64).bitcast(I64)
    x, y = operands[0].bitcast(F64), operands[-1].bitcast(F64)
    match op:
        case "fless":
            return x < y
        case "fequal":
            return x == y
        case "ftrunc":
            limit = float(floats.LARGEST_WHOLE)
            return f.select(x > -limit, f.select(x < limit, x, limit), -limit).cast(I64)
        case "fsingle":
            result = x.cast(F32).cast(F64)
        case "fsqrt":
            result = f.intrinsic("sqrt", x)
        case "ffloor" | "fceil" | "fround":
            result = _rounded(f, op, x)
        case _:
            result = getattr(operator, "truediv" if op == "fdiv" else op[1:])(x, y)
    return result.bitcast(I64)


def _rounded(f: Instructions, op: str, x: Value) -> Value:
    """The baseline of x86-64 has no instruction for this. From 2**52 on, a float64 counts in ones."""
    magnitude = f.intrinsic("fabs", x)
    nearest = f.intrinsic("copysign", f.select(magnitude < 2.0**52, magnitude + 2.0**52 - 2.0**52, magnitude), x)
    if op == "ffloor":
        return f.select(nearest > x, nearest - 1.0, nearest)
    return f.intrinsic("copysign", f.select(nearest < x, nearest + 1.0, nearest), x) if op == "fceil" else nearest


def narrowest_type(*sizes: Size) -> Type:
    """I32 if all the sizes are known to fit it, or else I64."""
    return I32 if _all_below(2**31, sizes) else I64


def _all_below(limit: int, sizes: Sequence[Size]) -> bool:
    return all(abs(bound) < limit for size in sizes for bound in bounds(size))


def _divide_as_floats(f: Instructions, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    # Near this number a float64 counts in ones, so adding it converts where AVX2 has no instruction to.
    rounder = f.constant(3.0 * _EXACT_IN_FLOAT64, F64)
    top, bottom = ((x + rounder.bitcast(I64)).bitcast(F64) - rounder for x in (dividend, divisor))
    quotient = (f.intrinsic("floor", top / bottom) + rounder).bitcast(I64) - rounder.bitcast(I64)
    return f.select(divisor == 0, 0, quotient), f.select(divisor == 0, 0, dividend - quotient * divisor)


def _divide_unsigned(f: Instructions, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    of = dividend.type
    unsigned = U32 if of.bits == 32 else U64
    dividend = f.select(divisor == 0, 0, dividend)
    quotient = f.quotient(dividend.cast(unsigned), f.maximum(divisor.cast(unsigned), 1)).cast(of)
    return quotient, dividend - quotient * divisor


def _divide_rounding_down(f: Instructions, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    quotient, remainder = divide_toward_zero(f, dividend, divisor)
    rounded_up = (remainder != 0) & (remainder ^ divisor < 0)
    return f.select(rounded_up, quotient - 1, quotient), f.select(rounded_up, remainder + divisor, remainder)


def divide_toward_zero(f: Instructions, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotient and remainder of integers. Both are 0 for a divisor of 0, and an overflow wraps."""
    dividend = f.select(divisor == 0, 0, dividend)
    if dividend.type.is_signed:
        # The processor traps on the least integer over -1.
        dividend = f.select(divisor == -1, -dividend, dividend)
        divisor = f.select(divisor == -1, 1, divisor)
    divisor = f.select(divisor == 0, 1, divisor)
    quotient = f.quotient(dividend, divisor)
    return quotient, dividend - quotient * divisor
