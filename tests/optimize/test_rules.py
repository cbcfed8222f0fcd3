"""Each rule fires on the smallest graph that it fits, declines one that it nearly fits, and keeps the meaning."""

import logging

import numpy as np
import onnx_ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import primitives as p
from stoker.ir.evaluate import EvaluationError, evaluate
from stoker.ir.verify import verify
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.rules import simplify
from tests.support.onnx_models import assert_same, floats, parse, reference

LOWEST = np.finfo(np.float32).min
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def simplified(text, feed, tolerance=1e-5, pins=(), **arrays):
    """The simplified graph, once it has given onnxruntime's outputs."""
    arrays = {name: np.float32(x) if isinstance(x, float) else x for name, x in arrays.items()}
    proto = parse(text, **arrays)
    source: onnx_ir.Model = read_model(proto)
    for node in source.graph:
        if node.name in pins:
            node.metadata_props["stoker.precision"] = "fp32"
    model = import_model(source, {})
    graph = simplify(model.graph)
    verify(graph)
    outputs = evaluate(graph, [feed[name] for name in model.input_names])
    assert_same(dict(zip(model.output_names, outputs, strict=True)), reference(proto)(feed), tolerance)
    return graph


def nodes(graph, kind):
    return [node for node in graph.walk() if isinstance(node.primitive, kind)]


def operations(graph):
    return [node.primitive.op for node in nodes(graph, p.Map)]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Mul(x, one)  b = Sub(a, zero)  y = Neg(b)", ["neg"]),
        ("y = Add(x, zero)", ["add"]),
        ("y = Sub(zero, x)", ["sub"]),
        ("y = Div(x, minus)", ["mul"]),
        ("a = Mul(x, three)  y = Div(a, seven)", ["mul", "div"]),
        ("a = Add(x, three)  y = Sub(a, seven)", ["add", "add"]),
        ("m = MatMul(x, w)  t = Tanh(m)  a = Mul(t, three)  y = Div(a, seven)", ["tanh", "mul"]),
        ("m = MatMul(x, w)  a = Add(m, three)  b = Add(a, zero)  y = Sub(b, seven)", ["add"]),
        ("m = MatMul(x, w)  a = Add(m, huge)  y = Sub(a, huge)", ["add", "add"]),
        ("m = MatMul(x, w)  a = Div(m, seven)  y = Floor(a)", ["div", "floor"]),
        ("m = MatMul(x, w)  a = Div(m, seven)  y = LeakyRelu(a)", ["lt", "mul", "where"]),
        ("a = Div(x, seven)  y = Floor(a)", ["div", "floor"]),
        ("a = Relu(x)  b = Round(a)  y = Max(b, zero)", ["max", "round"]),
        ("a = Relu(x)  b = Add(a, minus)  y = Max(b, zero)", ["max", "add", "max"]),
        ("a = Min(x, three)  b = Round(a)  y = Min(b, one)", ["min", "round"]),
        ("a = Min(x, three)  b = Round(a)  h = Div(one, three)  y = Min(b, h)", ["min", "round", "min"]),
        ("y = Pow(x, three)", ["mul", "mul"]),
        ("n = Neg(x)  y = Where(yes, n, x)", ["neg"]),
        ("a = Cast<to=11>(x)  b = Cast<to=1>(a)  y = Neg(b)", ["neg"]),
        ("a = Cast<to=6>(x)  y = Cast<to=1>(a)", ["cast", "cast"]),
    ],
)
def test_identities(body, left):
    numbers = {"one": 1.0, "zero": 0.0, "three": 3.0, "seven": 7.0, "minus": -2.0, "huge": 1.5 * 2**23, "yes": True}
    graph = simplified(f"(float[N,4] x) => (y) {{ {body} }}", {"x": 9 * floats(3, 4)}, w=floats(4, 4), **numbers)
    assert operations(graph) == left


def test_arithmetic_on_a_mask_is_done_before_it_is_broadcast():
    text = """(float[B,1,1,S] m, float[B,2,S,S] x) => (y) {
        s = Shape(x)  e = Expand(m, s)  a = Sub(one, e)  b = Mul(a, big)  y = Add(x, b) }"""
    graph = simplified(text, {"m": floats(2, 1, 1, 3), "x": floats(2, 2, 3, 3)}, one=1.0, big=-1e4)
    assert [node.output.shape[1:3] for node in nodes(graph, p.Map)[:2]] == [(1, 1), (1, 1)]


@pytest.mark.parametrize(("start", "stop", "is_roll"), [(2, 2, True), (4, 4, True), (2, 3, False), (6, 6, False)])
def test_a_roll_is_a_view(start, stop, is_roll):
    text = """(float[N,7,3] x) => (y) {
        a = Slice(x, start, end, axis)  b = Slice(x, zero, stop, axis)  y = Concat<axis=1>(a, b) }"""
    numbers = {"start": [start], "stop": [stop], "zero": [0], "end": [7], "axis": [1]}
    assert bool(nodes(simplified(text, {"x": floats(2, 7, 3)}, **numbers), p.Concat)) != is_roll


@pytest.mark.parametrize(
    ("parts", "axis", "count"),
    [
        ("a, b, c, z", 1, 2),
        ("z, a, b, c", 1, 2),
        ("a, b, c", 1, 0),
        ("a, b, z", 1, 3),
        ("a, c, b, z", 1, 4),
        ("a, b", 2, 2),
    ],
)
def test_slices_that_make_up_a_tensor_are_joined_as_that_tensor(parts, axis, count):
    text = f"""(float[N,5,3] x, float[N,2,3] z) => (y) {{
        a, b, c = Split<axis=1>(x, lengths)  y = Concat<axis={axis}>({parts}) }}"""
    graph = simplified(text, {"x": floats(2, 5, 3), "z": floats(2, 2, 3)}, lengths=[2, 2, 1])
    assert sum(len(node.inputs) for node in nodes(graph, p.Concat)) == count


@pytest.mark.parametrize(
    ("second", "outputs", "convolutions"),
    [("Conv(z, w, b)", 16, 1), ("Conv(z, w)", 5, 1), ("Conv(z, w)", 4, 2), ("Conv<strides=[9,9]>(z, w)", 16, 2)],
)
def test_a_wide_sum_of_two_pointwise_convolutions_is_one(second, outputs, convolutions):
    text = f"(float[2,3,4,5] x, float[2,2,4,5] z) => (y) {{ p = Conv(x, v, b)  q = {second}  y = Add(p, q) }}"
    arrays = {"v": floats(outputs, 3, 1, 1), "w": floats(outputs, 2, 1, 1), "b": floats(outputs)}
    graph = simplified(text, {"x": floats(2, 3, 4, 5), "z": floats(2, 2, 4, 5)}, **arrays)
    assert len(nodes(graph, p.Conv)) == convolutions


NORMALISED = """(float[N,4,H,W] x) => (y{more}) {{
    padded = Pad(x, pads, fill)  [conv] c = Conv<pads=[0,1,0,0]>(padded, w, b)
    [norm] y = BatchNormalization(c, gamma, b, mean, variance) }}"""


def normalised(more="", fill=0.0, pins=()):
    arrays = {"w": floats(5, 4, 3, 3), "b": floats(5), "gamma": floats(5, seed=1), "mean": floats(5, seed=2)}
    arrays |= {"variance": np.exp(floats(5, seed=3)), "pads": np.array([0, 0, 1, 0, 0, 0, 2, 1]), "fill": fill}
    return simplified(NORMALISED.format(more=more), {"x": floats(2, 4, 5, 6)}, pins=pins, **arrays)


def test_batch_norm_and_padding_fold_into_a_conv_that_keeps_their_names(caplog):
    with caplog.at_level(logging.DEBUG, "stoker"):
        graph = normalised()
    assert (operations(graph), nodes(graph, p.Pad)) == (["add"], [])
    assert {"conv", "norm"} <= set(nodes(graph, p.Conv)[0].origin.nodes)
    assert "rule fold_scale_into_weights" in caplog.text


def test_nothing_folds_across_a_second_use_a_pin_or_a_fill_that_is_not_zero():
    assert "mul" in operations(normalised(more=", c"))
    assert "mul" in operations(normalised(pins=["norm"]))
    assert nodes(normalised(fill=1.0), p.Pad)


SCORE_STEPS = {
    "scale": "{y} = Mul(half, {x})",
    "divide": "{y} = Div({x}, three)",
    "bias": "{y} = Add({x}, bias)",
    "mask first": "{y} = Add(mask, {x})",
    "subtract": "{y} = Sub({x}, bias)",
    "keep": "{y} = Where(keep, {x}, big)",
    "drop": "{y} = Where(keep, big, {x})",
}


@seeded
@given(
    st.sampled_from([(), (2,), (2, 3), (2, 1, 3)]),
    st.lists(st.sampled_from(sorted(SCORE_STEPS)), max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_attention_is_found_however_it_is_spelt(batch, steps, scales_operands, clears_nan):
    def declared(*extents):
        return f"[{','.join(map(str, (*(['B', *batch[1:]] if batch else []), *extents)))}]"

    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    lines = ["a = Mul(q, half)  b = Div(k, three)" if scales_operands else "a = Identity(q)  b = Identity(k)"]
    lines += [f"t = Transpose<perm={order}>(b)  s0 = MatMul(a, t)"]
    lines += [SCORE_STEPS[step].format(x=f"s{at}", y=f"s{at + 1}") for at, step in enumerate(steps)]
    lines += [f"w = Softmax(s{len(steps)})", "n = IsNaN(w)  u = Where(n, zero, w)" if clears_nan else "u = Identity(w)"]
    text = f"""(float{declared(5, 8)} q, float{declared("S", 8)} k, float{declared("S", 4)} v,
        float{declared(1, "S")} mask, bool[5,S] keep, float[5,S] bias) => (y) {{
        {" ".join(lines)}  y = MatMul(u, v) }}"""
    keep = floats(5, 7) > 0
    keep[0], keep[1] = False, True
    feed = {"q": floats(*batch, 5, 8), "k": floats(*batch, 7, 8), "v": floats(*batch, 7, 4)}
    feed |= {"mask": floats(*batch, 1, 7), "keep": keep, "bias": floats(5, 7, seed=1)}
    graph = simplified(text, feed, half=0.5, three=3.0, big=-1e30, zero=0.0)
    assert (len(nodes(graph, p.Attention)), nodes(graph, p.MatMul)) == (1, [])


@pytest.mark.parametrize(
    ("middle", "outputs", "is_found"),
    [
        ("m = Where(keep, s, mild)  w = Softmax(m)", "y", True),
        ("e = Exp(s)  n = ReduceSum(e, last)  w = Div(e, n)", "y", False),
        ("m = ReduceMax(s, last)  d = Sub(s, m)  e = Exp(d)  n = ReduceSum(e, last)  w = Div(e, n)", "y", True),
        ("r = Reshape(s, windows)  m = Add(r, shifts)  z = Shape(s)  b = Reshape(m, z)  w = Softmax(b)", "y", True),
        ("f = Flatten<axis=3>(s)  e = Softmax(f)  z = Shape(s)  w = Reshape(e, z)", "y", True),
        ("f = Flatten<axis=2>(s)  e = Softmax(f)  z = Shape(s)  w = Reshape(e, z)", "y", False),
        ("m = Where(keep, s, zero)  w = Softmax(m)", "y", True),
        ("m = Tanh(s)  w = Softmax(m)", "y", True),
        ("m = Mul(s, s)  w = Softmax(m)", "y", False),
        ("m = Transpose<perm=[0,1,3,2]>(s)  w = Softmax(m)", "y", False),
        ("w = Softmax<axis=2>(s)", "y", False),
        ("w = Softmax(s)", "y, w", False),
    ],
)
def test_what_is_and_is_not_attention(middle, outputs, is_found):
    text = f"""(float[4,3,5,8] q, float[4,3,8,5] k, float[4,3,5,8] v, bool[5,5] keep) => ({outputs}) {{
        s = MatMul(q, k)  {middle}  y = MatMul(w, v) }}"""
    keep = floats(5, 5) > 0
    keep[0] = False
    feed = {"q": floats(4, 3, 5, 8), "k": floats(4, 3, 8, 5), "v": floats(4, 3, 5, 8, seed=1), "keep": keep}
    arrays = {"last": np.array([-1]), "windows": np.array([2, 2, 3, 5, 5]), "shifts": floats(1, 2, 1, 5, 5)}
    graph = simplified(text, feed, mild=-1e4, zero=0.0, **arrays)
    assert bool(nodes(graph, p.Attention)) == is_found


@pytest.mark.parametrize(
    ("second", "count"),
    [
        ("n = MatMul(x, v)  b = Relu(n)", 1),
        ("n = MatMul(x, v)  b = Tanh(n)", 2),
        ("n = MatMul(x, v)  b = Add(n, x)", 2),
    ],
)
def test_siblings_merge_only_if_each_keeps_its_epilogue(second, count):
    text = f"""(float[B,S,4] x) => (y, z) {{ m = MatMul(x, w)  c = Add(m, bias)  a = Relu(c)  {second}
        y = Transpose(a)  z = Transpose(b) }}"""
    graph = simplified(text, {"x": floats(2, 3, 4)}, w=floats(4, 6), v=floats(4, 4), bias=floats(6))
    assert [node.output.rank for node in nodes(graph, p.MatMul)] == [2] * count


def test_sibling_convs_merge_with_a_branching_activation():
    text = """(float[1,4,5,5] x) => (y, z) {
        a = Conv(x, w, b)  s = Sigmoid(a)  t = Mul(a, s)  y = GlobalMaxPool(t)
        c = Conv(x, v)  u = Sigmoid(c)  r = Mul(c, u)  z = GlobalMaxPool(r) }"""
    graph = simplified(text, {"x": floats(1, 4, 5, 5)}, w=floats(3, 4, 1, 1), b=floats(3), v=floats(2, 4, 1, 1))
    assert [node.output.shape[1] for node in nodes(graph, p.Conv)] == [5]


LAST_LAYER = """(float[B,S,8] x) => ({outputs}) {{
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  u = Softmax(s)  a = MatMul(u, x)
    r = Add(a, x)  n = LayerNormalization(r, g)  h = MatMul(n, w)  all = Add(h, r)  y = Gather<axis=1>(all, at) }}"""


@pytest.mark.parametrize("token", [0, 2, -1])
def test_only_the_token_that_is_read_goes_through_the_last_layer(token):
    arrays = {"w": floats(8, 8) / 3, "g": floats(8), "at": np.array(token)}
    graph = simplified(LAST_LAYER.format(outputs="y"), {"x": floats(2, 5, 8)}, **arrays)
    batch = graph.inputs[0].shape[0]
    assert [node.output.shape[0] for node in nodes(graph, p.MatMul)] == [batch, batch]
    assert nodes(graph, p.Attention)[0].output.shape[2] == 1
    with pytest.raises(EvaluationError, match="out of range"):
        evaluate(graph, [floats(2, 0, 8)])
    whole = simplified(LAST_LAYER.format(outputs="y, all"), {"x": floats(2, 5, 8)}, **arrays)
    assert nodes(whole, p.Attention)[0].output.shape[2] != 1


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)


@seeded
@given(
    st.lists(st.integers(0, 3), min_size=4, max_size=4),
    st.tuples(*[st.integers(1, 2)] * 3),
    st.tuples(st.integers(5, 8), st.integers(3, 6)),
    st.sampled_from([np.uint8(0), np.uint8(131), np.int8(-7)]),
)
def test_a_conv_of_decoded_bytes_multiplies_the_bytes(pads, numbers, size, zero):
    stride, dilation, groups = numbers
    text = f"""({zero.dtype}[N,4,H,W] x) => (y) {{ a = DequantizeLinear(x, step, zero)
        b = DequantizeLinear<axis=0>(w, steps)
        y = Conv<pads={pads}, strides=[{stride},1], dilations=[{dilation},{dilation}], group={groups}>(a, b) }}"""
    arrays = {"w": codes(np.int8, 6, 4 // groups, 3, 2), "steps": np.exp(floats(6)), "step": 0.3, "zero": zero}
    graph = simplified(text, {"x": codes(zero.dtype, 2, 4, *size)}, **arrays)
    assert nodes(graph, p.Conv)[0].output.dtype == np.int32


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("axis", "takes_bytes"), [(0, True), (1, False)])
def test_a_gemm_takes_bytes_if_its_scales_go_by_output(dtype, axis, takes_bytes):
    text = f"""(uint8[6,N] x) => (y) {{ a = DequantizeLinear(x, step, zero)  t = Transpose(a)
        b = DequantizeLinear<axis={axis}>(w, steps, zeros)  y = Gemm<transB=1>(t, b) }}"""
    arrays = {"w": codes(dtype, 6, 6), "steps": np.exp(floats(6)), "zeros": codes(dtype, 6), "zero": np.uint8(9)}
    (product,) = nodes(simplified(text, {"x": codes(np.uint8, 6, 3)}, step=0.3, **arrays), p.MatMul)
    assert (product.output.dtype == np.int32) == takes_bytes
    assert product.inputs[1].array is not None


@pytest.mark.parametrize(("order", "is_moved"), [("[1,0,2]", True), ("[0,2,1]", False)])
def test_transposed_rows_are_multiplied_as_they_lie(order, is_moved):
    text = f"(float[3,4,4] x) => (y) {{ t = Transpose<perm={order}>(x)  y = MatMul(t, w) }}"
    graph = simplified(text, {"x": floats(3, 4, 4)}, w=floats(4, 5))
    (product,) = nodes(graph, p.MatMul)
    assert (product.inputs[0].node.inputs[0] is graph.inputs[0]) == is_moved


@pytest.mark.parametrize("residual", [False, True])
def test_requantizing_takes_one_multiplication_for_each_integer(residual):
    text = f"""(float[N,6] x) => (y) {{ m = MatMul(x, eye)  q = QuantizeLinear(m, step, zero)
        a = DequantizeLinear(q, step, zero)  b = DequantizeLinear(w, steps)  p = MatMul(a, b)  s = Add(p, bias)
        t = {"Add(s, a)" if residual else "Identity(s)"}  r = Relu(t)  y = QuantizeLinear(r, wide, zero) }}"""
    arrays = {"w": codes(np.int8, 6, 6), "steps": np.exp(floats(6)) / 99, "bias": floats(6), "zero": np.uint8(99)}
    graph = simplified(text, {"x": floats(9, 6)}, step=0.03, wide=0.07, eye=np.eye(6, dtype="f"), **arrays)
    steps = operations(graph)
    after = steps[steps.index("cast") + 1 :]
    assert (after.count("mul"), after.count("add"), "sub" in after) == (1 + residual, 2 + residual, False)
