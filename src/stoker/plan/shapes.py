"""The plan's function that runs when shapes change: it checks them, and computes every size that follows from them."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import THREADS
from stoker.loops.steps import Check, Program, Read
from stoker.plan.commands import Operand
from stoker.plan.emitting import Emitter, Ledger, at_nodes, spelled
from stoker.runtime import abi

_MOST_INPUTS_SHOWN = 6


class Shapes(Emitter):
    """A size is early if it depends only on the inputs' shapes, the threads, and the values of shape inputs."""

    def __init__(self, ledger: Ledger, program: Program, records: Sequence[int]) -> None:
        super().__init__(ledger, abi.SHAPES)
        self._records = dict(zip(program.inputs + program.outputs, records, strict=False))
        self._early = {THREADS}
        self._holders: dict[Symbol, list[int]] = {}
        self.state[abi.Word.ARENA_BYTES] = 0
        self._bind_axes(program.inputs)
        self.reads = self._read_shape_inputs(program)
        self._inputs = program.inputs
        self.checks = {
            id(step): step
            for step in program.steps
            if isinstance(step, Check) and all(map(self.is_early, (step.condition, *step.values)))
        }
        for check in self.checks.values():
            self._check(check)
        for output in program.outputs:
            self.state[self._records[output] + 1] = len(output.shape)
            for axis, extent in enumerate(output.shape):
                known = self.render(extent) if self.is_early(extent) else abi.UNKNOWN
                self.state[self._records[output] + 2 + axis] = known

    def is_early(self, size: Size) -> bool:
        return isinstance(size, int) or size.symbols <= self._early

    def new_setting(self, name: str, greatest: int) -> Symbol:
        """A symbol whose word the runtime sets once, when it makes a state."""
        symbol = Symbol(name, 0, greatest)
        self._early.add(symbol)
        return symbol

    def _bind_axes(self, inputs: Sequence[Buffer]) -> None:
        first_seen: dict[Symbol, str] = {}
        for at, buffer in enumerate(inputs):
            for axis, extent in enumerate(buffer.shape):
                symbol = sizes.as_symbol(extent)
                if symbol is None:
                    continue
                self._holders.setdefault(symbol, []).append(at)
                word = self._records[buffer] + 2 + axis
                given, kept = self.state[word], self.ledger.word_of(symbol)
                place = f"axis {axis} ('{symbol.name}') of input '{buffer.name}' is {spelled(Operand(word))}"
                if symbol in first_seen:
                    wrong, text = given != self.state[kept], f"{place}, but {first_seen[symbol]}. They must be equal."
                else:
                    low, high = int(symbol.low), int(symbol.high)
                    wrong, text = (given < low) | (given > high), f"{place}, and must be from {low} to {high}."
                    first_seen[symbol], self.state[kept] = place, given
                self.return_if(wrong, self.ledger.message(text, blames_input=True))
        self._early.update(first_seen)

    def _read_shape_inputs(self, program: Program) -> list[Read]:
        """Reads the inputs whose values size an output, so that the caller can learn that size before the run."""
        sizing = sizes.symbols_of(extent for output in program.outputs for extent in output.shape)
        reads = [
            step
            for step in program.steps
            if isinstance(step, Read) and step.buffer.storage is Storage.INPUT and not sizing.isdisjoint(step.symbols)
        ]
        for read in reads:
            values = self.words(self.state[self._records[read.buffer]])
            for position, symbol in enumerate(read.symbols):
                self.assign(symbol, values[position])
            self._early.update(read.symbols)
        return reads

    def _check(self, check: Check) -> None:
        text = at_nodes(check.origin, check.message.format(*(spelled(self.size(value)) for value in check.values)))
        involved = {at for symbol in sizes.symbols_of([check.condition]) for at in self._holders.get(symbol, ())}
        for buffer in (self._inputs[at] for at in sorted(involved)[-_MOST_INPUTS_SHOWN:]):
            shape = ", ".join(spelled(self.size(extent)) for extent in buffer.shape)
            text += f"\n  Input '{buffer.name}' has shape [{shape}]."
        self.return_if(self.render(check.condition) == 0, self.ledger.message(text, blames_input=True))
