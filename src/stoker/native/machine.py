"""Processors, as data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Machine:
    """A kind of processor.

    Code uses the architecture's baseline and `features` (by LLVM's names) and nothing else, so these are all that has
    to be checked before it runs. `cpu` only steers instruction scheduling.
    """

    name: str
    architecture: Literal["x86_64", "aarch64"]
    cpu: str
    features: frozenset[str]

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

    @property
    def lanes(self) -> int:
        """The float32 lanes of one vector register."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.architecture == "aarch64" or self.has("avx512f") else 16

    @property
    def adds_in_multipliers(self) -> bool:
        """Whether vector additions are known to take the multipliers' pipes, as on Intel's cores before Golden Cove."""
        return self.cpu in _SHARING_PIPES

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)


_SHARING_PIPES = frozenset(
    "haswell broadwell skylake skylake-avx512 cascadelake cooperlake cannonlake icelake-client icelake-server"  # noqa: SIM905
    " tigerlake rocketlake".split()
)
_V2 = frozenset({"popcnt", "sse3", "sse4.1", "sse4.2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_ARMV8 = frozenset({"neon"})
_ARMV8_2 = _ARMV8 | {"fullfp16", "lse"}
_USABLE = _V4 | {"avx512bf16", "avx512vnni", "avxvnni"} | _ARMV8_2 | {"bf16", "dotprod", "i8mm"}

MACHINES = {
    machine.name: machine
    for machine in (
        Machine("x86-64", "x86_64", "generic", frozenset()),
        Machine("x86-64-v2", "x86_64", "x86-64-v2", _V2),
        Machine("x86-64-v3", "x86_64", "x86-64-v3", _V3),
        Machine("x86-64-v4", "x86_64", "x86-64-v4", _V4),
        Machine("aarch64", "aarch64", "generic", _ARMV8),
        Machine("cortex-a57", "aarch64", "cortex-a57", _ARMV8),
        Machine("carmel", "aarch64", "carmel", _ARMV8_2),
        Machine("cortex-a78ae", "aarch64", "cortex-a78ae", _ARMV8_2 | {"dotprod"}),
    )
}


@cache
def host_machine() -> Machine:
    """The processor that this process runs on."""
    cpu = llvm.get_host_cpu_name()
    features = _USABLE & {name for name, present in llvm.get_host_cpu_features().items() if present}
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return Machine(cpu, "aarch64", cpu, features | _ARMV8)
    return Machine(cpu, "x86_64", cpu, features)
