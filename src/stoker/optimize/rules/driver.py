"""Runs rules over a graph. A rule states an identity, traces the other side of it, or declines by returning None."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stoker.ir import primitives as p
from stoker.ir.graph import Graph, Node, Origin, Primitive, Value
from stoker.ir.trace import current, emit_all, retrace
from stoker.optimize.flow import tolerant_values, users_of

_MAX_PASSES = 8
_MAX_STEPS_PER_NODE = 8
_log = logging.getLogger("stoker")


class Match:
    """One attempt of a rule on `node`. It notes the nodes that the rule looks into, whose origins the result takes."""

    def __init__(self, node: Node, uses: Counter[Value]) -> None:
        self.node = node
        self.seen: list[Node] = []
        self._uses = uses

    def producer(
        self, value: Value, *kinds: str | type[Primitive], uses: int | None = 1, any_pins: bool = False
    ) -> Node | None:
        """The value's node, if it is one of these primitives or `Map` operations and is pinned like the matched one.

        It may have at most `uses` users, so that nothing comes to be computed twice. None allows any number.
        """
        node = value.node
        if node is None or not is_kind(node, kinds) or (uses is not None and self._uses[value] > uses):
            return None
        if not (any_pins or node.origin.pins == self.node.origin.pins or is_kind(node, (p.View, p.Reshape))):
            return None
        self.seen.append(node)
        return node

    def is_alone(self, value: Value) -> bool:
        """Whether the value has one user."""
        return self._uses[value] <= 1


Rewrite: TypeAlias = Callable[..., Value | None]


@dataclass(frozen=True)
class Rule:
    rewrite: Rewrite
    kinds: tuple[str | type[Primitive], ...]
    changes_rounding: bool


def rule(*kinds: str | type[Primitive], changes_rounding: bool = False) -> Callable[[Rewrite], Rule]:
    """Make a rule of `rewrite(match, *inputs)`, for these primitives or `Map` operations.

    One that `changes_rounding` is tried only on `flow.tolerant_values`. Any other must keep every bit.
    """
    return lambda rewrite: Rule(rewrite, kinds, changes_rounding)


def op_of(node: Node | None) -> str | None:
    return node.primitive.op if node is not None and isinstance(node.primitive, p.Map) else None


def is_kind(node: Node, kinds: Sequence[str | type[Primitive]]) -> bool:
    return type(node.primitive) in kinds or op_of(node) in kinds


def merged_origin(nodes: Iterable[Node], like: Node) -> Origin:
    return Origin(tuple({name: None for node in nodes for name in node.origin.nodes}), like.origin.pins)


def log_rewrite(name: str, origin: Origin) -> None:
    _log.debug("rule %s: %s", name, ", ".join(origin.nodes))


def rewrite(graph: Graph, rules: Sequence[Rule], *, fold: bool = True) -> Graph:
    """Apply the rules until none fires. Each pass takes linear time, and the number of passes is bounded."""
    for _ in range(_MAX_PASSES):
        sweep = _Sweep(graph, rules)
        graph = retrace(graph, sweep.visit, fold=fold)
        if not sweep.has_changed:
            break
    return graph


class _Sweep:
    """One pass. Rules see operands that have been rewritten already, so most chains collapse in the first."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self.has_changed = False
        self._rules = rules
        self._users = users_of(graph)
        self._tolerant = tolerant_values(graph)
        self._uses: Counter[Value] = Counter()

    def visit(self, old: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if old.primitive.bodies or len(old.outputs) != 1:
            return None
        (value,) = emit_all(old.primitive, *inputs)
        for _ in range(_MAX_STEPS_PER_NODE if old.origin.pins.output_type is None else 0):
            node = value.node
            is_settled = node is None or value in self._uses or node.origin.pins != old.origin.pins
            result = None if node is None or is_settled else self._step(node, old.output in self._tolerant)
            if result is None:
                break
            value, self.has_changed = result, True
        self._uses[value] += len(self._users[old.output])
        return [value]

    def _step(self, node: Node, is_tolerant: bool) -> Value | None:
        nodes = current().nodes
        for candidate in self._rules:
            if not is_kind(node, candidate.kinds) or (candidate.changes_rounding and not is_tolerant):
                continue
            match, start = Match(node, self._uses), len(nodes)
            result = candidate.rewrite(match, *node.inputs)
            if result is None or result is node.output:
                continue
            made = nodes[start:]
            kept = {result, *(value for new in made for value in new.inputs)}
            origin = merged_origin([*(seen for seen in match.seen[::-1] if seen.output not in kept), node], node)
            for new in made:
                new.origin = origin
            log_rewrite(candidate.rewrite.__name__, origin)
            return result
        return None
