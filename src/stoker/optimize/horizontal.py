"""Horizontal fusion: the small regions that prepare an attention's operands share a launch where they can.

In a decoder's step these rotate the query and the key, and write to the cache. Each takes less time than its launch.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stoker.ir.sizes import Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.hints import size_hint
from stoker.loops.regions import Region
from stoker.loops.steps import Barrier, Branch, Check, Repeat, Reuse, Step
from stoker.optimize.regions import NestRegion, SideBySide


def fuse_horizontally(steps: Sequence[Step], hints: Mapping[Symbol, int], room: int) -> tuple[Step, ...]:
    """A region with more than `room` results keeps the processor busy by itself."""

    def is_small(step: Step) -> bool:
        if not isinstance(step, NestRegion) or not (step.are_apart or len(step.nests) == 1):
            return False
        return not any(nest.reductions or nest.ordered or size_hint(nest.work, hints) > room for nest in step.nests)

    def inside(body: Sequence[Step]) -> tuple[Step, ...]:
        return fuse_horizontally(body, hints, room)

    done: list[Step] = []
    stretch: list[Step] = []
    for step in steps:
        is_skipped = bool(stretch) and isinstance(stretch[-1], Reuse)
        if is_skipped or isinstance(step, Barrier | Reuse | Check) or is_small(step):
            stretch.append(step)
            continue
        if isinstance(step, Branch):
            step = dataclasses.replace(step, then=inside(step.then), otherwise=inside(step.otherwise))
        elif isinstance(step, Repeat):
            step = dataclasses.replace(step, body=inside(step.body))
        done += [*(_in_waves(stretch) if isinstance(step, Region) and step.scores else stretch), step]
        stretch = []
    return (*done, *stretch)


def _in_waves(stretch: Sequence[Step]) -> Sequence[Step]:
    """First the checks and the copies that a run in place skips. Then each region as early as its operands allow."""
    ordered: list[Step] = []
    waves: dict[NestRegion, int] = {}
    for before, step in zip([Barrier(), *stretch], stretch, strict=False):
        if isinstance(before, Reuse) and any(before.target in region.writes for region in waves):
            return stretch
        if isinstance(step, NestRegion) and not isinstance(before, Reuse):
            waves[step] = 0
        elif not isinstance(step, Barrier):
            ordered.append(step)
    barrier = [Barrier()] if any(isinstance(step, Barrier) for step in stretch) else []
    aliases = {step.source: step.target for step in stretch if isinstance(step, Reuse)}

    def reads(region: Region) -> set[Buffer]:
        return {aliases.get(buffer, buffer) for buffer in region.reads}

    def must_follow(later: Region, earlier: Region) -> bool:
        # With no barrier, every element is written once.
        overwritten = reads(earlier) | earlier.writes if barrier else set()
        return not (earlier.writes.isdisjoint(reads(later)) and later.writes.isdisjoint(overwritten))

    members: defaultdict[int, list[NestRegion]] = defaultdict(list)
    for region in waves:
        earlier = (other for group in members.values() for other in group)
        waves[region] = max((waves[other] + 1 for other in earlier if must_follow(region, other)), default=0)
        members[waves[region]].append(region)
    if len(members) == len(waves):
        return stretch
    for group in members.values():
        ordered += [*barrier, SideBySide(group) if len(group) > 1 else group[0]]
    return ordered
