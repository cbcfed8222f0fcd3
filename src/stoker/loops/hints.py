"""Size hints: the usual values of sizes. They steer choices of speed, and never decide what is correct."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.scalars import extent_of


def size_hint(size: Size, hints: Mapping[Symbol, int]) -> int:
    return sizes.evaluate(size, hints)


def count_hint(axes: Iterable[Symbol], hints: Mapping[Symbol, int]) -> int:
    return size_hint(sizes.product(map(extent_of, axes)), hints)
