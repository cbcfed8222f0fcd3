"""What code generation needs to know about a GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from stoker.errors import OptionError
from stoker.ir.dtypes import BFLOAT16, FLOAT16, INT8, DType
from stoker.runtime import cuda

_KIB, _MIB = 1 << 10, 1 << 20
_LAUNCH_SECONDS = 1.2e-6
_TENSOR_OPERATIONS = {80: 2048, 87: 2048, 90: 4096, 100: 8192, 103: 8192, 110: 8192, 120: 512}
_REGISTERS = 1 << 16
_SHARED_KIB = {53: 64, 60: 64, 61: 96, 62: 64}
"""Of a multiprocessor, where one block may not have it all."""
_TENSOR_CORES_SINCE = {FLOAT16: 80, BFLOAT16: 80, INT8: 80, np.dtype(ml_dtypes.float8_e4m3fn): 89}


@dataclass(frozen=True)
class GpuModel:
    name: str
    sm: int
    multiprocessors: int
    shared_bytes_per_block: int
    bytes_per_second: float
    """Of its memory, roughly. It only orders candidates."""
    hertz: float
    """The clock that it keeps under load."""
    l2_bytes: int
    ptx_version: int | None = None
    """Ten times the newest PTX version that its driver reads, where that is too old to load Triton's own cubins."""

    @property
    def architecture(self) -> str:
        return f"sm_{self.sm}"

    @functools.cached_property
    def tensor_core_dtypes(self) -> frozenset[DType]:
        """Triton reaches no tensor core before Ampere's."""
        return frozenset(dtype for dtype, since in _TENSOR_CORES_SINCE.items() if self.sm >= since)

    @property
    def has_pdl(self) -> bool:
        return self.sm >= 90

    @property
    def has_tma(self) -> bool:
        """Hopper's TMA, and the clusters of blocks that came with it."""
        return self.sm >= 90 and self.ptx_version is None

    @property
    def float_lanes(self) -> int:
        """How many float32 multiply-adds a multiprocessor does in a cycle."""
        return 64 if self.sm in (60, 70, 72, 75, 80) else 128

    @property
    def shared_bytes_per_cycle(self) -> int:
        return 64 if self.sm == 75 else 128

    def resident_blocks(self, warps: int, registers: int, shared_bytes: int) -> int:
        """How many blocks a multiprocessor before Ampere holds at once; 0 if one is too large."""
        held = warps * 32 * (registers + -registers % 8)
        if shared_bytes > self.shared_bytes_per_block or (self.sm in (53, 62) and 2 * held > _REGISTERS):
            return 0
        memory = _SHARED_KIB.get(self.sm, 0) * _KIB or self.shared_bytes_per_block
        return min(_REGISTERS // held, memory // max(shared_bytes, 1), (32 if self.sm == 75 else 64) // warps, 16)

    @property
    def tensor_operations(self) -> int:
        """How many FP16 operations a multiprocessor's tensor cores do in a cycle."""
        return _TENSOR_OPERATIONS.get(self.sm, 1024)

    @property
    def gains_by_3xtf32(self) -> bool:
        """Whether three products in TF32, at half FP16's rate, beat one by 128 plain multipliers."""
        return self.sm >= 80 and self.tensor_operations / 2 / 3 > 2 * 128

    @property
    def has_packed_conversion(self) -> bool:
        """Whether one quick instruction, F2IP, rounds two floats and saturates them to bytes."""
        return self.sm >= 86

    @property
    def has_fast_tanh(self) -> bool:
        return self.sm >= 75

    def seconds_to_move(self, count: int) -> float:
        """An estimate for a kernel that is bound by this many bytes."""
        return _LAUNCH_SECONDS + count / self.bytes_per_second


GPUS = {
    gpu.architecture: gpu
    for gpu in (
        GpuModel("Jetson Nano", 53, 1, 48 * _KIB, 25e9, 0.92e9, 256 * _KIB, ptx_version=63),
        GpuModel("P100", 60, 56, 48 * _KIB, 732e9, 1.48e9, 4 * _MIB),
        GpuModel("GeForce GTX 1080", 61, 20, 48 * _KIB, 320e9, 1.73e9, 2 * _MIB),
        GpuModel("Jetson TX2", 62, 2, 48 * _KIB, 58e9, 1.3e9, 512 * _KIB, ptx_version=63),
        GpuModel("V100", 70, 80, 96 * _KIB, 900e9, 1.53e9, 6 * _MIB),
        GpuModel("Jetson Xavier", 72, 8, 96 * _KIB, 137e9, 1.38e9, 512 * _KIB, ptx_version=63),
        GpuModel("T4", 75, 40, 64 * _KIB, 320e9, 1.59e9, 4 * _MIB),
        GpuModel("A100", 80, 108, 163 * _KIB, 1555e9, 1.41e9, 40 * _MIB),
        GpuModel("A10", 86, 72, 99 * _KIB, 600e9, 1.7e9, 6 * _MIB),
        GpuModel("Jetson Orin", 87, 16, 163 * _KIB, 205e9, 1.3e9, 4 * _MIB, ptx_version=74),
        GpuModel("L4", 89, 58, 99 * _KIB, 300e9, 2.04e9, 48 * _MIB),
        GpuModel("H100", 90, 132, 227 * _KIB, 3350e9, 1.7e9, 50 * _MIB),
        GpuModel("B200", 100, 148, 227 * _KIB, 8000e9, 1.7e9, 126 * _MIB),
        GpuModel("B300", 103, 148, 227 * _KIB, 8000e9, 1.7e9, 126 * _MIB),
        GpuModel("Jetson Thor", 110, 20, 227 * _KIB, 273e9, 1.57e9, 32 * _MIB),
        GpuModel("GeForce RTX 5090", 120, 170, 99 * _KIB, 1790e9, 2.41e9, 96 * _MIB),
        GpuModel("GB10", 121, 48, 99 * _KIB, 273e9, 2.4e9, 24 * _MIB),
    )
}
"""A typical GPU of each architecture, for building where there is none."""

# The first driver of each release, and the PTX version that it reads. From CUDA 12 on, cubins load.
_PTX_OF_DRIVER = {10000: 63, 11000: 70, 11010: 71, 11040: 74, 11080: 78, 12000: None}


def gpu_named(architecture: str) -> GpuModel:
    if architecture not in GPUS:
        raise OptionError(f"there is no GPU architecture '{architecture}'. Choose one of {', '.join(GPUS)}.")
    return GPUS[architecture]


def with_nearest_ptx(gpu: GpuModel) -> GpuModel:
    """For a GPU that the compiler does not know: Ampere's PTX, or an older one, which any later driver compiles."""
    sm = max((known.sm for known in GPUS.values() if known.sm <= min(gpu.sm, 86)), default=gpu.sm)
    return replace(gpu, sm=sm, ptx_version=gpu.ptx_version or _PTX_OF_DRIVER[11040])


def describe_gpu(gpu: cuda.Gpu) -> GpuModel:
    """The GPU of this machine."""
    typical = min(GPUS.values(), key=lambda known: abs(known.sm - gpu.sm))
    release = max(version for version in _PTX_OF_DRIVER if version <= gpu.driver.version)
    shared_bytes = max(gpu.shared_bytes_per_block, 48 * _KIB)
    return replace(
        typical,
        name=gpu.name,
        sm=gpu.sm,
        multiprocessors=gpu.multiprocessors,
        shared_bytes_per_block=shared_bytes,
        ptx_version=_PTX_OF_DRIVER[release],
    )
