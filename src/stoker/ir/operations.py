"""The scalar operations of `Map` and `Reduce`, each defined by its NumPy meaning. Every target renders just these.

Operands have one type, but for the condition of `where`. Integers wrap. No operation traps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stoker.ir.dtypes import ARITHMETIC, BOOL, FLOATS, INTEGERS, Array, DType, extremes, working_dtype


@dataclass(frozen=True)
class ScalarOperation:
    arity: int
    accepts: frozenset[DType]
    compute: Callable[..., Array]
    compares: bool = False
    costly: bool = False


def _divide(left: Array, right: Array) -> Array:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    return np.asarray(left / right if left.dtype in FLOATS else (left - np.fmod(left, right)) // right)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


_NUMBERS = INTEGERS | FLOATS
_BITS = INTEGERS | {BOOL}

OPERATIONS = {
    "neg": ScalarOperation(1, _NUMBERS, np.negative),
    "abs": ScalarOperation(1, _NUMBERS, np.abs),
    "not": ScalarOperation(1, _BITS, np.invert),
    "floor": ScalarOperation(1, FLOATS, np.floor),
    "ceil": ScalarOperation(1, FLOATS, np.ceil),
    "round": ScalarOperation(1, FLOATS, np.rint),  # Ties go to the even neighbour.
    "sqrt": ScalarOperation(1, FLOATS, np.sqrt, costly=True),
    "exp": ScalarOperation(1, FLOATS, np.exp, costly=True),
    "log": ScalarOperation(1, FLOATS, np.log, costly=True),
    "sin": ScalarOperation(1, FLOATS, np.sin, costly=True),
    "cos": ScalarOperation(1, FLOATS, np.cos, costly=True),
    "atan": ScalarOperation(1, FLOATS, np.arctan, costly=True),
    "tanh": ScalarOperation(1, FLOATS, np.tanh, costly=True),
    "erf": ScalarOperation(1, FLOATS, _erf, costly=True),
    "sigmoid": ScalarOperation(1, FLOATS, lambda x: 1 / (1 + np.exp(-x)), costly=True),
    "add": ScalarOperation(2, _NUMBERS, np.add),
    "sub": ScalarOperation(2, _NUMBERS, np.subtract),
    "mul": ScalarOperation(2, _NUMBERS, np.multiply),
    "div": ScalarOperation(2, _NUMBERS, _divide, costly=True),
    "rem": ScalarOperation(2, _NUMBERS, np.fmod, costly=True),  # With the dividend's sign; integers give 0 for 0.
    "pow": ScalarOperation(2, FLOATS, np.power, costly=True),
    "min": ScalarOperation(2, ARITHMETIC, np.minimum),  # Both `min` and `max` pass a NaN on.
    "max": ScalarOperation(2, ARITHMETIC, np.maximum),
    "and": ScalarOperation(2, _BITS, np.bitwise_and),
    "or": ScalarOperation(2, _BITS, np.bitwise_or),
    "xor": ScalarOperation(2, _BITS, np.bitwise_xor),
    "shl": ScalarOperation(2, INTEGERS, np.left_shift),  # A count beyond the width shifts every bit out.
    "shr": ScalarOperation(2, INTEGERS, np.right_shift),
    "eq": ScalarOperation(2, ARITHMETIC, np.equal, compares=True),
    "ne": ScalarOperation(2, ARITHMETIC, np.not_equal, compares=True),
    "lt": ScalarOperation(2, ARITHMETIC, np.less, compares=True),
    "le": ScalarOperation(2, ARITHMETIC, np.less_equal, compares=True),
}
"""Besides these there are `where`, `cast` and `bitcast`.

A cast to bool tests for non-zero. A float goes to an integer toward zero, by way of int64 unless the target is uint64;
out of that range it gives some value. A target that `has_float8` also renders `to_float8`, which no portable graph
holds: the bits of a float32's nearest E4M3, saturated.
"""

REDUCTIONS = ("add", "mul", "min", "max")


def identity_of(op: str, dtype: DType) -> int | float:
    """What a reduction of no elements gives."""
    if op in ("add", "mul"):
        return int(op == "mul")
    return extremes(dtype)[op == "min"]


def compute(op: str, dtype: DType, *operands: Array) -> Array:
    """Apply an operation whose result has the type `dtype`."""
    with np.errstate(all="ignore"):
        if op == "where":
            return np.where(*operands).astype(dtype, copy=False)
        if op == "bitcast":
            return operands[0].view(dtype)
        if op == "to_float8":
            largest = float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).max)
            return np.asarray(operands[0].clip(-largest, largest)).astype(ml_dtypes.float8_e4m3fn).view(dtype)
        widened = [x.astype(working_dtype(x.dtype), copy=False) for x in operands]
        if op != "cast":
            return np.asarray(OPERATIONS[op].compute(*widened)).astype(dtype, copy=False)
        (x,) = widened
        return (x.astype(np.int64) if x.dtype in FLOATS and dtype in INTEGERS and dtype.itemsize < 8 else x).astype(
            dtype
        )
