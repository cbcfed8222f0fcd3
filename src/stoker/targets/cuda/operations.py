"""How Triton spells each type, literal and scalar operation of `ir.operations`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from stoker.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT8,
    INTEGERS,
    UINT8,
    UINT64,
    DType,
)
from stoker.loops.buffers import Storage
from stoker.loops.nests import Store, parts_of
from stoker.loops.scalars import Apply, Literal, Scalar, apply, literal, lookups_in, walk
from stoker.targets.cuda.gpus import GpuModel

_ANY = {
    "abs": "tl.abs({0})",
    "not": "~{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "where": "tl.where({0}, {1}, {2})",
}
_BOOLEAN = _ANY | {"min": "{0} & {1}", "max": "{0} | {1}", "lt": "~{0} & {1}", "le": "~{0} | {1}"}
_INTEGER = _ANY | {
    "neg": "-{0}",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "div": "integer_divide({0}, {1})",
    "rem": "integer_remainder({0}, {1})",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
}
_DOUBLE = _ANY | {
    **{op: f"libdevice.{op}({{0}})" for op in ("floor", "ceil", "exp", "log", "sin", "cos", "atan", "tanh", "erf")},
    "neg": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero.
    "round": "libdevice.rint({0})",
    "sqrt": "libdevice.sqrt({0})",
    "sigmoid": "1.0 / (1.0 + libdevice.exp(-{0}))",
    "div": "{0} / {1}",
    "rem": "libdevice.fmod({0}, {1})",
    "pow": "libdevice.pow({0}, {1})",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}
# In single precision, Triton's plain division, root and exponential are approximations.
_SINGLE = _DOUBLE | {
    "to_float8": "{0}.to(tl.float8e4nv).to(tl.uint8, bitcast=True)",
    "sqrt": "tl.sqrt_rn({0})",
    "div": "tl.div_rn({0}, {1})",
    "sigmoid": "tl.div_rn(1.0, 1.0 + libdevice.exp(-{0}))",
}
_APPROXIMATE = _SINGLE | {
    "sqrt": "tl.sqrt({0})",
    "div": "{0} / {1}",
    "exp": "tl.exp({0})",
    "sigmoid": "tl.sigmoid({0})",
}
_APPROXIMATE_WITH_TANH = _APPROXIMATE | {"tanh": "fast_tanh({0})", "erf": "fast_erf({0})"}

_SMALL_INTEGERS = 1 << 16
_STEPS = frozenset({"floor", "ceil", "round", "rem", "bitcast"})


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def signature_type(dtype: DType) -> str:
    """The type of an element in memory."""
    if dtype in FLOATS:
        return "bf16" if dtype == BFLOAT16 else f"fp{8 * dtype.itemsize}"
    return f"{'i' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}"


def spell_literal(number: Literal) -> str:
    value, dtype = number.value, number.dtype
    # Triton has no spelling for these, or would drop the sign.
    if dtype in HALVES or (dtype in FLOATS and (not math.isfinite(value) or (value == 0 and any(number.bits)))):
        bits = int.from_bytes(number.bits, "little")
        return f"tl.full((), {bits:#x}, tl.uint{8 * dtype.itemsize}).to({type_name(dtype)}, bitcast=True)"
    return f"tl.full((), {value!r}, {type_name(dtype)})"


def spell_operation(op: str, dtype: DType, approximate_on: GpuModel | None = None) -> str:
    """A format string for an operation on operands of this type. Given a GPU, it may be as rough as FP16 is."""
    if dtype == FLOAT32 and approximate_on:
        return (_APPROXIMATE_WITH_TANH if approximate_on.has_fast_tanh else _APPROXIMATE)[op]
    if dtype in FLOATS:
        return (_DOUBLE if dtype == FLOAT64 else _SINGLE)[op]
    return (_BOOLEAN if dtype == BOOL else _INTEGER)[op]


def spell_cast(scalar: Apply) -> str:
    """A format string for a `cast` or a `bitcast`."""
    (operand,) = scalar.arguments
    source, target = operand.dtype, scalar.dtype
    if scalar.op == "bitcast" and BOOL not in (source, target):
        return f"{{0}}.to({type_name(target)}, bitcast=True)"
    if (source.itemsize, target) == (1, FLOAT32) and source in INTEGERS:
        return "byte_as_float({0})"
    text = "{0}"
    if source in HALVES or (target in HALVES and source != FLOAT32 and (source, target) != (FLOAT64, FLOAT16)):
        text += ".to(tl.float32)"
    if target == BOOL:
        return f"{text} != 0"
    if source in FLOATS and target in INTEGERS and target != UINT64:
        text += ".to(tl.int32)" if max(map(abs, _range_of(operand))) < 2**31 else ".to(tl.int64)"
    return f"{text}.to({type_name(target)})"


def silu_argument(product: Apply) -> Scalar | None:
    """The `x` of a float32 `x * sigmoid(x)`."""
    for x, gate in (product.arguments, product.arguments[::-1]):
        if isinstance(gate, Apply) and (gate.op, gate.dtype, gate.arguments) == ("sigmoid", FLOAT32, (x,)):
            return x
    return None


def _factors(x: Scalar) -> list[Scalar]:
    return list(x.arguments) if isinstance(x, Apply) and x.op == "mul" else [x]


def _is_times(product: Sequence[Scalar], x: Scalar, factor: float) -> bool:
    others = [each for each in product if each is not x]
    is_scaled = len(product) == 2 and len(others) == 1
    return is_scaled and isinstance(others[0], Literal) and math.isclose(others[0].value, factor, rel_tol=1e-6)


def gelu_argument(product: Apply) -> Scalar | None:
    """The `x` of a float32 `x * 0.5 * (1 + erf(x * 0.5**0.5))`, in whichever order it is multiplied."""
    for pair, third in (product.arguments, product.arguments[::-1]) if product.dtype == FLOAT32 else ():
        factors = [*_factors(pair), third]
        for total in (each for each in factors if isinstance(each, Apply) and each.op == "add"):
            for erf, one in (total.arguments, total.arguments[::-1]):
                if isinstance(erf, Apply) and erf.op == "erf" and one is literal(1, FLOAT32):
                    inner, outer = _factors(erf.arguments[0]), [each for each in factors if each is not total]
                    for x in inner:
                        if _is_times(inner, x, 0.5**0.5) and _is_times(outer, x, 0.5):
                            return x
    return None


def may_cancel(total: Apply) -> bool:
    """Whether it adds or subtracts two float32 products. An FMA would round only one, so equal ones would leave a rest.

    Products of narrower numbers are left to the FMA: they are exact, or are about to be rounded far more.
    """
    if total.op not in ("add", "sub") or not all(isinstance(x, Apply) and x.op == "mul" for x in total.arguments):
        return False
    factors = (factor for product in total.arguments for factor in product.operands)
    return total.dtype == FLOAT32 and not any(isinstance(x, Apply) and x.op == "cast" for x in factors)


def _range_of(x: Scalar) -> tuple[float, float]:
    """Bounds that clamping gives a float."""
    if isinstance(x, Literal) and not np.isnan(x.value):
        return x.value, x.value
    if isinstance(x, Apply) and x.op in ("min", "max"):
        lows, highs = zip(*map(_range_of, x.arguments), strict=True)
        return (min(lows), min(highs)) if x.op == "min" else (max(lows), max(highs))
    if isinstance(x, Apply) and x.op in ("floor", "ceil", "round"):
        low, high = _range_of(x.arguments[0])
        return low - 1, high + 1
    return -math.inf, math.inf


def quantization_of(scalar: Scalar) -> tuple[Scalar, int] | None:
    """If the scalar rounds, shifts and clamps a float32 into a byte: a clamped `x`, and what is added to `round(x)`."""
    if not (isinstance(scalar, Apply) and scalar.op == "cast" and scalar.dtype in (INT8, UINT8)):
        return None
    (operand,) = scalar.arguments
    is_bounded = operand.dtype == FLOAT32 and max(map(abs, _range_of(operand))) < _SMALL_INTEGERS
    return _unrounded(operand) if is_bounded else None


def unclamped(x: Scalar, shift: int, dtype: DType) -> Scalar | None:
    """A quantisation's `x` without the clamps that saturating does too; None if the byte would wrap instead."""
    low, high = np.iinfo(dtype).min - shift, np.iinfo(dtype).max - shift
    if not low <= _range_of(x)[0] <= _range_of(x)[1] <= high:
        return None
    while isinstance(x, Apply) and isinstance(bound := x.arguments[-1], Literal):
        if not ((x.op == "min" and bound.value >= high) or (x.op == "max" and bound.value <= low)):
            break
        x = x.arguments[0]
    return x


def _unrounded(x: Scalar) -> tuple[Scalar, int] | None:
    if not isinstance(x, Apply):
        return None
    if x.op == "round":
        return x.arguments[0], 0
    first, last = x.arguments[0], x.arguments[-1]
    is_whole = isinstance(last, Literal) and abs(last.value) < _SMALL_INTEGERS and last.value % 1 == 0
    if x.op not in ("add", "min", "max") or not (
        isinstance(last, Literal) and is_whole and (found := _unrounded(first))
    ):
        return None
    inner, shift = found
    if x.op == "add":
        return inner, shift + int(last.value)
    return apply(x.op, inner, literal(last.value - shift, x.dtype)), shift


def approximable_parts(stores: Sequence[Store], operands: Sequence[Scalar] = ()) -> frozenset[Scalar]:
    """The scalars that end only as 16-bit floats inside the model, and meet no step that would magnify an error."""
    parts = [*parts_of(stores), *walk(operands)]
    exact = [value for value in (*(item.value for item in stores), *operands) if value.dtype not in HALVES]
    # Near a zero of GELU the error is small beside the tensor, but not beside the element, as a user would judge it.
    exact += [item.value for item in stores if item.buffer.storage is Storage.OUTPUT]
    exact += [lookup.scalar for item in stores for lookup in lookups_in([item.offset, item.mask])]
    for part in parts:
        exact += [lookup.scalar for lookup in lookups_in(part.sizes)]
        if part.dtype not in FLOATS or (isinstance(part, Apply) and part.op in _STEPS):
            exact.append(part)
    return frozenset(parts).difference(walk(exact))
