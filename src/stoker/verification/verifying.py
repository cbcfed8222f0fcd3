"""Runs an engine and onnxruntime side by side."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx

from stoker.errors import OptionError
from stoker.ir.dtypes import Array
from stoker.quantize.samples import Samples, read_samples
from stoker.runtime import Engine, RunError
from stoker.samples import made_up_inputs
from stoker.verification.comparison import Bar, compare_all
from stoker.verification.diagnosis import diagnose, save_fault
from stoker.verification.draws import with_draws_fixed
from stoker.verification.reference import Reference, downstream_of, nodes_within
from stoker.verification.replay import replay
from stoker.verification.report import Comparison, Report, Run

_BARS = {
    "fp32": Bar(1e-3),
    "tf32": Bar(2e-2),
    "fp16": Bar(2e-2),
    "rounded at run time": Bar(5e-2, channel_tolerance=0.2),
    "bf16": Bar(5e-2, by_norm=True),
    "int8": Bar(0.15, by_norm=True),
    "fp8": Bar(0.15, by_norm=True),
    "int4": Bar(0.4, by_norm=True),
}
_RANKING = ("NonMaxSuppression", "TopK")
_CHOOSING = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "QuantizeLinear")
_SIZES = ("smallest", "usual", "largest")


def _rounds(node: onnx.NodeProto) -> bool:
    return node.op_type.endswith("uantizeLinear") or any(
        x.name == "accuracy_level" and x.i == 4 for x in node.attribute
    )


def _bar(model: onnx.ModelProto, engine: Engine, tolerance: float | None) -> Bar:
    """That of the lowest precision anywhere in the engine or the model."""
    kinds = {
        engine.header["precision"],
        engine.header.get("weight_type"),
        *(word for pin in engine.header.get("pins", {}).values() for word in pin.values()),
    }
    if any(map(_rounds, nodes_within(model.graph.node))):
        kinds.add("rounded at run time")
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer):
        kinds.add("fp16")
    bar = [bar for kind, bar in _BARS.items() if kind in kinds][-1]
    return bar if tolerance is None else dataclasses.replace(bar, tolerance=tolerance)


def _made_up(engine: Engine) -> Iterator[tuple[str, dict[str, Array]]]:
    """Inputs at each profile's usual, smallest and largest shapes."""
    seen = []
    for number, profile in enumerate(engine.profiles or ({},)):
        for at in (1, 0, 2):
            shapes = {name: tuple(bounds[at]) for name, bounds in profile.items()}
            if shapes not in seen:
                seen.append(shapes)
                where = f" of profile {number}" if len(engine.profiles) > 1 else ""
                yield f"made-up inputs at the {_SIZES[at]} shapes{where}", made_up_inputs(engine, shapes)


def _check_kinship(model: onnx.ModelProto, engine: Engine) -> None:
    constants = {tensor.name for tensor in model.graph.initializer}
    theirs = [value.name for value in (*model.graph.input, *model.graph.output) if value.name not in constants]
    ours = [tensor.name for tensor in (*engine.inputs, *engine.outputs) if tensor.name not in constants]
    if set(ours) != set(theirs):
        raise OptionError(
            f"the engine was not built from this model: its inputs and outputs are {', '.join(ours)}, and the model's "
            f"are {', '.join(theirs)}."
        )


def verify_engine(
    model: onnx.ModelProto,
    engine: Engine,
    inputs: Samples | None,
    tolerance: float | None,
    fault_path: str | os.PathLike[str] | None,
) -> Report:
    _check_kinship(model, engine)
    is_random, source = engine.header.get("is_random"), model
    reference, bar = None if is_random else Reference(model), _bar(model, engine, tolerance)
    runs: list[Run] = []
    evaluated: dict[str, None] = {}
    failing: tuple[onnx.ModelProto, Mapping[str, Array]] | None = None
    for label, sample in _made_up(engine) if inputs is None else read_samples(inputs, engine.inputs, "input set"):
        if reference is None or is_random:
            engine.seed(0)
            model = with_draws_fixed(source, sample)
            reference, label = Reference(model), f"{label}, with the engine's random numbers"
        try:
            got = engine.run(sample)
        except RunError as error:
            reference.run(sample)  # If this fails too, the inputs are at fault.
            outputs: tuple[Comparison, ...] = (Comparison("the run", False, f"{error}; error", math.inf, 0),)
        else:
            want = reference.run(sample)
            evaluated |= reference.stood_in_for
            ranked = downstream_of(model.graph, _RANKING, reference.sorted)
            chosen = downstream_of(model.graph, _CHOOSING, ranked)
            outputs = tuple(compare_all(got, want, bar, chosen=chosen, ranked=ranked))
        runs.append(Run(label, {name: array.shape for name, array in sample.items()}, outputs))
        if failing is None and not runs[-1].passed:
            failing = model, sample
    fault = None
    if failing is not None:
        model, feed = failing
        if is_random:
            engine.seed(0)
        found = replay(model, engine, feed)
        fault = diagnose(model, engine, found)
        if fault is not None and fault_path is not None:
            save_fault(model, found, fault, Path(fault_path))
            fault = dataclasses.replace(fault, saved=str(fault_path))
    if is_random:
        engine.seed()
    return Report(engine.device, engine.header["precision"], tuple(runs), fault, tuple(evaluated))
