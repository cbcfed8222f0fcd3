"""Turns state that a model extends or updates into a KV cache: memory of fixed capacity, that steps write parts of.

`present = concat(past, rows)` becomes a Scatter of the rows into the cache, and both `past` and `present` views of its
start. The length is then the axis of an input with no elements, so that it stays a size that the host knows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import ARITHMETIC, BOOL, FLOAT32, HALVES, INT64, DType
from stoker.ir.graph import Graph, Model, Node, Origin, TensorType, Value
from stoker.ir.sizes import Size, Symbol
from stoker.ir.trace import Trace, emit, placeholder, retrace
from stoker.optimize import indexing
from stoker.optimize.flow import users_of
from stoker.optimize.widths import Widths
from stoker.runtime.abi import UNDO_SHIFT
from stoker.runtime.tables import LENGTH_SUFFIX, UNDO_SUFFIX

_FULL = (
    "the sequence is full: this step would bring it to {} positions, and its capacity is {}. "
    "Reset it, or create one with a larger capacity"
)


@dataclass(frozen=True)
class Cache:
    """`axis` is the one that grows, or None if the model itself scatters into it. `updates` make the output."""

    input: str
    output: str
    axis: int | None
    updates: tuple[Node, ...]


def _respelt(x: Value) -> Value:
    """What x is a view of, if that only spells its sizes in other symbols."""
    while (
        x.node is not None and isinstance(view := x.primitive, p.View) and (source := x.node.inputs[0]).rank == x.rank
    ):
        for axis, (new, old) in enumerate(zip(x.shape, source.shape, strict=True)):
            symbols = [extent for extent in (new, old) if not isinstance(extent, int)]
            is_alike = new == old or (symbols and all(map(sizes.as_symbol, symbols)))
            if not is_alike or view.index[axis] != (0 if 1 in (new, old) else p.AXES[axis].size):
                return x
        x = source
    return x


def _growth(past: Value, present: Value, may_scatter: bool) -> tuple[Node, int] | None:
    """The node that appends to `past`, and the axis."""
    node = _respelt(present).node
    if node is not None and isinstance(node.primitive, p.Concat):
        start, axis = node.inputs[0], node.primitive.axis
    elif node is not None and may_scatter and isinstance(node.primitive, p.Scatter) and node.inputs[0].node:
        start, axis = node.inputs[0].node.inputs[0], 2
    else:
        return None
    if _respelt(start) is not past or present.shape[axis] != node.output.shape[axis]:
        return None
    length = past.shape[axis]
    return (
        (node, axis)
        if sizes.as_symbol(length) and past.shape.count(length) == 1 and start.shape[axis] == length
        else None
    )


def _in_branches(present: Value, has_past: Size | None) -> tuple[Value, Value] | None:
    """A merged export's result in a later step, and in the first."""
    branch = present.primitive
    if present.node is None or not isinstance(branch, p.If) or branch.condition != has_past or branch.symbols:
        return None
    at = present.node.outputs.index(present)
    return branch.then.outputs[at], branch.otherwise.outputs[at]


def find_caches(
    model: Model, pairs: Mapping[str, str], scattered: Collection[str], has_past: Size | None
) -> list[Cache]:
    """`scattered` are the inputs that GroupQueryAttention extends, with a Scatter into their padding."""
    graph, found = model.graph, []
    inputs = dict(zip(model.input_names, graph.inputs, strict=True))
    outputs, users = dict(zip(model.output_names, graph.outputs, strict=True)), users_of(graph)
    for output, name in pairs.items():
        past, present = inputs[name], outputs[output]
        later, _ = sides = _in_branches(present, has_past) or (present, None)
        is_merged, update = sides[1] is not None, _respelt(present).node
        if graph.outputs.count(present) > 1 or (is_merged and any(users[present])):
            continue
        if growth := _growth(past, later, name in scattered):
            found.append(Cache(name, output, growth[1], growth[:1]))
        elif is_merged and (later.count == 0 or _respelt(later) is past) and sizes.as_symbol(past.shape[-2]):
            # Cross-attention: the first step fills it, and later ones return it or a stand-in with no elements.
            found.append(Cache(name, output, past.rank - 2, ()))
        elif update is not None and _can_undo(update, past):
            found.append(Cache(name, output, None, (update,)))
    return found


def _can_undo(node: Node, past: Value) -> bool:
    is_update = (
        isinstance(node.primitive, p.Scatter) and node.primitive.op == "set" and _respelt(node.inputs[0]) is past
    )
    return is_update and past.dtype in ARITHMETIC - {BOOL} and 8 * past.dtype.itemsize <= UNDO_SHIFT


def multiplied_types(graph: Graph, widths: Widths) -> dict[Value, DType]:
    """For the float32 inputs that attentions take their keys or values from: the type in which they do."""
    types: dict[Value, DType] = {}
    for node in graph.walk():
        for x in node.inputs[1:3] if isinstance(node.primitive, p.Attention) else ():
            dtype = widths.multiplied(node, x)
            while x.node and isinstance(x.primitive, p.View | p.Reshape | p.Concat | p.Scatter | p.Pad):
                x = x.node.inputs[0]
            types[x] = dtype if types.get(x, dtype) == dtype else FLOAT32
    return {x: dtype for x, dtype in types.items() if x.dtype == FLOAT32 and dtype in HALVES}


def with_caches(model: Model, caches: Sequence[Cache], types: Mapping[Value, DType], has_past: Size | None) -> Model:
    """Caches whose lengths are one symbol share an input and an output for it, named after the first of them."""
    return _Rewriter(model, caches, types, has_past).model() if caches else model


class _Rewriter:
    def __init__(
        self, model: Model, caches: Sequence[Cache], types: Mapping[Value, DType], has_past: Size | None
    ) -> None:
        self._old, self._caches, self._has_past = model, caches, has_past
        self._inputs = dict(zip(model.input_names, model.graph.inputs, strict=True))
        self._capacity = Symbol("capacity", 1).size
        self._pasts = {cache: self._inputs[cache.input] for cache in caches}
        for cache, past in self._pasts.items():
            shape = past.shape if cache.axis is None else shaping.with_extent(past.shape, cache.axis, self._capacity)
            self._inputs[cache.input] = placeholder(types.get(past, past.dtype), shape)
        self._openings = {Node(p.Reshape(x.shape), (), Origin(), (x,)): cache for cache, x in self._pasts.items()}
        self._updates = {node: cache for cache in caches for node in cache.updates}
        self._memories: dict[Value, Value] = {}
        """For each view of a cache as the model sees it: all of that cache."""
        self._halves: dict[Value, Value] = {}
        """For each such view that is widened from 16 bits: the same view as it lies."""

    def model(self) -> Model:
        old = self._old.graph
        graph = retrace(Graph(old.inputs, (*self._openings, *old.nodes), old.outputs), self._visit)
        outputs = dict(zip(self._old.output_names, graph.outputs, strict=True))
        with Trace() as trace:
            outputs |= self._lengths(outputs)
            logged = {self._memory(outputs[each.output]).node: each for each in self._caches if each.axis is None}
            for node in graph.nodes:
                if node in logged:
                    outputs[logged[node].output + UNDO_SUFFIX] = _undo_log(node)
                trace.nodes.append(node)
            outputs |= {cache.output: self._result(cache, outputs[cache.output]) for cache in self._caches}
            graph = trace.finish(list(self._inputs.values()), list(outputs.values()))
        return Model(retrace(graph, lambda *_: None), tuple(self._inputs), tuple(outputs))

    def _seen(self, memory: Value, like: Value) -> Value:
        part = shaping.view(memory, like.shape, lambda *at: at)
        seen = functions.cast(part, like.dtype)
        self._memories[seen] = memory
        if seen is not part:
            self._halves[seen] = part
        return seen

    def _visit(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        primitive = node.primitive
        if node in self._openings:
            return [self._seen(self._inputs[self._openings[node].input], node.output)]
        if node in self._updates:
            cache = self._updates[node]
            memory = self._inputs[cache.input]
            if isinstance(primitive, p.Concat):
                rows = shaping.concat(inputs[1:], primitive.axis)
                memory = self._written(cache, rows, node.inputs[0].shape[primitive.axis])
            else:
                memory = emit(primitive, memory, functions.cast(inputs[1], memory.dtype), *inputs[2:])
            return [self._seen(memory, node.output)]
        if isinstance(primitive, p.View | p.Reshape) and inputs[0] in self._halves:
            view = emit(primitive, inputs[0])
            self._halves[view] = emit(primitive, self._halves[inputs[0]])
            return [view]
        if isinstance(primitive, p.Attention):
            return [emit(primitive, inputs[0], *(self._halves.get(x, x) for x in inputs[1:3]), *inputs[3:])]
        return None

    def _written(self, cache: Cache, rows: Value, start: Size) -> Value:
        memory, axis = self._inputs[cache.input], cache.axis
        assert axis is not None
        places = [shaping.iota(rows.shape, at) for at in range(rows.rank)]
        # The limit never applies, as the capacity is checked first. It spares kernels a check of their own.
        places[axis] = shaping.indexed(
            places[axis].shape, lambda *at: sizes.minimum(start + at[axis], self._capacity - 1)
        )
        return functions.scatter(memory, functions.cast(rows, memory.dtype), *places, distinct=True)

    def _memory(self, x: Value) -> Value:
        while x not in self._memories:
            assert x.node is not None and indexing.is_view(x)
            x = x.node.inputs[0]
        return self._memories[x]

    def _lengths(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        found: dict[str, Value] = {}
        after: dict[Size, Size] = {}
        for cache, past in self._pasts.items():
            if cache.axis is None:
                continue
            old, new = past.shape[cache.axis], outputs[cache.output].shape[cache.axis]
            if (sides := _in_branches(outputs[cache.output], self._has_past)) and self._has_past is not None:
                later, first = (x.shape[cache.axis] for x in sides)
                new = sizes.select(self._has_past, later if cache.updates else old, first)
            if old not in after:
                shaping.require(sizes.less_equal(sizes.maximum(old, new), self._capacity), _FULL, new, self._capacity)
                self._inputs[cache.input + LENGTH_SUFFIX] = placeholder(BOOL, (0, old))
                found[cache.output + LENGTH_SUFFIX] = shaping.full((0, new), False, BOOL)
            message = "caches that must have one length would have {} and {} positions"
            shaping.require(sizes.equal(new, after.setdefault(old, new)), message, new, after[old])
        return found

    def _result(self, cache: Cache, present: Value) -> Value:
        """All of the cache after the step. In a merged export, this changes what the If gives."""
        if _in_branches(present, self._has_past) is None:
            return self._memory(present)
        later = self._memory if cache.updates else lambda _: self._inputs[cache.input]
        return change_in_branches(present, later, lambda rows: self._written(cache, rows, 0))


def change_in_branches(result: Value, then: Callable[[Value], Value], otherwise: Callable[[Value], Value]) -> Value:
    """Has an If give a function of one of its results instead. It edits the node, so no node may use that result."""
    node = result.node
    assert node is not None and isinstance(node.primitive, p.If)
    at, bodies = node.outputs.index(result), []
    for body, function in zip(node.primitive.bodies, (then, otherwise), strict=True):
        with Trace(nested=True) as trace:
            changed = function(body.outputs[at])
        bodies.append(Graph((), (*body.nodes, *trace.nodes), (*body.outputs[:at], changed, *body.outputs[at + 1 :])))
    left, right = (body.outputs[at] for body in bodies)
    shape = (sizes.select(node.primitive.condition, *pair) for pair in zip(left.shape, right.shape, strict=True))
    node.outputs = (*node.outputs[:at], Value(TensorType(left.dtype, (*shape,)), node), *node.outputs[at + 1 :])
    node.primitive = p.If(node.primitive.condition, bodies[0], bodies[1], tuple(x.type for x in node.outputs), ())
    return node.outputs[at]


def _undo_log(scatter: Node) -> Value:
    """For each element that a Scatter is about to overwrite: its offset, and below that its bits."""
    x, _, *indices = scatter.inputs
    shaping.require(sizes.less(x.count, 1 << (63 - UNDO_SHIFT)), "a cache of {} elements is too large", x.count)
    offsets = shaping.indexed(x.shape, lambda *at: sizes.dot(at, sizes.strides_of(x.shape)))
    bits = functions.bitcast(shaping.gather(x, *indices), np.dtype(f"u{x.dtype.itemsize}"))
    return (shaping.gather(offsets, *indices) << UNDO_SHIFT) | functions.cast(bits, INT64)
