"""A sequence: runs of an engine in which some outputs feed the next run's inputs, and never leave the device."""

import contextlib
import threading
from typing import Any, Collection, ContextManager, Dict, List, Mapping, Optional, Tuple

import numpy as np

from .abi import UNKNOWN, Space
from .carried import Carried
from .conversion import as_input
from .errors import DeviceError, InputError, RunError
from .mailbox import SLOT_BYTES, Mailbox
from .program import Program
from .session import FIRST_BLOCK, Observer, Session, Tensor, address_of_tensor, with_own_ranks
from .signature import check_names, check_profile, check_shape, unknown_name
from .tables import CACHE_FLAG, NEXT_TOKEN, RANK_SUFFIX, Shape, TensorInfo, linked_tensors, seen_tensors

_MOST_CAPACITY = 1 << 40
_MOST_SPARE_BYTES = 1 << 22


class Sequence:
    """Takes and returns only the tensors that are not state. It serves one thread at a time."""

    def __init__(
        self,
        program: Program,
        described: Mapping[str, Any],
        capacity: Optional[int],
        initial: Optional[Mapping[str, Any]],
    ) -> None:
        """`described` is the header's entry for the state."""
        capacity = program.directory.capacity if capacity is None else capacity
        if isinstance(capacity, bool) or not (
            isinstance(capacity, (int, np.integer)) and 0 < capacity <= _MOST_CAPACITY
        ):
            raise InputError(f"the capacity must be a positive whole number, not {capacity!r}.")
        self.capacity = int(capacity)
        self._stepper = _Stepper(program, described, self.capacity)
        self._lock = threading.Lock()
        self.inputs: Tuple[TensorInfo, ...] = tuple(tensor for _, tensor in self._stepper.others)
        self.outputs: Tuple[TensorInfo, ...] = tuple(
            tensor for _, tensor in self._stepper.results if not tensor.name.endswith(RANK_SUFFIX)
        )
        self.reset(initial)

    def _claim(self) -> None:
        if not self._lock.acquire(False):
            raise RunError("the sequence is in use by another thread. Its steps must follow each other.")

    @property
    def length(self) -> int:
        """How many positions its KV cache holds; 0 if it has none."""
        return self._stepper.length

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Optional[Mapping[str, Any]] = None,
        timeout: Optional[float] = None,
        observer: Optional[Observer] = None,
        *,
        wanted: Optional[Collection[str]] = None,
    ) -> Dict[str, Any]:
        """One step, like `Engine.run`. If it raises, the state is as it was. Only `wanted` outputs leave a GPU."""
        self._claim()
        try:
            with self._stepper.device:
                return self._stepper.step(inputs, outputs or {}, timeout, observer, wanted)
        finally:
            self._lock.release()

    def reset(self, initial: Optional[Mapping[str, Any]] = None) -> None:
        """Starts again: from empty caches and zeros, but for the state's inputs in `initial`.

        Any other input in `initial` stays on the device and serves every step, as an encoder's result does.
        """
        self._claim()
        try:
            self._stepper.restart({} if initial is None else initial)
        finally:
            self._lock.release()

    def state(self) -> Dict[str, np.ndarray]:
        """Copies of the state, by the name of the input that it feeds. As `initial`, they continue from here."""
        self._claim()
        try:
            with self._stepper.device:
                return self._stepper.read()
        finally:
            self._lock.release()


def run_once(
    sequence: Sequence,
    pairs: Mapping[str, str],
    inputs: Mapping[str, Any],
    given: Mapping[str, Any],
    timeout: Optional[float],
    observer: Optional[Observer],
) -> Dict[str, Any]:
    """A run of the model as it was written: it takes the state, or else starts anew, and returns it."""
    if not hasattr(inputs, "keys"):
        check_names(sequence.inputs, inputs)
    names, is_first = set(pairs.values()), CACHE_FLAG in inputs and not np.all(inputs[CACHE_FLAG])
    for name in given.keys() & pairs.keys():
        raise InputError(f"output '{name}' is state, and takes no buffer. To keep it in place, use create_sequence().")
    sequence.reset({name: value for name, value in inputs.items() if name in names and not is_first})
    results = sequence.run({name: x for name, x in inputs.items() if name not in names}, given, timeout, observer)
    state = sequence.state()
    results.update((output, state[name]) for output, name in pairs.items())
    return results


class _Stepper(Session):
    """Writes shapes straight to the plan's words, so that a step costs nothing for each cache in place."""

    def __init__(self, program: Program, described: Mapping[str, Any], capacity: int) -> None:
        super().__init__(program)
        links, count = program.directory.links, len(program.directory.inputs)
        self.device: ContextManager[Any] = self._gpu or contextlib.ExitStack()
        self._carried, self._capacity = Carried(program, self._words, capacity), capacity
        self._seen, self._links = seen_tensors(program.directory), {program.tensors[x.output].name: x for x in links}
        linked = linked_tensors(program.directory)
        free = [(number, tensor) for number, tensor in enumerate(program.tensors) if number not in linked]
        self.others = [each for each in free if each[0] < count]
        self.results = [each for each in free if each[0] >= count]
        self._numbers = {tensor.name: number for number, tensor in self.results}
        self._ranks_vary = any(name.endswith(RANK_SUFFIX) for name in self._numbers)
        self._growing = {name for name, _ in described["resident"]}
        self._token = self._numbers[NEXT_TOKEN] if described["has_next_token"] else None
        self._mailbox = Mailbox(self._gpu, self._staging, self._stream, len(self.others)) if self._gpu else None
        self._request: Tuple[object, Dict[int, str]] = (None, {})
        self._unwanted: Dict[int, Tensor] = {}
        self._given: Dict[str, int] = {}
        self._initial: Dict[int, np.ndarray] = {}
        self._held: Dict[int, np.ndarray] = {}
        self._bound: Dict[str, Shape] = {}
        self._result_shapes: Dict[int, Shape] = {}
        self._has_started = self._is_resolved = self._is_late = False

    @property
    def length(self) -> int:
        if self._has_started:
            return self._carried.length
        given = (x for x in self._carried.links if x.length >= 0 and x.input in self._initial)
        return next((int(self._initial[link.input].shape[link.axis]) for link in given), 0)

    def restart(self, initial: Mapping[str, Any]) -> None:
        inputs = [tensor for number, tensor in self._seen.items() if number < len(self._inputs)]
        if not hasattr(initial, "keys"):
            raise InputError(f"the initial values are given by the names of inputs, not as {type(initial).__name__}.")
        for name in initial:
            if not any(tensor.name == name for tensor in inputs):
                raise unknown_name(name, "input", inputs)
        held = {number: as_input(x, initial[x.name]).copy() for number, x in self.others if x.name in initial}
        self._initial, self._held, self._has_started = self._carried.checked(initial), held, False
        self._given = {tensor.name: number for number, tensor in self.others if number not in held}

    def read(self) -> Dict[str, np.ndarray]:
        seen = self._seen
        if not self._has_started:
            return {seen[number].name: array.astype(seen[number].dtype) for number, array in self._initial.items()}
        return {seen[link.input].name: self._carried.read(link) for link in self._carried.links if link.input in seen}

    def step(
        self,
        inputs: Mapping[str, Any],
        given: Mapping[str, Any],
        timeout: Optional[float],
        observer: Optional[Observer],
        wanted: Optional[Collection[str]],
    ) -> Dict[str, Any]:
        carried, names = self._carried, self._names_of(given, wanted)
        held: List[object] = []
        buffers = {name: self._take_buffer(name, given[name], held) for name in given}
        targets: Dict[int, Tensor] = {}
        is_running = False

        def place(name: str, shape: Shape, _: int = 0) -> None:
            if name in self._links:
                carried.place(self._links[name], shape)
            else:
                targets[self._numbers[name]] = self._bind_output(self._numbers[name], shape, buffers.get(name))

        try:
            self._take_inputs(inputs, held)
            self._resolve()
            carried.prepare()
            token = self._bind_results(names, buffers, targets)
            is_running = True
            self._context.launch(timeout, place if self._is_late else None, observer)
            if self._mailbox is not None:
                self._collect({number: target for number, target in targets.items() if number in names})
                if token is not None:
                    targets[token] = self._mailbox.reply(self._result_shapes[token][0])
        except BaseException as error:
            self._abandon(self._apart_from(inputs, buffers) if isinstance(error, InputError) else buffers)
            self._is_resolved = False
            if is_running:
                with contextlib.suppress(DeviceError):  # Where the GPU is lost, so is the state.
                    carried.roll_back()
            raise
        self._is_resolved = not (carried.commit() or self._is_late or self._context.reads_values)
        self._has_started, self._initial = True, {}
        results = {name: given.get(name, targets[number]) for number, name in names.items()}
        return with_own_ranks(results) if self._ranks_vary else results

    def _names_of(self, given: Mapping[str, Any], wanted: Optional[Collection[str]]) -> Dict[int, str]:
        """The outputs to return, by number."""
        key = tuple(given), wanted if wanted is None else (wanted,) if isinstance(wanted, str) else tuple(wanted)
        if key != self._request[0]:
            asked = {*key[0], *(self._numbers if key[1] is None else key[1])}
            for name in asked.difference(self._numbers):
                raise unknown_name(name, "output", (tensor for _, tensor in self.results))
            asked.update([name + RANK_SUFFIX for name in asked])
            self._request = key, {number: name for name, number in self._numbers.items() if name in asked}
        return self._request[1]

    def _bind_results(
        self, names: Mapping[int, str], buffers: Mapping[str, Tensor], targets: Dict[int, Tensor]
    ) -> Optional[int]:
        """Gives those whose shapes are known their memory. Returns the one that comes by the mailbox, if any does."""
        token = None
        for number, shape in self._result_shapes.items():
            if UNKNOWN in shape:
                continue
            if number not in names:
                spare = self._unwanted.get(number)
                self._unwanted[number] = self._bind_output(
                    number, shape, spare if spare is not None and spare.shape == shape else None
                )
            elif number == self._token and self._mailbox and NEXT_TOKEN not in buffers and 8 * shape[0] <= SLOT_BYTES:
                token, self._words[self._records[number]] = number, self._mailbox.reply_address
            else:
                targets[number] = self._bind_output(number, shape, buffers.get(names[number]))
        return token

    def _take_inputs(self, inputs: Mapping[str, Any], held: List[object]) -> None:
        if not hasattr(inputs, "keys") or inputs.keys() != self._given.keys():
            self._check_names(inputs)
        for slot, (name, number) in enumerate(self._given.items()):
            source = self._take_input(number, inputs[name], held)
            held.append(source)
            self._set_shape(number, source.shape)
            if (
                self._mailbox
                and source.nbytes <= SLOT_BYTES
                and self._is_staged(number, source)
                and name not in self._growing
            ):
                assert isinstance(source, np.ndarray)
                self._words[self._records[number]] = self._mailbox.put(slot, source)
            else:
                self._set_input(number, source)
        if self._mailbox is not None:
            self._mailbox.send()
        if not self._has_started:
            for number, array in self._held.items():
                self._set_shape(number, array.shape)
                self._set_input(number, array)
            self._carried.start(self._initial)
            self._is_resolved = False

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        if hasattr(inputs, "keys"):
            taken = self._given
            for name in (x.name for x in self._inputs if x.name in inputs and x.name not in taken):
                raise InputError(f"input '{name}' is held by the sequence. To set it, pass it to reset().")
            if CACHE_FLAG in inputs and CACHE_FLAG not in taken:
                if self.length and not np.all(inputs[CACHE_FLAG]):
                    raise InputError(f"'{CACHE_FLAG}' is false, but the sequence has begun. Reset it to start again.")
                inputs = {name: value for name, value in inputs.items() if name != CACHE_FLAG}
        check_names([self._inputs[number] for number in self._given.values()], inputs)

    def _set_shape(self, number: int, shape: Shape) -> None:
        tensor = self._inputs[number]
        if self._bound.get(tensor.name) != shape:
            check_shape(tensor, shape)
            self._carried.set_shape(number, shape)
            self._bound[tensor.name], self._is_resolved = shape, False

    def _set_input(self, number: int, source: Tensor) -> None:
        is_staged, word = self._is_staged(number, source), FIRST_BLOCK + 2 * number
        if is_staged and source.nbytes and self._inputs[number].name in self._growing:
            # A mask grows with the cache. Its address must stay, for the CUDA graph to.
            room = source.nbytes // source.shape[-1] * self._capacity
            if self._staging.words[word + 1] < room <= _MOST_SPARE_BYTES:
                self._staging.resize(word, room, Space.DEVICE)
        address = self._bind(number, source)
        if is_staged:
            self._transfers.upload(address, address_of_tensor(source), source.nbytes)

    def _resolve(self) -> None:
        if self._is_resolved:
            return
        program, state, shape = self._program, self._context.state, self._carried.shape
        if program.directory.profiles:
            check_profile(self._inputs, program.directory.profiles, self._bound, None)
        outcome = program.shapes(state.address)
        if outcome:
            raise state.failure(outcome)
        self._result_shapes = {number: shape(number) for number, _ in self.results}
        if not self._has_started:
            self._is_late = self._carried.is_late or any(UNKNOWN in each for each in self._result_shapes.values())
