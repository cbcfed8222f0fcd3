"""Copies of a C++ program's weights. TensorRT reads them only when it builds, so a build reads them once more."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.runtime.host import address_of
from stoker.runtime.tensorrt.dtypes import from_numpy_dtype
from stoker.tensorrt import DataType, INetworkDefinition, Weights

from .callbacks import Ask


class CopiedWeights(Weights):
    def __init__(self, type: DataType, address: int, count: int, data: bytearray) -> None:
        self.address, self._data = address, np.frombuffer(data, np.uint8)
        super().__init__(type, address_of(self._data), count)

    def update(self, data: bytearray) -> bool:
        """Whether they have changed."""
        if self._data.data == data:
            return False
        self._data[:] = np.frombuffer(data, np.uint8)
        self._values[:] = Weights(self.dtype, address_of(self._data), self.size).numpy()
        return True


class WeightStore:
    """As in TensorRT, weights are the same if their address and count are."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._copies: weakref.WeakValueDictionary[tuple[int, int, int], CopiedWeights] = weakref.WeakValueDictionary()

    def received(self, type: int, address: int, count: int, data: bytearray) -> Weights:
        if not count:
            return Weights(DataType(type))
        known = self._copies.get((type, address, count))
        if known is None or known._data.data != data:
            known = self._copies[type, address, count] = CopiedWeights(DataType(type), address, count, data)
        return known

    def spelled(self, values: np.ndarray[Any, Any]) -> list[Any]:
        """The type, the address in the program, the count, and the bytes if the program does not have them."""
        known = next((each.address for each in self._copies.values() if each.numpy() is values), 0)
        data = values.tobytes() if values.size and not known else None
        return [int(from_numpy_dtype(values.dtype)), known, values.size, data]

    def refresh(self, network: INetworkDefinition) -> None:
        """Only those that the network still uses are read, since the program may have freed any others."""
        records, changed = network._network, dict[CopiedWeights, bool]()
        for layer in records.layers:
            for weights in _weights_in(layer.settings):
                if weights not in changed:
                    changed[weights] = weights.update(self._ask("memory", weights.address, weights.nbytes))
                if changed[weights]:
                    records.changed(layer.outputs)


def _weights_in(settings: dict[Any, Any]) -> Iterator[CopiedWeights]:
    for value in settings.values():
        if isinstance(value, dict):
            yield from _weights_in(value)
        elif isinstance(value, CopiedWeights):
            yield value
