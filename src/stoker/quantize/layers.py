"""The nodes of a source graph that can multiply in 8 bits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir

from stoker.ir.dtypes import FLOAT32, Array
from stoker.onnx.definitions import node_name
from stoker.onnx.trial import Facts
from stoker.quantize.joins import Step

_LEAST_DEPTH, _LEAST_STEM_DEPTH = 16, 128
_MOST_STEM_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """A Conv, Gemm or MatMul of an activation by constant float32 weights."""

    node: onnx_ir.Node
    activation: str
    rank: int
    weights: Array
    bias: Array | None

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def channel_axis(self) -> int:
        """The activation's axis that the weights sum over."""
        return 1 if self.is_conv else self.rank - 1

    @property
    def output_axis(self) -> int:
        """The weights' axis that runs over the outputs."""
        return 0 if self.is_conv or self.node.attributes.get_int("transB", 0) == 1 else 1

    @property
    def blocks(self) -> Array:
        """The weights as `[groups, outputs of a group, inputs of a group, taps]`."""
        weights, groups = np.moveaxis(self.weights, self.output_axis, 0), self.node.attributes.get_int("group", 1)
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)

    def from_blocks(self, blocks: Array) -> Array:
        shape = np.moveaxis(self.weights, self.output_axis, 0).shape
        return np.ascontiguousarray(np.moveaxis(blocks.reshape(shape), 0, self.output_axis))

    @property
    def channels(self) -> int:
        groups, _, inputs, _ = self.blocks.shape
        return int(groups * inputs)

    def gains_from_bytes(self, device: str) -> bool:
        """With few channels, converting them costs more than multiplying saves, but for a large window on a CPU."""
        depth = self.channels * self.blocks.shape[3]
        if self.channels <= _MOST_STEM_CHANNELS:
            return bool(device == "cpu" and self.channels > 1 and depth >= _LEAST_STEM_DEPTH)
        return bool(depth >= _LEAST_DEPTH)


def find_layers(model: onnx_ir.Model, facts: Mapping[str, Facts]) -> list[QuantizedLayer]:
    return [layer for node in model.graph.all_nodes() if (layer := _layer_at(node, facts)) is not None]


def _layer_at(node: onnx_ir.Node, facts: Mapping[str, Facts]) -> QuantizedLayer | None:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain:
        return None
    names = [value.name or "" for value in node.inputs if value is not None]
    if not all(name in facts for name in names):
        return None
    x, w, *rest = (facts[name] for name in names)
    attributes = node.attributes
    is_plain = attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
    if not is_plain or attributes.get_int("transA", 0) != 0 or x.dtype != FLOAT32 or x.constant is not None:
        return None
    if w.constant is None or not w.constant.size or any(bias.constant is None for bias in rest):
        return None
    if (node.op_type != "Conv" and w.constant.ndim != 2) or not np.isfinite(w.constant).all():
        return None
    return QuantizedLayer(node, names[0], len(x.shape), w.constant, rest[0].constant if rest else None)


def activations(values: Iterable[onnx_ir.Value | None], facts: Mapping[str, Facts]) -> list[str]:
    """The names of those that hold float32 numbers which are known only at run time."""
    names = (value.name or "" for value in values if value is not None and value.name in facts)
    return [name for name in names if facts[name].dtype == FLOAT32 and facts[name].constant is None]


def steps_of(model: onnx_ir.Model, facts: Mapping[str, Facts]) -> list[Step]:
    return [
        Step(node_name(node), node.op_type, activations(node.inputs, facts), activations(node.outputs, facts))
        for node in model.graph.all_nodes()
    ]


def has_quantized_nodes(model: onnx_ir.Model) -> bool:
    nodes = model.graph.all_nodes()
    return any(
        node.op_type.startswith("QLinear") or node.op_type.endswith(("uantizeLinear", "Integer")) for node in nodes
    )


def is_never_negative(value: onnx_ir.Value, facts: Mapping[str, Facts]) -> bool:
    """Whether the graph alone shows that a tensor has no use for a sign bit."""
    while (node := value.producer()) is not None and node.inputs and node.inputs[0] is not None:
        if node.op_type in ("Relu", "Sigmoid", "Softmax", "HardSigmoid", "Abs", "Exp"):
            return True
        if node.op_type == "Clip":
            bound = facts.get(node.inputs[1].name or "") if len(node.inputs) > 1 and node.inputs[1] else None
            low = node.attributes.get_float("min", -1.0) if bound is None else bound.constant
            return low is not None and bool(np.all(np.asarray(low) >= 0))
        if node.op_type not in ("MaxPool", "AveragePool", "GlobalAveragePool", "Flatten", "Reshape", "Transpose"):
            break
        value = node.inputs[0]
    return False
