"""Arrays that a GPU reads and writes where they lie, if it shares the host's memory, as a Jetson's does."""

import contextlib
from ctypes import byref, c_int64

import numpy as np

from .cuda import Gpu
from .errors import DeviceError
from .host import address_of, byte_count
from .tables import Shape

_PAGEABLE_MEMORY_ACCESS = 88


class _Pinned:
    """Lives as long as any view of it."""

    def __init__(self, gpu: Gpu, count: int) -> None:
        self._gpu, self._address = gpu, 0
        with gpu:
            self._address = gpu.allocate_pinned(max(count, 1))
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (count,), "data": (self._address, False)}

    def __del__(self) -> None:
        with contextlib.suppress(DeviceError), self._gpu:
            self._gpu.free_pinned(self._address)


def pinned_array(gpu: Gpu, dtype: np.dtype, shape: Shape) -> np.ndarray:
    return np.asarray(_Pinned(gpu, byte_count(dtype, shape))).view(dtype).reshape(shape)


class SharedMemory:
    """Where an integrated GPU sees the host's arrays. The GPU's context must be current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sees_all = bool(gpu.attribute(_PAGEABLE_MEMORY_ACCESS))

    def address(self, array: np.ndarray, is_input: bool) -> int:
        """0 for pageable memory, which before Thor the GPU cannot reach, and in a new output has no pages yet."""
        if not array.size or (self._sees_all and is_input):
            return address_of(array) if array.size else 0
        mapped = c_int64()
        failed = self._gpu.driver.attempt("cuMemHostGetDevicePointer_v2", byref(mapped), address_of(array), 0)
        return 0 if failed else mapped.value
