"""Refusing a run whose outputs overlap its inputs or each other, but where an output may be an input's very memory."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from stoker.loops.buffers import Buffer, Storage
from stoker.loops.steps import Reuse
from stoker.native import Module
from stoker.plan.commands import Operand
from stoker.plan.emitting import Emitter
from stoker.plan.routines import Routine
from stoker.runtime.signature import overlap_message

_CHECK = "stoker_check_apart"
# A row of the table: the word of the address, the bytes and the condition of sharing as operands, the row with which
# it may share, and the message, which is 0 for an input.
_ADDRESS, _BYTES, _CONDITION, _PARTNER, _MESSAGE, _ROW_WORDS = 0, 1, 3, 5, 6, 7


def write_overlap_check(module: Module) -> None:
    r = Routine(module, _CHECK, 2, exported=True)
    f, state, (table, count) = r.f, r.state, r.parameters
    with f.loop(0, count) as number:
        row = r.words(r.words(table).at(number * _ROW_WORDS))
        start, size = state[row[_ADDRESS]], state[row[_BYTES]] + row[_BYTES + 1]
        with f.when((row[_MESSAGE] != 0) & (size > 0)), f.loop(0, number) as earlier:
            other = r.words(r.words(table).at(earlier * _ROW_WORDS))
            other_start, other_size = state[other[_ADDRESS]], state[other[_BYTES]] + other[_BYTES + 1]
            with f.when((other_size > 0) & (start < other_start + other_size) & (other_start < start + size)):
                may_share = (row[_PARTNER] == earlier) & (state[row[_CONDITION]] + row[_CONDITION + 1] != 0)
                r.return_if(~may_share | (start != other_start), row[_MESSAGE])
    r.succeed()


def check_overlaps(
    run: Emitter, records: Mapping[Buffer, int], reuses: Mapping[Buffer, Reuse], counts: Mapping[Buffer, Operand]
) -> None:
    """`records` has the inputs, and then the outputs. `counts` gives the bytes that each is known to have."""
    numbers = {buffer: number for number, buffer in enumerate(records)}
    inputs = {buffer.name: buffer for buffer in records if buffer.storage is Storage.INPUT}
    words: list[int] = []
    for buffer, record in records.items():
        reuse, message = reuses.get(buffer), 0
        # An output with an input's name is that input, passed through.
        partner = reuse.source if reuse else inputs.get(buffer.name)
        if buffer.storage is Storage.OUTPUT:
            text = (
                overlap_message(buffer.name, reuse.source.name, reuse.condition != 1)
                if reuse
                else overlap_message(buffer.name)
            )
            message = run.ledger.message(text, blames_input=True)
        condition = run.size(reuse.condition if reuse else 1)
        words += record, *counts[buffer], *condition, numbers[partner] if partner else -1, message
    run.check(_CHECK, run.ledger.module.data(struct.pack(f"<{len(words)}q", *words)), len(records))
