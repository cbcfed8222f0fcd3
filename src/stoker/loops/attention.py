"""What both targets' attention kernels are written from: the score as an expression, and the keys that matter."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, DType, working_dtype
from stoker.ir.primitives import Attention
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.bands import Band, find_band
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.nests import Nest, store
from stoker.loops.scalars import Accumulator, Reduction, Scalar, Substitution, apply, literal


@dataclass(frozen=True)
class Scores:
    """The score at `axes`: batch, head, query and key. In `element`, the `product` is `scale * q . k`.

    `dtype` is the model's type for them, and `group` the number of heads of queries that share one of keys and values.
    """

    attention: Attention
    axes: tuple[Symbol, ...]
    element: Scalar
    dtype: DType
    group: Size

    @property
    def product(self) -> Scalar:
        return scaled_product(self.axes, self.dtype)

    @functools.cached_property
    def band(self) -> Band | None:
        """None if any key may matter to any query."""
        return find_band(self.element, self.axes[3], self.dtype)

    def at(self, index: Sequence[Size], product: Scalar) -> Scalar:
        """The score of a scaled product."""
        return Substitution(dict(zip(self.axes, index, strict=True)), {self.product: product}).scalar(self.element)


def scaled_product(axes: Sequence[Symbol], dtype: DType) -> Scalar:
    made: Scalar = Accumulator(working_dtype(dtype), tuple(axis.size for axis in axes))
    return made


def _sum(axis: Symbol, term: Scalar, op: str = "add") -> Scalar:
    made: Scalar = Reduction(term.dtype, op, (axis,), term)
    return made


def plain_attention(
    scores: Scores, q: Placement, k: Placement, v: Placement, index: Shape
) -> tuple[list[Nest], Scalar]:
    """Nests that store all scores and then all weights, and the result's element at `index`, which reads those."""
    attention, axes, dtype = scores.attention, scores.axes, working_dtype(scores.dtype)
    at, key, term = [axis.size for axis in axes], axes[3], sizes.new_axis(q.shape[3], "k")
    stored, weights = (whole(Buffer(dtype, tuple(map(scalars.extent_of, axes)))) for _ in range(2))

    def load(x: Placement, *index: Size) -> Scalar:
        return scalars.convert(scalars.load(x.buffer, x.at(index)), dtype)

    terms = apply("mul", load(q, *at[:3], term.size), load(k, at[0], at[1] // scores.group, at[3], term.size))
    score = scores.at(at, apply("mul", _sum(term, terms), literal(attention.scale, dtype)))

    largest = _sum(key, load(stored, *at), "max")
    power = apply("exp", apply("sub", load(stored, *at), largest))
    weight = apply("div", power, total := _sum(key, power))
    is_cleared = literal(False, BOOL)
    if attention.zero_nan_rows:
        is_cleared = apply("ne", total, total)
    elif attention.zero_masked_rows:
        is_cleared = apply("eq", largest, literal(float("-inf"), dtype))
    weight = apply("where", is_cleared, literal(0, dtype), weight)

    nests = [
        Nest(axes, (), (store(stored.buffer, stored.at(at), score),)),
        Nest(axes[:3], (key,), (store(weights.buffer, weights.at(at), weight),)),
    ]
    value = load(v, index[0], index[1] // scores.group, key.size, index[3])
    return nests, _sum(key, apply("mul", load(weights, *index[:3], key.size), value))
