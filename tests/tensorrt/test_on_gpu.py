"""What only a real GPU shows: the caller's CUDA graph, and the caller's CUDA context."""

import numpy as np
import pytest

import stoker.tensorrt as trt
from stoker.runtime.cuda import Gpu
from tests.conftest import HAS_GPU
from tests.support.networks import Bench, classifier, infer, random, run_model

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="it needs a real GPU")
SHAPE = (2, 3, 12, 12)


def static_context():
    bench = Bench().parse(classifier())
    bench.add_profile(image=[SHAPE] * 3)
    return bench.engine().create_execution_context()


def assert_right(scores, image):
    np.testing.assert_allclose(scores, run_model(classifier(), {"image": image})[0], atol=1e-4)


def test_a_run_is_captured_in_pytorchs_graph():
    torch = pytest.importorskip("torch")
    context, stream, graph = static_context(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    tensors = {name: torch.zeros(tuple(context.get_tensor_shape(name)), device="cuda") for name in context.engine}
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())
    torch.cuda.synchronize()
    assert context.execute_async_v3(stream.cuda_stream)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        assert context.execute_async_v3(stream.cuda_stream)
    for image in (random(*SHAPE), -random(*SHAPE)):
        tensors["image"].copy_(torch.from_numpy(image))
        graph.replay()
        assert_right(tensors["scores"].cpu().numpy(), image)


def test_a_run_is_captured_in_cupys_graph():
    cupy = pytest.importorskip("cupy")
    context = static_context()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = {name: cupy.zeros(tuple(context.get_tensor_shape(name)), np.float32) for name in context.engine}
        for name, array in arrays.items():
            context.set_tensor_address(name, array.data.ptr)
        assert all(context.execute_async_v3(stream.ptr) for _ in range(3))
        stream.begin_capture()
        assert context.execute_async_v3(stream.ptr)
        graph = stream.end_capture()
        arrays["image"].set(random(*SHAPE))
        graph.launch()
        assert_right(arrays["scores"].get(), random(*SHAPE))


def test_an_engine_works_in_a_context_of_the_scripts_own_as_pycuda_makes():
    primary = Gpu()
    own = primary.driver.handle("cuCtxCreate_v2", 0, primary.ordinal)
    try:
        assert Gpu().context == own != primary.context
        assert_right(infer(static_context(), {"image": random(*SHAPE)})[0], random(*SHAPE))
    finally:
        primary.driver.handle("cuCtxPopCurrent_v2")


@trt.plugin.register("tests::square")
def _describe_square(x: trt.plugin.TensorDesc) -> trt.plugin.TensorDesc:
    return x.like()


@trt.plugin.impl("tests::square")
def _square(x, outputs, stream):
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
        torch.square(torch.as_tensor(x, device="cuda"), out=torch.as_tensor(outputs[0], device="cuda"))


def test_a_plugin_computes_with_pytorch_where_the_tensors_lie(bench):
    pytest.importorskip("torch")
    bench.check(bench.network.add_plugin(trt.plugin.op.tests.square(bench.input(random(4, 5)))), random(4, 5) ** 2)
