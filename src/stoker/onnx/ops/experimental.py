"""The experimental operators that ONNX dropped in 2019. onnxruntime and TensorRT still take them."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.graph import Value
from stoker.ir.trace import constant
from stoker.onnx.axes import extents
from stoker.onnx.ops import activations, indexing, normalization
from stoker.onnx.ops.numerics import per_channel, widened
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of

onnx_op("DynamicSlice")(indexing.slice_node)


@onnx_op("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@onnx_op("Scale")
@onnx_op("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    return x * scale + shaping.stretch(per_channel(constant(bias), x), x.shape) if bias else x * scale


@onnx_op("ScaledTanh")
@widened
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return functions.tanh(x * beta) * alpha


@onnx_op("ParametricSoftplus")
@widened
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return activations.softplus(x * beta) * alpha


@onnx_op("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError("it needs four borders, and a height and a width or neither")
    left, top, right, bottom = border
    wanted = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, length in zip((2, 3), extents((top, left)), extents(wanted), strict=True):
        fits = sizes.less_equal(start + length, x.shape[axis])
        shaping.require(fits, "cannot crop {} elements from position {} of {}", length, start, x.shape[axis])
        x = shaping.narrow(x, axis, start, length)
    return x


@onnx_op("ConstantFill")
def constant_fill(
    x: Value | None = None,
    *,
    dtype: int = 1,
    extra_shape: Sequence[int] = (),
    input_as_shape: bool = False,
    shape: Sequence[int] = (),
    value: float = 0.0,
) -> Value:
    leading = extents(shape) if x is None else extents(x) if input_as_shape else x.shape
    return shaping.full((*leading, *extents(extra_shape)), value, dtype_of(dtype))


@onnx_op("MeanVarianceNormalization", before=9)
@widened
def mean_variance_normalization(x: Value, *, across_channels: bool = False, normalize_variance: bool = True) -> Value:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    return (
        normalization.mean_variance_normalization(x, axes=axes) if normalize_variance else x - functions.mean(x, axes)
    )
