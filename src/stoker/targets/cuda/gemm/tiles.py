"""How a GEMM is cut into blocks."""

from __future__ import annotations

import enum
from typing import NamedTuple


class SplitK(enum.Enum):
    """How split-K's blocks meet. Either way, the parts are added in a fixed order."""

    CLUSTER = "in a cluster"
    KERNEL = "by a second kernel"


class Tile(NamedTuple):
    """A block computes `m` by `n` results, `k` terms at a time, with `stages` of them on their way.

    With `tma`, a `box` gives the tile's extent along each of M's axes. With `consumers`, so many groups of `warps` only
    multiply, and a producer only loads. They take tiles in ping-pong, or each one of a tile's `subtiles` along M. With
    `persistent_blocks`, that many blocks stay resident and take tile after tile. With `multicast`, so many blocks form
    a cluster along M, and each step of B is fetched once for them all. A `direct` epilogue loads and stores
    from registers, which leaves shared memory to the stages.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    split_k: int = 1
    split: SplitK = SplitK.KERNEL
    tma: bool = False
    box: tuple[int, ...] = ()
    consumers: int = 0
    subtiles: int = 1
    persistent_blocks: int = 0
    gates: int = 1
    multicast: int = 1
    direct: bool = False

    @property
    def columns(self) -> int:
        """Of B: `n` for each gate."""
        return self.n * self.gates

    @property
    def subtile(self) -> tuple[int, ...]:
        """The extents of the rows that are copied at once."""
        extents = self.box or (self.m,)
        return tuple(n // self.subtiles if axis == self.cut_axis else n for axis, n in enumerate(extents))

    @property
    def cut_axis(self) -> int:
        """The one along which subtiles follow each other: the outermost that is long enough."""
        return next((axis for axis, n in enumerate(self.box) if n > 1), 0)

    @property
    def ping_pong(self) -> int:
        """How many tiles a block works on at a time."""
        return max(self.consumers // self.subtiles, 1)

    def __str__(self) -> str:
        m = f"({'x'.join(map(str, self.box))})" if self.box else self.m
        return "".join(
            [
                f"{m}x{self.columns}x{self.k} w{self.warps} s{self.stages}",
                " tma" * self.tma,
                " warp-specialized" * bool(self.consumers),
                " ping-pong" * (self.ping_pong > 1),
                f" cooperative {self.subtiles}" * (self.subtiles > 1),
                " persistent" * bool(self.persistent_blocks),
                " multicast" * (self.multicast > 1),
                " direct" * self.direct,
                f" split-K {self.split_k} {self.split.value}" * (self.split_k > 1),
            ]
        )


class Part(NamedTuple):
    start: int
    length: int
    gate: int = 0


def parts(count: int) -> list[Part]:
    """The powers of two that make up a number. Triton's blocks have no other lengths."""
    lengths = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [Part(sum(lengths[:place]), length) for place, length in enumerate(lengths)]


def b_parts(tile: Tile) -> list[Part]:
    """Each has an accumulator of its own. A part's gates stand together."""
    return [part._replace(gate=gate) for part in parts(tile.n) for gate in range(tile.gates)]
