"""First-layer packing, for images of a few channels.

The GEMM reads a padded copy in which a window is a few long, aligned runs of memory. Each pixel of the copy holds the
channels of several lines: as many as the window steps over, or all that it has.

Runs may reach beyond the window. Zero weights would turn an infinity there into NaN, so a tile that ends with a NaN is
summed again without those terms. The copy with all of a window's lines is larger, and has fewer of them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from stoker.ir import shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOATS, working_dtype
from stoker.ir.graph import Value
from stoker.ir.primitives import Conv
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.contraction import Contraction, axes_over, extents_of
from stoker.loops.nests import Nest, store
from stoker.loops.scalars import Load, Reduction
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.operands import Gemm, GemmOperand, Window, packed_b, product_at, zero_padded
from stoker.targets.cuda.setting import LINE_BYTES, VECTOR_BYTES

_MOST_CHANNELS = 7


def first_layer_gemms(contraction: Contraction, arithmetic: Arithmetic) -> Iterator[Gemm]:
    conv, w = contraction.conv, contraction.b.operand
    shape = sizes.static(w.shape)
    if not (conv and conv.groups == 1 and conv.dilations == (1, 1) and w.is_constant and arithmetic.on_tensor_cores):
        return
    if shape is None or shape[1] > _MOST_CHANNELS or shape[-1] == 1:
        return
    (_, channels, height, width), (fold, stride) = shape, conv.strides
    vector = VECTOR_BYTES // arithmetic.itemsize
    pixel = _round_up(fold * channels, vector // math.gcd(stride, vector))
    run, whole_lines = (_round_up(width * pixel, n // arithmetic.itemsize) for n in (VECTOR_BYTES, LINE_BYTES))
    folded = _packed(contraction, arithmetic, fold, pixel, whole_lines if 6 * whole_lines <= 7 * run else run)
    yield folded
    if not folded.cells:
        in_cells = _packed(contraction, arithmetic, fold, pixel, _round_up(width, stride) * pixel)
        yield dataclasses.replace(in_cells, kind="first_layer_in_cells")
    if folded.exact:
        pixel = _round_up(height * channels, vector // math.gcd(stride, width, vector))
        tall = _packed(contraction, arithmetic, height, pixel, width * pixel)
        yield dataclasses.replace(tall, kind=f"first_layer_{pixel}")


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _packed(contraction: Contraction, arithmetic: Arithmetic, fold: int, pixel: int, run: int) -> Gemm:
    """A pixel of the copy has `pixel` elements, from `fold` lines, and the GEMM reads them in runs of `run`."""
    conv, x, w = contraction.conv, contraction.a.operand, contraction.b.operand
    assert conv is not None
    (outputs, channels, height, width), (step, stride) = sizes.static(w.shape) or (), conv.strides
    (images, *extents), lines = extents_of(contraction.m), -(-height // fold)
    last_line, last_place = (sizes.maximum(extent - 1, 0) for extent in extents)
    space = last_line + lines, last_place * stride + sizes.round_up(sizes.ceil_div(run, pixel), stride)
    copy = whole(Buffer(x.dtype, (images, *space, pixel), name="staged"))

    axes, (image, line, place, part) = axes_over(copy.shape)
    original = line * step + part // channels - conv.before[0], place - conv.before[1]
    inside = sizes.product(map(sizes.in_range, original, x.shape[2:])) * sizes.less(part, fold * channels)
    element = scalars.convert(x.element((image, part % channels, *original), inside), working_dtype(x.dtype))
    staging = Nest(axes, (), (store(copy.buffer, copy.at((image, line, place, part)), element),))

    def matrix(x: Value) -> Value:
        tall = zero_padded(shaping.swap_last_axes(x), lines * fold)
        folded = shaping.transpose(shaping.reshape(tall, (outputs, channels, width, lines, fold)), (0, 3, 2, 4, 1))
        pixels = zero_padded(shaping.reshape(folded, (outputs, lines, width, fold * channels)), pixel)
        runs = zero_padded(shaping.reshape(pixels, (outputs, lines, width * pixel)), run)
        return shaping.reshape(runs, (outputs, lines * run))

    # The runs overlap. Taken as channels, they make this a convolution with a window one pixel wide.
    strides = (*copy.strides[:1], 1, copy.strides[1], stride * pixel)
    source = Placement(copy.buffer, (images, run, space[0], extents[1]), strides)
    rows, (image, line, place) = axes_over((images, *extents))
    (column, term), _ = axes_over((outputs, lines * run))
    offset = source.at((image, term.size % run, line + term.size // run, place))
    left = GemmOperand(Load(scalars.memory_dtype(copy.buffer), copy.buffer, offset, 1), term)
    right, exact = packed_b(w, matrix, left.k_extent, (column.size,), arithmetic), None
    if arithmetic.left in FLOATS and (lines * fold, run) != (height, width * pixel):
        tap = term.size // run * fold + sizes.minimum(term.size % run % pixel // channels, fold - 1)
        is_read = sizes.less(tap, height) * sizes.less(term.size % run, width * pixel)
        product = product_at(left, right, term.size)
        exact = Reduction(FLOAT32, "add", (term,), scalars.choose(is_read, product, scalars.literal(0, FLOAT32)))
    plain, cell = Conv((1, 1), (1, 1), (0, 0), (0, 0), 1, conv.dtype), stride * pixel
    cells = Placement(copy.buffer, (images, cell, space[0], space[1] // stride), strides)
    stores = tuple(contraction.epilogue((image, column.size, line, place)))
    return Gemm(
        "first_layer",
        arithmetic,
        (),
        rows,
        contraction.gate,
        column,
        left,
        right,
        stores,
        Window(source, plain, (lines, 1)),
        (staging,),
        exact=exact,
        cells=None if run % cell else Window(cells, plain, (lines, run // cell)),
    )
