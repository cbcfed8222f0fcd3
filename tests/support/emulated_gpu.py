"""A GPU for machines that have none: the fake driver, with kernels run in Triton's interpreter.

Engines take their whole way, through the plan's machine code and its CUDA graphs. Nothing is timed or warmed up.
"""

import ctypes
import functools

from stoker.caches import NO_CACHE
from stoker.loops.kernels import Image
from stoker.runtime import Engine, cuda
from stoker.targets.cuda import target
from stoker.targets.cuda.kernel import LlvmKernel
from stoker.targets.cuda.toolchain.compile import Binary, compile_kernels
from tests.support import simt
from tests.support.fake_cuda import FakeCuda

_KERNELS = {}
_TFLOAT32 = 11
_MULTIPROCESSOR_COUNT = 16


class EmulatedGpu(FakeCuda):
    """It has few multiprocessors, so that blocks are large and the interpreter has few of them to go through."""

    def __init__(self, sm=90, multiprocessors=2):
        self.multiprocessors = multiprocessors
        self.launched = []
        self.bank_conflicts = None
        """Set it to a dictionary to have them counted, in the kernels that are written in LLVM IR."""
        super().__init__(self._run, _parameter_count, sm)

    def cuDeviceGetAttribute(self, where, number, device):
        super().cuDeviceGetAttribute(where, number, device)
        if number == _MULTIPROCESSOR_COUNT:
            ctypes.c_int.from_address(where).value = self.multiprocessors

    def _run(self, launch):
        from tests.support.interpreter import Descriptor, interpret

        kernel, arguments, slot = _KERNELS[launch.name], [], 0
        self.launched.append(kernel)
        for parameter in kernel.parameters:
            value, rank = launch.parameter(slot), _descriptor_rank(parameter)
            if rank:
                numbers = [launch.parameter(slot + 1 + at) for at in range(2 * rank)]
                described = self.tensor_maps[value]
                box, rounds = described.box[::-1], described.element == _TFLOAT32
                value = Descriptor(described.address, numbers[:rank], numbers[rank:], box, rounds)
            arguments.append(value)
            slot += 1 + 2 * rank
        blocks = [(start, block) for start, (kind, block) in list(self.live.items()) if kind in ("memory", "pinned")]
        allowed = [(start, start + len(block) - 256) for start, block in blocks]
        if isinstance(kernel, LlvmKernel):
            simt.run(kernel, arguments, launch.grid[0], allowed, self.bank_conflicts)
        else:
            interpret(kernel, arguments, launch.grid, allowed)


def _descriptor_rank(parameter):
    return parameter.type.count(",") + 1 if parameter.type.startswith("tensordesc") else 0


def _parameter_count(name, image):
    return sum(1 + 2 * _descriptor_rank(parameter) for parameter in _KERNELS[name].parameters)


def _compile(kernels, gpu, files=(), cache=NO_CACHE, *, for_real, assembles=True):
    _KERNELS.update((kernel.symbol, kernel) for kernel in kernels)
    if for_real:
        return compile_kernels(kernels, gpu, files, cache, assembles=assembles)
    return [Binary(Image(b"", f"// {kernel.symbol}"), 32 * kernel.warps, 0) for kernel in kernels]


def emulate_gpu(monkeypatch, *, compiles=False, **properties):
    """Make `device="cuda"` mean an `EmulatedGpu`. Unless it `compiles`, engines hold no real GPU code."""
    gpu = EmulatedGpu(**properties)
    monkeypatch.setattr(cuda, "system_driver", lambda: gpu.driver)
    monkeypatch.setenv("STOKER_ENGINE_CACHE_MB", "0")
    monkeypatch.setattr(target, "compile_kernels", functools.partial(_compile, for_real=compiles))
    monkeypatch.setattr(target.CudaTarget, "bench", lambda self, sizes: None)
    monkeypatch.setattr(Engine, "_warm_up", lambda self: None)
    return gpu
