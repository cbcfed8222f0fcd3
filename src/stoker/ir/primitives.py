"""The primitives. Trace them through `functions`, `shaping` and `control`, which broadcast, check and simplify.

Where operands "broadcast", each has the result's rank or rank 0, and each axis equals the result's or is the integer 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from stoker.ir.dtypes import INT64, UINT64, DType
from stoker.ir.graph import Graph, Primitive, TensorType
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Shape, Size, Symbol, maximum, substitute, total

MAX_RANK = 32
AXES = tuple(Symbol(f"@{axis}") for axis in range(MAX_RANK))
"""In the attributes of `Index` and `View`, `AXES[k]` is the position along the result's axis k."""

Types = tuple[TensorType, ...]
_T = TypeVar("_T")


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    result = []
    for extents in zip(*(shape for shape in shapes if shape), strict=True):
        long = {extent for extent in extents if extent != 1}
        assert len(long) <= 1, f"{shapes} do not broadcast"
        result.append(long.pop() if long else 1)
    return tuple(result)


def _at(size: Size, index: Sequence[Size]) -> Size:
    return substitute(size, dict(zip(AXES, index, strict=False)))


@dataclass(frozen=True)
class Sizes(Primitive):
    """A small integer or boolean tensor whose elements, in row-major order, the host knows."""

    elements: Shape
    type: TensorType

    def infer(self, *inputs: TensorType) -> Types:
        return (self.type,)


@dataclass(frozen=True)
class Index(Primitive):
    """An integer or boolean tensor whose elements are a formula of their position."""

    formula: Size
    type: TensorType

    def infer(self, *inputs: TensorType) -> Types:
        return (self.type,)

    def at(self, index: Sequence[Size]) -> Size:
        return _at(self.formula, index)


@dataclass(frozen=True)
class RandomState(Primitive):
    """`uint64[2]`: the engine's seed, and a number that is new in each run. Random operators are hashes of these."""

    def infer(self, *inputs: TensorType) -> Types:
        return (TensorType(UINT64, (2,)),)


@dataclass(frozen=True)
class Map(Primitive):
    """One of `operations`, element by element, on operands that broadcast. `dtype` is the result's."""

    op: str
    dtype: DType

    def infer(self, *inputs: TensorType) -> Types:
        return (TensorType(self.dtype, _broadcast([x.shape for x in inputs])),)


@dataclass(frozen=True)
class Ensure(Primitive):
    """`(x, condition)`: gives x, and fails the run with `message` where the condition, which broadcasts, is false."""

    message: str

    def infer(self, *inputs: TensorType) -> Types:
        return (TensorType(inputs[0].dtype, _broadcast([x.shape for x in inputs])),)


@dataclass(frozen=True)
class View(Primitive):
    """Each element is the operand's at `index`, a formula for each of its axes that is always in range.

    Transposing, slicing, broadcasting, tiling, mirroring and sliding windows are all views.
    """

    shape: Shape
    index: Shape

    def infer(self, *inputs: TensorType) -> Types:
        assert len(self.index) == len(inputs[0].shape)
        return (TensorType(inputs[0].dtype, self.shape),)

    def at(self, index: Sequence[Size]) -> Shape:
        return tuple(_at(formula, index) for formula in self.index)


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer(self, *inputs: TensorType) -> Types:
        return (TensorType(inputs[0].dtype, self.shape),)


@dataclass(frozen=True)
class Pad(Primitive):
    """`(x, fill)` with a scalar fill. A negative amount crops."""

    before: Shape
    after: Shape

    def infer(self, *inputs: TensorType) -> Types:
        x = inputs[0]
        extents = zip(x.shape, self.before, self.after, strict=True)
        return (TensorType(x.dtype, tuple(maximum(total(parts), 0) for parts in extents)),)


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, *inputs: TensorType) -> Types:
        shape = list(inputs[0].shape)
        shape[self.axis] = total(x.shape[self.axis] for x in inputs)
        return (TensorType(inputs[0].dtype, tuple(shape)),)


@dataclass(frozen=True)
class Gather(Primitive):
    """`(x, *indices)`: `x[indices]` as in NumPy, with one int64 tensor for each axis of x; they broadcast.

    A negative index counts from the end. One out of range fails the run.
    """

    def infer(self, *inputs: TensorType) -> Types:
        assert len(inputs) == 1 + len(inputs[0].shape)
        return (TensorType(inputs[0].dtype, _broadcast([x.shape for x in inputs[1:]])),)


@dataclass(frozen=True)
class Scatter(Primitive):
    """`(x, updates, *indices)`: a copy of x after `x[indices] = updates`, with indices as in `Gather`.

    `op` is "set" or a reduction. Updates land in row-major order, unless `distinct` promises that the order is free.
    """

    op: str
    distinct: bool = False

    def infer(self, *inputs: TensorType) -> Types:
        return (inputs[0],)


@dataclass(frozen=True)
class Reduce(Primitive):
    """One of `operations.REDUCTIONS` over `axes`, which stay with length 1."""

    op: str
    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> Types:
        (x,) = inputs
        return (TensorType(x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape))),)


@dataclass(frozen=True)
class PrefixScan(Primitive):
    """The inclusive running reduction along each row of a matrix."""

    op: str

    def infer(self, *inputs: TensorType) -> Types:
        return inputs


@dataclass(frozen=True)
class Sort(Primitive):
    """The int64 positions of the first `count` elements in each sorted row of a matrix.

    The sort is stable in both directions, and NaN is the greatest value.
    """

    count: Size
    descending: bool

    def infer(self, *inputs: TensorType) -> Types:
        return (TensorType(INT64, (inputs[0].shape[0], self.count)),)


@dataclass(frozen=True)
class NMS(Primitive):
    """Greedy non-maximum suppression of `(boxes[G, N, 4], scores[G, C, N], overlap[], floor[])`, all float32.

    A box is its two low coordinates, then its two high ones. For each (G, C) this takes the best remaining score above
    `floor`, the first of equals, and drops the boxes whose intersection over union with it exceeds `overlap`.
    The result is `int64[G, C, count]`: the positions taken, in order, then -1. N is less than 2**32.
    """

    count: Size

    def infer(self, *inputs: TensorType) -> Types:
        return (TensorType(INT64, (*inputs[1].shape[:2], self.count)),)


@dataclass(frozen=True)
class MatMul(Primitive):
    """`(a[..., M, K], b[..., K, N])` of equal rank, whose leading axes broadcast. Bytes may sum into int32.

    With `rounds_a`, the model allows rounding `a` to 8 bits, in each block of K over which `b` has one scale.
    """

    dtype: DType
    rounds_a: bool = False

    def infer(self, *inputs: TensorType) -> Types:
        a, b = (x.shape for x in inputs)
        assert len(a) == len(b) and a[-1] == b[-2], f"{a} @ {b}"
        return (TensorType(self.dtype, (*_broadcast([a[:-2], b[:-2]]), a[-2], b[-1])),)


@dataclass(frozen=True)
class Conv(Primitive):
    """Cross-correlation of `(x[N, C, *space], w[O, C / groups, *window])`, padded with zeros. Bytes may sum into int32.

    The order of axes here says nothing about memory: layout is chosen later.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int
    dtype: DType

    def infer(self, *inputs: TensorType) -> Types:
        x, w = (operand.shape for operand in inputs)
        space = map(window_count, x[2:], w[2:], self.strides, self.dilations, self.before, self.after)
        return (TensorType(self.dtype, (x[0], w[0], *space)),)


def window_count(extent: Size, window: Size, stride: int, dilation: int, before: Size, after: Size) -> Size:
    return maximum((extent + before + after - (window - 1) * dilation - 1) // stride + 1, 0)


@dataclass(frozen=True)
class Softmax(Primitive):
    """A composite: it has a name so that rules can match it, and `composites` defines it."""

    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> Types:
        return inputs


@dataclass(frozen=True)
class ScoreMod:
    """An element-wise operation on an attention's scores, which are its operand number `place`."""

    op: str
    place: int = 0

    @property
    def term_count(self) -> int:
        """How many other operands it has."""
        return 2 if self.op == "where" else OPERATIONS[self.op].arity - 1


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(mods(scale * q @ k.T)) @ v`, of `(q[B, H, Q, D], k[B, G, K, D], v[B, G, K, E], *terms)`.

    Head h of the queries meets head `h // (H // G)` of the keys and values. The `mods` apply in turn, and take their
    other operands from the terms, in order: floats or conditions that broadcast to `[B, H, Q, K]`. So a bias is an
    `add`, and a mask a `where`. Terms are computed inside the kernel where storing them would take Q x K elements.

    A row whose scores are all minus infinity has weights of NaN, or of zero if `zero_masked_rows`. With `zero_nan_rows`
    so has a row whose scores hold a NaN or plus infinity.
    """

    scale: float
    zero_masked_rows: bool
    mods: tuple[ScoreMod, ...] = ()
    zero_nan_rows: bool = False

    def modify(self, scores: _T, terms: Iterable[_T], apply: Callable[..., _T]) -> _T:
        """The scaled products after the `mods`, each computed by `apply(op, *operands)`."""
        rest = iter(terms)
        for mod in self.mods:
            others = [next(rest) for _ in range(mod.term_count)]
            scores = apply(mod.op, *others[: mod.place], scores, *others[mod.place :])
        return scores

    def infer(self, *inputs: TensorType) -> Types:
        q, _, v = inputs[:3]
        return (TensorType(q.dtype, (*q.shape[:3], v.shape[3])),)


@dataclass(frozen=True)
class Require(Primitive):
    """Fails the run unless `condition` holds. `message` has a `{}` for each of `values`, and other braces doubled."""

    condition: Size
    message: str
    values: Shape

    def infer(self, *inputs: TensorType) -> Types:
        return ()


@dataclass(frozen=True)
class ReadSizes(Primitive):
    """Gives each symbol the value of one element of an int64 tensor. On a GPU the host waits for it."""

    symbols: tuple[Symbol, ...]

    def infer(self, *inputs: TensorType) -> Types:
        return ()

    @property
    def defines(self) -> frozenset[Symbol]:
        return frozenset(self.symbols)


@dataclass(frozen=True)
class HostCall(Primitive):
    """Calls the user's function that is registered as `name`, with the JSON object `attributes`, on host arrays."""

    name: str
    attributes: str
    types: Types

    def infer(self, *inputs: TensorType) -> Types:
        return self.types


@dataclass(frozen=True)
class If(Primitive):
    """Runs one branch. An axis of `types` on which the branches differ is one of `symbols`, set by the branch taken."""

    condition: Size
    then: Graph
    otherwise: Graph
    types: Types
    symbols: tuple[Symbol, ...]

    def infer(self, *inputs: TensorType) -> Types:
        return self.types

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    @property
    def defines(self) -> frozenset[Symbol]:
        return frozenset(self.symbols)


@dataclass(frozen=True)
class Loop(Primitive):
    """Runs `body` if `enter`, and again while `again`, which the body may define, but at most `limit` times.

    The node's inputs start the carried values, which are the body's inputs and its first outputs. An axis that changes
    is one of `symbols`. The body's other outputs are stacked along a new first axis. `iteration` counts from 0, and
    after the loop it is the number of rounds. Symbols that the body defines keep their last value, or are 0.
    """

    body: Graph
    iteration: Symbol
    limit: Size
    enter: Size
    again: Size
    symbols: tuple[Symbol, ...]

    def infer(self, *inputs: TensorType) -> Types:
        rounds = maximum(self.limit, 0) if self.enter == 1 and self.again == 1 else self.iteration.size
        stacked = (TensorType(x.dtype, (rounds, *x.shape)) for x in self.body.outputs[len(inputs) :])
        return (*(x.type for x in self.body.inputs), *stacked)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def defines(self) -> frozenset[Symbol]:
        return frozenset({self.iteration, *self.symbols}).union(*(node.primitive.defines for node in self.body.nodes))
