"""`ILayer`: a view of one layer of a network; and the settings that its subclasses add."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from stoker.runtime.tensorrt import DataType, Dims, LayerType, Weights
from stoker.runtime.tensorrt.logger import report_misuse
from stoker.runtime.tensorrt.memory import as_weights

from .parsed_layers import describe
from .records import LayerRecord, Network, NetworkError
from .tensor import ITensor, checked, record_of, stored


class ILayer:
    # Scripts downcast by assigning `__class__`, so subclasses add no slots. Polygraphy then takes every name that
    # this class lacks for a setting, so they add no private names either.
    __slots__ = ("_layer", "_network")

    _kind: ClassVar[LayerType | None] = None
    _most_inputs: ClassVar[int] = 0  # Where optional inputs go beyond those that a layer is made with.

    name = stored("_layer", "name", str)
    metadata = stored("_layer", "metadata", str)

    def __init__(self, network: Network, layer: LayerRecord) -> None:
        self._network = network
        self._layer = layer

    def __init_subclass__(cls, kind: LayerType | None = None, most_inputs: int = 0) -> None:
        cls._kind, cls._most_inputs = kind, most_inputs
        if kind is not None:
            LAYER_CLASSES[kind] = cls

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ILayer) and other._layer is self._layer

    def __hash__(self) -> int:
        return hash(self._layer)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._layer.name!r}>"

    @property
    def type(self) -> Any:
        return self._layer.kind

    @property
    def num_inputs(self) -> int:
        return len(self._layer.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._layer.outputs)

    def get_input(self, index: int) -> ITensor | None:
        tensor = self._layer.input(index)
        return ITensor(self._network, tensor) if tensor else None

    def get_output(self, index: int) -> ITensor | None:
        return ITensor(self._network, self._layer.outputs[index]) if 0 <= index < self.num_outputs else None

    def set_input(self, index: int, tensor: ITensor) -> None:
        layer = self._layer
        try:
            record = record_of(self._network, tensor)
            if not 0 <= index < max(self.num_inputs, LAYER_CLASSES.get(layer.kind, ILayer)._most_inputs):
                raise NetworkError(f"layer '{layer.name}' has no input {index}")
        except NetworkError as error:
            report_misuse(self._network.logger, "ILayer::setInput", error)
            return
        layer.inputs += [None] * (index + 1 - len(layer.inputs))
        layer.inputs[index] = record
        self._network.changed(layer.outputs)

    @property
    def precision(self) -> DataType:
        return self._layer.precision or DataType.FLOAT

    @precision.setter
    def precision(self, precision: DataType) -> None:
        if self._may_be_pinned("ILayer::setPrecision"):
            self._layer.precision = checked("precision", precision, DataType)

    @property
    def precision_is_set(self) -> bool:
        return self._layer.precision is not None

    def reset_precision(self) -> None:
        self._layer.precision = None

    def get_output_type(self, index: int) -> DataType:
        output = self.get_output(index)
        return self._layer.output_types.get(index) or (output.dtype if output else DataType.FLOAT)

    def set_output_type(self, index: int, dtype: DataType) -> None:
        if self._may_be_pinned("ILayer::setOutputType"):
            self._layer.output_types[index] = checked("dtype", dtype, DataType)
            self._network.changed(self._layer.outputs)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._layer.output_types

    def reset_output_type(self, index: int) -> None:
        self._layer.output_types.pop(index, None)
        self._network.changed(self._layer.outputs)

    def _may_be_pinned(self, call: str) -> bool:
        if self._network.strongly_typed:
            report_misuse(self._network.logger, call, "a strongly typed network takes its types from the model alone")
        return not self._network.strongly_typed


LAYER_CLASSES: dict[LayerType, type[ILayer]] = {}


class Setting:
    """A writable property of a layer, whose type is that of its default.

    `replaces` is the optional input that says the same thing, and `rival` the setting that does. Writing drops both.
    """

    def __init__(
        self,
        default: Any,
        replaces: int | None = None,
        convert: Callable[[Any], Any] | None = None,
        rival: str | None = None,
    ) -> None:
        self._rival = rival
        self.default = default
        self._replaces = replaces
        self._convert = convert

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, view: Any, owner: type) -> Any:
        if view is None:
            return self
        layer = view._layer
        settings = layer.settings if layer.node is None else describe(view._network, layer).settings
        value = settings.get(self.name, self.default)
        return value.numpy() if isinstance(value, Weights) else copy.deepcopy(value)

    def __set__(self, view: Any, value: Any) -> None:
        network, layer, value = view._network, view._layer, self.converted(value)
        if layer.node is not None:
            # From here on the layer is one of TensorRT's own, which its settings must be able to express.
            description = describe(network, layer)
            if description.input_count is None:
                reason = f"'{layer.name}' is an ONNX {layer.node.op_type}, whose {self.name} cannot be changed here"
                report_misuse(network.logger, type(view).__name__, f"{reason}. Add a new layer in its place")
                return
            layer.node, layer.settings = None, settings_for(layer.kind, description.settings)
            del layer.inputs[description.input_count :]
        layer.settings[self.name] = value
        if self._rival is not None:
            layer.settings[self._rival] = settings_for(layer.kind, {})[self._rival]
        if self._replaces is not None and layer.input(self._replaces):
            layer.inputs[self._replaces] = None
        network.changed(layer.outputs)

    def converted(self, value: Any) -> Any:
        if self._convert is not None:
            return self._convert(value)
        if isinstance(self.default, Weights):
            return as_weights(value)
        if isinstance(self.default, enum.Enum | str):
            return checked(self.name, value, type(self.default))
        if isinstance(self.default, Dims | float | bool):
            return type(self.default)(value)
        return operator.index(value)


class Alias(property):
    """Another name for a setting."""


def alias(name: str, *also_written: str) -> Any:
    def write(view: ILayer, value: object) -> None:
        for each in (name, *also_written):
            setattr(view, each, value)

    return Alias(lambda view: getattr(view, name), write)


def settings_for(kind: LayerType, given: dict[str, Any]) -> dict[str, Any]:
    """All the settings of a kind of layer: the given ones, checked, and defaults for the rest."""
    members = [member for cls in LAYER_CLASSES[kind].__mro__ for member in vars(cls).values()]
    settings = {member.name: member for member in members if isinstance(member, Setting)}
    defaults = {name: setting.default for name, setting in settings.items()}
    return defaults | {name: settings[name].converted(value) for name, value in given.items()}


def append_layer(
    network: Network, kind: LayerType, inputs: list[ITensor], outputs: int = 1, title: str = "", /, **settings: Any
) -> Any:
    """The view of a new layer, or None if it cannot be added."""
    try:
        layer = LayerRecord(
            kind, "", [record_of(network, each) for each in inputs], settings=settings_for(kind, settings)
        )
    except NetworkError as error:
        report_misuse(network.logger, f"INetworkDefinition::add{kind.name.title().replace('_', '')}", error)
        return None
    return LAYER_CLASSES[kind](network, network.append(layer, outputs, title))
