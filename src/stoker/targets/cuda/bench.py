"""Running and timing launches on this machine's GPU, outside any plan."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import statistics
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int64, c_uint32
from typing import NamedTuple

import numpy as np

from stoker.ir import sizes
from stoker.ir.dtypes import INT32, Array
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import ALIGNMENT, Buffer, Storage
from stoker.loops.kernels import LIBRARY, Argument, Bench, Compiled, Kernel, KernelCode, Launch, Status, TensorMap
from stoker.loops.scalars import Fault
from stoker.runtime import cublas, cuda
from stoker.targets.cuda.gpus import describe_gpu
from stoker.targets.cuda.writer import KernelWriter

_ROUNDS = 5
_MOST_REPEATS = 12
_MOST_COPIED_BYTES = 1 << 28
_L2_BYTES = 38
_FLUSH_BLOCK = 4096
_FLUSHES_BEFORE_CALLS = 24  # About a millisecond, in which Python can queue all the repeats of a call of cuBLASLt.
_TENSOR_MAP_BYTES = 128
_L2_PROMOTION_128_BYTES = 2


class _Node(NamedTuple):
    """A launch with its arguments' values. `shape` is the grid, the block and the shared bytes."""

    function: int
    shape: tuple[int, ...]
    values: list[Array]
    uses_pdl: bool

    @property
    def pointers(self) -> ctypes.Array[c_int64]:
        return (c_int64 * len(self.values))(*(value.ctypes.data for value in self.values))


def _calls_library(launches: Sequence[Launch]) -> bool:
    return any(launch.kernel is LIBRARY for launch in launches)


def _flush_launch(gpu: cuda.Gpu) -> Launch:
    """Fills the cache by reading. Writing would leave lines that the contender has to wait for as it evicts them."""
    blocks = 2 * gpu.attribute(_L2_BYTES) // (INT32.itemsize * _FLUSH_BLOCK) + 1
    writer = KernelWriter("flush", describe_gpu(gpu), int32=True)
    filler = writer.parameters.pointer(Buffer(INT32, (blocks, _FLUSH_BLOCK)))
    writer.body.block.line(
        f"tl.load({filler} + tl.program_id(0) * {_FLUSH_BLOCK} + tl.arange(0, {_FLUSH_BLOCK}), volatile=True)"
    )
    return writer.launch((blocks,), warps=8)


class CudaBench(Bench):
    """A contender is timed as a graph that runs it several times in a row, as layers follow each other in a model.

    A model's weights come from memory, not from the cache. So each repeat has a copy of its own, and the cache is
    emptied before the graph starts, which also hides the time that launching it takes.
    """

    def __init__(
        self, compile_kernels: Callable[[Sequence[Kernel]], Compiled], gpu: cuda.Gpu, values: Mapping[Symbol, int]
    ) -> None:
        self._compile, self._gpu, self._values = compile_kernels, gpu, values
        self._memory: dict[tuple[Buffer, int], int] = {}
        self._functions: dict[Kernel, tuple[int, KernelCode]] = {}
        self._held = contextlib.ExitStack()
        self._held.enter_context(gpu)
        self._stream = gpu.create_stream()
        self._held.callback(gpu.destroy_stream, self._stream)
        self._status = self._allocate(4)

    def write(self, buffer: Buffer, content: Array) -> None:
        content = np.ascontiguousarray(content)
        self._gpu.upload(self._address(buffer), content.ctypes.data, content.nbytes, self._stream)
        self._gpu.synchronize(self._stream)

    def read(self, buffer: Buffer) -> Array:
        content = np.empty(self._number(buffer.count), buffer.dtype)
        self._gpu.download(content.ctypes.data, self._address(buffer), content.nbytes, self._stream)
        self._gpu.synchronize(self._stream)
        return content

    def poison(self, buffer: Buffer, count: int) -> None:
        self._gpu.driver.call(
            "cuMemsetD8Async", self._address(buffer), 0xFF, count * buffer.dtype.itemsize, self._stream
        )

    def run(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self._call(launch, 0)()
        self._gpu.synchronize(self._stream)

    def time(self, contenders: Sequence[Sequence[Launch]]) -> list[float]:
        gpu, stream = self._gpu, self._stream
        weights = sum(self._number(buffer.nbytes) for buffer, _ in self._memory if buffer.storage is Storage.WEIGHT)
        repeats = min(1 + _MOST_COPIED_BYTES // (weights + 1), _MOST_REPEATS)
        runs = [self._repeated(launches, repeats) for launches in contenders]
        start, end = gpu.create_event(), gpu.create_event()
        for event in (start, end):
            self._held.callback(gpu.destroy_event, event)
        flushing = _flush_launch(gpu)
        flushes = [self._repeated([flushing], _FLUSHES_BEFORE_CALLS if _calls_library(x) else 1) for x in contenders]

        def seconds(flush: Callable[[], object], run: Callable[[], object]) -> float:
            flush()
            gpu.record(start, stream)
            run()
            gpu.record(end, stream)
            return gpu.seconds_between(start, end) / repeats

        # The first round loads the graphs. Other processes only ever add time, so the lower half is the truer.
        turns = [list(map(seconds, flushes, runs)) for _ in range(1 + _ROUNDS)][1:]
        return [statistics.mean(sorted(times)[: _ROUNDS // 2]) for times in zip(*turns, strict=True)]

    def close(self) -> None:
        self._held.close()

    def _number(self, size: Size) -> int:
        return sizes.evaluate(size, self._values)

    def _allocate(self, count: int) -> int:
        address = self._gpu.allocate(count + ALIGNMENT)
        self._held.callback(self._gpu.free, address)
        return address

    def _address(self, buffer: Buffer, repeat: int = 0) -> int:
        key = buffer, repeat if buffer.storage is Storage.WEIGHT else 0
        if key not in self._memory:
            count = self._number(buffer.nbytes)
            self._memory[key] = address = self._allocate(count)
            if key[1]:
                self._gpu.driver.call("cuMemcpyDtoDAsync_v2", address, self._address(buffer), count, self._stream)
        return self._memory[key]

    def _function(self, kernel: Kernel) -> tuple[int, KernelCode]:
        if kernel not in self._functions:
            compiled = self._compile([kernel])
            code = compiled.kernels[kernel]
            image = compiled.images[code.image]
            module = self._gpu.load_module(image.binary, image.ptx.encode())
            self._held.callback(self._gpu.unload_module, module)
            self._functions[kernel] = self._gpu.function(module, code.symbol, code.shared_bytes), code
        return self._functions[kernel]

    def _value(self, argument: Argument, repeat: int) -> Array:
        if isinstance(argument, TensorMap):
            return self._encode(argument, repeat)
        if isinstance(argument, Buffer | Status):
            return np.array([self._address(argument, repeat) if isinstance(argument, Buffer) else self._status])
        return np.array([1 if isinstance(argument, Fault) else self._number(argument)])

    def _encode(self, described: TensorMap, repeat: int) -> Array:
        itemsize, rank = described.buffer.dtype.itemsize, len(described.shape)
        block = np.zeros(2 * _TENSOR_MAP_BYTES, np.uint8)
        encoded = block[-block.ctypes.data % _TENSOR_MAP_BYTES :]
        self._gpu.driver.call(
            "cuTensorMapEncodeTiled",
            encoded.ctypes.data,
            described.element_code,
            rank,
            self._address(described.buffer, repeat) + self._number(described.offset) * itemsize,
            (c_int64 * rank)(*map(self._number, reversed(described.shape))),
            (c_int64 * rank)(*(self._number(stride) * itemsize for stride in reversed(described.strides[:-1]))),
            (c_uint32 * rank)(*reversed(described.box)),
            (c_uint32 * rank)(*[1] * rank),
            0,
            described.swizzle_code,
            _L2_PROMOTION_128_BYTES,
            0,
        )
        encoded.view(np.int64)[1] &= ~self._number(described.cleared_bits)
        return encoded

    def _call(self, launch: Launch, repeat: int) -> Callable[[], object]:
        if launch.kernel is LIBRARY:
            library, words = cublas.find_cublas(self._gpu), [self._value(x, repeat).item() for x in launch.arguments]
            assert library is not None
            return functools.partial(library.multiply, cublas.Operands.parse(words), self._stream)
        node = self._node(launch, repeat)
        if node is None:
            return lambda: None
        return lambda: self._gpu.driver.call(
            "cuLaunchKernel", node.function, *node.shape, self._stream, node.pointers, 0
        )

    def _node(self, launch: Launch, repeat: int) -> _Node | None:
        function, code = self._function(launch.kernel)
        x, y, z = (*map(self._number, launch.grid), 1, 1)[:3]
        if x * y * z == 0:
            return None
        values = [self._value(argument, repeat) for argument in (*launch.arguments, *[0] * code.null_arguments)]
        shape = x, y, z, code.threads, 1, 1, code.shared_bytes
        return _Node(function, shape, values, code.dependent_launch and self._gpu.driver.has_pdl)

    def _repeated(self, launches: Sequence[Launch], repeats: int) -> Callable[[], object]:
        """Runs them as a plan would: from a graph that is made without capturing, or plainly around cuBLASLt."""
        turns = [(launch, repeat) for repeat in range(repeats) for launch in launches]
        if _calls_library(launches):
            calls = [self._call(*turn) for turn in turns]
            return lambda: [call() for call in calls]
        driver, parent = self._gpu.driver, None
        graph = driver.handle("cuGraphCreate", 0)
        self._held.callback(driver.attempt, "cuGraphDestroy", graph)
        for node in filter(None, itertools.starmap(self._node, turns)):
            pointers = node.pointers
            fields = struct.pack("q7Iqq", node.function, *node.shape, ctypes.addressof(pointers), 0)
            child = byref(c_int64(driver.handle("cuGraphAddKernelNode", graph, None, 0, fields)))
            if parent is not None and node.uses_pdl:
                driver.call("cuGraphAddDependencies_v2", graph, parent, child, byref(c_int64(cuda.PDL_EDGE)), 1)
            elif parent is not None:
                driver.call("cuGraphAddDependencies", graph, parent, child, 1)
            parent = child
        executable = driver.handle("cuGraphInstantiate_v2", graph, 0, 0, 0)
        self._held.callback(driver.attempt, "cuGraphExecDestroy", executable)
        return functools.partial(driver.call, "cuGraphLaunch", executable, self._stream)
