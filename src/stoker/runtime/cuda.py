"""NVIDIA's driver, through ctypes. Only calls that CUDA 10.0 has are required."""

import ctypes
import functools
import os
import threading
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .abi import DRIVER_FUNCTIONS
from .errors import DeviceError
from .host import describe_bytes

CAPTURE_RELAXED = 2
PDL_EDGE = 1 | 1 << 16  # A CUgraphEdgeData: from the programmatic port, and of the programmatic type.

_OUT_OF_MEMORY = 2
# After one of these, the driver refuses every call in the context.
_FATAL = frozenset([214, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719])
# Before this version, a graph cannot hold a programmatic dependent launch (PDL).
_PDL_VERSION = 12030
_CAPTURE_MODES_VERSION = 10010

_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR, _SHARED_BYTES_OPT_IN = 16, 18, 75, 76, 97
_MAX_DYNAMIC_SHARED_BYTES, _SHARED_PERCENTAGE = 8, 9
_PDL_SM = 90
_JIT_ERROR_LOG, _JIT_ERROR_LOG_BYTES = 5, 6
_STREAM_NON_BLOCKING = 1
_EVENT_WITHOUT_TIMING = 2
_HOST_PORTABLE_AND_MAPPED = 3


class Driver:
    """libcuda, or any object whose attributes are ctypes functions of the same names.

    Every argument is passed as a whole register, which on x86-64 and aarch64 suits all integer and pointer types.
    """

    def __init__(self, library: Any) -> None:
        self._library = library
        self._functions: Dict[str, Any] = {}
        self._process = os.getpid()
        self.call("cuInit", 0)
        self.version = self.integer("cuDriverGetVersion")
        if self.version < 10000:
            raise DeviceError(f"the driver offers CUDA {self.release}, and Stoker needs CUDA 10.0 or later.")
        self.table = (c_int64 * len(DRIVER_FUNCTIONS))(*map(self._best_address, DRIVER_FUNCTIONS))

    @property
    def release(self) -> str:
        return f"{self.version // 1000}.{self.version % 1000 // 10}"

    @property
    def has_pdl(self) -> bool:
        return self.version >= _PDL_VERSION

    def _address(self, name: str) -> int:
        function = getattr(self._library, name, None)
        return 0 if function is None else ctypes.cast(function, c_void_p).value or 0

    def _best_address(self, names: Sequence[str]) -> int:
        if "cuLaunchKernelEx" in names and not self.has_pdl:
            return 0
        return next(filter(None, map(self._address, names)), 0)

    def attempt(self, name: str, *arguments: Any) -> int:
        """Calls a function, and returns its error code."""
        function = self._functions.get(name)
        if function is None:
            address = self._address(name)
            if not address:
                raise DeviceError(f"the NVIDIA driver is too old: it lacks {name}.")
            function = self._functions[name] = ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(arguments))(address)
        code: int = function(*arguments)
        return code

    def call(self, name: str, *arguments: Any) -> None:
        code = self.attempt(name, *arguments)
        if code:
            raise self.error(name, code)

    def integer(self, name: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives an `int`."""
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives a handle, an address or a size."""
        result = c_int64()
        self.call(name, byref(result), *arguments)
        return result.value

    def error(self, function: str, code: int) -> DeviceError:
        name = c_char_p()
        self.attempt("cuGetErrorName", code, byref(name))
        text = f"{function} failed with {name.value.decode() if name.value else 'an unknown error'} ({code})."
        if code in _FATAL:
            text += " The CUDA context is lost for good: every further call will fail until the process is restarted."
        return DeviceError(text)

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.inherited:
            raise DeviceError(
                "a GPU engine cannot be used after fork: CUDA was started in the parent process, and does not survive "
                "in a child. Start workers with multiprocessing's 'spawn' method, or load engines only after forking."
            )


@functools.lru_cache(maxsize=None)
def system_driver() -> Driver:
    try:
        return Driver(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        raise DeviceError("no NVIDIA GPU was found: the driver's libcuda.so.1 is not installed.") from None
    except DeviceError as error:
        raise DeviceError(f"no usable NVIDIA GPU was found: {error}") from None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.capture_modes: List[c_int] = []


_thread = _Thread()


class Gpu:
    """A CUDA context: the calling thread's current one, or else the first device's primary one.

    With an `ordinal` it is that device's primary context, unless the current one is on that device.

    The methods work inside `with gpu:`, which makes the context current in any thread. It also relaxes the thread's
    capture mode, without which allocating, freeing or waiting would break a stream capture anywhere in the process.
    """

    def __init__(self, driver: Optional[Driver] = None, ordinal: Optional[int] = None) -> None:
        self.driver = driver = driver or system_driver()
        driver.check_process()
        self.context = driver.handle("cuCtxGetCurrent")
        if ordinal is not None:
            _check_ordinal(ordinal, driver.integer("cuDeviceGetCount"))
        if self.context and ordinal in (None, driver.integer("cuCtxGetDevice")):
            self.ordinal = driver.integer("cuCtxGetDevice")
        else:
            self.ordinal = driver.integer("cuDeviceGet", ordinal or 0)
            self.context = driver.handle("cuDevicePrimaryCtxRetain", self.ordinal)
        self.sm = 10 * self.attribute(_MAJOR) + self.attribute(_MINOR)
        self.multiprocessors = self.attribute(_MULTIPROCESSORS)
        self.is_integrated = bool(self.attribute(_INTEGRATED))
        self.shared_bytes_per_block = self.attribute(_SHARED_BYTES_OPT_IN)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self.ordinal)
        self.name = name.value.decode()

    def __enter__(self) -> "Gpu":
        self.driver.check_process()
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        mode = c_int(CAPTURE_RELAXED)
        self._exchange_capture_mode(mode)
        _thread.capture_modes.append(mode)
        return self

    def __exit__(self, *_: object) -> None:
        self._exchange_capture_mode(_thread.capture_modes.pop())
        self.driver.attempt("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _exchange_capture_mode(self, mode: c_int) -> None:
        if self.driver.version >= _CAPTURE_MODES_VERSION:
            self.driver.attempt("cuThreadExchangeStreamCaptureMode", byref(mode))

    def attribute(self, number: int) -> int:
        return self.driver.integer("cuDeviceGetAttribute", number, self.ordinal)

    def memory(self) -> Tuple[int, int]:
        """Free and total bytes."""
        free, total = c_int64(), c_int64()
        self.driver.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, count: int) -> int:
        address = c_int64()
        code = self.driver.attempt("cuMemAlloc_v2", byref(address), max(count, 1))
        if code == _OUT_OF_MEMORY:
            free, total = map(describe_bytes, self.memory())
            raise DeviceError(
                f"out of GPU memory: {describe_bytes(count)} are needed, and {free} of the {self.name}'s {total} are "
                "free. Use smaller inputs or a lower precision, or free some of its memory."
            )
        if code:
            raise self.driver.error("cuMemAlloc", code)
        return address.value

    def free(self, address: int, count: int = 0) -> None:
        """The driver first waits for the work in flight. Unlike `cuCtxSynchronize`, that breaks nobody's capture."""
        self.driver.attempt("cuMemFree_v2", address)

    def allocate_pinned(self, count: int) -> int:
        """Host memory that the GPU can reach, at `mapped_address`."""
        return self.driver.handle("cuMemHostAlloc", count, _HOST_PORTABLE_AND_MAPPED)

    def mapped_address(self, pinned: int) -> int:
        return self.driver.handle("cuMemHostGetDevicePointer_v2", pinned, 0)

    def free_pinned(self, address: int) -> None:
        self.driver.attempt("cuMemFreeHost", address)

    def upload(self, destination: int, source: int, count: int, stream: int) -> None:
        if count:
            self.driver.call("cuMemcpyHtoDAsync_v2", destination, source, count, stream)

    def download(self, destination: int, source: int, count: int, stream: int) -> None:
        """Queues a copy to the host, which is complete after `synchronize`."""
        if count:
            self.driver.call("cuMemcpyDtoHAsync_v2", destination, source, count, stream)

    def create_stream(self) -> int:
        return self.driver.handle("cuStreamCreate", _STREAM_NON_BLOCKING)

    def destroy_stream(self, stream: int) -> None:
        self.driver.attempt("cuStreamDestroy_v2", stream)

    def synchronize(self, stream: int) -> None:
        self.driver.call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.driver.call("cuStreamIsCapturing", stream, byref(status))
        return status.value != 0

    def create_event(self, timed: bool = True) -> int:
        return self.driver.handle("cuEventCreate", 0 if timed else _EVENT_WITHOUT_TIMING)

    def destroy_event(self, event: int) -> None:
        self.driver.attempt("cuEventDestroy_v2", event)

    def record(self, event: int, stream: int) -> None:
        self.driver.call("cuEventRecord", event, stream)

    def await_event(self, event: int) -> None:
        self.driver.call("cuEventSynchronize", event)

    def seconds_between(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self.await_event(end)
        self.driver.call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def load_module(self, cubin: bytes, ptx: bytes) -> int:
        """Loads the cubin, or if this GPU or driver cannot, has the driver compile the PTX."""
        module = c_int64()
        if cubin and not self.driver.attempt("cuModuleLoadData", byref(module), cubin):
            return module.value
        log = ctypes.create_string_buffer(2048)
        options = (c_int * 2)(_JIT_ERROR_LOG, _JIT_ERROR_LOG_BYTES)
        values = (c_int64 * 2)(ctypes.addressof(log), len(log))
        code = self.driver.attempt("cuModuleLoadDataEx", byref(module), ptx, 2, options, values)
        if code:
            raise DeviceError(
                f"the {self.name} (sm_{self.sm}, CUDA {self.driver.release}) cannot load the engine's GPU code: "
                f"{self.driver.error('cuModuleLoadDataEx', code)} {log.value.decode(errors='replace')}".rstrip()
            )
        return module.value

    def unload_module(self, module: int) -> None:
        self.driver.attempt("cuModuleUnload", module)

    def function(self, module: int, name: str, shared_bytes: int) -> int:
        function = self.driver.handle("cuModuleGetFunction", module, name.encode())
        if shared_bytes > 48 << 10:
            self.driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        if self.sm >= _PDL_SM:
            # A multiprocessor has to be idle to share out its memory anew, so kernels overlap only if they agree.
            self.driver.call("cuFuncSetAttribute", function, _SHARED_PERCENTAGE, 100)
        return function

    def launch(
        self, function: int, grid: Sequence[int], threads: int, shared_bytes: int, arguments: Sequence[int], stream: int
    ) -> None:
        """Launches a kernel whose parameters are pointers and integers."""
        values = (c_int64 * len(arguments))(*arguments)
        start = ctypes.addressof(values)
        pointers = (c_int64 * len(arguments))(*range(start, start + 8 * len(arguments), 8))
        x, y, z = (*grid, 1, 1)[:3]
        self.driver.call("cuLaunchKernel", function, x, y, z, threads, 1, 1, shared_bytes, stream, pointers, None)


def _check_ordinal(ordinal: int, count: int) -> None:
    if ordinal >= count:
        seen = f"{count}, cuda:0 to cuda:{count - 1}" if count > 1 else "only cuda:0"
        raise DeviceError(f"there is no GPU cuda:{ordinal}: this process sees {seen}. Check CUDA_VISIBLE_DEVICES.")


def find_gpu() -> Optional[Gpu]:
    try:
        return Gpu()
    except DeviceError:
        return None
