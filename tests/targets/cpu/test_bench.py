import numpy as np

from stoker.ir import functions
from stoker.ir.evaluate import evaluate
from stoker.ir.trace import constant
from stoker.tune.tasks import weights_of
from tests.support.templates import Problem, random


def test_large_weights_are_timed_on_true_copies():
    x, weights = random((4, 1024)), random((1024, 1024))
    problem = Problem(lambda x: functions.matmul(x, constant(weights)), [(x.shape, x.dtype)])
    launches, bench = next(iter(problem.tactics().values())), problem.target.bench({})
    bench.write(problem.program.inputs[0], x)
    for weight in weights_of(launches):
        bench.write(weight, evaluate(weight.recipe, [])[0])
    assert len(bench.time([launches, launches])) == 2
    np.testing.assert_allclose(bench.read(problem.program.outputs[0]), (x @ weights).reshape(-1), atol=1e-3)
