"""Each form of nest, through whole engines, against the NumPy evaluator."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stoker
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.operations import REDUCTIONS
from stoker.runtime.cuda import find_gpu
from stoker.targets.cuda.target import CudaTarget
from tests.support.gpu_kernels import assert_matches, engine_for, model_of

pytestmark = pytest.mark.usefixtures("cuda")
compiles = pytest.mark.compiles
quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
shapes = st.lists(st.sampled_from([1, 2, 3, 8, 13, 40]), min_size=3, max_size=3)
free_axes = st.sets(st.integers(0, 2))


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(0).standard_normal(shape) * (1 if dtype == np.float32 else 50)).astype(dtype)


def tactics(engine):
    return " ".join(str(layer) for layer in engine.layers)


def normalised(x):
    centred = x - functions.mean(x, [x.rank - 1])
    return centred / functions.apply("sqrt", functions.mean(centred * centred, [x.rank - 1]) + 1e-5)


def pooled(op):
    def pool(x):
        padded = shaping.pad(x, [1, 1, 0], [1, 1, 0], -9)
        shape = (sizes.ceil_div(x.shape[0], 2), sizes.ceil_div(x.shape[1], 2), x.shape[2], 3, 3)
        windows = shaping.view(padded, shape, lambda i, j, c, di, dj: (2 * i + di, 2 * j + dj, c))
        weights = functions.cast(shaping.iota(shape, 4) + 1, FLOAT32)
        return functions.reduce(op, windows * weights, [3, 4])

    return pool


@quick
@given(shapes, st.permutations(range(3)), st.sampled_from([np.float32, np.int8, np.int64]), free_axes)
def test_transposes(shape, order, dtype, free):
    assert_matches(lambda x: shaping.transpose(shaping.flip(x, 1), order), noise(*shape, dtype=dtype), free=free)


@settings(quick, max_examples=40)
@given(shapes, free_axes.filter(bool), st.sampled_from(REDUCTIONS), st.sampled_from([np.float32, np.int16]), free_axes)
def test_reductions(shape, axes, op, dtype, free):
    x = noise(*shape, dtype=dtype)
    x = 1 + x / 100 if dtype == np.float32 else x
    assert_matches(lambda x: functions.reduce(op, x, sorted(axes)), x, free=free, tolerance=1e-4)


@quick
@given(shapes, st.integers(0, 2), free_axes)
def test_softmax(shape, axis, free):
    assert_matches(lambda x: functions.softmax(x, [axis]), noise(*shape), free=free)


@compiles
@pytest.mark.parametrize("op", ["min", "max"])
def test_extremes_pass_nan_on_and_take_bools(op):
    x = noise(5, 70)
    x[1, 33] = np.nan
    assert_matches(lambda x: [functions.reduce(op, x, [1]), functions.reduce(op, x > -2.0, [1])], x)


@pytest.mark.parametrize("free", [(), (0, 1)])
@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_empty_tensors(shape, free):
    assert_matches(lambda x: [functions.reduce("max", x, [1]), normalised(x)], noise(*shape), free=free)


@compiles
@pytest.mark.parametrize("free", [(), (0, 1)])
@pytest.mark.parametrize("op", ["add", "max"])
def test_windows(op, free):
    assert_matches(pooled(op), noise(9, 11, 24), free=free)


@compiles
@pytest.mark.parametrize("shape", [(1, 40000), (20000, 3)])
def test_few_long_rows_are_split_among_blocks(shape):
    def function(x):
        return normalised(x) if shape[0] == 1 else functions.reduce("add", x, [0])

    shared = "chunked" if shape[0] == 1 else "split"
    assert shared in tactics(assert_matches(function, noise(*shape), tolerance=1e-3))
    assert shared not in tactics(assert_matches(function, noise(*shape), tolerance=1e-3, workspace=0))


@compiles
@pytest.mark.parametrize("function", [normalised, pooled("max"), lambda x: shaping.transpose(x, [2, 0, 1])])
def test_the_unguarded_kernels(function, monkeypatch):
    monkeypatch.setattr(CudaTarget, "candidates", lambda *_: ())
    assert_matches(function, noise(5, 7, 70), free=(0, 1, 2))


@compiles
@pytest.mark.parametrize("width", [1, 40])
def test_colliding_updates_land_in_order(width):
    def function(x, updates, rows):
        indices = [shaping.reshape(rows, (50, 1)), shaping.iota((1, width), 1)]
        return [functions.scatter(x, updates, *indices, op=op) for op in ("set", "add")]

    assert_matches(function, noise(7, width), noise(50, width), np.arange(50) ** 2 % 7)


@compiles
def test_a_bad_index_fails_the_run_and_only_that_run():
    table, rows = noise(6, 5), np.array([[5, -6, 0, 1, 2]] * 3)
    engine = engine_for(model_of(lambda x, at: shaping.take_along(x, at, 0), [table, rows]))
    with pytest.raises(stoker.StokerError, match="out of range"):
        engine.run({"x0": table, "x1": rows + 10**12 * (rows == 2)})
    np.testing.assert_array_equal(engine.run({"x0": table, "x1": rows})["y0"], np.take_along_axis(table, rows, 0))


@pytest.mark.skipif(find_gpu() is None, reason="far too large for the interpreter")
def test_more_elements_than_32_bits_count():
    x = np.zeros((2**21 + 1, 1024), np.uint8)
    x[-1, -3:] = 5, 6, 7
    engine = engine_for(model_of(lambda x: [x + 1, functions.reduce("max", x, [0])], [x], free=(0,)))
    raised, greatest = engine.run({"x0": x}).values()
    np.testing.assert_array_equal(raised[-2:], x[-2:] + 1)
    np.testing.assert_array_equal(greatest[0], x[-1])
