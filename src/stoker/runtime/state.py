"""The words that a plan works on, the memory that it has asked for, and the service that answers its requests."""

import contextlib
import ctypes
import re
import sys
import weakref
from ctypes import c_int64, c_void_p
from typing import Any, Callable, Dict, FrozenSet, Generator, List, Optional, Sequence, Set, Tuple, Union

from .abi import DRIVER_FUNCTIONS, STATUS_BYTES, Outcome, Request, Space, Word
from .captures import hold_for_capture, release_unused
from .cuda import Gpu
from .errors import DeviceError, InputError, RunError
from .host import HostMemory
from .tables import Message

Handler = Callable[["State", int, int, int], None]

_SERVICE = ctypes.CFUNCTYPE(None, c_void_p)


class _Use:
    """What is held for one captured run."""

    def __init__(self, state: "State") -> None:
        self.state = state


class State:
    """Owns all that it allocates, until `close` or until it is dropped."""

    def __init__(self, size: int, messages: Sequence[Message], memory: HostMemory, gpu: Optional[Gpu]) -> None:
        words: Any = (c_int64 * size)()
        self.words = words
        self.address = ctypes.addressof(words)
        self.handlers: Dict[int, Handler] = {
            Request.RESIZE: State.resize,
            Request.POLL: lambda *_: None,
            Request.DLA: lambda *_: None,
            Request.CAPTURED: State.note_capture,
        }
        self.on_close: Optional[Callable[[int], object]] = None
        self.raised: Optional[BaseException] = None
        self.call_data: Dict[int, Any] = {}  # What each host call keeps between runs.
        self.gpu = gpu
        self.stream = 0  # On a GPU, one of its own.
        self._messages = messages
        self._memory = memory
        self._blocks: Dict[int, Tuple[int, int]] = {}  # By address, as a plan may swap two blocks.
        self._outgrown: Set[int] = set()
        self._captures: List[Tuple[Callable[[], Optional[_Use]], FrozenSet[int]]] = []
        self._kept_for_good: Set[int] = set()  # Captured, with a driver that cannot say for how long.
        self._owned: List[Tuple[int, Callable[[int], None]]] = []
        self._closed = False
        service = _serve(weakref.ref(self))
        next(service)
        self._service = _SERVICE(service.send)
        words[Word.SERVICE] = ctypes.cast(self._service, c_void_p).value
        self.status = (c_int64 * (STATUS_BYTES // 8))()
        if gpu is None:
            words[Word.STATUS] = words[Word.DEVICE_STATUS] = ctypes.addressof(self.status)
        else:
            self._attach(gpu)

    def _attach(self, gpu: Gpu) -> None:
        words = self.words
        words[Word.DRIVER] = ctypes.addressof(gpu.driver.table)
        words[Word.CUDA_CONTEXT] = gpu.context
        release_unused()
        with gpu:
            words[Word.STREAM] = self.stream = self.own(gpu.create_stream(), gpu.destroy_stream)
            words[Word.START_EVENT] = self.own(gpu.create_event(), gpu.destroy_event)
            words[Word.END_EVENT] = self.own(gpu.create_event(), gpu.destroy_event)
            words[Word.STATUS] = self.own(gpu.allocate_pinned(STATUS_BYTES), gpu.free_pinned)
            words[Word.DEVICE_STATUS] = gpu.mapped_address(words[Word.STATUS])
        self.status = type(self.status).from_address(words[Word.STATUS])
        ctypes.memset(self.status, 0, STATUS_BYTES)

    def own(self, handle: int, release: Callable[[int], None]) -> int:
        """Has something of the GPU's released when the state is closed, after its memory."""
        self._owned.append((handle, release))
        return handle

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()

    def close(self) -> None:
        if self._closed or (self.gpu is not None and self.gpu.driver.inherited):
            return
        self._closed = True
        # If the context is gone, so is everything that was in it.
        with contextlib.suppress(DeviceError), contextlib.ExitStack() as stack:
            if self.gpu is not None:
                stack.enter_context(self.gpu)
            if self.on_close is not None:
                self.on_close(self.address)
            self._free_blocks(Space.DEVICE)
            for handle, release in self._owned:
                release(handle)
        self._free_blocks(Space.HOST)
        release_unused()

    def _allocator(self, space: int) -> Union[Gpu, HostMemory]:
        return self.gpu if self.gpu is not None and space == Space.DEVICE else self._memory

    def _free(self, address: int) -> None:
        count, space = self._blocks.pop(address)
        self._allocator(space).free(address, count)

    def _free_blocks(self, space: Space) -> None:
        for address in [address for address, (_, its_space) in self._blocks.items() if its_space == space]:
            self._free(address)

    def note_capture(self, *_: int) -> None:
        """A graph of the caller's uses this state, with the blocks that it has now."""
        assert self.gpu is not None
        use = _Use(self)
        if hold_for_capture(self.gpu, self.words[Word.STREAM], use):
            self._captures.append((weakref.ref(use), frozenset(self._blocks)))
        else:
            self._kept_for_good.update(self._blocks)

    def _free_outgrown(self) -> None:
        release_unused()
        self._captures = [(use, blocks) for use, blocks in self._captures if use() is not None]
        for address in self._outgrown.difference(self._kept_for_good, *(blocks for _, blocks in self._captures)):
            self._outgrown.remove(address)
            self._free(address)

    def resize(self, word: int, count: int, space: int) -> None:
        """Replaces the block whose address and capacity are at `word`. On a GPU, its context must be current."""
        old, stream = self.words[word], self.words[Word.STREAM]
        if old:
            self.words[word : word + 2] = 0, 0
            self._outgrown.add(old)
            if self.gpu is None:
                self._free_outgrown()
            elif not self.gpu.is_capturing(stream):
                self.gpu.synchronize(stream)
                self._free_outgrown()
        if count:
            address = self._allocator(space).allocate(count)
            self._blocks[address] = count, space
            self.words[word : word + 2] = address, count

    @property
    def allocated_bytes(self) -> int:
        return sum(count for count, _ in self._blocks.values())

    def take_fault(self) -> BaseException:
        """The fault that a kernel has reported. No kernel may still be running."""
        number, self.status[0] = self.status[0], 0
        return self.failure(number)

    def failure(self, outcome: int) -> BaseException:
        """The exception for what an entry returned."""
        words = self.words
        raised, self.raised = self.raised, None
        if raised is not None:
            return raised
        if 0 < outcome <= len(self._messages):
            blames_input, text = self._messages[outcome - 1]
            text = re.sub(r"\x01(\d+)\x02", lambda found: str(words[int(found.group(1))]), text)
            return InputError(text) if blames_input else RunError(text)
        if outcome == Outcome.DRIVER_FAILED and self.gpu is not None:
            return self.gpu.driver.error(DRIVER_FUNCTIONS[words[Word.DRIVER_FUNCTION]][-1], words[Word.DRIVER_ERROR])
        if outcome == Outcome.TIMED_OUT:
            return RunError(
                f"the run timed out: it had not ended within its timeout of {words[Word.TIMEOUT] / 1e9:g} s."
            )
        if outcome == Outcome.OUT_OF_MEMORY:
            return RunError("out of memory: the host has no room for the list of kernels to launch.")
        return RunError("the run was cancelled." if outcome == Outcome.CANCELLED else f"the run failed ({outcome}).")


def _serve(state: Callable[[], Any]) -> Generator[None, Any, None]:
    """Answers one request each time that it is resumed. Between requests it must not keep the state alive.

    Python raises a pending KeyboardInterrupt as soon as it runs again. In a function that would be before any `try`,
    where ctypes prints and drops it. A generator resumes inside its `try`.
    """
    while True:
        try:
            words = state().words
            while True:
                yield
                request, first, second, third = words[Word.REQUEST : Word.REPLY]
                state().handlers[request](state(), first, second, third)
                words[Word.REPLY] = 1
        except GeneratorExit:
            return
        except BaseException as error:
            state().raised = error
