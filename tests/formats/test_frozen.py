"""Files of format version 1, which every later release must still read. They are never written again.

The engines were built for baseline x86-64, and their expected outputs are onnxruntime's.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.quantize.cache import parse_cache
from stoker.tune.cache import TimingCache
from tests.support.onnx_models import assert_same, build, floats, parse

FOLDER = Path(__file__).parent / "version1"
ENGINES = {
    "engine": "a convolution, TopK, NonZero, a Loop and an If",
    "attention": "no mask, a bias, masks that fill with -inf and with -1e4, a causal mask of any length, grouped heads",
    "quantized": "Q/DQ around a convolution and a MatMul; INT8 weights alone; block INT4 weights",
    "nms": "NonMaxSuppression",
    "random": "the rounded range of a RandomUniform and moments of a RandomNormalLike",
    "fp16": "a MatMul with a bias, in FP16",
}


@pytest.mark.parametrize("trusted", [True, False], ids=["trusted", "not trusted"])
@pytest.mark.parametrize("name", ENGINES)
def test_the_engine_answers(name, trusted):
    engine = stoker.load(FOLDER / f"{name}.bin", trusted=trusted)
    inputs, expected = (dict(np.load(FOLDER / f"{name}_{side}.npz")) for side in ("inputs", "outputs"))
    assert_same(engine.run(inputs), expected, 2e-2 if name == "fp16" else 1e-4)


def test_the_engine_keeps_its_profiles():
    engine = stoker.load(FOLDER / "engine.bin")
    assert engine.profiles == ({"image": ((1, 3, 8, 8), (2, 3, 8, 8), (4, 3, 8, 8))},)


def test_the_engines_header_is_read():
    header = stoker.read_header(FOLDER / "engine.bin")
    assert header["format"] == 1 and header["inputs"][1] == {"name": "ids", "dtype": "int64", "shape": ["K"]}


def test_the_timing_cache_is_read():
    data = (FOLDER / "timings.json").read_bytes()
    entries = TimingCache.from_bytes(data).entries
    assert entries and {key: list(timing) for key, timing in entries.items()} == json.loads(data)["entries"]


def test_the_calibration_cache_builds_an_engine(tmp_path):
    x, w = floats(64, 64), floats(64, 64) / 8
    assert parse_cache((FOLDER / "calibration.cache").read_bytes())["x"] == pytest.approx(np.abs(x).max())
    model = parse("(float[64,64] x) => (float[64,64] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }", w=w)
    engine = build(model, precision="int8", calibration_cache=shutil.copy(FOLDER / "calibration.cache", tmp_path))
    assert_same(engine.run({"x": x}), {"y": np.maximum(x @ w, 0) @ w}, 5e-2)
