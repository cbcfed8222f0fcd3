import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import functions, shaping
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant
from tests.support.templates import SHAPES, Problem, random

F32 = np.float32
machines = pytest.mark.parametrize("machine", SHAPES.values(), ids=SHAPES)
N, H, W = (Symbol(name) for name in "nhw")


def convolve(x, w, *, stride=1, dilation=1, before=0, after=0, groups=1):
    rank = x.rank - 2
    options = {"strides": stride, "dilations": dilation, "before": before, "after": after}
    spread = {name: value if isinstance(value, list) else [value] * rank for name, value in options.items()}
    return functions.conv(x, w, groups=groups, **spread)


def layer(shape, dtype=F32, **options):
    def apply(x):
        y = convolve(x, constant(random(shape, dtype)), **options)
        bias = shaping.reshape(constant(random(shape[:1]).astype(y.dtype)), (shape[0], *[1] * (len(shape) - 2)))
        return functions.maximum(y + bias, -1)

    return apply


def images(*shapes):
    return [dict(zip((N, H, W), shape, strict=True)) for shape in shapes]


def any_size(function, channels, machine=SHAPES["machine"], usual=(1, 40, 40)):
    return Problem(function, [((N.size, channels, H.size, W.size), F32)], *images(usual), machine)


@settings(max_examples=24, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 3), st.booleans(), st.sampled_from(list(SHAPES.values())))
def test_any_geometry(data, rank, is_depthwise, machine):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    window, dilation = each(1, 3), each(1, 2)
    options = {"stride": each(1, 3), "dilation": dilation, "before": each(0, 2), "after": each(0, 2)}
    groups = data.draw(st.integers(2, 20) if is_depthwise else st.integers(1, 3))
    inputs, outputs = (1, 1) if is_depthwise else (data.draw(st.integers(1, 9)), data.draw(st.integers(1, 20)))
    function = layer((groups * outputs, inputs, *window), groups=groups, **options)
    Problem(function, [((2, groups * inputs, *each(5, 11)), F32)], machine=machine).check()


@machines
def test_stem_of_any_size(machine):
    problem = any_size(layer((24, 3, 7, 7), stride=2, before=3, after=3), 3, machine, (1, 224, 224))
    problem.check(*images((1, 1, 1), (2, 9, 61), (0, 4, 4)))


@pytest.mark.parametrize("outputs", [1, 3, 8])
def test_few_outputs(outputs):
    any_size(layer((outputs, 9, 3, 5), before=1, after=2), 9).check(*images((1, 1, 2), (2, 9, 31)))


@machines
@pytest.mark.parametrize(("outputs", "stride"), [(1, 1), (1, 2), (2, 1)])
def test_few_outputs_spread_over_the_lanes(outputs, stride, machine):
    problem = any_size(layer((outputs, 9, 3, 7), stride=stride, before=[1, 3], after=3), 9, machine, (1, 128, 128))
    problem.check(*images((1, 1, 1), (2, 9, 37), (0, 4, 4)), expect="toeplitz")


def test_spread_bytes_sum_exactly():
    Problem(layer((2, 5, 41), np.int8, before=2), [((2, 5, 3001), np.int8)]).check(expect="toeplitz")


@machines
@pytest.mark.parametrize(("window", "stride"), [(3, 1), (5, 2)])
def test_depthwise_of_any_size(window, stride, machine):
    function = layer((28, 1, window, window), stride=stride, before=window // 2, after=window // 2, groups=28)
    any_size(function, 28, machine).check(*images((1, 1, 1), (2, 9, 21), (1, 3, 16)), expect="depthwise")


@machines
def test_winograd_of_any_size(machine):
    problem = any_size(layer((52, 44, 3, 3), before=[1, 0], after=[1, 2]), 44, machine, (1, 64, 64))
    assert {name.split()[-1] for name in problem.tactics()} >= {"blocks", "stages"}
    problem.check(*images((1, 1, 1), (2, 13, 22), (0, 4, 4)), expect="winograd 4", tolerance=2e-5)


@pytest.mark.skipif(not SHAPES["machine"].has("avx512bf16"), reason="needs BF16 instructions")
def test_winograd_in_bfloat16():
    function = layer((132, 90, 3, 3), ml_dtypes.bfloat16, before=1, after=[0, 2])
    problem = Problem(function, [((N.size, 90, H.size, W.size), ml_dtypes.bfloat16)], *images((1, 20, 20)))
    problem.check(*images((1, 2, 1), (2, 13, 22)), expect="winograd 2 bf16", tolerance=1e-2)


def test_winograd_keeps_large_weights_small():
    Problem(layer((256, 256, 3, 3), before=1, after=1), [((1, 256, 6, 6), F32)]).check(expect="winograd 2")


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_weights_that_are_inputs(groups):
    inputs = [((2, 6, 7, 8), F32), ((6, 6 // groups, 3, 2), F32)]
    Problem(lambda x, w: convolve(x, w, before=1, groups=groups), inputs).check()


@machines
@pytest.mark.parametrize(("channels", "groups", "dtype"), [(3, 1, np.int8), (20, 2, np.uint8), (20, 20, np.int8)])
def test_bytes_sum_exactly(channels, groups, dtype, machine):
    function = layer((20, channels // groups, 3, 3), np.int8, before=1, after=1, groups=groups)
    Problem(function, [((2, channels, 7, 9), dtype)], machine=machine).check()


def chained(*layers):
    return lambda x: functools.reduce(lambda value, each: each(value), layers, x)


@machines
@pytest.mark.parametrize(("first", "window", "stride"), [(1, 3, 1), (3, 5, 2), (None, 3, 2)])
def test_bottleneck_of_any_size(first, window, stride, machine):
    expand = [layer((44, 8, first, first), before=first // 2, after=first // 2)] if first else []
    filtering = layer((44, 1, window, window), stride=stride, before=window // 2, after=[4, 1], groups=44)
    function = chained(*expand, filtering, layer((12, 44, 1, 1)))
    problem = any_size(function, 8 if first else 44, machine, (1, 64, 64))
    problem.check(*images((1, 2, 4), (3, 9, 21), (1, 130, 5)), expect="bottleneck", count=2 + len(expand))


def test_a_bottleneck_keeps_a_tensor_that_its_epilogue_needs():
    def block(x):
        filtered = layer((32, 1, 3, 3), before=1, after=1, groups=32)(x)
        return layer((32, 32, 1, 1))(filtered) + filtered

    assert not any_size(block, 32, usual=(1, 64, 64)).tactics(2)


@pytest.mark.parametrize(("group", "stride"), [(2, 1), (4, 2)])
def test_narrow_groups_share_a_vector(group, stride):
    function = layer((20, group, 3, 3), stride=stride, before=1, after=1, groups=20 // group)
    any_size(function, 20, SHAPES["wide"]).check(*images((1, 1, 1), (2, 5, 21)), expect="depthwise")


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 3), st.sampled_from(list(SHAPES.values())), st.sampled_from([1, 2]))
def test_groups_that_fit_a_vector_keep_to_themselves(data, rank, machine, in_a_vector):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    group, space = machine.lanes // in_a_vector, [*[5] * (rank - 1), data.draw(st.integers(9, 31))]
    options = {"stride": each(1, 2), "dilation": each(1, 2), "before": each(0, 2), "after": each(0, 2)}
    function = layer((3 * group, group, *([5] if rank == 1 else [3] * rank)), groups=3, **options)
    problem = Problem(function, [((2, 3 * group, *space), F32)], machine=machine)
    (x,) = problem.inputs({})
    x[0, group + 1, ..., 4] = np.nan
    problem.check(expect="depthwise", arrays=[x])


def test_winograd_in_a_volume():
    function = layer((16, 20, 2, 3, 3), stride=[2, 1, 1], before=1, after=[2, 1, 0])
    Problem(function, [((1, 20, 9, 14, 23), F32)]).check(expect="winograd", tolerance=2e-5)
