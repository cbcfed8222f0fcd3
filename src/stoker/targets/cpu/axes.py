"""Recutting a nest's axes to follow memory: split where an index divides them, merged where they run on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Operation, Size, Symbol
from stoker.loops.nests import Nest, parts_of
from stoker.loops.scalars import Reduction, Scalar, Substitution, extent_of, symbols_behind

# A shorter inner axis would fill no vector.
_SHORTEST_SPLIT = 4

_Axes = tuple[Symbol, ...]


def recut(nest: Nest) -> Nest:
    """An equal nest with fewer divisions and longer loops. Without reductions or order, all its axes are rows."""
    if not nest.ordered and not nest.reductions:
        nest = Nest(nest.rows + nest.columns, (), nest.stores)
    while True:
        groups = [nest.rows, nest.columns, *(reduction.axes for reduction in nest.reductions)]
        formulas = _formulas(nest)
        changes = itertools.chain(_drops(groups), _splits(groups, formulas), _merges(groups, formulas))
        change = next(changes, None)
        if change is None:
            return nest
        nest = _replace(nest, *change)


_Change = tuple[Mapping[Symbol, _Axes], Mapping[Symbol, Size]]
"""The axes that take each old axis's place, and its value in terms of them."""


def _formulas(nest: Nest) -> list[Size]:
    own = (size for item in nest.stores for size in (item.offset, item.mask))
    return list(dict.fromkeys([*own, *(size for part in parts_of(nest.stores) for size in part.sizes)]))


def _drops(groups: Sequence[_Axes]) -> Iterator[_Change]:
    if single := [axis for group in groups for axis in group if extent_of(axis) == 1]:
        yield dict.fromkeys(single, ()), dict.fromkeys(single, 0)


def _divisions(size: Size) -> Iterator[Operation]:
    for atom in sizes.operations_in(size):
        if atom.axes and atom.op in ("//", "%"):
            yield atom
        for operand in atom.operands if atom.axes else ():
            yield from _divisions(operand)


def _splits(groups: Sequence[_Axes], formulas: Sequence[Size]) -> Iterator[_Change]:
    axes = {axis for group in groups for axis in group}
    for division in (division for formula in formulas for division in _divisions(formula)):
        axis, divisor = sizes.as_symbol(division.operands[0]), division.operands[1]
        if axis is None or axis not in axes or not axes.isdisjoint(symbols_behind([divisor])):
            continue
        count, rest = sizes.divide(extent_of(axis), divisor)
        least, greatest = sizes.bounds(divisor)
        if rest == 0 and least >= 0 and greatest >= _SHORTEST_SPLIT:
            outer, inner = sizes.new_axis(count), sizes.new_axis(divisor)
            position = outer.size * divisor + inner.size
            if sizes.divide(position, divisor) == (outer.size, inner.size):
                yield {axis: (outer, inner)}, {axis: position}


def _merges(groups: Sequence[_Axes], formulas: Sequence[Size]) -> Iterator[_Change]:
    for pair in dict.fromkeys(pair for group in groups for pair in itertools.pairwise(group)):
        outer, inner = pair
        always_paired = all(pair in itertools.pairwise(group) for group in groups if outer in group or inner in group)
        if always_paired and all(_runs_on(formula, outer, inner) for formula in formulas):
            merged = sizes.new_axis(extent_of(outer) * extent_of(inner))
            yield {outer: (), inner: (merged,)}, {outer: 0, inner: merged.size}


def _runs_on(formula: Size, outer: Symbol, inner: Symbol) -> bool:
    if sizes.symbols_of([formula]).isdisjoint((outer, inner)):
        return True
    line = sizes.as_affine(formula, (outer, inner))
    return line is not None and line[1][0] == line[1][1] * extent_of(inner)


def _replace(nest: Nest, successors: Mapping[Symbol, _Axes], values: Mapping[Symbol, Size]) -> Nest:
    def renamed(axes: _Axes) -> _Axes:
        return tuple(new for axis in axes for new in successors.get(axis, (axis,)))

    reductions: dict[Scalar, Scalar] = {}
    for old in nest.reductions:
        reductions[old] = Reduction(
            old.dtype, old.op, renamed(old.axes), Substitution(values, reductions).scalar(old.body)
        )
    substitution = Substitution(values, reductions)
    stores = tuple(item.substituted(substitution) for item in nest.stores)
    return Nest(renamed(nest.rows), renamed(nest.columns), stores, nest.ordered)
