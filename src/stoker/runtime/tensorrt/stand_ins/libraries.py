"""Stand-ins for the C libraries that programs load through ctypes. They need no compiler."""

import ctypes
import os
from typing import Any, Callable, Dict, Mapping

from . import cuda_runtime

PLUGINS = "libnvinfer_plugin"
"""Scripts load it only to register TensorRT's stock plugins, and those that Stoker has are registered already."""

CUDART = "libcudart"
_POINTER, _SIZE, _WHERE = ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t)
_FUNCTIONS: Dict[str, Dict[str, Any]] = {}
_load = ctypes.CDLL.__init__


def _c_function(function: Callable[..., Any], *argument_types: Any) -> Any:
    """cuda-python returns a result after the error. C writes it through the first argument."""

    def call(*arguments: Any) -> int:
        has_result = _WHERE in argument_types
        error, *results = function(*(each or 0 for each in arguments[has_result:]))
        if has_result:
            arguments[0][0] = int(results[0])
        return int(error)

    callback = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(call)
    # A library's functions declare no argument types, so a caller may pass any pointer, or declare its own.
    function_pointer: Any = ctypes.cast(callback, ctypes.CDLL(None)._FuncPtr)
    function_pointer.keeps_alive = callback
    return function_pointer


def _cudart() -> Dict[str, Any]:
    signatures: Mapping[str, Any] = {
        "cudaMalloc cudaMallocHost": (_WHERE, _SIZE),
        "cudaFree cudaFreeHost cudaStreamSynchronize cudaStreamDestroy": (_POINTER,),
        "cudaMemcpy cudaMemcpyAsync": (_POINTER, _POINTER, _SIZE, ctypes.c_int),
        "cudaMemset cudaMemsetAsync": (_POINTER, ctypes.c_int, _SIZE),
        "cudaStreamCreate": (_WHERE,),
        "cudaSetDevice": (ctypes.c_int,),
        "cudaDeviceSynchronize cudaGetLastError": (),
    }
    return {
        name: _c_function(getattr(cuda_runtime, name), *types)
        for names, types in signatures.items()
        for name in names.split()
    }


def _load_or_stand_in(self: ctypes.CDLL, name: Any, *arguments: Any, **keywords: Any) -> None:
    functions = _FUNCTIONS.get(os.path.basename(os.fsdecode(name or "")).split(".so")[0])
    try:
        _load(self, name, *arguments, **keywords)
    except OSError:
        if functions is None:
            raise
        _load(self, None)
    vars(self).update(functions or {})


def install(library: str) -> None:
    """From now on, loading `PLUGINS` or `CUDART` succeeds in this process."""
    _FUNCTIONS[library] = _cudart() if library == CUDART else {}
    ctypes.CDLL.__init__ = _load_or_stand_in  # type: ignore[method-assign]
