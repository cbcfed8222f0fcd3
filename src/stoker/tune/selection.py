"""Letting a caller narrow the tactics that compete for each layer, and learn which won."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from stoker.ir.sizes import Symbol
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Region

Run = tuple[Region, ...]


class Selector(Protocol):
    def select(
        self, run: Run, point: int, hints: Mapping[Symbol, int], candidates: Sequence[Candidate]
    ) -> Sequence[Candidate]:
        """Those of the candidates that may compete for these regions at these sizes: at least one."""

    def report(self, winner: Callable[[Run, int], str]) -> None:
        """Called after the last `select` of a program, with a way to ask for the tactic that was taken."""
