"""What a session says of its model. It all comes from the engine's header, so the model need not be parsed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.runtime import Engine
from stoker.runtime.tables import TensorInfo

_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def type_name(dtype_name: str) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype_name, dtype_name.replace('_', ''))})"


def described(engine: Engine, tensors: Sequence[TensorInfo]) -> list[NodeArg]:
    """With the axes that the model declares. An output also has the sizes that follow from the inputs'."""
    found = []
    for tensor in tensors:
        declared = engine.header["declared"]["shapes"].get(tensor.name)
        if declared is None or len(declared) != len(tensor.shape):
            declared = [None] * len(tensor.shape)
        is_inferred = not engine.profiles and tensor in engine.outputs
        pairs = zip(tensor.shape, declared, strict=True)
        shape = [own if is_inferred and isinstance(own, int) else given for own, given in pairs]
        found.append(NodeArg(tensor.name, type_name(tensor.dtype.name), shape))
    return found


def overridable(engine: Engine) -> list[NodeArg]:
    declared: dict[str, Any] = engine.header["declared"]
    return [NodeArg(name, type_name(dtype), declared["shapes"][name]) for name, dtype in declared["defaults"].items()]


def metadata(engine: Engine) -> ModelMetadata:
    return ModelMetadata(**engine.header["declared"]["about"], custom_metadata_map=engine.metadata)
