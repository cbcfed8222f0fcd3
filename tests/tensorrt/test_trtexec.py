"""`stoker-exec`: its command lines, the lines that it prints, and its files."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stoker
from stoker.cli.trtexec import values
from stoker.cli.trtexec.command import main
from stoker.cli.trtexec.flags import FLAGS
from stoker.cli.trtexec.reports import percentile
from stoker.cli.trtexec.table import supported_tables
from tests.support.networks import classifier, random, run_model
from tests.support.onnx_models import parse

QUICK = ["--warmUp=0", "--duration=0", "--builderOptimizationLevel=0"]
STAMP = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\]"
MODEL, IMAGE = "--onnx=model.onnx", "--shapes=image:2x3x8x8"


@pytest.fixture
def run(capsys, model_file, monkeypatch):
    monkeypatch.chdir(model_file.parent)

    def run(*arguments, status=0):
        assert main([*arguments, *QUICK]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        banner = f"TensorRT.trtexec [TensorRT v101300] # stoker-exec {' '.join([*arguments, *QUICK])}"
        lines = printed.out.splitlines()
        assert (lines[0], lines[-1]) == (f"&&&& RUNNING {banner}", f"&&&& {'FAILED' if status else 'PASSED'} {banner}")
        return printed

    return run


def document(name):
    return json.loads(Path(name).read_text())


def test_an_engine_is_saved_loaded_and_reported(run):
    bounds = ["--minShapes='image':1x3x4x4", "--maxShapes=im*:4x3x9x9", "--explicitBatch", "--workspace=1024"]
    built = run(MODEL, *bounds, "--noTF32", "--saveEngine=e", "--buildOnly", "--profilingVerbosity=detailed")
    assert "Performance summary" not in built.out and re.search(rf"{STAMP} \[W\] --optShapes is not given", built.err)
    assert stoker.read_header("e")["profiles"] == [{"image": [[1, 3, 4, 4], [4, 3, 9, 9], [4, 3, 9, 9]]}]
    image = random(2, 3, 8, 8)
    image.tofile("x.bin")
    exports = [f"--export{kind}={kind}.json" for kind in ("Output", "Profile", "Times", "LayerInfo")]
    dumps = ["--dumpProfile", "--dumpOutput", "--dumpRawBindingsToFile"]
    out = run("--loadEngine=e", IMAGE, "--loadInputs=image:x.bin", "--iterations=25", *exports, *dumps).out

    scores, expected = document("Output.json")[0], run_model(classifier(), {"image": image})[0]
    assert (scores["name"], scores["dimensions"]) == ("scores", "2x5") and "scores: (2x5)" in out
    np.testing.assert_allclose(scores["values"], expected.ravel(), atol=1e-4)
    assert np.fromfile("scores.output.2.5.fp32.raw", np.float32).tolist() == scores["values"]
    count, *layers = document("Profile.json")
    assert count == {"count": 25} and sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    assert [layer["name"] for layer in layers] == [layer["Name"] for layer in document("LayerInfo.json")["Layers"]]
    assert re.search(r"\[I\] [ \d.]{47}   conv1 \+ relu1\n", out) and "=== Profile (25 iterations ) ===" in out
    times = document("Times.json")
    latencies = sorted(query["latencyMs"] for query in times)
    assert len(times) == 25 and out.count("Average on 10 runs") == 2
    assert f"Latency: min = {latencies[0]:g} ms, max = {latencies[-1]:g} ms" in out
    assert f"percentile(90%) = {latencies[22]:g} ms" in out
    seconds = (times[-1]["endD2hMs"] - times[0]["startH2dMs"]) / 1000
    assert f"Throughput: {25 / seconds:g} qps" in out

    expected.tofile("right.bin")
    check = ["--loadEngine=e", IMAGE, "--loadRefOutputs=scores:right.bin", "--atol=1e-3"]
    run(*check, "--loadInputs=image:x.bin")
    assert "differs from" in run(*check, status=1).err
    assert "Unexpected file size" in run("--loadEngine=e", "--loadInputs=image:x.bin", status=1).err


@pytest.mark.parametrize(
    ("device", "flag"),
    [("cpu", "--threads"), ("cuda", "--useCudaGraph"), ("cuda", "--noDataTransfers")],
    indirect=["device"],
)
def test_streams_and_outputs_of_varying_size(run, device, flag):
    text = "(int64[n] ids) => (int64[1, ?] y) { g = Gather(table, ids) y = NonZero(g) }"
    Path("m.onnx").write_bytes(parse(text, table=np.float32([1, 2, 3])).SerializeToString())
    out = run("--onnx=m.onnx", "--shapes=ids:4", "--iterations=2", "--exportOutput=o", "--streams=2", flag).out
    assert "Timing trace has 4 queries" in out
    assert document("o") == [{"name": "y", "dimensions": "1x4", "values": [0, 1, 2, 3]}]


def test_profiles_shape_inputs_and_io_types(run):
    text = "(float[12] x, int64[2] to) => (float[?, ?] y) { y = Reshape(x, to) }"
    Path("m.onnx").write_bytes(parse(text).SerializeToString())
    profiles = ["--profile=0", "--optShapes=to:2x6", "--profile=1", "--optShapes=to:4x3", "--useProfile=1"]
    run("--onnx=m.onnx", *profiles, "--outputIOFormats=fp16:chw", "--dumpRawBindingsToFile")
    given, result = np.fromfile("x.input.12.fp32.raw", np.float32), np.fromfile("y.output.4.3.fp16.raw", np.float16)
    np.testing.assert_array_equal(result, given.astype(np.float16))
    assert 0 < np.abs(given).max() <= 1


def test_int8_makes_up_ranges_unless_it_has_a_cache_and_pins_hold(run):
    Path("model.onnx").write_bytes(classifier(channels=32).SerializeToString())
    assert "timing alone" in run(MODEL, IMAGE, "--int8", "--saveEngine=e", "--skipInference").err
    assert stoker.read_header("e")["timing_only"]
    Path("c").write_text("TRT-8601-EntropyCalibration2\nimage: 3c008912\nr: 3d008912\n")
    pins = ["--precisionConstraints=obey", "--layerPrecisions=he*:fp16,head:fp32"]
    run(MODEL, IMAGE, "--best", "--calib=c", *pins, "--saveEngine=e", "--skipInference", "--timingCacheFile=t")
    header = stoker.read_header("e")
    assert "timing_only" not in header and header["pins"] == {"head": {"precision": "fp32"}}
    assert "int8" in [layer["precision"] for layer in header["targets"][0]["layers"]] and Path("t").exists()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--onnx=missing.onnx"], "Engine set up failed"),
        (["--fp16"], "Model missing or format not recognized"),
        (["--onnx", "model.onnx"], "Invalid --onnx"),
        ([MODEL, "--fp16", "--fp16=1"], "Unknown option: --fp16 1"),
        ([MODEL, "--saveengine=e"], "Did you mean '--saveEngine'"),
        ([MODEL, "--shapes=x:1x3"], 'Cannot find input tensor with name "x"'),
        ([MODEL, "--minShapes=image:2x3x8x8", "--optShapes=image:1x3x8x8"], "inconsistent"),
        ([MODEL, IMAGE, "--layerPrecisions=nothing*:fp32"], "Cannot find layer"),
        ([MODEL, IMAGE, "--inputIOFormats=fp16:dla_hwc4"], "LINEAR"),
        ([MODEL, "--plugins=libmine.so"], "Python plugin"),
        ([MODEL, "--sparsity=force"], "overwrites weights"),
        (["--loadEngine=model.onnx"], "not a Stoker engine"),
        (["--loadEngine=e", "--saveEngine=f"], "Incompatible"),
    ],
)
def test_a_failure_says_why_and_ends_with_failed(run, arguments, reason):
    assert reason in run(*arguments, status=1).err


def test_help_lists_every_flag(capsys):
    assert main([]) == main(["-h"]) == 0
    assert set(re.findall(r"--(\w+)", capsys.readouterr().out)) >= set(FLAGS)


def test_lists_sizes_and_percentiles_follow_trtexec():
    shapes = values.named(values.shape)("input:0:1x3,'a:b':2,s:,t:scalar")
    assert shapes == {"input:0": (1, 3), "a:b": (2,), "s": (), "t": ()}
    assert values.named(str)("'in:0':C:/x.bin") == {"in:0": "C:/x.bin"}
    assert list(map(values.size, ["2", "0.5", "7B", "3k", "1024MiB"])) == [2 << 20, 1 << 19, 7, 3 << 10, 1 << 30]
    assert [percentile(range(10), percent) for percent in (0, 50, 90, 99, 100)] == [0, 4, 8, 9, 9]


PIECES = [
    "x",
    "y",
    "*",
    ":",
    ",",
    "'",
    "1",
    "2",
    "-1",
    "0",
    "1x2",
    "1e999",
    "nan",
    "fp16",
    "chw",
    "+",
    "e",
    " ",
    "\udcff",
]
WORDS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
# The flags that set how long a run lasts keep the values of `QUICK`.
NAMES = st.sampled_from(sorted(FLAGS.keys() - {"iterations", "sleepTime", "idleTime", "device"}))
FUZZED = st.lists(st.one_of(st.builds("--{}={}".format, NAMES, WORDS), NAMES.map("--{}".format)), max_size=3)


def test_fuzzed_arguments_end_with_a_verdict(run, capsys):
    Path("m.onnx").write_bytes(parse("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }").SerializeToString())
    run("--onnx=m.onnx", "--minShapes=x:0x2", "--optShapes=x:2x2", "--saveEngine=m.engine")

    @settings(derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(["--loadEngine=m.engine"] * 7 + ["--onnx=m.onnx"]), FUZZED)
    def check(source, arguments):
        status = main([source, *arguments, *QUICK])
        assert capsys.readouterr().out.splitlines()[-1].startswith("&&&& FAILED" if status else "&&&& PASSED")

    check()


def test_the_docs_table_is_current():
    page = (Path(__file__).parents[2] / "docs" / "tensorrt.md").read_text()
    assert supported_tables() in page, "Paste the output of `python -m stoker.cli.trtexec.table` into the page."
