"""Convolutions whose groups are too narrow for a tile. Several become one, with block-diagonal weights.

The zeros between the blocks would turn an infinity or a NaN in one group into NaN in its neighbours. So a tile that
ends with a NaN is summed again, group by group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOATS, UINT8
from stoker.ir.graph import Value
from stoker.loops.buffers import Buffer, Placement
from stoker.loops.contraction import Contraction, convolution, extents_of
from stoker.loops.regions import Operand
from stoker.loops.scalars import Reduction, extent_of
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.operands import Gemm, gemm_of, product_at

_WIDTHS_IN_BYTES = (64, 128)


class _BlockDiagonal(Operand):
    """A grouped convolution's constant weights, with `count` groups as one."""

    is_constant = True

    def __init__(self, weights: Operand, outputs: int, count: int) -> None:
        self._weights, self._outputs, self._count = weights, outputs, count
        self.shape = shaping.with_extent(weights.shape, 1, weights.shape[1] * count)
        self.dtype, self.array = weights.dtype, weights.array

    @property
    def placement(self) -> Placement:
        raise AssertionError("these weights are only ever packed")

    def packed(self, arrange: Callable[[Value], Value]) -> Buffer:
        return self._weights.packed(lambda w: arrange(self._spread(w)))

    def _spread(self, w: Value) -> Value:
        width = w.shape[1]
        is_own = shaping.indexed(
            self.shape, lambda out, at, *_: sizes.equal(out // self._outputs % self._count, at // width), BOOL
        )
        bits = functions.bitcast(w, UINT8) if w.dtype.itemsize == 1 else w
        repeated = shaping.remap_axis(bits, 1, self.shape[1], lambda at: at % width)
        return functions.bitcast(functions.where(is_own, repeated, 0), w.dtype)


def merged_groups(contraction: Contraction, arithmetic: Arithmetic) -> Iterator[tuple[Contraction, Gemm]]:
    conv, x, w = contraction.conv, contraction.a.operand, contraction.b.operand
    widths = sizes.static(extents_of((contraction.channel, contraction.n)))
    if not (conv and widths and arithmetic.on_tensor_cores and w.array is not None and x.is_stored):
        return
    if extent_of(contraction.gate) != 1 or (arithmetic.itemsize == 1 and arithmetic.accumulator in FLOATS):
        return
    (channels, outputs), (images, *space) = widths, extents_of(contraction.m)
    divisors = [count for count in range(2, conv.groups + 1) if conv.groups % count == 0]
    fitting = ([n for n in divisors if n * channels * arithmetic.itemsize <= most] for most in _WIDTHS_IN_BYTES)
    for count in dict.fromkeys(each[-1] for each in fitting if each):
        wider, shape = replace(conv, groups=conv.groups // count), (images, w.shape[0], *space)
        merged = convolution(wider, x, _BlockDiagonal(w, outputs, count), shape=shape, epilogue=contraction.epilogue)
        gemm = replace(gemm_of(merged, arithmetic), kind=f"conv_{count}_groups")
        yield merged, replace(gemm, exact=_exact(merged, gemm, count)) if arithmetic.accumulator in FLOATS else gemm


def _exact(merged: Contraction, gemm: Gemm, count: int) -> Reduction:
    """The sum over a column's own group."""
    channels = extent_of(merged.channel)
    tap, own = sizes.new_axis(sizes.product(merged.window)), sizes.new_axis(channels // count)
    term = tap.size * channels + gemm.n.size // (gemm.n_extent // count) * extent_of(own) + own.size
    return Reduction(FLOAT32, "add", (tap, own), product_at(gemm.a, gemm.b, term))
