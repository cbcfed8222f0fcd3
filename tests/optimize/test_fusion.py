"""What ends up in one layer, and that the answer stays right."""

import numpy as np

from tests.support.onnx_models import assert_matches, floats, parse


def kinds(text, feed, **arrays):
    return [layer["kind"] for layer in assert_matches(parse(text, **arrays), feed).layers]


def test_bias_activation_and_residual_join_the_convolution():
    text = """(float[N,8,6,6] x) => (float[N,8,6,6] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)
        c = Conv(r, v)  s = Add(c, r)  g = Sigmoid(s)  y = Mul(s, g) }"""
    found = kinds(text, {"x": floats(2, 8, 6, 6)}, w=floats(8, 8, 3, 3), b=floats(8), v=floats(8, 8, 1, 1))
    # Only the input's change of layout is left over, and that may be the first convolution's prologue.
    assert found in (["Pointwise", "Conv", "Conv"], ["Pointwise + Conv", "Conv"])


def test_a_normalisation_is_one_kernel_however_it_is_spelt():
    text = """(float[N,T,16] x) => (float[N,T,16] y) {
        m = ReduceMean(x, last)  c = Sub(x, m)  q = Mul(c, c)  v = ReduceMean(q, last)
        s = Sqrt(v)  n = Div(c, s)  y = Mul(n, gain) }"""
    assert kinds(text, {"x": floats(2, 3, 16)}, last=[-1], gain=floats(16)) == ["Reduce"]


def test_a_pointwise_reader_of_a_stored_value_shares_its_kernel():
    text = "(float[N,16] x) => (y, z) { y = Softmax(x)  e = Exp(y)  z = Reshape(e, flat) }"
    assert kinds(text, {"x": floats(3, 16)}, flat=[-1]) == ["Reduce"]
    text = "(float[4,4] x) => (y, z) { y = Softmax(x)  t = Transpose(y)  z = Add(y, t) }"
    assert kinds(text, {"x": floats(4, 4)}) == ["Reduce", "Pointwise"], "it needs elements of other rows"


def test_padding_and_pooling_are_one_kernel():
    text = "(float[N,4,9,9] x) => (y) { y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x) }"
    assert kinds(text, {"x": floats(2, 4, 9, 9)}) == ["Reduce"]


def test_convolutions_write_straight_into_their_concatenation():
    text = """(float[N,3,8,8] x) => (y) {
        a = Conv(x, wa)  b = Conv<pads=[1,1,1,1]>(x, wb)  c = Concat<axis=1>(a, b)  y = Conv(c, wc) }"""
    weights = {"wa": floats(8, 3, 1, 1), "wb": floats(8, 3, 3, 3), "wc": floats(4, 16, 1, 1)}
    assert kinds(text, {"x": floats(2, 3, 8, 8)}, **weights) == ["Conv"] * 3


def test_pools_and_the_halves_of_a_split_are_not_copied_into_a_concatenation():
    text = """(float[1,3,64,64] x) => (y) {
        a = Conv(x, wa)  l, r = Split<axis=1, num_outputs=2>(a)  m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)
        b = Conv(m, wb)  c = Concat<axis=1>(l, r, m, b)  y = Conv(c, wc) }"""
    weights = {"wa": floats(16, 3, 1, 1), "wb": floats(8, 8, 1, 1), "wc": floats(4, 32, 1, 1)}
    assert kinds(text, {"x": floats(1, 3, 64, 64)}, **weights) == ["Conv", "Reduce", "Conv", "Conv"]


def test_a_residual_joins_the_longer_path():
    text = """(float[N,3,6,6] x) => (y) {
        a = Conv(x, w)  r = Relu(a)  [long] b = Conv(r, w)  [short] c = Conv(x, v)  [sum] y = Add(b, c) }"""
    engine = assert_matches(parse(text, w=floats(3, 3, 1, 1), v=floats(3, 3, 1, 1, seed=1)), {"x": floats(2, 3, 6, 6)})
    assert engine.layers[-1]["nodes"] == ["long", "sum"]


def test_transposes_and_slices_cost_no_layer():
    text = """(float[N,5,8] x) => (y) {
        t = Transpose<perm=[0,2,1]>(x)  e = Exp(t)  s = Slice(e, from, to, axis)  y = Reshape(s, flat) }"""
    arrays = {"from": [1], "to": [7], "axis": [1], "flat": [0, -1]}
    assert kinds(text, {"x": floats(3, 5, 8)}, **arrays) == ["Pointwise"]


def test_a_costly_value_is_not_recomputed_for_each_element_that_it_broadcasts_to():
    text = "(float[64,64] x, float[64] g) => (y) { e = Erf(g)  t = Tanh(e)  y = Mul(x, t) }"
    assert kinds(text, {"x": floats(64, 64), "g": floats(64)}) == ["Pointwise"] * 2


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    steps = "  ".join(f"v{at + 1} = {'Sin' if at % 2 else 'Abs'}(v{at})" for at in range(400))
    assert 2 <= len(kinds(f"(float[N] v0) => (v400) {{ {steps} }}", {"v0": floats(5)})) <= 20


def test_the_arena_is_reused_along_a_deep_model():
    steps = "  ".join(f"m{at} = MatMul(v{at}, w)  v{at + 1} = Tanh(m{at})" for at in range(12))
    model = parse(f"(float[64,32] v0) => (v12) {{ {steps} }}", w=floats(32, 32) / np.float32(6))
    engine = assert_matches(model, {"v0": floats(64, 32)})
    assert engine.header["targets"][0]["memory"]["arena"] <= 3 * 64 * 32 * 4
