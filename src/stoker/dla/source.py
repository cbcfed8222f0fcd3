"""From the user's model to a `Network`: names for every node, fixed shapes, pins and folded constants."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from stoker.dla.network import DLA, GPU, Network, PlanLayer, PlanTensor, live_layers
from stoker.errors import ModelError, OptionError, UnsupportedError
from stoker.ir.encoded import derived_array
from stoker.ir.graph import Value
from stoker.onnx.importer import Survey, survey
from stoker.onnx.problems import error_for
from stoker.onnx.trial import facts_of

DEVICE_PIN = "stoker.device"
OLDEST_OPSET = 11
# Inputs that older opsets had as attributes. Layers hold them as attributes, whatever the opset.
_ATTRIBUTE_INPUTS = {"Squeeze": "axes", "Unsqueeze": "axes", "Split": "split"}


@dataclass(frozen=True)
class SourceNode:
    """A node of the user's model, with the names of the nodes that read it. A folded one has a constant result."""

    name: str
    op: str
    readers: tuple[str, ...]
    folded: bool


def read_network(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], pins: Mapping[str, str]
) -> tuple[Network, tuple[SourceNode, ...]]:
    model = _modernised(model)
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    _check_shapes(inputs, shapes)
    found = survey(model, {name: (shape, shape) for name, shape in shapes.items()})
    # An operator that Stoker lacks is no error here: the board may have a plugin for it, and it goes to the GPU.
    if contradictions := [problem for problem in found.problems if not problem.is_unsupported]:
        raise error_for(contradictions)
    facts = facts_of(found)
    tensors: dict[ir.Value, PlanTensor] = {}

    def tensor(value: ir.Value) -> PlanTensor:
        if value not in tensors:
            name = value.name or ""
            if known := facts.get(name):
                tensors[value] = PlanTensor(name, known.dtype, known.shape, known.constant)
            else:
                sizes = None if value.shape is None else (None,) * len(value.shape)
                tensors[value] = PlanTensor(name, (value.dtype or ir.DataType.FLOAT).numpy(), sizes)
        return tensors[value]

    names = _unique_names(graph)
    devices = _resolve_pins(list(names.values()), pins)
    layers, nodes = [], []
    for node, name in names.items():
        if node.op_type == "DequantizeLinear":
            _fold_weights(node, found, tensors)
        outputs = tuple(tensor(value) for value in node.outputs)
        folded = all(output.constant is not None for output in outputs)
        nodes.append(SourceNode(name, node.op_type, tuple(names[n] for n in node.successors() if n in names), folded))
        if folded:
            continue
        operands = [tensor(value) if value is not None and value.name else None for value in node.inputs]
        attributes = {key: _attribute_value(attribute) for key, attribute in node.attributes.items()}
        moved = "axes" if node.op_type.startswith("Reduce") else _ATTRIBUTE_INPUTS.get(node.op_type)
        if moved and len(operands) == 2 and operands[1] is not None and operands[1].constant is not None:
            if operands[1].size:
                attributes[moved] = operands[1].constant.reshape(-1).tolist()
            del operands[1]
        pin = devices.get(name) or node.metadata_props.get(DEVICE_PIN, "").upper() or None
        captured = tuple(tensor(value) for value in dict.fromkeys(_captured(node, graph)))
        opset = model.opset_imports.get(node.domain, 1)
        op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        layers.append(
            PlanLayer(name, op, tuple(operands), outputs, attributes, opset, name, pin, False, node.domain, captured)
        )
    results = tuple(tensor(value) for value in graph.outputs)
    network = Network(
        live_layers(layers, results),
        tuple(map(tensor, inputs)),
        results,
        model.opset_imports[""],
        dict(model.metadata_props),
    )
    return network, tuple(nodes)


def _fold_weights(node: ir.Node, found: Survey, tensors: dict[ir.Value, PlanTensor]) -> None:
    """The importer keeps weights as bytes, for integer kernels. The DLA's builder wants the numbers."""
    result = found.items.get(node.outputs[0])
    array = derived_array(result) if isinstance(result, Value) else None
    if array is not None:
        tensors[node.outputs[0]] = PlanTensor(node.outputs[0].name or "", array.dtype, array.shape, array)


def _modernised(model: ir.Model) -> ir.Model:
    if not model.graph.outputs or "" not in model.opset_imports:
        raise ModelError("the model has no outputs or no ONNX opset. Check that the file is a complete ONNX model.")
    if model.functions:
        model = InlinePass()(model.clone()).model
    if model.opset_imports[""] >= OLDEST_OPSET:
        return model
    try:
        model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OLDEST_OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"export the model with opset {OLDEST_OPSET} or later; converting it: {error}"
        ) from error
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if (node.domain, node.op_type) == ("", "Resize"):
            _keep_old_resize(node)
    return model


def _keep_old_resize(node: ir.Node) -> None:
    """ONNX's converter leaves a Resize with opset 11's defaults, which sample elsewhere than the older ones did."""
    given = None if node.inputs[2] is None else ir.convenience.get_const_tensor(node.inputs[2])
    scales = [] if given is None else given.numpy().tolist()
    # The nearest pixel was the one before when enlarging, and the one after when shrinking.
    rounds_up = any(0 < scale < 1 and 1 / scale % 1 for scale in scales)
    if rounds_up and max(scales) > 1 and node.attributes.get_string("mode", "nearest") == "nearest":
        raise UnsupportedError(
            f"export the model with opset {OLDEST_OPSET} or later: '{node.name}' both shrinks and enlarges."
        )
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if rounds_up else "floor"))


def _check_shapes(inputs: Sequence[ir.Value], shapes: Mapping[str, Sequence[int]]) -> None:
    declared = {str(value.name): value.shape for value in inputs}
    for name, shape in shapes.items():
        if name not in declared:
            raise OptionError(f"the model has no input '{name}'. Its inputs are: {', '.join(declared)}.")
        own = declared[name]
        if own is not None and (
            len(own) != len(shape)
            or any(isinstance(size, int) and 0 < size != given for size, given in zip(own, shape, strict=True))
        ):
            raise OptionError(f"input '{name}' has shape {own}, which {list(shape)} does not fit.")


def _unique_names(graph: ir.Graph) -> dict[ir.Node, str]:
    names: dict[ir.Node, str] = {}
    taken: set[str] = set()
    for index, node in enumerate(graph):
        name = node.name or f"{node.op_type}_{index}"
        while name in taken:
            name = f"{name}_{index}"
        taken.add(name)
        names[node] = name
    return names


def _resolve_pins(names: Sequence[str], pins: Mapping[str, str]) -> dict[str, str]:
    """The device of each pinned layer. An exact name wins over a pattern, and a later pattern over an earlier one."""
    devices = {}
    for pattern, device in sorted(pins.items(), key=lambda pin: pin[0] in names):
        if device.upper() not in (DLA, GPU):
            raise OptionError(f"cannot place '{pattern}' on '{device}'. Choose from: {DLA}, {GPU}.")
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            nearest = ", ".join(get_close_matches(pattern, names, cutoff=0))
            raise OptionError(f"no layer matches '{pattern}'. The nearest names are: {nearest}.")
        devices.update(dict.fromkeys(matches, device.upper()))
    return devices


def _attribute_value(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.GRAPH:
        return ir.serde.serialize_graph(attribute.value)
    if attribute.type == ir.AttributeType.TENSOR:
        return onnx.numpy_helper.from_array(np.asarray(attribute.value.numpy()))
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def _captured(node: ir.Node, graph: ir.Graph) -> Iterator[ir.Value]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in ir.traversal.RecursiveGraphIterator(attribute.value):
                yield from (value for value in inner.inputs if value is not None and value.graph is graph)
