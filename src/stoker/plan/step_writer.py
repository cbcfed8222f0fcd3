"""The commands for each kind of step."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Guard
from stoker.loops.steps import (
    Append,
    Barrier,
    Branch,
    Call,
    Check,
    Choice,
    Define,
    Grow,
    Layer,
    Move,
    Publish,
    Read,
    Repeat,
    Reuse,
    Step,
)
from stoker.plan.branches import Branches
from stoker.plan.commands import PLAN_RUN, Kind, Operand
from stoker.plan.emitting import Emitter, at_nodes, spelled
from stoker.plan.launches import Launcher
from stoker.plan.lifetimes import launched_buffers
from stoker.plan.memory import Memory
from stoker.plan.shapes import Shapes
from stoker.runtime.abi import DLA_RUN, DLA_VERDICT, Request, Space, Word
from stoker.runtime.host_calls import PLUGIN_CALL
from stoker.runtime.tables import Pick


class StepWriter(Emitter):
    """Once written, `layers` lists the layers by number, and `details` tells a runtime where their tensors lie."""

    _launcher: Launcher

    def __init__(self, shapes: Shapes, memory: Memory, branches: Branches, gpu: bool) -> None:
        super().__init__(shapes.ledger, PLAN_RUN)
        self._shapes, self._branches, self._gpu = shapes, branches, gpu
        self._device_copy = Kind.DEVICE_COPY if gpu else Kind.HOST_COPY
        self._has_library = Symbol("library", 0, 1)
        self._alignments: dict[Buffer, Symbol] = {}
        self._is_reused: dict[Reuse, Symbol] = {}
        self.memory = memory
        self.layers: list[Layer] = []
        self.picks: list[Pick] = []
        self.details: dict[str, Any] = {"layers": [], "calls": [], "loops": False}

    def size(self, size: Size) -> Operand:
        return self._shapes.size(size) if self._shapes.is_early(size) else super().size(size)

    def byte_count(self, size: Size) -> Operand:
        return self._shapes.byte_count(size) if self._shapes.is_early(size) else super().byte_count(size)

    def _steps(self, steps: Sequence[Step]) -> None:
        for previous, step in itertools.pairwise([Barrier(), *steps]):
            match step:
                case Layer():
                    is_reused = self._is_reused.get(previous) if isinstance(previous, Reuse) else None
                    self._layer(step, 1 if is_reused is None else 1 - is_reused.size)
                case Barrier() | Reuse():
                    pass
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
                case Publish():
                    self._publish(step)
                case Define():
                    self._define(step.symbols, step.values)
                case Move():
                    self._move(step)
                case Grow():
                    self.flush()
                    self._grow(self.memory.blocks[step.source], step.source.nbytes, step.target.nbytes)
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

    def _layer(self, layer: Layer, is_needed: Size) -> None:
        if distances := self._branches.follows.get(id(layer)):
            self.add(Kind.FOLLOW, *distances)
        for choice, taken in self._taken_choices(layer):
            if taken == 0:
                continue
            guard = self._guard(taken * is_needed)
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

    def _publish(self, step: Publish) -> None:
        first = self.ledger.new_words(len(step.symbols))
        for word, symbol in enumerate(step.symbols, first):
            self.state[word] = self.render(symbol.size)
        self._copy(Kind.UPLOAD, step.buffer, self.keep(self.state.at(first)))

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

    def _move(self, step: Move) -> None:
        words = self.memory.exchanged_words(step.source, step.target)
        if not words:
            self._copy(self._device_copy, step.target, self.memory.addresses[step.source])
        self.flush()
        for first, second in words:
            self.state[first], self.state[second] = self.state[second], self.state[first]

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
        attributes = json.loads(call.attributes or "{}")
        if not (call.name == PLUGIN_CALL and attributes.get("is_on_stream")):
            self.add(Kind.WAIT)
        if call.name in (DLA_RUN, DLA_VERDICT):
            verdict = self.ledger.new_words(1)
            self.add(Kind.SERVE, Request.DLA, len(self.details["calls"]), verdict, 0)
            if call.name == DLA_VERDICT:
                self._copy(
                    Kind.UPLOAD if self._gpu else Kind.HOST_COPY, call.outputs[0], self.keep(self.state.at(verdict))
                )
        else:
            self.add(Kind.SERVE, Request.CALL, len(self.details["calls"]), 0, 0)
        inputs, outputs = ([self._place(each, each.shape) for each in side] for side in (call.inputs, call.outputs))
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

    def _copy(self, kind: Kind, target: Buffer, source: Operand) -> None:
        self.memory.reserve(self, target)
        self.add(kind, self.memory.addresses[target], source, self.byte_count(target.nbytes))
