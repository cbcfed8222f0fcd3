"""onnxruntime draws other random numbers than an engine, so it is given the engine's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from stoker.ir.dtypes import Array
from stoker.ir.evaluate import EvaluationError, evaluate
from stoker.ir.graph import Graph, Value
from stoker.ir.primitives import RandomState
from stoker.ir.trace import retrace
from stoker.onnx.importer import survey
from stoker.onnx.reading import read_model


def _draws(results: Iterable[Value], earlier: set[Value]) -> bool:
    """Whether the results depend on the random state, other than through the results of earlier source nodes."""
    pending, seen = list(results), set()
    while pending:
        value = pending.pop()
        if value.node is None or value in earlier or value in seen:
            continue
        nodes = [value.node, *(node for body in value.node.primitive.bodies for node in body.walk())]
        if any(isinstance(node.primitive, RandomState) for node in nodes):
            return True
        seen.add(value)
        pending += value.node.operands
    return False


def with_draws_fixed(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> onnx.ModelProto:
    """The model with constants for the results of its random nodes, as in an engine's first run after `seed(0)`.

    A random node in a function, an If or a Loop is replaced together with that. The constants come from NumPy.
    """
    source = read_model(model)
    found = survey(source, {name: (array.shape, array.shape) for name, array in inputs.items()})
    graph = found.model.graph
    values = {value.name: item for value, item in found.items.items() if value.graph is source.graph}
    fixed: dict[str, Value] = {}
    earlier: set[Value] = set()
    kept = []
    for node in model.graph.node:
        results = {name: value for name in node.output if name and isinstance(value := values.get(name), Value)}
        if len(results) == len(list(filter(None, node.output))) and _draws(results.values(), earlier):
            fixed |= results
        else:
            kept.append(node)
        earlier.update(results.values())
    try:
        wanted = retrace(Graph(graph.inputs, graph.nodes, tuple(fixed.values())), lambda *_: None, fold=False)
        arrays = evaluate(wanted, [inputs[name] for name in found.model.input_names])
    except EvaluationError:
        return model  # onnxruntime says what is wrong with the inputs.
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for name, array in zip(fixed, arrays, strict=True):
        copy.graph.node.append(onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array)))
    copy.graph.node.extend(kept)
    return copy
