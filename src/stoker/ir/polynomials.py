"""The normal form of symbolic integers: polynomials over atoms, each with numeric bounds.

`sizes` builds the algebra on top of this. Equality is structural, so `a == b` means "known to be equal".
"""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, TypeAlias

LARGEST = 2**48
"""No axis is longer than this."""

_HUGE = 2**200
_LONGEST_TEXT = 400
_DEEPEST_INLINED = 8
_INLINED = ("//", "%", "min", "max", "<", "==", "select")
_serials = itertools.count()


class Atom:
    """A factor that the polynomial does not look into. Atoms compare by identity."""

    __slots__ = ("__weakref__", "axes", "high", "low", "serial", "symbols")
    symbols: frozenset[Symbol]
    axes: frozenset[Symbol]
    """Those of the symbols that vary within a kernel, which is to say that they have a `below`."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high, self.serial = low, high, next(_serials)

    @property
    def size(self) -> Size:
        return int(self.low) if self.low == self.high else Expr((((self,), 1),))


class Symbol(Atom):
    """An integer known only at run time. `below`, if given, is an exclusive upper bound that may itself be symbolic."""

    __slots__ = ("below", "name")

    def __init__(self, name: str, low: float = 0, high: float = LARGEST, below: Size | None = None) -> None:
        # An axis whose length is 0 or 1 must not fold to position 0, or its loop would run once when it is empty.
        least_high = low + 1 if isinstance(below, Expr) else low
        super().__init__(low, high if below is None else max(least_high, min(high, bounds(below)[1] - 1)))
        self.name, self.below = name, below
        self.symbols = frozenset((self,))
        self.axes = frozenset() if below is None else self.symbols

    def __repr__(self) -> str:
        return self.name


class Operation(Atom):
    """One of `//`, `%` (both round down, and give 0 for a divisor of 0), `min`, `max`, `<`, `==` and `select`; `group`,
    which is its one operand; or one of `floats`.

    Operands are shared, and a chain of layers nests them thousands deep, so walk them with `atoms_under`.
    """

    __slots__ = ("_text", "depth", "evaluated", "op", "operands", "weight")

    def __init__(self, op: str, operands: tuple[Size, ...], low: float, high: float) -> None:
        super().__init__(low, high)
        self.op, self.operands = op, operands
        self.symbols, self.axes = symbols_of(operands), axes_of(operands)
        inner = [each for operand in operands for each in operations_in(operand)]
        self.depth: float = max((each.depth for each in inner), default=0) + (1 if op in _INLINED else math.inf)
        self.weight: int = 1 + sum(each.weight for each in inner if each.axes or not self.axes)
        """How many operations it has when written out as a tree. In an index, only those that vary count."""
        self.evaluated: dict[tuple[int, ...], int] = {}
        """Its recent values, by those of its symbols."""
        self._text: str | None = None

    @property
    def is_hoisted(self) -> bool:
        """Whether it is too involved for each kernel to compute, so that the host does and kernels see a number."""
        return self.depth > _DEEPEST_INLINED and not self.axes

    def __repr__(self) -> str:
        if self._text is None:
            for atom in [*atoms_under(self.operands, lambda atom: getattr(atom, "_text", "") is None), self]:
                assert isinstance(atom, Operation)
                # Operands are shared, so the whole text can double with each level. A digest keeps a cut one distinct.
                text = atom._spelt()
                is_long = len(text) > _LONGEST_TEXT
                atom._text = f"{text[:40]}...{hashlib.sha256(text.encode()).hexdigest()[:16]})" if is_long else text
        return str(self._text)

    def _spelt(self) -> str:
        if self.op.isalpha():
            return f"{self.op}({', '.join(map(repr, self.operands))})"
        left, right = (f"({x})" if isinstance(x, Expr) and x.atom is None else repr(x) for x in self.operands)
        return f"({left} {self.op} {right})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Expr:
    """A sum of `coefficient * atom * ...` terms that is not a plain integer. The leading term comes first."""

    __slots__ = ("_atoms", "_axes", "_bounds", "_hash", "_symbols", "terms")
    divide: ClassVar[Callable[[Size, Size], tuple[Size, Size]]]
    """What `//` and `%` are sugar for. `sizes` supplies it."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._bounds: tuple[float, float] | None = None
        self._symbols: frozenset[Symbol] | None = None
        self._axes: frozenset[Symbol] | None = None
        self._atoms: tuple[Atom, ...] | None = None

    @property
    def atom(self) -> Atom | None:
        """The atom that this equals, if it is just one."""
        monomial, coefficient = self.terms[0]
        return monomial[0] if len(self.terms) == 1 and coefficient == 1 and len(monomial) == 1 else None

    @property
    def atoms(self) -> tuple[Atom, ...]:
        if self._atoms is None:
            self._atoms = tuple({atom: None for monomial, _ in self.terms for atom in monomial})
        return self._atoms

    @property
    def axes(self) -> frozenset[Symbol]:
        if self._axes is None:
            self._axes = _union([atom.axes for atom in self.atoms])
        return self._axes

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            self._symbols = _union([atom.symbols for atom in self.atoms])
        return self._symbols

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return from_terms(self.terms + other.terms)
        if not isinstance(other, int):
            return NotImplemented
        if other == 0:
            return self
        atoms, last = self.terms[-1]
        varying, constant = (self.terms, int(other)) if atoms else (self.terms[:-1], last + other)
        return Expr((*varying, ((), constant)) if constant else varying)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return from_terms([(_times(m, n), a * b) for m, a in self.terms for n, b in other.terms])
        if not isinstance(other, int):
            return NotImplemented
        if other == 1:
            return self
        return Expr(tuple([(monomial, factor * other) for monomial, factor in self.terms])) if other else 0

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, _SIZES) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return Expr.divide(self, other)[0] if isinstance(other, _SIZES) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return Expr.divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return Expr.divide(self, other)[1] if isinstance(other, _SIZES) else NotImplemented

    def __rmod__(self, other: int) -> Size:
        return Expr.divide(other, self)[1]

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in self.terms:
            factors = [repr(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


Size: TypeAlias = int | Expr
_SIZES = int, Expr
_NONE: frozenset[Symbol] = frozenset()
_serial_of = operator.attrgetter("serial")


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    # An atom that is 0 or 1 equals its own square.
    fresh = tuple(atom for atom in right if not (atom.low >= 0 and atom.high <= 1 and atom in left))
    return tuple(sorted(left + fresh, key=_serial_of, reverse=True))


def _rank(term: tuple[Monomial, int]) -> tuple[int, ...]:
    atoms = term[0]
    return (1, atoms[0].serial) if len(atoms) == 1 else (len(atoms), *map(_serial_of, atoms))


def terms_of(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if not kept:
        return 0
    if len(kept) > 1:
        kept.sort(key=_rank, reverse=True)
    return Expr(tuple(kept)) if kept[0][0] else kept[0][1]


def _union(sets: list[frozenset[Symbol]]) -> frozenset[Symbol]:
    """The largest set itself where it holds the others, since copies of it would fill the memory."""
    if len(sets) <= 1:
        return sets[0] if sets else _NONE
    largest = max(sets, key=len)
    others = [each for each in sets if each is not largest and not each <= largest]
    return largest.union(*others) if others else largest


def symbols_of(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return _union([size.symbols for size in sizes if isinstance(size, Expr)])


def atoms_in(sizes: Iterable[Size]) -> list[Atom]:
    """The factors of the terms, without looking inside them."""
    found = [size.atoms for size in sizes if isinstance(size, Expr)]
    return list(found[0] if len(found) == 1 else dict.fromkeys(itertools.chain(*found)))


def axes_of(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return _union([size.axes for size in sizes if isinstance(size, Expr)])


def operations_in(size: Size) -> list[Operation]:
    return [atom for atom in size.atoms if isinstance(atom, Operation)] if isinstance(size, Expr) else []


def atoms_under(sizes: Iterable[Size], is_wanted: Callable[[Atom], bool] = lambda _: True) -> list[Atom]:
    """Each atom at any depth, once, and after its operands. One that is not wanted is not looked into."""
    seen: dict[Atom, bool] = {}
    waiting = atoms_in(sizes)
    while waiting:
        atom = waiting.pop()
        if atom not in seen:
            seen[atom] = is_wanted(atom)
            if seen[atom] and isinstance(atom, Operation):
                waiting += atoms_in(atom.operands)
    return sorted([atom for atom, wanted in seen.items() if wanted], key=_serial_of)


def bounds(size: Size) -> tuple[float, float]:
    """The least and greatest value that interval arithmetic allows."""
    if not isinstance(size, Expr):
        return size, size
    if size._bounds is None:
        least: float = 0
        greatest: float = 0
        for monomial, coefficient in size.terms:
            low: float = coefficient
            high: float = coefficient
            for atom in monomial:
                if low >= 0 and 0 <= atom.low <= atom.high < math.inf and high < math.inf:
                    low, high = low * atom.low, high * atom.high
                    continue
                corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
                low, high = min(corners), max(corners)
            # Huge bounds become infinite, so that they still convert to floats.
            least += min(low, _HUGE) if low > -_HUGE else -math.inf
            greatest += max(high, -_HUGE) if high < _HUGE else math.inf
        size._bounds = least, greatest
    return size._bounds


def replace_atoms(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """Replace atoms where they are factors of a term, without looking inside other atoms."""
    if isinstance(size, Expr) and (alone := size.atom):
        return replacements.get(alone, size)
    terms: list[tuple[Monomial, int]] = []
    replaced = replacements.keys()
    for monomial, coefficient in terms_of(size):
        if replaced.isdisjoint(monomial):
            terms.append((monomial, coefficient))
            continue
        if len(monomial) == 1:
            terms += [(atoms, factor * coefficient) for atoms, factor in terms_of(replacements[monomial[0]])]
            continue
        kept = tuple([atom for atom in monomial if atom not in replacements])
        product: Size = Expr(((kept, coefficient),)) if kept else coefficient
        for atom in monomial:
            if atom in replacements:
                product = product * replacements[atom]
        terms += terms_of(product)
    return from_terms(terms)
