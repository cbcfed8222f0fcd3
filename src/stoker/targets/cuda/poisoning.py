"""The kernel that overwrites a run's outputs if an earlier kernel has reported a fault."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch
from stoker.runtime.tables import poison_value
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.writer import KernelWriter

_BLOCK = 128


def poison_launch(outputs: Sequence[Buffer], gpu: GpuModel) -> Launch:
    """One block does it all: the status word lies in host memory, and nearly always there is nothing to write."""
    writer = KernelWriter("poison", gpu, int32=False)
    parameters, block = writer.parameters, writer.body.block
    block.line(f"faulty = tl.load({parameters.status()}, volatile=True) != 0")
    for output in outputs:
        element = f"tl.int{8 * output.dtype.itemsize}"
        bits = int.from_bytes(poison_value(output.dtype).tobytes(), "little", signed=True)
        start = f"{parameters.pointer(output)}.to(tl.pointer_type({element}))"
        count = block.value(f"faulty.to(tl.int64) * {parameters.size(output.count)}")
        fill = f"tl.full([{_BLOCK}], {bits}, {element})"
        offsets = f"(first + tl.arange(0, {_BLOCK}))"
        loop = block.nested(f"for first in range(0, {count}, {_BLOCK}):")
        loop.line(f"tl.store({start} + {offsets}, {fill}, {offsets} < {count})")
    return writer.launch((1,), warps=1)
