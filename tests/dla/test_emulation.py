"""Engines that emulate the DLA, INT8 scales, and placement through TensorRT's API."""

import json

import numpy as np
import onnx
import pytest

import stoker
import stoker.dla
import stoker.tensorrt as trt
from stoker.quantize.cache import parse_cache
from tests.cases import write_case
from tests.support.command import command
from tests.support.dla import model_of
from tests.support.onnx_models import assert_same, build, floats, reference

SHAPE = (1, 4, 8, 8)
BRANCHES = model_of(
    SHAPE,
    """a = Conv(x, w) small = Relu(a) large = Conv<pads=[1, 1, 1, 1]>(x, v) both = Concat<axis=1>(small, large)
       pool = MaxPool<kernel_shape=[2, 2]>(both) y = Erf(pool)""",
    w=(4, 4, 1, 1),
    v=(4, 4, 3, 3),
)
SAMPLES = [{"x": floats(*SHAPE, seed=seed)} for seed in range(6)]


def data_sets(folder):
    for data_set in sorted(folder.glob("test_data_set_*")):
        tensors = map(onnx.load_tensor, data_set.glob("input_*.pb"))
        yield {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("time_folded_into_batch", ["frames", "logits"]),
        ("mobilenet_ssd_nms", ["all_boxes", "all_scores"]),
        ("tiny_yolov3_topk", ["all_scores", "scores"]),
    ],
)
def test_emulated_engines_are_right_frame_after_frame(name, outputs, tmp_path):
    write_case(name, tmp_path)
    frames = [{key: x[:1] for key, x in feed.items()} for feed in data_sets(tmp_path)]
    shapes = {key: x.shape for key, x in frames[0].items()}
    engine = build(tmp_path / "model.onnx", dla="jetson-xavier", precision="fp16", shapes=shapes)
    assert {layer.get("device") for layer in engine.layers if "Conv" in layer["kind"]} == {"DLA, emulated"}
    for frame in frames * 2:
        actual, expected = engine.run(frame), reference(tmp_path / "model.onnx")(frame)
        assert_same({key: actual[key] for key in outputs}, {key: expected[key] for key in outputs}, 2e-2)
    assert stoker.verify(tmp_path / "model.onnx", engine, inputs=frames)


def test_the_dlas_results_lie_on_its_number_grid():
    model, x = model_of(SHAPE, "y = Conv(x, w)", w=(4, 4, 3, 3)), SAMPLES[0]
    exact = reference(model)(x)["y"]
    halves = build(model, dla="jetson-orin", precision="fp16").run(x)["y"]
    np.testing.assert_array_equal(halves, halves.astype(np.float16))
    np.testing.assert_allclose(halves, exact, atol=2e-2)
    engine = build(model, dla="jetson-orin", precision="int8", dynamic_ranges={"x": 4.0, "y": 12.7})
    steps = engine.run(x)["y"] / np.float32(0.1)
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-4)
    np.testing.assert_allclose(steps / 10, exact.clip(-12.8, 12.7), atol=0.25)


def test_inspect_and_verify_say_that_it_is_emulated(tmp_path):
    onnx.save(BRANCHES, tmp_path / "m.onnx")
    np.savez(tmp_path / "sample.npz", **SAMPLES[0])
    options = [
        "--dla",
        "jetson-orin",
        "--precision",
        "int8",
        "--calibration",
        tmp_path / "sample.npz",
        "--device",
        "cpu",
    ]
    status, _, log = command(
        "build", tmp_path / "m.onnx", "-o", tmp_path / "m.engine", "--place", "small=GPU", *options
    )
    assert (status, "[GpuLayer] RELU: small" in log, "emulated" in log) == (0, True, True)
    shown = command("inspect", tmp_path / "m.engine", "--profile").out
    assert "large" in shown
    assert all("[DLA, emulated]" in line for line in shown.splitlines() if "large" in line)
    assert "their times are not a DLA's" in shown
    assert command("verify", tmp_path / "m.onnx", "--samples", tmp_path / "sample.npz", *options).status == 0


def test_an_int8_export_has_scales_that_obey_the_rules(tmp_path):
    onnx.save(BRANCHES, tmp_path / "m.onnx")
    (tmp_path / "samples").mkdir()
    for number, sample in enumerate(SAMPLES):
        np.savez(tmp_path / "samples" / str(number), **sample)
    export = ["dla", tmp_path / "m.onnx", "--precision", "int8", "--export", tmp_path / "out"]
    status, _, err = command(*export)
    assert (status, "--calibration" in err) == (1, True)
    assert command(*export, "--calibration", tmp_path / "samples", "--calibration-method", "minmax").status == 0
    ranges = parse_cache((tmp_path / "out" / "calibration.cache").read_bytes())
    assert len({ranges[name] for name in ("small", "large", "both", "pool")}) == 1
    assert ranges["x"] == pytest.approx(max(np.abs(sample["x"]).max() for sample in SAMPLES), rel=1e-2)
    assert "--calib=calibration.cache" in (tmp_path / "out" / "trtexec.sh").read_text()


HEAD = "boxes = Conv(x, large) logits = Conv(x, small) scores = Sigmoid(logits)"


def detector(tail):
    weights = floats(4, 4, 1, 1)
    arrays = {"large": 40 * weights, "small": weights / 2, "both": np.concatenate([40 * weights, weights / 8])}
    arrays |= {"gains": np.repeat(np.float32([300, 1]), 4).reshape(8, 1, 1), "one": np.float32(1)}
    arrays |= {"after": np.array([0, 0, 0, 0, 0, 4, 0, 0]), "before": np.array([0, 4, 0, 0, 0, 0, 0, 0])}
    return model_of(SHAPE, f"{HEAD} {tail}", **arrays)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Concat<axis=1>(boxes, scores)",
        "j = Concat<axis=1>(boxes, scores) r = Relu(j) y = MaxPool<kernel_shape=[2, 2]>(r)",
        "a = Pad(boxes, after) b = Pad(scores, before) y = Add(a, b)",
        "j = Concat<axis=1>(scores, scores) y = Mul(j, gains)",
        "y = Conv(x, both)",
    ],
)
def test_int8_keeps_a_detectors_scores_beside_its_boxes(tail):
    model = detector(tail)
    engine = build(model, dla="jetson-orin", precision="int8", calibration=SAMPLES)
    np.testing.assert_allclose(engine.run(SAMPLES[0])["y"][:, 4:], reference(model)(SAMPLES[0])["y"][:, 4:], atol=0.04)


@pytest.mark.parametrize("shape", [(1, 4, 8, 8), (8, 1), (8,)])
def test_int8_does_not_round_offsets_to_the_scale_of_their_grid(shape):
    grid = np.linspace(0, 6, np.prod(shape), dtype=np.float32).reshape(shape)
    text = "logits = Conv(x, w) offsets = Sigmoid(logits) cells = Add(offsets, grid) y = Mul(cells, stride)"
    model = model_of(SHAPE, text, w=floats(4, 4, 1, 1) / 8, grid=grid, stride=np.float32(32))
    engine = build(model, dla="jetson-orin", precision="int8", calibration=SAMPLES)
    # One step of a byte for y would be 1.7.
    np.testing.assert_allclose(engine.run(SAMPLES[0])["y"], reference(model)(SAMPLES[0])["y"], atol=0.5)


def test_a_detectors_head_is_its_last_three_convolutions():
    text = "a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) d = Conv(c, w) y = Add(d, grid)"
    plan = stoker.dla.plan(model_of(SHAPE, text, w=(4, 4, 1, 1), grid=SHAPE), precision="int8")
    assert plan.with_ranges(dict.fromkeys("xabcdy", 4.0)).scales.ranges.keys() == {"x", "a"}


def test_a_gate_does_not_get_the_scale_of_what_it_gates():
    plan = stoker.dla.plan(detector("g = Mul(boxes, scores) y = Conv(g, small)"), precision="int8")
    ranges = {"x": 4.0, "boxes": 300.0, "logits": 5.0, "g": 200.0, "y": 250.0}
    assert plan.with_ranges(ranges).scales.ranges == ranges


@pytest.mark.parametrize(("peak", "withheld"), [(1.5, set()), (6.0, {"gate"}), (100.0, {"a"})])
def test_a_silu_keeps_enough_steps(peak, withheld):
    model = model_of(SHAPE, "a = Conv(x, w) gate = Sigmoid(a) b = Mul(a, gate) y = Conv(b, w)", w=(4, 4, 1, 1))
    ranges = {"x": 4.0, "a": peak, "gate": 1.0, "b": peak, "y": peak}
    scales = stoker.dla.plan(model, precision="int8").with_ranges(ranges).scales
    assert scales.withheld.keys() == withheld


def test_the_plan_and_the_export_keep_such_a_join_in_fp16(tmp_path):
    onnx.save(detector("j = Concat<axis=1>(boxes, scores) y = Relu(j)"), tmp_path / "m.onnx")
    np.savez(tmp_path / "sample.npz", **SAMPLES[0])
    arguments = ["dla", tmp_path / "m.onnx", "--precision", "int8", "--calibration", tmp_path / "sample.npz"]
    assert "Kept in FP16\n  j (Concat), y (Relu)\n    Why: 'j' joins" in command(*arguments).out
    assert command(*arguments, "--export", tmp_path / "out").status == 0
    ranges = parse_cache((tmp_path / "out" / "calibration.cache").read_bytes())
    assert ranges.keys() == {"x", "boxes", "logits", "scores"}
    assert ranges["scores"] <= 1
    plan = json.loads((tmp_path / "out" / "plan.json").read_text())
    assert [layer["name"] for layer in plan["layers"] if layer["precision"] == "int8"] == ["boxes", "logits"]
    assert plan["exported_fp16"] == ["j", "y"]


def test_qdq_nodes_become_the_calibration_cache(tmp_path):
    body = """xq = QuantizeLinear(x, fine, zero) xd = DequantizeLinear(xq, fine, zero)
              wd = DequantizeLinear(w, fine, zero) conv = Conv(xd, wd) relu = Relu(conv)
              rq = QuantizeLinear(relu, coarse, zero) y = DequantizeLinear(rq, coarse, zero)"""
    codes = np.arange(-8, 8, dtype=np.int8).reshape(4, 4, 1, 1) * 8
    model = model_of(SHAPE, body, fine=2**-5, coarse=2**-2, zero=np.int8(0), w=codes)
    assert "GPU" in {layer.device for layer in stoker.dla.plan(model, precision="int8", rewrite=False).layers}
    stoker.dla.export(stoker.dla.plan(model, precision="int8"), tmp_path)
    exported = onnx.load(tmp_path / "model.onnx")
    assert [node.op_type for node in exported.graph.node] == ["Conv", "Relu"]
    assert parse_cache((tmp_path / "calibration.cache").read_bytes()) == {"x": 127 / 32, "conv": 127 / 4, "y": 127 / 4}
    assert set(json.loads((tmp_path / "plan.json").read_text())["exported_devices"].values()) == {"DLA"}
    assert_same(build(model, dla="jetson-orin", precision="int8").run(SAMPLES[0]), reference(model)(SAMPLES[0]), 5e-2)


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.text = ""

    def log(self, severity, message):
        self.text += f"{message}\n"


@pytest.fixture
def script():
    log = Log()
    builder = trt.Builder(log)
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, log).parse(BRANCHES.SerializeToString())
    config.default_device_type, config.DLA_core = trt.DeviceType.DLA, 0
    config.set_flag(trt.BuilderFlag.FP16)
    return builder, network, config, log


def test_a_script_places_layers_and_reads_tensorrts_lines(script):
    builder, network, config, log = script
    layers = {layer.name: layer for layer in network}
    assert [config.can_run_on_DLA(layers[name]) for name in ("a", "pool", "y")] == [True, True, False]
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    config.set_device_type(layers["pool"], trt.DeviceType.GPU)
    plan = builder.build_serialized_network(network, config)
    for line in ("Layers Running on DLA", "[DlaLayer] {ForeignNode[a...both]}", "[GpuLayer] MAXPOOL: pool", "emulated"):
        assert line in log.text
    assert_same(stoker.load(bytes(plan)).run(SAMPLES[0]), reference(BRANCHES)(SAMPLES[0]), 2e-2)


def test_without_fallback_the_build_fails_and_lists_the_layers(script):
    builder, network, config, log = script
    assert builder.build_serialized_network(network, config) is None
    assert "falling back to GPU is not enabled" in log.text
    assert "'y' (Erf)" in log.text


def test_fp32_and_a_board_without_a_dla_are_refused(script, monkeypatch):
    builder, network, config, log = script
    monkeypatch.setenv("STOKER_TARGET", "jetson-nano")
    assert builder.build_serialized_network(network, config) is None
    assert all(board in log.text for board in ("jetson-orin,", "jetson-xavier,"))
    with pytest.raises(stoker.OptionError, match="fp16, int8"):
        build(BRANCHES, dla="jetson-orin")
