"""Computes only the part of a tensor that is read later, such as the class token of a transformer's last layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.ir.trace import emit, retrace
from stoker.optimize.rules.driver import log_rewrite

Window: TypeAlias = Mapping[int, tuple[Size, Size]]
"""The start and extent on each axis that is not needed whole."""


def _is_smaller(extent: Size, whole: Size) -> bool:
    return extent != whole and (sizes.at_most(extent + 1, whole) or sizes.at_most(extent, 1))


def _through_view(view: p.View, operand: Shape, window: Window, known: frozenset[Symbol]) -> Window:
    found = {}
    for axis, formula in enumerate(view.index):
        line = sizes.as_affine(formula, p.AXES[: len(view.shape)])
        moving = [(at, step) for at, step in enumerate(line[1]) if step != 0] if line else []
        if line is None or [step for _, step in moving] not in ([], [1]):
            continue
        start, extent = window.get(moving[0][0], (0, view.shape[moving[0][0]])) if moving else (0, 1)
        if _is_smaller(extent, operand[axis]) and sizes.symbols_of([line[0], extent]) <= known:
            found[axis] = line[0] + start, extent
    return found


def _same_axis(axis: int, shape: Shape, other: Shape) -> int | None:
    """The axis of `other` that a reshape makes of this one, if it neither splits nor merges it."""
    place = shape[axis], sizes.product(shape[:axis])
    return next((at for at, extent in enumerate(other) if (extent, sizes.product(other[:at])) == place), None)


def _source_axis(node: Node, number: int, axis: int) -> int | None:
    """The axis of an operand that runs along with this axis of the result."""
    operand, rank = node.inputs[number], node.output.rank
    if isinstance(node.primitive, p.Reshape):
        return _same_axis(axis, node.output.shape, operand.shape)
    is_own = True
    if isinstance(node.primitive, p.MatMul):
        is_own = axis != rank - 1 - number
    elif isinstance(node.primitive, p.Attention):
        is_own = axis < 2 or number not in (1, 2)
    return axis if is_own and operand.rank and operand.shape[axis] != 1 else None


def _can_narrow(node: Node, axis: int) -> bool:
    match node.primitive:
        case p.Map() | p.MatMul() | p.View():
            return True
        case p.Reduce(_, axes) | p.Softmax(axes):
            return axis not in axes
        case p.Attention():
            return axis in (0, 2) or (axis == 1 and node.inputs[0].shape[1] == node.inputs[1].shape[1])
        case p.Reshape():
            return _source_axis(node, 0, axis) is not None
    return False


def _needed_of(node: Node, number: int, window: Window, known: frozenset[Symbol]) -> Window:
    if isinstance(node.primitive, p.View):
        return _through_view(node.primitive, node.inputs[0].shape, window, known)
    return {at: span for axis, span in window.items() if (at := _source_axis(node, number, axis)) is not None}


def _windows(graph: Graph, known: frozenset[Symbol]) -> dict[Node, Window]:
    """The nodes to narrow. Fusion already computes element-wise nodes only where they are read, so a product leads."""
    demands: dict[Value, Window] = {value: {} for value in graph.outputs}
    windows: dict[Node, Window] = {}
    for node in reversed(graph.nodes):
        demand = demands.get(node.output, {}) if len(node.outputs) == 1 else {}
        window = windows[node] = {axis: span for axis, span in demand.items() if _can_narrow(node, axis)}
        for number, value in enumerate(node.operands):
            needed = _needed_of(node, number, window, known)
            demands[value] = dict(needed.items() & demands.get(value, needed).items())
    narrowed: dict[Node, Window] = {}
    for node in graph.nodes:
        for body in node.primitive.bodies if isinstance(node.primitive, p.If) else ():
            narrowed |= _windows(body, known)
        is_product = isinstance(node.primitive, p.MatMul | p.Attention)
        if windows[node] and (is_product or any(value.node in narrowed for value in node.inputs)):
            narrowed[node] = windows[node]
    return narrowed


def _shape_within(shape: Shape, window: Window) -> Shape:
    return tuple(window[axis][1] if axis in window else extent for axis, extent in enumerate(shape))


def _moved(index: Sequence[Size], window: Window, direction: int) -> Shape:
    return tuple(at + direction * window[axis][0] if axis in window else at for axis, at in enumerate(index))


def compute_only_what_is_read(graph: Graph) -> Graph:
    """f(x)[window] == f(x[window]) along the axes that f treats one position at a time."""
    known = sizes.symbols_of(size for value in graph.inputs for size in value.shape)
    windows = _windows(graph, known)
    if not windows:
        return graph
    parts: dict[Value, Value] = {}

    def read(old: Value, new: Value, view: p.View, window: Window) -> Value:
        """A window of a view of a value, of which only a part may have been computed."""
        held = windows.get(old.node, {}) if old.node else {}
        shape = _shape_within(view.shape, window)
        return shaping.view(parts.get(old, new), shape, lambda *at: _moved(view.at(_moved(at, window, 1)), held, -1))

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        primitive, window = node.primitive, windows.get(node, {})
        if isinstance(primitive, p.View) and node.inputs[0] in parts:
            part = read(node.inputs[0], inputs[0], primitive, window)
            if not window:
                return [part]
            parts[node.output] = part
        elif window:
            log_rewrite("compute_only_what_is_read", node.origin)
            operands = []
            for number, (old, new) in enumerate(zip(node.inputs, inputs, strict=True)):
                whole = p.View(old.shape, tuple(axis.size for axis in p.AXES[: old.rank]))
                operands.append(read(old, new, whole, _needed_of(node, number, window, known)))
            if isinstance(primitive, p.Reshape):
                primitive = p.Reshape(_shape_within(primitive.shape, window))
            parts[node.output] = emit(primitive, *operands)
        return None

    return retrace(_with_checks_first(graph, known), visit)


def _with_checks_first(graph: Graph, known: frozenset[Symbol]) -> Graph:
    """A window is now read earlier than before, so the checks that keep it in range must come earlier still."""

    def ordered(node: Node) -> Node:
        if not isinstance(node.primitive, p.If):
            return node
        then, otherwise = (_with_checks_first(body, known) for body in node.primitive.bodies)
        return replace(node, primitive=replace(node.primitive, then=then, otherwise=otherwise))

    nodes = sorted(
        graph.nodes, key=lambda node: not (isinstance(node.primitive, p.Require) and node.symbols() <= known)
    )
    return Graph(graph.inputs, tuple(map(ordered, nodes)), graph.outputs)
