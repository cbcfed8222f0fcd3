"""Reading a tensor between its elements: what resizing and sampling share."""

from __future__ import annotations

from stoker.ir import functions
from stoker.ir.dtypes import INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size

Extent = Size | Value
"""The length of an axis. As a tensor it has the type of the coordinates."""

RADIUS = {"linear": 1, "cubic": 2}
"""How far from a coordinate the elements lie that have weight."""


def weight_at(distance: Value, mode: str, steepness: float = -0.75) -> Value:
    """The tent filter, or Keys' cubic one."""
    size = functions.absolute(distance)
    if mode == "linear":
        return functions.maximum(1 - size, 0)
    near = (size * (steepness + 2) - (steepness + 3)) * size * size + 1
    far = (((size - 5) * size + 8) * size - 4) * steepness
    return functions.where(size <= 1, near, functions.where(size < 2, far, 0))


def is_inside(position: Value, extent: Extent) -> Value:
    return (position >= 0) & (position <= extent - 1)


def nearest_index(position: Value, extent: Extent) -> Value:
    """A whole-numbered float as an index, moved to the edge if it lies outside. A NaN gives 0."""
    return functions.cast(functions.where(position > 0, functions.minimum(position, extent - 1), 0), INT64)
