"""Turning layers into an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from stoker.onnx.writing import value_info
from stoker.runtime.tensorrt import DataType, LayerType

from .emitter import OPSET, Emitter, Operand
from .lowering import LOWERINGS
from .parsed_nodes import renamed, upgraded
from .records import Facts, LayerRecord, Network, NetworkError, TensorRecord
from .scaling import from_steps, is_scaled, to_steps

# The names that tensors have in the graph being written.
Scope = dict[TensorRecord, str]

_PRECISIONS = {
    DataType.FLOAT: "fp32",
    DataType.HALF: "fp16",
    DataType.BF16: "bf16",
    DataType.INT8: "int8",
    DataType.FP8: "fp8",
}
_PLUGINS = (LayerType.PLUGIN_V2, LayerType.PLUGIN_V3)  # Their nodes suit any opset.
_IR_VERSION = 10


class Assembler:
    """Writes some layers of a network, one at a time, and then gives the model that holds them."""

    def __init__(
        self,
        network: Network,
        layers: Sequence[LayerRecord],
        facts_of: Callable[[TensorRecord], Facts],
        pins: Mapping[LayerRecord, Mapping[str, str]] | None = None,
        peak_of: Callable[[TensorRecord], float] | None = None,
    ) -> None:
        self.peak_of = peak_of
        self.network = network
        self.facts_of = facts_of
        self._pins = pins or {}
        self._opsets = dict(network.opsets)
        is_built = any(layer.node is None and layer.kind not in _PLUGINS for layer in layers)
        rounds = any(tensor.boundary_type is DataType.INT8 for tensor in (*network.inputs, *network.outputs))
        rounds |= any(is_scaled(network, tensor) for layer in layers for tensor in layer.outputs)
        pads = any(tensor.is_vectorised for tensor in (*network.inputs, *network.outputs))
        if "" not in self._opsets or is_built or rounds or pads:
            self._opsets[""] = max(OPSET, self._opsets.get("", 0))
        tensors = [tensor for layer in layers for tensor in (*layer.sources, *layer.outputs)]
        reserved = {tensor.name for tensor in (*tensors, *network.inputs, *network.outputs)}
        self.emit = Emitter(reserved, network.weight_names)
        # An input or output keeps its name, whichever inner tensor has the same.
        self._owners = {tensor.name: tensor for tensor in (*tensors, *network.inputs, *network.outputs)}
        self._weights: Scope = {}

    def claim(self, tensor: TensorRecord) -> str:
        """The tensor's own name the first time that it is written, and a variant of it afterwards."""
        if self._owners.get(tensor.name) is tensor:
            del self._owners[tensor.name]
            return tensor.name
        return self.emit.unique(tensor.name)

    def name_of(self, tensor: TensorRecord, scope: Scope) -> str:
        if tensor in scope:
            return scope[tensor]
        if tensor.weights is None:
            raise NetworkError(
                f"Tensor '{tensor.name}' is not available where it is used. A value leaves a loop or a conditional "
                "only through add_loop_output() or add_output(), and an input must not have been removed."
            )
        if tensor not in self._weights:
            self._weights[tensor] = self.claim(tensor)
            self.emit.initializers[self._weights[tensor]] = tensor.weights
        return self._weights[tensor]

    def operand(self, tensor: TensorRecord, scope: Scope) -> Operand:
        return Operand(self.name_of(tensor, scope), self.facts_of(tensor))

    def write(self, layer: LayerRecord, scope: Scope) -> None:
        first = len(self.emit.nodes)
        self.emit.prefix = layer.name
        if layer.outputs and is_scaled(self.network, layer.outputs[0]):
            self._write_scaled(layer, scope)
        elif layer.node is None:
            self._write_lowered(layer, scope)
        else:
            self._write_parsed(layer, layer.node, scope)
        pins = dict(self._pins.get(layer, {}))
        if layer.precision in _PRECISIONS:
            pins["stoker.precision"] = _PRECISIONS[layer.precision]
        for node in self.emit.nodes[first:]:
            gives_result = bool(layer.outputs) and scope[layer.outputs[0]] in node.output
            for key, value in pins.items():
                node.metadata_props.add(key=key, value=value)
            if gives_result:
                node.name = layer.name
            if gives_result and layer.output_types.get(0) in _PRECISIONS:
                node.metadata_props.add(key="stoker.output_type", value=_PRECISIONS[layer.output_types[0]])

    def bind(self, tensors: Iterable[TensorRecord], results: Iterable[str], first_node: int, scope: Scope) -> None:
        """Gives `results` the names of `tensors`, where the nodes from `first_node` on produce them."""
        nodes = self.emit.nodes[first_node:]
        produced = {name for node in nodes for name in node.output}
        names = {}
        for tensor, result in zip(tensors, results, strict=True):
            scope[tensor] = self.claim(tensor)
            if result in produced:
                names[result] = scope[tensor]
            else:
                nodes.append(onnx.helper.make_node("Identity", [str(result)], [scope[tensor]]))
        self.emit.nodes[first_node:] = [renamed(node, names) for node in nodes]

    def _write_scaled(self, layer: LayerRecord, scope: Scope) -> None:
        first = len(self.emit.nodes)
        result = self.emit.cast(self.operand(layer.required_input(0), scope), np.float32)
        if self.peak_of is not None:
            peak = self.peak_of(layer.outputs[0])
            result = from_steps(self.emit, to_steps(self.emit, result, peak), peak)
        self.bind(layer.outputs, [result], first, scope)

    def _write_lowered(self, layer: LayerRecord, scope: Scope) -> None:
        first = len(self.emit.nodes)
        operands = [tensor and self.operand(tensor, scope) for tensor in layer.inputs]
        settings = dict(layer.settings)
        # Before there was a cast layer, and a type argument, these took their type from set_output_type.
        if layer.kind in (LayerType.IDENTITY, LayerType.FILL, LayerType.QUANTIZE) and 0 in layer.output_types:
            settings["to_type"] = layer.output_types[0]
        try:
            results = LOWERINGS[layer.kind](self.emit, *operands, **settings)
        except NetworkError as error:
            raise NetworkError(f"Layer '{layer.name}': {error}.") from error
        self.bind(layer.outputs, [results] if isinstance(results, str) else results, first, scope)

    def _write_parsed(self, layer: LayerRecord, original: onnx.NodeProto, scope: Scope) -> None:
        node = renamed(original, {name: self.name_of(tensor, scope) for name, tensor in layer.captures.items()})
        node.input[:] = [self.name_of(tensor, scope) if tensor else "" for tensor in layer.inputs]
        scope.update({tensor: self.claim(tensor) for tensor in layer.outputs})
        outputs = iter(layer.outputs)
        node.output[:] = [name and scope[next(outputs)] for name in original.output]
        written_for = self.network.opsets.get("", self._opsets[""])
        if written_for == self._opsets[""]:
            self.emit.nodes.append(node)
        else:
            operands = [self._describe(tensor, scope) for tensor in dict.fromkeys(layer.sources)]
            upgraded(self.emit, node, operands, self.network.opsets, self._opsets[""])

    def _describe(self, tensor: TensorRecord, scope: Scope) -> onnx.ValueInfoProto:
        name = self.name_of(tensor, scope)
        try:
            facts = self.facts_of(tensor)
        except NetworkError:  # Few operators need their input's rank in order to change opset.
            return onnx.ValueInfoProto(name=name)
        return value_info(name, facts.dtype, facts.shape)

    def declare(self, tensor: TensorRecord, scope: Scope) -> onnx.ValueInfoProto:
        """Makes the tensor an input of the graph being written."""
        facts = self.facts_of(tensor)
        scope[tensor] = self.claim(tensor)
        return value_info(scope[tensor], facts.dtype, named_shape(tensor, facts))

    def finish(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> ir.Model:
        graph = onnx.helper.make_graph(self.emit.nodes, self.network.name, inputs, outputs)
        # Weights are attached afterwards, so that they are never copied and may exceed protobuf's 2 GB.
        for name, weights in self.emit.initializers.items():
            graph.initializer.add(name=name, data_type=int(weights.dtype), dims=weights.shape.numpy())
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        version = max(_IR_VERSION, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = ir.from_proto(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version))
        for name, weights in self.emit.initializers.items():
            model.graph.initializers[name].const_value = weights
        model.metadata_props.update(self.network.metadata)
        return model


def named_shape(tensor: TensorRecord, facts: Facts) -> list[int | str | None]:
    return [tensor.dimension_names.get(axis) if size is None else size for axis, size in enumerate(facts.shape)]
