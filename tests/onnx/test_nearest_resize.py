"""Which element a nearest Resize picks, against ONNX's formulas in exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from tests.support.onnx_models import build, parse
from tests.support.single_nodes import fed, run

HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}
CONVENTIONS = {
    "asymmetric": lambda at, old, new, scale: at / scale,
    "align_corners": lambda at, old, new, scale: Fraction(at * (old - 1), max(new - 1, 1)),
    "half_pixel": lambda at, old, new, scale: (at + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda at, old, new, scale: (at + HALF) / scale - HALF if new > 1 else 0,
    "half_pixel_symmetric": lambda at, old, new, scale: (old - new / scale) / 2 + (at + HALF) / scale - HALF,
}
METHODS = list(itertools.product(CONVENTIONS, ROUNDINGS))


def picked(convention, rounding, old, new, scale):
    places = (ROUNDINGS[rounding](CONVENTIONS[convention](at, old, new, scale)) for at in range(new))
    return [min(max(place, 0), old - 1) for place in places]


def every_method(inputs, operands, **constants):
    nodes = (
        f'y{at} = Resize<coordinate_transformation_mode="{convention}", nearest_mode="{rounding}">(x, , {operands})'
        for at, (convention, rounding) in enumerate(METHODS)
    )
    outputs = ", ".join(f"float[?] y{at}" for at in range(len(METHODS)))
    return build(parse(f"({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", 19, **constants))


def assert_exact(engine, old, scale, /, **feed):
    results = engine.run({"x": np.arange(old, dtype=np.float32), **feed}).values()
    for method, result in zip(METHODS, results, strict=True):
        assert result.tolist() == picked(*method, old, len(result), scale), (method, old, scale)


def test_free_sizes():
    engine = every_method("float[n] x, int64[1] size", ", size")
    for old, new in [*itertools.product(range(1, 23), repeat=2), (1080, 608), (720, 1333)]:
        assert_exact(engine, old, Fraction(new, old), size=np.int64([new]))


@pytest.mark.parametrize(("old", "new"), [(14, 19), (20, 6), (5, 15)])
def test_fixed_sizes(old, new):
    assert_exact(every_method(f"float[{old}] x", ", size", size=np.int64([new])), old, Fraction(new, old))


@pytest.mark.parametrize("scale", [Fraction(3, 10), Fraction(19, 14)], ids=str)
def test_a_constant_scale_is_the_fraction_that_it_was_rounded_from(scale):
    engine = every_method("float[n] x", "scale", scale=np.float32([scale]))
    for old in (4, 14, 20, 333):
        assert_exact(engine, old, scale)


def test_scales_given_at_run_time():
    engine = every_method("float[n] x, float[1] scale", "scale")
    for old, top, bottom in itertools.product((14, 20, 45), (3, 7, 10, 19), (3, 6, 10, 14)):
        assert_exact(engine, old, Fraction(top, bottom), scale=np.float32([top / bottom]))


@pytest.mark.parametrize(("scale", "rounding"), [(Fraction(3, 5), "ceil"), (Fraction(11, 10), "floor")])
def test_opset_10_rounds_up_when_it_shrinks(scale, rounding):
    (result,) = run("Resize", fed(np.arange(40, dtype=np.float32), 0), np.float32([scale]), opset=10)
    assert result.tolist() == picked("asymmetric", rounding, 40, int(40 * scale), scale)
