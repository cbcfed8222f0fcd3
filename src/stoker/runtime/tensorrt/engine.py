"""`ICudaEngine`: a loaded engine, and what can be asked of it by tensor name and by binding index."""

import weakref
from typing import Any, Callable, List, Optional

import numpy as np

from ..abi import UNKNOWN
from ..engine import Engine
from ..engine_file import TRAILER
from ..errors import InputError
from ..host import address_of
from .context import IExecutionContext
from .conventions import Flagged
from .description import Binding, Description
from .dims import Dims, InvalidDims
from .dtypes import to_numpy_dtype
from .enums import (
    DataType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    ProfilingVerbosity,
    SerializationFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from .execution import Execution
from .inspector import EngineInspector, type_name
from .layouts import LAYOUTS
from .logger import ILogger
from .memory import IHostMemory
from .plugin_calls import check_plugins
from .reporting import Reporter, fails_with, idle_setting

_LEAST, _GREATEST = 0, 2


class ISerializationConfig(Flagged):
    """An engine is always serialised whole."""


class IRuntimeConfig:
    def __init__(self) -> None:
        self._strategy = ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy: ExecutionContextAllocationStrategy) -> None:
        self._strategy = strategy

    def get_execution_context_allocation_strategy(self) -> ExecutionContextAllocationStrategy:
        return self._strategy


def _by_index(by_name: Callable[..., Any], failure: Any) -> Callable[..., Any]:
    """The form of releases 7 and 8, which takes a binding's index or name."""

    def get_binding(self: "ICudaEngine", index: Any = None, name: Optional[str] = None) -> Any:
        return by_name(self, self._description.bound(index if name is None else name).name)

    return fails_with(failure)(get_binding)


class ICudaEngine(Reporter):
    engine_capability = EngineCapability.STANDARD
    num_aux_streams = 0
    streamable_weights_size = 0
    weight_streaming_budget = idle_setting("weight_streaming_budget", 0)
    weight_streaming_budget_v2 = idle_setting("weight_streaming_budget_v2", 0)

    def __init__(self, logger: ILogger, plan: bytes, engine: Engine) -> None:
        super().__init__(logger)
        self._contexts: "weakref.WeakSet[IExecutionContext]" = weakref.WeakSet()
        # A plan that the engine's file holds already is not kept a second time.
        is_held = (engine.file.size, TRAILER.pack(engine.file.checksum)) == (len(plan), plan[-TRAILER.size :])
        self._become(engine.serialize if is_held else lambda: plan, engine)

    def _become(self, plan: Callable[[], bytes], engine: Engine) -> None:
        """Takes on an engine, and so do the contexts made so far."""
        description = Description(engine)
        check_plugins(description.program)
        engine._idle.clear()  # Only contexts will run it, so the warm-up's working memory can go.
        self._plan, self._description = plan, description
        for context in self._contexts:
            context._execution.move_to(description)

    @fails_with(None)
    def create_execution_context(self, strategy: Any = None, runtime_config: Any = None) -> Optional[IExecutionContext]:
        """Whatever the strategy, a context allocates the working memory that its shapes need."""
        context = IExecutionContext(self, self._description)
        self._contexts.add(context)
        return context

    create_execution_context_without_device_memory = create_execution_context

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig()

    def create_serialization_config(self) -> ISerializationConfig:
        return ISerializationConfig()

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._plan())

    def serialize_with_config(self, config: ISerializationConfig) -> IHostMemory:
        if config.get_flag(SerializationFlag.EXCLUDE_WEIGHTS):
            self._warn_idle("SerializationFlag.EXCLUDE_WEIGHTS")
        return self.serialize()

    # The engine as a whole

    @property
    def name(self) -> str:
        return str(self._description.notes.get("name", "Unnamed Network 0"))

    @property
    def max_batch_size(self) -> int:
        return self._description.max_batch_size or 1

    @property
    def has_implicit_batch_dimension(self) -> bool:
        return bool(self._description.notes.get("has_implicit_batch"))

    @property
    def num_layers(self) -> int:
        return len(self._description.engine.layers)

    @property
    def num_optimization_profiles(self) -> int:
        return self._description.profile_count

    @property
    def refittable(self) -> bool:
        return "refit" in self._description.notes

    @property
    def profiling_verbosity(self) -> ProfilingVerbosity:
        return self._description.verbosity

    @property
    def tactic_sources(self) -> int:
        return int(self._description.notes.get("tactic_sources", 0))

    @property
    def hardware_compatibility_level(self) -> HardwareCompatibilityLevel:
        return HardwareCompatibilityLevel(self._description.notes.get("hardware_compatibility_level", 0))

    def is_debug_tensor(self, name: str) -> bool:
        return name in self._description.notes.get("debug_tensors", ())

    def get_weight_streaming_automatic_budget(self) -> int:
        return 0

    @property
    def device_memory_size(self) -> int:
        return max(map(self.get_device_memory_size_for_profile, range(self.num_optimization_profiles)))

    device_memory_size_v2 = device_memory_size

    @fails_with(0)
    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        return self._at_bound(profile_index, _GREATEST).context.working_bytes()

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    def _at_bound(self, profile: int, bound: int) -> Execution:
        """A scratch context whose inputs are at the profile's least, usual or greatest."""
        description, execution = self._description, Execution(self._description)
        execution.select_profile(profile)
        execution.set_batch_size(1 if bound == _LEAST else self.max_batch_size)
        held = []
        for binding in description.bindings:
            if binding.is_shape_input:
                values = (description.value_range(binding.name, profile) or [[1]] * 3)[bound]
                held.append(np.resize(values, binding.shape).astype(to_numpy_dtype(binding.dtype)))
                execution.set_address(binding.name, address_of(held[-1]))
            elif binding.is_input:
                execution.set_shape(binding.name, description.input_range(binding, profile)[bound])
        execution.resolve()
        return execution

    # By name

    @property
    def num_io_tensors(self) -> int:
        return len(self._description.bindings)

    def __len__(self) -> int:
        return self.num_io_tensors

    def __getitem__(self, index: Any) -> Any:
        return self.get_binding_index(index) if isinstance(index, str) else self._description.bindings[index].name

    def get_tensor_name(self, index: int) -> Optional[str]:
        return self._description.bindings[index].name if 0 <= index < self.num_io_tensors else None

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        binding = self._description.find(name)
        return TensorIOMode.NONE if binding is None else TensorIOMode.INPUT if binding.is_input else TensorIOMode.OUTPUT

    @fails_with(DataType.FLOAT)
    def get_tensor_dtype(self, name: str) -> DataType:
        return self._description.named(name).dtype

    @fails_with(InvalidDims())
    def get_tensor_shape(self, name: str) -> Dims:
        return Dims(self._description.named(name).shape)

    @fails_with(False)
    def is_shape_inference_io(self, name: str) -> bool:
        return self._description.named(name).is_shape_input

    def get_aliased_input_tensor(self, name: str) -> Optional[str]:
        """The input whose memory this output may be given, as after `add_kv_cache_update`."""
        return self._description.engine.in_place.get(name)

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    @fails_with(TensorFormat.LINEAR)
    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        return self._description.named(name).format

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        layout = LAYOUTS[self.get_tensor_format(name)]
        return f"{layout.title} {type_name(to_numpy_dtype(self.get_tensor_dtype(name)).name)} format"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        layout = LAYOUTS[self.get_tensor_format(name)]
        return len(self.get_tensor_shape(name)) - layout.from_end if layout.lanes > 1 else -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return LAYOUTS[self.get_tensor_format(name)].lanes

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return to_numpy_dtype(self.get_tensor_dtype(name)).itemsize

    @fails_with([])
    def get_tensor_profile_shape(self, name: str, profile_index: int) -> List[Dims]:
        binding = self._description.named(name)
        if binding.is_input or not binding.is_dynamic:
            return list(map(Dims, self._description.input_range(binding, profile_index)))
        return [self._output_at_bound(binding, profile_index, bound) for bound in range(_LEAST, _GREATEST + 1)]

    def _output_at_bound(self, binding: Binding, profile: int, bound: int) -> Dims:
        shape = binding.from_engine(self._at_bound(profile, bound).context.shape(binding.name))
        limit = self._description.engine.header["output_limits"].get(binding.name)
        if shape.count(UNKNOWN) == 1 and limit is not None and 0 not in shape:
            return Dims(limit // -int(np.prod(shape)) if size == UNKNOWN else size for size in shape)
        return Dims(shape)

    @fails_with([])
    def get_tensor_profile_values(self, name: Any, profile_index: Any) -> List[List[int]]:
        """TensorRT declares the arguments in this order and implements the other, so either works."""
        if isinstance(profile_index, str):
            name, profile_index = profile_index, name
        if not self._description.named(name).is_shape_input:
            raise InputError(f"'{name}' is not a shape input.")
        return [list(values) for values in self._description.value_range(name, profile_index)]

    # By index

    @property
    def num_bindings(self) -> int:
        return self._description.binding_count

    def get_binding_name(self, index: int) -> Optional[str]:
        return self._description.binding_name(index) if 0 <= index < self.num_bindings else None

    def get_binding_index(self, name: str) -> int:
        return self._description.binding_index(name)

    binding_is_input = _by_index(lambda self, name: self.get_tensor_mode(name) is TensorIOMode.INPUT, False)
    is_execution_binding = _by_index(lambda self, name: not self.is_shape_inference_io(name), False)
    is_shape_binding = _by_index(is_shape_inference_io, False)
    get_binding_shape = _by_index(get_tensor_shape, InvalidDims())
    get_binding_dtype = _by_index(get_tensor_dtype, DataType.FLOAT)
    get_location = _by_index(get_tensor_location, TensorLocation.DEVICE)
    get_binding_format = _by_index(get_tensor_format, TensorFormat.LINEAR)
    get_binding_format_desc = _by_index(get_tensor_format_desc, "")
    get_binding_vectorized_dim = _by_index(get_tensor_vectorized_dim, -1)
    get_binding_components_per_element = _by_index(get_tensor_components_per_element, 1)
    get_binding_bytes_per_component = _by_index(get_tensor_bytes_per_component, 0)

    @fails_with([])
    def get_profile_shape(self, profile_index: int, binding: Any) -> List[Dims]:
        return self.get_tensor_profile_shape(self._description.bound(binding).name, profile_index)

    @fails_with([])
    def get_profile_shape_input(self, profile_index: int, binding: Any) -> List[List[int]]:
        return self.get_tensor_profile_values(self._description.bound(binding).name, profile_index)
