"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx import forks
from stoker.onnx.axes import extents, from_start, integer
from stoker.onnx.ops.control import Round, repeat, slice_at, tensors
from stoker.onnx.ops.shapes import concat, split_into
from stoker.onnx.registry import onnx_op
from stoker.onnx.structures import (
    Absent,
    Body,
    Item,
    Listed,
    Stacked,
    TensorSequence,
    describe,
    item_ranks,
    join_stacks,
    padded_to,
    stacked,
)
from stoker.onnx.tensors import dtype_of

# A longer sequence stays one tensor, so that splitting it costs no node for each item.
_MOST_LISTED = 64


def _sequence(item: Item) -> TensorSequence:
    if not isinstance(item, Listed | Stacked):
        raise ModelError(f"it takes a sequence, and is given {describe(item)}")
    return item


def _position(sequence: TensorSequence, given: Value | int, *, may_be_end: bool = False) -> Size:
    position, length = integer(given), sequence.length
    exists = sizes.in_range(position + length, 2 * length + may_be_end)
    shaping.require(exists, "position {} is outside a sequence of length {}", position, length)
    return from_start(position, length)


def _part(sequence: Stacked, start: Size, length: Size) -> Stacked:
    length = sizes.maximum(length, 0)
    shapes = None if sequence.shapes is None else shaping.narrow(sequence.shapes, 0, start, length)
    return Stacked(shaping.narrow(sequence.data, 0, start, length), shapes, sequence.ragged)


def _item(sequence: TensorSequence, position: Size) -> Value:
    if isinstance(sequence, Listed) and isinstance(position, int):
        return sequence.items[position]
    general = stacked(sequence)
    padded = slice_at(general.data, position)
    if general.shapes is None:
        return padded
    own = control.read_sizes(slice_at(general.shapes, position), low=0, high=sizes.LARGEST, name="item")
    # Reading an axis that all items share would hide its length from later nodes.
    shape = [
        size if axis in general.ragged else full
        for axis, (size, full) in enumerate(zip(own, padded.shape, strict=True))
    ]
    return shaping.view(padded, shape, lambda *at: at)


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> Listed:
    return Listed(FLOAT32 if dtype is None else dtype_of(dtype), ())


@onnx_op("SequenceConstruct")
def sequence_construct(*items: Value) -> Listed:
    return Listed(items[0].dtype, items)


@onnx_op("SequenceLength", structures=True)
def sequence_length(sequence: Item) -> Value:
    return shaping.from_sizes([_sequence(sequence).length], ())


@onnx_op("SequenceAt", structures=True)
def sequence_at(item: Item, position: Value) -> Item:
    sequence = _sequence(item)
    at = _position(sequence, position)
    if isinstance(sequence, Listed) and len(set(item_ranks(sequence))) > 1:
        return _one_of(sequence.items, at)
    return _item(sequence, at)


def _one_of(items: Sequence[Value], position: Size) -> Item:
    if isinstance(position, int) or len(items) == 1:
        return items[position if isinstance(position, int) else 0]
    return forks.branch(sizes.equal(position, 0), lambda: items[:1], lambda: [_one_of(items[1:], position - 1)])[0]


@onnx_op("SequenceInsert", structures=True)
def sequence_insert(item: Item, x: Value, position: Value | None = None) -> TensorSequence:
    sequence = _sequence(item)
    if x.dtype != sequence.dtype:
        raise ModelError(f"cannot put {x.type} into {describe(sequence)}")
    at = sequence.length if position is None else _position(sequence, position, may_be_end=True)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return Listed(x.dtype, (*sequence.items[:at], x, *sequence.items[at:]))
    general = stacked(sequence, x.shape)
    new = Stacked(shaping.unsqueeze(x, 0))
    return join_stacks([_part(general, 0, at), new, _part(general, at, general.length - at)])


@onnx_op("SequenceErase", structures=True)
def sequence_erase(item: Item, position: Value | int = -1) -> TensorSequence:
    sequence = _sequence(item)
    at = _position(sequence, position)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return Listed(sequence.dtype, sequence.items[:at] + sequence.items[at + 1 :])
    general = stacked(sequence)
    return join_stacks([_part(general, 0, at), _part(general, at + 1, general.length - at - 1)])


@onnx_op("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: bool) -> Item:
    axis = x.resolve_axis(axis)
    if split is not None and split.rank > 0:
        return _split_by_lengths(x, split, axis)
    chunk = 1 if split is None else integer(split)
    shaping.require(sizes.less(0, chunk), "cannot split into chunks of length {}", chunk)
    # The standard ignores `keepdims` beside a split. PyTorch's `unbind` counts on onnxruntime, which does not.
    (sequence,) = forks.branch(
        0 if keepdims else sizes.equal(chunk, 1),
        lambda: [_chunks(x, 1, axis, is_squeezed=True)],
        lambda: [_chunks(x, chunk, axis)],
    )
    return sequence


def _split_by_lengths(x: Value, split: Value, axis: int) -> TensorSequence:
    count, extent = split.count, x.shape[axis]
    if isinstance(count, int) and count <= _MOST_LISTED:
        return Listed(x.dtype, tuple(split_into(x, extents(split), axis)))
    lengths, message = shaping.reshape(functions.cast(split, INT64), (count,)), "cannot split an axis of length {} into"
    if isinstance(chunk := functions.scalar_constant(split), int) and chunk > 0:
        shaping.require(sizes.equal(count * chunk, extent), f"{message} {{}} parts of {chunk}", extent, count)
        parts = shaping.reshape(x, shaping.with_extent(x.shape, axis, count, chunk))
        return Stacked(shaping.move_axis(parts, axis, 0))
    bounded = functions.where(lengths < 0, extent + 1, functions.minimum(lengths, extent + 1))
    total, longest = (control.read_size(functions.reduce(op, bounded, [0])) for op in ("add", "max"))
    shaping.require(sizes.equal(total, extent), f"{message} these {{}} parts", extent, count)
    longest = sizes.clamp(longest, 0, extent)
    starts = shaping.unsqueeze(functions.prefix_scan("add", lengths, 0) - lengths, 1)
    positions = functions.minimum(starts + shaping.iota((count, longest), 1), extent - 1)
    return _with_lengths(
        shaping.move_axis(shaping.take(x, positions, axis), axis, 0), shaping.unsqueeze(lengths, 1), axis
    )


def _with_lengths(data: Value, lengths: Value, axis: int) -> Stacked:
    """The sequence whose items have these lengths, a column, along `axis`."""
    is_ragged = functions.equal(shaping.iota((1, data.rank - 1), 1), axis)
    return Stacked(data, functions.where(is_ragged, lengths, Stacked(data).item_shapes()), frozenset({axis}))


def _chunks(x: Value, chunk: Size, axis: int, *, is_squeezed: bool = False) -> TensorSequence:
    extent = x.shape[axis]
    chunk = chunk if chunk == 1 else sizes.maximum(sizes.minimum(chunk, extent), 1)
    count = sizes.ceil_div(extent, chunk)
    if isinstance(count, int) and count <= _MOST_LISTED:
        items = split_into(x, [sizes.minimum(chunk, extent - at * chunk) for at in range(count)], axis)
        return Listed(x.dtype, tuple(shaping.squeeze(item, axis) if is_squeezed else item for item in items))
    if is_squeezed:
        return Stacked(shaping.move_axis(x, axis, 0))
    padded = padded_to(x, shaping.with_extent(x.shape, axis, count * chunk))
    data = shaping.move_axis(shaping.reshape(padded, shaping.with_extent(x.shape, axis, count, chunk)), axis, 0)
    if count * chunk == extent:
        return Stacked(data)
    return _with_lengths(
        data, shaping.indexed((count, 1), lambda at, _: sizes.minimum(chunk, extent - at * chunk)), axis
    )


@onnx_op("ConcatFromSequence", structures=True)
def concat_from_sequence(item: Item, *, axis: int, new_axis: bool) -> Value:
    sequence = _sequence(item)
    shaping.require(sizes.less(0, sequence.length), "cannot join the tensors of an empty sequence")
    if isinstance(sequence, Listed):
        return concat(*(shaping.unsqueeze(x, axis) if new_axis else x for x in sequence.items), axis=axis)
    first = _item(sequence, 0)
    along = None if new_axis else first.resolve_axis(axis)
    shape = [sequence.data.shape[1 + at] if at == along else size for at, size in enumerate(first.shape)]
    data = shaping.view(sequence.data, (sequence.length, *shape), lambda *at: at)
    if sequence.shapes is not None:
        agrees = functions.equal(sequence.shapes, shaping.from_sizes(shape))
        agrees |= functions.equal(shaping.iota(agrees.shape, 1), -1 if along is None else along)
        all_agree = control.read_size(functions.reduce("min", agrees, [0, 1]))
        shaping.require(all_agree, "the tensors of the sequence differ in shape")
    if along is None:
        return shaping.move_axis(data, 0, axis)
    joined = shaping.reshape(
        shaping.move_axis(data, 0, along), shaping.with_extent(shape, along, sequence.length * shape[along])
    )
    if sequence.shapes is None or along not in sequence.ragged:
        return joined
    filled = shaping.iota((sequence.length, shape[along]), 1) < shaping.narrow(sequence.shapes, 1, along, 1)
    return shaping.take(joined, control.compact(shaping.reshape(filled, (filled.count,))), along)


@onnx_op("SequenceMap", structures=True)
def sequence_map(first: Item, *others: Item, body: Body) -> Sequence[Item]:
    length = _sequence(first).length
    for other in others:
        if isinstance(other, Listed | Stacked):
            shaping.require(
                sizes.equal(other.length, length), "its sequences have lengths {} and {}", length, other.length
            )

    def results_at(position: Size) -> list[Value]:
        return tensors(
            body.trace([x if isinstance(x, Value) else _item(_sequence(x), position) for x in (first, *others)])
        )

    if isinstance(first, Listed):
        if not first.items:
            raise UnsupportedError("it maps a sequence that is always empty, so its results have no type")
        columns = zip(*map(results_at, range(len(first.items))), strict=True)
        return [Listed(column[0].dtype, column) for column in columns]

    def step(position: Size, state: Sequence[Item]) -> Round:
        return Round([sequence_insert(made, x) for made, x in zip(state, results_at(position), strict=True)], ())

    types = control.trace_branch(lambda: results_at(sizes.Symbol("position").size)).outputs
    return repeat(step, length, 1, 0, [Listed(x.dtype, ()) for x in types])


@onnx_op("Optional", structures=True)
def optional(item: Item | None = None, **ignored: object) -> Item:
    return Absent() if item is None else item


@onnx_op("OptionalHasElement", structures=True)
def optional_has_element(item: Item | None = None) -> Value:
    return shaping.from_sizes([int(item is not None and not isinstance(item, Absent))], (), BOOL)


@onnx_op("OptionalGetElement", structures=True)
def optional_get_element(item: Item) -> Item:
    if isinstance(item, Absent):
        raise ModelError("the optional has no value")
    return item
