"""A program: the steps that the plan's host function takes, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stoker.ir.graph import Origin
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Guard, Launch
from stoker.loops.regions import Region, StoredTensor


@dataclass(frozen=True)
class Choice:
    tactic: str
    guard: Guard
    launches: tuple[Launch, ...]
    runner_up: bool = False
    """It is passed over unless tuning on the machine itself has picked it. Runners-up come first in a layer."""


@dataclass(frozen=True)
class Layer:
    """A region once it is tuned. The first choice whose guard holds runs; the last has none."""

    name: str
    kind: str
    precision: str
    origin: Origin
    choices: tuple[Choice, ...]
    tensors: tuple[StoredTensor, ...] = ()
    operations: Size = 0
    """Multiplications and additions, for the share of the roofline."""
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    """A buffer that its launches mention, and that is in neither set, counts as being in both."""
    cliff: str = ""
    """What the user should know, if it is far slower than the processor allows. It follows the layer's name."""


@dataclass(frozen=True)
class Check:
    """Fail unless the condition holds, with `message.format(*values)`."""

    condition: Size
    message: str
    values: Shape
    origin: Origin


@dataclass(frozen=True)
class Read:
    """Wait for an int64 buffer, and give its elements to the symbols. An earlier kernel's fault ends the run here."""

    buffer: Buffer
    symbols: tuple[Symbol, ...]
    only_if_stepping: bool = False
    """The kernels that follow fetch the sizes themselves, so only an observer of their tensors needs them."""


@dataclass(frozen=True)
class Publish:
    """Upload the values of the symbols to an int64 buffer, from which a GPU's kernels load them."""

    buffer: Buffer
    symbols: tuple[Symbol, ...]


@dataclass(frozen=True)
class Define:
    """Give each symbol its value, all at once. Sizes that were computed from their old values are stale after this."""

    symbols: tuple[Symbol, ...]
    values: Shape


@dataclass(frozen=True)
class Move:
    """`target`, at its present size, gets the content of `source`, which is garbage afterwards."""

    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class Grow:
    """`target` is the memory of `source`, grown if need be and with its content kept. Both sizes are a Loop's."""

    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class Reuse:
    """Where the condition holds, the caller may give the output `target` the address of the input `source`.

    The next step is the layer that copies that input to the output's start, and is then skipped.
    """

    source: Buffer
    target: Buffer
    condition: Size = 1


@dataclass(frozen=True)
class Barrier:
    """No later layer runs beside an earlier one, as it may overwrite what that reads."""


@dataclass(frozen=True)
class Append:
    """Copy `source` into row `row` of `target`, which grows as needed and keeps its earlier rows.

    The target's own size means nothing until its loop ends. Rows that differ in size fail the run.
    """

    source: Buffer
    target: Buffer
    row: Symbol
    origin: Origin


@dataclass(frozen=True)
class Call:
    """Call the user's function on host copies of the buffers."""

    name: str
    attributes: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    origin: Origin


@dataclass(frozen=True)
class Branch:
    condition: Size
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Repeat:
    """`iteration = 0; going = enter; while going and iteration < limit: body; going = again; iteration += 1`."""

    iteration: Symbol
    limit: Size
    enter: Size
    again: Size
    body: tuple[Step, ...]
    origin: Origin


Step: TypeAlias = (
    Region | Layer | Check | Read | Publish | Define | Move | Grow | Reuse | Barrier | Append | Call | Branch | Repeat
)
"""The tuner turns every `Region` into a `Layer`, so the plan never meets one."""


@dataclass(frozen=True)
class Preparation:
    """How to fill a weight at load time: host launches that read constants, may use temporaries, and write it.

    With no launches, the weight is a plain copy of the one constant.
    """

    weight: Buffer
    constants: tuple[Buffer, ...]
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Program:
    """Inputs and outputs are in the model's order, named, row-major and distinct.

    Each axis of an input is an integer or a symbol. A symbol on several axes makes them have to agree. The shape of an
    output may use symbols that steps define. Any symbol is 0 until it is defined.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    hints: Mapping[Symbol, int]
    """A usual value for every symbol."""
    preparations: tuple[Preparation, ...] = ()


def walk_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk_steps(step.then + step.otherwise)
        elif isinstance(step, Repeat):
            yield from walk_steps(step.body)
