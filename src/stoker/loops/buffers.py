"""Memory, and how tensors lie in it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import Array, DType
from stoker.ir.graph import Graph
from stoker.ir.sizes import Shape, Size
from stoker.ir.storage import SUB_BYTE

ALIGNMENT = 256
"""Bytes. Inputs, outputs and the random state are aligned only to their element, and every other buffer to this."""


class Storage(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    WEIGHT = enum.auto()
    """Filled when the engine loads, by its `recipe`."""
    TEMPORARY = enum.auto()
    """Lives from the first step that mentions it to the last, and starts out as garbage."""
    RANDOM_STATE = enum.auto()
    """Seeded by the runtime, and kept from one run to the next."""
    CONSTANT = enum.auto()
    """A constant of the portable graph, row-major and in the type that the file holds it in. Only recipes read it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Row-major memory of `shape`. Kernels address it by flat offsets, in elements.

    A weight's `recipe` is a graph without inputs over the portable graph's constants; its one output is the content.
    """

    dtype: DType
    shape: Shape
    storage: Storage = Storage.TEMPORARY
    name: str = ""
    recipe: Graph | None = None
    array: Array | None = None

    @property
    def count(self) -> Size:
        return sizes.product(self.shape)

    @property
    def per_byte(self) -> int:
        """Sub-byte weights are packed, which `scalars.load` knows. What kernels write takes a byte for each element."""
        return 8 // SUB_BYTE.get(self.dtype, 8) if self.storage in (Storage.WEIGHT, Storage.CONSTANT) else 1

    @property
    def nbytes(self) -> Size:
        return sizes.ceil_div(self.count, self.per_byte) * self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        return self.storage not in (Storage.INPUT, Storage.OUTPUT, Storage.RANDOM_STATE)

    def __repr__(self) -> str:
        return f"<{self.storage.name.lower()} {self.name}: {self.dtype.name}{list(self.shape)}>"


@dataclass(frozen=True)
class Placement:
    """Where a tensor lies: the element at `index` is `buffer[offset + index . strides]`.

    The buffer's type may be narrower than the tensor's, which is how a float32 graph runs in FP16.
    The stride of an axis of length 1 is 0.
    """

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    def at(self, index: Sequence[Size]) -> Size:
        return sizes.recombine(self.offset + sizes.dot(index, self.strides))


def ordered_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of dense memory whose axes lie in `order`, outermost first."""
    strides = dict(zip(order, sizes.strides_of([shape[axis] for axis in order]), strict=True))
    return tuple(0 if extent == 1 else strides[axis] for axis, extent in enumerate(shape))


def whole(buffer: Buffer) -> Placement:
    return Placement(buffer, buffer.shape, ordered_strides(buffer.shape, range(len(buffer.shape))))
