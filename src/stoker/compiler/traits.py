"""Facts about a model that the engine's header records, for the tools that run it without its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stoker.ir import sizes
from stoker.ir.dtypes import INTEGERS
from stoker.ir.graph import Model, Value
from stoker.ir.primitives import Gather, Map, RandomState, Reshape, View
from stoker.ir.sizes import Symbol
from stoker.optimize.rows import rows_are_independent


def describe(model: Model, hints: Mapping[Symbol, int]) -> dict[str, Any]:
    inputs = dict(zip(model.input_names, model.graph.inputs, strict=True))
    limits = _index_limits(model, hints)
    return {
        "rows_independent": rows_are_independent(model.graph),
        "is_random": any(isinstance(node.primitive, RandomState) for node in model.graph.walk()),
        "usual_shapes": {name: [sizes.evaluate(n, hints) for n in value.shape] for name, value in inputs.items()},
        "index_limits": {name: limits[value] for name, value in inputs.items() if value in limits},
        "output_limits": _output_limits(model),
    }


def _output_limits(model: Model) -> dict[str, int]:
    """The most elements that each output can have, where the profiles bound that."""
    outputs = zip(model.output_names, model.graph.outputs, strict=True)
    greatest = {name: sizes.bounds(value.count)[1] for name, value in outputs}
    return {name: int(count) for name, count in greatest.items() if count < sizes.LARGEST}


def _index_limits(model: Model, hints: Mapping[Symbol, int]) -> dict[Value, int]:
    """For each value that is used as an index, such as token ids, the length of the shortest table that it indexes."""
    limits: dict[Value, int] = {}
    for node in model.graph.walk():
        if isinstance(node.primitive, Gather):
            for index, extent in zip(node.inputs[1:], node.inputs[0].shape, strict=True):
                source, length = _source(index), sizes.evaluate(extent, hints)
                limits[source] = min(length, limits.get(source, length))
    return limits


def _source(value: Value) -> Value:
    while value.node is not None:
        primitive = value.node.primitive
        is_cast = isinstance(primitive, Map) and primitive.op == "cast" and value.node.inputs[0].dtype in INTEGERS
        if not (is_cast or isinstance(primitive, View | Reshape)):
            break
        value = value.node.inputs[0]
    return value
