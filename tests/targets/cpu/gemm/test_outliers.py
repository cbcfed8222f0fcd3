"""Each tactic against float64, element by element, on inputs with outliers, zeros, infinities and NaN."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from stoker.ir import functions
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant
from tests.support.templates import SHAPES, Problem, random

ROWS = Symbol("rows")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=12)
outliers = st.lists(st.sampled_from([np.inf, -np.inf, np.nan, -3.4e38, 1e30, 1e9, -1e6, -9999]), min_size=1, max_size=3)


def weights_of(shape):
    """By output: dense, sparse, zero, tiny beside large, or with inputs that cancel in pairs."""
    w = random(shape) / 16
    w[1::5] *= w[1::5] > 0.08
    w[2::5] = 0
    w[3::5] *= np.where(w[3::5] > 0.1, 1, 1e-9)
    w[4::5, 1::2] = -w[4::5, ::2]
    return w


def convolved(x, w):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("ncyxij,ocij->noyx", windows, w)


@functools.cache
def convolution(outputs, inputs, name, machine):
    w, movement = (
        weights_of((outputs, inputs, 3, 3)),
        dict.fromkeys(("strides", "dilations", "before", "after"), (1, 1)),
    )
    shape, rows = (1, inputs, ROWS.size, 22), 6 if name == "winograd 2" else 400
    problem = Problem(
        lambda x: functions.conv(x, constant(w), **movement), [(shape, np.float32)], {ROWS: rows}, SHAPES[machine]
    )
    return problem, {key: launches for key, launches in problem.tactics().items() if name in key}, w


@functools.cache
def product(depth, machine, with_special_weights):
    w = weights_of((203, depth)).T.copy()
    if with_special_weights:
        w[3, 0], w[8, 5], w[9, 10], w[11], w[20, 15] = np.inf, np.nan, 1e30, 1e-42, -1e9
    inputs = [((ROWS.size, depth), np.float32)]
    problem = Problem(lambda x: functions.matmul(x, constant(w)), inputs, {ROWS: 1000}, SHAPES[machine])
    return problem, {key: launches for key, launches in problem.tactics().items() if "inner-product" in key}, w


@np.errstate(all="ignore")
def check(case, function, x, rows):
    """Within 1% of the result, or else as close as a plain sum: within 1e-6 of the sum of its terms' magnitudes."""
    problem, tactics, w = case
    exact = function(x.astype(float), w.astype(float))
    size = function(*(np.nan_to_num(abs(each.astype(float)), posinf=0) for each in (x, w)))
    overflows = size > 3e38  # Then the order of a plain sum decides too.
    assert tactics
    for name, launches in tactics.items():
        y = problem.run(launches, [x], {ROWS: rows}).reshape(exact.shape)
        is_close = np.isfinite(exact) & (abs(y - exact) <= 1e-2 * abs(exact) + 1e-6 * size + 1e-37)
        is_right = is_close | (y == exact) | (np.isnan(y) & np.isnan(exact)) | overflows
        assert is_right.all(), (name, np.argwhere(~is_right)[:3], y[~is_right][:3], exact[~is_right][:3])
        assert problem.run(launches, [x], {ROWS: rows}, threads=5).tobytes() == y.tobytes(), name


@pytest.mark.parametrize(
    ("outputs", "inputs", "name", "machine"),
    [
        (52, 44, "winograd 4", "machine"),
        (20, 16, "winograd 4", "wide"),
        (128, 128, "winograd 2", "machine"),
        (2, 6, "toeplitz", "machine"),
    ],
)
@seeded
@given(outliers, st.randoms(use_true_random=True))
def test_a_pixel_changes_only_the_outputs_that_read_it(outputs, inputs, name, machine, values, chance):
    x = random((1, inputs, 7, 22))
    x[..., 17:] = 0
    for value in values:
        x[0, chance.choice([slice(None), 0, inputs - 1]), chance.randrange(7), chance.randrange(22)] = value
    check(convolution(outputs, inputs, name, machine), convolved, x, 7)


@pytest.mark.skipif(not SHAPES["machine"].has("fma"), reason="the inner product is offered only on x86 with FMA")
@pytest.mark.parametrize(
    ("depth", "machine", "with_special_weights"), [(72, "machine", False), (512, "machine", True), (72, "wide", True)]
)
@seeded
@given(outliers, st.randoms(use_true_random=True))
def test_an_input_changes_only_the_products_that_weigh_it(depth, machine, with_special_weights, values, chance):
    x = random((23, depth))
    x[1], x[2], x[3] = 0, x[2] * 1e-39, x[3] * 1e30
    for value in values * 3:
        at = chance.randrange(depth - 1)
        x[chance.randrange(23), at : at + chance.choice([1, 2])] = value
    check(product(depth, machine, with_special_weights), np.matmul, x, 23)
