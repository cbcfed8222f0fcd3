"""What a GPU plan asks of the driver."""

import ctypes
import dataclasses

import numpy as np
import pytest

from stoker.loops.kernels import TensorMap
from stoker.plan.gpu_queue import GRAPHS
from stoker.plan.writer import write_engine
from stoker.runtime import Settings, load
from tests.support import plan_models as models
from tests.support.fake_cuda import FakeCuda
from tests.support.plans import Machine, engine_file, plain_build, pretend_cuda, traced


@pytest.fixture
def machine():
    return Machine("cuda")


def bound(engine, rows):
    context, x, y = engine.create_context(), np.ones((rows, 8), np.float32), np.zeros((rows, 8), np.float32)
    context.set_shape("x", x.shape)
    context.set_address("x", x.ctypes.data)
    context.set_address("y0", y.ctypes.data)
    return context, x, y


def test_a_repeated_run_is_one_graph_launch_on_any_stream(machine):
    context, x, y = bound(machine.engine(models.layers(4)), 4)
    context.enqueue()
    context.enqueue()
    machine.fake.calls.clear()
    x[...] = 0.25
    context.enqueue(0)
    assert set(machine.fake.calls) == {
        "cuCtxPushCurrent_v2",
        "cuThreadExchangeStreamCaptureMode",
        "cuStreamIsCapturing",
        "cuGraphLaunch",
        "cuCtxPopCurrent_v2",
    }
    np.testing.assert_allclose(y, models.layers_expected(x), atol=1e-5)


def test_a_new_address_is_not_served_from_an_old_graph(machine):
    context, x, y = bound(machine.engine(models.layers(4)), 4)
    for _ in range(3):
        context.enqueue()
    other = np.zeros_like(y)
    context.set_address("y0", other.ctypes.data)
    context.enqueue()
    np.testing.assert_allclose(other, models.layers_expected(x), atol=1e-5)


def test_new_shapes_at_the_same_addresses_are_not_served_from_an_old_graph(machine):
    context, x, y = bound(machine.engine(models.layers()), 4)
    for rows in (2, 2, 2, 2, 4):
        context.set_shape("x", (rows, 8))
        context.enqueue()
    np.testing.assert_allclose(y, models.layers_expected(x), atol=1e-5)


def test_a_run_joins_the_callers_capture(machine):
    context, x, y = bound(machine.engine(models.layers(4)), 4)
    for _ in range(3):
        context.enqueue()
    y[...] = 0
    with context.program.gpu as gpu:
        stream, graph = gpu.create_stream(), ctypes.c_int64()
        gpu.driver.call("cuStreamBeginCapture_v2", stream, 0)
        context.enqueue(stream)
        gpu.driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        assert not y.any()
        gpu.driver.call("cuGraphLaunch", gpu.driver.handle("cuGraphInstantiate_v2", graph.value, 0, 0, 0), stream)
    np.testing.assert_allclose(y, models.layers_expected(x), atol=1e-5)


def test_graphs_are_bounded_and_released(machine):
    engine = machine.engine(models.layers())
    for rows in range(3 * GRAPHS, 0, -1):
        for _ in range(2):
            engine.run({"x": np.ones((rows, 8), np.float32)})
    assert [kind for kind, _ in machine.fake.live.values()].count("executable") == GRAPHS
    del engine
    assert not machine.fake.live


@pytest.mark.parametrize(("version", "dependent"), [(10000, False), (12020, False), (12030, True)])
def test_dependent_launch_needs_a_recent_driver(version, dependent):
    fake = pretend_cuda(version=version)
    engine = load(engine_file(models.positives(), "cuda"), Settings(driver=fake.driver))
    assert engine.run({"x": [1.0, -1.0]})["y0"].tolist() == [1]
    assert bool(fake.calls["cuLaunchKernelEx"]) == dependent


@pytest.mark.parametrize(("version", "has_pdl"), [(12020, False), (12030, True)])
def test_a_graph_has_pdl_edges_into_the_kernels_that_ask(version, has_pdl):
    fake, asked = pretend_cuda(version=version), []
    run_kernel, fake.run_kernel = fake.run_kernel, lambda launch: (asked.append(launch.dependent), run_kernel(launch))
    engine = load(engine_file(models.layers(4), "cuda"), Settings(driver=fake.driver), warm_up=False)
    for _ in range(2):
        engine.run({"x": np.ones((4, 8), np.float32)})
    (graph,) = (contents for kind, contents in fake.live.values() if kind == "executable")
    assert graph.pdl_edges == {(node - 1, node) for node in range(1, len(graph.nodes)) if asked[node]}
    assert bool(graph.pdl_edges) == has_pdl


@pytest.mark.parametrize(("is_for_blackwell", "rows", "bit_85"), [(False, 5, 1), (True, 1024, 0), (True, 1025, 1)])
def test_tensor_maps_are_encoded_innermost_first(is_for_blackwell, rows, bit_85):
    model = traced(lambda x: x + 1, x=("float16", "n", 64))
    build = plain_build(model, "cuda")
    (layer,), (x,) = build.program.steps, build.program.inputs
    (choice,) = layer.choices
    described = TensorMap(x, 8, (x.shape[0], 56), (64, 1), (16, 32), 64, False, is_for_blackwell)
    launch = dataclasses.replace(choice.launches[0], arguments=(7, described))
    steps = (dataclasses.replace(layer, choices=(dataclasses.replace(choice, launches=(launch,)),)),)
    build = dataclasses.replace(build, program=dataclasses.replace(build.program, steps=steps))
    seen = []
    fake = FakeCuda(lambda launch: seen.append((launch.parameter(0), *launch.parameter_words(1, 2))))
    context = load(write_engine(model, [build], {}), Settings(driver=fake.driver), warm_up=False).create_context()
    context.set_shape("x", (rows, 64))
    context.set_address("x", 4096)
    context.set_address("y0", 1 << 20)
    context.enqueue()
    ((first, handle, flags),) = seen
    assert (first, dataclasses.astuple(fake.tensor_maps[handle])) == (7, (1, 4096 + 16, [56, rows], [128], [32, 16], 2))
    assert ~flags == (1 - bit_85) << 21
