"""The scalar operations of `ir.operations` for a thread, on scalars and on runs of neighbouring elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from stoker.ir import dtypes
from stoker.ir.dtypes import DType
from stoker.native import BOOL, F16, F32, I32, U8, U16, U32, Type, Value
from stoker.native.operations import PLAIN_OPERATIONS, truncated
from stoker.native.sizes import divide_toward_zero
from stoker.targets.cuda.simt.thread import Thread, lanes_of

LOG2_E = math.log2(math.e)
_ERF_EXPONENT = -0.0029442269, 0.029590276, -0.14866588, -0.91850927, -1.627889
"""As in `device.math.close_erf`."""
_ROUNDER, _ROUNDER_BITS = 12582912.0, 0x4B400000
"""From 2**23 on, a float32's last bit counts ones. So an addition converts, faster than the instruction for it."""


def type_of(dtype: DType) -> Type:
    """In a register. Before Ampere no instruction knows a bfloat16, so that is just its bits."""
    if dtype in (dtypes.BOOL, dtypes.BFLOAT16):
        return BOOL if dtype == dtypes.BOOL else U16
    kind = "float" if dtype in dtypes.FLOATS else "signed" if dtype in dtypes.SIGNED else "unsigned"
    return Type(kind, 8 * dtype.itemsize)  # type: ignore[arg-type]


def stored_type(dtype: DType) -> Type:
    return U8 if dtype == dtypes.BOOL else type_of(dtype)


def _libdevice(f: Thread, name: str, *operands: Value) -> Value:
    values = f.alike(*operands)
    of = values[0].type.element
    symbol = f"__nv_{name}{'f' * (of == F32)}"
    return f.joined([f.call(symbol, *each, returns=of) for each in zip(*map(lanes_of, values), strict=True)])


def _quick_erf(f: Thread, x: Value) -> Value:
    size = f.intrinsic("fabs", x)
    power = f.value(_ERF_EXPONENT[0], x.type)
    for coefficient in _ERF_EXPONENT[1:]:
        power = f.intrinsic("fma", power, size, coefficient)
    return f.intrinsic("copysign", 1.0 - f.approximate("ex2", power * size), x)


def _quick_sigmoid(f: Thread, x: Value) -> Value:
    return f.approximate("rcp", 1.0 + f.approximate("ex2", x * -LOG2_E))


_QUICK: dict[str, Callable[[Thread, Value], Value]] = {
    "exp": lambda f, x: f.approximate("ex2", x * LOG2_E),
    "erf": _quick_erf,
    "sigmoid": _quick_sigmoid,
    "sqrt": lambda f, x: f.approximate("sqrt", x),
}


def apply(f: Thread, op: str, *operands: Value, is_rough: bool = False) -> Value:
    """Any operation but the two casts. One that `is_rough` may err by a millionth or so."""
    x = operands[0]
    if is_rough and x.type.element == F32 and op in _QUICK:
        return _QUICK[op](f, x)
    if op == "rem":
        return _libdevice(f, "fmod", *operands) if x.type.is_float else divide_toward_zero(f, *f.alike(*operands))[1]
    if op == "sigmoid":
        return 1.0 / (1.0 + _libdevice(f, "exp", -x))
    return PLAIN_OPERATIONS[op](f, *operands) if op in PLAIN_OPERATIONS else _libdevice(f, op, *operands)


def cast(f: Thread, x: Value, source: DType, target: DType) -> Value:
    of = type_of(target)
    if source in dtypes.HALVES:
        x = x.cast(F32) if source == dtypes.FLOAT16 else (x.cast(U32) << 16).bitcast(F32)
    if target == dtypes.BFLOAT16:
        wide = x.cast(F32)
        bits = wide.bitcast(U32)
        return f.select(wide == wide, bits + (bits >> 16 & 1) + 0x7FFF >> 16, 0x7FC0).cast(U16)
    if x.type.is_float and of.is_integer and of != BOOL:
        return truncated(f, x, of)
    if x.type.bits == 8 and of == F32:
        return (x.cast(I32) + _ROUNDER_BITS).bitcast(F32) - _ROUNDER
    return (x.cast(F32) if of == F16 and x.type.is_integer else x).cast(of)


def nearest_small_integer(x: Value) -> Value:
    """For a float32 below 2**22 in size. Ties go to the even one."""
    return (x + _ROUNDER).bitcast(I32) - _ROUNDER_BITS
