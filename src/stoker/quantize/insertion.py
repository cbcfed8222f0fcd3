"""Writes Q/DQ nodes into a copy of the source graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir

from stoker.ir.dtypes import FLOAT32, UINT8
from stoker.ir.low_precision import FLOAT8
from stoker.onnx.definitions import node_name
from stoker.onnx.writing import GraphBuilder
from stoker.quantize.encodings import Encoding, quantize_weights
from stoker.quantize.layers import QuantizedLayer
from stoker.quantize.nesting import values_of
from stoker.quantize.statistics import Channels

OPSETS = {UINT8: 13, FLOAT8: 19}
"""The first in which Q/DQ nodes take each type, with a scale for each channel."""
_PIN = "stoker.precision"
_READS_BYTES_TOO = ("Add", "Sum")


@dataclass(frozen=True, eq=False)
class Group:
    """The layers that read one activation as bytes."""

    layers: tuple[QuantizedLayer, ...]
    encoding: Encoding
    channels: Channels | None = None
    noise: float = 0.0
    """An estimate of the variance that rounding adds to their outputs, as a share of their own."""


def insert_quantization(
    model: onnx_ir.Model, groups: Sequence[Group], *, in_pairs: bool
) -> tuple[onnx_ir.Model, dict[str, Any]]:
    """The quantised model, and for each of its byte activations the source tensor that it encodes, and how."""
    copy = model.clone()
    version = max(model.opset_imports.get("", 0), *(OPSETS[group.encoding.dtype] for group in groups))
    copies = dict(zip(model.graph.all_nodes(), copy.graph.all_nodes(), strict=True))
    writer = _Writer(copy, copies, version, in_pairs)
    for group in groups:
        writer.quantize(group)
    copy.graph.sort()
    for graph in copy.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
                del graph.initializers[name]
    return copy, writer.encodings


class _Writer(GraphBuilder):
    def __init__(
        self, model: onnx_ir.Model, copies: Mapping[onnx_ir.Node, onnx_ir.Node], version: int, in_pairs: bool
    ) -> None:
        self._values = {value.name or "": value for graph in model.graphs() for value in values_of(graph)}
        super().__init__([*self._values, *map(node_name, copies)])
        self.encodings: dict[str, Any] = {}
        self._copies, self._version, self._in_pairs = copies, version, in_pairs

    def quantize(self, group: Group) -> None:
        first, encoding = group.layers[0], group.encoding
        readers = [self._copies[layer.node] for layer in group.layers]
        self.prefix = x = first.activation
        others = [use for use in self._values[x].uses() if use.node not in readers]
        others = [use for use in others if use.node.graph is readers[0].graph]
        if encoding.gain is not None:
            x = self.op("Mul", x, self.constant(encoding.along_axis(encoding.gain, first.rank)))
        scaling = self.constant(encoding.step, FLOAT32), self.constant(encoding.zero_point, encoding.dtype)
        codes = self.op("QuantizeLinear", x, *scaling)
        x = self.op("DequantizeLinear", codes, *scaling)
        self.encodings[codes] = {"source": first.activation, **encoding.to_json()}
        for layer, node in zip(group.layers, readers, strict=True):
            self._connect(node, 0, x)
            self._quantize_weights(layer, node, group)
        # A shortcut that reads the bytes too spares a convolutional network a float copy of every block's output.
        # A transformer's residual stream has outliers, and stays as it is. So does any in FP8, which has four digits.
        is_shortcut = all(n.op_type in _READS_BYTES_TOO and _PIN not in n.metadata_props for n, _ in others)
        if others and is_shortcut and encoding.dtype != FLOAT8 and all(layer.is_conv for layer in group.layers):
            if encoding.gain is not None:
                x = self.op("Mul", x, self.constant(encoding.along_axis(1 / encoding.gain, first.rank)))
            for node, place in others:
                self._connect(node, place, x)

    def _quantize_weights(self, layer: QuantizedLayer, node: onnx_ir.Node, group: Group) -> None:
        weights = quantize_weights(layer, group.encoding, group.channels, in_pairs=self._in_pairs)
        self.prefix = node.name = node_name(layer.node)
        operands = map(self.constant, (weights.codes, weights.steps, np.zeros(len(weights.steps), weights.codes.dtype)))
        self._connect(node, 1, self.op("DequantizeLinear", *operands, axis=layer.output_axis))
        node.metadata_props.pop(_PIN, None)  # The Q/DQ nodes now say it, and a pin would keep them from fusing.
        if not weights.correction.any():
            return
        if node.op_type != "MatMul":
            node.resize_inputs(3)
            self._connect(node, 2, self.constant(weights.correction + (0 if layer.bias is None else layer.bias)))
            return
        # The corrected product takes over the name of the tensor that it stands for.
        (product,) = node.outputs
        uses, wanted = list(product.uses()), product.name or ""
        corrected = self._written(node, self.op("Add", wanted, self.constant(weights.correction)))
        product.name, corrected.name = self.fresh("uncorrected"), wanted
        corrected.type, corrected.shape, self._values[wanted] = product.type, product.shape, corrected
        for user, place in uses:
            user.replace_input_with(place, corrected)
        assert node.graph is not None
        node.graph.outputs[:] = [corrected if output is product else output for output in node.graph.outputs]

    def _written(self, beside: onnx_ir.Node, name: str) -> onnx_ir.Value:
        assert isinstance(beside.graph, onnx_ir.Graph)
        self.move_into(beside.graph, self._values, self._version)
        return self._values[name]

    def _connect(self, node: onnx_ir.Node, place: int, name: str) -> None:
        node.replace_input_with(place, self._written(node, name))
