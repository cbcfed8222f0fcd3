import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.native.halves import converted

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def assert_as_numpy(array, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        actual, expected = converted(array, np.dtype(dtype)), array.astype(dtype)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


def test_every_half_widens():
    assert_as_numpy(EVERY_HALF, np.float32)


def test_ties_round_to_even():
    finite = np.sort(EVERY_HALF[np.isfinite(EVERY_HALF)]).astype(np.float32)
    assert_as_numpy((finite[1:] + finite[:-1]) / 2, np.float16)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(100, 300), st.integers(100, 300), st.integers(1, 2))
def test_any_bits_narrow_in_any_layout(rows, columns, step):
    bits = np.random.default_rng(rows).integers(1 << 32, size=(rows, columns), dtype=np.uint32)
    assert_as_numpy(bits.view(np.float32).T[::step], np.float16)
