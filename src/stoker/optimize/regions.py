"""The regions that scheduling makes: plain nests, anchors with an epilogue, and anchors that write for themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from stoker.ir import composites, encoded, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import HALVES, INT8, UINT8, DType, working_dtype
from stoker.ir.graph import Node, Origin, Pins, Value
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.ir.storage import SUB_BYTE, stored_dtype
from stoker.ir.trace import Trace, placeholder
from stoker.loops import scalars
from stoker.loops.attention import Scores, plain_attention
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.contraction import axes_over
from stoker.loops.keys import fingerprint
from stoker.loops.merging import merge_axes
from stoker.loops.nests import Nest, Store, parts_of, store
from stoker.loops.regions import Decoding, Operand, Region, StoredTensor
from stoker.loops.scalars import Accumulator, Gate, Load, Reduction, Scalar
from stoker.optimize import indexing
from stoker.optimize.fusion import epilogue_indices
from stoker.optimize.gates import GATES, column_axis, epilogue_shape, gates_in
from stoker.optimize.indexing import Space
from stoker.optimize.lowering import Lowering
from stoker.optimize.memory import Memory
from stoker.optimize.scores import lower_scores

_FEWEST_KEPT_HALVES = 1 << 16
"""Fewer weights stay in a core's own cache as float32."""


def nest_over(space: Space, order: Sequence[int], stores: Sequence[Store]) -> Nest:
    """The nest that does these stores everywhere in a space. Axes that no reduction depends on become its columns."""
    axes = space.axes(order)
    reductions = [part for part in scalars.walk(item.value for item in stores) if isinstance(part, Reduction)]
    rows = tuple(axis for axis in axes if not reductions or any(axis in part.symbols for part in reductions))
    return merge_axes(Nest(rows, tuple(axis for axis in axes if axis not in rows), tuple(stores)))


def _origin_of(nodes: Iterable[Node]) -> Origin:
    nodes = list(nodes)
    names = {name: None for node in nodes for name in node.origin.nodes}
    computing = [node for node in nodes if not isinstance(node.primitive, p.View | p.Reshape | p.Index | p.Sizes)]
    return Origin(tuple(names), (computing or nodes)[-1].origin.pins if nodes else Pins())


class _Operand(Operand):
    def __init__(self, value: Value, dtype: DType, placement: Placement | None, memory: Memory) -> None:
        self.shape, self.dtype, self.is_constant = value.shape, dtype, placement is None
        self.array = value.array
        self._value, self._placement, self._memory = value, placement, memory

    @property
    def placement(self) -> Placement:
        return self._placement or whole(self._memory.weight(self._value, self.dtype))

    def packed(self, arrange: Callable[[Value], Value]) -> Buffer:
        return self._memory.packed(self._value, arrange)


def operand(
    value: Value, dtype: DType, placement: Placement | None, memory: Memory, *, stays_encoded: bool = False
) -> Operand:
    """An operand in memory, or with no placement a constant."""
    made = _Operand(value, dtype, placement, memory)
    made.decoding = _decoding(value, memory) if stays_encoded else None
    return made


def _decoding(value: Value, memory: Memory) -> Decoding | None:
    """None for 8-bit floats, whose table is too long to look up in registers."""
    graph = encoded.derivation(value)
    assert graph is not None
    codes = {node.inputs[0].dtype for node in graph.nodes if encoded.starts_decoding(node.primitive, node.inputs)}
    is_half = value.array is not None and value.array.size >= _FEWEST_KEPT_HALVES and stored_dtype(value) in HALVES
    if codes.isdisjoint({INT8, UINT8, *SUB_BYTE}) and not is_half:
        return None
    stand_ins = {x: whole(Buffer(stored_dtype(x), x.shape)) for x in ([value] if is_half else graph.captured())}
    axes, index = axes_over(value.shape)
    constants = {at.buffer: _Operand(x, at.buffer.dtype, None, memory) for x, at in stand_ins.items()}
    return Decoding(axes, Lowering(stand_ins.get).at(value, index), constants)


class _Region(Region):
    def __init__(self, nodes: Iterable[Node], value: Value, placement: Placement, hints: Mapping[Symbol, int]) -> None:
        self.origin = _origin_of(nodes)
        self.name = " + ".join(self.origin.nodes) or f"copy of {value.names[0] if value.names else value.type}"
        self.anchor, self.operands, self.precision = None, (), placement.buffer.dtype
        self.shape, self.accumulator_dtype = value.shape, working_dtype(value.dtype)
        self.tensors = (StoredTensor(tuple(value.names), placement),)
        self._placement, self._hints = placement, hints

    @property
    def result(self) -> Placement:
        return self._placement

    def epilogue(self, index: Sequence[Size]) -> tuple[Store, ...]:
        return ()

    @property
    def reads(self) -> frozenset[Buffer]:
        loaded = (part.buffer for part in parts_of(self._own_stores()) if isinstance(part, Load))
        return frozenset([*loaded, *(x.placement.buffer for x in self.operands if not x.is_constant)])

    def _own_stores(self) -> Sequence[Store]:
        return ()

    def _described_operands(self) -> list[object]:
        described = [(x.dtype, x.shape) if x.is_constant else (x.dtype, x.placement) for x in self.operands]
        return [*described, *((x.decoding.axes, x.decoding.value) for x in self.operands if x.decoding)]


class NestRegion(_Region):
    def __init__(
        self,
        nests: Sequence[Nest],
        nodes: Iterable[Node],
        value: Value,
        placement: Placement,
        hints: Mapping[Symbol, int],
    ) -> None:
        super().__init__(nodes, value, placement, hints)
        self._nests = tuple(nests)

    def _own_stores(self) -> Sequence[Store]:
        return [item for nest in self._nests for item in nest.stores]

    @property
    def nests(self) -> tuple[Nest, ...]:
        return self._nests

    @functools.cached_property
    def key(self) -> str:
        return fingerprint((self._nests, self.are_apart), self._hints)


class SideBySide(NestRegion):
    """Regions of which none touches what another writes."""

    are_apart = True

    def __init__(self, parts: Sequence[NestRegion]) -> None:
        last = parts[-1]
        self.origin = Origin(tuple({name: None for part in parts for name in part.origin.nodes}), last.origin.pins)
        self.name = " + ".join(self.origin.nodes) or last.name
        self.anchor, self.operands, self.precision = None, (), last.precision
        self.shape, self.accumulator_dtype = last.shape, last.accumulator_dtype
        self.tensors = tuple(tensor for part in parts for tensor in part.tensors)
        self._placement, self._hints = last.result, last._hints
        self._nests = tuple(nest for part in parts for nest in part.nests)


class RowRegion(_Region):
    """A Sort, NMS or PrefixScan."""

    def __init__(
        self, node: Node, operands: Sequence[Operand], placement: Placement, hints: Mapping[Symbol, int]
    ) -> None:
        super().__init__([node], node.output, placement, hints)
        self.anchor, self.operands, self.precision = node.primitive, tuple(operands), operands[0].dtype

    @functools.cached_property
    def nests(self) -> tuple[Nest, ...]:
        if not isinstance(self.anchor, p.PrefixScan):
            return ()
        source, target, space = self.operands[0].placement, self.result, Space.over(self.shape)
        row, column = space.index
        has_previous = sizes.less(0, column)
        previous = scalars.load(target.buffer, target.at((row, column - 1)), has_previous)
        start = scalars.literal(identity_of(self.anchor.op, previous.dtype), previous.dtype)
        carried = scalars.choose(has_previous, previous, start)
        total = scalars.apply(self.anchor.op, carried, scalars.load(source.buffer, source.at(space.index)))
        return (Nest(space.axes([0]), space.axes([1]), (store(target.buffer, target.at(space.index), total),), True),)

    @functools.cached_property
    def key(self) -> str:
        return fingerprint((self.anchor, self._described_operands(), self.result), self._hints)


class AnchoredRegion(_Region):
    """A MatMul or Conv, and the nodes of its epilogue."""

    def __init__(
        self,
        chain: Sequence[Node],
        operands: Sequence[Operand],
        placement: Placement,
        memory: Memory,
        hints: Mapping[Symbol, int],
        before: Sequence[Node] = (),
    ) -> None:
        anchor = chain[0]
        self._chain, self._memory, self._placement = chain, memory, placement
        self._space, dtype = Space.over(epilogue_shape(chain)), working_dtype(anchor.output.dtype)
        sums = [Gate(dtype, index, number) for number, index in enumerate(self._sum_indices())]
        self.gates = len(sums)
        self._stores, nodes = self._lower(sums if self.gates > 1 else [Accumulator(dtype, self._space.index)])
        super().__init__([*before, anchor, *nodes], chain[-1].output, placement, hints)
        self.anchor, self.operands = anchor.primitive, tuple(operands)
        self.shape, self.accumulator_dtype = anchor.output.shape, dtype

    def _own_stores(self) -> Sequence[Store]:
        return self._stores

    @property
    def epilogue_shape(self) -> Shape:
        return epilogue_shape(self._chain)

    def _sum_indices(self) -> list[Shape]:
        """Where the sums that the epilogue takes at once lie in the anchor's result."""
        index, axis = self._space.index, column_axis(self._chain[0])
        if axis is None or not gates_in(self._chain):
            return [index]
        width = self.epilogue_shape[axis]
        return [shaping.with_extent(index, axis, index[axis] + number * width) for number in range(GATES)]

    def _lower(self, sums: Sequence[Scalar]) -> tuple[tuple[Store, ...], Iterable[Node]]:
        (anchor, *rest), gates = self._chain, gates_in(self._chain)
        indices = epilogue_indices(self._chain, self._space.index)
        lowering = Lowering(self._memory.locate, given={anchor.output: sums[0]})
        if gates:
            shared, rest = rest[: rest.index(gates[0])], rest[rest.index(gates[-1]) + 1 :]
            for gate, index, total in zip(gates, self._sum_indices(), sums, strict=True):
                lowering.given[anchor.output], own = total, epilogue_indices([anchor, *shared], index)
                for node in shared:
                    lowering.given[node.output] = lowering.compute(node, own[node.output])
                lowering.given[gate.output] = lowering.compute(gate, indices[gate.output])
        for node in rest:
            lowering.given[node.output] = lowering.compute(node, indices[node.output])
        last = self._chain[-1].output
        return (store(self._placement.buffer, self._placement.at(indices[last]), lowering.given[last]),), lowering.nodes

    def epilogue(self, index: Sequence[Size]) -> tuple[Store, ...]:
        values = {axis: at for own, at in zip(self._space.index, index, strict=True) if (axis := sizes.as_symbol(own))}
        substitution = scalars.Substitution(values)
        return tuple(item.substituted(substitution) for item in self._stores)

    @functools.cached_property
    def nests(self) -> tuple[Nest, ...]:
        anchor, space = self._chain[0], self._space
        placements = [x.placement for x in self.operands]
        with Trace(fold=False) as trace:
            inputs = [placeholder(value.dtype, value.shape) for value in anchor.inputs]
            definition = trace.finish(inputs, [composites.define(anchor.primitive, inputs)])
        (result,) = definition.outputs
        located = dict(zip(inputs, placements, strict=True))
        lowering = Lowering(lambda value: located.get(value) or self._memory.locate(value))
        stores, _ = self._lower([lowering.at(result, index) for index in self._sum_indices()])
        return (nest_over(space, indexing.natural_order(self.anchor, result.rank), stores),)

    @functools.cached_property
    def key(self) -> str:
        return fingerprint((self._space.index, self.anchor, self._described_operands(), self._stores), self._hints)


class AttentionRegion(AnchoredRegion):
    """An Attention, with the nodes that are computed in its scores and those of its epilogue."""

    scores: Scores

    def __init__(
        self,
        chain: Sequence[Node],
        operands: Sequence[Operand],
        placement: Placement,
        memory: Memory,
        hints: Mapping[Symbol, int],
    ) -> None:
        self.scores, nodes = lower_scores(chain[0], memory.locate)
        super().__init__(chain, operands, placement, memory, hints, nodes)

    @property
    def reads(self) -> frozenset[Buffer]:
        return super().reads.union(x.buffer for x in scalars.walk([self.scores.element]) if isinstance(x, Load))

    @functools.cached_property
    def nests(self) -> tuple[Nest, ...]:
        q, k, v = (x.placement for x in self.operands)
        before, result = plain_attention(self.scores, q, k, v, self._space.index)
        return (*before, nest_over(self._space, range(4), self._lower([result])[0]))

    @functools.cached_property
    def key(self) -> str:
        return fingerprint((self._space.index, self.scores, self._described_operands(), self._stores), self._hints)
