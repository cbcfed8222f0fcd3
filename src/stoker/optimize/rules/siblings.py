"""Merges the MatMuls or Convs that read one input, such as those for Q, K and V, into one with wider weights."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import Array
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.trace import constant, emit, originating, retrace
from stoker.optimize.flow import graphs_in, users_of
from stoker.optimize.rules import joining
from stoker.optimize.rules.driver import log_rewrite, merged_origin, op_of
from stoker.optimize.rules.operands import along, as_vector, channel_axis, split_constant, weight_axis

_MAX_SIBLINGS = 4
"""More would keep results in memory long before they are needed, as with a decoder's keys for every layer."""


@dataclass(frozen=True, eq=False)
class _Branch:
    """An anchor, its bias if it has one, and the rest of its epilogue."""

    anchor: Node
    addition: Node | None
    tail: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.anchor, *([self.addition] if self.addition else []), *self.tail)

    @property
    def width(self) -> int:
        return int(sizes.bounds(self.anchor.inputs[1].shape[weight_axis(self.anchor)])[1])

    def wiring(self) -> list[list[int | None]]:
        """For each operand in the tail: which value of the branch it is, or None for a constant."""
        values = [node.output for node in self.nodes[-len(self.tail) - 1 :]]
        return [[values.index(x) if x in values else None for x in node.inputs] for node in self.tail]

    def likeness(self) -> Hashable:
        """Equal for branches that can be merged."""
        x, w = self.anchor.inputs
        steps = tuple(node.primitive for node in self.tail), tuple(map(tuple, self.wiring()))
        return x, self.anchor.primitive, self.anchor.origin.pins, joining.joinable(w, weight_axis(self.anchor)), steps


def _branch_at(anchor: Node, users: Mapping[Value, Sequence[Node | None]], order: Mapping[Node, int]) -> _Branch | None:
    """The anchor's branch, unless merging would cost it a part of its epilogue or its place in memory."""
    primitive = anchor.primitive
    is_plain = isinstance(primitive, p.MatMul) or (isinstance(primitive, p.Conv) and primitive.groups == 1)
    if not is_plain or anchor.origin.pins.output_type or not joining.joinable(anchor.inputs[1], weight_axis(anchor)):
        return None
    nodes, waiting = [anchor], set(users[anchor.output])
    while any(op_of(user) for user in waiting):
        if not all(user in order for user in waiting):
            return None
        node = min((user for user in waiting if user), key=order.__getitem__)
        outside = [x for x in node.inputs if x.node not in nodes]
        is_own = op_of(node) and node.origin.pins == anchor.origin.pins and node.output.shape == anchor.output.shape
        if not is_own or any(as_vector(x, channel_axis(anchor)) is None for x in outside):
            return None
        nodes.append(node)
        waiting = (waiting - {node}) | set(users[node.output])
    has_one_exit = all(user in nodes for node in nodes[:-1] for user in users[node.output])
    if not has_one_exit or any(user is None or isinstance(user.primitive, p.Concat) for user in waiting):
        return None
    if len(nodes) > 1 and op_of(nodes[1]) == "add" and split_constant(nodes[1]) and len(users[anchor.output]) == 1:
        return _Branch(anchor, nodes[1], tuple(nodes[2:]))
    return _Branch(anchor, None, tuple(nodes[1:]))


def _families(graph: Graph) -> list[list[_Branch]]:
    users = users_of(graph)
    alike: defaultdict[Hashable, list[_Branch]] = defaultdict(list)
    for inner in graphs_in(graph):
        order = {node: position for position, node in enumerate(inner.nodes)}
        for node in inner.nodes:
            if (branch := _branch_at(node, users, order)) is not None:
                alike[inner, branch.likeness()].append(branch)
    runs = (row[at : at + _MAX_SIBLINGS] for row in alike.values() for at in range(0, len(row), _MAX_SIBLINGS))
    return [run for run in runs if len(run) > 1]


def _merge(family: Sequence[_Branch], x: Value) -> list[Value]:
    first = family[0]
    axis, widths = channel_axis(first.anchor), [branch.width for branch in family]

    def joined(operands: Sequence[Value]) -> Value:
        vectors: list[Array] = [vector for x in operands if (vector := as_vector(x, axis)) is not None]
        whole = np.concatenate(list(map(np.broadcast_to, vectors, widths)))
        return constant(whole[0] if (whole == whole[0]).all() else whole.reshape(along(axis, x.rank)))

    weights = joining.joined([branch.anchor.inputs[1] for branch in family], weight_axis(first.anchor))
    values = [emit(first.anchor.primitive, x, weights)]
    if any(branch.addition for branch in family):
        biases = (split_constant(branch.addition) if branch.addition else None for branch in family)
        values[0] += joined([parts[1] if parts else constant(0, values[0].dtype) for parts in biases])
    for step, wires in enumerate(first.wiring()):
        columns = zip(*(branch.tail[step].inputs for branch in family), strict=True)
        operands = [joined(column) if at is None else values[at] for at, column in zip(wires, columns, strict=True)]
        values.append(emit(first.tail[step].primitive, *operands))
    starts = itertools.accumulate(widths, initial=0)
    return list(map(functools.partial(shaping.narrow, values[-1], axis), starts, widths))


def merge_siblings(graph: Graph) -> Graph:
    """f(x @ a), f(x @ b) are the two halves of f(x @ [a, b]), for an element-wise f with constants by channel."""
    families = {family[0].anchor: family for family in _families(graph)}
    results: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if family := families.get(node):
            origin = merged_origin((member for branch in family for member in branch.nodes), node)
            log_rewrite("merge_siblings", origin)
            with originating(origin):
                results.update(zip((branch.nodes[-1] for branch in family), _merge(family, inputs[0]), strict=True))
        return [results[node]] if node in results else None

    return retrace(graph, visit) if families else graph
