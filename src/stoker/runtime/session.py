"""Runs on arrays: a context, with what it takes to bring inputs to it and results back."""

import contextlib
from typing import Any, Callable, Dict, List, Mapping, Optional, Union

import numpy as np

from .abi import IN_PLACE_SHIFT, ON_HOST, UNKNOWN, Space, Word
from .context import Context, Pause
from .conversion import as_input, is_ready
from .dlpack import borrow
from .errors import DeviceError, InputError
from .host import address_of, byte_count, memory_limit, out_of_memory
from .program import Program
from .shared_memory import SharedMemory
from .signature import check_names, describe, overlap_message, unknown_name
from .state import State
from .tables import RANK_SUFFIX, Shape, poison_value
from .tensors import RawTensor, overlap
from .transfers import LEAST_BYTES, ResultMemory, Transfers

Observer = Callable[[Pause], None]
Tensor = Union[np.ndarray, RawTensor]

FIRST_BLOCK = int(Word.TENSORS)


class Session:
    """Serves one thread at a time."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._gpu = program.gpu
        self._context = Context(program)
        self._words = self._context.state.words
        self._words[Word.UNATTENDED] = 0
        self._inputs, self._outputs = program.directory.inputs, program.directory.outputs
        self._records = program.records
        self._plain_inputs = [
            (name, dtype, self._records[number]) for number, (name, dtype, _) in enumerate(self._inputs)
        ]
        self._plain_outputs = [
            (number, name, dtype, self._records[len(self._inputs) + number])
            for number, (name, dtype, _) in enumerate(self._outputs)
        ]
        self._output_numbers = {tensor.name: number for number, tensor in enumerate(self._outputs)}
        self._is_plain = False  # A first run by the long way finds out.
        self._shapes: Optional[List[Shape]] = None
        self._output_shapes: List[Shape] = []
        self._on_gpu = [self._gpu is not None and not flags & ON_HOST for flags in program.code.tensor_flags]
        self._stream = 0
        self._shared = SharedMemory(self._gpu) if self._gpu is not None and self._gpu.is_integrated else None
        if self._gpu is not None:
            # A state of its own holds the stream, and a block on the GPU for each tensor.
            self._staging = State(FIRST_BLOCK + 2 * len(program.tensors), (), program.settings.memory, self._gpu)
            self._words[Word.STREAM] = self._stream = self._staging.stream
            self._transfers = Transfers(self._gpu, self._staging, self._stream, program.host_copier())
            self._results = {tensor.name: ResultMemory() for tensor in self._outputs}

    def run_plainly(self, inputs: Mapping[str, Any]) -> Optional[Dict[str, Any]]:
        """The short way: on a CPU, for arrays that need no conversion and outputs whose shapes follow. Else None."""
        if not self._is_plain or type(inputs) is not dict or len(inputs) != len(self._plain_inputs):
            return None
        words, shapes, held = self._words, [], []
        for name, dtype, record in self._plain_inputs:
            array: Any = inputs.get(name)
            if not is_ready(array, dtype):
                return None
            held.append(array)
            shapes.append(array.shape)
            words[record] = address_of(array)
        if shapes != self._shapes:
            self._shapes = None
            for number, shape in enumerate(shapes):
                self._context.set_shape(self._inputs[number].name, shape)
            self._output_shapes, self._shapes = self._context.output_shapes(), shapes
        results = {}
        for number, name, dtype, record in self._plain_outputs:
            results[name] = array = _new_array(name, dtype, self._output_shapes[number])
            words[record] = address_of(array)
        self._context.launch(None, None, None)
        return results

    def run(
        self,
        inputs: Mapping[str, Any],
        given: Mapping[str, Any],
        timeout: Optional[float],
        observer: Optional[Observer],
    ) -> Dict[str, Any]:
        self._shapes = None
        if self._gpu is None:
            return self._run(inputs, given, timeout, observer)
        with self._gpu:
            return self._run(inputs, given, timeout, observer)

    def _run(
        self,
        inputs: Mapping[str, Any],
        given: Mapping[str, Any],
        timeout: Optional[float],
        observer: Optional[Observer],
    ) -> Dict[str, Any]:
        context, first = self._context, len(self._inputs)
        held: List[object] = []
        # In place of a buffer, a function may make one for a type and a shape.
        buffers = {name: self._take_buffer(name, given[name], held) for name in given if not callable(given[name])}
        targets: Dict[int, Tensor] = {}
        try:
            sources = self._bind_inputs(inputs, held)
            shapes = context.output_shapes()

            def place(name: str, shape: Shape, count: int = 0) -> None:
                number = first + self._output_numbers[name]
                make = given.get(name)
                buffer = make(self._program.tensors[number].dtype, shape) if callable(make) else buffers.get(name)
                targets[number] = self._bind_output(number, shape, buffer)

            late = False
            for number, shape in enumerate(shapes, first):
                if UNKNOWN in shape:
                    late = True
                else:
                    place(self._outputs[number - first].name, shape)
            if late or any(self._gpu and isinstance(buffer, np.ndarray) for buffer in buffers.values()):
                self._check_apart(sources, buffers)
            context.launch(timeout, place if late else None, observer)
            if self._gpu is not None:
                self._collect(targets)
        except BaseException as error:
            self._abandon(self._apart_from(inputs, buffers) if isinstance(error, InputError) else buffers)
            raise
        self._is_plain = self._gpu is None and not late and not context.reads_values
        return {
            name: given[name] if name in buffers else targets[first + at] for name, at in self._output_numbers.items()
        }

    def _bind_inputs(self, inputs: Mapping[str, Any], held: List[object]) -> List[Tensor]:
        check_names(self._inputs, inputs)
        sources = []
        for number, tensor in enumerate(self._inputs):
            source = self._take_input(number, inputs[tensor.name], held)
            self._context.set_shape(tensor.name, source.shape)
            address = self._bind(number, source)
            if self._is_staged(number, source):
                self._transfers.upload(address, address_of_tensor(source), source.nbytes)
            sources.append(source)
        return sources

    def _is_staged(self, number: int, tensor: Tensor) -> bool:
        return self._on_gpu[number] and isinstance(tensor, np.ndarray) and not self._shared_address(number, tensor)

    def _shared_address(self, number: int, tensor: Tensor) -> int:
        if self._shared is None or not self._on_gpu[number] or not isinstance(tensor, np.ndarray):
            return 0
        return self._shared.address(tensor, number < len(self._inputs))

    def _take_input(self, number: int, value: Any, held: List[object]) -> Tensor:
        tensor = self._inputs[number]
        if isinstance(value, RawTensor):
            return value if self._on_gpu[number] else value.read(self._stream)
        if is_ready(value, tensor.dtype):
            ready: np.ndarray = value
            return ready
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            borrowed = borrow(f"input '{tensor.name}'", value, self._gpu, self._stream)
            held.append(borrowed)
            raw = borrowed.tensor
            if raw.gpu and self._on_gpu[number] and borrowed.strides is None and raw.dtype == tensor.dtype:
                return raw
            value = borrowed.tensor.strided(borrowed.strides, self._stream)
        return as_input(tensor, value)

    def _take_buffer(self, name: str, value: Any, held: List[object]) -> Tensor:
        tensor = next((tensor for tensor in self._outputs if tensor.name == name), None)
        if tensor is None:
            raise unknown_name(name, "output", self._outputs)
        label = f"the buffer for output '{name}'"
        usable = isinstance(value, RawTensor) or (isinstance(value, np.ndarray) and value.flags.carray)
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            borrowed = borrow(label, value, self._gpu, self._stream)
            held.append(borrowed)
            usable = borrowed.strides is None
            value = borrowed.tensor if borrowed.tensor.gpu else borrowed.tensor.strided(borrowed.strides, self._stream)
        if not usable:
            raise InputError(f"{label} must be an array or tensor that is contiguous, aligned and writable.")
        if value.dtype != tensor.dtype:
            raise InputError(f"{label} has type {value.dtype}, but the output is {describe(tensor)}.")
        buffer: Tensor = value
        return buffer

    def _bind(self, number: int, tensor: Tensor) -> int:
        address = self._shared_address(number, tensor) or address_of_tensor(tensor)
        if self._is_staged(number, tensor):
            word, words = FIRST_BLOCK + 2 * number, self._staging.words
            if tensor.nbytes > words[word + 1] or not words[word]:
                self._staging.resize(word, max(tensor.nbytes, words[word + 1] * 5 // 4, 256), Space.DEVICE)
            address = words[word]
        self._words[self._records[number]] = address
        return address

    def _bind_output(self, number: int, shape: Shape, buffer: Optional[Tensor]) -> Tensor:
        name, dtype, _ = self._program.tensors[number]
        if buffer is None:
            is_large = self._gpu is not None and byte_count(dtype, shape) >= LEAST_BYTES
            buffer = _new_array(name, dtype, shape, self._results[name] if is_large else None)
        elif buffer.shape != shape:
            raise InputError(f"the buffer for output '{name}' has shape {list(buffer.shape)}, and needs {list(shape)}.")
        self._bind(number, buffer)
        return buffer

    def _collect(self, targets: Mapping[int, Tensor]) -> None:
        gpu, state = self._gpu, self._context.state
        assert gpu is not None
        for number, target in targets.items():
            if self._is_staged(number, target):
                self._transfers.download(address_of_tensor(target), self._words[self._records[number]], target.nbytes)
        gpu.synchronize(self._stream)
        if state.status[0]:
            raise state.take_fault()

    def _check_apart(self, sources: List[Tensor], buffers: Mapping[str, Tensor]) -> None:
        """The plan checks this itself, but sees neither what is staged nor what the data sizes."""
        others = list(sources)
        for (name, _, _), flags in zip(self._outputs, self._program.code.tensor_flags[len(sources) :]):
            buffer, partner = buffers.get(name), (flags >> IN_PLACE_SHIFT) - 1
            if buffer is None:
                continue
            for number, other in enumerate(others):
                if _overlap(buffer, other) and (number, address_of_tensor(other)) != (
                    partner,
                    address_of_tensor(buffer),
                ):
                    raise InputError(overlap_message(name, None if partner < 0 else self._inputs[partner].name))
            others.append(buffer)

    def _apart_from(self, inputs: Any, buffers: Mapping[str, Tensor]) -> Dict[str, Tensor]:
        """The buffers that can be overwritten without harm to the inputs of a run that was refused."""
        kept: List[Tensor] = []
        for value in inputs.values() if isinstance(inputs, Mapping) else ():
            if isinstance(value, np.ndarray):
                kept.append(value)
            elif hasattr(value, "__dlpack__"):
                with contextlib.suppress(InputError):
                    kept.append(borrow("an input", value, self._gpu, self._stream).tensor)
        return {name: buffer for name, buffer in buffers.items() if not any(_overlap(buffer, x) for x in kept)}

    def _abandon(self, buffers: Mapping[str, Tensor]) -> None:
        """Leaves no kernel at work on the caller's memory, and nothing there that looks like a result."""
        if self._gpu is not None:
            self._gpu.driver.attempt("cuStreamSynchronize", self._stream)
            self._context.state.status[0] = 0
        for buffer in buffers.values():
            if isinstance(buffer, np.ndarray):
                buffer[...] = poison_value(buffer.dtype)
            else:
                with contextlib.suppress(DeviceError):
                    buffer.poison(self._stream)

    def working_bytes(self, shapes: Mapping[str, Shape]) -> int:
        self._shapes = None
        for name, shape in shapes.items():
            self._context.set_shape(name, shape)
        return 0 if self._context.reads_values else self._context.working_bytes()


def with_own_ranks(results: Dict[str, Any]) -> Dict[str, Any]:
    for name in [name[: -len(RANK_SUFFIX)] for name in results if name.endswith(RANK_SUFFIX)]:
        padded = results[name]
        results[name] = padded.reshape(padded.shape[padded.ndim - int(results.pop(name + RANK_SUFFIX)) :])
    return results


def address_of_tensor(tensor: Tensor) -> int:
    return tensor.address if isinstance(tensor, RawTensor) else address_of(tensor)


def _new_array(name: str, dtype: np.dtype, shape: Shape, memory: Optional[ResultMemory] = None) -> np.ndarray:
    try:
        array = np.empty(shape, dtype) if memory is None else memory.array(dtype, shape)
        if array.nbytes <= memory_limit():  # Linux may grant more, and kill the process once it is used.
            return array
    except (MemoryError, ValueError):
        pass
    raise out_of_memory(byte_count(dtype, shape), f"output '{name}' of shape {list(shape)}")


def _overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.may_share_memory(first, second))
    return overlap(address_of_tensor(first), first.nbytes, address_of_tensor(second), second.nbytes)
