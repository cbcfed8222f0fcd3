"""Unchanged programs through `python -m stoker.tensorrt`: the examples, and NVIDIA's Polygraphy."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import HAS_GPU
from tests.support.networks import random
from tests.support.onnx_models import assert_same, reference

EXAMPLES = Path(__file__).parents[2] / "examples" / "tensorrt"
RELEASES = (7, 8, 10, 11)
# Without a GPU: each release's usual library, and PyTorch's host tensors.
RUNS = [(7, "pycuda"), (8, "pycuda"), (10, "cuda-python"), (11, "cuda-python"), (10, "torch")]
if HAS_GPU:
    RUNS = [(release, library) for release in RELEASES for library in ("pycuda", "cuda-python", "torch", "cupy")]


def launch(*arguments, status=0):
    command = [sys.executable, "-m", "stoker.tensorrt", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.mark.parametrize(("release", "library"), RUNS)
def test_an_example_gives_onnxruntimes_answers(release, library, model_file):
    if (HAS_GPU or library == "torch") and importlib.util.find_spec(library.removesuffix("-python")) is None:
        pytest.skip(f"{library} is not installed")
    shapes = [(1, 3, 8, 8), (8, 3, 12, 10), (3, 3, 5, 16)]
    batches = {model_file.with_name(f"batch{number}.npy"): random(*shape) for number, shape in enumerate(shapes)}
    for path, batch in batches.items():
        np.save(path, batch)
    result = launch(EXAMPLES / f"release_{release}.py", model_file, *batches, "--buffers", library)
    assert ("stand-ins" in result.stderr) != HAS_GPU
    for path, batch in batches.items():
        assert_same(dict(np.load(path.with_suffix(".out.npz"))), reference(model_file)({"image": batch}), 1e-3)


def test_arguments_status_version_and_subprocesses_pass_through(tmp_path):
    script = tmp_path / "script.py"
    child = "import tensorrt.plugin; print(tensorrt.__version__, tensorrt.Builder.__name__)"
    script.write_text(f"import subprocess, sys; print(sys.argv[1:]); subprocess.run([sys.executable, '-c', {child!r}])")
    script.write_text(script.read_text() + "; sys.exit(7)")
    result = launch("--tensorrt-version", "7.2", script, "-m", "--", "--help", status=7)
    assert sorted(result.stdout.splitlines()) == ["7.2.0 Builder", "['-m', '--', '--help']"]


def test_libraries_that_scripts_load_by_ctypes_have_stand_ins(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import ctypes; ctypes.CDLL('libnvinfer_plugin.so.8'); print(1); ctypes.CDLL('libmy_plugin.so')")
    result = launch(script, status=1)
    assert result.stdout == "1\n" and "libmy_plugin.so" in result.stderr.splitlines()[-1]


@pytest.fixture
def polygraphy():
    pytest.importorskip("polygraphy")
    return lambda *arguments: launch("polygraphy", *arguments).stdout


def test_polygraphy_converts_inspects_and_compares(polygraphy, model_file):
    engine, shapes = model_file.with_suffix(".engine"), ["--input-shapes", "image:[2,3,8,9]"]
    polygraphy("convert", model_file, "-o", engine, *shapes)
    assert "conv1 + relu1" in polygraphy("inspect", "model", engine, "--show", "layers")
    listing = polygraphy("inspect", "model", model_file, "--show", "layers", "attrs", "--display-as", "trt")
    assert "conv2 [Op: LayerType.CONVOLUTION]" in listing
    tactics = model_file.with_name("tactics.json")
    assert "PASSED" in polygraphy("run", model_file, "--trt", "--onnxrt", "--save-tactics", tactics, *shapes)
    assert "conv1 + relu1" in tactics.read_text()
    assert "not found in the tactic replay" not in polygraphy(
        "run", model_file, "--trt", "--load-tactics", tactics, *shapes
    )
