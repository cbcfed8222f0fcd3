"""Prologues: an operand that a contraction computes while it loads, instead of reading what a region has stored.

Any pointwise region can be one: a cast, an upsampling, a padding, parts of a concatenation, a normalisation's last
step. Whether that beats storing first is for the tuner to find.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from stoker.ir import sizes
from stoker.ir.dtypes import FLOATS, working_dtype
from stoker.ir.graph import Value
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement
from stoker.loops.contraction import Contraction, axes_over, contraction_of, extents_of
from stoker.loops.nests import Nest, count_of, parts_of
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Checked, Load, Reduction, Scalar, Substitution


class Computed(Operand):
    """Its element at the index of fresh `axes` is `value`."""

    array, is_constant, is_stored = None, False, False

    def __init__(self, stored: Operand, axes: Sequence[sizes.Symbol], value: Scalar) -> None:
        self.shape, self.dtype, self._axes, self._value = stored.shape, stored.dtype, axes, value

    def element(self, index: Sequence[Size], inside: Size = 1) -> Scalar:
        value = Substitution(dict(zip(self._axes, index, strict=True))).scalar(self._value)
        zero = scalars.literal(0, value.dtype)
        return self.as_multiplied(scalars.choose(inside, masked(value, inside), zero))

    @property
    def placement(self) -> Placement:
        raise AssertionError("a prologue's result lies nowhere")

    def packed(self, arrange: Callable[[Value], Value]) -> Buffer:
        raise AssertionError("a prologue's result is no constant")


def with_prologue(producer: Region, consumer: Region, *, reduces: bool = False) -> Contraction | None:
    """The consumer's contraction, computing what the producer stores. Nothing else may read that.

    Only for a kernel that `reduces` may the operand hold a `Reduction` of floats, as a whole normalisation does.
    """
    contraction, buffer = contraction_of(consumer), producer.result.buffer
    if contraction is None or producer.anchor is not None or not all(_is_pointwise(n, buffer) for n in producer.nests):
        return None
    if any(not reduces or each.dtype not in FLOATS for nest in producer.nests for each in nest.reductions):
        return None
    accesses = contraction.a, contraction.b
    readers = [at for at in accesses if not at.operand.is_constant and at.operand.placement.buffer is buffer]
    if len(readers) != 1 or any(_reads(part, buffer) for part in parts_of(contraction.stores())):
        return None
    operand = readers[0].operand
    axes, index = axes_over(operand.shape)
    value = _stored_at(operand.placement.at(index), buffer, producer.nests)
    if value is None:
        return None
    computed = replace(readers[0], operand=Computed(operand, axes, value))
    return replace(contraction, a=computed) if readers[0] is contraction.a else replace(contraction, b=computed)


def _reads(part: Scalar, buffer: Buffer) -> bool:
    return isinstance(part, Load) and part.buffer is buffer


def _is_pointwise(nest: Nest, buffer: Buffer) -> bool:
    (first, *others), parts = nest.stores, parts_of(nest.stores)
    is_plain = not others and not nest.ordered and first.buffer is buffer and first.mask == 1
    return is_plain and not any(isinstance(part, Checked) or _reads(part, buffer) for part in parts)


def _stored_at(offset: Size, buffer: Buffer, nests: Sequence[Nest]) -> Scalar | None:
    """What the buffer would hold there after the nests, which may write only parts of it."""
    is_covered = len(nests) == 1 and count_of(nests[0].rows + nests[0].columns) == buffer.count
    result = scalars.load(buffer, offset)
    for nest in nests:
        axes, (item,) = nest.rows + nest.columns, nest.stores
        line = sizes.as_affine(item.offset, axes)
        point = line and _point_at(offset, *line, extents_of(axes))
        if not point:
            return None
        inside = 1 if is_covered else sizes.product(map(sizes.in_range, point, extents_of(axes)))
        value = Substitution(dict(zip(axes, point, strict=True))).scalar(_with_own_axes(nest))
        value = scalars.convert(value, working_dtype(value.dtype))
        result = scalars.choose(inside, masked(value, inside), masked(result, 1 - inside))
    return result


def _with_own_axes(nest: Nest) -> Scalar:
    """What the nest stores, with reductions that share no axis with its columns."""
    done: dict[Scalar, Scalar] = {}
    for each in nest.reductions:
        axes, index = axes_over(extents_of(each.axes))
        body = Substitution(dict(zip(each.axes, index, strict=True)), done).scalar(each.body)
        done[each] = Reduction(each.dtype, each.op, axes, body)
    return Substitution({}, done).scalar(nest.stores[0].value)


def _point_at(offset: Size, start: Size, strides: Shape, extents: Shape) -> Shape | None:
    """The point at which `start + point . strides` is the offset, if the nest covers a box within dense memory."""
    pairs = list(itertools.pairwise(strides))
    if strides[-1:] != (1,) or any(inner == 0 or outer % inner != 0 for outer, inner in pairs):
        return None
    shape = (sizes.LARGEST, *(outer // inner for outer, inner in pairs))
    corner = sizes.unravel(start, shape)
    if not all(
        sizes.at_most(at + extent, most) for at, extent, most in list(zip(corner, extents, shape, strict=True))[1:]
    ):
        return None
    return tuple(at - first for at, first in zip(sizes.unravel(offset, shape), corner, strict=True))


def masked(value: Scalar, mask: Size) -> Scalar:
    """The same where the mask is 1. Elsewhere it touches no memory that an index out of range could miss."""
    done: dict[Scalar, Scalar] = {}
    moving = sizes.symbols_of([mask])
    for part in scalars.walk([value]) if mask != 1 else ():
        if isinstance(part, Load) and not moving.isdisjoint(part.symbols):
            inner = Substitution({}, done)
            done[part] = Load(part.dtype, part.buffer, inner.size(part.offset), inner.size(part.mask) * mask)
    return Substitution({}, done).scalar(value)
