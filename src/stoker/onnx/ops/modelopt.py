"""The quantising nodes that NVIDIA's Model Optimizer and Transformer Engine write for TensorRT."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
from onnx import TensorProto

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT8, UINT8, DType, dtype_named
from stoker.ir.graph import Value
from stoker.ir.low_precision import FLOAT8, POWERS_OF_TWO, convert
from stoker.onnx.attributes import forwarded
from stoker.onnx.ops.numerics import reduce_away
from stoker.onnx.ops.quantization import dequantize_linear, quantize, quantize_linear
from stoker.onnx.registry import onnx_op, plugin
from stoker.onnx.tensors import dtype_of

_FLOAT4 = dtype_named("float4_e2m1fn")


def _as_codes(x: Value, dtype: DType) -> Value:
    """Exporters that lack an 8-bit float type declare its bytes as integers."""
    return functions.bitcast(x, dtype) if x.dtype in (INT8, UINT8) else x


def _blocking(x: Value, scale: Value, axis: int | None, block_size: int) -> tuple[int, int]:
    """TensorRT finds the blocks from the scale's shape, and without an axis takes the first."""
    if block_size or scale.rank < 2 or scale.count == 1:
        return axis or 0, block_size
    differing = [at for at, pair in enumerate(zip(x.shape, scale.shape, strict=True)) if pair[0] != pair[1]] or [0]
    block = x.shape[differing[0]] // scale.shape[differing[0]]
    if len(differing) > 1 or not isinstance(block, int):
        raise ModelError(f"scales of shape {list(scale.shape)} make no blocks along one axis of {list(x.shape)}")
    return differing[0], block


def _quantize(
    code: int,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    **ignored: object,
) -> Value:
    """These types are symmetric: TensorRT takes no zero point but 0."""
    axis, block_size = _blocking(x, scale, axis, block_size)
    return quantize_linear(x, scale, axis=axis, block_size=block_size, output_dtype=code)


plugin("TRT_FP8QuantizeLinear")(functools.partial(_quantize, TensorProto.FLOAT8E4M3FN))
plugin("TRT_INT4QuantizeLinear")(functools.partial(_quantize, TensorProto.INT4))
onnx_op("QuantizeLinear", domain="trt")(quantize_linear)
onnx_op("DequantizeLinear", domain="trt")(dequantize_linear)


@plugin("TRT_INT4DequantizeLinear")
@forwarded
def dequantize_symmetric(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    **ignored: object,
) -> Value:
    axis, block_size = _blocking(x, scale, axis, block_size)
    return dequantize_linear(x, scale, axis=axis, block_size=block_size)


@plugin("TRT_FP8DequantizeLinear")
def dequantize_fp8(x: Value, scale: Value, zero: Value | None = None, **attributes: Any) -> Value:
    return dequantize_symmetric(_as_codes(x, FLOAT8), scale, **attributes)


def _least_scales(x: Value, axis: int, block: int, dtype: DType) -> Value:
    """For each block, the scale that takes its greatest magnitude to that of the type."""
    count = sizes.ceil_div(x.shape[axis], block)
    missing = shaping.with_extent((0,) * x.rank, axis, count * block - x.shape[axis])
    padded = shaping.pad(functions.absolute(x), (0,) * x.rank, missing)
    peaks = reduce_away("max", shaping.reshape(padded, shaping.with_extent(x.shape, axis, count, block)), axis + 1)
    return peaks / float(ml_dtypes.finfo(dtype).max)


def _in_blocks(x: Value, scales: Value, axis: int, block: int, dtype: DType) -> Value:
    scales = functions.where(scales > 0, scales, 1)
    return quantize(x, shaping.remap_axis(scales, axis, x.shape[axis], lambda at: at // block), None, dtype)


@plugin("TRT_FP4DynamicQuantize")
def quantize_nvfp4(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    block_size: int = 16,
    scale_type: int = TensorProto.FLOAT8E4M3FN,
    **ignored: object,
) -> list[Value]:
    """NVFP4: each block has an 8-bit scale, and those share one in float32."""
    x, axis, scale = (
        functions.cast(x, FLOAT32),
        x.resolve_axis(axis),
        functions.cast(shaping.reshape(scale, ()), FLOAT32),
    )
    scales = quantize(_least_scales(x, axis, block_size, _FLOAT4), scale, None, dtype_of(scale_type))
    return [_in_blocks(x, convert(scales, FLOAT32) * scale, axis, block_size, _FLOAT4), scales]


@plugin("TRT_MXFP8DynamicQuantize")
def quantize_mxfp8(
    x: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = TensorProto.FLOAT8E4M3FN, **ignored: object
) -> list[Value]:
    """MXFP8: each block's scale is a power of two, rounded up."""
    x, axis, dtype = functions.cast(x, FLOAT32), x.resolve_axis(axis), dtype_of(output_dtype)
    scales = convert(_least_scales(x, axis, block_size, dtype), POWERS_OF_TWO, rounding="up")
    return [_in_blocks(x, convert(scales, FLOAT32), axis, block_size, dtype), scales]


@plugin("TRT_MXFP8DequantizeLinear")
def dequantize_mxfp8(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    block_size: int = 32,
    output_dtype: int = TensorProto.FLOAT,
    **ignored: object,
) -> Value:
    codes, scale = _as_codes(x, FLOAT8), _as_codes(scale, POWERS_OF_TWO)
    return dequantize_linear(codes, scale, axis=axis, block_size=block_size, output_dtype=output_dtype)
