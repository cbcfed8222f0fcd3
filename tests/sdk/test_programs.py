"""C++ programs against the SDK, under AddressSanitizer. The checks of the API itself are in programs/api.cpp."""

import os
import re
import shutil
import subprocess
import sys
import venv

import filelock
import onnx
import pytest

import stoker
from stoker.bundle.writing import write_bundle
from stoker.runtime import host
from tests.support.c_runtime import STRICT, tool
from tests.support.onnx_models import parse
from tests.support.sdk import ROOT, SANITIZED, program, succeed

EXAMPLES = ROOT / "examples" / "cpp"
PLUGINS = "(float[n,2] x) => (float[m,2] y) { a = Twice<factor=2.0>(x) b = Relu(a) y = Third<factor=3.0>(b) }"


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Makes a folder once for all the workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def made(name, make):
        with filelock.FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                (base / name).mkdir(exist_ok=True)
                make(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return made


@pytest.fixture(scope="module")
def sdk(once):
    options = "--tensorrt-version", "8.2", "--compiler", tool("c++"), "--flags", " ".join(SANITIZED)
    return once("sdk with space", lambda folder: succeed(sys.executable, "-m", "stoker", "sdk", folder, *options))


@pytest.fixture(scope="module")
def examples(once, sdk):
    def make(folder):
        settings = f"-DCMAKE_PREFIX_PATH={sdk}", f"-DCMAKE_CXX_FLAGS={' '.join(SANITIZED)}"
        succeed(tool("cmake"), "-S", EXAMPLES, "-B", folder, "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON", *settings)
        succeed("cmake", "--build", folder)
        succeed(sys.executable, EXAMPLES / "make_detector.py", folder / "detector.onnx")
        stoker.build(folder / "detector.onnx", device="cpu", optimization_level=0).save(folder / "detector.engine")

    return once("examples", make)


def check_frames(output, frames, fault_every):
    """The square of frame N is in cell N of a grid of 4 x 4. Returns how much memory grew, in KiB."""
    *lines, summary = output.splitlines()
    assert len(lines) == min(frames, 32)
    for line in lines:
        frame = int(line.split()[1][:-1])
        x, y = frame % 4 * 8, frame // 4 % 4 * 8
        is_fault = frame % fault_every == fault_every - 1
        assert line == f"frame {frame}: " + ("no box" if is_fault else f"{x} {y} {x + 8} {y + 8}")
    assert summary.startswith(f"{frames} frames, {frames // fault_every} failed, 0 with an earlier frame's boxes")
    return int(summary.split()[-2])


@pytest.mark.parametrize(("release", "count"), [(7, 5), (10, 9)])
def test_building_running_and_plugins(release, count, sdk, tmp_path):
    onnx.save(parse(PLUGINS, opset=17), tmp_path / "plugins.onnx")
    api = program(sdk, ROOT / "tests/sdk/programs/api.cpp", tmp_path, release)
    assert len(succeed(api, tmp_path / "plugins.onnx").split()) == count


def test_100000_frames_have_flat_memory_and_never_an_earlier_frames_boxes(examples):
    arguments = examples / "detector.engine", "--frames", "100000", "--fault-every", "7"
    # Freed memory would otherwise wait in quarantine, and look like growth.
    options = "quarantine_size_mb=0:thread_local_quarantine_size_kb=0"
    assert check_frames(succeed(examples / "detector_8", *arguments, ASAN_OPTIONS=options), 100_000, 7) < 256


def test_the_loop_of_release_10_builds_its_engine(examples):
    arguments = examples / "detector.onnx", "--frames", "40", "--fault-every", "3"
    check_frames(succeed(examples / "detector_10", *arguments), 40, 3)


def test_without_python_or_stoker_the_logger_says_so_and_engines_still_run(examples, tmp_path):
    venv.create(tmp_path)
    others = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for python, complaint in {
        tmp_path / "absent": "Python cannot be started as '.*absent': No such file",
        tmp_path / "bin" / "python": "Stoker is not installed for '.*python'.*pip install stoker",
        shutil.which("false"): "ended with status 1",
    }.items():
        environment = {**others, "STOKER_PYTHON": python}
        done = subprocess.run([examples / "detector_10", "x.onnx"], capture_output=True, text=True, env=environment)
        assert done.returncode == 1 and re.search(complaint, done.stderr), done.stderr
    succeed(examples / "detector_10", examples / "detector.engine", STOKER_PYTHON="absent")


def test_build_scripts_find_the_version_and_the_plain_c_runtime(sdk):
    assert re.findall(r"#define NV_TENSORRT_M\w+ +(.*)", (sdk / "include/NvInferVersion.h").read_text()) == ["8", "2"]
    assert (sdk / "c/stoker.c").is_file() and (sdk / "include/stoker.h").is_file()
    flags = succeed(tool("pkg-config"), "--cflags", "--libs", "tensorrt", PKG_CONFIG_PATH=sdk / "lib/pkgconfig")
    assert "/include" in flags and "-lnvinfer -lnvonnxparser" in flags


@pytest.mark.skipif(host.machine() != "x86_64", reason="emulates another processor")
def test_a_bundles_half_cross_compiles_and_needs_only_the_c_and_cpp_libraries(examples, tmp_path):
    engine = stoker.build(examples / "detector.onnx", target="aarch64", optimization_level=0)
    write_bundle(engine, tmp_path / "arm.engine", tmp_path / "bundle")
    half, binary = tmp_path / "bundle" / "cpp", tmp_path / "detector"
    sources = EXAMPLES / "detector_8.cpp", half / "src/running.cpp", "-x", "c", half / "src/core.c"
    includes = f"-I{half}/include", f"-I{half}/include/host_cuda"
    succeed(tool("aarch64-linux-gnu-g++"), *STRICT, "-DNV_TENSORRT_MAJOR=8", *includes, *sources, "-ldl", "-o", binary)
    needed = re.findall(r"NEEDED.*\[([\w+-]+)", succeed(tool("readelf"), "-d", binary))
    assert "libc" in needed and {*needed} <= {
        "libc",
        "libm",
        "libdl",
        "libpthread",
        "libstdc++",
        "libgcc_s",
        "ld-linux-aarch64",
    }
    emulator = tool("qemu-aarch64"), "-cpu", "cortex-a57", "-L", "/usr/aarch64-linux-gnu"
    check_frames(
        succeed(*emulator, binary, tmp_path / "bundle/arm.engine", "--frames", "20", "--fault-every", "5"), 20, 5
    )
