"""Candidates are checked, timed, remembered, and always have something behind them."""

import dataclasses
import json
import logging

import pytest

import stoker
from stoker.loops.kernels import Guard
from stoker.targets.cpu.bench import CpuBench
from stoker.targets.cpu.target import CpuTarget
from tests.support.onnx_models import assert_matches, floats, parse

MODEL = parse("(float[N,96] x) => (y) { m = MatMul(x, w)  y = Relu(m) }", w=floats(96, 96))
FEED = {"x": floats(64, 96)}
TUNED = {"optimization_level": 3, "shapes": {"x": ((1, 96), (64, 96), (99, 96))}}


def offer(monkeypatch, change):
    """Replace the candidates by `change(the first of them)`."""
    original = CpuTarget.candidates
    monkeypatch.setattr(CpuTarget, "candidates", lambda *given: iter(change(next(iter(original(*given))))))


def twins(candidate):
    return [dataclasses.replace(candidate, name=name) for name in ("first", "second")]


def tactics(engine):
    (layer,) = engine.layers
    return layer["tactics"]


def test_a_wrong_kernel_is_never_chosen_however_fast(monkeypatch, caplog):
    offer(monkeypatch, lambda good: [dataclasses.replace(good, name="idle", launches=list, cost=0.0), good])
    assert "idle" not in tactics(assert_matches(MODEL, FEED, **TUNED))
    assert "the tactic idle is not used" in caplog.text


def test_a_layer_that_reads_the_concatenation_it_writes_into_keeps_its_tactics(monkeypatch, caplog):
    offer(monkeypatch, twins)
    text = "(float[512,96] x) => (y) { a = MatMul(x, w)  b = MatMul(a, w)  y = Concat<axis=1>(a, b) }"
    engine = assert_matches(parse(text, w=floats(96, 96)), {"x": floats(512, 96)}, optimization_level=3)
    assert len(engine.layers) == 2 and "is not used" not in caplog.text


def test_the_fastest_wins_and_the_cache_spares_timing_it_again(monkeypatch, tmp_path, caplog):
    offer(monkeypatch, twins)
    monkeypatch.setattr(CpuBench, "time", lambda self, contenders: [2.0, 1.0])
    path = tmp_path / "timings.json"
    with caplog.at_level(logging.DEBUG, "stoker"):
        assert tactics(assert_matches(MODEL, FEED, timing_cache=path, **TUNED)) == ["second"]
    assert all(word in caplog.text for word in ("fused", "tried first", "tried second", "chose second"))
    assert json.loads(path.read_text())["format"] == 1
    monkeypatch.setattr(CpuBench, "time", lambda *_: pytest.fail("timed again"))
    assert tactics(assert_matches(MODEL, FEED, timing_cache=path, **TUNED)) == ["second"]


def test_the_cache_is_on_by_default(monkeypatch, tmp_path):
    offer(monkeypatch, twins)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stoker.build(MODEL, device="cpu", **TUNED)
    assert len(json.loads((tmp_path / "stoker" / "timings.json").read_text())["entries"]) == 1


def test_a_guarded_winner_has_the_plain_loops_behind_it(monkeypatch):
    def guarded(region_target, region, hints):
        (rows, _), best = region.shape, next(iter(original(region_target, region, hints)))
        yield dataclasses.replace(best, name="even rows", guard=Guard(1 - rows % 2))

    original = CpuTarget.candidates
    monkeypatch.setattr(CpuTarget, "candidates", guarded)
    assert tactics(assert_matches(MODEL, FEED, {"x": floats(7, 96)}, **TUNED)) == ["even rows", "loops"]


def test_a_workspace_limit_rules_out_all_but_the_most_frugal(monkeypatch, caplog):
    def both(best):
        hungry = dataclasses.replace(best, name="hungry", workspace=2, cost=0.0)
        return [hungry, dataclasses.replace(best, name="frugal", workspace=1)]

    offer(monkeypatch, both)
    monkeypatch.setattr(CpuBench, "time", lambda self, contenders: [1.0, 2.0])
    assert tactics(assert_matches(MODEL, FEED, workspace=2, **TUNED)) == ["hungry"]
    with caplog.at_level(logging.DEBUG, "stoker"):
        assert tactics(assert_matches(MODEL, FEED, workspace=0, **TUNED)) == ["frugal"]
    assert "skipped hungry: it needs more workspace" in caplog.text


def test_what_was_learnt_survives_an_interrupted_build(monkeypatch, tmp_path):
    def time_once(self, contenders):
        monkeypatch.setattr(CpuBench, "time", interrupt)
        return [1.0, 2.0]

    def interrupt(*_):
        raise KeyboardInterrupt

    offer(monkeypatch, twins)
    monkeypatch.setattr(CpuBench, "time", time_once)
    model = parse("(float[64,96] x) => (y) { m = MatMul(x, w)  y = MatMul(m, v) }", w=floats(96, 96), v=floats(96, 80))
    with pytest.raises(KeyboardInterrupt):
        stoker.build(model, device="cpu", timing_cache=tmp_path / "timings.json")
    assert len(json.loads((tmp_path / "timings.json").read_text())["entries"]) == 1


def test_a_kernel_whose_source_has_changed_misses_the_cache_and_is_checked_again(monkeypatch, tmp_path, caplog):
    with monkeypatch.context() as patch:
        offer(patch, twins)
        patch.setattr(CpuBench, "time", lambda self, contenders: [1.0, 2.0])
        assert tactics(assert_matches(MODEL, FEED, timing_cache=tmp_path / "timings", **TUNED)) == ["first"]
    offer(monkeypatch, lambda good: [dataclasses.replace(good, name="first", launches=list), twins(good)[1]])
    assert tactics(assert_matches(MODEL, FEED, timing_cache=tmp_path / "timings", **TUNED)) == ["second"]
