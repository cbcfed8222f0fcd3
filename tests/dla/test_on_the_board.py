"""Engines that use a DLA, with `stoker.tensorrt` standing in for the board's TensorRT."""

import collections
import itertools
import json
import logging
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import stoker
from stoker.bundle.writing import write_bundle
from stoker.compiler import pipeline, processors
from stoker.compiler.options import BuildOptions
from stoker.runtime.selftest import run_selftest
from tests.support.c_runtime import frame_loop
from tests.support.command import command
from tests.support.dla import model_of
from tests.support.stand_in_dla import FAULTS, StandIn

SHAPE = (1, 3, 16, 16)
DETECTOR = model_of(
    SHAPE,
    """
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1)  b = Relu(a)  c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2)
    normal = LayerNormalization<axis=1>(c, gain)
    d = Conv(normal, w3)  head = Sigmoid(d)
    fields = Reshape(head, by_field)  corners, scores = Split<axis=1>(fields, parts)
    boxes = Transpose<perm=[0,2,1]>(corners)  kept = NonMaxSuppression(boxes, scores, one, half)
    best = GatherND(scores, kept)  flat = Reshape(fields, anything)  y = Concat<axis=0>(best, flat)
    """,
    w1=np.random.default_rng(1).standard_normal((8, 3, 3, 3)) / 5,
    w2=np.random.default_rng(2).standard_normal((8, 8, 3, 3)) / 8,
    w3=np.random.default_rng(3).standard_normal((6, 8, 1, 1)) / 3,
    gain=np.ones((8, 4, 4)),
    by_field=[1, 6, 16],
    parts=[4, 2],
    anything=[-1],
    one=[1],
    half=[0.5],
)
PLACES = {"*": "GPU", **dict.fromkeys(("a", "b", "c", "d", "head"), "DLA")}
FRAMES = np.random.default_rng(0).standard_normal((97, *SHAPE), np.float32)
_session = onnxruntime.InferenceSession(DETECTOR.SerializeToString())
EXPECTED = [_session.run(None, {"x": frame})[0] for frame in FRAMES]


def built_here(**options):
    """As for the board, but with this machine's code, which `stoker.load` would otherwise make in its place."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", None)
        patch.setattr(pipeline, "processors_for", lambda _: processors.processors_for(BuildOptions()))
        board = {"dla": "jetson-xavier", "target": "jetson-xavier", "precision": "fp16", "optimization_level": 0}
        return stoker.build(DETECTOR, layer_devices=PLACES, **board | options).serialize()


@pytest.fixture(scope="module")
def plan():
    return built_here()


def assert_right(engine, numbers, tolerance=2e-2):
    for number in numbers:
        result = engine.run({"x": FRAMES[number % len(FRAMES)]})["y"]
        assert np.abs(result - EXPECTED[number % len(FRAMES)]).max() < tolerance, f"frame {number}"


def runs(engine):
    return [(each.on_dla, each.on_gpu, each.failures) for each in engine.dla_counters]


def test_ten_thousand_frames_are_right_though_the_dla_fails_now_and_then(plan, monkeypatch, caplog):
    board, random, injected = StandIn(monkeypatch), np.random.default_rng(0), collections.Counter()
    network = board.Builder(board.Logger()).create_network(1)
    assert not board.OnnxParser(network, board.Logger()).parse(DETECTOR.SerializeToString())
    engine = stoker.load(plan)

    def fault():
        chosen = FAULTS[random.integers(len(FAULTS))] if random.random() < 0.01 else None
        injected[chosen] += 1
        return chosen

    board.fault = fault
    assert_right(engine, range(10_000))
    on_dla, on_gpu, failures = np.sum(runs(engine), 0)
    assert min(injected[each] for each in FAULTS) > 20
    assert (on_dla, on_dla + on_gpu, failures) == (injected[None], 20_000, injected.total() - injected[None])
    assert sum("This run is finished on the" in record.getMessage() for record in caplog.records) == failures


@pytest.mark.parametrize(("release", "core"), [("7.1.3", 0), ("7.1.3", 1), ("10.3.0", 1)])
def test_each_release_runs_it_on_the_chosen_core(plan, monkeypatch, tmp_path, release, core):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    board = StandIn(monkeypatch, release=release)
    engine = stoker.load(plan, dla_core=core)
    assert_right(engine, range(2))
    assert runs(engine) == [(2, 0, 0)] * 2
    assert board.settings["IBuilderConfig.DLA_core"] == board.settings.get("Runtime.DLA_core", core) == core


def test_a_subgraph_is_built_once_unless_what_was_kept_is_damaged(plan, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    board = StandIn(monkeypatch)
    stoker.load(plan)
    board.models.clear()
    stoker.load(plan)
    assert not board.models
    for path in (tmp_path / "stoker/dla").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    engine = stoker.load(plan)
    assert_right(engine, range(1))
    assert (len(board.models), runs(engine)) == (2, [(1, 0, 0)] * 2)


def test_a_refused_subgraph_runs_on_our_kernels_and_the_other_on_the_dla(plan, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    StandIn(monkeypatch).refuses = lambda model: any(node.op_type == "Relu" for node in model.graph.node)
    engine = stoker.load(plan)
    assert_right(engine, range(3))
    assert runs(engine) == [(0, 3, 0), (3, 0, 0)]
    assert "Could not find any implementation" in engine.dla_counters[0].last_error in caplog.text


def test_a_dla_that_keeps_failing_is_left_to_rest_and_tried_again(plan, monkeypatch):
    board, turns = StandIn(monkeypatch), itertools.count()
    board.fault = lambda: "writes nothing" if next(turns) < 12 else None
    engine = stoker.load(plan)
    assert_right(engine, range(30))
    assert runs(engine) == [(9, 21, 6)] * 2


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "python3-libnvinfer"), ({"dla_core": -1}, ""), ({"trusted": False}, "")]
)
def test_it_runs_without_tensorrt(plan, monkeypatch, options, reason):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    engine = stoker.load(plan, **options)
    assert_right(engine, range(2))
    assert runs(engine) == [(0, 2, 0)] * 2
    assert all(reason in each.last_error and bool(reason) == bool(each.last_error) for each in engine.dla_counters)


def test_int8_gives_tensorrt_the_scales(monkeypatch):
    plan = built_here(precision="int8", calibration=[{"x": frame} for frame in FRAMES[:8]], calibration_method="minmax")
    StandIn(monkeypatch)
    on_dla, alone = stoker.load(plan), stoker.load(plan, dla_core=-1)
    assert_right(on_dla, range(4), 5e-2)
    assert_right(alone, range(4), 2e-3)
    assert runs(on_dla) == [(4, 0, 0)] * 2
    assert np.abs(on_dla.run({"x": FRAMES[0]})["y"] - EXPECTED[0]).max() > 2e-3


def test_on_a_gpu_it_runs_on_the_callers_stream(cuda, monkeypatch):
    plan, board = built_here(), StandIn(monkeypatch)
    engine, faults = stoker.load(plan), iter([None, None, "writes nothing", "returns false"])
    board.fault = lambda: next(faults)
    assert_right(engine, range(2))
    assert (engine.device, runs(engine)) == ("cuda", [(1, 1, 1)] * 2)
    assert board.streams == {engine._idle[0]._stream}


def test_a_bundle_checks_it_with_and_without_the_dla_and_from_c(plan, monkeypatch, tmp_path):
    (tmp_path / "m.engine").write_bytes(plan)
    StandIn(monkeypatch)
    write_bundle(stoker.load(plan), tmp_path / "m.engine", tmp_path / "b")
    paths = [str(tmp_path / "b" / name) for name in ("m.engine", "selftest.npz")]
    assert run_selftest(*paths, frame_loop(), str(tmp_path / "report.txt")) == 0
    assert (tmp_path / "report.txt").read_text().count("and 0 without it") == 2


def test_the_command_builds_for_the_board(tmp_path, caplog):
    onnx.save(model_of((1, 8, 4, 4), "y = Conv(x, w)", w=(8, 8, 1, 1)), tmp_path / "m.onnx")
    words = ["build", tmp_path / "m.onnx", "-o", tmp_path / "m.engine", "--precision", "fp16", "--device", "cpu"]
    words += ["--dla", "jetson-orin", "--optimization-level", "0"]
    status, out, err = command(*words, "--target", "jetson-orin-nx", "--dla-core", "1", "--json")
    assert (status, "never met a real DLA" in err) == (0, True)
    assert json.loads(out)["board_memory"][0]["dla"] > 0
    with caplog.at_level(logging.ERROR):
        assert [each.core for each in stoker.load(tmp_path / "m.engine").dla_counters] == [1]
    assert "does not have the DLA of jetson-orin" in command(*words, "--target", "jetson-orin-nano").err
    assert "no DLA core 1" in command(*words, "--target", "jetson-orin-nx-8gb", "--dla-core", "1").err
