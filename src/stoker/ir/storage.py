"""Storage is apart from type: how a constant's elements lie in an engine file, and sub-byte ones in memory too."""

from __future__ import annotations

import weakref

import ml_dtypes
import numpy as np

from stoker.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, UINT32, Array, DType, dtype_named
from stoker.ir.graph import Value

LEAST_COMPRESSED = 1 << 12
"""Elements. A smaller constant takes less room than the code that would widen it."""

_SUB_BYTE_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
SUB_BYTE = {dtype_named(name): bits for name, bits in _SUB_BYTE_BITS.items()}
"""The types that are packed, with their bits. The first element of a byte is in its lowest bits, as in ONNX."""

_FIRST_LOOK = 64
_stored_dtypes: weakref.WeakKeyDictionary[Value, DType] = weakref.WeakKeyDictionary()


def bits_of(dtype: DType) -> int:
    return SUB_BYTE.get(dtype, 8 * dtype.itemsize)


def stored_bytes(dtype: DType, count: int) -> int:
    return -(-count * bits_of(dtype) // 8)


def fits_exactly(array: Array, half: DType) -> bool:
    """Whether a float32 array is finite, and loses nothing in that 16-bit type."""
    limits, bits = ml_dtypes.finfo(half), array.view(UINT32)
    dropped = (1 << np.finfo(FLOAT32).nmant - limits.nmant) - 1
    if any(int(np.bitwise_or.reduce(part, None)) & dropped for part in (bits.flat[:_FIRST_LOOK], bits)):
        return False
    if half == BFLOAT16:
        return bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())
    size = np.abs(array)
    subnormal = size[size < float(limits.smallest_normal)]
    return bool(size.max(initial=0) <= float(limits.max) and (subnormal.astype(half) == subnormal).all())


def stored_dtype(constant: Value) -> DType:
    """The narrowest type that a constant is kept in. It holds every element exactly."""
    array = constant.array
    if array is None or array.dtype != FLOAT32 or array.size < LEAST_COMPRESSED:
        return constant.dtype
    if constant not in _stored_dtypes:
        _stored_dtypes[constant] = next((half for half in (BFLOAT16, FLOAT16) if fits_exactly(array, half)), FLOAT32)
    return _stored_dtypes[constant]


def rounded_constant(constant: Value, array: Array, half: DType) -> Value:
    """The float32 constant with another array, which is known to fit that 16-bit type."""
    rounded = Value(constant.type, array=array, names=list(constant.names))
    _stored_dtypes[rounded] = half
    return rounded


def _shifts(dtype: DType) -> tuple[range, np.uint8]:
    return range(0, 8, SUB_BYTE[dtype]), np.uint8((1 << SUB_BYTE[dtype]) - 1)


def pack(array: Array) -> Array:
    """The elements in row-major order, flat. Sub-byte ones share bytes, and so the array is shorter."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype not in SUB_BYTE:
        return flat
    (shifts, mask), packed = _shifts(flat.dtype), np.zeros(stored_bytes(flat.dtype, flat.size), UINT8)
    for place, shift in enumerate(shifts):
        codes = flat.view(UINT8)[place :: len(shifts)]
        packed[: codes.size] |= (codes & mask) << np.uint8(shift)
    return packed.view(flat.dtype)


def unpack(data: Array, dtype: DType, count: int) -> Array:
    """The `count` elements whose bytes `pack` gave."""
    if dtype not in SUB_BYTE:
        return data.view(dtype)
    shifts, mask = _shifts(dtype)
    return np.stack([data >> np.uint8(shift) & mask for shift in shifts], 1).reshape(-1)[:count].view(dtype)
