"""Replays each of an engine's layers in onnxruntime, on the very inputs that the engine gave it.

So a layer answers for its own error only, however much the layers before it have added up.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from stoker.ir.dtypes import HALVES, Array, DType
from stoker.onnx.writing import value_info
from stoker.quantize.encodings import Encoding
from stoker.runtime import Engine, RunError
from stoker.runtime.context import Pause
from stoker.verification.reference import Reference, ReferenceFailure, names_read
from stoker.vision.ends import Ends, model_inputs

_REPLAYED = "{} (replayed)"


@dataclass(frozen=True)
class Observation:
    """A source tensor as a layer of the engine left it in memory."""

    name: str
    array: Array
    stored: DType
    precision: str
    """Of the layer."""
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Replay:
    observations: Mapping[str, Observation]
    """In the order of the source graph."""
    given: Mapping[str, Array]
    """What the layers read: the inputs, and the observed tensors."""
    expected: Mapping[str, Array]
    """Each tensor, as onnxruntime computes it from the nearest given ones."""


def _observe(engine: Engine, inputs: Mapping[str, Array]) -> dict[str, Observation]:
    encodings = engine.header.get("encodings", {})
    found: dict[str, Observation] = {}

    def note(pause: Pause) -> None:
        precision = engine.layers[pause.layer]["precision"]
        for name, array in pause.read().items():
            if name in encodings:
                source, encoding = encodings[name]["source"], Encoding.from_json(encodings[name])
                # A tensor that is stored as floats too is judged as such, and its bytes with the layers that read them.
                found.setdefault(source, Observation(source, encoding.decode(array), array.dtype, precision, encoding))
            else:
                wide = array.astype(np.float32) if array.dtype in HALVES else array
                found[name] = Observation(name, wide, array.dtype, precision)

    try:
        outputs = engine.run(inputs, observer=note)
    except RunError:
        return found  # The layers before the failure may well show its cause.
    if "detect" in engine.header:
        return found  # Its outputs are none of the model's tensors, even where they share a name.
    rest = {name: Observation(name, x, x.dtype, engine.header["precision"]) for name, x in outputs.items()}
    return rest | found


def _giving_everything(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:], copy.graph.value_info[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for node in copy.graph.node for name in node.output if name)
    return copy


def replay(model: onnx.ModelProto, engine: Engine, given_to_engine: Mapping[str, Array]) -> Replay:
    exposed, ends = _giving_everything(model), Ends.from_header(engine.header)
    inputs = model_inputs(ends, given_to_engine)
    plain = {name: x for name, x in Reference(exposed).run(inputs).items() if isinstance(x, np.ndarray)}
    observed = _observe(engine, given_to_engine)
    observations = {name: observed[name] for name in plain if name in observed}
    with np.errstate(over="ignore"):
        given = {
            name: item.array.astype(plain[name].dtype, copy=False)
            for name, item in observations.items()
            if item.array.shape == plain[name].shape
        }
    # Each observed tensor becomes an input, and the node that computed it writes under another name.
    for node in exposed.graph.node:
        node.output[:] = [_REPLAYED.format(name) if name in given else name for name in node.output]
    for output in exposed.graph.output:
        output.name = _REPLAYED.format(output.name) if output.name in given else output.name
    exposed.graph.input.extend(value_info(name, array.dtype, array.shape) for name, array in given.items())
    try:
        results = Reference(exposed).run({**inputs, **given})
        expected = {name: results[_REPLAYED.format(name) if name in given else name] for name in plain}
    except ReferenceFailure:
        expected = plain  # A wrong index or size stops onnxruntime, and then only whole runs can be compared.
    return Replay(observations, {**inputs, **given}, expected)


def nodes_behind(graph: onnx.GraphProto, tensor: str, given: Mapping[str, Array]) -> list[onnx.NodeProto]:
    """The nodes that compute a tensor from the given ones, in their order."""
    wanted, found = {tensor}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            found.append(node)
            wanted.update(name for name in names_read(node) if name not in given)
    return found[::-1]
