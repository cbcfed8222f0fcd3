"""Attention for a query at a time, which reads keys and values where they lie. For so few, packing would not pay."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.kernels import Launch
from stoker.loops.nests import count_of, store
from stoker.loops.regions import Region
from stoker.native import F32, Function, Machine, Value
from stoker.targets.cpu.attention.packing import ROWS_AHEAD, Head
from stoker.targets.cpu.attention.softmax import softmax
from stoker.targets.cpu.epilogue import Columns, accumulator, first_lanes
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import Scratch, address, each_step, grain, unravel

MOST_QUERIES = 3


def _totals(f: Function, vectors: Sequence[Value]) -> Value:
    """The vector whose lanes are the sums of as many vectors."""
    lanes = vectors[0].type.lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [f.shuffle(*x, range(0, 2 * lanes, 2)) + f.shuffle(*x, range(1, 2 * lanes, 2)) for x in pairs]
    return vectors[0]


def one_query_launch(
    region: Region, scores: Scores, machine: Machine, row: Scratch, thread: Symbol, is_wanted: Size
) -> Launch:
    """`row` has room for a query's scores, and for two vectors more."""
    writer, lanes, (batch, head, query, key) = KernelWriter(machine, "attention_one_query"), machine.lanes, scores.axes
    f, count, heads = writer.f, scalars.extent_of(key), (head.size, *[head.size // scores.group] * 2)
    q, k, v = (
        Head(x.placement, (batch.size, at), x.shape[2], int(sizes.bounds(x.shape[3])[1]))
        for x, at in zip(region.operands, heads, strict=True)
    )
    steps, per_task = count_of(scores.axes[:3]), grain((count + 32) * (k.length + v.length) // lanes)

    def vectors(matrix: Head, at: Value) -> list[Value]:
        starts = range(0, matrix.length, lanes)
        return [matrix.floats(scope, at, f.value(start), start + lanes <= matrix.length) for start in starts]

    with each_step(Scope(writer), steps, per_task) as step:
        scope = unravel(Scope(writer).at({thread: writer.thread}), step, scores.axes[:3])
        start, stop = f.value(0), writer.argument(count)
        if scores.band and scores.band.always_hides:
            stop = scope.value(scores.band.stop)
            start = f.minimum(scope.value(scores.band.first), stop)
        asked, weights = vectors(q, scope.size(query.size)), address(scope, row.buffer, row.offset)
        index = [axis.size for axis in scores.axes]
        product = scalars.apply("mul", accumulator(FLOAT32, key.size), scalars.literal(scores.attention.scale, FLOAT32))
        stores = [store(row.buffer, row.offset + key.size, scores.at(index, product))]
        products = f.stack(F32, lanes * lanes, align=64)
        with f.loop(start, stop, lanes) as first:
            with f.loop(0, lanes) as lane:
                k.prefetch(scope, first + lane + ROWS_AHEAD)
                total = f.constant(0, F32.vector(lanes))
                for pair in zip(asked, vectors(k, f.minimum(first + lane, stop - 1)), strict=True):
                    total = f.fma(*pair, total)
                f.store(total, products.at(lane, total.type))
            totals = _totals(f, [f.load(total.type, products.at(at, total.type)) for at in range(lanes)])
            inside = first_lanes(f, stop - first, lanes)
            scope.at({key: first}, along=key, lanes=lanes, mask=inside, accumulator=totals).store(stores)
        _, factor = softmax(writer, scores.attention, weights, weights, FLOAT32, (start, stop), writer.argument(count))
        sums = [f.variable(0, F32.vector(lanes)) for _ in range(0, v.length, lanes)]
        with f.loop(start, stop) as at:
            v.prefetch(scope, at + ROWS_AHEAD)
            weight = f.load(F32, weights.at(at, F32)).splat(lanes)
            for part, value in zip(sums, vectors(v, at), strict=True):
                part.value = f.fma(weight, value, part.value)
        columns = Columns(v.length, lambda column: region.epilogue((*index[:3], column)))
        for column, part in zip(range(0, v.length, lanes), sums, strict=True):
            mask = None if column + lanes <= v.length else first_lanes(f, f.value(v.length - column), lanes)
            columns.store(scope, f.value(column), part.value * factor, mask)
    return writer.launch(sizes.ceil_div(steps, per_task) * is_wanted)
