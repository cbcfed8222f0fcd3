"""Judges, with or without samples, which values of a graph could leave FP16's range."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Mapping

import numpy as np

from stoker.ir import encoded
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOATS, INT32, Array
from stoker.ir.graph import Graph, Node, Value
from stoker.optimize.flow import is_anchor, viewed
from stoker.optimize.precision_bounds import Bounds, bounds_of_result

FP16_MAX = float(np.finfo(np.float16).max)
_SAFE_PEAK = FP16_MAX / 4
"""Samples do not show the worst case, so a measured peak must leave this much room."""
_LARGE_FACTOR = 1 << 10
_LARGEST_GATE = 64
"""A factor that cannot exceed this only lets an activation through, or holds it back."""
_NORMALISED = Bounds(-8, 8)
_SMALLEST_WEIGHT = float(np.finfo(np.float16).smallest_normal)
_LARGEST_CODE = 255
_BOUNDING = frozenset({"tanh", "sigmoid", "erf", "sin", "cos", "atan", "log"})
_known_extremes: weakref.WeakKeyDictionary[Value, tuple[float, float]] = weakref.WeakKeyDictionary()


class Range(enum.IntEnum):
    CONSTANT = 0
    """A constant of moderate size."""
    PRECISE = 1
    """In range, but worth its digits: an input, a count, a coordinate."""
    ACTIVATION = 2
    """What flows between products and normalisations. A trained network keeps it in range."""
    PRODUCT = 3
    """A product or quotient of two activations, or what is computed from one and not yet normalised."""
    UNBOUNDED = 4
    """A square, an exponential, a mask of huge numbers, or whatever is computed from them and not yet normalised."""


def _extremes(constant: Value) -> tuple[float, float]:
    """Widths are chosen several times in a build, and a pass over all weights is slow."""
    if constant not in _known_extremes:
        assert constant.array is not None
        _known_extremes[constant] = float(constant.array.min()), float(constant.array.max())
    return _known_extremes[constant]


def _peak(array: Array) -> float:
    return max(abs(float(array.min())), abs(float(array.max()))) if array.size else 0.0


def _is_sum_of_bytes(value: Value) -> bool:
    """Whether this is a product of 8-bit operands that has yet to be scaled."""
    while (node := viewed(value).node) is not None and isinstance(node.primitive, p.Map):
        if node.output.dtype != INT32 and (node.primitive.op != "cast" or node.inputs[0].dtype != INT32):
            return False
        value = node.inputs[0]
    return node is not None and is_anchor(node) and node.inputs[0].dtype.itemsize == 1


class Ranges:
    """The `Range` of each float in a graph. `peaks` are the largest magnitudes that samples gave to source tensors."""

    def __init__(self, graph: Graph, peaks: Mapping[str, float]) -> None:
        # What an engine stores is often a nameless arrangement of source tensors.
        self._peaks: dict[Value, float] = {}
        for value in (*graph.inputs, *(value for node in graph.walk() for value in node.outputs)) if peaks else ():
            for name in peaks.keys() & value.names:
                self._peaks[viewed(value)] = max(peaks[name], self._peaks.get(viewed(value), 0))
        self._known: dict[Value, Range] = {}
        self._bounds: dict[Value, Bounds] = {}
        self._statistics: set[Value] = set()
        self._decoded: set[Value] = set()
        for value in graph.inputs:
            self._known[value] = self._measured(value, Range.PRECISE)
        self._judge(graph)

    def _judge(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.primitive, p.Loop):
                self._judge_rounds(node.primitive.body, node.inputs)
            else:
                for body in node.primitive.bodies:
                    self._judge(body)
            is_statistic = isinstance(node.primitive, p.Reduce) or any(
                x in self._statistics and x.count == y.count for x in node.inputs for y in node.outputs
            )
            for value in node.outputs:
                if is_statistic and not is_anchor(node):
                    self._statistics.add(value)
                if value.dtype in FLOATS:
                    self._bounds[value] = bounds_of_result(node, self._bounds_of)
                    if encoded.is_decoded(value):
                        self._decoded.add(value)
                    else:
                        self._known[value] = self._measured(value, self._of_result(node))

    def _judge_rounds(self, body: Graph, initial: tuple[Value, ...]) -> None:
        """A carried value is as wide as what any round gives it."""
        carried = {x: max(self[x], self[first]) for x, first in zip(body.inputs, initial, strict=True)}
        while True:
            self._known.update(carried)
            self._judge(body)
            carried = {x: self[y] for x, y in zip(body.inputs, body.outputs, strict=False) if self[y] > self[x]}
            if not carried:
                return

    def _bounds_of(self, value: Value) -> Bounds:
        if value not in self._bounds and value.array is not None and value.array.size:
            self._bounds[value] = Bounds(*_extremes(value))
        return self._bounds.get(value, Bounds())

    def __getitem__(self, value: Value) -> Range:
        if value not in self._known and self._is_constant(value) and value.dtype in FLOATS:
            self._known[value] = Range.CONSTANT if self._peak_of(value) <= FP16_MAX else Range.UNBOUNDED
        return self._known.get(value, Range.PRECISE)

    def _is_constant(self, value: Value) -> bool:
        return value.array is not None or value in self._decoded

    def _peak_of(self, constant: Value) -> float:
        """Encoded weights are decoded only if their bounds come near an end of FP16's range."""
        bound = self._bounds_of(constant).peak
        if constant.array is None and not _SMALLEST_WEIGHT * _LARGEST_CODE <= bound <= FP16_MAX:
            array = encoded.derived_array(constant)
            assert array is not None
            self._bounds[constant] = Bounds(-_peak(array), _peak(array))
        if constant.array is None:
            return self._bounds_of(constant).peak
        return max(map(abs, _extremes(constant))) if constant.array.size else 0.0

    def fits_multiplier(self, anchor: Node) -> bool:
        """Whether an anchor's operands keep their meaning in FP16. An attention's bias is never narrowed."""
        operands = anchor.inputs[:3]
        vanishes = any(self._is_constant(x) and 0 < self._peak_of(x) < _SMALLEST_WEIGHT for x in operands)
        return not vanishes and all(self[x] is not Range.UNBOUNDED for x in operands)

    def _measured(self, value: Value, judged: Range) -> Range:
        peak = self._peaks.get(value)
        if peak is None:
            return judged
        if not peak <= _SAFE_PEAK:
            return Range.UNBOUNDED
        # A statistic stays wide whatever its peak, since it may as well be too small for FP16.
        return judged if value in self._statistics else min(judged, Range.ACTIVATION)

    def _widest(self, values: tuple[Value, ...]) -> Range:
        return max((self[x] for x in values if x.dtype in FLOATS), default=Range.PRECISE)

    def _of_result(self, node: Node) -> Range:
        if _is_sum_of_bytes(node.outputs[0]):
            return Range.UNBOUNDED
        if is_anchor(node):
            return max(Range.PRODUCT if self._has_no_weights(node) else Range.ACTIVATION, self._widest(node.inputs[:3]))
        match node.primitive:
            case p.Map(op):
                return self._of_map(op, node)
            case p.Reduce("add" | "mul") | p.PrefixScan("add" | "mul"):
                return Range.UNBOUNDED
            case p.Pad():
                return self[node.inputs[0]] if self._is_pooling_pad(node) else self._widest(node.inputs)
            case p.Gather() if self._is_constant(node.inputs[0]):
                return max(Range.ACTIVATION, self[node.inputs[0]])
            case p.If() | p.Loop():
                return self._widest(tuple(value for body in node.primitive.bodies for value in body.outputs))
        return self._widest(node.inputs)

    def _has_no_weights(self, anchor: Node) -> bool:
        """Whether it multiplies two activations, as a Gram matrix does. An attention's softmax bounds its own."""
        x, w = map(viewed, anchor.inputs[:2])
        if isinstance(anchor.primitive, p.Attention) or self._is_constant(x) or self._is_constant(w):
            return False
        if w.node is None and w is not x:
            return False
        return all(self._bounds_of(operand).peak > _LARGEST_GATE for operand in (x, w))

    def _may_grow(self, node: Node, *, divides: bool) -> bool:
        """Whether neither factor is a constant, a gate, or an input that is broadcast, as masks and tables are."""
        first, last = node.inputs
        broadcast = [self[x] for x in node.inputs if x.count != node.output.count]
        if broadcast == [Range.PRECISE] or any(x.array is not None for x in node.inputs):
            return False
        factors = [self._bounds_of(last).inverse()] if divides else map(self._bounds_of, (first, last))
        return all(factor.peak > _LARGEST_GATE for factor in factors)

    @staticmethod
    def _is_pooling_pad(pad: Node) -> bool:
        fill = pad.inputs[1].array
        return fill is not None and bool(np.isinf(fill))

    def _of_map(self, op: str, node: Node) -> Range:
        first, last = node.inputs[0], node.inputs[-1]
        if op in _BOUNDING:
            return Range.ACTIVATION
        if op in ("exp", "pow") or (op == "mul" and first is last):
            return Range.UNBOUNDED
        if op == "div":
            return self._of_scaled(node, first, last, divides=True)
        if op == "mul":
            is_first_factor = first.array is not None or (
                first in self._statistics and first.count != node.output.count
            )
            return self._of_scaled(node, *((last, first) if is_first_factor else (first, last)), divides=False)
        if self._widest(node.inputs) is Range.PRODUCT and self._bounds_of(node.output).peak <= _SAFE_PEAK:
            return Range.ACTIVATION
        is_guarded = op == "where" and all(viewed(x).array is None for x in node.inputs[1:])
        is_capped = op == "min" and any(self[x] is Range.CONSTANT for x in node.inputs)
        others = self._widest(tuple(x for x in node.inputs if self[x] is not Range.UNBOUNDED))
        if is_capped or (is_guarded and others >= Range.ACTIVATION):
            # Such as ELU, which takes an exponential only where that is small.
            return min(max(others, Range.ACTIVATION), self._widest(node.inputs))
        return self._widest(node.inputs)

    def _of_scaled(self, node: Node, x: Value, factor: Value, *, divides: bool) -> Range:
        is_inverse = divides or self[factor] is Range.UNBOUNDED
        if is_inverse and factor in self._statistics and factor.count != x.count and x.array is None:
            self._bounds[node.output] = _NORMALISED
            return Range.ACTIVATION  # This is what a normalisation, or a softmax, is for.
        if _is_sum_of_bytes(x):
            return Range.ACTIVATION  # Its scale brings it back.
        largest = None
        if factor.array is not None:
            with np.errstate(divide="ignore"):
                largest = _peak(1 / factor.array.astype(np.float64) if divides else factor.array)
        total = viewed(x).node
        is_sum = total is not None and isinstance(total.primitive, p.Reduce) and total.primitive.op == "add"
        if total is not None and is_sum and (divides if largest is None else largest < 1):
            return self[total.inputs[0]]  # A mean.
        is_reciprocal = divides and x.array is not None and self[factor] >= Range.ACTIVATION
        if is_reciprocal or (largest is not None and not largest <= _LARGE_FACTOR):
            return Range.UNBOUNDED
        return max(
            self._widest((x, factor)), Range.PRODUCT if self._may_grow(node, divides=divides) else Range.CONSTANT
        )
