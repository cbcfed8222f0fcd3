"""`ITensor`: a view of one tensor of a network."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from stoker.runtime.tensorrt import DataType, Dims, LayerType, volume
from stoker.runtime.tensorrt.dims import InvalidDims
from stoker.runtime.tensorrt.dtypes import nearest_type
from stoker.runtime.tensorrt.logger import report_misuse

from .inference import facts_of
from .records import Facts, LayerRecord, Network, NetworkError, TensorRecord
from .scaling import bound_type, is_int8

# The inputs of each kind of layer whose values decide a shape.
_SHAPE_INPUTS = {
    LayerType.SHUFFLE: (1,),
    LayerType.RESIZE: (1, 3),
    LayerType.SLICE: (1, 2, 3, 4),
    LayerType.FILL: (0, 1, 2),
    LayerType.TOPK: (1,),
    LayerType.ONE_HOT: (1, 2),
}
_LONGEST_SHAPE_TENSOR = 64


def stored(record: str, field: str, kind: type | None = None) -> Any:
    """A property that lives in a field of the view's record."""

    def write(view: object, value: object) -> None:
        setattr(getattr(view, record), field, value if kind is None else checked(field, value, kind))

    return property(lambda view: getattr(getattr(view, record), field), write)


def checked(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {kind.__name__}, not {type(value).__name__}.")
    return value


def sizes_of(shape: Iterable[int]) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in Dims(shape))


class ITensor:
    __slots__ = ("_network", "_tensor")

    name = stored("_tensor", "name", str)
    allowed_formats = stored("_tensor", "allowed_formats", int)
    location = stored("_tensor", "location")
    broadcast_across_batch = stored("_tensor", "is_broadcast", bool)

    def __init__(self, network: Network, tensor: TensorRecord) -> None:
        self._network = network
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ITensor) and other._tensor is self._tensor

    def __hash__(self) -> int:
        return hash(self._tensor)

    def __repr__(self) -> str:
        return f"<ITensor {self._tensor.name!r}>"

    def _facts(self) -> Facts | None:
        try:
            return facts_of(self._network, self._tensor)
        except NetworkError as error:
            if self._tensor.declared and not self._network.edited:
                return self._tensor.declared
            report_misuse(self._network.logger, "ITensor::getDimensions", error)
            return None

    @property
    def shape(self) -> Dims:
        facts = self._facts()
        return InvalidDims() if facts is None else Dims(-1 if size is None else size for size in facts.shape)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if not self.is_network_input or self._tensor.declared is None:
            report_misuse(self._network.logger, "ITensor::setDimensions", f"'{self.name}' is not a network input")
            return
        self._tensor.declared = replace(self._tensor.declared, shape=sizes_of(shape))
        self._network.changed([self._tensor])

    @property
    def dtype(self) -> DataType:
        if bound := bound_type(self._network, self._tensor):
            return bound
        facts = self._facts()
        return DataType.FLOAT if facts is None else nearest_type(facts.dtype)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._tensor.boundary_type = checked("dtype", dtype, DataType)

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return self._tensor.dynamic_range

    @dynamic_range.setter
    def dynamic_range(self, bounds: tuple[float, float]) -> None:
        self.set_dynamic_range(*bounds)

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not min <= max:
            report_misuse(self._network.logger, "ITensor::setDynamicRange", f"[{min}, {max}] is not a range")
            return False
        self._set_range((float(min), float(max)))
        return True

    def reset_dynamic_range(self) -> None:
        self._set_range(None)

    def _set_range(self, bounds: tuple[float, float] | None) -> None:
        self._tensor.dynamic_range = bounds
        if is_int8(self._tensor):
            self._network.changed([self._tensor])

    def set_dimension_name(self, index: int, name: str) -> None:
        self._tensor.dimension_names[index] = name

    def get_dimension_name(self, index: int) -> str:
        return self._tensor.dimension_names.get(index, "")

    @property
    def is_network_input(self) -> bool:
        return self._tensor in self._network.inputs

    @property
    def is_network_output(self) -> bool:
        return self._tensor in self._network.outputs

    @property
    def _is_short(self) -> bool:
        shape = list(iter(self.shape))
        return len(shape) <= 1 and 0 < volume(shape) <= _LONGEST_SHAPE_TENSOR

    @property
    def is_shape_tensor(self) -> bool:
        """Whether the tensor's values, and not only its shape, decide the shape of another."""
        if self.dtype not in (DataType.INT32, DataType.INT64) or not self._is_short:
            return False
        pending = [layer.input(index) for layer in self._network.layers for index in _shape_inputs_of(layer)]
        found = set()
        while pending:
            tensor = pending.pop()
            if tensor is not None and tensor not in found:
                found.add(tensor)
                is_on_host = tensor.producer and ITensor(self._network, tensor)._is_short
                if tensor.producer and is_on_host and tensor.producer.kind is not LayerType.SHAPE:
                    pending += tensor.producer.sources
        return self._tensor in found

    @property
    def is_execution_tensor(self) -> bool:
        return self.is_network_output or not self.is_shape_tensor


def _shape_inputs_of(layer: LayerRecord) -> Iterable[int]:
    of_plugin = range(len(layer.inputs) - layer.settings.get("shape_input_count", 0), len(layer.inputs))
    return _SHAPE_INPUTS.get(layer.kind, of_plugin)


def record_of(network: Network, tensor: ITensor) -> TensorRecord:
    checked("A tensor", tensor, ITensor)
    if tensor._network is not network:
        raise NetworkError(f"tensor '{tensor.name}' belongs to another network")
    return tensor._tensor
