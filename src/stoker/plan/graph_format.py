"""The portable graph as JSON. It is the lasting part of an engine file: machine code can be made anew from it.

A node names its primitive's class, and gives that class's fields. A value is a number, counted in the order in which
the document introduces values. A size is an integer, or a list of terms `[coefficient, atom, ...]`. An atom is a
position in "atoms", or the negative number -1 - k for axis k of an `Index` or `View`.

A constant lies row-major at its "offset" in the weights. With "stored", its elements have that type there, and sub-byte
ones are packed; without, each takes the whole bytes of its own type.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.ir import primitives, sizes
from stoker.ir.graph import Graph, Model, Node, Origin, Pins, Primitive, TensorType, Value
from stoker.ir.sizes import Atom, Expr, Operation, Size, Symbol
from stoker.ir.storage import SUB_BYTE, stored_bytes, stored_dtype, unpack
from stoker.ir.verify import InvalidGraphError, verify
from stoker.plan.graph_checks import with_promises_checked
from stoker.plan.graph_migrations import GRAPH_VERSION, READABLE_VERSIONS, migrate
from stoker.plan.weights import WeightStore
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.errors import EngineFileError, StokerError
from stoker.runtime.host import address_of
from stoker.runtime.tables import dtype_named

_PRIMITIVES = {
    name: kind
    for name, kind in vars(primitives).items()
    if isinstance(kind, type) and issubclass(kind, Primitive) and kind is not Primitive
}
_MALFORMED = LookupError, TypeError, ValueError, ArithmeticError, AttributeError, AssertionError, RecursionError
_AXIS_NUMBERS: dict[Atom, int] = {axis: -1 - number for number, axis in enumerate(primitives.AXES)}


def encode_model(model: Model, store: WeightStore) -> bytes:
    return _Encoder(store).document(model)


def encode_constants(graphs: Sequence[Graph], store: WeightStore) -> bytes:
    """Puts the graphs' constants in the store, and says where they lie."""
    encoder = _Encoder(store)
    for value in (value for graph in graphs for value in graph.captured()):
        encoder._use(value)
    return json.dumps(list(encoder._constants.values())).encode()


def read_model(file: EngineFile, *, trusted: bool = True) -> Model:
    """A graph that is not `trusted` gains checks of all that kernels would otherwise take for granted."""
    document = file.json_section("graph")
    if document.get("version") not in READABLE_VERSIONS:
        raise EngineFileError(
            f"{file.name} holds a graph of version {document.get('version')!r}, and this Stoker reads versions "
            f"up to {GRAPH_VERSION}. Use a newer Stoker, or build the engine again."
        )
    weights = np.empty(file.weight_bytes, np.uint8)
    file.read_weights(address_of(weights), 0, weights.size)
    weights.flags.writeable = False
    try:
        migrate(document)
        model = _Decoder(weights).model(document)
        verify(model.graph)
        return model if trusted else with_promises_checked(model)
    except (*_MALFORMED, InvalidGraphError, StokerError) as error:
        raise file.damaged(f"its graph is not valid ({str(error)[:200] or type(error).__name__})") from None


class _Encoder:
    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._atoms: dict[Atom, dict[str, Any]] = {}
        self._values: dict[Value, int] = {}
        self._constants: dict[Value, dict[str, Any]] = {}

    def document(self, model: Model) -> bytes:
        graph = self._field(model.graph)
        # Atoms keep their order of creation, on which the normal form of sizes rests.
        atoms = sorted(self._atoms, key=lambda atom: atom.serial)
        numbers: dict[object, int] = {}
        numbers.update(_AXIS_NUMBERS.items())
        numbers.update((atom, number) for number, atom in enumerate(atoms))
        numbers.update((value, number) for number, value in enumerate([*self._constants, *self._values]))
        document = {
            "version": GRAPH_VERSION,
            "atoms": [self._atoms[atom] for atom in atoms],
            "constants": list(self._constants.values()),
            "model": {**self._fields(model, skip="graph"), "graph": graph},
        }
        return json.dumps(document, default=numbers.__getitem__, separators=(",", ":")).encode()

    def _fields(self, item: Any, skip: str = "") -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(item) if field.name != skip)
        return {name: self._field(getattr(item, name)) for name in names}

    def _field(self, item: object) -> Any:
        match item:
            case Graph():
                inputs = [{"type": self._field(value.type), "names": self._introduce(value)} for value in item.inputs]
                nodes = list(map(self._node, item.nodes))
                return {"inputs": inputs, "nodes": nodes, "outputs": list(map(self._use, item.outputs))}
            case Expr():
                for atom in sizes.atoms_under([item], lambda atom: atom not in self._atoms):
                    self._atom(atom)
                return [[coefficient, *map(self._atom, monomial)] for monomial, coefficient in item.terms]
            case Atom():
                return self._atom(item)
            case np.dtype():
                return item.name
            case np.generic():
                return item.item()
            case tuple() | list():
                return list(map(self._field, item))
        return self._fields(item) if dataclasses.is_dataclass(item) else item

    def _atom(self, atom: Atom) -> Atom:
        if atom not in self._atoms and atom not in _AXIS_NUMBERS:
            if isinstance(atom, Operation):
                self._atoms[atom] = {"op": atom.op, "operands": self._field(atom.operands)}
            elif isinstance(atom, Symbol):
                limits = {"low": atom.low, "high": atom.high, "below": self._field(atom.below)}
                self._atoms[atom] = {"name": atom.name, **limits}
        return atom

    def _introduce(self, value: Value) -> list[str]:
        assert value not in self._values, f"{value} belongs to two graphs"
        self._values[value] = len(self._values)
        return value.names

    def _use(self, value: Value) -> Value:
        if value.array is not None and value not in self._constants:
            stored = stored_dtype(value)
            offset = self._store.add(value.array, stored)
            self._constants[value] = {"type": self._field(value.type), "names": value.names, "offset": offset}
            if stored != value.dtype or stored in SUB_BYTE:
                self._constants[value]["stored"] = stored.name
        return value

    def _node(self, node: Node) -> dict[str, Any]:
        return {
            "primitive": type(node.primitive).__name__,
            "fields": self._fields(node.primitive),
            "inputs": list(map(self._use, node.inputs)),
            "names": list(map(self._introduce, node.outputs)),
            "nodes": node.origin.nodes,
            "pins": {name: pin for name, pin in vars(node.origin.pins).items() if pin is not None},
        }


_field_types = functools.cache(typing.get_type_hints)


def _checked(item: Any, kind: type) -> Any:
    if type(item) is not kind or (isinstance(item, int) and abs(item) > 2**64):
        raise TypeError(f"{item!r} is no {kind.__name__}")
    return item


def _numbered(items: list[Any], number: Any) -> Any:
    if not 0 <= _checked(number, int) < len(items):
        raise IndexError(f"number {number} is not defined")
    return items[number]


class _Decoder:
    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights
        self._atoms: list[Size] = []
        self._symbols: list[Symbol | None] = []
        self._values: list[Value] = []

    def model(self, document: dict[str, Any]) -> Model:
        for atom in document["atoms"]:
            self._add_atom(atom)
        for constant in document["constants"]:
            self._add_constant(constant)
        model: Model = self._field(document["model"], Model)
        graph = model.graph
        if (len(graph.inputs), len(graph.outputs)) != (len(set(model.input_names)), len(model.output_names)):
            raise ValueError("its names do not fit its inputs and outputs")
        return model

    def _add_atom(self, atom: dict[str, Any]) -> None:
        if "op" in atom:
            self._atoms.append(sizes.apply(atom["op"], *map(self._size, atom["operands"])))
            self._symbols.append(None)
            return
        if not atom["low"] <= atom["high"]:
            raise ValueError("a symbol has no possible value")
        below = None if atom["below"] is None else self._size(atom["below"])
        symbol = Symbol(_checked(atom["name"], str), atom["low"] + 0, atom["high"] + 0, below)
        self._atoms.append(symbol.size)
        self._symbols.append(symbol)

    def _add_constant(self, constant: dict[str, Any]) -> None:
        kind = self._field(constant["type"], TensorType)
        shape, offset = [_checked(extent, int) for extent in kind.shape], _checked(constant["offset"], int)
        if min([offset, *shape]) < 0:
            raise ValueError("a constant has a negative size")
        data, count = self._weights[offset:], math.prod(shape)
        if "stored" in constant:
            stored = dtype_named(_checked(constant["stored"], str))
            array = unpack(data[: stored_bytes(stored, count)], stored, count).astype(kind.dtype, copy=False)
        else:
            array = data[: count * kind.dtype.itemsize].view(kind.dtype)
        self._introduce(Value(kind, array=array.reshape(shape)), constant["names"])

    def _introduce(self, value: Value, names: Any) -> Value:
        value.names += self._field(names, tuple[str, ...])
        self._values.append(value)
        return value

    def _size(self, item: Any) -> Size:
        if not isinstance(item, list):
            return int(_checked(item, int))
        return sizes.total(
            _checked(coefficient, int) * sizes.product(map(self._factor, atoms)) for coefficient, *atoms in item
        )

    def _factor(self, number: int) -> Size:
        return primitives.AXES[-1 - number].size if number < 0 else self._atoms[number]

    def _field(self, item: Any, kind: Any) -> Any:
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if kind == Size:
            return self._size(item)
        if origin in (types.UnionType, typing.Union):
            return None if item is None and type(None) in parts else self._field(item, parts[0])
        if origin is tuple:
            kinds = [parts[0]] * len(_checked(item, list)) if parts[-1] is ... else parts
            return tuple(self._field(*pair) for pair in zip(item, kinds, strict=True))
        if origin is np.dtype:
            return dtype_named(_checked(item, str))
        if kind is Symbol:
            return _checked(_numbered(self._symbols, item), Symbol)
        if kind is Graph:
            return self._graph(item)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            hints = _field_types(kind)
            return kind(**{name: self._field(each, hints[name]) for name, each in _checked(item, dict).items()})
        return float(item) if kind is float and type(item) is int else _checked(item, kind)

    def _graph(self, graph: dict[str, Any]) -> Graph:
        inputs = [
            self._introduce(Value(self._field(each["type"], TensorType)), each["names"]) for each in graph["inputs"]
        ]
        nodes = tuple(map(self._node, graph["nodes"]))
        return Graph(tuple(inputs), nodes, tuple(_numbered(self._values, number) for number in graph["outputs"]))

    def _node(self, item: dict[str, Any]) -> Node:
        primitive = self._field(item["fields"], _PRIMITIVES[item["primitive"]])
        inputs = tuple(_numbered(self._values, number) for number in item["inputs"])
        origin = Origin(self._field(item["nodes"], tuple[str, ...]), self._field(item["pins"], Pins))
        node = Node(primitive, inputs, origin)
        kinds = primitive.infer(*(value.type for value in inputs))
        node.outputs = tuple(
            self._introduce(Value(kind, node), names) for kind, names in zip(kinds, item["names"], strict=True)
        )
        return node
