"""Upsamplings, broadcasts, transposed convolutions and dense blocks cost no copy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import functions, shaping
from stoker.ir.evaluate import evaluate
from stoker.ir.trace import constant
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.rules import simplify
from tests.support.onnx_models import assert_matches, floats, parse
from tests.support.plans import traced


def kinds(text, feed, device="cpu", **arrays):
    return [layer["kind"] for layer in assert_matches(parse(text, **arrays), feed, device=device).layers]


@pytest.mark.parametrize(("window", "options", "count"), [(2, "", 1), (4, ",pads=[1,1,1,1]", 4)])
def test_a_transposed_convolution_has_its_epilogue_and_writes_into_a_concatenation(window, options, count):
    text = f"""(float[1,3,4,6] x) => (y) {{
        s = Conv(x, a)  d = Conv<strides=[2,2]>(s, e)  t = ConvTranspose<strides=[2,2]{options}>(d, w, b)
        r = Add(t, s)  l = LeakyRelu(r)  c = Concat<axis=1>(l, s)  y = Conv(c, v) }}"""
    arrays = {"a": floats(4, 3, 1, 1), "e": floats(4, 4, 2, 2), "b": floats(4), "v": floats(2, 8, 1, 1)}
    assert kinds(text, {"x": floats(1, 3, 4, 6)}, w=floats(4, 4, window, window), **arrays) == ["Conv"] * (3 + count)


@pytest.mark.usefixtures("cuda")
def test_a_convolution_after_an_upsampling_has_smaller_windows():
    text = """(float[1,2,H,W] x) => (y) {
        u = Resize(x, , scales)  c = Conv<pads=[1,1,1,1]>(u, w, b)  y = Relu(c) }"""
    arrays = {"scales": np.float32([1, 1, 2, 2]), "w": floats(3, 2, 3, 3), "b": floats(3)}
    assert kinds(text, {"x": floats(1, 2, 3, 5)}, "cuda", **arrays) == ["Conv"] * 4


def test_a_broadcast_part_is_multiplied_once():
    text = """(float[2,3,50] x) => (y) {
        a = Conv(x, w)  m = ReduceMax(a, last)  s = Shape(a)  e = Expand(m, s)  c = Concat<axis=1>(a, e)
        y = Conv(c, v) }"""
    engine = assert_matches(parse(text, w=floats(8, 3, 1), v=floats(5, 16, 1), last=[2]), {"x": floats(2, 3, 50)})
    assert [layer["kind"] for layer in engine.layers] == ["Conv", "Reduce", "Conv", "Conv"]


def test_an_upsampled_part_is_multiplied_before_it_grows():
    text = """(float[1,3,4,6] x) => (y) {
        a = Conv(x, w)  d = Conv<strides=[2,2]>(a, e)  u = Resize(d, , scales)  c = Concat<axis=1>(u, a)
        y = Conv(c, v) }"""
    arrays = {"w": floats(4, 3, 1, 1), "e": floats(6, 4, 2, 2), "v": floats(5, 10, 1, 1)}
    assert kinds(text, {"x": floats(1, 3, 4, 6)}, scales=np.float32([1, 1, 2, 2]), **arrays) == ["Conv"] * 4


def test_a_dense_block_grows_in_one_buffer():
    text = """(float[1,3,4,4] x) => (y) {
        a = Conv(x, w0)  b = Conv(a, w1)  ab = Concat<axis=1>(a, b)  c = Conv(ab, w2)  abc = Concat<axis=1>(a, b, c)
        d = Conv(abc, w3)  abcd = Concat<axis=1>(a, b, c, d)  e = Conv(abcd, w4)  y = Add(e, a) }"""
    weights = {f"w{number}": floats(4, 4 * number or 3, 1, 1) for number in range(5)}
    assert kinds(text, {"x": floats(1, 3, 4, 4)}, **weights) == ["Conv"] * 5


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 2), st.sampled_from([1, 2]))
def test_any_window_after_any_upsampling(data, rank, groups):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    factors, window, space, before, after = each(1, 4), each(1, 5), each(2, 5), each(0, 3), each(0, 3)

    def function(x):
        for axis, factor in enumerate(factors, 2):
            x = shaping.remap_axis(x, axis, x.shape[axis] * factor, lambda at, factor=factor: at // factor)
        w, ones = constant(floats(2, 4 // groups, *window)), [1] * rank
        y = functions.conv(x, w, strides=ones, dilations=ones, before=before, after=after, groups=groups)
        return y * functions.sigmoid(y + constant(floats(2, *ones)))

    extents = data.draw(st.sampled_from([space, [f"n{axis}" for axis in range(rank)]]))
    graph, x = traced(function, x=("float32", 1, 4, *extents)).graph, floats(1, 4, *space)
    np.testing.assert_allclose(evaluate(simplify(graph), [x])[0], evaluate(graph, [x])[0], 1e-4, 1e-4)


def test_a_pixel_shuffle_gets_its_channels_side_by_side():
    text = """(float[1,3,4,5] x) => (y) {
        c = Conv(x, w, b)  d = DepthToSpace<blocksize=2, mode="CRD">(c)  y = Conv(d, v) }"""
    model = parse(text, w=floats(12, 3, 1, 1), b=floats(12), v=floats(2, 3, 1, 1))
    assert len(assert_matches(model, {"x": floats(1, 3, 4, 5)}).layers) == 2
    graph = simplify(import_model(read_model(model), {}).graph)
    assert next(node.output.shape for node in graph.nodes if node.output.rank == 6) == (1, 2, 2, 3, 4, 5)


def test_phases_that_end_within_a_vector():
    text = "(float[1,3,4,5] x) => (y) { t = ConvTranspose<strides=[2,2]>(x, w, b)  y = Conv(t, v) }"
    arrays = {"w": floats(3, 12, 2, 2), "b": floats(12), "v": floats(1, 12, 1, 1)}
    assert kinds(text, {"x": floats(1, 3, 4, 5)}, **arrays) == ["Conv"] * 2
