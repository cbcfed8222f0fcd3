"""The scalar operations of `ir.operations`, on scalars and vectors in their register types."""

from __future__ import annotations

from collections.abc import Callable

from stoker.ir import dtypes
from stoker.ir.dtypes import DType
from stoker.native import BOOL, Function, Machine, Type, Value
from stoker.native.operations import PLAIN_OPERATIONS, truncated
from stoker.native.sizes import divide_toward_zero
from stoker.targets.cpu import math
from stoker.targets.cpu.elements import from_memory, register_type, to_memory


def _remainder(f: Function, left: Value, right: Value) -> Value:
    return math.libm(f, "fmod", left, right) if left.type.is_float else divide_toward_zero(f, left, right)[1]


_RENDERERS: dict[str, Callable[..., Value]] = PLAIN_OPERATIONS | {
    "exp": math.exp,
    "log": math.log,
    "sin": math.sin,
    "cos": math.cos,
    "atan": lambda f, x: math.libm(f, "atan", x),
    "tanh": math.tanh,
    "erf": math.erf,
    "sigmoid": math.sigmoid,
    "rem": _remainder,
    "pow": math.power,
}


def apply(f: Function, op: str, *operands: Value) -> Value:
    """Any operation but the two casts. Scalars and vectors may be mixed."""
    return _RENDERERS[op](f, *operands)


def bitcast(f: Function, machine: Machine, x: Value, source: DType, target: DType) -> Value:
    stored = to_memory(f, machine, x, source)
    return from_memory(f, machine, stored if target in dtypes.HALVES else stored.bitcast(_bits_of(target)), target)


def _bits_of(dtype: DType) -> Type:
    return register_type(dtypes.UINT8 if dtype == dtypes.BOOL else dtype)


def cast(f: Function, machine: Machine, x: Value, target: DType) -> Value:
    of = register_type(target)
    if x.type.is_float and of.is_integer and of != BOOL:
        return truncated(f, x, of)
    if target in dtypes.HALVES:
        return from_memory(f, machine, to_memory(f, machine, x.cast(of), target), target)
    return x.cast(of)
