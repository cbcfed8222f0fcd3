"""One suite for both targets. Where there is no GPU, "cuda" is emulated: kernels run in Triton's interpreter."""

import functools
import logging

import pytest

import stoker
from stoker.runtime.cuda import find_gpu
from tests.support.emulated_gpu import emulate_gpu

HAS_GPU = find_gpu() is not None


def pytest_addoption(parser):
    parser.addoption(
        "--compile-kernels",
        action="store_true",
        help="with no GPU, compile every kernel that is interpreted, not only those of tests marked `compiles`",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "compiles: with no GPU, compile this test's kernels besides interpreting them")


def pytest_report_header():
    return "cuda: a real GPU" if HAS_GPU else "cuda: emulated in Triton's interpreter"


@pytest.fixture(scope="session", autouse=True)
def _temporary_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Tests patch the compiler and watch it work. Those of this cache turn it on again.
        patch.setenv("STOKER_ENGINE_CACHE_MB", "0")
        yield


@pytest.fixture
def cuda(request, monkeypatch, caplog):
    """Makes `device="cuda"` work for the length of a test, which fails if a build had to drop a broken kernel."""
    errors = []
    if not HAS_GPU:
        pytest.importorskip("triton")
        compiles = request.config.getoption("--compile-kernels") or request.node.get_closest_marker("compiles")
        errors = emulate_gpu(monkeypatch, compiles=bool(compiles)).errors
    yield
    if errors:
        raise errors[0]
    warnings = [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
    assert not [record.getMessage() for record in warnings if record.module in ("compile", "tasks")]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def build(device):
    """`stoker.build`, for each target in turn."""
    return functools.partial(stoker.build, device=device)
