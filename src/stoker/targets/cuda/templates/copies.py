"""Which of a product's tiles Hopper's copy engine (TMA) can move."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, HALVES
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import TensorMap
from stoker.loops.nests import Store, count_of, parts_of
from stoker.loops.scalars import Load
from stoker.targets.cuda.parameters import Parameters
from stoker.targets.cuda.templates.products import Product, Window
from stoker.targets.cuda.templates.setting import VECTOR_BYTES
from stoker.targets.cuda.templates.tiles import Part, Tile

_MOST_AXES = 5
_SECTOR_BYTES = 32
_WIDEST_SWIZZLE = 128

Groups = Sequence[Sequence[Symbol]]


@dataclass(frozen=True)
class Lattice:
    """Strided memory whose last axis is contiguous. Outside `shape` it reads as zeros, and is not written."""

    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape

    def descriptor(self, parameters: Parameters, box: Sequence[int], width: int) -> str:
        """Triton is told that a box of several axes is one column of rows: in shared memory the two lie alike."""
        itemsize = self.buffer.dtype.itemsize
        line = min(width * itemsize, _WIDEST_SWIZZLE)
        swizzle = line if line > VECTOR_BYTES else 0
        described = TensorMap(self.buffer, self.offset, self.shape, self.strides, (*box, line // itemsize), swizzle)
        return parameters.descriptor(described, [*[1] * (len(box) - 1), math.prod(box), width])


def _checked(buffer: Buffer, offset: Size, shape: Shape, strides: Shape) -> Lattice | None:
    vector = VECTOR_BYTES // buffer.dtype.itemsize
    # The stride of an axis of length 1 is never used, but must be valid.
    outer = [vector if extent == 1 else stride for extent, stride in zip(shape[:-1], strides, strict=False)]
    is_aligned = all(sizes.known_multiple(step) % vector == 0 and sizes.at_most(0, step) for step in (offset, *outer))
    if not is_aligned or 0 in outer or strides[-1] != 1 or len(shape) > _MOST_AXES:
        return None
    return Lattice(buffer, offset, shape, (*outer, 1))


def lattice_of(access: object, groups: Groups) -> Lattice | None:
    """What a plain load or store covers, with one axis for each group of the product's axes."""
    if not isinstance(access, Load | Store) or access.mask != 1 or scalars.lookups_in([access.offset]):
        return None
    merged = [sizes.new_axis(count_of(group)) for group in groups]
    values: dict[Symbol, Size] = {}
    for group, axis in zip(groups, merged, strict=True):
        values.update(zip(group, sizes.unravel(axis.size, list(map(scalars.extent_of, group))), strict=True))
    line = sizes.as_affine(sizes.substitute(access.offset, values), merged)
    return line and _checked(access.buffer, line[0], tuple(map(count_of, groups)), line[1])


def windowed_lattice(window: Window) -> Lattice | None:
    """A convolution's input, channels last."""
    source, conv = window.source, window.conv
    if window.has_phases:
        return _in_phases(window)
    space = map(sizes.ceil_div, source.shape[2:], conv.strides)
    strides = (step * stride for step, stride in zip(source.strides[2:], conv.strides, strict=True))
    shape = (source.shape[0], *space, source.shape[1])
    return _checked(source.buffer, source.offset, shape, (source.strides[0], *strides, 1))


def _in_phases(window: Window) -> Lattice | None:
    """An image as cells of one stride: `[image, line of cells, line in it, cell, pixel in it and channel]`."""
    source = window.source
    if len(source.shape) != 4:
        return None
    (images, channels, height, width), (down, across) = source.shape, window.conv.strides
    image, _, line, pixel = source.strides
    if sizes.known_multiple(height) % down or sizes.known_multiple(width) % across:
        return None
    shape = images, height // down, down, width // across, (across - 1) * pixel + channels
    is_aligned = sizes.known_multiple(pixel) * source.buffer.dtype.itemsize % VECTOR_BYTES == 0
    strides = image, down * line, line, across * pixel, 1
    return _checked(source.buffer, source.offset, shape, strides) if is_aligned else None


def _left_lattice(product: Product, *, boxed: bool) -> Lattice | None:
    if boxed:
        return windowed_lattice(product.window) if product.window else None
    return lattice_of(product.left.element, [product.rows, [product.left.term]])


def _right_lattice(product: Product) -> Lattice | None:
    return lattice_of(product.right.element, [[product.column], [product.right.term]])


def can_copy(product: Product, *, boxed: bool) -> bool:
    is_plain = count_of(product.batch) == 1 and isinstance(product.left.depth, int) and product.left.depth > 0
    # The copy engine is slow on rows that begin within one of the cache's sectors.
    is_plain = is_plain and product.left.depth * product.arithmetic.itemsize % _SECTOR_BYTES == 0
    is_direct = isinstance(product.left.element, Load) and product.arithmetic.on_tensor_cores
    return is_plain and is_direct and bool(_left_lattice(product, boxed=boxed) and _right_lattice(product))


def left_descriptor(product: Product, tile: Tile, parameters: Parameters) -> str:
    lattice = _left_lattice(product, boxed=bool(tile.box))
    assert lattice
    has_phases = tile.box and product.window and product.window.has_phases
    return lattice.descriptor(parameters, (*tile.box[:2], 1, tile.box[2]) if has_phases else tile.band, tile.depth)


def right_descriptor(product: Product, tile: Tile, part: Part, parameters: Parameters) -> str:
    lattice = _right_lattice(product)
    assert lattice
    return lattice.descriptor(parameters, (part.length,), tile.depth)


def _over_results(product: Product, access: Load | Store, *, boxed: bool) -> Lattice | None:
    rows = [[axis] for axis in product.rows] if boxed else [product.rows]
    return lattice_of(access, [*rows, [product.column]])


def result_lattice(product: Product, *, boxed: bool) -> Lattice | None:
    first, *others = product.stores
    return None if others or first.value.dtype == BOOL else _over_results(product, first, boxed=boxed)


def residual(product: Product, *, boxed: bool) -> tuple[Load, Lattice] | None:
    """A load of the epilogue that has the shape of what it stores, and is as small as a half or as what it stores."""
    for part in parts_of(product.stores):
        is_alike = part.dtype in HALVES or part.dtype == product.stores[0].value.dtype
        if isinstance(part, Load) and is_alike and (lattice := _over_results(product, part, boxed=boxed)):
            return part, lattice
    return None
