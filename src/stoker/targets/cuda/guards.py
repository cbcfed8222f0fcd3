"""When a kernel may count in 32 bits and move 16 bytes at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Atom, Operation, Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Guard
from stoker.loops.nests import Store, count_of, parts_of
from stoker.loops.scalars import Load, Position, Reduction

_INT32_LIMIT = 2**30
"""Half of what fits, which leaves room for the tails of tiles."""


def fast_guard(stores: Sequence[Store], extents: Iterable[Size] = (), operands: Iterable[Buffer] = ()) -> Guard:
    """The guard under which `KernelWriter` may take `int32=True` and these `aligned` buffers.

    `extents` are the lengths of the kernel's own loops, and `operands` what it reads besides the stores' loads.
    The condition is 0 where a static size is too large.
    """
    parts = list(parts_of(stores))
    accesses: list[Load | Store] = [*(part for part in parts if isinstance(part, Load)), *stores]
    buffers = list(dict.fromkeys([*operands, *(access.buffer for access in accesses)]))
    largest = [*extents, *(buffer.count for buffer in buffers)]
    largest += [count_of(part.axes) for part in parts if isinstance(part, Reduction)]
    indices = [part.size for part in parts if isinstance(part, Position) and _is_indexed(part.size)]
    largest += map(_magnitude, indices)
    # Sums and products may wrap on the way to an offset that is in range. Other operations need their true operands.
    for formula in (*indices, *(size for access in accesses for size in (access.offset, access.mask))):
        largest += map(_magnitude, _exact_operands(formula))
    condition = sizes.product(sizes.less(size, _INT32_LIMIT) for size in _greatest(largest))
    return Guard(condition, tuple(buffer for buffer in buffers if not buffer.is_aligned))


def _is_indexed(size: Size) -> bool:
    return bool(sizes.axes_of([size]))


def _exact_operands(size: Size) -> Iterator[Size]:
    for monomial, _ in sizes.terms_of(size):
        for atom in monomial:
            if isinstance(atom, Operation) and _is_indexed(atom.size):
                for operand in atom.operands:
                    yield operand
                    yield from _exact_operands(operand)


def _magnitude(size: Size) -> Size:
    """A size that the host can compute, and that the absolute value of this one never exceeds."""
    low, high = sizes.bounds(size)
    if max(-low, high) < _INT32_LIMIT:
        return int(max(-low, high))
    if not _is_indexed(size):
        return sizes.maximum(size, -size)
    terms = sizes.terms_of(size)
    return sizes.total(abs(factor) * sizes.product(map(_atom_magnitude, atoms)) for atoms, factor in terms)


def _atom_magnitude(atom: Atom) -> Size:
    if not _is_indexed(atom.size) or (math.isfinite(atom.high) and max(-atom.low, atom.high) < _INT32_LIMIT):
        return _magnitude(atom.size)
    if isinstance(atom, Symbol):
        assert atom.below is not None
        return _magnitude(atom.below)
    assert isinstance(atom, Operation)
    if atom.op == "%":
        return _magnitude(atom.operands[1])
    if atom.op == "//":
        dividend, divisor = atom.operands
        return _magnitude(dividend) // (1 if _is_indexed(divisor) else _magnitude(divisor)) + 1
    return sizes.total(map(_magnitude, atom.operands))


def _greatest(candidates: Iterable[Size]) -> list[Size]:
    """Those that may reach the limit, without any that another is known to exceed."""
    kept: list[Size] = []
    for size in dict.fromkeys(candidates):
        if sizes.bounds(size)[1] >= _INT32_LIMIT and not any(sizes.at_most(size, other) for other in kept):
            kept = [*(other for other in kept if not sizes.at_most(other, size)), size]
    return kept
