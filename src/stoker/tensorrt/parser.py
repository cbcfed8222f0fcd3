"""`OnnxParser`: fills a network from an ONNX model, one layer a node."""

import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from stoker.errors import ModelError
from stoker.onnx.definitions import USER_OPERATORS, find_definition, has_function_body, opset_of, unknown_operator
from stoker.onnx.reading import read_model
from stoker.onnx.registry import ANY_DOMAIN, OPERATORS, find_schema
from stoker.runtime.tensorrt import DataType, ErrorCode, ILogger, LayerType, OnnxParserFlag
from stoker.runtime.tensorrt.conventions import Flagged, Scoped
from stoker.runtime.tensorrt.dtypes import nearest_type, to_numpy_dtype
from stoker.runtime.tensorrt.logger import report

from .network import INetworkDefinition
from .parsed_layers import kind_of
from .parsed_nodes import captured_names
from .plugin_layers import creator_for, plugin_settings
from .records import Facts, LayerRecord, Network, NetworkError, TensorRecord, reported_release
from .tensor import ITensor, checked

FilePath = str | os.PathLike[str]

_PLUGIN = "plugin"
_IDENTITY = onnx.helper.make_node("Identity", ["input"], ["output"])
_FIRST_RELEASE_WITH_INT64 = 10


@dataclass(frozen=True, repr=False)
class ParserError:
    _code: ErrorCode
    _description: str
    _index: int = -1
    _name: str = ""
    _operator: str = ""

    def code(self) -> ErrorCode:
        return self._code

    def desc(self) -> str:
        return self._description

    def file(self) -> str:
        return __name__

    def line(self) -> int:
        return 0

    def func(self) -> str:
        return "parse"

    def node(self) -> int:
        return self._index

    def node_name(self) -> str:
        return self._name

    def node_operator(self) -> str:
        return self._operator

    def local_function_stack(self) -> list[str]:
        return []

    def local_function_stack_size(self) -> int:
        return 0

    def __repr__(self) -> str:
        place = f"In node {self._index} with name: {self._name} and operator: {self._operator} "
        is_unread = self._code in (ErrorCode.MODEL_DESERIALIZE_FAILED, ErrorCode.REFIT_FAILED)
        return f"{'' if is_unread else place}({self.func()}): {self._code.name}: {self._description}"


class ErrorList(Scoped):
    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self._errors: list[ParserError] = []

    def _refuse(self, errors: list[ParserError]) -> bool:
        self._errors += errors
        for error in errors:
            report(self._logger, ILogger.ERROR, str(error))
        return False

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if 0 <= index < self.num_errors else None

    def clear_errors(self) -> None:
        self._errors.clear()


class OnnxParser(Flagged, ErrorList):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self.flags = 1 << OnnxParserFlag.NATIVE_INSTANCENORM
        self._network: Network = checked("network", network, INetworkDefinition)._network
        self._loaded: ir.Model | None = None
        self._subgraphs: list[tuple[list[int], bool]] = []

    def parse(self, model: Any, path: FilePath | None = None) -> bool:
        """Parses a model's bytes. `path` is that of its file, beside which any external weights lie."""
        return self._parse(bytes(memoryview(model)), path)

    def parse_from_file(self, model: FilePath) -> bool:
        return self._parse(Path(model), model)

    parse_with_weight_descriptors = parse

    def _parse(self, source: bytes | Path, path: FilePath | None) -> bool:
        return self._load(source, path) and self.parse_model_proto()

    def _load(self, source: bytes | Path, path: FilePath | None) -> bool:
        try:
            self._loaded = read_flat_model(source, path)
        except ModelError as error:
            return self._refuse([ParserError(ErrorCode.MODEL_DESERIALIZE_FAILED, str(error))])
        return True

    def load_model_proto(self, model: Any, path: FilePath | None = None) -> bool:
        return self._load(bytes(memoryview(model)), path)

    def load_initializer(self, name: str, data: int, size: int) -> bool:
        """Replaces an initializer of the loaded model with the `size` bytes at the address `data`."""
        value = self._loaded.graph.initializers.get(name) if self._loaded else None
        old = value.const_value if value else None
        if value is None or old is None or old.nbytes != size:
            reason = f"The loaded model has no initializer '{name}' of {size} bytes."
            return self._refuse([ParserError(ErrorCode.INVALID_VALUE, reason)])
        raw = ctypes.string_at(int(data), size)
        value.const_value = ir.serde.deserialize_tensor(
            onnx.helper.make_tensor(name, old.dtype, old.shape.numpy(), raw, True)
        )
        return True

    def set_builder_config(self, builder_config: object) -> bool:
        """Parsing does not depend on it."""
        return True

    def parse_model_proto(self) -> bool:
        model, self._loaded = self._loaded, None
        if model is None:
            return self._refuse([ParserError(ErrorCode.INVALID_VALUE, "Call load_model_proto() first.")])
        errors = list(_problems(self._network, model))
        refused = {error.node() for error in errors}
        runs = groupby(range(len(model.graph)), key=lambda index: index not in refused)
        self._subgraphs = [(list(indices), supported) for supported, indices in runs]
        if errors:
            return self._refuse(errors)
        _fill(self._network, model)
        _convert_boundary(self._network)
        return True

    def supports_operator(self, op_name: str) -> bool:
        names = {name for _, name in (*OPERATORS, *USER_OPERATORS)}
        schema = find_schema("", op_name, onnx.defs.onnx_opset_version())
        is_plugin = creator_for(onnx.NodeProto(op_type=op_name)) is not None
        return op_name in names or is_plugin or (schema is not None and has_function_body(schema))

    def supports_model(self, model: Any, path: FilePath | None = None) -> tuple[bool, list[tuple[list[int], bool]]]:
        return self.parse(model, path), self._subgraphs

    supports_model_v2 = parse

    @property
    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def is_subgraph_supported(self, index: int) -> bool:
        return self._subgraphs[index][1]

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return list(self._subgraphs[index][0])

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        layers = (layer for layer in self._network.layers if layer.name == name and 0 <= i < len(layer.outputs))
        return next((ITensor(self._network, layer.outputs[i]) for layer in layers), None)


def read_flat_model(source: bytes | Path, path: FilePath | None) -> ir.Model:
    """The model with its functions inlined."""
    model = read_model(source) if isinstance(source, Path) else read_model(source, beside=path)
    if not model.graph.outputs:
        raise ModelError("this is not an ONNX model: its graph has no outputs.")
    try:
        if model.functions:
            InlinePass()(model)
    except (ValueError, RuntimeError, RecursionError) as error:
        raise ModelError(f"the model's functions cannot be expanded: {error}") from error
    return model


def _is_defined(node: ir.Node, model: ir.Model) -> bool:
    return find_definition(node, opset_of(node, model.opset_imports), model) is not None


def _as_plugin(node: ir.Node, model: ir.Model) -> bool:
    """Whether the node names a user's plugin, which wins over a stock one. If so, it is created and kept there."""
    is_stock = (ANY_DOMAIN, node.op_type) in OPERATORS
    if (is_stock or not _is_defined(node, model)) and (creator := creator_for(proto := ir.serde.serialize_node(node))):
        node.meta[_PLUGIN] = plugin_settings(proto, creator)
    return _PLUGIN in node.meta


def _unknown(node: ir.Node, model: ir.Model) -> Iterator[str]:
    graphs = (each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)
    for each in (node, *(inner for graph in graphs for inner in ir.traversal.RecursiveGraphIterator(graph))):
        if not _is_defined(each, model):
            problem = unknown_operator(each, opset_of(each, model.opset_imports))
            yield f"{problem.fact}, and no plugin of that name is registered. {problem.next_step}"


def _convert_boundary(network: Network) -> None:
    """Inputs and outputs take types that TensorRT's API has, in the release that this module reports."""
    has_int64 = reported_release() >= _FIRST_RELEASE_WITH_INT64
    for tensor in (*network.inputs, *network.outputs):
        if tensor.declared is not None and tensor.declared.dtype.kind != "O":
            bound = nearest_type(tensor.declared.dtype)
            bound = DataType.INT32 if bound is DataType.INT64 and not has_int64 else bound
            if to_numpy_dtype(bound) != tensor.declared.dtype:
                tensor.boundary_type = bound
                message = f"'{tensor.name}' is {tensor.declared.dtype} in the model, and is bound as {bound.name}."
                report(network.logger, ILogger.WARNING, message)


def _problems(network: Network, model: ir.Model) -> Iterator[ParserError]:
    graph = model.graph
    if any(network.opsets.get(domain, version) != version for domain, version in model.opset_imports.items()):
        yield ParserError(ErrorCode.UNSUPPORTED_GRAPH, "The network already holds a model with another opset.")
    for value in graph.inputs:
        if value.name not in graph.initializers and _declared(value) is None:
            yield ParserError(ErrorCode.UNSUPPORTED_GRAPH, f"Input '{value.name}' must be a tensor of known rank.")
    defined = {*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)}
    for index, node in enumerate(graph):
        place = (index, node.name or "", node.op_type)
        try:
            if not _as_plugin(node, model):
                yield from (ParserError(ErrorCode.UNSUPPORTED_NODE, each, *place) for each in _unknown(node, model))
        except NetworkError as error:
            yield ParserError(ErrorCode.INVALID_NODE, str(error), *place)
        for missing in (value for value in node.inputs if value is not None and value not in defined):
            yield ParserError(ErrorCode.INVALID_GRAPH, f"Nothing produces its input '{missing.name}'.", *place)
    for value in graph.outputs:
        if value not in defined:
            yield ParserError(ErrorCode.INVALID_GRAPH, f"Nothing produces the output '{value.name}'.")


def _declared(value: ir.Value) -> Facts | None:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.type.dtype == ir.DataType.UNDEFINED:
        return None
    sizes = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
    return Facts(value.type.dtype.numpy(), sizes, None)


def _fill(network: Network, model: ir.Model) -> None:
    graph = model.graph
    network.opsets.update(model.opset_imports)
    network.metadata.update(model.metadata_props)
    tensors: dict[str | None, TensorRecord] = {}
    for name, value in graph.initializers.items():
        if (weights := value.const_value) is not None:
            tensors[name] = TensorRecord(
                name, declared=Facts(weights.dtype.numpy(), tuple(weights.shape.numpy()), None), weights=weights
            )
    for value in graph.inputs:
        if value.name not in tensors:
            tensors[value.name] = _as_declared(TensorRecord(value.name or ""), value)
            network.inputs.append(tensors[value.name])
    for node in graph:
        proto = ir.serde.serialize_node(node)
        inputs = [None if value is None else tensors[value.name] for value in node.inputs]
        captures = {name: tensors[name] for name in captured_names(proto) if name in tensors}
        names = [name for name in proto.output if name]
        layer = LayerRecord(kind_of(node.op_type), node.name or "", inputs, node=proto, captures=captures)
        if _PLUGIN in node.meta:
            layer = LayerRecord(LayerType.PLUGIN_V3, layer.name, inputs, settings=node.meta[_PLUGIN])
        for tensor, name in zip(network.append(layer, len(names)).outputs, names, strict=True):
            tensor.name, tensors[name] = name, tensor
    for value in graph.outputs:
        tensor = tensors[value.name]
        if tensor in network.inputs:
            # TensorRT's API tells inputs and outputs apart by name.
            (tensor,) = network.append(LayerRecord(LayerType.IDENTITY, "", [tensor], node=_IDENTITY)).outputs
            tensor.name = f"{value.name}_output"
        if tensor not in network.outputs:
            network.outputs.append(_as_declared(tensor, value) if tensor.producer else tensor)


def _as_declared(tensor: TensorRecord, value: ir.Value) -> TensorRecord:
    tensor.declared = _declared(value)
    sizes = enumerate(value.shape or ())
    tensor.dimension_names = {
        axis: size.value for axis, size in sizes if isinstance(size, ir.SymbolicDim) and size.value
    }
    return tensor
