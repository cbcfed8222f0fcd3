import numpy as np
import pytest

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.primitives import Attention, ScoreMod
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant, emit
from tests.support.gpu_templates import Problem
from tests.support.templates import random

pytestmark = pytest.mark.usefixtures("cuda")


def attention(scale=0.3, zero_masked_rows=False):
    return lambda *x: emit(Attention(scale, zero_masked_rows, (ScoreMod("add"),) * len(x[3:])), *x)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(20, 37, 24, 8), (1, 32, 16, 16), (3, 1, 1, 1)])
def test_tails(queries, keys, depth, width, precision):
    shapes = (1, 2, queries, depth), (1, 2, keys, depth), (1, 2, keys, width)
    Problem(attention(), *shapes, precision=precision).check("", "any size")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("depth", "width"), [(40, 80), (384, 300), (530, 20)])
def test_any_size_of_head(depth, width, precision):
    shapes = (1, 1, 5, depth), (1, 1, 20, depth), (1, 1, 20, width)
    Problem(attention(depth**-0.5), *shapes, precision=precision).check("")


def test_a_size_of_head_that_is_not_known():
    size = Symbol("size", 1)
    Problem(attention(0.1), *[(1, 1, 5, size)] * 3, hints={size: 16}).check("", at=[{size: 270}])


def test_a_negative_scale():
    Problem(attention(-2.0), *[(1, 1, 5, 8)] * 3, precision="fp32").check("")


@pytest.mark.parametrize("zero_masked_rows", [False, True])
@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -np.inf])
def test_masks_keep_their_meaning(low, zero_masked_rows):
    shapes = [(1, 2, 4, 16), (1, 2, 40, 16), (1, 2, 40, 16), (1, 1, 4, 40)]
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays[3][..., 0, :] = arrays[3][..., 1, :35] = arrays[3][..., 2, 3:] = low
    Problem(attention(0.3, zero_masked_rows), *shapes).check("", "any size", arrays=arrays)


@pytest.mark.parametrize(
    ("tactic", "depth", "width", "has_mask"), [("128x128", 128, 80, False), ("192x64", 40, 64, True)]
)
def test_warp_specialized_consumers_take_tile_after_tile(tactic, depth, width, has_mask):
    keys = Symbol("keys", 1, 999)
    shapes = (1, 3, 200, depth), (1, 1, keys, depth), (1, 1, keys, width), *[(1, 1, 1, keys)] * has_mask
    problem = Problem(attention(0.1), *shapes, hints={keys: 260}, multiprocessors=2)
    problem.check(f"{tactic}.*warp-specialized", at=[{keys: 64}])


@pytest.mark.compiles
@pytest.mark.parametrize("tactic", ["128x128", "256x64"])
def test_tma_stores_results_of_16_bits_among_those_of_other_heads(tactic):
    def function(*operands):
        return shaping.transpose(attention(0.1)(*operands), (0, 2, 1, 3))

    shapes = (2, 2, 300, 40), (2, 2, 130, 40), (2, 2, 130, 24), (2, 1, 1, 130)
    problem = Problem(function, *shapes, dtype=np.float16, multiprocessors=3)
    assert "tma_store" in problem.tactic(f"{tactic}.*warp-specialized").launches()[0].kernel.source
    problem.check(f"{tactic}.*warp-specialized")


@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize(("tactic", "window"), [("128x128", 999), ("192x", 150)])
def test_warp_specialized_attention_keeps_to_a_band(tactic, window, low):
    def function(q, k, v, padding):
        shape = 1, 1, q.shape[2], k.shape[2]
        is_past = shaping.indexed(shape, lambda *at: sizes.less_equal(at[3], at[2]), BOOL)
        is_near = shaping.indexed(shape, lambda *at: sizes.less(at[2], at[3] + window), BOOL)
        is_seen = functions.apply("and", functions.apply("and", is_past, is_near), functions.apply("lt", padding, 2))
        return emit(Attention(0.2, True, (ScoreMod("where", 1),)), q, k, v, is_seen, constant(np.float32(low)))

    shapes = *[(2, 1, 400, 24)] * 3, (2, 1, 1, 400)
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    # The second sequence is padded on the left, so that its first queries see nothing.
    arrays[3][0], arrays[3][1, ..., :70] = 0, 3
    Problem(function, *shapes, multiprocessors=3).check(f"{tactic}.*warp-specialized", arrays=arrays)


def test_any_length():
    batch, length = Symbol("batch", 1, 64), Symbol("length", 1, 512)
    shapes = *[(batch, 2, length, 16)] * 3, (batch, 1, 1, length)
    problem = Problem(attention(), *shapes, hints={batch: 1, length: 16})
    problem.check("", at=[{batch: 2, length: 1}, {batch: 1, length: 37}])


@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_split_kv_with_masks_and_at_other_lengths(zero_masked_rows):
    keys = Symbol("keys", 0, 512)
    shapes = [(1, 1, 3, 16), (1, 1, keys, 16), (1, 1, keys, 8), (1, 1, 3, keys)]
    problem = Problem(attention(0.3, zero_masked_rows), *shapes, hints={keys: 130}, multiprocessors=2)
    arrays = [random([130 if n is keys else n for n in shape], seed=seed) for seed, shape in enumerate(shapes)]
    arrays[3][..., 0, :] = arrays[3][..., 1, :129] = -np.inf
    problem.check(r"split-kv \S+ /2$", "split-kv.*cluster", arrays=arrays)
    problem.check("split-kv.*cluster", at=[{keys: 1}, {keys: 300}] * zero_masked_rows)
