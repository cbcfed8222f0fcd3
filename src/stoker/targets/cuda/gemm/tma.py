"""Which of a GEMM's tiles TMA can move."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, HALVES
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import TensorMap
from stoker.loops.nests import Store, count_of, parts_of
from stoker.loops.scalars import Load
from stoker.targets.cuda.gemm.operands import Gemm, Window
from stoker.targets.cuda.gemm.tiles import Part, Tile
from stoker.targets.cuda.parameters import Parameters
from stoker.targets.cuda.setting import VECTOR_BYTES

_MOST_AXES = 5
_SECTOR_BYTES = 32
_WIDEST_SWIZZLE = 128

Groups = Sequence[Sequence[Symbol]]


@dataclass(frozen=True)
class TmaTensor:
    """Strided memory whose last axis is contiguous. Outside `shape` it reads as zeros, and is not written."""

    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape
    batch: tuple[Symbol, ...] = ()
    """The GEMM's batch axes that it starts with. A box is one deep along each."""

    def descriptor(
        self, parameters: Parameters, box: Sequence[int], width: int, rows: int = 0, *, rounds: bool = False
    ) -> str:
        """Triton is told that a box of several axes is one column of rows: in shared memory the two lie alike.

        Of a box whose size is no power of two, it is told only the first `rows`.
        """
        itemsize = self.buffer.dtype.itemsize
        line = min(width * itemsize, _WIDEST_SWIZZLE)
        swizzle = line if line > VECTOR_BYTES else 0
        box = (*[1] * len(self.batch), *box)
        extents = (*box, line // itemsize)
        described = TensorMap(
            self.buffer, self.offset, self.shape, self.strides, extents, swizzle, rounds, parameters.is_for_blackwell
        )
        return parameters.descriptor(described, [*[1] * (len(box) - 1), rows or math.prod(box), width])


def _checked(buffer: Buffer, offset: Size, shape: Shape, strides: Shape) -> TmaTensor | None:
    vector = VECTOR_BYTES // buffer.dtype.itemsize
    # The stride of an axis of length 1 is never used, but must be valid.
    outer = [vector if extent == 1 else stride for extent, stride in zip(shape[:-1], strides, strict=False)]
    is_aligned = all(sizes.known_multiple(step) % vector == 0 and sizes.at_most(0, step) for step in (offset, *outer))
    if not is_aligned or 0 in outer or strides[-1] != 1 or len(shape) > _MOST_AXES:
        return None
    return TmaTensor(buffer, offset, shape, (*outer, 1))


def tensor_of(access: object, groups: Groups) -> TmaTensor | None:
    """What a plain load or store covers, with one axis for each group of the GEMM's axes."""
    if not isinstance(access, Load | Store) or access.mask != 1 or scalars.lookups_in([access.offset]):
        return None
    merged = [sizes.new_axis(count_of(group)) for group in groups]
    values: dict[Symbol, Size] = {}
    for group, axis in zip(groups, merged, strict=True):
        values.update(zip(group, sizes.unravel(axis.size, list(map(scalars.extent_of, group))), strict=True))
    line = sizes.as_affine(sizes.substitute(access.offset, values), merged)
    return line and _checked(access.buffer, line[0], tuple(map(count_of, groups)), line[1])


def windowed_tensor(window: Window) -> TmaTensor | None:
    """A convolution's input, channels last."""
    source, conv = window.source, window.conv
    if window.has_phases:
        return _in_phases(window)
    space = map(sizes.ceil_div, source.shape[2:], conv.strides)
    strides = (step * stride for step, stride in zip(source.strides[2:], conv.strides, strict=True))
    shape = (source.shape[0], *space, source.shape[1])
    return _checked(source.buffer, source.offset, shape, (source.strides[0], *strides, 1))


def _in_phases(window: Window) -> TmaTensor | None:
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


def batch_axes(gemm: Gemm, access: object) -> tuple[Symbol, ...]:
    """Those that an access moves along. Where it broadcasts, TMA would need a stride of zero."""
    moving = sizes.symbols_of([access.offset]) if isinstance(access, Load | Store) else frozenset()
    return tuple(axis for axis in gemm.batch if axis in moving and scalars.extent_of(axis) != 1)


def _batched(gemm: Gemm, access: object, groups: Groups) -> TmaTensor | None:
    batch = batch_axes(gemm, access)
    tensor = tensor_of(access, [*([axis] for axis in batch), *groups])
    return tensor and replace(tensor, batch=batch)


def _a_tensor(gemm: Gemm, *, boxed: bool) -> TmaTensor | None:
    if boxed:
        return windowed_tensor(gemm.window) if gemm.window else None
    return _batched(gemm, gemm.a.element, [gemm.m, [gemm.a.k]])


def _b_tensor(gemm: Gemm, *, is_low: bool = False) -> TmaTensor | None:
    return _batched(gemm, gemm.b.low if is_low else gemm.b.element, [[gemm.gate, gemm.n], [gemm.b.k]])


def can_use_tma(gemm: Gemm, *, boxed: bool) -> bool:
    is_plain = (not boxed or count_of(gemm.batch) == 1) and isinstance(gemm.a.k_extent, int) and gemm.a.k_extent > 0
    # TMA is slow on rows that begin within one of the cache's sectors.
    is_plain = is_plain and gemm.a.k_extent * gemm.arithmetic.itemsize % _SECTOR_BYTES == 0
    is_direct = isinstance(gemm.a.element, Load) and gemm.arithmetic.on_tensor_cores
    return is_plain and is_direct and bool(_a_tensor(gemm, boxed=boxed) and _b_tensor(gemm))


def a_descriptor(gemm: Gemm, tile: Tile, parameters: Parameters) -> str:
    tensor = _a_tensor(gemm, boxed=bool(tile.box))
    assert tensor
    has_phases = tile.box and gemm.window and gemm.window.has_phases
    box = (*tile.subtile[:2], 1, tile.subtile[2]) if has_phases else tile.subtile
    return tensor.descriptor(parameters, box, tile.k, rounds=gemm.arithmetic.is_tf32)


def b_descriptor(gemm: Gemm, tile: Tile, part: Part, parameters: Parameters, *, is_low: bool = False) -> str:
    tensor = _b_tensor(gemm, is_low=is_low)
    assert tensor
    return tensor.descriptor(parameters, (part.length,), tile.k, rounds=gemm.arithmetic.is_tf32)


def _over_results(gemm: Gemm, access: Load | Store, *, boxed: bool) -> TmaTensor | None:
    rows = [[axis] for axis in gemm.m] if boxed else [gemm.m]
    is_alike = batch_axes(gemm, access) == batch_axes(gemm, gemm.stores[0])
    return _batched(gemm, access, [*rows, [gemm.n]]) if is_alike else None


def result_tensor(gemm: Gemm, *, boxed: bool) -> TmaTensor | None:
    first, *others = gemm.stores
    return None if others or first.value.dtype == BOOL else _over_results(gemm, first, boxed=boxed)


def residual(gemm: Gemm, *, boxed: bool) -> tuple[Load, TmaTensor] | None:
    """A load of the epilogue that has the shape of what it stores, and is as small as a half or as what it stores."""
    for part in parts_of(gemm.stores):
        is_alike = part.dtype in HALVES or part.dtype == gemm.stores[0].value.dtype
        if isinstance(part, Load) and is_alike and (tensor := _over_results(gemm, part, boxed=boxed)):
            return part, tensor
    return None
