"""Proves that the rows of a batch do not affect each other, so that a server may join requests into one."""

from __future__ import annotations

from collections.abc import Sequence

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.optimize import indexing
from stoker.optimize.indexing import Space


def rows_are_independent(graph: Graph) -> bool:
    """Whether axis 0 of every input and output is one batch, and each output row depends on that input row alone.

    A value with rows has exactly one axis whose length is a multiple of the batch, and the batch is the slowest part
    of that axis. The proof follows that through every node, and gives up on what it does not know.
    """
    ends = graph.inputs + graph.outputs
    batch = sizes.as_symbol(ends[0].shape[0]) if graph.inputs and all(value.rank for value in ends) else None
    if batch is None or any(value.shape[0] != batch.size or _row_axes(value.shape, batch) != [0] for value in ends):
        return False
    is_told = any(_knows_batch(value, batch) for value in graph.outputs)
    return not is_told and all(_keeps_rows(node, batch) for node in graph.nodes)


def _row_axes(shape: Shape, batch: Symbol) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if batch in sizes.symbols_of([extent])]


def _row(value: Value, index: Sequence[Size], batch: Symbol) -> Size | None:
    """The row that the element at `index` belongs to."""
    axes = _row_axes(value.shape, batch)
    return index[axes[0]] // (value.shape[axes[0]] // batch.size) if axes else None


def _is_same_in_every_row(formula: Size, value: Value, index: Shape, batch: Symbol) -> bool:
    row, places = sizes.new_axis(batch.size), {}
    for axis in _row_axes(value.shape, batch):
        length = value.shape[axis] // batch.size
        places.update(dict.fromkeys(sizes.symbols_of([index[axis]]), row.size * length + sizes.new_axis(length).size))
    return sizes.symbols_of([sizes.substitute(formula, places)]).isdisjoint({row, batch})


def _keeps_rows(node: Node, batch: Symbol) -> bool:
    primitive = node.primitive
    if isinstance(primitive, p.RandomState):
        return False  # Joined requests would share a draw.
    if isinstance(primitive, p.Require | p.Index | p.Sizes):
        return True  # A tensor of sizes is judged where it is used.
    if primitive.bodies or len(node.outputs) != 1 or isinstance(primitive, p.HostCall):
        return batch not in node.symbols()
    result = node.output
    axes = _row_axes(result.shape, batch)
    if len(axes) > 1 or any(result.shape[axis] % batch.size != 0 for axis in axes):
        return False
    if any(batch in sizes.symbols_of([result.shape[axis] // batch.size]) for axis in axes):
        return False
    index = Space.over(result.shape).index
    if isinstance(primitive, p.Gather):
        return _gathers_within_rows(node, index, batch)
    if any(_knows_batch(value, batch) for value in node.inputs):
        return False
    if isinstance(primitive, p.View | p.Reshape):
        source = indexing.source_index(node, index)
        row_axes = _row_axes(node.inputs[0].shape, batch)
        others = [at for axis, at in enumerate(source) if axis not in row_axes]
        if not row_axes:
            return all(_is_same_in_every_row(at, result, index, batch) for at in others)
        return batch not in sizes.symbols_of(others) and _row(node.inputs[0], source, batch) == _row(
            result, index, batch
        )
    crossed = _crossed_axes(node)
    return all(
        not (own := _row_axes(value.shape, batch)) or (own == axes and own[0] not in across)
        for value, across in zip(node.inputs, crossed, strict=True)
    )


def _knows_batch(value: Value, batch: Symbol) -> bool:
    """Whether a tensor of sizes tells the rows apart, or their number."""
    if isinstance(value.primitive, p.Sizes):
        return batch in sizes.symbols_of(value.primitive.elements)
    index = Space.over(value.shape).index
    return isinstance(value.primitive, p.Index) and not _is_same_in_every_row(
        value.primitive.at(index), value, index, batch
    )


def _gathers_within_rows(node: Node, index: Shape, batch: Symbol) -> bool:
    table, *indices = node.inputs
    row_axes = _row_axes(table.shape, batch)
    for axis, value in enumerate(indices):
        if axis in row_axes:
            if not isinstance(value.primitive, p.Index):
                return False
            at = [value.primitive.at(indexing.broadcast_index(value, index))] * table.rank
            if _row(table, at, batch) != _row(node.output, index, batch):
                return False
        elif _knows_batch(value, batch):
            return False
    return not _knows_batch(table, batch)


def _crossed_axes(node: Node) -> list[Sequence[int]]:
    """For each operand, the axes along which its elements do not go to the same position of the result."""
    primitive, rank = node.primitive, node.output.rank
    everything = range(max(value.rank for value in node.inputs))
    match primitive:
        case p.Map() | p.Ensure():
            return [()] * len(node.inputs)
        case p.Reduce(_, axes) | p.Softmax(axes):
            return [axes]
        case p.Concat(axis):
            return [[axis]] * len(node.inputs)
        case p.Pad(before, after):
            return [[axis for axis in range(rank) if (before[axis], after[axis]) != (0, 0)], ()]
        case p.MatMul():
            return [[rank - 1], [rank - 2, rank - 1]]
        case p.Conv():
            return [range(1, rank), everything]
        case p.Attention() | p.NMS() | p.Sort() | p.PrefixScan():
            return [everything[2 if isinstance(primitive, p.Attention) else 1 :]] * len(node.inputs)
    return [everything] * len(node.inputs)
