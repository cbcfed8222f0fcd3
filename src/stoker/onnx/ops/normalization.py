"""Softmax and the normalisations. Statistics are taken in at least single precision, whatever `stash_type` says."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.graph import Value
from stoker.onnx.ops.numerics import log_of_exponentials, per_channel, reduce_away, widen, widened
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of


def _softmax_axes(x: Value, axis: int, opset: int) -> Sequence[int]:
    # Before opset 13, every axis from `axis` onwards is normalised together.
    return range(x.resolve_axis(axis), x.rank) if opset < 13 else [axis]


@onnx_op("Softmax")
def softmax(x: Value, *, axis: int, opset: int) -> Value:
    return functions.softmax(x, _softmax_axes(x, axis, opset))


@onnx_op("LogSoftmax")
@widened
def log_softmax(x: Value, *, axis: int, opset: int) -> Value:
    axes = _softmax_axes(x, axis, opset)
    shifted = x - functions.reduce("max", x, axes)
    return shifted - log_of_exponentials(shifted, axes)


@onnx_op("Hardmax")
def hardmax(x: Value, *, axis: int, opset: int) -> Value:
    axis = x.resolve_axis(axis)
    rows = shaping.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:]))) if opset < 13 else x
    is_first_peak = functions.equal(shaping.iota(rows.shape, axis), functions.arg_extreme("max", rows, axis))
    return shaping.reshape(functions.cast(is_first_peak, x.dtype), x.shape)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance."""
    wide = widen(x)
    mean = functions.mean(wide, axes)
    centred = wide - mean
    return mean, functions.mean(centred * centred, axes)


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The tensor with mean 0 and variance 1, its mean, and the inverse of its deviation; all widened."""
    mean, variance = _moments(x, axes)
    inverse_deviation = 1 / functions.sqrt(variance + epsilon)
    return (widen(x) - mean) * inverse_deviation, mean, inverse_deviation


@onnx_op("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: bool = False,
    spatial: bool = True,
) -> list[Value]:
    # Without `spatial` the parameters have more axes, which is all that changes.
    wide = widen(x)
    running = []
    if training_mode:
        others = [axis for axis in range(x.rank) if axis != 1]
        seen = [shaping.squeeze(moment, *others) for moment in _moments(x, others)]
        running = [
            functions.cast(functions.cast(old, new.dtype) * momentum + new * (1 - momentum), old.dtype)
            for old, new in zip((mean, variance), seen, strict=True)
        ]
        mean, variance = seen
    scale, bias, mean, variance = (per_channel(part, wide) for part in (scale, bias, mean, variance))
    factor = scale / functions.sqrt(variance + epsilon)
    return [functions.cast((wide - mean) * factor + bias, x.dtype), *running]


@onnx_op("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value, Value]:
    # The defaults serve opsets before 17, into which onnxruntime's optimiser writes this operator.
    y, mean, inverse_deviation = _standardized(x, range(x.resolve_axis(axis), x.rank), epsilon)
    y = y * functions.cast(scale, y.dtype)
    y = y if bias is None else y + functions.cast(bias, y.dtype)
    stash = dtype_of(stash_type)
    return functions.cast(y, x.dtype), functions.cast(mean, stash), functions.cast(inverse_deviation, stash)


@onnx_op("RMSNormalization")
def rms_normalization(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    wide = widen(x)
    mean_square = functions.mean(wide * wide, range(x.resolve_axis(axis), x.rank))
    y = wide * (1 / functions.sqrt(mean_square + epsilon))
    return functions.cast(y * functions.cast(scale, y.dtype), scale.dtype)


@onnx_op("InstanceNormalization")
@widened
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return _standardized(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@onnx_op("GroupNormalization")
@widened
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, opset: int, stash_type: int = 1
) -> Value:
    grouped = shaping.reshape(x, shaping.with_extent(x.shape, 1, num_groups, x.shape[1] // num_groups))
    y = _standardized(grouped, range(2, grouped.rank), epsilon)[0]
    # Before opset 21 there is one scale and bias for each group, and since then for each channel.
    y = y if opset < 21 else shaping.reshape(y, x.shape)
    return shaping.reshape(y * per_channel(scale, y) + per_channel(bias, y), x.shape)


@onnx_op("MeanVarianceNormalization", since=9)
@widened
def mean_variance_normalization(x: Value, *, axes: Sequence[int], epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(x, axes or range(x.rank))
    return (x - mean) / (functions.sqrt(variance) + epsilon)


@onnx_op("LpNormalization")
@widened
def lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    if p not in (1, 2):
        raise ModelError(f"its p is {p}, and must be 1 or 2")
    total = functions.reduce("add", functions.absolute(x) if p == 1 else x * x, [axis])
    norm = total if p == 1 else functions.sqrt(total)
    return functions.where(functions.equal(norm, 0), 0, x / norm)


@onnx_op("LRN")
@widened
def local_response_normalization(x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    squares = shaping.move_axis(x * x, 1, -1)
    near = functions.windows(squares, [size], strides=[1], dilations=[1], before=[(size - 1) // 2], after=[size // 2])
    energy = shaping.move_axis(reduce_away("add", near, -1), -1, 1)
    return x * functions.power(energy * (alpha / size) + bias, -beta)
