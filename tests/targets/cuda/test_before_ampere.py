"""The main loops for sm_53 to sm_75. With no GPU, `tests.support.simt` runs them."""

import dataclasses
import re
import subprocess

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT8
from stoker.ir.primitives import Attention, ScoreMod
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant, emit
from stoker.targets.cuda.target import CudaTarget
from stoker.tune.tasks import weights_of
from tests.support.boards import old_assembler
from tests.support.emulated_gpu import emulate_gpu
from tests.support.gpu_templates import Problem, conv, weights
from tests.support.templates import random

pytest.importorskip("triton")

FLOATS = [(53, "fp16", "f16x2"), (72, "fp16", "wmma"), (75, "fp16", "mma"), (61, "bf16", "fma"), (62, "fp32", "fma")]


def old(function, *shapes, sm, **options):
    """Its code is PTX alone, which any later GPU runs."""
    problem = Problem(function, *shapes, sm=sm, **options)
    problem.target = CudaTarget(dataclasses.replace(problem.target.model, ptx_version=65 if sm == 75 else 63))
    return problem


def layer(x, outputs, window, **options):
    w = weights(outputs, x.shape[1] // options.get("groups", 1), *[window] * (x.rank - 2))
    y = conv(x, w, **options) + weights(outputs, *[1] * (x.rank - 2))
    return y * functions.sigmoid(y)


def attention(*x):
    return emit(Attention(0.3, False, (ScoreMod("add"),) * len(x[3:])), *x)


def causal(low):
    def function(q, k, v):
        is_seen = shaping.indexed((1, 1, q.shape[2], k.shape[2]), lambda *at: sizes.less(at[3], at[2]), BOOL)
        return emit(Attention(0.1, True, (ScoreMod("where", 1),)), q, k, v, is_seen, constant(np.float32(low)))

    return function


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("sm", "precision", "name"), FLOATS)
def test_tails_along_every_axis(sm, precision, name):
    def function(x, y):
        return functions.apply("tanh", functions.matmul(x, weights(75, 37)) * 0.1 + weights(37)) + y

    old(function, (21, 75), (21, 37), sm=sm, precision=precision).check(f" {name}$", *["any size"] * (sm == 72))


@pytest.mark.usefixtures("cuda")
@settings(max_examples=6, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_convolution(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    space, groups, window = pick((7, 6), (19,), (4, 3, 4)), pick(1, 2), pick(3, 1, 2)
    channels, outputs = groups * pick(8, 3, 20), groups * pick(24, 5, 1)
    options = {"stride": pick(1, 2), "pad": pick(1, 2), "dilation": pick(1, 2), "groups": groups}
    old(lambda x: layer(x, outputs, window, **options), (1, channels, *space), sm=pick(75, 72, 53)).check("")


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    ("sm", "left", "right", "name"),
    [
        (61, np.uint8, np.int8, "dp4a"),
        (72, np.int8, np.int8, "wmma"),
        (72, np.uint8, np.int8, "wmma"),
        (72, np.int8, np.uint8, "wmma"),
        (75, np.uint8, np.int8, "mma"),
    ],
)
def test_bytes_sum_exactly_beside_padding(sm, left, right, name):
    def function(x):
        return conv(x, weights(12, 16, 3, 3, dtype=right), pad=1, groups=2)

    old(function, (1, 32, 4, 5), dtype=left, sm=sm).check(f" {name}$")


@pytest.mark.usefixtures("cuda")
def test_bytes_are_rounded_to_even_and_clamped():
    def function(x):
        total = functions.cast(functions.matmul(x, weights(64, 32, dtype=np.int8)), FLOAT32) * 2.0**-8
        return functions.cast(functions.clip(functions.apply("round", total) + 3, -128, 127), INT8)

    old(function, (20, 64), dtype=np.int8, sm=75).check("")


@pytest.mark.usefixtures("cuda")
def test_first_layers_split_sums_and_a_computed_operand():
    old(lambda x: layer(x, 16, 3, stride=2, pad=1), (1, 3, 9, 8), sm=72).check("first_layer")
    old(lambda x: functions.matmul(x, weights(512, 24)) + weights(24), (3, 512), sm=75).check("split-K 2")
    old(lambda x: layer(layer(x, 24, 3, groups=24, pad=1), 16, 1), (1, 24, 4, 4), sm=75).check("separable", count=2)


@pytest.mark.usefixtures("cuda")
def test_sizes_that_are_known_only_at_run_time():
    m, k, n = (Symbol(name, 0, 1 << 40) for name in "mkn")
    problem = old(functions.matmul, (m, k), (k, n), hints={m: 20, k: 40, n: 9}, sm=75)
    problem.check("", at=[{m: 3, k: 3, n: 35}, {m: 2, k: 0, n: 3}])
    old(functions.matmul, (2, 9, 40), (2, 40, 24), sm=72).check("")


@pytest.mark.usefixtures("cuda")
def test_a_sum_that_overflows_fp16_on_the_way_is_right():
    x = np.tile(np.float32([[300, 300, 1, 1]]), (4, 16))
    w = np.tile(np.float32([[300], [-300], [1], [2]]), (16, 8))
    old(lambda x: functions.matmul(x, constant(w)), x.shape, sm=53).check("f16x2", arrays=[x])


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("sm", "precision", "name"), FLOATS[:3] + FLOATS[4:])
def test_attention_with_tails_and_a_mask_in_memory(sm, precision, name):
    shapes = (1, 1, 20, 24), (1, 1, 37, 24), (1, 1, 37, 40), (1, 1, 20, 37)
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays[3][..., 0, :] = arrays[3][..., 1, :35] = -np.inf
    old(attention, *shapes, sm=sm, precision=precision).check(f"x16 w2 {name}$", arrays=arrays)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("low", [-1e4, -np.inf])
def test_attention_skips_tiles_only_where_the_mask_hides_them(low):
    """The first query sees no key. Under a finite mask, all of them then count."""
    old(causal(low), (1, 2, 40, 16), *[(1, 1, 50, 16)] * 2, sm=75).check("32x16 w2")


@pytest.mark.parametrize("sm", [53, 72, 75])
def test_shared_memory_has_no_bank_conflicts(sm, monkeypatch):
    gpu = emulate_gpu(monkeypatch)
    gpu.bank_conflicts = {}
    old(lambda x: functions.matmul(x, weights(128, 32)), (32, 128), sm=sm).check("32x32")
    assert set(gpu.bank_conflicts.values()) == {1}, gpu.bank_conflicts


def test_all_tactics_share_one_copy_of_the_weights():
    rows = Symbol("rows", 1)
    problem = old(lambda x: functions.matmul(x, weights(512, 24)), (rows, 512), hints={rows: 8}, sm=72)
    found = [problem.tactic(pattern) for pattern in ("wmma$", "split-K", "any size")]
    assert len({weight for each in found for weight in weights_of(each.launches())}) == 1


@pytest.mark.parametrize(
    ("sm", "dtype", "instruction"),
    [
        (53, np.float32, "fma.rn.f16x2"),
        (62, np.int8, "dp4a.s32.s32"),
        (72, np.float32, "wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32"),
        (72, np.int8, "wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.s8.s32"),
        (75, np.float32, "mma.sync.aligned.m16n8k8"),
        (75, np.int8, "mma.sync.aligned.m8n8k16"),
    ],
)
def test_the_oldest_assembler_takes_a_real_layer_without_spills(sm, dtype, instruction, tmp_path):
    problem = old(lambda x: conv(x, weights(256, 256, 3, 3, dtype=dtype), pad=1), (8, 256, 28, 28), dtype=dtype, sm=sm)
    (image,) = problem.target.compile([launch.kernel for launch in problem.tactic("").launches()]).images
    assert instruction in image.ptx and "ld.global.nc.v4.u32" in image.ptx
    (tmp_path / "kernel.ptx").write_text(image.ptx)
    command = [old_assembler(), "-v", f"-arch=sm_{sm}", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert re.search(r"\b0 bytes spill stores", report), report
