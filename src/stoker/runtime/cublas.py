"""NVIDIA's cuBLASLt, through ctypes, where it is installed. No engine needs it: a generated kernel stands behind it."""

import contextlib
import ctypes
import functools
import glob
import os
import sys
import threading
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from typing import Any, Dict, Iterator, NamedTuple, Optional, Sequence, Tuple

from .cuda import Gpu
from .errors import DeviceError

HALF, BFLOAT = 2, 14
NOTHING, RELU, BIAS, GELU = 1, 2, 4, 32
ALIGNMENT = 16

_OLDEST_RELEASE, _OLDEST_VERSION = 11, 110600
_FLOAT, _COMPUTE_IN_FLOAT, _TRANSPOSED = 0, 68, 1
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_WORKSPACE_BYTES, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_FLOAT = 2  # The other ways of splitting a sum round its parts to 16 bits.
_HEURISTIC_WORDS = 12


class Matrix(NamedTuple):
    """Row-major. The offset is in bytes, and the stride in elements."""

    address: int
    offset: int
    stride: int


class Problem(NamedTuple):
    """`result = epilogue(x @ weights.T + residual)`, all of one type."""

    dtype: int
    epilogue: int
    rows: int
    columns: int
    depth: int
    workspace_bytes: int
    has_residual: int


class Operands(NamedTuple):
    problem: Problem
    weights: Matrix
    x: Matrix
    residual: Matrix
    result: Matrix
    bias: int
    workspace: int

    @classmethod
    def parse(cls, words: Sequence[Any]) -> "Operands":
        """The words are numbers, or the values that stand for them while a plan's code is being written."""
        first = len(Problem._fields)
        weights, x, residual, result = (Matrix(*words[at : at + 3]) for at in range(first, first + 12, 3))
        return cls(Problem(*words[:first]), weights, x, residual, result, *words[first + 12 :])

    @property
    def key(self) -> Tuple[int, ...]:
        """All that a `Call` is prepared for."""
        return (*self.problem, *(matrix.stride for matrix in self[1:5]), self.bias)


OPERAND_WORDS = len(Problem._fields) + 4 * len(Matrix._fields) + 2


class Call(NamedTuple):
    """Handles and addresses that never change. A plan finds them in memory, followed by their operands' `key`."""

    function: int
    handle: int
    description: int
    alpha: int
    beta: int
    algorithm: int
    weights_layout: int
    x_layout: int
    residual_layout: int
    result_layout: int

    def arguments(self, operands: Operands, stream: Any) -> Tuple[Any, ...]:
        a, b, c, d = ((matrix.address + matrix.offset, layout) for matrix, layout in zip(operands[1:5], self[-4:]))
        scratch = operands.workspace, operands.problem.workspace_bytes
        return (self.handle, self.description, self.alpha, *a, *b, self.beta, *c, *d, self.algorithm, *scratch, stream)


class _Prepared(NamedTuple):
    call: Call
    words: Any
    memory: object  # What the call's addresses point to.


class Cublas:
    """Its methods work inside `with gpu:`."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._prepared: Dict[object, _Prepared] = {}
        version = library.cublasLtGetVersion()
        self.release = f"{version // 10000}.{version // 100 % 100}"
        self._handle = self._create("Create")

    def _call(self, name: str, *arguments: Any) -> None:
        words = (c_void_p(each) if isinstance(each, int) else each for each in arguments)
        status = getattr(self._library, "cublasLt" + name)(*words)
        if status:
            raise DeviceError(f"cublasLt{name} failed with status {status}.")

    def _create(self, name: str, *arguments: Any) -> int:
        made = c_int64()
        self._call(name, byref(made), *arguments)
        return made.value

    def _set(self, kind: str, holder: int, attribute: int, value: Any) -> None:
        self._call(kind + "SetAttribute", holder, attribute, byref(value), ctypes.sizeof(value))

    def _prepare(self, operands: Operands) -> _Prepared:
        """cuBLASLt is column-major, so it is asked for the transpose: `weights @ x.T`."""
        problem, matrices = operands.problem, operands[1:5]
        description = self._create("MatmulDescCreate", _COMPUTE_IN_FLOAT, _FLOAT)
        self._set("MatmulDesc", description, _TRANSPOSE_A, c_int(_TRANSPOSED))
        self._set("MatmulDesc", description, _EPILOGUE, c_int(problem.epilogue))
        self._set("MatmulDesc", description, _BIAS_POINTER, c_int64(operands.bias))
        shapes = [(problem.depth, problem.columns), (problem.depth, problem.rows)]
        shapes += [(problem.columns, problem.rows)] * 2
        layouts = tuple(
            self._create("MatrixLayoutCreate", problem.dtype, *shape, matrix.stride)
            for shape, matrix in zip(shapes, matrices)
        )
        preference, algorithm, found = self._create("MatmulPreferenceCreate"), (c_int64 * _HEURISTIC_WORDS)(), c_int()
        try:
            self._set("MatmulPreference", preference, _WORKSPACE_BYTES, c_int64(problem.workspace_bytes))
            self._set("MatmulPreference", preference, _REDUCTIONS, c_int(_REDUCE_IN_FLOAT))
            for attribute in _ALIGNMENTS:
                self._set("MatmulPreference", preference, attribute, c_int(ALIGNMENT))
            asked = self._handle, description, *layouts, preference
            self._call("MatmulAlgoGetHeuristic", *asked, 1, algorithm, byref(found))
        finally:
            self._call("MatmulPreferenceDestroy", preference)
        if not found.value:
            raise DeviceError(f"cuBLASLt has no kernel for {problem.rows}x{problem.depth}x{problem.columns}.")
        scales = c_float(1), c_float(problem.has_residual)
        function = ctypes.cast(self._library.cublasLtMatmul, c_void_p).value
        call = Call._make([function, self._handle, description, *map(ctypes.addressof, (*scales, algorithm)), *layouts])
        words = (*call, *operands.key)
        return _Prepared(call, (c_int64 * len(words))(*words), (scales, algorithm))

    def multiply(self, operands: Operands, stream: int) -> int:
        """Returns the address of the `Call`, with which a plan can do the same again by itself."""
        key = operands.key
        with self._lock:
            if key not in self._prepared:
                self._prepared[key] = self._prepare(operands)
        call, words, _ = self._prepared[key]
        self._call("Matmul", *call.arguments(operands, stream))
        return ctypes.addressof(words)


def _paths(newest: int) -> Iterator[str]:
    """The system's copies, and then those that pip installs beside PyTorch."""
    names = [f"libcublasLt.so.{release}" for release in range(newest, _OLDEST_RELEASE - 1, -1)]
    yield from names
    for name in names:
        for folder in filter(None, sys.path):
            yield from sorted(glob.glob(os.path.join(glob.escape(folder), "nvidia", "*", "lib", name)))


@functools.lru_cache(maxsize=None)
def _open(context: int, newest: int) -> Optional[Cublas]:
    for path in _paths(newest):
        with contextlib.suppress(OSError, DeviceError):
            library = ctypes.CDLL(path)
            if library.cublasLtGetVersion() >= _OLDEST_VERSION:
                return Cublas(library)
    return None


def find_cublas(gpu: Gpu) -> Optional[Cublas]:
    with gpu:
        return _open(gpu.context, gpu.driver.version // 1000)
