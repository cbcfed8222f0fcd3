"""A contraction as the `Gemm`s that a `Multiplier` can take, and split-K as a rewriting of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from stoker.ir import functions, sizes
from stoker.ir.dtypes import INT8, INT32, UINT8
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, whole
from stoker.loops.contraction import Contraction, extents_of
from stoker.loops.nests import Nest, Store, parts_of
from stoker.loops.scalars import Accumulator, Apply, Gate, Scalar, Substitution
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.first_layer import first_layer_gemms
from stoker.targets.cuda.gemm.groups import merged_groups
from stoker.targets.cuda.gemm.operands import Gemm, GemmOperand, gemm_of
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.simt.multipliers import Multiplier, Wmma, multiplier_for

_LEAST_SPLIT_TERMS = 256
_SPLIT_STEP = 64


class _Packing(Arithmetic):
    """Every multiplier wants its terms side by side, as tensor cores do, but none rounds a float32."""

    is_tf32 = False


def packing_for(multiplier: Multiplier) -> Arithmetic:
    return _Packing(multiplier.left, multiplier.right, on_tensor_cores=True)


def gemms_for(contraction: Contraction, multiplier: Multiplier, gpu: GpuModel) -> Iterator[tuple[Gemm, Multiplier]]:
    """The first reads its operands where they lie."""
    packing, same_sign = packing_for(multiplier), multiplier_for(multiplier.right, multiplier.right, gpu)
    plain = ((contraction, gemm) for gemm in (gemm_of(contraction, packing), *first_layer_gemms(contraction, packing)))
    for source, gemm in (*plain, *merged_groups(contraction, packing)):
        if multiplier != same_sign and isinstance(same_sign, Wmma) and contraction.b.operand.is_constant:
            yield _with_the_weights_sign(gemm, source), same_sign
        else:
            yield gemm, multiplier


def _with_sums(gemm: Gemm, sum_of: Callable[[Scalar, int], Scalar]) -> tuple[Store, ...]:
    """The epilogue, with something else for the sum of each gate."""
    sums = [part for part in parts_of(gemm.stores) if isinstance(part, Accumulator)]
    substitution = Substitution({}, {x: sum_of(x, x.number if isinstance(x, Gate) else 0) for x in sums})
    return tuple(item.substituted(substitution) for item in gemm.stores)


def _with_the_weights_sign(gemm: Gemm, contraction: Contraction) -> Gemm:
    """`wmma` takes no mix of signs. Flipping A's top bit moves it by 128, which the sums of B's columns make good."""
    a, b = gemm.a.element, contraction.b.operand
    shift = 128 if a.dtype == UINT8 else -128
    totals = b.packed(lambda x: functions.reduce("add", functions.cast(contraction.b_matrices(x), INT32), [-1]) * shift)
    batch = sizes.dot([axis.size for axis in gemm.batch], sizes.strides_of(extents_of(gemm.batch)))

    def corrected(total: Scalar, gate: int) -> Scalar:
        return scalars.apply(
            "add", total, scalars.load(totals, (batch * gemm.gates + gate) * gemm.n_extent + gemm.n.size)
        )

    flipped = Apply(
        b.dtype, "bitcast", (scalars.apply("xor", a, scalars.literal(-128 if a.dtype == INT8 else 128, a.dtype)),)
    )
    return replace(gemm, a=GemmOperand(flipped, gemm.a.k), stores=_with_sums(gemm, corrected))


def split_along_k(gemm: Gemm, splits: int) -> Gemm | None:
    """A batch of shorter sums, which a second kernel adds in a fixed order. None unless they come out even."""
    depth = gemm.a.k_extent
    if (
        gemm.exact
        or not isinstance(depth, int)
        or depth % (splits * _SPLIT_STEP)
        or depth < splits * _LEAST_SPLIT_TERMS
    ):
        return None
    split, k, dtype = sizes.new_axis(splits), sizes.new_axis(depth // splits), gemm.arithmetic.accumulator
    term, axes = split.size * (depth // splits) + k.size, (*gemm.batch, *gemm.m, gemm.n)
    a, b = (replace(x, element=Substitution({x.k: term}).scalar(x.element), k=k) for x in (gemm.a, gemm.b))
    partial = whole(Buffer(dtype, (splits, gemm.gates, *extents_of(axes)), name="partial sums"))
    index = tuple(axis.size for axis in axes)
    stores = (
        Store(partial.buffer, partial.at((split.size, gate, *index)), Gate(dtype, index, gate))
        for gate in range(gemm.gates)
    )

    def total(_: Scalar, gate: int) -> Scalar:
        parts = (scalars.load(partial.buffer, partial.at((at, gate, *index))) for at in range(splits))
        return functools.reduce(functools.partial(scalars.apply, "add"), parts)

    finishing = Nest(axes, (), _with_sums(gemm, total))
    return replace(gemm, batch=(split, *gemm.batch), a=a, b=b, stores=tuple(stores), finishing=(finishing,))
