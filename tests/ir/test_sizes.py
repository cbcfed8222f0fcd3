"""The size algebra agrees with Python's integers, and finds the simplifications that fusion depends on."""

import itertools
import math
import operator

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stoker.ir import ratios, sizes
from stoker.ir.dtypes import FLOAT32, INT64
from stoker.ir.operations import compute
from stoker.ir.sizes import Symbol

N, M, SIGNED = Symbol("n", 1, 40), Symbol("m", 1), Symbol("s", -9, 9)
I, J = sizes.new_axis(N.size, "i"), sizes.new_axis(6, "j")  # noqa: E741
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (lambda a, b: sizes.divide(a, b)[0], operator.floordiv),
    "%": (lambda a, b: sizes.divide(a, b)[1], operator.mod),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
    "<": (sizes.less, lambda a, b: int(a < b)),
    "==": (sizes.equal, lambda a, b: int(a == b)),
    "group": (lambda a, b: sizes.grouped(a + b, 1), operator.add),
    "if": (lambda a, b: sizes.select(sizes.less(a, 3), a, b), lambda a, b: a if a < 3 else b),
}
leaves = st.sampled_from([N, M, SIGNED, I, J]) | st.integers(-4, 12)
trees = st.recursive(leaves, lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner), max_leaves=9)
seeded = settings(derandomize=True, deadline=None, max_examples=600)


@st.composite
def bindings(draw):
    n = draw(st.integers(1, 40))
    ranges = {M: (1, 50), SIGNED: (-9, 9), I: (0, n - 1), J: (0, 5)}
    return {N: n} | {symbol: draw(st.integers(*ends)) for symbol, ends in ranges.items()}


def symbolic(tree):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2]))
    return tree.size if isinstance(tree, Symbol) else tree


def numeric(tree, values):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    left, right = numeric(tree[1], values), numeric(tree[2], values)
    assume(right != 0 or tree[0] not in ("//", "%"))
    return OPERATIONS[tree[0]][1](left, right)


@seeded
@given(trees, bindings())
def test_simplifying_keeps_the_value_and_the_bounds_hold(tree, values):
    expected, size = numeric(tree, values), symbolic(tree)
    assert sizes.evaluate(size, values) == sizes.substitute(size, values) == expected
    assert sizes.evaluate(sizes.recombine(size), values) == expected
    low, high = sizes.bounds(size)
    assert low <= expected <= high


@seeded
@given(trees, trees, bindings())
def test_a_proof_is_never_wrong(left, right, values):
    is_true = numeric(left, values) <= numeric(right, values)
    assert is_true or not sizes.at_most(symbolic(left), symbolic(right))


extents = st.sampled_from([1, 2, 3, 8, N.size, M.size, (M.size + 1) // 2, sizes.maximum(M.size - 2, 0)])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(extents, min_size=1, max_size=4))
def test_splitting_an_offset_and_joining_it_again_leaves_no_trace(shape):
    strides = sizes.strides_of(shape)
    offset = sizes.new_axis(sizes.product(shape)).size
    assert sizes.dot(sizes.unravel(offset, shape), strides) == offset
    index = tuple(sizes.new_axis(extent).size for extent in shape)
    assert sizes.unravel(sizes.dot(index, strides), shape) == index


@seeded
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_unravel_agrees_with_numpy(shape, data):
    offset = data.draw(st.integers(0, int(np.prod(shape)) - 1))
    assert sizes.unravel(offset, shape) == np.unravel_index(offset, shape)


def test_a_chain_of_strided_convolutions_has_one_division():
    extent = M.size
    for _ in range(5):
        extent = (extent - 1) // 2 + 1
    assert extent == (M.size + 31) // 32


def test_strides_are_found_only_where_they_are_constant():
    assert sizes.as_affine(I.size * M.size + 2 * J.size + 7, [I, J]) == (7, (M.size, 2))
    assert sizes.stride_along(J.size // 2, J) is None
    assert sizes.as_affine(I.size * J.size, [I, J]) is None


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(trees, max_size=20), bindings())
def test_grouping_keeps_long_sums_and_products(parts, values):
    numbers, found = [numeric(part, values) for part in parts], list(map(symbolic, parts))
    assert [sizes.evaluate(total, values) for total in sizes.running_totals(found)] == [
        0,
        *itertools.accumulate(numbers),
    ]
    assert sizes.evaluate(sizes.product(found), values) == math.prod(numbers)


factors = st.sampled_from([0.5, 0.7, 1.1, 1.75, 2, 3, 7, -0.1, 1 / 3, 1e-3])
float_steps = st.tuples(st.sampled_from(["add", "sub", "mul", "div", "min", "max"]), factors) | st.tuples(
    st.sampled_from(["neg", "abs", "floor", "ceil", "round", "sqrt"])
)


@settings(seeded, max_examples=200)
@given(st.lists(float_steps, max_size=4), st.integers(1, 40_000))
def test_float_arithmetic_on_a_size_rounds_as_float32_does(steps, length):
    found, expected = ratios.apply("cast", FLOAT32, M.size), np.float32([length])
    for op, *others in steps:
        found = ratios.apply(op, FLOAT32, found, *(ratios.Real.of(float(np.float32(x))) for x in others))
        expected = compute(op, FLOAT32, expected, *(np.float32([x]) for x in others))
    assume(abs(expected[0]) < 2**24)
    size = ratios.apply("cast", INT64, found)
    assert sizes.evaluate(size, {M: length}) == int(expected[0])
    assert sizes.bounds(size)[0] <= int(expected[0]) <= sizes.bounds(size)[1]
