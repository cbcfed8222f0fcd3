import contextlib

import pytest

from stoker.ir import functions
from stoker.runtime.cuda import Gpu
from stoker.targets.cuda.bench import CudaBench
from tests.support.emulated_gpu import emulate_gpu
from tests.support.gpu_templates import Problem, weights

pytest.importorskip("triton")


def test_each_repeat_has_weights_of_its_own_and_nothing_is_left_behind(monkeypatch):
    gpu = emulate_gpu(monkeypatch)
    problem = Problem(lambda x: functions.matmul(x, weights(16, 16)), (4, 16), precision="fp32")
    (launch,) = problem.tactic("").launches()
    weight = next(place for place, buffer in enumerate(launch.arguments) if buffer.recipe)
    seen = []
    gpu.run_kernel = lambda run: seen.append(run.parameter(weight) if run.name.startswith("gemm") else None)

    with contextlib.closing(CudaBench(problem.target.compile, Gpu(), {})) as bench:
        (seconds,) = bench.time([[launch]])

    flush, *repeats = seen[: seen.index(None, 1)]
    assert flush is None and len(set(repeats)) == len(repeats) > 1
    assert seconds == pytest.approx(1e-5 / len(repeats))  # The fake driver's events are 10 µs apart.
    assert not gpu.live and not gpu.errors
