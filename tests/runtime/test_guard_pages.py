"""The cases, with every temporary buffer, input and output between pages that cannot be touched."""

import ctypes
import mmap

import numpy as np
import pytest

import stoker
from stoker.loops.buffers import ALIGNMENT
from stoker.plan import memory
from stoker.runtime import Settings, load
from stoker.runtime.host import HostMemory, array_at, libc
from tests.cases import CASES
from tests.support.case_models import case_model

CANARY = 0xA5


class GuardedMemory(HostMemory):
    """Puts each block against the guard page after it, or before it. What alignment leaves over holds a canary."""

    def __init__(self, at_end):
        self.at_end, self.blocks, self.trampled = at_end, {}, []

    def allocate(self, count, alignment=ALIGNMENT):
        room = count + -count % mmap.PAGESIZE
        start = super().allocate(room + 2 * mmap.PAGESIZE) + mmap.PAGESIZE
        for guard in (start - mmap.PAGESIZE, start + room):
            libc.mprotect(guard, mmap.PAGESIZE, 0)
        ctypes.memset(start, CANARY, room)
        address = start + (room - count) // alignment * alignment * self.at_end
        self.blocks[address] = start, room, count
        return address

    def free(self, address, count):
        start, room, count = self.blocks.pop(address)
        spare = ctypes.string_at(start, address - start) + ctypes.string_at(
            address + count, start + room - address - count
        )
        if spare.count(CANARY) != len(spare):
            self.trampled.append(count)
        super().free(start - mmap.PAGESIZE, room + 2 * mmap.PAGESIZE)

    def holding(self, array):
        placed = array_at(self.allocate(max(array.nbytes, array.itemsize), array.itemsize), array.dtype, array.shape)
        placed[...] = array
        return placed


@pytest.mark.parametrize("name", CASES)
def test_kernels_stay_inside_their_buffers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(memory.Memory, "fits_arena", lambda self, buffer, is_early: False)
    monkeypatch.setattr(memory, "share", lambda buffers, *_: [[buffer] for buffer in buffers])
    model, data_sets = case_model(name, tmp_path)
    built = stoker.build(model, device="cpu", optimization_level=0)
    for inputs, _ in data_sets:
        expected = built.run(inputs)
        for guarded in (GuardedMemory(at_end=True), GuardedMemory(at_end=False)):
            engine = load(built.file, Settings(memory=guarded), warm_up=False)
            outputs = {name: guarded.holding(np.zeros_like(array)) for name, array in expected.items()}
            engine.run({name: guarded.holding(array) for name, array in inputs.items()}, outputs)
            np.testing.assert_equal(outputs, expected)
            del engine
            for address in list(guarded.blocks):
                guarded.free(address, 0)
            assert not guarded.trampled
