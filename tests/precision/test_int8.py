"""Calibration, TensorRT's cache, the quantised model, and `precision="auto"`."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.api import build_with
from stoker.compiler.options import BuildOptions
from stoker.ir.low_precision import with_native_float8
from stoker.ir.primitives import Map
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.rules import simplify
from stoker.quantize.cache import format_cache, parse_cache
from stoker.quantize.statistics import Histogram
from tests.support.command import command
from tests.support.onnx_models import build as build_for_cpu
from tests.support.onnx_models import floats, parse, reference
from tests.support.precision_models import deep_network, images, l2_error, residual_network, rows


def in_bytes(engine):
    products = (
        layer for layer in engine.layers if layer["precision"] == "int8" and re.search("Conv|MatMul", layer["kind"])
    )
    return {name for layer in products for name in layer["nodes"]}


def error_of(engine, model, feed):
    return l2_error(engine.run(feed)["y"], reference(model)(feed)["y"])


def test_a_residual_network_runs_on_bytes_but_for_its_stem(build):
    model = residual_network()
    engine = build(model, precision="int8", calibration=iter(images(6)), optimization_level=0)
    assert in_bytes(engine) & {"stem", "first", "linear", "head"} == {"first", "linear", "head"}
    assert error_of(engine, model, images(1, seed=1)[0]) < 0.03


def test_a_stem_with_a_large_window_runs_on_bytes_on_a_cpu(build, device):
    model = parse("(float[1,3,16,16] x) => (y) { [stem] y = Conv<strides=[2,2]>(x, w) }", w=floats(16, 3, 7, 7))
    engine = build(model, precision="int8", dynamic_ranges={"x": 4}, optimization_level=0)
    assert ("stem" in in_bytes(engine)) == (device == "cpu")
    assert error_of(engine, model, {"x": floats(1, 3, 16, 16)}) < 0.03


@pytest.mark.parametrize("opset", [9, 18])
def test_the_quantised_model_is_standard_onnx_and_means_what_the_engine_computes(opset, tmp_path):
    path, (feed,) = tmp_path / "quantized.onnx", images(1, seed=1)
    engine = build_for_cpu(residual_network(opset), precision="int8", calibration=images(4), save_quantized=path)
    onnx.checker.check_model(path, full_check=True)
    assert error_of(engine, path, feed) < 2e-3
    assert "first" in in_bytes(build_for_cpu(path, precision="int8"))


def test_fp8_is_multiplied_where_it_can_be_and_means_what_its_saved_model_does(build, device, tmp_path):
    model, path, (feed,) = deep_network(1), tmp_path / "quantized.onnx", rows(1, seed=1)
    engine = build(model, precision="fp8", calibration=rows(4), save_quantized=path, optimization_level=0)
    assert any(layer["precision"] == "fp8" for layer in engine.layers) == (device == "cuda")
    assert 0.01 < error_of(engine, model, feed) < 0.1
    assert error_of(engine, path, feed) < 0.01
    assert error_of(stoker.load(engine.serialize(), device="cpu", trusted=False), path, feed) < 0.01


def test_convolutions_multiply_fp8_too(build, device, tmp_path):
    model, path, (feed,) = residual_network(), tmp_path / "quantized.onnx", images(1, seed=1)
    engine = build(model, precision="fp8", calibration=images(4), save_quantized=path, optimization_level=0)
    in_fp8 = {name for layer in engine.layers if layer["precision"] == "fp8" for name in layer["nodes"]}
    assert ({"first", "linear"} <= in_fp8) == (device == "cuda")
    assert error_of(engine, model, feed) < 0.1
    assert error_of(stoker.load(engine.serialize(), device="cpu", trusted=False), model, feed) < 0.1


def test_fp8_filters_are_decoded_before_winograd_transforms_them():
    model = parse("(float[1,64,56,56] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=floats(64, 64, 3, 3))
    engine = build_for_cpu(model, precision="fp8", dynamic_ranges={"x": 4}, optimization_level=0)
    assert error_of(engine, model, {"x": floats(1, 64, 56, 56)}) < 0.1


def test_a_gpu_rounds_to_fp8_in_one_instruction_as_onnx_does(cuda):
    text = "(float[N] x) => (y) { q = QuantizeLinear(x, one, zero)  y = DequantizeLinear(q, one, zero) }"
    model = parse(text, 19, one=np.float32(1), zero=np.zeros((), ml_dtypes.float8_e4m3fn))
    x = np.float32([*floats(200) * 100, *floats(50) / 100, 0, 17, 19, 464, 1e9, -1e9, np.nan, 2**-10, 3 * 2**-10])
    graph = with_native_float8(simplify(import_model(read_model(model), {}).graph))
    assert Map("to_float8", np.dtype(np.uint8)) in [node.primitive for node in graph.nodes]
    got = build_for_cpu(model, device="cuda").run({"x": x})["y"]
    np.testing.assert_array_equal(got, x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(101), np.int8(-7)])
def test_a_convolution_stores_bytes_for_a_max_pooling(build, zero):
    text = """(float[1,2,8,8] x) => (y) { [conv] a = Conv(x, w)
        b = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)  y = QuantizeLinear(b, step, zero) }"""
    model = parse(text, w=(floats(4, 2, 1, 1) * 4).round(), step=np.float32(0.5), zero=zero)
    feed = {"x": (floats(1, 2, 8, 8) * 40).round() / 4 - 5}
    engine = build(model, optimization_level=0)
    assert [layer["outputs"][0]["dtype"] for layer in engine.layers if "conv" in layer["nodes"]] == [zero.dtype.name]
    np.testing.assert_array_equal(engine.run(feed)["y"], reference(model)(feed)["y"])


def test_a_gpu_stores_fp16_between_layers_of_bytes_but_never_their_raw_sums(cuda):
    text = "(float[N,32] h0) => (y) { [wide] m = MatMul(h0, w)  s = Softmax(m)  t = Mul(s, m)  y = MatMul(t, w) }"
    model = parse(text, w=floats(32, 32))
    engine = build_for_cpu(model, device="cuda", precision="int8", dynamic_ranges={"h0": 4, "t": 25})
    assert [layer["outputs"][0]["dtype"] for layer in engine.layers if "wide" in layer["nodes"]] == ["float16"]
    assert error_of(engine, model, rows(1)[0]) < 0.1


def test_smoothing_rescues_an_activation_with_outlying_channels():
    gains = np.where(np.arange(32) < 2, 300, 1).astype(np.float32)
    model = parse(
        "(float[N,32] h0) => (y) { a = Mul(h0, g)  y = MatMul(a, w) }", g=gains, w=floats(32, 32) / gains[:, None]
    )
    (feed,) = rows(1, seed=1)
    assert error_of(build_for_cpu(model, precision="int8", dynamic_ranges={"a": 1000}), model, feed) > 0.5
    assert error_of(build_for_cpu(model, precision="int8", calibration=rows(20)), model, feed) < 0.05


@pytest.mark.parametrize(
    ("method", "low", "high"), [("minmax", 100, 100), ("percentile", 4.2, 4.7), ("entropy", 3.5, 9)]
)
def test_thresholds_of_a_bell_curve_with_one_outlier(method, low, high):
    histogram = Histogram()
    for part in (floats(1000) / 100, floats(400_000), np.float32([100]), floats(400_000, seed=1)):
        histogram.add(part)
    assert low <= histogram.threshold(method) <= high


def test_pins_choose_the_layers_for_bytes():
    spared = build_for_cpu(deep_network(2), precision="int8", calibration=rows(2), layer_precisions={"dense1": "fp32"})
    picked = build_for_cpu(deep_network(2), calibration=rows(2), layer_precisions={"dense1": "int8"})
    assert in_bytes(spared) & {"dense0", "dense1"} == {"dense0"}
    assert in_bytes(picked) & {"dense0", "dense1"} == {"dense1"}


CACHE = "TRT-8601-EntropyCalibration2\ninput:0: 3c010204\n(Unnamed Layer* 3) [Convolution]_output: 3f800000\n"


@pytest.mark.parametrize(
    "data",
    [
        CACHE.encode(),
        CACHE.encode("utf-8-sig"),
        CACHE.encode("utf-16"),
        CACHE.replace("\n", " \r\n\r\n").encode(),
        CACHE.replace("\n", "\r").encode(),
        ("\n" + CACHE.strip().replace("3c", "3C")).encode(),
        CACHE.encode() + b"\0",
    ],
)
def test_a_cache_is_read_as_people_save_it(data):
    assert parse_cache(data) == pytest.approx({"input:0": 1, "(Unnamed Layer* 3) [Convolution]_output": 127})


@pytest.mark.parametrize(
    "data", [b"", b"TRT-8601-EntropyCalibration2\n", b"x: 7fc00000", b"x: bf800000", b"\x89PNG\xff"]
)
def test_a_broken_cache_is_refused(data):
    with pytest.raises(stoker.OptionError, match="calibration cache"):
        parse_cache(data)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.integers(0, 70), st.integers(0, 9), st.binary(max_size=6))
def test_an_altered_cache_gives_usable_ranges_or_is_refused(start, length, patch):
    whole = format_cache({"input:0": 1.0, "conv": 3.5})
    try:
        ranges = parse_cache(whole[:start] + patch + whole[start + length :])
    except stoker.OptionError:
        return
    assert all(0 <= peak < np.inf for peak in ranges.values())


def test_a_written_cache_gives_the_same_engine_without_samples(tmp_path):
    model, cache, (feed,) = deep_network(2), tmp_path / "model.cache", rows(1, seed=1)
    first = build_for_cpu(model, precision="int8", calibration=rows(4), calibration_cache=cache)
    assert cache.read_text().startswith("TRT-")
    assert parse_cache(cache.read_bytes()).keys() == {"h0", "m0", "h1", "m1", "h2", "y"}
    second = build_for_cpu(model, precision="int8", calibration_cache=cache)
    np.testing.assert_array_equal(first.run(feed)["y"], second.run(feed)["y"])
    assert error_of(second, model, feed) < 0.05
    cache.write_bytes(format_cache({"other": 1.0}))
    with pytest.raises(stoker.OptionError, match="names no tensor of this model"):
        build_for_cpu(model, precision="int8", calibration_cache=cache)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "calibration=.*calibration_cache=.*dynamic_ranges="),
        ({"calibration": []}, "no samples"),
        ({"calibration": "no/such/folder"}, "does not exist"),
        ({"calibration": [*rows(1), {"h0": floats(2, 31)}]}, r"(?s)sample 1 does not fit.*'h0'.*shape"),
        ({"calibration": [{"h0": np.full((1, 32), np.nan, np.float32)}]}, "sample 0 has NaN in input 'h0'"),
        ({"calibration": rows(1), "calibration_method": "kl"}, "minmax, entropy, percentile"),
        ({"dynamic_ranges": {"h9": 1.0}}, "no tensor has that name"),
        ({"dynamic_ranges": {"h0": np.inf}}, "finite"),
        ({"precision": "auto"}, "needs samples"),
        ({"precision": "auto", "calibration": rows(1)}, "at least 2 samples"),
    ],
)
def test_bad_calibration_is_named(options, message):
    with pytest.raises(stoker.StokerError, match=message):
        build_for_cpu(deep_network(1), **{"precision": "int8", **options})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(st.sampled_from('a1: "\\n\n\r\0\xa0é'), max_size=5), min_size=1, max_size=3))
def test_a_cache_holds_any_name(names):
    ranges = dict.fromkeys(names, 127.0)
    assert parse_cache(format_cache(ranges)) == ranges


@pytest.mark.parametrize("factor", [1 / 8, 40])
def test_samples_overrule_a_cache_that_does_not_fit_them(factor, tmp_path, caplog):
    model, cache, (feed,) = deep_network(1), tmp_path / "old.cache", rows(1, seed=1)
    build_for_cpu(model, precision="int8", calibration=[{"h0": rows(1)[0]["h0"] * factor}], calibration_cache=cache)
    before = cache.read_bytes()
    engine = build_for_cpu(model, precision="int8", calibration=iter(rows(4)), calibration_cache=cache)
    assert error_of(engine, model, feed) < 0.05
    assert "old.cache' does not fit the samples" in caplog.text
    assert cache.read_bytes() == before


@pytest.mark.parametrize("samples", [rows(4), [], "no/such/folder"], ids=["fitting", "used up", "missing"])
def test_a_cache_is_kept_unless_samples_speak_against_it(samples, tmp_path, caplog):
    model, cache, (feed,) = deep_network(1), tmp_path / "model.cache", rows(1, seed=1)
    first = build_for_cpu(model, precision="int8", calibration=rows(8), calibration_cache=cache)
    second = build_for_cpu(model, precision="int8", calibration=samples, calibration_cache=cache)
    np.testing.assert_array_equal(first.run(feed)["y"], second.run(feed)["y"])
    assert "does not fit" not in caplog.text


@pytest.mark.parametrize(
    ("gains", "named"),
    [([1, 1, 255, 1], 2), ([255, 1], 0), ([1, 4, 0.5], None), ([0, 0, 1], None), ([0.001, 1, 1], None)],
)
def test_a_sample_far_larger_than_the_others_is_named(gains, named, caplog):
    samples = [{"x": each["x"] * np.float32(gain)} for each, gain in zip(images(len(gains)), gains, strict=True)]
    build_for_cpu(residual_network(), precision="int8", calibration=samples, optimization_level=0)
    found = re.findall(r"In calibration sample (\d+) the input 'x' reaches", caplog.text)
    assert found == ([] if named is None else [str(named)])


def test_a_stray_file_among_the_samples_is_named(tmp_path):
    np.savez(tmp_path / "labels.npz", first=np.arange(5), second=np.arange(5))
    with pytest.raises(stoker.InputError, match=r"labels\.npz"):
        build_for_cpu(deep_network(1), precision="int8", calibration=tmp_path)


@pytest.mark.parametrize("source", ["samples", "cache"])
@pytest.mark.parametrize("gain", [2, 500])
def test_what_reads_a_join_of_very_different_ranges_stays_out_of_bytes(gain, source, tmp_path):
    text = """(float[N,32] h0) => (y) { [first] a = MatMul(h0, u)  large = Mul(a, gain)  both = Concat<axis=0>(large, a)
        r = Relu(both)  [second] y = MatMul(r, u) }"""
    model, (feed,) = parse(text, u=floats(32, 32) / 6, gain=np.float32(gain)), rows(1, seed=1)
    cache = tmp_path / "cache" if source == "cache" else None
    engine = build_for_cpu(model, precision="int8", calibration=rows(8), calibration_cache=cache)
    assert l2_error(engine.run(feed)["y"][16:], reference(model)(feed)["y"][16:]) < 0.05
    assert in_bytes(engine) & {"first", "second"} == ({"first", "second"} if gain == 2 else {"first"})


def nested_network():
    """Both branches name a tensor `h`, and the loop's layer reads the carried value."""
    text = """(float[N,32] h0, bool flag) => (float[N,32] y) {
        start = If(flag) <
            then_branch = a () => (float[N,32] t) { h = Relu(h0)  [yes] t = MatMul(h, u) },
            else_branch = b () => (float[N,32] e) { h = Mul(h0, large)  [no] m = MatMul(h, v)  e = Div(m, large) }>
        last = Loop(rounds, , start) <body = c (int64 i, bool go, float[N,32] state) => (bool on, float[N,32] next) {
            on = Identity(go)  [round] next = Gemm(state, w) }>
        y = local.Dense(last, u) }
        <domain: "local", opset_import: ["": 18]> Dense (x, weights) => (z) { [called] z = MatMul(x, weights) }"""
    weights = {name: floats(32, 32, seed=seed) / 6 for seed, name in enumerate("uvw")}
    return parse(text, large=np.float32(100), rounds=np.array(3), **weights)


def with_flags(samples, flags=(True, False)):
    return [{**sample, "flag": np.array(flag)} for sample in samples for flag in flags]


@pytest.mark.parametrize("source", ["samples", "cache"])
def test_layers_inside_if_loop_and_functions_run_on_bytes(build, source, tmp_path):
    model, path, cache = (
        nested_network(),
        tmp_path / "quantized.onnx",
        tmp_path / "cache" if source == "cache" else None,
    )
    options = {"calibration": with_flags(rows(6)), "calibration_cache": cache, "save_quantized": path}
    engine = build(model, precision="int8", optimization_level=0, **options)
    assert {layer["precision"] for layer in engine.layers if "MatMul" in layer["kind"]} == {"int8"}
    assert in_bytes(engine) >= {"yes", "no", "round"}
    onnx.checker.check_model(path, full_check=True)
    for feed in with_flags(rows(1, seed=1)):
        assert error_of(engine, model, feed) < 0.06
        assert error_of(engine, path, feed) < 0.02


def test_a_branch_that_no_sample_takes_stays_in_floating_point(caplog):
    model = nested_network()
    engine = build_for_cpu(model, precision="int8", calibration=with_flags(rows(6), [True]))
    assert in_bytes(engine) & {"yes", "no"} == {"yes"}
    assert "such as 'no'" in caplog.text
    assert error_of(engine, model, {"h0": floats(16, 32) / 2, "flag": np.array(False)}) < 0.06


def test_made_up_ranges_warn_and_mark_the_engine(caplog):
    engine = build_with(deep_network(1), BuildOptions("cpu", "int8", made_up_range=4.0, optimization_level=0))
    assert engine.header["timing_only"]
    assert "timing alone" in caplog.text


def test_auto_keeps_within_its_budget_on_samples_that_it_held_out():
    model, seen = deep_network(4), []

    def metric(outputs, expected):
        seen.append(expected["y"])
        return l2_error(outputs["y"], expected["y"])

    def trials(tolerance):
        engine = build_for_cpu(model, precision="auto", calibration=iter(rows(8)), tolerance=tolerance, metric=metric)
        record = engine.header["auto"]
        assert (record["calibration_samples"], record["held_out_samples"]) == (6, 2)
        assert record["chosen"]["error"] <= tolerance
        assert error_of(engine, model, rows(1, seed=1)[0]) <= 2 * tolerance
        return {trial["int8_layers"]: trial for trial in record["trials"]}

    everything = trials(0.5)[5]
    assert "ms" in everything
    assert not trials(everything["error"] / 2)[5]["within_budget"]
    assert len({array.tobytes() for array in seen}) == 2


def test_the_command_calibrates_from_a_folder_and_inspect_shows_what_auto_measured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(deep_network(1), "m.onnx")
    (tmp_path / "samples").mkdir()
    np.savez("samples/a.npz", **rows(1)[0])
    np.save("samples/b.npy", rows(2)[1]["h0"])
    assert command("build", "m.onnx", "--device", "cpu", "--precision", "auto", "--calibration", "samples")[0] == 0
    assert "(chosen)" in command("inspect", "m.engine")[1]
