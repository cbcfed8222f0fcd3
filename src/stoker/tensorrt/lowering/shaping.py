"""Layers that make tensors, or rearrange them without looking at their values."""

import numpy as np

from stoker.runtime.tensorrt import DataType, Dims, FillOperation, LayerType, SampleMode, Weights
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype

from ..emitter import Emitter, Operand
from ..records import NetworkError
from .elementwise import promoted
from .registry import lowers

BEFORE_THE_START = np.iinfo(np.int64).min


@lowers(LayerType.CONSTANT)
def constant(emit: Emitter, *, shape: Dims, weights: Weights) -> str:
    return emit.weights("constant", weights, list(shape))


@lowers(LayerType.SHAPE)
def shape_of(emit: Emitter, x: Operand, *, first_axis: int = 0, to_type: DataType = DataType.INT64) -> str:
    sizes = emit.op("Shape", x, start=first_axis)
    return sizes if to_type is DataType.INT64 else emit.cast(sizes, to_numpy_dtype(to_type))


@lowers(LayerType.FILL)
def fill(
    emit: Emitter,
    shape_input: Operand | None = None,
    alpha_input: Operand | None = None,
    beta_input: Operand | None = None,
    *,
    shape: Dims,
    operation: FillOperation,
    alpha: float,
    beta: float,
    to_type: DataType | None,
) -> str:
    dtype = to_numpy_dtype(to_type) if to_type else alpha_input.dtype if alpha_input else np.dtype(np.float32)
    sizes = emit.integers(shape_input, list(shape))
    first = emit.cast(alpha_input, dtype) if alpha_input else emit.constant(alpha, dtype)
    second = emit.cast(beta_input, dtype) if beta_input else emit.constant(beta, dtype)
    if operation is FillOperation.LINSPACE:
        rank = _length(shape_input) if shape_input else len(shape)
        for axis in range(rank):
            step = emit.pick(second, axis) if beta_input and beta_input.rank else second
            ramp = emit.op("Mul", emit.cast(emit.count_to(emit.pick(sizes, axis)), dtype), step)
            first = emit.op("Add", first, emit.along(ramp, axis, rank))
        return first
    uniform = operation is FillOperation.RANDOM_UNIFORM
    noise = emit.op("RandomUniformLike" if uniform else "RandomNormalLike", emit.op("ConstantOfShape", sizes))
    spread = emit.op("Sub", second, first) if uniform else second
    return emit.op("Add", emit.op("Mul", emit.cast(noise, dtype), spread), first)


def _length(vector: Operand) -> int:
    if vector.rank != 1 or vector.shape[0] is None:
        raise NetworkError(f"'{vector}' gives a shape, so it must be a vector of fixed length")
    return vector.shape[0]


@lowers(LayerType.SHUFFLE)
def shuffle(
    emit: Emitter,
    x: Operand,
    shape_input: Operand | None = None,
    *,
    first_transpose: Dims,
    reshape_dims: Dims | None,
    second_transpose: Dims,
    zero_is_placeholder: bool,
) -> str:
    result, rank = _transposed(emit, x, x.rank, first_transpose), x.rank
    if shape_input is not None or reshape_dims is not None:
        sizes = list(reshape_dims or ())
        result = emit.op("Reshape", result, emit.integers(shape_input, sizes), allowzero=int(not zero_is_placeholder))
        rank = _length(shape_input) if shape_input else len(sizes)
    return _transposed(emit, result, rank, second_transpose)


def _transposed(emit: Emitter, x: str, rank: int, permutation: Dims) -> str:
    order = [*permutation[:rank], *range(len(permutation), rank)]
    if sorted(order) != list(range(rank)):
        raise NetworkError(f"{permutation} is not an order of {rank} axes")
    return x if order == sorted(order) else emit.op("Transpose", x, perm=order)


@lowers(LayerType.SQUEEZE)
def squeeze(emit: Emitter, x: Operand, axes: Operand) -> str:
    return emit.op("Squeeze", x, emit.cast(axes, np.int64))


@lowers(LayerType.UNSQUEEZE)
def unsqueeze(emit: Emitter, x: Operand, axes: Operand) -> str:
    return emit.op("Unsqueeze", x, emit.cast(axes, np.int64))


@lowers(LayerType.CONCATENATION)
def concatenation(emit: Emitter, *parts: Operand, axis: int) -> str:
    return emit.op("Concat", *promoted(emit, *parts), axis=axis)


@lowers(LayerType.PADDING)
def padding(emit: Emitter, x: Operand, *, pre_padding_nd: Dims, post_padding_nd: Dims) -> str:
    untouched = [0] * (x.rank - len(pre_padding_nd))
    return emit.op("Pad", x, emit.constant([*untouched, *pre_padding_nd, *untouched, *post_padding_nd]))


@lowers(LayerType.SLICE)
def strided_slice(
    emit: Emitter,
    x: Operand,
    start_input: Operand | None = None,
    size_input: Operand | None = None,
    stride_input: Operand | None = None,
    fill_value: Operand | None = None,
    axes_input: Operand | None = None,
    *,
    start: Dims,
    shape: Dims,
    stride: Dims,
    mode: SampleMode,
    axes: Dims,
) -> str:
    if axes_input is not None and axes_input.constant is None:
        raise NetworkError(f"its axes '{axes_input}' must be a constant")
    listed = list(axes) if axes_input is None or axes_input.constant is None else axes_input.constant.tolist()
    chosen = [axis + x.rank if axis < 0 else axis for axis in listed] or list(range(x.rank))
    vectors = []
    for role, tensor, setting in (
        ("start", start_input, start),
        ("shape", size_input, shape),
        ("stride", stride_input, stride),
    ):
        if (_length(tensor) if tensor else len(setting)) != len(chosen):
            raise NetworkError(f"its {role} must have one entry for each of the {len(chosen)} sliced axes of '{x}'")
        vectors.append(emit.integers(tensor, list(setting)))
    starts, sizes, strides = vectors
    is_static = not (start_input or size_input or stride_input)
    if mode is SampleMode.STRICT_BOUNDS and is_static:
        ends = [_checked_end(x, *entry) for entry in zip(chosen, start, shape, stride, strict=True)]
        if 0 not in stride:
            return emit.op("Slice", x, starts, emit.constant(ends), emit.constant(chosen), strides)
    # A stride of 0, which is how converters broadcast, is beyond ONNX's Slice. So is reading outside the tensor.
    result: str = x
    for position, axis in enumerate(chosen):
        steps = emit.op("Mul", emit.count_to(emit.pick(sizes, position)), emit.pick(strides, position))
        indices = emit.op("Add", steps, emit.pick(starts, position))
        inside = _brought_inside(emit, indices, emit.size(x, axis), mode)
        result = emit.op("Gather", result, inside, axis=axis)
        if mode is SampleMode.FILL:
            filler = emit.cast(fill_value, x.dtype) if fill_value else emit.constant(0, x.dtype)
            result = emit.op("Where", emit.along(emit.op("Equal", indices, inside), axis, x.rank), result, filler)
    return result


def _checked_end(x: Operand, axis: int, start: int, size: int, stride: int) -> int:
    last, extent = start + (size - 1) * stride, x.shape[axis]
    if size < 0 or (size and (min(start, last) < 0 or (extent is not None and max(start, last) >= extent))):
        raise NetworkError(f"it reads {start} to {last} on axis {axis} of '{x}', which has size {extent}")
    end = start + size * stride
    return end if end >= 0 else BEFORE_THE_START


def _brought_inside(emit: Emitter, indices: str, extent: str, mode: SampleMode) -> str:
    if mode is SampleMode.STRICT_BOUNDS:
        return indices
    if mode is SampleMode.WRAP:
        return emit.op("Mod", indices, extent)
    last = emit.op("Sub", extent, emit.constant(1))
    if mode is SampleMode.REFLECT:
        period = emit.op("Max", emit.op("Add", last, last), emit.constant(1))
        phase = emit.op("Mod", indices, period)
        return emit.op("Min", phase, emit.op("Sub", period, phase))
    return emit.op("Min", emit.op("Max", indices, emit.constant(0)), last)
