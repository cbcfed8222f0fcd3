"""Conversions between element types."""

from __future__ import annotations

from stoker.errors import ModelError
from stoker.ir import functions
from stoker.ir.dtypes import BOOL, UINT8
from stoker.ir.graph import Value
from stoker.ir.low_precision import convert
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of


@onnx_op("Cast", since=6)
def cast(x: Value, *, to: int, saturate: bool = True, round_mode: str = "up") -> Value:
    return convert(x, dtype_of(to), saturate=saturate, rounding=round_mode)


@onnx_op("CastLike")
def cast_like(x: Value, example: Value, *, saturate: bool = True, round_mode: str = "up") -> Value:
    return convert(x, example.dtype, saturate=saturate, rounding=round_mode)


@onnx_op("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype.name} and {dtype.name} differ in width")
    if BOOL in (x.dtype, dtype):
        # A kernel holds a boolean as one bit, so it passes through the numbers 0 and 1.
        byte = functions.cast(x, UINT8) if x.dtype == BOOL else functions.bitcast(x, UINT8)
        return functions.cast(byte, BOOL) if dtype == BOOL else functions.bitcast(byte, dtype)
    return functions.bitcast(x, dtype)
