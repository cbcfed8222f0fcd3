"""The C runtime and its example. tests/plan/test_steps.py runs through it too."""

import itertools
import re
import subprocess

import numpy as np
import pytest

import stoker
from stoker.bundle import abi_header
from stoker.runtime import host
from stoker.runtime.cuda import find_gpu
from tests.cases import CASES
from tests.support import plan_models as models
from tests.support.c_runtime import SOURCES, CFailure, CMachine, frame_loop, run_frames, tool
from tests.support.case_models import case_model
from tests.support.onnx_models import assert_same
from tests.support.plans import engine_file

FIRST_CASES = list(CASES)[:10]
SANITIZED = ("-std=c99", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    model, data_sets = case_model("mobilenet_ssd_nms", tmp_path_factory.mktemp("case"))
    return stoker.build(model, device="cpu", optimization_level=0), *data_sets[0]


@pytest.mark.parametrize("flags", [("cc",), ("c++", "-x", "c++", "-O2")])
def test_the_example_is_c_and_c_plus_plus(flags, detector, tmp_path):
    engine, inputs, expected = detector
    assert_same(run_frames([frame_loop(*flags)], engine, inputs, tmp_path), expected, 1e-3)


def test_cmake_builds_the_example(tmp_path):
    for step in (["-S", SOURCES, "-B", tmp_path], ["--build", tmp_path]):
        subprocess.run([tool("cmake"), *step], check=True, capture_output=True)
    assert subprocess.run([tmp_path / "frame_loop"], capture_output=True).returncode == 2


def test_ten_thousand_frames_are_clean_under_address_sanitizer(detector, tmp_path):
    engine, inputs, expected = detector
    outputs = run_frames([frame_loop("cc", *SANITIZED)], engine, inputs, tmp_path, "--frames", "10000")
    assert_same(outputs, expected, 1e-3)


def test_damaged_files_are_refused(detector, tmp_path):
    data, random, path = detector[0].serialize(), np.random.default_rng(0), tmp_path / "damaged.engine"
    for trial, position in enumerate([0, 8, 16, 24, 56, 64, 72, 80, -1, -8, *random.integers(len(data), size=30)]):
        damaged = bytearray(data)
        damaged[position] ^= 16
        path.write_bytes(data[:position] if trial % 3 == 2 else damaged)
        done = subprocess.run([frame_loop("cc", *SANITIZED), path], capture_output=True, text=True)
        assert done.returncode == 1 and re.fullmatch(r"frame_loop: .*damaged\b.*\n", done.stderr), done.stderr


@pytest.mark.skipif(host.machine() != "x86_64", reason="emulates another processor")
class TestEmulated:
    @pytest.fixture
    def cortex_a57(self):
        return [
            tool("qemu-aarch64"),
            "-cpu",
            "cortex-a57",
            "-L",
            "/usr/aarch64-linux-gnu",
            frame_loop("aarch64-linux-gnu-gcc"),
        ]

    @pytest.mark.parametrize("name", [*FIRST_CASES, "while_loop_exit_on_data", "qdq_asymmetric_conv"])
    def test_aarch64_engines_answer_on_a_cortex_a57(self, name, cortex_a57, tmp_path):
        model, data_sets = case_model(name, tmp_path)
        engine, tolerance = stoker.build(model, target="aarch64"), 5e-2 if "qdq" in name else 1e-3
        for inputs, expected in data_sets[:2]:
            assert_same(run_frames(cortex_a57, engine, inputs, tmp_path), expected, tolerance)

    @pytest.mark.parametrize(
        ("target", "complaint"),
        [
            ("cortex-a78ae", "which this processor lacks"),
            ("x86-64", "needs an x86_64 processor, and this one is aarch64"),
        ],
    )
    def test_the_wrong_processor_is_named(self, target, complaint, cortex_a57, tmp_path):
        stoker.build(case_model("paddle_argmax", tmp_path)[0], target=target).save(tmp_path / "model.engine")
        done = subprocess.run([*cortex_a57, tmp_path / "model.engine"], capture_output=True, text=True)
        assert done.returncode == 1 and complaint in done.stderr and "--target aarch64" in done.stderr


@pytest.mark.skipif(find_gpu() is None, reason="needs a GPU")
@pytest.mark.parametrize("name", ["mobilenet_ssd_nms", "keras_dynamic_batch"])
def test_the_example_answers_on_a_gpu(name, tmp_path):
    model, ((inputs, expected), *_) = case_model(name, tmp_path)
    engine = stoker.build(model, device="cuda", optimization_level=0)
    assert_same(run_frames([frame_loop()], engine, inputs, tmp_path, "--device", "cuda"), expected, 1e-3)


def test_its_abi_header_is_up_to_date():
    assert abi_header.PATH.read_text() == abi_header.abi_header(), "run python -m stoker.bundle.abi_header"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_profiles_and_room_are_checked_and_a_failed_run_is_poisoned(device):
    engine, rows = CMachine(device).engine(models.lookup(), [{"ids": [[1], [2], [4]]}]), np.zeros((2, 4), np.float32)
    with pytest.raises(CFailure, match="axis 0 of input 'ids' is 5, and optimization profile 0 allows 1 to 4"):
        engine.run({"ids": [0] * 5})
    engine.call("set_address", engine.context, 1, rows.ctypes.data, rows.nbytes)
    with pytest.raises(CFailure, match="'y0' needs 48 bytes, and was given 32"):
        engine.run({"ids": [0] * 3})
    with pytest.raises(CFailure, match="range"):
        engine.run({"ids": [0, 100]})
    assert np.isnan(rows).all()


@pytest.mark.parametrize(
    ("properties", "complaint"),
    [
        ({"version": 9020}, "offers CUDA 9.2, and Stoker needs CUDA 10.0"),
        ({"sm": 53}, "(?s)sm_53.*--target jetson-nano"),
        ({"memory": 100}, "out of GPU memory"),
    ],
)
def test_a_gpu_that_does_not_fit_is_named(properties, complaint):
    machine = CMachine("cuda")
    vars(machine.fake).update(properties)
    with pytest.raises(CFailure, match=complaint):
        machine.engine(models.layers())


def test_each_call_of_the_driver_may_fail_without_a_leak():
    machine, file, x = CMachine("cuda"), engine_file(models.positives(), "cuda"), [1, -2, 3]
    releasing = re.compile("Free|Destroy|Unload|Pop|GetErrorName|CaptureMode|Push")
    machine.fake.fail = lambda name: 2 * (not releasing.search(name) and next(calls) == victim)
    for victim in itertools.count(1):
        calls = itertools.count(1)
        try:
            assert machine.load(file).run({"x": x})["y0"].tolist() == [1, 3]
        except CFailure as failure:
            assert "failed" in str(failure) or "memory" in str(failure)
        assert not machine.fake.live
        if next(calls) <= victim:
            break
    assert victim > 20
