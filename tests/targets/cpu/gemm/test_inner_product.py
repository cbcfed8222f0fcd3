import numpy as np
import pytest

from stoker.ir import functions
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant
from stoker.native import MACHINES
from tests.support.templates import SHAPES, Problem, random

pytestmark = pytest.mark.skipif(not SHAPES["machine"].has("fma"), reason="pairing is offered only on x86 with FMA")
ROWS = Symbol("rows")
DEPTH, COLUMNS = 512, 203


def product_with(weights, machine=SHAPES["machine"]):
    inputs = [((ROWS.size, len(weights)), np.float32)]
    return Problem(lambda x: functions.matmul(x, constant(weights)), inputs, {ROWS: 1000}, machine)


def paired_product(x, weights):
    problem = product_with(weights)
    (launches,) = (launches for name, launches in problem.tactics().items() if "inner-product" in name)
    return problem.run(launches, [x], {ROWS: len(x)}).reshape(len(x), -1)


@pytest.mark.parametrize(
    "machine", [SHAPES["machine"], SHAPES["wide"], MACHINES["x86-64-v3"]], ids=["machine", "wide", "avx2"]
)
@pytest.mark.parametrize(("depth", "order"), [(72, "rows"), (DEPTH, "columns")])
def test_any_number_of_rows(depth, order, machine):
    problem = product_with(random((depth, COLUMNS)), machine)
    problem.check(*({ROWS: rows} for rows in (0, 1, 4, 9, 67)), expect=f"inner-product by {order}")


def test_strided_convolution():
    def convolve(x):
        weights = constant(random((256, 256, 1, 1)))
        return functions.conv(x, weights, strides=(2, 2), dilations=(1, 1), before=(1, 1), after=(1, 1))

    Problem(convolve, [((2, 256, 17, 19), np.float32)]).check(expect="inner-product")


def test_windows_are_not_paired():
    def convolve(x):
        weights = constant(random((136, 88, 3, 3)))
        return functions.conv(x, weights, strides=(2, 2), dilations=(1, 1), before=(1, 1), after=(1, 0))

    assert not [
        name for name in Problem(convolve, [((2, 88, 57, 57), np.float32)]).tactics() if "inner-product" in name
    ]


@pytest.mark.parametrize(("rows", "columns"), [(128, 384), (49, 384), (120, 256), (50, 256)])
def test_every_avx512_tile_compiles_anywhere(rows, columns):
    weights, machine = constant(random((1024, columns))), MACHINES["x86-64-v4"]
    problem = Problem(lambda x: functions.matmul(x, weights), [((rows, 1024), np.float32)], machine=machine)
    (launches,) = (launches for name, launches in problem.tactics().items() if "inner-product" in name)
    kernels = {launch.kernel for launch in launches}
    assert problem.target.compile(list(kernels)).kernels.keys() == kernels
    if problem.target.bench({}) is not None:
        problem.check()


def powers_of_ten(shape, seed):
    return (10.0 ** np.random.default_rng(seed).uniform(-8, 8, shape)).astype(np.float32)


@pytest.mark.parametrize(
    "distort",
    [
        lambda x, w: (x * powers_of_ten((len(x), 1), 1), w),
        lambda x, w: (x, w * powers_of_ten(COLUMNS, 2)),
        lambda x, w: (x * powers_of_ten(DEPTH, 3), w / powers_of_ten((DEPTH, 1), 3)),
        lambda x, w: (np.abs(x), w),
        lambda x, w: (x * (x > 2), w),
        lambda x, w: (x + 1000 * np.eye(len(x), DEPTH, dtype=np.float32), w),
        lambda x, w: (x, w * (w > 2)),
    ],
    ids=["rows", "columns", "features", "positive", "sparse", "outliers", "pruned"],
)
def test_accuracy_does_not_depend_on_scales(distort):
    x, w = distort(random((20, DEPTH)), random((DEPTH, COLUMNS)))
    exact, typical = (
        x.astype(np.float64) @ w,
        np.sqrt(np.square(x.astype(np.float64)) @ np.square(w.astype(np.float64))),
    )
    # Against the size that each sum would have with random signs, or the usual one of its row where that is more.
    columns = typical.mean(0)
    bound = 2e-5 * np.maximum(typical, (typical / columns).mean(1, keepdims=True) * columns)
    assert np.all(np.abs(paired_product(x, w) - exact) <= bound)


def test_zeros_stay_zeros_and_nan_keeps_to_its_row():
    x, w = random((6, DEPTH)), random((DEPTH, COLUMNS))
    x[1], w[:, 9], x[3, 5] = 0, 0, np.nan
    result = paired_product(x, w)
    assert np.isnan(result[3]).all()
    others = np.delete(result, 3, axis=0)
    assert np.isfinite(others).all() and not others[1].any() and not others[:, 9].any()
