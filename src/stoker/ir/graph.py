"""Values, nodes and graphs. A pass never edits a graph: it traces a new one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from stoker.errors import ModelError
from stoker.ir.dtypes import Array, DType
from stoker.ir.sizes import Expr, Shape, Size, Symbol, product, symbols_of


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@dataclass(frozen=True)
class Pins:
    """What the user asked of a source node. Nothing fuses across a change of `device`."""

    precision: str | None = None
    output_type: str | None = None
    device: str | None = None


@dataclass(frozen=True)
class Origin:
    """The source nodes that a node stands for."""

    nodes: tuple[str, ...] = ()
    pins: Pins = Pins()


@dataclass(frozen=True)
class Primitive:
    """What a node does. Its fields are its attributes."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        raise NotImplementedError

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return ()

    @property
    def defines(self) -> frozenset[Symbol]:
        """The symbols that have a value only once this has run."""
        return frozenset()


@dataclass(eq=False)
class Value:
    """A tensor: a node's output, a constant (it has an `array`), or a graph's input (it has neither).

    Constants belong to no graph and may be used in any. `names` are the source tensors that this equals.
    Operators trace `Map` nodes; `==` stays identity, so compare elements with `functions.equal`.
    """

    type: TensorType
    node: Node | None = None
    array: Array | None = None
    names: list[str] = field(default_factory=list)

    apply: ClassVar[Callable[..., Value]]
    """What the operators are sugar for. `functions` supplies it."""
    __array_ufunc__ = None  # NumPy's operators defer to the reflected ones below.

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def count(self) -> Size:
        return product(self.type.shape)

    @property
    def primitive(self) -> Primitive | None:
        return self.node.primitive if self.node else None

    def resolve_axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ModelError(f"axis {axis} does not exist in a tensor of shape {list(self.shape)}")
        return axis % self.rank

    def __repr__(self) -> str:
        return f"<{self.names[0] if self.names else 'value'}: {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while it is traced")

    def __neg__(self) -> Value:
        return Value.apply("neg", self)

    def __invert__(self) -> Value:
        return Value.apply("not", self)

    def __add__(self, other: Operand) -> Value:
        return Value.apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return Value.apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return Value.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return Value.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return Value.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return Value.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return Value.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return Value.apply("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return Value.apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return Value.apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return Value.apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return Value.apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return Value.apply("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return Value.apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return Value.apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return Value.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return Value.apply("le", other, self)


Operand: TypeAlias = Value | Size | float | Array
"""Numbers, sizes and arrays take the type of the tensors beside them."""


@dataclass(eq=False, slots=True)
class Node:
    primitive: Primitive
    inputs: tuple[Value, ...]
    origin: Origin
    outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs, and the outer values that the bodies use."""
        return self.inputs + tuple(value for body in self.primitive.bodies for value in body.captured())

    def symbols(self) -> frozenset[Symbol]:
        """Every symbol that this node or its bodies mention."""
        attributes = (getattr(self.primitive, item.name) for item in dataclasses.fields(self.primitive))
        shapes = (value.shape for value in self.inputs + self.outputs)
        found = symbols_of(_sizes_in((*attributes, *shapes)))
        for body in self.primitive.bodies:
            found = found.union(*(node.symbols() for node in body.nodes), *(symbols_of(v.shape) for v in body.outputs))
        return found


def _sizes_in(attribute: object) -> Iterator[Size]:
    if isinstance(attribute, Expr):
        yield attribute
    elif isinstance(attribute, TensorType):
        yield from attribute.shape
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from _sizes_in(item)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. The body of an If or Loop uses outer values and symbols freely."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def captured(self) -> tuple[Value, ...]:
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.operands), *self.outputs]
        return tuple({value: None for value in used if value not in own})

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested bodies before their owner."""
        for node in self.nodes:
            for body in node.primitive.bodies:
                yield from body.walk()
            yield node

    def __str__(self) -> str:
        return "\n".join(_describe(self, {}))


def _describe(graph: Graph, numbers: dict[Value, int]) -> Iterator[str]:
    def listed(values: Sequence[Value], *, typed: bool = False) -> str:
        return ", ".join(
            f"%{numbers.setdefault(value, len(numbers))}" + (f": {value.type}" if typed else "")
            if value.array is None
            else (str(value.array.tolist()) if value.array.size <= 4 else str(value.type))
            for value in values
        )

    yield f"inputs {listed(graph.inputs, typed=True)}"
    for node in graph.nodes:
        bodies = node.primitive.bodies
        name = type(node.primitive).__name__ if bodies else repr(node.primitive)
        yield f"{listed(node.outputs, typed=True)} = {name}({listed(node.inputs)})"
        yield from (f"    {line}" for body in bodies for line in _describe(body, numbers))
    yield f"outputs {listed(graph.outputs)}"


@dataclass(frozen=True, eq=False)
class Model:
    """A whole model. Each axis of an input is an integer or a bare symbol; axes with one symbol must be equal."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
