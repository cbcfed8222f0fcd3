"""An NVIDIA GPU as a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stoker.caches import Cache, kernel_cache
from stoker.errors import UnsupportedError
from stoker.ir.dtypes import FLOAT32, DType
from stoker.ir.low_precision import FLOAT8
from stoker.ir.sizes import Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import LIBRARY, Bench, Candidate, Compiled, Kernel, KernelCode, Launch, Target
from stoker.loops.nests import Nest
from stoker.loops.regions import Region
from stoker.runtime import abi, cublas
from stoker.runtime.cuda import Gpu
from stoker.runtime.version import __version__
from stoker.targets.cuda import templates
from stoker.targets.cuda.bench import CudaBench
from stoker.targets.cuda.fetching import fetching_launch
from stoker.targets.cuda.gemm.cublaslt import library_candidate
from stoker.targets.cuda.gemm.operands import has_headroom
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.kernel import GpuKernel, TritonKernel
from stoker.targets.cuda.nests import nest_candidates, render_nest, side_by_side_candidates
from stoker.targets.cuda.poisoning import poison_launch
from stoker.targets.cuda.recurrence.search import recurrence_candidates
from stoker.targets.cuda.sequences import sequence_candidates
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.toolchain.background import BackgroundCompiler
from stoker.targets.cuda.toolchain.compile import Binary, compile_kernels, toolchain_digest
from stoker.targets.cuda.toolchain.ptx import SCRATCH_POINTERS

_PLAIN_OPERATIONS = 2 * 128
_RESULTS_OF_A_TILE = 128 * 128
_SPILLING = 4
"""A kernel that spills registers is taken to be so much slower, which leaves it only where nothing else comes near."""


class CudaTarget(Target):
    """Builds for `model`. Candidates are timed on `gpu`; with none, their estimated cost decides."""

    device = "cuda"
    candidates_at_level = (1, 2, 4, 6, 16, 1000)  # Each takes a second to compile.
    # Over eight networks on an H100, the best of the first three was 1% behind the best of six, and of four 0.5%.
    rematerializes = True
    candidates_below_share = ((0.03, 3), (0.08, 4))

    def __init__(
        self, model: GpuModel, gpu: Gpu | None = None, *, tf32: bool = False, cache: Cache | None = None
    ) -> None:
        self.model, self.gpu, self._tf32 = model, gpu, tf32
        self._cache = cache or kernel_cache()
        self.architecture = model.architecture
        self.has_float8 = FLOAT8 in model.tensor_core_dtypes
        self.room_beside = _RESULTS_OF_A_TILE * model.multiprocessors
        self.identity = (
            f"{model.name}, {model.architecture}, {model.multiprocessors} multiprocessors, "
            f"toolchain {toolchain_digest()}, Stoker {__version__}{', TF32' * tf32}"
        )
        self._binaries: dict[Kernel, Binary | None] = {}
        self._last_resorts: set[Kernel] = set()
        self.background: BackgroundCompiler = BackgroundCompiler(
            lambda kernel: compile_kernels([kernel], model, (), self._cache)[0], self._binaries
        )

    def roofline(self, dtype: DType) -> tuple[float, float]:
        gpu = self.model
        is_fast = dtype in gpu.tensor_core_dtypes or (self._tf32 and bool(gpu.tensor_core_dtypes))
        each_cycle = gpu.tensor_operations * 2 / dtype.itemsize if is_fast else _PLAIN_OPERATIONS
        return each_cycle * gpu.multiprocessors * gpu.hertz, gpu.bytes_per_second

    def nest(self, nest: Nest, hints: Mapping[Symbol, int]) -> Sequence[Launch]:
        launches = render_nest(nest, hints, self.model)
        self._last_resorts.update(launch.kernel for launch in launches)
        return launches

    def candidates(self, region: Region, hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        if region.anchor is None:
            yield from side_by_side_candidates(region.nests, hints, self.model) if region.are_apart else ()
            yield from nest_candidates(region.nests, hints, self.model)
        elif region.recurrence is not None:
            yield from recurrence_candidates(region, region.recurrence, self._setting(region, hints))
        elif isinstance(region.anchor, templates.ANCHORS):
            yield from templates.candidates(region, self._setting(region, hints))
        else:
            yield from sequence_candidates(region, hints, self.model)

    def joint_candidates(self, regions: Sequence[Region], hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        if all(region.origin.pins == regions[0].origin.pins for region in regions):
            yield from templates.joint_candidates(regions, self._setting(regions[0], hints))

    def library_candidate(self, region: Region, hints: Mapping[Symbol, int]) -> Candidate | None:
        gemm = templates.plain_gemm(region, self._setting(region, hints))
        found = gemm and library_candidate(gemm)
        installed = cublas.find_cublas(self.gpu) if found and self.gpu else None
        return dataclasses.replace(found, name=f"{found.name} {installed.release}") if found and installed else None

    def premises(self, region: Region) -> object:
        return [has_headroom(x.array) for x in region.operands if x.array is not None and x.dtype == FLOAT32]

    def _setting(self, region: Region, hints: Mapping[Symbol, int]) -> Setting:
        pin = region.origin.pins.precision
        return Setting(self.model, hints, pin == "tf32" or (self._tf32 and pin != "fp32"))

    def with_fetched_sizes(
        self, launch: Launch, places: Mapping[Symbol, tuple[Buffer, int]], are_ready: bool
    ) -> Launch | None:
        wrapped = fetching_launch(launch, places, self.model, are_ready)
        if wrapped and launch.kernel in self._last_resorts:
            self._last_resorts.add(wrapped.kernel)
        return wrapped

    def poison(self, outputs: Sequence[Buffer]) -> Sequence[Launch]:
        return [poison_launch(outputs, self.model)]

    def compile(self, kernels: Sequence[Kernel]) -> Compiled:
        wanted = [kernel for kernel in dict.fromkeys(kernels) if isinstance(kernel, GpuKernel)]
        self._binaries.update(self.background.results(wanted))
        if new := [kernel for kernel in wanted if kernel not in self._binaries]:
            self._binaries.update(zip(new, compile_kernels(new, self.model, (), self._cache), strict=True))
        if any(kernel in self._last_resorts and not self._binaries[kernel] for kernel in wanted):
            raise UnsupportedError(
                f"Triton could not compile one of the model's kernels for {self.architecture}; the warning before this "
                'says why. Please report it. Meanwhile the model builds with device="cpu".'
            )
        usable = [(kernel, binary) for kernel in wanted if (binary := self._binaries[kernel])]
        pdl = self.model.has_pdl
        codes: dict[Kernel, KernelCode] = {
            kernel: KernelCode(
                number,
                kernel.symbol,
                binary.threads,
                binary.shared_bytes,
                SCRATCH_POINTERS * isinstance(kernel, TritonKernel),
                pdl,
            )
            for number, (kernel, binary) in enumerate(usable)
        }
        if LIBRARY in kernels:
            codes[LIBRARY] = KernelCode(0, abi.LIBRARY)
        return Compiled(tuple(binary.image for _, binary in usable), codes)

    def compile_spare(self, kernels: Sequence[Kernel]) -> Compiled:
        self._binaries.update(self.background.results(kernels))
        if self.model.ptx_version is not None:
            new = [
                each for each in dict.fromkeys(kernels) if isinstance(each, GpuKernel) and each not in self._binaries
            ]
            binaries = compile_kernels(new, self.model, (), self._cache, assembles=False) if new else []
            self._binaries.update(zip(new, binaries, strict=True))
        return self.compile(kernels)

    def revised_cost(self, candidate: Candidate, launches: Sequence[Launch]) -> float:
        binaries = [binary for launch in launches if (binary := self._binaries.get(launch.kernel))]
        registers = max((binary.registers for binary in binaries), default=0)
        cost = candidate.cost_with(registers) if candidate.cost_with and registers else candidate.cost
        return cost * (_SPILLING if any(binary.spills for binary in binaries) else 1)

    def listings(self, stems: Mapping[Kernel, Path]) -> Mapping[Kernel, Mapping[str, str]]:
        kernels = [kernel for kernel in stems if isinstance(kernel, GpuKernel)]
        # The drivers that compile PTX themselves are too old for the line information of inlined functions.
        if self.model.ptx_version is None:
            files = [f"{stems[kernel]}.py" for kernel in kernels]
            self._binaries.update(zip(kernels, compile_kernels(kernels, self.model, files, self._cache), strict=True))
        images = zip(kernels, self.compile(kernels).images, strict=True)
        return {
            kernel: {".py" if isinstance(kernel, TritonKernel) else ".ll": kernel.source, ".ptx": image.ptx}
            for kernel, image in images
        }

    def bench(self, sizes: Mapping[Symbol, int]) -> Bench | None:
        return None if self.gpu is None else CudaBench(self.compile, self.gpu, sizes)
