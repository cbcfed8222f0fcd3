"""The plan's function that runs a program's steps."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import LIBRARY, Compiled, Launch
from stoker.loops.steps import (
    Define,
    Grow,
    Move,
    Program,
    Read,
    Repeat,
    Reuse,
    Step,
    walk_steps,
)
from stoker.plan.branches import Branches, stays_in_the_queue
from stoker.plan.commands import Kind, Operand
from stoker.plan.fetched_sizes import FetchedSizes
from stoker.plan.launches import KernelTable, Launcher
from stoker.plan.lifetimes import Lifetime, find_lifetimes, launched_buffers, launches_of
from stoker.plan.memory import Memory
from stoker.plan.overlaps import check_overlaps
from stoker.plan.repeating import Repetition
from stoker.plan.shapes import Shapes
from stoker.plan.step_writer import StepWriter
from stoker.runtime.abi import Part, Request, Status, Word

_GUARDED_ALIGNMENT = 16


def _defined_symbols(steps: Sequence[Step]) -> list[Symbol]:
    defined: list[Symbol] = []
    for step in walk_steps(steps):
        if isinstance(step, Read | Define | Repeat):
            defined += [step.iteration] if isinstance(step, Repeat) else step.symbols
    return list(dict.fromkeys(defined))


class Run(StepWriter):
    """Places the buffers, runs the steps, and delivers the outputs."""

    def __init__(
        self,
        shapes: Shapes,
        program: Program,
        records: Sequence[int],
        weights: Mapping[Buffer, Operand],
        fetched: FetchedSizes,
        rooms: Mapping[Buffer, Size],
        branches: Branches,
        gpu: bool,
    ) -> None:
        super().__init__(shapes, Memory(program.hints, {**rooms, **fetched.rooms}, branches.overlaps), branches, gpu)
        self.memory.addresses.update(weights)
        self._program, self._unread = program, fetched.unread
        self._records = dict(zip(program.inputs + program.outputs, records, strict=False))
        # An output whose size is not known early is made in working memory, and copied out at the end.
        self._late_outputs = [output for output in program.outputs if not all(map(shapes.is_early, output.shape))]
        has_parts = bool(fetched.unread) and fetched.rooms.keys() >= set(self._late_outputs)
        self.sized_afterwards = self._late_outputs if has_parts else []
        reuses = (step for step in program.steps if isinstance(step, Reuse))
        self.reuses = {step.target: step for step in reuses if step.target not in self._late_outputs}

    def write(self, kernels: KernelTable, compiled: Compiled, poisoning: Sequence[Launch]) -> None:
        program, shapes = self._program, self._shapes
        self._launcher = Launcher(self, kernels, compiled, self.memory.addresses, self.size)
        steps = [step for step in program.steps if id(step) not in shapes.checks and step not in shapes.reads]
        never_waits = self._gpu and not shapes.reads and all(map(stays_in_the_queue, steps))
        can_repeat = never_waits and self.sized_afterwards == self._late_outputs
        repetition = Repetition(shapes, self, list(self._records.values())) if can_repeat else None
        with self._unless_part(Part.SHAPES):
            self._place_random_state(steps)
            if repetition:
                repetition.attempt(marks=bool(self.sized_afterwards))
            for symbol in _defined_symbols([*steps, *self._unread]):
                self.state[self.ledger.word_of(symbol)] = 0
            if any(launch.kernel is LIBRARY for launch in launches_of(steps)):
                entry = self.words(self.state[Word.KERNELS])[kernels.number(LIBRARY, compiled)]
                self.state[self.ledger.word_of(self._has_library)] = entry
            self._compare_addresses()
            self._place_buffers(steps)
            self._steps(steps)
        with self._unless_part(Part.KERNELS):
            self._steps(self._unread if self._late_outputs else ())
            for output in self._late_outputs:
                for axis, extent in enumerate(output.shape):
                    self.state[self._records[output] + 2 + axis] = self.render(extent)
        with self._unless_part(Part.KERNELS, Part.SHAPES):
            for output in self._late_outputs:
                self._deliver(output)
        with self._unless_part(Part.WHOLE, Part.SHAPES):
            delivered = self.memory.addresses | {output: Operand(self._records[output]) for output in program.outputs}
            for launch in poisoning:
                Launcher(self, kernels, compiled, delivered, self.size).launch(launch, guard=Word.UNATTENDED)
            if repetition:
                repetition.note()
            if self.sized_afterwards:
                self.add(Kind.MARK)
        self.finish()

    @contextmanager
    def _unless_part(self, *parts: Part) -> Iterator[None]:
        """A plan that has no parts does it all."""
        if not self.sized_afterwards:
            yield
            return
        with self.f.when(functools.reduce(operator.and_, (self.state[Word.PART] != part for part in parts))):
            yield
            self.flush()

    def _place_random_state(self, steps: Sequence[Step]) -> None:
        for buffer in dict.fromkeys(launched_buffers(launches_of(steps))):
            if buffer.storage is Storage.RANDOM_STATE:
                self.memory.addresses[buffer] = Operand(Word.DEVICE_STATUS, 8 * Status.SEED)
                with self.f.when(self.words(self.state[Word.STATUS])[Status.IS_SEEDED] == 0):
                    self.add(Kind.SERVE, Request.SEED, 0, 0, 0)
                    self.flush()

    def _compare_addresses(self) -> None:
        records = self._records
        counts = {buffer: self.byte_count(buffer.nbytes) for buffer in records if buffer not in self._late_outputs}
        # Of one that the data sizes only the start is known, and only if kernels write at the caller's address.
        start = self.keep(self.f.select(self.state[Word.PART] == Part.KERNELS, 1, 0))
        check_overlaps(self, records, self.reuses, counts | dict.fromkeys(self._late_outputs, start))
        for reuse in self.reuses.values():
            self._is_reused[reuse] = symbol = Symbol("reused", 0, 1)
            is_same = self.state[records[reuse.source]] == self.state[records[reuse.target]]
            self.state[self.ledger.word_of(symbol)] = self.f.select(is_same, 1, 0)

    def _exchanges(self, steps: Sequence[Step], lifetimes: dict[Buffer, Lifetime]) -> list[Move]:
        """The moves that swap two buffers' addresses. Either may then lie in the other's place, at any time."""
        moves = (step for step in walk_steps(steps) if isinstance(step, Move))
        found = [move for move in moves if self.memory.can_exchange(move.source, move.target, self._shapes.is_early)]
        overlaps = self._branches.overlaps
        for source, target in ((move.source, move.target) for move in found):
            moments = lifetimes[source] + lifetimes[target]
            lifetimes[source] = lifetimes[target] = min(moments), max(moments)
            overlaps[source] = overlaps[target] = overlaps[source] | overlaps[target]
        return found

    def _place_buffers(self, steps: Sequence[Step]) -> None:
        late_outputs, addresses = self._late_outputs, self.memory.addresses
        lifetimes = find_lifetimes(steps, [*late_outputs, *(read.buffer for read in self._unread)])
        on_host = dict.fromkeys(read.buffer for read in self._shapes.reads if self._gpu)
        uploaded = [buffer for buffer in on_host if buffer in lifetimes]
        lifetimes.update({buffer: (0, lifetimes[buffer][1]) for buffer in uploaded})
        grown = {step.target: step.source for step in walk_steps(steps) if isinstance(step, Grow)}
        lifetimes = {buffer: lifetime for buffer, lifetime in lifetimes.items() if buffer not in grown}
        exchanges = self._exchanges(steps, lifetimes)
        own = [*(buffer for buffer in lifetimes if buffer.storage is Storage.TEMPORARY), *late_outputs, *uploaded]
        early = dict.fromkeys(buffer for buffer in own if self.memory.fits_arena(buffer, self._shapes.is_early))
        self.memory.place_in_arena(self._shapes, self, list(early), lifetimes)
        self.memory.place_in_blocks(self, [buffer for buffer in own if buffer not in early], lifetimes)
        for move in exchanges:
            self.memory.let_exchange(self, move.source, move.target)
        addresses.update((target, addresses[source]) for target, source in grown.items())
        for buffer, record in self._records.items():
            if buffer in self.sized_afterwards:
                self.flush()
                is_direct = self.state[Word.PART] == Part.KERNELS
                addresses[buffer] = self.keep(
                    self.f.select(is_direct, self.state[record], self.value(addresses[buffer]))
                )
            elif buffer in addresses:
                continue
            self._alignments[buffer] = symbol = Symbol("aligned", 0, 1)
            is_aligned = self.value(addresses.setdefault(buffer, Operand(record))) & (_GUARDED_ALIGNMENT - 1) == 0
            self.state[self.ledger.word_of(symbol)] = self.f.select(is_aligned, 1, 0)
        for buffer in uploaded:
            self._copy(Kind.UPLOAD, buffer, Operand(self._records[buffer]))

    def _deliver(self, output: Buffer) -> None:
        record, count = self._records[output], self.byte_count(output.nbytes)
        self.add(Kind.SERVE, Request.PLACE, list(self._records).index(output), count, 0)
        self.add(self._device_copy, Operand(record), self.memory.addresses[output], count)
