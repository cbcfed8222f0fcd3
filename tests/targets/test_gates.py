"""SwiGLU, GEGLU and their kin are one GEMM, whose epilogue sees two columns."""

import numpy as np
import pytest

from stoker.ir import functions, shaping
from tests.support import gpu_templates, templates
from tests.support.onnx_models import assert_matches, floats, parse

SPELLINGS = {
    "two weights": "g = MatMul(x, a)  s = Sigmoid(g)  t = Mul(g, s)  u = MatMul(x, b)  v = Add(u, half)  y = Mul(t, v)",
    "halves": "h = MatMul(x, wide) j = Add(h, bias) u, g = Split<axis=-1, num_outputs=2>(j)  t = Erf(g)  y = Mul(u, t)",
    "a residual": "h = MatMul(x, wide)  u, g = Split<axis=2, num_outputs=2>(h)  t = Mul(g, u)  y = Add(t, x)",
}


def gated(body, shape):
    weights = {"a": floats(26, 26), "b": floats(26, 26)[::-1] / 2, "wide": floats(26, 52) / 5}
    return parse(f"(float[{shape}] x) => (y) {{ {body} }}", bias=floats(52), half=floats(26), **weights)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_gate_is_one_layer(name, device):
    feeds = [{"x": floats(*shape, 26)} for shape in [(2, 19), (1, 1), (0, 3)]]
    engine = assert_matches(gated(SPELLINGS[name], "B,T,26"), *feeds, device=device)
    assert [layer["kind"] for layer in engine.layers] == ["MatMul"]


def test_a_pointwise_convolutions_gate_is_one_layer(device):
    body = "h = Conv(x, w, b)  u, g = Split<axis=1, num_outputs=2>(h)  y = Mul(u, g)"
    model = parse(f"(float[1,4,5,7] x) => (y) {{ {body} }}", w=floats(2, 4, 1, 1), b=floats(2))
    assert len(assert_matches(model, {"x": floats(1, 4, 5, 7)}, device=device).layers) == 1


def test_a_half_that_is_wanted_too_is_still_stored():
    text = "(float[3,26] x) => (y, g) { h = MatMul(x, wide)  u, g = Split<axis=1, num_outputs=2>(h)  y = Mul(u, g) }"
    assert_matches(parse(text, wide=floats(26, 52)), {"x": floats(3, 26)})


def swiglu(depth, width):
    def function(x):
        both = functions.matmul(x, gpu_templates.weights(depth, 2 * width)) + gpu_templates.weights(1, 2 * width)
        gate, up = (shaping.narrow(both, 1, start, width) for start in (0, width))
        return gate * functions.apply("sigmoid", gate) * up

    return function


def test_every_tactic_of_a_cpu_sees_both_columns():
    templates.Problem(swiglu(256, 203), [((90, 256), np.float32)]).check()
    templates.Problem(swiglu(256, 203), [((2, 256), np.float32)]).check()


@pytest.mark.parametrize(
    "tactic", [r"s\d$", "tma$", r"s\d split", "specialized split", "ping-pong", "x96x.*cooperative 2", "any size"]
)
def test_every_main_loop_of_a_gpu_sees_both_columns(cuda, tactic):
    rows, multiprocessors = (64, 16) if "split" in tactic else (260, 2)
    gpu_templates.Problem(swiglu(128, 72), (rows, 128), multiprocessors=multiprocessors).check(tactic)
