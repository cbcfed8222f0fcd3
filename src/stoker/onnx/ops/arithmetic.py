"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, INTEGERS, SIGNED, UNSIGNED
from stoker.ir.folding import known_sizes
from stoker.ir.graph import Value
from stoker.ir.low_precision import NARROW, convert
from stoker.onnx.ops.numerics import widen, widened
from stoker.onnx.registry import onnx_op

_PRIMITIVES = {
    **{name: name.lower() for name in ("Abs", "Neg", "Not", "Add", "Sub", "Mul", "And", "Or", "Xor")},
    **{name: name.lower() for name in ("Sqrt", "Exp", "Sin", "Cos", "Atan", "Tanh", "Sigmoid")},
    **{f"Bitwise{name}": name.lower() for name in ("Not", "And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _fold(op: str, *operands: Value) -> Value:
    return functools.reduce(functools.partial(functions.apply, op), operands)


def _round(op: str, x: Value) -> Value:
    return x if x.dtype in INTEGERS else functions.apply(op, x)


for _name, _op in _PRIMITIVES.items():
    onnx_op(_name)(functools.partial(functions.apply, _op))
for _name, _op in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    onnx_op(_name)(functools.partial(_fold, _op))
for _name in ("Floor", "Ceil", "Round"):
    onnx_op(_name)(functools.partial(_round, _name.lower()))


@onnx_op("Mean")
def mean(*operands: Value) -> Value:
    return functions.cast(_fold("add", *map(widen, operands)) / len(operands), operands[0].dtype)


def _checked_divisor(x: Value) -> Value:
    message = "it divides an integer by zero"
    if x.dtype not in INTEGERS:
        return x
    if (known := known_sizes(x)) is None:
        return functions.ensure(x, functions.not_equal(x, 0), message)
    # Sizes are checked on the host, so that their quotient stays there.
    for size in known.flat:
        shaping.require(1 - sizes.equal(size, 0), message)
    return x


@onnx_op("Div")
def divide(a: Value, b: Value) -> Value:
    return a / _checked_divisor(b)


@onnx_op("Mod")
def modulo(a: Value, b: Value, *, fmod: bool) -> Value:
    remainder = functions.apply("rem", a, _checked_divisor(b))
    if fmod or a.dtype in UNSIGNED:
        return remainder
    is_zero = functions.equal(remainder, 0)
    floored = functions.where(~is_zero & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)
    if a.dtype in INTEGERS:
        return floored
    return functions.where(is_zero, functions.where(b < 0, functions.as_value(-0.0, a.dtype), 0), floored)


@onnx_op("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


def _integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. An exponent of more than six bits overflows, unless the base is 0, 1 or -1."""
    exponent = functions.cast(exponent, INT64)
    bits = functions.where((exponent < 0) | (exponent > 63), (exponent & 1) + 62, exponent)
    result, square = functions.as_value(1, base.dtype), base
    for bit in range(6):
        result = functions.where(functions.not_equal(bits & (1 << bit), 0), result * square, result)
        square = square * square
    return functions.where((exponent < 0) & functions.not_equal(functions.absolute(base), 1), 0, result)


@onnx_op("Pow")
def power(base: Value, exponent: Value) -> Value:
    fixed = functions.scalar_constant(exponent) if exponent.count == 1 and exponent.rank <= base.rank else None
    if fixed in (1, 2, 3):
        return _fold("mul", *[base] * int(fixed))
    if base.dtype in INTEGERS and exponent.dtype in INTEGERS:
        return _integer_power(base, exponent)
    wide = widen(base)
    result = functions.cast(functions.power(wide, functions.cast(exponent, wide.dtype)), base.dtype)
    if base.dtype in FLOATS:
        return result
    # A power that is a rounding error short of a whole number would be truncated to the one below.
    return functions.where(functions.equal(functions.floor(exponent), exponent), _integer_power(base, exponent), result)


@onnx_op("Sign")
def sign(x: Value) -> Value:
    if x.dtype in UNSIGNED:
        return functions.minimum(x, 1)
    return functions.where(x > 0, 1, functions.where(x < 0, -1, x))


@onnx_op("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"its direction '{direction}' is neither LEFT nor RIGHT")
    if count.dtype in SIGNED:
        count = functions.where(count < 0, 8 * x.dtype.itemsize, count)
    return x << count if direction == "LEFT" else x >> count


@onnx_op("Greater")
def greater(a: Value, b: Value) -> Value:
    return a > b


@onnx_op("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return a >= b


def _decoded(x: Value) -> Value:
    return convert(x, FLOAT32) if x.dtype in NARROW else x


@onnx_op("IsNaN")
def is_nan(x: Value) -> Value:
    return functions.is_nan(_decoded(x))


@onnx_op("IsInf")
def is_inf(x: Value, *, detect_negative: bool, detect_positive: bool) -> Value:
    found = shaping.full(x.shape, False, BOOL)
    for is_wanted, infinity in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        if is_wanted:
            found = found | functions.equal(_decoded(x), infinity)
    return found


@onnx_op("Where")
def where(condition: Value, then: Value, otherwise: Value) -> Value:
    return functions.where(condition, then, otherwise)


@onnx_op("Erf")
def erf(x: Value) -> Value:
    return functions.erf(x) if x.dtype in FLOATS else widened(functions.erf)(x)
