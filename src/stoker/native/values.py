"""Values and their operators, and the list of instructions that they are appended to."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from stoker.native.types import BOOL, F32, I8, I64, PTR, VOID, Type


@dataclass(frozen=True)
class Global:
    """The address of a function or of data, by its symbol."""

    name: str

    @property
    def text(self) -> str:
        return f'@"{self.name}"'


@dataclass
class Block:
    """An open `with` block of control flow."""

    preheader: list[str] | None = None
    """A loop's: what runs once before its first round."""
    is_cold: bool = False
    computed: list[str] = field(default_factory=list)


class Emitter:
    """Collects the instructions of one function.

    It does two jobs of an optimiser as it goes, which LLVM takes far longer over: it writes equal computations once
    (common subexpression elimination), and before the loops that they do not depend on (loop-invariant code motion).
    """

    def __init__(self) -> None:
        self._lines: list[str | list[str]] = []
        self._names = 0
        self._blocks = [Block()]
        self._computed: dict[str, Value] = {}
        self._integers: dict[tuple[float, Type], Value] = {}

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        self._blocks.append(block)
        yield
        for instruction in self._blocks.pop().computed:
            del self._computed[instruction]

    def emit(self, result: Type, instruction: str) -> Value:
        """Appends any LLVM instruction. `f"{value}"` spells a value with its type, and `value.text` without."""
        if result is VOID:
            self._lines.append(instruction)
            return Value(self, result, "")
        self._names += 1
        name = f"%v{self._names}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, result, name, None, len(self._blocks) - 1)

    def compute(self, result: Type, instruction: str, *operands: Value, may_trap: bool = False) -> Value:
        """As `emit`, for an instruction that has no effect, and whose result depends on `operands` alone."""
        if (known := self._computed.get(instruction)) is not None:
            return known if known.type is result else Value(self, result, known.text, None, known.depth)
        blocks, depth = self._blocks, 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        home, preheader = len(blocks) - 1, None
        for level in () if may_trap else range(home, depth, -1):
            if blocks[level].is_cold:
                break
            if blocks[level].preheader is not None:
                home, preheader = level, blocks[level].preheader
        self._names += 1
        value = Value(self, result, f"%v{self._names}", None, home if preheader is None else home - 1)
        (self._lines if preheader is None else preheader).append(f"{value.text} = {instruction}")
        blocks[home].computed.append(instruction)
        self._computed[instruction] = value
        return value

    def constant(self, number: float, of: Type) -> Value:
        """`number` in every lane. For a pointer, 0 is null."""
        if not of.is_integer:
            return Value(self, of, of.literal(number), number)
        if (known := self._integers.get((number, of))) is None:
            known = self._integers[number, of] = Value(self, of, of.literal(number), of.wrap(int(number)))
        return known

    def value(self, operand: Operand, of: Type | None = None) -> Value:
        """`operand` as a value. Given a type, a number takes it and a scalar is repeated across its lanes."""
        if not isinstance(operand, Value):
            if isinstance(operand, Global):
                return self.value(Value(self, PTR, operand.text), of)
            of = of or (BOOL if isinstance(operand, bool) else F32 if isinstance(operand, float) else I64)
            return self.constant(operand, of)
        if of is None or operand.type is of:
            return operand
        assert operand.type.element is of.element, f"expected {of!r}, found {operand.type!r}"
        return operand.splat(of.lanes)

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands at one type: that of the value among them with the most lanes."""
        common = None
        for operand in operands:
            if isinstance(operand, Value) and (common is None or operand.type.lanes > common.lanes):
                common = operand.type
        common = common or self.value(operands[0]).type
        return [self.value(operand, common) for operand in operands]


# The instruction for floats, for signed integers and for unsigned ones.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "//": (None, "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
}
_FOLDS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1, "|": 0, "^": 0, "<<": 0, ">>": 0}
_LEFT_IDENTITIES = {"+": 0, "*": 1, "|": 0, "^": 0}


def _apply(emitter: Emitter, symbol: str, first: Operand, second: Operand) -> Value:
    if isinstance(first, Value) and (not isinstance(second, Value) or second.type is first.type):
        left, right = first, emitter.value(second, first.type)
    else:
        left, right = emitter.alike(first, second)
    instruction = _INSTRUCTIONS[symbol][0 if left.type.is_float else 1 if left.type.is_signed else 2]
    assert instruction, f"{symbol} is not defined on {left.type}"
    result = BOOL.vector(left.type.lanes) if "cmp" in instruction else left.type
    if left.type.is_integer:
        if left.known is not None and right.known is not None and symbol in _FOLDS:
            return emitter.constant(_FOLDS[symbol](left.known, right.known), result)
        if right.known is not None and right.known == _RIGHT_IDENTITIES.get(symbol):
            return left
        if left.known is not None and left.known == _LEFT_IDENTITIES.get(symbol):
            return right
    may_trap = symbol in ("//", "%") and not (right.known is not None and right.known > 0)
    text = f"{instruction} {left.type.text} {left.text}, {right.text}"
    return emitter.compute(result, text, left, right, may_trap=may_trap)


def _operator(symbol: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: _apply(self.emitter, symbol, self, other)


def _reflected(symbol: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: _apply(self.emitter, symbol, other, self)


class Value:
    """A constant, a parameter or the result of an instruction. `known` is the number in every lane of a constant.

    `depth` is how many of the open blocks it can change within.
    """

    __slots__ = ("depth", "emitter", "known", "text", "type")
    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to the reflected operators.

    def __init__(self, emitter: Emitter, of: Type, text: str, known: float | None = None, depth: int = 0) -> None:
        self.emitter = emitter
        self.type = of
        self.text = text
        self.known = known
        self.depth = depth

    def __repr__(self) -> str:
        return f"{self.type.text} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a native value is known only at run time: use `when` or `select`")

    def __add__(self, other: Operand) -> Value:
        return self.at(other, I8) if self.type.kind == "pointer" else _apply(self.emitter, "+", self, other)

    __radd__ = _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _operator("//"), _reflected("//")
    __mod__, __rmod__ = _operator("%"), _reflected("%")
    __and__, __rand__ = _operator("&"), _reflected("&")
    __or__, __ror__ = _operator("|"), _reflected("|")
    __xor__, __rxor__ = _operator("^"), _reflected("^")
    __lshift__, __rlshift__ = _operator("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _operator(">>"), _reflected(">>")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _apply(self.emitter, "==", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _apply(self.emitter, "!=", self, other)

    def __neg__(self) -> Value:
        return self.emitter.compute(self.type, f"fneg {self}", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def at(self, index: Operand, element: Type) -> Value:
        """The address `index` elements beyond this pointer. A vector of indices gives a vector of addresses."""
        offset = self.emitter.value(index)
        if offset.known == 0 and offset.type.lanes == 1:
            return self
        if not offset.type.is_signed:
            offset = offset.cast(I64)
        result = self.type if offset.type.lanes == 1 else PTR.vector(offset.type.lanes)
        text = f"getelementptr {element.text}, {self.type.text} {self.text}, {offset.type.text} {offset.text}"
        if offset.known is not None:
            return self.emitter.emit(result, text)  # It is free as part of an access, and elsewhere takes a register.
        return self.emitter.compute(result, text, self, offset)

    def splat(self, lanes: int) -> Value:
        """This scalar in each of `lanes` lanes. A value that has so many already is returned as it is."""
        if self.type.lanes == lanes:
            return self
        assert self.type.lanes == 1, f"expected {lanes} lanes or one, found {self.type}"
        result = self.type.vector(lanes)
        if self.known is not None:
            return self.emitter.constant(self.known, result)
        first = self.emitter.compute(result, f"insertelement {result.text} poison, {self}, i32 0", self)
        text = f"shufflevector {first}, {result.text} poison, <{lanes} x i32> zeroinitializer"
        return self.emitter.compute(result, text, first)

    def lane(self, index: Operand) -> Value:
        if self.type.lanes == 1:
            return self
        lane = self.emitter.value(index)
        return self.emitter.compute(self.type.element, f"extractelement {self}, {lane}", self, lane)

    def with_lane(self, index: Operand, element: Operand) -> Value:
        scalar = self.emitter.value(element, self.type.element)
        if self.type.lanes == 1:
            return scalar
        lane = self.emitter.value(index)
        return self.emitter.compute(self.type, f"insertelement {self}, {scalar}, {lane}", self, scalar, lane)

    def bitcast(self, to: Type) -> Value:
        """The same bits as another type. Where the element widths agree, `to` may leave out the lanes."""
        if to.bits == self.type.bits:
            to = to.vector(self.type.lanes)
        if to.text == self.type.text:
            return self.cast(to)
        return self.emitter.compute(to, f"bitcast {self} to {to}", self)

    def cast(self, to: Type) -> Value:
        """Converts each lane as C would. A float beyond an integer type's range gives an undefined value."""
        source, to = self.type, to.vector(self.type.lanes)
        if to is source and (self.known is None or source.is_integer):
            return self
        if self.known is not None and source.is_integer:
            return self.emitter.constant(self.known != 0 if to.bits == 1 else self.known, to)
        if to.text == source.text:
            return Value(self.emitter, to, self.text, None, self.depth)
        if to.bits == 1:
            return self != 0
        if "pointer" in (source.kind, to.kind):
            instruction = "ptrtoint" if to.is_integer else "inttoptr"
        elif source.is_float and to.is_float:
            instruction = "fpext" if to.bits > source.bits else "fptrunc"
        elif source.is_float:
            instruction = "fptosi" if to.is_signed else "fptoui"
        elif to.is_float:
            instruction = "sitofp" if source.is_signed else "uitofp"
        else:
            instruction = "trunc" if to.bits < source.bits else "sext" if source.is_signed else "zext"
        return self.emitter.compute(to, f"{instruction} {self} to {to}", self)


Operand: TypeAlias = Value | Global | int | float
