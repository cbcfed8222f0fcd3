"""Turns an element of a value into a scalar expression over the values that are in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.dtypes import ARITHMETIC, BOOL, HALVES, INT64, INTEGERS, UINT8, working_dtype
from stoker.ir.folding import known_formula
from stoker.ir.graph import Node, Value
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Placement
from stoker.loops.scalars import (
    Apply,
    Checked,
    Fault,
    Literal,
    Lookup,
    Position,
    Reduction,
    Scalar,
    apply,
    convert,
    literal,
    position,
)
from stoker.optimize import indexing


class Lowering:
    """The expressions of one kernel. A result has the `working_dtype` of its value.

    `locate` says where a value lies, or gives None for one to compute here. `given` values have a fixed expression.
    """

    def __init__(
        self,
        locate: Callable[[Value], Placement | None],
        axes: Sequence[Symbol] = (),
        given: Mapping[Value, Scalar] | None = None,
    ) -> None:
        self._locate = locate
        self._reductions = indexing.ReductionAxes(axes)
        self.given = dict(given or {})
        self._known: dict[tuple[Value, Shape, Size], Scalar] = {}
        self.nodes: dict[Node, None] = {}
        """The nodes that were computed, operands first."""

    def at(self, value: Value, index: Sequence[Size], mask: Size = 1) -> Scalar:
        """The element at `index`, which need be in range only where `mask` is 1."""
        if value in self.given:
            return self.given[value]
        key = value, indexing.broadcast_index(value, index), mask
        if key not in self._known:
            self._known[key] = self._fetch(*key)
        return self._known[key]

    def elements(self) -> list[tuple[Value, Shape, Scalar]]:
        """All that have been read so far."""
        return [(value, index, element) for (value, index, _), element in self._known.items()]

    def _fetch(self, value: Value, index: Shape, mask: Size) -> Scalar:
        dtype = working_dtype(value.dtype)
        if mask == 0 or value.count == 0:
            return literal(0, dtype)
        if value.array is not None and (value.array.size == 1 or not any(value.array.strides)):
            element = value.array[(slice(1),) * value.rank].reshape(())
            return literal(element if value.dtype in ARITHMETIC else element.view(dtype), dtype)
        placement = self._locate(value)
        if placement is not None:
            return convert(scalars.load(placement.buffer, placement.at(index), mask), dtype)
        assert value.node is not None
        return self.compute(value.node, index, mask)

    def compute(self, node: Node, index: Shape, mask: Size = 1) -> Scalar:
        """The node's own element, even if its value is in memory."""
        result = self._compute(node, index, mask)
        self.nodes[node] = None
        return result

    def _compute(self, node: Node, index: Shape, mask: Size) -> Scalar:
        primitive, dtype = node.primitive, working_dtype(node.output.dtype)
        match primitive:
            case p.Index():
                return position(primitive.at(index), dtype)
            case p.Sizes(elements):
                offset = sizes.dot(index, sizes.strides_of(node.output.shape))
                chosen = elements[0]
                for number, element in enumerate(elements[1:], 1):
                    chosen = sizes.select(sizes.equal(offset, number), element, chosen)
                return position(chosen, dtype)
            case p.View() | p.Reshape():
                return self.at(node.inputs[0], indexing.source_index(node, index), mask)
            case p.Map(op):
                return _map(op, node, [self.at(value, index, mask) for value in node.inputs])
            case p.Ensure(message):
                value, condition = (self.at(value, index, mask) for value in node.inputs)
                return _checked(value, condition, mask, Fault(node.origin.nodes, message))
            case p.Pad() | p.Concat():
                *others, (last, at, inside) = indexing.pieces(node, index)
                result = self.at(last, at, mask * inside)
                for part, at, inside in reversed(others):
                    result = scalars.choose(inside, self.at(part, at, mask * inside), result)
                return result
            case p.Gather():
                looked_up, is_possible = self.look_up(node, node.inputs[1:], index, mask)
                return self.at(node.inputs[0], looked_up, mask * is_possible) if is_possible != 0 else literal(0, dtype)
            case p.Reduce(op, reduced):
                (x,) = node.inputs
                if any(x.shape[axis] == 0 for axis in reduced):
                    return literal(identity_of(op, dtype), dtype)
                axes, inner = self._reductions.spread(x, reduced, index)
                # A reduction is one value for a whole row, so it sheds a mask that may vary along the row.
                inside = sizes.product(map(sizes.in_range, index, node.output.shape)) if mask != 1 else 1
                return Reduction(dtype, op, axes, self.at(x, inner, inside))
        raise AssertionError(f"{primitive} is never computed inside another kernel")

    def look_up(self, node: Node, indices: Sequence[Value], index: Shape, mask: Size) -> tuple[Shape, Size]:
        """The position that a `Gather` or `Scatter` addresses, kept in range, and whether any position is in range."""
        found: list[Size] = []
        is_possible: Size = 1
        table = node.inputs[0]
        for axis, (value, extent) in enumerate(zip(indices, table.shape, strict=True)):
            formula = known_formula(value, index)
            if formula is not None and sizes.within(formula, extent):
                found.append(formula)
                continue
            raw = self.at(value, index, mask)
            if _is_clipped_to(raw, extent) or _is_code_below(raw, extent):
                found.append(Lookup(raw, extent).size)
                continue
            zero, length = literal(0, INT64), position(extent, INT64)
            wrapped = apply("where", apply("lt", raw, zero), apply("add", raw, length), raw)
            is_valid = apply("and", apply("le", zero, wrapped), apply("lt", wrapped, length))
            owner = f"'{table.names[0]}'" if table.names else "its data"
            fault = Fault(node.origin.nodes, f"an index is out of range for axis {axis} (length {extent}) of {owner}")
            found.append(Lookup(_checked(apply("where", is_valid, wrapped, zero), is_valid, mask, fault), extent).size)
            is_possible = is_possible * sizes.less(0, extent)
        return tuple(found), is_possible


def _is_clipped_to(index: Scalar, extent: Size) -> bool:
    """Whether it is `min(max(x, low), high)` with limits in range, and so needs no check."""

    def limit(scalar: Scalar) -> Size | None:
        return (
            int(scalar.value) if isinstance(scalar, Literal) else scalar.size if isinstance(scalar, Position) else None
        )

    match index:
        case Apply(op="min", arguments=(Apply(op="max", arguments=(_, low)), high)):
            return all((size := limit(each)) is not None and sizes.within(size, extent) for each in (low, high))
    return False


def _is_code_below(index: Scalar, extent: Size) -> bool:
    """Whether it is a byte, or the low bits of a word, that cannot reach the extent."""
    match index:
        case Apply(op="cast", arguments=(x,)) if x.dtype in INTEGERS and index.dtype == INT64:
            return _is_code_below(x, extent)
        case Apply(op="and", arguments=(_, Literal() as mask)):
            return sizes.within(int(mask.value), extent)
    return index.dtype == UINT8 and sizes.within(255, extent)


def _checked(value: Scalar, condition: Scalar, mask: Size, fault: Fault) -> Scalar:
    return Checked(value.dtype, value, scalars.choose(mask, condition, literal(True, BOOL)), fault)


def _map(op: str, node: Node, operands: Sequence[Scalar]) -> Scalar:
    source, target = node.inputs[0].dtype, node.output.dtype
    if op == "cast":
        return convert(convert(convert(operands[0], working_dtype(target)), target), working_dtype(target))
    if op == "bitcast":
        x = convert(operands[0], source) if source in HALVES else operands[0]
        bits = target if target in HALVES else working_dtype(target)
        return convert(x if x.dtype == bits else Apply(bits, "bitcast", (x,)), working_dtype(target))
    return Apply(target, op, tuple(operands)) if op == "to_float8" else apply(op, *operands)
