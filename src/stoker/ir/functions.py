"""Tensor functions that compute. They broadcast as NumPy does, and never promote types."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import ARITHMETIC, BOOL, FLOAT32, FLOATS, INT32, INT64, DType, working_dtype
from stoker.ir.graph import Operand, Value
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Expr, Size
from stoker.ir.trace import constant, emit


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Expr):
        return cast(shaping.from_sizes([operand], ()), dtype)
    return constant(operand, dtype)


def _alike(operands: Sequence[Operand]) -> list[Value]:
    dtypes = list({operand.dtype: None for operand in operands if isinstance(operand, Value)})
    if len(dtypes) > 1:
        raise ModelError(f"its operands have different types: {' and '.join(dtype.name for dtype in dtypes)}")
    plain = FLOAT32 if any(isinstance(operand, float) for operand in operands) else INT64
    return [as_value(operand, dtypes[0] if dtypes else plain) for operand in operands]


def apply(op: str, *operands: Operand) -> Value:
    """One of `operations.OPERATIONS`, element by element."""
    operation = OPERATIONS[op]
    values = _alike(operands)
    dtype = values[0].dtype
    assert len(values) == operation.arity
    if dtype not in operation.accepts:
        raise UnsupportedError(f"'{op}' is not defined for {dtype.name}")
    return emit(p.Map(op, BOOL if operation.compares else dtype), *shaping.broadcast(*values))


Value.apply = staticmethod(apply)
absolute = functools.partial(apply, "abs")
floor = functools.partial(apply, "floor")
ceil = functools.partial(apply, "ceil")
round_even = functools.partial(apply, "round")
sqrt = functools.partial(apply, "sqrt")
exp = functools.partial(apply, "exp")
log = functools.partial(apply, "log")
sin = functools.partial(apply, "sin")
cos = functools.partial(apply, "cos")
tanh = functools.partial(apply, "tanh")
erf = functools.partial(apply, "erf")
sigmoid = functools.partial(apply, "sigmoid")
power = functools.partial(apply, "pow")
minimum = functools.partial(apply, "min")
maximum = functools.partial(apply, "max")
equal = functools.partial(apply, "eq")
not_equal = functools.partial(apply, "ne")


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    values = _alike([then, otherwise])
    return emit(p.Map("where", values[0].dtype), *shaping.broadcast(cast(condition, BOOL), *values))


def cast(x: Value, dtype: DType) -> Value:
    """Convert between arithmetic types. The narrower ones are encoded and decoded with `bitcast` and arithmetic."""
    if x.dtype == dtype:
        return x
    if x.dtype not in ARITHMETIC or dtype not in ARITHMETIC:
        raise UnsupportedError(f"cannot convert {x.dtype.name} to {dtype.name} here")
    return emit(p.Map("cast", dtype), x)


def bitcast(x: Value, dtype: DType) -> Value:
    assert x.dtype.itemsize == dtype.itemsize
    return x if x.dtype == dtype else emit(p.Map("bitcast", dtype), x)


def ensure(x: Value, condition: Value, message: str) -> Value:
    """x, failing the run wherever the condition is false."""
    if condition.array is not None and condition.array.all():
        return x
    return emit(p.Ensure(message), x, shaping.stretch(condition, x.shape))


def _resolved(x: Value, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({x.resolve_axis(axis) for axis in axes}))


def reduce(op: str, x: Value, axes: Iterable[int]) -> Value:
    """Reduce by "add", "mul", "min" or "max". The axes stay, with length 1."""
    if x.dtype not in OPERATIONS[op].accepts:
        raise UnsupportedError(f"'{op}' is not defined for {x.dtype.name}")
    long = tuple(axis for axis in _resolved(x, axes) if x.shape[axis] != 1)
    return emit(p.Reduce(op, long), x) if long else x


def mean(x: Value, axes: Iterable[int]) -> Value:
    axes = _resolved(x, axes)
    wide = cast(x, working_dtype(x.dtype))
    return cast(reduce("add", wide, axes) / sizes.product(x.shape[axis] for axis in axes), x.dtype)


def arg_extreme(op: str, x: Value, axis: int, *, last: bool = False) -> Value:
    """The position of the first, or last, "min" or "max" along an axis, which stays. A NaN wins."""
    best = equal(x, reduce(op, x, [axis]))
    if x.dtype in FLOATS:
        best = best | is_nan(x)
    extent = x.shape[axis]
    positions = cast(shaping.iota(x.shape, axis), INT32 if sizes.at_most(extent, 2**31 - 1) else INT64)
    found = reduce("max" if last else "min", where(best, positions, -1 if last else extent), [axis])
    return cast(found, INT64)


def softmax(x: Value, axes: Iterable[int]) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"softmax is not defined for {x.dtype.name}")
    return emit(p.Softmax(_resolved(x, axes)), x)


def _along_rows(x: Value, axis: int, primitive: p.PrefixScan | p.Sort) -> Value:
    moved = shaping.move_axis(x, axis, -1)
    rows = emit(primitive, shaping.reshape(moved, (sizes.product(moved.shape[:-1]), moved.shape[-1])))
    return shaping.move_axis(shaping.reshape(rows, (*moved.shape[:-1], rows.shape[1])), -1, axis)


def prefix_scan(op: str, x: Value, axis: int) -> Value:
    return cast(_along_rows(cast(x, working_dtype(x.dtype)), axis, p.PrefixScan(op)), x.dtype)


def sorted_positions(x: Value, axis: int, count: Size | None = None, *, descending: bool = False) -> Value:
    """Where the first `count` elements of the stably sorted axis come from; `take_along` gives their values."""
    extent = x.shape[x.resolve_axis(axis)]
    count = extent if count is None else count
    shaping.require(sizes.in_range(count, extent + 1), "cannot take {} elements of {}", count, extent)
    return _along_rows(x, axis, p.Sort(sizes.maximum(count, 0), descending))


def scatter(x: Value, updates: Value, *indices: Value, op: str = "set", distinct: bool = False) -> Value:
    """A copy of x after `x[indices] = updates`, with indices as in `shaping.gather`."""
    x, updates = _alike([x, updates])
    return emit(p.Scatter(op, distinct), x, *shaping.broadcast(updates, *indices))


def _product_dtype(a: Value, b: Value) -> DType:
    if all(x.dtype.kind in "iu" and x.dtype.itemsize == 1 for x in (a, b)):
        return INT32
    return _alike([a, b])[0].dtype


def matmul(a: Value, b: Value, *, rounds_a: bool = False) -> Value:
    """`numpy.matmul`. Two tensors of bytes, signed or not, give int32."""
    if a.rank == 0 or b.rank == 0:
        raise ModelError(f"cannot multiply a scalar as a matrix: shapes {list(a.shape)} and {list(b.shape)}")
    if a.rank == 1:
        product = matmul(shaping.unsqueeze(a, 0), b)
        return shaping.squeeze(product, -1 if b.rank == 1 else -2)
    if b.rank == 1:
        return shaping.squeeze(matmul(a, shaping.unsqueeze(b, 1)), -1)
    message = f"cannot multiply matrices of shapes {shaping.braces(a.shape)} and {shaping.braces(b.shape)}"
    shaping.require(sizes.equal(a.shape[-1], b.shape[-2]), message, *a.shape, *b.shape)
    depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
    a, b = shaping.with_shape(a, (*a.shape[:-1], depth)), shaping.with_shape(b, (*b.shape[:-2], depth, b.shape[-1]))
    batch = shaping.broadcast_shape(a.shape[:-2], b.shape[:-2])
    return emit(
        p.MatMul(_product_dtype(a, b), rounds_a), *(shaping.stretch(x, (*batch, *x.shape[-2:])) for x in (a, b))
    )


def conv(
    x: Value,
    w: Value,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Size],
    after: Sequence[Size],
    groups: int = 1,
) -> Value:
    """See `primitives.Conv`."""
    shapes = f"an input of shape {shaping.braces(x.shape)} does not fit weights of shape {shaping.braces(w.shape)}"
    lengths = {x.rank - 2, w.rank - 2, *map(len, (strides, dilations, before, after))}
    shaping.require(int(len(lengths) == 1 and x.rank > 2), shapes, *x.shape, *w.shape)
    if min(*strides, *dilations, groups) < 1:
        raise ModelError("strides, dilations and groups must be positive")
    fits = sizes.equal(x.shape[1], w.shape[1] * groups) * sizes.equal(w.shape[0] % groups, 0)
    shaping.require(fits, f"{shapes} in {groups} group(s)", *x.shape, *w.shape)
    x = shaping.with_shape(x, shaping.with_extent(x.shape, 1, w.shape[1] * groups))
    return emit(
        p.Conv(tuple(strides), tuple(dilations), tuple(before), tuple(after), groups, _product_dtype(x, w)), x, w
    )


def windows(
    x: Value,
    window: Sequence[Size],
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Size],
    after: Sequence[Size],
    fill: float = 0,
) -> Value:
    """Windows that slide over the last axes: `[*leading, *positions, *window]`. Pooling is a reduction of these."""
    lead = x.rank - len(window)
    counts = map(p.window_count, x.shape[lead:], window, strides, dilations, before, after)

    def source(*at: Size) -> list[Size]:
        steps = zip(at[lead : x.rank], strides, at[x.rank :], dilations, strict=True)
        return [*at[:lead], *(position * stride + tap * gap for position, stride, tap, gap in steps)]

    padded = shaping.pad(x, (*[0] * lead, *before), (*[0] * lead, *after), fill)
    return shaping.view(padded, (*x.shape[:lead], *counts, *window), source)


def scalar_constant(value: Value) -> float | None:
    """The number that every element of a constant equals, if there is one."""
    while value.node is not None and isinstance(value.node.primitive, p.View | p.Reshape):
        value = value.node.inputs[0]
    if value.array is None or value.array.size == 0 or value.dtype not in ARITHMETIC:
        return None
    first = value.array[(0,) * value.rank]
    is_uniform = value.array[(-1,) * value.rank] == first and np.all(value.array == first)
    return first.item() if is_uniform or (value.array.size == 1 and math.isnan(first)) else None
