"""Operators that choose elements by their values, and so may give sizes that depend on the data."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import BOOL, INT64
from stoker.ir.graph import Value
from stoker.onnx.axes import integer
from stoker.onnx.registry import onnx_op


def _flat(x: Value) -> Value:
    return shaping.reshape(x, (x.count,))


@onnx_op("TopK")
def top_k(x: Value, k: Value | int, *, axis: int, largest: bool = True, **ignored: object) -> tuple[Value, Value]:
    positions = functions.sorted_positions(x, axis, integer(k), descending=bool(largest))
    return shaping.take_along(x, positions, axis), positions


@onnx_op("NonZero")
def non_zero(x: Value) -> Value:
    # Old exporters spell a range as the positions of a tensor of ones.
    is_full = functions.scalar_constant(x) not in (None, 0)
    offsets = shaping.iota((x.count,), 0) if is_full else control.compact(_flat(functions.cast(x, BOOL)))
    offsets = shaping.unsqueeze(offsets, 0)
    if x.rank <= 1:
        return offsets
    strides, extents = (shaping.from_sizes(part, (x.rank, 1)) for part in (sizes.strides_of(x.shape), x.shape))
    return functions.apply("rem", offsets / strides, extents)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (_flat(x), 0) if axis is None else (x, x.resolve_axis(axis))
    condition = shaping.narrow(_flat(condition), 0, 0, sizes.minimum(condition.count, x.shape[axis]))
    return shaping.take(x, control.compact(functions.cast(condition, BOOL)), axis)


def _row_order(rows: Value) -> Value:
    """The stable lexicographic order of a matrix's rows: one sort for each column, from the last."""
    count, width = rows.shape

    def sort_by_column(step: sizes.Size, carried: Sequence[Value]) -> control.Round:
        (order,) = carried
        column = shaping.take(_flat(shaping.narrow(rows, 1, width - 1 - step, 1)), order, 0)
        return control.Round([shaping.take(order, functions.sorted_positions(column, 0), 0)])

    if width == 1:
        return functions.sorted_positions(_flat(rows), 0)
    return control.loop(sort_by_column, [shaping.iota((count,), 0)], limit=width)[0]


@onnx_op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: bool) -> tuple[Value, Value, Value, Value]:
    x, axis = (_flat(x), 0) if axis is None else (x, x.resolve_axis(axis))
    moved = shaping.move_axis(x, axis, 0)
    count = moved.shape[0]
    rows = shaping.reshape(moved, (count, sizes.product(moved.shape[1:])))
    order = _row_order(rows)
    ordered = shaping.take(rows, order, 0)
    previous = shaping.remap_axis(ordered, 0, count, lambda at: sizes.maximum(at - 1, 0))
    differs = _flat(functions.reduce("max", functions.not_equal(ordered, previous), [1]))
    is_first = differs | functions.equal(shaping.iota((count,), 0), 0)
    starts = control.compact(is_first)
    ends = shaping.narrow(shaping.concat([starts, shaping.from_sizes([count])], 0), 0, 1, starts.count)
    firsts, counts = shaping.take(order, starts, 0), ends - starts
    groups = functions.prefix_scan("add", functions.cast(is_first, INT64), 0) - 1
    if not sorted:
        by_appearance = functions.sorted_positions(firsts, 0)
        firsts, counts = (shaping.take(part, by_appearance, 0) for part in (firsts, counts))
        groups = shaping.take(functions.sorted_positions(by_appearance, 0), groups, 0)
    inverse = functions.scatter(shaping.full((count,), 0, INT64), groups, order, distinct=True)
    return shaping.take(x, firsts, axis), firsts, inverse, counts
