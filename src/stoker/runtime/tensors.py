"""Tensors at raw addresses, on the host or a GPU: reading, writing and poisoning them."""

from typing import Any, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from .cuda import Gpu
from .host import address_of, array_at, byte_count
from .tables import Shape, dtype_named, poison_value


class RawTensor(NamedTuple):
    """With a `gpu`, the address is the device's, and the methods need its context to be current."""

    address: int
    dtype: np.dtype
    shape: Shape
    gpu: Optional[Gpu] = None

    @property
    def nbytes(self) -> int:
        return byte_count(self.dtype, self.shape)

    def read(self, stream: int = 0) -> np.ndarray:
        """A copy, made once the work queued on the stream is done."""
        if self.gpu is None:
            return array_at(self.address, self.dtype, self.shape).copy()
        array = np.empty(self.shape, self.dtype)
        self.gpu.download(address_of(array), self.address, array.nbytes, stream)
        self.gpu.synchronize(stream)
        return array

    def strided(self, strides: Optional[Shape], stream: int = 0) -> np.ndarray:
        """A view on the host, or a copy from the GPU. Strides are in elements, and None if they are row-major."""
        address, dtype, shape, gpu = self
        if strides is None or 0 in shape:
            return self.read(stream) if gpu else array_at(address, dtype, shape)
        reaches = [(size - 1) * strides[axis] for axis, size in enumerate(shape)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        span = RawTensor(address + low * dtype.itemsize, dtype, (high - low + 1,), gpu).strided(None, stream)
        in_bytes = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, span.view(np.uint8).data, -low * dtype.itemsize, in_bytes)

    def write(self, values: np.ndarray, stream: int = 0) -> None:
        """Broadcasts `values` over the tensor."""
        if self.gpu is None:
            array_at(self.address, self.dtype, self.shape)[...] = values
            return
        array = np.empty(self.shape, self.dtype)
        array[...] = values
        self.gpu.upload(self.address, address_of(array), array.nbytes, stream)
        self.gpu.synchronize(stream)

    def poison(self, stream: int = 0) -> None:
        self.write(poison_value(self.dtype), stream)


def overlap(start: int, count: int, other_start: int, other_count: int) -> bool:
    return max(start, other_start) < min(start + count, other_start + other_count)


def resolve(words: Any, operand: Sequence[int]) -> int:
    """A number in a plan's details: a word of the state, and a constant to add."""
    return int(words[operand[0]] + operand[1])


def locate(words: Any, place: Mapping[str, Any], gpu: Optional[Gpu]) -> RawTensor:
    shape = tuple(resolve(words, size) for size in place["shape"])
    return RawTensor(resolve(words, place["address"]), dtype_named(place["dtype"]), shape, gpu)
