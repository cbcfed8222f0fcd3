"""Reading images at computed coordinates, and the grids that give those."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOATS
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.axes import extents
from stoker.onnx.ops.interpolation import RADIUS, Extent, is_inside, nearest_index, weight_at
from stoker.onnx.ops.numerics import widen, widened
from stoker.onnx.registry import onnx_op

Edge = Callable[[Value, Extent], Value]
"""Brings a whole-numbered position into an axis of some length."""


def clamped(position: Value, extent: Extent) -> Value:
    return functions.clip(position, 0, extent - 1)


def _reflected(align_corners: bool, position: Value, extent: Extent) -> Value:
    assert not isinstance(extent, Value)
    period = sizes.maximum(2 * extent - 2 * align_corners, 1)
    folded = functions.apply("rem", functions.where(position < 0, (align_corners - 1) - position, position), period)
    return functions.minimum(folded, period + (align_corners - 1) - folded)


def _taps(at: Value, mode: str) -> list[tuple[Value, Value | None]]:
    """The positions around a coordinate, each with its weight."""
    if mode == "nearest":
        return [(functions.round_even(at), None)]
    low = functions.floor(at)
    if mode == "linear":
        return [(low, 1 - (at - low)), (low + 1, at - low)]
    return [(low + step, weight_at(at - low - step, mode)) for step in range(1 - RADIUS[mode], 1 + RADIUS[mode])]


@dataclass(frozen=True)
class Image:
    """What is sampled. `read` takes an index for each of the `extents`, which may differ from sample to sample."""

    read: Callable[..., Value]
    extents: Sequence[Extent]

    @staticmethod
    def of(x: Value, images: Value, channels: Value) -> Image:
        return Image(functools.partial(shaping.gather, x, images, channels), x.shape[2:])

    def terms(self, coordinates: Sequence[Value], mode: str = "linear", edge: Edge | None = None) -> Iterator[Value]:
        """The weighted elements around each point. With no `edge`, zeros lie beyond."""
        for corner in itertools.product(*(_taps(at, mode) for at in coordinates)):
            places = list(zip((position for position, _ in corner), self.extents, strict=True))
            term = self.read(*(nearest_index(edge(at, extent) if edge else at, extent) for at, extent in places))
            if weights := [weight for _, weight in corner if weight is not None]:
                term = term * functions.cast(functools.reduce(operator.mul, weights), term.dtype)
            if edge is None:
                term = functions.where(functools.reduce(operator.and_, itertools.starmap(is_inside, places)), term, 0)
            yield term

    def at(self, coordinates: Sequence[Value], mode: str = "linear", edge: Edge | None = None) -> Value:
        return functools.reduce(operator.add, self.terms(coordinates, mode, edge))


def component(x: Value, axis: int, position: int) -> Value:
    return shaping.squeeze(shaping.narrow(x, axis, position, 1), axis)


def counting(shape: Sequence[Size], axis: int, like: Value) -> Value:
    return functions.cast(shaping.iota(shape, axis), like.dtype)


@onnx_op("GridSample")
def grid_sample(x: Value, grid: Value, *, align_corners: bool, mode: str, padding_mode: str) -> Value:
    mode, rank = mode.removeprefix("bi"), x.rank - 2
    edges = {"zeros": None, "border": clamped, "reflection": functools.partial(_reflected, align_corners)}
    if mode not in ("nearest", *RADIUS) or padding_mode not in edges:
        raise ModelError(f"its mode '{mode}' or its padding_mode '{padding_mode}' is unknown")
    grid = shaping.unsqueeze(widen(shaping.with_shape(grid, (x.shape[0], *grid.shape[1 : 1 + rank], rank))), 1)
    coordinates = []
    for axis, extent in enumerate(x.shape[2:]):
        unit = component(grid, -1, rank - 1 - axis) + 1
        at = unit * 0.5 * (extent - 1) if align_corners else (unit * extent - 1) * 0.5
        coordinates.append(clamped(at, extent) if padding_mode == "border" and mode != "cubic" else at)
    source = x if mode == "nearest" and x.dtype not in FLOATS else widen(x)
    image = Image.of(source, shaping.iota(x.shape, 0), shaping.iota(x.shape, 1))
    return functions.cast(image.at(coordinates, mode, edges[padding_mode]), x.dtype)


@onnx_op("AffineGrid")
@widened
def affine_grid(theta: Value, size: Value, *, align_corners: bool) -> Value:
    batch, _, *space = extents(size)
    rank = len(space)
    theta = shaping.unsqueeze(shaping.with_shape(theta, (batch, rank, rank + 1)), *range(1, 1 + rank))
    grid = component(theta, -1, rank)
    for axis, extent in enumerate(space):
        at = counting((*space, 1), axis, theta)
        unit = at * 2 / sizes.maximum(extent - 1, 1) if align_corners else (at * 2 + 1) / extent
        grid = grid + (unit - 1) * component(theta, -1, rank - 1 - axis)
    return grid
