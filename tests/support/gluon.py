"""Gluon for Triton's interpreter: as much as `device/hopper.py` uses.

Each warpgroup is a thread. Copies and products happen at once, but barriers count their arrivals and bytes as the
hardware's do, so that a wrong protocol gives wrong numbers or a deadlock, which is reported.
"""

import contextvars
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from stoker.targets.cuda.device import hopper

_PATIENCE_SECONDS = 20
_changed = threading.Condition()
_moved_rows = contextvars.ContextVar("rows of A", default=None)
block_of_pair = contextvars.ContextVar("a block that runs beside another", default=None)


def _plain(value):
    value = tl.core._unwrap_if_constexpr(value)
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


class _Shared:
    """A block of shared memory, a barrier, or an array of either."""

    layout = None

    def __init__(self, dtype, shape, layout=None, content=None):
        self.dtype, self.shape, self.content = dtype, [_plain(extent) for extent in shape], content
        self.phase = self.awaited_bytes = self.arrived = self.arrivals = 0
        self._items = {}

    def index(self, number):
        assert 0 <= _plain(number) < self.shape[0]
        item = self._items.setdefault(_plain(number), _Shared(self.dtype, self.shape[1:]))
        item.whole, item.number = self, _plain(number)
        return item

    def load(self, layout):
        return self.content

    def store(self, value):
        self.content = value

    def _keep_alive(self):
        pass

    def permute(self, order):
        return _Shared(self.dtype, self.shape[::-1], content=tl.trans(self.content))

    def reinterpret(self, dtype, shape, layout):
        seen = _Shared(dtype, shape, content=self.content.to(dtype, bitcast=True))
        seen.whole, seen.number = self.whole, self.number
        return seen

    def count(self, change):
        self.awaited_bytes += change
        is_early = block_of_pair.get() and not self.arrived
        assert self.awaited_bytes >= 0 or is_early, "more bytes came than were expected"
        if not self.awaited_bytes and self.arrived == self.arrivals:
            self.phase, self.arrived = self.phase + 1, 0
            _changed.notify_all()


class _Block:
    """One of a cluster of two. Both lay out their shared memory alike."""

    def __init__(self, number):
        self.number, self.arrays, self.jobs, self.other = number, [], [], None
        self.running = 0

    def twin(self, item):
        assert self.other.running, "the other block has ended"
        return self.other.arrays[self.arrays.index(item.whole)].index(item.number)


def _allocate(*arguments):
    made = _Shared(*arguments)
    if block := block_of_pair.get():
        block.arrays.append(made)
    return made


def _release_in_pair(barrier, condition=True):
    if _plain(condition):
        for each in (barrier, block_of_pair.get().twin(barrier)):
            _expect(each, 0)


def _tma_multicast(descriptor, corner, barrier, memory, condition):
    if _plain(condition):
        _tma_load(descriptor, corner, barrier, memory)
        _tma_load(descriptor, corner, *map(block_of_pair.get().twin, (barrier, memory)))


def _init(barrier, arrivals):
    barrier.arrivals = _plain(arrivals)


def _expect(barrier, count, pred=True):
    if _plain(pred):
        assert barrier.arrived < barrier.arrivals, "a stage was refilled before it was full"
        barrier.arrived += 1
        barrier.count(_plain(count))


def _wait(barrier, parity):
    assert _changed.wait_for(lambda: barrier.phase & 1 != _plain(parity), _PATIENCE_SECONDS), "deadlock"


def _tma_load(descriptor, corner, barrier, memory, pred=True):
    if _plain(pred):
        # A box may be larger than the block that it is copied to, and then goes on into the next ones.
        rows = descriptor.load(corner).handle.data[tuple(map(slice, descriptor.box))].reshape(-1, memory.shape[1])
        rows = _in_tf32(rows, 0x1000) if descriptor.rounds else rows
        height = memory.shape[0]
        for block in range(-(-len(rows) // height)):
            part = np.resize(rows[block * height :], memory.shape)
            memory.whole.index(memory.number + block).content = _tensor(part, memory.dtype)
        barrier.count(-rows.nbytes)


def _tensor(array, dtype):
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


def _in_tf32(array, added=0):
    return ((array.view(np.int32) + added) & -0x2000).view(np.float32)


def _move_a(first, pitch, row_bytes):
    _moved_rows.set((_plain(first) + _plain(pitch) * np.arange(8)[:, None] + np.arange(8)).reshape(-1))


def _tma_store(descriptor, corner, memory):
    descriptor.store(corner, memory.content.reshape(*descriptor.block_shape))


def _multiply(left, right, total, use_acc, is_async):
    start = total if _plain(use_acc) else tl.zeros_like(total)
    if (moved := _moved_rows.get()) is not None:
        blocks = (left.whole.index(left.number + at).content for at in range(moved.max() // left.shape[0] + 1))
        rows = np.concatenate([block.handle.data for block in blocks]).view(left.content.handle.data.dtype)
        left = _tensor(rows[moved], left.content.dtype)
    operands = left.content if isinstance(left, _Shared) else left, right.content
    if right.dtype == tl.float32:
        operands = (_tensor(_in_tf32(x.handle.data), tl.float32) for x in operands)
    return tl.dot(*operands, start, out_dtype=total.dtype)


def _stages_for(descriptor, count):
    return _allocate(descriptor.dtype, [count, *descriptor.declared[-2:]])


def _specialize(jobs, warps, registers):
    jobs = [(contextvars.copy_context(), *job) for job in jobs]
    if block := block_of_pair.get():
        block.jobs, block.running = jobs, len(jobs)
    else:
        _run_side_by_side(jobs)


def _run_side_by_side(jobs):
    def run(function, arguments):
        with _changed:
            function(*arguments)
            if block := block_of_pair.get():
                block.running -= 1

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(context.run, run, *job) for context, *job in jobs]
    for job in reversed(running):
        job.result()


def run_pair(kernel, first):
    """Runs that block and the next, whose warpgroups start when both have set up their barriers."""
    one, other = _Block(first), _Block(first + 1)
    one.other, other.other = other, one
    for block in (one, other):
        token = block_of_pair.set(block)
        kernel()
        block_of_pair.reset(token)
    _run_side_by_side(one.jobs + other.jobs)


def _nothing(*arguments, **keywords):
    return None


def install():
    space = types.SimpleNamespace
    hopper.specialize, hopper.expect, hopper.tma_load, hopper.stages_for = _specialize, _expect, _tma_load, _stages_for
    hopper.accumulator_layout = hopper.operand_layout = hopper.row_layout = hopper.vector_layout = (
        hopper.sync_warpgroup
    ) = _nothing
    hopper.warp_layout = _nothing
    hopper.release_in_pair, hopper.tma_multicast = _release_in_pair, _tma_multicast
    hopper.move_a, hopper._computed_here = _move_a, lambda x: x
    hopper.as_operand = lambda sums, dtype: sums.to(dtype)
    hopper.in_layout, hopper.computed_here = lambda x, layout: x, lambda x: x
    hopper.reinterpret = _Shared.reinterpret
    hopper.gl = space(
        int64=tl.int64,
        float32=tl.float32,
        zeros_like=tl.zeros_like,
        constexpr=tl.constexpr,
        static_range=lambda count: range(_plain(count)),
        allocate_shared_memory=_allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        expand_dims=lambda x, axis: tl.expand_dims(x, _plain(axis)),
        zeros=lambda shape, dtype, layout: tl.zeros(shape, dtype),
        SliceLayout=_nothing,
        SwizzledSharedLayout=_nothing,
    )
    hopper.mbarrier = space(
        init=_init, MBarrierLayout=_nothing, wait=_wait, arrive=lambda barrier, pred: _expect(barrier, 0, pred)
    )
    hopper.tma, hopper.tma_store_shared = space(store_wait=_nothing), _tma_store
    hopper.hopper = space(
        fence_async_shared=_nothing,
        warpgroup_mma=_multiply,
        warpgroup_mma_wait=lambda pending, totals: totals if len(totals) > 1 else totals[0],
    )
