"""What a config's settings do: workspace, caches, progress, precision, and those that do nothing."""

import io

import numpy as np
import pytest

import stoker
import stoker.tensorrt as trt
from stoker.quantize.cache import parse_cache
from tests.conftest import HAS_GPU
from tests.support.networks import Bench, Buffer, classifier, infer, random, run_model
from tests.support.onnx_models import parse

IMAGE = random(2, 3, 12, 12)


def image_bench(channels=8, shape=IMAGE.shape):
    bench = Bench().parse(classifier(channels=channels))
    bench.add_profile(image=[shape] * 3)
    bench.feeds["image"] = random(*shape)
    return bench


def timed_bench():
    """Large enough for the tuner to time it."""
    bench = Bench().parse(parse("(float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, w) }", w=random(256, 256)))
    bench.config.builder_optimization_level = 1
    return bench


def test_either_workspace_size_reaches_any_build_call(bench):
    bench.parse(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    bench.builder.max_workspace_size = 1 << 20
    plans = [bench.builder.build_cuda_engine(bench.network).serialize(), bench.plan()]
    bench.config.max_workspace_size = 1 << 10
    plans.append(bench.engine().serialize())
    assert [stoker.read_header(plan)["options"]["workspace"] for plan in plans] == [1 << 20, 1 << 20, 1 << 10]
    stream = io.BytesIO()
    assert bench.builder.build_serialized_network_to_stream(bench.network, bench.config, stream)
    assert stream.getvalue() == plans[-1]


def test_the_timing_cache_is_filled_and_then_suffices():
    first, second = timed_bench(), timed_bench()
    for bench in (first, second):
        bench.config.set_flag(trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
    first.config.set_timing_cache(first.config.create_timing_cache(b"a cache of TensorRT's"), False)
    assert first.plan() is None
    assert "starts empty" in first.logger.text and "not in the timing cache" in first.logger.text
    cache = second.config.create_timing_cache(b"")
    assert cache.combine(second.config.create_timing_cache(first.config.get_timing_cache().serialize()), False)
    second.config.set_timing_cache(cache, False)
    assert second.plan() is not None


@pytest.mark.parametrize("cancels", [False, True])
def test_the_progress_monitor_sees_nested_phases_and_can_cancel(cancels):
    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name, parent_phase, num_steps):
            assert parent_phase == (open_phases[-1] if open_phases else None)
            open_phases.append(phase_name)

        def step_complete(self, phase_name, step):
            stepped.append(phase_name)
            return not (cancels and len(open_phases) > 1)

        def phase_finish(self, phase_name):
            open_phases.remove(phase_name)

    bench, open_phases, stepped = timed_bench(), [], []
    bench.config.set_flag(trt.BuilderFlag.DISABLE_TIMING_CACHE)
    bench.config.progress_monitor = Monitor()
    assert (bench.plan() is None) == cancels == ("cancelled" in bench.logger.text)
    assert "Tuning layers" in stepped and not open_phases


def test_an_idle_setting_is_read_back_and_warns_once(bench):
    bench.parse(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    bench.config.max_aux_streams = 3
    bench.config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    assert bench.plan() and bench.plan() and bench.config.max_aux_streams == 3
    assert [bench.logger.text.count(name) for name in ("max_aux_streams", "SPARSE_WEIGHTS", "WARNING")] == [1, 1, 2]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda b: setattr(b.network.get_input(0), "allowed_formats", 1 << trt.TensorFormat.DLA_HWC4), "LINEAR"),
        (lambda b: setattr(b.network.get_input(0), "dtype", trt.int8), "add_quantize"),
        (lambda b: setattr(b.config, "engine_capability", trt.EngineCapability.SAFETY), "SAFETY"),
        (lambda b: setattr(b.config, "plugins_to_serialize", ["libmine.so"]), "Python plugin"),
        (lambda b: b.config.set_flag(trt.BuilderFlag.INT8), "int8_calibrator"),
        (lambda b: b.add_profile(imag=[IMAGE.shape] * 3), "Did you mean 'image'"),
        (lambda b: b.add_profile(image=[(1, 4, 9, 9)] * 3), "fixes axis 1 at 3"),
    ],
)
def test_a_setting_that_cannot_be_honoured_fails_the_build(change, reason):
    bench = image_bench()
    change(bench)
    assert bench.plan() is None
    assert reason in bench.logger.text


def test_boundary_types_are_those_that_the_reported_release_has(monkeypatch):
    model = parse("(double[2] x, int64[2] n) => (double[2] y, int64[2] n) { y = Neg(x) }")
    for version, integer in (("10.13.0", np.int64), ("8.6.1", np.int32)):
        monkeypatch.setattr(trt, "__version__", version)
        feeds = {"x": random(2), "n": np.array([4, 5], integer)}
        results = infer(Bench().parse(model).engine().create_execution_context(), feeds)
        np.testing.assert_array_equal(results[0], -feeds["x"], strict=True)
        np.testing.assert_array_equal(results[1], feeds["n"], strict=True)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_fp16_keeps_the_boundary_and_a_pin_holds(is_pinned):
    bench = image_bench()
    bench.config.set_flag(trt.BuilderFlag.FP16)
    for layer in list(bench.network)[:3] if is_pinned else ():
        layer.precision = trt.float32
        layer.set_output_type(0, trt.float32)
    actual, expected = bench.run()[1], run_model(classifier(), bench.feeds)[1]
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    assert actual.dtype == np.float32
    assert error < 1e-5 if is_pinned else 1e-5 < error < 2e-2


@pytest.mark.skipif(HAS_GPU, reason="it needs a GPU that is known to have TF32")
def test_tf32_is_permitted_at_first_and_used_only_on_request(cuda, bench):
    bench.parse(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert bench.config.get_flag(trt.BuilderFlag.TF32)
    assert stoker.read_header(bench.plan())["precision"] == "fp32"
    bench.config.set_flag(trt.BuilderFlag.TF32)
    assert stoker.read_header(bench.plan())["precision"] == "tf32"


class Calibrator(trt.IInt8MinMaxCalibrator):
    def __init__(self, batches, cache=None):
        trt.IInt8MinMaxCalibrator.__init__(self)
        self.batches, self.cache, self.buffer = iter(batches), cache, Buffer(IMAGE)

    def get_batch(self, names):
        batch = next(self.batches, None)
        return None if batch is None else self.buffer.write(batch) or [int(self.buffer)]

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = bytes(cache)


def int8_bench(calibrator=None):
    bench = image_bench(channels=32)
    bench.config.set_flag(trt.BuilderFlag.INT8)
    bench.config.int8_calibrator = calibrator
    return bench


def test_a_legacy_calibrator_clips_at_its_quantile():
    class Legacy(Calibrator):
        def get_algorithm(self):
            return trt.CalibrationAlgoType.LEGACY_CALIBRATION

        def get_quantile(self):
            return 0.5

    calibrator = Legacy([IMAGE])
    assert int8_bench(calibrator).plan() is not None
    assert parse_cache(calibrator.cache)["image"] == pytest.approx(np.median(np.abs(IMAGE)), rel=0.05)


def test_a_config_starts_as_tensorrts_does(bench):
    assert bench.config.get_tactic_sources() == 24
    assert bench.config.get_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806)
    assert bench.config.get_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY) == 1 << 30


def test_a_calibrator_its_cache_and_dynamic_ranges_give_one_int8_engine():
    calibrator = Calibrator([IMAGE, -2 * IMAGE])
    expected, calibrated = run_model(classifier(channels=32), {"image": IMAGE})[1], int8_bench(calibrator).run()[1]
    assert 1e-3 < np.abs(calibrated - expected).max() / np.abs(expected).max() < 5e-2
    header, *lines = calibrator.cache.decode().splitlines()
    scales = {name: np.frombuffer(bytes.fromhex(bits), ">f4")[0] for name, bits in (n.split(": ") for n in lines)}
    assert header.endswith("MinMaxCalibration")
    assert scales["image"] * 127 == pytest.approx(2 * np.abs(IMAGE).max())
    np.testing.assert_array_equal(int8_bench(Calibrator([], calibrator.cache)).run()[1], calibrated)
    ranged = int8_bench()
    for tensor in (ranged.network.get_input(0), *(layer.get_output(0) for layer in ranged.network)):
        tensor.set_dynamic_range(-float(scales[tensor.name]) * 127, float(scales[tensor.name]) * 127)
    np.testing.assert_array_equal(ranged.run()[1], calibrated)


@pytest.mark.parametrize(("batches", "reason"), [([], "no samples"), ([IMAGE * np.nan], "NaN in input 'image'")])
def test_bad_calibration_data_is_named(batches, reason):
    bench = int8_bench(Calibrator(batches))
    assert bench.plan() is None
    assert reason in bench.logger.text


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("streams", "overlaps"), [(-1, True), (0, False)])
def test_without_auxiliary_streams_layers_share_memory_and_run_in_turn(streams, overlaps, bench):
    branches = "  ".join(
        f"a{n} = Softmax<axis={n}>(s)  b{n} = CumSum(a{n}, last)  c{n} = MatMul(b{n}, w)" for n in range(3)
    )
    text = f"(float[4,16,16] x) => (y) {{ s = CumSum(x, last)  {branches}  d = MatMul(c0, c1)  y = MatMul(d, c2) }}"
    bench.parse(model := parse(text, last=np.int64(2), w=random(16, 16)))
    bench.config.max_aux_streams = streams
    engine, feeds = bench.engine(), {"x": random(4, 16, 16)}
    assert (engine.device_memory_size > 5 * feeds["x"].nbytes) == overlaps
    np.testing.assert_allclose(
        infer(engine.create_execution_context(), feeds)[0], run_model(model, feeds)[0], 1e-3, 1e-2
    )
    assert not bench.logger.text
