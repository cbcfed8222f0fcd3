import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.ir import functions, shaping
from stoker.ir.sizes import Symbol
from tests.support.gpu_templates import Problem, conv, weights
from tests.support.templates import random

pytestmark = pytest.mark.usefixtures("cuda")


def layer(x, outputs, window, groups=1, **options):
    w = weights(outputs, x.shape[1] // groups, *[window] * (x.rank - 2))
    return functions.clip(conv(x, w, groups=groups, **options) + weights(outputs, *[1] * (x.rank - 2)), 0, 6)


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_convolution(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    space, groups, window = pick((19,), (7, 6), (5, 5, 5)), pick(1, 1, 2), pick(1, 2, 3)
    channels, outputs = groups * pick(1, 3, 8), groups * pick(1, 5)
    options = {"stride": pick(1, 2), "pad": pick(0, 1, 2), "dilation": pick(1, 2)}
    problem = Problem(
        lambda x: layer(x, outputs, window, groups, **options), (2, channels, *space), precision=pick("fp32", "fp16")
    )
    problem.check("", "any size")


@pytest.mark.parametrize(("window", "stride", "pad"), [(3, 1, 1), (1, 2, 0), (1, 1, 0), (2, 1, 0)])
def test_tma_reads_windows(window, stride, pad):
    problem = Problem(lambda x: layer(x, 24, window, stride=stride, pad=pad), (3, 64, 7, 9), multiprocessors=16)
    problem.check("tma$", "warp-specialized", *["tma split", "warp-specialized split"] * (window > 1))


@pytest.mark.parametrize(
    ("window", "stride", "pad", "dilation"),
    [pytest.param(3, 2, 1, 1, marks=pytest.mark.compiles), (2, 2, 0, 1), (1, 2, 1, 1), (3, 3, 4, 2)],
)
def test_tma_reads_strided_windows(window, stride, pad, dilation):
    def function(x):
        some = shaping.narrow(functions.maximum(x, -1), 1, 16, 64)
        return layer(some, 24, window, stride=stride, pad=pad, dilation=dilation)

    Problem(function, (3, 96, 6, 12), multiprocessors=16).check(
        "tma$", "warp-specialized", *["warp-specialized split"] * (window > 1)
    )


def test_a_dilated_window_skips_the_lines_that_meet_only_padding():
    problem = Problem(lambda x: layer(x, 32, 3, pad=5, dilation=5), (1, 192, 7, 32), multiprocessors=16)
    problem.check(r"\(1x2x32\).*tma$", r"\(1x2x32\).*warp-specialized$")


def test_silu_inside_the_model():
    def function(x):
        wide = conv(x, weights(16, 16, 1, 1)) * 4
        return conv(wide * functions.sigmoid(wide), weights(16, 16, 3, 3))

    Problem(function, (1, 16, 6, 6)).check("")


@pytest.mark.parametrize(("channels", "window", "stride", "pad"), [(3, 7, 2, 3), (3, 8, 8, 0), (1, 3, 1, 1)])
def test_stems(channels, window, stride, pad):
    problem = Problem(lambda x: layer(x, 16, window, stride=stride, pad=pad), (2, channels, 16, 17))
    problem.check(r"first_layer.*s\d$", "conv")


@pytest.mark.parametrize(("window", "stride", "pad"), [(7, 2, 3), (8, 8, 0)])
def test_tma_reads_a_stem(window, stride, pad):
    problem = Problem(lambda x: layer(x, 32, window, stride=stride, pad=pad), (5, 3, 8 * stride, 3 * stride))
    problem.check("first_layer.*tma$", "first_layer.*warp-specialized")


@pytest.mark.parametrize(("window", "stride"), [(7, 2), (3, 2), (7, 1), (2, 3)])
def test_a_first_layer_keeps_nan_to_the_windows_that_hold_it(window, stride):
    problem = Problem(lambda x: layer(x, 16, window, stride=stride, pad=window // 2), (1, 3, 14, 15))
    x = random((1, 3, 14, 15))
    x[0, 0, 4, 4] = x[0, 2, 13, 13] = np.nan
    kinds = {candidate.name.split()[0] for candidate in problem.candidates() if "first_layer" in candidate.name}
    halo = ["first_layer.* halo"] * (window > stride)
    problem.check(*(f"{kind} (?!halo)" for kind in kinds), *halo, arrays=[x])
    assert len(kinds) > 1


def test_weights_that_are_an_input():
    Problem(lambda x, w: conv(x, w, pad=1), (1, 8, 5, 5), (6, 8, 3, 3)).check("")
    Problem(lambda x, w: conv(x, w, pad=1, groups=8), (1, 8, 5, 5), (8, 1, 3, 3)).check("depthwise")


def test_images_of_any_size():
    n, h, w = (Symbol(name, 3, 4096) for name in "nhw")
    hints, other = {n: 3, h: 8, w: 8}, [{n: 4, h: 3, w: 7}]
    Problem(lambda x: layer(x, 8, 3, pad=1), (n, 32, h, w), hints=hints).check("tma", r"s\d$", at=other)
    Problem(lambda x: layer(x, 8, 3, pad=1, stride=2), (n, 3, h, w), hints=hints).check("first_layer", at=other)
    Problem(lambda x: layer(x, 8, 3, 8, pad=1), (n, 8, h, w), hints=hints).check("depthwise", at=other)


@pytest.mark.parametrize(("stride", "outputs"), [(1, 24), (2, 24), (1, 48)])
def test_depthwise(stride, outputs):
    problem = Problem(lambda x: layer(x, outputs, 3, 24, stride=stride, pad=1), (1, 24, 8, 5))
    problem.check("depthwise", "any size")


@pytest.mark.parametrize(("space", "window", "stride"), [((9, 5), 10, 1), ((70,), 67, 2)])
def test_large_depthwise_windows(space, window, stride):
    def function(x):
        return layer(x, 8, window, 8, stride=stride, pad=window // 2)

    Problem(function, (1, 8, *space)).check("looped")


@pytest.mark.parametrize("groups", [1, 8])
def test_bytes(groups):
    def function(x):
        return conv(x, weights(8, 8 // groups, 3, 3, dtype=np.int8), pad=1, groups=groups)

    Problem(function, (1, 8, 5, 5), dtype=np.uint8).check("")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_depthwise_inside_a_pointwise(precision):
    def separable(x):
        return layer(layer(x, 72, 3, 72, pad=1), 24, 1)

    Problem(separable, (1, 72, 5, 6), precision=precision).check(r"s\d$", "split", count=2)


@pytest.mark.parametrize(("channels", "stride"), [(24, 1), (32, 2)])
def test_an_inverted_bottleneck_is_one_kernel(channels, stride):
    def block(x):
        x = functions.apply("max", x, -1)
        y = layer(layer(layer(x, 72, 1), 72, 3, 72, pad=1, stride=stride), channels, 1)
        return y + x if stride == 1 else y

    Problem(block, (1, channels, 5, 6)).check(r"bottleneck.*s\d$", "split", count=3)


def test_a_depthwise_result_that_the_epilogue_reads_too_is_not_fused():
    def block(x):
        middle = layer(x, 16, 3, 16, pad=1)
        return layer(middle, 16, 1) + middle

    assert not Problem(block, (1, 16, 4, 4)).candidates(2)
