"""One kernel of each kind compiles with the Triton that is installed, and has the instructions that it is there for."""

import re

import ml_dtypes
import numpy as np
import pytest

import stoker
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.low_precision import FLOAT8, convert
from stoker.ir.primitives import Attention, MatMul, ScoreMod
from stoker.ir.trace import constant, emit
from stoker.onnx.ops.quantization import dequantize_linear
from tests.support.gpu_templates import Problem, conv, weights
from tests.support.onnx_models import assert_same, floats, parse, reference
from tests.targets.test_recurrences import gated

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles


def ptx_of(problem, tactic):
    return problem.target.compile([problem.tactic(tactic).launches()[-1].kernel]).images[0].ptx


def dense(x):
    return functions.matmul(functions.maximum(x, 0), weights(256, 128))


def requantized(x):
    total = emit(MatMul(np.dtype(np.int32)), x, weights(256, 128, dtype=np.int8))
    return functions.cast(
        functions.clip(functions.round_even(functions.cast(total, np.dtype("f")) / 99), 0, 255), x.dtype
    )


def grouped(x):
    image = shaping.transpose(shaping.reshape(functions.maximum(x, 0), (1, 16, 16, 64)), (0, 3, 1, 2))
    return conv(image, weights(64, 4, 3, 3), pad=1, groups=16)


def in_float8(x):
    return emit(MatMul(np.dtype("f")), convert(x, FLOAT8), convert(weights(256, 128), FLOAT8))


def in_four_bits(x):
    codes = constant(np.ones((256, 128), ml_dtypes.int4))
    return functions.matmul(x, dequantize_linear(codes, weights(8, 128), axis=0, block_size=32))


def one_query(x):
    keys = shaping.reshape(x, (1, 1, 256, 64))
    return emit(Attention(0.1, False), shaping.narrow(keys, 2, 0, 1), keys, keys)


@pytest.mark.parametrize(
    ("function", "options", "tactic", "instruction"),
    [
        (dense, {}, "warp-specialized split-K", "barrier.cluster"),
        (dense, {"precision": "fp32"}, "warp-specialized.*3xtf32", "f32.tf32.tf32"),
        (dense, {"sm": 86}, r"s\d$", "mma.sync"),
        (requantized, {"dtype": np.uint8}, "warp-specialized$", "s32.u8.s8"),
        (in_float8, {}, "warp-specialized$", "f32.e4m3.e4m3"),
        (lambda x: emit(Attention(0.1, False), *[shaping.reshape(x, (1, 4, 64, 64))] * 3), {}, "attention 64", "wgmma"),
        (grouped, {}, "halo", "a_shift"),
        (lambda x: in_four_bits(shaping.narrow(x, 0, 0, 1)), {}, "gemv", "lop3"),
        (in_four_bits, {}, r"\d decoding", "lop3"),
        (one_query, {}, "split-kv", "ex2"),
        (lambda x: gated(shaping.reshape(x, (32, 1, 16, 32))), {}, "persistent 16", "ld.volatile"),
    ],
)
def test_a_main_loop_compiles(function, options, tactic, instruction):
    problem = Problem(function, (64, 256), **options, multiprocessors=16)
    assert instruction in ptx_of(problem, tactic)


def test_a_long_gemm_multicasts_and_releases_its_stages_in_both_blocks():
    ptx = ptx_of(Problem(dense, (16384, 256), multiprocessors=2), "multicast")
    assert "bytes.multicast::cluster" in ptx and "mbarrier.arrive.shared::cluster" in ptx


def padded(*operands):
    return emit(Attention(0.1, True, (ScoreMod("add"),)), *operands)


def causal_and_padded(q, k, v, padding):
    is_past = shaping.indexed((1, 1, 200, 200), lambda *at: sizes.less_equal(at[3], at[2]), BOOL)
    is_seen = functions.apply("and", is_past, functions.apply("lt", padding, 2))
    return emit(Attention(0.1, True, (ScoreMod("where", 1),)), q, k, v, is_seen, constant(np.float32(-np.inf)))


@pytest.mark.parametrize("function", [padded, causal_and_padded])
def test_warp_specialized_attention_compiles(function):
    problem = Problem(function, *[(1, 2, 200, 40)] * 3, (1, 1, 1, 200), multiprocessors=2)
    assert "wgmma" in ptx_of(problem, "specialized")


def test_no_matrix_descriptor_is_a_64_bit_sum():
    """With one tile for each block, ptxas 12.8 gave this kernel's third consumer a register of the second's."""
    problem = Problem(lambda *x: emit(Attention(0.1, False), *x), *[(1, 12, 1500, 64)] * 3, multiprocessors=132)
    ptx = ptx_of(problem, "192x128.*specialized")
    descriptors = set(re.findall(r"%rd\d+", " ".join(re.findall(r"wgmma\.mma_async[^;]*", ptx))))
    assert descriptors and descriptors.isdisjoint(re.findall(r"add\.s64\s+(%rd\d+)", ptx))


def with_a_residual(x):
    image = shaping.transpose(functions.maximum(x, 0), (0, 3, 1, 2))
    return shaping.transpose(conv(image, weights(320, 320, 3, 3), pad=1), (0, 2, 3, 1)) + x


@pytest.mark.parametrize("tactic", ["halo.*resident ping-pong", r"tma warp-specialized$"])
def test_barriers_share_no_memory(tactic):
    ptx = ptx_of(Problem(with_a_residual, (2, 32, 32, 320), multiprocessors=132), tactic)
    offsets = dict(re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", ptx))
    places = sorted(int(offsets[name]) for name in re.findall(r"mbarrier\.init\S* \[(%r\d+)\]", ptx))
    # Triton puts the largest allocations first, so barriers that no data overlaps lie together at the end.
    assert len(set(places)) == len(places) > 0 and places[-1] - places[0] < 1024


def test_a_lone_number_is_quantized(cuda):
    """The instruction for that takes two, and a zero point is one."""
    model = parse("(float[3, 40] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }")
    feed = {"x": floats(3, 40)}
    assert_same(stoker.build(model, device="cuda").run(feed), reference(model)(feed))
