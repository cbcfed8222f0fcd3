"""Attention from the model to the kernels: masks keep their meaning, and are neither stored nor visited in vain."""

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.ir import sizes
from stoker.loops.regions import Region
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.rules import simplify
from stoker.optimize.schedule import expand_composites, schedule
from stoker.optimize.widths import Widths
from stoker.tune.reference import Contents, _Interpreter
from tests.support.onnx_models import assert_same, build, floats, parse, reference

F32 = np.float32
LOWEST = np.finfo(F32).min
SPECIAL = [np.nan, np.inf, -np.inf, 2e4, 3e9, -3e9, 1e20, 0.0]


@pytest.fixture(params=["cpu", "loops", "cuda"])
def target(request, monkeypatch):
    """The options that choose a target's kernel, or the plain loops."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    if request.param == "loops":
        monkeypatch.setattr("stoker.targets.cpu.templates.attention_candidates", lambda *_: ())
    return {} if request.param == "loops" else {"device": request.param}


def attended(scores, v):
    """The formula in float64. A row that is all minus infinity gives zeros."""
    with np.errstate(all="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
    return (np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights) @ v).astype(F32)


def products(q, k):
    with np.errstate(all="ignore"):
        return q.astype(float) @ k.astype(float).repeat(q.shape[1] // k.shape[1], 1).swapaxes(2, 3)


def spelt_out(middle, inputs="", queries=4, keys=6, after="u = Identity(w)", **arrays):
    """Attention whose `middle` takes the products `s` to the scores `m`. `row` and `column` are their positions."""
    more = inputs and f", {inputs}"
    text = f"""(float[2,2,{queries},8] q, float[2,2,{keys},8] k, float[2,2,{keys},8] v {more}) => (y) {{
        t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)
        a = Shape<start=2, end=3>(q)  b = Squeeze(a)  c = Range(i0, b, i1)  row = Unsqueeze(c, second)
        d = Shape<start=2, end=3>(k)  e = Squeeze(d)  column = Range(i0, e, i1)
        {middle}  w = Softmax(m)  {after}  y = MatMul(u, v) }}"""
    numbers = {"i0": 0, "i1": 1, "second": [1], "zero": F32(0), "one": F32(1), "half": F32(0.5), "lowest": LOWEST}
    return parse(text, **numbers, hidden=F32(-np.inf), mild=F32(-1e4), **arrays)


def operands(queries=4, keys=6, groups=2):
    return {"q": floats(2, 2, queries, 8), "k": floats(2, groups, keys, 8), "v": floats(2, groups, keys, 8, seed=1)}


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9, -1e4, 0.0])
def test_a_masked_key_never_reaches_the_output(fill, target):
    model = spelt_out("m = Where(keep, s, fill)", "bool[4,6] keep", fill=F32(fill))
    engine, feed = build(model, **target), {**operands(), "keep": np.tile(np.arange(6) != 2, (4, 1))}
    feed["keep"][3] = False
    expected = reference(model)(feed)
    for junk in SPECIAL:
        feed["k"][:, :, 2] = junk
        assert_same(engine.run(feed), expected)


@pytest.mark.parametrize(
    ("attributes", "mask"), [("<is_causal=1>", ""), ("", ", keep"), ("<is_causal=1, softcap=2.0>", ", keep")]
)
def test_nor_does_one_that_the_attention_operator_masks(attributes, mask, target):
    text = f"""(float[2,2,4,8] q, float[2,1,6,8] k, float[2,1,6,8] v, bool[4,6] keep) => (y) {{
        y = Attention{attributes}(q, k, v{mask}) }}"""
    engine, feed = build(parse(text, 23), **target), {**operands(groups=1), "keep": np.tile(np.arange(6) < 5, (4, 1))}
    feed["keep"][1] = False
    scores = products(feed["q"], feed["k"]) / np.sqrt(8)
    scores = np.tanh(scores / 2) * 2 if "softcap" in attributes else scores
    seen = (np.tri(4, 6, dtype=bool) if "causal" in attributes else True) & (feed["keep"] if mask else True)
    expected = {"y": attended(np.where(seen, scores, -np.inf), feed["v"])}
    for junk in SPECIAL:
        feed["k"][:, :, 5] = junk
        assert_same(engine.run(feed), expected)
    feed["k"][:, :, 0] = np.nan
    assert np.isnan(engine.run(feed)["y"][:, :, 0]).all()


def test_nor_does_a_later_token_in_onnxruntimes_operator(target):
    model = parse("""(float[1,5,8] q, float[1,5,8] k, float[1,5,8] v) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v) }""")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    engine, feed = build(model, **target), {name: floats(1, 5, 8, seed=seed) for seed, name in enumerate("qkv")}
    expected = reference(model)(feed)["y"]
    for junk in SPECIAL:
        feed["k"][:, 4] = junk
        np.testing.assert_allclose(engine.run(feed)["y"][:, :4], expected[:, :4], atol=1e-5)


STEPS = [
    "{y} = Mul(half, {x})",
    "{y} = Mul({x}, tiny)",
    "{y} = Div({x}, minus)",
    "{y} = Tanh({x})",
    "{y} = Add({x}, bias)",
    "{y} = Sub(bias, {x})",
    "{y} = Max({x}, mild)",
    "{y} = Where(keep, {x}, hidden)",
    "{y} = Where(keep, mild, {x})",
    "{y} = Where(causal, {x}, lowest)",
    "{y}f = Cast<to=1>(keep)  {y} = Mul({x}, {y}f)",
    "{y}f = Where(causal, zero, hidden)  {y} = Add({y}f, {x})",
    "{y}f = Where(keep, zero, mild)  {y} = Add({x}, {y}f)",
]


@settings(derandomize=True, deadline=None, max_examples=10, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(STEPS), max_size=3),
    st.booleans(),
    st.lists(st.tuples(st.sampled_from(["q", "k", "bias"]), st.integers(0, 23), st.sampled_from(SPECIAL)), max_size=3),
)
def test_any_steps_give_what_they_give_unfused(target, steps, clears_nan, oddities):
    lines = [step.format(x=f"s{at or ''}", y=f"s{at + 1}") for at, step in enumerate(steps)]
    middle = f"causal = LessOrEqual(column, row)  {'  '.join(lines)}  m = Identity(s{len(steps) or ''})"
    after = "n = IsNaN(w)  u = Where(n, zero, w)" if clears_nan else "u = Identity(w)"
    model = spelt_out(middle, "bool[4,4] keep, float[2,1,4,4] bias", 4, 4, after, tiny=F32(1e-20), minus=F32(-3))
    feed = {**operands(4, 4), "keep": floats(4, 4) > -0.5, "bias": floats(2, 1, 4, 4)}
    feed["keep"][2] = False
    for name, at, value in oddities:
        feed[name].flat[at] = value
    fused = build(model, **target)
    model.graph.output.add().name = "w"
    assert_same(fused.run(feed), {"y": build(model).run(feed)["y"]}, 2e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_huge_scores_pick_one_key(precision, target):
    feed = operands()
    feed["q"], feed["k"] = (np.round(feed[name] * 8) * 1024 for name in "qk")
    model = spelt_out("m = Mul(s, scale)", scale=F32(0.3))
    assert_same(build(model, precision=precision, **target).run(feed), reference(model)(feed), 1e-2)


@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_a_scale_stays_on_operands_whose_product_would_leave_the_range(factor):
    text = """(float[4,8] q, float[8,6] k, float[6,8] v) => (y) {
        a = Mul(q, factor)  b = Mul(k, factor)  s = MatMul(a, b)  w = Softmax(s)  y = MatMul(w, v) }"""
    model, feed = parse(text, factor=F32(factor)), {"q": floats(4, 8), "k": floats(8, 6), "v": floats(6, 8)}
    feed["q"], feed["k"] = feed["q"] / F32(factor), feed["k"] / F32(factor)
    assert_same(build(model).run(feed), reference(model)(feed))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("low", [LOWEST, -1e9, -1e4])
def test_a_very_negative_bias_keeps_its_digits_in_16_bits(low, precision, device):
    middle = "f = Cast<to=1>(keep)  g = Sub(one, f)  h = Mul(g, low)  i = Mul(s, half)  m = Add(i, h)"
    model, feed = spelt_out(middle, "int64[2,1,1,6] keep", low=F32(low)), operands()
    feed["keep"] = np.array([[1, 1, 0, 1, 0, 0], [0] * 6]).reshape(2, 1, 1, 6)
    assert_same(build(model, device=device, precision=precision).run(feed), reference(model)(feed), 3e-2)


def regions_of(model, length=200):
    imported = import_model(read_model(model), {})
    graph = expand_composites(simplify(imported.graph))
    hints = dict.fromkeys(sizes.symbols_of(n for x in graph.inputs for n in x.shape), length)
    program = schedule(type(imported)(graph, imported.input_names, imported.output_names), hints, Widths())
    return [step for step in program.steps if isinstance(step, Region)], hints


def band_of(model, feed, query):
    """The first key and the stop of a query of the first image."""
    (region,), hints = regions_of(model)
    contents = Contents(hints)
    contents.arrays.update({x: feed[x.name].reshape(-1) for x in region.reads if x.name in feed})
    interpreter = _Interpreter(contents, dict(zip(region.scores.axes, (0, 0, query), strict=False)))
    band = region.scores.band
    return band and (int(interpreter.scalar(band.first)), int(interpreter.scalar(band.stop)))


CAUSAL, FLAGS = "g = LessOrEqual(column, row)", "bool[2,1,1,200] keep"
TRIANGLE = np.tri(200, dtype=bool)
WINDOW = TRIANGLE & ~np.tri(200, k=-40, dtype=bool)
BANDS = {
    "selected": (f"{CAUSAL}  m = Where(g, s, hidden)", (0, 101)),
    "filled mildly": ("g = Greater(column, row)  m = Where(g, mild, s)", (0, 101)),
    "added, with padding": (f"{CAUSAL}  h = And(g, keep)  i = Where(h, zero, lowest)  m = Add(s, i)", (0, 101)),
    "added mildly": (f"{CAUSAL}  i = Where(g, zero, mild)  m = Add(s, i)", None),
    "multiplied": (f"{CAUSAL}  h = Cast<to=1>(g)  i = Sub(one, h)  j = Mul(i, lowest)  m = Add(s, j)", (0, 101)),
    "windowed": (
        f"{CAUSAL}  h = Sub(row, forty)  i = Less(h, column)  j = And(g, i)  m = Where(j, s, hidden)",
        (61, 101),
    ),
    "compared": (f"{CAUSAL}  h = Cast<to=7>(g)  i = Equal(h, i0)  m = Where(i, hidden, s)", (0, 101)),
    "or a prefix": (f"{CAUSAL}  h = Less(column, forty)  i = Or(g, h)  m = Where(i, s, hidden)", None),
    "backwards": ("g = Less(column, row)  m = Where(g, lowest, s)", (100, 200)),
    "a constant": ("m = Where(window, s, lowest)", (61, 101)),
    "a constant bias": ("m = Add(s, triangle)", (0, 101)),
    "constant ranges": ("g = Sub(counts, length)  h = Less(g, row)  m = Where(h, s, hidden)", (0, 170)),
    "a length": ("g = Less(column, length)  m = Where(g, s, hidden)", (0, 70)),
    "positions": ("g = Greater(column, positions)  h = Where(g, lowest, zero)  m = Add(s, h)", (0, 51)),
}


@pytest.mark.parametrize(("middle", "expected"), BANDS.values(), ids=BANDS)
def test_keys_outside_a_band_are_skipped(middle, expected, device):
    arrays = {"forty": 40, "window": WINDOW, "triangle": np.where(TRIANGLE, 0, LOWEST).astype(F32)}
    inputs, extent = f"{FLAGS}, int64[2,1,1,1] length, int64[200,1] positions", "S" if "window," not in middle else 200
    extent = 200 if any(name in middle for name in ("keep", "triangle", "counts", "positions")) else extent
    model = spelt_out(middle, inputs, extent, extent, counts=np.arange(200), **arrays)
    # The second image is padded on the left, so that its first queries see nothing.
    keep = (np.arange(200) >= [[0], [70]]).reshape(2, 1, 1, 200)
    data = {"keep": keep, "length": np.reshape([70, 0], (2, 1, 1, 1)), "positions": np.arange(200)[:, None] // 2}
    feed = {**operands(200, 200), **data}
    feed["q"][0, 0, 150] *= 1e4  # Its best score may be lower than a mild fill.
    feed["k"][0, 0, :151] = -np.abs(feed["k"][0, 0, :151]) * np.sign(feed["q"][0, 0, 150])
    assert band_of(model, feed, 100) == expected
    assert_same(build(model, device=device).run(feed), reference(model)(feed), 1e-3)


SIDES = st.sampled_from(["row", "column", "length", "shifted", "ahead", "behind", "doubled", "i1"])
COMPARISONS = st.tuples(st.sampled_from(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]), SIDES, SIDES)
USES = [
    "m = Where(g, s, hidden)",
    "m = Where(g, mild, s)",
    "h = Where(g, zero, lowest)  m = Add(s, h)",
    "h = Cast<to=1>(g)  i = Mul(h, lowest)  j = Add(s, i)  m = Mul(j, half)",
    "h = Where(g, s, hidden)  m = Tanh(h)",
    "h = Where(g, s, lowest)  m = Neg(h)",
    "h = Where(g1, s, lowest)  i = Where(g2, zero, hidden)  m = Add(h, i)",
]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(COMPARISONS, COMPARISONS, st.sampled_from(["And", "Or", "Xor"]), st.sampled_from(USES), st.integers(-3, 12))
def test_a_band_holds_every_key_that_matters(first, second, logic, use, length):
    middle = f"""shifted = Add(row, length)  ahead = Sub(column, row)  behind = Sub(length, column)
        doubled = Add(column, column)  g1 = {"{}({}, {})".format(*first)}  g2 = {"{}({}, {})".format(*second)}
        g = {logic}(g1, g2)  {use}"""
    model = spelt_out(middle, "int64[1] length", "Q", "K")
    regions, hints = regions_of(model, 9)
    scores = regions[-1].scores
    if scores is None or scores.band is None:
        return
    contents, key = Contents(hints), np.arange(9)
    contents.arrays.update({x: np.array([length]) for x in regions[-1].reads if x.name == "length"})
    interpreter = _Interpreter(contents, dict(zip(scores.axes, (0, 0, key[:, None], key), strict=True)))
    interpreter.give(scores.product, floats(9, 9) * 1e6)
    start, stop, score, inside = (
        np.broadcast_to(interpreter.scalar(x), (9, 9))
        for x in (scores.band.first, scores.band.stop, scores.element, scores.band.inside)
    )
    is_inside = (start <= key) & (key < stop)
    assert min(start.min(), stop.min()) >= 0 and max(start.max(), stop.max()) <= 9
    assert (score[~is_inside] <= scores.band.floor).all()
    np.testing.assert_array_equal(inside[is_inside], score[is_inside])


def test_a_mask_from_outside_a_loop(device):
    text = """(float[2,2,40,8] q, float[2,2,8,40] k, float[2,2,40,8] v, bool[2,1,1,40] keep) => (y) {
        seen = And(triangle, keep)
        y = Loop(two, "", q) <body = round (int64 n, bool go, float[2,2,40,8] x) => (bool more, float[2,2,40,8] z) {
            more = Identity(go)  s = MatMul(x, k)  m = Where(seen, s, lowest)  w = Softmax(m)  z = MatMul(w, v) }> }"""
    model, feed = parse(text, two=2, triangle=np.tri(40, dtype=bool), lowest=LOWEST), operands(40, 40)
    feed |= {"k": floats(2, 2, 8, 40), "keep": floats(2, 1, 1, 40) > 0}
    assert_same(build(model, device=device).run(feed), reference(model)(feed))


def test_no_keys_and_more_queries_than_keys(device):
    text = "(float[2,2,Q,8] q, float[2,1,K,8] k, float[2,1,K,8] v) => (y) { y = Attention<is_causal=1>(q, k, v) }"
    engine = build(parse(text, 23), device=device)
    assert not engine.run(operands(3, 0, 1))["y"].any() and engine.run(operands(0, 3, 1))["y"].shape == (2, 2, 0, 8)
    feed = operands(70, 21, 1)
    scores = np.where(np.tri(70, 21), products(feed["q"], feed["k"]) / np.sqrt(8), -np.inf)
    assert_same(engine.run(feed), {"y": attended(scores, feed["v"])})


def test_a_cache_is_not_read_beyond_its_length(device):
    text = """(float[2,2,1,8] q, float[2,1,100,8] k, float[2,1,100,8] v, int64[2] lengths) => (y) {
        y = Attention<is_causal=1>(q, k, v, "", "", "", lengths) }"""
    feed = {**operands(1, 100, groups=1), "lengths": np.array([37, 0])}
    unused = (np.arange(100) >= feed["lengths"][:, None])[:, None]
    expected = attended(np.where(unused[:, :, None], -np.inf, products(feed["q"], feed["k"]) / np.sqrt(8)), feed["v"])
    feed["k"][unused] = feed["v"][unused] = np.nan
    assert_same(build(parse(text, 24), device=device).run(feed), {"y": expected})


RELATIVE = {
    "unfolded": "f = Reshape(s, pictures)  g = Add(f, down)  h = Add(g, across)  m = Reshape(h, matrices)",
    "summed first": "f = Add(down, across)  g = Reshape(f, matrices)  m = Add(s, g)",
    "ALiBi": "f = Sub(column, row)  g = Cast<to=1>(f)  h = Abs(g)  i = Mul(h, slopes)  m = Sub(s, i)",
}


@pytest.mark.parametrize("middle", RELATIVE.values(), ids=RELATIVE)
def test_a_relative_bias_is_computed_in_the_kernel(middle, device):
    inputs = "float[4,4,6,4,1] down, float[4,4,6,1,6] across, float[2,1,1] slopes"
    extent = "S" if "slopes" in middle else 24
    model = spelt_out(middle, inputs, extent, extent, pictures=[4, 4, 6, 4, 6], matrices=[2, 2, 24, 24])
    feed = {"down": floats(4, 4, 6, 4, 1), "across": floats(4, 4, 6, 1, 6), "slopes": floats(2, 1, 1)}
    feed |= operands(24, 24)
    engine = build(model, device=device)
    assert_same(engine.run(feed), reference(model)(feed))
    assert [layer["kind"] for layer in engine.layers] == ["Attention"]


REPEATED = """{0}1 = Unsqueeze({0}, third)  {0}2 = Expand({0}1, spread)  {0}3 = Reshape({0}2, heads)"""
SPELT = """t = Transpose<perm=[0,1,3,2]>(k3)  s = MatMul(q, t)  b = Where(seen, zero, lowest)  m = Add(s, b)
    w = Softmax(m)  y = MatMul(w, v3)"""
GROUPED = {
    "ranges": f"seen = LessOrEqual(column, row)  {SPELT}",
    "a constant": f"seen = Identity(triangle)  {SPELT}",
    "the operator with a mask": "y = Attention(q, k3, v3, triangle)",
    "the operator": "y = Attention<is_causal=1>(q, k, v)",
}


@pytest.mark.parametrize("rest", GROUPED.values(), ids=GROUPED)
def test_causal_grouped_attention_stores_no_mask_and_no_copies(rest):
    n = 600
    text = f"""(float[1,6,{n},8] q, float[1,2,{n},8] k, float[1,2,{n},8] v) => (y) {{
        {REPEATED.format("k")}  {REPEATED.format("v")}  {rest} }}"""
    arrays = {"column": np.arange(n), "row": np.arange(n)[:, None], "triangle": np.tri(n, dtype=bool), "third": [2]}
    model = parse(text, 23, spread=[1, 2, 3, n, 8], heads=[1, 6, n, 8], zero=F32(0), lowest=LOWEST, **arrays)
    (region,), _ = regions_of(model)
    assert sorted(buffer.name for buffer in region.reads) == ["k", "q", "v"] and region.scores.band
    feed = {"q": floats(1, 6, n, 8), "k": floats(1, 2, n, 8), "v": floats(1, 2, n, 8, seed=1)}
    engine = build(model)
    assert_same(engine.run(feed), reference(model)(feed))
    assert len(engine.serialize()) < n * n // 2


def test_the_tuner_accepts_kernels_that_skip(caplog, device):
    text = """(float[1,4,96,32] q, float[1,2,160,32] k, float[1,2,160,32] v, int64[1] lengths) => (y) {
        y = Attention<is_causal=1>(q, k, v, "", "", "", lengths) }"""
    build(parse(text, 24), device=device, optimization_level=1)
    assert not [record for record in caplog.records if "is not used" in record.getMessage()]


@pytest.mark.parametrize(("size", "repeats"), [(1, 1), (1, 5), (3, 1)])
def test_a_few_queries_with_heads_of_one_element_or_a_repeated_one(build, size, repeats):
    text = f"""(float[3,4,2,{size}] x) => (y) {{ q = Expand(x, shape)  k = Transpose<perm=[0,1,3,2]>(q)
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }}"""
    model, feed = parse(text, shape=np.array([repeats])), {"x": floats(3, 4, 2, size)}
    assert_same(build(model).run(feed), reference(model)(feed))
