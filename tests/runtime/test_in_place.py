"""Results that take over an operand's memory: an input's, a dead value's, or a Loop's state's."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import stoker.tensorrt as trt
from stoker.ir import control, functions, shaping
from stoker.ir.evaluate import evaluate
from stoker.runtime import InputError, RunError
from tests.support.c_runtime import CFailure, CMachine
from tests.support.networks import Buffer, RecordingLogger
from tests.support.onnx_models import floats, parse
from tests.support.plans import Machine, traced

CACHE = """(float[2,3,16,4] past, float[2,3,1,4] new, int64[2] at) => (present, y) {
    before = ReduceSum<keepdims = 0>(past)  present = TensorScatter(past, new, at)
    after = ReduceMax<keepdims = 0>(present)  y = Add(before, after) }"""


def written(x, rows, at):
    return functions.scatter(x, rows, shaping.unsqueeze(at, 1), shaping.iota((1, x.shape[1]), 1))


def summed(x):
    """A value that is stored."""
    return functions.prefix_scan("add", x, 1)


def cache_model():
    return traced(written, past=("float32", "n", 4), new=("float32", 1, 4), at=("int64", 1))


def growing_model():
    shapes = {"past": ("float32", "b", "n", 4), "new": ("float32", "b", 1, 4)}
    return traced(lambda past, new: shaping.concat([past, new], 1), **shapes)


def bound(engine, **arrays):
    """The stand-in GPU's memory is the host's."""
    context = engine.create_context()
    for name, array in arrays.items():
        if name != "y0":
            context.set_shape(name, array.shape)
        context.set_address(name, array.ctypes.data)
    return context


def test_a_cache_is_updated_where_it_lies(build):
    engine, past = build(parse(CACHE, 24)), floats(2, 3, 16, 4)
    assert engine.in_place == {"present": "past"}
    for step in range(3):
        expected, feed = past.copy(), {"past": past, "new": floats(2, 3, 1, 4, seed=step), "at": np.array([step, 9])}
        expected[[0, 1], :, feed["at"]] = feed["new"][:, :, 0]
        y = past.sum() + expected.max()
        for results in (engine.run(feed), engine.run(feed, {"present": past})):
            np.testing.assert_array_equal(results["present"], expected)
            assert results["y"] == pytest.approx(y, abs=1e-3)
        assert results["present"] is past


def test_tensorrts_api_takes_one_address_for_both(build):
    plan, logger = build(parse(CACHE, 24)).serialize(), RecordingLogger()
    context, past = trt.Runtime(logger).deserialize_cuda_engine(plan).create_execution_context(), floats(2, 3, 16, 4)
    buffers = {"past": Buffer(past), "new": Buffer(np.ones(24, np.float32)), "at": Buffer([2, 5])}
    buffers |= {"present": buffers["past"], "y": buffers["new"]}
    for name, buffer in buffers.items():
        context.set_tensor_address(name, buffer)
    assert not context.execute_async_v3(0) and "'y' shares memory" in logger.text
    np.testing.assert_array_equal(buffers["past"].read(), past)
    context.set_tensor_address("y", _y := Buffer(np.float32(0)))
    assert context.execute_async_v3(0)
    past[[0, 1], :, [2, 5]] = 1
    np.testing.assert_array_equal(buffers["past"].read(), past)


@pytest.mark.parametrize("make", [cache_model, growing_model])
def test_only_what_is_new_is_written(make):
    machine, memory, new = Machine("cuda"), floats(9, 4), np.ones((1, 4), np.float32)
    arrays = {"past": memory, "new": new, "at": np.array([8])}
    arrays = arrays if make is cache_model else {"past": memory[None, :8], "new": new[None]}
    engine, launched, run_kernel = machine.engine(make()), [], machine.fake.run_kernel
    machine.fake.run_kernel = lambda launch: (launched.append(launch.name), run_kernel(launch))
    expected, apart = np.vstack([memory[:8], new]), np.zeros_like(memory)
    for target, count in ((apart, 2), (memory, 1)):
        context = bound(engine, **arrays, y0=target)
        for _ in range(3):
            launched.clear()
            context.enqueue()
            assert len(launched) == count
        np.testing.assert_array_equal(target, expected)


def test_any_other_overlap_is_refused_and_harms_nothing(machine):
    memory = floats(2, 9, 4)
    kept, flat = memory.copy(), memory.reshape(-1, 4)
    row = {"new": np.ones((1, 4), np.float32), "at": np.array([0])}

    def reads_afterwards(past, new, at):
        return summed(written(past, new, at)) + past * 2

    late = traced(reads_afterwards, past=("float32", "n", 4), new=("float32", 1, 4), at=("int64", 1))
    for model, feed, output in (
        (cache_model(), {"past": flat[:9], **row}, flat[1:10]),
        (cache_model(), {"past": flat[:9], **row, "new": flat[8:9]}, flat[:9]),
        (late, {"past": flat, **row}, flat),
        (growing_model(), {"past": flat[:16].reshape(2, 8, 4), "new": np.ones((2, 1, 4), np.float32)}, memory),
    ):
        engine = machine.engine(model)
        with pytest.raises(InputError, match="'y0' shares memory"):
            bound(engine, **feed, y0=output).enqueue()
        if machine.device == "cpu" or engine.in_place != {"y0": "past"} or output is not memory:
            with pytest.raises(InputError, match="'y0' shares memory"):
                engine.run(feed, {"y0": output})
        np.testing.assert_array_equal(memory, kept)


def test_a_refused_run_keeps_the_cache_and_a_failed_one_poisons_it(machine):
    engine, past = machine.engine(cache_model()), np.ones((9, 4), np.float32)
    with pytest.raises(InputError):
        engine.run({"past": past, "new": np.ones((1, 5), np.float32), "at": [0]}, {"y0": past})
    assert (past == 1).all()
    with pytest.raises(RunError, match="out of range"):
        engine.run({"past": past, "new": np.ones((1, 4), np.float32), "at": [9]}, {"y0": past})
    assert np.isnan(past).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_c_runtime_has_the_same_rules(device):
    engine, memory = CMachine(device).engine(cache_model()), floats(10, 4)
    expected, feed = memory.copy(), {"past": memory[:9].copy(), "new": np.ones((1, 4)), "at": [3]}
    engine.call("set_address", engine.context, 0, memory.ctypes.data, memory.nbytes)
    engine.call("set_address", engine.context, 3, memory[1:].ctypes.data, memory[1:].nbytes)
    with pytest.raises(CFailure, match="may only start where input 'past' does"):
        engine.run(feed)
    np.testing.assert_array_equal(memory, expected)
    engine.call("set_address", engine.context, 3, memory.ctypes.data, memory.nbytes)
    engine.run(feed)
    expected[3] = 1
    np.testing.assert_array_equal(memory, expected)


def test_scatters_inside_a_graph_share_one_buffer():
    def network(x, at):
        y = functions.apply("tanh", summed(x))
        for step in range(5):
            y = written(y, shaping.take(y, at - 1, 0) + step, at + step)
        return functions.reduce("add", y, [0])

    model, feed = traced(network, x=("float32", 4096, 4), at=("int64", 1)), {"x": floats(4096, 4), "at": np.array([7])}
    engine = Machine("cpu").engine(model)
    np.testing.assert_allclose(engine.run(feed)["y0"], evaluate(model.graph, list(feed.values()))[0], rtol=1e-3)
    assert sum(layer["kernels"] for layer in engine.layers) <= 3 + 2 * 5


@pytest.mark.parametrize("kind", ["scatter", "concat", "whole"])
def test_a_loops_state_is_not_copied_in_each_round(kind):
    def body(iteration, carried):
        (state,), at = carried, shaping.from_sizes([iteration])
        row = shaping.take(state, at, 0) + 1
        changes = {"scatter": written(state, row, at + 1), "concat": shaping.concat([state, row], 0)}
        return control.Round([changes.get(kind, shaping.flip(state, 0) + 1)])

    model = traced(lambda x: control.loop(body, [x], limit=60), x=("float32", 64, 4))
    machine, x = Machine("cuda"), floats(64, 4)
    engine = machine.engine(model)
    np.testing.assert_array_equal(engine.run({"x": x})["y0"], evaluate(model.graph, [x])[0])
    assert machine.fake.calls["cuMemcpyDtoDAsync_v2"] <= 2 and not machine.fake.calls["cuGraphAddMemcpyNode"]
    in_body = [layer for layer in engine.layers[1:-1] if layer["kernels"]]
    assert sum(layer["kernels"] for layer in in_body) == {"scatter": 2, "concat": 2, "whole": 1}[kind]


OPERATIONS = {
    "set": lambda a, b, at: written(a, shaping.take(b, at, 0), (at + 1) & 3),
    "set from itself": lambda a, b, at: written(a, shaping.flip(shaping.take(a, at, 0), 1), at),
    "add": lambda a, b, at: functions.scatter(a, b, b & 3, shaping.iota((1, 4), 1), op="add"),
    "inlined": lambda a, b, at: a + 1,
    "view": lambda a, b, at: shaping.flip(a, 0),
    "stored": lambda a, b, at: summed(a - b) & 15,
    "joined": lambda a, b, at: shaping.narrow(summed(shaping.concat([a, b, a, b, a], 1)), 1, 3, 4) & 31,
}
WIRING = st.lists(
    st.tuples(st.sampled_from([*OPERATIONS, "set", "add"]), *[st.integers(1, 3)] * 2), min_size=2, max_size=7
)


@settings(derandomize=True, deadline=None, max_examples=20, phases=[Phase.generate])
@given(WIRING, st.tuples(*[st.integers(1, 4)] * 2), st.booleans(), st.sampled_from(["cpu", "cuda"]))
def test_any_wiring_gives_the_results_of_numpy(wiring, ends, is_looped, device):
    def wired(values, at):
        for name, first, second in wiring:
            values = [*values, OPERATIONS[name](values[-first], values[-second], at)]
        return [values[-end] for end in ends]

    def body(iteration, carried):
        results = wired([carried[1], *carried], shaping.from_sizes([iteration]))
        return control.Round(results, [functions.reduce("add", carried[0], [0])])

    def network(x, y, at):
        return control.loop(body, [x, y], limit=3) if is_looped else wired([x, y, x], at)

    model = traced(network, x=("int64", 4, 4), y=("int64", 4, 4), at=("int64", 1))
    x, y = np.random.default_rng(0).integers(0, 99, (2, 4, 4))
    engine, feed = Machine(device).engine(model), {"x": x, "y": y, "at": np.array([2])}
    expected = evaluate(model.graph, list(feed.values()))
    for _ in range(3):
        np.testing.assert_equal(list(engine.run(feed).values()), expected)
    context, results = bound(engine, **feed), [np.empty_like(each) for each in expected]
    for number, (name, _, _) in enumerate(engine.outputs):
        results[number] = feed.get(engine.in_place.get(name), results[number])
        context.set_address(name, results[number].ctypes.data)
    context.enqueue()
    np.testing.assert_equal(results, expected)
