"""Moving host arrays to and from a GPU.

The driver copies pageable memory through a pinned buffer of its own, on one thread, at a fifth of the bus's speed. So a
large array passes through a ring of pinned slots here: the thread pool copies one chunk while the bus carries others.
"""

import collections
import itertools
from ctypes import byref, c_int
from typing import Callable, Deque, Iterator, List, Tuple

import numpy as np

from .cuda import Gpu
from .host import address_of, byte_count
from .state import State
from .tables import Shape

LEAST_BYTES = 1 << 19  # For less, waking the threads costs what they save.

_SLOTS, _SLOT_BYTES = 4, 2 << 20
_SPARE_RESULTS = 2

Copy = Callable[[int, int, int], None]
"""Copies on the host: destination, source, bytes."""


class Transfers:
    """Works on one stream, in memory and with events that `owner` frees."""

    def __init__(self, gpu: Gpu, owner: State, stream: int, copy: Copy) -> None:
        self._gpu, self._owner, self._stream, self._copy = gpu, owner, stream, copy
        self._ring: List[Tuple[int, int]] = []  # Each slot's address, and the event that follows its last transfer.
        self._turns = itertools.cycle(range(_SLOTS))

    def _is_direct(self, host: int, count: int) -> bool:
        gpu = self._gpu
        if count < LEAST_BYTES or gpu.is_integrated:
            return True
        is_pinned = not gpu.driver.attempt("cuMemHostGetFlags", byref(c_int()), host)
        return is_pinned

    def _chunks(self, count: int) -> Iterator[Tuple[int, int, int, int]]:
        """Offset, bytes, slot and event."""
        gpu, own = self._gpu, self._owner.own
        if not self._ring:
            start = own(gpu.allocate_pinned(_SLOTS * _SLOT_BYTES), gpu.free_pinned)
            slots = range(start, start + _SLOTS * _SLOT_BYTES, _SLOT_BYTES)
            self._ring = [(slot, own(gpu.create_event(timed=False), gpu.destroy_event)) for slot in slots]
        step = min(-(-count // (_SLOTS * LEAST_BYTES)) * LEAST_BYTES, _SLOT_BYTES)
        for offset in range(0, count, step):
            slot, event = self._ring[next(self._turns)]
            yield offset, min(step, count - offset), slot, event

    def upload(self, destination: int, source: int, count: int) -> None:
        """The source must stay as it is until the stream has been waited for."""
        gpu, stream = self._gpu, self._stream
        if self._is_direct(source, count):
            gpu.upload(destination, source, count, stream)
            return
        for offset, size, slot, event in self._chunks(count):
            gpu.await_event(event)
            self._copy(slot, source + offset, size)
            gpu.upload(destination + offset, slot, size, stream)
            gpu.record(event, stream)

    def download(self, destination: int, source: int, count: int) -> None:
        """The destination is complete once the stream has been waited for."""
        gpu, stream = self._gpu, self._stream
        if self._is_direct(destination, count):
            gpu.download(destination, source, count, stream)
            return
        under_way: Deque[Tuple[int, int, int, int]] = collections.deque()

        def finish_oldest() -> None:
            offset, size, slot, event = under_way.popleft()
            gpu.await_event(event)
            self._copy(destination + offset, slot, size)

        for offset, size, slot, event in self._chunks(count):
            if len(under_way) == _SLOTS:
                finish_oldest()
            gpu.download(slot, source + offset, size, stream)
            gpu.record(event, stream)
            under_way.append((offset, size, slot, event))
        while under_way:
            finish_oldest()


class ResultMemory:
    """Memory for one large output. Mapping new pages takes longer than filling them, so a result's memory is used
    again, but only once the result and every view of it have been dropped.
    """

    def __init__(self) -> None:
        self._spare: Deque[np.ndarray] = collections.deque(maxlen=_SPARE_RESULTS)

    def array(self, dtype: np.dtype, shape: Shape) -> np.ndarray:
        count = byte_count(dtype, shape)
        block = self._spare.pop() if self._spare else None
        if block is None or not count <= block.nbytes <= 2 * count:
            block = np.empty(count, np.uint8)
        return np.asarray(_Loan(block, count, self._spare)).view(dtype).reshape(shape)


class _Loan:
    def __init__(self, block: np.ndarray, count: int, spare: Deque[np.ndarray]) -> None:
        self._block, self._spare = block, spare
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (count,),
            "data": (address_of(block), False),
        }

    def __del__(self) -> None:
        self._spare.append(self._block)
