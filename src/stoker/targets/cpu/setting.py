"""What every tactic is told about the build, and the small helpers that they all use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, DType
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import THREADS
from stoker.native import Machine, Value
from stoker.targets.cpu.elements import memory_type
from stoker.targets.cpu.scope import Scope

CACHE_LINE = 64
CYCLE = 1 / 3e9
"""Seconds, for estimates."""

_CYCLES_PER_TASK = 6000
_WORTH_TIMING_CYCLES = 150_000
_UNHINTED_SIZE = 64


@dataclass(frozen=True)
class Setting:
    machine: Machine
    threads: int
    hints: Mapping[Symbol, int]

    def hint(self, size: Size) -> int:
        """The size's value at the hints, and at least 1."""
        values = {symbol: self.hints.get(symbol, _UNHINTED_SIZE) for symbol in sizes.symbols_of([size])}
        return max(sizes.evaluate(size, values), 1)

    def seconds(self, cycles: float) -> float:
        return CYCLE * cycles / min(self.threads, max(cycles / _CYCLES_PER_TASK, 1))


def grain(cycles: Size) -> Size:
    """How many steps of so many cycles each make a task that is worth handing to another thread."""
    return sizes.maximum(_CYCLES_PER_TASK // sizes.maximum(cycles, 1), 1)


def is_worth_timing(cycles: float) -> bool:
    """Whether a choice of candidates could win back what it costs to compile them."""
    return cycles >= _WORTH_TIMING_CYCLES


def address(scope: Scope, buffer: Buffer, offset: Size) -> Value:
    return scope.writer.argument(buffer).at(scope.size(offset), memory_type(buffer.dtype))


def unravel(scope: Scope, position: Value, axes: Sequence[Symbol]) -> Scope:
    """The scope in which `axes`, outermost first, are at a row-major position."""
    values = {}
    for axis in axes[:0:-1]:
        assert axis.below is not None
        extent = scope.writer.argument(axis.below)
        position, values[axis] = position // extent, position % extent
    return scope.at(values | dict.fromkeys(axes[:1], position))


@contextmanager
def each_step(scope: Scope, steps: Size, per_task: Size) -> Iterator[Value]:
    """Loops over the steps of the tasks that this call of the kernel was given."""
    writer = scope.writer
    count = writer.argument(per_task)
    with scope.f.loop(writer.begin * count, scope.f.minimum(writer.end * count, writer.argument(steps))) as step:
        yield step


@dataclass(frozen=True)
class Scratch:
    """Memory of which each thread has its own part, starting at `offset` once `thread` is bound."""

    buffer: Buffer
    offset: Size


def scratch(thread: Symbol, count: Size, name: str, dtype: DType = FLOAT32) -> Scratch:
    part = sizes.round_up(count, 2 * CACHE_LINE // dtype.itemsize)
    return Scratch(Buffer(dtype, (THREADS.size, part), name=name), thread.size * part)


def thread_axis() -> Symbol:
    return sizes.new_axis(THREADS.size, "thread")
