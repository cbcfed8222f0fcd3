"""`stoker bundle`, and its folder under an old Python that has only NumPy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.cli import main
from stoker.runtime import host
from stoker.runtime.selftest import mismatches, pack, read_stored, run_selftest
from tests.support.c_runtime import frame_loop
from tests.support.case_models import case_model
from tests.support.onnx_models import build, parse
from tests.support.precision_models import plugin_detector

TENSORRT_SCRIPT = """
import sys
import numpy as np
import tensorrt as trt

with open(sys.argv[1], "rb") as file:
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(file.read())
context = engine.create_execution_context()
x, y = np.array([-1, 2, 3], np.float32), np.zeros(3, np.float32)
context.set_binding_shape(0, x.shape)
print(context.execute_v2([x.ctypes.data, y.ctypes.data]), y.tolist())
"""


@pytest.fixture(params=["current", "3.6"])
def python(request):
    """Runs a command in a folder. `python3.6` on the PATH should have NumPy 1.13 and nothing else."""
    program = sys.executable if request.param == "current" else shutil.which("python3.6")
    if program is None or subprocess.run([program, "-c", "import numpy"], capture_output=True).returncode:
        pytest.skip("needs python3.6 with NumPy")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return lambda folder, *arguments: subprocess.run(
        [program, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code


def bundled(engine, folder, *options):
    engine.save(folder / "my model.engine")
    assert command("bundle", folder / "my model.engine", "-o", folder / "out", *options) == 0
    return folder / "out"


def relu(**options):
    return build(parse("(float[N] x) => (y) { y = Relu(x) }"), **options)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    return bundled(build(case_model("mobilenet_ssd_nms", folder)[0]), folder)


def test_the_self_test_and_the_example_run(detector, python):
    done = python("/", detector / "selftest.py")
    assert done.returncode == 0 and done.stdout.endswith(" ms\nPASS\n") and "in any order" in done.stdout, done
    assert "labels int64" in python(detector, "example.py").stdout


def test_the_self_test_checks_the_c_runtime_too(detector, tmp_path, capsys):
    paths = str(detector / "my model.engine"), str(detector / "selftest.npz")
    assert run_selftest(*paths, frame_loop()) == 0
    assert run_selftest(*paths, shutil.which("true")) == 1
    assert run_selftest(*paths, tmp_path / "missing") == 1
    printed = capsys.readouterr().out
    assert "FAIL: in C, output" in printed and "FAIL: cannot run" in printed


def test_the_runtime_is_the_very_files(detector):
    source = Path(stoker.runtime.__file__).parent
    copies = {path.relative_to(detector / "stoker_runtime") for path in (detector / "stoker_runtime").rglob("*.py")}
    assert copies == {path.relative_to(source) for path in source.rglob("*.py")}
    assert all((source / path).read_bytes() == (detector / "stoker_runtime" / path).read_bytes() for path in copies)


def test_it_is_small_whatever_the_size_of_the_tensors(tmp_path, capsys):
    folder = bundled(relu(), tmp_path, "--shape", "x=3000000", "--json")
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.suffix != ".engine"]
    assert json.loads(capsys.readouterr().out)["other_bytes"] == sum(sizes) < 1_000_000


def test_the_self_test_fails_on_wrong_answers_and_damage(tmp_path, python):
    folder = bundled(relu(), tmp_path)
    stored = read_stored(folder / "selftest.npz")
    stored.samples["y"][0] += 0.1
    np.savez(folder / "selftest.npz", **pack(stored))
    done = python(folder, "selftest.py")
    assert done.returncode == 1 and "FAIL: output 'y' is off by" in done.stdout
    os.truncate(folder / "my model.engine", 500)
    done = python(folder, "selftest.py")
    assert done.returncode == 1 and "is damaged" in done.stdout and "Traceback" not in done.stderr


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_self_test_compares_a_detectors_list(precision, tmp_path):
    engine = build(plugin_detector(), precision=precision)
    stored = read_stored(bundled(engine, tmp_path) / "selftest.npz")
    results = engine.run(stored.inputs)
    assert stored.lists.keys() == {"kept", "scores", "labels"}
    assert not mismatches(results, stored)
    assert not mismatches({name: array[:, ::-1] for name, array in results.items()}, stored)
    assert len(mismatches(build(plugin_detector(threshold=2)).run(stored.inputs), stored)) == 4
    (problem,) = mismatches(build(plugin_detector(shift=1000)).run(stored.inputs), stored)
    assert "'kept' lacks" in problem


def test_the_self_test_sees_small_columns_and_an_argmax_with_near_ties(tmp_path):
    text = "(float[3000,6] x) => (y, best) { y = Mul(x, gains)  best = ArgMax<axis=1>(x) }"
    engine = build(parse(text, gains=np.float32([600, 600, 600, 600, 1, 1])), precision="fp16")
    stored = read_stored(bundled(engine, tmp_path) / "selftest.npz")
    results = engine.run(stored.inputs)
    assert not mismatches(results, stored)
    assert len(mismatches({"y": results["y"] * [1, 1, 1, 1, 0, 1], "best": results["best"][::-1]}, stored)) == 2


def test_given_inputs_are_stored(tmp_path):
    np.save(tmp_path / "x.npy", np.array([-1, 5], np.float32))
    stored = read_stored(bundled(relu(), tmp_path, "--input", f"x={tmp_path}/x.npy") / "selftest.npz")
    assert (stored.inputs["x"].tolist(), stored.samples["y"].tolist()) == ([-1, 5], [0, 5])


def test_a_tensorrt_script_runs_unchanged(tmp_path, python):
    folder = bundled(relu(), tmp_path)
    (folder / "infer.py").write_text(TENSORRT_SCRIPT)
    done = python(folder, "-m", "stoker_runtime", "infer.py", "my model.engine")
    assert done.stdout.endswith("True [0.0, 2.0, 3.0]\n"), done.stderr


@pytest.mark.skipif(host.machine() != "x86_64", reason="needs a processor that is not the target")
def test_a_bundle_for_another_processor_says_so(tmp_path, python, capsys):
    folder = bundled(relu(target="aarch64"), tmp_path)
    assert "never run on a real" in capsys.readouterr().err
    done = python(folder, "selftest.py")
    assert done.returncode == 1 and "needs an aarch64 processor" in done.stdout and "--target x86-64" in done.stdout


def test_bad_arguments_are_named(tmp_path, capsys):
    relu().save(tmp_path / "a.engine")
    assert command("bundle", tmp_path / "missing.engine") == 1
    assert command("bundle", tmp_path / "a.engine", "-o", tmp_path / "a.engine") == 1
    errors = capsys.readouterr().err
    assert "missing.engine" in errors and "cannot make the folder" in errors


@pytest.mark.skipif(host.machine() != "x86_64", reason="the stored engine is for x86-64")
def test_an_older_releases_engine_is_bundled_with_new_code_for_its_own_target(tmp_path):
    old = Path(__file__).parents[1] / "formats" / "version1" / "fp16.bin"
    assert command("bundle", old, "-o", tmp_path) == 0
    assert run_selftest(str(tmp_path / "fp16.engine"), str(tmp_path / "selftest.npz")) == 0
    assert [target["name"] for target in stoker.read_header(tmp_path / "fp16.engine")["targets"]] == ["x86-64"]
