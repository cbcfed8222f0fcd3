"""What a target gives back for a region."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from stoker.ir import sizes
from stoker.ir.dtypes import Array, DType
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.nests import Nest
from stoker.loops.regions import Region
from stoker.loops.scalars import Fault

THREADS = Symbol("threads", 1, 4096)
"""How many threads run the CPU's kernels. It may size scratch memory and tasks, but never change a result."""


class Kernel:
    """A target's description of machine code. Subclasses are hashable, and equal kernels are compiled once."""

    symbol: str
    """Its name in the machine code, and so in a profiler. It ends in a digest of its source."""


class _Library(Kernel):
    symbol = "library"


LIBRARY: Kernel = _Library()
"""Stands for a call of the target's library. Its code is in no engine, and the machine that runs one may lack it."""


@dataclass(frozen=True)
class Status:
    """As an argument: the address of the run's 32-bit status word, where a kernel writes a `Fault`'s code."""


@dataclass(frozen=True)
class TensorMap:
    """As an argument: a tiled TMA descriptor, passed by value. Axes are outermost first; strides are in elements."""

    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape
    box: tuple[int, ...]
    swizzle_bytes: int
    rounds_to_tf32: bool = False
    is_for_blackwell: bool = False

    @property
    def element_code(self) -> int:
        """A CUtensorMapDataType: TFLOAT32, or one of the element's size, since a copy ignores what the bits mean."""
        return 11 if self.rounds_to_tf32 else {1: 0, 2: 1, 4: 2, 8: 4}[self.buffer.dtype.itemsize]

    @property
    def swizzle_code(self) -> int:
        return (0, 32, 64, 128).index(self.swizzle_bytes)

    @property
    def cleared_bits(self) -> Size:
        """Of the descriptor's second word. On Blackwell the driver may set bit 85 for a tensor under 128 KB, which
        then faults now and then. This is the workaround in the release notes of NVIDIA's driver 595.
        """
        if not self.is_for_blackwell:
            return 0
        last = sizes.dot([extent - 1 for extent in self.shape], self.strides)
        return sizes.less(last * self.buffer.dtype.itemsize, 128 << 10) * (1 << 21)


Argument: TypeAlias = Buffer | Size | Fault | Status | TensorMap
"""All but a tensor map take one 8-byte slot, little-endian, of which a kernel may read just the low half."""


@dataclass(frozen=True)
class Launch:
    """`grid` is the number of tasks on a CPU, or up to three numbers of blocks on a GPU. An empty grid is skipped."""

    kernel: Kernel
    arguments: tuple[Argument, ...]
    grid: Shape


@dataclass(frozen=True)
class Guard:
    """When a candidate may run: the condition on sizes is 1, and these inputs and outputs are aligned to 16 bytes."""

    condition: Size = 1
    aligned: tuple[Buffer, ...] = ()
    needs_library: bool = False

    @property
    def always_holds(self) -> bool:
        return self.condition == 1 and not self.aligned and not self.needs_library


@dataclass(frozen=True)
class Candidate:
    """One way to run a region. Writing its kernels is put off until `launches` is called.

    `name` tells it from the other candidates of regions with that `key`, and is what the timing cache stores.
    `cost` estimates seconds: it orders the candidates, and picks one where nothing can be timed.
    Scratch memory is any temporary buffer that only these launches mention; `workspace` is its size in bytes.
    """

    name: str
    launches: Callable[[], Sequence[Launch]]
    cost: float
    guard: Guard = Guard()
    workspace: Size = 0
    tolerance: float = 0.0
    """Error allowed beyond that of the operands' type, as a share of the result's range."""
    is_fallback: bool = False
    """It was not made for this anchor or these sizes, and is there so that the layer can always run."""
    cost_with: Callable[[int], float] | None = None
    """On a GPU: the estimate, given the registers that a thread turned out to need."""
    takes_few_rows: bool = False
    """Its guard fails at ordinary sizes, so what runs then must be tuned too."""


@dataclass(frozen=True)
class KernelCode:
    """A compiled kernel: `symbol` in the image of that number. The other fields are for GPUs."""

    image: int
    symbol: str
    threads: int = 0
    shared_bytes: int = 0
    null_arguments: int = 0
    """How many null pointers follow the launch's own arguments."""
    dependent_launch: bool = False
    """The kernel waits by itself for the one before it, and so may be launched early."""


@dataclass(frozen=True)
class Image:
    """An ELF object for a CPU. For a GPU, a cubin, which may be empty, and the PTX that it came from."""

    binary: bytes
    ptx: str = ""
    callees: tuple[bytes, ...] = ()
    """The objects that a CPU's must be linked with."""


@dataclass(frozen=True)
class Compiled:
    images: tuple[Image, ...]
    kernels: Mapping[Kernel, KernelCode] = field(default_factory=dict)


class Bench(abc.ABC):
    """Runs launches for the tuner, outside any plan. The buffers keep their memory and contents between calls."""

    @abc.abstractmethod
    def write(self, buffer: Buffer, content: Array) -> None:
        """Fill a buffer with a flat array. One that is never written gets memory when a launch first mentions it."""

    @abc.abstractmethod
    def read(self, buffer: Buffer) -> Array: ...

    def poison(self, buffer: Buffer, count: int) -> None:
        """Set every bit of a buffer of `count` elements, so that one that a kernel leaves out is seen."""
        self.write(buffer, np.full(count * buffer.dtype.itemsize, 0xFF, np.uint8).view(buffer.dtype))

    @abc.abstractmethod
    def run(self, launches: Sequence[Launch]) -> None: ...

    @abc.abstractmethod
    def time(self, contenders: Sequence[Sequence[Launch]]) -> list[float]:
        """The seconds that each takes, as it would inside a model, measured in turns."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Background(Protocol):
    """Compiles kernels ahead of their use, in the order given. `Target.compile` waits for them."""

    def start(self, kernels: Sequence[Kernel]) -> None: ...

    def stop(self) -> None:
        """Forgets those that have not been begun."""


class Target(abc.ABC):
    """A processor to build for."""

    device: str
    """"cpu" or "cuda"."""
    architecture: str
    """Such as "x86-64-v3" or "sm_90"."""
    identity: str
    """All that timings depend on: the model of the processor, the threads, the version of the templates."""
    candidates_at_level = (1, 4, 8, 16, 32, 1000)
    """How many of a region's candidates are timed at each optimization level."""
    candidates_below_share: Sequence[tuple[float, int]] = ()
    """Up to the default level, layers with less than each share of the estimated time get only so many."""
    estimate_error = math.inf
    """Up to the default level, a candidate that is estimated to be so many times slower than another is not tried."""
    background: Background | None = None
    """None where compiling would disturb the timings."""
    has_float8: bool = False
    rematerializes: bool = False
    """Whether computing a normalisation again costs less than storing it; see `optimize.rematerialization`."""
    room_beside: int = 0
    """Layers with up to so many results leave enough of the processor idle to run side by side."""

    @abc.abstractmethod
    def roofline(self, dtype: DType) -> tuple[float, float]:
        """Roughly the most operations a second in products of this type, and bytes a second from memory."""

    @abc.abstractmethod
    def nest(self, nest: Nest, hints: Mapping[Symbol, int]) -> Sequence[Launch]:
        """Render a nest so that it is right for any sizes and addresses, and fast near the hinted sizes."""

    @abc.abstractmethod
    def candidates(self, region: Region, hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        """What may beat the region's plain nests, which the tuner adds by itself.

        Where the region has no nests, at least one candidate must have no guard.
        """

    def joint_candidates(self, regions: Sequence[Region], hints: Mapping[Symbol, int]) -> Iterator[Candidate]:
        """Ways to run two or three consecutive regions as one. What each writes, only the next one reads."""
        yield from ()

    def premises(self, region: Region) -> object:
        """All that any tactic concludes from the `array` of an operand. New weights must leave it as it is."""
        return None

    def library_candidate(self, region: Region, hints: Mapping[Symbol, int]) -> Candidate | None:
        """A call of the `LIBRARY` that does all of the region's work, if that is installed."""
        return None

    def with_fetched_sizes(
        self, launch: Launch, places: Mapping[Symbol, tuple[Buffer, int]], are_ready: bool
    ) -> Launch | None:
        """The same work, by a kernel of a fixed grid that loads these symbols from their places in int64 buffers.

        None if the host has to know them. They `are_ready` if no kernel of the run writes them.
        """
        return None

    def poison(self, outputs: Sequence[Buffer]) -> Sequence[Launch]:
        """Overwrites the outputs if the status word is set, on a processor whose faults the host learns of late."""
        return ()

    @abc.abstractmethod
    def compile(self, kernels: Sequence[Kernel]) -> Compiled:
        """Compile kernels, side by side where that helps, and remember them for later calls.

        One that the processor cannot hold, for its shared memory say, is left out of the result.
        """

    def revised_cost(self, candidate: Candidate, launches: Sequence[Launch]) -> float:
        """The candidate's estimate, in the light of what compiling its launches has shown."""
        return candidate.cost

    def compile_spare(self, kernels: Sequence[Kernel]) -> Compiled:
        """As `compile`, for kernels whose `revised_cost` nobody will ask for."""
        return self.compile(kernels)

    @abc.abstractmethod
    def listings(self, stems: Mapping[Kernel, Path]) -> Mapping[Kernel, Mapping[str, str]]:
        """Each kernel's source and code as text, by suffix. From now on its code refers to the lines at that stem."""

    @abc.abstractmethod
    def bench(self, sizes: Mapping[Symbol, int]) -> Bench | None:
        """A bench at these sizes, or None if this machine cannot run the target's code."""
