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
from stoker.quantize.samples import Samples, read_samples, samples_for
from stoker.runtime import Engine, RunError
from stoker.runtime.conversion import as_input
from stoker.runtime.signature import check_names, check_shape
from stoker.runtime.tables import NEXT_TOKEN
from stoker.samples import made_up_inputs
from stoker.verification.comparison import Bar, compare_all, compare_boxes
from stoker.verification.diagnosis import diagnose, save_fault
from stoker.verification.draws import with_draws_fixed
from stoker.verification.reference import Reference, downstream_of, nodes_within
from stoker.verification.replay import replay
from stoker.verification.report import Comparison, Report, Run
from stoker.vision.agreement import WIDEST_TIE, agreement
from stoker.vision.ends import Ends, engine_outputs, model_inputs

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


def _check_kinship(model: onnx.ModelProto, engine: Engine, ends: Ends) -> None:
    constants = {tensor.name for tensor in model.graph.initializer}
    theirs = [value.name for value in (*model.graph.input, *model.graph.output) if value.name not in constants]
    theirs = ends.engine_names(theirs, [value.name for value in model.graph.output])
    ours = [tensor.name for tensor in (*engine.inputs, *engine.outputs) if tensor.name not in constants]
    if set(ours) - set(theirs) == {NEXT_TOKEN}:
        raise OptionError('the engine gives only the last logits, unlike its model. Verify one without logits="last".')
    if set(ours) != set(theirs):
        raise OptionError(
            f"the engine was not built from this model: its inputs and outputs are {', '.join(ours)}, and the model's "
            f"are {', '.join(theirs)}."
        )


def _as_frames(engine: Engine, sample: Mapping[str, Array]) -> dict[str, Array]:
    """The sample, which is refused as the engine would refuse it, before the reference meets it."""
    check_names(engine.inputs, sample)
    for tensor in engine.inputs:
        check_shape(tensor, sample[tensor.name].shape)
    return {tensor.name: as_input(tensor, sample[tensor.name]) for tensor in engine.inputs}


def verify_engine(
    model: onnx.ModelProto,
    engine: Engine,
    inputs: Samples | None,
    tolerance: float | None,
    fault_path: str | os.PathLike[str] | None,
    judge: Reference | None = None,
) -> Report:
    ends = Ends.from_header(engine.header)
    _check_kinship(model, engine, ends)
    inputs = None if inputs is None else samples_for(engine.header, inputs)
    is_random, source = engine.header.get("is_random"), model
    judge = None if is_random else judge or Reference(model)
    reference, bar = judge, _bar(model, engine, tolerance)
    runs: list[Run] = []
    evaluated: dict[str, None] = {}
    worst: tuple[tuple[float, ...], onnx.ModelProto, Mapping[str, Array]] | None = None
    margin = min(_bar(model, engine, None).tolerance, WIDEST_TIE)
    for label, sample in _made_up(engine) if inputs is None else read_samples(inputs, engine.inputs, "input set"):
        fed, boxes = model_inputs(ends, _as_frames(engine, sample) if ends.frames else sample), None
        if reference is None or is_random:
            engine.seed(0)
            model = with_draws_fixed(source, fed)
            reference, label = Reference(model), f"{label}, with the engine's random numbers"
        try:
            got = engine.run(sample)
        except RunError as error:
            reference.run(fed)  # If this fails too, the inputs are at fault.
            outputs: tuple[Comparison, ...] = (Comparison("the run", False, f"{error}; error", math.inf, 0),)
        else:
            want = engine_outputs(ends, sample, reference.run(fed))
            evaluated |= reference.stood_in_for
            if ends.head:
                outputs, boxes = (), agreement(got, want, ends.selection.score_threshold, margin)
            else:
                ranked = downstream_of(model.graph, _RANKING, reference.sorted)
                chosen = downstream_of(model.graph, _CHOOSING, ranked)
                outputs = tuple(compare_all(got, want, bar, chosen=chosen, ranked=ranked))
        runs.append(Run(label, {name: array.shape for name, array in sample.items()}, outputs, boxes))
        badness = (not runs[-1].passed, boxes.wrong if boxes else 0, boxes.score_gaps if boxes else 0)
        if worst is None or badness > worst[0]:
            worst = badness, model, sample
    report = Report(engine.device, engine.header["precision"], tuple(runs), None, tuple(evaluated))
    if (total := report.detections) is not None:
        report = dataclasses.replace(report, overall=compare_boxes(total, bar, tolerance))
    fault = None
    # Two empty lists agree, whatever the engine has computed.
    if worst is not None and (not report.passed or (total is not None and not total.reference)):
        _, model, feed = worst
        if is_random:
            engine.seed(0)
        found = replay(model, engine, feed)
        fault = diagnose(model, engine, found)
        if report.passed:
            is_broken = fault is not None and fault.cause in ("wrong result", "overflow")
            layers = Comparison("layers", not is_broken, "broken ones", int(is_broken), 0)
            fault, report = fault if is_broken else None, dataclasses.replace(report, overall=(layers,))
        if fault is not None and fault_path is not None:
            save_fault(model, found, fault, Path(fault_path))
            fault = dataclasses.replace(fault, saved=str(fault_path))
    if is_random:
        engine.seed()
    return dataclasses.replace(report, fault=fault, reference=(judge or Reference).name)
