"""Layers that convert to and from the narrow types, by a scale for the tensor, for each channel or for each block."""

import ml_dtypes
import numpy as np

from stoker.runtime.tensorrt import DataType, LayerType
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype

from ..emitter import Emitter, Operand
from ..records import NetworkError
from .registry import lowers


def _parameters(
    emit: Emitter, x: Operand, scale: Operand, zero_point: Operand | None, axis: int, stored: np.dtype[np.generic]
) -> tuple[list[str], dict[str, int]]:
    """The scale and the zero point as ONNX takes them, and the attributes that say what they apply to."""
    steps = scale if scale.dtype.itemsize > 1 else emit.cast(scale, np.float32)
    is_single = all(size == 1 for size in scale.shape)
    differing = [each for each in range(x.rank) if scale.rank == x.rank > 1 and scale.shape[each] != x.shape[each]]
    if len(differing) == 1 and not is_single:
        length, blocks = x.shape[differing[0]], scale.shape[differing[0]]
        if not length or not blocks or length % blocks:
            raise NetworkError(f"its scale '{scale}' must divide axis {differing[0]} of '{x}' into fixed, whole blocks")
        zeros = emit.op("Expand", emit.constant(0, stored), emit.op("Shape", scale))
        attributes = {"axis": differing[0], "block_size": length // blocks}
        return [steps, emit.cast(zero_point, stored) if zero_point else zeros], attributes
    shape = [] if is_single else [-1]  # TensorRT also takes them in broadcast form.
    flat = emit.reshape(steps, shape) if scale.rank != len(shape) else steps
    if zero_point is not None:
        return [flat, emit.reshape(emit.cast(zero_point, stored), shape)], {"axis": axis}
    if None in scale.shape:
        raise NetworkError(f"its scale '{scale}' must have a fixed shape")
    return [flat, emit.constant(np.zeros([size or 0 for size in scale.shape]).reshape(shape), stored)], {"axis": axis}


@lowers(LayerType.QUANTIZE)
def quantize(
    emit: Emitter, x: Operand, scale: Operand, zero_point: Operand | None = None, *, axis: int, to_type: DataType
) -> str:
    parameters, attributes = _parameters(emit, x, scale, zero_point, axis, to_numpy_dtype(to_type))
    wide = scale.dtype if scale.dtype.itemsize > 1 else np.float32
    return emit.op("QuantizeLinear", emit.cast(x, wide), *parameters, **attributes)


@lowers(LayerType.DEQUANTIZE)
def dequantize(
    emit: Emitter, x: Operand, scale: Operand, zero_point: Operand | None = None, *, axis: int, to_type: DataType
) -> str:
    parameters, attributes = _parameters(emit, x, scale, zero_point, axis, x.dtype)
    result, wanted = emit.op("DequantizeLinear", x, *parameters, **attributes), to_numpy_dtype(to_type)
    return result if wanted == scale.dtype else emit.cast(result, wanted)


@lowers(LayerType.DYNAMIC_QUANTIZE)
def dynamic_quantize(
    emit: Emitter,
    x: Operand,
    scales_scale: Operand | None = None,
    *,
    axis: int,
    block_size: int,
    to_type: DataType,
    scale_type: DataType,
) -> list[str]:
    """Each block's scale takes its largest magnitude to the type's, and is itself stored in steps of `scales_scale`."""
    length = x.shape[axis] if -x.rank <= axis < x.rank else None
    if not length or block_size < 1 or length % block_size or to_type not in (DataType.FP8, DataType.FP4):
        raise NetworkError(f"it must give FP8 or FP4, and axis {axis} of '{x}' must be fixed blocks of {block_size}")
    axis, stored = axis % x.rank, to_numpy_dtype(to_type)
    split = emit.constant([length // block_size, block_size])
    shape = emit.op("Concat", emit.op("Shape", x, end=axis), split, emit.op("Shape", x, start=axis + 1), axis=0)
    blocks = emit.op("Reshape", emit.cast(x, np.float32), shape)
    peaks = emit.op("ReduceMax", emit.op("Abs", blocks), emit.constant([axis + 1]), keepdims=0)
    largest = float(ml_dtypes.finfo(stored).max)
    unit = emit.cast(scales_scale, np.float32) if scales_scale else emit.constant(1, np.float32)
    exact = emit.op("Div", emit.op("Div", peaks, emit.constant(largest, np.float32)), unit)
    scales = emit.cast(exact, to_numpy_dtype(scale_type))
    steps = emit.unsqueeze(emit.op("Mul", emit.cast(scales, np.float32), unit), [axis + 1])
    is_zero = emit.op("Equal", steps, emit.constant(0, np.float32))
    values = emit.op("Where", is_zero, steps, emit.op("Div", blocks, steps))
    return [emit.cast(emit.op("Reshape", values, emit.op("Shape", x)), stored), scales]
