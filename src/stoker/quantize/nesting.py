"""What lets the layers inside functions, and inside the bodies of If, Loop and Scan, be calibrated like any other."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Container, Iterator

import onnx_ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from stoker.ir.dtypes import Array
from stoker.onnx.custom import define_operator
from stoker.onnx.definitions import USER_OPERATORS
from stoker.onnx.reading import domain_named
from stoker.onnx.registry import find_schema
from stoker.onnx.writing import GraphBuilder
from stoker.runtime.host_calls import REGISTERED

_DOMAIN = "stoker.calibration"


def values_of(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    written = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *written]))


def with_distinct_names(model: onnx_ir.Model) -> onnx_ir.Model:
    """The model with its functions inlined, and no name shared between two bodies, since ranges go by name."""
    if not model.functions and len(list(model.graphs())) == 1:
        return model

    def is_called(function: onnx_ir.Function) -> bool:
        key = domain_named(function.domain), function.name
        return key not in USER_OPERATORS and find_schema(*key, model.opset_imports.get(function.domain, 1)) is None

    model = model.clone()
    if model.functions:
        model = RemoveUnusedOpsetsPass()(InlinePass(is_called)(model).model).model
    values = [value for graph in model.graphs() for value in values_of(graph) if value.name]
    names, seen = GraphBuilder({value.name or "" for value in values}), set()
    for value in values:
        if value.name in seen:
            value.name = names.unique(value.name or "")
        seen.add(value.name)
    return model


@contextlib.contextmanager
def tapped(model: onnx_ir.Model, names: Container[str], note: Callable[[str, Array], None]) -> Iterator[onnx_ir.Model]:
    """A model that also gives these tensors: as outputs, or from inside a body to `note`, each time that it runs."""
    model, operator = model.clone(), f"Tap{uuid.uuid4().hex}"
    main, *bodies = model.graphs()
    written = (value for node in main for value in node.outputs)
    main.outputs.extend([value for value in written if value.name in names and not value.is_graph_output()])
    for body in bodies:
        for value in (value for value in values_of(body) if value.name in names):
            uses, tap = list(value.uses()), onnx_ir.node(operator, [value], {"tensor": value.name}, domain=_DOMAIN)
            tap.outputs[0].name = f"{value.name}/{operator}"
            body.append(tap)
            for reader, place in uses:
                reader.replace_input_with(place, tap.outputs[0])
    if bodies:
        main.sort()

    def pass_on(array: Array, tensor: str) -> Array:
        note(tensor, array)
        return array

    define_operator(operator, _DOMAIN, None, pass_on, lambda x, tensor: [(x.dtype, x.shape)])
    try:
        yield model
    finally:
        del USER_OPERATORS[_DOMAIN, operator], REGISTERED[f"{_DOMAIN}.{operator}"]
