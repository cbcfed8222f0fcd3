"""The state that a sequence carries from one step to the next, in the engine's own memory.

A cache is updated where it lies. What a step appends counts only once its length does, and what a step overwrites it
logs first. Any other state has two blocks, which change places after each step that succeeds.
"""

import ctypes
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import numpy as np

from .abi import IN_PLACE_SHIFT, UNDO_SHIFT, UNKNOWN, Space, Start, Word
from .conversion import as_input
from .errors import InputError
from .host import array_at, byte_count, forbid_huge_pages
from .program import Program
from .session import FIRST_BLOCK
from .signature import check_shape
from .state import State
from .tables import Link, Shape, TensorInfo, seen_tensors
from .tensors import RawTensor


def first_shape(link: Link, capacity: int, shape_of: Callable[[int], Shape]) -> List[int]:
    """The state's shape before a first step, whose other inputs have these shapes."""
    return [capacity if kind == Start.CAPACITY else at if kind < 0 else shape_of(kind)[at] for kind, at in link.starts]


class Carried:
    """Sets the records of the linked tensors in `words`. On a GPU, its context must be current."""

    def __init__(self, program: Program, words: Any, capacity: int) -> None:
        self._program, self._words, self._capacity = program, words, capacity
        self._gpu, self._records, self._tensors = program.gpu, program.records, program.tensors
        self._seen = seen_tensors(program.directory)
        self._memory = State(FIRST_BLOCK + 2 * len(program.tensors), (), program.settings.memory, program.gpu)
        self._memory.words[Word.STREAM] = self._stream = words[Word.STREAM]
        self.links = links = program.directory.links
        self._in_place = [link for link in links if self._is_in_place(link)]
        self._alternating = [link for link in links if not self._is_in_place(link)]
        self._logged = [link for link in links if link.undo >= 0]
        self._lengths = {link.length for link in links if link.length >= 0}

    def _is_in_place(self, link: Link) -> bool:
        is_cache = link.length >= 0 or link.undo >= 0
        return is_cache and self._program.code.tensor_flags[link.output] >> IN_PLACE_SHIFT == link.input + 1

    def shape(self, number: int) -> Shape:
        start = self._records[number] + 2
        return tuple(self._words[start : start + len(self._tensors[number].shape)])

    def set_shape(self, number: int, shape: Shape) -> None:
        record = self._records[number]
        self._words[record + 1 : record + 2 + len(shape)] = (len(shape), *shape)

    def _tensor(self, number: int) -> RawTensor:
        return RawTensor(self._words[self._records[number]], self._tensors[number].dtype, self.shape(number), self._gpu)

    def reserve(self, number: int, count: int, fill: Optional[int] = None) -> int:
        """Gives a tensor a block of at least so many bytes, and sets each of those to `fill`."""
        word, words = FIRST_BLOCK + 2 * number, self._memory.words
        # New pages are zero, and take no memory until a cache has grown into them.
        wants_new_pages = fill == 0 and self._gpu is None and count > 1 << 16
        if count > words[word + 1] or wants_new_pages:
            self._memory.resize(word, count if fill == 0 else max(count, 2 * words[word + 1]), Space.DEVICE)
        address: int = words[word] or self._words[Word.DEVICE_STATUS]
        if wants_new_pages:
            forbid_huge_pages(address, count)
        elif fill is not None and count and self._gpu is not None:
            self._gpu.driver.call("cuMemsetD8Async", address, fill, count, self._stream)
        elif fill is not None:
            ctypes.memset(address, fill, count)
        self._words[self._records[number]] = address
        return address

    def checked(self, initial: Mapping[str, Any]) -> Dict[int, np.ndarray]:
        """Copies of the state's first values among these, by tensor."""
        arrays: Dict[int, np.ndarray] = {}
        lengths: Dict[int, Tuple[str, int]] = {}
        for link in self.links:
            tensor = self._seen.get(link.input)
            if tensor is None or tensor.name not in initial:
                continue
            array = arrays[link.input] = as_input(tensor, initial[tensor.name]).astype(self._tensors[link.input].dtype)
            check_shape(tensor, array.shape)
            if link.length >= 0:
                count = array.shape[link.axis]
                other, wanted = lengths.setdefault(link.length, (tensor.name, count))
                if count != wanted:
                    raise InputError(
                        f"'{tensor.name}' has {count} positions and '{other}' {wanted}. They must be equal."
                    )
                if count > self._capacity:
                    raise self._full(tensor, count)
        for link in self.links:
            if lengths.get(link.length, ("", 0))[1] and link.input not in arrays:
                raise InputError(
                    f"'{lengths[link.length][0]}' is given, so '{self._tensors[link.input].name}' must be too."
                )
        return arrays

    def _full(self, tensor: TensorInfo, count: int) -> InputError:
        return InputError(
            f"the sequence is full: '{tensor.name}' would have {count} positions, and its capacity is "
            f"{self._capacity}. Reset it, or create one with a larger capacity."
        )

    def start(self, initial: Mapping[int, np.ndarray]) -> None:
        """Makes the state before a first step, whose other inputs have their shapes."""
        lengths = {x.length: initial[x.input].shape[x.axis] for x in self.links if x.length >= 0 and x.input in initial}
        for link in self.links:
            given = initial.get(link.input)
            shape = first_shape(link, self._capacity, self.shape) if given is None else list(given.shape)
            if link.length >= 0:
                shape[link.axis] = self._capacity
            if link.input in lengths:
                shape[-1] = lengths[link.input]
            self.set_shape(link.input, tuple(shape))
            address = self.reserve(link.input, byte_count(self._tensors[link.input].dtype, tuple(shape)), 0)
            if link in self._in_place:
                self._words[self._records[link.output]] = address
            if given is not None:
                for row, part in self._rows(link, given):
                    row.write(part, self._stream)

    def _rows(self, link: Link, array: np.ndarray) -> List[Tuple[RawTensor, np.ndarray]]:
        """Each contiguous piece of the state, with the piece of a contiguous array that goes with it."""
        whole = self._tensor(link.input)
        count = int(np.prod(array.shape[: link.axis])) if link.length >= 0 else 1
        parts = array.reshape(count, -1) if array.size else ()
        step = whole.nbytes // max(count, 1)
        return [(whole._replace(address=whole.address + at * step, shape=x.shape), x) for at, x in enumerate(parts)]

    def read(self, link: Link) -> np.ndarray:
        shape = list(self.shape(link.input))
        if link.length >= 0:
            shape[link.axis] = self.shape(link.length)[-1]
        array = np.empty(shape, self._tensors[link.input].dtype)
        for row, part in self._rows(link, array):
            part[...] = row.read(self._stream)
        return array.astype(self._seen[link.input].dtype, copy=False)

    @property
    def length(self) -> int:
        return self.shape(min(self._lengths))[-1] if self._lengths else 0

    @property
    def is_late(self) -> bool:
        """Whether the data sizes some of the next state."""
        return any(UNKNOWN in self.shape(link.output) for link in self._alternating)

    def prepare(self) -> None:
        """Gives the next state its memory, once its shapes are known. The data may size one, which is placed later."""
        for link in self._alternating:
            shape = self.shape(link.output)
            if link.input in self._lengths:
                self._words[self._records[link.output]] = self._words[Word.DEVICE_STATUS]
            elif UNKNOWN not in shape:
                self.place(link, shape)
        for link in self._logged:
            self.reserve(link.undo, byte_count(np.dtype(np.int64), self.shape(link.undo)), 0xFF)

    def place(self, link: Link, shape: Shape) -> int:
        tensor = self._tensors[link.input]
        for size, (kind, _) in zip(shape, link.starts):
            if kind == Start.GROWING and size > self._capacity:
                raise self._full(tensor, size)
        check_shape(tensor, shape)
        return self.reserve(link.output, byte_count(tensor.dtype, shape))

    def commit(self) -> bool:
        """Makes the results the state, and says whether that has changed a shape."""
        words, blocks, has_changed = self._words, self._memory.words, False
        for link in self._alternating:
            shape = self.shape(link.output)
            if shape != self.shape(link.input):
                self.set_shape(link.input, shape)
                has_changed = True
            if link.input not in self._lengths:
                old, new = FIRST_BLOCK + 2 * link.input, FIRST_BLOCK + 2 * link.output
                blocks[old : old + 2], blocks[new : new + 2] = blocks[new : new + 2], blocks[old : old + 2]
                words[self._records[link.input]] = words[self._records[link.output]]
        return has_changed

    def roll_back(self) -> None:
        """Puts back what a failed step has overwritten. No kernel may still be running."""
        for link in self._logged:
            if link in self._in_place:
                log, cache = self._tensor(link.undo).read(self._stream).reshape(-1), self._tensor(link.input)
                log, bits = log[log >= 0], np.dtype(f"u{cache.dtype.itemsize}")
                cache = cache._replace(dtype=bits, shape=(cache.nbytes // bits.itemsize,))
                values = cache.read(self._stream) if self._gpu else array_at(cache.address, bits, cache.shape)
                values[log >> UNDO_SHIFT] = log.astype(bits)
                if self._gpu is not None:
                    cache.write(values, self._stream)
