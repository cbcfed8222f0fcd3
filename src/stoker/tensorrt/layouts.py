"""Converting between a network's tensors and the caller's memory. `stored_rank` counts the axes there."""

import numpy as np

from stoker.runtime.tensorrt.layouts import Layout

from .emitter import Emitter
from .records import Facts


def from_memory(emit: Emitter, x: str, layout: Layout, stored_rank: int, facts: Facts) -> str:
    if not layout.from_end:
        return x
    axis = stored_rank - layout.is_split - layout.from_end
    x = emit.op("Transpose", x, perm=np.argsort(_order(layout, stored_rank, axis)).tolist())
    if layout.lanes == 1:
        return x
    channels = _channels(layout, facts)
    if layout.is_split:
        x = _regrouped(emit, x, axis, 2, [layout.groups(channels) * layout.lanes])
    return emit.op("Slice", x, emit.constant([0]), emit.constant([channels]), emit.constant([axis]))


def to_memory(emit: Emitter, x: str, layout: Layout, stored_rank: int, facts: Facts) -> str:
    """The lanes that no channel fills hold zeros."""
    if not layout.from_end:
        return x
    axis = stored_rank - layout.is_split - layout.from_end
    if layout.lanes > 1:
        channels = _channels(layout, facts)
        x = emit.op("Pad", x, emit.constant([0, -channels % layout.lanes]), None, emit.constant([axis]))
        if layout.is_split:
            x = _regrouped(emit, x, axis, 1, [layout.groups(channels), layout.lanes])
    return emit.op("Transpose", x, perm=_order(layout, stored_rank, axis))


def _channels(layout: Layout, facts: Facts) -> int:
    return facts.shape[-layout.from_end] or 0


def _order(layout: Layout, rank: int, axis: int) -> list[int]:
    last = axis + layout.is_split
    return [*(each for each in range(rank) if each != last), last]


def _regrouped(emit: Emitter, x: str, axis: int, count: int, sizes: list[int]) -> str:
    """With `sizes` in place of `count` axes."""
    parts = emit.op("Shape", x, end=axis), emit.constant(sizes), emit.op("Shape", x, start=axis + count)
    return emit.op("Reshape", x, emit.op("Concat", *parts, axis=0), allowzero=1)
