"""No job overwrites a file that it reads, or a file of the user's in a folder that it fills."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stoker
import stoker.dla
from stoker.cli.trtexec.command import main as trtexec
from tests.support.command import command
from tests.support.onnx_models import build, floats, parse

MODEL = parse("(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", opset=17, w=floats(32, 32))
RECORD = ".written-by-stoker.json"


@pytest.fixture(scope="module")
def engine():
    return build(MODEL)


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load_from_string(MODEL.SerializeToString()), "m.onnx", save_as_external_data=True, location="w.bin")
    engine.save("m.engine")
    os.mkdir("samples")
    for name in ("in.npz", "samples/a.npz", "f.inputs.npz"):
        np.savez(name, x=floats(1, 32))
    Path("ranges.cache").write_text("x: 3c010a14\n")
    os.symlink("m.onnx", "link.onnx")
    os.link("m.onnx", "hard.bin")
    os.symlink(".", "here")


def everything():
    return {os.path.join(at, name): Path(at, name).read_bytes() for at, _, names in os.walk(".") for name in names}


@pytest.fixture
def nothing_changes(_users_folder, monkeypatch):
    monkeypatch.setattr("stoker.compiler.pipeline.compile_source", lambda *_: pytest.fail("the build began"))
    before = everything()
    yield
    assert everything() == before


@pytest.mark.parametrize(
    "line",
    [
        "build m.onnx -o link.onnx",
        "build link.onnx -o here/w.bin",
        "build m.onnx -o hard.bin",
        "build m.onnx --save-quantized w.bin",
        "build m.onnx -o new --save-quantized here/new",
        "build m.onnx --timing-cache m.onnx",
        "build m.onnx --calibration samples -o samples/a.npz",
        "build m.onnx --calibration-cache ranges.cache -o ranges.cache",
        "run m.engine --input in.npz --output in.npz",
        "run m.engine --input x=in.npz --output here/in.npz",
        "run m.onnx --input in.npz --timing-cache in.npz",
        "inspect m.engine --input in.npz --trace in.npz",
        "inspect m.engine --html m.engine",
        "verify m.onnx --engine m.engine --save-fault m.engine",
        "verify m.onnx --input f.inputs.npz --save-fault f.onnx",
        "verify m.onnx --samples samples --html samples/a.npz",
        "dla m.onnx --html w.bin",
        "dla m.onnx --export out --precision int8 --calibration-cache out/calibration.cache",
    ],
)
def test_a_command_refuses_before_it_builds(nothing_changes, line):
    status, _, err = command(*line.split())
    assert (status, "would overwrite" in err) == (1, True), err


@pytest.mark.parametrize(
    "line",
    [
        "--onnx=m.onnx --saveEngine=link.onnx",
        "--onnx=m.onnx --timingCacheFile=w.bin",
        "--onnx=m.onnx --int8 --calib=ranges.cache --saveEngine=ranges.cache",
        "--loadEngine=m.engine --exportTimes=m.engine",
        "--loadEngine=m.engine --loadInputs=x:in.npz --exportOutput=in.npz",
    ],
)
def test_trtexecs_flags_are_refused_too(nothing_changes, capsys, line):
    assert trtexec(line.split()) == 1
    assert "would overwrite" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "call",
    [
        lambda: stoker.build("m.onnx", precision="int8", calibration="in.npz", save_quantized="m.onnx"),
        lambda: stoker.build("m.onnx", precision="int8", calibration="samples", save_quantized="samples/a.npz"),
        lambda: stoker.build(Path("m.onnx"), timing_cache="hard.bin"),
        lambda: stoker.verify("m.onnx", "m.engine", save_fault="w.bin"),
    ],
)
def test_a_call_refuses_before_it_builds(nothing_changes, call):
    with pytest.raises(stoker.OptionError, match="would overwrite"):
        call()


def test_an_engine_is_saved_over_an_engine_but_not_over_its_model():
    engine, before = build("m.onnx"), everything()
    for path in ("link.onnx", "w.bin"):
        with pytest.raises(stoker.EngineFileError, match="built from"):
            engine.save(path)
    assert everything() == before
    engine.save("m.engine")
    stoker.load("m.engine").save("m.engine")
    assert Path("m.engine").read_bytes() == engine.serialize()


@pytest.mark.parametrize(
    ("line", "name"), [("bundle m.engine -o .", "tune.py"), ("dla m.onnx --export .", "model.onnx")]
)
def test_a_folder_is_written_again_but_keeps_the_users_files(line, name):
    def assert_refused():
        Path(name).write_text("# mine")
        before = everything()
        status, _, err = command(*line.split())
        assert (status, name in err, everything()) == (1, True, before), err
        os.remove(name)

    assert_refused()
    assert [command(*line.split()).status for _ in range(2)] == [0, 0]
    os.remove(RECORD)  # As the first release left it.
    assert command(*line.split()).status == 0
    assert_refused()


def test_a_bundle_replaces_its_own_engine_and_no_other():
    os.mkdir("new")
    build(parse("(float[2] x) => (y) { y = Relu(x) }")).save("new/m.engine")
    assert "m.engine" in command("bundle", "new/m.engine", "-o", ".").err
    assert [command("bundle", path, "-o", "out").status for path in ("m.engine", "new/m.engine")] == [0, 0]
    assert Path("out/m.engine").read_bytes() == Path("new/m.engine").read_bytes()


def test_an_export_is_not_written_over_the_export_that_it_reads():
    stoker.dla.export(stoker.dla.plan("m.onnx"), "out")
    with pytest.raises(stoker.OptionError, match="is an input"):
        stoker.dla.export(stoker.dla.plan("out/model.onnx"), "out")


def test_sigterm_during_a_save_leaves_nothing_behind():
    script = """
import os, signal
from stoker.runtime.engine_file import save_atomically
save_atomically("m.engine", (os.kill(os.getpid(), signal.SIGTERM) if late else b"new" for late in (False, True)))
"""
    before = everything()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGTERM
    assert everything() == before
