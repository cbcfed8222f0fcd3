"""Building TensorRT networks in tests, and running their engines on either device."""

import numpy as np
import onnx_ir as ir

import stoker.tensorrt as trt
from stoker.runtime.cuda import find_gpu
from stoker.runtime.tensorrt.buffers import Block, current
from stoker.runtime.tensorrt.dtypes import from_numpy_dtype
from stoker.runtime.tensors import RawTensor
from stoker.tensorrt.export import to_model
from tests.support.onnx_models import floats, parse, reference


class RecordingLogger(trt.ILogger):
    """Keeps warnings and errors."""

    def __init__(self):
        trt.ILogger.__init__(self)
        self.text = ""

    def log(self, severity, msg):
        if severity <= trt.ILogger.WARNING:
            self.text += f"{severity.name}: {msg}\n"


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def run_model(model, feeds):
    return list(reference(model)(feeds).values())


def classifier(seed=0, channels=8):
    """A small convolutional model with a free batch, height and width, and two outputs."""
    text = """(float[batch, 3, height, width] image) => (float[batch, 5] scores, float[batch, ?, ?, ?] features) {
        [conv1] c = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)
        [relu1] r = Relu(c)
        [conv2] features = Conv <strides = [2, 2]> (r, w2)
        [pool] p = GlobalAveragePool(features)
        [flatten] f = Flatten(p)
        [head] scores = Gemm(f, w3)
    }"""
    shapes = {"w1": (channels, 3, 3, 3), "b1": (channels,), "w2": (channels, channels, 3, 3), "w3": (channels, 5)}
    return parse(text, **{name: floats(*shape, seed=seed) / 4 for name, shape in shapes.items()})


class Buffer:
    """An array's copy in the memory that engines run on, `offset` bytes into an allocation."""

    def __init__(self, array, offset=0):
        array, self._gpu = np.asarray(array), find_gpu()
        self._block = Block(self._gpu, array.nbytes + offset)
        self._tensor = RawTensor(self._block.address + offset, array.dtype, array.shape, self._gpu)
        self.write(array)

    def __int__(self):
        return self._tensor.address

    def write(self, array):
        with current(self._gpu):
            self._tensor.write(array)

    def read(self):
        with current(self._gpu):
            return self._tensor.read()


class Allocator(trt.IOutputAllocator):
    def __init__(self):
        trt.IOutputAllocator.__init__(self)
        self.buffers, self.shapes = {}, {}

    def reallocate_output(self, tensor_name, memory, size, alignment):
        self.buffers[tensor_name] = Buffer(np.zeros(size, np.uint8))
        return int(self.buffers[tensor_name])

    def notify_shape(self, tensor_name, shape):
        self.shapes[tensor_name] = tuple(shape)

    def read(self, name, dtype):
        count = trt.volume(self.shapes[name]) * np.dtype(dtype).itemsize
        return self.buffers[name].read()[:count].view(dtype).reshape(self.shapes[name])


def infer(context, feeds):
    """The outputs in order, or None if the run fails."""
    engine, allocator, held = context.engine, Allocator(), []
    outputs = [name for name in engine if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    for name, array in feeds.items():
        held.append(array if engine.is_shape_inference_io(name) else Buffer(array))
        assert context.set_input_shape(name, array.shape)
        assert context.set_tensor_address(name, array.ctypes.data if held[-1] is array else held[-1])
    for name in outputs:
        context.set_output_allocator(name, allocator)
    if not context.execute_async_v3(0):
        return None
    return [allocator.read(name, trt.nptype(engine.get_tensor_dtype(name))) for name in outputs]


class Bench:
    """A network, its config, and the arrays for its inputs."""

    def __init__(self, flags=0):
        self.logger = RecordingLogger()
        self.builder = trt.Builder(self.logger)
        self.network = self.builder.create_network(flags)
        self.config = self.builder.create_builder_config()
        self.config.builder_optimization_level = 0
        self.feeds = {}

    def input(self, array, shape=None):
        array, name = np.asarray(array), f"input{len(self.feeds)}"
        self.feeds[name] = array
        return self.network.add_input(name, from_numpy_dtype(array.dtype), array.shape if shape is None else shape)

    def constant(self, values, dtype=np.int32):
        array = np.array(values, dtype)
        return self.network.add_constant(array.shape, array).get_output(0)

    def parse(self, model):
        assert trt.OnnxParser(self.network, self.logger).parse(model.SerializeToString()), self.logger.text
        return self

    def add_profile(self, **ranges):
        profile = self.builder.create_optimization_profile()
        for name, bounds in ranges.items():
            profile.set_shape(name, *bounds)
        self.config.add_optimization_profile(profile)
        return profile

    def model(self):
        return ir.to_proto(to_model(self.network._network))

    def plan(self):
        return self.builder.build_serialized_network(self.network, self.config)

    def engine(self):
        engine = self.builder.build_engine(self.network, self.config)
        assert engine is not None, self.logger.text
        return engine

    def run(self):
        return infer(self.engine().create_execution_context(), self.feeds)

    def check(self, layer, *expected, **settings):
        """Sets the layer's properties, then compares its outputs and their inferred types with `expected`."""
        for name, value in settings.items():
            setattr(layer, name, value)
        outputs = [layer.get_output(index) for index in range(len(expected))]
        for tensor in outputs:
            self.network.mark_output(tensor)
        results = self.run()
        assert results is not None, self.logger.text
        for tensor, actual, wanted in zip(outputs, results[-len(outputs) :], expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
            assert trt.nptype(tensor.dtype) == actual.dtype
            assert all(size in (-1, real) for size, real in zip(tensor.shape, actual.shape, strict=True))
        assert "ERROR" not in self.logger.text
