"""The plan's function that runs a program's steps."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import LIBRARY, Compiled, Guard, Launch
from stoker.loops.steps import (
    Append,
    Branch,
    Call,
    Check,
    Choice,
    Copy,
    Define,
    Layer,
    Program,
    Read,
    Repeat,
    Step,
    walk_steps,
)
from stoker.plan.branches import Branches, stays_in_the_queue
from stoker.plan.commands import PLAN_RUN, Kind, Operand
from stoker.plan.emitting import Emitter, at_nodes, spelled
from stoker.plan.fetched_sizes import FetchedSizes
from stoker.plan.launches import KernelTable, Launcher
from stoker.plan.lifetimes import find_lifetimes, launched_buffers, launches_of
from stoker.plan.memory import Memory
from stoker.plan.repeating import Repetition
from stoker.plan.shapes import Shapes
from stoker.runtime.abi import Part, Request, Space, Word
from stoker.runtime.tables import Pick

_GUARDED_ALIGNMENT = 16


def _defined_symbols(steps: Sequence[Step]) -> list[Symbol]:
    defined: list[Symbol] = []
    for step in walk_steps(steps):
        if isinstance(step, Read | Define | Repeat):
            defined += [step.iteration] if isinstance(step, Repeat) else step.symbols
    return list(dict.fromkeys(defined))


class Run(Emitter):
    """After `write`, `layers` lists the layers by number, and `details` tells a runtime where their tensors lie."""

    def __init__(
        self,
        shapes: Shapes,
        program: Program,
        records: Sequence[int],
        weights: Mapping[Buffer, Operand],
        fetched: FetchedSizes,
        branches: Branches,
        gpu: bool,
    ) -> None:
        super().__init__(shapes.ledger, PLAN_RUN)
        self._shapes, self._program, self._gpu = shapes, program, gpu
        self._records = dict(zip(program.inputs + program.outputs, records, strict=False))
        self._device_copy = Kind.DEVICE_COPY if gpu else Kind.HOST_COPY
        self._has_library = Symbol("library", 0, 1)
        self._alignments: dict[Buffer, Symbol] = {}
        self._unread, self._branches = fetched.unread, branches
        # An output whose size is not known early is made in working memory, and copied out at the end.
        self._late_outputs = [output for output in program.outputs if not all(map(shapes.is_early, output.shape))]
        has_parts = bool(fetched.unread) and fetched.rooms.keys() >= set(self._late_outputs)
        self.sized_afterwards = self._late_outputs if has_parts else []
        self.memory = Memory(program.hints, fetched.rooms, branches.overlaps)
        self.memory.addresses.update(weights)
        self.layers: list[Layer] = []
        self.picks: list[Pick] = []
        self.details: dict[str, Any] = {"layers": [], "calls": [], "loops": False}

    def write(self, kernels: KernelTable, compiled: Compiled, spoiling: Sequence[Launch]) -> None:
        program, shapes = self._program, self._shapes
        self._launcher = Launcher(self, kernels, compiled, self.memory.addresses, self.size)
        steps = [step for step in program.steps if id(step) not in shapes.checks and step not in shapes.reads]
        never_waits = self._gpu and not shapes.reads and all(map(stays_in_the_queue, steps))
        can_repeat = never_waits and self.sized_afterwards == self._late_outputs
        repetition = Repetition(shapes, self, list(self._records.values())) if can_repeat else None
        with self._unless_part(Part.SHAPES):
            if repetition:
                repetition.attempt(marks=bool(self.sized_afterwards))
            for symbol in _defined_symbols([*steps, *self._unread]):
                self.state[self.ledger.word_of(symbol)] = 0
            if any(launch.kernel is LIBRARY for launch in launches_of(steps)):
                entry = self.words(self.state[Word.KERNELS])[kernels.number(LIBRARY, compiled)]
                self.state[self.ledger.word_of(self._has_library)] = entry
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
            for launch in spoiling:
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

    def size(self, size: Size) -> Operand:
        return self._shapes.size(size) if self._shapes.is_early(size) else super().size(size)

    def byte_count(self, size: Size) -> Operand:
        return self._shapes.byte_count(size) if self._shapes.is_early(size) else super().byte_count(size)

    def _place_buffers(self, steps: Sequence[Step]) -> None:
        late_outputs, addresses = self._late_outputs, self.memory.addresses
        lifetimes = find_lifetimes(steps, [*late_outputs, *(read.buffer for read in self._unread)])
        on_host = dict.fromkeys(read.buffer for read in self._shapes.reads if self._gpu)
        uploaded = [buffer for buffer in on_host if buffer in lifetimes]
        lifetimes.update({buffer: (0, lifetimes[buffer][1]) for buffer in uploaded})
        own = [*(buffer for buffer in lifetimes if buffer.storage is Storage.TEMPORARY), *late_outputs, *uploaded]
        early = dict.fromkeys(buffer for buffer in own if self.memory.fits_arena(buffer, self._shapes.is_early))
        self.memory.place_in_arena(self._shapes, self, list(early), lifetimes)
        self.memory.place_in_blocks(self, [buffer for buffer in own if buffer not in early], lifetimes)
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

    def _copy(self, kind: Kind, target: Buffer, source: Operand) -> None:
        self.memory.reserve(self, target)
        self.add(kind, self.memory.addresses[target], source, self.byte_count(target.nbytes))

    def _deliver(self, output: Buffer) -> None:
        record, count = self._records[output], self.byte_count(output.nbytes)
        self.add(Kind.SERVE, Request.PLACE, list(self._records).index(output), count, 0)
        self.add(self._device_copy, Operand(record), self.memory.addresses[output], count)

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Layer():
                    self._layer(step)
                case Check():
                    text = step.message.format(*(spelled(self.size(value)) for value in step.values))
                    self._fail_if(sizes.equal(step.condition, 0), at_nodes(step.origin, text))
                case Read(only_if_stepping=True):
                    self.flush()
                    with self.f.when(self.state[Word.STEPPING] != 0):
                        self._read(step)
                    self.flush()
                case Read():
                    self._read(step)
                case Define():
                    self._define(step.symbols, step.values)
                case Copy():
                    self._copy(self._device_copy, step.target, self.memory.addresses[step.source])
                case Append():
                    self._append(step)
                case Call():
                    self._call(step)
                case Branch():
                    self._branch(step)
                case Repeat():
                    self._repeat(step)
                case _:
                    raise AssertionError(f"{step} has not been tuned")

    def _guard(self, condition: Size) -> int | None:
        """The word of a condition that may hold."""
        return None if isinstance(condition, int) else self.size(condition).word

    def _fail_if(self, condition: Size, text: str) -> None:
        if condition != 0:
            self.add(Kind.FAIL, self.ledger.message(text), guard=self._guard(condition))

    def _condition(self, guard: Guard) -> Size:
        unproved = (self._alignments[buffer].size for buffer in guard.aligned if buffer in self._alignments)
        return guard.condition * sizes.product(unproved) * (self._has_library.size if guard.needs_library else 1)

    def _taken_choices(self, layer: Layer) -> Iterator[tuple[Choice, Size]]:
        """Each choice, with the condition under which it is the one that runs."""
        decided: Size = 0
        if runners_up := [choice for choice in layer.choices if choice.runner_up]:
            pick = self._shapes.new_setting("pick", len(runners_up))
            self.picks.append(Pick(self.ledger.word_of(pick), 0, len(self.layers), len(runners_up)))
            for number, choice in enumerate(runners_up, 1):
                taken = sizes.equal(pick.size, number) * self._condition(choice.guard)
                decided += taken
                yield choice, taken
        for choice in layer.choices:
            if not choice.runner_up:
                condition = self._condition(choice.guard)
                yield choice, (1 - decided) * condition
                decided = sizes.either(decided, condition)

    def _layer(self, layer: Layer) -> None:
        if distances := self._branches.follows.get(id(layer)):
            self.add(Kind.FOLLOW, *distances)
        for choice, taken in self._taken_choices(layer):
            if taken == 0:
                continue
            guard = self._guard(taken)
            for buffer in launched_buffers(choice.launches):
                self.memory.reserve(self, buffer, guard=guard)
            for launch in choice.launches:
                self._launcher.launch(launch, guard)
        if distances := self._branches.joins.get(id(layer)):
            self.add(Kind.JOIN, *distances)
        places = [
            {
                **self._place(tensor.placement.buffer, tensor.placement.shape),
                "names": tensor.names,
                "offset": self.size(tensor.placement.offset),
                "strides": list(map(self.size, tensor.placement.strides)),
            }
            for tensor in layer.tensors
        ]
        self.add(Kind.PAUSE, len(self.layers), guard=Word.STEPPING)
        self.layers.append(layer)
        self.details["layers"].append(places)

    def _place(self, buffer: Buffer, shape: Sequence[Size]) -> dict[str, Any]:
        address = self.memory.addresses[buffer]
        return {"dtype": buffer.dtype.name, "address": address, "shape": list(map(self.size, shape))}

    def _read(self, read: Read) -> None:
        first, source = self.ledger.new_words(len(read.symbols)), self.memory.addresses[read.buffer]
        if self._gpu:
            self.add(Kind.DOWNLOAD, self.keep(self.state.at(first)), source, 8 * len(read.symbols))
            self.add(Kind.WAIT)
        self.flush()
        values = self.words(self.state.at(first) if self._gpu else self.value(source))
        for position, symbol in enumerate(read.symbols):
            self.assign(symbol, values[position])

    def _define(self, symbols: Sequence[Symbol], values: Sequence[Size]) -> None:
        self.flush()
        for symbol, value in zip(symbols, list(map(self.render, values)), strict=True):
            self.assign(symbol, value)
        self.flush()

    def _append(self, step: Append) -> None:
        source, target, row = step.source, step.target, step.row.size
        for extent in source.shape:
            if not self._shapes.is_early(extent):
                first = Symbol("first")
                self._define([first], [sizes.select(sizes.equal(row, 0), extent, first.size)])
                found = f"{spelled(self.size(first.size))}, then {spelled(self.size(extent))}"
                text = at_nodes(step.origin, f"a value that the loop stacks changes its size between rounds: {found}.")
                self._fail_if(1 - sizes.equal(first.size, extent), text)
        self.flush()
        if target in self.memory.blocks:
            self._grow(self.memory.blocks[target], source.nbytes * row, source.nbytes * (row + 1))
        start = self.keep(self.value(self.memory.addresses[target]) + self.render(source.nbytes * row))
        self.add(self._device_copy, start, self.memory.addresses[source], self.byte_count(source.nbytes))

    def _grow(self, block: int, kept: Size, needed: Size) -> None:
        """Moves the block's contents to a spare block if they have no room, and swaps the two."""
        state, spare = self.state, self.ledger.new_words(2)
        with self.f.when((self.value(self.byte_count(needed)) > state[block + 1]) | (state[block] == 0)):
            self.add(Kind.RESERVE, spare, self.byte_count(2 * needed), Space.DEVICE)
            self.add(self._device_copy, Operand(spare), Operand(block), self.byte_count(kept))
            self.flush()
            for part in range(2):
                state[block + part], state[spare + part] = state[spare + part], state[block + part]

    def _call(self, call: Call) -> None:
        for output in call.outputs:
            self.memory.reserve(self, output)
        self.add(Kind.WAIT)
        self.add(Kind.SERVE, Request.CALL, len(self.details["calls"]), 0, 0)
        inputs, outputs = ([self._place(each, each.shape) for each in side] for side in (call.inputs, call.outputs))
        attributes = json.loads(call.attributes or "{}")
        self.details["calls"].append(
            {"name": call.name, "attributes": attributes, "inputs": inputs, "outputs": outputs}
        )

    def _body(self, steps: Sequence[Step]) -> None:
        self.flush()
        self._steps(steps)
        self.flush()

    def _branch(self, branch: Branch) -> None:
        self.flush()
        with self.f.when(self.render(branch.condition) != 0):
            self._body(branch.then)
        with self.f.otherwise():
            self._body(branch.otherwise)

    def _repeat(self, loop: Repeat) -> None:
        self.details["loops"] = True
        self._define([loop.iteration], [0])
        going, limit = self.f.variable(self.render(loop.enter)), self.render(loop.limit)
        word = self.ledger.word_of(loop.iteration)
        with self.f.while_(lambda: (going.value != 0) & (self.state[word] < limit)):
            self.flush()
            self.add(Kind.POLL)
            self._steps(loop.body)
            self.flush()
            going.value = self.render(loop.again)
            self.state[word] += 1
        self.flush()
