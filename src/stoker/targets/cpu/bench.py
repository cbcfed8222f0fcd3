"""Running and timing launches on this machine, outside any plan."""

from __future__ import annotations

import bisect
import ctypes
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from stoker.ir import sizes
from stoker.ir.dtypes import Array
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import ALIGNMENT, Buffer, Storage
from stoker.loops.kernels import THREADS, Argument, Bench, Compiled, Kernel, Launch, Status, TensorMap
from stoker.loops.scalars import Fault
from stoker.native import host_machine
from stoker.runtime.abi import PARALLEL
from stoker.runtime.elf import Library
from stoker.runtime.pool import shared_pool
from stoker.targets.cpu.pool import pool_object

_LEAST_ROUNDS, _MOST_ROUNDS, _AGREEMENT = 3, 16, 1.03
_DOUBT = 0.6
"""A contender drops out once it lies further behind than this share, divided by the number of rounds."""
_LARGE_WEIGHT_BYTES, _CACHE_BYTES = 2 << 20, 32 << 20
_SECONDS_PER_TURN = 1e-3
_PARALLEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)


class CpuBench(Bench):
    """`status` holds the word that kernels report faults in; every fault's code is 1."""

    def __init__(
        self, compile_kernels: Callable[[Sequence[Kernel]], Compiled], values: Mapping[Symbol, int], threads: int
    ) -> None:
        self.status = np.zeros(1, np.int32)
        self._compile = compile_kernels
        self._values = {**values, THREADS: threads}
        self._pool = shared_pool(pool_object(host_machine()))
        self._parallel = _PARALLEL(self._pool.library.address(PARALLEL))
        self._memory: dict[Buffer, Array] = {}
        self._kernels: dict[Kernel, tuple[Library, int]] = {}

    def write(self, buffer: Buffer, content: Array) -> None:
        self._array(buffer)[:] = content.reshape(-1)

    def read(self, buffer: Buffer) -> Array:
        return self._array(buffer).copy()

    def run(self, launches: Sequence[Launch]) -> None:
        self._prepare(launches)()

    def time(self, contenders: Sequence[Sequence[Launch]]) -> list[float]:
        room = _CACHE_BYTES // len(contenders) if len(contenders) > 1 else 0
        runs = [self._with_cold_weights(launches, room) for launches in contenders]
        # Other processes only ever add time, so the best turn is the truest. It is trusted once others come close.
        turns: list[list[float]] = [[] for _ in runs]
        racing = list(zip(turns, runs, strict=True))
        for number in range(1, _MOST_ROUNDS + 1):
            for seconds, run in racing:
                bisect.insort(seconds, _least_seconds(run))
            if number >= _LEAST_ROUNDS:
                reach = min(seconds[0] for seconds in turns) * (1 + _DOUBT / number)
                racing = [(seconds, run) for seconds, run in racing if seconds[0] <= reach]
                if len(racing) == 1 or all(seconds[2] <= _AGREEMENT * seconds[0] for seconds, _ in racing):
                    break
        return [seconds[0] for seconds in turns]

    def close(self) -> None:
        self._memory.clear()
        self._kernels.clear()

    def _with_cold_weights(self, launches: Sequence[Launch], room: int) -> Callable[[], None]:
        """Large weights belong to models that no cache holds, so successive runs take copies of them in turn."""
        buffers = {argument for launch in launches for argument in launch.arguments if isinstance(argument, Buffer)}
        weights = [buffer for buffer in buffers if buffer.storage is Storage.WEIGHT]
        size = sum(self._number(weight.nbytes) for weight in weights)
        runs = [self._prepare(launches)]
        for _ in range(room // size if size >= _LARGE_WEIGHT_BYTES else 0):
            copies: dict[Argument, Buffer] = {weight: replace(weight) for weight in weights}
            for weight in weights:
                self.write(copies[weight], self._array(weight))
            renamed = [tuple(copies.get(argument, argument) for argument in each.arguments) for each in launches]
            runs.append(
                self._prepare([replace(each, arguments=new) for each, new in zip(launches, renamed, strict=True)])
            )
        turns = itertools.cycle(runs)
        return lambda: next(turns)()

    def _number(self, size: Size) -> int:
        return sizes.evaluate(size, self._values)

    def _array(self, buffer: Buffer) -> Array:
        if buffer not in self._memory:
            size = self._number(buffer.nbytes)
            block = np.zeros(size + ALIGNMENT, np.uint8)
            self._memory[buffer] = block[-block.ctypes.data % ALIGNMENT :][:size].view(buffer.dtype)
        return self._memory[buffer]

    def _word(self, argument: Argument) -> int:
        assert not isinstance(argument, TensorMap)
        if isinstance(argument, Buffer | Status):
            return int((self._array(argument) if isinstance(argument, Buffer) else self.status).ctypes.data)
        return 1 if isinstance(argument, Fault) else self._number(argument)

    def _address(self, kernel: Kernel) -> int:
        if kernel not in self._kernels:
            compiled = self._compile([kernel])
            library = Library([each for image in compiled.images for each in (image.binary, *image.callees)])
            self._kernels[kernel] = library, library.address(compiled.kernels[kernel].symbol)
        return self._kernels[kernel][1]

    def _prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        calls = []
        for launch in launches:
            slots = np.array([self._word(argument) for argument in launch.arguments], np.int64)
            words = self._address(launch.kernel), slots.ctypes.data, self._number(launch.grid[0]), self._values[THREADS]
            calls.append((partial(self._parallel, self._pool.state, *words), slots))

        def run() -> None:
            for call, _kept_alive in calls:
                call()

        return run


def _least_seconds(run: Callable[[], None]) -> float:
    least, end = math.inf, time.perf_counter() + _SECONDS_PER_TURN
    while (start := time.perf_counter()) < end or least == math.inf:
        run()
        least = min(least, time.perf_counter() - start)
    return least
