"""What the stand-ins share: allocations, copies, and handles for streams and events."""

import ctypes
import itertools
import numbers
import time
from typing import Any, Dict, Optional, Tuple

import numpy as np

from ...host import address_of

DEVICE_NAME = "CPU (Stoker's stand-in for CUDA)"
_ALIGNMENT = 256
_HANDLES = itertools.count(0x1000)
_LIVE: Dict[int, np.ndarray] = {}


def aligned_bytes(count: int) -> np.ndarray:
    """At least one byte, so that every allocation has an address of its own."""
    padded = np.zeros(max(int(count), 1) + _ALIGNMENT, np.uint8)
    return padded[-address_of(padded) % _ALIGNMENT :][: max(int(count), 1)]


def allocate(count: int) -> int:
    """Memory that lasts until `free`."""
    block = aligned_bytes(count)
    _LIVE[address_of(block)] = block
    return address_of(block)


def free(address: Any) -> bool:
    return not int(address or 0) or _LIVE.pop(int(address), None) is not None


def extent(memory: Any) -> Tuple[int, Optional[int]]:
    """The address of an array, a buffer or a pointer, and its size in bytes if that is known."""
    if memory is None or isinstance(memory, ctypes.c_void_p):
        return getattr(memory, "value", 0) or 0, None
    if not isinstance(memory, np.ndarray) and (isinstance(memory, numbers.Integral) or hasattr(memory, "__int__")):
        block = _LIVE.get(int(memory))
        return int(memory), getattr(memory, "nbytes", None) if block is None else block.size
    array = memory if isinstance(memory, np.ndarray) else np.asarray(memoryview(memory))
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError("ndarray is not contiguous")
    return address_of(array), array.nbytes


def _holds(memory: Any, count: int) -> bool:
    address, size = extent(memory)
    return count == 0 or (address != 0 and count > 0 and (size is None or count <= size))


def copy(destination: Any, source: Any, count: int) -> bool:
    """False if either side is too small, which CUDA refuses too."""
    if not (_holds(destination, count) and _holds(source, count)):
        return False
    ctypes.memmove(extent(destination)[0], extent(source)[0], int(count))
    return True


def fill(destination: Any, byte: int, count: int) -> bool:
    if not _holds(destination, count):
        return False
    ctypes.memset(extent(destination)[0], byte, int(count))
    return True


class Handle:
    """A stream, an event or a context."""

    def __init__(self, value: Optional[int] = None) -> None:
        self.handle = next(_HANDLES) if value is None else int(value)
        self._recorded = time.perf_counter()

    def __int__(self) -> int:
        return self.handle

    __index__ = __int__

    def record(self, stream: Any = None) -> "Handle":
        self._recorded = time.perf_counter()
        return self

    def time_till(self, event: "Handle") -> float:
        """In milliseconds."""
        return (event._recorded - self._recorded) * 1000
