"""When each buffer is in use, and which can therefore share memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch, TensorMap
from stoker.loops.steps import Append, Branch, Call, Grow, Layer, Move, Publish, Read, Repeat, Step, walk_steps

Lifetime = tuple[int, int]
"""The first and the last moment, both included."""


@dataclass(frozen=True)
class Overlap:
    """With a bit for each layer: those that use a buffer, and the earlier ones that may run beside any of them."""

    users: int = 0
    beside: int = 0

    def __or__(self, other: Overlap) -> Overlap:
        return Overlap(self.users | other.users, self.beside | other.beside)

    def meets(self, other: Overlap) -> bool:
        return bool(self.users & other.beside or self.beside & other.users)


def launched_buffers(launches: Iterable[Launch]) -> Iterator[Buffer]:
    for launch in launches:
        for argument in launch.arguments:
            if isinstance(argument, Buffer | TensorMap):
                yield argument if isinstance(argument, Buffer) else argument.buffer


def launches_of(steps: Sequence[Step]) -> Iterator[Launch]:
    for step in walk_steps(steps):
        if isinstance(step, Layer):
            yield from (launch for choice in step.choices for launch in choice.launches)


def mentioned_buffers(step: Step) -> Sequence[Buffer]:
    """Those of the step itself, without its bodies."""
    match step:
        case Layer():
            return [*launched_buffers(launches_of([step])), *(tensor.placement.buffer for tensor in step.tensors)]
        case Read() | Publish():
            return [step.buffer]
        case Move() | Grow() | Append():
            return [step.source, step.target]
        case Call():
            return step.inputs + step.outputs
    return ()


def find_lifetimes(steps: Sequence[Step], results: Iterable[Buffer]) -> dict[Buffer, Lifetime]:
    """`results` stay in use to the end."""
    lifetimes: dict[Buffer, Lifetime] = {}
    loops: list[Lifetime] = []
    clock = itertools.count()

    def use(buffers: Iterable[Buffer]) -> int:
        now = next(clock)
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (now,))[0], now
        return now

    def visit(body: Sequence[Step]) -> None:
        for step in body:
            if isinstance(step, Branch):
                visit(step.then + step.otherwise)
            elif isinstance(step, Repeat):
                appends = (inner for inner in walk_steps(step.body) if isinstance(inner, Append))
                start = use(inner.target for inner in appends if inner.row is step.iteration)
                visit(step.body)
                loops.append((start + 1, use(())))
            else:
                use(mentioned_buffers(step))

    visit(steps)
    use(results)
    # What is used both inside and outside a loop has to outlast every round. Inner loops come first.
    for start, end in loops:
        for buffer, (first, last) in lifetimes.items():
            if first < start <= last or first <= end < last:
                lifetimes[buffer] = min(first, start), max(last, end)
    return lifetimes


def share(
    buffers: Iterable[Buffer], lifetimes: Mapping[Buffer, Lifetime], overlaps: Mapping[Buffer, Overlap]
) -> list[list[Buffer]]:
    """Groups of buffers of which no two are in use at once. Each joins the first group that has room for it."""
    groups: list[list[Buffer]] = []
    busy: list[int] = []  # For each group, a bit for each moment.
    crossed: list[Overlap] = []
    for buffer in buffers:
        (first, last), overlap = lifetimes[buffer], overlaps.get(buffer, Overlap())
        moments = (1 << last + 1) - (1 << first)
        free = (number for number, taken in enumerate(busy) if not taken & moments)
        number = next((number for number in free if not overlap.meets(crossed[number])), len(groups))
        if number == len(groups):
            groups.append([])
            busy.append(0)
            crossed.append(Overlap())
        groups[number].append(buffer)
        busy[number] |= moments
        crossed[number] |= overlap
    return groups
