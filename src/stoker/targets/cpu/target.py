"""The CPU as a target."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stoker.caches import Cache, kernel_cache
from stoker.ir import sizes
from stoker.ir.dtypes import DType
from stoker.ir.primitives import NMS, Sort
from stoker.ir.sizes import Symbol
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Bench, Candidate, Compiled, Image, Kernel, KernelCode, Launch, Target
from stoker.loops.nests import Nest
from stoker.loops.partials import long_reductions
from stoker.loops.regions import Region
from stoker.native import Machine, compile_assembly, host_machine
from stoker.native.batches import Unit, compile_objects
from stoker.native.lines import with_line_information
from stoker.runtime.host import default_threads
from stoker.runtime.version import __version__
from stoker.targets.cpu import templates
from stoker.targets.cpu.bench import CpuBench
from stoker.targets.cpu.kernel import CpuKernel
from stoker.targets.cpu.nests import render_nest
from stoker.targets.cpu.nms import nms_launch
from stoker.targets.cpu.setting import CYCLE
from stoker.targets.cpu.sorting import sort_launch

_BYTES_PER_SECOND = 5e9
_CHUNK_ELEMENTS, _SHORTEST_CHUNK = 4096, 32
"""A chunk is read a second time from the first-level cache."""


class CpuTarget(Target):
    """Builds for `machine`. `threads` is the number that kernels are tuned for; they are right for any."""

    device = "cpu"
    estimate_error = 1.6

    def __init__(self, machine: Machine, threads: int = 1, cache: Cache | None = None) -> None:
        self.machine = machine
        self.threads = threads
        self._cache = cache or kernel_cache()
        self._objects: dict[CpuKernel, bytes] = {}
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
        if isinstance(region.anchor, Sort | NMS):
            yield Candidate("heap", lambda: [self._heap_launch(region)], cost=0)
        elif region.anchor is None:
            yield from self._in_chunks(region.nests, hints)
        else:
            yield from templates.candidates(region, templates.Setting(self.machine, self.threads, hints))

    def _in_chunks(self, nests: Sequence[Nest], hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        if long := len(nests) == 1 and long_reductions(nests[0], hints):
            beside = max(size_hint(long.side_by_side, hints), 1)
            length = 1 << max(_CHUNK_ELEMENTS // beside, _SHORTEST_CHUNK).bit_length() - 1
            if size_hint(long.length, hints) >= 2 * length or long.beside:
                stages = long.in_chunks(length)
                yield Candidate(
                    f"chunked {length}",
                    lambda: [launch for nest in stages for launch in self.nest(nest, hints)],
                    cost=0,
                    workspace=sizes.total(item.buffer.nbytes for item in stages[0].stores),
                )

    def joint_candidates(self, regions: Sequence[Region], hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        yield from templates.joint_candidates(regions, templates.Setting(self.machine, self.threads, hints))

    def premises(self, region: Region) -> object:
        return templates.premises(region, self.machine)

    def _heap_launch(self, region: Region) -> Launch:
        operands = [operand.placement for operand in region.operands]
        if isinstance(region.anchor, Sort):
            return sort_launch(self.machine, operands[0], region.result, descending=region.anchor.descending)
        boxes, scores, overlap, floor = operands
        return nms_launch(self.machine, boxes, scores, overlap, floor, region.result)

    def compile(self, kernels: Sequence[Kernel]) -> Compiled:
        # An object for each kernel lets an engine keep just the tuner's winners without compiling them again.
        wanted = [kernel for kernel in dict.fromkeys(kernels) if isinstance(kernel, CpuKernel)]
        if new := list({each for kernel in wanted for each in (kernel, *kernel.callees) if each not in self._objects}):
            units, processes = [Unit(each.text, each.quick) for each in new], min(self.threads, default_threads())
            self._objects.update(zip(new, compile_objects(units, self.machine, self._cache, processes), strict=True))
        images = (Image(self._objects[x], callees=tuple(self._objects[each] for each in x.callees)) for x in wanted)
        return Compiled(tuple(images), {kernel: KernelCode(at, kernel.symbol) for at, kernel in enumerate(wanted)})

    def listings(self, stems: Mapping[Kernel, Path]) -> Mapping[Kernel, Mapping[str, str]]:
        units: dict[CpuKernel, Unit] = {}
        for kernel in (kernel for kernel in stems if isinstance(kernel, CpuKernel)):
            line = 1
            for each in (kernel, *kernel.callees):
                units[each] = Unit(with_line_information(each.text, Path(f"{stems[kernel]}.ll"), line), each.quick)
                line += each.text.count("\n") + 1
        self._objects.update(
            zip(units, compile_objects(list(units.values()), self.machine, self._cache, 1), strict=True)
        )
        assembly = functools.cache(lambda kernel: compile_assembly(kernel.text, self.machine, quick=kernel.quick))
        return {
            kernel: {
                ".ll": "\n".join(each.text for each in (kernel, *kernel.callees)),
                ".s": "\n".join(map(assembly, (kernel, *kernel.callees))),
            }
            for kernel in stems
            if isinstance(kernel, CpuKernel)
        }

    def bench(self, sizes: Mapping[Symbol, int]) -> Bench | None:
        host = host_machine()
        runs_here = self.machine.architecture == host.architecture and self.machine.features <= host.features
        return CpuBench(self.compile, sizes, self.threads) if runs_here else None
