"""A pointwise kernel that follows another, and reads its result element for element, becomes its second store.

That is how a normalisation also writes the bytes that the next matmul takes, and a recurrent cell both of its states.
So too a variance follows its mean.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stoker.ir.graph import Node, Value
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Placement
from stoker.loops.nests import Store, count_of, parts_of, store
from stoker.loops.regions import Region, StoredTensor
from stoker.loops.scalars import Load, Reduction, Scalar
from stoker.optimize import indexing
from stoker.optimize.indexing import Space
from stoker.optimize.lowering import Lowering
from stoker.optimize.memory import Memory
from stoker.optimize.regions import NestRegion, nest_over

_MOST_STORES = 3


def _reduced(parts: Iterable[Scalar]) -> set[Size]:
    return {count_of(part.axes) for part in parts if isinstance(part, Reduction)}


@dataclass(frozen=True)
class OpenNest:
    """A nest over the whole of `value`, which can still take more stores."""

    value: Value
    space: Space
    order: tuple[int, ...]
    stores: tuple[Store, ...]
    nodes: tuple[Node, ...]
    tensors: tuple[StoredTensor, ...]

    def region(self, hints: Mapping[Symbol, int]) -> Region:
        nest = nest_over(self.space, self.order, self.stores)
        region = NestRegion([nest], self.nodes, self.value, self.tensors[-1].placement, hints)
        region.tensors = self.tensors
        return region

    def _reduced_to_each_element(self) -> set[Size]:
        parts = list(parts_of(self.stores))
        is_own = all(part.symbols.issuperset(self.space.axes()) for part in parts if isinstance(part, Reduction))
        return _reduced(parts) if is_own else set()

    def followed_by(self, value: Value, placement: Placement, memory: Memory) -> OpenNest | None:
        """This nest, also storing `value`, if that needs nothing of it but the element at hand."""
        if value.count != self.value.count or len(self.stores) >= _MOST_STORES:
            return None
        index = indexing.reshaped_index(self.space.index, self.value.shape, value.shape)
        if placement.at(index) != self.stores[0].offset:
            return None
        lowering = Lowering(memory.locate, self.space.axes())
        added = store(placement.buffer, placement.at(index), lowering.at(value, index))
        at_hand = {Load(item.value.dtype, item.buffer, item.offset, 1): item.value for item in self.stores}
        parts, written = list(parts_of([added])), {item.buffer for item in self.stores}
        needed = [part for part in parts if isinstance(part, Load) and part.buffer in written]
        if (
            not needed
            or any(isinstance(part, Reduction) and not part.symbols.issuperset(self.space.axes()) for part in parts)
            or any(part not in at_hand for part in needed)
            or (_reduced(parts) and _reduced(parts) != self._reduced_to_each_element())
            or len({node.origin.pins.device for node in (*self.nodes, *lowering.nodes)}) > 1
        ):
            return None
        return OpenNest(
            self.value,
            self.space,
            self.order,
            (*self.stores, added.substituted(scalars.Substitution({}, dict(at_hand.items())))),
            (*self.nodes, *lowering.nodes),
            (*self.tensors, StoredTensor(tuple(value.names), placement)),
        )
