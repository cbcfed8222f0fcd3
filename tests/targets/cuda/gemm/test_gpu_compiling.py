"""The templates' best tactics compile for GPUs old and new, with tensor cores where there are any."""

import numpy as np
import pytest

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.primitives import Attention, ScoreMod
from stoker.ir.trace import constant, emit
from tests.support.gpu_templates import Problem, conv, weights

pytest.importorskip("triton")


def convolution(sm):
    return Problem(lambda x: conv(x, weights(64, 64, 3, 3), pad=1), (1, 64, 16, 16), sm=sm)


def attention(sm):
    return Problem(lambda *x: emit(Attention(0.1, False), *x), *[(1, 2, 64, 64)] * 3, sm=sm)


def causal_attention(sm):
    def function(q, k, v):
        is_seen = shaping.indexed((1, 1, 100, 100), lambda *at: sizes.less_equal(at[3], at[2]), BOOL)
        return emit(Attention(0.1, False, (ScoreMod("where", 1),)), q, k, v, is_seen, constant(np.float32(-1e4)))

    return Problem(function, (1, 2, 100, 40), *[(1, 1, 100, 40)] * 2, sm=sm)


def ptx_of(problem, tactic=""):
    kernels = [launch.kernel for launch in problem.tactic(tactic).launches()]
    compiled = problem.target.compile(kernels)
    assert list(compiled.kernels) == kernels, "a kernel did not compile, or does not fit in shared memory"
    return compiled.images[0].ptx


@pytest.mark.parametrize(("sm", "instruction"), [(53, "fma.rn.f16x2"), (72, "wmma.mma"), (75, "mma.sync")])
def test_attention_before_ampere_uses_the_best_multipliers(sm, instruction):
    assert instruction in ptx_of(attention(sm))


@pytest.mark.parametrize(("make", "sm"), [(convolution, 87), (attention, 80), (causal_attention, 86)])
def test_ampere_uses_tensor_cores(make, sm):
    assert "mma.sync" in ptx_of(make(sm))


def test_hopper_copies_tiles_and_multiplies_unsigned_bytes_in_a_cluster():
    def function(x):
        return functions.matmul(x, weights(512, 32, dtype=np.int8))

    ptx = ptx_of(Problem(function, (64, 512), dtype=np.uint8), "warp-specialized split-K 2")
    assert all(word in ptx for word in ("wgmma", ".s32.u8.s8", "cp.async.bulk.tensor", ".reqnctapercluster 2"))


def test_padding_masks_avoid_the_addition_that_ptxas_gets_wrong():
    problem = Problem(lambda x: conv(x, weights(64, 64, 3, 3), pad=1), (2, 64, 56, 56))
    assert "16x2" not in ptx_of(problem, r"conv 128x64x64 w4 s\d$").replace("f16x2", "")
