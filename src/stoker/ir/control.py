"""Tensor functions whose sizes or path depend on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, INT32, INT64, INTEGERS, UINT64
from stoker.ir.folding import known_sizes
from stoker.ir.graph import Graph, TensorType, Value
from stoker.ir.primitives import If, Loop, ReadSizes, Sizes
from stoker.ir.sizes import LARGEST, Shape, Size, Symbol
from stoker.ir.trace import Trace, constant, current, emit_all, placeholder

FOREVER = 2**63 - 1
_WORD_BITS = 64


def read_sizes(x: Value, *, low: int = -FOREVER, high: int = FOREVER, name: str = "value") -> Shape:
    """The elements of a small integer or boolean tensor as sizes. Those that the host does not know become symbols.

    `low` and `high` are trusted, so give them only where they hold for any input.
    """
    known = x.array.astype(object) if x.array is not None and x.dtype in INTEGERS else known_sizes(x)
    if known is not None:
        return tuple(known.flat)
    count = x.count
    if not isinstance(count, int):
        raise UnsupportedError(f"a list of sizes has {count} entries; their number must be known when building")
    if x.dtype == BOOL:
        low, high = 0, 1

    def read() -> tuple[Value, ...]:
        symbols = tuple(Symbol(name, low, high) for _ in range(count))
        emit_all(ReadSizes(symbols), shaping.reshape(functions.cast(x, INT64), (count,)))
        return (shaping.from_sizes([symbol.size for symbol in symbols]),)

    (read_back,) = current().once((ReadSizes, x), read) if count else (shaping.from_sizes([]),)
    return read_back.primitive.elements if isinstance(read_back.primitive, Sizes) else read_sizes(read_back)


def read_size(x: Value, *, low: int = -FOREVER, high: int = FOREVER, name: str = "value") -> Size:
    return read_sizes(shaping.reshape(x, ()), low=low, high=high, name=name)[0]


def read_count(counts: Value, most: Size) -> Size:
    """The sum of some counts, which never exceeds `most`, as a new symbol."""
    total = functions.reduce("add", counts, range(counts.rank))
    return read_size(total, low=0, high=int(min(sizes.bounds(most)[1], LARGEST)), name="count")


def _popcount(words: Value) -> Value:
    pairs = words - ((words >> 1) & 0x5555555555555555)
    counts = (pairs & 0x3333333333333333) + ((pairs >> 2) & 0x3333333333333333)
    counts = (counts + (counts >> 4)) & 0x0F0F0F0F0F0F0F0F
    for shift in (8, 16, 32):
        counts += counts >> shift
    return counts & 0x7F


def compact(mask: Value) -> Value:
    """The positions at which a boolean vector is true. Their number is a new symbol.

    The mask is packed into words. An element's rank is the count up to its word's end, less the bits from it on.
    """
    (length,) = mask.shape
    shape = (sizes.ceil_div(length, _WORD_BITS), _WORD_BITS)
    rank_dtype = INT32 if sizes.at_most(length, 2**31 - 1) else INT64
    padded = shaping.pad(mask, [0], [sizes.product(shape) - length])
    bits = shaping.view(padded, shape, lambda word, lane: [word * _WORD_BITS + lane])
    own_bit = constant(np.uint64(1) << np.arange(_WORD_BITS, dtype=UINT64))
    words = functions.reduce("add", functions.where(bits, own_bit, 0), [1])
    counts = functions.cast(_popcount(words), rank_dtype)
    ends, count = functions.prefix_scan("add", counts, 0), read_count(functions.cast(counts, INT64), length)
    from_here = words >> functions.cast(shaping.iota(shape, 1), UINT64)
    ranks = functions.cast(ends, INT64) - functions.cast(_popcount(from_here), INT64)
    # The positions that are not wanted all land in a spare first slot.
    slots = functions.where(functions.cast(from_here & 1, BOOL), ranks + 1, 0)
    positions = shaping.indexed(shape, lambda word, lane: word * _WORD_BITS + lane)
    placed = functions.scatter(shaping.full((count + 1,), 0, INT64), positions, slots, distinct=True)
    return shaping.narrow(placed, 0, 1, count)


def _check_alike(what: str, first: Sequence[Value], second: Sequence[Value]) -> None:
    if [(value.dtype, value.rank) for value in first] != [(value.dtype, value.rank) for value in second]:
        listed = (", ".join(str(value.type) for value in values) for values in (first, second))
        raise UnsupportedError(f"{what} differ in type or rank: {' against '.join(listed)}")


def _defined_in(graph: Graph) -> frozenset[Symbol]:
    return frozenset().union(*(node.primitive.defines for node in graph.nodes))


def trace_branch(branch: Callable[[], Sequence[Value]]) -> Graph:
    with Trace(nested=True) as trace:
        return trace.finish((), branch())


def choose(condition: Size, then: Graph, otherwise: Graph) -> tuple[Value, ...]:
    """An If of two branches from `trace_branch`."""
    _check_alike("the results of the two branches", then.outputs, otherwise.outputs)
    local = _defined_in(then) | _defined_in(otherwise)
    fresh: dict[tuple[Size, Size], Symbol] = {}

    def joined(left: Size, right: Size) -> Size:
        if local.isdisjoint(sizes.symbols_of([left, right])):
            return sizes.select(condition, left, right)
        return fresh.setdefault((left, right), Symbol("branch")).size

    pairs = zip(then.outputs, otherwise.outputs, strict=True)
    types = tuple(TensorType(left.dtype, tuple(map(joined, left.shape, right.shape))) for left, right in pairs)
    return emit_all(If(condition, then, otherwise, types, tuple(fresh.values())))


def branch(
    condition: Size, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> Sequence[Value]:
    if isinstance(condition, int):
        return then() if condition else otherwise()
    return choose(condition, trace_branch(then), trace_branch(otherwise))


@dataclass(frozen=True)
class Round:
    """What a loop's body gives: the next carried values, values to stack, and whether to go on."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    again: Size = 1


def loop(
    body: Callable[[Size, Sequence[Value]], Round], initial: Sequence[Value], *, limit: Size = FOREVER, enter: Size = 1
) -> tuple[Value, ...]:
    """A Loop of `body(iteration, carried)`: the last carried values, then the stacked ones.

    The body is traced again whenever an axis of a carried value turns out to change.
    """
    changing: dict[tuple[int, int], Symbol] = {}
    while True:
        iteration = Symbol("iteration")
        carried = [
            placeholder(x.dtype, [changing[at, a].size if (at, a) in changing else n for a, n in enumerate(x.shape)])
            for at, x in enumerate(initial)
        ]
        with Trace(nested=True) as trace:
            trace.iterations += (iteration.size,)
            try:
                result = body(iteration.size, carried)
            except ModelError:
                # An empty first value, such as a list yet to be filled, can fail checks that later rounds would pass.
                empty = {(at, a) for at, x in enumerate(carried) for a, n in enumerate(x.shape) if n == 0}
                if not empty:
                    raise
                changing.update({place: Symbol("carried") for place in sorted(empty)})
                continue
            _check_alike("the values that enter and leave the loop's body", carried, result.carried)
            # All rounds must stack rows of one shape, so one that is spelt with the iteration is the first round's.
            rows = [
                shaping.with_shape(row, [sizes.substitute(extent, {iteration: 0}) for extent in row.shape])
                for row in result.stacked
            ]
            graph = trace.finish(carried, [*result.carried, *rows], [result.again])
        changed = {
            (at, axis): Symbol("carried")
            for at, (before, after) in enumerate(zip(carried, result.carried, strict=True))
            for axis in range(before.rank)
            if before.shape[axis] != after.shape[axis] and (at, axis) not in changing
        }
        if not changed:
            return emit_all(Loop(graph, iteration, limit, enter, result.again, tuple(changing.values())), *initial)
        changing.update(changed)
