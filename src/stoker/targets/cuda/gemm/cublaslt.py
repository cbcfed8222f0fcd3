"""GEMMs that cuBLASLt can do whole: any number of rows, 16-bit floats, and an epilogue from its short menu."""

from __future__ import annotations

import functools

import numpy as np

from stoker.ir import functions, sizes
from stoker.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from stoker.ir.graph import Graph
from stoker.ir.operations import compute
from stoker.ir.trace import Trace
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import LIBRARY, Argument, Candidate, Guard, Launch
from stoker.loops.nests import count_of
from stoker.loops.scalars import Accumulator, Apply, Literal, Load, Scalar
from stoker.runtime import abi, cublas
from stoker.targets.cuda.gemm import tma
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.tma import TmaTensor

_TYPES = {FLOAT16: cublas.HALF, BFLOAT16: cublas.BFLOAT}
_WORKSPACE_BYTES = 4 << 20
_GELU_ERROR = 1e-3
"""cuBLASLt approximates it by a tanh, as our own kernels do for a result that stays inside the model."""


def library_candidate(gemm: Gemm) -> Candidate | None:
    dtype, rows, column = gemm.arithmetic.left, gemm.m, gemm.n
    if dtype not in _TYPES or gemm.gates > 1 or not gemm.b.is_packed or count_of(gemm.batch) != 1:
        return None
    if not tma.can_use_tma(gemm, boxed=False):
        return None
    weights = tma.tensor_of(gemm.b.element, [[column], [gemm.b.k]])
    x = tma.tensor_of(gemm.a.element, [rows, [gemm.a.k]])
    result, value = tma.result_tensor(gemm, boxed=False), gemm.stores[0].value
    if not (weights and x and result) or result.buffer.dtype != dtype:
        return None
    total = [part for part in scalars.walk([value]) if _is_sum(part)][-1]
    loads = [part for part in scalars.walk([total]) if isinstance(part, Load)]
    biases = [load.buffer for load in loads if _is_bias(load, gemm)]
    residuals = [tma.tensor_of(load, [rows, [column]]) for load in loads if not _is_bias(load, gemm)]
    residual = residuals[0] if residuals else result
    activation = _activation(value, total, result.buffer.storage is not Storage.OUTPUT)
    if not (residual and activation) or residual.buffer.dtype != dtype or max(len(biases), len(residuals)) > 1:
        return None
    matrices = weights, x, residual, result
    extents = sizes.static([result.shape[1], gemm.a.k_extent])
    if extents is None or not all(map(_is_plain, matrices)):
        return None
    epilogue = (activation & ~cublas.NOTHING | cublas.BIAS) if biases else activation
    problem = _TYPES[dtype], epilogue, result.shape[0], *extents, _WORKSPACE_BYTES, len(residuals)  # `cublas.Problem`

    @functools.cache
    def launches() -> list[Launch]:
        places: list[Argument] = []
        for matrix in matrices:
            places += matrix.buffer, matrix.offset * dtype.itemsize, matrix.strides[0]
        workspace = Buffer(np.dtype(np.uint8), (_WORKSPACE_BYTES,), name="workspace")
        return [Launch(LIBRARY, (*problem, *places, _rounded(biases[0], dtype) if biases else 0, workspace), (1,))]

    unaligned = tuple({matrix.buffer: None for matrix in matrices if not matrix.buffer.is_aligned})
    return Candidate(abi.LIBRARY, launches, 0.0, Guard(aligned=unaligned, needs_library=True), _WORKSPACE_BYTES)


def _is_plain(matrix: TmaTensor) -> bool:
    return sizes.static(matrix.strides) is not None and sizes.at_most(matrix.shape[1], matrix.strides[0])


def _terms(scalar: Scalar) -> list[Scalar]:
    if isinstance(scalar, Apply) and scalar.dtype == FLOAT32 and scalar.op in ("add", "cast"):
        return [term for argument in scalar.arguments for term in _terms(argument)]
    return [scalar]


def _is_sum(scalar: Scalar) -> bool:
    """Whether it adds the product, and nothing else but loads, each once."""
    terms = _terms(scalar)
    others = [term for term in terms if not isinstance(term, Load)]
    return len(set(terms)) == len(terms) and len(others) == 1 and isinstance(others[0], Accumulator)


def _is_bias(load: Load, gemm: Gemm) -> bool:
    return load.buffer.recipe is not None and load.offset == gemm.n.size and load.mask == 1


def _rounded(weight: Buffer, dtype: DType) -> Buffer:
    assert weight.recipe is not None
    with Trace(fold=False) as trace:
        rounding = trace.finish((), [functions.cast(weight.recipe.outputs[0], dtype)])
    recipe = Graph((), weight.recipe.nodes + rounding.nodes, rounding.outputs)
    return Buffer(dtype, weight.shape, Storage.WEIGHT, weight.name, recipe)


@functools.cache
def _samples() -> tuple[Array, Array]:
    """Numbers of every magnitude, and their GELU."""
    x = np.arange(0, 1 << 16, 7, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)
    x = np.concatenate([x[np.isfinite(x)], np.array([-1e30, 1e30], FLOAT32)])
    return x, x / 2 * (1 + compute("erf", FLOAT32, x / np.float32(2**0.5)))


def _activation(value: Scalar, total: Scalar, may_approximate: bool) -> int | None:
    """Which function of the sum is stored. It is told by its values, as a model may spell GELU in many ways."""
    x, gelu = _samples()
    (unrounded,) = value.arguments if isinstance(value, Apply) and value.op == "cast" else (value,)
    inner, known = set(scalars.walk([total])), {total: x}
    for part in scalars.walk([unrounded]):
        if isinstance(part, Literal):
            known[part] = np.array(part.value, part.dtype)
        elif part not in inner and isinstance(part, Apply) and all(each in known for each in part.arguments):
            known[part] = compute(part.op, part.dtype, *map(known.__getitem__, part.arguments))
    if (y := known.get(unrounded)) is None:
        return None
    if np.array_equal(y, x):
        return cublas.NOTHING
    if np.array_equal(y, np.maximum(x, 0)):
        return cublas.RELU
    return cublas.GELU if may_approximate and np.allclose(y, gelu, 1e-5, _GELU_ERROR) else None
