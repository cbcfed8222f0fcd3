"""Writing native functions that take a plan's state and return an outcome."""

from __future__ import annotations

from enum import IntEnum

from stoker.native import I32, I64, PTR, Module, Operand, Value
from stoker.runtime.abi import DRIVER_FUNCTIONS, Outcome, Word

_DRIVER_POSITIONS = {names[-1]: position for position, names in enumerate(DRIVER_FUNCTIONS)}
_CLOCK_MONOTONIC = 1


class Private(IntEnum):
    """The support code's words of the state."""

    RUN_STARTED = Word.PRIVATE
    LAYER_STARTED = Word.PRIVATE + 1
    POLLED = Word.PRIVATE + 2
    QUEUE = Word.PRIVATE + 3
    QUEUED_WORDS = Word.PRIVATE + 4
    REPLAYS = Word.PRIVATE + 5
    PIECES = Word.PRIVATE + 6  # In how many pieces this run has been issued.
    WHOLE_GRAPH = Word.PRIVATE + 7  # The graph that it launched, if that was its only piece.


class Words:
    """An array of 64-bit integers in native memory."""

    def __init__(self, routine: Routine, address: Value) -> None:
        self._function = routine.f
        self.address = address if address.type == PTR else address.cast(PTR)

    def at(self, index: Operand) -> Value:
        return self.address.at(index, I64)

    def __getitem__(self, index: Operand) -> Value:
        return self._function.load(I64, self.at(index))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self._function.store(value, self.at(index))


class Routine:
    """A function whose first parameter is the state, and whose others are integers."""

    def __init__(self, module: Module, name: str, parameters: int = 0, *, exported: bool = False) -> None:
        types = [PTR] + [I64] * parameters
        self.f = module.function(name, types, I64, internal=not exported, inline="never")
        self.state = Words(self, self.f.parameters[0])
        self.parameters = self.f.parameters[1:]

    def words(self, address: Value) -> Words:
        return Words(self, address)

    def call(self, name: str, *arguments: Operand) -> Value:
        values = [self.f.value(argument).cast(I64) for argument in arguments]
        return self.f.call(name, self.state.address, *values, returns=I64)

    def check(self, name: str, *arguments: Operand) -> None:
        """Calls another routine, and passes on its failure."""
        outcome = self.call(name, *arguments)
        self.return_if(outcome != 0, outcome)

    def return_if(self, condition: Value, outcome: Operand = Outcome.SUCCESS) -> None:
        with self.f.when(condition):
            self.f.return_(outcome)

    def succeed(self) -> None:
        self.f.return_(Outcome.SUCCESS)

    def nanoseconds(self) -> Value:
        time = self.words(self.f.stack(I64, 2))
        self.f.call("clock_gettime", _CLOCK_MONOTONIC, time.address, returns=I32)
        return time[0] * 1_000_000_000 + time[1]

    def driver_function(self, name: str) -> Value:
        return self.words(self.state[Word.DRIVER])[_DRIVER_POSITIONS[name]]

    def try_driver(self, name: str, *arguments: Operand) -> Value:
        """Calls libcuda, and gives its error code. Narrow parameters take the low half of a register or stack slot."""
        return self.f.call(self.driver_function(name).cast(PTR), *arguments, returns=I32).cast(I64)

    def driver(self, name: str, *arguments: Operand) -> None:
        code = self.try_driver(name, *arguments)
        with self.f.when(code != 0):
            self.state[Word.DRIVER_ERROR] = code
            self.state[Word.DRIVER_FUNCTION] = _DRIVER_POSITIONS[name]
            self.f.return_(Outcome.DRIVER_FAILED)


def is_capturing(r: Routine, stream: Value) -> Value:
    status = r.f.variable(0, I32)
    r.driver("cuStreamIsCapturing", stream, status.address)
    return status.value != 0
