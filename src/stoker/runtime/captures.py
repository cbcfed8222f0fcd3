"""Keeping alive what a caller's captured CUDA graph uses, for as long as that graph or a copy of it lives.

The graph is given a user object. Its destructor runs on a thread of the driver's, perhaps after Python has ended, so it
is the C library's `sem_post`.
"""

import ctypes
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Dict

from .cuda import Gpu

_USER_OBJECT_VERSION = 11030
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_SEMAPHORE_BYTES = 32

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p
_held: Dict[int, object] = {}  # By the address of a semaphore.


def hold_for_capture(gpu: Gpu, stream: int, used: object) -> bool:
    """Holds `used` for the graph that the stream is being captured into, if the driver can say when that has gone."""
    driver, graph = gpu.driver, c_int64()
    if driver.version < _USER_OBJECT_VERSION:
        return False
    driver.call("cuStreamGetCaptureInfo_v2", stream, byref(c_int()), None, byref(graph), None, None)
    semaphore = _libc.malloc(_SEMAPHORE_BYTES)
    _libc.sem_init(c_void_p(semaphore), 0, 0)
    user_object = driver.handle("cuUserObjectCreate", semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
    driver.call("cuGraphRetainUserObject", graph.value, user_object, 1, _MOVE_REFERENCE)
    _held[semaphore] = used
    return True


def release_unused() -> None:
    """Lets go of what was held for graphs that have been destroyed."""
    released = []  # Dropping these comes here again, so it is left to the end.
    for semaphore in list(_held):
        used = _held.pop(semaphore, None)  # Another thread, or a finalizer in this one, may be here too.
        if used is None:
            continue
        if _libc.sem_trywait(c_void_p(semaphore)):
            _held[semaphore] = used
        else:
            _libc.free(c_void_p(semaphore))
            released.append(used)
