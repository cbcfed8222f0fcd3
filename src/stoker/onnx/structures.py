"""What an ONNX value can be besides a tensor. These exist only during import: the graph holds plain tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stoker.errors import UnsupportedError
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import DType
from stoker.ir.graph import Value
from stoker.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Absent:
    """An optional without a value. One that has a value is just that value."""


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known when building."""

    dtype: DType
    items: tuple[Value, ...]

    @property
    def length(self) -> Size:
        return len(self.items)


@dataclass(frozen=True)
class Stacked:
    """A sequence of any length, along the first axis of `data`.

    Along their `ragged` axes the items are padded to the largest, and then `shapes[length, rank]` holds their own.
    """

    data: Value
    shapes: Value | None = None
    ragged: frozenset[int] = frozenset()

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def length(self) -> Size:
        return self.data.shape[0]

    def item_shapes(self) -> Value:
        if self.shapes is not None:
            return self.shapes
        return shaping.expand(shaping.from_sizes(self.data.shape[1:]), (self.length, self.data.rank - 1))

    def with_ragged(self, axes: frozenset[int]) -> Stacked:
        ragged = self.ragged | axes
        return Stacked(self.data, self.item_shapes(), ragged) if ragged else self


@dataclass(frozen=True)
class Fork:
    """A value whose rank or kind depends on a condition. A node that uses it is traced once for each side.

    The tensors of the side that is not selected are empty. `shapes` holds the shape that each has when it is selected.
    """

    condition: Size
    then: Item
    otherwise: Item
    shapes: Mapping[Value, Shape]


TensorSequence: TypeAlias = Listed | Stacked
Item: TypeAlias = Value | Absent | Listed | Stacked | Fork


@dataclass(frozen=True)
class Body:
    """A graph attribute. Calling `trace` traces its nodes."""

    input_ranks: tuple[int, ...]
    """As declared, or else 0."""
    output_count: int
    trace: Callable[[Sequence[Item]], list[Item]]
    only_appends: bool = False
    """Whether, as a Loop's, it does nothing with each value that it carries but add a tensor at its end."""

    @property
    def input_count(self) -> int:
        return len(self.input_ranks)


def describe(item: Item) -> str:
    if isinstance(item, Value):
        return str(item.type)
    if isinstance(item, Listed | Stacked):
        return f"a sequence of {item.length} {item.dtype.name} tensors"
    return "an empty optional" if isinstance(item, Absent) else "a value whose rank or kind depends on an If"


def map_tensors(item: Item, change: Callable[[Value], Value]) -> Item:
    """The item with each of its tensors changed. A fork's are left until its side is known."""
    if isinstance(item, Value):
        return change(item)
    if isinstance(item, Listed):
        return Listed(item.dtype, tuple(map(change, item.items)))
    if isinstance(item, Stacked):
        return Stacked(change(item.data), None if item.shapes is None else change(item.shapes), item.ragged)
    return item


def tensors_of(item: Item) -> list[Value]:
    if isinstance(item, Listed):
        return list(item.items)
    if isinstance(item, Stacked):
        return [item.data] if item.shapes is None else [item.data, item.shapes]
    return [item] if isinstance(item, Value) else []


def item_ranks(sequence: TensorSequence) -> list[int]:
    return [item.rank for item in sequence.items] if isinstance(sequence, Listed) else [sequence.data.rank - 1]


def padded_to(x: Value, shape: Sequence[Size]) -> Value:
    padding = [want - have for have, want in zip(x.shape, shape, strict=True)]
    return shaping.with_shape(shaping.pad(x, [0] * x.rank, padding), shape)


def join_stacks(parts: Sequence[Stacked]) -> Stacked:
    """One sequence of the items of all."""
    parts = [part for part in parts if part.length != 0] or parts[:1]
    if len({part.data.rank for part in parts}) > 1:
        raise UnsupportedError("a sequence that changes its length at run time holds tensors of different ranks")
    columns = list(zip(*(part.data.shape[1:] for part in parts), strict=True))
    ragged = frozenset(axis for axis, extents in enumerate(columns) if len(set(extents)) > 1)
    ragged = ragged.union(*(part.ragged for part in parts))
    largest = [functools.reduce(sizes.maximum, extents) for extents in columns]
    data = shaping.concat([padded_to(part.data, (part.length, *largest)) for part in parts], 0)
    return Stacked(data, shaping.concat([part.item_shapes() for part in parts], 0) if ragged else None, ragged)


def stacked(sequence: TensorSequence, item_shape: Sequence[Size] = ()) -> Stacked:
    """The sequence in its general form. `item_shape` is for one that is empty."""
    if isinstance(sequence, Stacked):
        return sequence
    if not sequence.items:
        return Stacked(shaping.full((0, *item_shape), 0, sequence.dtype))
    return join_stacks([Stacked(shaping.unsqueeze(item, 0)) for item in sequence.items])
