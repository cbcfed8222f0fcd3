"""onnxruntime's plain tensor operators, most of which it had before ONNX did. Exporters still write them."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.errors import UnsupportedError
from stoker.ir import control, functions, shaping
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.ops import indexing, linear, sampling, shapes
from stoker.onnx.ops.numerics import reduce_away, widened
from stoker.onnx.registry import contrib_op, onnx_op

contrib_op("Trilu")(indexing.trilu)
contrib_op("GatherND")(indexing.gather_nd)
contrib_op("ExpandDims")(shapes.unsqueeze)


@onnx_op("MemcpyFromHost")
@onnx_op("MemcpyToHost")
def copy(x: Value) -> Value:
    """A model that was optimised for a GPU keeps these."""
    return x


@contrib_op("Range")
def range_node(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return shapes.range_node(start, limit, functions.as_value(1, start.dtype) if delta is None else delta)


@contrib_op("Pad")
def pad(x: Value, pads: Value, value: Value | float = 0, *, mode: str = "constant") -> Value:
    return indexing.pad(x, pads, value, mode=mode)


@contrib_op("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: bool = False, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Value:
    return sampling.grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@contrib_op("UnfoldTensor")
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    axis = x.resolve_axis(dim)
    taps = functions.windows(
        shaping.move_axis(x, axis, -1), [size], strides=[step], dilations=[1], before=[0], after=[0]
    )
    return shaping.move_axis(taps, -2, axis)


@contrib_op("CDist")
@widened
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    if metric not in ("euclidean", "sqeuclidean"):
        raise UnsupportedError(f"its metric '{metric}' is not supported")
    differences = shaping.unsqueeze(a, 1) - functions.cast(b, a.dtype)
    squares = reduce_away("add", differences * differences, 2)
    return functions.sqrt(squares) if metric == "euclidean" else squares


@contrib_op("Inverse")
@widened
def inverse(x: Value) -> Value:
    """Gauss-Jordan elimination with partial pivoting."""
    matrices = linear.square_matrices(x)
    order = matrices.shape[1]
    row, column = (shaping.iota(matrices.shape, axis) for axis in (1, 2))
    unit = shaping.expand(functions.cast(functions.equal(row, column), x.dtype), matrices.shape)

    def eliminate(step: Size, carried: Sequence[Value]) -> control.Round:
        rest = linear.pivoted(carried[0], step)[0]
        top = shaping.narrow(rest, 1, step, 1)
        top = top / shaping.narrow(top, 2, step, 1)
        return control.Round(
            [functions.where(functions.equal(row, step), top, rest - shaping.narrow(rest, 2, step, 1) * top)]
        )

    (solved,) = control.loop(eliminate, [shaping.concat([matrices, unit], 2)], limit=order)
    return shaping.reshape(shaping.narrow(solved, 2, order, order), x.shape)
