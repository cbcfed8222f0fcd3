import numpy as np
import pytest

import stoker
from tests.support.onnx_models import assert_matches, assert_same, build, floats, parse

SQUEEZE_IF_ONE = """
    length = Shape<start = 1, end = 2>(x)
    single = Equal(length, one)
    y = If(single) <
        then_branch = squeezed () => (float[?, ?] a) { a = Squeeze(x, one) },
        else_branch = kept () => (float[?, ?, ?] b) { b = Neg(x) }
    >
"""
ONE = np.array([1])
FEEDS = [{"x": floats(2, 1, 3)}, {"x": floats(2, 4, 3)}, {"x": floats(1, 1, 3)}]


def test_an_output_has_the_rank_of_the_branch_taken():
    model = parse(f"(float[N, C, 3] x) => (float[] z) {{ {SQUEEZE_IF_ONE} z = Tanh(y) }}", one=ONE)
    engine = assert_matches(model, *FEEDS, FEEDS[2])
    assert [tensor.name for tensor in engine.outputs] == ["z"]
    assert stoker.load(engine.serialize()).run(FEEDS[0])["z"].shape == (2, 3)


def test_the_shape_of_a_value_of_either_rank_can_shape_another():
    body = "s = Shape(y) ones = ConstantOfShape<value = float[1] {2}>(s) m = Mul(y, ones) z = Flatten(m)"
    assert_matches(parse(f"(float[N, C, 3] x) => (float[?, ?] z) {{ {SQUEEZE_IF_ONE} {body} }}", one=ONE), *FEEDS)


def test_a_side_that_cannot_run_fails_only_when_it_is_taken():
    model = parse(f"(float[N, C, 3] x) => (float[] z) {{ {SQUEEZE_IF_ONE} z = Transpose<perm = [1, 0]>(y) }}", one=ONE)
    engine = assert_matches(model, FEEDS[0])
    with pytest.raises(stoker.StokerError, match=r"Transpose_z.*\[1, 0\] is not an order"):
        engine.run(FEEDS[1])


def test_nested_branches_give_three_ranks():
    model = parse(
        """(float[N, 6] x, bool p, bool q) => (float[] z) {
            y = If(p) <
                then_branch = outer () => (float[] a) {
                    a = If(q) <
                        then_branch = flat () => (float[?] c) { c = Reshape(x, line) },
                        else_branch = deep () => (float[?, ?, ?] d) { d = Reshape(x, cube) }
                    >
                },
                else_branch = same () => (float[?, ?] b) { b = Abs(x) }
            >
            z = Softmax(y)
        }""",
        line=[-1],
        cube=[-1, 2, 3],
    )
    assert_matches(model, *({"x": floats(2 + p, 6), "p": p, "q": q} for p in (True, False) for q in (True, False)))


def test_squeeze_without_axes_drops_free_axes_that_turn_out_to_be_one():
    assert_matches(parse("(float[N, C, 3] x) => (float[] y) { y = Squeeze(x) }"), *FEEDS)


def test_a_branch_may_give_a_size_that_depends_on_the_data():
    model = parse(
        """(float[N] x, bool p) => (float[?] z) {
            y = If(p) <
                then_branch = some () => (float[?] a) { m = Greater(x, zero) a = Compress(x, m) },
                else_branch = twice () => (float[?] b) { b = Concat<axis = 0>(x, x) }
            >
            z = Exp(y)
        }""",
        zero=np.float32(0),
    )
    assert_matches(model, *({"x": x, "p": p} for x in (floats(9), -abs(floats(3))) for p in (True, False)))


def test_a_cache_under_an_if_may_be_empty():
    model = parse(
        """(float[N, T, 4] x, float[N, P, 4] past, bool[1] cached) => (float[N, T, 4] y, float[N, ?, 4] present) {
            present = If(cached) <
                then_branch = later () => (float[?, ?, ?] a) { a = Concat<axis = 1>(past, x) },
                else_branch = first () => (float[?, ?, ?] b) { b = Identity(x) }
            >
            keys = Transpose<perm = [0, 2, 1]>(present)
            scores = MatMul(x, keys)
            weights = Softmax(scores)
            y = MatMul(weights, present)
        }"""
    )
    runs = ((5, 0, False), (1, 5, True), (2, 0, True), (3, 1, False))
    assert_matches(model, *({"x": floats(2, t, 4), "past": floats(2, p, 4), "cached": [c]} for t, p, c in runs))


def test_loop_state_grows_and_rows_are_stacked():
    model = parse(
        """(float[N, 2] x, int64 n) => (float[?, 2] all, float[?, 2] sums) {
            all, sums = Loop(n, , x) <body = round (int64 i, bool go, float[?, 2] seen) => (bool on, float[?, 2] more,
                                                                                        float[2] total) {
                on = Identity(go)
                row = ReduceSum(seen, zero)
                total = Squeeze(row, zero)
                more = Concat<axis = 0>(seen, row)
            }>
        }""",
        zero=[0],
    )
    assert_matches(model, *({"x": floats(rows, 2), "n": n} for rows, n in ((1, 4), (3, 1), (2, 0), (2, 30))))


def test_loop_state_may_settle_on_another_rank():
    model = parse(
        """(float[3] x, int64 n) => (float[] y) {
            y = Loop(n, , zero) <body = round (int64 i, bool go, float[] total) => (bool on, float[] next) {
                on = Identity(go)
                next = Add(total, x)
            }>
        }""",
        zero=np.float32(0),
    )
    engine, x = build(model), floats(3)
    for n in (0, 1, 5):
        assert_same(engine.run({"x": x, "n": np.array(n)}), {"y": x * n if n else np.float32(0)}, 1e-6)


def test_loops_nest():
    model = parse(
        """(float[2] x, int64 n) => (float[2] y) {
            y = Loop(n, , x) <body = outer (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
                on = Identity(go)
                b = Loop(i, , a) <body = inner (int64 j, bool c, float[2] u) => (bool d, float[2] v) {
                    d = Identity(c)
                    f = Cast<to = 1>(j)
                    s = Add(u, f)
                    v = Sin(s)
                }>
            }>
        }"""
    )
    assert_matches(model, *({"x": floats(2), "n": n} for n in (0, 1, 5)))


def test_scan_follows_its_axes_and_directions():
    model = parse(
        """(float[N, T] x, float[N] start) => (float[N] last, float[N, T] sums) {
            last, sums = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = step (float[N] total, float[N] column) => (float[N] next, float[N] row) {
                    next = Add(total, column)
                    row = Tanh(next)
                }
            >
        }"""
    )
    assert_matches(model, {"x": floats(3, 5), "start": floats(3)}, {"x": floats(1, 1), "start": floats(1)})


@pytest.mark.parametrize("length", ["one", "next"])
def test_a_loop_fills_a_sequence(length):
    model = parse(
        f"""(float[2, T] x, int64 n, int64 at) => (float[2, ?] joined, float[2, ?] item, int64 count) {{
            empty = SequenceEmpty()
            full = Loop(n, , empty) <body = round (int64 i, bool go, seq(float) s) => (bool on, seq(float) t) {{
                on = Identity(go)
                start = Unsqueeze(i, zero)
                next = Add(start, one)
                end = Add(start, {length})
                part = Slice(x, start, end, one)
                t = SequenceInsert(s, part)
            }}>
            joined = ConcatFromSequence<axis = 1>(full)
            item = SequenceAt(full, at)
            count = SequenceLength(full)
        }}""",
        zero=[0],
        one=[1],
    )
    engine = assert_matches(model, *({"x": floats(2, 9), "n": n, "at": at} for n, at in ((1, 0), (4, -2), (7, 5))))
    with pytest.raises(stoker.StokerError, match="position 3 is outside a sequence of length 2"):
        engine.run({"x": floats(2, 9), "n": np.array(2), "at": np.array(3)})


def test_a_sequence_of_free_length_is_split_edited_and_mapped():
    model = parse(
        """(float[T, 3] x, int64 at) => (float[?, 3] y) {
            chunks = SplitToSequence(x, two)
            fewer = SequenceErase(chunks, at)
            more = SequenceInsert(fewer, x, at)
            mapped = SequenceMap(more) <body = each (float[?, 3] a) => (float[?, 3] b) { b = Softmax<axis = 0>(a) }>
            y = ConcatFromSequence<axis = 0>(mapped)
        }""",
        two=2,
    )
    assert_matches(model, *({"x": floats(t, 3), "at": at} for t, at in ((5, 1), (8, 0), (1, 0), (7, 3))))


def test_branches_give_sequences_of_different_lengths():
    model = parse(
        """(float[N] x, bool p) => (float[?, N] y) {
            s = If(p) <
                then_branch = two () => (seq(float) a) { n = Neg(x) a = SequenceConstruct(x, n) },
                else_branch = one () => (seq(float) b) { b = SequenceConstruct(x) }
            >
            y = ConcatFromSequence<axis = 0, new_axis = 1>(s)
        }"""
    )
    assert_matches(model, *({"x": floats(4), "p": p} for p in (True, False)))


def test_an_optional_may_be_filled_by_one_branch_only():
    model = parse(
        """(float[N] x, bool p) => (float[N] y) {
            maybe = If(p) <
                then_branch = some () => (optional(float[N]) a) { e = Exp(x) a = Optional(e) },
                else_branch = none () => (optional(float[N]) b) { b = Optional<type = float[N]>() }
            >
            has = OptionalHasElement(maybe)
            y = If(has) <
                then_branch = get () => (float[N] c) { c = OptionalGetElement(maybe) },
                else_branch = other () => (float[N] d) { d = Neg(x) }
            >
        }"""
    )
    assert_matches(model, *({"x": floats(4), "p": p} for p in (True, False)))


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("RNN", 1, 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3, 0.3]'),
        ("GRU", 3, "linear_before_reset = 0"),
        ("GRU", 3, "linear_before_reset = 1, clip = 0.8"),
        ("LSTM", 4, "clip = 0.9"),
        ("LSTM", 4, "input_forget = 1"),
    ],
)
def test_recurrent_layers_honour_lengths_in_both_directions(operator, gates, attributes):
    model = parse(
        f"""(float[T, N, 3] x, int32[N] lengths, float[2, N, 5] h) => (float[T, 2, N, 5] y, float[2, N, 5] last) {{
            y, last = {operator}<hidden_size = 5, direction = "bidirectional", {attributes}>(x, w, r, b, lengths, h)
        }}""",
        w=floats(2, gates * 5, 3),
        r=floats(2, gates * 5, 5) / 2,
        b=floats(2, gates * 10),
    )
    runs = [(6, [6, 2, 4]), (1, [1])]
    feeds = ({"x": floats(t, len(n), 3), "lengths": np.int32(n), "h": floats(2, len(n), 5)} for t, n in runs)
    assert_matches(model, *feeds)


def test_an_index_picks_among_tensors_of_different_ranks():
    nodes = "total = ReduceSum<keepdims = 0>(x) s = SequenceConstruct(x, total, x) y = SequenceAt(s, at)"
    model = parse(f"(float[N, 3] x, int64 at) => (float[] y) {{ {nodes} }}")
    assert_matches(model, *({"x": floats(2, 3), "at": at} for at in (0, -2, 2)))


@pytest.mark.parametrize("split", ["one", "two", "ones", "given"])
def test_a_split_of_one_drops_the_axis_as_unbind_needs(split):
    model = parse(
        f"""(float[N, 3] x, int64 given) => (float[] y) {{
            items = SplitToSequence<keepdims = {int(split == "two")}>(x, {split})
            y = SequenceAt(items, one)
        }}""",
        one=1,
        two=2,
        ones=[1] * 4,
    )
    assert_matches(model, {"x": floats(4, 3), "given": 1})


@pytest.mark.parametrize("axis", [0, 1])
def test_a_split_may_have_any_number_of_parts(axis):
    model = parse(
        f"""(float[N, M] x, int64[L] lengths, int64 at) => (float[?, ?] y, float[?, ?] whole) {{
            items = SplitToSequence<axis = {axis}>(x, lengths)
            y = SequenceAt(items, at)
            whole = ConcatFromSequence<axis = {axis}>(items)
        }}"""
    )
    lists = ([5], [2, 0, 1], np.arange(100) % 4)
    feeds = [{"x": floats(*np.roll([sum(each), 2], axis)), "lengths": each, "at": -1} for each in lists]
    engine = assert_matches(model, *feeds)
    for wrong in ([2, 2], [6, -1]):
        with pytest.raises(stoker.StokerError, match="cannot split an axis of length 5"):
            engine.run({"x": feeds[0]["x"], "lengths": np.array(wrong), "at": np.array(0)})


@pytest.mark.parametrize(
    "item",
    [
        "count = SequenceAt(counts, i) repeats = Concat<axis = 0>(count, unit) item = Tile(row, repeats)",
        "item = Neg(row)",
        "positive = Relu(row) places = NonZero(positive) pairs = Transpose(places) item = Cast<to = 1>(pairs)",
    ],
    ids=["repeat_interleave", "one shape", "shapes from data"],
)
def test_a_loop_collects_a_sequence_of_any_length(item):
    model = parse(
        f"""(float[N, 2] x, int64[N] durations) => (float[?, 2] y) {{
            length = Shape(durations)
            ones = Expand(unit, length)
            counts = SplitToSequence(durations, ones)
            rows = SplitToSequence(x, ones)
            empty = SequenceEmpty()
            all = Loop(length, , empty) <body = round (int64 i, bool go, seq(float[?, 2]) before) =>
                (bool on, seq(float[?, 2]) after) {{
                on = Identity(go)
                row = SequenceAt(rows, i)
                {item}
                after = SequenceInsert(before, item)
            }}>
            y = ConcatFromSequence<axis = 0>(all)
        }}""",
        unit=[1],
    )
    assert_matches(model, *({"x": floats(n, 2), "durations": (np.arange(n) + 2) % 4} for n in (1, 9, 300)))
