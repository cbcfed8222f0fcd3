"""What every template is told, and the parts of a kernel that they all write alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stoker.ir.sizes import Size, Symbol
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.writer import KernelWriter

SUPPORT = "stoker.targets.cuda.device.support"
VECTOR_BYTES = 16
"""The widest load. Only rows that start on a multiple of it are copied ahead of their use."""


@dataclass(frozen=True)
class Setting:
    gpu: GpuModel
    hints: Mapping[Symbol, int]
    tf32: bool = False
    """Whether tensor cores may round float32 operands to ten bits."""

    def hint(self, size: Size) -> int:
        return max(size_hint(size, self.hints), 1)

    def writer(self, kind: str, guard: Guard | None) -> KernelWriter:
        """A kernel that calls `wait` by itself. With no guard, it takes any sizes and addresses."""
        aligned = guard.aligned if guard else ()
        return KernelWriter(kind, self.gpu, int32=guard is not None, aligned=aligned, waits_first=False)


def last_resort(name: str, launches: Callable[[], Sequence[Launch]]) -> Candidate:
    """A candidate for whatever fails the others' guards. It is never timed."""
    return Candidate(f"{name}, any size", launches, math.inf, is_fallback=True)
