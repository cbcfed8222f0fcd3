"""cuBLASLt as a tactic: the real library on a real GPU, and else a stand-in. Here its time is whatever a test says."""

import numpy as np
import pytest

import stoker
from stoker.cli.trtexec.command import main as trtexec
from stoker.loops.kernels import LIBRARY
from stoker.runtime import cublas
from stoker.runtime.cuda import Gpu, find_gpu
from stoker.targets.cuda.bench import CudaBench
from stoker.targets.cuda.target import CudaTarget
from stoker.tune import library
from tests.support.emulated_gpu import emulate_gpu
from tests.support.fake_cublas import FakeCublas
from tests.support.onnx_models import assert_same, build, floats, parse, reference

pytest.importorskip("triton")
IS_EMULATED = find_gpu() is None
FEED = {"x": floats(64, 64)}
GELU = "s = Div(b, root)  e = Erf(s)  f = Add(e, one)  g = Mul(b, f)  h = Mul(g, half)"


@pytest.fixture(autouse=True)
def times(monkeypatch):
    times = {"library": 1e-6}
    if IS_EMULATED:
        installed = cublas.Cublas(FakeCublas(emulate_gpu(monkeypatch)))
        monkeypatch.setattr(cublas, "find_cublas", lambda gpu: installed)
    elif cublas.find_cublas(Gpu()) is None:
        pytest.skip("cuBLASLt is not installed")
    monkeypatch.setattr(CudaTarget, "bench", lambda self, sizes: CudaBench(self.compile, self.gpu, sizes))
    monkeypatch.setattr(CudaTarget, "candidates_at_level", (2,) * 6)
    monkeypatch.setattr("stoker.targets.cuda.gemm.search._WORTH_TUNING", 0)
    monkeypatch.setattr(library, "_LEAST_OPERATIONS", 0)

    def time(self, contenders):
        return [times["library"] if launches[0].kernel is LIBRARY else 1e-4 for launches in contenders]

    monkeypatch.setattr(CudaBench, "time", time)
    return times


def model_with(epilogue, rows=64):
    """The product under test lies between two others, so that it reads and writes 16 bits."""
    text = f"""(float[{rows},64] x) => (y) {{
        t = MatMul(x, u)  r = Tanh(t)  [tested] a = MatMul(r, v)  b = Add(a, bias)  {epilogue}  y = MatMul(h, w) }}"""
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "zero": 0}
    arrays = {name: floats(64, 64, seed=seed) / 8 for seed, name in enumerate("uvw")}
    return parse(text, bias=floats(64), **arrays, **{name: np.float32(x) for name, x in numbers.items()})


def engine_of(model, **options):
    return build(model, **{"device": "cuda", "precision": "fp16", "optimization_level": 3, **options})


def called(engine):
    (layer,) = (layer for layer in engine.layers if "tested" in layer["nodes"])
    return layer["tactic"].startswith("cuBLASLt")


@pytest.mark.parametrize(
    ("epilogue", "precision", "is_called"),
    [
        ("h = Identity(a)", "fp16", True),
        ("h = Relu(b)", "fp16", True),
        ("c = Add(b, r)  h = Relu(c)", "fp16", True),
        ("h = Add(r, b)", "fp16", True),
        ("h = Relu(b)", "bf16", True),
        (GELU, "fp16", True),
        ("h = Clip(b, zero, one)", "fp16", False),
        ("c = Relu(b)  h = Add(c, r)", "fp16", False),
        ("h = Add(b, a)", "fp16", False),
        ("h = Relu(b)", "fp32", False),
    ],
)
def test_the_library_takes_the_epilogues_on_its_menu(epilogue, precision, is_called):
    engine = engine_of(model := model_with(epilogue), precision=precision)
    assert called(engine) == is_called
    for feed in (FEED, FEED, {"x": -FEED["x"]}, FEED):
        assert_same(engine.run(feed), reference(model)(feed), 3e-2 if precision == "bf16" else 3e-3)


def test_it_takes_a_dynamic_size_only_near_those_where_it_won(monkeypatch):
    def time(self, contenders):
        wins = 64 in self._values.values() or 512 in self._values.values()
        return [1e-6 if launches[0].kernel is LIBRARY and wins else 1e-4 for launches in contenders]

    monkeypatch.setattr(CudaBench, "time", time)
    monkeypatch.setattr("stoker.tune.choosing._LEAST_OPERATIONS_FOR_OTHER_SIZES", 0)
    model, multiply, heights = model_with("c = Add(b, r)  h = Relu(c)", "N"), cublas.Cublas.multiply, set()
    engine = engine_of(model, shapes={"x": ((0, 64), (64, 64), (512, 64))})

    def watched(self, operands, stream):
        heights.add(operands.problem.rows)
        return multiply(self, operands, stream)

    monkeypatch.setattr(cublas.Cublas, "multiply", watched)
    engine.release_memory()  # After the warm-up, the plan calls the library at the optimum by itself.
    for rows in (0, 1, 32, 51, 64, 77, 128, 499):
        feed = {"x": floats(rows, 64)}
        assert_same(engine.run(feed), reference(model)(feed), 3e-3)
    assert heights == {51, 64, 77, 499}


def test_a_nan_is_not_hidden_by_its_relu():
    x = FEED["x"].copy()
    x[3, 5] = np.nan
    y = engine_of(model_with("h = Relu(b)")).run({"x": x})["y"]
    assert np.isnan(y).any(1).nonzero()[0].tolist() == [3]


def test_the_engine_runs_where_the_library_is_missing(monkeypatch):
    saved = engine_of(model := model_with("h = Relu(b)")).serialize()
    monkeypatch.setattr(cublas, "find_cublas", lambda gpu: None)
    assert_same(stoker.load(saved).run(FEED), reference(model)(FEED), 3e-3)


def refuse(*arguments):
    raise stoker.DeviceError("cublasLtMatmul failed with status 15.")


def test_a_library_that_fails_is_not_called_again(monkeypatch):
    engine = engine_of(model := model_with("h = Relu(b)"))
    monkeypatch.setattr(cublas.Cublas, "multiply", refuse)
    engine.release_memory()
    with pytest.raises(stoker.DeviceError, match="own kernels"):
        engine.run(FEED)
    assert_same(engine.run(FEED), reference(model)(FEED), 3e-3)
    assert not called(engine_of(model))


@pytest.mark.parametrize(
    ("seconds", "options"), [(2e-4, {}), (0.99e-4, {}), (1e-6, {"workspace": 0}), (1e-6, {"optimization_level": 2})]
)
def test_it_is_left_out_unless_it_is_allowed_and_saves_enough(seconds, options, times):
    times["library"] = seconds
    assert not called(engine_of(model_with("h = Relu(b)"), **options))


@pytest.mark.parametrize(("flags", "is_called"), [([], True), (["--tacticSources=-cublasLt,+CUDNN"], False)])
def test_trtexec_can_switch_it_off(flags, is_called, tmp_path, capsys):
    (model := tmp_path / "m.onnx").write_bytes(model_with("h = Relu(b)").SerializeToString())
    assert trtexec([f"--onnx={model}", f"--saveEngine={tmp_path / 'e'}", "--fp16", "--buildOnly", *flags]) == 0
    assert called(stoker.load(tmp_path / "e")) == is_called
    assert ("for CUDNN, has no effect" in capsys.readouterr().err) == bool(flags)


def test_a_second_build_takes_the_verdict_from_the_timing_cache(tmp_path, times):
    options = {"timing_cache": tmp_path / "timings.json"}
    assert called(engine_of(model_with("h = Relu(b)"), **options))
    times["library"] = 1.0
    assert called(engine_of(model_with("h = Relu(b)"), **options))
