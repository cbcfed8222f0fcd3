"""Float arithmetic on sizes, as exporters write `int(height * 0.7)` or `ceil(length / 7)`, folded into sizes.

Where float32 does not round it, it becomes integer arithmetic, which the algebra can simplify: twice a height is
`2 * height`. An axis of over 2**24 elements then keeps the digits that float32 would drop. The rest goes to `floats`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from stoker.ir import floats, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from stoker.ir.sizes import Size

_FINEST_FRACTION = 256
_WHOLE_IN_FLOAT32 = 2**24
_ROUNDED = ("add", "sub", "mul", "div", "sqrt", "floor", "ceil", "round")


@dataclass(frozen=True)
class Ratio:
    """A quotient whose denominator is not negative."""

    numerator: Size
    denominator: Size = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it. One that is rounded still has the same floor and ceiling."""
        if not isinstance(self.denominator, int) or self.denominator <= 0 or _FINEST_FRACTION % self.denominator:
            return False
        # A factor such as 1.75 takes bits of its own, and so rounds sizes that a float would hold.
        is_plain = all(abs(factor).bit_count() == 1 for atoms, factor in sizes.terms_of(self.numerator) if atoms)
        return self.denominator == 1 or is_plain or max(map(abs, sizes.bounds(self.numerator))) <= _WHOLE_IN_FLOAT32

    def floor(self) -> Size:
        return self.numerator // self.denominator

    def ceiling(self) -> Size:
        return sizes.ceil_div(self.numerator, self.denominator)

    def truncated(self) -> Size:
        return sizes.select(sizes.less(self.numerator, 0), self.ceiling(), self.floor())


@dataclass(frozen=True)
class Real:
    """A float that the host can compute: its `bits` as a float64, and the `ratio` that it stands for, if known."""

    bits: Size
    ratio: Ratio | None = None

    @staticmethod
    def of(number: float) -> Real:
        is_modest = math.isfinite(number) and abs(number) < _WHOLE_IN_FLOAT32
        ratio = Ratio(*number.as_integer_ratio()) if is_modest else None
        return Real(floats.bits_of(number), ratio if ratio is not None and ratio.is_exact else None)


Number: TypeAlias = Real | Size


def apply(op: str, dtype: DType, *operands: Number) -> Number | None:
    """The result, of type `dtype`, of a scalar operation that takes or gives floats, if the host can compute it."""
    reals = [x if isinstance(x, Real) else Real(sizes.apply("float", x), Ratio(x)) for x in operands]
    bits, ratios = [x.bits for x in reals], [x.ratio for x in reals if x.ratio is not None]
    if dtype in (INT64, INT32) and op == "cast":
        return ratios[0].truncated() if ratios else sizes.apply("ftrunc", *bits)
    if dtype == BOOL:
        return _COMPARISONS[op](*bits) if op in _COMPARISONS else None
    result = _bits(op, *bits) if op != "where" else _chosen(*operands)
    if result is None or dtype not in (FLOAT32, FLOAT64):
        return None
    ratio = _apply_to_ratios(op, *ratios) if len(ratios) == len(reals) and op != "where" else None
    return Real(sizes.apply("fsingle", result) if dtype == FLOAT32 else result, ratio)


_COMPARISONS: dict[str, Callable[..., Size]] = {
    "lt": lambda a, b: sizes.apply("fless", a, b),
    "le": lambda a, b: sizes.either(sizes.apply("fless", a, b), sizes.apply("fequal", a, b)),
    "eq": lambda a, b: sizes.apply("fequal", a, b),
    "ne": lambda a, b: 1 - sizes.apply("fequal", a, b),
    "cast": lambda a: 1 - sizes.apply("fequal", a, 0),
}


def _chosen(*operands: Number) -> Size:
    return sizes.select(*(x.bits if isinstance(x, Real) else x for x in operands))


def _bits(op: str, *operands: Size) -> Size | None:
    first, last = operands[0], operands[-1]
    if op in _ROUNDED:
        return sizes.apply(f"f{op}", *operands)
    if op in ("min", "max"):
        is_beaten = sizes.apply("fless", *((last, first) if op == "min" else operands))
        return sizes.select(sizes.either(is_beaten, _COMPARISONS["ne"](last, last)), last, first)
    if op == "pow" and last in (floats.bits_of(2), floats.bits_of(0.5)):
        return _bits("mul", first, first) if last == floats.bits_of(2) else _bits("sqrt", first)
    if op in ("neg", "abs"):
        negated = sizes.apply("fmul", first, floats.bits_of(-1))
        return negated if op == "neg" else sizes.select(sizes.less(first, 0), negated, first)
    return first if op == "cast" else None


def _apply_to_ratios(op: str, *operands: Ratio) -> Ratio | None:
    """The result of a scalar operation, unless rounding could change it."""
    first, last = operands[0], operands[-1]
    if op in ("floor", "ceil"):
        return Ratio(first.floor() if op == "floor" else first.ceiling())
    if op in ("cast", "neg"):
        return first if op == "cast" else Ratio(-first.numerator, first.denominator)
    if not all(operand.is_exact for operand in operands):
        return None
    left, right = first.numerator * last.denominator, last.numerator * first.denominator
    if op == "div":
        is_sound = sizes.at_most(0, right) and right != 0 and Ratio(left, first.denominator * last.denominator).is_exact
        return Ratio(left, right) if is_sound else None
    numerators = {
        "add": left + right,
        "sub": left - right,
        "mul": first.numerator * last.numerator,
        "min": sizes.minimum(left, right),
        "max": sizes.maximum(left, right),
    }
    result = Ratio(numerators[op], first.denominator * last.denominator) if op in numerators else None
    return result if result is not None and result.is_exact else None
