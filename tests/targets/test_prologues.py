"""An operand computed while it is loaded equals one that was stored first, on both targets."""

import logging
import re

import pytest

from stoker.targets.cpu.bench import CpuBench
from stoker.tune import choosing
from tests.support.onnx_models import assert_matches, floats, parse

CONSTANTS = "<float[4] twice = {1, 1, 2, 2}, int64[8] pads = {0, 0, 2, 1, 0, 0, 1, 2}, float half = {0.5}>"
PROLOGUES = {
    "upsampling": 'u = Resize<mode="nearest">(h, , twice)  p = Pad<mode="edge">(u, pads)',
    "padding": 'p = Pad<mode="reflect">(h, pads)',
    "padding with a value": "p = Pad(h, pads, half)",
    "normalising": "g = GlobalAveragePool(h)  m = Conv(g, square)  c = Sub(h, m)  p = Tanh(c)",
    "scaling": "g = GlobalMaxPool(h)  r = Conv(g, square)  p = Mul(h, r)",
}


def model(body, shape="1,16,9,10", channels=16):
    text = f"(float[{shape}] x) => (y) {CONSTANTS} {{ h = Conv(x, square)  {body}  y = Conv<pads=[1,1,1,1]>(p, w) }}"
    return parse(text, square=floats(16, 16, 1, 1) / 4, w=floats(8, channels, 3, 3) / 12)


@pytest.fixture
def always_fused(monkeypatch):
    def separately(self, run, plain=choosing.Chooser._separately):
        return choosing.Candidate(choosing.SEPARATE, plain(self, run).launches, 1.0)

    monkeypatch.setattr(choosing.Chooser, "_separately", separately)


def last_kind(engine):
    return engine.layers[-1]["kind"]


@pytest.mark.parametrize("name", PROLOGUES)
def test_an_operand_is_computed_while_loading(name, device, always_fused):
    engine = assert_matches(model(PROLOGUES[name]), {"x": floats(1, 16, 9, 10)}, device=device)
    assert last_kind(engine) == "Pointwise + Conv"


def test_a_concatenation_is_computed_in_part_and_read_in_part(device, always_fused):
    body = "s = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Resize(s, , twice)  p = Concat<axis=1>(u, h)"
    engine = assert_matches(model(body, "1,16,48,48", 32), {"x": floats(1, 16, 48, 48)}, device=device)
    assert last_kind(engine) == "Pointwise + Conv"


def test_free_sizes_and_an_infinity_beside_the_padding(device, always_fused):
    feeds = [{"x": floats(*shape)} for shape in [(2, 16, 3, 5), (1, 16, 1, 1), (0, 16, 4, 4)]]
    body = "g = GlobalMaxPool(h)  r = Conv(g, square)  c = Sub(h, r)  e = Exp(c)  p = Div(half, e)"
    shapes = {"x": ((0, 16, 1, 1), (1, 16, 8, 8), (2, 16, 9, 9))}
    assert last_kind(assert_matches(model(body, "N,16,H,W"), *feeds, device=device, shapes=shapes)).endswith("+ Conv")


@pytest.mark.parametrize(("seconds", "kind"), [([1.0, 2.0], "Pointwise + Conv"), ([2.0, 1.0], "Conv")])
def test_the_tuner_checks_it_and_times_it_against_storing_first(seconds, kind, monkeypatch, caplog):
    monkeypatch.setattr(choosing, "_WORTH_TRYING_FUSED", 100)
    monkeypatch.setattr(CpuBench, "time", lambda self, each: [seconds[len(launches) > 2] for launches in each])
    with caplog.at_level(logging.DEBUG, "stoker"):
        proto, feed = model(PROLOGUES["upsampling"], "1,16,24,24"), {"x": floats(1, 16, 24, 24)}
        engine = assert_matches(proto, feed, optimization_level=3, timing_cache=False)
    assert last_kind(engine) == kind and re.search(r"tried separate", caplog.text) and "is not used" not in caplog.text
