"""The contraction: the one form of every MatMul and convolution. It knows no target; each asks it what it needs.

    result[batch, m, n] = sum over taps and channel of a[batch, m, taps, channel] * b[batch, taps, channel, n]

A convolution is an implicit GEMM: M runs over its pixels, K over a window's taps and channels, and the batch over its
groups. A MatMul has no taps. A transposed convolution arrives as ordinary ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stoker.ir import shaping, sizes
from stoker.ir.graph import Value
from stoker.ir.primitives import Conv, MatMul
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.nests import Store, count_of
from stoker.loops.regions import Operand, Region
from stoker.loops.scalars import Scalar, extent_of

Epilogue = Callable[[Sequence[Size]], Sequence[Store]]
"""As `Region.epilogue`."""


@dataclass(frozen=True)
class Access:
    """How a contraction reads an operand: at `index`, in which the channel runs along `axis`.

    `padding` gives the zeros before and after each of the operand's last axes, into which the index may reach.
    """

    operand: Operand
    index: Shape
    axis: int
    padding: tuple[tuple[Size, Size], ...] = ()

    @property
    def borders(self) -> tuple[tuple[Size, Size], ...]:
        """The padding of every axis."""
        return ((0, 0),) * (len(self.index) - len(self.padding)) + self.padding

    @property
    def is_padded(self) -> bool:
        return any(border != (0, 0) for border in self.padding)

    @property
    def inside(self) -> Size:
        """The condition that the index is not in the padding."""
        limits = zip(self.index, self.operand.shape, self.borders, strict=True)
        return sizes.product(sizes.in_range(at, extent) for at, extent, border in limits if border != (0, 0))

    @property
    def element(self) -> Scalar:
        return self.operand.element(self.index, self.inside)

    def where(self, axes: Sequence[Symbol], positions: Sequence[Size]) -> Access:
        return replace(self, index=_substituted(self.index, axes, positions))


@dataclass(frozen=True)
class Contraction:
    """`result` is the index in the anchor's result. `conv` has the window's strides and dilations, if there is one.

    B's columns run over `gate` and `n`, and the epilogue's over `n` alone: it sees the sums of all gates at once.
    """

    batch: tuple[Symbol, ...]
    m: tuple[Symbol, ...]
    gate: Symbol
    n: Symbol
    taps: tuple[Symbol, ...]
    channel: Symbol
    a: Access
    b: Access
    result: Shape
    epilogue: Epilogue
    conv: Conv | None = None
    rounds_a: bool = False
    """As a `MatMul`'s."""

    @property
    def k(self) -> tuple[Symbol, ...]:
        return *self.taps, self.channel

    @property
    def window(self) -> Shape:
        return extents_of(self.taps)

    @property
    def is_pointwise(self) -> bool:
        """Whether it reads each element of A for one row, in order, as a MatMul does."""
        strides = self.conv.strides if self.conv else ()
        return count_of(self.taps) == 1 and all(stride == 1 for stride in strides) and not self.a.is_padded

    def stores(self, axes: Sequence[Symbol] = (), positions: Sequence[Size] = ()) -> tuple[Store, ...]:
        """The epilogue, with these axes at these positions and the others as they are."""
        return tuple(self.epilogue(_substituted(self.result, axes, positions)))

    def b_index(self, batch: Sequence[Size], k: Sequence[Size], gate: Size, n: Size) -> Shape:
        return self.b.where((*self.batch, *self.k, self.gate, self.n), (*batch, *k, gate, n)).index

    def b_matrices(self, b: Value) -> Value:
        """A tensor of B's shape, seen as `[*batch, columns, K]`."""
        batch, columns = extents_of(self.batch), (self.gate, self.n)
        rank, shape = len(batch), (*batch, *extents_of((*columns, *self.k)))
        whole = shaping.view(b, shape, lambda *at: self.b_index(at[:rank], at[rank + 2 :], at[rank], at[rank + 1]))
        return shaping.reshape(whole, (*batch, count_of(columns), count_of(self.k)))


def extents_of(axes: Sequence[Symbol]) -> Shape:
    return tuple(map(extent_of, axes))


def axes_over(shape: Sequence[Size]) -> tuple[tuple[Symbol, ...], Shape]:
    """New axes, and the index that they make."""
    axes = tuple(map(sizes.new_axis, shape))
    return axes, tuple(axis.size for axis in axes)


def _substituted(index: Shape, axes: Sequence[Symbol], positions: Sequence[Size]) -> Shape:
    values = dict(zip(axes, positions, strict=True))
    return tuple(sizes.substitute(at, values) for at in index)


def contraction_of(region: Region) -> Contraction | None:
    if isinstance(region.anchor, Conv):
        return convolution(
            region.anchor, *region.operands, shape=region.shape, epilogue=region.epilogue, gates=region.gates
        )
    return replace(_matmul(region), rounds_a=region.anchor.rounds_a) if isinstance(region.anchor, MatMul) else None


def _matmul(region: Region) -> Contraction:
    a, b = region.operands
    # The axes along which B does not change join M, so that they share each pass over it.
    (*outer, n), index = axes_over(region.epilogue_shape)
    lead = tuple(axis for axis, extent in zip(outer, b.shape[:-2], strict=False) if extent != 1)
    gate, channel = sizes.new_axis(region.gates), sizes.new_axis(b.shape[-2])
    column = gate.size * extent_of(n) + n.size

    def access(operand: Operand, last: Shape, axis: int) -> Access:
        batch = (0 if extent == 1 else at for at, extent in zip(index[:-2], operand.shape, strict=False))
        return Access(operand, (*batch, *last), len(index) + axis)

    accesses = access(a, (index[-2], channel.size), -1), access(b, (channel.size, column), -2)
    return Contraction(
        lead, tuple(axis for axis in outer if axis not in lead), gate, n, (), channel, *accesses, index, region.epilogue
    )


def convolution(conv: Conv, x: Operand, w: Operand, *, shape: Shape, epilogue: Epilogue, gates: int = 1) -> Contraction:
    """A tactic may also make one up, to serve its own ends."""
    outputs, channels = w.shape[0] // (conv.groups * gates), w.shape[1]
    m, (image, *pixel) = axes_over((shape[0], *shape[2:]))
    (group, n, *taps, channel), (at_group, at_n, *tap, at_channel) = axes_over(
        (conv.groups, outputs, *w.shape[2:], channels)
    )
    steps = zip(pixel, conv.strides, tap, conv.dilations, conv.before, strict=True)
    source = (at * stride + offset * dilation - before for at, stride, offset, dilation, before in steps)
    output, padding = at_group * outputs + at_n, tuple(zip(conv.before, conv.after, strict=True))
    a = Access(x, (image, at_group * channels + at_channel, *source), 1, padding)
    gate = sizes.new_axis(gates)
    b = Access(w, (gate.size * outputs + output, at_channel, *tap), 1)
    return Contraction((group,), m, gate, n, tuple(taps), channel, a, b, (image, output, *pixel), epilogue, conv)
