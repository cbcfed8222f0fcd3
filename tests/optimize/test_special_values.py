"""Rules on against rules off, with exact cancellation, tiny beside large, zeros, infinities and NaN."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir.evaluate import evaluate
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.rules import simplify
from tests.support.onnx_models import build, floats, parse

INF, NAN = np.inf, np.nan
CONSTANTS = (1, -1, 0, -0.0, 1e-8, 0.1, -0.3, 41, 2, 1000, -1e8, 1e-25, 1e25, 3e38, INF, -INF, NAN)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=10)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
constants = st.tuples(*[st.sampled_from(CONSTANTS)] * 3)

ELEMENTWISE = {
    "biases": "p = Sub(v, a)  r = Add(p, b)",
    "scales": "p = Mul(v, a)  r = Mul(p, b)",
    "scaled bias": "p = Mul(v, a)  q = Sub(p, b)  r = Mul(q, c)",
    "scaled difference": "p = Mul(v, a)  n = Abs(v)  q = Mul(n, b)  d = Sub(p, q)  r = Mul(d, c)",
    "scaled clip": "p = Mul(v, a)  q = Max(p, b)  r = Mul(q, c)",
    "division": "p = Div(v, a)  r = Sub(p, one)",
    "loose bound": "p = Max(v, a)  q = Add(p, b)  d = Sub(q, a)  r = Max(d, b)",
    "upper bounds": "p = Min(v, a)  q = Round(p)  r = Min(q, b)",
    "neutral": "p = Add(v, zero)  q = Mul(p, one)  r = Sub(q, a)",
    "itself": "p = Sub(v, v)  q = Mul(v, zero)  d = Div(v, v)  r = Sum(p, q, d)",
    "casts": "p = Cast<to=11>(v)  q = Cast<to=10>(p)  r = Cast<to=1>(q)",
    "choice": "p = Less(v, a)  q = Not(p)  r = Where(q, b, v)",
}
MAGNIFIERS = ("Log", "Sqrt", "Reciprocal", "Floor")


def on_and_off(text, feed, **arrays):
    model = import_model(read_model(parse(text, **arrays)), {})
    with np.errstate(all="ignore"):
        return [evaluate(graph, feed)[0] for graph in (simplify(model.graph), model.graph)]


def named(numbers):
    return {name: np.float32(x) for name, x in zip(("a", "b", "c", "zero", "one"), (*numbers, 0, 1), strict=True)}


def meeting(numbers):
    """A column of inputs that holds each constant, and what cancels it."""
    a, b, _ = np.float32(numbers)
    with np.errstate(all="ignore"):
        return np.float32([*CONSTANTS, -a, -b, a - b, b / a, 0.7, -3e38]).reshape(-1, 1)


def assert_same_bits(on, off):
    np.testing.assert_array_equal(on, off)
    np.testing.assert_array_equal(np.signbit(on[off == 0]), np.signbit(off[off == 0]))


def assert_close_to_either(on, *references, slack):
    """Each element is one reference's, special values included, but for rounding and its `slack`."""
    with np.errstate(all="ignore"):
        slack = np.nan_to_num(slack, posinf=0)
        fits = [(on == x) | (np.isnan(on) & np.isnan(x)) | (abs(on - x) <= slack) for x in map(np.float32, references)]
    assert np.any(fits, axis=0).all(), (on, *references)


@pytest.mark.parametrize("body", ELEMENTWISE)
@seeded
@given(constants)
def test_elementwise_arithmetic_keeps_every_bit(body, numbers):
    text = f"(float[N,1] v) => (r) {{ {ELEMENTWISE[body]} }}"
    assert_same_bits(*on_and_off(text, [meeting(numbers)], **named(numbers)))


@pytest.mark.parametrize("body", ELEMENTWISE)
@seeded
@given(constants, st.sampled_from(MAGNIFIERS))
def test_so_does_that_between_a_product_and_a_step_or_a_pole(body, numbers, magnifier):
    text = f"(float[N,1] x) => (y) {{ v = MatMul(x, w)  {ELEMENTWISE[body]}  y = {magnifier}(r) }}"
    assert_same_bits(*on_and_off(text, [meeting(numbers)], w=np.float32([[1, -1, 3]]), **named(numbers)))


@pytest.mark.parametrize("body", ELEMENTWISE)
@seeded
@given(constants)
def test_constants_that_join_a_product_change_only_its_rounding(body, numbers):
    text = f"(float[N,1] x) => (r) {{ v = MatMul(x, w)  {ELEMENTWISE[body]} }}"
    x, arrays = meeting(numbers), {"w": np.float32([[1, -1, 1e-30]]), **named(numbers)}
    on, off = on_and_off(text, [x], **arrays)
    doubles = {name: array.astype(float) for name, array in arrays.items()}
    wide = on_and_off(text.replace("float", "double"), [x.astype(float)], **doubles)[1]
    _, b, c = np.abs(numbers)
    cancelled = {"biases": b, "scaled bias": b * c, "division": 1, "loose bound": b, "scaled difference": 0}
    assert_close_to_either(on, off, wide, slack=2e-5 * (abs(off) + cancelled.get(body, 0)) + 1e-38)


@pytest.mark.parametrize("exponent", [2, 3, 4, 0.5, -0.5, -1, -2])
def test_small_powers_have_the_special_values_of_pow(exponent):
    x = np.float32([*CONSTANTS, -3e38, 1e20, 1e-19])
    on, _ = on_and_off("(float[N] x) => (y) { y = Pow(x, e) }", [x], e=np.float32(exponent))
    with np.errstate(all="ignore"):
        # NumPy takes a square root for an exponent that is a scalar.
        expected = np.float32([np.float64(each) ** np.float64(exponent) for each in x])
    np.testing.assert_allclose(on, expected, rtol=3e-7, atol=1e-44)


@pytest.mark.parametrize("shift", ["m = ReduceMax(x, last)  d = Sub(x, m)", "d = Identity(x)"])
@seeded
@given(constants)
def test_a_softmax_that_is_spelt_out_keeps_its_special_values(shift, numbers):
    text = f"(float[1,3] x) => (y) {{ {shift}  e = Exp(d)  n = ReduceSum(e, last)  y = Div(e, n) }}"
    np.testing.assert_allclose(*on_and_off(text, [np.float32([numbers])], last=[-1]), rtol=1e-6)


@seeded
@given(constants)
def test_a_division_by_a_norm_keeps_its_special_values(numbers):
    text = "(float[1,3] x) => (y) { n = ReduceL2(x, last)  y = Div(x, n) }"
    np.testing.assert_allclose(*on_and_off(text, [np.float32([numbers])], last=[-1]), rtol=1e-6, atol=1e-44)


CONVOLUTIONS = {
    "padding": "p = Pad(x, pads)  y = Conv(p, w, bias)",
    "sum": "p = Conv(x, w, bias)  n = Neg(x)  q = Conv(n, v, other)  y = Add(p, q)",
    "siblings": "p = Conv(x, w, bias)  q = Conv(x, v)  r = Relu(p)  s = Relu(q)  t = Transpose(r)  u = Transpose(s)"
    "  y = Max(t, u)",
    "window": "t = Transpose(x)  p = MatMul(t, row)  y = Gather(p, first)",
}


@pytest.mark.parametrize("body", CONVOLUTIONS)
@seeded
@given(constants)
def test_rearranged_products_keep_their_special_values(body, numbers):
    a, b, c = numbers
    arrays = {"w": [[[1]], [[c]]], "v": [[[0]], [[0.5]]], "bias": [a, 1], "other": [b, 1e-8], "row": [[a, b, 0]]}
    arrays = {name: np.float32(x) for name, x in arrays.items()} | {"pads": [0, 0, 1, 0, 0, 2], "first": [0, 14]}
    x = meeting(numbers).reshape(1, 1, -1)
    on, off = on_and_off(f"(float[1,1,{x.size}] x) => (y) {{ {CONVOLUTIONS[body]} }}", [x], **arrays)
    assert_close_to_either(on, off, slack=1e-6 * (abs(off) + (body == "sum") * (1 + abs(b))))


def test_bytes_at_their_zero_point_leave_the_bias_alone():
    text = """(uint8[1,4096] x) => (y) { a = DequantizeLinear(x, step, zero)  b = DequantizeLinear(w, step)
        p = MatMul(a, b)  y = Add(p, bias) }"""
    x = np.full((1, 4096), 255, np.uint8)
    x[0, 0] = 254
    arrays = {"w": np.full((4096, 2), 127, np.int8), "step": np.float32(0.3), "zero": np.uint8(255)}
    np.testing.assert_allclose(*on_and_off(text, [x], bias=np.float32([1e-3, 0]), **arrays), rtol=1e-6)


@pytest.mark.parametrize("source", ["Identity(x)", "MatMul(x, eye)"])
def test_an_epsilon_is_not_lost(source, device):
    text = f"""(float[N,1] x) => (y, z, e) {{ v = {source}
        a = Sub(v, one)  b = Add(a, epsilon)  y = Log(b)  z = Div(a, b)
        u = Neg(x)  m = MatMul(u, eye)  c = Add(m, one)  e = Add(c, epsilon) }}"""
    model = parse(text, one=np.float32(1), epsilon=np.float32(1e-8), eye=np.float32([[1]]))
    y, z, e = build(model, device=device).run({"x": np.float32([[1]])}).values()
    assert (y.item(), z.item(), e.item()) == (pytest.approx(-18.420681), 0, np.float32(1e-8))


@pytest.mark.compiles
def test_equal_products_cancel_in_an_epilogue(device):
    text = """(float[16,16] x) => (y) { m = MatMul(x, eye)
        p = Mul(m, tenth)  q = Mul(x, tenth)  d = Sub(p, q)  y = Sqrt(d) }"""
    model = parse(text, tenth=np.float32(0.1), eye=np.eye(16, dtype="f"))
    np.testing.assert_array_equal(build(model, device=device).run({"x": floats(16, 16)})["y"], 0)


def test_normalising_cancels_a_large_mean_exactly(device):
    text = """(float[1,2,41] x) => (y, z) { y = BatchNormalization(x, scale, bias, mean, variance)
        z = LayerNormalization<epsilon=1e-12>(x, ones) }"""
    arrays = {"scale": floats(2), "bias": floats(2, seed=1), "mean": [1e5, 3], "variance": [0, 1], "ones": [1] * 41}
    model = parse(text, **{name: np.float32(x) for name, x in arrays.items()})
    y, z = build(model, device=device).run({"x": np.float32([[[1e5] * 41, [3] * 41]])}).values()
    np.testing.assert_array_equal(y[0, :, 0], arrays["bias"])
    np.testing.assert_array_equal(z, 0)
