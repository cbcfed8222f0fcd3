"""`IExecutionContext`: running an engine, by tensor name and by binding index."""

import functools
import operator
from typing import Any, Dict, Iterable, List, Optional, Sequence

import numpy as np

from ..abi import UNKNOWN
from ..context import Pause
from ..errors import InputError, RunError, StokerError
from ..host import address_of
from .buffers import current
from .callbacks import IProfiler, call_back
from .description import Binding, Description
from .dims import Dims, InvalidDims, volume
from .dtypes import to_numpy_dtype
from .execution import Execution
from .reporting import Reporter, fails_with, idle_setting

_RUNNING = "running"


class IExecutionContext(Reporter):
    """One thread at a time may use it. A failed run returns False, logs why, and overwrites the outputs."""

    temporary_allocator = idle_setting("temporary_allocator", None)
    persistent_cache_limit = idle_setting("persistent_cache_limit", 0)

    def __init__(self, engine: Any, description: Description) -> None:
        super().__init__(engine._logger)
        self.engine = engine
        self.name = ""
        self.debug_sync = False
        self.device_memory = 0
        self.nvtx_verbosity = description.verbosity
        self.enqueue_emits_profile = True
        self.unfused_tensors_debug_state = False
        self._execution = Execution(description)
        self._profiler: Optional[IProfiler] = None
        self._layer_seconds: List[float] = []
        self._input_consumed = 0
        self._shape_values: Dict[str, np.ndarray] = {}
        self._debug_listener: Any = None
        self._debug_states = dict.fromkeys(description.notes.get("debug_tensors", ()), True)
        # `setdefault` takes it atomically, and tells a second thread which bindings the first is running on.
        self._claims: Dict[str, List[int]] = {}

    @property
    def _description(self) -> Description:
        return self._execution.description

    # Running

    def execute_async_v3(self, stream_handle: Any) -> bool:
        return self._run([], int(stream_handle), False)

    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        return self._run(_addresses(bindings), 0, True)

    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None) -> bool:
        return self._run(_addresses(bindings), int(stream_handle), False, int(input_consumed or 0))

    def execute(self, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        return self._run(_addresses(bindings), 0, True, 0, self._rows(batch_size))

    def execute_async(
        self, batch_size: int = 1, bindings: Sequence[Any] = (), stream_handle: Any = 0, input_consumed: Any = None
    ) -> bool:
        event = int(input_consumed or 0)
        return self._run(_addresses(bindings), int(stream_handle), False, event, self._rows(batch_size))

    def _rows(self, batch_size: int) -> int:
        """Where the batch is among the shapes, as in any ONNX engine, `batch_size` has no effect."""
        return 1 if self._description.max_batch_size is None else operator.index(batch_size)

    def _run(self, addresses: List[int], stream: int, waits: bool, event: int = 0, rows: int = 1) -> bool:
        execution = self._execution
        holder = self._claims.setdefault(_RUNNING, addresses)
        if holder is not addresses:
            return self._refuse_second_thread(addresses, holder, stream, rows)
        try:
            try:
                if addresses:
                    self._bind(addresses)
            finally:  # Whichever fails, what is poisoned must be this call's rows at this call's addresses.
                if rows != execution.batch_size:
                    execution.set_batch_size(rows)
            if execution.is_steady:
                execution.context.enqueue(stream)
            else:
                self._run_in_full(stream)
            if event or self._input_consumed:
                self._record(event or self._input_consumed, stream)
            if waits or self.debug_sync:
                execution.context.synchronize(stream)
        except StokerError as error:
            execution.poison(stream)
            self._fail("executeV2" if waits else "enqueueV3", error)
            return False
        finally:
            del self._claims[_RUNNING]
        return True

    def _by_name(self, addresses: List[int]) -> Dict[str, int]:
        """Releases 7 and 8 list the bindings of every profile, and later ones each tensor once."""
        bindings = self._description.bindings
        first = self._execution.profile * len(bindings)
        active = addresses[first:] if len(addresses) >= first + len(bindings) else addresses
        return {binding.name: address for binding, address in zip(bindings, active)}

    def _bind(self, addresses: List[int]) -> None:
        execution, given, errors = self._execution, self._by_name(addresses), []
        for binding in self._description.bindings:
            name = binding.name
            try:
                if name not in self._shape_values:
                    execution.set_address(name, given.get(name, 0))
            except InputError as error:
                errors.append(error)  # The outputs after it are still bound, so that they can be poisoned.
        if errors:
            raise errors[0]

    def _refuse_second_thread(self, addresses: List[int], holder: List[int], stream: int, rows: int) -> bool:
        in_use = holder or [self._execution.address(binding) for binding in self._description.bindings]
        own = {name: address for name, address in self._by_name(addresses).items() if address not in in_use}
        self._execution.poison_elsewhere(own, stream, rows)
        reason = "the context is in use by another thread. Give each thread a context of its own."
        self._fail("enqueueV3", RunError(reason))
        return False

    def _run_in_full(self, stream: int) -> None:
        if self._profiler is None:
            self._execution.run(stream, None)
            return
        seconds = [0.0] * len(self._description.engine.layers)
        self._execution.run(stream, functools.partial(_add_time, seconds))
        self._layer_seconds = seconds
        if self.enqueue_emits_profile:
            self.report_to_profiler()

    def _record(self, event: int, stream: int) -> None:
        gpu = self._execution.gpu
        if gpu is not None:
            with current(gpu):
                gpu.record(event, stream)

    def set_input_consumed_event(self, event: Any) -> bool:
        """The event is recorded after the whole run."""
        self._input_consumed = int(event or 0)
        return True

    def get_input_consumed_event(self) -> int:
        return self._input_consumed

    # By name

    @fails_with(False)
    def set_input_shape(self, name: str, shape: Iterable[int]) -> bool:
        sizes = tuple(shape)
        if len(sizes) > Dims.MAX_DIMS:
            raise RuntimeError(f"A shape has at most {Dims.MAX_DIMS} dimensions, and this one has {len(sizes)}.")
        self._execution.set_shape(name, sizes)
        return True

    @fails_with(InvalidDims())
    def get_tensor_shape(self, name: str) -> Dims:
        """A size that the data decides goes to the output's allocator. Only if there is none is it also given here."""
        execution, binding = self._execution, self._description.named(name)
        if name in execution.allocators and name in execution.sized_by_data:
            return Dims(binding.from_engine(execution.sized_by_data[name]))
        return Dims(execution.shape(binding))

    @fails_with(InvalidDims())
    def get_tensor_strides(self, name: str) -> Dims:
        """In elements, each of which holds all the lanes of a vectorised format."""
        binding = self._description.named(name)
        shape, layout = list(self._execution.shape(binding)), binding.layout
        if layout.lanes > 1:
            shape[-layout.from_end] = layout.groups(binding.channels)
        order = layout.order(len(shape))
        inner = ([shape[each] for each in order[order.index(axis) + 1 :]] for axis in range(len(shape)))
        return Dims(UNKNOWN if UNKNOWN in sizes else volume(sizes) for sizes in inner)

    @fails_with(False)
    def set_tensor_address(self, name: str, memory: Any) -> bool:
        self._execution.set_address(name, int(memory or 0))
        self._shape_values.pop(name, None)
        return True

    @fails_with(0)
    def get_tensor_address(self, name: str) -> int:
        return self._execution.address(self._description.named(name))

    def infer_shapes(self) -> List[str]:
        """The inputs that are still unspecified."""
        missing = self._execution.missing()
        if not missing:
            try:
                self._execution.resolve()
            except StokerError as error:
                self._fail("inferShapes", error)
                raise RuntimeError(f"The input shapes do not suit the model: {error}") from None
        return missing

    def _output(self, name: str) -> Binding:
        binding = self._description.named(name)
        if binding.is_input:
            raise InputError(f"'{name}' is an input, not an output.")
        return binding

    @fails_with(-1)
    def get_max_output_size(self, name: str) -> int:
        """In bytes: exact if the input shapes decide it, and otherwise the most that the profiles allow."""
        binding = self._output(name)
        known = binding.shape if self._execution.missing() else self._execution.resolve()[name]
        count = self._description.engine.header["output_limits"].get(name) if UNKNOWN in known else volume(known)
        if count is None:
            raise InputError(f"the size of '{name}' has no bound. Give it an output allocator, or add a profile.")
        return int(count * to_numpy_dtype(binding.dtype).itemsize)

    @fails_with(False)
    def set_output_allocator(self, name: str, output_allocator: Any) -> bool:
        self._execution.set_allocator(self._output(name).name, output_allocator)
        return True

    def get_output_allocator(self, name: str) -> Any:
        return self._execution.allocators.get(name)

    # By index

    @fails_with(False)
    def set_binding_shape(self, binding: int, shape: Iterable[int]) -> bool:
        return self.set_input_shape(self._description.bound(binding).name, shape)

    @fails_with(InvalidDims())
    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self._description.bound(binding).name)

    @fails_with(InvalidDims())
    def get_strides(self, binding: int) -> Dims:
        return self.get_tensor_strides(self._description.bound(binding).name)

    def _shape_input(self, binding: int) -> Binding:
        found = self._description.bound(binding)
        if not found.is_shape_input:
            raise InputError(f"'{found.name}' is not a shape input.")
        return found

    @fails_with(False)
    def set_shape_input(self, binding: int, shape: Iterable[int]) -> bool:
        found = self._shape_input(binding)
        values = np.array(list(shape), to_numpy_dtype(found.dtype))
        if values.size != volume(found.shape):
            raise InputError(f"shape input '{found.name}' takes {volume(found.shape)} values, not {values.size}.")
        self._shape_values[found.name] = values
        self._execution.set_address(found.name, address_of(values))
        self._execution.check_values(found)
        return True

    @fails_with([])
    def get_shape(self, binding: int) -> List[int]:
        return self._execution.values(self._shape_input(binding))

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self._execution.context.missing_shapes()

    @property
    def all_shape_inputs_specified(self) -> bool:
        return all(self._execution.address(each) for each in self._description.bindings if each.is_shape_input)

    # Optimization profiles

    @property
    def active_optimization_profile(self) -> int:
        return self._execution.profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile_index: int) -> None:
        self.set_optimization_profile_async(profile_index, 0)

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        try:
            self._execution.select_profile(profile_index)
        except StokerError as error:
            self._fail("setOptimizationProfileAsync", error)
            raise RuntimeError(f"Error in set optimization profile async: {error}") from None
        return True

    # Profiling

    @property
    def profiler(self) -> Optional[IProfiler]:
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Optional[IProfiler]) -> None:
        self._profiler, self._execution.is_steady = profiler, False

    def report_to_profiler(self) -> bool:
        """Reports the last run's time in each layer."""
        for layer, seconds in zip(self._description.engine.layers, self._layer_seconds if self._profiler else ()):
            call_back(self._profiler, "report_layer_time", layer["name"], seconds * 1000)
        return self._profiler is not None and bool(self._layer_seconds)

    # Settings that change no result

    @fails_with(0)
    def update_device_memory_size_for_shapes(self) -> int:
        self._execution.resolve()
        return self._execution.context.working_bytes()

    def set_device_memory(self, memory: Any, size: int) -> None:
        """A context always allocates its own working memory."""
        self.device_memory = int(memory)

    def set_aux_streams(self, aux_streams: Sequence[Any]) -> None:
        self._warn_idle("set_aux_streams")

    def set_debug_listener(self, listener: Any) -> bool:
        self._debug_listener = listener
        if self._debug_states:  # Polygraphy sets one whether or not any tensor is marked.
            self._warn_idle("A debug listener")
        return True

    def get_debug_listener(self) -> Any:
        return self._debug_listener

    @fails_with(False)
    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        if name not in self._debug_states:
            raise InputError(f"'{name}' was not marked with mark_debug() before the build.")
        self._debug_states[name] = bool(flag)
        return True

    def get_debug_state(self, name: str) -> bool:
        return self._debug_states.get(name, False)

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        self._debug_states = dict.fromkeys(self._debug_states, bool(flag))
        return True


def _addresses(bindings: Sequence[Any]) -> List[int]:
    """Never empty, since that stands for the addresses set by name."""
    return [int(address or 0) for address in bindings] or [0]


def _add_time(seconds: List[float], pause: Pause) -> None:
    seconds[pause.layer] += pause.seconds
