"""Operators that make tensors from sizes, or give the same elements another shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stoker.errors import ModelError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, Array, working_dtype
from stoker.ir.graph import Value
from stoker.ir.sizes import Shape, Size
from stoker.ir.trace import constant
from stoker.onnx import forks
from stoker.onnx.axes import Integers, extents, integer, integers, marked, pick, resolved, without_axes
from stoker.onnx.inputs import keeps_spelling
from stoker.onnx.registry import onnx_op
from stoker.onnx.structures import Item
from stoker.onnx.tensors import dtype_of


@onnx_op("Identity", structures=True)
def identity(x: Item) -> Item:
    return x


@onnx_op("Constant")
def constant_node(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = ((value, None), (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64))
    given = [constant(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"it needs exactly one value, and has {len(given)}")
    return given[0]


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = constant(np.float32(0) if value is None else value.reshape(()))
    return shaping.expand(fill, extents(shape))


@onnx_op("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    if x.rank != 2:
        raise ModelError(f"it needs a matrix, and is given shape {list(x.shape)}")
    diagonal = functions.equal(shaping.iota(x.shape, 0) + k, shaping.iota(x.shape, 1))
    return functions.cast(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@onnx_op("Range")
def range_node(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (shaping.reshape(x, ()) for x in (start, limit, delta))
    dtype = start.dtype
    if dtype in FLOATS:
        wide = FLOAT64 if dtype_of(stash_type) == FLOAT64 else working_dtype(dtype)
        start, limit, delta = (functions.cast(x, wide) for x in (start, limit, delta))
        steps = functions.ceil(functions.cast(limit - start, FLOAT64) / functions.cast(delta, FLOAT64))
        steps = functions.ensure(steps, functions.not_equal(delta, 0), "the step of a range is 0")
        count = sizes.maximum(control.read_size(functions.cast(steps, INT64), name="count"), 0)
        return functions.cast(start + functions.cast(shaping.iota((count,), 0), wide) * delta, dtype)
    first, last, step = map(integer, (start, limit, delta))
    shaping.require(1 - sizes.equal(step, 0), "the step of a range is 0")
    count = sizes.maximum(-((first - last) // step), 0)
    return functions.cast(shaping.indexed((count,), lambda at: first + at * step), dtype)


@onnx_op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return shaping.from_sizes(x.shape[start:end])


@onnx_op("Size")
def size_of(x: Value) -> Value:
    return shaping.from_sizes([x.count], ())


@onnx_op("Reshape")
def reshape(x: Value, shape: Integers, *, allowzero: bool = False) -> Value:
    asked = integers(shape)
    message = f"cannot reshape {shaping.braces(x.shape)} to {shaping.braces(asked)}"
    target = list(asked) if allowzero else [_copied_if_zero(x, asked, axis, message) for axis in range(len(asked))]
    inferred = [sizes.equal(size, -1) for size in target]
    known = [sizes.select(is_inferred, 1, size) for is_inferred, size in zip(inferred, target, strict=True)]
    valid = sizes.less_equal(sizes.total(inferred), 1) * sizes.product(sizes.less_equal(0, size) for size in known)
    shaping.require(valid, message, *x.shape, *asked)
    known = [sizes.maximum(size, 0) for size in known]
    rest = _share(x, known)
    result = [sizes.select(is_inferred, rest, size) for is_inferred, size in zip(inferred, known, strict=True)]
    shaping.require(sizes.equal(x.count, sizes.product(result)), message, *x.shape, *asked)
    return shaping.reshape(x, result)


def _copied_if_zero(x: Value, asked: Shape, axis: int, message: str) -> Size:
    """A size of 0 stands for x's own on that axis."""
    size, copied = asked[axis], x.shape[axis] if axis < x.rank else -2
    is_zero = sizes.equal(size, 0)
    if isinstance(size, int) or not sizes.at_most(0, size):
        return sizes.select(is_zero, copied, size)
    # A size computed from shapes means itself, unless a copy would differ and could suit the number of elements.
    if is_zero == 0 or axis >= x.rank or copied % size == 0:
        return size
    others = sizes.product(asked[:axis] + asked[axis + 1 :])
    suits = sizes.equal(others, 0) if x.count % size == 0 and sizes.at_most(0, others) else 1
    copies = is_zero * sizes.less(0, copied) * suits
    names = {symbol.name for symbol in sizes.symbols_of(x.shape)}
    if all(map(keeps_spelling, size.symbols)) and any(symbol.name in names for symbol in size.symbols):
        shaping.require(
            1 - copies, f"{message}, where the size that came out as 0 would copy an axis", *x.shape, *asked
        )
        return size
    return sizes.select(copies, copied, size)


def _share(x: Value, taken: Sequence[Size]) -> Size:
    """What is left of x's elements for one more axis. Equal sizes cancel first, so that they may be 0."""
    left, divisor = list(x.shape), []
    for size in taken:
        if size in left:
            left.remove(size)
        else:
            divisor.append(size)
    return sizes.product(left) // sizes.product(divisor)


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else x.resolve_axis(axis)
    return shaping.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@onnx_op("Squeeze")
def squeeze(x: Value, axes: Integers = ()) -> Item:
    chosen = resolved(axes, x.rank)
    return without_axes(x, chosen) if chosen else _squeeze_all(x, 0)


def _squeeze_all(x: Value, start: int) -> Item:
    """Drop each axis from `start` on that has length 1. A free axis forks the result."""
    if start == x.rank:
        return x
    (result,) = forks.branch(
        sizes.equal(x.shape[start], 1),
        lambda: [_squeeze_all(shaping.squeeze(x, start), start)],
        lambda: [_squeeze_all(x, start + 1)],
    )
    return result


@onnx_op("Unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    given = integers(axes)
    if (fixed := sizes.static(given)) is not None:
        return shaping.unsqueeze(x, *fixed)
    rank = x.rank + len(given)
    added = marked(resolved(given, rank), rank)
    shaping.require(sizes.equal(sizes.total(added), len(given)), f"the axes {shaping.braces(given)} repeat", *given)
    shape = [sizes.select(added[at], 1, pick((*x.shape, 1), at - sizes.total(added[:at]))) for at in range(rank)]
    return shaping.reshape(x, shape)


@onnx_op("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return shaping.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@onnx_op("Expand")
def expand(x: Value, shape: Value) -> Value:
    asked = extents(shape)
    result = shaping.broadcast_shape(x.shape, asked)
    pairs = zip(reversed(asked), reversed(result), strict=False)
    fits = sizes.product(sizes.either(sizes.equal(want, got), sizes.equal(want, 1)) for want, got in pairs)
    message = f"cannot broadcast shape {shaping.braces(x.shape)} to {shaping.braces(asked)}"
    shaping.require(fits, message, *x.shape, *asked)
    return shaping.expand(x, result)


@onnx_op("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = extents(repeats)
    if len(counts) != x.rank:
        raise ModelError(f"it has {len(counts)} repeats for shape {list(x.shape)}")
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return shaping.view(x, shape, lambda *at: [i % extent for i, extent in zip(at, x.shape, strict=True)])


@onnx_op("Concat")
def concat(*parts: Value, axis: int = 1) -> Value:
    # onnxruntime skips an empty operand whatever its other axes are.
    filled = [part for part in parts if part.count != 0]
    return shaping.concat(filled or parts, axis)


@onnx_op("Split")
def split_node(
    x: Value, split: Integers = (), *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Value]:
    extent = x.shape[x.resolve_axis(axis)]
    if isinstance(split, Value) and not isinstance(split.count, int) and not num_outputs:
        split = shaping.with_shape(split, (output_count,))
    lengths = extents(split)
    if not lengths:
        count = num_outputs or output_count
        most = sizes.ceil_div(extent, count) if num_outputs else extent // count
        last = sizes.maximum(extent - most * (count - 1), 0) if num_outputs else most
        lengths = (*[most] * (count - 1), last)
    return split_into(x, lengths, axis)


def split_into(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    extent = x.shape[x.resolve_axis(axis)]
    message = f"cannot split an axis of length {{}} into {shaping.braces(lengths)}"
    shaping.require(sizes.equal(sizes.total(lengths), extent), message, extent, *lengths)
    starts = sizes.running_totals(lengths)
    return [shaping.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@onnx_op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    inner, order = {
        "DCR": ((blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }[mode]
    blocks = shaping.transpose(shaping.reshape(x, (batch, *inner, height, width)), order)
    return shaping.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = shaping.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return shaping.reshape(shaping.transpose(blocks, order), (batch, channels * blocksize**2, rows, columns))
