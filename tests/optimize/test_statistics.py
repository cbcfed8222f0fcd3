"""Normalisations whose statistics are taken in one pass, by a layer of their own."""

import numpy as np
import pytest

from tests.support.onnx_models import assert_matches, assert_same, build, floats, parse

GROUPS = """(float[N,4,H,W] x) => (y) {
    a = Conv(x, w)  s = Shape(a)  g = Reshape(a, groups)  n = InstanceNormalization(g, one, zero)  r = Reshape(n, s)
    m = Mul(r, gain)  e = Sigmoid(m)  u = Mul(m, e)  y = Conv(u, v) }"""
ARRAYS = {
    "w": floats(24, 4, 1, 1),
    "v": floats(2, 24, 1, 1),
    "groups": [0, 4, -1],
    "one": np.ones(4, np.float32),
    "zero": np.zeros(4, np.float32),
    "gain": floats(24, 1, 1),
}


def test_a_group_norm_reads_a_convolutions_result_twice(device):
    shapes = {"x": ((1, 4, 1, 1), (2, 4, 12, 13), (2, 4, 16, 16))}
    feeds = [{"x": floats(*shape)} for shape in ((2, 4, 12, 13), (1, 4, 3, 2))]
    engine = assert_matches(parse(GROUPS, **ARRAYS), *feeds, device=device, shapes=shapes)
    (statistics,) = (layer for layer in engine.layers if "Reduce" in layer["kind"])
    assert statistics["tactic"].startswith("chunked") and len(engine.layers) <= 4


@pytest.mark.parametrize("channels", [1, 16])
def test_a_variance_keeps_its_digits_beside_a_large_mean_and_an_outlier(device, channels):
    text = "(float[1,1,35,1000] x) => (y) { a = Conv(x, w)  y = InstanceNormalization(a, one, zero) }"
    text = text.replace("35,1000", "35,1000" if channels == 1 else "35,30")
    one = np.ones(channels, np.float32)
    model = parse(text, w=one.reshape(-1, 1, 1, 1), one=one, zero=0 * one)
    x = floats(1, 1, 35, 1000 if channels == 1 else 30) + np.float32(1000)
    x[0, 0, 0, 0] = 1100
    exact = (x - x.mean(dtype=np.float64)) / np.sqrt(x.var(dtype=np.float64) + 1e-5)
    engine = build(model, device=device)
    assert any(layer["tactic"].startswith("chunked") for layer in engine.layers)
    assert_same(engine.run({"x": x}), {"y": exact.repeat(channels, 1).astype(np.float32)}, 1e-5)
