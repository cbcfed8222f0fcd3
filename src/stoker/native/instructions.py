"""Straight-line instructions beyond the operators: arithmetic, vectors, memory, atomics and calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from stoker.native.types import BOOL, I8, I32, I64, PTR, VOID, Type
from stoker.native.values import Block, Emitter, Global, Operand, Value

Ordering = Literal["monotonic", "acquire", "release", "seq_cst"]


@dataclass
class Variable:
    """A mutable local: read and assign `value`. The optimiser keeps it in a register unless `address` escapes."""

    instructions: Instructions
    type: Type
    address: Value

    @property
    def value(self) -> Value:
        return self.instructions.load(self.type, self.address)

    @value.setter
    def value(self, operand: Operand) -> None:
        self.instructions.store(self.instructions.value(operand, self.type), self.address)


class Instructions(Emitter):
    """The part of a `Function` that has no control flow."""

    def __init__(self, declarations: dict[str, str]) -> None:
        super().__init__()
        self._declarations = declarations
        self._entry: list[str | list[str]] = []

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Writes straight-line instructions at the function's start, so that their values are usable everywhere."""
        body = self._lines, self._blocks, self._computed
        self._lines, self._blocks, self._computed = self._entry, [Block()], {}
        yield
        self._lines, self._blocks, self._computed = body

    # Calls

    def call(self, callee: str | Global | Value, *arguments: Operand, returns: Type = VOID, fixed: int = 0) -> Value:
        """Calls a pointer, or a symbol by name: this module's, another object's, libc's or an LLVM intrinsic.

        Python integers are passed as I64. For a variadic callee, `fixed` is the number of its named parameters.
        """
        values = [self.value(argument) for argument in arguments]
        types = [value.type.text for value in values]
        signature = ", ".join([*types[:fixed], "..."] if fixed else types)
        if isinstance(callee, str):
            callee = Global(callee)
            self._declarations.setdefault(callee.name, f"declare {returns} {callee.text}({signature})")
        return self.emit(returns, f"call {returns} ({signature}) {callee.text}({', '.join(map(str, values))})")

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """An LLVM intrinsic whose operands and result share one type, such as "sqrt", "floor" or "copysign"."""
        values = self.alike(*operands)
        of = values[0].type
        if (name := f"llvm.{name}.{of.suffix}") not in self._declarations:
            self._declarations[name] = f"declare {of} @{name}({', '.join([of.text] * len(values))})"
        listed = ", ".join([f"{of.text} {value.text}" for value in values])
        return self.compute(of, f"call {of.text} @{name}({listed})", *values)

    # Arithmetic

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        first, second = self.alike(if_true, if_false)
        lanes = max(condition.type.lanes, first.type.lanes)
        if condition.known is not None:
            return (first if condition.known else second).splat(lanes)
        first, second = first.splat(lanes), second.splat(lanes)
        return self.compute(first.type, f"select {condition}, {first}, {second}", condition, first, second)

    def quotient(self, dividend: Value, divisor: Value) -> Value:
        """As `//`, for operands that cannot trap wherever they are computed, so that it may move out of loops."""
        left, right = self.alike(dividend, divisor)
        if right.known is not None:
            return left // right
        return self.compute(left.type, f"{'s' if left.type.is_signed else 'u'}div {left}, {right.text}", left, right)

    def fma(self, first: Operand, second: Operand, addend: Operand) -> Value:
        """first * second + addend, rounded once where the processor can."""
        return self.intrinsic("fmuladd", first, second, addend)

    def minimum(self, first: Operand, second: Operand) -> Value:
        """The smaller, or `second` if either is NaN, which is one instruction on x86."""
        left, right = self.alike(first, second)
        return self.select(left < right, left, right)

    def maximum(self, first: Operand, second: Operand) -> Value:
        """The larger, or `second` if either is NaN."""
        left, right = self.alike(first, second)
        return self.select(left > right, left, right)

    # Vectors

    def vector(self, numbers: Sequence[float], element: Type) -> Value:
        """A constant with one number for each lane."""
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        lanes = ", ".join([f"{element.text} {self.constant(number, element).text}" for number in numbers])
        return Value(self, element.vector(len(numbers)), f"<{lanes}>")

    def lane_numbers(self, of: Type) -> Value:
        """The constant 0, 1, 2 and so on."""
        return self.vector(range(of.lanes), of.element)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Picks `lanes` out of `first` followed by `second`."""
        if len(lanes) == 1:
            return (first, second)[lanes[0] // first.type.lanes].lane(lanes[0] % first.type.lanes)
        picks = ", ".join([f"i32 {lane}" for lane in lanes])
        text = f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{picks}>"
        return self.compute(first.type.vector(len(lanes)), text, first, second)

    def reduce(self, operation: Literal["add", "multiply", "minimum", "maximum", "and", "or"], vector: Value) -> Value:
        """Combines a power of two of lanes, by halves: the order is the same on every processor."""
        if vector.type.lanes > 1 and vector.type.bits == 1 and operation in ("and", "or"):
            bits = vector.bitcast(Type("unsigned", vector.type.lanes))
            return bits != 0 if operation == "or" else bits == -1
        while (half := vector.type.lanes // 2) > 0:
            low, high = (self.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
            match operation:
                case "add":
                    vector = low + high
                case "multiply":
                    vector = low * high
                case "minimum":
                    vector = self.minimum(low, high)
                case "maximum":
                    vector = self.maximum(low, high)
                case "and":
                    vector = low & high
                case "or":
                    vector = low | high
        return vector

    # Memory

    def stack(self, element: Type, count: int = 1, *, align: int = 0) -> Value:
        """The address of `count` uninitialised elements, which last until the function returns."""
        name = self._fresh("%s")
        self._entry.append(f"{name} = alloca {element}, i32 {count}" + (f", align {align}" if align else ""))
        return Value(self, PTR, name)

    def variable(self, initial: Operand, of: Type | None = None) -> Variable:
        """A mutable local, which is set to `initial` each time control passes here."""
        value = self.value(initial, of)
        variable = Variable(self, value.type, self.stack(value.type))
        variable.value = value
        return variable

    def load(self, of: Type, address: Operand, *, mask: Value | None = None) -> Value:
        """Reads memory that is aligned to one element; a vector of addresses gathers.

        Lanes outside `mask` are not touched, and read as zero.
        """
        pointer, align = self.value(address), of.element.bytes
        if pointer.type.lanes == 1 and (mask is None or mask.known):
            return self.emit(of, f"load {of.text}, ptr {pointer.text}, align {align}")
        if of.lanes == 1:
            assert mask is not None
            return self.load(of, self.select(mask, pointer, self.variable(0, of).address))
        name = f"llvm.masked.{'gather' if pointer.type.lanes > 1 else 'load'}.{of.suffix}.{pointer.type.suffix}"
        return self.call(name, pointer, *self._align_and_mask(of, mask), self.constant(0, of), returns=of)

    def store(self, operand: Operand, address: Operand, *, mask: Value | None = None) -> None:
        """Writes the lanes inside `mask`; a vector of addresses scatters, from the first lane to the last."""
        value, pointer = self.value(operand), self.value(address)
        of = value.type
        if pointer.type.lanes == 1 and (mask is None or mask.known):
            self.emit(VOID, f"store {of.text} {value.text}, ptr {pointer.text}, align {of.element.bytes}")
        elif of.lanes == 1:
            assert mask is not None
            self.store(value, self.select(mask, pointer, self.stack(of)))
        else:
            name = f"llvm.masked.{'scatter' if pointer.type.lanes > 1 else 'store'}.{of.suffix}.{pointer.type.suffix}"
            self.call(name, value, pointer, *self._align_and_mask(of, mask))

    def _align_and_mask(self, of: Type, mask: Value | None) -> tuple[Value, Value]:
        return self.constant(of.element.bytes, I32), self.value(True if mask is None else mask, BOOL.vector(of.lanes))

    def copy(self, destination: Operand, source: Operand, size: Operand) -> None:
        """Copies `size` bytes between places that do not overlap."""
        self.call("llvm.memcpy.p0.p0.i64", destination, source, self.value(size, I64), False)

    def zero(self, destination: Operand, size: Operand) -> None:
        self.call("llvm.memset.p0.i64", destination, self.constant(0, I8), self.value(size, I64), False)

    def prefetch(self, address: Value, *, locality: int = 3) -> None:
        """Starts reading a cache line: into the nearest cache at locality 3, and further ones at 2 and 1."""
        self.call("llvm.prefetch.p0", address, *(self.constant(number, I32) for number in (0, locality, 1)))

    # Atomics

    def atomic_load(self, of: Type, address: Value, ordering: Ordering = "seq_cst") -> Value:
        return self.emit(of, f"load atomic {of}, {address} {ordering}, align {of.bytes}")

    def atomic_store(self, operand: Operand, address: Value, ordering: Ordering = "seq_cst") -> None:
        value = self.value(operand)
        self.emit(VOID, f"store atomic {value}, {address} {ordering}, align {value.type.bytes}")

    def atomic_update(self, operation: str, address: Value, operand: Operand) -> Value:
        """Applies one of LLVM's `atomicrmw` operations, such as "add" or "xchg". Returns the old value."""
        value = self.value(operand)
        return self.emit(value.type, f"atomicrmw {operation} {address}, {value} seq_cst")

    def compare_exchange(self, address: Value, expected: Operand, replacement: Operand) -> Value:
        """Stores `replacement` if `address` holds `expected`. Returns whether it did."""
        old, new = self.alike(expected, replacement)
        pair = self._fresh("%v")
        self._lines.append(f"{pair} = cmpxchg {address}, {old}, {new} seq_cst seq_cst")
        return self.emit(BOOL, f"extractvalue {{{old.type}, i1}} {pair}, 1")
