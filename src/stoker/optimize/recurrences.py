"""Finds the Loops that are a `Recurrence`, whichever operator they came from, and makes each one region."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from stoker.ir import encoded, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT32, HALVES
from stoker.ir.graph import Node, Value
from stoker.ir.sizes import Shape, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.keys import fingerprint
from stoker.loops.nests import Nest, Store, store
from stoker.loops.recurrence import Phase, Recurrence
from stoker.loops.regions import StoredTensor
from stoker.loops.scalars import Load, Scalar, Substitution
from stoker.optimize import indexing, regions
from stoker.optimize.lowering import Lowering
from stoker.optimize.memory import Memory, laid_out
from stoker.optimize.widths import Widths

_ELEMENTWISE = (p.Map, p.Ensure, p.View, p.Reshape, p.Gather, p.Index, p.Sizes)
# These keep the kernel quick to compile.
_MAX_NODES, _MAX_PHASES, _MAX_GATES = 192, 4, 8


def recurrent_region(
    node: Node, memory: Memory, widths: Widths, hints: Mapping[Symbol, int], place: Callable[[Value], Placement]
) -> RecurrentRegion | None:
    """The Loop as one region, if it can be. Its stacked results then lie where `place` says."""
    loop = node.primitive
    assert isinstance(loop, p.Loop)
    body, count = loop.body, len(node.inputs)
    products = [inner for inner in body.nodes if isinstance(inner.primitive, p.MatMul)]
    is_counted = loop.enter == loop.again == 1 and not loop.symbols and 0 < count < len(body.outputs)
    is_small = 0 < len(products) <= _MAX_PHASES and len(body.nodes) <= _MAX_NODES
    if not (
        is_counted and is_small and all(x in products or isinstance(x.primitive, _ELEMENTWISE) for x in body.nodes)
    ):
        return None
    shapes = {_state_shape(product, widths) for product in products}
    if len(shapes) > 1 or (shape := shapes.pop()) is None or len({widths.rounded_to(each) for each in products}) > 1:
        return None
    if any(value.count != sizes.product(shape) for value in body.outputs) or any(x.count == 0 for x in node.outputs):
        return None
    cell = _Cell(node, loop, products, shape, memory)
    if not cell.keeps_columns_apart():
        return None
    placements = [*cell.states, *map(place, node.outputs[count:])]
    memory.placements.update(zip(node.outputs, placements, strict=True))
    return RecurrentRegion(node, cell.recurrence(placements[count:]), products, memory, widths, hints)


def _state_shape(product: Node, widths: Widths) -> Shape | None:
    """The groups, rows and columns that a MatMul takes, if it could be a phase."""
    x, weights = product.inputs
    shape = sizes.static(weights.shape) if weights.array is not None or encoded.is_decoded(weights) else None
    if shape is None or 0 in shape or widths.multiplied(product, x) not in (FLOAT32, *HALVES):
        return None
    *lead, width, columns = shape
    groups = sizes.product(lead)
    if columns % width or columns > _MAX_GATES * width or (groups != 1 and x.shape[:-2] != tuple(lead)):
        return None
    return groups, sizes.product(x.shape[:-1]) if groups == 1 else x.shape[-2], width


@dataclass
class _Cell:
    """A Loop's body as expressions at one step, group, row and column, that load the state and each MatMul's sums."""

    node: Node
    loop: p.Loop
    products: Sequence[Node]
    shape: Shape
    memory: Memory

    def __post_init__(self) -> None:
        body = self.loop.body
        self.step, self.axes = sizes.new_axis(self.node.outputs[-1].shape[0]), tuple(map(sizes.new_axis, self.shape))
        self.states = [laid_out(value, value.dtype) for value in self.node.outputs[: len(body.inputs)]]
        self.sums = [laid_out(product.output, FLOAT32) for product in self.products]
        own = dict(zip([*body.inputs, *(x.output for x in self.products)], [*self.states, *self.sums], strict=True))
        self._lowering = Lowering(lambda value: own.get(value) or self.memory.locate(value))
        self._at_step = Substitution({self.loop.iteration: self.step.size})
        self.operands = [self._element(product.inputs[0]) for product in self.products]
        self.results = list(map(self._element, body.outputs))

    def _index(self, shape: Shape) -> Shape:
        return indexing.reshaped_index([axis.size for axis in self.axes], self.shape, shape)

    def _element(self, value: Value) -> Scalar:
        return self._at_step.scalar(self._lowering.at(value, self._index(value.shape)))

    def _own_state(self, state: Placement) -> Scalar:
        made: Scalar = Load(scalars.memory_dtype(state.buffer), state.buffer, state.at(self._index(state.shape)), 1)
        return made

    def _own_sums(self, phase: int) -> list[Load]:
        buffer, (groups, rows, width) = self.sums[phase].buffer, self.shape
        group, row, column = (axis.size for axis in self.axes)
        count = buffer.shape[-1]
        assert isinstance(count, int) and isinstance(width, int)
        matrices = whole(Buffer(FLOAT32, (groups, rows, count)))
        return [Load(FLOAT32, buffer, matrices.at((group, row, at + column)), 1) for at in range(0, count, width)]

    def keeps_columns_apart(self) -> bool:
        allowed = {*map(self._own_state, self.states), *(x for at in range(len(self.sums)) for x in self._own_sums(at))}
        buffers = {placement.buffer for placement in (*self.states, *self.sums)}
        loads = (part for part in scalars.walk([*self.operands, *self.results]) if isinstance(part, Load))
        # The first operand is computed a step early, when the last step has none to follow it.
        return self.step not in self.operands[0].symbols and all(x in allowed for x in loads if x.buffer in buffers)

    def recurrence(self, stacked: Sequence[Placement]) -> Recurrence:
        def with_states(values: Sequence[Scalar]) -> tuple[list[Store], Scalar]:
            offsets = (state.at(self._index(state.shape)) for state in self.states)
            stores = [store(x.buffer, at, value) for x, at, value in zip(self.states, offsets, values, strict=False)]
            known = {self._own_state(x): item.value for x, item in zip(self.states, stores, strict=True)}
            return stores, Substitution({}, known).scalar(self.operands[0])

        start, first = with_states(list(map(self._element, self.node.inputs)))
        last, next_first = with_states(self.results)
        for at, value in zip(stacked, self.results[len(self.states) :], strict=True):
            last.append(store(at.buffer, at.at((self.step.size, *self._index(at.shape[1:]))), value))

        group, row, column = self.axes
        outline, phases = Recurrence(self.step, group, row, column, tuple(start), first, ()), []
        for number, handed in enumerate([*self.operands[1:], next_first]):
            own, later = self._own_sums(number), set(scalars.walk([*self.operands[number + 2 :], *self.results]))
            is_last = number == len(self.products) - 1
            stores = last if is_last else [Store(x.buffer, x.offset, x) for x in own if x in later]
            summed = Substitution({}, {load: outline.sums(gate) for gate, load in enumerate(own)})
            phases.append(Phase(len(own), tuple(item.substituted(summed) for item in stores), summed.scalar(handed)))
        return replace(outline, phases=tuple(phases))


class RecurrentRegion(regions._Region):
    """Its `result` is the first of the stacked values."""

    recurrence: Recurrence

    def __init__(
        self,
        node: Node,
        recurrence: Recurrence,
        products: Sequence[Node],
        memory: Memory,
        widths: Widths,
        hints: Mapping[Symbol, int],
    ) -> None:
        stacked = node.outputs[len(node.inputs)]
        super().__init__([*node.primitive.bodies[0].nodes, node], stacked, memory.placements[stacked], hints)
        self.anchor, self.recurrence, self.precision = node.primitive, recurrence, widths.rounded_to(products[0])
        self.operands = tuple(
            regions.operand(each.inputs[1], widths.multiplied(each, each.inputs[0]), None, memory) for each in products
        )
        self.accumulator_dtype = FLOAT32
        self.tensors = tuple(StoredTensor(tuple(value.names), memory.placements[value]) for value in node.outputs)

    def _own_stores(self) -> Sequence[Store]:
        recurrence, buffer = self.recurrence, self.result.buffer
        handed = [Store(buffer, 0, x) for x in (recurrence.first, *(phase.handed for phase in recurrence.phases))]
        return [*recurrence.start, *handed, *(item for phase in recurrence.phases for item in phase.stores)]

    @property
    def reads(self) -> frozenset[Buffer]:
        own = {item.buffer for phase in self.recurrence.phases for item in phase.stores}
        return super().reads - (own - {self.result.buffer})

    @property
    def nests(self) -> tuple[Nest, ...]:
        return ()

    @functools.cached_property
    def key(self) -> str:
        return fingerprint((self.recurrence, self._described_operands()), self._hints)
