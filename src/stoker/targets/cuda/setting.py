"""What every template is told, and the parts of a kernel that they all write alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.writer import KernelWriter

SUPPORT = "stoker.targets.cuda.device.support"
VECTOR_BYTES = 16
LINE_BYTES = 128
"""The widest load. Only rows that start on a multiple of it are copied ahead of their use."""


@dataclass(frozen=True)
class Setting:
    gpu: GpuModel
    hints: Mapping[Symbol, int]
    tf32: bool = False
    """Whether tensor cores may round float32 operands to ten bits."""

    def hint(self, size: Size) -> int:
        return max(size_hint(size, self.hints), 1)

    def lengthened(self, rows: Size, count: int) -> Setting:
        """With `count` for the hint of whichever size can add most rows."""
        longest = max(sizes.symbols_of([rows]), key=lambda symbol: (symbol.high, symbol.serial))
        return replace(self, hints={**self.hints, longest: int(min(count, longest.high))})

    def writer(self, kind: str, guard: Guard | None, *, yields: bool = False) -> KernelWriter:
        """A kernel that calls `wait` by itself. With no guard, it takes any sizes and addresses."""
        int32, aligned = guard is not None, guard.aligned if guard else ()
        return KernelWriter(kind, self.gpu, int32=int32, aligned=aligned, waits_first=False, yields=yields)


def last_resort(name: str, launches: Callable[[], Sequence[Launch]]) -> Candidate:
    """A candidate for whatever fails the others' guards. It is never timed."""
    return Candidate(f"{name}, any size", launches, math.inf, is_fallback=True)


def for_any_rows(few: Candidate, many: Candidate, is_few: Size, like: Candidate) -> Candidate:
    """Both under the name and estimate of one. The launches of whichever is not wanted have empty grids."""

    def only_if(wanted: Size, candidate: Candidate) -> list[Launch]:
        return [replace(launch, grid=(launch.grid[0] * wanted, *launch.grid[1:])) for launch in candidate.launches()]

    aligned = tuple(dict.fromkeys((*few.guard.aligned, *many.guard.aligned)))
    guard = Guard(sizes.select(is_few, few.guard.condition, many.guard.condition), aligned)
    return Candidate(
        like.name,
        lambda: [*only_if(is_few, few), *only_if(1 - is_few, many)],
        like.cost,
        guard,
        few.workspace + many.workspace,
    )
