"""Tracing the nodes of a source graph, of its nested graphs and of the functions that it calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir

from stoker.errors import ModelError, UnsupportedError
from stoker.ir.graph import Node, Origin, Pins, Value
from stoker.ir.trace import constant, current, originating
from stoker.onnx import definitions, forks
from stoker.onnx.axes import for_each_length
from stoker.onnx.definitions import Definition, node_name
from stoker.onnx.inputs import graph_inputs
from stoker.onnx.problems import NodeError, Problem, UnsupportedNodeError
from stoker.onnx.reading import domain_named
from stoker.onnx.registry import Operator, as_in_schema, default_attributes, default_values
from stoker.onnx.structures import Body, Item, describe
from stoker.onnx.tensors import array_of, attribute_value

_MOST_NESTED_CALLS = 40
# What an operator's Python raises when a node's attributes or ranks break its schema.
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError)


@dataclass
class Scope:
    """The values of the main graph or of one call of a function, with those of the graphs nested in it."""

    model: onnx_ir.Model
    opsets: Mapping[str, int]
    watch: Callable[[Node], None]
    """Shown each traced node that every run reaches."""
    arguments: Mapping[str, onnx_ir.Attr] = field(default_factory=dict)
    depth: int = 0
    items: dict[onnx_ir.Value, Item] = field(default_factory=dict)

    def read(self, value: onnx_ir.Value) -> Item:
        if value not in self.items:
            if value.const_value is None:
                raise ModelError(
                    f"'{value.name}' is neither an input, an initializer nor the output of an earlier node"
                )
            self.bind(value, constant(array_of(value.const_value)))
        return self.items[value]

    def bind(self, value: onnx_ir.Value, item: Item) -> None:
        self.items[value] = item
        if isinstance(item, Value) and value.name and self.depth == 0:
            item.names.append(value.name)

    def trace_graph(self, graph: onnx_ir.Graph | onnx_ir.Function, inputs: Sequence[Item | None]) -> list[Item]:
        for value, item in zip(graph.inputs, inputs, strict=False):
            if item is not None:
                self.items[value] = item
        for node in graph:
            self.trace_node(node)
        return [self.read(value) for value in graph.outputs]

    def trace_node(self, node: onnx_ir.Node) -> None:
        opset = definitions.opset_of(node, self.opsets)
        definition = definitions.find_definition(node, opset, self.model)
        if definition is None:
            raise UnsupportedNodeError(definitions.unknown_operator(node, opset))
        trace = current()
        first = len(trace.nodes)
        try:
            given = [value for value in node.inputs if value is not None and not self._is_omitted(value)]

            def apply(items: list[Item]) -> list[Item]:
                known = dict(zip(given, items, strict=True))
                inputs = [None if value is None else known.get(value) for value in node.inputs]
                return self._apply(node, definition, opset, inputs)

            with originating(self._origin(node)):
                results = forks.on_each_side(functools.partial(for_each_length, apply), list(map(self.read, given)))
        except (ModelError, *_MALFORMED) as error:
            raise self._located(error, node) from error
        for value, item in zip(node.outputs, results, strict=False):
            self.bind(value, item)
        for traced in trace.nodes[first:] if trace.parent is None else ():
            self.watch(traced)

    def _is_omitted(self, value: onnx_ir.Value) -> bool:
        """Whether this is an input of a function that its caller left out."""
        return self.depth > 0 and value.is_graph_input() and value not in self.items and value.const_value is None

    def _origin(self, node: onnx_ir.Node) -> Origin:
        outer = current().origin
        if self.depth:
            return outer
        tags = node.metadata_props
        pins = Pins(
            tags.get("stoker.precision", outer.pins.precision),
            tags.get("stoker.output_type"),
            tags.get("stoker.device", outer.pins.device),
        )
        return Origin((node_name(node),), pins)

    def _apply(self, node: onnx_ir.Node, definition: Definition, opset: int, inputs: list[Item | None]) -> list[Item]:
        key = domain_named(node.domain), node.op_type, opset
        attributes = self._attributes(node.attributes.values())
        wanted = max((at + 1 for at, value in enumerate(node.outputs) if value.name or value.uses()), default=0)
        if isinstance(definition, Operator):
            for item in inputs:
                if not (definition.structures or item is None or isinstance(item, Value)):
                    raise ModelError(f"it takes tensors, and is given {describe(item)}")
            results = definition.call(
                inputs,
                {name: self._argument(attribute) for name, attribute in attributes.items()},
                default_values(*key),
                opset=opset,
                output_count=max(wanted, 1),
                node_name=current().origin.nodes[0],
            )
        elif isinstance(definition, onnx_ir.Function):
            defaults = {name: value for name, value in definition.attributes.items() if value.value is not None}
            results = self._call(definition, inputs, defaults | attributes)
        else:
            attributes = {name: as_in_schema(attribute, definition) for name, attribute in attributes.items()}
            function = definitions.function_body(definition, node, list(attributes.values()), inputs)
            results = self._call(function, inputs, {**default_attributes(*key), **attributes})
        if len(results) < wanted:
            raise ModelError(f"it has {wanted} outputs, and gives only {len(results)}")
        return results[:wanted]

    def _attributes(self, attributes: Iterable[onnx_ir.Attr]) -> dict[str, onnx_ir.Attr]:
        """Attributes by name, with references to those of the enclosing function followed."""
        found = {}
        for attribute in attributes:
            if attribute.ref_attr_name is None:
                found[attribute.name] = attribute
            elif (passed := self.arguments.get(attribute.ref_attr_name)) is not None:
                found[attribute.name] = onnx_ir.Attr(attribute.name, passed.type, passed.value)
        return found

    def _argument(self, attribute: onnx_ir.Attr) -> Any:
        if attribute.type != onnx_ir.AttributeType.GRAPH:
            return attribute_value(attribute)
        graph = attribute.as_graph()
        ranks = tuple(len(value.shape or ()) for value in graph_inputs(graph))
        return Body(ranks, len(graph.outputs), functools.partial(self.trace_graph, graph), _only_appends(graph))

    def _call(
        self, function: onnx_ir.Function, inputs: Sequence[Item | None], arguments: Mapping[str, onnx_ir.Attr]
    ) -> list[Item]:
        if self.depth >= _MOST_NESTED_CALLS:
            raise UnsupportedError(f"functions call each other more than {_MOST_NESTED_CALLS} deep, or recursively")
        if len(inputs) > len(function.inputs):
            raise ModelError(f"it has {len(inputs)} inputs, and its function takes {len(function.inputs)}")
        opsets = {**self.opsets, **{domain_named(name): version for name, version in function.opset_imports.items()}}
        return Scope(self.model, opsets, self.watch, arguments, self.depth + 1).trace_graph(function, inputs)

    def _located(self, error: Exception, node: onnx_ir.Node) -> NodeError:
        """The error with the node that the model's author would know: inside a function, that is the caller."""
        is_unsupported = isinstance(error, UnsupportedError)
        fact = str(error) if isinstance(error, ModelError) else f"its inputs or attributes are not valid ({error})"
        step = (
            "Export the model without it, or define the operator anew with `stoker.register_operator`."
            if is_unsupported
            else "Correct this node or the shapes of the model's inputs."
        )
        if isinstance(error, NodeError):
            inner = error.problem
            if any(attribute.type == onnx_ir.AttributeType.GRAPH for attribute in node.attributes.values()):
                return type(error)(inner)
            fact, step = inner.fact if self.depth else f"in its function, {inner.summary}", inner.next_step
        inputs = tuple(
            f"'{x.name}' {describe(self.items[x])}" for x in node.inputs if x is not None and x in self.items
        )
        problem = Problem(fact, step, node_name(node), node.op_type, inputs, is_unsupported)
        return UnsupportedNodeError(problem) if is_unsupported else NodeError(problem)


def _only_appends(body: onnx_ir.Graph) -> bool:
    def appends(before: onnx_ir.Value, after: onnx_ir.Value) -> bool:
        node = after.producer()
        if node is None or (domain_named(node.domain), node.op_type) != ("", "SequenceInsert"):
            return False
        return len(node.inputs) == 2 and node.inputs[0] is before and len(before.uses()) == 1 and not after.uses()

    carried = graph_inputs(body)[2:]
    return len(body.outputs) - 1 == len(carried) > 0 and all(map(appends, carried, body.outputs[1:]))
