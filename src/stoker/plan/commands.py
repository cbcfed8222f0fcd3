"""The tables of commands that a plan's functions hand to its support code.

Spelling each launch out as instructions would take LLVM seconds for a large model. So the generated functions only
compute sizes and steer, and whatever lies between two branches is constant data: for each command its number of
operands, a guard, its kind, and then the operands.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from stoker.runtime.abi import Word

EXECUTE = "stoker_execute"
"""int64 (int64 *state, int64 *commands, int64 words), which returns an `Outcome`."""
PLAN_SETUP = "stoker_plan_setup"
PLAN_RUN = "stoker_plan_run"

MOST_OPERANDS = 4096
TENSOR_MAP_RANK = 5
TENSOR_MAP_OPERANDS = 7 + 3 * TENSOR_MAP_RANK
MOST_TENSOR_MAPS = 16


class Kind(IntEnum):
    """Each with its operands."""

    FAIL = 0  # The message's number.
    RESERVE = 1  # Block's word, bytes, `Space`. If the block must grow, its contents are lost.
    SERVE = 2  # `Request` and its three values.
    POLL = 3
    PAUSE = 4  # Layer's number.
    HOST_KERNEL = 5  # Kernel's number, tasks, arguments.
    HOST_COPY = 6  # Destination, source, bytes; and so for the three below.
    DEVICE_COPY = 7
    UPLOAD = 8
    DOWNLOAD = 9
    WAIT = 10
    # Kernel's number, grid (three), threads, shared bytes, whether it starts by PDL, the number of arguments,
    # the arguments, and then tensor maps: the argument's position, element type, rank, address, offset, swizzle, and
    # five each of extents, strides in bytes and the box's extents, innermost first, and `TensorMap.cleared_bits`.
    GPU_KERNEL = 11
    # In a CUDA graph, the commands after a FOLLOW wait only for the groups that its operands name. Each FOLLOW starts a
    # group, and an operand counts them backwards. A JOIN is the FOLLOW that leaves no branch open.
    FOLLOW = 12
    JOIN = 13
    MARK = 14  # Records the end event, unless the caller is capturing.
    ISSUE = 15  # Flushes the GPU's queue.
    LIBRARY_CALL = 16  # The word that keeps this layer's last `cublas.Call`, and the words of `cublas.Operands`.


class Operand(NamedTuple):
    """A word of the state, plus a constant."""

    word: int
    constant: int = 0


def literal(number: int) -> Operand:
    return Operand(Word.ZERO, number)


@dataclass(frozen=True)
class Command:
    """Skipped if `guard` names a word that is 0."""

    kind: Kind
    operands: Sequence[Operand | int] = ()
    guard: int | None = None


def encode(commands: Iterable[Command]) -> bytes:
    words: list[int] = []
    for command in commands:
        assert len(command.operands) < MOST_OPERANDS
        words += len(command.operands), command.guard or 0, command.kind
        for operand in command.operands:
            words += literal(operand) if isinstance(operand, int) else operand
    return struct.pack(f"<{len(words)}Q", *(word % 2**64 for word in words))
