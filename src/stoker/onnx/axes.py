"""Lists of sizes and axes that an operator gets as an attribute, as a constant, or only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import control, shaping, sizes
from stoker.ir.dtypes import BOOL, INTEGERS
from stoker.ir.graph import Value
from stoker.ir.sizes import Shape, Size
from stoker.onnx import forks
from stoker.onnx.structures import Item

Integers: TypeAlias = Value | Sequence[Size]

_LONGEST_FREE_LIST = 8


class UnknownLengthError(UnsupportedError):
    """A list of sizes, or of coordinates, has a length that is known only at run time."""

    def __init__(self, length: Size) -> None:
        super().__init__(f"a list of sizes has {length} entries; their number must be known when building")
        self.length = length


def for_each_length(function: Callable[[list[Item]], list[Item]], items: list[Item]) -> list[Item]:
    """Trace `function`, and if it meets a list of sizes of free length, trace it once for each length."""
    try:
        return function(items)
    except UnknownLengthError as error:
        length = error.length
        lists = [item for item in items if isinstance(item, Value) and item.shape[-1:] == (length,)]
        if not lists:
            raise
    # Pad takes two sizes for each axis.
    longest = max(_LONGEST_FREE_LIST, *(2 * item.rank for item in items if isinstance(item, Value)))

    def from_length(count: int) -> list[Item]:
        def with_this_length() -> list[Item]:
            fixed: dict[int, Item] = {id(x): shaping.with_shape(x, (*x.shape[:-1], count)) for x in lists}
            return for_each_length(function, [fixed.get(id(item), item) for item in items])

        if count == longest:
            message = (
                f"a list of sizes has {{}} entries, and one of free length may have {longest}: give its input a shape"
            )
            shaping.require(sizes.equal(length, count), message, length)
            return with_this_length()
        return forks.branch(sizes.equal(length, count), with_this_length, lambda: from_length(count + 1))

    return from_length(0)


def integers(given: Integers | int) -> Shape:
    """The elements as sizes. Those that the host does not know are read from the tensor at run time."""
    if not isinstance(given, Value):
        return (given,) if isinstance(given, int) else tuple(given)
    if given.dtype not in INTEGERS and given.dtype != BOOL:
        raise ModelError(f"it needs integers, and is given {given.type}")
    if given.rank == 1 and not isinstance(given.count, int):
        raise UnknownLengthError(given.count)
    return control.read_sizes(given)


def integer(given: Value | int) -> Size:
    return given if isinstance(given, int) else integers(shaping.reshape(given, ()))[0]


def extents(given: Integers) -> Shape:
    """Sizes that must not be negative."""
    found = integers(given)
    valid = sizes.product(sizes.less_equal(0, size) for size in found)
    shaping.require(valid, f"the sizes {shaping.braces(found)} must not be negative", *found)
    return tuple(sizes.maximum(size, 0) for size in found)


def from_start(position: Size, length: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return sizes.select(sizes.less(position, 0), position + length, position)


def resolved(axes: Integers | int, rank: int) -> Shape:
    """Axes counted from the start, after checking that they exist."""
    given = integers(axes)
    for axis in given:
        shaping.require(sizes.in_range(axis + rank, 2 * rank), f"axis {{}} does not exist in {rank} dimensions", axis)
    return tuple(from_start(axis, rank) for axis in given)


def per_axis(axes: Sequence[Size], values: Sequence[Size], others: Sequence[Size]) -> Shape:
    """`others`, one for each axis, with `values` in the places of the resolved `axes`."""
    if len(axes) != len(values):
        raise ModelError(f"it has {len(values)} values for {len(axes)} axes")
    result = list(others)
    for axis, value in zip(axes, values, strict=True):
        result = [sizes.select(sizes.equal(axis, at), value, other) for at, other in enumerate(result)]
    return tuple(result)


def marked(axes: Sequence[Size], rank: int) -> Shape:
    """For each axis, the condition that it is one of the resolved `axes`."""
    return per_axis(axes, [1] * len(axes), [0] * rank)


def pick(options: Sequence[Size], position: Size) -> Size:
    """`options[position]`, and the last where there is no such one."""
    result = options[-1]
    for at, option in enumerate(options[:-1]):
        result = sizes.select(sizes.equal(position, at), option, result)
    return result


def without_axes(x: Value, axes: Sequence[Size]) -> Value:
    """Drop the resolved `axes`, which have length 1."""
    if (fixed := sizes.static(axes)) is not None:
        return shaping.squeeze(x, *fixed)
    if len(axes) > x.rank:
        raise ModelError(f"cannot drop {len(axes)} axes of shape {list(x.shape)}")
    dropped = marked(axes, x.rank)
    shape: list[Size] = [1] * (x.rank - len(axes))
    for at, extent in enumerate(x.shape):
        place = at - sizes.total(dropped[:at])
        for slot in range(max(at - len(axes), 0), min(at + 1, len(shape))):
            shape[slot] = sizes.select((1 - dropped[at]) * sizes.equal(place, slot), extent, shape[slot])
    return shaping.reshape(x, shape)


def reduce_over(x: Value, axes: Integers, reduction: Callable[[Value, Sequence[int]], Value], *, keep: bool) -> Value:
    """Apply a reduction that keeps its fixed axes over axes that may be known only at run time."""
    chosen = resolved(axes, x.rank)
    if (fixed := sizes.static(chosen)) is not None:
        result = reduction(x, sorted(set(fixed)))
    else:
        # Each axis becomes two, of which one has length 1, and all the second ones are reduced.
        marks, rank = marked(chosen, x.rank), x.rank
        kept = [sizes.select(mark, 1, extent) for mark, extent in zip(marks, x.shape, strict=True)]
        gone = [sizes.select(mark, extent, 1) for mark, extent in zip(marks, x.shape, strict=True)]
        split = shaping.view(x, (*kept, *gone), lambda *at: [at[axis] + at[rank + axis] for axis in range(rank)])
        result = shaping.reshape(reduction(split, range(rank, 2 * rank)), kept)
    return result if keep else without_axes(result, chosen)


def along_axis(x: Value, axis: Value | int, function: Callable[[Value, int], Value]) -> Value:
    """Apply a function that keeps the shape along an axis that may be known only at run time."""
    (chosen,) = resolved([integer(axis)], x.rank)
    if isinstance(chosen, int):
        return function(x, chosen)
    before = pick([sizes.product(x.shape[:at]) for at in range(x.rank)], chosen)
    after = pick([sizes.product(x.shape[at + 1 :]) for at in range(x.rank)], chosen)
    return shaping.reshape(function(shaping.reshape(x, (before, pick(x.shape, chosen), after)), 1), x.shape)
