"""`stoker.onnxruntime` beside the real one."""

import logging
import pickle
import queue
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real_errors

import stoker
import stoker.onnxruntime as ort
from stoker.onnx import definitions
from tests.support.onnx_models import floats, parse

X = floats(2, 4)
TENSORRT = "TensorrtExecutionProvider"


def dense():
    text = (
        "(float[batch,4] x, float[3] bias) => (float[batch,3] y, int64[2,?] hot) { m = MatMul(x, w)  y = Add(m, bias)"
    )
    model = parse(text + " r = Relu(y)  hot = NonZero(r) }", w=floats(4, 3), bias=floats(3))
    model.producer_name, model.doc_string, model.model_version = "exporter", "A layer", 7
    model.metadata_props.add(key="character", value="a\nb")
    return model.SerializeToString()


@pytest.fixture(scope="module")
def ours():
    return ort.InferenceSession(dense(), providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def theirs():
    return onnxruntime.InferenceSession(dense())


def assert_same(got, want):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for pair in zip(got, want, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


@pytest.mark.parametrize("names", [None, [], ["hot", "y"], ["y"]])
@pytest.mark.parametrize("feed", [{"x": X}, {"x": X.tolist()}, {"x": X[::-1], "bias": floats(3, seed=1)}])
def test_runs_agree(ours, theirs, names, feed):
    assert_same(ours.run(names, feed), theirs.run(names, feed))


def test_descriptions_agree(ours, theirs):
    for side in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert [str(x) for x in getattr(ours, side)()] == [str(x) for x in getattr(theirs, side)()]
    assert all(getattr(theirs.get_modelmeta(), name) == x for name, x in vars(ours.get_modelmeta()).items())
    assert ours.get_providers() == ["CPUExecutionProvider", "StokerExecutionProvider"]


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_defaults_agree(kind):
    own, real = getattr(ort, kind)(), getattr(onnxruntime, kind)()
    for name in (name for name in own.__slots__ if name[0] != "_"):
        assert type(getattr(real, name))(getattr(own, name)) == getattr(real, name), name


@pytest.mark.parametrize(
    ("names", "feed"),
    [(None, {}), (None, {"x": X, "z": X}), (["z"], {"x": X}), (None, {"x": X.astype(float)}), (None, {"x": X[0]})],
)
def test_a_wrong_run_raises_what_onnxruntime_does(ours, theirs, names, feed):
    with pytest.raises((ValueError, real_errors.InvalidArgument)) as wanted:
        theirs.run(names, feed)
    with pytest.raises(wanted.type) as got:
        ours.run(names, feed)
    assert type(pickle.loads(pickle.dumps(got.value))) is got.type


def test_files_that_are_no_models(tmp_path):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.NoSuchFile):
        ort.InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(real_errors.InvalidProtobuf):
        ort.InferenceSession(b"not a model")


def test_a_refused_model_runs_on_onnxruntime_and_says_so(caplog):
    model = parse("(string[N] x) => (string[N] y) { y = Identity(x) }")
    with caplog.at_level(logging.WARNING, "stoker"):
        session = ort.InferenceSession(model.SerializeToString(), ort.SessionOptions(intra_op_num_threads=1))
    assert "runs on onnxruntime itself" in caplog.text and session.get_providers() == ["CPUExecutionProvider"]
    assert session.run(None, {"x": np.array(["a"], object)})[0].tolist() == ["a"]


def test_session_options_change_the_model(theirs):
    options, bias = ort.SessionOptions(), floats(3, seed=2)
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_initializer("bias", ort.OrtValue.ortvalue_from_numpy(bias))
    session = ort.InferenceSession(dense(), options)
    assert session.get_inputs()[0].shape == [2, 4]
    assert_same(session.run(None, {"x": X}), theirs.run(None, {"x": X, "bias": bias}))


def test_a_run_can_be_asynchronous_or_be_called_off(ours, theirs):
    done, options = queue.Queue(), ort.RunOptions()
    ours.run_async(None, {"x": X}, lambda *reply: done.put(reply), "mine")
    results, data, message = done.get(timeout=60)
    assert (data, message) == ("mine", "")
    assert_same(results, theirs.run(None, {"x": X}))
    options.terminate = True
    with pytest.raises(real_errors.Fail, match="terminate"):
        ours.run(None, {"x": X}, options)


def test_tensorrts_options(cuda, tmp_path, monkeypatch):
    monkeypatch.delenv("STOKER_ENGINE_CACHE_MB", raising=False)
    monkeypatch.setattr(definitions, "USER_OPERATORS", {})  # While any has a callback, no build is kept.
    options = {"trt_fp16_enable": True, "trt_engine_cache_enable": 1, "trt_engine_cache_path": tmp_path}
    options |= {f"trt_profile_{end}_shapes": f"x:{rows}x4" for end, rows in (("min", 1), ("opt", 2), ("max", 3))}
    session = ort.InferenceSession(dense(), providers=[(TENSORRT, options), "CUDAExecutionProvider"])
    (path,) = tmp_path.rglob("*.engine")
    header = stoker.read_header(path)
    assert (header["precision"], header["targets"][0]["device"]) == ("fp16", "cuda")
    assert session.get_providers()[0] == TENSORRT and session.get_inputs()[0].shape == ["batch", 4]
    with pytest.raises(real_errors.InvalidArgument, match="allows 1 to 3"):
        session.run(None, {"x": floats(4, 4)})
    with pytest.raises(real_errors.Fail, match="trt_profile_max_shapes"):
        ort.InferenceSession(dense(), None, [TENSORRT], [options | {"trt_profile_max_shapes": "x=3,4"}])


def test_io_binding_on_each_device(device, theirs):
    session = ort.InferenceSession(dense(), providers=[f"{device.upper()}ExecutionProvider"])
    x, y = ort.OrtValue.ortvalue_from_numpy(X * 0, device), ort.OrtValue.ortvalue_from_shape_and_type([2, 3], 1, device)
    binding = session.io_binding()
    binding.bind_input("x", device, 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("hot", device)
    binding.bind_output("y", device, 0, np.float32, y.shape(), y.data_ptr())
    for scale in (1, -2):
        x.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        want = theirs.run(["hot", "y"], {"x": scale * X})
        assert_same(binding.copy_outputs_to_cpu(), want)
        assert_same([y.numpy(), *session.run(["y"], {"x": x})], want[1:] * 2)
    assert [value.device_name() for value in binding.get_outputs()] == [device] * 2


SCRIPT = """
import subprocess, sys
import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

session = onnxruntime.InferenceSession(sys.argv[1])
try:
    session.run(None, {"x": np.zeros(3)})
except InvalidArgument:
    print(session.get_providers()[-1], hasattr(onnxruntime, "OrtArenaCfg"), flush=True)
if len(sys.argv) == 2:
    subprocess.run([sys.executable, *sys.argv, "child"], check=True)
"""


@pytest.mark.parametrize("has_real", [True, False])
def test_the_launcher_serves_a_script_and_its_children(tmp_path, has_real):
    onnx.save(parse("(float[3] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text(SCRIPT)
    hide = "" if has_real else "sys.modules['onnxruntime'] = None; "
    start = f"import runpy, sys; {hide}runpy.run_module('stoker.onnxruntime', run_name='__main__')"
    command = [sys.executable, "-c", start, "app.py", "model.onnx", *["alone"] * (not has_real)]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout == f"StokerExecutionProvider {has_real}\n" * (1 + has_real), finished.stderr
