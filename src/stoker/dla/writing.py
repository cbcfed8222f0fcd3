"""From a `Network` back to ONNX, in a chosen opset."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir
from onnx import helper

from stoker.dla.network import Network, PlanLayer, PlanTensor
from stoker.errors import UnsupportedError
from stoker.onnx.writing import GraphBuilder, value_info

_SINGLE_AXIS_SOFTMAX = 13
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def to_model(network: Network) -> onnx.ModelProto:
    opset = network.opset
    layers, builder = [written for layer in network.layers for written in in_opset(layer, opset)], GraphBuilder()
    used = [*(tensor for layer in layers for tensor in layer.operands), *network.outputs]
    builder.nodes += map(to_node, layers)
    builder.initializers |= {x.name: onnx_ir.Tensor(x.constant, name=x.name) for x in used if x.constant is not None}
    inputs, outputs = ([value_info(x.name, x.dtype, x.sizes) for x in end] for end in (network.inputs, network.outputs))
    model = builder.to_proto(inputs, outputs, {"": opset} | {x.domain: x.opset for x in layers if x.domain})
    helper.set_model_props(model, dict(network.metadata))
    return model


def to_node(layer: PlanLayer) -> onnx.NodeProto:
    inputs = [tensor.name if tensor else "" for tensor in layer.inputs]
    op = layer.op.rpartition(".")[2]
    node = helper.make_node(op, inputs, [tensor.name for tensor in layer.outputs], layer.name, domain=layer.domain)
    node.attribute.extend(helper.make_attribute(*item) for item in layer.attributes.items() if item[1] != [])
    return node


def _constant(layer: PlanLayer, role: str, value: np.ndarray) -> PlanTensor:
    return PlanTensor(f"{layer.name}/{role}", value.dtype, value.shape, value)


def in_opset(layer: PlanLayer, opset: int) -> Iterator[PlanLayer]:
    """Layers that mean in `opset` what `layer` means in its own."""
    if layer.domain:
        yield layer
    elif layer.op in _SOFTMAXES and (layer.opset < _SINGLE_AXIS_SOFTMAX) != (opset < _SINGLE_AXIS_SOFTMAX):
        yield from _softmax_along_last_axis(layer)
    else:
        yield _respelled(layer, opset)


def _softmax_along_last_axis(layer: PlanLayer) -> Iterator[PlanLayer]:
    # Before opset 13 softmax normalises every axis from `axis` onwards. The two meanings agree on the last axis.
    old = layer.opset < _SINGLE_AXIS_SOFTMAX
    axis, x = layer.axis(1 if old else -1), layer.x
    if x.sizes is not None and all(size == 1 for size in x.sizes[axis + 1 :]):
        yield replace(layer, attributes={"axis": axis})
        return
    if old or x.sizes is None:
        raise UnsupportedError(f"cannot change the opset of '{layer.name}' ({layer.op}), whose axis is not the last.")
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    before, after = (PlanTensor(f"{layer.name}/{role}", x.dtype, None) for role in ("swapped", "normalised"))
    swap = replace(layer, op="Transpose", attributes={"perm": order})
    yield replace(swap, name=f"{layer.name}/swap", outputs=(before,))
    yield replace(layer, inputs=(before,), outputs=(after,), attributes={"axis": x.rank - 1})
    yield replace(swap, name=f"{layer.name}/swap_back", inputs=(after,))


def _respelled(layer: PlanLayer, opset: int) -> PlanLayer:
    problem = f"'{layer.name}' ({layer.op}) cannot be written in opset {opset}"
    advice = f"Export the model from its framework with opset {opset}."
    try:
        schema, own = (onnx.defs.get_schema(layer.op, version) for version in (opset, layer.opset))
    except onnx.defs.SchemaError as error:
        raise UnsupportedError(f"{problem}, which lacks that operator. {advice}") from error
    inputs, attributes = list(layer.inputs), dict(layer.attributes)
    if layer.op == "Split" and all(tensor.static for tensor in layer.outputs):
        inputs, axis = inputs[:1], layer.axis(0)
        attributes = {"axis": axis, "split": [tensor.shape[axis] for tensor in layer.outputs]}
    if layer.op == "Reshape" and layer.y.static and layer.y.size:
        inputs, attributes = [layer.x, _constant(layer, "shape", np.array(layer.y.shape, np.int64))], {}
    if attributes.get("axes"):
        attributes.pop("noop_with_empty_axes", None)
    if layer.op == "Resize" and opset < 13:
        # Opset 11 wants empty tensors where later ones leave `roi` and `scales` out.
        inputs[1:3] = [tensor or _constant(layer, "empty", np.zeros(0, np.float32)) for tensor in inputs[1:3]]
    for name in [name for name in attributes if name not in schema.attributes]:
        value = attributes.pop(name)
        default = own.attributes[name].default_value if name in own.attributes else onnx.AttributeProto()
        if name in (parameter.name for parameter in schema.inputs):
            inputs[1:] = [_constant(layer, name, np.array(value, np.int64))]
        elif not (name == "dilations" and set(value) == {1}) and helper.make_attribute(name, value) != default:
            raise UnsupportedError(f"{problem}, which lacks its attribute {name}={value}. {advice}")
    return replace(layer, inputs=tuple(inputs), attributes=attributes)
