"""`INetworkDefinition`: a network's inputs, outputs and layers."""

from collections.abc import Callable, Iterable
from typing import Any

from stoker.runtime.tensorrt import DataType, ILogger, LayerType, NetworkDefinitionCreationFlag
from stoker.runtime.tensorrt.conventions import Scoped
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype
from stoker.runtime.tensorrt.logger import report_misuse
from stoker.runtime.tensorrt.memory import as_weights
from stoker.runtime.tensorrt.reporting import warn_idle

from .adding import LayerAdder
from .layer import ILayer
from .records import Facts, Network, NetworkError, TensorRecord, reported_release, weights_identity
from .tensor import ITensor, checked, record_of, sizes_of, stored


class INetworkDefinition(LayerAdder, Scoped):
    name = stored("_network", "name", str)

    def __init__(self, logger: ILogger, flags: int = 0, builder: Any = None) -> None:
        self.builder = builder
        self.flags = int(flags)
        self.error_recorder = None
        self._network = Network(logger, strongly_typed=self.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._debug_tensors: set[ITensor] = set()
        self._refittable_weights: set[str] = set()

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self.flags >> int(flag) & 1)

    @property
    def has_explicit_precision(self) -> bool:
        return self.get_flag(NetworkDefinitionCreationFlag.EXPLICIT_PRECISION)

    @property
    def _may_be_implicit(self) -> bool:
        """Whether TensorRT 7 or 8 would take this for a network with an implicit batch."""
        is_flagged = self.get_flag(NetworkDefinitionCreationFlag.EXPLICIT_BATCH) or self._network.strongly_typed
        is_fixed = all(each.declared and None not in each.declared.shape for each in self._network.inputs)
        return not is_flagged and is_fixed and not self._network.opsets

    @property
    def has_implicit_batch_dimension(self) -> bool:
        """Release 10's scripts pass no flags either, so the script must also show itself to be older."""
        is_older = reported_release() < 10 or getattr(self.builder, "_max_batch_size", None) is not None
        return is_older and self._may_be_implicit

    @property
    def num_inputs(self) -> int:
        return len(self._network.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._network.outputs)

    @property
    def num_layers(self) -> int:
        return len(self._network.layers)

    def get_input(self, index: int) -> ITensor | None:
        return ITensor(self._network, self._network.inputs[index]) if 0 <= index < self.num_inputs else None

    def get_output(self, index: int) -> ITensor | None:
        return ITensor(self._network, self._network.outputs[index]) if 0 <= index < self.num_outputs else None

    def get_layer(self, index: int) -> ILayer | None:
        return self[index] if 0 <= index < self.num_layers else None

    def __len__(self) -> int:
        return self.num_layers

    def __getitem__(self, index: int) -> ILayer:
        return ILayer(self._network, self._network.layers[index])

    def add_input(self, name: str, dtype: DataType, shape: Iterable[int]) -> ITensor | None:
        facts = Facts(to_numpy_dtype(checked("dtype", dtype, DataType)), sizes_of(shape), None)
        if not checked("name", name, str) or any(tensor.name == name for tensor in self._network.inputs):
            report_misuse(self._network.logger, "INetworkDefinition::addInput", f"the name '{name}' is empty or taken")
            return None
        self._network.inputs.append(TensorRecord(name, declared=facts))
        return self.get_input(self.num_inputs - 1)

    def _edit(self, call: str, tensor: ITensor, change: Callable[[TensorRecord], None]) -> bool:
        try:
            change(record_of(self._network, tensor))
        except NetworkError as error:
            report_misuse(self._network.logger, f"INetworkDefinition::{call}", error)
            return False
        return True

    def mark_output(self, tensor: ITensor) -> None:
        self.mark_output_for_shapes(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        self.unmark_output_for_shapes(tensor)

    def mark_output_for_shapes(self, tensor: ITensor) -> bool:
        def mark(record: TensorRecord) -> None:
            if record in self._network.inputs:
                raise NetworkError(f"'{record.name}' is an input. Pass it through add_identity() first")
            if record not in self._network.outputs:
                self._network.outputs.append(record)
            if (
                record.producer
                and record.producer.kind is LayerType.DYNAMIC_QUANTIZE
                and not self._network.strongly_typed
            ):
                record.boundary_type = record.boundary_type or DataType.FLOAT

        return self._edit("markOutput", tensor, mark)

    def unmark_output_for_shapes(self, tensor: ITensor) -> bool:
        def unmark(record: TensorRecord) -> None:
            self._network.outputs = [each for each in self._network.outputs if each is not record]

        return self._edit("unmarkOutput", tensor, unmark)

    def remove_tensor(self, tensor: ITensor) -> None:
        def remove(record: TensorRecord) -> None:
            if record in self._network.outputs or any(record in layer.sources for layer in self._network.layers):
                raise NetworkError(f"'{record.name}' is still in use")
            self._network.inputs = [each for each in self._network.inputs if each is not record]

        self._edit("removeTensor", tensor, remove)

    def set_weights_name(self, weights: Any, name: str) -> bool:
        identity, names = weights_identity(as_weights(weights).numpy()), self._network.weight_names
        if name in names.values() and names.get(identity) != name:
            report_misuse(self._network.logger, "INetworkDefinition::setWeightsName", f"the name '{name}' is taken")
            return False
        names[identity] = name
        return True

    def mark_debug(self, tensor: ITensor) -> bool:
        return self._edit("markDebug", tensor, lambda _: self._debug_tensors.add(tensor))

    def unmark_debug(self, tensor: ITensor) -> bool:
        return self._edit("unmarkDebug", tensor, lambda _: self._debug_tensors.discard(tensor))

    def mark_unfused_tensors_as_debug_tensors(self) -> bool:
        warn_idle(self._network.logger, "mark_unfused_tensors_as_debug_tensors")
        return True

    def is_debug_tensor(self, tensor: ITensor) -> bool:
        return tensor in self._debug_tensors

    def mark_weights_refittable(self, name: str) -> bool:
        self._refittable_weights.add(name)
        return True

    def unmark_weights_refittable(self, name: str) -> bool:
        self._refittable_weights.discard(name)
        return True

    def are_weights_marked_refittable(self, name: str) -> bool:
        return name in self._refittable_weights
