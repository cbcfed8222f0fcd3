"""One target of an engine file, loaded: its code linked, its kernels on the GPU, and its weights in place."""

import ctypes
import functools
import itertools
import json
import os
import weakref
from ctypes import c_int64, c_void_p
from typing import Any, Callable, Dict, Mapping, MutableSet, NamedTuple, Optional, Sequence

import numpy as np

from . import abi, cublas
from .abi import Request, Status, Word
from .cuda import Driver
from .elf import Library, entry_point
from .engine_file import EngineFile
from .errors import DeviceError, EngineFileError
from .host import HostMemory, default_threads
from .pool import shared_pool
from .selection import Choice
from .state import State
from .tables import Kernel, decode_code

Callback = Callable[..., Sequence[np.ndarray]]

_PARALLEL = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p, c_void_p, c_int64, c_int64)
_COPY_THREADS = 8  # A core copies some 8 GB/s, and PCIe 5 carries 55.


class Settings(NamedTuple):
    """How an engine is loaded. Tests replace `driver` and `memory` with fakes.

    With `repeats_draws`, every run draws the random numbers of the first after `seed(0)`, so runs can be compared.
    """

    device: str = "auto"
    threads: Optional[int] = None
    callbacks: Mapping[str, Callback] = {}
    driver: Optional[Driver] = None
    memory: HostMemory = HostMemory()
    repeats_draws: bool = False
    dla_core: Optional[int] = None


class Program:
    def __init__(self, file: EngineFile, choice: Choice, settings: Settings) -> None:
        self.number, self.gpu = choice
        self.directory = file.directory
        self.settings = settings
        self.threads = settings.threads or default_threads()
        self.code = code = decode_code(file.directory.targets[self.number].code)
        self.tensors = file.directory.inputs + file.directory.outputs
        self.records = abi.tensor_records([len(tensor.shape) for tensor in self.tensors])
        if len(code.tensor_flags) != len(self.tensors) or not self.records[-1] <= code.state_words < 1 << 28:
            raise file.damaged("its code does not fit its tensors")
        self._seeded: MutableSet[State] = weakref.WeakSet()
        self.seed()
        self._cublas: Optional[cublas.Cublas] = None
        self._details: Optional[Dict[str, Any]] = None
        self._pool = shared_pool(code.pool) if code.pool else None
        self._library = Library(code.objects, self._pool.imports if self._pool else None)
        self._kernels = (c_int64 * len(code.kernels))()
        self._weights = self._blank_state()
        self._kernels[:] = list(map(self._load_kernel, code.kernels))
        self.shapes = entry_point(self._library.address(abi.SHAPES))
        self.run = entry_point(self._library.address(abi.RUN))
        self._weights.handlers[Request.READ] = lambda _, address, offset, count: file.read_weights(
            address, offset, count
        )
        outcome = entry_point(self._library.address(abi.SETUP))(self._weights.address)
        if outcome:
            raise self._weights.failure(outcome)
        if self.gpu is not None and self.gpu.is_integrated:
            file.leave_memory()
        self.dla = None
        if abi.DLA_RUN.encode() in code.details and "dla" in file.header:
            from .dla import Dla  # Other engines load without waiting for `logging`.

            self.dla = Dla(file, self.gpu, settings.dla_core)

    def _load_kernel(self, kernel: Kernel) -> int:
        if kernel.name == abi.LIBRARY:
            self._cublas = cublas.find_cublas(self.gpu) if self.gpu else None
            return int(self._cublas is not None)
        if not kernel.ptx:
            return self._library.address(kernel.name)
        if self.gpu is None:
            raise EngineFileError("the engine file is damaged: its CPU code holds a GPU kernel. Build it again.")
        with self.gpu:
            module = self._weights.own(self.gpu.load_module(kernel.cubin, kernel.ptx), self.gpu.unload_module)
            return self.gpu.function(module, kernel.name, kernel.shared_bytes)

    def _blank_state(self) -> State:
        state = State(self.code.state_words, self.code.messages, self.settings.memory, self.gpu)
        state.words[Word.KERNELS] = ctypes.addressof(self._kernels)
        state.words[Word.POOL] = self._pool.state if self._pool else 0
        state.words[Word.THREADS] = self.threads
        state.on_close = functools.partial(_close, self._library)
        return state

    def create_state(self) -> State:
        """A state to run in, which keeps this program alive."""
        state = self._blank_state()
        state.words[Word.WEIGHTS] = self._weights.words[Word.WEIGHTS]
        state.handlers[Request.MULTIPLY] = self._multiply
        state.handlers[Request.SEED] = self._seed_state
        if self.dla is not None:
            state.handlers[Request.DLA] = functools.partial(self.dla.serve, self.details["calls"])
        for pick in self.code.picks:
            state.words[pick.word] = pick.value
        return state

    def seed(self, number: Optional[int] = None) -> None:
        self._seed = int.from_bytes(os.urandom(8), "little") if number is None else number
        self._state_numbers = itertools.count()
        for state in list(self._seeded):
            state.status[Status.IS_SEEDED] = 0

    def _seed_state(self, state: State, *_: int) -> None:
        words = state.status
        if self.gpu is not None and state in self._seeded and not self.gpu.is_capturing(state.words[Word.STREAM]):
            self.gpu.synchronize(state.words[Word.STREAM])  # A run in flight has yet to count itself.
        self._seeded.add(state)
        if self.settings.repeats_draws:
            words[Status.SEED] = words[Status.RUN_NUMBER] = 0
        else:
            words[Status.SEED], words[Status.RUN_NUMBER] = self._seed, next(self._state_numbers) << abi.RUN_NUMBER_BITS
            words[Status.IS_SEEDED] = 1

    def _multiply(self, state: State, address: int, word: int, _: int) -> None:
        assert self._cublas is not None
        operands = cublas.Operands.parse(list((c_int64 * cublas.OPERAND_WORDS).from_address(address)))
        try:
            state.words[word] = self._cublas.multiply(operands, state.words[Word.STREAM])
        except DeviceError as error:
            self._kernels[[kernel.name for kernel in self.code.kernels].index(abi.LIBRARY)] = 0
            raise DeviceError(f"{error} From the next run on, the engine uses its own kernels instead.") from None

    def host_copier(self) -> Callable[[int, int, int], None]:
        """A GPU engine's `memcpy` on several threads."""
        assert self._pool is not None
        parallel = _PARALLEL(self._pool.imports[abi.PARALLEL])
        pool, kernel, threads = self._pool.state, self._library.address(abi.COPY), min(self.threads, _COPY_THREADS)

        def copy(destination: int, source: int, count: int) -> None:
            parallel(pool, kernel, (c_int64 * 3)(destination, source, count), -(-count // abi.COPY_TASK_BYTES), threads)

        return copy

    @property
    def weight_bytes(self) -> int:
        return self._weights.allocated_bytes

    @property
    def details(self) -> Dict[str, Any]:
        if self._details is None:
            self._details = json.loads(self.code.details.decode())
        return self._details


def _close(library: Library, state: int) -> None:
    entry_point(library.address(abi.CLOSE))(state)
