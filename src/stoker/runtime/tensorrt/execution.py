"""The one state behind both of a context's APIs. Here failures are exceptions."""

import contextlib
import functools
from typing import Any, Callable, Dict, Iterable, List, Optional

import numpy as np

from ..abi import UNKNOWN
from ..context import Pause
from ..errors import DeviceError, InputError, ProfileError, RunError, StokerError
from ..host import array_at, byte_count
from ..tables import RANK_SUFFIX, Shape
from ..tensors import RawTensor
from .buffers import Block, current
from .callbacks import call_back
from .description import Binding, Description
from .dims import Dims
from .dtypes import to_numpy_dtype

_ALIGNMENT = 256


class Execution:
    """While `is_steady`, a run needs nothing of this class, and is `context.enqueue` alone."""

    def __init__(self, description: Description) -> None:
        self.allocators: Dict[str, Any] = {}
        self.profile = 0
        self.batch_size = 1
        self._shapes: Dict[str, Shape] = {}
        self._refusals: Dict[str, InputError] = {}
        self._value_addresses: Dict[str, int] = {}
        self._allocated: Dict[str, int] = {}
        self._written: Dict[str, RawTensor] = {}
        self._attach(description)

    def _attach(self, description: Description) -> None:
        self.description, self.gpu = description, description.program.gpu
        self.is_steady = False
        self.context = description.engine.create_context()
        self._select()
        self._tensors = {tensor.name: number for number, tensor in enumerate(description.program.tensors)}
        self._outputs = [binding.name for binding in description.bindings if not binding.is_input]
        self._shape_inputs = [binding for binding in description.bindings if binding.is_shape_input]
        # The plan reads shape inputs in its own type, and writes the rank of an output whose rank varies.
        self._blocks: Dict[str, Block] = {}
        for name, dtype, shape in description.program.tensors:
            binding = description.find(name)
            if binding is None or binding.is_shape_input:
                gpu = None if self.context.is_on_host(name) else self.gpu
                self._blocks[name] = Block(gpu, byte_count(dtype, tuple(map(int, shape))))
                self.context.set_address(name, self._blocks[name].address)
        self._staged: Dict[str, List[int]] = {}
        self._ranks: Dict[str, int] = {}
        self.sized_by_data: Dict[str, Shape] = {}
        """The outputs whose sizes only the last run could tell, as they were known before it."""
        self.set_batch_size(self.batch_size)

    def move_to(self, description: Description) -> None:
        """Goes on with another engine of the same signature, keeping shapes and addresses."""
        addresses = {binding.name: self.address(binding) for binding in description.bindings}
        self._attach(description)
        for name, shape in self._shapes.items():
            self.context.set_shape(name, description.named(name).to_engine(shape, self.batch_size))
        for name, address in addresses.items():
            self.set_address(name, address)

    def _select(self) -> None:
        self.context.select_profile(self.profile if self.profile < len(self.description.engine.profiles) else None)

    def select_profile(self, profile: int) -> None:
        self.description.check_profile(profile)
        if profile != self.profile:
            self.profile, self.is_steady = profile, False
            self._shapes, self._refusals = {}, {}
            self._select()

    def set_batch_size(self, size: int) -> None:
        """Sets the rows of an implicit batch. Too many are refused, and those that the engine has are then poisoned."""
        most = self.description.max_batch_size or 1
        self.batch_size, self.is_steady = min(max(size, 1), most), False
        for binding in self.description.bindings:
            if binding.is_batched and binding.is_input:
                self.context.set_shape(binding.name, binding.to_engine(binding.shape, self.batch_size))
        if size != self.batch_size:
            raise InputError(
                f"batch_size is {size}, and the engine takes 1 to {most}. Set builder.max_batch_size before the build; "
                "or, if the batch is among the input's axes, call execute_v2()."
            )

    def set_shape(self, name: str, sizes: Iterable[int]) -> None:
        shape, binding = tuple(sizes), self.description.named(name)
        if self._shapes.get(name) == shape and name not in self._refusals:
            return
        self.is_steady = False
        try:
            _check_channels(binding, shape)
            self.context.set_shape(name, binding.to_engine(shape, self.batch_size))
        except InputError as error:
            # Scripts ignore the refusal, and running on the earlier shape would look like a result.
            if binding.is_input and binding.is_dynamic:
                self._refusals[name] = error
            raise
        self._refusals.pop(name, None)
        self._shapes[name], self._ranks, self.sized_by_data = shape, {}, {}

    def set_address(self, name: str, address: int) -> None:
        if self.description.named(name).is_shape_input:
            self._value_addresses[name] = address
            return
        if self.context.has_shapes_on_gpu and name in self._written and address != self.context.address(name):
            self.is_steady = False  # The next run has to note where its results lie.
        try:
            self.context.set_address(name, address)
        except InputError:
            self.context.set_address(name, 0)
            raise

    def set_allocator(self, name: str, allocator: Any) -> None:
        if self.allocators.get(name) is allocator:
            return
        if self._allocated.pop(name, None) == self.context.address(name):
            self.context.set_address(name, 0)  # That memory goes with the allocator that gave it.
        self.allocators = {
            each: held for each, held in {**self.allocators, name: allocator}.items() if held is not None
        }
        self.is_steady = False

    def address(self, binding: Binding) -> int:
        name = binding.name
        return self._value_addresses.get(name, 0) if binding.is_shape_input else self.context.address(name)

    def values(self, binding: Binding) -> List[int]:
        """What a shape input holds now."""
        if not self.address(binding):
            raise InputError(f"the values of shape input '{binding.name}' have not been set.")
        values: List[int] = (
            array_at(self.address(binding), to_numpy_dtype(binding.dtype), binding.shape).ravel().tolist()
        )
        return values

    def missing(self) -> List[str]:
        """The inputs whose shape or values have yet to be set."""
        unset = [binding.name for binding in self._shape_inputs if not self.address(binding)]
        return self.context.missing_shapes() + unset

    def check_values(self, binding: Binding) -> List[int]:
        values = self.values(binding)
        least, _, most = self.description.value_range(binding.name, self.profile) or [values] * 3
        if not all(low <= value <= high for low, value, high in zip(least, values, most)):
            raise ProfileError(
                f"shape input '{binding.name}' holds {values}, and optimization profile {self.profile} allows "
                f"{least} to {most}."
            )
        return values

    def _stage_values(self, stream: int = 0) -> None:
        for binding in self._shape_inputs:
            name, values = binding.name, self.check_values(binding)
            if self._staged.get(name) != values:
                tensor = self._tensor(name)
                with current(tensor.gpu):
                    tensor.write(np.reshape(values, binding.shape), stream)
                self._staged[name] = values

    def _tensor(self, name: str) -> RawTensor:
        return self.context.tensor(self._tensors[name])

    def resolve(self, stream: int = 0) -> Dict[str, Shape]:
        """The outputs' shapes, as they are known before a run."""
        for error in self._refusals.values():
            raise InputError(f"the last shape given was refused: {error}")
        self._stage_values(stream)
        names = (tensor.name for tensor in self.description.program.directory.outputs)
        return dict(zip(names, self.context.output_shapes()))

    def shape(self, binding: Binding) -> Shape:
        if binding.is_input or not binding.is_dynamic:
            shape = self._shapes.get(binding.name, binding.shape)
        elif self.missing():
            return binding.shape
        else:
            self._stage_values()
            shape = self.context.shape(binding.name)
            if self.context.has_shapes_on_gpu and binding.name in self._written:
                self._written[binding.name] = self._written[binding.name]._replace(shape=shape)
            shape = binding.from_engine(shape)
        return self._in_its_rank(binding.name, shape)

    def _in_its_rank(self, name: str, shape: Shape) -> Shape:
        return shape[len(shape) - self._ranks.get(name, len(shape)) :]

    def run(self, stream: int, observer: Optional[Callable[[Pause], None]]) -> None:
        self.is_steady = False
        shapes, context = self.resolve(stream), self.context
        is_direct = bool(context.sized_afterwards) and observer is None
        for name in self.allocators:
            if is_direct or UNKNOWN not in shapes[name]:
                self._allocate_ahead(stream, name, shapes[name])
        allocator = functools.partial(self._reallocate, stream) if self.allocators and not is_direct else None
        context.enqueue(stream, None, allocator, observer)
        unknown = [name for name in self._outputs if UNKNOWN in shapes[name]]
        self.sized_by_data = {name: shapes[name] for name in unknown}
        self._written = {name: self._tensor(name) for name in self._outputs}
        if context.has_shapes_on_gpu:
            self._written.update((name, self._written[name]._replace(shape=(0,))) for name in unknown)
            if not self.allocators.keys().isdisjoint(unknown):
                context.await_shapes(stream)
                context.has_shapes_on_gpu = False
                self._written.update((name, self._tensor(name)) for name in unknown)
        for name in self._outputs if self._blocks else ():
            if name + RANK_SUFFIX in self._blocks:
                with current(self.gpu):
                    self._ranks[name] = int(self._tensor(name + RANK_SUFFIX).read(stream))
        for name, each in self.allocators.items():
            shape = self.description.named(name).from_engine(self._written[name].shape)
            call_back(each, "notify_shape", name, Dims(self._in_its_rank(name, shape)))
        is_plain = context.has_shapes_on_gpu or not unknown
        self.is_steady = is_plain and not (self.allocators or self._blocks or observer)

    def _allocate_ahead(self, stream: int, name: str, shape: Shape) -> None:
        """As in TensorRT, an output whose size the data decides is given room for the most that it may hold."""
        address, dtype = None, self._tensor(name).dtype
        most = (self.description.engine.header["output_limits"][name],) if UNKNOWN in shape else shape
        try:
            address = self._reallocate(stream, name, most, byte_count(dtype, most))
        finally:
            self.context.set_address(name, address or 0)

    def _reallocate(self, stream: int, name: str, shape: Shape, count: int) -> Optional[int]:
        if name not in self.allocators:
            return None
        self._written.pop(name, None)  # The allocator may free that memory, even if it then fails.
        request = name, self.context.address(name), max(count, 1), _ALIGNMENT, stream
        address = int(call_back(self.allocators[name], "reallocate_output_async", *request) or 0)
        if count and not address:
            raise RunError(f"the output allocator gave no memory for '{name}', of shape {list(shape)} ({count} bytes).")
        self._written[name] = self._tensor(name)._replace(address=address, shape=shape)
        self._allocated[name] = address
        return address

    def poison(self, stream: int) -> None:
        """Overwrites the outputs. Where a size is unknown, the last run's result goes, if it still lies there."""
        self.is_steady = False
        if (self.description.max_batch_size or 1) > 1:
            with contextlib.suppress(StokerError):
                self.context.output_shapes()  # The batch size decides them, and may be new.
        self.context.poison_outputs(stream)
        for name in self._outputs if self.context.has_shapes_on_gpu else ():
            with contextlib.suppress(StokerError):
                self.shape(self.description.named(name))
        with contextlib.suppress(DeviceError), current(self.gpu):
            for name, tensor in self._written.items():
                if tensor.address == self.context.address(name) and self.description.named(name).is_dynamic:
                    tensor.poison(stream)

    def poison_elsewhere(self, addresses: Dict[str, int], stream: int, batch_size: int) -> None:
        """Overwrites outputs at addresses that this context was not given, if their size is fixed."""
        batch_size = min(max(batch_size, 1), self.description.max_batch_size or 1)
        with contextlib.suppress(DeviceError), current(self.gpu):
            for binding in map(self.description.named, self._outputs):
                if addresses.get(binding.name) and not binding.is_dynamic:
                    shape = binding.to_engine(binding.shape, batch_size)
                    RawTensor(addresses[binding.name], to_numpy_dtype(binding.dtype), shape, self.gpu).poison(stream)


def _check_channels(binding: Binding, shape: Shape) -> None:
    """The engine sees only the padded number."""
    if binding.channels and (len(shape) != len(binding.shape) or shape[-binding.layout.from_end] != binding.channels):
        raise InputError(f"'{binding.name}' cannot have the shape {list(shape)}: it takes {list(binding.shape)}.")
