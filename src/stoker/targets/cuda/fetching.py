"""Kernels that load sizes from the GPU's memory, where an earlier kernel has left them, instead of being told them."""

from __future__ import annotations

from collections.abc import Mapping

from stoker.ir import sizes
from stoker.ir.sizes import Expr, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch, TensorMap
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.kernel import TritonKernel
from stoker.targets.cuda.writer import KernelWriter

_MOST_BLOCKS_PER_MULTIPROCESSOR = 128
"""Most of them only start and end, which takes a few microseconds for so many."""


def fetching_launch(launch: Launch, places: Mapping[Symbol, tuple[Buffer, int]], gpu: GpuModel) -> Launch | None:
    kernel, (blocks,) = launch.kernel, launch.grid
    assert isinstance(kernel, TritonKernel)
    most = sizes.bounds(blocks)[1]
    is_plain = not kernel.gluon and kernel.cluster == 1 and not any(isinstance(x, TensorMap) for x in launch.arguments)
    if not is_plain or most > _MOST_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors:
        return None
    writer = KernelWriter(kernel.kind, gpu, narrow=False)
    scope, parameters = writer.body, writer.parameters
    used = sizes.symbols_of(size for size in (blocks, *launch.arguments) if isinstance(size, Expr))
    for symbol, (buffer, position) in places.items():
        if symbol in used:
            # After a fault the memory may hold anything, and sizes were simplified by the symbol's bounds.
            loaded = f"tl.load({parameters.pointer(buffer)} + {position})"
            kept = scope.block.value(f"tl.minimum(tl.maximum({loaded}, {symbol.low}), {symbol.high})")
            scope.bind(symbol, kept, in_range=True)
    arguments = []
    for argument, parameter in zip(launch.arguments, kernel.parameters, strict=True):
        if isinstance(argument, Expr) and not argument.symbols.isdisjoint(places):
            arguments.append(f"{scope.size(argument)}.to(tl.int{parameter.type.removeprefix('i')})")
        else:
            arguments.append(parameters.name(argument, parameter))
    call = f"{writer.include(kernel)}({', '.join(arguments)})"
    scope.block.nested(f"if tl.program_id(0) < {scope.size(blocks)}:").line(call)
    return writer.launch(
        (int(most),), warps=kernel.warps, stages=kernel.stages, contracts=kernel.contracts, unsigned=kernel.unsigned
    )
