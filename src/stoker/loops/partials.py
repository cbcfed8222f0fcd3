"""Long reductions in one pass along memory: a first nest reduces chunks, and a second one combines those.

A variance stays stable, as in Chan's formula. Each chunk is centred on its own mean, while it is still in registers or
in the cache, and for any c the sum of (x - c)^2 is then that of `squares + count * (mean - c)^2` over the chunks.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import FLOATS
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, whole
from stoker.loops.contraction import axes_over, extents_of
from stoker.loops.hints import size_hint
from stoker.loops.merging import merge_axes
from stoker.loops.nests import Nest, Store, count_of, parts_of, store
from stoker.loops.prologue import masked
from stoker.loops.scalars import Apply, Checked, Load, Reduction, Scalar, Substitution, apply, extent_of


@dataclass(frozen=True)
class _Sum:
    """A reduction of `terms`, or with a `centre` the sum of their squared distances from that."""

    reduction: Reduction
    terms: Scalar
    centre: Scalar | None


@dataclass(frozen=True)
class LongReductions:
    """A nest's reductions, which all run over the axes `along` and `beside`.

    Chunks are cut from `along`. The axes `beside` lie closer in memory than some row does, as the channels of a group
    do, so the first nest takes them as rows. `side_by_side` counts its rows that lie within one step along a chunk.
    """

    nest: Nest
    sums: tuple[_Sum, ...]
    along: tuple[Symbol, ...]
    beside: tuple[Symbol, ...]
    inner_rows: tuple[Symbol, ...]

    @property
    def length(self) -> Size:
        return count_of(self.along)

    @property
    def side_by_side(self) -> Size:
        return count_of((*self.inner_rows, *self.beside))

    @property
    def has_variance(self) -> bool:
        return any(each.centre for each in self.sums)

    def in_chunks(self, length: int) -> tuple[Nest, Nest]:
        rows, chunk, step = self.nest.rows, sizes.new_axis(sizes.ceil_div(self.length, length)), sizes.new_axis(length)
        outer = (axis for axis in rows if axis not in self.inner_rows)
        position, own = chunk.size * length + step.size, (*outer, chunk, *self.inner_rows, *self.beside)
        is_whole = sizes.known_multiple(self.length) % length == 0
        inside = 1 if is_whole else sizes.less(position, self.length)
        count = length if is_whole else sizes.minimum(self.length - chunk.size * length, length)
        in_chunk = Substitution(dict(zip(self.along, sizes.unravel(position, extents_of(self.along)), strict=True)))
        stores: dict[Reduction, Store] = {}

        def over_chunk(op: str, terms: Scalar) -> Reduction:
            nothing = scalars.literal(identity_of(op, terms.dtype), terms.dtype)
            return Reduction(terms.dtype, op, (step,), scalars.choose(inside, terms, nothing))

        def kept(partial: Reduction) -> Scalar:
            if partial not in stores:
                place = whole(Buffer(partial.dtype, extents_of(own), name="partial results"))
                stores[partial] = store(place.buffer, place.at([axis.size for axis in own]), partial)
            return scalars.load(stores[partial].buffer, stores[partial].offset)

        combined: dict[Scalar, Scalar] = {}
        for each in self.sums:
            op, terms = each.reduction.op, masked(in_chunk.scalar(each.terms), inside)
            total = over_chunk(op, terms)
            part = kept(total)
            if each.centre is not None:
                number = scalars.position(count, terms.dtype)
                squares = kept(over_chunk(op, _squared_distance(terms, apply("div", total, number))))
                between = _squared_distance(apply("div", part, number), Substitution({}, combined).scalar(each.centre))
                part = apply("add", squares, apply("mul", number, between))
            combined[each.reduction] = Reduction(terms.dtype, op, (chunk, *self.beside), part)
        first = Nest(own, (), tuple(stores.values()))
        last = Nest(rows, (), tuple(item.substituted(Substitution({}, combined)) for item in self.nest.stores))
        return merge_axes(first), merge_axes(last)


def _squared_distance(x: Scalar, centre: Scalar) -> Scalar:
    difference = apply("sub", x, centre)
    return apply("mul", difference, difference)


def long_reductions(nest: Nest, hints: Mapping[Symbol, int]) -> LongReductions | None:
    """For a nest that gains by it: one that would take a second pass for a variance, or step across memory."""
    reductions = nest.reductions
    if not reductions or nest.columns or any(isinstance(part, Checked) for part in parts_of(nest.stores)):
        return None
    if len({extents_of(each.axes) for each in reductions}) > 1:
        return None
    parts = [_as_sum(each) for each in reductions]
    loads = [load for load in scalars.walk([parts[0].terms]) if isinstance(load, Load)]
    loads = [load for load in loads if load.symbols.issuperset(reductions[0].axes)]
    if not loads or any(isinstance(x, Reduction) for x in scalars.walk(each.terms for each in parts)):
        return None
    offset = max(loads, key=lambda load: size_hint(load.buffer.count, hints)).offset
    axes, index, offset = _in_digits(reductions[0].axes, offset)
    if scalars.lookups_in([offset]) or not (line := sizes.as_affine(offset, (*nest.rows, *axes))):
        return None
    steps = {axis: abs(size_hint(step, hints)) for axis, step in zip((*nest.rows, *axes), line[1], strict=True)}
    longest = max(axes, key=lambda axis: size_hint(extent_of(axis), hints) * steps[axis])
    rows, axes = (sorted(each, key=lambda axis: -steps[axis]) for each in (nest.rows, axes))
    inner_rows = tuple(axis for axis in rows if 0 < steps[axis] < steps[longest])
    beside = tuple(axis for axis in axes if inner_rows and steps[axis] < steps[inner_rows[-1]])
    sums = tuple(
        _Sum(x.reduction, Substitution(dict(zip(x.reduction.axes, index, strict=True))).scalar(x.terms), x.centre)
        for x in parts
    )
    found = LongReductions(nest, sums, tuple(axis for axis in axes if axis not in beside), beside, inner_rows)
    return found if found.has_variance or beside else None


def _as_sum(reduction: Reduction) -> _Sum:
    match reduction.body:
        case Apply(op="mul", arguments=(Apply(op="sub", arguments=(x, centre)) as left, right)) if left is right:
            if reduction.op == "add" and reduction.dtype in FLOATS and centre.symbols.isdisjoint(reduction.axes):
                return _Sum(reduction, x, centre)
    return _Sum(reduction, reduction.body, None)


def _in_digits(axes: Sequence[Symbol], offset: Size) -> tuple[list[Symbol], Shape, Size]:
    """Splits the axes that a reshape has merged. Gives the new axes, and the old index and the offset in those."""
    digits, index = list(axes), tuple(axis.size for axis in axes)
    while found := _divided_axis(digits, offset):
        axis, divisor = found
        pair, (high, low) = axes_over((extent_of(axis) // divisor, divisor))
        split = functools.partial(sizes.substitute, values={axis: high * divisor + low})
        digits[digits.index(axis) : digits.index(axis) + 1] = pair
        index, offset = tuple(map(split, index)), split(offset)
    return digits, index, offset


def _divided_axis(axes: Sequence[Symbol], offset: Size) -> tuple[Symbol, Size] | None:
    for atom in sizes.atoms_under([offset], lambda _: True):
        if isinstance(atom, sizes.Operation) and atom.op in ("//", "%"):
            axis, divisor = sizes.as_symbol(atom.operands[0]), atom.operands[1]
            if axis in axes and axis and not sizes.axes_of([divisor]) and extent_of(axis) % divisor == 0:
                return axis, divisor
    return None
