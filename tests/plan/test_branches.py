"""Independent layers are branches of a CUDA graph. The fake driver runs the latest branch first."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import functions, shaping
from stoker.plan.branches import REACH
from stoker.runtime import Settings, load
from tests.support.gpu_contexts import Bound
from tests.support.onnx_models import floats
from tests.support.plans import Machine, engine_file, pretend_cuda, traced


def summed(x):
    """A layer that no other absorbs."""
    return functions.prefix_scan("add", x, 1)


def forked(x):
    start = summed(x)
    return summed(summed(start)) - functions.prefix_scan("max", functions.prefix_scan("min", start, 1), 1)


def forked_expected(x):
    start = x.cumsum(1)
    return start.cumsum(1).cumsum(1) - np.maximum.accumulate(np.minimum.accumulate(start, 1), 1)


def graphs(fake):
    return [contents for kind, contents in fake.live.values() if kind == "executable"]


def replayed(engine, x):
    return [engine.run({"x": x})["y0"] for _ in range(3)][-1]


@pytest.mark.parametrize(("rows", "depth"), [(4, 4), (1024, 6)])
def test_only_layers_that_leave_room_run_side_by_side(rows, depth):
    machine, x = Machine("cuda"), floats(rows, 8)
    engine = machine.engine(traced(forked, x=("float32", rows, 8)))
    np.testing.assert_allclose(replayed(engine, x), forked_expected(x), atol=1e-3)
    assert [(len(graph.nodes), graph.depth) for graph in graphs(machine.fake)] == [(6, depth)]


def test_an_old_driver_gives_the_callers_graph_a_chain():
    fake, x = pretend_cuda(version=11020), floats(4, 8)
    del fake.library.cuStreamUpdateCaptureDependencies
    file = engine_file(traced(forked, x=("float32", 4, 8)), "cuda")
    bound = Bound(load(file, Settings(driver=type(fake.driver)(fake.library)), warm_up=False))
    bound.write({"x": x})
    bound.captured()()
    np.testing.assert_allclose(bound.read()["y0"], forked_expected(x), atol=1e-3)
    assert [graph.depth for graph in graphs(fake)] == [6]


def test_the_callers_graph_gets_the_branches():
    machine, x = Machine("cuda"), floats(4, 8)
    bound = Bound(machine.engine(traced(forked, x=("float32", 4, 8))))
    bound.run({"x": x + 1})
    replay = bound.captured()
    bound.write({"x": x})
    replay()
    np.testing.assert_allclose(bound.read()["y0"], forked_expected(x), atol=1e-3)
    assert [graph.depth for graph in graphs(machine.fake)] == [4]


def test_a_branch_with_no_elements_leaves_the_others_in_order():
    def function(x):
        start = summed(x)
        return summed(shaping.concat([summed(shaping.narrow(start, 0, 1, x.shape[0] - 1)), summed(-start)], 0))

    engine = Machine("cuda").engine(traced(function, x=("float32", "n", 8)))
    for x in (floats(3, 8), floats(1, 8)):
        start = x.cumsum(1)
        np.testing.assert_allclose(replayed(engine, x), np.vstack([start[1:], -start]).cumsum(1).cumsum(1), atol=1e-3)


def test_memory_does_not_grow_with_the_number_of_branches():
    def function(x):
        total = summed(x)
        for number in range(3 * REACH):
            total = summed(total * 0.1 + summed(x + number))
        return total

    engine, x = Machine("cuda").engine(traced(function, x=("float32", 32, 8))), floats(32, 8)
    assert engine.create_context().working_bytes() <= (REACH + 4) * x.nbytes
    np.testing.assert_array_equal(engine.run({"x": x})["y0"], replayed(engine, x))


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 6), st.booleans()), min_size=6, max_size=30))
def test_any_wiring_gives_the_results_of_numpy(wiring):
    def network(x, scan, join):
        values, unused = [x], set()
        for far, near, joins in wiring:
            first, second = (max(len(values) - distance, 0) for distance in (far, near))
            a, b = values[first], values[second]
            unused = unused - {first, second} | {len(values)}
            values.append(scan(join(scan(a), scan(b + 1)) if joins else a - b * 2))
        return sum(values[number] for number in sorted(unused))

    def join(a, b):
        return shaping.narrow(summed(shaping.concat([a, b, a, a, b], 1)), 1, 2, 4)

    x = np.random.default_rng(0).integers(-9, 9, (3, 4))
    engine = Machine("cuda").engine(traced(lambda x: network(x, summed, join), x=("int64", 3, 4)))
    expected = network(x, lambda a: a.cumsum(1), lambda a, b: np.hstack([a, b]).cumsum(1)[:, 2:6])
    for _ in range(2):
        engine.run({"x": x + 1})
    np.testing.assert_array_equal(engine.run({"x": x})["y0"], expected)
