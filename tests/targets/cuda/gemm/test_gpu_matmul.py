import numpy as np
import pytest

from stoker.ir import functions, shaping
from stoker.ir.dtypes import FLOAT16, FLOAT32, UINT8
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant
from stoker.targets.cuda.gemm import cost_model, search
from tests.support.gpu_templates import Problem, weights

pytestmark = pytest.mark.usefixtures("cuda")


def dense(depth, columns):
    return lambda x: functions.apply("max", functions.matmul(x, weights(depth, columns)) + weights(columns), 0)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_tails_along_every_axis(precision):
    Problem(dense(43, 37), (21, 43), precision=precision).check(r"s\d$", "any size")


@pytest.mark.parametrize(
    "tactic",
    [
        r"x96x\d+ w4 s\d$",
        r"x96x.* tma$",
        "tma split",
        "x96x.*warp-specialized$",
        "warp-specialized split",
        r"s\d split-K 4 in a cluster",
    ],
)
def test_ways_to_tile_with_a_residual(tactic):
    problem = Problem(lambda x, y: dense(208, 88)(x) + y, (70, 208), (70, 88), multiprocessors=16)
    problem.check(tactic)


@pytest.mark.parametrize(
    "tactic",
    [
        "64x96x.* ping-pong",
        "64x32x.* ping-pong",
        "warp-specialized persistent",
        "x96x.* cooperative 3$",
        "w8 .* ping-pong",
    ],
)
@pytest.mark.parametrize("adds", [False, True])
def test_persistent_consumers_take_tile_after_tile(tactic, adds):
    def function(x, y):
        product = functions.matmul(x, weights(144, 88)) + weights(88)
        return product + y if adds else product

    Problem(function, (300, 144), (300, 88), multiprocessors=2).check(tactic)


@pytest.fixture
def multicasting(monkeypatch):
    """It would not pay at these sizes."""
    monkeypatch.setattr(cost_model, "COSTS", cost_model.COSTS._replace(multicast_start=-1e6))
    monkeypatch.setattr(search, "_ranked", search._ranked.__wrapped__)


@pytest.mark.compiles
@pytest.mark.usefixtures("multicasting")
@pytest.mark.parametrize("rows", [256, 300, 384], ids=["whole", "a tail", "a tile beyond the end"])
@pytest.mark.parametrize("tactic", ["^gemm 128x96x.* ping-pong .*multicast", "cooperative 2 .*multicast"])
def test_a_pair_of_blocks_shares_its_weights(tactic, rows):
    problem = Problem(
        lambda x, y, z: dense(208, 184)(x) * z + y, (rows, 208), (rows, 184), (rows, 1), multiprocessors=2
    )
    problem.check(tactic)


@pytest.mark.usefixtures("multicasting")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_multicast_at_any_number_of_rows_and_in_a_batch(precision):
    m, options = Symbol("m", 0, 1 << 20), {"precision": precision, "multiprocessors": 4}
    Problem(dense(64, 96), (m, 64), hints={m: 600}, **options).check("multicast", at=[{m: 1}, {m: 0}, {m: 131}])
    Problem(lambda x: functions.matmul(x, weights(3, 64, 40)), (3, 190, 64), **options).check("multicast")


@pytest.mark.usefixtures("multicasting")
@pytest.mark.parametrize(("multiprocessors", "tactic"), [(1, "persistent direct"), (2, "multicast direct")])
def test_wide_results_leave_shared_memory_to_the_stages(multiprocessors, tactic):
    problem = Problem(lambda x, y: dense(208, 120)(x) + y, (300, 208), (300, 120), multiprocessors=multiprocessors)
    problem.check(f"128x128x.* {tactic}")


def test_a_split_sum_without_clusters():
    Problem(dense(200, 24), (3, 200), sm=80).check("split-K 4 by a second kernel")


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 40, 24), (5, 1, 7), (9, 20, 1), (1, 1, 1)])
def test_axes_of_length_one(rows, depth, columns):
    Problem(lambda a, b: functions.matmul(a, b), (rows, depth), (depth, columns)).check("")
    Problem(dense(depth, columns), (rows, depth), precision="fp32").check("")


@pytest.mark.parametrize(("left", "right"), [((2, 3), (2, 3)), ((2, 3), (2, 1)), ((1, 3), (2, 1))])
def test_batches_broadcast(left, right):
    def transposed(a, b):
        return functions.matmul(a, shaping.swap_last_axes(b))

    Problem(transposed, (*left, 5, 24), (*right, 9, 24), precision="fp32").check("")
    Problem(lambda a: functions.matmul(a, weights(*right, 24, 9)), (*left, 5, 24)).check("")


@pytest.mark.parametrize(("left", "right"), [((2, 2), (2, 2)), ((1, 3), (2, 1))])
def test_tma_moves_the_tiles_of_a_batch(left, right):
    def function(a, b):
        return functions.matmul(functions.maximum(a, -1), shaping.swap_last_axes(functions.maximum(b, -1)))

    Problem(function, (*left, 70, 64), (*right, 40, 64), multiprocessors=2).check("tma$", "ping-pong")


def test_sizes_that_are_known_only_at_run_time():
    m, k, n = (Symbol(name, 0, 1 << 40) for name in "mkn")
    problem = Problem(functions.matmul, (m, k), (k, n), hints={m: 20, k: 70, n: 9})
    problem.check(r"s\d$", "split", "any size", at=[{m: 33, k: 3, n: 35}, {m: 2, k: 0, n: 3}])
    Problem(dense(64, 32), (m, 64), hints={m: 64}).check("tma", at=[{m: 1}, {m: 0}, {m: 131}])


@pytest.mark.parametrize("sm", [53, 90])
@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("right", [np.int8, np.uint8])
def test_bytes_sum_exactly(left, right, sm):
    problem = Problem(lambda x: functions.matmul(x, weights(600, 20, dtype=right)), (17, 600), dtype=left, sm=sm)
    problem.check("")


@pytest.mark.parametrize("zero", [0, 3, 128])
def test_bytes_with_a_residual_are_rounded_to_even_and_clamped(zero):
    def function(x, y):
        total = functions.cast(functions.matmul(x, weights(64, 32, dtype=np.int8)), FLOAT32) * 2.0**-10
        half = functions.cast(functions.cast(functions.cast(y, FLOAT32) * 0.5, FLOAT16), FLOAT32)
        steps = functions.apply("round", functions.apply("floor", total) + half) + zero
        return functions.cast(functions.clip(steps, 0, 255), UINT8)

    Problem(function, (130, 64), (130, 32), dtype=np.uint8, multiprocessors=1).check("ping-pong", r"s\d$")


def test_tf32_rounds_to_the_nearest():
    almost = np.full((16, 16), 1 - 2.0**-13, np.float32)
    for function in (lambda x, _: functions.matmul(x, constant(almost)), functions.matmul):
        problem = Problem(function, (16, 16), (16, 16), precision="tf32")
        assert np.all(problem.run(problem.tactic("").launches(), [almost, almost], {}) == 16)


def test_one_tactic_needs_no_workspace_and_one_no_guard():
    candidates = Problem(dense(4096, 16), (1, 4096), multiprocessors=100).candidates()
    assert candidates[0].workspace > 0
    assert any(each.workspace == 0 for each in candidates[:-1])
    assert candidates[-1].guard.always_holds and candidates[-1].workspace == 0
