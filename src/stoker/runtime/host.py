"""The host: its processor, how many threads and how much memory this process may use, and memory for plans."""

import ctypes
import functools
import math
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import FrozenSet, Iterator, List

import numpy as np

from .errors import RunError

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = c_int64
libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
libc.munmap.argtypes = (c_void_p, c_size_t)
libc.mprotect.argtypes = libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
libc.pread.restype = c_int64
libc.pread.argtypes = (c_int, c_void_p, c_size_t, c_int64)

_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15
_HWCAP, _HWCAP2 = 16, 26
_CAPABILITIES = {
    "asimd": (_HWCAP, 1),
    "atomics": (_HWCAP, 8),
    "asimdhp": (_HWCAP, 10),
    "asimddp": (_HWCAP, 20),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
}
_DATA_OFFSET = object.__basicsize__
_word_at = c_int64.from_address


def address_of(array: np.ndarray) -> int:
    # The pointer is the first field in NumPy's C ABI. `array.ctypes.data` takes longer than a small engine's run.
    return _word_at(id(array) + _DATA_OFFSET).value


def array_at(address: int, dtype: np.dtype, shape: "tuple[int, ...]") -> np.ndarray:
    """A view of host memory, which it does not keep alive."""
    count = byte_count(dtype, shape)
    if not count:
        return np.empty(shape, dtype)
    # Unlike an array type of ctypes, which is cached for good, this leaves nothing behind for each new size.
    interface = {"version": 3, "typestr": "|u1", "shape": (count,), "data": (address, False)}
    return np.asarray(_Memory(interface)).view(dtype).reshape(shape)


class _Memory:
    def __init__(self, interface: object) -> None:
        self.__array_interface__ = interface


def byte_count(dtype: np.dtype, shape: "tuple[int, ...]") -> int:
    count = dtype.itemsize
    for size in shape:
        count *= size
    return count


def describe_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.1f} {' KMGTPE'[power]}iB" if power else f"{count} bytes"


def machine() -> str:
    return os.uname().machine


@functools.lru_cache(maxsize=None)
def processor_features() -> FrozenSet[str]:
    if machine() == "aarch64":
        # These hold for every core, where the first of /proc/cpuinfo may be unlike the others.
        return frozenset(name for name, (word, bit) in _CAPABILITIES.items() if libc.getauxval(word) >> bit & 1)
    try:
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("flags"):
                    return frozenset(line.partition(":")[2].split())
    except OSError:
        pass
    return frozenset()


def _words_of(path: str) -> List[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _control_groups(controller: str) -> Iterator[str]:
    """The folders of this process's control group and those above it, in version 1 or 2."""
    for line in _words_of("/proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts)):
                yield os.path.join("/sys/fs/cgroup", controllers, *parts[: depth + 1])


def default_threads() -> int:
    """As many as the affinity mask and the container's CPU limit allow."""
    count = len(os.sched_getaffinity(0))
    for folder in _control_groups("cpu"):
        words = _words_of(folder + "/cpu.max")
        words = words or _words_of(folder + "/cpu.cfs_quota_us") + _words_of(folder + "/cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            count = min(count, math.ceil(int(words[0]) / int(words[1])))
    return max(count, 1)


@functools.lru_cache(maxsize=None)
def memory_limit() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for folder in _control_groups("memory"):
        words = _words_of(folder + "/memory.max") + _words_of(folder + "/memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def check_fits(count: int, purpose: str) -> None:
    """Linux would grant the memory, and kill the process once it was used."""
    if count > memory_limit():
        raise out_of_memory(count, purpose)


def out_of_memory(count: int, purpose: str) -> RunError:
    return RunError(
        f"out of memory: {describe_bytes(count)} are needed for {purpose}, and this process may use "
        f"{describe_bytes(memory_limit())} in all. Use smaller inputs, or a machine with more memory."
    )


def forbid_huge_pages(address: int, count: int) -> None:
    """For a block that is written here and there, and should take memory only where it is."""
    libc.madvise(address, count, _MADV_NOHUGEPAGE)


class HostMemory:
    """Zeroed blocks of whole pages, which go back to the system when they are freed."""

    def allocate(self, count: int) -> int:
        purpose = "the engine's tensors"
        check_fits(count, purpose)
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address: int = libc.mmap(None, count, protection, flags, -1, 0)
        if address == -1:
            raise out_of_memory(count, purpose)
        libc.madvise(address, count, _MADV_HUGEPAGE)
        return address

    def free(self, address: int, count: int) -> None:
        libc.munmap(address, count)


def cache_folder() -> str:
    """Where Stoker keeps what it can make again."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "stoker")
