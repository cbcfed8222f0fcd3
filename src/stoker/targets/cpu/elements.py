"""How each element type lies in memory and in registers.

In registers a bool is one bit and the 16-bit floats are float32. Their conversions use integer arithmetic where the
processor has no instruction, since LLVM would call its support library there.
"""

from __future__ import annotations

from stoker.ir import dtypes
from stoker.ir.dtypes import DType
from stoker.native import BF16, BOOL, F16, F32, U8, U16, U32, Function, Machine, Type, Value

_HALF_INFINITY, _HALF_NAN, _HALF_SMALLEST_NORMAL = 0x7C00, 0x7E00, 0x0400
_HALF_REBIAS = (127 - 15) << 10


def register_type(dtype: DType) -> Type:
    working = dtypes.working_dtype(dtype)
    if working == dtypes.BOOL:
        return BOOL
    if working in dtypes.FLOATS:
        return Type("float", 8 * working.itemsize)
    return Type("signed" if working in dtypes.SIGNED else "unsigned", 8 * working.itemsize)


def memory_type(dtype: DType) -> Type:
    return U16 if dtype in dtypes.HALVES else U8 if dtype == dtypes.BOOL else register_type(dtype)


def from_memory(f: Function, machine: Machine, stored: Value, dtype: DType) -> Value:
    """Takes a value of `memory_type` to `register_type`."""
    if dtype == dtypes.BFLOAT16:
        return (stored.cast(U32) << 16).bitcast(F32)
    if dtype == dtypes.FLOAT16:
        return stored.bitcast(F16).cast(F32) if _converts_halves(machine) else _widen_half(f, stored.cast(U32))
    return stored.cast(register_type(dtype))


def to_memory(f: Function, machine: Machine, x: Value, dtype: DType) -> Value:
    """Takes a value of `register_type` to `memory_type`, rounding to nearest with ties to even."""
    if dtype == dtypes.BFLOAT16:
        return f.select(x == x, _drop_bits(x.bitcast(U32), 16), 0x7FC0).cast(U16)
    if dtype == dtypes.FLOAT16:
        return x.cast(F16).bitcast(U16) if _converts_halves(machine) else _round_to_half(f, x).cast(U16)
    return x.cast(memory_type(dtype))


def sums_to_memory(f: Function, machine: Machine, x: Value, dtype: DType) -> Value:
    """`to_memory`, with BF16's own instruction if there is one. It takes denormals for zero, as BF16's products do."""
    if dtype != dtypes.BFLOAT16 or not machine.has("avx512bf16") or x.type.lanes % 16:
        return to_memory(f, machine, x, dtype)
    return f.emit(BF16.vector(x.type.lanes), f"fptrunc {x} to {BF16.vector(x.type.lanes)}").bitcast(U16)


def rounded_to_memory(f: Function, machine: Machine, x: Value, dtype: DType) -> Value:
    """`to_memory` for a value that the type holds exactly."""
    return (x.bitcast(U32) >> 16).cast(U16) if dtype == dtypes.BFLOAT16 else to_memory(f, machine, x, dtype)


def _converts_halves(machine: Machine) -> bool:
    return machine.architecture == "aarch64" or machine.has("f16c")


def _widen_half(f: Function, code: Value) -> Value:
    size = code & 0x7FFF
    normal = (size + f.select(size < _HALF_INFINITY, f.value(_HALF_REBIAS, U32), 2 * _HALF_REBIAS)) << 13
    denormal = (size.cast(F32) * 2.0**-24).bitcast(U32)
    return (f.select(size < _HALF_SMALLEST_NORMAL, denormal, normal) | code >> 15 << 31).bitcast(F32)


def _round_to_half(f: Function, x: Value) -> Value:
    size = f.intrinsic("fabs", x)
    # The last place of a float32 near one half is float16's smallest step, so the addition does the rounding.
    denormal = (size + 0.5).bitcast(U32) - 0x3F000000
    normal = f.minimum(_drop_bits(size.bitcast(U32), 13) - _HALF_REBIAS, _HALF_INFINITY)
    code = f.select(x == x, f.select(size < 2.0**-14, denormal, normal), _HALF_NAN)
    return code | x.bitcast(U32) >> 31 << 15


def _drop_bits(bits: Value, count: int) -> Value:
    """Shifts right, rounding to nearest with ties to even."""
    return (bits + (bits >> count & 1) + ((1 << count - 1) - 1)) >> count
