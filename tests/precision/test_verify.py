"""`stoker verify` passes sound engines, and names the layer in which a fault was planted."""

import json
import shlex

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.compiler.auto import DEFAULT_TOLERANCE, relative_error
from stoker.verification.comparison import Bar, compare, compare_all
from tests.support.case_models import case_model
from tests.support.command import command
from tests.support.onnx_models import build as build_for_cpu
from tests.support.onnx_models import floats, parse, reference
from tests.support.precision_models import deep_network, images, plugin_detector, residual_network, rows

DEPTH = 7


@pytest.mark.parametrize("name", ["boolean_mask_select", "mobilenet_ssd_nms", "while_loop_exit_on_data"])
def test_sound_engines_pass_on_made_up_inputs(name, tmp_path):
    assert stoker.verify(case_model(name, tmp_path)[0], device="cpu", optimization_level=0).passed


def test_each_corner_of_a_profile_is_run(device):
    shapes = {"h0": ((1, 32), (4, 32), (9, 32))}
    report = stoker.verify(deep_network(2), device=device, precision="fp16", shapes=shapes, optimization_level=0)
    assert report
    assert sorted(run.shapes["h0"][0] for run in report.runs) == [1, 4, 9]
    assert report.runs[0].outputs[0].cosine > 0.9999


def test_a_sound_int8_engine_passes():
    engine = build_for_cpu(residual_network(), precision="int8", calibration=images(6))
    assert stoker.verify(residual_network(), engine, inputs=images(2, seed=1))


@pytest.mark.parametrize("layer", range(DEPTH))
def test_an_overflow_is_named(layer):
    model = deep_network(DEPTH, scaled=layer, factor=6e4)
    fault = stoker.verify(model, build_for_cpu(model, precision="fp16"), inputs=rows(1)).fault
    assert (fault.node, fault.cause) == (f"dense{layer}", "overflow")
    assert "--calibration" in fault.cure


@pytest.mark.parametrize("layer", range(DEPTH))
def test_a_bad_scale_is_named(layer):
    model, tensor = deep_network(DEPTH), f"h{layer + 1}"
    peak, cause = (0.3, "saturation") if layer % 2 else (900, "rounding")
    engine = build_for_cpu(model, precision="int8", calibration=rows(8), dynamic_ranges={tensor: peak})
    fault = stoker.verify(model, engine, inputs=rows(1)).fault
    assert (fault.node, fault.tensor, fault.cause) == (f"dense{layer}", tensor, cause)


@pytest.mark.parametrize("layer", range(DEPTH))
def test_a_layer_that_computes_something_else_is_named(layer):
    precision, factor = ("fp16", 1.1) if layer % 2 else ("fp32", 1.01)
    engine = build_for_cpu(deep_network(DEPTH, scaled=layer, factor=factor), precision=precision)
    fault = stoker.verify(deep_network(DEPTH), engine.serialize(), inputs=rows(1), device="cpu").fault
    assert (fault.node, fault.nodes, fault.cause) == (f"dense{layer}", (f"dense{layer}", f"act{layer}"), "wrong result")


def test_a_fault_is_found_in_one_of_several_merged_products(build):
    def attention(factor):
        text = """(float[2,5,16] x) => (y) { [q] a = MatMul(x, u)  [k] b = MatMul(x, v)  [v] c = MatMul(x, w)
            t = Transpose<perm=[0,2,1]>(b)  s = MatMul(a, t)  p = Softmax(s)  y = MatMul(p, c) }"""
        return parse(text, u=floats(16, 16) / 8, v=floats(16, 16, seed=1) / factor, w=floats(16, 16, seed=2))

    assert stoker.verify(attention(8), build(attention(6), optimization_level=0)).fault.node == "k"


def test_nan_never_passes_even_where_onnxruntime_agrees():
    report = stoker.verify(parse("(float[40] x) => (y) { [root] r = Sqrt(x)  y = Neg(r) }"), device="cpu")
    assert not report
    assert (report.fault.node, report.fault.cause) == ("root", "invalid input")


def test_detections_may_come_in_another_order_but_not_be_others():
    boxes = floats(1, 20, 4)

    def passes(got, is_ranked=True):
        return compare("boxes", got, boxes, Bar(1e-3), is_chosen=is_ranked, is_ranked=is_ranked).passed

    assert passes(boxes[:, ::-1])
    assert not passes(boxes[:, ::-1], is_ranked=False)
    assert not passes(boxes[:, :, ::-1])
    assert not passes(boxes[:, :15])


def head(gain, layout="y = Identity(j)"):
    """Boxes in pixels beside scores, which are multiplied by `gain`."""
    text = f"""(float[1,16,8,8] x) => (y) {{ b = Conv(x, u)  l = Conv(x, v)  p = Sigmoid(l)  [scale] s = Mul(p, gain)
        j = Concat<axis=1>(b, s)  {layout} }}"""
    arrays = {"u": 60 * floats(4, 16, 1, 1), "v": floats(3, 16, 1, 1) / 4, "rows": np.array([1, 7, 64])}
    return parse(text, gain=np.float32(gain), **arrays)


@pytest.mark.parametrize("layout", ["y = Identity(j)", "r = Reshape(j, rows)  y = Transpose<perm=[0,2,1]>(r)"])
@pytest.mark.parametrize(("precision", "gain"), [("fp32", 0.99), ("fp16", 0.9), ("int8", 0.5)])
def test_wrong_scores_do_not_hide_beside_large_boxes(precision, gain, layout):
    samples = [{"x": floats(1, 16, 8, 8, seed=seed)} for seed in range(3)]
    sound, broken = (build_for_cpu(head(g, layout), precision=precision, calibration=samples) for g in (1, gain))
    assert stoker.verify(head(1, layout), sound, inputs=samples)
    report = stoker.verify(head(1, layout), broken, inputs=samples)
    assert not report
    assert "along axis" in str(report)
    assert report.fault.node == "scale" or "scale" in report.fault.nodes


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 11), st.booleans(), st.integers(0, 99))
def test_any_column_of_very_different_ones_is_judged(column, by_norm, seed):
    want = floats(64, 12, seed=seed) * np.logspace(-1, 3, 12, dtype=np.float32)
    got, bar = want * (1 + floats(64, 12, seed=seed + 1) / 300), Bar(0.15 if by_norm else 2e-2, by_norm)
    assert compare("y", got, want, bar, is_chosen=False, is_ranked=False).passed
    got[:, column] = 0
    assert not compare("y", got, want, bar, is_chosen=False, is_ranked=False).passed


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from([1, 2, 3, 8, 50]),
    st.sampled_from([2, 10, 1000]),
    st.sampled_from([0, 0.01, 1]),
    st.sampled_from([lambda x: x, lambda x: np.maximum(x, 0), lambda x: 1 / (1 + np.exp(-x))]),
    st.integers(0, 99),
)
def test_channels_that_are_small_by_chance_raise_no_alarm(count, width, variety, function, seed):
    logits = 3 * (floats(width, seed=seed) + variety * floats(count, width, seed=seed))
    got, want = function(logits + floats(count, width, seed=seed + 1) / 300), function(logits)
    if np.abs(got - want).max() <= 2e-2 * np.abs(want).max():
        assert compare("y", got, want, Bar(2e-2), is_chosen=False, is_ranked=False).passed


def test_auto_judges_each_channel_too():
    want = floats(64, 6) * np.float32([500, 500, 500, 500, 1, 1])
    assert relative_error({"y": want * np.float32([1, 1, 1, 1, 0, 1])}, {"y": want}) > DEFAULT_TOLERANCE


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_model_with_a_plugin_node_is_checked(precision):
    report = stoker.verify(plugin_detector(), build_for_cpu(plugin_detector(), precision=precision))
    assert report
    assert report.evaluated == ("EfficientNMS_TRT",)
    assert "Stoker's own definitions stood in" in str(report)
    report = stoker.verify(plugin_detector(), build_for_cpu(plugin_detector(threshold=2), precision=precision))
    assert not any(output.passed for output in report.runs[0].outputs)
    assert report.fault.node == "nms"


def test_a_count_of_detections_may_differ_by_one_at_the_threshold():
    def outputs(count):
        scores = np.linspace(0.9, 0.3, 50, dtype=np.float32) * (np.arange(50) < count)
        return {"count": np.int32([[count]]), "scores": scores[None]}

    def verdicts(got):
        return [each.passed for each in compare_all(got, outputs(8), Bar(2e-2), chosen=got, ranked=got)]

    assert verdicts(outputs(7)) == [True, True]
    assert verdicts(outputs(4)) == [False, False]
    assert verdicts(outputs(8) | {"count": np.int32([[7]])}) == [False, True]


def test_the_command_fails_saves_the_fault_and_offers_a_cure_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(deep_network(2, scaled=1, factor=6e4), "m.onnx")
    np.save("x.npy", rows(1)[0]["h0"])
    arguments = ["verify", "m.onnx", "--device", "cpu", "--precision", "fp16", "--input", "x.npy"]
    status, out, _ = command(*arguments, "--json", "--save-fault", "fault.onnx")
    fault = json.loads(out)["fault"]
    assert (status, fault["node"]) == (1, "dense1")
    assert [node.name for node in onnx.load("fault.onnx").graph.node] == ["dense1", "act1"]
    assert reference("fault.onnx")(dict(np.load("fault.inputs.npz")))["h2"].max() > 65504
    assert command(*arguments, *shlex.split(fault["cure"].partition("Or: Build with ")[2].partition(" (")[0]))[0] == 0


def test_the_command_checks_a_saved_engine_against_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(deep_network(1), "m.onnx")
    onnx.save(residual_network(), "other.onnx")
    build_for_cpu("m.onnx").save("m.engine")
    assert command("verify", "m.onnx", "--engine", "m.engine")[0] == 0
    assert command("verify", "m.engine", "--model", "m.onnx")[0] == 0
    assert "--engine" in command("verify", "m.engine")[2]
    assert "not built from this model" in command("verify", "other.onnx", "--engine", "m.engine")[2]
