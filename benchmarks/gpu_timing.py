"""Timing engines and PyTorch models in the same way: inputs resident on the GPU, one call between two events."""

import collections
import itertools
import statistics
import sys
import time

import torch

import stoker.runtime.tensorrt as trt

MOST_CALLS, FEWEST_CALLS, MOST_SECONDS = 300, 12, 1.5


def milliseconds(call):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times, until = [], time.monotonic() + MOST_SECONDS
    while len(times) < (MOST_CALLS if time.monotonic() < until else FEWEST_CALLS):
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[len(times) // 6 :])


def _kernels(call):
    """The profiler slows every later launch of the process, so all timing comes before this."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.end)


def kernel_count(call):
    return len(_kernels(call))


def layer_times(engine, inputs, calls=7):
    """Each layer as it runs in the engine's CUDA graph. It `ends` so many microseconds after the first one starts, and
    its `microseconds` count from the last end of the layers that it reads, so those of parallel layers overlap.
    """
    runner = Runner(engine, inputs)
    # The first run on new addresses launches the kernels one by one, in the order of their layers.
    names = [event.name for event in _kernels(runner) if not event.name.startswith("Mem")]
    runner()
    events = _kernels(lambda: [(runner(), torch.cuda.synchronize()) for _ in range(calls)])
    events, runs = [event for event in events if not event.name.startswith("Mem")], []
    for first in range(0, len(events), len(names)):
        run, ends = events[first : first + len(names)], collections.defaultdict(list)
        for event in run:
            ends[event.name].append(event.time_range.end - run[0].time_range.start)
        runs.append([ends[name].pop(0) for name in names])
    ends, layers = list(map(statistics.median, zip(*runs, strict=True))), []
    for layer, last in zip(engine.layers, itertools.accumulate(each["kernels"] for each in engine.layers), strict=True):
        start = max((layers[number]["ends"] for number in layer["after"]), default=0)
        layers.append({**layer, "ends": ends[last - 1], "microseconds": ends[last - 1] - start})
    return layers


def replayer(model, inputs):
    """Runs the model from a CUDA graph, or plainly if it cannot be captured."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            model(*inputs)
    torch.cuda.synchronize()
    try:
        with torch.cuda.graph(graph, stream=stream):
            model(*inputs)
    except RuntimeError as error:
        print(f"A peer runs without a CUDA graph: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        return lambda: model(*inputs)
    return graph.replay


class Runner:
    """Runs an engine through TensorRT's API, on PyTorch's memory and current stream.

    The bare runtime cannot make new code, so for another GPU's engine the driver compiles that target's PTX.
    """

    def __init__(self, engine, inputs):
        self.engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(engine.serialize())
        self.context = self.engine.create_execution_context()
        self._inputs, self._outputs = engine.inputs, engine.outputs
        self.feed(inputs)

    def feed(self, inputs):
        self.tensors = {each.name: x for each, x in zip(self._inputs, inputs, strict=True)}
        for name, x in self.tensors.items():
            self.context.set_input_shape(name, tuple(x.shape))
        for output in self._outputs:
            # An axis that depends on the data gets room for the most that the detector keeps.
            shape = [extent if extent >= 0 else 1 << 16 for extent in self.context.get_tensor_shape(output.name)]
            self.tensors[output.name] = torch.empty(shape, dtype=getattr(torch, output.dtype.name), device="cuda")
        for name, tensor in self.tensors.items():
            self.context.set_tensor_address(name, tensor.data_ptr())
        self._stream = torch.cuda.current_stream().cuda_stream

    def __call__(self):
        if not self.context.execute_async_v3(self._stream):
            raise RuntimeError("the engine did not run")

    def output(self, name):
        return self.tensors[name][: self.context.get_tensor_shape(name)[0]]

    def error(self, expected):
        """The relative L2 error of the first output."""
        actual = self.tensors[self._outputs[0].name].fill_(float("nan"))
        self()
        return ((actual - expected).norm() / expected.norm()).item()


class Allocator(trt.IOutputAllocator):
    """Hands out memory that is large enough."""

    def __init__(self, tensor):
        super().__init__()
        self._address = tensor.data_ptr()

    def reallocate_output(self, name, memory, size, alignment):
        return self._address

    def notify_shape(self, name, shape):
        self.shape = shape


def ceilings():
    """What this GPU reaches: FP16 operations a second in a large matmul, and bytes a second in a large copy."""
    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.half) for _ in range(2))
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * 8192**3 / milliseconds(lambda: a @ b) * 1e3, 2 * source.nbytes / milliseconds(
        lambda: target.copy_(source)
    ) * 1e3
