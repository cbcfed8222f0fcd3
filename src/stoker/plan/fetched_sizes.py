"""Sizes that depend on the data, and stay on the GPU for as long as the host can do without them.

Waiting for such a size idles the GPU for tens of microseconds. If it has a modest bound, the kernels that follow can be
queued at once instead: they get memory for that bound, and load the true size themselves.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Expr, Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import Launch, Target, TensorMap
from stoker.loops.steps import Barrier, Check, Layer, Program, Read, Step
from stoker.plan.lifetimes import mentioned_buffers

MOST_BYTES = 16 << 20
"""For one buffer, at the largest sizes."""


class FetchedSizes:
    """`steps` replace the program's. `rooms` gives the bytes of each buffer that is written before the host knows its
    size, and `unread` the reads that no step needed.
    """

    def __init__(self, program: Program, target: Target) -> None:
        self.steps: list[Step] = []
        self.rooms: dict[Buffer, int] = {}
        self.unread: list[Read] = []
        self._target = target
        self._places: dict[Symbol, tuple[Buffer, int]] = {}
        self._unseen: list[Read] = []
        for step in program.steps:
            self._add(step)

    def _add(self, step: Step) -> None:
        if isinstance(step, Read) and self._can_wait(step):
            self.unread.append(step)
            self._unseen.append(dataclasses.replace(step, only_if_stepping=True))
            self._places.update((symbol, (step.buffer, at)) for at, symbol in enumerate(step.symbols))
        elif not self.unread or self._needs_no_size(step):
            self.steps.append(step)
        elif isinstance(step, Layer) and (layer := self._layer(step)):
            self.steps += [*self._unseen, layer]
            self._unseen = []
        else:
            self.steps += [*self.unread, step]
            self.unread, self._unseen, self._places = [], [], {}

    def _needs_no_size(self, step: Step) -> bool:
        return not self._needs([step.condition, *step.values]) if isinstance(step, Check) else isinstance(step, Barrier)

    def _can_wait(self, read: Read) -> bool:
        is_bounded = all(max(-symbol.low, symbol.high) < 2**31 for symbol in read.symbols)
        return self._target.device == "cuda" and is_bounded and read.buffer.storage is Storage.TEMPORARY

    def _needs(self, values: Iterable[object]) -> bool:
        return any(isinstance(value, Expr) and not value.symbols.isdisjoint(self._places) for value in values)

    def _layer(self, layer: Layer) -> Layer | None:
        late = [buffer for buffer in mentioned_buffers(layer) if self._needs(buffer.shape)]
        rooms = {buffer: sizes.bounds(buffer.nbytes)[1] for buffer in late}
        if max(rooms.values(), default=0) > MOST_BYTES or self._needs(each.guard.condition for each in layer.choices):
            return None
        choices = []
        for choice in layer.choices:
            if (launches := self.launches(choice.launches)) is None:
                return None
            choices.append(dataclasses.replace(choice, launches=launches))
        self.rooms.update((buffer, int(room)) for buffer, room in rooms.items())
        sources = {buffer for buffer, _ in self._places.values()}.intersection(
            argument for choice in choices for launch in choice.launches for argument in launch.arguments
        )
        return dataclasses.replace(layer, choices=tuple(choices), reads=layer.reads | sources)

    def launches(self, launches: Sequence[Launch]) -> tuple[Launch, ...] | None:
        """The same work, in a form that needs none of the `unread` sizes from the host."""
        found = [each for launch in launches if (each := with_fetched_sizes(launch, self._places, self._target))]
        return tuple(found) if len(found) == len(launches) else None


def with_fetched_sizes(
    launch: Launch, places: Mapping[Symbol, tuple[Buffer, int]], target: Target, *, are_ready: bool = False
) -> Launch | None:
    """The same work, in a form that loads these symbols and is not told them, if there is one."""
    maps = (each for each in launch.arguments if isinstance(each, TensorMap))
    described = (size for each in maps for size in (each.offset, *each.shape, *each.strides))
    told = (x for x in (*launch.grid, *launch.arguments, *described) if isinstance(x, Expr))
    late = [size for size in told if not size.symbols.isdisjoint(places)]
    if any(atom.is_hoisted and not atom.symbols.isdisjoint(places) for x in late for atom in sizes.operations_in(x)):
        return None
    return target.with_fetched_sizes(launch, places, are_ready) if late else launch
