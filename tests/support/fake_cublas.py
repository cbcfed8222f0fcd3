"""A stand-in for libcublasLt on the emulated GPU: column-major products in NumPy, by the library's documentation."""

import ctypes
import itertools

import ml_dtypes
import numpy as np

_TYPES = {2: np.float16, 14: ml_dtypes.bfloat16}
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8


def _matrix(address, layout):
    dtype, rows, columns, stride = np.dtype(_TYPES[layout[0]]), *layout[1:]
    assert address % 16 == 0 and stride >= rows
    memory = (ctypes.c_char * (((columns - 1) * stride + rows) * 2)).from_address(address)
    return np.ndarray((rows, columns), dtype, memory, strides=(2, 2 * stride))


class FakeCublas:
    def __init__(self, gpu):
        self._gpu, self._objects, self._handles = gpu, {}, itertools.count(1)
        self.cublasLtMatmul = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 16)(self._multiply)
        self.status = 0

    def _create(self, where, contents):
        where._obj.value = next(self._handles)
        self._objects[where._obj.value] = contents

    def cublasLtGetVersion(self):
        return 120804

    def cublasLtCreate(self, where, *settings):
        self._create(where, {})

    cublasLtMatmulDescCreate = cublasLtMatmulPreferenceCreate = cublasLtCreate

    def cublasLtMatrixLayoutCreate(self, where, *layout):
        self._create(where, [each.value for each in layout])

    def cublasLtMatmulDescSetAttribute(self, holder, attribute, value, size):
        self._objects[holder.value][attribute.value] = value._obj.value

    cublasLtMatmulPreferenceSetAttribute = cublasLtMatmulDescSetAttribute

    def cublasLtMatmulPreferenceDestroy(self, holder):
        del self._objects[holder.value]

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        arguments[-1]._obj.value = 1

    def _multiply(self, handle, description, alpha, *rest):
        if self.status:
            return self.status
        settings, stream = dict(self._objects[description]), rest[-1]
        alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, rest[4]))
        layouts = [self._objects[rest[at + 1]] for at in (0, 2, 5, 7)]
        a, b, c, d = (_matrix(rest[at], layout) for at, layout in zip((0, 2, 5, 7), layouts, strict=True))

        def work():
            y = alpha * (a.T if settings[_TRANSPOSE_A] else a).astype(np.float32) @ b.astype(np.float32)
            y = y + beta * c.astype(np.float32) if beta else y
            if settings[_EPILOGUE] & 4:
                y = y + _matrix(settings[_BIAS_POINTER], (layouts[3][0], len(y), 1, len(y))).astype(np.float32)
            if settings[_EPILOGUE] & 32:
                y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
            d[...] = np.maximum(y, 0) if settings[_EPILOGUE] & 2 else y

        self._gpu.submit(stream or 0, work)
        return 0
