"""What the templates that keep channels in their lanes share."""

from __future__ import annotations

from collections.abc import Callable

from stoker.loops.buffers import Buffer
from stoker.native import F32, Value
from stoker.targets.cpu import access
from stoker.targets.cpu.elements import from_memory, memory_type
from stoker.targets.cpu.epilogue import first_lanes
from stoker.targets.cpu.scope import Scope


def load_channels(scope: Scope, pixel: Value, buffer: Buffer, mask: Value | None) -> Value:
    """A vector of the buffer's elements from that address on, as float32."""
    f, machine = scope.f, scope.writer.machine
    lanes = access.Lanes(memory_type(buffer.dtype).vector(machine.lanes), pixel, f.value(1))
    return from_memory(f, machine, access.load(f, machine, lanes, mask), buffer.dtype).cast(F32)


def each_vector(scope: Scope, channels: int, body: Callable[[Value, Value | None], None]) -> None:
    """Calls `body(first channel, mask)` in a loop over whole vectors, and once more for what is left."""
    f, lanes = scope.f, scope.writer.machine.lanes
    whole, rest = divmod(channels, lanes)
    if whole:
        with f.loop(0, whole * lanes, lanes) as channel:
            body(channel, None)
    if rest:
        body(f.value(whole * lanes), first_lanes(f, f.value(rest), lanes))
