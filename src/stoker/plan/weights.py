"""The weights section of an engine file, which the portable graph and every target's set-up share."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from stoker.ir.dtypes import Array, DType
from stoker.ir.storage import SUB_BYTE, pack, stored_bytes
from stoker.native.halves import converted
from stoker.runtime.engine_file import ALIGNMENT
from stoker.runtime.host import address_of

_COMPARED_BY_VALUE = 4096


class WeightStore:
    """Gives each distinct array one place. Arrays are held, not copied."""

    def __init__(self) -> None:
        self.size = 0
        self._places: dict[Hashable, tuple[int, Array, DType]] = {}

    @staticmethod
    def _key(array: Array) -> Hashable:
        if array.nbytes <= _COMPARED_BY_VALUE:
            return array.tobytes()
        layout = None if array.flags.c_contiguous else (array.shape, array.strides)
        return address_of(array), array.nbytes, layout

    def add(self, array: Array, stored: DType) -> int:
        """The offset at which the elements lie, in row-major order, packed or narrowed to their `stored` type."""
        key = self._key(array), stored.name if stored != array.dtype or stored in SUB_BYTE else None
        if key not in self._places:
            self._places[key] = self.size, array, stored
            count = stored_bytes(stored, array.size)
            self.size += count + -count % ALIGNMENT
        return self._places[key][0]

    def pieces(self) -> Iterator[bytes | memoryview]:
        for _, array, stored in self._places.values():
            data = pack(converted(array, stored)).view(np.uint8)
            yield data.data
            yield bytes(-data.size % ALIGNMENT)
