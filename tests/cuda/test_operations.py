"""Every scalar operation and cast, on awkward values, against its NumPy meaning."""

import numpy as np
import pytest

from stoker.ir import dtypes, operations, sizes
from stoker.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, HALVES, INT64, INTEGERS, UINT64
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.nests import Nest, store
from stoker.loops.scalars import apply, convert, literal, load
from stoker.targets.cuda.operations import approximable_parts
from tests.support.gpu_kernels import run_nest

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.compiles]
TYPES = sorted(dtypes.ARITHMETIC, key=str)


def edge_values(dtype):
    if dtype in FLOATS:
        numbers = [0, -0.0, 0.5, -1.5, 2.5, 1, -1, 3, 80, -7.3, 1e-3, 1e-40, 3e4, np.inf, -np.inf, np.nan]
        return np.array(numbers).astype(dtype)
    low, high = dtypes.extremes(dtype)
    return np.array([n for n in (0, 1, 2, 7, 8, 31, 32, 63, 64, 100, -1, -9, low, high) if low <= n <= high], dtype)


def mapped(arrays, expressions):
    """The results of `expressions(*elements)`, a dictionary of scalars, from one kernel."""
    axis = sizes.new_axis(arrays[0].size)
    contents = {Buffer(array.dtype, array.shape): array for array in arrays}
    values = expressions(*(load(buffer, axis.size) for buffer in contents))
    stores = tuple(store(Buffer(value.dtype, arrays[0].shape), axis.size, value) for value in values.values())
    return dict(zip(values, run_nest(Nest((axis,), (), stores), contents), strict=True))


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPES if dtype not in HALVES], ids=str)
def test_operations(dtype):
    pairs = [grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype))]
    arities = {op: operation.arity for op, operation in operations.OPERATIONS.items() if dtype in operation.accepts}
    results = mapped(pairs, lambda *xs: {op: apply(op, *xs[:n]) for op, n in arities.items()})
    for op, actual in results.items():
        expected = operations.compute(op, actual.dtype, *pairs[: arities[op]])
        if actual.dtype in FLOATS and op not in ("div", "sqrt", "rem") and operations.OPERATIONS[op].costly:
            np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(dtype).eps, atol=1e-44, err_msg=op)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=op)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(source):
    x = edge_values(source)
    results = mapped([x], lambda element: {target: convert(element, target) for target in TYPES})
    for target, actual in results.items():
        defined = np.ones(x.shape, bool)
        if source in FLOATS and target in INTEGERS:
            defined = np.isfinite(x) & ((x.astype(float) >= 0) | (target != UINT64))
        expected = operations.compute("cast", target, x)
        np.testing.assert_array_equal(actual[defined].astype(float), expected[defined].astype(float), str(target))


def test_literals_keep_every_bit():
    numbers = [(n, dtype) for dtype in TYPES for n in edge_values(dtype)[[1, -3, -2, -1]]]
    results = mapped([np.zeros(2)], lambda _: {at: literal(*number) for at, number in enumerate(numbers)})
    assert [result[0].tobytes() for result in results.values()] == [n.tobytes() for n, _ in numbers]


def test_indices_divide_toward_minus_infinity():
    axis = sizes.new_axis(21)
    i, reference = axis.size - 10, np.arange(21) - 10
    formulas = [lambda i: i // 3, lambda i: i % 4, lambda i: 7 // (2 * i + 1), lambda i: (i * 2**33) % (2 * i + 1)]
    stores = tuple(store(Buffer(INT64, (21,)), axis.size, scalars.position(each(i), INT64)) for each in formulas)
    for formula, actual in zip(formulas, run_nest(Nest((axis,), (), stores), {}), strict=True):
        np.testing.assert_array_equal(actual, formula(reference))


def test_approximations_are_as_good_as_fp16():
    x = np.linspace(-8, 8, 2001, dtype=np.float32)
    ops = ["erf", "tanh", "sigmoid", "exp"]
    results = mapped([x], lambda element: {op: convert(apply(op, element), FLOAT16) for op in ops})
    for op, actual in results.items():
        np.testing.assert_allclose(actual, operations.compute(op, FLOAT32, x), rtol=1.5e-3, atol=1e-7, err_msg=op)


def test_nothing_that_feeds_a_step_or_a_wide_store_is_approximated():
    x = load(Buffer(FLOAT32, (1,)), 0)
    quotient, root, shared = apply("div", x, x), apply("sqrt", x), apply("exp", x)
    smooth = apply("tanh", apply("add", apply("floor", quotient), shared))
    chosen = apply("where", convert(root, BOOL), smooth, x)
    rough = approximable_parts([store(Buffer(FLOAT16, (1,)), 0, chosen), store(Buffer(FLOAT32, (1,)), 0, shared)])
    assert smooth in rough
    assert rough.isdisjoint({quotient, root, shared})
