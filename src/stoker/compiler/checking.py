"""Everything that can be said of a model without building it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir

from stoker.compiler import sizing
from stoker.compiler.options import Shapes
from stoker.compiler.profiles import Extents, overall_ranges, read_profiles
from stoker.errors import ModelError
from stoker.ir import sizes
from stoker.ir.graph import Model, Value
from stoker.ir.sizes import Symbol
from stoker.onnx.conformance import checker_findings
from stoker.onnx.importer import Survey, survey
from stoker.onnx.inputs import declared_shape, graph_inputs
from stoker.onnx.problems import Problem
from stoker.onnx.reading import model_path, read_model

# How far a suggested range reaches: a batch up to this many, and another axis up to this multiple of its optimum size.
_LARGEST_BATCH, _GROWTH = 8, 4


@dataclass(frozen=True)
class TensorSummary:
    """A free axis is its name or formula. What a problem has left unknown is None."""

    name: str
    dtype: str | None
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Report:
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...] = ()
    inputs: tuple[TensorSummary, ...] = ()
    outputs: tuple[TensorSummary, ...] = ()
    shapes: tuple[tuple[str, tuple[Extents, ...]], ...] = ()
    """For each input with free axes, a least, an optimum and a greatest shape that the model accepts."""

    @property
    def free_axes(self) -> list[str]:
        return list({axis: None for tensor in self.inputs for axis in tensor.shape or () if isinstance(axis, str)})


def check_model(source: str, shapes: Shapes | None = None) -> Report:
    try:
        path = model_path(source)
        model = read_model(path)
    except ModelError as error:
        fact, _, next_step = str(error).partition("\n")
        return Report((Problem(fact.removesuffix("."), next_step.strip()),))
    found = survey(model, overall_ranges(read_profiles(shapes, model)))
    return Report(
        found.problems,
        (*found.warnings, *(f"ONNX's checker: {finding}" for finding in checker_findings(path, model))),
        tuple(_tensor(value, found) for value in graph_inputs(model.graph)),
        tuple(_tensor(value, found) for value in model.graph.outputs),
        _fitting_shapes(found.model),
    )


def _tensor(source: onnx_ir.Value, found: Survey) -> TensorSummary:
    name, item = source.name or "", found.items.get(source)
    if isinstance(item, Value):
        return TensorSummary(name, item.dtype.name, tuple(n if isinstance(n, int) else repr(n) for n in item.shape))
    declared = declared_shape(source)
    shape = None if declared is None else tuple("?" if axis is None else axis for axis in declared)
    return TensorSummary(name, source.dtype.numpy().name if source.dtype else None, shape)


def _fitting_shapes(model: Model) -> tuple[tuple[str, tuple[Extents, ...]], ...]:
    optimum = sizing.size_hints(model, [])
    conditions = [condition for condition in sizing.conditions(model) if sizes.evaluate(condition, optimum)]

    def moved(targets: Mapping[Symbol, int]) -> dict[Symbol, int]:
        """The size hints, with each axis in turn as near to its target as the model allows."""
        point = dict(optimum)
        for symbol, target in targets.items():
            size = int(min(max(target, symbol.low), symbol.high))
            while size != point[symbol] and not all(sizes.evaluate(c, point | {symbol: size}) for c in conditions):
                size = min(2 * size, point[symbol]) if size < point[symbol] else max(size // 2, point[symbol])
            point[symbol] = size
        return point

    free = [symbol for value in model.graph.inputs for size in value.shape if (symbol := sizes.as_symbol(size))]
    greatest = {symbol: max(optimum[symbol] * _GROWTH, _LARGEST_BATCH) for symbol in free}
    points = moved(dict.fromkeys(free, 1)), optimum, moved(greatest)
    return tuple(
        (name, tuple(tuple(sizes.evaluate(size, point) for size in value.shape) for point in points))
        for name, value in zip(model.input_names, model.graph.inputs, strict=False)
        if sizes.static(value.shape) is None
    )
