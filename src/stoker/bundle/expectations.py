"""What a bundle's self-test expects. It comes from evaluating the portable graph in NumPy, and so from no kernel."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np

from stoker.ir.dtypes import FLOATS, UINT8, Array
from stoker.ir.evaluate import EvaluationError, evaluate
from stoker.ir.graph import Model, Primitive, Value
from stoker.ir.primitives import NMS, MatMul, ReadSizes, Sort
from stoker.ir.sizes import Symbol
from stoker.runtime import Engine, RunError, TensorInfo
from stoker.runtime.carried import first_shape
from stoker.runtime.comparison import element_scales, field_scales, list_rows, matched, spare_rows
from stoker.runtime.conversion import as_input
from stoker.runtime.selftest import Stored, errors, sample
from stoker.runtime.session import with_own_ranks
from stoker.runtime.signature import check_names, check_profile, check_shape
from stoker.runtime.tables import Directory, linked_tensors
from stoker.samples import made_up_inputs

_TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 5e-2}
_QUANTIZED_TOLERANCE = 1e-1
_PERIOD = 2039
_SPARE_POSITIONS = 256
_SEEDS, _PROBES = 4, 3
_MOST_ENTRIES, _MOST_FIELDS_IN_ALL = 256, 1 << 15


def _tolerance(engine: Engine, model: Model) -> float:
    """Rounding to bytes at run time turns the least difference into a whole step."""
    values = (value for node in model.graph.walk() for value in node.outputs)
    if any(map(_is_rounded_to_bytes, values)):
        return _QUANTIZED_TOLERANCE
    halves = any(value.dtype in FLOATS and value.dtype.itemsize == 2 for value in model.graph.inputs)
    return max(_TOLERANCES.get(engine.header["precision"], _QUANTIZED_TOLERANCE), _TOLERANCES["fp16"] * halves)


def _is_rounded_to_bytes(value: Value) -> bool:
    is_from_floats = value.node is not None and any(operand.dtype in FLOATS for operand in value.node.inputs)
    is_byte = value.dtype.itemsize == 1 and value.dtype.kind != "b"
    return (is_byte and is_from_floats) or (isinstance(value.primitive, MatMul) and value.primitive.rounds_a)


def _outputs(model: Model, directory: Directory, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """With state, those of a sequence's first step. NumPy copies each cache whole, so they get a small capacity."""
    arrays = {number: inputs[name] for number, name in enumerate(model.input_names) if name in inputs}
    capacity = _SPARE_POSITIONS + max((size for array in arrays.values() for size in array.shape), default=0)
    for link in directory.links:
        shape = first_shape(link, min(capacity, directory.capacity), lambda number: arrays[number].shape)
        arrays[link.input] = np.zeros(shape, directory.inputs[link.input].dtype)
    results, linked = evaluate(model.graph, [arrays[number] for number in sorted(arrays)]), linked_tensors(directory)
    named = enumerate(zip(model.output_names, results, strict=True), len(arrays))
    return with_own_ranks({name: np.asarray(result) for number, (name, result) in named if number not in linked})


def _outputs_after(model: Model, *kinds: type[Primitive]) -> set[str]:
    """The outputs whose values or shapes depend on a primitive of these kinds."""
    found: set[Value | Symbol] = set()
    for node in model.graph.walk():
        inner = (value for body in node.primitive.bodies for value in body.outputs)
        if isinstance(node.primitive, kinds) or not found.isdisjoint([*node.inputs, *inner, *node.symbols()]):
            found.update(node.outputs, node.primitive.defines)
    return {name for name, value in zip(model.output_names, model.graph.outputs, strict=True) if value in found}


def _scales(output: Array, probes: Sequence[Array], tolerance: float) -> Array | None:
    """For a `sample` of an output: infinite where a probe differs abruptly. None if a probe has another shape."""
    if any(probe.shape != output.shape for probe in probes):
        return None
    scales = sample(np.maximum(element_scales(output), 1e-6) * (output.dtype.kind not in "iub"))
    for probe in probes:
        scales[errors(sample(probe), sample(output), scales) > 5 * tolerance] = np.inf
    return scales.astype(np.float32)


def _sure_entries(output: Array, probes: Sequence[Array], tolerance: float) -> tuple[Array, Array, list[int]]:
    """Some entries of a list that every probe has too, their fields' scales, and its least and greatest length."""
    rows, *others = (list_rows(each, output.shape) for each in (output, *probes))
    scales, lengths = field_scales(rows) * (output.dtype.kind not in "iub"), [len(each) for each in (rows, *others)]
    rows = rows[:: max(len(rows) // _MOST_ENTRIES, rows.size // _MOST_FIELDS_IN_ALL) + 1]
    for other in others:
        rows = rows[matched(other, rows, scales * tolerance)]
    return rows, scales, [min(lengths), max(lengths)]


def _is_count(output: Array, lengths: Container[int]) -> bool:
    """Whether it holds each image's number of detections."""
    return output.dtype.kind == "i" and output.size > 0 and output.shape[1:] in ((), (1,)) and output.sum() in lengths


def _for_inputs(engine: Engine, model: Model, inputs: Mapping[str, Array], tolerance: float) -> Stored:
    """Noise in the inputs shows what near ties decide: it changes those elements and entries abruptly."""
    directory = engine.file.directory
    outputs, random = _outputs(model, directory, inputs), np.random.default_rng(0)

    def nudged(array: Array) -> Array:
        if array.dtype == UINT8 and "frames" in engine.header and tolerance > _TOLERANCES["fp32"]:
            # Bytes have no small change, so some pixels move by a whole level.
            return array ^ (random.random(array.shape, np.float32) < 10 * tolerance)
        noise = 1 + tolerance / 10 * random.standard_normal(array.shape, np.float32)
        return np.asarray(array * noise).astype(array.dtype) if array.dtype in FLOATS else array

    detections, ranked = _outputs_after(model, NMS), _outputs_after(model, NMS, Sort, ReadSizes)
    if "detect" in engine.header:
        detections = set(outputs)
    lengths = {len(list_rows(x, x.shape)) for name, x in outputs.items() if name in detections and x.dtype in FLOATS}
    decides = bool(ranked) or any(value.dtype not in FLOATS for value in model.graph.outputs)
    probed = [
        _outputs(model, directory, {name: nudged(x) for name, x in inputs.items()}) for _ in range(_PROBES * decides)
    ]
    samples, scales, lists = {}, {}, {}
    for name, output in outputs.items():
        probes = [each[name] for each in probed]
        found = _scales(output, probes, tolerance)
        if found is not None and name in detections and _is_count(output, lengths):
            moved = max(np.abs(probe - output).max() for probe in probes) + spare_rows(int(output.sum()), tolerance)
            samples[name], scales[name] = sample(output), np.full_like(found, (int(moved) + 0.5) / tolerance)
        elif found is None or name in detections or (name in ranked and np.isinf(found).any()):
            samples[name], scales[name], lists[name] = _sure_entries(output, probes, tolerance)
        else:
            samples[name], scales[name] = sample(output), found
    shapes = {name: list(array.shape) for name, array in outputs.items()}
    return Stored(dict(inputs), shapes, samples, tolerance, scales, lists)


def _sure_outputs(stored: Stored) -> int:
    """How many outputs have something to compare."""
    return sum(bool(stored.samples[name].size and np.isfinite(stored.scales[name]).any()) for name in stored.shapes)


def _stateless(engine: Engine, tensors: Sequence[TensorInfo]) -> list[TensorInfo]:
    return [tensor for tensor in tensors if tensor.name not in engine.kept_names]


def _check_shapes(engine: Engine, inputs: Mapping[str, Array]) -> None:
    for tensor in _stateless(engine, engine.inputs):
        check_shape(tensor, inputs[tensor.name].shape)
    check_profile(engine.inputs, engine.profiles, {name: array.shape for name, array in inputs.items()}, None)


def expectations(
    engine: Engine, model: Model, inputs: Mapping[str, Array] | None, shapes: Mapping[str, Sequence[int]]
) -> Stored:
    tolerance, taken = _tolerance(engine, model), _stateless(engine, engine.inputs)
    if inputs is not None:
        check_names(taken, inputs)
        arrays = {tensor.name: as_input(tensor, inputs[tensor.name]) for tensor in taken}
        _check_shapes(engine, arrays)
        try:
            return _for_inputs(engine, model, arrays, tolerance)
        except EvaluationError as error:
            raise RunError(f"the model does not take the given inputs: {error}") from None
    trials: list[Stored] = []
    for seed in range(_SEEDS):
        # Values that repeat compress, which keeps the bundle small whatever the inputs' size.
        made_up = made_up_inputs(engine, shapes, seed, is_first_step=bool(engine.state))
        _check_shapes(engine, made_up)
        repeating = {name: np.resize(array.reshape(-1)[:_PERIOD], array.shape) for name, array in made_up.items()}
        try:
            trials.append(_for_inputs(engine, model, repeating, tolerance))
        except EvaluationError as error:
            advice = "Give the self-test real ones, with --input NAME=FILE."
            raise RunError(f"the model does not take made-up inputs: {error}\n  {advice}") from None
        if _sure_outputs(trials[-1]) == len(_stateless(engine, engine.outputs)):
            break
    return max(trials, key=_sure_outputs)
