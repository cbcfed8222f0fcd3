"""MatMuls and convolutions as GEMMs: sums over k of `a(m, k) * b(k, n)`. A convolution's is implicit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT32, working_dtype
from stoker.ir.graph import Value
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.nests import Nest, Store, store
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Load, Scalar, extent_of
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.setting import VECTOR_BYTES, element_of

_MOST_FIRST_LAYER_CHANNELS = 7
_LINE_BYTES = 128
_TF32_STEP = 1 << 13


@dataclass(frozen=True)
class GemmOperand:
    """An operand's `element`, in terms of the GEMM's axes and of its own axis for the sum.

    Packed weights have zeros at the end of each row, so their `term` may run further than the other operand's.
    """

    element: Scalar
    k: Symbol
    is_packed: bool = False

    @property
    def k_extent(self) -> Size:
        return extent_of(self.k)


@dataclass(frozen=True)
class Window:
    """Says that the terms of a row are a window of `source`, tap after tap, with the channels innermost."""

    source: Placement
    conv: Conv
    taps: Shape

    @property
    def has_phases(self) -> bool:
        """Whether the taps read other pixels than those that the strides step on."""
        steps = zip(self.conv.strides, self.taps, self.conv.before, strict=True)
        return any(stride != 1 and (taps != 1 or before != 0) for stride, taps, before in steps)


@dataclass(frozen=True)
class Expansion:
    """GEMMs that A is computed from. Their N is its K.

    Each of `results` stands for the sum of its own left element, which runs along `term`, times `right`.
    """

    results: tuple[tuple[Scalar, Scalar], ...]
    k: Symbol
    b: GemmOperand
    n: Symbol


@dataclass(frozen=True)
class Gemm:
    """One GEMM for each point of `batch`. `staging` prepares what A reads."""

    kind: str
    arithmetic: Arithmetic
    batch: tuple[Symbol, ...]
    m: tuple[Symbol, ...]
    n: Symbol
    a: GemmOperand
    b: GemmOperand
    stores: tuple[Store, ...]
    window: Window | None = None
    staging: tuple[Nest, ...] = ()
    computes_a: bool = False
    expansion: Expansion | None = None
    gathers: bool = False
    """Neighbouring terms do not lie side by side, so threads had better spread along the rows."""

    @property
    def n_extent(self) -> Size:
        return extent_of(self.n)

    @property
    def is_pointwise(self) -> bool:
        """Whether each row reads memory of its own."""
        return not self.computes_a and (self.window is None or sizes.product(self.window.taps) == 1)

    @property
    def elements(self) -> list[Scalar]:
        """Everything that is multiplied."""
        inner = [self.expansion.b.element, *(x for _, x in self.expansion.results)] if self.expansion else []
        return [self.a.element, self.b.element, *inner]

    @property
    def operands(self) -> list[Buffer]:
        return list({part.buffer: None for part in scalars.walk(self.elements) if isinstance(part, Load)})


def axes_over(shape: Sequence[Size]) -> tuple[tuple[Symbol, ...], Shape]:
    axes = tuple(map(sizes.new_axis, shape))
    return axes, tuple(axis.size for axis in axes)


def _padded(x: Value, extent: Size) -> Value:
    """With zeros at the end of the last axis."""
    if x.shape[-1] == extent:
        return x
    fill = functions.cast(functions.as_value(0, FLOAT32), x.dtype)
    return shaping.pad(x, [0] * x.rank, [*[0] * (x.rank - 1), extent - x.shape[-1]], fill)


def _packed(
    operand: Operand, matrices: Callable[[Value], Value], depth: Size, at: Sequence[Size], arithmetic: Arithmetic
) -> GemmOperand:
    """A constant that `matrices` turns into `[*batch, columns, depth]`, read at the batch and column in `at`.

    Tensor cores want the terms side by side, and plain multipliers the columns.
    """
    term = sizes.new_axis(sizes.round_up(depth, VECTOR_BYTES // arithmetic.itemsize))

    def arrange(x: Value) -> Value:
        rows = _padded(matrices(functions.cast(x, operand.dtype)), extent_of(term))
        if arithmetic.is_tf32:
            bits = functions.apply("and", functions.bitcast(rows, INT32) + _TF32_STEP // 2, -_TF32_STEP)
            rows = functions.bitcast(bits, FLOAT32)
        return rows if arithmetic.on_tensor_cores else shaping.swap_last_axes(rows)

    buffer = operand.packed(arrange)
    index = (*at, term.size) if arithmetic.on_tensor_cores else (*at[:-1], term.size, at[-1])
    return GemmOperand(Load(scalars.memory_dtype(buffer), buffer, whole(buffer).at(index), 1), term, is_packed=True)


def matmul_gemm(region: Region, arithmetic: Arithmetic) -> Gemm:
    a, b = region.operands
    *_, depth, columns = b.shape
    # The axes along which `b` does not change join the rows.
    lead = max((axis + 1 for axis, extent in enumerate(b.shape[:-2]) if extent != 1), default=0)
    (*outer, column), index = axes_over(region.shape)
    term = sizes.new_axis(depth)
    if b.is_constant:
        shape = (*b.shape[:lead], depth, columns)
        at = (*index[:lead], column.size)
        right = _packed(b, lambda x: shaping.swap_last_axes(shaping.reshape(x, shape)), depth, at, arithmetic)
    else:
        right = GemmOperand(element_of(b, (*index[:-2], term.size, column.size)), term)
    left = GemmOperand(element_of(a, (*index[:-1], term.size)), term)
    batch, rows = tuple(outer[:lead]), tuple(outer[lead:])
    return Gemm("gemm", arithmetic, batch, rows, column, left, right, region.epilogue(index))


def window_at(conv: Conv, space: Shape, place: Sequence[Size], tap: Sequence[Size]) -> tuple[Shape, Size]:
    """Where in the input's `space` a tap of the window at `place` lies, and the condition that it is not padding."""
    steps = zip(place, conv.strides, tap, conv.dilations, conv.before, strict=True)
    positions = tuple(at * stride + offset * gap - before for at, stride, offset, gap, before in steps)
    limits = zip(positions, space, conv.before, conv.after, strict=True)
    inside = (sizes.in_range(at, extent) for at, extent, before, after in limits if before != 0 or after != 0)
    return positions, sizes.product(inside)


def conv_gemms(region: Region, conv: Conv, arithmetic: Arithmetic) -> Iterator[Gemm]:
    """The first needs no scratch memory."""
    x, w = region.operands
    yield _direct(region, conv, arithmetic)
    taps, channels = sizes.static(w.shape[2:]), x.shape[1]
    is_first_layer = (
        conv.groups == 1 and w.is_constant and isinstance(channels, int) and channels <= _MOST_FIRST_LAYER_CHANNELS
    )
    if is_first_layer and taps and taps[-1] > 1 and conv.dilations == (1, 1) and arithmetic.on_tensor_cores:
        yield _first_layer(region, conv, arithmetic)


def _direct(region: Region, conv: Conv, arithmetic: Arithmetic) -> Gemm:
    x, w = region.operands
    outputs, channels, taps = w.shape[0] // conv.groups, w.shape[1], w.shape[2:]
    rows, (image, *place) = axes_over((region.shape[0], *region.shape[2:]))
    (group, column, term), _ = axes_over((conv.groups, outputs, channels * sizes.product(taps)))
    output = group.size * outputs + column.size
    *tap, channel = sizes.unravel(term.size, (*taps, channels))
    positions, inside = window_at(conv, x.shape[2:], place, tap)
    left = GemmOperand(element_of(x, (image, group.size * channels + channel, *positions), inside), term)
    if w.is_constant:
        shape, at = (conv.groups, outputs, left.k_extent), (group.size, column.size)
        right = _packed(w, lambda x: shaping.reshape(shaping.move_axis(x, 1, -1), shape), left.k_extent, at, arithmetic)
    else:
        right = GemmOperand(element_of(w, (output, channel, *tap)), term)
    stores, gathers = region.epilogue((image, output, *place)), x.placement.strides[1] != 1
    window = Window(x.placement, conv, taps) if conv.groups == 1 and not gathers else None
    return Gemm("conv", arithmetic, (group,), rows, column, left, right, stores, window, gathers=gathers)


def _first_layer(region: Region, conv: Conv, arithmetic: Arithmetic) -> Gemm:
    """For images of a few channels. It reads a padded copy in which a window is a few long, aligned runs of memory.

    Each pixel of the copy holds the channels of as many lines as the window steps over.
    """
    x, w = region.operands
    (outputs, channels, height, width), (fold, stride) = sizes.static(w.shape) or (), conv.strides
    images, _, *extents = region.shape
    vector, lines = VECTOR_BYTES // arithmetic.itemsize, -(-height // fold)
    pixel = sizes.round_up(fold * channels, vector // math.gcd(stride, vector))
    run, whole_lines = (sizes.round_up(width * pixel, n // arithmetic.itemsize) for n in (VECTOR_BYTES, _LINE_BYTES))
    run = whole_lines if sizes.at_most(6 * whole_lines, 7 * run) else run
    last_line, last_place = (sizes.maximum(extent - 1, 0) for extent in extents)
    space = last_line + lines, last_place * stride + sizes.round_up(sizes.ceil_div(run, pixel), stride)
    copy = whole(Buffer(x.dtype, (images, *space, pixel), name="staged"))

    axes, (image, line, place, part) = axes_over(copy.shape)
    original = line * fold + part // channels - conv.before[0], place - conv.before[1]
    inside = sizes.product(map(sizes.in_range, original, x.shape[2:])) * sizes.less(part, fold * channels)
    element = scalars.convert(element_of(x, (image, part % channels, *original), inside), working_dtype(x.dtype))
    staging = Nest(axes, (), (store(copy.buffer, copy.at((image, line, place, part)), element),))

    def matrix(x: Value) -> Value:
        tall = _padded(shaping.swap_last_axes(x), lines * fold)
        folded = shaping.transpose(shaping.reshape(tall, (outputs, channels, width, lines, fold)), (0, 3, 2, 4, 1))
        pixels = _padded(shaping.reshape(folded, (outputs, lines, width, fold * channels)), pixel)
        runs = _padded(shaping.reshape(pixels, (outputs, lines, width * pixel)), run)
        return shaping.reshape(runs, (outputs, lines * run))

    # The runs overlap. Taken as channels, they make this a convolution with a window one pixel wide.
    strides = (*copy.strides[:1], 1, copy.strides[1], stride * pixel)
    source = Placement(copy.buffer, (images, run, space[0], extents[1]), strides)
    rows, (image, line, place) = axes_over((images, *extents))
    (column, term), _ = axes_over((outputs, lines * run))
    offset = source.at((image, term.size % run, line + term.size // run, place))
    left = GemmOperand(Load(scalars.memory_dtype(copy.buffer), copy.buffer, offset, 1), term)
    right = _packed(w, matrix, left.k_extent, (column.size,), arithmetic)
    window = Window(source, Conv((1, 1), (1, 1), (0, 0), (0, 0), 1, conv.dtype), (lines, 1))
    stores = region.epilogue((image, column.size, line, place))
    return Gemm("first_layer", arithmetic, (), rows, column, left, right, stores, window, (staging,))
