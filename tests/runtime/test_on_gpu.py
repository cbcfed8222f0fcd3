"""The runtime with real GPU kernels: on a GPU if there is one, and else in Triton's interpreter."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import stoker
from stoker.runtime.cuda import find_gpu
from stoker.runtime.tensors import RawTensor

TABLE = np.arange(160, dtype=np.float32).reshape(10, 16) / 160
pytestmark = pytest.mark.compiles
needs_gpu = pytest.mark.skipif(find_gpu() is None, reason="needs a GPU")


@pytest.fixture
def engine(cuda):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> lookup (int64[N] ids) => (float[N, 16] rows, int64[N] twice) '
        "{ found = Gather(table, ids) rows = Softmax<axis=0>(found) twice = Add(ids, ids) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return stoker.build(model, device="cuda", optimization_level=0)


def bound(context, gpu):
    context.set_shape("ids", [3])
    tensors = {}
    for name, dtype in (("ids", np.int64), ("rows", np.float32), ("twice", np.int64)):
        tensors[name] = RawTensor(gpu.allocate(256), np.dtype(dtype), context.shape(name), gpu)
        context.set_address(name, tensors[name].address)
    return tensors


def is_right(rows, ids):
    return np.allclose(rows, np.exp(TABLE[ids]) / np.exp(TABLE[ids]).sum(0), atol=1e-5)


@pytest.mark.parametrize("legacy_stream", [False, True])
def test_a_late_fault_poisons_the_outputs_and_the_next_call_reports_it(engine, legacy_stream):
    context = engine.create_context()
    with context.program.gpu as gpu:
        tensors, stream = bound(context, gpu), 0 if legacy_stream else gpu.create_stream()
        for ids in ([1, 2, 3], [4, 5, 6], [7, 8, 9]):
            tensors["ids"].write(np.array(ids), stream)
            context.enqueue(stream)
            assert is_right(tensors["rows"].read(stream), ids)
        tensors["ids"].write(np.array([1, 10, 2]), stream)
        context.enqueue(stream)
        assert np.isnan(tensors["rows"].read(stream)).all() and (tensors["twice"].read(stream) == -(2**63)).all()
        tensors["ids"].write(np.array([0, 1, 2]), stream)
        with pytest.raises(stoker.RunError, match="earlier run"):
            context.enqueue(stream)
        context.enqueue(stream)
        assert is_right(tensors["rows"].read(stream), [0, 1, 2])


def test_a_run_is_captured_in_the_callers_graph(engine):
    context, graph = engine.create_context(), ctypes.c_int64()
    with context.program.gpu as gpu:
        tensors, stream, driver = bound(context, gpu), gpu.create_stream(), gpu.driver
        tensors["ids"].write(np.array([0, 0, 0]), stream)
        context.enqueue(stream)
        driver.call("cuStreamBeginCapture_v2", stream, 0)
        context.enqueue(stream)
        driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        tensors["ids"].write(np.array([3, 2, 1]), stream)
        driver.call("cuGraphLaunch", driver.handle("cuGraphInstantiate_v2", graph.value, 0, 0, 0), stream)
        assert is_right(tensors["rows"].read(stream), [3, 2, 1])


def test_layers_are_timed(engine):
    assert all(layer.seconds > 0 for layer in engine.profile({"ids": [1, 2]}, runs=1))


@needs_gpu
def test_eight_threads_give_the_bits_of_one(engine):
    random = np.random.default_rng(0)
    inputs = [{"ids": random.integers(10, size=count)} for count in random.integers(1, 500, 16)] * 20
    expected = [engine.run(each)["rows"].tobytes() for each in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert [result["rows"].tobytes() for result in pool.map(engine.run, inputs)] == expected


@needs_gpu
def test_pytorch_tensors_go_in_and_out(engine):
    torch = pytest.importorskip("torch")
    ids, rows = torch.arange(6, device="cuda"), torch.zeros(3, 16, device="cuda")
    for given in (ids[:3], ids[::2], ids[3:].int(), ids[1:4].cpu()):
        engine.run({"ids": given}, {"rows": rows})
        assert is_right(rows.cpu().numpy(), given.tolist())
