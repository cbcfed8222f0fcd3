"""Tracing: calls of tensor functions append nodes to the innermost open trace.

with Trace() as trace:
    x = placeholder(FLOAT32, (n, 4))
    graph = trace.finish([x], [x * 2])
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from stoker.ir import folding
from stoker.ir.dtypes import DType
from stoker.ir.graph import Graph, Node, Origin, Primitive, TensorType, Value
from stoker.ir.primitives import If, Loop, Require
from stoker.ir.sizes import Size, Symbol, symbols_of

_SHARED_CONSTANT_BYTES = 256
_open: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Trace:
    """A graph under construction. Equal nodes are made once, and with `fold` those of constants are computed now.

    A `nested` trace makes the body of an If or Loop, and shares the nodes of the traces around it.
    """

    def __init__(self, *, fold: bool = True, nested: bool = False) -> None:
        self.parent = current() if nested else None
        self.fold: bool = self.parent.fold if self.parent else fold
        self.origin: Origin = self.parent.origin if self.parent else Origin()
        self.iterations: tuple[Size, ...] = self.parent.iterations if self.parent else ()  # Of the Loops around it.
        self.draws: Counter[Hashable] = self.parent.draws if self.parent else Counter()  # By random node, so far.
        self.nodes: list[Node] = []
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._token: Token[Trace | None] | None = None

    def __enter__(self) -> Trace:
        self._token = _open.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._token is not None
        _open.reset(self._token)

    def once(self, key: Hashable, make: Callable[[], tuple[Value, ...]]) -> tuple[Value, ...]:
        """What `make` gave for this key, here or in an enclosing trace."""
        trace: Trace | None = self
        while trace is not None:
            if key in trace._known:
                return trace._known[key]
            trace = trace.parent
        made = self._known[key] = make()
        return made

    def knows(self, key: Hashable) -> bool:
        """Whether `once` has seen this key. A condition is the key of the check that it holds."""
        return key in self._known or (self.parent is not None and self.parent.knows(key))

    def adopt(self, nested: Trace) -> None:
        """Take over the nodes of a nested trace that turned out to run always."""
        self.nodes += nested.nodes
        self._known.update(nested._known)

    def append(self, primitive: Primitive, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        types = primitive.infer(*(value.type for value in inputs))
        folded = folding.fold(primitive, inputs, types) if self.fold else None
        if isinstance(folded, np.ndarray):
            return (constant(folded),)
        if folded is not None:
            return (emit(folded),)
        node = Node(primitive, inputs, self.origin)
        node.outputs = tuple(Value(type_, node) for type_ in types)
        self.nodes.append(node)
        return node.outputs

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value], sizes: Sequence[Size] = ()) -> Graph:
        """The graph of the nodes that the outputs, the `sizes` and the run-time checks need."""
        wanted: set[Value | Symbol] = {*outputs, *symbols_of([*sizes, *(n for value in outputs for n in value.shape)])}
        kept = []
        defines_symbols = any(node.primitive.defines for node in self.nodes)
        for node in reversed(self.nodes):
            primitive = node.primitive
            if isinstance(primitive, Require) or not wanted.isdisjoint((*node.outputs, *primitive.defines)):
                kept.append(node)
                wanted.update(node.operands, node.symbols() if defines_symbols else ())
        return Graph(tuple(inputs), tuple(reversed(kept)), tuple(outputs))


def current() -> Trace:
    trace = _open.get()
    assert trace is not None, "no trace is open"
    return trace


@contextlib.contextmanager
def originating(origin: Origin) -> Iterator[None]:
    """Mark the nodes traced inside with their source."""
    trace = current()
    outer, trace.origin = trace.origin, origin
    try:
        yield
    finally:
        trace.origin = outer


@contextlib.contextmanager
def folding_constants(wanted: bool = True) -> Iterator[None]:
    """Fold the nodes traced inside, or do not, whatever the trace does otherwise."""
    trace = current()
    outer, trace.fold = trace.fold, wanted
    try:
        yield
    finally:
        trace.fold = outer


def emit_all(primitive: Primitive, *inputs: Value) -> tuple[Value, ...]:
    trace = current()
    # Checks of one condition differ only in their message, and the first would fail first.
    key = primitive.condition if isinstance(primitive, Require) else (primitive, inputs, trace.origin.pins)
    return trace.once(key, lambda: trace.append(primitive, inputs))


def emit(primitive: Primitive, *inputs: Value) -> Value:
    (output,) = emit_all(primitive, *inputs)
    return output


def placeholder(dtype: DType, shape: Sequence[Size]) -> Value:
    return Value(TensorType(dtype, tuple(shape)))


def constant(data: npt.ArrayLike, dtype: DType | None = None) -> Value:
    """A constant. The array is not copied, and must not change afterwards."""
    with np.errstate(over="ignore"):
        array = np.asarray(data, dtype)
    value = Value(TensorType(array.dtype, array.shape), array=array)
    trace = _open.get()
    if trace is None or array.nbytes > _SHARED_CONSTANT_BYTES:
        return value
    return trace.once((value.type, array.tobytes()), lambda: (value,))[0]


Visitor: TypeAlias = Callable[[Node, tuple[Value, ...]], Sequence[Value] | None]


def retrace(graph: Graph, visit: Visitor, *, fold: bool = True, given: Mapping[Value, Value] | None = None) -> Graph:
    """Trace a graph anew, nested bodies included.

    `visit` gets each old node with its new inputs, and traces the node's new outputs or returns None to copy it.
    Inputs, constants and symbols stay the same objects, but where other values are `given` for inputs.
    """
    renewed = dict(given or {})

    def copy(old: Graph, *, nested: bool, sizes: Sequence[Size] = ()) -> Graph:
        with Trace(fold=fold, nested=nested) as trace:
            for node in old.nodes:
                trace.origin = node.origin
                inputs = tuple(renewed.get(value, value) for value in node.inputs)
                outputs = visit(node, inputs)
                if outputs is None:
                    outputs = emit_all(with_new_bodies(node.primitive), *inputs)
                for before, after in zip(node.outputs, outputs, strict=True):
                    assert before.type == after.type, f"{node.primitive} went from {before.type} to {after.type}"
                    after.names += [name for name in before.names if name not in after.names]
                    renewed[before] = after
            return trace.finish(old.inputs, [renewed.get(value, value) for value in old.outputs], sizes)

    def with_new_bodies(primitive: Primitive) -> Primitive:
        if isinstance(primitive, If):
            then, otherwise = (copy(body, nested=True) for body in primitive.bodies)
            return dataclasses.replace(primitive, then=then, otherwise=otherwise)
        if isinstance(primitive, Loop):
            return dataclasses.replace(primitive, body=copy(primitive.body, nested=True, sizes=[primitive.again]))
        return primitive

    return copy(graph, nested=False)
