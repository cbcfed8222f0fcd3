"""The description of a GPU kernel: all that compiling it takes, as plain data."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from stoker.loops.kernels import Kernel

ENTRY = "kernel"
"""The function of a kernel's source that is launched."""


class Parameter(NamedTuple):
    type: str
    """As Triton spells it in a signature: "*fp16", "i32", "tensordesc<fp16[64, 64]>"."""
    multiple: int = 1
    """A power of two that divides every value passed; for a pointer, its address."""


@dataclass(frozen=True)
class TritonKernel(Kernel):
    """A Python module as text. It names nothing of the model, so equal layers give equal kernels."""

    kind: str
    source: str
    parameters: tuple[Parameter, ...]
    warps: int
    stages: int
    contracts: bool
    """Whether a product and a sum may be rounded once, together."""
    cluster: int = 1
    """How many consecutive blocks run at the same time, and may wait for each other."""
    unsigned: tuple[bool, bool] = (False, False)
    """For each operand of its `tl.dot` of int8, whether the bytes are really unsigned."""
    gluon: bool = False
    """Whether it is written in Triton's lower-level language."""
    registers: int | None = None
    """The most that a thread may start with."""

    @functools.cached_property
    def symbol(self) -> str:  # type: ignore[override]
        return _symbol(self)


@dataclass(frozen=True)
class LlvmKernel(Kernel):
    """A module of LLVM IR for one thread, as `simt.thread` writes it."""

    kind: str
    source: str
    parameters: tuple[Parameter, ...]
    warps: int
    shared_bytes: int

    @functools.cached_property
    def symbol(self) -> str:  # type: ignore[override]
        return _symbol(self)


GpuKernel: TypeAlias = TritonKernel | LlvmKernel


def _symbol(kernel: GpuKernel) -> str:
    return f"{kernel.kind}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:16]}"
