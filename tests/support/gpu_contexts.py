"""Running an engine's context on memory of the GPU, as a program that owns its buffers does."""

import ctypes

import numpy as np

from stoker.runtime.tensors import RawTensor

_ROOM = 1 << 20


class Bound:
    """A context with a megabyte for each tensor. `misaligned` puts outputs one element past a vector's start."""

    def __init__(self, engine, misaligned=False):
        self.context, self._outputs = engine.create_context(), engine.outputs
        self.gpu = self.context.program.gpu
        with self.gpu:
            self.stream = self.gpu.create_stream()
            for tensor in (*engine.inputs, *engine.outputs):
                offset = tensor.dtype.itemsize * (misaligned and tensor in engine.outputs)
                self.context.set_address(tensor.name, self.gpu.allocate(_ROOM) + offset)

    def _tensor(self, name, dtype, shape):
        return RawTensor(self.context.address(name), np.dtype(dtype), shape, self.gpu)

    def write(self, feed):
        with self.gpu:
            for name, array in feed.items():
                self.context.set_shape(name, array.shape)
                self._tensor(name, array.dtype, array.shape).write(array, self.stream)

    def read(self, shapes=None):
        shapes = shapes or {each.name: self.context.shape(each.name) for each in self._outputs}
        with self.gpu:
            return {x.name: self._tensor(x.name, x.dtype, shapes[x.name]).read(self.stream) for x in self._outputs}

    def run(self, feed):
        self.write(feed)
        self.context.enqueue(self.stream)
        return self.read()

    def captured(self):
        """A function that replays one run from a graph of the caller's own."""
        graph, driver = ctypes.c_int64(), self.gpu.driver
        with self.gpu:
            driver.call("cuStreamBeginCapture_v2", self.stream, 0)
            try:
                self.context.enqueue(self.stream)
            finally:
                driver.call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
            executable = driver.handle("cuGraphInstantiate_v2", graph.value, 0, 0, 0)

        def replay():
            with self.gpu:
                driver.call("cuGraphLaunch", executable, self.stream)
                self.gpu.synchronize(self.stream)

        return replay
