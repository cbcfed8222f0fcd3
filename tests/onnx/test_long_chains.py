"""Sizes that are built on each other hundreds of times, or from hundreds of inputs."""

import numpy as np
import pytest

import stoker
from stoker.ir import sizes
from tests.support.onnx_models import assert_matches, assert_same, floats, parse, reference

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "margins": [2, 0, 1, 0], "twice": [2, 1]}


def chain(block, count, **constants):
    nodes = " ".join(block.format(x=f"x{at}", y=f"x{at + 1}", z=f"z{at}") for at in range(count))
    further = "".join(f", float[?, ?] z{at}" for at in range(count) if "{z}" in block)
    used = {name: value for name, value in (CONSTANTS | constants).items() if name in block}
    return parse(f"(float[?, ?] x0{further}) => (float[?, ?] x{count}) {{ {nodes} }}", **used)


@pytest.mark.parametrize(
    ("block", "count"),
    [
        ("{y}a = Slice({x}, one, last, zero) {y} = Neg({y}a)", 250),
        ("{y}a = Slice({x}, one, last, zero, two) {y}b = Pad({y}a, margins) {y} = Tile({y}b, twice)", 20),
        ('{y}a = Pad<mode = "reflect">({x}, margins) {y} = Slice({y}a, one, last, zero)', 25),
    ],
)
def test_an_axis_may_be_cut_again_and_again(block, count):
    model, feed = chain(block, count), {"x0": floats(503, 2)}
    engine = assert_matches(model, feed, {"x0": floats(7, 3)})
    assert_same(stoker.load(engine.serialize(), device="cpu", trusted=count > 20).run(feed), reference(model)(feed))


def test_many_inputs_broadcast_in_one_sum():
    random = np.random.default_rng(0)
    shapes = np.where(random.random((3, 21, 2)) < [[[0.1]], [[0.5]], [[0.9]]], 1, [3, 5])
    names = ["x0", *(f"z{at}" for at in range(20))]
    feeds = [{name: floats(*row[at], seed=at) for at, name in enumerate(names)} for row in shapes]
    engine = assert_matches(chain("{y} = Add({x}, {z})", 20), *feeds)
    with pytest.raises(stoker.InputError, match=r"(?s)Add_x20.*'z19' has shape \[2, 5\]"):
        engine.run(feeds[0] | {"z19": floats(2, 5)})


@pytest.mark.parametrize("is_chain", [False, True])
def test_many_free_lengths_are_joined(is_chain):
    names = ["x0", *(f"z{at}" for at in range(40))]
    inputs = ", ".join(f"float[?, ?] {name}" for name in names)
    whole = parse(f"({inputs}) => (float[?, ?] y) {{ y = Concat<axis = 1>({', '.join(names)}) }}")
    model = chain("{y} = Concat<axis = 1>({x}, {z})", 40) if is_chain else whole
    assert_matches(model, {name: floats(2, at % 4, seed=at) for at, name in enumerate(names)})


def test_a_product_of_sums_is_not_multiplied_out():
    symbols = [sizes.Symbol("n", 0, 1) for _ in range(30)]
    count = sizes.product(symbol.size + 2 for symbol in symbols)
    assert len(sizes.terms_of(count)) == 1
    assert sizes.evaluate(count, dict.fromkeys(symbols, 1)) == 3**30
