"""The 8-, 6-, 4- and 2-bit types, which no kernel computes with: they go by way of tables and integer arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from stoker.ir import functions, shaping
from stoker.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8, Array, DType, dtype_named
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.primitives import Gather, Map
from stoker.ir.trace import constant, emit, retrace

NARROW_INTEGERS = frozenset(map(dtype_named, ("int4", "uint4", "int2", "uint2")))
FLOAT8 = dtype_named("float8_e4m3fn")
"""The one that tensor cores multiply."""
POWERS_OF_TWO = dtype_named("float8_e8m0fnu")
_EIGHT_BITS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
NARROW_FLOATS = frozenset(map(dtype_named, (*_EIGHT_BITS, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")))
NARROW = NARROW_INTEGERS | NARROW_FLOATS | {POWERS_OF_TWO}

_SAME_WIDTH = {FLOAT32: INT32, FLOAT64: INT64}
_NO_POWER = 255


def convert(x: Value, dtype: DType, *, saturate: bool = True, rounding: str = "up") -> Value:
    """`functions.cast` for every type.

    With `saturate`, what is too large for an 8-bit float becomes its largest value; narrower floats always saturate.
    `rounding` is "up", "down" or "nearest", and matters only for `POWERS_OF_TWO`.
    """
    if x.dtype == dtype:
        return x
    if x.dtype in NARROW:
        x = _decode(x)
    if dtype not in NARROW:
        return functions.cast(x, dtype)
    if dtype in NARROW_INTEGERS:
        code = _encode_integer(x, dtype)
    else:
        x = functions.cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
        code = _encode_power(x, saturate, rounding) if dtype == POWERS_OF_TWO else _encode_float(x, dtype, saturate)
    return functions.bitcast(functions.cast(code, UINT8), dtype)


def _limits(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return limits.min, limits.max


def _code_of(number: float, dtype: DType) -> int:
    return int(np.array(number, FLOAT32).astype(dtype).view(UINT8))


def _has_negative_zero(dtype: DType) -> bool:
    return _code_of(-0.0, dtype) != 0


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    layout = np.finfo(dtype)
    return functions.bitcast((exponent + (layout.maxexp - 1)) << layout.nmant, dtype)


@functools.cache
def _table(dtype: DType) -> Array:
    """The value of each byte. The types of under 8 bits ignore the bits above their own."""
    codes = np.arange(256) % 2 ** ml_dtypes.finfo(dtype).bits
    return np.asarray(codes.astype(UINT8).view(dtype), FLOAT32)


def _decode(x: Value) -> Value:
    """As int32 or float32, which hold every value."""
    code = functions.bitcast(x, UINT8)
    if x.dtype not in NARROW_INTEGERS:
        return shaping.gather(constant(_table(x.dtype)), functions.cast(code, INT64))
    low, high = _limits(x.dtype)
    low_bits = functions.cast(code, INT32) & (high - low)
    return (low_bits ^ -low) + low if low else low_bits


def decoded_from(value: Value) -> Value | None:
    """The narrow floats that `convert` made this value of, if it did."""
    if value.node is None or not isinstance(value.node.primitive, Gather) or len(value.node.inputs) != 2:
        return None
    table, source = value.node.inputs
    for step in (Map("cast", INT64), Map("bitcast", UINT8)):
        if source.node is None or source.node.primitive != step:
            return None
        source = source.node.inputs[0]
    return source if source.dtype in NARROW_FLOATS and table.array is _table(source.dtype) else None


def with_native_float8(graph: Graph) -> Graph:
    """For a target that rounds to `FLOAT8` in one instruction."""

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive != Map("bitcast", FLOAT8):
            return None
        # The sign's test leads to the float, and encoding that again shows whether this is its code.
        x = inputs[0]
        for _ in ("cast", "where", "lt", "bitcast"):
            x = x.node.inputs[0] if x.node and x.node.inputs else x
        if x.dtype != FLOAT32 or not _is_same(functions.cast(_encode_float(x, FLOAT8, True), UINT8), inputs[0]):
            return None
        return [functions.bitcast(emit(Map("to_float8", UINT8), x), FLOAT8)]

    return retrace(graph, visit) if any(node.primitive == Map("bitcast", FLOAT8) for node in graph.walk()) else graph


def _is_same(x: Value, y: Value) -> bool:
    if x.array is not None and y.array is not None:
        return x.dtype == y.dtype and np.array_equal(x.array, y.array)
    if x is y or x.node is None or y.node is None:
        return x is y
    return x.primitive == y.primitive and all(map(_is_same, x.node.inputs, y.node.inputs))


def _encode_integer(x: Value, dtype: DType) -> Value:
    """Integers wrap. ONNX leaves a float that is out of range undefined, and its reference asks ml_dtypes.

    That wraps in some releases and gives 0 in others, so this follows the one installed.
    """
    low, high = _limits(dtype)
    if x.dtype in FLOATS and int(np.array(high + 2, np.float32).astype(dtype)) == 0:
        x = functions.where((x >= low) & (x <= high), x, 0)
    return functions.cast(x, INT32) & (high - low)


def _encode_float(x: Value, dtype: DType, saturate: bool) -> Value:
    layout, source = ml_dtypes.finfo(dtype), np.finfo(x.dtype)
    largest, sign_bit = float(layout.max), 1 << (layout.bits - 1)
    saturate = saturate or layout.bits < 8
    size = functions.minimum(functions.absolute(x), largest if saturate else 2 * largest)
    exponent = (functions.bitcast(size, _SAME_WIDTH[x.dtype]) >> source.nmant) - (source.maxexp - 1)
    exponent = functions.clip(exponent, layout.minexp, layout.maxexp)
    # A significand that rounds up to the next binade carries into the exponent by itself.
    steps = functions.round_even(size * _power_of_two(layout.nmant - exponent, x.dtype))
    code = functions.cast(steps, exponent.dtype) + ((exponent - layout.minexp) << layout.nmant)
    if not saturate:
        code = functions.where(code > _code_of(largest, dtype), _code_of(math.inf, dtype), code)
    code = functions.where(functions.is_nan(x), _code_of(math.nan, dtype), code)
    is_negative = functions.bitcast(x, exponent.dtype) < 0
    if not _has_negative_zero(dtype):
        is_negative = is_negative & (code > 0)
    return functions.where(is_negative, code | sign_bit, code)


def _encode_power(x: Value, saturate: bool, rounding: str) -> Value:
    # The least power is subnormal in a float32, and normal in a double.
    size = functions.absolute(functions.cast(x, FLOAT64))
    fraction_bits = np.finfo(FLOAT64).nmant
    carry = {"up": 2**fraction_bits - 1, "nearest": 2 ** (fraction_bits - 1), "down": 0}[rounding]
    exponent = ((functions.bitcast(size, INT64) + carry) >> fraction_bits) - 1023
    code = functions.clip(exponent + 127, 0, _NO_POWER - 1 if saturate else _NO_POWER)
    return functions.where(size < math.inf, code, _NO_POWER)
