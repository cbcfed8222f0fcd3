"""Engines and contexts: both APIs, profiles, shape inputs, allocators, and how runs fail."""

import json
import threading

import numpy as np
import pytest

import stoker
import stoker.tensorrt as trt
from tests.support.networks import Allocator, Bench, Buffer, RecordingLogger, classifier, infer, random, run_model
from tests.support.onnx_models import parse

DOUBLE = "(float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"
LOOKUP = "(int64[3] at) => (float[3] y, int32[3] z) { y = Gather(table, at) z = Cast <to = 6> (y) }"
SELECT = "(float[n] x) => (float[?] y) { keep = Greater(x, zero) y = Compress(x, keep) }"


def engine_for(text, *profiles, **arrays):
    bench = Bench().parse(parse(text, **arrays))
    for ranges in profiles:
        bench.add_profile(**ranges)
    return bench.engine(), bench.logger


def rows(least, usual, most):
    return {"x": [(least, 2), (usual, 2), (most, 2)]}


def test_an_engine_describes_itself_by_name_and_by_index():
    engine, logger = engine_for(DOUBLE, rows(1, 2, 4), rows(5, 8, 8))
    assert (list(engine), len(engine), engine["y"], engine.max_batch_size) == (["x", "y"], 2, 1, 1)
    assert [engine.get_binding_name(i) for i in range(engine.num_bindings + 1)] == [
        *("x", "y", "x [profile 1]", "y [profile 1]", None)
    ]
    assert engine.get_tensor_shape("y") == engine.get_binding_shape(3) == (-1, 2)
    assert engine.binding_is_input(2) and not engine.binding_is_input("y")
    assert engine.get_tensor_profile_shape("x", 1) == engine.get_profile_shape(1, 0) == [(5, 2), (8, 2), (8, 2)]
    assert engine.get_tensor_profile_shape("y", 0) == [(1, 2), (2, 2), (4, 2)]
    assert engine.get_tensor_format_desc("x") == "Row major linear FP32 format"
    assert not logger.text
    assert (engine.get_tensor_mode("z"), engine.get_binding_index("z")) == (trt.TensorIOMode.NONE, -1)
    with pytest.raises(ValueError, match="len"):
        len(engine.get_tensor_shape("z"))
    assert "no tensor named 'z'" in logger.text


@pytest.mark.usefixtures("on_each_device")
def test_the_two_apis_share_one_state_and_take_any_aligned_address():
    engine, _ = engine_for(DOUBLE, rows(1, 2, 4), rows(5, 8, 8))
    context, x = engine.create_execution_context(), random(6, 2)
    assert (context.infer_shapes(), context.all_binding_shapes_specified) == (["x"], False)
    assert not context.set_input_shape("x", x.shape)
    assert context.set_optimization_profile_async(1, 0)
    assert context.set_binding_shape(2, x.shape)
    assert (context.get_tensor_shape("y"), context.get_max_output_size("y")) == (x.shape, 48)
    given, result = Buffer(x, offset=4), Buffer(x * 0, offset=12)
    assert context.execute_v2([0, 0, given, result])
    np.testing.assert_array_equal(result.read(), 2 * x)
    given.write(-x)
    assert context.get_tensor_address("x") == int(given)
    assert context.execute_async_v3(0)
    np.testing.assert_array_equal(result.read(), -2 * x)
    with pytest.raises(RuntimeError, match="no optimization profile 2"):
        context.active_optimization_profile = 2


def test_a_dynamic_input_with_no_profile_builds_with_a_warning():
    engine, logger = engine_for(DOUBLE)
    assert "WARNING: The dynamic input 'x'" in logger.text
    np.testing.assert_array_equal(infer(engine.create_execution_context(), {"x": random(77, 2)})[0], 2 * random(77, 2))


@pytest.mark.usefixtures("on_each_device")
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_shape_input_is_read_on_the_host_before_the_run(dtype):
    bench = Bench()
    x, width = bench.input(random(12)), bench.input(np.array([3], dtype))
    shuffle = bench.network.add_shuffle(x)
    shuffle.set_input(1, bench.network.add_concatenation([bench.constant([-1], dtype), width]).get_output(0))
    bench.network.mark_output(shuffle.get_output(0))
    bench.add_profile().set_shape_input("input1", [1], [3], [4])
    engine = bench.engine()
    context, values, name = engine.create_execution_context(), np.array([3], dtype), engine[2]
    assert engine.get_tensor_location("input1") == trt.TensorLocation.HOST
    assert trt.nptype(engine.get_tensor_dtype("input1")) == dtype
    assert engine.get_tensor_profile_values("input1", 0) == engine.get_profile_shape_input(0, 1) == [[1], [3], [4]]
    assert (context.infer_shapes(), context.get_tensor_shape(name)) == (["input1"], (-1, -1))
    context.set_tensor_address("input1", values.ctypes.data)
    assert context.get_tensor_shape(name) == (4, 3)
    values[0] = 2
    np.testing.assert_array_equal(infer(context, {**bench.feeds, "input1": values})[0], random(12).reshape(6, 2))
    assert context.set_shape_input(1, [4])
    assert (context.get_binding_shape(2), context.get_shape(1)) == ((3, 4), [4])
    assert infer(context, {**bench.feeds, "input1": np.array([6], dtype)}) is None
    assert "allows [1] to [4]" in bench.logger.text


@pytest.mark.usefixtures("on_each_device")
def test_an_output_whose_size_the_data_decides():
    engine, logger = engine_for(SELECT, {"x": [(1,), (4,), (9,)]}, zero=np.float32(0))
    context = engine.create_execution_context()
    for x in (random(9), -np.abs(random(3)), random(5)):
        np.testing.assert_array_equal(infer(context, {"x": x})[0], x[x > 0])
    context.set_output_allocator("y", trt.IOutputAllocator())
    given = Buffer(x)
    context.set_tensor_address("x", given)
    assert not context.execute_async_v3(0)
    assert "allocator gave no memory for 'y'" in logger.text
    context.set_output_allocator("y", None)
    result = Buffer(np.zeros(context.get_max_output_size("y") // 4, np.float32))
    assert context.execute_v2([given, result])
    assert result.read().size == 9
    np.testing.assert_array_equal(result.read()[: context.get_tensor_shape("y")[0]], x[x > 0])
    assert not context.execute_v2([0, result])
    assert np.isnan(result.read()[: (x > 0).sum()]).all()


def test_an_output_whose_rank_varies():
    branch = "{} = graph () => ({}) {{ {} }}"
    then = branch.format("then_branch", "float[2] a", "a = Neg(x)")
    otherwise = branch.format("else_branch", "float b", "b = ReduceSum <keepdims = 0> (x)")
    engine, _ = engine_for(f"(bool c, float[2] x) => (float[?] y) {{ y = If <{then}, {otherwise}> (c) }}")
    context, x = engine.create_execution_context(), random(2)
    assert list(engine) == ["c", "x", "y"]
    for condition, expected in ((True, -x), (False, x.sum())):
        np.testing.assert_array_equal(infer(context, {"c": np.array(condition), "x": x})[0], expected, strict=True)


@pytest.mark.usefixtures("on_each_device")
def test_a_failed_run_returns_false_logs_and_poisons_the_outputs():
    engine, logger = engine_for(LOOKUP, table=np.arange(4, dtype=np.float32))
    context = engine.create_execution_context()
    at, y, z = Buffer([3, 0, 1]), Buffer(np.zeros(3, np.float32)), Buffer(np.zeros(3, np.int32))
    for breaks in (lambda: at.write([3, 9, 1]) or [at, y, z], lambda: [int(at) + 1, y, z], lambda: [0, y, z]):
        assert not context.execute_v2(breaks())
        assert np.isnan(y.read()).all() and (z.read() == np.iinfo(np.int32).min).all()
        at.write([3, 0, 1])
        assert context.execute_v2([at, y, z])
        assert y.read().tolist() == z.read().tolist() == [3, 0, 1]
    assert logger.text.count("ERROR: IExecutionContext::executeV2") == 3


def test_a_fault_after_an_asynchronous_launch_is_reported_by_the_next_call(cuda):
    engine, logger = engine_for(LOOKUP, table=np.arange(4, dtype=np.float32))
    context = engine.create_execution_context()
    at, y, z = Buffer([3, 9, 1]), Buffer(np.zeros(3, np.float32)), Buffer(np.zeros(3, np.int32))
    context.execute_async_v2([at, y, z], 0)
    assert np.isnan(y.read()).all()
    at.write([3, 0, 1])
    assert not context.execute_async_v3(0)
    assert "an earlier run failed" in logger.text
    assert context.execute_async_v3(0)
    assert y.read().tolist() == [3, 0, 1]


def test_a_refused_or_contradictory_shape_does_not_leave_the_last_frame():
    ranges = {name: [(1,), (2,), (4,)] for name in "ab"}
    engine, logger = engine_for("(float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }", ranges)
    context, x, y = engine.create_execution_context(), Buffer(random(4)), Buffer(random(4))
    for size, is_taken in ((5, False), (3, True)):
        assert context.set_input_shape("a", [4]) and context.set_input_shape("b", [4])
        assert context.execute_v2([x, x, y])
        np.testing.assert_array_equal(y.read(), 2 * random(4))
        assert context.set_input_shape("b", [size]) == is_taken
        assert not context.execute_v2([x, x, y])
        assert np.isnan(y.read()).all()
    assert "outside optimization profile 0" in logger.text
    with pytest.raises(RuntimeError, match="do not suit"):
        context.infer_shapes()


def test_a_second_thread_gets_an_error_and_leaves_the_first_alone():
    engine, logger = engine_for(DOUBLE, rows(3, 3, 3))
    context, x = engine.create_execution_context(), random(3, 2)
    first, second, outcomes = [Buffer(x), Buffer(x)], [Buffer(-x), Buffer(x)], []

    class Intruder(trt.IProfiler):
        def report_layer_time(self, layer_name, ms):
            for bindings in (second, first):
                thread = threading.Thread(target=lambda each=bindings: outcomes.append(context.execute_v2(each)))
                thread.start()
                thread.join()

    context.profiler = Intruder()
    assert context.execute_v2(first)
    assert outcomes == [False, False] and "another thread" in logger.text
    np.testing.assert_array_equal(first[1].read(), 2 * x)
    assert np.isnan(second[1].read()).all()


def test_the_profiler_and_the_inspector_name_the_same_layers(bench):
    class Names(trt.IProfiler):
        def report_layer_time(self, layer_name, ms):
            reported.append(layer_name)

    bench.parse(classifier()).config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    engine, reported = bench.engine(), []
    context, inspector = engine.create_execution_context(), engine.create_engine_inspector()
    context.profiler, context.enqueue_emits_profile, inspector.execution_context = Names(), False, context
    infer(context, {"image": random(2, 3, 8, 9)})
    assert not reported and context.report_to_profiler()
    document = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    assert [layer["Name"] for layer in document["Layers"]] == reported and len(reported) == engine.num_layers
    first = json.loads(inspector.get_layer_information(0, trt.LayerInformationFormat.JSON))
    assert (first["Name"], first["Inputs"][0]["Dimensions"]) == ("conv1 + relu1", [2, 3, 8, 9])
    parameters = [first[key] for key in ("Kernel", "PrePadding", "OutMaps", "HasBias", "Activation", "Weights")]
    assert parameters == [[3, 3], [1, 1], 8, 1, "RELU", {"Type": "Float", "Count": 216}]
    assert "[ONNX Layer: conv1]" in inspector.get_layer_information(0, trt.LayerInformationFormat.ONELINE)


def test_plans_pass_between_the_two_interfaces(bench):
    model, x = parse(DOUBLE), random(3, 2)
    plan = stoker.build(model, optimization_level=0).serialize()

    class Reader(trt.IStreamReader):
        pieces = iter([plan[:100], plan[100:], b""])

        def read(self, size):
            return next(self.pieces)

    for source in (np.frombuffer(plan, np.uint8), Reader()):
        engine = trt.Runtime(bench.logger).deserialize_cuda_engine(source)
        np.testing.assert_array_equal(infer(engine.create_execution_context(), {"x": x}), run_model(model, {"x": x}))
    assert bytes(engine.serialize()) == plan
    np.testing.assert_array_equal(stoker.load(bench.parse(model).plan()).run({"x": x})["y"], 2 * x)


@pytest.mark.parametrize(("data", "reason"), [(b"ftrt" + bytes(200), "made by TensorRT"), (b"", "empty")])
def test_a_foreign_plan_is_refused_with_the_way_forward(data, reason):
    logger = RecordingLogger()
    assert trt.Runtime(logger).deserialize_cuda_engine(data) is None
    assert reason in logger.text and "stoker build" in logger.text


def test_an_exception_in_a_callback_is_printed_and_fails_the_run(capsys):
    class Broken(Allocator):
        def reallocate_output(self, tensor_name, memory, size, alignment):
            raise KeyError(tensor_name)

    context = engine_for(DOUBLE, rows(3, 3, 3))[0].create_execution_context()
    context.set_output_allocator("y", Broken())
    assert not context.execute_v2([Buffer(random(3, 2)), 0])
    assert "[ERROR] Exception caught in reallocate_output" in capsys.readouterr().err


@pytest.mark.usefixtures("cuda")
def test_on_a_gpu_an_allocator_is_asked_for_the_bound_and_then_told_the_shape():
    engine, _ = engine_for(SELECT, {"x": [(1,), (4,), (9,)]}, zero=np.float32(0))
    context, x = engine.create_execution_context(), np.float32([1, -2, 3, -4, -5])
    np.testing.assert_array_equal(infer(context, {"x": x})[0], [1, 3])
    assert x.nbytes <= context.get_output_allocator("y").buffers["y"].read().size <= context.get_max_output_size("y")


def test_output_shapes_that_follow_from_input_shapes_are_known_before_a_run(bench, network):
    x, state = bench.input(random(3, 4, 5), (-1, -1, 5)), bench.input(random(3, 5), (-1, 5))
    loop = network.add_loop()
    steps = network.add_gather(network.add_shape(x).get_output(0), bench.constant(1), 0).get_output(0)
    loop.add_trip_limit(steps, trt.TripLimit.COUNT)
    total, item = loop.add_recurrence(state), loop.add_iterator(x, 1).get_output(0)
    added = network.add_elementwise(total.get_output(0), item, trt.ElementWiseOperation.SUM).get_output(0)
    total.set_input(1, added)
    last = loop.add_loop_output(total.get_output(0), trt.LoopOutput.LAST_VALUE)
    for layer in (last, loop.add_loop_output(added, trt.LoopOutput.CONCATENATE)):
        network.mark_output(layer.get_output(0))
    engine = bench.engine()
    context = engine.create_execution_context()
    for name, array in bench.feeds.items():
        assert context.set_input_shape(name, array.shape)
    assert [context.get_tensor_shape(name) for name in list(engine)[2:]] == [(3, 5), (4, 3, 5)]


def test_a_value_that_the_profile_fixes_is_a_fixed_size(bench, network):
    layer = network.add_shuffle(bench.input(random(2, 12)))
    layer.set_input(1, bench.input(np.int32([2, 3, 4])))
    bench.add_profile().set_shape_input("input1", [2, 1, 1], [2, 3, 4], [2, 12, 12])
    bench.check(layer, random(2, 12).reshape(2, 3, 4))
    assert bench.engine().get_tensor_shape(layer.get_output(0).name) == (2, -1, -1)


def test_a_size_that_goes_to_an_allocator_stays_unknown_to_the_context(bench, network):
    output = network.add_non_zero(bench.input(np.float32([0, 1, 2]))).get_output(0)
    network.mark_output(output)
    context = bench.engine().create_execution_context()
    assert infer(context, bench.feeds)[0].tolist() == [[1, 2]]
    assert context.get_tensor_shape(output.name) == (1, -1)
