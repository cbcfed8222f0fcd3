"""Tracing folds and checks, and the evaluator gives each primitive NumPy's meaning."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import ModelError
from stoker.ir import composites, control, functions, shaping
from stoker.ir.dtypes import BOOL, FLOAT32
from stoker.ir.evaluate import EvaluationError, evaluate
from stoker.ir.graph import Graph
from stoker.ir.primitives import Attention, ScoreMod, Sizes, View
from stoker.ir.sizes import Symbol
from stoker.ir.trace import Trace, constant, emit, placeholder
from stoker.ir.verify import InvalidGraphError, verify
from tests.support.onnx_models import floats

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def traced(function, *arrays):
    """The graph of a function of tensors whose every size is a symbol."""
    with Trace() as trace:
        inputs = [placeholder(x.dtype, [Symbol(f"d{axis}").size for axis in range(x.ndim)]) for x in arrays]
        graph = trace.finish(inputs, function(*inputs))
    verify(graph)
    return graph


def run(function, *arrays):
    return evaluate(traced(function, *arrays), arrays)


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=3))
def test_any_axis_may_turn_out_to_broadcast(axes):
    a, b = (floats(*(1 if axis[side] else axis[0] for axis in axes), seed=side) for side in (1, 2))
    np.testing.assert_array_equal(run(lambda x, y: [x - y], a, b)[0], a - b)


def test_sizes_that_do_not_broadcast_fail_with_their_values():
    with pytest.raises(EvaluationError, match=r"cannot broadcast shape \[[23]\] to \[[23]\]"):
        run(lambda x, y: [x + y], floats(2), floats(3))
    with Trace(), pytest.raises(ModelError, match="cannot reshape"):
        shaping.reshape(placeholder(FLOAT32, (2, 3)), (4, 2))


def test_views_compose_into_one_node():
    def arrange(x):
        return [shaping.flip(shaping.transpose(shaping.unsqueeze(x, 0), (2, 0, 1)), 0)]

    x = floats(3, 4)
    assert [type(node.primitive) for node in traced(arrange, x).nodes] == [View]
    np.testing.assert_array_equal(run(arrange, x)[0], x[None].transpose(2, 0, 1)[::-1])


def test_arithmetic_on_a_shape_stays_on_the_host():
    graph = traced(lambda x: [shaping.take(shaping.from_sizes(x.shape), constant([1, 0]), 0) * 2 + 1], floats(3, 4))
    assert [type(node.primitive) for node in graph.nodes] == [Sizes]
    assert evaluate(graph, [floats(3, 4)])[0].tolist() == [9, 7]


@seeded
@given(st.lists(st.booleans(), max_size=9))
def test_compact_finds_the_true_positions(flags):
    mask = np.array(flags, BOOL)
    np.testing.assert_array_equal(run(lambda x: [control.compact(x)], mask)[0], np.flatnonzero(mask))


def test_a_loop_may_grow_what_it_carries():
    def grow(x):
        return control.loop(lambda i, v: control.Round([shaping.concat([v[0], x * i], 0)], [x + i]), [x], limit=3)

    x = floats(2, 3)
    grown, stacked = run(grow, x)
    np.testing.assert_array_equal(grown, np.concatenate([x, x * 0, x, x * 2]))
    np.testing.assert_array_equal(stacked, [x, x + 1, x + 2])


@seeded
@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 3))
def test_a_convolution_equals_its_definition_and_the_formula(groups, stride, gap, padding, taps):
    x, w = floats(2, 2 * groups, 9), floats(3 * groups, 2, taps)
    with Trace() as trace:
        inputs = [placeholder(FLOAT32, x.shape), placeholder(FLOAT32, w.shape)]
        y = functions.conv(*inputs, strides=[stride], dilations=[gap], before=[padding], after=[0], groups=groups)
        graph = trace.finish(inputs, [y, composites.define(y.primitive, inputs)])
    padded, expected = np.pad(x, [(0, 0), (0, 0), (padding, 0)]), np.zeros(y.shape)
    for image, output, at, channel, tap in np.ndindex(*y.shape, 2, taps):
        pixel = padded[image, output // 3 * 2 + channel, at * stride + tap * gap]
        expected[image, output, at] += pixel * w[output, channel, tap]
    for result in evaluate(graph, [x, w]):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_attention_equals_its_formula_also_on_a_masked_row():
    arrays = [floats(2, 4, 3, 4), floats(2, 2, 5, 4), floats(2, 2, 5, 6), floats(1, 1, 3, 5)]
    arrays[3][..., 1, :] = -np.inf

    def both(q, k, v, bias):
        keys, values = (shaping.remap_axis(x, 1, 4, lambda head: head // 2) for x in (k, v))
        weights = functions.softmax(functions.matmul(q, shaping.swap_last_axes(keys)) * 0.5 + bias, [3])
        spelt = functions.matmul(functions.where(functions.is_nan(weights), 0, weights), values)
        return [emit(Attention(0.5, True, (ScoreMod("add"),)), q, k, v, bias), spelt]

    fused, spelt = evaluate(traced(both, *arrays), arrays)
    np.testing.assert_allclose(fused, spelt, atol=1e-6)
    assert not fused[:, :, 1].any()


@pytest.mark.parametrize("mods", [(), (ScoreMod("where", 1),), (ScoreMod("lt"),), (ScoreMod("and"),)])
def test_the_verifier_refuses_an_attention_whose_terms_do_not_fit(mods):
    with pytest.raises(InvalidGraphError):
        verify(traced(lambda x: [emit(Attention(1.0, False, mods), x, x, x, x)], floats(1, 1, 2, 2)))


def test_the_verifier_refuses_nodes_out_of_order():
    graph = traced(lambda x: [functions.exp(x) * 2], floats(2))
    with pytest.raises(InvalidGraphError, match="not defined before it"):
        verify(Graph(graph.inputs, graph.nodes[::-1], graph.outputs))
