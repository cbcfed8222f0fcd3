"""On a GPU, a dynamic engine runs the tactic that won at the nearest sizes."""

import dataclasses

import pytest

import stoker
from stoker.targets.cuda.target import CudaTarget
from stoker.tune import choosing
from tests.conftest import HAS_GPU
from tests.support.emulated_gpu import emulate_gpu
from tests.support.onnx_models import assert_same, floats, parse, reference

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="it reads the emulated GPU's launches")
MODEL = parse("(float[N,16,K] x) => (y) { t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t) }")


@pytest.fixture
def winner_for(monkeypatch):
    """Every point gets a winner of its own, named after its sizes."""
    gpu, original, names = emulate_gpu(monkeypatch), CudaTarget.candidates, {}

    def candidates(target, region, hints):
        first, *others = original(target, region, hints)
        name = "x".join(str(hints[symbol]) for letter in "NK" for symbol in hints if symbol.name == letter)

        def launches():
            *before, last = first.launches()
            kernel = dataclasses.replace(last.kernel, source=f"{last.kernel.source}\n# {name}\n")
            names[kernel] = name
            return [*before, dataclasses.replace(last, kernel=kernel)]

        return [dataclasses.replace(first, name=name, launches=launches, cost=0.0), first, *others]

    monkeypatch.setattr(CudaTarget, "candidates", candidates)
    monkeypatch.setattr(choosing, "_LEAST_OPERATIONS_FOR_OTHER_SIZES", 0)
    engine = stoker.build(MODEL, device="cuda", shapes={"x": ((1, 16, 4), (8, 16, 32), (32, 16, 256))})

    def winner(batch, depth):
        feed = {"x": floats(batch, 16, depth)}
        assert_same(engine.run(feed), reference(MODEL)(feed), 1e-4)
        return names[gpu.launched[-1]]

    return winner


def test_depth_decides_first_and_then_work(winner_for):
    tuned = [(1, 4), (32, 4), (1, 32), (4, 32), (8, 32), (16, 32), (32, 32), (1, 256), (32, 256)]
    nearest = {**{point: point for point in tuned}, (5, 32): (4, 32), (6, 32): (8, 32), (1, 200): (1, 256)}
    assert {sizes: winner_for(*sizes) for sizes in nearest} == {sizes: f"{n}x{k}" for sizes, (n, k) in nearest.items()}
