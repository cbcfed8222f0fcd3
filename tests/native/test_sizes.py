import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import floats, sizes
from stoker.ir.sizes import Symbol
from stoker.native import I64
from stoker.native.sizes import SizeRenderer
from tests.support.native import map_lanes

SYMBOLS = Symbol("small", 0, 50), Symbol("signed", -50, 50), Symbol("large")
BINARY = ("fadd", "fsub", "fmul", "fdiv", "fless", "fequal")
BUILDERS = [
    lambda a, b, c: a + b * c,
    lambda a, b, c: a - b,
    lambda a, b, c: sizes.grouped(a + b, 1) * c,
    lambda a, b, c: a // b,
    lambda a, b, c: a % b,
    lambda a, b, c: sizes.clamp(a, b, c),
    lambda a, b, c: sizes.less(a, b) * sizes.equal(b, c),
    lambda a, b, c: sizes.select(sizes.less(a, c), b, c),
]


def combine(build, a, b, c):
    # The algebra takes divisors to be non-zero, and an odd number never is.
    return build(a, 2 * b + 1, c)


formulas = st.recursive(
    st.sampled_from([symbol.size for symbol in SYMBOLS]) | st.integers(-4, 9),
    lambda parts: st.builds(combine, st.sampled_from(BUILDERS), parts, parts, parts),
    max_leaves=7,
)


def render(size, columns, lanes):
    def body(f, *values):
        return SizeRenderer(f, dict(zip(SYMBOLS, values, strict=True)).__getitem__)(size).splat(lanes)

    return map_lanes(body, [I64.vector(lanes)] * len(SYMBOLS), columns, np.int64).tolist()


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(formulas, st.sampled_from([1, 4]))
def test_rendered_sizes_match_the_algebra(size, lanes):
    random = np.random.default_rng(0)
    columns = [random.integers(symbol.low, 50, 32) for symbol in SYMBOLS]
    points = [dict(zip(SYMBOLS, row, strict=True)) for row in np.transpose(columns).tolist()]
    assert render(size, columns, lanes) == [sizes.evaluate(size, point) for point in points]


def test_a_zero_divisor_gives_zero():
    small, signed, large = (symbol.size for symbol in SYMBOLS)
    columns = [np.full(4, number) for number in (0, -7, 9)]
    for size in (large // small, large % small, signed // small, signed % small):
        assert render(size, columns, 1) == render(size, columns, 4) == [0] * 4


def test_the_largest_sizes_divide_exactly():
    divisors = np.array([1, 3, 7, 49])
    dividends = sizes.LARGEST // divisors * divisors - 1
    actual = render(SYMBOLS[2].size // SYMBOLS[0].size, [divisors, divisors, dividends], 4)
    assert actual == (dividends // divisors).tolist()


@pytest.mark.parametrize("op", floats.OPERATIONS)
def test_floats_are_rendered_as_numpy_computes_them(op):
    numbers = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.7, 2**52 + 1, 2**24 + 1, 1e300, -1e300, np.inf, np.nan])
    first, second = (column.ravel() for column in np.meshgrid(numbers.view(np.int64), numbers.view(np.int64)))
    operands = [Symbol("bits", -(2**63), 2**63 - 1) for _ in range(2 if op in BINARY else 1)]
    size = sizes.apply(op, *(symbol.size for symbol in operands))

    def body(f, *values):
        return SizeRenderer(f, dict(zip(operands, values, strict=False)).__getitem__)(size)

    actual = map_lanes(body, [I64, I64], [first, second], np.int64)
    expected = np.array(
        [floats.compute(op, *row[: len(operands)]) for row in zip(first.tolist(), second.tolist(), strict=True)]
    )
    is_nan = np.isnan(actual.view(np.float64)) & np.isnan(expected.view(np.float64)) & (op != "ftrunc")
    np.testing.assert_array_equal(actual[~is_nan], expected[~is_nan])
