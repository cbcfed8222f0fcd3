"""Sizes, axes and indices that are known only at run time."""

import itertools

import numpy as np
import pytest

import stoker
from stoker.ir.primitives import ReadSizes
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from tests.support.onnx_models import assert_matches, assert_same, build, floats, parse, reference

END = 2**63 - 1


def imported(model):
    return import_model(read_model(model), {}).graph


def test_shape_arithmetic_folds_into_plain_sizes():
    graph = imported(
        parse(
            """(float[batch, tokens, 8] x) => (float[] y) {
                leading = Shape<end = 2>(x)
                flat = Reshape(x, matrix)
                rows = MatMul(flat, w)
                target = Concat<axis = 0>(leading, heads)
                y = Reshape(rows, target)
            }""",
            matrix=[-1, 8],
            heads=[-1, 4],
            w=floats(8, 8),
        )
    )
    assert graph.outputs[0].shape == (*graph.inputs[0].shape[:2], 2, 4)


@pytest.mark.parametrize(("formula", "factor"), [("Mul", 0.5), ("Mul", 1.75), ("Div", 3), ("Sub", 2.5), ("Mul", 0.7)])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_float_arithmetic_on_shapes_stays_on_the_host(formula, factor, rounding):
    model = parse(
        f"""(float[N] x) => (int64[?] y) {{
            shape = Shape(x)
            real = Cast<to = 1>(shape)
            scaled = {formula}(real, factor)
            rounded = {rounding}(scaled)
            whole = Cast<to = 7>(rounded)
            y = Range(lowest, whole, one)
        }}""",
        factor=np.float32(factor),
        lowest=-5,
        one=1,
    )
    assert not any(isinstance(node.primitive, ReadSizes) for node in imported(model).nodes)
    assert_matches(model, *({"x": floats(n)} for n in range(31)))


def test_a_slice_takes_any_bounds_axis_and_step():
    model = parse(
        "(float[N, M] x, int64[1] a, int64[1] b, int64[1] axis, int64[1] step) => (float[?, ?] y)"
        "{ y = Slice(x, a, b, axis, step) }"
    )
    bounds = (-END - 1, -7, -2, 0, 1, 4, 9)
    choices = itertools.product(bounds, bounds, (0, -1), (1, 2, -1, -3))
    assert_matches(
        model, *({"x": floats(4, 5), "a": [a], "b": [b], "axis": [k], "step": [s]} for a, b, k, s in choices)
    )


@pytest.mark.parametrize(
    ("start", "end", "step"), [(2, END, 1), (-3, -1, 1), (-1, -END, -1), (3, 0, -2), (-2, END, -1), (1, 4, 2)]
)
def test_a_fixed_slice_suits_every_length(start, end, step):
    model = parse(
        "(float[N] x) => (float[?] y) { y = Slice(x, a, b, axis, step) }", a=[start], b=[end], axis=[0], step=[step]
    )
    assert_matches(model, *({"x": floats(n)} for n in range(7)))


@pytest.mark.parametrize("operator", ["Squeeze", "Unsqueeze", "ReduceSum<keepdims = 0>", "ReduceMax"])
def test_axes_may_be_an_input(operator):
    model = parse(f"(float[A, B, C, D] x, int64[2] axes) => (float[] y) {{ y = {operator}(x, axes) }}")
    runs = (((1, 3, 1, 2), [0, 2]), ((4, 1, 2, 1), [-1, 1]), ((1, 1, 2, 3), [1, 0]))
    assert_matches(model, *({"x": floats(*shape), "axes": axes} for shape, axes in runs))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_be_an_input(mode):
    model = parse(f'(float[N, M] x, int64[4] pads) => (float[?, ?] y) {{ y = Pad<mode = "{mode}">(x, pads) }}', 19)
    amounts = [[0, 0, 0, 0], [1, 2, 2, 0], [0, -1, 1, 2], [-1, 0, -1, 3]]
    assert_matches(model, *({"x": floats(4, 5), "pads": pads} for pads in amounts))


def test_a_shape_input_may_copy_and_infer_axes():
    model = parse("(float[N, M] x, int64[3] shape) => (float[?, ?, ?] y) { y = Reshape(x, shape) }")
    engine = assert_matches(model, *({"x": floats(4, 6), "shape": s} for s in ([0, -1, 2], [2, 0, 2], [1, 24, 1])))
    for impossible in ([5, -1, 1], [-1, -1, 2], [-2, -3, 4], [2, 2, 0], [2**62, 4, 6]):
        with pytest.raises(stoker.StokerError, match="Reshape_y"):
            engine.run({"x": floats(4, 6), "shape": np.array(impossible)})


@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0", "axis = 0", "sorted = 0, axis = -1"])
def test_unique(attributes):
    model = parse(
        f"(int64[N, M] x) => (int64[] y, int64[?] first, int64[?] inverse, int64[?] counts)"
        f"{{ y, first, inverse, counts = Unique<{attributes}>(x) }}"
    )
    random = np.random.default_rng(0)
    assert_matches(model, *({"x": random.integers(-1, 2, shape)} for shape in ((12, 2), (2, 12), (1, 1))))


def test_later_layers_use_a_count_of_zero():
    model = parse(
        """(float[N, 3] x) => (float[?, 2] y, float[2] total) {
            positive = Greater(x, zero)
            places = NonZero(positive)
            pairs = Transpose(places)
            y = Cast<to = 1>(pairs)
            total = ReduceSum<keepdims = 0>(y, first)
        }""",
        zero=np.float32(0),
        first=[0],
    )
    assert_matches(model, {"x": floats(5, 3)}, {"x": -abs(floats(2, 3))}, {"x": floats(0, 3)})


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)", "ScatterND(x, i, u)"]
)
def test_a_bad_index_names_its_node(node):
    model = parse(f"(float[N, 1] x, int64[2, 1] i) => (float[] y) {{ [culprit] y = {node} }}", u=floats(2, 1))
    engine = assert_matches(model, {"x": floats(3, 1), "i": [[-3], [2]]})
    for index in (3, -4, END):
        with pytest.raises(stoker.StokerError, match="culprit"):
            engine.run({"x": floats(3, 1), "i": np.array([[0], [index]])})


def test_a_range_refuses_a_step_of_zero():
    engine = build(parse("(float a, float b, float step) => (float[?] y) { y = Range(a, b, step) }"))
    feed = {"a": np.array(1, np.float32), "b": np.array(2, np.float32)}
    np.testing.assert_array_equal(engine.run({**feed, "step": np.array(0.25, np.float32)})["y"], [1, 1.25, 1.5, 1.75])
    with pytest.raises(stoker.StokerError, match="Range_y"):
        engine.run({**feed, "step": np.array(0, np.float32)})


@pytest.mark.parametrize(
    ("node", "lists"),
    [
        ("Expand(x, list)", [[1], [3, 1, 6], [2, 1, 2, 1]]),
        ("GatherND(x, list)", [[1], [0, -2]]),
        ("Tile(x, list)", [[1, 2], [3, 1]]),
        ("ReduceSum<keepdims = 0>(x, list)", [[0], [-1], [0, 1], []]),
    ],
)
def test_a_list_of_sizes_may_have_a_free_length(node, lists):
    model = parse(f"(float[N, M] x, int64[L] list) => (float[] y) {{ y = {node} }}")
    assert_matches(model, *({"x": floats(2, 6), "list": np.int64(entries)} for entries in lists))


@pytest.mark.parametrize(("code", "factor"), [(6, np.int32(2**30 + 7)), (7, 6364136223846793005)])
def test_a_hash_of_positions_wraps(code, factor):
    nodes = f"n = Size(x) r = Range(zero, n, one) c = Cast<to = {code}>(r) m = Mul(c, factor) w = Cast<to = 7>(m)"
    model = parse(
        f"(float[N] x) => (int64[N] y) {{ {nodes} y = Mod(w, prime) }}", zero=0, one=1, factor=factor, prime=1009
    )
    assert_matches(model, {"x": floats(9)})


def test_an_exporters_formula_for_a_convolutions_size_is_the_same_size():
    model = parse(
        """(float[1, 1, W] x) => (float[1, 1, ?] y, float[1, 1, ?] ones) {
            y = Conv<strides = [2], pads = [1, 1]>(x, w)
            shape = Shape(x)
            less = Sub(shape, one)
            half = Div(less, two)
            size = Add(half, one)
            ones = Expand(unit, size)
        }""",
        w=floats(1, 1, 3),
        one=1,
        two=2,
        unit=np.float32(1),
    )
    y, ones = imported(model).outputs
    assert y.shape == ones.shape
    engine = assert_matches(model, {"x": floats(1, 1, 1)}, {"x": floats(1, 1, 6)})
    with pytest.raises(stoker.InputError, match="'W'"):
        engine.run({"x": floats(1, 1, 0)})


def test_an_axis_of_length_zero_or_one_is_not_touched_when_it_is_empty():
    nodes = "row = Slice(x, one, two) y = Neg(row) total = ReduceSum(row, zero)"
    model = parse(f"(float[N, 3] x) => (float[?, 3] y, float[1, 3] total) {{ {nodes} }}", zero=[0], one=[1], two=[2])
    engine = assert_matches(model, {"x": floats(4, 3)}, {"x": floats(1, 3)})
    memory = np.ones((2, 3), np.float32)
    engine.run({"x": floats(1, 3)}, outputs={"y": memory[:0]})
    np.testing.assert_array_equal(memory, 1)


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize("target", ["rest, k", "k, rest", "rest, n", "m, n", "k, m, n", "m, rest, n", "n, k, rest"])
def test_a_computed_size_of_zero_copies_its_axis(target, allowzero):
    sizes = "n = Shape<end = 1>(x) m = Shape<start = 1>(x) k = Shape(z)"
    nodes = f"{sizes} target = Concat<axis = 0>({target}) y = Reshape<allowzero = {allowzero}>(x, target)"
    model = parse(f"(float[N, M] x, float[K] z) => (float[] y) {{ {nodes} }}", rest=[-1])
    engine, expected = build(model), reference(model)
    for n, m, k in itertools.product((0, 2), (0, 3), (0, 1, 2)):
        feed = {"x": floats(n, m), "z": floats(k)}
        try:
            wanted = expected(feed)
        except Exception:  # onnxruntime's errors have no common class.
            continue
        if not allowzero or "rest" not in target or n * m:  # The standard allows no 0 beside a -1 there.
            assert_same(engine.run(feed), wanted)


def test_around_a_product_a_zero_that_would_copy_another_size_is_refused():
    nodes = "n = Shape<end = 1>(x) target = Concat<axis = 0>(rest, n) r = Reshape(x, target) y = MatMul(x, r)"
    model = parse(f"(float[N, 3] x) => (float[] y) {{ {nodes} }}", rest=[-1])
    with pytest.raises(stoker.InputError, match=r"Reshape_r.*came out as 0"):
        assert_matches(model, {"x": floats(2, 3)}).run({"x": floats(0, 3)})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Resize(x, , scales)",
        "scale = Div(side, shortest) both = Expand(scale, two) y = Resize(x, , both)",
        "y = Range(half, shortest, scale07)",
        "root = Sqrt(real) rounded = Round(root) size = Cast<to = 7>(rounded) y = Expand(half, size)",
        "small = Less(real, side) chosen = Where(small, side, real) size = Cast<to = 7>(chosen) y = Expand(half, size)",
        "d = Cast<to = 11>(real) q = Div(d, third) c = Ceil(q) size = Cast<to = 7>(c) y = Expand(half, size)",
        "size = CumSum(shape, zero) y = Expand(half, size)",
        "size = ScatterElements(shape, first, two) y = Expand(half, size)",
        "ones = Expand(half, shape) y = NonZero(ones)",
        "size = Pow(shape, two) y = Expand(half, size)",
        "size = Mod(shape, seven) y = Expand(half, size)",
        "size = Sign(shape) y = Expand(half, size)",
        "less = Sub(real, side) far = Abs(less) size = Cast<to = 7>(far) y = Expand(half, size)",
        "mean = ReduceMean(real) size = Cast<to = 7>(mean) y = Expand(half, size)",
        "root = Pow(real, half) size = Cast<to = 7>(root) y = Expand(half, size)",
    ],
)
def test_an_output_shape_that_follows_from_the_inputs_is_known_before_the_run(nodes):
    floating = {"scales": [0.7, 1.1], "side": 24, "half": 0.5, "scale07": 0.7}
    model = parse(
        f"""(float[H, W] x) => (y) {{
            shape = Shape(x) real = Cast<to = 1>(shape) shortest = ReduceMin<keepdims = 0>(real) {nodes}
        }}""",
        **{name: np.float32(value) for name, value in floating.items()},
        third=1 / 3,
        zero=0,
        first=[0],
        two=[2],
        seven=7,
    )
    engine, expected = build(model), reference(model)
    context = engine.create_context()
    for shape in [(10, 30), (33, 45), *np.random.default_rng(0).integers(2, 60, (20, 2)).tolist()]:
        context.set_shape("x", shape)
        assert tuple(context.shape("y")) == expected({"x": floats(*shape)})["y"].shape
    assert_same(engine.run({"x": floats(10, 30)}), expected({"x": floats(10, 30)}))


def test_a_long_axis_is_scaled_with_the_rounding_of_float32():
    model = parse("(float[N] x) => (float[?] y) { y = Resize(x, , scale) }", scale=np.float32([1.75]))
    context = build(model).create_context()
    for length in range(3_000_000, 3_000_008):
        context.set_shape("x", (length,))
        assert tuple(context.shape("y")) == (int(np.float32(length) * np.float32(1.75)),)


def test_only_the_greatest_integers_stand_for_the_end_of_a_slice():
    model = parse("(uint8[N] x) => (uint8[?] y) { y = Slice(x, start, end) }", start=[2**31], end=[2**31 + 5])
    context = build(model).create_context()
    context.set_shape("x", (2**32,))
    assert tuple(context.shape("y")) == (5,)


def test_nonzero_finds_all_in_a_fraction_of_the_inputs_memory():
    model = parse("(uint8[N, M] x) => (int64[2, ?] y) { y = NonZero(x) }")
    random = np.random.default_rng(0)
    shapes = [(0, 3), (1, 63), (2, 32), (5, 13), (37, 101)]
    masks = [np.uint8(random.random(shape) < share) for shape in shapes for share in (0, 0.05, 0.5, 1)]
    large = np.eye(2048, dtype=np.uint8)
    context = assert_matches(model, *({"x": mask} for mask in (*masks, large))).create_context()
    context.set_shape("x", large.shape)
    assert 0 < context.working_bytes() < large.nbytes / 2
