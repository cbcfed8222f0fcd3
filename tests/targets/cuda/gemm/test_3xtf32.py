"""FP32 on the tensor cores has FP32's accuracy over the whole range, and its infinities."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.ir import functions
from stoker.ir.primitives import Attention
from stoker.ir.trace import constant, emit
from tests.support.gpu_templates import Problem, conv, weights
from tests.support.templates import random

pytestmark = pytest.mark.usefixtures("cuda")
SPECIAL = [np.inf, -np.inf, np.nan, 0.0, 3.4e38, 1e-30]


def product(x, w, tactic, *, is_constant):
    if is_constant:
        problem, arrays = Problem(lambda a: functions.matmul(a, constant(w)), x.shape, precision="fp32"), [x]
    else:
        problem, arrays = Problem(functions.matmul, x.shape, w.shape, precision="fp32"), [x, w]
    return problem.run(problem.tactic(tactic).launches(), arrays, {}).reshape(len(x), -1)


@pytest.mark.parametrize(
    ("tactic", "is_constant"),
    [(r"s\d 3xtf32", True), ("tma 3xtf32", True), ("specialized 3xtf32", True), (r"s\d 3xtf32", False)],
)
@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e30])
def test_long_sums_of_one_sign_err_no_more_than_a_few_roundings(tactic, is_constant, scale):
    x, w = np.abs(random((64, 1024))) * np.float32(scale), np.abs(random((1024, 32)))
    np.testing.assert_allclose(product(x, w, tactic, is_constant=is_constant), x.astype(float) @ w.astype(float), 1e-6)


@pytest.mark.parametrize("is_constant", [True, False])
@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 31), st.integers(0, 3), st.sampled_from(SPECIAL)), min_size=2))
def test_special_values_go_where_a_plain_sum_puts_them(is_constant, changes):
    x, w = random((32, 32)).round(1), random((32, 32), seed=1).round(1) / 64
    for is_input, row, column, value in changes:
        if is_input or value != 3.4e38:
            (x if is_input else w)[row, column] = value
    with np.errstate(all="ignore"):
        terms = x.astype(float)[:, :, None] * w.astype(float)
        expected, bound = terms.sum(1), 1e-6 * np.abs(np.nan_to_num(terms, posinf=0, neginf=0)).sum(1)
        result = product(x, w, "3xtf32", is_constant=is_constant)
        assert np.all(
            (np.abs(result - expected) <= bound) | (result == expected) | (np.isnan(result) & np.isnan(expected))
        )


def test_convolutions_and_attention_have_it_too():
    Problem(lambda x: conv(x, weights(32, 32, 3, 3), pad=1), (1, 32, 8, 8), precision="fp32").check("tma 3xtf32")
    Problem(lambda *x: emit(Attention(0.2, False), *x), *[(1, 1, 40, 32)] * 3, precision="fp32").check("3xtf32")


@pytest.mark.parametrize(("rows", "sm", "splits"), [(64, 80, True), (64, 86, False), (64, 75, False), (4, 90, False)])
def test_it_is_offered_only_where_it_gains(rows, sm, splits):
    problem = Problem(lambda x: functions.matmul(x, weights(64, 64)), (rows, 64), precision="fp32", sm=sm)
    assert ("3xtf32" in problem.candidates()[0].name) == splits


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_float32_has_the_warp_specialized_main_loops(precision):
    problem = Problem(lambda x: functions.matmul(x, weights(96, 128)), (320, 96), precision=precision)
    problem.check("^gemm 64x.*ping-pong", "^gemm 128x64.*cooperative 2")


def test_tma_rounds_to_tf32_and_does_not_truncate():
    """Truncating would make every sum of positive terms too small by 3e-4."""
    x, w = np.abs(random((64, 512))), np.abs(random((512, 32)))
    problem = Problem(lambda a: functions.matmul(a, constant(w)), x.shape, precision="tf32")
    result = problem.run(problem.tactic("specialized$").launches(), [x], {}).reshape(64, 32)
    assert abs(np.mean(result / (x.astype(float) @ w.astype(float))) - 1) < 5e-5


@pytest.mark.parametrize(("images", "stride"), [(1, 1), (3, 1), (2, 2)])
def test_cooperative_consumers_share_a_box_of_windows_and_split_k(images, stride):
    def layer(x):
        return conv(x, weights(64, 32, 3, 3), stride, pad=1) + weights(64, 1, 1)

    shape = images, 32, 14 * stride, 14 * stride
    Problem(layer, shape, precision="fp32", multiprocessors=1).check(r"\(.*cooperative 2 persistent")
    Problem(layer, shape, precision="fp32", multiprocessors=12).check(r"\(.*cooperative 2 split-K 2")
