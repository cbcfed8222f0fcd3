"""Two GEMMs over the same results in one kernel."""

import numpy as np
import pytest

from stoker.ir import functions, shaping
from stoker.ir.primitives import MatMul
from stoker.ir.sizes import Symbol
from stoker.ir.trace import emit
from tests.support.gpu_templates import Problem, conv, weights

pytestmark = pytest.mark.usefixtures("cuda")


def block(x):
    y = functions.maximum(conv(x, weights(128, 64, 1, 1), stride=2), 0)
    shortcut = conv(x, weights(64, 64, 1, 1), stride=2) * 0.5 + weights(64, 1, 1)
    return functions.maximum(conv(y, weights(64, 128, 3, 3), pad=1) + shortcut, 0)


def channels_last(function):
    return lambda x: shaping.transpose(function(shaping.transpose(x, (0, 3, 1, 2))), (0, 2, 3, 1))


class Pair(Problem):
    def own(self, count=1):
        return slice(len(self.regions) - 2, len(self.regions))


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_strided_shortcut_joins_a_window(precision):
    images = Symbol("images", 1, 9)
    problem = Pair(
        channels_last(block), (images, 12, 16, 64), precision=precision, hints={images: 4}, multiprocessors=1
    )
    problem.check("with_shortcut.*ping-pong", r"with_shortcut \S+ w. s.( 3xtf32)?$", count=2, at=[{images: 1}])


@pytest.mark.compiles
def test_sums_of_bytes_keep_their_own_scales():
    def function(x, y):
        first, second = (emit(MatMul(np.dtype(np.int32)), v, weights(v.shape[1], 64, dtype=np.int8)) for v in (x, y))
        return first * 3 + second

    Pair(function, (200, 96), (200, 320), dtype=np.uint8, multiprocessors=8).check("with_shortcut", count=2)


def test_a_result_that_is_read_elsewhere_is_no_shortcut():
    def function(x, y):
        return shaping.swap_last_axes(functions.matmul(x, weights(64, 64))) + functions.matmul(y, weights(64, 64))

    assert not [
        each for each in Pair(function, (64, 64), (64, 64), precision="fp32").candidates(2) if "shortcut" in each.name
    ]
