"""A region is a piece of the graph that runs as one layer of the engine. Tactics look at nothing else."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from stoker.ir.dtypes import HALVES, Array, DType, working_dtype
from stoker.ir.graph import Origin, Primitive, Value
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.buffers import Buffer, Placement
from stoker.loops.nests import Nest, Store
from stoker.loops.recurrence import Recurrence
from stoker.loops.scalars import Scalar


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of the source model that can be read from memory once its layer has run."""

    names: tuple[str, ...]
    placement: Placement


@dataclass(frozen=True)
class Decoding:
    """An operand's element at the index of `axes` is `value`. The buffers that it loads stand for these `constants`."""

    axes: tuple[Symbol, ...]
    value: Scalar
    constants: Mapping[Buffer, Operand]
    packed: dict[tuple[Scalar, int], Buffer] = field(default_factory=dict)
    """What holds each load in panels of each width, as far as that has been asked for."""


class Operand(abc.ABC):
    """An operand of a region's anchor."""

    shape: Shape
    dtype: DType
    """The type in which the anchor should multiply it. It has this type in memory, but see `Region`."""
    is_constant: bool
    array: Array | None
    """A constant's elements, for tactics that are exact only for some values. See `Target.premises`."""
    decoding: Decoding | None = None
    """For a MatMul's weights that are encoded, or fit 16 bits. `placement` and `packed` give them decoded."""
    is_stored = True
    """If not, it has no placement, and only its `element` says what it is."""

    def element(self, index: Sequence[Size], inside: Size = 1) -> Scalar:
        """An element in the type that it is multiplied in, or zero unless it is `inside`."""
        placement = self.placement
        return self.as_multiplied(scalars.load(placement.buffer, placement.at(index), inside))

    def as_multiplied(self, x: Scalar) -> Scalar:
        return scalars.convert(x, self.dtype if self.dtype in HALVES else working_dtype(self.dtype))

    @property
    @abc.abstractmethod
    def placement(self) -> Placement:
        """Where it lies. A constant lies row-major in a weight; `packed` is usually better."""

    @abc.abstractmethod
    def packed(self, arrange: Callable[[Value], Value]) -> Buffer:
        """A weight that holds `arrange(constant)`, row-major, made when the engine loads.

        `arrange` is written with the tensor functions of `ir`. It gets the constant in the portable graph's own type,
        so it should end with a cast. Equal arrangements of one constant share their buffer.
        """


class Region(abc.ABC):
    """Either plain `nests`, or an `anchor` with an epilogue.

    What each anchor's operands that are not constant are promised:

    - MatMul: `a` has stride 1 along K, and `b` along K or N, unless that axis has length 1. Other strides are free.
    - Conv: `x` has stride 1 along its channels, unless it has only one. A model's input of up to four channels comes as
      it lies, in its own type, so that a first layer can read it directly or arrange it as it likes.
    - Attention: `q`, `k` and `v` have stride 1 along their last axis. Its terms are no operands, but part of `scores`.
      For a few queries, `k` and `v` may lie in float32 though they are multiplied in FP16.
    - Sort, NMS, PrefixScan: row-major. So is their `result`, which they write themselves: they have no epilogue.

    An operand may be one of the model's inputs, and the epilogue may store to an output; see `Buffer.is_aligned`.
    """

    name: str
    origin: Origin
    anchor: Primitive | None
    operands: tuple[Operand, ...]
    shape: Shape
    """Of the anchor's result."""
    accumulator_dtype: DType
    precision: DType
    """What the layer is said to run in: the type that an anchor's operands are rounded to, or else its result's."""
    tensors: tuple[StoredTensor, ...]
    scores: Scores | None = None
    """An attention's."""
    recurrence: Recurrence | None = None
    """A Loop's. Its operands are the constant weights of the phases, and it has no epilogue."""
    are_apart: bool = False
    """Whether its nests may run at the same time."""
    gates: int = 1
    """Into how many equal parts the epilogue divides N. It sees the same column of each, as a `Gate`."""

    @property
    def epilogue_shape(self) -> Shape:
        """What the epilogue's index runs over: `shape`, or one gate of it."""
        return self.shape

    @property
    @abc.abstractmethod
    def result(self) -> Placement:
        """Where the region writes. Plain nests may write further `tensors`."""

    @property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(tensor.placement.buffer for tensor in self.tensors)

    @property
    @abc.abstractmethod
    def reads(self) -> frozenset[Buffer]:
        """The buffers that it loads from, but for those of constant operands."""

    @abc.abstractmethod
    def epilogue(self, index: Sequence[Size]) -> tuple[Store, ...]:
        """What to do with the anchor's result at `index`, which the stores mention as an `Accumulator`.

        The index is made of the template's own axes (`sizes.new_axis`). With a merged axis `m`, pass
        `sizes.unravel(m, ...)`: offsets into dense memory simplify back to plain multiples of `m`. There is no
        `Reduction` among the scalars. Loads and stores are nearly always contiguous along N, the output channel or the
        attention's last axis, but ask `scalars.stride_along`. Axes must stay in range, so mask the tails.
        """

    @property
    @abc.abstractmethod
    def nests(self) -> tuple[Nest, ...]:
        """The region as plain loops, to run in turn. Sort, NMS and Loop have none: each target has a kernel."""

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """Equal for regions that differ only in their names, buffers and weights' values, in any process."""
