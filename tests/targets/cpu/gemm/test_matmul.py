import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import functions, shaping
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant
from stoker.native import MACHINES
from tests.support.templates import SHAPES, Problem, random

F32 = np.float32
AVX2 = MACHINES["x86-64-v3"]
machines = pytest.mark.parametrize("machine", SHAPES.values(), ids=SHAPES)


def dense(depth, columns):
    def layer(x, residual):
        product = functions.matmul(x, constant(random((depth, columns))))
        return functions.maximum(product + constant(random((columns,))), 0.0) + residual

    return layer


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 70), st.sampled_from(list(SHAPES.values())))
def test_any_fixed_size(rows, depth, columns, machine):
    Problem(dense(depth, columns), [((rows, depth), F32), ((rows, columns), F32)], machine=machine).check()


@machines
def test_weights_that_stream_past_any_number_of_rows(machine):
    batch, rows = Symbol("batch"), Symbol("rows")
    inputs = [((batch.size, rows.size, length), F32) for length in (300, 203)]
    problem = Problem(dense(300, 203), inputs, {batch: 1, rows: 64}, machine)
    problem.check(*({batch: 1, rows: count} for count in range(15)), {batch: 3, rows: 101}, expect="by columns")


@pytest.mark.parametrize("transposed", [False, True])
def test_two_activations_of_any_size(transposed):
    m, k, n = symbols = [Symbol(name) for name in "mkn"]
    inputs = [((2, 1, m.size, k.size), F32), ((1, 3, *((n.size, k.size) if transposed else (k.size, n.size))), F32)]
    problem = Problem(
        lambda a, b: functions.matmul(a, shaping.swap_last_axes(b) if transposed else b),
        inputs,
        dict.fromkeys(symbols, 32),
    )
    cases = [(1, 1, 1), (7, 5, 19), (20, 33, 48), (3, 0, 4), (3, 4, 0)]
    problem.check(*(dict(zip(symbols, case, strict=True)) for case in cases))


def test_constant_on_the_left():
    Problem(lambda x: functions.matmul(constant(random((9, 20))), x), [((2, 20, 30), F32)]).check()


def test_a_row_does_not_depend_on_the_others():
    rows = Symbol("rows")
    problem = Problem(dense(50, 40), [((rows.size, 50), F32), ((rows.size, 40), F32)], {rows: 16})
    arrays = problem.inputs({rows: 23})
    for launches in problem.tactics().values():
        alone = problem.run(launches, [array[-1:] for array in arrays], {rows: 1})
        assert problem.run(launches, arrays, {rows: 23})[-40:].tobytes() == alone.tobytes()


@machines
@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)])
def test_bytes_sum_exactly(left, right, machine):
    weights = constant(random((67, 37), right))
    Problem(lambda x: functions.matmul(x, weights), [((13, 67), left)], machine=machine).check()


def test_two_activations_of_bytes():
    Problem(functions.matmul, [((2, 13, 21), np.int8), ((2, 21, 18), np.int8)]).check()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (ml_dtypes.bfloat16, 8e-3)])
def test_halves(dtype, tolerance):
    weights = constant(random((33, 20), dtype))
    Problem(lambda x: functions.matmul(x, weights), [((9, 33), dtype)]).check(tolerance=tolerance)


def test_other_types_are_left_to_the_nests():
    assert not Problem(functions.matmul, [((4, 4), np.float64), ((4, 4), np.float64)]).tactics()


@pytest.mark.parametrize("usual", [1, 128])
def test_matrix_vector_kernel_gives_the_bits_of_the_tiled_one(usual):
    rows = Symbol("rows")
    problem = Problem(dense(512, 523), [((rows.size, 512), F32), ((rows.size, 523), F32)], {rows: usual})
    problem.check({rows: 1}, {rows: 3}, {rows: 4})
    arrays = problem.inputs({rows: 7})
    for launches in problem.tactics().values():
        assert any("gemv" in launch.kernel.symbol for launch in launches)
        few = problem.run(launches, [array[:2] for array in arrays], {rows: 2})
        assert problem.run(launches, arrays, {rows: 7})[: few.size].tobytes() == few.tobytes()


@pytest.mark.skipif(not SHAPES["machine"].has(*AVX2.features), reason="needs AVX2")
@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("pair", "is_safe"), [((127, 1), True), ((-64, -64), True), ((127, -128), True), ((65, 64), False)]
)
def test_bytes_take_the_saturating_instruction_only_where_it_cannot(left, pair, is_safe):
    weights = random((35, 20), np.int8) // 2
    weights[6:8] = np.reshape(pair, (2, 1))
    problem = Problem(lambda x: functions.matmul(x, constant(weights)), [((40, 35), left)], machine=AVX2)
    assert any("i8" in name for name in problem.tactics()) == is_safe
    problem.check()


def test_blocks_of_k_change_no_bit(monkeypatch):
    rows, weights = Symbol("rows", 0, 1000), constant(random((150, 70)))
    problem = Problem(
        lambda x: functions.tanh(functions.matmul(x, weights)), [((rows.size, 150), np.float32)], {rows: 40}
    )
    monkeypatch.setattr("stoker.targets.cpu.gemm.search.RESIDENT_BYTES", 0)
    inputs, results = problem.inputs({rows: 53}), {}
    for limit in (1 << 20, 2048):
        for module in ("blocking", "macrokernel"):
            monkeypatch.setattr(f"stoker.targets.cpu.gemm.{module}.K_BLOCK_BYTES", limit)
        launches = next(iter(problem.tactics().values()))
        results[launches[-1].kernel] = problem.run(launches, inputs, {rows: 53})
    np.testing.assert_array_equal(*results.values())
