"""Where each value of a graph lies, and the weights that hold its constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from stoker.ir import encoded, functions, sizes
from stoker.ir.dtypes import DType
from stoker.ir.graph import Value
from stoker.ir.sizes import Shape
from stoker.ir.storage import stored_dtype
from stoker.ir.trace import Trace, emit
from stoker.loops.buffers import Buffer, Placement, Storage, ordered_strides, whole
from stoker.optimize import indexing


def laid_out(value: Value, dtype: DType, order: Sequence[int] | None = None) -> Placement:
    """A new temporary for the value."""
    order = range(value.rank) if order is None else order
    buffer = Buffer(dtype, tuple(value.shape[axis] for axis in order), name=value.names[0] if value.names else "")
    return Placement(buffer, value.shape, ordered_strides(value.shape, order))


def row_major(value: Value, buffer: Buffer) -> Placement:
    """The value at the start of a buffer whose shape may be spelt differently."""
    return Placement(buffer, value.shape, ordered_strides(value.shape, range(value.rank)))


def strided(placement: Placement, index: Shape, shape: Shape, space: indexing.Space) -> Placement | None:
    """Where a tensor lies whose element at the space's index is the placement's at `index`, if strides can say it."""
    line = sizes.as_affine(placement.at(index), space.axes())
    if line is None:
        return None
    strides = iter(line[1])
    return Placement(placement.buffer, shape, tuple(next(strides) if at != 0 else 0 for at in space.index), line[0])


class Memory:
    """With `at_load`, this is the memory of a weight's recipe, which reads constants where the file has them."""

    def __init__(self, *, at_load: bool = False) -> None:
        self.placements: dict[Value, Placement] = {}
        self.at_load = at_load
        self._weights: dict[Hashable, Buffer] = {}

    def locate(self, value: Value) -> Placement | None:
        if value.array is not None and value not in self.placements:
            self.placements[value] = whole(self.weight(value, value.dtype))
        return self.placements.get(value)

    def locate_view(self, value: Value) -> Placement | None:
        """Where a value lies, also if it is a strided view of one that is in memory."""
        space = indexing.Space.over(value.shape)
        source, index = value, space.index
        while (placement := self.locate(source)) is None:
            if not self.at_load and encoded.is_decoded(source):
                return strided(whole(self.weight(source, source.dtype)), index, value.shape, space)
            if source.node is None or not indexing.is_view(source):
                return None
            index = indexing.source_index(source.node, index)
            source = source.node.inputs[0]
        return placement if source is value else strided(placement, index, value.shape, space)

    def keep_as_stored(self, table: Value) -> None:
        """A constant that is only looked up need be no wider in memory than in the file."""
        if table.array is not None and table not in self.placements:
            self.placements[table] = whole(self.weight(table, stored_dtype(table)))

    def weight(self, constant: Value, dtype: DType) -> Buffer:
        """A constant, or what is decoded from constants, row-major."""
        if self.at_load:
            return self._weights.setdefault(constant, in_file(constant))
        return self.packed(constant, lambda x: functions.cast(x, dtype))

    def packed(self, constant: Value, arrange: Callable[[Value], Value]) -> Buffer:
        decoding = encoded.derivation(constant)
        assert decoding is not None
        with Trace(fold=False) as trace:
            copies: dict[Value, Value] = {}
            for node in decoding.nodes:
                copies[node.output] = emit(node.primitive, *(copies.get(x, x) for x in node.inputs))
            content = arrange(copies.get(constant, constant))
            recipe = trace.finish((), [content])
        own = {constant, *decoding.captured()}
        others = [x.array.tobytes() for x in recipe.captured() if x not in own and x.array is not None]
        name = constant.names[0] if constant.names else ""
        weight = Buffer(content.dtype, content.shape, Storage.WEIGHT, name, recipe)
        assert weight.per_byte == 1 or content is constant, "no kernel writes packed elements"
        return self._weights.setdefault((constant, str(recipe), *others), weight)


def in_file(constant: Value) -> Buffer:
    return Buffer(stored_dtype(constant), constant.shape, Storage.CONSTANT, array=constant.array)
