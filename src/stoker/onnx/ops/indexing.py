"""Operators that pick, place or pad elements by position."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT64, INT64, INTEGERS
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.axes import Integers, UnknownLengthError, extents, from_start, integer, integers, per_axis, resolved
from stoker.onnx.registry import onnx_op

# Exporters write "to the end" as the greatest integer of 32 or of 64 bits.
_FAR = 2**31 - 1
_SCATTER_OPERATIONS = {"none": "set", "add": "add", "mul": "mul", "min": "min", "max": "max"}


def _indices(x: Value) -> Value:
    if x.dtype not in INTEGERS:
        raise ModelError(f"its indices are {x.dtype.name}, not integers")
    return functions.cast(x, INT64)


def _span(extent: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first position of a slice, and its length."""
    shaping.require(1 - sizes.equal(step, 0), "the step of a slice is 0")
    backward = sizes.less(step, 0)

    def place(position: Size, low: Size, high: Size) -> Size:
        if isinstance(position, int) and abs(position) >= sizes.LARGEST:
            return high if position > 0 else sizes.minimum(low, high)
        return sizes.clamp(from_start(position, extent), low, high)

    # onnxruntime takes the greatest integer for the far end in either direction.
    is_far = sizes.either(sizes.equal(end, _FAR), sizes.less(sizes.LARGEST, end))
    end = sizes.select(backward * is_far, -sizes.LARGEST, sizes.LARGEST if end == _FAR else end)
    first, last = place(start, 0, extent - backward), place(end, -backward, extent - backward)
    stride = sizes.select(backward, -sizes.maximum(step, -sizes.LARGEST), sizes.minimum(step, sizes.LARGEST))
    length = sizes.maximum(sizes.ceil_div(sizes.select(backward, first - last, last - first), stride), 0)
    # Where the slice is not empty a forward start needs no upper limit, and without one it stays a plain number.
    is_plain = backward == 0 and isinstance(start, int) and 0 <= start < sizes.LARGEST
    if is_plain and not isinstance(extent, int):
        return start, sizes.maximum(sizes.ceil_div(last - start, stride), 0)
    return first, length


@onnx_op("Slice")
def slice_node(x: Value, starts: Integers, ends: Integers, axes: Integers = (), steps: Integers = ()) -> Value:
    firsts = integers(starts)
    chosen = resolved(integers(axes) or range(len(firsts)), x.rank)
    firsts = per_axis(chosen, firsts, [0] * x.rank)
    lasts = per_axis(chosen, integers(ends), x.shape)
    strides = per_axis(chosen, integers(steps) or [1] * len(chosen), [1] * x.rank)
    spans = list(map(_span, x.shape, firsts, lasts, strides))
    return shaping.view(
        x,
        [length for _, length in spans],
        lambda *at: [first + i * stride for (first, _), i, stride in zip(spans, at, strides, strict=True)],
    )


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    return shaping.take(x, _indices(indices), axis)


def _same_rank(x: Value, indices: Value) -> Value:
    if x.rank != indices.rank:
        raise ModelError(f"indices of shape {list(indices.shape)} lack the rank of the data, {list(x.shape)}")
    return _indices(indices)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    return shaping.take_along(x, _same_rank(x, indices), axis)


def _coordinates(x: Value, indices: Value, batch_dims: int) -> tuple[list[Value], sizes.Shape]:
    """One index tensor for each axis of x from the tuples along the last axis of `indices`, and their joint shape."""
    *outer, depth = indices.shape
    if not isinstance(depth, int):
        raise UnknownLengthError(depth)
    if not (0 <= batch_dims <= len(outer) and batch_dims + depth <= x.rank):
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    inner = x.shape[batch_dims + depth :]
    shape = (*outer, *inner)
    columns = (shaping.narrow(_indices(indices), -1, at, 1) for at in range(depth))
    return [
        *(shaping.iota(shape, axis) for axis in range(batch_dims)),
        *(shaping.reshape(column, (*outer, *[1] * len(inner))) for column in columns),
        *(shaping.iota(shape, axis) for axis in range(len(outer), len(shape))),
    ], shape


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    coordinates, shape = _coordinates(x, indices, batch_dims)
    return shaping.expand(shaping.gather(x, *coordinates), shape)


def _scatter(x: Value, updates: Value, coordinates: Sequence[Value], reduction: str) -> Value:
    if reduction != "mean":
        return functions.scatter(x, updates, *coordinates, op=_SCATTER_OPERATIONS[reduction])
    wide = INT64 if x.dtype in INTEGERS else FLOAT64
    total = functions.scatter(functions.cast(x, wide), functions.cast(updates, wide), *coordinates, op="add")
    ones = (shaping.full(part.shape, 1, wide) for part in (x, updates))
    count = functions.scatter(*ones, *coordinates, op="add")
    if x.dtype in INTEGERS:
        total = functions.where(total < 0, total - count + 1, total)  # The mean is rounded down.
    return functions.where(count > 1, functions.cast(total / count, x.dtype), x)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    coordinates, shape = _coordinates(x, indices, 0)
    return _scatter(x, shaping.with_shape(updates, shape), coordinates, reduction)


@onnx_op("Scatter")
@onnx_op("ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    indices, axis = _same_rank(x, indices), x.resolve_axis(axis)
    coordinates = (indices if at == axis else shaping.iota(indices.shape, at) for at in range(x.rank))
    updates = shaping.with_shape(updates, indices.shape)
    return _scatter(x, updates, list(coordinates), reduction)


@onnx_op("TensorScatter")
def tensor_scatter(cache: Value, update: Value, write_indices: Value | None = None, *, axis: int, mode: str) -> Value:
    axis = cache.resolve_axis(axis)
    update = shaping.with_shape(update, shaping.with_extent(cache.shape, axis, update.shape[axis]))
    coordinates = [shaping.iota(update.shape, at) for at in range(cache.rank)]
    if write_indices is not None:
        coordinates[axis] += shaping.unsqueeze(_indices(write_indices), *range(1, cache.rank))
    if mode == "circular":
        coordinates[axis] = functions.apply("rem", coordinates[axis], cache.shape[axis])
    return functions.scatter(cache, update, *coordinates)


def _padded_source(mode: str, extent: Size, before: Size, at: Size) -> Size:
    at -= before
    if mode == "edge":
        return sizes.clamp(at, 0, extent - 1)
    if mode == "wrap":
        return at % extent
    period = sizes.maximum(2 * extent - 2, 1)
    return sizes.minimum(at % period, period - at % period)


@onnx_op("Pad", since=2)
def pad(x: Value, pads: Integers, value: Value | float = 0, axes: Integers | None = None, *, mode: str) -> Value:
    amounts, zeros = integers(pads), [0] * x.rank
    chosen = resolved(range(x.rank) if axes is None else axes, x.rank)
    if len(amounts) != 2 * len(chosen):
        raise ModelError(f"it has {len(amounts)} pads for {len(chosen)} axes")
    before, after = per_axis(chosen, amounts[: len(chosen)], zeros), per_axis(chosen, amounts[len(chosen) :], zeros)
    extents([sizes.total(parts) for parts in zip(x.shape, before, after, strict=True)])
    if mode == "constant":
        return shaping.pad(x, before, after, 0 if isinstance(value, Value) and value.count == 0 else value)
    if mode not in ("edge", "reflect", "wrap"):
        raise ModelError(f"its mode '{mode}' is none of constant, edge, reflect and wrap")
    for axis, (head, tail) in enumerate(zip(before, after, strict=True)):
        if head != 0 or tail != 0:
            # Negative pads crop first, and what is left is repeated.
            kept = sizes.maximum(x.shape[axis] + sizes.minimum(head, 0) + sizes.minimum(tail, 0), 0)
            x = shaping.narrow(x, axis, sizes.maximum(-head, 0), kept)
            head, tail = sizes.maximum(head, 0), sizes.maximum(tail, 0)
            can_repeat = sizes.either(sizes.less(0, kept), sizes.equal(head + tail, 0))
            shaping.require(can_repeat, f"cannot pad an empty axis in mode '{mode}'")
            x = shaping.remap_axis(x, axis, kept + head + tail, functools.partial(_padded_source, mode, kept, head))
    return x


@onnx_op("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    target = per_axis(resolved(range(x.rank) if axes is None else axes, x.rank), extents(shape), x.shape)
    growth = [want - have for want, have in zip(target, x.shape, strict=True)]
    before = [sizes.select(sizes.less(more, 0), -(-more // 2), more // 2) for more in growth]
    return shaping.pad(x, before, [more - head for more, head in zip(growth, before, strict=True)])


@onnx_op("Trilu")
def trilu(x: Value, k: Value | int = 0, *, upper: bool = True) -> Value:
    diagonal = shaping.iota(x.shape, x.resolve_axis(-1)) - shaping.iota(x.shape, x.resolve_axis(-2))
    return functions.where(diagonal >= k if upper else diagonal <= k, x, 0)


@onnx_op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    shape = shaping.with_extent((1,) * x.rank, x.resolve_axis(batch_axis), x.shape[batch_axis])
    lengths, time = shaping.reshape(_indices(lengths), shape), shaping.iota(x.shape, time_axis)
    mirrored = functions.where(time < lengths, lengths - 1 - time, time)
    return shaping.take_along(x, shaping.expand(mirrored, x.shape), time_axis)


@onnx_op("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    (count,) = extents([integer(functions.cast(depth, INT64))])
    wanted = shaping.unsqueeze(functions.cast(indices, INT64), axis)
    wanted = functions.where(wanted < 0, wanted + count, wanted)
    classes = shaping.iota(shaping.with_extent(wanted.shape, wanted.resolve_axis(axis), count), axis)
    off, on = (shaping.reshape(shaping.narrow(shaping.reshape(values, (2,)), 0, at, 1), ()) for at in (0, 1))
    return functions.where(functions.equal(wanted, classes), on, off)
