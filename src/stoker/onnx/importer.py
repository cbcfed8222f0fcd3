"""From the source graph to the portable graph."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import shaping
from stoker.ir.graph import Model, Node, Origin, Value
from stoker.ir.primitives import AXES, Conv, Gather, Index, Require
from stoker.ir.sizes import Symbol, equal
from stoker.ir.trace import Trace, originating, placeholder
from stoker.onnx import definitions, forks
from stoker.onnx.inputs import InputTypes, Ranges, declared_shape, graph_inputs
from stoker.onnx.limits import check_limits
from stoker.onnx.oddities import oddities
from stoker.onnx.problems import NodeError, Problem, error_for
from stoker.onnx.scopes import Scope
from stoker.onnx.state import declare_state
from stoker.onnx.structures import Item, describe, tensors_of
from stoker.onnx.tensors import dtype_of
from stoker.runtime.tables import CACHE_FLAG, RANK_SUFFIX

logger = logging.getLogger("stoker")


@dataclass(frozen=True)
class Survey:
    """All that an import finds. It goes on past a problem, and then `model` holds only what it reached."""

    model: Model
    items: Mapping[onnx_ir.Value, Item]
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...]


class _InputsChanged(Exception):
    """More is now known of the inputs' axes, so the import starts again."""


def import_model(model: onnx_ir.Model, ranges: Ranges, state: Collection[str] = ()) -> Model:
    """Trace a model. `ranges` holds the least and greatest shape of some inputs; the others take any size.

    `state` names the inputs that a sequence feeds from the outputs.
    """
    found = survey(model, ranges, state)
    for warning in found.warnings:
        logger.warning(warning)
    if found.problems:
        raise error_for(found.problems)
    return found.model


def survey(model: onnx_ir.Model, ranges: Ranges, state: Collection[str] = ()) -> Survey:
    check_limits(model)
    types = InputTypes(model, ranges)
    while True:
        with contextlib.suppress(_InputsChanged), Trace() as trace:
            return _Import(model, types, state).run(trace)


class _Import:
    def __init__(self, model: onnx_ir.Model, types: InputTypes, state: Collection[str]) -> None:
        self.model, self.types, self.state = model, types, state
        self.scope = Scope(model, model.opset_imports, self.watch)
        self.has_merged = False
        self.problems: list[Problem] = []
        self.unknown: set[onnx_ir.Value] = set()
        """Values that a problem has left without a type."""
        self.assumed: list[Value] = []
        """Those that it has left with their declared type. They count as further inputs."""

    def watch(self, node: Node) -> None:
        if isinstance(node.primitive, Require) and self.types.merge_for(node.primitive.condition):
            self.has_merged = True
        elif isinstance(node.primitive, Require) and self.types.has_attention:
            self.has_merged |= self.types.find_sum(node.primitive.condition, may_be_longer=not self.state)
        if isinstance(node.primitive, Require) and self.state:
            self.types.note_fixed(node.primitive.condition, self.state)
        # `mask[arange(batch), ...]` pairs two batches row by row, though it would also run with a longer mask.
        rows = node.inputs[1].primitive if isinstance(node.primitive, Gather) else None
        is_paired = isinstance(rows, Index) and rows.formula == AXES[0].size
        if is_paired and self.types.has_attention:
            self.has_merged |= self.types.merge_for(equal(node.inputs[0].shape[0], node.output.shape[0]))
        if self.has_merged and self.types.has_attention:
            raise _InputsChanged
        # Exporters' formulas for a convolution's size agree with the true one only where there is an output.
        if isinstance(node.primitive, Conv) and self.types.rule_out_zero(node.output.shape[2:]):
            raise _InputsChanged

    def run(self, trace: Trace) -> Survey:
        graph = self.model.graph
        inputs = {source.name or "": x for source in graph_inputs(graph) if (x := self.input(source)) is not None}
        # Nothing inside an If is watched, and a merged decoder is little else.
        if CACHE_FLAG in inputs and self.types.trust_names():
            raise _InputsChanged
        implied = declare_state(inputs, self.state, {x.name or "": total for x, total in self.types.sums().items()})
        self.scope.items.update((source, implied[source.name]) for source in graph.inputs if source.name in implied)
        for node in graph:
            self.node(node)
        if self.types.fix_noted() or self.has_merged:
            raise _InputsChanged
        outputs = {name: value for source in graph.outputs for name, value in self.output(source).items()}
        model = Model(
            trace.finish([*inputs.values(), *self.assumed], list(outputs.values())), tuple(inputs), tuple(outputs)
        )
        return Survey(
            model, self.scope.items, tuple(dict.fromkeys(self.problems)), tuple(oddities(self.model, self.scope.items))
        )

    def input(self, source: onnx_ir.Value) -> Value | None:
        try:
            type_ = self.types.type_of(source)
        except ModelError as error:
            self.unknown.add(source)
            self.refuse(f"input '{source.name}'", error)
            return None
        value = placeholder(type_.dtype, type_.shape)
        self.scope.bind(source, value)
        return value

    def output(self, source: onnx_ir.Value) -> dict[str, Value]:
        if source in self.unknown:
            return {}
        try:
            with originating(Origin((definitions.node_name(node),) if (node := source.producer()) else ())):
                return _as_outputs(source.name or "", forks.joined(self.scope.read(source)))
        except ModelError as error:
            self.refuse(f"output '{source.name}'", error)
            return {}

    def refuse(self, what: str, error: ModelError) -> None:
        step = "Change the model's inputs and outputs, or export it again."
        self.problems.append(Problem(f"{what}: {error}", step, is_unsupported=isinstance(error, UnsupportedError)))

    def node(self, node: onnx_ir.Node) -> None:
        if not self.unknown or all(self.unknown.isdisjoint(inner.inputs) for inner in _with_nested(node)):
            try:
                self.scope.trace_node(node)
                return
            except NodeError as error:
                self.problems.append(error.problem)
        self.find_unknown_operators(node, self.model.opset_imports, set())
        for value in node.outputs:
            self.assume_declared_type(value)

    def find_unknown_operators(self, node: onnx_ir.Node, opsets: Mapping[str, int], seen: set[object]) -> None:
        for inner in _with_nested(node):
            opset = definitions.opset_of(inner, opsets)
            definition = definitions.find_definition(inner, opset, self.model)
            if definition is None:
                problem = definitions.unknown_operator(inner, opset)
                if not (self.problems and self.problems[-1].fact.endswith(problem.summary)):
                    self.problems.append(problem)
            elif isinstance(definition, onnx_ir.Function) and definition not in seen:
                seen.add(definition)
                for called in definition:
                    self.find_unknown_operators(called, {**opsets, **definition.opset_imports}, seen)

    def assume_declared_type(self, value: onnx_ir.Value) -> None:
        """Let the nodes after a problem be checked too, where the model says what they are given."""
        shape = declared_shape(value)
        if shape is not None and isinstance(value.type, onnx_ir.TensorType):
            with contextlib.suppress(ModelError):
                extents = [axis if isinstance(axis, int) else Symbol(axis or "?").size for axis in shape]
                self.assumed.append(placeholder(dtype_of(value.type.dtype), extents))
                self.scope.bind(value, self.assumed[-1])
                return
        self.unknown.add(value)


def _as_outputs(name: str, item: Item) -> dict[str, Value]:
    if isinstance(item, Value):
        return {name: item}
    ranks = []
    for side in forks.sides(item):
        if not isinstance(side, Value):
            raise UnsupportedError(f"it is {describe(side)}, and an engine's outputs are tensors")
        ranks.append(side.rank)

    def with_greatest_rank(items: list[Item]) -> list[Value]:
        (x,) = tensors_of(*items)
        return [shaping.with_rank(x, max(ranks)), shaping.from_sizes([x.rank], ())]

    padded, rank = map(forks.joined, forks.on_each_side(with_greatest_rank, [item]))
    if not (isinstance(padded, Value) and isinstance(rank, Value)):
        raise ModelError("its element type differs between the branches of an If")
    return {name: padded, name + RANK_SUFFIX: rank}


def _with_nested(node: onnx_ir.Node) -> Iterator[onnx_ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == onnx_ir.AttributeType.GRAPH and not attribute.is_ref():
            yield from onnx_ir.traversal.RecursiveGraphIterator(attribute.as_graph())
