"""A reduction over a GEMM's rows is done in its epilogue."""

import pytest

from stoker.ir import functions
from stoker.ir.sizes import Symbol
from tests.support.gpu_templates import Problem, conv, weights

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.compiles
def test_a_maximum_over_any_number_of_points():
    def function(x):
        return functions.reduce("max", conv(x, weights(24, 16, 1)) - 5, [2])

    points = Symbol("points", 1, 4096)
    problem = Problem(function, (1, 16, points), hints={points: 300})
    problem.check("pooled.*split", count=2, at=[{points: 3}])


def test_a_mean_over_short_runs():
    def function(x):
        return functions.mean(functions.maximum(functions.matmul(x, weights(16, 40)) + 1, 0), [1])

    Problem(function, (5, 20, 16), precision="tf32").check("pooled", count=2)
