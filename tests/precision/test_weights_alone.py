"""`weights=` rounds the weights in blocks, and leaves the activations as they are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.quantize.blocks import FORMATS, round_in_blocks
from tests.support.onnx_models import build, floats, parse, reference


def error(engine, model, feed):
    expected = reference(model)(feed)["y"]
    return np.linalg.norm(engine.run(feed)["y"] - expected) / np.linalg.norm(expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(FORMATS)), st.integers(1, 300), st.sampled_from([0, 1e-30, 1e-6, 1, 1e8, 1e30]), st.booleans()
)
def test_no_block_errs_by_more_than_a_step(kind, depth, size, has_samples):
    form, weights = FORMATS[kind], floats(5, depth) * np.float32(size)
    codes, scales = round_in_blocks(weights, form, [np.eye(depth)] * has_samples)
    decoded = codes.astype(float) * scales.repeat(form.block, 1)[:, :depth]
    assert np.abs(decoded - weights).max() <= 1.5 * np.abs(weights).max() / form.high


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.015), ("int4", 0.14)])
def test_a_tied_decoder_stays_close(kind, bound, device):
    text = (
        """(int64[T] ids) => (y) { x = Gather(table, ids)  h = MatMul(x, a)  t = Transpose(table)  y = MatMul(h, t) }"""
    )
    model = parse(text, table=floats(40, 136), a=floats(136, 136))
    assert 0 < error(build(model, weights=kind, device=device), model, {"ids": np.array([3, -1])}) < bound


def test_the_engine_is_small_and_verifies():
    model = parse("(float[1,1024] x) => (y) { y = MatMul(x, w) }", w=floats(1024, 1024))
    engine = build(model, weights="int4")
    assert len(engine.serialize()) < model.ByteSize() / 6 and stoker.verify(model, engine)


def test_samples_lower_the_error():
    model, mixing = parse("(float[M,1100] x) => (y) { y = MatMul(x, w) }", w=floats(1100, 24)), floats(30, 1100)
    *samples, other = ({"x": floats(60, 30, seed=seed) @ mixing} for seed in range(3))
    plain, fitted = (build(model, weights="int4", calibration=given) for given in (None, iter(samples)))
    assert error(fitted, model, other) < error(plain, model, other) / 3


def test_a_convolution_takes_int8_and_a_pinned_node_nothing():
    model = parse("(float[1,32,5,5] x) => (y) { y = Conv(x, w) }", w=floats(32, 32, 3, 3))
    feed = {"x": floats(1, 32, 5, 5)}
    assert 1e-4 < error(build(model, weights="int4"), model, feed) < 0.02
    assert error(build(model, weights="int4", layer_precisions={"*": "fp32"}), model, feed) < 1e-5


def test_a_misspelt_type_is_refused():
    with pytest.raises(stoker.StokerError, match="Did you mean 'int4'"):
        build(parse("(float[1] x) => (y) { y = Relu(x) }"), weights="uint4")
