"""Engines whose code does not fit this machine, or is not trusted."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.compiler import regeneration
from stoker.native import MACHINES
from stoker.plan.writer import write_engine
from stoker.runtime import abi, host
from tests.support import plan_models as models
from tests.support.plans import plain_build

HEADER = {"precision": "fp32", "options": {"optimization_level": 0}}
X = np.ones((3, 8), np.float32)
FOREIGN = "aarch64" if host.machine() == "x86_64" else "x86-64"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("STOKER_ENGINE_CACHE_MB")


def serialized(model, **where):
    return b"".join(map(bytes, write_engine(model, [plain_build(model, **where)], HEADER).chunks()))


@pytest.mark.parametrize("cause", ["processor", "GPU", "ABI"])
def test_code_is_regenerated_once(cause, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(abi, "ABI", abi.ABI + (cause == "ABI"))
        where = {"processor": {"machine": MACHINES[FOREIGN]}, "GPU": {"device": "cuda", "architecture": "sm_999"}}
        data = serialized(models.layers(), **where.get(cause, {}))
    for _ in range(2):
        np.testing.assert_allclose(stoker.load(data).run({"x": X})["y0"], models.layers_expected(X), atol=1e-5)
        monkeypatch.setattr(regeneration, "compile_model", None)
    assert "Regenerating" in caplog.text and cause in caplog.text


def test_a_strangers_loop_is_checked_and_still_right():
    x = np.arange(3, dtype=np.float32)
    results = stoker.load(serialized(models.doubling()), trusted=False).run({"x": x, "least": 20})
    np.testing.assert_equal(tuple(results.values()), models.doubling_expected(x, 20))


@pytest.mark.parametrize("kind", ["engines", "models"])
def test_altered_files_end_in_a_result_or_an_error(kind):
    command = [sys.executable, "-m", "tests.support.fuzzing", kind, "45"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "'ran'" in done.stdout and "'refused'" in done.stdout, done.stdout + done.stderr
