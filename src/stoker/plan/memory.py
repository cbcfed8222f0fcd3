"""Where the buffers of a run lie.

Those whose size follows from the inputs' shapes share the slots of one arena, whose offsets are computed for each set
of shapes. Those whose size is known only during the run share blocks, which grow when they are about to be written,
unless they have been given `rooms` for their largest size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import ALIGNMENT, Buffer
from stoker.native import I64
from stoker.plan.commands import Kind, Operand, literal
from stoker.plan.emitting import TOO_LARGE, Emitter
from stoker.plan.lifetimes import Lifetime, Overlap, share
from stoker.runtime.abi import Space, Word


def hinted_value(size: Size, hints: Mapping[Symbol, int]) -> int:
    return sizes.evaluate(size, {symbol: hints.get(symbol, 1) for symbol in sizes.symbols_of([size])})


def aligned(count: int) -> int:
    return count + -count % ALIGNMENT


class Memory:
    def __init__(
        self, hints: Mapping[Symbol, int], rooms: Mapping[Buffer, Size], overlaps: Mapping[Buffer, Overlap]
    ) -> None:
        self.addresses: dict[Buffer, Operand] = {}
        self.blocks: dict[Buffer, int] = {}
        self.hinted_bytes = 0
        self._exchanging: set[tuple[Buffer, Buffer]] = set()
        self._hints, self._rooms, self._overlaps = hints, rooms, overlaps

    def fits_arena(self, buffer: Buffer, is_early: Callable[[Size], bool]) -> bool:
        return buffer in self._rooms or all(map(is_early, buffer.shape))

    def _bytes(self, buffer: Buffer) -> Size:
        return self._rooms.get(buffer, buffer.nbytes)

    def _largest_first(self, buffers: Sequence[Buffer], lifetimes: Mapping[Buffer, Lifetime]) -> list[list[Buffer]]:
        hinted = {count: hinted_value(count, self._hints) for count in set(map(self._bytes, buffers))}
        groups = share(sorted(buffers, key=lambda buffer: -hinted[self._bytes(buffer)]), lifetimes, self._overlaps)
        self.hinted_bytes += sum(aligned(hinted[self._bytes(group[0])]) for group in groups)
        return groups

    def place_in_blocks(self, run: Emitter, buffers: Sequence[Buffer], lifetimes: Mapping[Buffer, Lifetime]) -> None:
        for group in self._largest_first(buffers, lifetimes):
            word = run.ledger.new_words(2)
            self.blocks.update(dict.fromkeys(group, word))
            self.addresses.update(dict.fromkeys(group, Operand(word)))

    def place_in_arena(
        self, shapes: Emitter, run: Emitter, buffers: Sequence[Buffer], lifetimes: Mapping[Buffer, Lifetime]
    ) -> None:
        """`shapes` gets the code that computes the offsets, and `run` the code that turns them into addresses."""
        if not buffers:
            return
        f, arena = shapes.f, run.ledger.new_words(2)
        run.add(Kind.RESERVE, arena, Operand(Word.ARENA_BYTES), Space.DEVICE)
        slots = self._largest_first(buffers, lifetimes)
        # Slots of fixed size go first, so that their offsets are constants.
        slots.sort(key=lambda slot: any(not isinstance(self._bytes(buffer), int) for buffer in slot))
        end = f.constant(0, I64)
        offsets: list[tuple[Operand, list[Buffer]]] = []
        for slot in slots:
            offsets.append((shapes.keep(end) if end.known is None else literal(int(end.known)), slot))
            count = f.constant(1, I64)
            for each in dict.fromkeys(map(self._bytes, slot)):
                count = f.maximum(count, shapes.value(shapes.byte_count(each)))
            end = f.minimum(end + (count + (ALIGNMENT - 1) & -ALIGNMENT), TOO_LARGE)
        shapes.state[Word.ARENA_BYTES] = end
        if any(offset.word != Word.ZERO for offset, _ in offsets):
            run.flush()
        for offset, slot in offsets:
            fixed = offset.word == Word.ZERO
            address = Operand(arena, offset.constant) if fixed else run.keep(run.state[arena] + run.value(offset))
            self.addresses.update(dict.fromkeys(slot, address))

    def can_exchange(self, first: Buffer, second: Buffer, is_early: Callable[[Size], bool]) -> bool:
        """Whether each would fit the other's memory."""
        in_arena = [self.fits_arena(buffer, is_early) for buffer in (first, second)]
        return not any(in_arena) or (all(in_arena) and self._bytes(first) == self._bytes(second))

    def let_exchange(self, run: Emitter, first: Buffer, second: Buffer) -> None:
        """Gives two placed buffers addresses that `exchanged_words` can swap."""
        self._exchanging.add((first, second))
        if first not in self.blocks:
            run.flush()
            self.addresses.update({each: run.keep(run.value(self.addresses[each])) for each in (first, second)})

    def exchanged_words(self, first: Buffer, second: Buffer) -> list[tuple[int, int]]:
        """The pairs of words to swap so that each buffer gets the other's memory; none if they cannot."""
        count = 0 if (first, second) not in self._exchanging else 2 if first in self.blocks else 1
        return [(self.addresses[first].word + at, self.addresses[second].word + at) for at in range(count)]

    def reserve(self, emitter: Emitter, buffer: Buffer, space: Space = Space.DEVICE, guard: int | None = None) -> None:
        """Makes room for a buffer that is about to be written."""
        if buffer in self.blocks:
            request = self.blocks[buffer], emitter.byte_count(buffer.nbytes)
            if request not in emitter.reserved:
                emitter.add(Kind.RESERVE, *request, space, guard=guard)
                if guard is None:
                    emitter.reserved.add(request)
