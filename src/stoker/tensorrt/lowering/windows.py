"""Layers that slide a window over their input, and those that resample it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.runtime.tensorrt import (
    Dims,
    InterpolationMode,
    LayerType,
    PaddingMode,
    PoolingType,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    Weights,
)

from ..emitter import Emitter, Operand
from ..records import NetworkError
from .registry import lowers

ROUNDING = {
    ResizeRoundMode.HALF_UP: "round_prefer_ceil",
    ResizeRoundMode.HALF_DOWN: "round_prefer_floor",
    ResizeRoundMode.FLOOR: "floor",
    ResizeRoundMode.CEIL: "ceil",
}
_GRID_PADDING = {SampleMode.FILL: "zeros", SampleMode.CLAMP: "border", SampleMode.REFLECT: "reflection"}


@dataclass(frozen=True)
class _Placement:
    """Where the windows lie: the settings that convolution and pooling share."""

    stride_nd: Dims
    pre_padding: Dims
    post_padding: Dims
    padding_mode: PaddingMode

    @property
    def rounds_up(self) -> bool:
        return self.padding_mode in (PaddingMode.EXPLICIT_ROUND_UP, PaddingMode.CAFFE_ROUND_UP)

    def attributes(self, window: Dims) -> dict[str, Any]:
        attributes: dict[str, Any] = {"kernel_shape": list(window), "strides": list(self.stride_nd)}
        if self.padding_mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            return attributes | {"auto_pad": self.padding_mode.name}
        return attributes | {"pads": [*self.pre_padding, *self.post_padding]}


def _over_leading_axes(emit: Emitter, x: Operand, spatial: int, apply: Callable[[str], str]) -> str:
    """ONNX has one axis before the channels. TensorRT takes any number of them, and none with an implicit batch."""
    leading = x.rank - spatial - 1
    if leading < 0:
        raise NetworkError(f"it needs an input of at least {spatial + 1} axes, but '{x}' has {x.rank}")
    if leading == 1:
        return apply(x)
    if leading == 0:
        return emit.op("Squeeze", apply(emit.unsqueeze(x, [0])), emit.constant([0]))
    merged = emit.op("Concat", emit.constant([-1]), emit.op("Shape", x, start=leading), axis=0)
    result = apply(emit.op("Reshape", x, merged))
    shape = emit.op("Concat", emit.op("Shape", x, end=leading), emit.op("Shape", result, start=1), axis=0)
    return emit.op("Reshape", result, shape)


def _convolve(
    emit: Emitter,
    x: Operand,
    kernel_input: Operand | None = None,
    bias_input: Operand | None = None,
    *,
    transposed: bool,
    kernel_size_nd: Dims,
    dilation_nd: Dims,
    num_output_maps: int,
    num_groups: int,
    kernel: Weights,
    bias: Weights,
    **settings: Any,
) -> str:
    placement = _Placement(**settings)
    attributes = placement.attributes(kernel_size_nd)
    channels = x.shape[-len(kernel_size_nd) - 1] if x.rank > len(kernel_size_nd) else None
    if num_groups < 1 or num_output_maps % num_groups or (channels or 0) % num_groups:
        raise NetworkError(f"{num_groups} groups do not divide {channels} input and {num_output_maps} output channels")
    if transposed:
        leading = [channels or -1, num_output_maps // num_groups]
        if attributes.pop("auto_pad", None):
            # Where a kernel is shorter than its stride, ONNX's SAME pads the result, and TensorRT's does not.
            geometry = zip(kernel_size_nd, dilation_nd, placement.stride_nd, strict=True)
            excess = [max(1 + dilation * (size - 1) - stride, 0) for size, dilation, stride in geometry]
            less, more = [each // 2 for each in excess], [each - each // 2 for each in excess]
            attributes["pads"] = less + more if placement.padding_mode is PaddingMode.SAME_UPPER else more + less
    else:
        if placement.padding_mode in (PaddingMode.CAFFE_ROUND_DOWN, PaddingMode.CAFFE_ROUND_UP):
            attributes["pads"] = [*placement.pre_padding] * 2
        leading = [num_output_maps, channels // num_groups if channels else -1]
        if placement.rounds_up:
            # ceil(n / stride) == floor((n + stride - 1) / stride)
            for axis, stride in enumerate(placement.stride_nd):
                attributes["pads"][len(kernel_size_nd) + axis] += stride - 1
    filters = kernel_input or emit.weights("kernel", kernel, [*leading, *kernel_size_nd], x.dtype)
    offsets = bias_input or (emit.weights("bias", bias, [num_output_maps], x.dtype) if bias.size else None)
    op_type = "ConvTranspose" if transposed else "Conv"
    attributes.update(group=num_groups, dilations=list(dilation_nd))
    return _over_leading_axes(
        emit, x, len(kernel_size_nd), lambda x: emit.op(op_type, x, filters, offsets, **attributes)
    )


lowers(LayerType.CONVOLUTION)(partial(_convolve, transposed=False))
lowers(LayerType.DECONVOLUTION)(partial(_convolve, transposed=True))


@lowers(LayerType.POOLING)
def pooling(
    emit: Emitter,
    x: Operand,
    *,
    type: PoolingType,
    window_size_nd: Dims,
    blend_factor: float,
    average_count_excludes_padding: bool,
    **settings: Any,
) -> str:
    placement = _Placement(**settings)
    attributes = placement.attributes(window_size_nd) | {"ceil_mode": int(placement.rounds_up)}

    def pooled(images: str) -> str:
        if type is PoolingType.MAX:
            return emit.op("MaxPool", images, **attributes)
        average = emit.op(
            "AveragePool", images, count_include_pad=int(not average_count_excludes_padding), **attributes
        )
        if type is PoolingType.AVERAGE:
            return average
        largest = emit.op("Mul", emit.op("MaxPool", images, **attributes), emit.constant(1 - blend_factor, x.dtype))
        return emit.op("Add", largest, emit.op("Mul", average, emit.constant(blend_factor, x.dtype)))

    return _over_leading_axes(emit, x, len(window_size_nd), pooled)


@lowers(LayerType.LRN)
def local_response(emit: Emitter, x: Operand, *, window_size: int, alpha: float, beta: float, k: float) -> str:
    return _over_leading_axes(emit, x, 2, partial(emit.op, "LRN", size=window_size, alpha=alpha, beta=beta, bias=k))


@lowers(LayerType.RESIZE)
def resize(
    emit: Emitter,
    x: Operand,
    shape_input: Operand | None = None,
    *,
    shape: Dims,
    scales: list[float],
    resize_mode: InterpolationMode,
    coordinate_transformation: ResizeCoordinateTransformation,
    nearest_rounding: ResizeRoundMode,
    selector_for_single_pixel: ResizeSelector,
    exclude_outside: bool,
    cubic_coeff: float,
    first_axis: int = 0,
) -> str:
    target: tuple[str | None, ...]
    if shape_input is not None or len(shape):
        sizes = emit.integers(shape_input, list(shape))
        target = None, emit.op("Concat", emit.op("Shape", x, end=first_axis), sizes, axis=0) if first_axis else sizes
    else:
        factors = [1.0] * first_axis + scales if scales else [1.0] * x.rank
        target = (emit.constant(factors, np.float32),)
        if not all(factor.is_integer() for factor in factors):
            # TensorRT places samples by the ratio of the sizes, and ONNX by the scale before the size is rounded down.
            target = None, emit.op("Shape", emit.op("Resize", x, None, *target))
    transformation = coordinate_transformation.name.lower()
    if transformation == "half_pixel" and selector_for_single_pixel is ResizeSelector.UPPER:
        transformation = "pytorch_half_pixel"
    return emit.op(
        "Resize",
        x,
        None,
        *target,
        mode=resize_mode.name.lower(),
        coordinate_transformation_mode=transformation,
        nearest_mode=ROUNDING[nearest_rounding],
        exclude_outside=int(exclude_outside and resize_mode is InterpolationMode.CUBIC),
        cubic_coeff_a=cubic_coeff,
    )


@lowers(LayerType.GRID_SAMPLE)
def grid_sample(
    emit: Emitter,
    x: Operand,
    grid: Operand,
    *,
    interpolation_mode: InterpolationMode,
    align_corners: bool,
    sample_mode: SampleMode,
) -> str:
    if sample_mode not in _GRID_PADDING:
        raise NetworkError(f"sample_mode is {sample_mode.name}, but must be FILL, CLAMP or REFLECT")
    mode, padding = interpolation_mode.name.lower(), _GRID_PADDING[sample_mode]
    return emit.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(align_corners))
