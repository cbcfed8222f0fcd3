"""Transcendental functions on scalars and vectors.

For float32 they are written out inline, to within a few units in the last place. The coefficients are minimax fits
of the relative error over the stated ranges. Other widths and the rarer functions call libm for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps

from stoker.native import F32, F64, I32, I64, Function, Value

# Adding this rounds a float32 below 2^22 to an integer, which is left in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts. The first has few enough bits for its product with an exponent to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALLEST_NORMAL = 2.0**-126

# Lowest power first.
_EXP = (0.5, 0.16666543, 0.04166628, 0.008366602, 0.0013946481)  # (e^r - 1 - r) / r^2, |r| <= ln 2 / 2
_ROUGH_EXP2 = (1.0, 0.69328293, 0.24221098, 0.05500893)  # 2^r, |r| <= 1 / 2
_LOG = (  # (ln(1 + r) - r) / r^2, sqrt(1/2) <= 1 + r <= sqrt(2)
    *(-0.49999988, 0.33333308, -0.25001526, 0.20003028, -0.16611086),
    *(0.14163157, -0.1320908, 0.13007051, -0.078253716),
)
_SIN = (-0.16666655, 0.008332178, -0.00019517215)  # (sin r - r) / r^3 in r^2, |r| <= pi / 4
_COS = (1.0, -0.5, 0.041666623, -0.0013886762, 2.4390345e-05)  # cos r in r^2
# f(x) / x as a ratio of polynomials in x^2, up to where f rounds to 1.
_ERF_LIMIT = 3.92
_ERF_NUMERATOR = (1.1283791, 0.19040695, 0.052748792, 0.0037656396, 0.0002848835, 2.0500872e-06)
_ERF_DENOMINATOR = (1.0, 0.5020765, 0.11410932, 0.014969261, 0.0011625414, 3.8091755e-05)
_TANH_LIMIT = 9.0
_TANH_NUMERATOR = (1.0, 0.13381027, 0.0034955898, 2.060911e-05, 1.3354697e-08)
_TANH_DENOMINATOR = (1.0, 0.46714342, 0.02587699, 0.00032856376, 7.7765736e-07)

_Unary = Callable[[Function, Value], Value]


def libm(f: Function, name: str, *operands: Value) -> Value:
    """Applies libm's function to each lane. `name` is that of the float64 version."""
    values = f.alike(*operands)
    of = values[0].type
    symbol = f"{name}f" if of.bits == 32 else name
    if of.lanes == 1:
        return f.call(symbol, *values, returns=of)
    result = f.variable(0, of)
    with f.loop(0, of.lanes) as lane:
        answer = f.call(symbol, *(value.lane(lane) for value in values), returns=of.element)
        result.value = result.value.with_lane(lane, answer)
    return result.value


def _for_float32(inline: _Unary) -> _Unary:
    """Leaves float64 to libm's function of the same name."""

    @wraps(inline)
    def either(f: Function, x: Value) -> Value:
        return inline(f, x) if x.type.element == F32 else libm(f, inline.__name__, x)

    return either


def _polynomial(f: Function, x: Value, coefficients: Sequence[float]) -> Value:
    result = f.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = f.fma(result, x, coefficient)
    return result


def clamp(f: Function, x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    return f.minimum(high, f.maximum(low, x))


def _expm1_near_zero(f: Function, r: Value) -> Value:
    return f.fma(r * r, _polynomial(f, r, _EXP), r)


def _split_exponent(f: Function, x: Value) -> tuple[Value, Value]:
    """The integer n and the small p for which e^x = 2^n (1 + p)."""
    shifted = f.fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    remainder = f.fma(whole, -_LN2_LOW, f.fma(whole, -_LN2_HIGH, x))
    return shifted.bitcast(I32) - 0x4B400000, _expm1_near_zero(f, remainder)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bitcast(F32)


def _scale(f: Function, exponent: Value, fraction: Value) -> Value:
    """2^exponent (1 + fraction), in two steps so that it overflows and underflows as the true product would."""
    half = exponent >> 1
    first = _power_of_two(half)
    return f.fma(fraction, first, first) * _power_of_two(exponent - half)


@_for_float32
def exp(f: Function, x: Value) -> Value:
    # Masked-out logits land far below the range. Keeping them from underflowing avoids a slow path in the processor.
    vanishes = x < -104
    return f.select(vanishes, 0, _scale(f, *_split_exponent(f, f.minimum(89, f.select(vanishes, 0, x)))))


def exp_nonpositive(f: Function, x: Value) -> Value:
    """A cheaper `exp` for float32 that is at most zero, as in a softmax. Results below 2^-125 become zero."""
    exponent, fraction = _split_exponent(f, x)
    scale = _power_of_two(exponent)
    return f.select(x < -87, 0, f.fma(fraction, scale, scale))


def rough_exp_nonpositive(f: Function, x: Value) -> Value:
    """The same to within about 1e-4, for results that are rounded to 16 bits."""
    power = f.maximum(-127, x * (1 / math.log(2)))
    shifted = power + (_ROUNDER + 127)
    fraction = power - (shifted - (_ROUNDER + 127))
    return _polynomial(f, fraction, _ROUGH_EXP2) * (shifted.bitcast(I32) << 23).bitcast(F32)


def sigmoid(f: Function, x: Value) -> Value:
    if x.type.element != F32:
        small = exp(f, -f.intrinsic("fabs", x))
        return f.select(x < 0, small, 1) / (1 + small)
    # 1 / (1 + e^-x), with both sides scaled down so that the divisor stays finite while the quotient is not yet zero.
    exponent, fraction = _split_exponent(f, clamp(f, -x, -20, 104))
    return 2.0**-24 / f.fma(fraction + 1, _power_of_two(exponent - 24), 2.0**-24)


def _with_log_edges(f: Function, x: Value, logarithm: Value) -> Value:
    return f.select(
        x > 0, f.select(x == math.inf, x, logarithm), f.select(x == 0, f.value(-math.inf, x.type), math.nan)
    )


@_for_float32
def log(f: Function, x: Value) -> Value:
    denormal = x < _SMALLEST_NORMAL
    bits = f.select(denormal, x * 2.0**23, x).bitcast(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # Those are the bits of sqrt(1/2).
    r = (bits - (exponent << 23)).bitcast(F32) - 1
    whole = exponent.cast(F32) - f.select(denormal, 23.0, 0.0)
    small = f.fma(r * r, _polynomial(f, r, _LOG), whole * _LN2_LOW)
    return _with_log_edges(f, x, f.fma(whole, _LN2_HIGH, r + small))


def _odd_ratio(f: Function, x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """An odd function that rises to exactly 1 at `limit`."""
    size = f.intrinsic("fabs", x)
    square = size * size
    ratio = size * _polynomial(f, square, numerator) / _polynomial(f, square, denominator)
    return f.intrinsic("copysign", f.select(size >= limit, 1, f.minimum(1, ratio)), x)


@_for_float32
def erf(f: Function, x: Value) -> Value:
    return _odd_ratio(f, x, _ERF_LIMIT, _ERF_NUMERATOR, _ERF_DENOMINATOR)


@_for_float32
def tanh(f: Function, x: Value) -> Value:
    return _odd_ratio(f, x, _TANH_LIMIT, _TANH_NUMERATOR, _TANH_DENOMINATOR)


def _sine(f: Function, x: Value, quarter_turns: int, name: str) -> Value:
    """sin(x + quarter_turns pi / 2), which libm calls `name`."""
    wide = x.cast(F64)
    shifted = f.fma(wide, 2 / math.pi, 1.5 * 2**52)
    whole = shifted - 1.5 * 2**52
    # pi / 2 in two parts. The first has 33 bits, so its product with a whole number below 2^20 is exact.
    r = f.fma(whole, -6.077100506506192e-11, f.fma(whole, -1.5707963267341256, wide)).cast(F32)
    quadrant = shifted.bitcast(I64).cast(I32) + quarter_turns
    square = r * r
    sine = f.intrinsic("copysign", f.fma(r * square, _polynomial(f, square, _SIN), r), r)
    size = f.select(quadrant & 1 == 0, sine, _polynomial(f, square, _COS))
    result = f.variable(f.select(quadrant & 2 == 0, size, -size))
    far = f.intrinsic("fabs", x) > 2.0**20
    with f.when(f.reduce("or", far)):
        result.value = f.select(far, libm(f, name, x), result.value)
    return result.value


@_for_float32
def sin(f: Function, x: Value) -> Value:
    return _sine(f, x, 0, "sin")


@_for_float32
def cos(f: Function, x: Value) -> Value:
    return _sine(f, x, 1, "cos")


def power(f: Function, base: Value, exponent: Value) -> Value:
    """C's `pow`."""
    x, y = f.alike(base, exponent)
    if x.type.element != F32:
        return libm(f, "pow", x, y)
    size = f.intrinsic("fabs", x)
    # The logarithm's error is multiplied by up to 104, so it is taken in float64.
    product = clamp(f, y.cast(F64) * _wide_log2(f, size.cast(F64)), -152, 129)
    shifted = product + 1.5 * 2**52
    remainder = ((product - (shifted - 1.5 * 2**52)) * math.log(2)).cast(F32)
    result = _scale(f, shifted.bitcast(I64).cast(I32), _expm1_near_zero(f, remainder))

    whole = f.intrinsic("trunc", y) == y
    odd = whole & (f.intrinsic("trunc", y * 0.5) != y * 0.5)
    result = f.select(odd, f.intrinsic("copysign", result, x), result)
    result = f.select((x < 0) & (size != math.inf) & ~whole, math.nan, result)
    return f.select((y == 0) | (x == 1) | ((size == 1) & (f.intrinsic("fabs", y) == math.inf)), 1, result)


def _wide_log2(f: Function, x: Value) -> Value:
    """log2 of a float64 that is not denormal, to about 1e-11, from the series of the inverse hyperbolic tangent."""
    bits = x.bitcast(I64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # Those are the bits of sqrt(1/2).
    mantissa = (bits - (exponent << 52)).bitcast(F64)
    s = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(f, s * s, [2 / math.log(2) / odd for odd in range(1, 15, 2)])
    return _with_log_edges(f, x, f.fma(s, series, exponent.cast(I32).cast(F64)))
