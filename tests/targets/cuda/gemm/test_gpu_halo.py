"""Convolutions from a halo tile, and those whose narrow groups are merged."""

import numpy as np
import pytest

from stoker.ir import functions, shaping
from stoker.ir.sizes import Symbol
from tests.support.gpu_templates import Problem, conv, weights
from tests.support.templates import random

pytestmark = pytest.mark.usefixtures("cuda")


def residual_block(x):
    x = functions.maximum(x, -1)
    return conv(conv(x, weights(48, 48, 3, 3), pad=1) + weights(48, 1, 1) + x, weights(1, 48, 1, 1))


def test_a_picture_with_a_residual():
    Problem(residual_block, (1, 48, 11, 18), multiprocessors=2).check(r"halo.*ping-pong", r"halo.*cooperative")


@pytest.mark.parametrize(("space", "window", "dilation"), [((150,), (5,), 3), ((3, 5, 9), (3, 2, 3), 1)])
def test_lines_and_volumes(space, window, dilation):
    def function(x):
        return conv(x, weights(3, 16, *window), pad=1, dilation=dilation)

    Problem(function, (1, 16, *space), multiprocessors=2).check("halo")


def test_weights_that_pass_through_a_ring():
    problem = Problem(lambda x: conv(x, weights(16, 96, 3, 3), pad=1), (2, 96, 8, 8), multiprocessors=1, shared=30000)
    problem.check(r"halo.*s\d\+\d")


def test_pictures_of_any_size_in_bytes():
    h, w = (Symbol(name, 3, 4096) for name in "hw")

    def function(x):
        return conv(x, weights(16, 32, 3, 3, dtype=np.int8), pad=1)

    Problem(function, (1, 32, h, w), dtype=np.uint8, hints={h: 8, w: 8}).check("halo", at=[{h: 3, w: 10}])


@pytest.mark.parametrize(("tactic", "stride", "sm"), [("halo", 1, 90), (r"\d", 2, 87), (r"\d", 1, 75)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinity_stays_in_its_own_group(tactic, stride, sm):
    problem = Problem(lambda x: conv(x, weights(32, 4, 2, 2), stride, groups=8), (1, 32, 6, 6), sm=sm)
    x = random((1, 32, 6, 6))
    x[0, 5, 2, 2] = np.inf
    problem.check(f"conv_8_groups {tactic}", arrays=[x])


@pytest.mark.compiles
def test_a_normalisation_is_applied_in_shared_memory():
    def function(x, mean):
        y = shaping.narrow(conv(x, weights(32, 16, 1, 1)), 1, 8, 24)
        return conv(functions.sigmoid((y - mean) * weights(24, 1, 1)), weights(8, 24, 3, 3), pad=1)

    problem = Problem(function, (2, 16, 9, 7), (2, 24, 1, 1), multiprocessors=1)
    problem.own = lambda count: slice(-2, len(problem.regions))
    problem.check(r"halo \(1x", r"halo \(2x", count=2)
