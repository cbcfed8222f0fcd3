"""The tuner's reference must accept the kernels that are right."""

import numpy as np
import pytest

from stoker.ir import functions
from stoker.ir.evaluate import evaluate
from stoker.ir.primitives import Attention
from stoker.ir.trace import emit
from stoker.runtime.cuda import Gpu
from stoker.targets.cuda.bench import CudaBench
from stoker.tune import reference
from stoker.tune.tasks import TuningTask
from tests.support.gpu_templates import Problem, conv, weights


def test_a_million_terms_are_summed_as_well_as_float64_does():
    (region,) = Problem(lambda x: functions.reduce("add", x * x, [0]), (1 << 20, 4), precision="fp32").regions
    contents = reference.Contents({})
    expected = reference.expect([region], contents)
    (x,) = (contents[buffer].reshape(-1, 4).astype(np.float64) for buffer in region.reads)
    np.testing.assert_allclose(expected.values, (x * x).sum(0)[expected.offsets], 1e-6)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: functions.matmul(x, weights(64, 64)), [(64, 64)]),
        (lambda x: conv(x, weights(32, 32, 3, 3), pad=1), [(1, 32, 8, 8)]),
        (lambda *x: emit(Attention(0.125, False), *x), [(1, 1, 32, 64)] * 3),
    ],
    ids=["gemm", "conv", "attention"],
)
def test_tf32_kernels_pass_the_check(cuda, monkeypatch, function, shapes):
    problem = Problem(function, *shapes, precision="tf32")
    monkeypatch.setattr(problem.target, "bench", lambda sizes: CudaBench(problem.target.compile, Gpu(), sizes))
    monkeypatch.setattr(CudaBench, "time", lambda self, contenders: [1.0] * len(contenders))
    task = TuningTask(problem.regions[problem.own()], {}, problem.candidates()[:1], is_timed=True)
    task.run(problem.target)
    assert task.candidates and task.seconds


def test_a_large_picture_is_checked_on_a_few_lines():
    def function(x):
        w = weights(2, 3, 3, 2)
        return functions.conv(x, w, strides=[2, 1], dilations=[2, 1], before=[3, 1], after=[2, 0])

    problem = Problem(function, (3, 3, 90, 100), precision="fp32")
    (region,), contents = problem.regions, reference.Contents({})
    expected = reference.expect([region], contents)
    (whole,) = evaluate(problem.graph, [contents.tensor(region.operands[0].placement)])
    assert len(expected.offsets) < whole.size / 4 and expected.mismatch(whole.reshape(-1), 0) is None
