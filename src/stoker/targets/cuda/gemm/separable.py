"""A pointwise convolution that computes its own input: a depthwise one, and perhaps the pointwise one before that.

The tensors between them are the widest of a mobile network, and never reach memory. The first convolution is repeated
for each tap of the second, which costs the tensor cores less than storing its result would cost the memory.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import HALVES
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.contraction import axes_over, contraction_of
from stoker.loops.nests import Store, parts_of
from stoker.loops.regions import Region
from stoker.loops.scalars import Accumulator, Apply, Checked, Load, Scalar, Substitution
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.depthwise import depthwise_stores, is_depthwise, with_result
from stoker.targets.cuda.gemm.operands import Expansion, Gemm, GemmOperand, gemm_of

_MOST_TAPS = 25


def _is_pointwise(region: Region) -> bool:
    contraction = contraction_of(region)
    if not (contraction and contraction.conv and contraction.conv.groups == 1):
        return False
    return contraction.is_pointwise and contraction.b.operand.is_constant


def _feeds(first: Region, second: Region) -> bool:
    """Whether each result of the first is the second's input at that index, and the second reads it in no other way."""
    x, index = second.operands[0], axes_over(first.epilogue_shape)[1]
    stores, buffer = first.epilogue(index), first.result.buffer
    if x.is_constant or x.shape != first.shape or x.placement.buffer is not buffer or x.dtype != buffer.dtype:
        return False
    others = [operand.placement.buffer for operand in second.operands[1:] if not operand.is_constant]
    others += [
        part.buffer for part in parts_of(second.epilogue(axes_over(second.epilogue_shape)[1])) if isinstance(part, Load)
    ]
    is_plain = len(stores) == 1 and stores[0].mask == 1 and stores[0].offset == x.placement.at(index)
    return is_plain and buffer not in others and not any(isinstance(part, Checked) for part in parts_of(stores))


def _pointwise(region: Region, arithmetic: Arithmetic) -> Gemm:
    contraction = contraction_of(region)
    assert contraction
    return gemm_of(contraction, arithmetic)


def fused_gemm(regions: Sequence[Region], arithmetic: Arithmetic) -> Gemm | None:
    *before, depthwise, last = regions
    if not (is_depthwise(depthwise) and _is_pointwise(last) and _feeds(depthwise, last)):
        return None
    taps = sizes.product(depthwise.operands[1].shape[2:])
    if not sizes.at_most(taps, _MOST_TAPS):
        return None
    gemm = _pointwise(last, arithmetic)
    image, *place = (axis.size for axis in gemm.m)
    index = (image, gemm.a.k.size, *place)
    if not before:
        return _with_a(gemm, "separable", depthwise_stores(depthwise, index), None)

    (first,) = before
    if not (_is_pointwise(first) and _feeds(first, depthwise) and first.shape[1] == depthwise.shape[1]):
        return None
    x, w = first.operands
    if (x.dtype, w.dtype) != (arithmetic.left, arithmetic.right) or not arithmetic.on_tensor_cores:
        return None
    inner = _pointwise(first, arithmetic)
    is_per_channel = all(part.symbols.isdisjoint(inner.m) for part in parts_of(inner.stores) if isinstance(part, Load))
    if inner.gathers or not is_per_channel or not isinstance(x.shape[1], int):
        return None
    results: list[tuple[Scalar, Scalar]] = []
    stores = depthwise_stores(depthwise, index, functools.partial(_expanded, first, inner, results))
    expansion = Expansion(tuple(results), inner.a.k, inner.b, inner.n)
    return _with_a(gemm, "bottleneck", stores, expansion)


def _expanded(first: Region, inner: Gemm, results: list[tuple[Scalar, Scalar]], index: Shape, inside: Size) -> Scalar:
    """The first convolution's output at an index. The GEMM that it needs is added to `results`."""
    image, _, *place = index
    x = Substitution(dict(zip(inner.m, (image, *place), strict=True))).scalar(inner.a.element)
    assert isinstance(x, Load)
    result = Accumulator(inner.arithmetic.accumulator, index)
    results.append((result, Load(x.dtype, x.buffer, x.offset, inside)))
    value = with_result(first.epilogue(index), result)[0].value
    if isinstance(value, Apply) and value.op == "cast" and value.dtype in HALVES:
        (value,) = value.arguments
    return scalars.choose(inside, value, scalars.literal(0, value.dtype))


def _with_a(gemm: Gemm, kind: str, stores: Sequence[Store], expansion: Expansion | None) -> Gemm:
    left = GemmOperand(stores[0].value, gemm.a.k)
    return dataclasses.replace(
        gemm, kind=kind, a=left, computes_a=True, expansion=expansion, window=None, gathers=False
    )
