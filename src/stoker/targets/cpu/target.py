"""The CPU as a target."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from stoker.ir.dtypes import DType
from stoker.ir.primitives import Sort, Suppress
from stoker.ir.sizes import Symbol
from stoker.loops.kernels import Bench, Candidate, Compiled, Image, Kernel, KernelCode, Launch, Target
from stoker.loops.nests import Nest
from stoker.loops.regions import Region
from stoker.native import Machine, compile_assembly, compile_object, host_machine
from stoker.runtime.version import __version__
from stoker.targets.cpu import templates
from stoker.targets.cpu.bench import CpuBench
from stoker.targets.cpu.kernel import CpuKernel
from stoker.targets.cpu.nests import render_nest
from stoker.targets.cpu.setting import CYCLE
from stoker.targets.cpu.sorting import sort_launch, suppress_launch

_BYTES_PER_SECOND = 5e9


class CpuTarget(Target):
    """Builds for `machine`. `threads` is the number that kernels are tuned for; they are right for any."""

    device = "cpu"
    estimate_error = 1.6

    def __init__(self, machine: Machine, threads: int = 1) -> None:
        self.machine = machine
        self.threads = threads
        self.architecture = machine.name
        self.identity = f"{machine.cpu} {','.join(sorted(machine.features))} threads={threads} stoker={__version__}"

    def roofline(self, dtype: DType) -> tuple[float, float]:
        """Two threads may be one core's, so each is given one multiplier."""
        return 2 * self.machine.lanes * self.threads / CYCLE, _BYTES_PER_SECOND * min(self.threads, 4)

    def nest(self, nest: Nest, hints: Mapping[Symbol, int]) -> Sequence[Launch]:
        return render_nest(nest, self.machine, hints)

    def nest_at_load(self, nest: Nest, hints: Mapping[Symbol, int]) -> Sequence[Launch]:
        return render_nest(nest, self.machine, hints, runs_once=True)

    def candidates(self, region: Region, hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        if isinstance(region.anchor, Sort | Suppress):
            yield Candidate("heap", lambda: [self._heap_launch(region)], cost=0)
        else:
            yield from templates.candidates(region, templates.Setting(self.machine, self.threads, hints))

    def joint_candidates(self, regions: Sequence[Region], hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        yield from templates.joint_candidates(regions, templates.Setting(self.machine, self.threads, hints))

    def _heap_launch(self, region: Region) -> Launch:
        operands = [operand.placement for operand in region.operands]
        if isinstance(region.anchor, Sort):
            return sort_launch(self.machine, operands[0], region.result, descending=region.anchor.descending)
        boxes, scores, overlap, floor = operands
        return suppress_launch(self.machine, boxes, scores, overlap, floor, region.result)

    def compile(self, kernels: Sequence[Kernel]) -> Compiled:
        # An object for each kernel lets an engine keep just the tuner's winners without compiling them again.
        images: list[Image] = []
        codes: dict[Kernel, KernelCode] = {}
        for kernel in dict.fromkeys(kernels):
            assert isinstance(kernel, CpuKernel)
            codes[kernel] = KernelCode(len(images), kernel.symbol)
            images.append(_compile(kernel, self.machine))
        return Compiled(tuple(images), codes)

    def listings(self, stems: Mapping[Kernel, Path]) -> Mapping[Kernel, Mapping[str, str]]:
        return {
            kernel: {".ll": kernel.text, ".s": compile_assembly(kernel.text, self.machine, quick=kernel.quick)}
            for kernel in stems
            if isinstance(kernel, CpuKernel)
        }

    def bench(self, sizes: Mapping[Symbol, int]) -> Bench | None:
        host = host_machine()
        runs_here = self.machine.architecture == host.architecture and self.machine.features <= host.features
        return CpuBench(self.compile, sizes, self.threads) if runs_here else None


@lru_cache(maxsize=4096)
def _compile(kernel: CpuKernel, machine: Machine) -> Image:
    callees = tuple(_compile(callee, machine).binary for callee in kernel.callees)
    return Image(compile_object(kernel.text, machine, quick=kernel.quick), callees=callees)
