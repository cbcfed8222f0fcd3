"""`EngineInspector`: an engine's layers, as text or in TensorRT's JSON."""

import hashlib
import json
from typing import Any, Dict, List, Mapping

from ..errors import InputError
from .enums import LayerInformationFormat, ProfilingVerbosity
from .reporting import Reporter, fails_with

_TYPE_NAMES = {"float32": "FP32", "float16": "FP16", "float64": "FP64", "float8_e4m3fn": "FP8"}
_LAYER_TYPES = {"Conv": "Convolution", "MatMul": "MatrixMultiply", "Pointwise": "PointWise"}


def type_name(dtype: str) -> str:
    return _TYPE_NAMES.get(dtype, dtype.upper())


class EngineInspector(Reporter):
    """Under the default verbosity a layer is its name alone."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine._logger)
        self.execution_context: Any = None
        self._engine = engine

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        layers, names = self._layers(), list(self._engine)
        if format is LayerInformationFormat.JSON:
            return json.dumps({"Layers": layers, "Bindings": names}, indent=2)
        return "\n".join(["Layers:", *map(_one_line, layers), "", "Bindings:", *names, ""])

    @fails_with("")
    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        if not 0 <= layer_index < self._engine.num_layers:
            raise InputError(f"there is no layer {layer_index}: the engine has {self._engine.num_layers}.")
        layers = self._layers(slice(layer_index, layer_index + 1))
        if not layers:
            return ""
        return (
            json.dumps(layers[0], indent=2) if format is LayerInformationFormat.JSON else _one_line(layers[0])
        ) + "\n"

    def _layers(self, part: slice = slice(None)) -> List[Any]:
        description = self._engine._description
        if description.verbosity is ProfilingVerbosity.NONE:
            return []
        layers = description.engine.layers[part]
        if description.verbosity is ProfilingVerbosity.LAYER_NAMES_ONLY:
            return [layer["name"] for layer in layers]
        sizes: Dict[object, int] = {}
        if self.execution_context is not None:
            for tensor in description.engine.inputs + description.engine.outputs:
                shape = tuple(self.execution_context.get_tensor_shape(tensor.name))
                batch_size = self.execution_context._execution.batch_size
                sizes.update(zip(tensor.shape, description.named(tensor.name).to_engine(shape, batch_size)))
        return [_details(layer, sizes, description.notes.get("nodes", {})) for layer in layers]


def _details(layer: Mapping[str, Any], sizes: Mapping[object, int], nodes: Mapping[str, Any]) -> Dict[str, Any]:
    def tensor(described: Mapping[str, Any]) -> Dict[str, Any]:
        return {
            "Name": described["name"],
            "Location": "Device",
            "Dimensions": [sizes.get(size, -1) if isinstance(size, str) else size for size in described["shape"]],
            "Format/Datatype": type_name(described["dtype"]),
        }

    kind = " + ".join(_LAYER_TYPES.get(part, part) for part in layer["kind"].split(" + "))
    return {
        "Name": layer["name"],
        "LayerType": kind,
        "Inputs": list(map(tensor, layer["inputs"])),
        "Outputs": list(map(tensor, layer["outputs"])),
        "ParameterType": kind,
        **{key: value for node in layer["nodes"] for key, value in nodes.get(node, {}).items()},
        "Precision": layer["precision"].upper(),
        "TacticName": layer["tactic"],
        "TacticValue": "0x" + hashlib.sha256(layer["tactic"].encode()).hexdigest()[:16],
        "StreamId": 0,
        "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in layer["nodes"]),
    }


def _one_line(layer: Any) -> str:
    if isinstance(layer, str):
        return layer
    tensors = {
        side: "[" + ", ".join("{Name}: {Format/Datatype}{Dimensions}".format(**each) for each in layer[side]) + "]"
        for side in ("Inputs", "Outputs")
    }
    return ", ".join(f"{key}: {tensors.get(key, value)}".replace("\x1f", "") for key, value in layer.items())
