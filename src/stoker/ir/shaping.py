"""Tensor functions that arrange elements without computing on them, and the checks on sizes that they need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import sizes
from stoker.ir.dtypes import INT64, DType
from stoker.ir.folding import fresh_index, known_formula
from stoker.ir.graph import TensorType, Value
from stoker.ir.primitives import AXES, MAX_RANK, Concat, Gather, Index, Pad, Require, Reshape, Sizes, View
from stoker.ir.sizes import Expr, Operation, Shape, Size
from stoker.ir.trace import constant, emit, emit_all

_MOST_BROADCAST_PARTS = 6
_MOST_EXTENT_TERMS = 4


def require(condition: Size, message: str, *values: Size) -> None:
    """Check a condition on sizes: now if it is known, or else at run time. `message` has a `{}` for each value."""
    if condition == 0:
        raise ModelError(message.format(*values))
    if condition != 1:
        emit_all(Require(condition, message, values))


def braces(shape: Sequence[Size]) -> str:
    """A shape's place in the message of `require`."""
    return f"[{', '.join('{}' for _ in shape)}]"


def _type(dtype: DType, shape: Sequence[Size]) -> TensorType:
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    return TensorType(dtype, tuple(shape))


def from_sizes(elements: Sequence[Size], shape: Sequence[int] | None = None, dtype: DType = INT64) -> Value:
    """A tensor of these sizes; a vector unless `shape` is given."""
    shape = (len(elements),) if shape is None else tuple(shape)
    numbers = sizes.static(elements)
    if numbers is not None:
        return constant(np.array(numbers, INT64).astype(dtype).reshape(shape))
    return emit(Sizes(tuple(elements), TensorType(dtype, shape)))


def indexed(shape: Sequence[Size], formula: Callable[..., Size], dtype: DType = INT64) -> Value:
    """The integer or boolean tensor whose element at `(i, j, ...)` is `formula(i, j, ...)`."""
    type_ = _type(dtype, shape)
    index, canonical = fresh_index(shape)
    return emit(Index(sizes.substitute(formula(*index), canonical), type_))


def iota(shape: Sequence[Size], axis: int) -> Value:
    """Each element's position along `axis`. The other axes have length 1, and so broadcast."""
    axis %= len(shape)
    return indexed([extent if at == axis else 1 for at, extent in enumerate(shape)], lambda *index: index[axis])


def view(x: Value, shape: Sequence[Size], source: Callable[..., Sequence[Size]]) -> Value:
    """The tensor whose element at `(i, j, ...)` is `x[source(i, j, ...)]`, which must always be in range."""
    shape = _type(x.dtype, shape).shape
    index, canonical = fresh_index(shape)
    position = tuple(source(*index))
    if x.node is not None and isinstance(x.node.primitive, View):
        composed = x.node.primitive.at(position)
        if not sizes.is_intricate(composed):
            x, position = x.node.inputs[0], composed
    position = tuple(0 if extent == 1 else at for extent, at in zip(x.shape, position, strict=True))
    if shape == x.shape and position == index:
        return x
    return emit(View(shape, tuple(sizes.substitute(at, canonical) for at in position)), x)


def permutation_of(primitive: object, operand: Shape) -> tuple[int | None, ...] | None:
    """If a view only reorders axes, and adds or drops some of length 1: its axis for each of the operand's."""
    if not isinstance(primitive, View):
        return None
    places = {AXES[axis].size: axis for axis, extent in enumerate(primitive.shape) if extent != 1}
    found: list[int | None] = []
    for extent, formula in zip(operand, primitive.index, strict=True):
        axis = places.pop(formula, None) if isinstance(formula, Expr) else None
        if extent != (1 if axis is None else primitive.shape[axis]):
            return None
        found.append(axis)
    return None if places else tuple(found)


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = [x.resolve_axis(axis) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is not an order of the axes of shape {list(x.shape)}")
    return view(x, [x.shape[axis] for axis in order], lambda *at: [at[order.index(axis)] for axis in range(x.rank)])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != x.resolve_axis(source)]
    order.insert(x.resolve_axis(target), x.resolve_axis(source))
    return transpose(x, order)


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, -1, -2)


def with_extent(shape: Sequence[Size], axis: int, *extents: Size) -> Shape:
    """The shape, or index, with one axis replaced by any number of others."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def remap_axis(x: Value, axis: int, extent: Size, source: Callable[[Size], Size]) -> Value:
    """The view in which position `i` of `axis` is x's `source(i)`."""
    axis = x.resolve_axis(axis)
    return view(x, with_extent(x.shape, axis, extent), lambda *at: with_extent(at, axis, source(at[axis])))


def narrow(x: Value, axis: int, start: Size, extent: Size, step: Size = 1) -> Value:
    return remap_axis(x, axis, extent, lambda at: start + at * step)


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    shape = _type(x.dtype, shape).shape
    message = f"cannot reshape {braces(x.shape)} to {braces(shape)}"
    require(sizes.equal(x.count, sizes.product(shape)), message, *x.shape, *shape)
    if x.node is not None and isinstance(x.node.primitive, Reshape):
        x = x.node.inputs[0]
    old, new = ([axis for axis, extent in enumerate(extents) if extent != 1] for extents in (x.shape, shape))
    if [x.shape[axis] for axis in old] != [shape[axis] for axis in new]:
        return emit(Reshape(shape), x)
    kept = dict(zip(old, new, strict=True))
    return view(x, shape, lambda *at: [at[kept[axis]] if axis in kept else 0 for axis in range(x.rank)])


def unsqueeze(x: Value, *axes: int) -> Value:
    """Insert axes of length 1; `axes` are positions in the result."""
    rank = x.rank + len(axes)
    added = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(added) < len(axes):
        raise ModelError(f"cannot insert axes {list(axes)} into shape {list(x.shape)}")
    extents = iter(x.shape)
    return reshape(x, [1 if axis in added else next(extents) for axis in range(rank)])


def squeeze(x: Value, *axes: int) -> Value:
    dropped = {x.resolve_axis(axis) for axis in axes}
    x = with_shape(x, [1 if axis in dropped else extent for axis, extent in enumerate(x.shape)])
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def with_rank(x: Value, rank: int) -> Value:
    return unsqueeze(x, *range(rank - x.rank)) if rank > x.rank else x


def with_shape(x: Value, shape: Sequence[Size]) -> Value:
    """The same tensor with its sizes spelt as `shape`, after checking that they are equal."""
    if x.shape == tuple(shape):
        return x
    agrees = sizes.product(map(sizes.equal, x.shape, shape)) if x.rank == len(shape) else 0
    require(agrees, f"a tensor has shape {braces(x.shape)} where {braces(shape)} is needed", *x.shape, *shape)
    return view(x, shape, lambda *at: at)


def _one_implies_one(first: Size, second: Size) -> bool:
    """Whether `second` is 1 wherever `first` is, as with a size and a slice of that length."""
    if sizes.equal(first, 1) == 0:
        return True
    symbol = sizes.as_symbol(first)
    if symbol is not None:
        return not _is_hoisted(second) and sizes.substitute(second, {symbol: 1}) == 1
    atom = first.atom if isinstance(first, Expr) else None
    if isinstance(atom, Operation) and atom.op == "min" and not atom.is_hoisted:
        return all(_one_implies_one(operand, second) for operand in atom.operands)
    return False


def _is_cut_to(size: Size, total: Size) -> bool:
    """Whether it is that of a slice up to a sum, as a decoder cuts its mask to the keys."""
    atom = size.atom if isinstance(size, Expr) else None
    return (
        isinstance(atom, Operation) and atom.op == "min" and total in atom.operands and len(sizes.terms_of(total)) > 1
    )


def _is_hoisted(size: Size) -> bool:
    return any(atom.is_hoisted for atom in sizes.operations_in(size))


def _broadcast_parts(size: Size) -> list[Size]:
    """The last few extents that were broadcast to give this one, and then what they were broadcast against."""
    parts: list[Size] = []
    while len(parts) < _MOST_BROADCAST_PARTS and isinstance(size, Expr):
        atom = size.atom
        if not (isinstance(atom, Operation) and atom.op == "select"):
            break
        condition, rest, part = atom.operands
        if condition != sizes.equal(part, 1):
            break
        parts.append(part)
        size = rest
    return [*parts, size]


def _complexity(size: Size) -> tuple[bool, bool, int, str]:
    text = repr(size)
    return isinstance(size, Expr), "..." in text, len(text), text


def _broadcast_extent(extents: Sequence[Size]) -> Size:
    long = [extent for extent in dict.fromkeys(extents) if extent != 1]
    if len(long) <= 1:
        return long[0] if long else 1
    parts = list(dict.fromkeys(part for extent in long for part in _broadcast_parts(extent)))
    if len(parts) > _MOST_BROADCAST_PARTS:
        # Putting so many in order would respell them all, so the extent with the most just takes the others on.
        widest = max(long, key=lambda extent: len(_broadcast_parts(extent)))
        covered = {widest, *_broadcast_parts(widest)}
        others = (extent for extent in long if extent != widest and not covered.issuperset(_broadcast_parts(extent)))
        return functools.reduce(_unless_one, others, widest)
    parts.sort(key=_complexity)
    for part in parts:
        if all(other == part or _one_implies_one(part, other) or _is_cut_to(other, part) for other in parts):
            return part
    return functools.reduce(_unless_one, parts)


def _unless_one(rest: Size, part: Size) -> Size:
    return sizes.select(sizes.equal(part, 1), rest, part)


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    """NumPy's rule. It checks nothing: `stretch` and `expand` do."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(_broadcast_extent(extents) for extents in zip(*padded, strict=True))


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcast x to exactly this shape. An axis may turn out to be 1 only at run time."""
    if x.shape == tuple(shape):
        return x
    pairs = list(zip(with_rank(x, len(shape)).shape, shape, strict=False))
    fits = sizes.product(sizes.either(sizes.equal(have, want), sizes.equal(have, 1)) for have, want in pairs)
    message = f"cannot broadcast shape {braces(x.shape)} to {braces(shape)}"
    require(fits if x.rank <= len(shape) else 0, message, *x.shape, *shape)
    steps = [1 if have == want or _one_implies_one(have, want) else sizes.less(1, have) for have, want in pairs]
    return view(with_rank(x, len(shape)), shape, lambda *index: [a * b for a, b in zip(index, steps, strict=True)])


def stretch(x: Value, shape: Sequence[Size]) -> Value:
    """Like `expand`, but scalars and axes of length 1 stay so, which is how primitives broadcast."""
    if x.rank == 0 or x.shape == tuple(shape):
        return x
    if x.rank > len(shape):
        return expand(x, shape)
    x = with_rank(x, len(shape))
    return expand(x, [1 if have == 1 else want for have, want in zip(x.shape, shape, strict=True)])


def broadcast(*values: Value) -> list[Value]:
    shape = broadcast_shape(*(value.shape for value in values))
    return [stretch(value, shape) for value in values]


def full(shape: Sequence[Size], fill: float, dtype: DType) -> Value:
    return expand(constant(fill, dtype), shape)


def _with_grouped_extents(x: Value) -> Value:
    """Each Pad or Concat of a chain adds terms to an extent. This keeps them few."""
    shape = tuple(sizes.grouped(extent, _MOST_EXTENT_TERMS) for extent in x.shape)
    return x if shape == x.shape else view(x, shape, lambda *at: at)


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], fill: Value | float = 0) -> Value:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    fill = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
    return emit(Pad(tuple(before), tuple(after)), _with_grouped_extents(x), fill)


def concat(parts: Sequence[Value], axis: int) -> Value:
    axis = parts[0].resolve_axis(axis)
    if any(part.rank != parts[0].rank or part.dtype != parts[0].dtype for part in parts):
        raise ModelError(f"cannot join {', '.join(str(part.type) for part in parts)}")
    parts = [_with_grouped_extents(part) for part in parts if part.shape[axis] != 0] or parts[:1]
    common = [min(extents, key=_complexity) for extents in zip(*(p.shape for p in parts), strict=True)]
    parts = [with_shape(part, with_extent(common, axis, part.shape[axis])) for part in parts]
    return emit(Concat(axis), *parts) if len(parts) > 1 else parts[0]


def gather(x: Value, *indices: Value) -> Value:
    """`x[indices]` as in NumPy, with an int64 tensor for each axis. Pass `iota` for an axis that goes through."""
    if not indices:
        return x
    shape = broadcast_shape(*(index.shape for index in indices))
    indices = tuple(stretch(index, shape) for index in indices)

    def position(at: Sequence[Size]) -> list[Size]:
        formulas = (known_formula(index, at) for index in indices)
        return [
            sizes.select(sizes.less(formula, 0), formula + extent, formula)
            for formula, extent in zip(formulas, x.shape, strict=True)
            if formula is not None
        ]

    index, varying = fresh_index(shape)
    known = position(index)
    if len(known) == x.rank and all(
        sizes.within(at, extent) or sizes.symbols_of([at]).isdisjoint(varying)
        for at, extent in zip(known, x.shape, strict=True)
    ):
        is_empty = sizes.equal(sizes.product(shape), 0)
        for at, extent in zip(known, x.shape, strict=True):
            message = "index {} is out of range for an axis of length {}"
            require(sizes.either(sizes.in_range(at, extent), is_empty), message, at, extent)
        return view(x, shape, lambda *at: position(at))
    return emit(Gather(), x, *indices)


def take(x: Value, index: Value, axis: int) -> Value:
    """`numpy.take` with an int64 index."""
    axis = x.resolve_axis(axis)
    shape = with_extent(x.shape, axis, *index.shape)
    placed = reshape(index, with_extent((1,) * x.rank, axis, *index.shape))
    before = (iota(shape, at) for at in range(axis))
    return gather(x, *before, placed, *(iota(shape, at) for at in range(axis + index.rank, len(shape))))


def take_along(x: Value, index: Value, axis: int) -> Value:
    """`numpy.take_along_axis` with an int64 index, whose shape is the result's."""
    axis = x.resolve_axis(axis)
    return gather(x, *(index if at == axis else iota(index.shape, at) for at in range(x.rank)))
