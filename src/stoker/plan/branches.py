"""Which of a GPU's layers may run at the same time.

Outside If and Loop, and between barriers, every element of a buffer is written once. So a layer has to follow only
those that wrote what it reads, as long as layers that may overlap share no memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from stoker.ir import sizes
from stoker.ir.sizes import Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.steps import Barrier, Check, Layer, Read, Reuse, Step
from stoker.plan.lifetimes import Overlap, mentioned_buffers
from stoker.plan.memory import hinted_value

REACH = 32
"""A layer follows all that come further than this before it, which bounds the memory that overlapping takes."""


@dataclass
class Branches:
    """By a layer's `id`: how many layers back each one lies that it `follows`.

    A stretch of layers is entered through its first. Its last `joins` the branches, counting back from its end.
    """

    follows: dict[int, list[int]] = field(default_factory=dict)
    joins: dict[int, list[int]] = field(default_factory=dict)
    overlaps: defaultdict[Buffer, Overlap] = field(default_factory=lambda: defaultdict(Overlap))


def find_branches(steps: Sequence[Step], hints: Mapping[Symbol, int], room: int) -> Branches:
    """A layer with more than `room` results keeps the processor busy, and runs alone."""

    def is_large(layer: Layer) -> bool:
        return hinted_value(sizes.total(sizes.product(each.placement.shape) for each in layer.tensors), hints) > room

    branches, first = Branches(), 0
    for _, group in itertools.groupby(steps if room else (), _may_overlap):
        layers = [step for step in group if isinstance(step, Layer) and step.choices[-1].launches]
        follows, beside = _partial_order(layers, is_large)
        if not any(beside):
            continue
        distances = [[place - other for other in others] for place, others in enumerate(follows)]
        branches.follows.update(zip(map(id, layers[1:]), distances[1:], strict=False))
        branches.joins[id(layers[-1])] = distances[-1]
        for place, layer in enumerate(layers):
            others = sum(1 << other for other in beside[place])
            for buffer in mentioned_buffers(layer):
                branches.overlaps[buffer] |= Overlap(1 << place << first, others << first)
        first += len(layers)
    return branches


def stays_in_the_queue(step: Step) -> bool:
    """Whether the host goes on without waiting for the GPU, and whatever the data is."""
    return _may_overlap(step) or isinstance(step, Barrier | Reuse)


def _may_overlap(step: Step) -> bool:
    return isinstance(step, Layer | Check) or (isinstance(step, Read) and step.only_if_stepping)


def _partial_order(
    layers: Sequence[Layer], is_large: Callable[[Layer], bool]
) -> tuple[list[list[int]], list[list[int]]]:
    """For each layer, and for the end: the fewest to wait for, and the earlier ones that may then still be running."""
    alone = {0, len(layers), *(place for place, layer in enumerate(layers) if is_large(layer))}
    writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    follows: list[list[int]] = [[]]
    beside: list[list[int]] = [[]]
    for place, layer in enumerate(layers):
        mentioned = {buffer for buffer in mentioned_buffers(layer) if buffer.storage is not Storage.WEIGHT}
        if place:
            sources = {other for buffer in mentioned - (layer.writes - layer.reads) for other in writers[buffer]}
            _add_layer(follows, beside, sources, alone)
        for buffer in mentioned - (layer.reads - layer.writes):
            writers[buffer].append(place)
    if layers:
        _add_layer(follows, beside, set(), alone)
    return follows, beside


def _add_layer(follows: list[list[int]], beside: list[list[int]], sources: set[int], alone: set[int]) -> None:
    place = len(follows)
    awaited: list[int] = []
    passed: list[int] = []
    undecided = list(range(max(place - REACH - 1, 0), place))
    while undecided:
        other = undecided.pop()
        if other in sources or other in alone or place in alone or place - other > REACH:
            # All before it have ended by then, but those beside it.
            undecided = sorted(set(beside[other]).intersection(undecided) if awaited else beside[other])
            awaited.append(other)
        else:
            passed.append(other)
    follows.append(awaited)
    beside.append(passed)
