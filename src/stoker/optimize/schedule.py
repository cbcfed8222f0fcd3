"""Scheduling: walks a fused graph, gives each stored value its memory, and lists the steps that compute them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stoker.ir import composites, encoded, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT16, FLOAT32, DType
from stoker.ir.graph import Graph, Model, Node, Value
from stoker.ir.sizes import Size, Symbol
from stoker.ir.trace import retrace
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, Storage, whole
from stoker.loops.hints import size_hint
from stoker.loops.nests import Nest, store
from stoker.loops.regions import Operand, Region, StoredTensor
from stoker.loops.steps import (
    Append,
    Barrier,
    Branch,
    Call,
    Check,
    Define,
    Grow,
    Move,
    Program,
    Read,
    Repeat,
    Reuse,
    Step,
)
from stoker.optimize import indexing, layout, regions
from stoker.optimize.exposure import tensors_in
from stoker.optimize.flow import users_of
from stoker.optimize.followers import OpenNest
from stoker.optimize.fusion import fuse, written_order
from stoker.optimize.in_place import extends_input, find_overwrites, prefix_condition, updated_in_branches
from stoker.optimize.indexing import Space
from stoker.optimize.lowering import Lowering
from stoker.optimize.memory import Memory, laid_out, row_major, strided
from stoker.optimize.recurrences import recurrent_region
from stoker.optimize.regions import AnchoredRegion, AttentionRegion, NestRegion, RowRegion, nest_over
from stoker.optimize.rematerialization import rematerialized
from stoker.optimize.widths import Widths
from stoker.runtime.abi import DLA_RUN

_FEW_QUERIES = 16
"""They make one tile."""


def expand_composites(graph: Graph) -> Graph:
    """Spell out the composites that no target has a kernel for. `schedule` takes only such graphs."""

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        return [composites.define(node.primitive, inputs)] if isinstance(node.primitive, p.Softmax) else None

    return retrace(graph, visit) if any(isinstance(node.primitive, p.Softmax) for node in graph.walk()) else graph


def schedule(model: Model, hints: Mapping[Symbol, int], widths: Widths, *, rematerializes: bool = False) -> Program:
    graph, memory = model.graph, Memory()
    inputs, outputs = (
        tuple(Buffer(value.dtype, value.shape, storage, name) for value, name in zip(values, names, strict=True))
        for values, names, storage in (
            (graph.inputs, model.input_names, Storage.INPUT),
            (graph.outputs, model.output_names, Storage.OUTPUT),
        )
    )
    memory.placements.update(zip(graph.inputs, map(whole, inputs), strict=True))
    first = _advance_random_state(graph, memory, hints)
    steps = _Scheduler(graph, memory, hints, widths, rematerializes).run([whole(buffer) for buffer in outputs])
    return Program(inputs, outputs, (*first, *steps), hints)


def _advance_random_state(graph: Graph, memory: Memory, hints: Mapping[Symbol, int]) -> list[Step]:
    """Takes this run's copy of the state, and counts the run. Kernels do it, so that a replayed CUDA graph does too."""
    nodes = [node for node in graph.walk() if isinstance(node.primitive, p.RandomState)]
    if not nodes:
        return []
    value = nodes[0].output
    state, copy = Buffer(value.dtype, value.shape, Storage.RANDOM_STATE), laid_out(value, value.dtype)
    memory.placements.update((node.output, copy) for node in nodes)
    space = Space.over(value.shape)
    taking = store(copy.buffer, space.index[0], scalars.load(state, space.index[0]))
    counting = store(state, 1, scalars.apply("add", scalars.load(copy.buffer, 1), scalars.literal(1, value.dtype)))
    nests = [nest_over(space, [0], [taking]), nest_over(Space.over(()), [], [counting])]
    return [NestRegion(nests, nodes[:1], value, copy, hints)]


def recipe_nests(weight: Buffer) -> list[Nest]:
    """The nests that fill a weight from the constants in the engine file."""
    assert weight.recipe is not None
    steps = _Scheduler(weight.recipe, Memory(at_load=True), {}, Widths()).run([whole(weight)])
    return [nest for step in steps if isinstance(step, Region) for nest in step.nests]


class _Scheduler:
    """Schedules one graph. Those of its bodies get schedulers of their own, over the same memory."""

    def __init__(
        self, graph: Graph, memory: Memory, hints: Mapping[Symbol, int], widths: Widths, rematerializes: bool = False
    ) -> None:
        self.rematerializes = rematerializes
        self.graph, self.memory, self.hints, self.widths = graph, memory, hints, widths
        self.fusion = fuse(graph, hints)
        self.users = users_of(graph)
        for node in graph.nodes:
            if isinstance(node.primitive, p.Gather) and len(self.users[node.inputs[0]]) == 1:
                memory.keep_as_stored(node.inputs[0])
        self.steps: list[Step] = []
        self.open_nest: tuple[Step, OpenNest] | None = None
        self.reserved: dict[Value, Placement] = {}
        self.copies: dict[tuple[Value, DType, tuple[int, ...]], Placement] = {}
        self.parts: dict[Node, dict[Value, Placement]] = {}
        late = frozenset().union(*(node.primitive.defines for node in graph.nodes))
        self.wholes = {
            part: node
            for node in reversed(graph.nodes)
            if node.outputs and node.outputs[0] in self.fusion.joined and late.isdisjoint(node.symbols())
            for part in node.inputs
        }
        self.reshaped = {x: node.output for x, node in self.fusion.reshaped.items() if late.isdisjoint(node.symbols())}
        self.filled: set[Value] = set()
        """The Reshapes whose operand was written in their place."""
        self.overwrites = find_overwrites(
            graph, self.fusion.stored, {*self.wholes, *self.fusion.joined, *self.reshaped.values()}
        )
        self.growing: set[Node | None] = set()
        """The concatenations that extend a Loop's carried value where it lies."""

    def run(self, results: Sequence[Placement | None], last: Sequence[Step] = ()) -> tuple[Step, ...]:
        """The steps that leave each output at its placement. Where `last` is given, they are written only after it."""
        wanted = [(value, at) for value, at in zip(self.graph.outputs, results, strict=True) if at is not None]
        if not last:
            self.reserved = dict(reversed(wanted))
        for node in self.graph.nodes:
            self._schedule(node)
        self.steps += last
        for value, placement in wanted:
            if self.memory.placements.get(value) is not placement:
                self._copy(value, placement)
        return tuple(self.steps)

    def _schedule(self, node: Node) -> None:
        match node.primitive:
            case p.Require(condition, message, values):
                self.steps.append(Check(condition, message, values, node.origin))
            case p.ReadSizes(symbols):
                self.steps.append(Read(self._dense(node.inputs[0]).buffer, symbols))
            case p.HostCall(name, attributes):
                # The runtime reads a DLA subgraph's ONNX from the engine's file.
                inputs = tuple(self._own_buffer(value) for value in node.inputs[name == DLA_RUN :])
                self.steps.append(Call(name, attributes, inputs, self._new_buffers(node.outputs), node.origin))
            case p.RandomState():
                pass
            case p.If():
                self._branch(node, node.primitive)
            case p.Loop():
                self._loop(node, node.primitive)
            case _ if node.output in self.fusion.stored:
                self._store(node)

    # Placing values

    def _place(self, value: Value, order: Sequence[int], dtype: DType | None = None) -> Placement:
        """Memory for a value: that of the graph's result, of a concatenation or Scatter that takes it, or a new one."""
        if value not in self.reserved:
            dtype = dtype or self.widths.stored(value)
            order = self.fusion.orders.get(value, order)
            part = self._part_of_whole(value, dtype, order) if value in self.wholes else None
            if value in self.reshaped:
                part = self._within_reshaped(value, order)
            if value in self.overwrites:
                last = self.overwrites[value].last
                taken = self._place(last, order, self._type_of(last))
                part = taken if taken.buffer.dtype == dtype else None
            self.reserved[value] = part or laid_out(value, dtype, order)
        return self.reserved[value]

    def _within_reshaped(self, value: Value, order: Sequence[int]) -> Placement | None:
        space, reshaped = Space.over(value.shape), self.reshaped[value]
        index = indexing.reshaped_index(space.index, value.shape, reshaped.shape)
        outer = self._place(reshaped, indexing.order_following(index, space.axes(order)))
        if placement := strided(outer, index, value.shape, space):
            self.filled.add(reshaped)
        return placement

    def _type_of(self, scattered: Value) -> DType:
        """A Scatter that adds up does so in memory, and must not round there."""
        assert isinstance(scattered.primitive, p.Scatter)
        return self.widths.stored(scattered) if scattered.primitive.op == "set" else scattered.dtype

    def _part_of_whole(self, value: Value, dtype: DType, order: Sequence[int]) -> Placement | None:
        node = self.wholes[value]
        if node in self.growing:
            return None
        placement = self._place(node.output, order)
        if node not in self.parts:
            self.parts[node] = dict(reversed(list(zip(node.inputs, _parts(node, placement), strict=True))))
        # What only an output takes would gain nothing by being narrower on its way there.
        is_final = placement.buffer.storage is Storage.OUTPUT and len(self.users[value]) == 1
        return self.parts[node][value] if placement.buffer.dtype == dtype or is_final else None

    def _new_buffers(self, values: Sequence[Value]) -> tuple[Buffer, ...]:
        placements = [laid_out(value, value.dtype) for value in values]
        self.memory.placements.update(zip(values, placements, strict=True))
        return tuple(placement.buffer for placement in placements)

    def _copied(self, value: Value, dtype: DType, order: Sequence[int]) -> Placement:
        key = value, dtype, tuple(order)
        if key not in self.copies:
            self.copies[key] = laid_out(value, dtype, order)
            self._copy(value, self.copies[key])
        return self.copies[key]

    def _dense(self, value: Value) -> Placement:
        placement = self.memory.locate_view(value)
        is_plain = placement is not None and (placement.buffer.dtype, placement.buffer.per_byte) == (value.dtype, 1)
        if placement is not None and is_plain and layout.is_dense(placement):
            return placement
        return self._copied(value, value.dtype, range(value.rank))

    def _own_buffer(self, value: Value) -> Buffer:
        """A buffer with the value's very shape."""
        buffer = self._dense(value).buffer
        return buffer if buffer.shape == value.shape else self._copied(value, value.dtype, range(value.rank)).buffer

    def _operand(self, anchor: Node, number: int) -> Operand:
        value, primitive = anchor.inputs[number], anchor.primitive
        dtype = self.widths.multiplied(anchor, value)
        if value.array is not None or (encoded.is_decoded(value) and not self.memory.at_load):
            stays_encoded = isinstance(primitive, p.MatMul) and number == 1
            return regions.operand(value, dtype, None, self.memory, stays_encoded=stays_encoded)
        placement = self.memory.locate_view(value)
        fits = placement is not None and (
            (layout.suits(primitive, number, placement) and placement.buffer.dtype == dtype)
            or layout.is_stem_input(primitive, number, placement)
            or (layout.suits(primitive, number, placement) and self._is_read_once(anchor, number, placement, dtype))
        )
        if not fits:
            placement = self._copied(value, dtype, indexing.natural_order(primitive, value.rank))
        return regions.operand(value, dtype, placement, self.memory)

    def _is_read_once(self, anchor: Node, number: int, placement: Placement, dtype: DType) -> bool:
        """Whether these are keys or values for so few queries that rounding them is better done as they are read."""
        is_cache = isinstance(anchor.primitive, p.Attention) and number > 0 and placement.buffer.dtype == FLOAT32
        return is_cache and dtype == FLOAT16 and size_hint(anchor.output.shape[2], self.hints) <= _FEW_QUERIES

    # Regions

    def _store(self, node: Node) -> None:
        value, primitive = node.output, node.primitive
        region: Region | None = None
        if value.count == 0:
            self.memory.placements[value] = self.reserved.get(value) or laid_out(value, value.dtype)
            return
        if value in self.fusion.epilogues:
            region = self._anchored(self.fusion.epilogues[value])
        elif isinstance(primitive, p.Sort | p.NMS | p.PrefixScan):
            operands = [regions.operand(x, x.dtype, self._dense(x), self.memory) for x in node.inputs]
            wanted = self.reserved.get(value)
            if wanted is None or not layout.is_dense(wanted):
                self.reserved[value] = laid_out(value, value.dtype)
            region = RowRegion(node, operands, self.reserved[value], self.hints)
        elif isinstance(primitive, p.Scatter):
            region = self._scatter(node, primitive)
        elif value in self.fusion.joined:
            region = self._join(node)
        elif value not in self.filled:
            self._nest(node)
        self.memory.placements[value] = self.reserved[value]
        if region is not None:
            region.tensors = tensors_in(value, self.memory, self.users)
            self.steps.append(region)

    def _anchored(self, chain: Sequence[Node]) -> Region:
        anchor, value = chain[0], chain[-1].output
        operands = [self._operand(anchor, number) for number in range(len(anchor.inputs[:3]))]
        placement = self._place(value, written_order(chain))
        kind = AttentionRegion if isinstance(anchor.primitive, p.Attention) else AnchoredRegion
        region = kind(chain, operands, placement, self.memory, self.hints)
        region.precision = self.widths.rounded_to(anchor)
        return region

    def _nest(self, node: Node) -> None:
        value, space = node.output, Space.over(node.output.shape)
        lowering = Lowering(self.memory.locate, space.axes())
        element = lowering.compute(node, space.index)
        dtype = value.dtype if value in self.fusion.means else None
        placement = self._place(value, layout.order_of_reads(element, space, self.hints), dtype)
        if not self._follows(value, placement):
            stores = (store(placement.buffer, placement.at(space.index), element),)
            order, tensors = layout.order_of(placement, self.hints), (StoredTensor(tuple(value.names), placement),)
            self._open(OpenNest(value, space, order, stores, tuple(lowering.nodes), tensors))

    def _open(self, nest: OpenNest) -> None:
        self.steps.append(nest.region(self.hints))
        self.open_nest = self.steps[-1], nest

    def _follows(self, value: Value, placement: Placement) -> bool:
        """Make the value a further store of the last step, if that can take it."""
        if self.open_nest is None or self.open_nest[0] is not self.steps[-1]:
            return False
        longer = self.open_nest[1].followed_by(value, placement, self.memory)
        if longer is not None:
            self.steps.pop()
            shorter = longer
            if self.rematerializes and longer.value not in self.wholes:
                shorter = rematerialized(longer, self.memory, self.fusion, self.users, self.overwrites, self.hints)
            self._open(shorter)
            self.open_nest = self.open_nest if shorter is longer else None
        return longer is not None

    def _filling(self, value: Value, placement: Placement, lowering: Lowering) -> list[Nest]:
        space = Space.over(value.shape)
        stores = [store(placement.buffer, placement.at(space.index), lowering.at(value, space.index))]
        return [nest_over(space, layout.order_of(placement, self.hints), stores)] if value.count != 0 else []

    def _copy(self, value: Value, placement: Placement) -> None:
        lowering = Lowering(self.memory.locate)
        if not self._follows(value, placement) and (nests := self._filling(value, placement, lowering)):
            self.steps.append(NestRegion(nests, lowering.nodes, value, placement, self.hints))

    def _order_like(self, value: Value) -> tuple[int, ...]:
        space = Space.over(value.shape)
        return layout.order_of_reads(Lowering(self.memory.locate).at(value, space.index), space, self.hints)

    def _start_with(self, x: Value, placement: Placement, condition: Size = 1) -> bool:
        """If an input is to be copied to the start of an output, does it in a layer that a run in place can skip."""
        source, target = self.memory.placements.get(x), placement.buffer
        if source is None or (source.buffer.storage, target.storage) != (Storage.INPUT, Storage.OUTPUT) or x.count == 0:
            return False
        copy = NestRegion(self._filling(x, placement, Lowering(self.memory.locate)), [], x, placement, self.hints)
        self.steps += [Reuse(source.buffer, target, condition), copy, Barrier()]
        return True

    def _join(self, node: Node) -> Region | None:
        first = node.inputs[0]
        placement = self._place(node.output, self._order_like(first))
        parts = list(zip(node.inputs, _parts(node, placement), strict=True))
        if node in self.growing:
            self.steps.append(Grow(self.memory.placements[first].buffer, placement.buffer))
            del parts[0]
        elif extends_input(node, self.graph) and self._start_with(*parts[0], prefix_condition(node)):
            del parts[0]
        lowering = Lowering(self.memory.locate)
        nests = [
            nest
            for part, place in parts
            if self.memory.placements.get(part) != place
            for nest in self._filling(part, place, lowering)
        ]
        if not nests:
            return None
        region = NestRegion(nests, [*lowering.nodes, node], node.output, placement, self.hints)
        region.are_apart = len(nests) > 1 and placement.buffer not in region.reads
        return region

    def _reads(self, value: Value, buffer: Buffer) -> bool:
        element = Lowering(self.memory.locate).at(value, Space.over(value.shape).index)
        return any(isinstance(part, scalars.Load) and part.buffer is buffer for part in scalars.walk([element]))

    def _overwrite(self, node: Node) -> tuple[Placement, bool, dict[Value, Placement]]:
        """For a Scatter that may overwrite its data: the result's place, whether the data is there, and copies of the
        operands that would read it while it changes.
        """
        value, x, dtype = node.output, node.inputs[0], self._type_of(node.output)
        old = self.memory.placements[x]
        last = self.overwrites[x].last
        is_free = last not in self.reserved and last not in self.wholes and old.buffer.storage is Storage.TEMPORARY
        if is_free and old.buffer.dtype == dtype:
            self.reserved[value] = old
        placement = self._place(value, self._order_like(x), dtype)
        readers = (operand for operand in node.inputs[1:] if self._reads(operand, old.buffer))
        copies = {operand: self._copied(operand, operand.dtype, range(operand.rank)) for operand in readers}
        self.steps.append(Barrier())
        return placement, placement == old or (layout.is_dense(placement) and self._start_with(x, placement)), copies

    def _scatter(self, node: Node, scatter: p.Scatter) -> Region | None:
        x, updates, *indices = node.inputs
        if x in self.overwrites and self.overwrites[x].scatter is node:
            placement, is_filled, copies = self._overwrite(node)
        else:
            placement = self._place(node.output, self._order_like(x), self._type_of(node.output))
            is_filled, copies = False, {}
        lowering = Lowering(lambda value: copies.get(value) or self.memory.locate(value))
        nests = [] if is_filled else self._filling(x, placement, lowering)
        shape = indexing.updates_shape(node)
        if sizes.product(shape) != 0:
            space = Space.over(shape)
            target, is_possible = lowering.look_up(node, indices, space.index, 1)
            offset, element = placement.at(target), lowering.at(updates, space.index)
            if scatter.op != "set":
                element = scalars.apply(scatter.op, scalars.load(placement.buffer, offset, is_possible), element)
            # Updates that differ along an axis that goes straight through cannot collide.
            rows = tuple(axis for axis in space.axes() if scatter.distinct or axis.size in target)
            columns = tuple(axis for axis in space.axes() if axis not in rows)
            nests.append(Nest(rows, columns, (store(placement.buffer, offset, element, is_possible),), bool(columns)))
        return NestRegion(nests, [*lowering.nodes, node], node.output, placement, self.hints) if nests else None

    # Control flow

    def _nested(self, graph: Graph) -> _Scheduler:
        return _Scheduler(graph, self.memory, self.hints, self.widths)

    def _branch(self, node: Node, branch: p.If) -> None:
        buffers, updated = self._new_buffers(node.outputs), updated_in_branches(node, self.graph, self.users)
        inner = [self._nested(Graph((*updated.values(),), body.nodes, body.outputs)) for body in branch.bodies]
        kept: dict[int, Placement] = {}
        for at, x in updated.items():
            output = node.outputs[at]
            is_free = all(each.graph.outputs[at] is x or x in each.overwrites for each in inner)
            if is_free and output in self.reserved and self._start_with(x, self.reserved[output]):
                kept[at] = self.memory.placements[x] = self.memory.placements[output] = self.reserved[output]

        def steps_of(nested: _Scheduler) -> tuple[Step, ...]:
            outputs = nested.graph.outputs
            results = [kept.get(at) or row_major(x, buffers[at]) for at, x in enumerate(outputs)]
            return nested.run(results, _sizing(branch.symbols, node.outputs, outputs))

        self.steps.append(Branch(branch.condition, *map(steps_of, inner)))

    def can_grow(self, before: Value, after: Value, changing: Sequence[Symbol]) -> bool:
        node = after.node
        if node is None or not extends_input(node, self.graph) or node.inputs[0] is not before:
            return False
        varies = not sizes.symbols_of(before.shape).isdisjoint(changing)
        return varies and prefix_condition(node) == 1 and before not in self.overwrites

    def _place_stacked(self, value: Value) -> Placement:
        return self._place(value, range(value.rank))

    def _loop(self, node: Node, loop: p.Loop) -> None:
        if region := recurrent_region(node, self.memory, self.widths, self.hints, self._place_stacked):
            self.steps.append(region)
            return
        body, count = loop.body, len(node.inputs)
        buffers = self._new_buffers(node.outputs)
        self.memory.placements.update(zip(body.inputs, map(whole, buffers), strict=False))
        self.steps += _sizing(loop.symbols, body.inputs, node.inputs)
        for value, buffer in zip(node.inputs, buffers, strict=False):
            self._copy(value, row_major(value, buffer))
        # Results go to buffers of their own first, since the body may read a carried value to its very end.
        inner = self._nested(body)
        results: list[Placement | None] = [laid_out(value, value.dtype) for value in body.outputs]
        staying = set()
        for number, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False)):
            if after is before or (before in inner.overwrites and inner.overwrites[before].last is after):
                results[number] = None if after is before else whole(buffers[number])
                staying.add(number)
            elif body.outputs.index(after) == number and inner.can_grow(before, after, loop.symbols):
                inner.growing.add(after.node)
                staying.add(number)
        steps = list(inner.run(results))
        moves = [
            (at.buffer, buffer) if at and number not in staying else None
            for number, (at, buffer) in enumerate(zip(results, buffers, strict=True))
        ]
        steps += [Append(*move, loop.iteration, node.origin) for move in moves[count:] if move]
        again = loop.again
        if not sizes.symbols_of([again]).isdisjoint(loop.symbols):
            kept = Symbol("again", 0, 1)
            steps.append(Define((kept,), (again,)))
            again = kept.size
        steps += _sizing(loop.symbols, body.inputs, body.outputs[:count])
        steps += [Move(*move) for move in moves[:count] if move]
        self.steps.append(Repeat(loop.iteration, loop.limit, loop.enter, again, tuple(steps), node.origin))


def _parts(concat: Node, placement: Placement) -> list[Placement]:
    """Where each operand of a concatenation lies inside it."""
    assert isinstance(concat.primitive, p.Concat)
    axis, found = concat.primitive.axis, []
    for part, start in zip(concat.inputs, sizes.running_totals(x.shape[axis] for x in concat.inputs), strict=False):
        strides = tuple(0 if n == 1 else stride for n, stride in zip(part.shape, placement.strides, strict=True))
        offset = placement.offset + start * placement.strides[axis]
        found.append(Placement(placement.buffer, part.shape, strides, offset))
    return found


def _sizing(symbols: Sequence[Symbol], declared: Sequence[Value], actual: Sequence[Value]) -> list[Step]:
    """The step that gives the symbols in the declared shapes the actual extents."""
    extents = {
        sizes.as_symbol(size): extent
        for wanted, given in zip(declared, actual, strict=True)
        for size, extent in zip(wanted.shape, given.shape, strict=True)
    }
    return [Define(tuple(symbols), tuple(extents[symbol] for symbol in symbols))] if symbols else []
