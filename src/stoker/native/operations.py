"""The scalar operations of `ir.operations` that every processor does alike: those that need no mathematical library."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from stoker.native.function import Function
from stoker.native.sizes import divide_toward_zero
from stoker.native.types import I32, I64, U32, Type
from stoker.native.values import Value


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda f, *operands: function(*operands)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda f, *operands: f.intrinsic(name, *operands)


def _absolute(f: Function, x: Value) -> Value:
    return f.intrinsic("fabs", x) if x.type.is_float else f.select(x < 0, -x, x)


def _divide(f: Function, left: Value, right: Value) -> Value:
    return left / right if left.type.is_float else divide_toward_zero(f, left, right)[0]


def _extreme(pick: Callable[[Function, Value, Value], Value], f: Function, left: Value, right: Value) -> Value:
    # `pick` passes on a NaN of its second operand by itself, so a clamp to a constant is one instruction.
    if right.known is not None:
        left, right = right, left
    picked = pick(f, left, right)
    never_nan = not left.type.is_float or (left.known is not None and left.known == left.known)
    return picked if never_nan else f.select(left != left, left, picked)


def _shift(shift: Callable[[Value, Value | int], Value], f: Function, x: Value, count: Value) -> Value:
    bits = x.type.bits
    emptied = x >> bits - 1 if shift is operator.rshift and x.type.is_signed else 0
    return f.select(count.cast(Type("unsigned", bits)) < bits, shift(x, count & bits - 1), emptied)


PLAIN_OPERATIONS: dict[str, Callable[..., Value]] = {
    "neg": _plain(operator.neg),
    "abs": _absolute,
    "not": _plain(operator.invert),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round": _intrinsic("rint"),
    "sqrt": _intrinsic("sqrt"),
    "add": _plain(operator.add),
    "sub": _plain(operator.sub),
    "mul": _plain(operator.mul),
    "div": _divide,
    "min": partial(_extreme, Function.minimum),
    "max": partial(_extreme, Function.maximum),
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "xor": _plain(operator.xor),
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "eq": _plain(operator.eq),
    "ne": _plain(operator.ne),
    "lt": _plain(operator.lt),
    "le": _plain(operator.le),
    "where": Function.select,
}


def truncated(f: Function, x: Value, of: Type) -> Value:
    """A float as an integer. Out of range, `freeze` makes it some fixed value, which poisons nothing."""
    wide = x.cast(of if of.bits == 64 else I64 if of == U32 else I32)
    return f.emit(wide.type, f"freeze {wide}").cast(of)
