"""Random operators draw anew in each run and in each round of a Loop, and a seed makes the sequence repeat."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import stoker
from stoker.bundle.writing import write_bundle
from stoker.ir.evaluate import evaluate
from stoker.plan.graph_format import read_model
from stoker.runtime.selftest import run_selftest
from tests.support.c_runtime import CMachine
from tests.support.gpu_contexts import Bound
from tests.support.onnx_models import build, floats, parse
from tests.support.plans import Machine

FEED = {"x": np.zeros(8, np.float32)}
THREE_NODES = """(float[8] x) => (seeded, first, second) {
    seeded = RandomUniformLike<seed = 7.0>(x)  first = RandomUniformLike(x)  second = RandomUniformLike(x) }"""


@pytest.fixture(scope="module")
def model():
    return read_model(build(parse(THREE_NODES)).file)


def draws(engine, runs=4):
    """By run, output and element."""
    return np.array([list(engine.run(FEED).values()) for _ in range(runs)])


def are_all_different(numbers):
    rows = np.reshape(numbers, (-1, np.shape(numbers)[-1]))
    return len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.parametrize("runtime", [Machine, CMachine])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_runtime_draws_anew_and_repeats_what_is_seeded(model, runtime, device):
    machine, reference = runtime(device), Machine("cpu").engine(model)
    reference.seed(5)
    expected, engine = draws(reference), machine.engine(model)
    found = draws(engine)
    np.testing.assert_array_equal(found[:, 0], expected[:, 0])
    assert are_all_different(expected)
    assert are_all_different([found[:, 1:], expected[:, 1:], draws(machine.engine(model))[:, 1:]])
    engine.seed(5)
    np.testing.assert_array_equal(draws(engine), expected)


def test_loading_uses_none_of_the_sequence_and_new_working_memory_does_not_restart_it(model):
    cold = Machine("cpu").engine(model)
    warm = stoker.load(cold.serialize())
    before = draws(warm)
    np.testing.assert_array_equal(before[:, 0], draws(cold)[:, 0])
    warm.release_memory()
    assert are_all_different([before, draws(warm)])


def test_the_evaluator_gives_the_first_draw_of_seed_zero(model):
    engine = Machine("cpu").engine(model, repeats_draws=True)
    np.testing.assert_array_equal(draws(engine, 2), [evaluate(model.graph, [FEED["x"]])] * 2)


def test_runs_are_not_correlated():
    engine = build(parse("(float[4] x) => (y) { y = RandomNormalLike<seed = 1.0>(x) }"))
    y = np.array([engine.run({"x": np.zeros(4, np.float32)})["y"] for _ in range(4000)])
    np.testing.assert_allclose(np.cov(np.hstack([y[1:], y[:-1]]).T), np.eye(8), atol=0.08)


def test_each_replay_of_a_callers_graph_draws_anew(cuda):
    engine = build(parse(THREE_NODES), device="cuda")
    engine.seed(3)
    expected = draws(engine)
    engine.seed(3)
    bound, found = Bound(engine), []
    bound.write(FEED)
    replay = bound.captured()
    for _ in expected:
        replay()
        found.append(list(bound.read().values()))
    np.testing.assert_array_equal(found, expected)
    assert are_all_different(found)


@pytest.mark.parametrize("seed", ["", ", seed = 2.0"])
def test_each_round_of_nested_loops_draws_anew(build, seed):
    text = f"""(float[8] x) => (y) {{
        y = Loop(three, yes) <body = outer (int64 i, bool c) => (bool d, float[3,8] rows) {{
            d = Identity(c)
            rows = Loop(three, yes) <body = inner (int64 j, bool e) => (bool f, float[8] row) {{
                f = Identity(e)  row = RandomUniform<shape = [8]{seed}>() }}> }}> }}"""
    assert are_all_different(draws(build(parse(text, three=np.int64(3), yes=np.bool_(True))), 2))


def test_each_call_of_a_function_has_a_stream_of_its_own():
    text = """<ir_version: 9, opset_import: ["": 17, "own": 1]>
        main (float[8] x) => (float[8] a, float[8] b) { a = own.Noise(x)  b = own.Noise(x) }
        <domain: "own", opset_import: ["": 17]> Noise (x) => (y) { y = RandomUniformLike(x) }"""
    assert are_all_different(draws(build(onnx.parser.parse_model(text))))


NOISY = """(float[N,8] x) => (y, kept) {
    h = MatMul(x, w)  same = Dropout(h)  noise = RandomNormalLike<scale = 2.0>(same)  s = Add(same, noise)
    y = MatMul(s, w)  kept = Dropout(x, half, yes) }"""


def noisy(scale=1):
    return parse(NOISY, w=floats(8, 8) * scale, half=np.float32(0.5), yes=np.bool_(True))


def test_verify_gives_onnxruntime_the_engines_numbers_and_still_finds_faults():
    engine, inputs = build(noisy()), [{"x": floats(rows, 8)} for rows in (3, 5)]
    assert stoker.verify(noisy(), engine, inputs=inputs).passed
    wrong = stoker.verify(noisy(scale=1.1), engine, inputs=inputs)
    assert not wrong.passed and wrong.fault.node == "MatMul_h"


def test_a_bundles_self_test_passes(tmp_path, capsys):
    write_bundle(build(noisy()), Path("noisy.engine"), tmp_path, {"x": floats(3, 8)})
    assert run_selftest(str(tmp_path / "noisy.engine"), str(tmp_path / "selftest.npz")) == 0
    assert "not compared" not in capsys.readouterr().out


def test_a_seed_is_a_whole_number(model):
    with pytest.raises(stoker.InputError, match="whole number"):
        Machine("cpu").engine(model).seed(-1)
