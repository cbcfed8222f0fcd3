"""A contraction as the main loops read it: K is one axis, and constant weights are packed for the multipliers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT32, Array
from stoker.ir.graph import Value
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.contraction import Contraction, extents_of
from stoker.loops.decoding import PackedWeights
from stoker.loops.nests import Nest, Store, count_of
from stoker.loops.regions import Operand
from stoker.loops.scalars import Accumulator, Load, Reduction, Scalar, Substitution, extent_of
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.setting import VECTOR_BYTES

ENCODED_PANEL = 4
"""Columns whose words make one vector load."""
_TF32_STEP = 1 << 13


@dataclass(frozen=True)
class Encoding:
    """Weights that stay encoded are `unscaled * scale`, with one scale to a word. K runs to the end of the last."""

    per_word: int
    unscaled: Scalar
    scale: Scalar


@dataclass(frozen=True)
class GemmOperand:
    """An operand's `element`, in terms of the GEMM's axes and of its own axis for the sum.

    Packed weights have zeros at the end of each row, so their `k` may run further than the other operand's.
    """

    element: Scalar
    k: Symbol
    is_packed: bool = False
    low: Scalar | None = None
    """For weights that were split for 3xTF32 as they were packed, the low part. `element` is then the high one."""
    encoding: Encoding | None = None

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

    Each of `results` stands for the sum of its own element of A, which runs along `k`, times `b`.
    """

    results: tuple[tuple[Scalar, Scalar], ...]
    k: Symbol
    b: GemmOperand
    n: Symbol


@dataclass(frozen=True, eq=False)
class ShortcutSum(Accumulator):
    """In an epilogue, the result of its `Shortcut`."""


@dataclass(frozen=True)
class Shortcut:
    """A second GEMM over the same results. Its stores are not done: the epilogue takes its `total`."""

    gemm: Gemm
    total: ShortcutSum


@dataclass(frozen=True)
class Gemm:
    """One GEMM for each point of `batch`. `staging` prepares what A reads."""

    kind: str
    arithmetic: Arithmetic
    batch: tuple[Symbol, ...]
    m: tuple[Symbol, ...]
    gate: Symbol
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
    finishing: tuple[Nest, ...] = ()
    """Does the epilogue, where the stores leave only partial sums."""
    exact: Reduction | None = None
    """Where the main loop may make a NaN that the model does not: the sum by which a tile that has one is redone."""
    shortcut: Shortcut | None = None
    cells: Window | None = None
    """The same terms as a window of stride 1, over cells of pixels that do not overlap (space to depth)."""

    @property
    def main_loops(self) -> tuple[Gemm, ...]:
        return (self.shortcut.gemm, self) if self.shortcut else (self,)

    @property
    def n_extent(self) -> Size:
        return extent_of(self.n)

    @property
    def gates(self) -> int:
        return int(sizes.bounds(extent_of(self.gate))[1])

    @property
    def is_pointwise(self) -> bool:
        """Whether each row reads memory of its own."""
        return not self.computes_a and (self.window is None or sizes.product(self.window.taps) == 1)

    @property
    def elements(self) -> list[Scalar]:
        """Everything that is multiplied."""
        inner = [self.expansion.b.element, *(x for _, x in self.expansion.results)] if self.expansion else []
        return [*(operand.element for each in self.main_loops for operand in (each.a, each.b)), *inner]

    @property
    def operands(self) -> list[Buffer]:
        return list({part.buffer: None for part in scalars.walk(self.elements) if isinstance(part, Load)})


def product_at(left: GemmOperand, right: GemmOperand, term: Size) -> Scalar:
    """One term of the sum, in float32."""
    at = Substitution({left.k: term, right.k: term})
    a, *b = (scalars.convert(at.scalar(x), FLOAT32) for x in (left.element, right.element, right.low) if x)
    return scalars.apply("mul", a, scalars.apply("add", *b) if b[1:] else b[0])


def zero_padded(x: Value, extent: Size) -> Value:
    """With zeros at the end of the last axis."""
    if x.shape[-1] == extent:
        return x
    fill = functions.cast(functions.as_value(0, FLOAT32), x.dtype)
    return shaping.pad(x, [0] * x.rank, [*[0] * (x.rank - 1), extent - x.shape[-1]], fill)


def packed_b(
    operand: Operand, matrices: Callable[[Value], Value], depth: Size, at: Sequence[Size], arithmetic: Arithmetic
) -> GemmOperand:
    """A constant that `matrices` turns into `[*batch, N, K]`, read at the batch and column in `at`.

    Tensor cores want the terms side by side, and plain multipliers the columns.
    """
    term = sizes.new_axis(sizes.round_up(depth, VECTOR_BYTES // arithmetic.itemsize))
    splits = arithmetic.splits_weights and operand.array is not None and has_headroom(operand.array)

    def arrange(x: Value) -> Value:
        rows = zero_padded(matrices(functions.cast(x, operand.dtype)), extent_of(term))
        if splits:
            high = _nearest_tf32(rows)
            return shaping.concat([shaping.unsqueeze(part, 0) for part in (high, _nearest_tf32(rows - high))], 0)
        if arithmetic.is_tf32:
            return _nearest_tf32(rows)
        return rows if arithmetic.on_tensor_cores else shaping.swap_last_axes(rows)

    buffer = operand.packed(arrange)
    index = (*at, term.size) if arithmetic.on_tensor_cores else (*at[:-1], term.size, at[-1])
    indices = [(part, *index) for part in (0, 1)] if splits else [index]
    high, *low = (Load(scalars.memory_dtype(buffer), buffer, whole(buffer).at(each), 1) for each in indices)
    return GemmOperand(high, term, True, low[0] if low else None)


def _nearest_tf32(x: Value) -> Value:
    bits = functions.apply("and", functions.bitcast(x, INT32) + _TF32_STEP // 2, -_TF32_STEP)
    return functions.bitcast(bits, FLOAT32)


def has_headroom(weights: Array) -> bool:
    """Whether all stay finite when rounded. Others are split in the kernel, which looks out for infinities."""
    return bool(weights.min(initial=0) > -(2.0**127) and weights.max(initial=0) < 2.0**127)


def _encoded_b(contraction: Contraction, weights: PackedWeights) -> GemmOperand:
    term = sizes.new_axis(sizes.round_up(extent_of(contraction.channel), weights.per_word))
    index = contraction.b.where(contraction.k, [term.size]).index
    element, *factors = (weights.at(part, index) for part in (weights.value, weights.unscaled, weights.scale))
    return GemmOperand(
        contraction.b.operand.as_multiplied(element), term, encoding=Encoding(weights.per_word, *factors)
    )


def gemm_of(contraction: Contraction, arithmetic: Arithmetic) -> Gemm:
    """It reads A where that lies, and so needs no scratch memory."""
    k, conv = sizes.new_axis(count_of(contraction.k)), contraction.conv
    terms = sizes.unravel(k.size, extents_of(contraction.k))
    x, w = contraction.a.operand, contraction.b.operand
    a = GemmOperand(contraction.a.where(contraction.k, terms).element, k)
    if w.array is None and w.decoding and arithmetic.itemsize > 1:
        b = _encoded_b(contraction, PackedWeights(w.decoding, ENCODED_PANEL))
    elif w.is_constant:
        column = contraction.gate.size * extent_of(contraction.n) + contraction.n.size
        at = [*(axis.size for axis in contraction.batch), column]
        b = packed_b(w, contraction.b_matrices, a.k_extent, at, arithmetic)
    else:
        b = GemmOperand(contraction.b.where(contraction.k, terms).element, k)
    if x.is_stored:
        gathers = bool(conv) and x.placement.strides[1] != 1
    else:
        loads = (part for part in scalars.walk([contraction.a.element]) if isinstance(part, Load))
        along_m = (load for load in loads if not load.symbols.isdisjoint(contraction.m))
        gathers = not any(scalars.stride_along(load.offset, contraction.channel) == 1 for load in along_m)
        gathers = gathers and count_of(contraction.m) != 1
    window = Window(x.placement, conv, contraction.window) if conv and conv.groups == 1 and x.is_stored else None
    return Gemm(
        "conv" if conv else "gemm",
        arithmetic,
        contraction.batch,
        contraction.m,
        contraction.gate,
        contraction.n,
        a,
        b,
        contraction.stores(),
        None if gathers else window,
        gathers=gathers,
    )
