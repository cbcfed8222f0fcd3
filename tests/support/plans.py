"""Engines made straight from traced functions, with plain loop nests, for testing plans and the runtime.

Their "GPU" runs the CPU's kernels behind the fake libcuda, so a GPU plan is exercised without compiling Triton.
"""

import ctypes
import dataclasses

from stoker.ir.dtypes import dtype_named
from stoker.ir.graph import Model
from stoker.ir.sizes import Symbol, symbols_of
from stoker.ir.trace import Trace, placeholder
from stoker.loops.buffers import Storage
from stoker.loops.kernels import Compiled, Guard, Image, KernelCode
from stoker.loops.regions import Region
from stoker.loops.steps import Branch, Choice, Layer, Preparation, Repeat, walk_steps
from stoker.native import host_machine
from stoker.optimize.schedule import recipe_nests, schedule
from stoker.optimize.widths import Widths
from stoker.plan.lifetimes import launched_buffers, mentioned_buffers
from stoker.plan.writer import TargetBuild, write_engine
from stoker.runtime import Settings, load
from stoker.runtime.elf import Library
from stoker.targets.cpu.target import CpuTarget
from tests.support.fake_cuda import FakeCuda

_ARGUMENT_COUNTS = {}
_FUNCTIONS = {}


class PretendGpu(CpuTarget):
    device = "cuda"
    room_beside = 4096

    def __init__(self, machine, architecture="sm_90"):
        super().__init__(machine)
        self.architecture = architecture

    def nest(self, nest, hints):
        launches = super().nest(nest, hints)
        _ARGUMENT_COUNTS.update((launch.kernel.symbol, len(launch.arguments)) for launch in launches)
        return launches

    def compile(self, kernels):
        compiled = super().compile(kernels)
        images = tuple(Image(b"", image.binary.hex()) for image in compiled.images)
        codes = {
            kernel: KernelCode(code.image, code.symbol, threads=32, dependent_launch=number % 2 == 0)
            for number, (kernel, code) in enumerate(compiled.kernels.items())
        }
        return Compiled(images, codes)


def _run_kernel(launch):
    if launch.name not in _FUNCTIONS:
        library = Library([bytes.fromhex(launch.image.decode())])
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)
        _FUNCTIONS[launch.name] = library, prototype(library.address(launch.name))
    count = _ARGUMENT_COUNTS[launch.name]
    _FUNCTIONS[launch.name][1]((ctypes.c_int64 * count)(*map(launch.parameter, range(count))), 0, launch.grid[0], 0)


def pretend_cuda(**options):
    return FakeCuda(_run_kernel, lambda name, image: _ARGUMENT_COUNTS[name], **options)


def traced(function, **inputs):
    """Each input is a type's name and then its axes, free ones as strings. The outputs are y0, y1 and so on."""
    symbols = {axis: Symbol(axis) for _, *axes in inputs.values() for axis in axes if isinstance(axis, str)}
    with Trace() as trace:
        values = [
            placeholder(dtype_named(dtype), [symbols[axis].size if axis in symbols else axis for axis in axes])
            for dtype, *axes in inputs.values()
        ]
        results = function(*values)
        results = results if isinstance(results, list | tuple) else [results]
        graph = trace.finish(values, results)
    return Model(graph, tuple(inputs), tuple(f"y{number}" for number in range(len(results))))


def _launches(nests, target, hints):
    return tuple(launch for nest in nests for launch in target.nest(nest, hints))


def _with_layers(steps, target, hints):
    def tuned(step):
        if isinstance(step, Region):
            choice = Choice("nest", Guard(), _launches(step.nests, target, hints))
            writes = step.writes | {step.result.buffer}
            return Layer(step.name, "nest", "fp32", step.origin, (choice,), step.tensors, 0, step.reads, writes)
        bodies = {Branch: ("then", "otherwise"), Repeat: ("body",)}.get(type(step), ())
        return dataclasses.replace(step, **{name: _with_layers(getattr(step, name), target, hints) for name in bodies})

    return tuple(map(tuned, steps))


def plain_build(model, device="cpu", machine=None, architecture="sm_90"):
    host = CpuTarget(machine or host_machine())
    target = host if device == "cpu" else PretendGpu(host.machine, architecture)
    symbols = [symbol for node in model.graph.walk() for symbol in node.symbols() | node.primitive.defines]
    symbols += symbols_of(extent for value in model.graph.inputs for extent in value.shape)
    hints = {symbol: min(8, int(symbol.high)) for symbol in symbols}
    program = schedule(model, hints, Widths())
    steps = _with_layers(program.steps, target, hints)
    preparations = []
    for buffer in dict.fromkeys(buffer for step in walk_steps(steps) for buffer in mentioned_buffers(step)):
        if buffer.storage is Storage.WEIGHT:
            launches = _launches(recipe_nests(buffer), host, hints)
            constants = dict.fromkeys(each for each in launched_buffers(launches) if each.storage is Storage.CONSTANT)
            preparations.append(Preparation(buffer, tuple(constants), launches))
    return TargetBuild(dataclasses.replace(program, steps=steps, preparations=tuple(preparations)), target, host)


def engine_file(model, device="cpu", **header):
    return write_engine(model, [plain_build(model, device)], header)


class Machine:
    """Where a test's engines run: "cpu", or "cuda" behind the fake driver."""

    def __init__(self, device):
        self.device = device
        self.fake = pretend_cuda() if device == "cuda" else None

    def load(self, file, warm_up=False, **settings):
        return load(file, Settings(driver=self.fake and self.fake.driver, **settings), warm_up=warm_up)

    def engine(self, model, profiles=(), **settings):
        return self.load(engine_file(model, self.device, profiles=list(profiles)), **settings)
