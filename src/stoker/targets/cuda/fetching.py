"""Kernels that load sizes from the GPU's memory, where an earlier kernel has left them, instead of being told them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from stoker.ir import sizes
from stoker.ir.sizes import Expr, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch, TensorMap
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.kernel import TritonKernel
from stoker.targets.cuda.writer import KernelWriter

_WARPS_PER_MULTIPROCESSOR = 16
"""Blocks take turns at the work. On an H200, a thousand that only start and end cost a microsecond."""


def fetching_launch(
    launch: Launch, places: Mapping[Symbol, tuple[Buffer, int]], gpu: GpuModel, are_ready: bool
) -> Launch | None:
    kernel, (blocks,) = launch.kernel, launch.grid
    if not isinstance(kernel, TritonKernel) or kernel.gluon or any(isinstance(x, TensorMap) for x in launch.arguments):
        return None
    keeps_grid = are_ready and sizes.symbols_of([blocks]).isdisjoint(places)
    if kernel.cluster > 1 and not keeps_grid:
        return None
    resident = min(max(_WARPS_PER_MULTIPROCESSOR // kernel.warps, 1), 8) * gpu.multiprocessors
    workers = int(min(sizes.bounds(blocks)[1], resident))
    writer = KernelWriter(kernel.kind, gpu, int32=False, waits_first=not keeps_grid)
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
    if keeps_grid:
        scope.block.line(f"{writer.include(kernel)}(tl.program_id(0), {', '.join(arguments)})")
    else:
        loop = scope.block.nested(f"for block in range(tl.program_id(0), {scope.size(blocks)}, {max(workers, 1)}):")
        loop.line(f"{writer.include(kernel)}(block.to(tl.int32), {', '.join(arguments)})")
    made = writer.launch((blocks if keeps_grid else workers,), warps=kernel.warps)
    assert isinstance(made.kernel, TritonKernel)
    wrapped = dataclasses.replace(kernel, source=made.kernel.source, parameters=made.kernel.parameters)
    return dataclasses.replace(made, kernel=wrapped)
