"""How the blocks of a persistent kernel wait for each other, even if not all of them fit on the GPU at once."""

import triton
import triton.language as tl


@triton.jit
def join_team(counters, wanted, patience):
    """This block's number, and the size of the team. Both `counters` start at zero.

    Each block takes a ticket and waits a while for the others. The first to stop waiting fixes the team at the tickets
    that it has seen. So every member is running, and may be waited for. A block that came too late must do nothing.
    """
    member = tl.atomic_add(counters, 1, sem="relaxed")
    seen, waited = member + 1, member * 0
    while (seen < wanted) & (waited < patience):
        seen = tl.atomic_max(counters, 0, sem="relaxed")
        waited += 1
    fixed = tl.atomic_cas(counters + 1, seen * 0, seen, sem="relaxed")
    return member, tl.where(fixed == 0, seen, fixed)


@triton.jit
def await_written(pointers, mask):
    """Spins until no element has all its bits set. The data is its own flag, which spares a fence and a round trip."""
    is_missing = tl.full((), 1, tl.int32)
    while is_missing != 0:
        is_missing = tl.max((tl.load(pointers, mask, 0, volatile=True) == -1).to(tl.int32))
