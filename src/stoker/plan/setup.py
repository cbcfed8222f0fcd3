"""The plan's function that fills the weights when an engine is loaded.

Each weight is read from the file when its turn comes, so that memory never holds much more than one copy of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Compiled
from stoker.loops.steps import Preparation
from stoker.plan.commands import PLAN_SETUP, Kind, Operand
from stoker.plan.emitting import Emitter, Ledger
from stoker.plan.launches import KernelTable, Launcher
from stoker.plan.lifetimes import launched_buffers
from stoker.plan.memory import aligned
from stoker.plan.weights import WeightStore
from stoker.runtime.abi import Request, Space, Word

_STAGING_WORTH_SHRINKING = 4 << 20


def _bytes_of(buffer: Buffer) -> int:
    count = buffer.nbytes
    assert isinstance(count, int), f"the size of {buffer} is not fixed"
    return count


def _lay_out(buffers: Sequence[Buffer], block: int) -> tuple[dict[Buffer, Operand], int]:
    addresses, end = {}, 0
    for buffer in dict.fromkeys(buffers):
        addresses[buffer] = Operand(block, end)
        end += aligned(max(_bytes_of(buffer), 1))
    return addresses, end


def _staged_buffers(preparation: Preparation, gpu: bool) -> list[Buffer]:
    """Those that pass through the host's staging block."""
    weight = preparation.weight
    if not preparation.launches:
        return [weight] if gpu else []
    used = [*preparation.constants, *launched_buffers(preparation.launches)]
    return [buffer for buffer in used if gpu or buffer is not weight]


def write_setup(
    ledger: Ledger,
    preparations: Sequence[Preparation],
    kernels: KernelTable,
    host: Compiled,
    store: WeightStore,
    gpu: bool,
) -> tuple[dict[Buffer, Operand], int]:
    """Returns the address of each weight, and the bytes of all."""
    setup, staging = Emitter(ledger, PLAN_SETUP), ledger.new_words(2)
    weights, weight_bytes = _lay_out([preparation.weight for preparation in preparations], Word.WEIGHTS)
    layouts = [_lay_out(_staged_buffers(preparation, gpu), staging) for preparation in preparations]
    setup.add(Kind.SERVE, Request.RESIZE, Word.WEIGHTS, weight_bytes, Space.DEVICE)
    # Pages of the weights count only once they are filled. So the largest go first, and staging shrinks as they grow.
    room = 0
    for preparation, (staged, needed) in sorted(zip(preparations, layouts, strict=True), key=lambda pair: -pair[1][1]):
        if needed > room or needed * 2 < room > _STAGING_WORTH_SHRINKING:
            setup.add(Kind.SERVE, Request.RESIZE, staging, room := needed, Space.HOST)
        weight = preparation.weight
        addresses = {weight: weights[weight], **staged}
        for constant in preparation.constants:
            assert constant.array is not None
            destination = addresses[constant if preparation.launches else weight]
            setup.add(
                Kind.SERVE, Request.READ, destination, store.add(constant.array, constant.dtype), _bytes_of(constant)
            )
        launcher = Launcher(setup, kernels, host, addresses, setup.size)
        for launch in preparation.launches:
            launcher.launch(launch)
        if gpu:
            setup.add(Kind.UPLOAD, weights[weight], addresses[weight], _bytes_of(weight))
            setup.add(Kind.WAIT)  # The next weight overwrites the staging block.
    setup.add(Kind.WAIT)
    setup.add(Kind.SERVE, Request.RESIZE, staging, 0, Space.HOST)
    setup.finish()
    return weights, weight_bytes
