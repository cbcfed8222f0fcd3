"""A GPU that shares the host's memory, as a Jetson's does."""

import gc
import tracemalloc

import numpy as np
import pytest

import stoker
from stoker.runtime import load
from tests.support.emulated_gpu import emulate_gpu
from tests.support.onnx_models import floats, parse

pytest.importorskip("triton")


@pytest.fixture
def jetson(monkeypatch):
    gpu = emulate_gpu(monkeypatch, sm=87)
    gpu.is_integrated = True
    yield gpu
    assert not gpu.errors


def copies(gpu):
    return gpu.calls["cuMemcpyHtoDAsync_v2"], gpu.calls["cuMemcpyDtoHAsync_v2"]


def test_the_engines_arrays_are_used_where_they_lie_and_others_are_copied_once(jetson):
    engine = stoker.build(parse("(float[n,8] x) => (y) { y = Neg(x) }"), device="cuda", optimization_level=0)
    x, y = engine.empty("x", (3, 8)), engine.empty("y", (3, 8))
    x[...] = floats(3, 8)
    jetson.calls.clear()
    engine.run({"x": x}, {"y": y})
    assert copies(jetson) == (0, 0)
    np.testing.assert_array_equal(y, -x)
    np.testing.assert_array_equal(engine.run({"x": x[1:]})["y"], -x[1:])
    assert copies(jetson) == (0, 1)
    np.testing.assert_array_equal(engine.run({"x": x.copy()})["y"], -x)
    assert copies(jetson) == (1, 2)
    held = len(jetson.live)
    del x, y
    gc.collect()
    assert len(jetson.live) == held - 2
    with pytest.raises(stoker.InputError, match=r"needs a shape of whole numbers, and \['n', 8\]"):
        engine.empty("x")


def test_an_engine_that_came_as_bytes_does_not_keep_them(jetson):
    model = parse("(int64[1] i) => (y) { y = Gather(table, i) }", table=floats(2048, 1024))
    built = stoker.build(model, device="cuda", optimization_level=0)
    tracemalloc.start()
    try:
        engine = load(built.serialize())
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1.2 * (8 << 20)  # The pretended GPU's copy.
    assert engine.serialize() == built.serialize()
