"""How a processor multiplies and accumulates each pair of element types.

Every kind works on words of four bytes. A word of the left operand is repeated across a register and meets one word of
the right operand in each lane, so the micro-kernel is the same for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from stoker.ir.dtypes import BFLOAT16, FLOAT32, HALVES, INT8, INT16, INT32, UINT8, Array, DType
from stoker.native import BF16, F32, I8, I16, I32, Function, Machine, Type, Value

WORD = 4
"""Bytes."""


@dataclass(frozen=True)
class Arithmetic:
    """`step(f, total, left, right)` adds, in each lane, the products of the elements of two words.

    `left` and `right` are the types that the operands must be brought to. Where the instruction wants the other
    signedness on the left, `left_shift` is added to that operand first, and the template takes it out of the sums.
    """

    name: str
    left: DType
    right: DType
    total: DType
    step: Callable[[Function, Value, Value, Value], Value]
    spare_registers: int = 0
    left_shift: int = 0
    cycles: float = 1
    """For estimates: what a step takes, against a fused multiply-add."""

    @property
    def group(self) -> int:
        """The elements in a word."""
        return WORD // self.left.itemsize

    @property
    def word(self) -> Type:
        """The type in which words are loaded and summed."""
        return F32 if self.total == FLOAT32 else I32


def in_order(f: Function, value: Value, *others: Value) -> Value:
    """`value`, through empty assembly that also uses `others` and that LLVM moves no load or other such piece across.

    Only for AVX2 and AVX-512, whose tiles fill every register, so that any rearrangement ends in spills.
    """
    if value.type.bytes < 32:
        return value
    operands, constraints = ", ".join(map(str, (value, *others))), "=v,0" + ",v" * len(others)
    return f.emit(value.type, f'call {value.type} asm sideeffect "", "{constraints},~{{memory}}"({operands})')


def _as(x: Value, element: Type) -> Value:
    return x.bitcast(element.vector(x.type.bytes // element.bytes))


def _multiply_floats(f: Function, total: Value, left: Value, right: Value) -> Value:
    return f.fma(left, right, total)


def _multiply_bfloat16(f: Function, total: Value, left: Value, right: Value) -> Value:
    name = f"llvm.x86.avx512bf16.dpbf16ps.{8 * total.type.bytes}"
    return f.call(name, total, _as(right, BF16), _as(left, BF16), returns=total.type)


def _multiply_bytes_vnni(f: Function, total: Value, left: Value, right: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{8 * total.type.bytes}"
    return f.call(name, total, _as(left, I8), _as(right, I8), returns=total.type)


def _multiply_bytes_neon(f: Function, total: Value, left: Value, right: Value) -> Value:
    return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, _as(right, I8), _as(left, I8), returns=total.type)


def _multiply_small_bytes(f: Function, total: Value, left: Value, right: Value) -> Value:
    shorts = I16.vector(2 * total.type.lanes)
    pairs = f.call("llvm.x86.avx2.pmadd.ub.sw", _as(left, I8), _as(right, I8), returns=shorts)
    return in_order(f, total + f.call("llvm.x86.avx2.pmadd.wd", pairs, f.constant(1, shorts), returns=total.type))


def _multiply_shorts(f: Function, total: Value, left: Value, right: Value) -> Value:
    # LLVM makes `pmaddwd` of this on x86, which unlike `pmaddubsw` cannot saturate, and `smull` with `addp` on Arm.
    products = _as(left, I16).cast(I32) * _as(right, I16).cast(I32)
    even, odd = (f.shuffle(products, products, range(first, products.type.lanes, 2)) for first in (0, 1))
    return in_order(f, total + (even + odd))


FLOATS = Arithmetic("f32", FLOAT32, FLOAT32, FLOAT32, _multiply_floats)
SHORTS = Arithmetic("i16", INT16, INT16, INT32, _multiply_shorts, spare_registers=1, cycles=1.25)


def widened(left: DType, right: DType) -> Arithmetic | None:
    """The arithmetic that every processor has for these types, if there is one."""
    if {left, right} <= {FLOAT32, *HALVES}:
        return FLOATS
    return SHORTS if {left, right} <= {INT8, UINT8} else None


def fastest(left: DType, right: DType, machine: Machine, *, may_shift: bool) -> Arithmetic | None:
    if left == right == BFLOAT16 and machine.has("avx512bf16"):
        return Arithmetic("bf16", BFLOAT16, BFLOAT16, FLOAT32, _multiply_bfloat16)
    if left in (INT8, UINT8) and right == INT8:
        has_vnni = machine.has("avx512vnni") or (machine.has("avxvnni") and machine.vector_bytes == 32)
        if has_vnni and (left == UINT8 or may_shift):
            return Arithmetic("vnni", UINT8, INT8, INT32, _multiply_bytes_vnni, left_shift=128 * (left == INT8))
        if machine.has("dotprod") and (left == INT8 or may_shift):
            return Arithmetic("sdot", INT8, INT8, INT32, _multiply_bytes_neon, left_shift=-128 * (left == UINT8))
    return widened(left, right)


def for_floats(operands: Iterable[DType], depth: int, machine: Machine) -> Arithmetic:
    """BF16's own arithmetic if every operand has that type and `depth` elements fill whole words, and else float32."""
    own = fastest(BFLOAT16, BFLOAT16, machine, may_shift=False)
    return own if own is not None and set(operands) == {BFLOAT16} and depth % own.group == 0 else FLOATS


def for_small_bytes(left: DType, weights: Array, axis: int, machine: Machine) -> Arithmetic | None:
    """AVX2's product of bytes, a quarter faster than that of shorts, if no input can make it saturate.

    It adds two neighbouring products along `axis` in 16 bits.
    """
    if weights.dtype != INT8 or not machine.has("avx2") or machine.vector_bytes != 32:
        return None
    terms = np.moveaxis(weights, axis, 0)
    pairs = terms[: len(terms) - 1 : 2].astype(INT16) + terms[1::2]
    if int(np.abs(pairs).max(initial=0)) * 255 > np.iinfo(INT16).max:
        return None
    return Arithmetic("i8", UINT8, INT8, INT32, _multiply_small_bytes, 2, left_shift=128 * (left == INT8), cycles=2)
