"""Chooses the type in which each float is stored and multiplied. Kernels compute in float32 whatever is chosen."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from stoker.ir import encoded, functions, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALVES, DType, working_dtype
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.storage import fits_exactly
from stoker.ir.trace import emit, retrace
from stoker.optimize.flow import is_anchor, upstream_of, users_of, viewed, views_behind
from stoker.optimize.precision_ranges import Range, Ranges
from stoker.optimize.precision_sensitivity import (
    before_steep_outputs,
    indices_and_phases,
    spectra,
    steep_depthwise_filters,
)
from stoker.optimize.widths import Widths

_TYPES = {"fp32": FLOAT32, "tf32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}
_MOST_SHALLOW_TERMS = 512
"""A product that sums no more terms is bound by memory, and gains little from tensor cores."""


def choose_widths(
    graph: Graph, precision: str, device: str, peaks: Mapping[str, float] | None = None
) -> tuple[Graph, Widths]:
    """The widths for a precision, and the graph that they are for.

    `peaks` are the largest magnitudes that samples gave to source tensors. Around layers of 8 bits, which the graph
    spells out itself, a GPU stores FP16 and a CPU float32.
    """
    default = _TYPES.get(precision, FLOAT16 if device == "cuda" else FLOAT32)
    is_plain = default == FLOAT32 and not any(
        node.origin.pins.precision or node.origin.pins.output_type or any(x.dtype in HALVES for x in node.outputs)
        for node in graph.walk()
    )
    if is_plain:
        return graph, Widths()
    if any(value.dtype == FLOAT16 for node in graph.walk() for value in node.outputs):
        graph = _with_wide_statistics(graph)
    widths = _Chosen(graph, default, device, peaks or {})
    if widths.rounded_operands or widths.forced:
        graph = retrace(graph, widths.spell_out_rounding)
        widths = _Chosen(graph, default, device, peaks or {})
    return graph, widths


def _with_wide_statistics(graph: Graph) -> Graph:
    """In a model that is stored in FP16, keep a sum of squares and the like in float32 until it is back in range.

    An operator such as ReduceMean sums in float32 and ends with a cast. A model's own Cast node still rounds.
    """
    ranges = Ranges(graph, {})
    wide: dict[Value, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        primitive = node.primitive
        if not isinstance(primitive, p.Map | p.View | p.Reshape | p.Reduce):
            return None
        old, op = node.output, primitive.op if isinstance(primitive, p.Map) else None
        source = node.inputs[0].node
        ends_operator = (
            op == "cast" and inputs[0].dtype == FLOAT32 and source is not None and source.origin == node.origin
        )
        if op == "bitcast" or not (ends_operator or any(x in wide for x in node.inputs)):
            return None
        operands = [
            wide[x] if x in wide else functions.cast(new, working_dtype(new.dtype))
            for x, new in zip(node.inputs, inputs, strict=True)
        ]
        if isinstance(primitive, p.Map):
            primitive = p.Map(primitive.op, working_dtype(primitive.dtype))
        result = functions.cast(operands[0], working_dtype(old.dtype)) if op == "cast" else emit(primitive, *operands)
        if old.dtype == FLOAT16 and ranges[old] is Range.UNBOUNDED:
            wide[old] = result
        return [functions.cast(result, old.dtype)]

    return retrace(graph, visit)


def _shared_sums(graph: Graph) -> set[Value]:
    """An anchor's results that are added to every row of a tensor. They are few, and a bias may cancel most of them."""
    additions = (node for node in graph.walk() if isinstance(node.primitive, p.Map) and node.primitive.op == "add")
    return {
        x
        for node in additions
        for x in node.inputs
        if x.node is not None and is_anchor(x.node) and x.shape != node.output.shape
    }


def _is_shallow(anchor: Node) -> bool:
    if isinstance(anchor.primitive, p.Attention):
        return False
    weights = anchor.inputs[1].shape
    terms = sizes.product(weights[1:]) if isinstance(anchor.primitive, p.Conv) else weights[-2]
    return sizes.at_most(terms, _MOST_SHALLOW_TERMS)


def _is_elementwise(node: Node | None) -> bool:
    return node is not None and isinstance(node.primitive, p.Map)


def _rounded(x: Value, dtype: DType) -> Value:
    return functions.cast(functions.cast(x, dtype), x.dtype)


class _Chosen(Widths):
    """Only activations on their way to a product are narrowed. So a detector's box arithmetic, for one, never is."""

    def __init__(self, graph: Graph, default: DType, device: str, peaks: Mapping[str, float]) -> None:
        self._default, self._device = default, device
        self._ranges = Ranges(graph, peaks)
        self._leading = upstream_of(graph, is_anchor, lambda _: True)
        self._spectra = spectra(graph)
        self._magnified = before_steep_outputs(graph, self._leading) if default == FLOAT16 else set()
        self._exact = steep_depthwise_filters(graph, self._leading) if default == FLOAT16 else set()
        anchors = [node for node in graph.walk() if is_anchor(node)]
        self._multipliers = {node: self._multiplier(node) for node in anchors if node.inputs[0].dtype in FLOATS}
        self._operands: dict[Value, DType] = {}
        users = users_of(graph) if BFLOAT16 in self._multipliers.values() else {}
        for node, dtype in self._multipliers.items():
            # An epilogue may end in any of an operand's views, and that one is then stored.
            views = [views_behind(operand) for operand in node.inputs[:3]]
            for x in itertools.chain(*views):
                self._operands[x] = dtype if self._operands.get(x, dtype) == dtype else FLOAT32
            # What a shortcut reads too keeps its bits, and the product gets a copy.
            readers = (user for x in views[0] for user in users.get(x, ()))
            has_stream = isinstance(node.primitive, p.MatMul) or default == FLOAT16
            if dtype == BFLOAT16 and has_stream and any(map(_is_elementwise, readers)):
                self._operands.update(dict.fromkeys(views[0], FLOAT32))
        self._precise = (
            indices_and_phases(graph, self._operands) | self._spectra | self._magnified | _shared_sums(graph)
        )
        self.forced = {
            value: pinned
            for node in graph.walk()
            for value in node.outputs
            if (pinned := self._pinned_type(value)) is not None and pinned in HALVES and not node.primitive.bodies
        }
        """The outputs of source nodes that are pinned to 16 bits. They are rounded even if they are never stored."""
        self.rounded_operands = {
            (node, x)
            for node, dtype in self._multipliers.items()
            for x in node.inputs[:3]
            if self.multiplied(node, x) != dtype != x.dtype and self.stored(viewed(x)) != dtype and x not in self._exact
            if x.array is None or x.dtype != FLOAT32 or not fits_exactly(x.array, dtype)
        }
        """What a GPU would round to FP16 on its way into a multiplier, where a CPU multiplies in float32."""

    def stored(self, value: Value) -> DType:
        node = value.node
        if node is None or value.dtype not in (FLOAT32, FLOAT16) or encoded.is_decoded(value):
            return value.dtype
        if (pinned := self._pinned_type(value)) is not None:
            return pinned
        if self._ranges[value] is Range.UNBOUNDED and self._wanted(node) == FLOAT16:
            return FLOAT32
        if value.dtype == FLOAT16 or (value in self._precise and value not in self._operands):
            return value.dtype
        wanted = self._wanted(node)
        if value in self._operands:
            needed = BFLOAT16 if wanted == FLOAT16 and self._ranges[value] is Range.PRODUCT else wanted
            return needed if self._operands[value] == needed else FLOAT32
        # With 8 bits, bfloat16 is too coarse for a residual stream, so it holds only what is multiplied.
        is_activation = self._ranges[value] is Range.ACTIVATION and value in self._leading
        # A lone vector, such as a run-time scale, saves no time in FP16 and may be too small for it.
        is_vector = isinstance(value.count, int) and value.count in (1, *value.shape)
        return FLOAT16 if wanted == FLOAT16 and is_activation and not is_vector else FLOAT32

    def is_coarse(self, value: Value) -> bool:
        is_half = value.node is not None and (self._pinned_type(value) or self._wanted(value.node)) in HALVES
        return is_half and value in self._leading and (value not in self._precise or value in self._operands)

    def multiplied(self, anchor: Node, operand: Value) -> DType:
        dtype = self._multipliers.get(anchor, operand.dtype)
        is_native = self._device == "cuda" or dtype == self._default == BFLOAT16
        return FLOAT32 if dtype in HALVES and (not is_native or operand in self._exact) else dtype

    def rounded_to(self, anchor: Node) -> DType:
        return self._multipliers.get(anchor, anchor.inputs[0].dtype)

    def spell_out_rounding(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive.bodies or len(node.outputs) != 1:
            return None
        operands = (
            _rounded(new, self._multipliers[node]) if (node, old) in self.rounded_operands else new
            for old, new in zip(node.inputs, inputs, strict=True)
        )
        result = emit(node.primitive, *operands)
        return [_rounded(result, self.forced.get(node.output, result.dtype))]

    def _wanted(self, node: Node) -> DType:
        own = node.outputs[0].dtype
        return _TYPES.get(node.origin.pins.precision or "", self._default if own == FLOAT32 else own)

    def _multiplier(self, anchor: Node) -> DType:
        if anchor.output.dtype not in (FLOAT32, *HALVES):
            return anchor.output.dtype
        wanted = self._wanted(anchor)
        if anchor.origin.pins.precision or wanted == FLOAT32:
            return wanted
        if wanted == FLOAT16 and not self._ranges.fits_multiplier(anchor):
            return FLOAT32
        if anchor.output.dtype != FLOAT32:
            return wanted  # The model has rounded its operands itself.
        if anchor.output in self._spectra or (anchor.inputs[0] in self._magnified and _is_shallow(anchor)):
            return FLOAT32
        if wanted == FLOAT16 and any(self._ranges[x] is Range.PRODUCT for x in anchor.inputs[:3]):
            # BF16 has float32's range at FP16's speed. It is too coarse for the scores of an attention.
            return FLOAT32 if isinstance(anchor.primitive, p.Attention) else BFLOAT16
        return wanted

    @staticmethod
    def _pinned_type(value: Value) -> DType | None:
        """The type that a pin gives to a source node's output. What a node computes on the way there is not pinned."""
        if value.node is None or not value.names or value.dtype not in (FLOAT32, *HALVES):
            return None
        pins = value.node.origin.pins
        return _TYPES.get(pins.output_type or pins.precision or "")
