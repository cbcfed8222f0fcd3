"""FP16 that is safe by default, BF16, and pins."""

import json

import numpy as np
import onnx
import pytest

import stoker
from tests.support.case_models import case_model
from tests.support.command import command
from tests.support.onnx_models import assert_matches, assert_same, floats, parse, reference
from tests.support.onnx_models import build as build_for_cpu
from tests.support.precision_models import deep_network, l2_error, rows


@pytest.mark.parametrize("name", ["layernorm_overflows_fp16", "paddle_l2_reduce_chain"])
def test_squares_and_sums_stay_wide(build, name, tmp_path):
    path, data_sets = case_model(name, tmp_path)
    inputs, expected = data_sets[0]
    assert_same(build(path, precision="fp16", optimization_level=0).run(inputs), expected, 2e-2)


@pytest.mark.parametrize("outputs", ["y", "y, p"], ids=["fused", "spelt out"])
def test_a_mask_of_the_lowest_float_keeps_its_meaning(build, outputs):
    text = f"""(float[2,6,16] x, int64[2,1,6] mask) => ({outputs}) {{
        q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, k)
        m = Cast<to=1>(mask)  n = Sub(one, m)  b = Mul(n, lowest)  t = Add(s, b)  p = Softmax(t)  y = MatMul(p, q) }}"""
    model = parse(text, w=floats(16, 16) / 8, one=np.float32(1), lowest=np.finfo(np.float32).min)
    feed = {"x": floats(2, 6, 16), "mask": np.array([[[1, 1, 1, 1, 0, 0]], [[0] * 6]])}
    assert_same(build(model, precision="fp16", optimization_level=0).run(feed), reference(model)(feed), 2e-2)


def test_a_cpu_rounds_where_a_gpu_does_and_says_that_it_is_no_faster(cuda, caplog):
    model, (feed,) = deep_network(), rows(1)
    gpu, cpu = (build_for_cpu(model, device=device, precision="fp16").run(feed)["y"] for device in ("cuda", "cpu"))
    assert l2_error(cpu, gpu) < l2_error(cpu, reference(model)(feed)["y"]) / 2 < 2e-3
    assert "no faster" in caplog.text


def test_coordinates_after_the_last_product_are_not_rounded():
    text = """(float[N,32] x) => (y, peak) { m = MatMul(x, w)  s = Sigmoid(m)  c = Add(s, grid)
        peak = ReduceMax<keepdims=0>(c)  y = Transpose(c) }"""
    model = parse(text, w=floats(32, 8) / 6, grid=np.arange(8, dtype=np.float32) * 600)
    assert_matches(model, {"x": floats(4, 32)}, tolerance=1e-6, precision="fp16")


def test_samples_keep_what_would_overflow_wide_also_when_the_code_is_made_again():
    model, (feed,) = deep_network(scaled=2, factor=5e4), rows(1, seed=1)
    assert not np.isfinite(build_for_cpu(model, precision="fp16").run(feed)["y"]).all()
    engine = assert_matches(model, feed, tolerance=2e-2, precision="fp16", calibration=rows(2))
    assert [layer["outputs"][0]["dtype"] for layer in engine.layers if "dense0" in layer["nodes"]][-1] == "float16"
    again = stoker.load(engine.serialize(), device="cpu", trusted=False)
    assert_same(again.run(feed), reference(model)(feed), 2e-2)


def products(engine):
    kinds = {"Conv", "MatMul", "Attention"}
    return {
        name: layer["precision"]
        for layer in engine.layers
        if kinds & {*layer["kind"].split(" + ")}
        for name in layer["nodes"]
    }


def gated(spelling):
    text = f"""(float[32,32] x) => (y) {{ [up] a = MatMul(x, u)  b = MatMul(x, v)
        {spelling}  [down] y = MatMul(g, w) }}"""
    arrays = {"zero": np.float32(0), "six": np.float32(6), "last": np.array([-1]), "rounds": np.array(2)}
    return parse(text, u=floats(32, 32), v=floats(32, 32, seed=1), w=floats(32, 32, seed=2), **arrays)


@pytest.mark.parametrize(
    "spelling",
    [
        "g = Mul(a, b)",
        "s = Sigmoid(a)  t = Mul(a, s)  g = Mul(t, b)",
        "t = HardSwish(a)  g = Mul(b, t)",
        "r = Relu(a)  g = Mul(r, a)",
        "t = Mul(a, x)  g = LeakyRelu(t)",
        "m = ReduceMax(a, last)  g = Mul(m, b)",
        "t = Transpose(b)  g = MatMul(a, t)",
        "t = Mul(a, b)  c = Less(a, zero)  g = Where(c, a, t)",
        "t = Mul(a, b)  g = Min(t, six)",
    ],
)
def test_a_product_of_two_activations_does_not_overflow(build, spelling):
    model, feed = gated(spelling), {"x": 200 * floats(32, 32, seed=3)}
    engine = build(model, precision="fp16", optimization_level=0)
    assert_same(engine.run(feed), reference(model)(feed), 1e-2)
    assert (products(engine)["up"], products(engine)["down"]) == ("fp16", "bf16")


def test_a_product_that_a_loop_carries_does_not_overflow():
    spelling = """last_state, rows = Loop(rounds, , a) <body = f (int64 i, bool go, float[32,32] h) => (on, next, row) {
        on = Identity(go)  row = MatMul(h, w)  next = Mul(a, b) }>  g = Gather(rows, last)"""
    assert_matches(gated(spelling), {"x": 200 * floats(32, 32, seed=3)}, tolerance=1e-2, precision="fp16")


@pytest.mark.parametrize(
    "spelling",
    [
        "s = Sigmoid(a)  g = Mul(s, b)",
        "g = HardSwish(a)",
        "s = Clip(a, zero, six)  g = Mul(s, b)",
        "e = Erf(a)  s = Add(e, six)  g = Mul(a, s)",
        "c = Less(a, zero)  s = Cast<to=1>(c)  g = Mul(s, b)",
        "s = Softmax(a)  g = MatMul(s, b)",
        "t = Mul(a, b)  g = LpNormalization(t)",
        "g = Softsign(a)",
    ],
)
def test_a_bounded_gate_or_a_normalised_product_stays_in_fp16(spelling):
    assert products(build_for_cpu(gated(spelling), precision="fp16"))["down"] == "fp16"


@pytest.mark.parametrize("target", ["sm_53", "sm_90"])
def test_a_gate_compiles_for_gpus_with_and_without_bf16(target, caplog):
    pytest.importorskip("triton")
    engine = stoker.build(gated("g = Mul(a, b)"), precision="fp16", target=target, optimization_level=0)
    assert products(engine)["down"] == "bf16"
    assert not [record.getMessage() for record in caplog.records if record.module in ("compile", "tasks")]


def test_samples_return_a_small_product_to_fp16():
    engine = build_for_cpu(gated("g = Mul(a, b)"), precision="fp16", calibration=[{"x": floats(32, 32)}])
    assert products(engine)["down"] == "fp16"


def test_a_log_spectrogram_keeps_its_faint_bands(build):
    phases = np.pi * np.arange(1, 17)[:, None, None] * np.arange(64) / 32
    real, imaginary = (np.float32(wave(phases) * np.hanning(64)) for wave in (np.cos, np.sin))
    text = """(float[1,1,256] x) => (y) { a = Conv<strides=[32]>(x, real)  b = Conv<strides=[32]>(x, imaginary)
        c = Mul(a, a)  d = Mul(b, b)  e = Add(c, d)  f = Max(e, floor)  g = Log(f)  [head] y = Conv(g, w) }"""
    model = parse(text, real=real, imaginary=imaginary, floor=np.float32(1e-10), w=floats(16, 16, 1))
    feed = {"x": np.float32(np.sin(np.arange(256) / 5) + 1e-4 * floats(1, 1, 256))}
    engine = build(model, precision="fp16", optimization_level=0)
    assert_same(engine.run(feed), reference(model)(feed), 5e-3)
    assert products(engine)["head"] == "fp16"


@pytest.mark.parametrize(("gain", "precision"), [(0.2, "fp16"), (20, "fp32")])
def test_a_nearly_binary_mask_is_right_at_its_edges(gain, precision):
    text = "(float[1,16,32,32] x) => (y) { [first] a = Conv(x, u)  b = Relu(a)  c = Conv(b, w)  y = Sigmoid(c) }"
    model = parse(text, u=floats(16, 16, 1, 1), w=gain * floats(1, 16, 1, 1))
    engine = assert_matches(model, {"x": floats(1, 16, 32, 32)}, tolerance=5e-3, precision="fp16")
    assert products(engine)["first"] == precision


def test_depthwise_taps_that_cancel_are_not_rounded_on_the_way_to_probabilities(build):
    taps = 30 * floats(8, 1, 3, 3)
    taps -= taps.mean((2, 3), keepdims=True)
    text = "(float[1,8,6,6] x) => (y) { a = Conv<group=8>(x, taps)  b = Conv(a, w)  y = Softmax<axis=1>(b) }"
    model, feed = parse(text, taps=taps, w=floats(8, 8, 1, 1)), {"x": np.full((1, 8, 6, 6), 16, np.float32)}
    assert_same(build(model, precision="fp16", optimization_level=0).run(feed), reference(model)(feed), 5e-3)


def test_taps_that_are_not_rounded_keep_the_depthwise_kernel(cuda):
    taps = 30 * floats(8, 1, 7, 7)
    taps -= taps.mean((2, 3), keepdims=True)
    text = """(float[1,8,9,9] x) => (y) { a = Conv(x, w)  b = Conv<group=8>(a, taps)  c = Conv(b, v)
        y = Softmax<axis=1>(c) }"""
    model = parse(text, w=floats(8, 8, 1, 1), taps=taps, v=floats(8, 8, 1, 1) / 300)
    engine, feed = stoker.build(model, device="cuda", precision="fp16"), {"x": floats(1, 8, 9, 9)}
    assert any("depthwise" in layer["tactic"] for layer in engine.layers)
    assert_same(engine.run(feed), reference(model)(feed), 5e-3)


def test_a_model_stored_in_fp16_has_its_squares_widened(build):
    text = """(float16[3,32] x) => (y) { m = MatMul(x, w)  s = Mul(m, m)  a = ReduceMean(s, last)  r = Sqrt(a)
        y = Div(m, r) }"""
    x, w = (400 * floats(3, 32)).astype(np.float16), floats(32, 32).astype(np.float16)
    product = x.astype(np.float32) @ w
    got = build(parse(text, w=w, last=np.array([-1])), optimization_level=0).run({"x": x})["y"]
    assert l2_error(got, product / np.sqrt((product**2).mean(1, keepdims=True))) < 2e-3


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_other_precisions_run_everywhere(build, precision):
    model, (feed,) = deep_network(depth=2), rows(1)
    engine = build(model, precision=precision, optimization_level=0)
    assert l2_error(engine.run(feed)["y"], reference(model)(feed)["y"]) < 3e-2


def test_bf16_rounds_what_is_multiplied_but_not_the_shortcut_beside_it(build):
    text = """(float[B,S,32] x) => (y) { n = LayerNormalization(x, gain)
        m = MatMul(n, w)  t = Tanh(m)  p = MatMul(t, faint)  y = Add(p, n) }"""
    model = parse(text, gain=floats(32), w=floats(32, 32), faint=floats(32, 32) / 1000)
    engine, feed = build(model, precision="bf16", optimization_level=0), {"x": floats(2, 5, 32)}
    assert l2_error(engine.run(feed)["y"], reference(model)(feed)["y"]) < 2e-4
    assert [layer["kind"] for layer in engine.layers] == ["Reduce", "MatMul", "MatMul"]


def test_pins_survive_fusion(build):
    model, (feed,) = deep_network(depth=3, scaled=1, factor=5e4), rows(1)
    pins = {"*": "fp32", "dense0": "fp16", "act0": "fp16"}
    engine = build(model, precision="fp16", layer_precisions=pins, optimization_level=0)
    assert 1e-5 < l2_error(engine.run(feed)["y"], reference(model)(feed)["y"]) < 5e-3


def test_an_output_type_rounds_even_in_an_fp32_engine():
    model = parse("(float[N] x) => (y) { [scale] s = Mul(x, k)  y = Mul(s, k) }", k=np.float32(3))
    got = build_for_cpu(model, layer_output_types={"scale": "fp16"}).run({"x": floats(9)})["y"]
    np.testing.assert_array_equal(got, (floats(9) * 3).astype(np.float16).astype(np.float32) * 3)


def test_a_pin_that_matches_nothing_or_names_no_type_is_an_error():
    with pytest.raises(stoker.OptionError, match=r"'dense9' matches no node.*Did you mean"):
        build_for_cpu(deep_network(), layer_precisions={"dense9": "fp32"})
    with pytest.raises(stoker.OptionError, match="fp64"):
        build_for_cpu(deep_network(), layer_precisions={"dense0": "fp64"})


def test_inspect_shows_the_pins_of_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(deep_network(depth=2), "m.onnx")
    assert command("build", "m.onnx", "--device", "cpu", "--precision", "fp16", "--pin", "dense?=fp32")[0] == 0
    assert "pinned dense1: precision fp32" in command("inspect", "m.engine")[1]
    assert set(json.loads(command("inspect", "m.engine", "--json")[1])["pins"]) == {"dense0", "dense1"}
