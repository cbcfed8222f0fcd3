"""onnxruntime, as the independent judge of what a model means, with NumPy for the nodes that it lacks."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir

from stoker.ir.dtypes import Array
from stoker.ir.evaluate import EvaluationError, evaluate
from stoker.ir.primitives import NMS, Sort
from stoker.onnx.importer import import_model
from stoker.onnx.writing import GraphBuilder
from stoker.runtime import StokerError


class ReferenceFailure(StokerError):
    """onnxruntime is missing, or the model cannot be run."""


def _session(model: onnx.ModelProto) -> Any:
    """With onnxruntime's own optimiser off, so that each node means just what it says. None if it refuses the model."""
    try:
        module = importlib.import_module("onnxruntime")
    except ImportError:
        module = None
    # Under `python -m stoker.onnxruntime`, that module is Stoker itself.
    if (onnxruntime := getattr(module, "__wrapped__", module)) is None:
        raise ReferenceFailure("verifying needs onnxruntime. Install Stoker with its [verify] extra.")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with contextlib.suppress(Exception):  # Its exceptions share no other base.
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return None


class Reference:
    """Runs a model whole in onnxruntime. If that lacks one of its nodes, it runs the others one by one."""

    name = "onnxruntime"

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._session = model, _session(model)
        self.stood_in_for: dict[str, None] = {}
        """The operators that were evaluated in NumPy, from Stoker's own definitions."""
        self.sorted: set[str] = set()
        """The outputs of those that sort, as a plugin for NMS does."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        graph = self._model.graph
        names = [output.name for output in graph.output]
        if self._session is not None:
            try:
                return dict(zip(names, self._session.run(names, dict(inputs)), strict=True))
            except Exception as error:
                raise ReferenceFailure(
                    f"onnxruntime cannot run the model on these inputs: {error}\n"
                    "  Give valid ones with --input NAME=FILE."
                ) from None
        known: dict[str, Any] = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        known.update(inputs)
        last_reader = {name: number for number, node in enumerate(graph.node) for name in names_read(node)}
        kept = set(names)
        for number, node in enumerate(graph.node):
            known.update(self._run_node(node, known))
            for name in names_read(node):
                if last_reader[name] == number and name not in kept:
                    known.pop(name, None)
        return {name: known[name] for name in names}

    def _run_node(self, node: onnx.NodeProto, known: Mapping[str, Any]) -> dict[str, Any]:
        alone, names = _with_operands(node, known, self._model), list(filter(None, node.output))
        if (session := _session(alone)) is not None:
            with contextlib.suppress(Exception):  # It cannot give every type as an array.
                return dict(zip(names, session.run(names, {}), strict=True))
        try:
            graph = import_model(onnx_ir.from_proto(alone), {}).graph
            results = evaluate(graph, [])
        except (StokerError, EvaluationError) as error:
            raise ReferenceFailure(
                f"neither onnxruntime nor NumPy can run the {node.op_type} node that gives '{names[0]}': {error}"
            ) from None
        self.stood_in_for[node.op_type] = None
        if "nms" in node.op_type.lower() or any(isinstance(each.primitive, Sort | NMS) for each in graph.walk()):
            self.sorted.update(names)
        return dict(zip(names, map(np.asarray, results), strict=True))


def _with_operands(node: onnx.NodeProto, known: Mapping[str, Any], model: onnx.ModelProto) -> onnx.ModelProto:
    """A model of one node, whose operands are constants."""
    builder = GraphBuilder(known)
    for name in filter(known.__contains__, dict.fromkeys(names_read(node))):
        if isinstance(known[name], list):
            items = [builder.constant(item) for item in known[name]]
            builder.nodes.append(
                onnx.helper.make_node("SequenceConstruct" if items else "SequenceEmpty", items, [name])
            )
        else:
            builder.initializers[name] = onnx_ir.Tensor(np.asarray(known[name]), name=name)
    builder.nodes.append(node)
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    alone = builder.to_proto([], outputs, {opset.domain: opset.version for opset in model.opset_import})
    alone.functions.extend(model.functions)
    return alone


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of the graphs nested in them."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_within(attribute.g.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    return [name for inner in nodes_within([node]) for name in inner.input if name]


def downstream_of(graph: onnx.GraphProto, operators: Iterable[str], tensors: Iterable[str]) -> set[str]:
    """The tensors that depend on a node with one of these operators, or on one of these tensors."""
    wanted, found = set(operators), set(tensors)
    for node in graph.node:
        if any(inner.op_type in wanted for inner in nodes_within([node])) or not found.isdisjoint(names_read(node)):
            found.update(node.output)
    return found
