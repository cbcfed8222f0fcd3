import ml_dtypes
import numpy as np
import pytest

from stoker.ir import shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.primitives import Attention, ScoreMod
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant, emit
from tests.support.templates import SHAPES, Problem

F32 = np.float32
Q, K = Symbol("queries"), Symbol("keys")


def attention(depth, width, bias=None, *, zero_masked_rows=False, dtype=F32, machine=SHAPES["machine"]):
    shapes = [(2, 3, Q.size, depth), (2, 3, K.size, depth), (2, 3, K.size, width), *([bias] if bias else [])]
    primitive = Attention(depth**-0.5, zero_masked_rows, (ScoreMod("add"),) if bias else ())
    return Problem(lambda *x: emit(primitive, *x), [(shape, dtype) for shape in shapes], {Q: 64, K: 64}, machine)


@pytest.mark.parametrize("machine", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("depth", "width", "bias"), [(32, 32, (2, 1, 1, K.size)), (15, 21, (1, 3, Q.size, K.size))])
def test_any_lengths(depth, width, bias, machine):
    lengths = [(1, 1), (1, 50), (7, 16), (61, 33)]
    attention(depth, width, bias, machine=machine).check(*({Q: queries, K: keys} for queries, keys in lengths))


@pytest.mark.parametrize("machine", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("dtype", "fill", "tolerance"), [(F32, -1e4, 1e-5), (ml_dtypes.bfloat16, -np.inf, 8e-3)])
def test_a_window_over_grouped_heads(dtype, fill, tolerance, machine):
    def windowed(q, k, v):
        window = shaping.indexed((1, 1, Q.size, K.size), lambda *at: sizes.in_range(at[2] - at[3], 37), BOOL)
        return emit(Attention(0.3, True, (ScoreMod("where", 1),)), q, k, v, window, constant(fill, dtype))

    shapes = (1, 4, Q.size, 10), (1, 2, K.size, 10), (1, 2, K.size, 70)
    problem = Problem(windowed, [(shape, dtype) for shape in shapes], {Q: 64, K: 64}, machine)
    problem.check({Q: 1, K: 5}, {Q: 151, K: 151}, {Q: 150, K: 61}, tolerance=tolerance)


def test_halves_without_a_bias():
    attention(16, 8, dtype=np.float16).check({Q: 9, K: 20}, tolerance=2e-3)


@pytest.mark.parametrize(("depth", "width"), [(64, 64), (38, 21), (15, 8)])
def test_bfloat16(depth, width):
    is_native = SHAPES["machine"].has("avx512bf16") and depth % 2 == 0
    lengths = [{Q: queries, K: keys} for queries, keys in [(1, 1), (7, 16), (61, 33)]]
    attention(depth, width, dtype=ml_dtypes.bfloat16).check(*lengths, expect="bf16" * is_native, tolerance=8e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-5), (ml_dtypes.bfloat16, 8e-3)])
@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_masked_rows(zero_masked_rows, dtype, tolerance):
    problem = attention(8, 8, (2, 1, Q.size, K.size), zero_masked_rows=zero_masked_rows, dtype=dtype)
    lengths = {Q: 5, K: 19}
    arrays = problem.inputs(lengths)
    arrays[3][0, 0, 1] = arrays[3][0, 0, 2, 3:] = -np.inf
    arrays[3][1, 0, 4] = ml_dtypes.finfo(dtype).min
    problem.check(lengths, arrays=arrays, tolerance=tolerance)
