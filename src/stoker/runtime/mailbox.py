"""A step's small tensors, on their way to and from a GPU. Each copy costs some microseconds for which the GPU idles."""

import ctypes

import numpy as np

from .cuda import Gpu
from .host import address_of, array_at
from .state import State

SLOT_BYTES = 1024


class Mailbox:
    """Inputs have a slot each, and cross the bus together. Kernels write one result straight to the host's memory."""

    def __init__(self, gpu: Gpu, owner: State, stream: int, slots: int) -> None:
        self._gpu, self._stream, self._end = gpu, stream, 0
        self._memory = np.zeros(slots * SLOT_BYTES + 1, np.uint8)
        self._host = address_of(self._memory)
        with gpu:
            self._device = owner.own(gpu.allocate(slots * SLOT_BYTES), gpu.free)
            self._reply = owner.own(gpu.allocate_pinned(SLOT_BYTES), gpu.free_pinned)
            self.reply_address = gpu.mapped_address(self._reply)
        self._view = array_at(self._reply, np.dtype(np.int64), (SLOT_BYTES // 8,))

    def put(self, slot: int, array: np.ndarray) -> int:
        """Returns where the array will be on the GPU, after `send`."""
        start = slot * SLOT_BYTES
        ctypes.memmove(self._host + start, address_of(array), array.nbytes)
        self._end = max(self._end, start + array.nbytes)
        return self._device + start

    def send(self) -> None:
        count, self._end = self._end, 0
        self._gpu.upload(self._device, self._host, count, self._stream)

    def reply(self, count: int) -> np.ndarray:
        """A copy of so many int64 at `reply_address`, once the stream has been waited for."""
        tokens: np.ndarray = self._view[:count].copy()
        return tokens
