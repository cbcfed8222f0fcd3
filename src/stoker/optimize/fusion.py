"""Fusion: decides which values of a graph are stored. Every other value is computed inside the kernels that use it.

Each anchor first takes the longest epilogue that it can. Then one pass from the outputs to the inputs follows the
index at which every kernel reads every value, and stores a value rather than compute its elements many times.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stoker.ir import encoded, sizes
from stoker.ir import primitives as p
from stoker.ir.graph import Graph, Node, Pins, Value
from stoker.ir.operations import OPERATIONS
from stoker.ir.sizes import Shape, Symbol
from stoker.loops.hints import count_hint, size_hint
from stoker.optimize import indexing
from stoker.optimize.gates import GATES, epilogue_shape, gate_number, gates_in, keeps_columns
from stoker.optimize.in_place import extends_input, worth_storing
from stoker.optimize.indexing import ReductionAxes, Space
from stoker.optimize.scores import stored_for_scores
from stoker.optimize.statistics import across_memory, is_cast, is_reduced, scatters_columns, stored_differences

ANCHORS = (p.MatMul, p.Conv, p.Attention)
_GENERATORS = (p.Index, p.Sizes)
_LOOKUPS = (p.Pad, p.Concat, p.Gather)
_INLINABLE = (p.Map, p.Ensure, *_LOOKUPS, p.Reduce, p.View, p.Reshape, *_GENERATORS)

# These keep kernels quick to compile, and the recursion over their expressions shallow.
_MAX_DEPTH = 48
_MAX_NODES = 256
_MAX_LOOKUPS = 6
_ENLARGING = 2
_MAX_MASKED_PARTS = 4
_MAX_MASKED_ELEMENTS = 1 << 16
# A row kernel gives each row to one thread or block, so it does not pay for very long rows.
_MAX_ROW, _MAX_ROW_ACROSS_MEMORY = 1 << 15, 1 << 9
_CHEAP_STEPS, _CHEAP_GENERATED_STEPS, _COSTLY_STEPS = 2, 16, 4


@dataclass(frozen=True)
class Fusion:
    stored: frozenset[Value]
    epilogues: Mapping[Value, tuple[Node, ...]]
    """For the value that ends each epilogue: the anchor, then the epilogue's nodes."""
    joined: frozenset[Value]
    """The concatenations whose parts are written one by one, each straight to its place."""
    orders: Mapping[Value, tuple[int, ...]]
    """The order of axes in memory that a value's consumer needs."""
    means: frozenset[Value]
    """Those of normalisations that are stored. They keep all their digits."""
    reshaped: Mapping[Value, Node]
    """The joined concatenations that may lie in the memory of their one user, a stored Reshape."""


@dataclass(eq=False)
class _Kernel:
    space: Space
    pins: Pins
    takes_reductions: bool
    rows: frozenset[Symbol] | None = None
    nodes: int = 0
    writes_output: bool = False
    reductions: ReductionAxes = field(init=False)

    def __post_init__(self) -> None:
        self.reductions = ReductionAxes(self.space.axes())


@dataclass(frozen=True)
class _Read:
    kernel: _Kernel
    index: Shape
    times: float
    """How many elements are computed for this read, at the usual sizes."""
    depth: int
    lookups: int = 0
    """How many of the nodes on the way decide, element by element, what is read."""


def fuse(graph: Graph, hints: Mapping[Symbol, int]) -> Fusion:
    fuser = _Fuser(graph, hints, {})
    fusion = fuser.run()
    differences = stored_differences(graph, fusion.stored - fusion.epilogues.keys(), fuser.statistics)
    fusion = _Fuser(graph, hints, differences).run() if differences else fusion
    more = worth_storing(graph, fusion.stored, fuser.claimed, hints)
    return _Fuser(graph, hints, differences, more).run() if more else fusion


def epilogue_indices(chain: Sequence[Node], index: Shape) -> dict[Value, Shape]:
    """The index of each value of an epilogue that goes with the anchor's element at `index`, or the first gate's."""
    indices, gates = {chain[0].output: index}, gates_in(chain)
    for node in chain[1:]:
        found = indices[node.inputs[0]] if node in gates else _index_in_epilogue(node, indices)
        assert found is not None
        indices[node.output] = found
    return indices


def written_order(chain: Sequence[Node]) -> tuple[int, ...]:
    """The order of axes in which an anchor best writes the end of its epilogue."""
    anchor = chain[0]
    space = Space.over(epilogue_shape(chain))
    axes = space.axes(indexing.natural_order(anchor.primitive, anchor.output.rank))
    return indexing.order_following(epilogue_indices(chain, space.index)[chain[-1].output], axes)


def _index_in_epilogue(node: Node, indices: Mapping[Value, Shape]) -> Shape | None:
    inside = [value for value in node.inputs if value in indices]
    if isinstance(node.primitive, p.View | p.Reshape):
        return indexing.result_index(node, indices[inside[0]])
    is_aligned = isinstance(node.primitive, p.Map | p.Ensure) and all(x.shape == node.output.shape for x in inside)
    return indices[inside[0]] if is_aligned and len({indices[value] for value in inside}) == 1 else None


def _anchors_by_depth(graph: Graph) -> list[Node]:
    """By the most anchors on a path from the inputs."""
    depths: dict[Node | None, int] = {}
    for node in graph.nodes:
        before = max((depths.get(value.node, 0) for value in node.operands), default=0)
        depths[node] = before + isinstance(node.primitive, ANCHORS)
    return sorted((node for node in graph.nodes if isinstance(node.primitive, ANCHORS)), key=depths.__getitem__)


class _Fuser:
    def __init__(
        self,
        graph: Graph,
        hints: Mapping[Symbol, int],
        differences: Mapping[Value, Value],
        stored: Iterable[Value] = (),
    ) -> None:
        self.graph, self.hints, self.differences = graph, hints, differences
        self.across_memory = across_memory(graph)
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.users: defaultdict[Value, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for value in dict.fromkeys(node.operands):
                self.users[value].append(position)
        for value in graph.outputs:
            self.users[value].append(len(graph.nodes))
        self.stored: set[Value] = {*graph.outputs, *differences.values(), *stored}
        self.epilogues: dict[Value, tuple[Node, ...]] = {}
        self.claimed: set[Node] = set()
        self.joined: set[Value] = set()
        self.reshaped: dict[Value, Node] = {}
        self.orders: dict[Value, tuple[int, ...]] = {}
        self.reads: defaultdict[Value, dict[tuple[_Kernel, Shape], _Read]] = defaultdict(dict)
        self.steps: dict[Value, float] = {}
        self.generated: set[Value] = set()
        self.statistics: set[Value] = set()

    def run(self) -> Fusion:
        # Where two anchors meet in one addition, the longer path takes it. The other can then run beside that path.
        for node in reversed(_anchors_by_depth(self.graph)):
            chain = self._without_grouping(self._longest_epilogue(node))
            self.epilogues[chain[-1].output] = chain
            self.claimed.update(chain)
        self.stored.update(self.epilogues)
        for node in self.graph.nodes:
            self._measure(node)
        for node in reversed(self.graph.nodes):
            self._visit(node)
        means = frozenset(self.differences.values())
        return Fusion(frozenset(self.stored), self.epilogues, frozenset(self.joined), self.orders, means, self.reshaped)

    def _longest_epilogue(self, anchor: Node) -> tuple[Node, ...]:
        chain = self._longest_from(anchor, [anchor])
        users = (self.graph.nodes[at] if at < len(self.graph.nodes) else None for at in self.users[chain[-1].output])
        gates = {gate_number(anchor, user) if user and user not in self.claimed else None: user for user in users}
        is_in_order = all(keeps_columns(anchor, node) for node in chain[1:])
        if is_in_order and len(self.users[chain[-1].output]) == GATES and gates.keys() == set(range(GATES)):
            combined = self._longest_from(anchor, [gate for number in range(GATES) if (gate := gates[number])])
            return chain + combined if len(combined) > GATES else chain
        return chain

    def _without_grouping(self, chain: tuple[Node, ...]) -> tuple[Node, ...]:
        """Leaves it to a reduction to merge columns with rows, as GroupNorm does, so that stores stay contiguous."""
        kept = list(itertools.dropwhile(is_cast, reversed(chain)))[::-1]
        last, axis = kept[-1].output, 1 if isinstance(chain[0].primitive, p.Conv) else -1
        if not (isinstance(last.primitive, p.Reshape) and is_reduced(last, self.graph.nodes, self.users)):
            return chain
        index = Space.over(epilogue_shape(chain)).index
        is_scattered = scatters_columns(epilogue_indices(chain, index)[last], sizes.as_symbol(index[axis]))
        return tuple(kept[:-1]) if is_scattered else chain

    def _longest_from(self, anchor: Node, first: Sequence[Node]) -> tuple[Node, ...]:
        """These nodes of one shape, their users, and theirs, up to the last value through which all of them flow."""
        chain, length = list(first), len(first)
        indices = dict.fromkeys((node.output for node in first), Space.over(first[0].output.shape).index)
        waiting = sorted(position for node in first for position in self.users[node.output])
        while waiting and waiting[0] < len(self.graph.nodes) and len(chain) < _MAX_DEPTH:
            node = self.graph.nodes[waiting[0]]
            if node in self.claimed or node.origin.pins != anchor.origin.pins or node.primitive.bodies:
                break
            index = _index_in_epilogue(node, indices)
            if index is None:
                break
            while waiting and waiting[0] == self.positions[node]:
                heapq.heappop(waiting)
            chain.append(node)
            indices[node.output] = index
            if not waiting:
                length = len(chain)
            for position in self.users[node.output]:
                heapq.heappush(waiting, position)
        return tuple(chain[:length])

    def _measure(self, node: Node) -> None:
        """Note how many steps a value takes to compute from values that are surely in memory."""
        primitive = node.primitive
        if node in self.claimed or not isinstance(primitive, _INLINABLE):
            return
        value = node.output
        own: float = 0
        if isinstance(primitive, p.Map):
            own = _COSTLY_STEPS if primitive.op in OPERATIONS and OPERATIONS[primitive.op].costly else 1
        elif not isinstance(primitive, (p.View, p.Reshape, *_GENERATORS)):
            own = math.inf if isinstance(primitive, p.Reduce) else _COSTLY_STEPS
        self.steps[value] = own + sum(self.steps.get(operand, 0) for operand in set(node.inputs))
        if value in self.differences:
            self.steps[value] = own
        if all(operand.array is not None or operand in self.generated for operand in node.inputs):
            self.generated.add(value)
        if isinstance(primitive, p.Reduce) or any(x in self.statistics and x.count == value.count for x in node.inputs):
            self.statistics.add(value)

    def _visit(self, node: Node) -> None:
        primitive = node.primitive
        if node in self.claimed:
            if node.output in self.epilogues:
                self._read_for_epilogue(self.epilogues[node.output])
        elif isinstance(primitive, _INLINABLE):
            self._visit_inlinable(node)
        elif isinstance(primitive, p.Scatter):
            self.stored.add(node.output)
            self._copy(node.inputs[0], node)
            self._read_all(node.inputs[1:], self._start(node, indexing.updates_shape(node)))
        else:
            self.stored.update(node.outputs)
            for value in node.inputs:
                self._need_in_memory(value, tuple(range(value.rank)))
            for value in node.operands[len(node.inputs) :]:
                self._need_in_memory(value, None)

    def _start(self, node: Node, shape: Shape, *, takes_reductions: bool = False) -> _Read:
        kernel = _Kernel(Space.over(shape), node.origin.pins, takes_reductions)
        kernel.writes_output = takes_reductions and len(self.graph.nodes) in self.users[node.output]
        return _Read(kernel, kernel.space.index, size_hint(sizes.product(shape), self.hints), 0)

    def _copy(self, value: Value, user: Node) -> None:
        self._read_all([value], self._start(user, value.shape))

    def _read(self, value: Value, reader: _Read, index: Shape, times: float | None = None) -> None:
        if value.node in self.positions:
            times = reader.times if times is None else times
            read = _Read(reader.kernel, index, times, reader.depth + 1, reader.lookups)
            known = self.reads[value].get((read.kernel, index))
            if known is None or known.depth < read.depth:
                self.reads[value][read.kernel, index] = read

    def _read_all(self, values: Sequence[Value], reader: _Read) -> None:
        for value in values:
            self._read(value, reader, indexing.broadcast_index(value, reader.index))

    def _need_in_memory(self, value: Value, order: tuple[int, ...] | None, *, only_last: bool = False) -> None:
        """Store the value, or what it is a view of, if possible so that the value's axes lie in `order`.

        With `only_last`, the order in which an anchor writes it will do, if that has the same axis innermost.
        """
        space = Space.over(value.shape)
        index = space.index
        while value.node is not None and indexing.is_view(value) and value not in self.stored:
            index = indexing.source_index(value.node, index)
            value = value.node.inputs[0]
        if not isinstance(value.primitive, _GENERATORS) and not encoded.is_decoded(value):
            self.stored.add(value)
        if order is not None:
            wanted = indexing.order_following(index, space.axes(order))
            if not (only_last and value in self.epilogues and written_order(self.epilogues[value])[-1:] == wanted[-1:]):
                self.orders[value] = wanted

    def _read_for_epilogue(self, chain: Sequence[Node]) -> None:
        anchor = chain[0]
        start = self._start(anchor, epilogue_shape(chain))
        indices = epilogue_indices(chain, start.index)
        for node in chain[1:]:
            outside = [value for value in node.inputs if value not in indices]
            self._read_all(outside, _Read(start.kernel, indices[node.output], start.times, len(chain) // 2))
        for value in stored_for_scores(anchor, self._is_free) if isinstance(anchor.primitive, p.Attention) else ():
            self._need_in_memory(value, None)
        for number, value in enumerate(anchor.inputs[:3]):
            is_free = number == 1 and isinstance(anchor.primitive, p.MatMul)
            order = None if is_free else indexing.natural_order(anchor.primitive, value.rank)
            self._need_in_memory(value, order, only_last=isinstance(anchor.primitive, p.Attention))

    def _is_free(self, node: Node) -> bool:
        return node in self.positions and node not in self.claimed

    def _visit_inlinable(self, node: Node) -> None:
        value = node.output
        reads = list(self.reads.pop(value, {}).values())
        if value in self.generated and value not in self.stored and encoded.is_decoded(value):
            return  # Each kernel decodes what it reads.
        if isinstance(node.primitive, p.Concat) and self._is_worth_joining(node):
            self.stored.add(value)
            self.joined.add(value)
            for part in node.inputs:
                if is_placed := self._is_pooled(part) or self._is_reshaped_join(part):
                    self.stored.add(part)
                if (indexing.is_view(part) and not is_placed) or isinstance(part.primitive, _GENERATORS):
                    self._copy(part, node)
                else:
                    self._need_in_memory(part, self.orders.get(value))
            return
        if value in self.stored and self._is_reshaped_join(value):
            self.reshaped[node.inputs[0]] = node
        if value in self.stored or not self._may_inline(node, reads):
            self.stored.add(value)
            if reads and all(self._enlarges_into_output(read, value) for read in reads):
                self.orders.setdefault(value, tuple(range(value.rank)))
            reads = [self._start(node, value.shape, takes_reductions=True)]
        for read in reads:
            read.kernel.nodes += 1
            self._read_operands(node, replace(read, lookups=read.lookups + isinstance(node.primitive, _LOOKUPS)))

    def _enlarges_into_output(self, read: _Read, value: Value) -> bool:
        """Then it costs less to turn the value to the output's layout than to turn the output."""
        is_alike = read.kernel.writes_output and len(read.kernel.space.index) == value.rank
        return is_alike and read.times >= _ENLARGING * size_hint(value.count, self.hints)

    def _is_pooled(self, value: Value) -> bool:
        """Whether it is a reduction with its spent axes dropped, which can be computed straight into any place."""
        if value.node is None or not indexing.is_view(value):
            return False
        (source,) = value.node.inputs
        return isinstance(source.primitive, p.Reduce) and source.count == value.count and len(self.users[source]) == 1

    def _is_worth_joining(self, node: Node) -> bool:
        return (
            len(node.inputs) > _MAX_MASKED_PARTS
            or extends_input(node, self.graph)
            or size_hint(node.output.count, self.hints) > _MAX_MASKED_ELEMENTS
            or self._is_of_anchors(node.output)
        )

    def _is_of_anchors(self, value: Value) -> bool:
        """Whether it joins the results of anchors, and perhaps another concatenation."""
        if value.node is None or not isinstance(value.primitive, p.Concat):
            return False
        parts = value.node.inputs
        return all(x in self.epilogues or isinstance(x.primitive, p.Concat) or self._is_reshaped_join(x) for x in parts)

    def _is_reshaped_join(self, value: Value) -> bool:
        source = value.node.inputs[0] if value.node and isinstance(value.primitive, p.Reshape) else value
        return source is not value and self._is_of_anchors(source) and len(self.users[source]) == 1

    def _may_inline(self, node: Node, reads: Sequence[_Read]) -> bool:
        value, primitive = node.output, node.primitive
        if isinstance(primitive, _GENERATORS) or not reads:
            return True
        if any(read.depth > _MAX_DEPTH or sizes.is_intricate(read.index) for read in reads):
            return False
        if indexing.is_view(value):
            return True
        if isinstance(primitive, _LOOKUPS) and any(read.lookups >= _MAX_LOOKUPS for read in reads):
            return False
        if any(read.kernel.pins != node.origin.pins or read.kernel.nodes > _MAX_NODES for read in reads):
            return False
        budget = _CHEAP_GENERATED_STEPS if value in self.generated else _CHEAP_STEPS
        if self.steps[value] <= budget or isinstance(primitive, p.Pad):
            return len(reads) <= 4 * _MAX_MASKED_PARTS
        if len({read.kernel for read in reads}) > 1:
            return False
        count = size_hint(value.count, self.hints)
        longest = _MAX_ROW_ACROSS_MEMORY if value in self.across_memory else _MAX_ROW
        is_per_row = len(reads) <= 2 and all(self._is_per_row(read, count, longest) for read in reads)
        if isinstance(primitive, p.Reduce):
            if not is_per_row or len({indexing.loop_axes_in(read.index) for read in reads}) > 1:
                return False
            reads[0].kernel.rows = indexing.loop_axes_in(reads[0].index)
            return True
        return (is_per_row and value in self.statistics) or sum(read.times for read in reads) <= 1.25 * count

    def _is_per_row(self, read: _Read, count: int, longest: int) -> bool:
        """Whether a kernel could compute this value once for each of its rows."""
        kernel, rows = read.kernel, indexing.loop_axes_in(read.index)
        axes = kernel.space.axes()
        return (
            kernel.takes_reductions
            and kernel.rows in (None, rows)
            and rows.issubset(axes)
            and count_hint(rows, self.hints) <= count
            and count_hint(set(axes) - rows, self.hints) <= longest
        )

    def _read_operands(self, node: Node, read: _Read) -> None:
        primitive = node.primitive
        count = max(size_hint(node.output.count, self.hints), 1)
        if isinstance(primitive, p.View | p.Reshape):
            self._read(node.inputs[0], read, indexing.source_index(node, read.index))
        elif isinstance(primitive, p.Pad | p.Concat):
            for part, index, _ in indexing.pieces(node, read.index):
                self._read(part, read, index, read.times * size_hint(part.count, self.hints) / count)
        elif isinstance(primitive, p.Reduce):
            read.kernel.rows = indexing.loop_axes_in(read.index)
            axes, index = read.kernel.reductions.spread(node.inputs[0], primitive.axes, read.index)
            self._read(node.inputs[0], read, index, count_hint([*read.kernel.rows, *axes], self.hints))
        elif isinstance(primitive, p.Gather):
            self._read(node.inputs[0], read, Space.over(node.inputs[0].shape).index)
            self._read_all(node.inputs[1:], read)
        else:
            self._read_all(node.inputs, read)
