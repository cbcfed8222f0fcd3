"""What a warp does for each instruction of PTX that `simt.thread` writes, as NVIDIA's manual defines it.

It holds a kernel to that manual, where a real GPU might forgive: on alignment, on races in shared memory, and on the
layout of `wmma`'s fragments, which here is random.
"""

import ctypes
import functools
import re

import numpy as np

WARP = 32
_TYPES = {"f16": np.float16, "f32": np.float32, "s8": np.int8, "u8": np.uint8, "s32": np.int32}
_ALL_MEMORY = np.ctypeslib.as_array((ctypes.c_uint8 * (1 << 56)).from_address(4096))
_SECRET_ORDER = np.random.default_rng(0).permutation(256)


class SharedMemory:
    """`conflicts` has, for each instruction, the most turns that one of its transactions took."""

    def __init__(self, size, conflicts):
        self.bytes, self.conflicts = np.full(size, 0xFF, np.uint8), conflicts
        self._readers, self._writers = np.zeros((2, size), np.uint32)

    def barrier(self):
        self._readers[:] = self._writers[:] = 0

    def places(self, name, warp, addresses, size, *, writes):
        assert not (addresses % size).any(), f"{name} is not aligned"
        places = addresses[:, None] + np.arange(size)
        others = self._writers[places] | (self._readers[places] if writes else 0)
        assert not (others & ~np.uint32(1 << warp)).any(), f"{name} races with another warp"
        (self._writers if writes else self._readers)[places] |= np.uint32(1 << warp)
        if self.conflicts is not None and not name.startswith("wmma"):
            lanes = 128 // max(size, 4)
            groups = (np.unique(places[at : at + lanes] // 4) for at in range(0, len(places), lanes))
            self.conflicts[name] = max([self.conflicts.get(name, 1), *(np.bincount(x % 32).max() for x in groups)])
        return places


class Warp:
    """Each method takes a row of operands for each lane, and gives a row of 32-bit results."""

    def __init__(self, number, shared, allowed):
        self._number, self._shared, self._allowed = number, shared, allowed

    def execute(self, text, operands):
        method, name, is_predicated, last = _parsed(text)
        active = operands[:, -1] != 0 if is_predicated else np.ones(WARP, bool)
        return getattr(self, method)(name, operands[:, :-1] if is_predicated else operands, active, last)

    def _memory(self, name, addresses, size, *, writes):
        if "shared" in name:
            return self._shared.bytes, self._shared.places(name, self._number, addresses, size, writes=writes)
        assert not (addresses % size).any(), f"{name} is not aligned"
        if self._allowed is not None and addresses.size:
            starts, ends = self._allowed
            block = max(int(np.searchsorted(starts, addresses.min(), "right")) - 1, 0)
            assert starts[block] <= addresses.min() and addresses.max() + size <= ends[block], "it left its memory"
        return _ALL_MEMORY, addresses[:, None] - 4096 + np.arange(size)

    def ld(self, name, operands, active, _):
        size = _access_bytes(name)
        memory, places = self._memory(name, operands[active, 0], size, writes=False)
        loaded = np.zeros((WARP, max(size, 4)), np.uint8)
        loaded[active, :size] = memory[places]
        return loaded

    def st(self, name, operands, active, _):
        size = _access_bytes(name)
        memory, places = self._memory(name, operands[active, 0], size, writes=True)
        memory[places] = _elements(operands[active, 1:], "u8")[:, :size]

    def prefetch(self, name, operands, active, _):
        self._memory(name, operands[active, 0], 1, writes=False)

    def shfl(self, name, operands, active, numbers):
        return _elements(operands[np.arange(WARP) ^ numbers[0]], "s32")

    def ldmatrix(self, name, operands, *_):
        count = int(re.search(r"\.x(\d)", name)[1])
        memory, places = self._memory(name, operands[:, 0], 16, writes=False)
        return memory[places[: 8 * count]].reshape(count, WARP, 4).swapaxes(0, 1).reshape(WARP, -1)

    def mma(self, name, operands, *_):
        shape, _, _, result, left, right, _ = name.split(".")[3:]
        height = {"m16n8k8": 2, "m8n8k16": 1}[shape]
        a = np.concatenate([_elements(operands[:, [at]], left).reshape(8, -1) for at in range(height)])
        b = _elements(operands[:, [height]], right).reshape(8, -1)
        sums = _elements(operands[:, height + 1 :], result)
        product = a.astype(sums.dtype) @ b.astype(sums.dtype).T
        return sums + product.reshape(height, WARP, 2).swapaxes(0, 1).reshape(WARP, -1)

    def _matrix(self, name, operands, stride, *, writes):
        itemsize, fragment_bytes = (4, 32) if writes else (2, 32) if name.endswith("f16") else (1, 8)
        assert (operands[:, 0] == operands[0, 0]).all(), "the lanes of a wmma differ in their address"
        rows = operands[0, 0] + np.arange(16) * stride * itemsize
        assert not (rows % fragment_bytes).any() and not rows[0] % 32, f"{name} is not aligned"
        return self._memory(name, (rows[:, None] + 16 * np.arange(itemsize)).ravel(), 16, writes=writes)

    def wmma_load(self, name, operands, active, numbers):
        assert (".a." in name and ".row." in name) or (".b." in name and ".col." in name)
        memory, places = self._matrix(name, operands, numbers[0], writes=False)
        fragment = memory[places].ravel().view(_TYPES[name.rpartition(".")[2]])[_SECRET_ORDER].reshape(WARP, -1)
        return np.tile(fragment, fragment.itemsize)

    def wmma_store(self, name, operands, active, numbers):
        memory, places = self._matrix(name, operands, numbers[0], writes=True)
        memory[places] = _in_order(_elements(operands[:, 1:], "s32")).view(np.uint8).reshape(places.shape)

    def wmma_mma(self, name, operands, *_):
        result, *types = name.split(".")[7:]
        kind, words = ("f16", 8) if result == "f32" else (types[0], 2)
        assert result == "f32" or types[0] == types[1], "wmma takes no mix of signs"
        a, b = (_in_order(_elements(operands[:, at : at + words], kind)[:, :8]) for at in (0, words))
        sums = _elements(operands[:, 2 * words :], result)
        return sums + (a.astype(sums.dtype) @ b.astype(sums.dtype).T).ravel()[_SECRET_ORDER].reshape(WARP, -1)

    def bar(self, name, *_):
        assert name == "bar.warp.sync"


@functools.cache
def _parsed(text):
    """The method, the instruction's name, whether it has a predicate, and its operands that are numbers."""
    predicate, name, rest = re.fullmatch(r"(?:mov\.u32 \$\d, 0; )*(@\$\d+ )?(\S+) (.*);", text).groups()
    method = "_".join(name.split(".")[: 2 if name.startswith("wmma") else 1])
    return method, name, bool(predicate), [int(word) for word in rest.split(", ") if word.isdigit()]


@functools.cache
def _access_bytes(name):
    lanes, bits = re.search(r"(?:\.v(\d))?\.u(\d+)$", name).groups()
    return int(lanes or 1) * int(bits) // 8


def _elements(registers, kind):
    return np.ascontiguousarray(registers, np.int32).view(_TYPES[kind])


def _in_order(fragment):
    matrix = np.empty(256, fragment.dtype)
    matrix[_SECRET_ORDER] = fragment.ravel()
    return matrix.reshape(16, 16)
