"""The caches of whole builds, of code and of kernels, and refitting."""

import dataclasses
import errno
import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import caches
from stoker.compiler import build_cache, pipeline
from stoker.compiler.build_cache import CachedBuild
from stoker.compiler.options import BuildOptions, DlaRequest
from stoker.native import MACHINES, Module, batches, compile_object
from stoker.onnx import definitions
from stoker.runtime import host
from stoker.targets.cpu.target import CpuTarget
from tests.support.onnx_models import assert_same, floats, parse, reference

FEED = {"x": floats(2, 4, 6, 6)}
READS = r"(?<!np)\.array\b(?! is (not )?None|\.size|\.shape)"
SCALE = '<domain: "mine", opset_import: ["": 18]> Twice (x) => (y) {{ y = {}(x, x) }}'


def network(seed=0, **changed):
    """Its normalisation is folded into the convolution, and its two MatMuls are merged."""
    weights = {name: floats(*shape, seed=seed + at) for at, (name, shape) in enumerate(SHAPES.items())}
    weights |= {"variance": 1 + weights["variance"] ** 2, "slope": np.float32(0.5), **changed}
    return parse(
        """(float[N,4,6,6] x) => (y, z) {
            c = Conv(x, w)  n = BatchNormalization(c, scale, bias, mean, variance)  r = PRelu(n, slope)
            f = Flatten(r)  y = MatMul(f, u)  z = MatMul(f, v)
        }""",
        **weights,
    )


SHAPES = {"w": (8, 4, 3, 3), "u": (128, 9), "v": (128, 5), **dict.fromkeys(("scale", "bias", "mean", "variance"), (8,))}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """Engines are this test's own. Kernels are shared, which saves time."""
    monkeypatch.setattr(build_cache, "engine_cache", lambda _: caches.Cache(tmp_path / "engines", 1 << 30))
    monkeypatch.setattr(pipeline.refitting, "engine_cache", build_cache.engine_cache)
    monkeypatch.setattr(definitions, "USER_OPERATORS", {})
    monkeypatch.setattr("stoker.onnx.custom.USER_OPERATORS", definitions.USER_OPERATORS)
    return tmp_path / "engines"


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def assert_right(engine, model):
    assert_same(engine.run(FEED), reference(model)(FEED))


def key(model, **options):
    return CachedBuild.of(model, BuildOptions(**{"device": "cpu", **options})).key


def test_a_second_process_imports_no_compiler(tmp_path):
    onnx.save(parse("(float[3] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    script = "import stoker, sys; stoker.build('m.onnx', cache='c'); print(*{'llvmlite', 'onnx'} & set(sys.modules))"
    environment = {**os.environ, "STOKER_ENGINE_CACHE_MB": "1"}
    runs = [subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment) for _ in range(2)]
    assert [len(output.split()) for output in runs] == [2, 0]
    assert len(list(tmp_path.glob("c/engines/*.engine"))) == 1
    assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("c/*/**/*")} == {0}


def test_sympy_is_imported_only_when_onnx_ir_needs_it():
    script = (
        "import sys, stoker.onnx, onnx_ir; assert 'sympy' not in sys.modules;"
        "print((onnx_ir.SymbolicDim('2 * n') + 1).evaluate({'n': 3}), type(sys.modules['sympy']).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"7", b"module"]


def test_a_hit_is_the_same_engine_with_the_same_warnings(monkeypatch, caplog, tmp_path):
    onnx.save(model := network(), path := tmp_path / "m.onnx")
    first = stoker.build(model, device="cpu", precision="fp16").serialize()
    (warning,) = caplog.messages
    forbid(monkeypatch, pipeline, "compile_source")
    for source in (model, path.read_bytes(), path):
        engine = stoker.build(source, device="cpu", precision="fp16")
        assert engine.serialize() == first
    assert caplog.messages == [warning] * 4
    with pytest.raises(stoker.EngineFileError, match="overwrite"):
        engine.save(path)


OTHER_VALUES = {
    "device": "auto",
    "precision": "fp16",
    "logits": "last",
    "calibration_method": "entropy",
    "target": "aarch64",
    "shapes": {"x": (1, 4, 6, 6)},
    "calibration": [FEED],
    "dla": DlaRequest("jetson-orin"),
}


def test_everything_that_a_build_depends_on_changes_its_key(monkeypatch):
    model = network()
    keys = [key(model), key(network(seed=1)), key(model, calibration=[{"x": FEED["x"] + 1}])]
    assert key(network()) == keys[0]
    for field in dataclasses.fields(BuildOptions):
        if field.name not in ("cache", "progress", "stopwatch", "timing_cache"):
            options = BuildOptions("cpu")
            object.__setattr__(options, field.name, OTHER_VALUES.get(field.name, [field.name]))
            keys.append(CachedBuild.of(model, options).key)
    for operator in ("Add", "Mul"):
        stoker.register_operator("Twice", domain="mine", body=SCALE.format(operator))
        keys.append(key(model))
    for owner, name, value in [
        (build_cache, "source_digest", "edited"),
        (host, "machine", "riscv64"),
        (host, "processor_features", {"sse2"}),
        (host, "default_threads", 99),
    ]:
        monkeypatch.setattr(owner, name, lambda value=value: value)
        keys.append(key(model))
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    keys.append(key(model))
    assert None not in keys and len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "options",
    [
        {"calibration": "folder"},
        {"calibration": iter([FEED])},
        {"calibration_cache": "ranges"},
        {"dump_kernels": "folder"},
        {"metric": max},
        {"save_quantized": Path("model.onnx")},
        {"timing_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_build_that_reads_or_writes_more_is_never_skipped(options):
    assert key(network(), **options) is None


def test_external_weights_count_by_their_content(tmp_path, monkeypatch):
    for seed in (0, 1, 0):
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(network(seed), tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
        assert_right(stoker.build(tmp_path / "m.onnx", device="cpu"), network(seed))
        if seed:
            forbid(monkeypatch, pipeline, "compile_source")


def test_damaged_and_misplaced_entries_are_passed_over(folder):
    models = network(), network(seed=1)
    for model in models:
        stoker.build(model, device="cpu")
    first, second = folder.glob("*.engine")
    first.write_bytes(second.read_bytes())
    for model in models:
        assert_right(stoker.build(model, device="cpu"), model)
    for path in folder.iterdir():
        data = bytearray(path.read_bytes())
        data[-min(len(data), 20)] ^= 1
        path.write_bytes(data)
    assert_right(stoker.build(models[0], device="cpu"), models[0])


def test_a_full_disk_only_costs_time(monkeypatch, folder):
    def pieces():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    caches.Cache(folder, 1000).write("0" * 64, 8, pieces())
    assert not list(folder.iterdir())
    folder.rmdir()
    folder.write_text("no folder can be made here")
    assert_right(stoker.build(network(), device="cpu"), network())


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 150), min_size=1, max_size=40))
def test_concurrent_writers_keep_the_bound_and_never_mix_entries(tmp_path_factory, lengths):
    cache = caches.Cache(tmp_path_factory.mktemp("bounded"), 1500)
    (cache.folder / "mine.engine").write_text("a user's own")

    def visit(length):
        cache.put(name := caches.digest(str(length)), bytes([length]) * length)
        return cache.get(name) in (None, bytes([length]) * length)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(visit, lengths))
    cache.put(last := caches.digest("last"), b"last")
    assert cache.get(last) == b"last" and (cache.folder / "mine.engine").exists()
    assert sum(path.stat().st_size for path in cache.folder.glob("?" * 64)) <= 1500


def test_the_caches_can_be_turned_off(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("STOKER_ENGINE_CACHE_MB")
    stoker.build(parse("(float[3] x) => (y) { y = Neg(x) }"), device="cpu", cache=False)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("STOKER_KERNEL_CACHE_MB", "much")
    with pytest.raises(stoker.OptionError, match="STOKER_KERNEL_CACHE_MB"):
        stoker.build(network())


def test_kernels_are_compiled_once_and_alike_in_a_worker(monkeypatch, tmp_path):
    module, machine, cache = Module(), MACHINES["aarch64"], caches.Cache(tmp_path / "kernels", 1 << 20)
    module.function("nothing", [])
    units = [batches.Unit(module.text().replace("nothing", name)) for name in "abc"]
    expected = [compile_object(unit.text, machine) for unit in units]
    request = {"text": units[0].text, "quick": False, "machine": ["aarch64", "aarch64", "generic", ["neon"]]}
    assert batches.base64.b64decode(batches._workers.ask(request)["object"]) == expected[0]
    monkeypatch.setattr(batches, "_CHARACTERS_PER_PROCESS", 1)
    assert batches.compile_objects(units, machine, cache, 2) == expected
    forbid(monkeypatch, batches, "compile_object")
    assert batches.compile_objects(units, machine, cache) == expected


def test_verbose_builds_in_earnest_and_times_each_stage(caplog):
    stoker.build(network(), device="cpu")
    with caplog.at_level(logging.DEBUG, "stoker"):
        stoker.build(network(), device="cpu")
    rows = [line.rsplit(None, 2) for line in caplog.messages[-1].splitlines()[1:]]
    seconds = {name: float(number) for name, number, _ in rows}
    assert {"Importing and simplifying", "Compiling kernels", "Loading the engine"} <= seconds.keys()
    assert sum(seconds.values()) == pytest.approx(2 * seconds["Total"], abs=0.1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_refit_compiles_nothing_and_equals_a_fresh_build(monkeypatch, precision):
    options = {"device": "cpu", "precision": precision, "optimization_level": 0}
    old, fresh = (stoker.build(network(seed), cache=False, timing_cache=False, **options) for seed in (0, 1))
    stoker.build(network(seed=2), **options)
    forbid(monkeypatch, CpuTarget, "compile")
    for engine in (stoker.build(network(1), refit=old, **options), stoker.build(network(1), **options)):
        assert engine.file.section("weights") == fresh.file.section("weights")
        assert_same(engine.run(FEED), fresh.run(FEED), tolerance=0)


def recurrent(seed):
    weights = {"w": floats(1, 32, 4, seed=seed), "r": floats(1, 32, 8, seed=seed)}
    return parse("(float[3,1,4] x) => (y) { y = LSTM<hidden_size=8>(x, w, r) }", **weights)


def quantized(seed):
    codes, scale = (floats(64, 64, seed=seed) * 20).astype(np.int8), np.float32(1 + seed // 2)
    return parse("(float[5,64] x) => (y) { w = DequantizeLinear(q, s)  y = MatMul(x, w) }", q=codes, s=scale)


@pytest.mark.parametrize("make", [recurrent, quantized])
def test_weights_that_are_rearranged_or_decoded_never_go_stale(make):
    for model in map(make, range(3)):
        engine = stoker.build(model, device="cpu")
        feed = {"x": floats(*engine.inputs[0].shape)}
        assert_same(engine.run(feed), reference(model)(feed))


def test_a_gpus_engine_is_refitted(cuda, monkeypatch):
    old, new = (parse("(float[4,32] x) => (y) { y = MatMul(x, w) }", w=floats(32, 16, seed=at)) for at in (0, 1))
    engine, feed = stoker.build(old, device="cuda", precision="fp16"), {"x": floats(4, 32)}
    forbid(monkeypatch, pipeline, "tune")
    refitted = stoker.build(new, device="cuda", precision="fp16", refit=engine)
    assert_same(refitted.run(feed), reference(new)(feed), tolerance=5e-3)


@pytest.mark.parametrize("change", [{"slope": np.float32(0.25)}, {"bias": np.zeros(8, "f"), "mean": np.zeros(8, "f")}])
def test_code_that_relied_on_a_value_is_not_refitted(change, caplog):
    old = stoker.build(network(**change), device="cpu")
    assert_right(stoker.build(network(), device="cpu"), network())
    assert not caplog.messages
    assert_right(stoker.build(network(), device="cpu", refit=old), network())
    assert "cannot be refitted" in caplog.text


def test_a_tactics_premise_is_checked_for_new_weights():
    def fit(largest):
        weights = np.arange(64 * 32).reshape(64, 32) % largest
        model = parse("(uint8[4,64] x) => (y) { y = MatMulInteger(x, w) }", w=weights.astype(np.int8))
        return stoker.build(model, target="x86-64-v3").header["refit"]["fit"]

    assert fit(50) == fit(60) != fit(127)


def test_only_premises_look_at_weights():
    """A tactic that reads `Operand.array` must put its conclusion among its target's `premises`, and be listed here."""
    targets = Path(stoker.__file__).parent / "targets"
    reading = {str(at.relative_to(targets)) for at in targets.rglob("*.py") if re.search(READS, at.read_text())}
    assert reading == {"cpu/gemm/packing.py", "cuda/gemm/groups.py", "cuda/gemm/operands.py", "cuda/target.py"}
