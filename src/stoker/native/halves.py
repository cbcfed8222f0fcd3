"""Converting large arrays between float32 and float16 by the processor's instructions, ten times as fast as NumPy."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from stoker.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from stoker.native.compile import compile_object
from stoker.native.function import Module
from stoker.native.machine import host_machine
from stoker.native.types import F16, F32, I64, PTR
from stoker.runtime.elf import Library

_LANES = 8
_LEAST_ELEMENTS = 1 << 14
_CONVERT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@functools.cache
def _library() -> Library:
    module = Module()
    for name, old, new in ((FLOAT16.name, F32, F16), (FLOAT32.name, F16, F32)):
        f = module.function(name, [PTR, PTR, I64])
        source, target, count = f.parameters
        with f.loop(0, count, _LANES) as at:
            f.store(f.load(old.vector(_LANES), source.at(at, old)).cast(new), target.at(at, new))
    return Library([compile_object(module.text(), host_machine())])


def converted(array: Array, dtype: DType) -> Array:
    """As `array.astype(dtype, copy=False)`, but that a NaN's payload may differ."""
    is_wanted = {array.dtype, dtype} == {FLOAT16, FLOAT32} and array.size >= _LEAST_ELEMENTS
    if not is_wanted or not (host_machine().architecture == "aarch64" or host_machine().has("f16c")):
        return array.astype(dtype, copy=False)
    source, result = np.require(array, requirements=["C", "A"]).reshape(-1), np.empty(array.size, dtype)
    library, count = _library(), array.size - array.size % _LANES
    _CONVERT(library.address(dtype.name))(source.ctypes.data, result.ctypes.data, count)
    result[count:] = source[count:]
    return result.reshape(array.shape)
