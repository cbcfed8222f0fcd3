"""Models of the opsets before 7, in which broadcasting had other rules, rewritten in opset 7.

ONNX's version converter is shown one node at a time. It lacks a dozen operators, leaves PRelu's slope on the wrong axis
and refuses to broadcast over a free axis, so those nodes are rewritten here.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import onnx
import onnx.parser
import onnx.version_converter
from onnx import helper

from stoker.errors import UnsupportedError

FIRST_OPSET = 7

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
_REWRITTEN = (*_BROADCASTING, "PRelu", "Gemm", "RNN", "GRU", "LSTM", "Cast", "Pad", "Split", "LpPool", "GlobalLpPool")
_OBSOLETE = ("broadcast", "consumed_inputs", "output_sequence")

# `b` with axes of length 1 after its own, as many as put its first under `axis` of `a`. The ranks may be undeclared.
_ALIGNED = """
    aligned (a, b) => (y) {{
        one = Constant<value = int64[1] {{1}}>()
        two = Constant<value = int64[1] {{2}}>()
        axis = Constant<value = int64[1] {{{axis}}}>()
        a_shape = Shape(a)
        b_shape = Shape(b)
        a_rank = Shape(a_shape)
        b_rank = Shape(b_shape)
        end = Add(axis, b_rank)
        gap = Sub(a_rank, end)
        size = Abs(gap)
        twice = Add(gap, size)
        count = Div(twice, two)
        ones = Tile(one, count)
        shape = Concat<axis = 0>(b_shape, ones)
        y = Reshape(b, shape)
    }}
"""
_TILED = """
    tiled (x, tiles, axis) => (y) {
        one = Constant<value = int64[1] {1}>()
        whole_tiles = Cast<to = 7>(tiles)
        whole_axis = Cast<to = 7>(axis)
        count = Reshape(whole_tiles, one)
        before = Reshape(whole_axis, one)
        shape = Shape(x)
        rank = Shape(shape)
        next = Add(before, one)
        after = Sub(rank, next)
        head = Tile(one, before)
        tail = Tile(one, after)
        repeats = Concat<axis = 0>(head, count, tail)
        y = Tile(x, repeats)
    }
"""


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in opset 7 if the model is older, and otherwise the model itself."""
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if not versions or not 0 < versions[-1] < FIRST_OPSET:
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _upgrade_graph(copy.graph, versions[-1])
    for entry in copy.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = FIRST_OPSET
    return copy


def _upgrade_graph(graph: onnx.GraphProto, opset: int) -> None:
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _upgrade_graph(attribute.g, opset)
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        try:
            nodes += _upgraded_nodes(node, opset) if _has_changed(node.domain, node.op_type, opset) else [node]
        except (RuntimeError, LookupError, TypeError, ValueError, onnx.version_converter.ConvertError) as error:
            raise UnsupportedError(
                f"node '{node.name or ''.join(node.output[:1])}' ({node.op_type}) cannot be converted from opset "
                f"{opset}: {str(error).rpartition('failed: ')[2]}\n  Export the model with opset 7 or later."
            ) from error
    del graph.node[:]
    graph.node.extend(nodes)


@functools.cache
def _has_changed(domain: str, name: str, opset: int) -> bool:
    is_standard = domain in ("", "ai.onnx") and onnx.defs.has(name, opset)
    return is_standard and onnx.defs.get_schema(name, FIRST_OPSET).since_version > opset


def _upgraded_nodes(node: onnx.NodeProto, opset: int) -> Iterator[onnx.NodeProto]:
    name, inputs = node.op_type, list(node.input)
    if name == "Tile":
        yield from _called(onnx.parser.parse_graph(_TILED), inputs, list(node.output), node)
        return
    if name not in _REWRITTEN:
        yield from _called(_converted(node, opset), inputs, list(node.output), node)
        return
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    # PRelu's slope runs along the channels. Caffe2 writes the axis -1 for the usual rule.
    axis = 1 if name == "PRelu" else attributes.pop("axis", -1) if name in _BROADCASTING else -1
    if axis >= 0:
        aligned = f"{node.output[0]}/aligned"
        yield from _called(onnx.parser.parse_graph(_ALIGNED.format(axis=axis)), inputs, [aligned], None)
        inputs[1] = aligned
    yield helper.make_node(name, inputs, node.output, node.name, **_respelt(name, attributes))


def _respelt(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if name == "Cast":
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"].decode().upper())
    elif name == "Pad":
        attributes["pads"] = attributes.pop("paddings")
    return {key: value for key, value in attributes.items() if key not in _OBSOLETE}


def _converted(node: onnx.NodeProto, opset: int) -> onnx.GraphProto:
    inputs, outputs = (
        [f"{side}{at}" for at in range(count)] for side, count in (("x", len(node.input)), ("y", len(node.output)))
    )
    alone = helper.make_node(node.op_type, inputs, outputs)
    alone.attribute.extend(node.attribute)
    # Upsample's adapter asks for four axes, and no other one looks.
    operands = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1] * 4) for name in inputs]
    graph = helper.make_graph([alone], "node", operands, [onnx.ValueInfoProto(name=name) for name in outputs])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    return onnx.version_converter.convert_version(model, FIRST_OPSET).graph


def _called(
    graph: onnx.GraphProto, inputs: list[str], outputs: list[str], original: onnx.NodeProto | None
) -> Iterator[onnx.NodeProto]:
    """The graph's nodes between these tensors. The last takes the name of the node that they replace."""
    ends = (*graph.input[: len(inputs)], *graph.output)
    names = dict(zip((value.name for value in ends), (*inputs, *outputs), strict=True))
    nodes = [
        *(helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer),
        *graph.node,
    ]
    for node in nodes:
        for side in (node.input, node.output):
            side[:] = [names.get(name, f"{outputs[0]}/{name}") for name in side]
    nodes[-1].name = original.name if original else ""
    return iter(nodes)
