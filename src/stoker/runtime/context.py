"""An execution context: shapes, addresses and working memory for one run at a time."""

import contextlib
import functools
import operator
import threading
from typing import Any, Callable, Dict, Iterable, List, Optional

import numpy as np

from .abi import DECIDES_SHAPES, ON_HOST, SIZED_AFTERWARDS, UNKNOWN, Part, Request, Word
from .errors import DeviceError, InputError, ProfileError, RunError, StokerError
from .host_calls import call_host
from .program import Program
from .signature import check_profile, check_shape, unknown_name
from .state import State
from .tables import Shape
from .tensors import RawTensor, locate, overlap, resolve

Allocator = Callable[[str, Shape, int], Optional[int]]
"""Given an output's name, shape and bytes, returns its address, or None to keep the one that was set."""

# Plain integers: looking up an enum's member is slow enough to show in a run.
_STREAM, _TIMEOUT, _CANCEL = int(Word.STREAM), int(Word.TIMEOUT), int(Word.CANCEL)
_PART, _WHOLE, _KERNELS, _SHAPES = int(Word.PART), int(Part.WHOLE), int(Part.KERNELS), int(Part.SHAPES)


class Pause:
    """The moment after a layer of a stepped run. `layer` indexes `engine.layers`."""

    def __init__(self, program: Program, state: State, layer: int, seconds: float) -> None:
        self.layer = layer
        self.seconds = seconds
        self._program = program
        self._state = state

    def read(self) -> Dict[str, np.ndarray]:
        """Copies of the source model's tensors that the layer wrote, in the type in which they are stored."""
        words, program = self._state.words, self._program
        tensors: Dict[str, np.ndarray] = {}
        for place in program.details["layers"][self.layer]:
            strides = tuple(resolve(words, stride) for stride in place["strides"])
            tensor = locate(words, place, program.gpu)
            tensor = tensor._replace(address=tensor.address + resolve(words, place["offset"]) * tensor.dtype.itemsize)
            tensors.update(dict.fromkeys(place["names"], tensor.strided(strides, words[_STREAM]).copy()))
        return tensors


class Context:
    """Shares its engine's weights. Shapes and addresses persist between runs.

    Addresses are the device's, except those of tensors for which `is_on_host` holds.
    """

    def __init__(self, program: Program, profile: Optional[int] = None) -> None:
        self.program = program
        self.state = program.create_state()
        self.state.handlers[Request.CALL] = functools.partial(call_host, program)
        self.state.handlers[Request.PLACE] = functools.partial(_place, program, None)
        self.state.words[Word.UNATTENDED] = program.gpu is not None
        self._count = len(program.directory.inputs)
        # An output may be an input, passed through. Then the name stands for the input, and both have its address.
        self._numbers: Dict[str, int] = {
            tensor.name: number for number, tensor in reversed(list(enumerate(program.tensors)))
        }
        self._output_records = {
            tensor.name: program.records[number] for number, tensor in enumerate(program.directory.outputs, self._count)
        }
        self._lock = threading.Lock()
        self._shapes: Dict[str, Shape] = {}
        self._output_shapes: Optional[List[Shape]] = None
        self._ready = False
        self.reads_values = any(flags & DECIDES_SHAPES for flags in program.code.tensor_flags)
        flagged = zip(program.tensors, program.code.tensor_flags)
        self.sized_afterwards = [x.name for x, flags in flagged if flags & SIZED_AFTERWARDS and not self.reads_values]
        self._late_records = [self._output_records[name] for name in self.sized_afterwards]
        self.has_shapes_on_gpu = False  # Whether the last run has left its outputs' shapes there.
        self.select_profile(profile)

    def select_profile(self, profile: Optional[int]) -> None:
        """Restricts shapes to one profile, or with None to any. The shapes of dynamic inputs must be set again."""
        count = max(len(self.program.directory.profiles), 1)
        if profile is not None and not 0 <= profile < count:
            raise ProfileError(f"there is no optimization profile {profile}: the engine has {count}.")
        self.profile = profile
        self._shapes, self._output_shapes, self._ready = {}, None, False
        for tensor in self.program.directory.inputs:
            if not any(isinstance(size, str) for size in tensor.shape):
                self.set_shape(tensor.name, tensor.shape)

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise unknown_name(name, "tensor", self.program.tensors)
        return self._numbers[name]

    def is_on_host(self, name: str) -> bool:
        return self.program.gpu is None or bool(self.program.code.tensor_flags[self._number(name)] & ON_HOST)

    def decides_shapes(self, name: str) -> bool:
        """Whether output shapes depend on this input's values, so that its address must be set before they are read."""
        return bool(self.program.code.tensor_flags[self._number(name)] & DECIDES_SHAPES)

    def set_shape(self, name: str, sizes: Iterable[Any]) -> None:
        shape = tuple(map(operator.index, sizes))
        if self._shapes.get(name) == shape:
            return
        directory, number = self.program.directory, self._numbers.get(name, self._count)
        if number >= self._count:
            raise unknown_name(name, "input", directory.inputs)
        check_shape(directory.inputs[number], shape)
        if self.profile is not None:
            check_profile(directory.inputs, directory.profiles, {name: shape}, self.profile)
        with self._alone():
            self._shapes[name], self._output_shapes, self._ready = shape, None, False
            record = self.program.records[number]
            self.state.words[record + 1 : record + 2 + len(shape)] = (len(shape), *shape)

    def missing_shapes(self) -> List[str]:
        """The inputs whose shape, or whose address if their values decide shapes, has yet to be set."""
        names = [tensor.name for tensor in self.program.directory.inputs]
        return [name for name in names if name not in self._shapes or (self.decides_shapes(name) and self._unset(name))]

    def _unset(self, name: str) -> bool:
        return not self.address(name) and 0 not in self._shapes[name]

    def shape(self, name: str) -> Shape:
        """-1 marks an axis that depends on a shape not yet set, or on the data if there has been no run since.

        For one that depends on the data, this waits for the last run, and raises if that has failed.
        """
        number = self._number(name)
        if number < self._count and name in self._shapes:
            return self._shapes[name]
        if self.missing_shapes():
            return tuple(UNKNOWN if isinstance(size, str) else size for size in self.program.tensors[number].shape)
        shape = self.output_shapes()[number - self._count]
        if UNKNOWN in shape and self.has_shapes_on_gpu:
            self._fetch_shapes()
        return self.tensor(number).shape if UNKNOWN in shape else shape

    def _fetch_shapes(self) -> None:
        """Each time anew, since a run that the caller has captured in a graph may have been replayed."""
        words, gpu = self.state.words, self.program.gpu
        assert gpu is not None
        with gpu:
            gpu.await_event(words[Word.END_EVENT])
        self.await_shapes(self.state.stream)

    def await_shapes(self, stream: int) -> None:
        """Gives `tensor` the shapes that the last run has left on the GPU, once this stream has come to its end."""
        with self._alone():
            self.state.words[_STREAM], self.state.words[_PART] = stream, _SHAPES
            self.launch(None, None, None)

    def output_shapes(self) -> List[Shape]:
        """As they are known before a run. Raises if the inputs' shapes do not suit the model."""
        if self._output_shapes is None or self.reads_values:
            with self._alone():
                return self._resolve()
        return self._output_shapes

    def _resolve(self) -> List[Shape]:
        program = self.program
        if len(self._shapes) < self._count or self.reads_values:
            for name in self.missing_shapes():
                raise InputError(f"the shape or values of input '{name}' have not been set.")
        self._output_shapes, self.has_shapes_on_gpu = None, False
        if self.profile is None and program.directory.profiles:
            check_profile(program.directory.inputs, program.directory.profiles, self._shapes, None)
        outcome = program.shapes(self.state.address)
        if outcome:
            raise self.state.failure(outcome)
        self._output_shapes = [_shape(self.state.words, record) for record in program.records[self._count : -1]]
        return self._output_shapes

    def working_bytes(self) -> int:
        """The size of the arena for the current shapes."""
        self.output_shapes()
        return int(self.state.words[Word.ARENA_BYTES])

    def tensor(self, number: int) -> RawTensor:
        """An input or output as it stands, counting the inputs first."""
        return _tensor(self.program, self.state, number)

    def address(self, name: str) -> int:
        return int(self.state.words[self.program.records[self._number(name)]])

    def set_address(self, name: str, address: int) -> None:
        number = self._number(name)
        record, dtype = self.program.records[number], self.program.tensors[number].dtype
        if self.state.words[record] == address:
            return
        if address % dtype.alignment or not 0 <= address < 1 << 63:
            raise InputError(f"{address:#x} is no address for '{name}': it must be a multiple of {dtype.alignment}.")
        with self._alone():
            self.state.words[record] = self.state.words[self._output_records.get(name, record)] = address
            self._ready = self._ready and address != 0

    def _alone(self) -> threading.Lock:
        if self._lock.locked():
            raise _busy()
        return self._lock

    def _prepare(self) -> None:
        shapes = self._resolve() if self._output_shapes is None or self.reads_values else self._output_shapes
        inputs = [self._shapes[tensor.name] for tensor in self.program.directory.inputs]
        for number, shape in enumerate(inputs + shapes):
            record, words = self.program.records[number], self.state.words
            if words[record] in (0, words[Word.DEVICE_STATUS]) and UNKNOWN not in shape:
                if 0 not in shape:
                    raise InputError(f"the address of '{self.program.tensors[number].name}' has not been set.")
                words[record] = words[Word.DEVICE_STATUS]  # A faulting Gather reads element 0 even of an empty tensor.
        self._ready = not self.reads_values

    def enqueue(
        self,
        stream: int = 0,
        timeout: Optional[float] = None,
        allocator: Optional[Allocator] = None,
        observer: Optional[Callable[[Pause], None]] = None,
    ) -> None:
        """Runs on the CPU, or queues the run on a CUDA stream. If it raises, the outputs have been poisoned.

        `allocator` is asked for each output whose shape depends on the data, and `observer` is called after each layer.
        With neither, such an output goes to its address, and where it can the run leaves its size for `shape` to fetch.
        A fault that the GPU finds later poisons the outputs too, and is raised by the next `enqueue` or `synchronize`.
        """
        if not self._lock.acquire(False):
            raise _busy()
        state = self.state
        try:
            state.words[_STREAM] = stream
            if self.program.gpu is not None:
                self.program.gpu.driver.check_process()
            if state.status[0]:
                raise self._earlier_fault(stream)
            if not self._ready:
                self._prepare()
            if self._late_records:
                self._launch_in_part(timeout, allocator, observer)
            else:
                self.launch(timeout, allocator, observer)
        except BaseException as error:
            self.poison_outputs(stream, keeps_inputs=isinstance(error, InputError))
            raise
        finally:
            self._lock.release()

    def _launch_in_part(
        self, timeout: Optional[float], allocator: Optional[Allocator], observer: Optional[Callable[[Pause], None]]
    ) -> None:
        words = self.state.words
        is_direct = allocator is None and observer is None and all(map(words.__getitem__, self._late_records))
        words[_PART], self.has_shapes_on_gpu = _KERNELS if is_direct else _WHOLE, False
        self.launch(timeout, allocator, observer)
        self.has_shapes_on_gpu = is_direct

    def launch(
        self, timeout: Optional[float], allocator: Optional[Allocator], observer: Optional[Callable[[Pause], None]]
    ) -> None:
        """Calls the plan, for a caller that has resolved the shapes and set every address."""
        state, program = self.state, self.program
        if timeout is None and allocator is None and observer is None:
            outcome = program.run(state.address)
            if outcome:
                raise state.failure(outcome)
            return
        handlers = state.handlers
        try:
            state.words[_TIMEOUT] = _nanoseconds(timeout)
            state.words[Word.STEPPING] = observer is not None
            state.handlers = dict(handlers)
            state.handlers[Request.PLACE] = functools.partial(_place, program, allocator)
            state.handlers[Request.PAUSE] = functools.partial(_pause, program, observer)
            self.launch(None, None, None)
        finally:
            state.handlers = handlers
            state.words[_TIMEOUT] = state.words[Word.STEPPING] = 0

    def _earlier_fault(self, stream: int) -> BaseException:
        """Runs share working memory, so the caller has ordered this stream after the earlier ones."""
        if self.program.gpu is not None:
            with self.program.gpu as gpu:
                gpu.synchronize(stream)
        return RunError(f"an earlier run failed on the GPU, and its outputs were poisoned: {self.state.take_fault()}")

    def synchronize(self, stream: int = 0) -> None:
        """Waits for the runs queued on this stream, and raises if one has failed."""
        if self.program.gpu is not None:
            with self.program.gpu as gpu:
                gpu.synchronize(stream)
            if self.state.status[0]:
                self.poison_outputs(stream, keeps_inputs=False)
                raise self.state.take_fault()

    def cancel(self) -> None:
        """From any thread, stops the run in progress at the next turn of a Loop."""
        self.state.words[_CANCEL] = 1

    def poison_outputs(self, stream: int = 0, keeps_inputs: bool = True) -> None:
        """Fills with NaN, or the integer furthest from zero, each output whose address and size are known.

        A run that was refused has changed nothing, so it leaves an output that lies in an input's memory.
        """
        program = self.program
        kept = [(x.address, max(x.nbytes, 1)) for x in map(self.tensor, range(self._count if keeps_inputs else 0))]
        with contextlib.suppress(DeviceError), contextlib.ExitStack() as stack:
            if program.gpu is not None:
                stack.enter_context(program.gpu)
            for number in range(self._count, len(program.tensors)):
                tensor, declared = self.tensor(number), program.tensors[number].shape
                if not any(isinstance(size, str) for size in declared):
                    tensor = tensor._replace(shape=tuple(map(int, declared)))
                elif self._output_shapes is None or UNKNOWN in self._output_shapes[number - self._count]:
                    continue
                if any(overlap(tensor.address, tensor.nbytes, *span) for span in kept):
                    continue
                if tensor.address and self._numbers[program.tensors[number].name] == number:
                    tensor.poison(stream)


def _busy() -> StokerError:
    return RunError("the context is in use by another thread. Give each thread a context of its own.")


def _nanoseconds(timeout: Optional[float]) -> int:
    if timeout is None:
        return 0
    if not isinstance(timeout, (int, float)) or not timeout > 0:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout!r}.")
    return max(int(min(timeout, 1e9) * 1e9), 1)


def _shape(words: Any, record: int) -> Shape:
    return tuple(words[record + 2 : record + 2 + words[record + 1]])


def _tensor(program: Program, state: State, number: int) -> RawTensor:
    words, record = state.words, program.records[number]
    gpu = None if program.code.tensor_flags[number] & ON_HOST else program.gpu
    return RawTensor(words[record], program.tensors[number].dtype, _shape(words, record), gpu)


def _place(program: Program, allocator: Optional[Allocator], state: State, number: int, count: int, _: int) -> None:
    name, record = program.tensors[number].name, program.records[number]
    address = allocator(name, _tensor(program, state, number).shape, count) if allocator else None
    if address is not None:
        state.words[record] = address
    if count and not state.words[record]:
        raise InputError(f"output '{name}' has no address, and no allocator gave it one.")


def _pause(program: Program, observer: Any, state: State, layer: int, nanoseconds: int, _: int) -> None:
    observer(Pause(program, state, layer, nanoseconds / 1e9))
