"""Beside other CUDA code: its captures, its graphs and its GPUs. The stand-in driver has the real one's rules."""

import ctypes
import gc
from contextlib import contextmanager

import numpy as np
import pytest

import stoker
from stoker.runtime import DeviceError, Settings, cuda, load
from tests.support import plan_models as models
from tests.support.c_runtime import CFailure, CMachine
from tests.support.emulated_gpu import emulate_gpu
from tests.support.onnx_models import floats, parse
from tests.support.plans import Machine, engine_file, pretend_cuda, traced


class Neighbour:
    """Another library in the process, which captures in the strictest mode, as PyTorch does."""

    def __init__(self, fake):
        self.driver = fake.driver
        self.stream = self.handle("cuStreamCreate", 1)

    def call(self, name, *arguments):
        self.driver.call("cuCtxPushCurrent_v2", 0xC0)
        self.driver.call(name, *arguments)
        self.driver.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_int64()))

    def handle(self, name, *arguments):
        self.call(name, ctypes.byref(made := ctypes.c_int64()), *arguments)
        return made.value

    @contextmanager
    def capturing(self):
        self.call("cuStreamBeginCapture_v2", self.stream, 0)
        yield self.stream
        self.call("cuStreamEndCapture", self.stream, ctypes.byref(graph := ctypes.c_int64()))
        self.executable = self.handle("cuGraphInstantiate_v2", graph.value, 0, 0, 0)
        self.call("cuGraphDestroy", graph.value)

    def replay(self):
        self.call("cuGraphLaunch", self.executable, self.stream)


def blocks(fake, kind="memory"):
    return {address for address, (its_kind, _) in fake.live.items() if its_kind == kind}


def bind(context, rows):
    x, y = floats(rows, 8), np.zeros((rows, 8), np.float32)
    context.set_shape("x", x.shape)
    context.set_address("x", x.ctypes.data)
    context.set_address("y0", y.ctypes.data)
    return x, y


@pytest.mark.parametrize("runtime", [Machine, CMachine])
def test_graphs_are_made_without_capturing(runtime):
    machine, x = runtime("cuda"), floats(4, 8)
    engine = machine.engine(models.layers(4))
    for _ in range(3):
        np.testing.assert_allclose(engine.run({"x": x})["y0"], models.layers_expected(x), atol=1e-5)
    assert machine.fake.calls["cuGraphLaunch"] == 2 and not machine.fake.calls["cuStreamBeginCapture_v2"]


@pytest.mark.parametrize("runtime", [Machine, CMachine])
def test_an_engines_whole_life_fits_inside_a_capture(runtime):
    machine = runtime("cuda")
    with Neighbour(machine.fake).capturing():
        engine = machine.engine(models.layers())
        for x in (floats(2, 8), floats(64, 8), floats(64, 8)):
            np.testing.assert_allclose(engine.run({"x": x})["y0"], models.layers_expected(x), atol=1e-5)
        del engine
        gc.collect()
    assert not blocks(machine.fake) and not blocks(machine.fake, "module")


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("version", [10020, 13000])
def test_a_captured_graph_outlives_a_larger_shape(version, is_warm):
    fake = pretend_cuda(version=version)
    context = load(engine_file(models.layers(), "cuda"), Settings(driver=fake.driver), warm_up=False).create_context()
    neighbour, (x, y) = Neighbour(fake), bind(context, 4)
    if is_warm:
        context.enqueue()
    with neighbour.capturing() as stream:
        context.enqueue(stream)
    used = blocks(fake)
    for rows in (64, 256, 1024):
        _larger = bind(context, rows)
        context.enqueue()
    assert used < blocks(fake) and len(blocks(fake)) == len(used) + 1
    y[...] = 0
    neighbour.replay()
    np.testing.assert_allclose(y, models.layers_expected(x), atol=1e-5)


def test_a_captured_graph_outlives_a_larger_shape_in_c():
    machine = CMachine("cuda")
    engine, neighbour = machine.engine(models.layers()), Neighbour(machine.fake)
    engine.run({"x": floats(4, 8)})
    with neighbour.capturing() as stream:
        engine.call("enqueue", engine.context, stream)
    used = blocks(machine.fake)
    engine.run({"x": floats(256, 8)})
    assert used < blocks(machine.fake)


def test_what_a_graph_uses_is_freed_only_after_it():
    machine = Machine("cuda")
    context, neighbour = machine.engine(models.layers()).create_context(), Neighbour(machine.fake)
    x, y = bind(context, 4)
    with neighbour.capturing() as stream:
        context.enqueue(stream)
    used = blocks(machine.fake) | blocks(machine.fake, "module")
    del context
    gc.collect()
    assert used <= machine.fake.live.keys()
    neighbour.replay()
    np.testing.assert_allclose(y, models.layers_expected(x), atol=1e-5)
    neighbour.call("cuGraphExecDestroy", neighbour.executable)
    machine.engine(models.layers())
    assert used.isdisjoint(machine.fake.live)


def test_weights_survive_a_driver_that_uploads_late():
    machine, pending = Machine("cuda"), []

    def upload_late(name):
        while pending and name == "cuStreamSynchronize":
            pending.pop(0)()

    machine.fake.fail, machine.fake.submit = upload_late, lambda stream, work: pending.append(work)
    first, second, x = floats(8, seed=1), floats(8, seed=2), floats(8)
    engine = machine.engine(traced(lambda x: x * first + second, x=("float32", 8)))
    np.testing.assert_allclose(engine.run({"x": x})["y0"], x * first + second, atol=1e-6)


@pytest.mark.parametrize("count", [1 << 17, (1 << 17) + 1, (5 << 19) + 3])
def test_large_arrays_pass_through_pinned_memory_and_results_stay_as_they_are(count):
    machine = Machine("cuda")
    engine = machine.engine(traced(lambda x: [x + 1, -x], x=("int32", "n")), threads=2)
    x, kept = np.arange(count, dtype=np.int32), []
    for step in range(5):
        results = engine.run({"x": x + step})
        np.testing.assert_array_equal(results["y1"], -x - step)
        kept.append(results["y0"][1:])  # A view alone keeps its memory from being used again.
    assert all(np.array_equal(view, x[1:] + step + 1) for step, view in enumerate(kept))
    assert max(len(machine.fake.live[address][1]) for address in blocks(machine.fake, "pinned")) > 1 << 20


def test_a_dropped_result_gives_its_memory_to_the_next():
    engine, x = Machine("cuda").engine(traced(lambda x: x + 1, x=("int32", "n"))), np.zeros(1 << 18, np.int32)
    address, _other = engine.run({"x": x})["y0"].ctypes.data, np.ones_like(x)
    assert engine.run({"x": x})["y0"].ctypes.data == address


def test_a_gpu_is_chosen_by_its_number(monkeypatch):
    pytest.importorskip("triton")
    fake, x = emulate_gpu(monkeypatch), floats(4)
    fake.devices = 2
    engine = stoker.build(parse("(float[4] x) => (y) { y = Neg(x) }"), device="cuda:1", optimization_level=0)
    with cuda.Gpu():  # The first GPU is current.
        for each in (engine, stoker.load(engine.serialize(), device="cuda:1")):
            np.testing.assert_array_equal(each.run({"x": x})["y"], -x)
    assert fake.used_devices == {1} and engine.device == "cuda"
    with pytest.raises(DeviceError, match="no GPU cuda:2: this process sees 2, cuda:0 to cuda:1"):
        stoker.load(engine.serialize(), device="cuda:2")


def test_a_gpu_is_chosen_by_its_number_in_c():
    machine, file = CMachine("cuda"), engine_file(models.layers(), "cuda")
    machine.fake.devices = 2
    machine.load(file, ordinal=1).run({"x": floats(4, 8)})
    assert machine.fake.used_devices == {1}
    with pytest.raises(CFailure, match="no GPU cuda:2"):
        machine.load(file, ordinal=2)
