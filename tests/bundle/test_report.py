"""The report that a self-test writes."""

import os
import subprocess
import sys

import onnx
import pytest

import stoker
from stoker.runtime.board_report import tensorrt_line
from tests.support.command import command
from tests.support.onnx_models import floats, parse

MODEL = parse("(float[n,8] x) => (y) { t = MatMul(x, w)  y = Relu(t) }", w=floats(8, 8))
RELEASE_7 = """
[I] Host Latency
[I] min: 1.1 ms (end to end 1.2 ms)
[I] median: 2.5 ms (end to end 2.6 ms)
[I] GPU Compute
[I] min: 0.9 ms
[I] median: 2.25 ms
&&&& PASSED TensorRT.trtexec
"""
RELEASE_10 = """
[I] Average on 10 runs - GPU latency: 9 ms - Host latency: 9 ms (enqueue 0.4 ms)
[I] Latency: min = 1 ms, max = 3 ms, mean = 2 ms, median = 2.5 ms, percentile(90%) = 2.9 ms
[I] H2D Latency: min = 0.1 ms, max = 0.3 ms, mean = 0.2 ms, median = 0.2 ms
[I] GPU Compute Time: min = 1 ms, max = 3 ms, mean = 2 ms, median = 2.25 ms
&&&& PASSED TensorRT.trtexec [TensorRT v100300]
"""


def trtexec_that_prints(text, folder):
    path = folder / "trtexec"
    path.write_text(f"#!/bin/sh\ncat <<'END'\n{text}\nEND\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def engine():
    return stoker.build(MODEL, device="cpu", optimization_level=0)


def test_one_command_writes_it(engine, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    engine.save(tmp_path / "m.engine")
    assert command("bundle", tmp_path / "m.engine", "-o", tmp_path / "b", "--onnx", tmp_path / "m.onnx").status == 0
    trtexec_that_prints(RELEASE_10, tmp_path)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([sys.executable, tmp_path / "b/selftest.py"], env=environment, check=True)
    lines = (tmp_path / "b/selftest-report.txt").read_text().splitlines()
    assert lines[1] == "PASS"
    assert {"Board", "GPU", "Latency", "TensorRT v100300"} <= {line.partition(":")[0] for line in lines}
    assert engine.layers[-1]["tactic"] in lines[-1] and float(lines[-1].split()[0]) >= 0
    refused = subprocess.run([sys.executable, tmp_path / "b/selftest.py", "--report", tmp_path / "b/m.engine"])
    assert refused.returncode == 2 and (tmp_path / "b/m.engine").read_bytes() == engine.serialize()


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (RELEASE_7, "2.500 ms with copies, 2.250 ms without (trtexec --workspace=1024 --shapes='x':3x8)"),
        ("--memPoolSize" + RELEASE_10, "2.500 ms with copies, 2.250 ms without (trtexec --shapes='x':3x8)"),
        ("[E] No importer registered for op: Col2Im\n&&&& FAILED", "failed: No importer registered for op: Col2Im"),
    ],
)
def test_each_releases_trtexec_is_read(engine, tmp_path, printed, expected):
    assert expected in tensorrt_line(trtexec_that_prints(printed, tmp_path), "m.onnx", engine, {"x": floats(3, 8)})
