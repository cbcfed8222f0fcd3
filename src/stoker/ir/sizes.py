"""The algebra of sizes and indices.

A `Size` is a Python `int` or an `Expr`, and takes `+ - * // %`. A condition is a size that is 0 or 1; `*` is "and".
Every constructor simplifies by the bounds that it can prove. Simplification takes divisors to be non-zero: they are
extents, and where one is zero no element exists to be indexed.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from stoker.ir import floats
from stoker.ir.polynomials import LARGEST as LARGEST
from stoker.ir.polynomials import Atom as Atom
from stoker.ir.polynomials import Expr as Expr
from stoker.ir.polynomials import Monomial, from_terms, replace_atoms
from stoker.ir.polynomials import Operation as Operation
from stoker.ir.polynomials import Size as Size
from stoker.ir.polynomials import Symbol as Symbol
from stoker.ir.polynomials import atoms_in as atoms_in
from stoker.ir.polynomials import atoms_under as atoms_under
from stoker.ir.polynomials import axes_of as axes_of
from stoker.ir.polynomials import bounds as bounds
from stoker.ir.polynomials import operations_in as operations_in
from stoker.ir.polynomials import symbols_of as symbols_of
from stoker.ir.polynomials import terms_of as terms_of

Shape: TypeAlias = tuple[Size, ...]

MOST_TERMS = 12
"""A longer sum is grouped before more is built on it."""

_PROOF_DEPTH = 6
_MOST_PROOF_TERMS = 32
_MOST_PRODUCT_TERMS = 128
_MOST_FACTORS = 6
_MOST_OFFSET_TERMS = 3
_MOST_REMEMBERED_VALUES = 32
_operations: weakref.WeakValueDictionary[tuple[str, Shape], Operation] = weakref.WeakValueDictionary()


def _operation(op: str, operands: Shape, low: float, high: float) -> Size:
    if low == high:
        return int(low)
    known = _operations.get((op, operands))
    if known is None:
        known = _operations.setdefault((op, operands), Operation(op, operands, low, high))
    return known.size


def _as_operation(size: Size, op: str) -> Operation | None:
    atom = size.atom if isinstance(size, Expr) else None
    return atom if isinstance(atom, Operation) and atom.op == op else None


def as_symbol(size: Size) -> Symbol | None:
    atom = size.atom if isinstance(size, Expr) else None
    return atom if isinstance(atom, Symbol) else None


def _group(size: Size) -> Size:
    return _operation("group", (size,), *bounds(size)) if len(terms_of(size)) > 1 else size


def grouped(size: Size, most_terms: int = MOST_TERMS) -> Size:
    """The same size; if it is a long sum, as one atom, which later arithmetic neither copies nor multiplies out."""
    return _group(size) if len(terms_of(size)) > most_terms else size


def hoisted(size: Size) -> Size:
    """The same size as one atom, which the host computes once and passes to kernels as a number."""
    return _operation("group", (size,), *bounds(size)) if isinstance(size, Expr) else size


def product(sizes: Iterable[Size]) -> Size:
    number, count, factors = 1, 1, list[Size]()
    for size in sizes:
        if isinstance(size, Expr):
            count *= len(size.terms)
            factors.append(size)
        else:
            number *= size
    if count > MOST_TERMS:
        factors = list(map(_group if count > _MOST_PRODUCT_TERMS else grouped, factors))
    return functools.reduce(operator.mul, factors) * number if factors else number


def running_totals(sizes: Iterable[Size]) -> list[Size]:
    """The sum of those before each size, and last of all the whole sum."""
    totals: list[Size] = [0]
    for size in sizes:
        totals.append(grouped(totals[-1] + size, _MOST_OFFSET_TERMS))
    return totals


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms_of(size))


def static(sizes: Iterable[Size]) -> tuple[int, ...] | None:
    """The sizes as integers, if all are known."""
    sizes = tuple(sizes)
    known = tuple(size for size in sizes if isinstance(size, int))
    return known if len(known) == len(sizes) else None


# Proofs


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` can be proved."""
    if bounds(left)[1] <= bounds(right)[0]:
        return True
    difference = right - left
    return _never_negative(difference, _PROOF_DEPTH) if isinstance(difference, Expr) else difference >= 0


def within(index: Size, extent: Size) -> bool:
    """Whether `0 <= index < extent` can be proved."""
    return at_most(0, index) and at_most(index + 1, extent)


@functools.lru_cache(maxsize=4096)
def _never_negative(size: Size, depth: int) -> bool:
    low, high = bounds(size)
    if low >= 0 or high < 0 or depth == 0 or len(terms_of(size)) > _MOST_PROOF_TERMS:
        return low >= 0
    # Move one atom to the symbolic bound that makes the sum least. The newest goes first, as bounds name older atoms.
    for atom in sorted(atoms_in([size]), key=lambda atom: -atom.serial):
        if isinstance(atom, Symbol) and atom.below is None:
            continue
        slope = _slope(size, atom)
        if slope is None or (isinstance(slope, Expr) and _as_operation(atom.size, "group")):
            continue
        least, greatest = bounds(slope)
        falls = greatest <= 0 or (least < 0 and _never_negative(-slope, depth - 2 if depth > 2 else 0))
        if not falls and least < 0:
            continue
        if limits := list(_limits(atom, upper=falls)):
            return any(_never_negative(replace_atoms(size, {atom: limit}), depth - 1) for limit in limits)
    return False


def _slope(size: Size, atom: Atom) -> Size | None:
    """What multiplies `atom` in `size`, unless it appears in a power."""
    terms = [term for term in terms_of(size) if atom in term[0]]
    if any(monomial.count(atom) > 1 for monomial, _ in terms):
        return None
    return from_terms((tuple(a for a in monomial if a is not atom), coefficient) for monomial, coefficient in terms)


def _limits(atom: Atom, *, upper: bool) -> Iterator[Size]:
    if isinstance(atom, Symbol):
        if atom.below is not None:
            yield atom.below - 1 if upper else int(atom.low)
    elif isinstance(atom, Operation):
        if atom.op in ("group", "min" if upper else "max"):
            yield from atom.operands
        elif atom.op == "%" and bounds(atom.operands[1])[0] >= 0:
            yield atom.operands[1] - 1 if upper else 0
        elif atom.op == "//" and upper and (index := as_symbol(atom.operands[0])) and index.below is not None:
            quotient, rest = divide(index.below, atom.operands[1])
            if rest == 0 and bounds(atom.operands[1])[0] >= 0:
                yield quotient - 1


# Division


@functools.lru_cache(maxsize=4096)
def divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """The quotient, rounded down, and the remainder."""
    if divisor == 0 or dividend == 0:
        return 0, 0
    if isinstance(divisor, int) and isinstance(dividend, int):
        return divmod(dividend, divisor)
    if isinstance(divisor, int) and divisor < 0:
        quotient, rest = divide(-dividend, -divisor)
        return quotient, -rest
    whole, rest = _long_division(dividend, divisor)
    if rest == 0 or within(rest, divisor):
        return whole, rest
    if len(terms_of(divisor)) > 1:
        whole, rest = 0, dividend
    if isinstance(divisor, int):
        low, high = bounds(rest)
        if math.isfinite(low) and math.isfinite(high) and int(low) // divisor == int(high) // divisor:
            return whole + int(low) // divisor, rest - int(low) // divisor * divisor
        if (split := _divide_common_factor(rest, divisor)) is not None:
            return whole + split[0], split[1]
    elif len(terms_of(divisor)) == 1 and (factor := terms_of(divisor)[0][1]) > 1:
        # (u*d + v) // (f*d) == u // f where 0 <= v < d.
        unit = from_terms([(terms_of(divisor)[0][0], 1)])
        coarse, fine = _long_division(rest, unit)
        if coarse != 0 and within(fine, unit):
            quotient, left = divide(coarse, factor)
            return whole + quotient, left * unit + fine
    return whole + _quotient(rest, divisor), _remainder(rest, divisor)


Expr.divide = staticmethod(divide)


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    (leading, factor), *lower = terms_of(divisor)
    whole: Size = 0
    rest = dividend
    while True:
        step = from_terms(
            (left, coefficient // factor)
            for monomial, coefficient in terms_of(rest)
            if (coefficient % factor == 0 or not monomial) and (left := _without(monomial, leading)) is not None
        )
        if step == 0:
            return whole, rest
        whole, before, rest = whole + step, rest, rest - step * divisor
        if not lower or rest == before:
            return whole, rest


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _divide_common_factor(dividend: Size, divisor: int) -> tuple[Size, Size] | None:
    """(g*u + v) // (g*d) == u // d where 0 <= v < g."""
    factors = {math.gcd(coefficient, divisor) for monomial, coefficient in terms_of(dividend) if monomial}
    for factor in sorted(factors - {1, divisor}, reverse=True):
        coarse, fine = _long_division(dividend, factor)
        if within(fine, factor):
            quotient, rest = divide(coarse, divisor // factor)
            return quotient, rest * factor + fine
    return None


def _quotient(dividend: Size, divisor: Size) -> Size:
    constant = dict(terms_of(dividend)).get((), 0)
    inner = _as_operation(dividend - constant, "//")
    least_divisor = bounds(divisor)[0]
    if inner is not None and least_divisor >= 0 and bounds(inner.operands[1])[0] >= 0:
        numerator, denominator = inner.operands
        return (numerator + constant * denominator) // (denominator * divisor)
    low, high = bounds(dividend)
    if isinstance(divisor, int):
        low, high = (bound // divisor if math.isfinite(bound) else bound for bound in (low, high))
    elif least_divisor >= 0:
        low, high = min(low, 0), max(high, 0)
    else:
        high = max(-low, high)
        low = -high
    return _operation("//", (dividend, divisor), low, high)


def _remainder(dividend: Size, divisor: Size) -> Size:
    inner = _as_operation(dividend, "%")
    if inner is not None and _long_division(inner.operands[1], divisor)[1] == 0:
        return inner.operands[0] % divisor
    low, high = bounds(divisor)
    return _operation("%", (dividend, divisor), min(low + 1, 0), max(high - 1, 0))


def ceil_div(dividend: Size, divisor: Size) -> Size:
    """The quotient rounded up, for a positive divisor."""
    quotient, rest = divide(dividend, divisor)
    return quotient if rest == 0 else (dividend + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


# Extremes and conditions


def _extreme(op: str, left: Size, right: Size) -> Size:
    pick = min if op == "min" else max
    if at_most(left, right):
        return left if op == "min" else right
    if at_most(right, left):
        return right if op == "min" else left
    (a, b), (c, d) = bounds(left), bounds(right)
    ordered = sorted((left, right), key=lambda size: [([a.serial for a in m], k) for m, k in terms_of(size)])
    return _operation(op, tuple(ordered), pick(a, c), pick(b, d))


def minimum(left: Size, right: Size) -> Size:
    return _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extreme("max", left, right)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def _sides(difference: Size) -> tuple[Size, Size]:
    """The negative and the positive terms, so that equal comparisons are spelt alike."""
    positive = from_terms(term for term in terms_of(difference) if term[1] > 0)
    return positive - difference, positive


def less(left: Size, right: Size) -> Size:
    if at_most(left + 1, right):
        return 1
    return 0 if at_most(right, left) else _operation("<", _sides(right - left), 0, 1)


def less_equal(left: Size, right: Size) -> Size:
    return less(left, right + 1)


def equal(left: Size, right: Size) -> Size:
    difference = right - left
    if not isinstance(difference, Expr):
        return int(difference == 0)
    if at_most(1, difference) or at_most(difference, -1):
        return 0
    return _operation("==", _sides(difference if difference.terms[0][1] < 0 else -difference), 0, 1)


def either(left: Size, right: Size) -> Size:
    return maximum(left, right)


def in_range(index: Size, extent: Size) -> Size:
    return less_equal(0, index) * less(index, extent)


def select(condition: Size, then: Size, otherwise: Size) -> Size:
    if then == otherwise:
        return then
    if isinstance(condition, int):
        return then if condition else otherwise
    test = _as_operation(condition, "==")
    if test is not None and test.operands[0] - test.operands[1] in (then - otherwise, otherwise - then):
        return otherwise
    (a, b), (c, d) = bounds(then), bounds(otherwise)
    return _operation("select", (condition, then, otherwise), min(a, c), max(b, d))


def _on_floats(op: str, *operands: Size) -> Size:
    if (numbers := static(operands)) is not None:
        return floats.compute(op, *numbers)
    return _operation(op, operands, *floats.bounds(op, list(map(bounds, operands))))


# Substitution

_BUILDERS: dict[str, Callable[..., Size]] = {
    "//": lambda left, right: divide(left, right)[0],
    "%": lambda left, right: divide(left, right)[1],
    "min": minimum,
    "max": maximum,
    "<": less,
    "==": equal,
    "select": select,
    "group": _group,
    **{op: functools.partial(_on_floats, op) for op in floats.OPERATIONS},
}


def apply(op: str, *operands: Size) -> Size:
    """The size that an `Operation` with this `op` and these operands stands for."""
    return _BUILDERS[op](*operands)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    keys = values.keys()
    if not isinstance(size, Expr) or keys.isdisjoint(size.symbols):
        return size
    replacements: dict[Atom, Size] = {}
    for factor in size.atoms:
        if isinstance(factor, Symbol):
            if factor in values:
                replacements[factor] = values[factor]
        elif not keys.isdisjoint(factor.symbols):
            break
    else:
        return recombine(replace_atoms(size, replacements))

    def replaced(part: Size) -> Size:
        if not isinstance(part, Expr) or keys.isdisjoint(part.symbols):
            return part
        return recombine(replace_atoms(part, replacements))

    for atom in atoms_under([size], lambda atom: not keys.isdisjoint(atom.symbols)):
        assert isinstance(atom, Symbol | Operation)
        replacements[atom] = values[atom] if isinstance(atom, Symbol) else apply(atom.op, *map(replaced, atom.operands))
    return replaced(size)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    """Operations remember their values, so that each link of a long chain of sizes costs one step."""
    if not isinstance(size, Expr):
        return size
    if not size.symbols <= values.keys():
        result = substitute(size, values)
        assert isinstance(result, int), f"no value for {result}"
        return result
    known: dict[Atom, int] = {atom: values[atom] for atom in size.atoms if isinstance(atom, Symbol)}
    if len(known) == len(size.atoms):
        return sum(factor * math.prod(map(known.__getitem__, atoms)) for atoms, factor in size.terms)
    keys: dict[Atom, tuple[int, ...]] = {}

    def is_unknown(atom: Atom) -> bool:
        key = keys[atom] = tuple(map(values.__getitem__, atom.symbols))
        found = atom.evaluated.get(key) if isinstance(atom, Operation) else key[0]
        if found is not None:
            known[atom] = found
        return found is None

    def number(part: Size) -> int:
        return sum(factor * math.prod(map(known.__getitem__, atoms)) for atoms, factor in terms_of(part))

    for atom in atoms_under([size], is_unknown):
        assert isinstance(atom, Operation)
        result = apply(atom.op, *map(number, atom.operands))
        assert isinstance(result, int)
        if len(atom.evaluated) >= _MOST_REMEMBERED_VALUES:
            atom.evaluated.clear()
        known[atom] = atom.evaluated[keys[atom]] = result
    return number(size)


def recombine(size: Size) -> Size:
    """Undo needless splits: `i // n * n + i % n` is `i`."""
    while isinstance(size, Expr) and len(size.terms) > 1:
        for atom in size.atoms:
            if isinstance(atom, Operation) and atom.op == "%":
                dividend, divisor = atom.operands
                merged = replace_atoms(size, {atom: dividend - dividend // divisor * divisor})
                if _weight(merged) < _weight(size):
                    size = merged
                    break
        else:
            break
    return size


def _weight(size: Size) -> int:
    return sum(atom.weight for atom in operations_in(size))


def is_intricate(index: Sequence[Size]) -> bool:
    """Whether an index has grown so, view by view, that no further one should be composed with it."""
    terms = [monomial for position in index for monomial, _ in terms_of(position)]
    varying = (atom for atom in atoms_in(index) if isinstance(atom, Operation) and atom.axes)
    return (
        len(terms) > _MOST_PRODUCT_TERMS
        or max(map(len, terms), default=0) > _MOST_FACTORS
        or sum(atom.weight for atom in varying) > _MOST_PRODUCT_TERMS
    )


# Indices


def new_axis(extent: Size, name: str = "i") -> Symbol:
    """A loop variable that runs from 0 to `extent`; the extent is its `below`."""
    return Symbol(name, below=extent)


def strides_of(shape: Sequence[Size]) -> Shape:
    """Row-major strides, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(total(position * stride for position, stride in zip(index, strides, strict=True)))


def unravel(offset: Size, shape: Sequence[Size]) -> Shape:
    """The index of the element at a row-major offset."""
    index: list[Size] = []
    position: Size
    for axis in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:axis]) and shape[axis] != 1:
            offset, position = 0, offset
        else:
            offset, position = divide(offset, shape[axis])
        index.append(position)
    return tuple(reversed(index))


def stride_along(size: Size, axis: Symbol) -> Size | None:
    """How much `size` grows with each step of `axis`, or None where that is not the same for all steps."""
    if any(axis in atom.symbols for atom in operations_in(size)):
        return None
    return _slope(size, axis)


def as_affine(size: Size, axes: Sequence[Symbol]) -> tuple[Size, Shape] | None:
    """`size` as an offset and one stride for each axis, none of which depends on the axes."""
    strides = []
    for axis in axes:
        stride = stride_along(size, axis)
        if stride is None or not symbols_of([stride]).isdisjoint(axes):
            return None
        strides.append(stride)
    return replace_atoms(size, dict.fromkeys(axes, 0)), tuple(strides)


def known_multiple(size: Size) -> int:
    """The greatest integer that is known to divide `size`; 0 for 0."""
    return math.gcd(*(coefficient for _, coefficient in terms_of(size)))
