"""A stand-in for libcuda whose device memory is host memory. It is strict where the real driver is.

    fake = FakeCuda(run_kernel)
    engine = load(data, Settings(driver=fake.driver))
    monkeypatch.setattr(cuda, "system_driver", lambda: fake.driver)    # Or for every engine.

`run_kernel(launch)` does a kernel's work at once. `launch.parameter(i)` is the i-th argument as a 64-bit integer.
"""

import collections
import ctypes
import functools
import inspect
import itertools
import threading
from dataclasses import dataclass

from stoker.runtime.cuda import Driver

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NO_BINARY, LAUNCH_FAILED, CAPTURE_UNSUPPORTED = 1, 2, 201, 209, 719, 900
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxGetCurrent", "cuCtxPush", "cuGetError", "cuThread")
CAPTURE_INVALIDATED, INVALID_DEVICE = 901, 101
_GLOBAL, _RELAXED = 0, 2
_UNSAFE_IN_A_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuModule", "cuStreamSync", "cuEventSync")
_FIRST_CONTEXT = 0xC0


class Refusal(Exception):
    pass


@dataclass
class Launch:
    name: str
    image: bytes
    grid: tuple
    threads: int
    shared_bytes: int
    dependent: bool
    pointers: list

    def parameter(self, position, kind=ctypes.c_int64):
        return kind.from_address(self.pointers[position]).value

    def parameter_words(self, position, count):
        return _read(self.pointers[position], count)


@dataclass
class TensorMap:
    element: int
    address: int
    extents: list
    strides: list
    box: list
    swizzle: int


class Graph:
    """`nodes` holds each one's work, and the nodes that it follows. A captured one will follow the `tips`."""

    def __init__(self):
        self.nodes, self.tips, self.pdl_edges, self.user_objects = [], [], set(), []
        self.mode, self.thread, self.is_broken = None, None, False

    def add(self, work):
        self.nodes.append((work, self.tips))
        self.tips = [len(self.nodes) - 1]

    def order(self):
        """The latest branch first, which is as far from the order of the launches as the edges allow."""
        done, pending = {}, list(range(len(self.nodes)))
        while pending:
            waiting = sorted(set(self.nodes[pending[-1]][1]).difference(done))
            if waiting:
                pending += waiting
            else:
                done[pending.pop()] = None
        return list(done)

    @property
    def depth(self):
        depths = []
        for _, earlier in self.nodes:
            depths.append(1 + max((depths[node] for node in earlier), default=0))
        return max(depths)


def _read(address, count=1, kind=ctypes.c_int64):
    return [kind.from_address(address + ctypes.sizeof(kind) * i).value for i in range(count)]


def _write(address, value, kind=ctypes.c_int64):
    kind.from_address(address).value = value


class FakeCuda:
    """`fail(name)` may return an error code for a call. `live` holds what has been created and not yet destroyed.

    Graph replay needs a copy of each launch's arguments, and only the kernel knows how many there are. So
    `parameter_count(name, image)` must say; without it graphs are refused, and plans launch plainly.
    `tensor_maps[launch.parameter(i)]` describes an argument that is a tensor map.
    """

    def __init__(self, run_kernel, parameter_count=None, sm=90, version=13000, memory=1 << 32, devices=1):
        self.run_kernel, self.parameter_count = run_kernel, parameter_count
        self.sm, self.version, self.memory, self.devices = sm, version, memory, devices
        self.used_devices, self.is_integrated = set(), False
        self.fail = lambda name: 0
        self.calls = collections.Counter()
        self.live, self.tensor_maps, self.errors = {}, {}, []
        self._functions, self._captures, self._nodes, self._user_objects = {}, {}, {}, {}
        self._handles = itertools.count(1 << 40, 16)
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._error_name = ctypes.create_string_buffer(b"CUDA_ERROR_FAKE")
        self.library = type("Library", (), {})()
        for name, method in inspect.getmembers(self, inspect.ismethod):
            if name.startswith("cu"):
                prototype = ctypes.CFUNCTYPE(
                    ctypes.c_int, *[ctypes.c_int64] * len(inspect.signature(method).parameters)
                )
                setattr(self.library, name, prototype(functools.partial(self._enter, name, method)))
        self.driver = Driver(self.library)

    def _enter(self, name, method, *arguments):
        with self._lock:
            self.calls[name] += 1
            if not name.startswith(_NEED_NO_CONTEXT) and not self._contexts:
                return INVALID_CONTEXT
            if self._breaks_a_capture(name):
                return CAPTURE_UNSUPPORTED
            try:
                return self.fail(name) or method(*arguments) or 0
            except Refusal as refusal:
                return refusal.args[0]
            except Exception as error:
                self.errors.append(error)
                return LAUNCH_FAILED

    def _breaks_a_capture(self, name):
        """By the rules that the manual gives under cuThreadExchangeStreamCaptureMode."""
        is_unsafe = name.startswith(_UNSAFE_IN_A_CAPTURE) and getattr(self._thread, "mode", _GLOBAL) != _RELAXED
        for graph in self._captures.values():
            is_guarded = graph.mode == _GLOBAL or (graph.mode != _RELAXED and graph.thread == threading.get_ident())
            if name == "cuCtxSynchronize" or (is_unsafe and is_guarded):
                graph.is_broken = True
                return True
        return False

    @property
    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def _create(self, where, kind, contents=None, handle=None):
        handle = handle or next(self._handles)
        self.live[handle] = kind, contents
        _write(where, handle)

    def _contents(self, handle, kind):
        if self.live.get(handle, (None,))[0] != kind:
            raise Refusal(INVALID_VALUE)
        return self.live[handle][1]

    def _destroy(self, handle, kind):
        self._contents(handle, kind)
        del self.live[handle]

    def _allocate(self, where, kind, count):
        if not 0 < count <= self.memory:
            raise Refusal(OUT_OF_MEMORY if count else INVALID_VALUE)
        block = bytearray(b"\xcd") * (count + 256)
        start = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self._create(where, kind, block, start + -start % 256)

    def submit(self, stream, work):
        if stream in self._captures:
            self._captures[stream].add(work)
        else:
            work()

    def _launch(self, function, grid, threads, shared_bytes, stream, parameters, dependent):
        self.submit(stream, self._kernel_work(function, grid, threads, shared_bytes, parameters, dependent))

    def _kernel_work(self, function, grid, threads, shared_bytes, parameters, dependent):
        self.used_devices.add(self._contexts[-1] - _FIRST_CONTEXT)
        name, image, most_shared = self._functions[function]
        if min(grid) < 1 or max(grid[1:]) > 65535 or not 0 < threads <= 1024 or shared_bytes > most_shared:
            raise Refusal(INVALID_VALUE)
        if self.parameter_count is None:
            pointers, copies = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_int64)), None
        else:
            copies = [ctypes.c_int64(*_read(each)) for each in _read(parameters, self.parameter_count(name, image))]
            pointers = list(map(ctypes.addressof, copies))
        launch = Launch(name, image, tuple(grid), threads, shared_bytes, dependent, pointers)
        return lambda held=copies: self.run_kernel(launch)

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self, where):
        _write(where, self.version, ctypes.c_int)

    def cuGetErrorName(self, code, where):
        _write(where, ctypes.addressof(self._error_name))

    def cuDeviceGetCount(self, where):
        _write(where, self.devices, ctypes.c_int)

    def cuDeviceGet(self, where, ordinal):
        if ordinal >= self.devices:
            raise Refusal(INVALID_DEVICE)
        _write(where, ordinal, ctypes.c_int)

    def cuDeviceGetName(self, where, count, device):
        ctypes.memmove(where, b"fake GPU\0", 9)

    def cuDeviceGetAttribute(self, where, number, device):
        _write(
            where,
            {16: 132, 18: self.is_integrated, 75: self.sm // 10, 76: self.sm % 10, 97: 232448}.get(number, 0),
            ctypes.c_int,
        )

    def cuDevicePrimaryCtxRetain(self, where, device):
        _write(where, _FIRST_CONTEXT + device)

    def cuCtxGetCurrent(self, where):
        _write(where, self._contexts[-1] if self._contexts else 0)

    def cuCtxGetDevice(self, where):
        _write(where, self._contexts[-1] - _FIRST_CONTEXT, ctypes.c_int)

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent_v2(self, where):
        _write(where, self._contexts.pop())

    def cuCtxSynchronize(self):
        pass

    def cuThreadExchangeStreamCaptureMode(self, where):
        (mode,) = _read(where, 1, ctypes.c_int)
        _write(where, getattr(self._thread, "mode", _GLOBAL), ctypes.c_int)
        self._thread.mode = mode

    def cuMemGetInfo_v2(self, free, total):
        _write(free, self.memory)
        _write(total, self.memory)

    def cuMemAlloc_v2(self, where, count):
        self._allocate(where, "memory", count)

    def cuMemFree_v2(self, address):
        self._destroy(address, "memory")

    def cuMemHostAlloc(self, where, count, flags):
        self._allocate(where, "pinned", count)

    def cuMemHostGetDevicePointer_v2(self, where, address, flags):
        pinned = [(start, block) for start, (kind, block) in list(self.live.items()) if kind == "pinned"]
        if not any(0 <= address - start < len(block) for start, block in pinned):
            raise Refusal(INVALID_VALUE)
        _write(where, address)

    def cuMemHostGetFlags(self, where, address):
        self._contents(address, "pinned")

    def cuMemFreeHost(self, address):
        self._destroy(address, "pinned")

    def cuMemcpyDtoDAsync_v2(self, destination, source, count, stream):
        self.submit(stream, lambda: ctypes.memmove(destination, source, count))

    cuMemcpyHtoDAsync_v2 = cuMemcpyDtoHAsync_v2 = cuMemcpyDtoDAsync_v2

    def cuMemsetD8Async(self, destination, byte, count, stream):
        self.submit(stream, lambda: ctypes.memset(destination, byte, count))

    def cuStreamCreate(self, where, flags):
        self._create(where, "stream")

    def cuStreamDestroy_v2(self, stream):
        self._destroy(stream, "stream")

    def cuStreamSynchronize(self, stream):
        return CAPTURE_UNSUPPORTED if stream in self._captures else 0

    def cuStreamIsCapturing(self, stream, where):
        _write(where, stream in self._captures, ctypes.c_int)

    def cuStreamBeginCapture_v2(self, stream, mode):
        if not stream or self.parameter_count is None:
            raise Refusal(CAPTURE_UNSUPPORTED)
        self._captures[stream] = graph = Graph()
        graph.mode, graph.thread, graph.handle = mode, threading.get_ident(), next(self._handles)
        self.live[graph.handle] = "graph", graph

    def cuStreamGetCaptureInfo_v2(self, stream, status, identifier, graph, nodes, count):
        tips = self._captures[stream].tips
        self._tips = (ctypes.c_int64 * len(tips))(*tips)
        answers = self._captures[stream].handle, ctypes.addressof(self._tips), len(tips)
        for where, value in zip((graph, nodes, count), answers, strict=True):
            if where:
                _write(where, value)

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, count, flags):
        assert flags == 1
        self._captures[stream].tips = _read(nodes, count)

    def cuStreamEndCapture(self, stream, where):
        graph = self._captures.pop(stream)
        if graph.is_broken:
            self.cuGraphDestroy(graph.handle)
            raise Refusal(CAPTURE_INVALIDATED)
        followed = {node for _, earlier in graph.nodes for node in earlier}
        assert len(followed.union(graph.tips)) == len(graph.nodes), "a branch was not joined"
        _write(where, graph.handle)

    def cuGraphCreate(self, where, flags):
        if self.parameter_count is None:
            raise Refusal(INVALID_VALUE)
        self._create(where, "graph", Graph())

    def _add_node(self, where, graph, kind, work):
        nodes, handle = self._contents(graph, "graph").nodes, next(self._handles)
        self._nodes[handle] = len(nodes), kind
        nodes.append((work, []))
        _write(where, handle)

    def cuGraphAddKernelNode(self, where, graph, parents, count, fields):
        *grid, threads, rows, planes, shared_bytes = _read(fields + 8, 7, ctypes.c_uint32)
        function, *_, parameters, extra = _read(fields, 7)
        assert (count, rows, planes, extra) == (0, 1, 1, 0)
        self._add_node(where, graph, 0, self._kernel_work(function, grid, threads, shared_bytes, parameters, False))

    def cuGraphAddMemcpyNode(self, where, graph, parents, count, fields, context):
        words = _read(fields, 25)
        assert (count, context, words[4], words[15], *words[23:]) == (0, self._contexts[-1], 2, 2, 1, 1)
        self._add_node(where, graph, 1, lambda: ctypes.memmove(words[17], words[6], words[22]))

    def cuGraphNodeGetType(self, node, where):
        _write(where, self._nodes[node][1], ctypes.c_int)

    def cuGraphAddDependencies(self, graph, parents, children, count):
        self.cuGraphAddDependencies_v2(graph, parents, children, 0, count)

    def cuGraphAddDependencies_v2(self, graph, parents, children, data, count):
        graph = self._contents(graph, "graph")
        (parent, from_kind), (child, to_kind) = (self._nodes[_read(each)[0]] for each in (parents, children))
        assert count == 1 and parent not in graph.nodes[child][1]
        graph.nodes[child][1].append(parent)
        if data:
            assert (from_kind, to_kind, *_read(data, 8, ctypes.c_uint8)) == (0, 0, 1, 0, 1, 0, 0, 0, 0, 0)
            graph.pdl_edges.add((parent, child))

    def cuUserObjectCreate(self, where, pointer, destructor, count, flags):
        handle = next(self._handles)
        self._user_objects[handle] = functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_int64)(destructor), pointer)
        _write(where, handle)

    def cuGraphRetainUserObject(self, graph, user_object, count, flags):
        assert (count, flags) == (1, 1)
        self._contents(graph, "graph").user_objects.append(self._user_objects.pop(user_object))

    def _destroy_graph(self, handle, kind):
        graph = self._contents(handle, kind)
        self._destroy(handle, kind)
        if graph.user_objects and not any(contents is graph for _, contents in self.live.values()):
            for destructor in graph.user_objects:
                destructor()

    def cuGraphInstantiate_v2(self, where, graph, node, log, count):
        self._create(where, "executable", self._contents(graph, "graph"))

    def cuGraphLaunch(self, executable, stream):
        if stream in self._captures:
            raise Refusal(CAPTURE_UNSUPPORTED)
        graph = self._contents(executable, "executable")
        for node in graph.order():
            graph.nodes[node][0]()

    def cuGraphDestroy(self, graph):
        self._destroy_graph(graph, "graph")

    def cuGraphExecDestroy(self, executable):
        self._destroy_graph(executable, "executable")

    def cuEventCreate(self, where, flags):
        self._create(where, "event")

    def cuEventDestroy_v2(self, event):
        self._destroy(event, "event")

    def cuEventRecord(self, event, stream):
        self._contents(event, "event")

    def cuStreamWaitEvent(self, stream, event, flags):
        self._contents(event, "event")

    def cuEventSynchronize(self, event):
        self._contents(event, "event")

    def cuEventElapsedTime(self, where, start, end):
        _write(where, 0.01, ctypes.c_float)

    def cuModuleLoadData(self, where, cubin):
        # A cubin has no length that could be read here, so every kernel comes as PTX.
        is_cubin = ctypes.string_at(cubin).startswith(b"\x7fELF")
        return NO_BINARY if is_cubin else self.cuModuleLoadDataEx(where, cubin, 0, 0, 0)

    def cuModuleLoadDataEx(self, where, ptx, count, options, values):
        self._create(where, "module", ctypes.string_at(ptx))

    def cuModuleUnload(self, module):
        self._destroy(module, "module")

    def cuModuleGetFunction(self, where, module, name):
        handle = next(self._handles)
        self._functions[handle] = [ctypes.string_at(name).decode(), self._contents(module, "module"), 48 << 10]
        _write(where, handle)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == 8:
            self._functions[function][2] = value

    def cuLaunchKernel(self, function, x, y, z, threads, rows, planes, shared_bytes, stream, parameters, extra):
        self._launch(function, (x, y, z), threads, shared_bytes, stream, parameters, False)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        *grid, threads, rows, planes, shared_bytes = _read(config, 7, ctypes.c_uint32)
        stream, attributes, count = _read(config + 32, 3)
        assert (rows, planes, count, _read(attributes, 2)) == (1, 1, 1, [6, 1])
        self._launch(function, grid, threads, shared_bytes, stream, parameters, True)

    def cuTensorMapEncodeTiled(
        self, where, element, rank, address, extents, strides, box, steps, weave, swizzle, l2, fill
    ):
        if where % 64 or address % 16 or any(stride % 16 for stride in _read(strides, rank - 1)):
            raise Refusal(INVALID_VALUE)
        handle = next(self._handles)
        self.tensor_maps[handle] = TensorMap(
            element, address, _read(extents, rank), _read(strides, rank - 1), _read(box, rank, ctypes.c_uint32), swizzle
        )
        _write(where, handle)
        _write(where + 8, -1)
