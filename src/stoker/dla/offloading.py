"""A model whose DLA subgraphs are each one node: it holds the subgraph twice, for TensorRT and for Stoker's kernels."""

import contextlib
import graphlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir

from stoker.dla.exporting import in_older_opset
from stoker.dla.network import Network, PlanLayer
from stoker.dla.partition import Subgraph
from stoker.dla.planning import Plan
from stoker.dla.scales import kept_in_fp16
from stoker.dla.writing import to_model
from stoker.errors import UnsupportedError
from stoker.onnx.ops.dla import SUBGRAPH
from stoker.onnx.registry import INTERNAL_DOMAIN

NOTICE = (
    "On the board, TensorRT compiles the DLA's subgraphs at the first load. Where it cannot, or the DLA fails, the "
    "engine's own kernels run them in FP16. This has been tested against a stand-in, and has never met a real DLA."
)
_OLD_OPSETS = (11, 13, 17)
"""The newest that TensorRT 7.1, 8.0 and 8.5 read. One board may have any of several releases."""


def offloading_model(plan: Plan) -> tuple[onnx_ir.Model, list[dict[str, Any]]]:
    """The model, and what the runtime must tell TensorRT about each subgraph."""
    network, described = plan.partition.network, []
    owners: dict[PlanLayer, PlanLayer] = {}
    # Only a float can show that the DLA has not written it.
    checkable = [each for each in plan.partition.subgraphs if all(x.dtype.kind == "f" for x in each.outputs)]
    for number, subgraph in enumerate(checkable):
        own = Network(subgraph.layers, subgraph.inputs, subgraph.outputs, network.opset)
        exported = _for_tensorrt(own, plan)
        attributes = {
            "number": number,
            "body": to_model(own).graph,
            "exported": onnx.numpy_helper.from_array(np.frombuffer(exported.SerializeToString(), np.uint8)),
        }
        name = subgraph.name
        node = PlanLayer(name, SUBGRAPH, subgraph.inputs, subgraph.outputs, attributes, 1, name, domain=INTERNAL_DOMAIN)
        owners |= dict.fromkeys(subgraph.layers, node)
        described.append(_description(subgraph, exported, plan))
    layers = tuple(_in_order(replace(network, layers=tuple(dict.fromkeys(owners.get(x, x) for x in network.layers)))))
    return onnx_ir.from_proto(to_model(replace(network, layers=layers))), described


def _for_tensorrt(network: Network, plan: Plan) -> onnx.ModelProto:
    newest = min(network.opset, plan.target.board.opset)
    for opset in (each for each in _OLD_OPSETS if each < newest):
        with contextlib.suppress(UnsupportedError):
            return in_older_opset(network, opset, plan.target)[0]
    return in_older_opset(network, newest, plan.target)[0]


def _description(subgraph: Subgraph, exported: onnx.ModelProto, plan: Plan) -> dict[str, Any]:
    scales = plan.scales if plan.target.precision == "int8" else None
    tensors = [*subgraph.inputs, *(tensor for layer in subgraph.layers for tensor in layer.outputs)]
    return {
        "name": subgraph.name,
        "inputs": [tensor.name for tensor in subgraph.inputs],
        "outputs": [tensor.name for tensor in subgraph.outputs],
        "layers": [node.name for node in exported.graph.node],
        "ranges": {x.name: float(scales.ranges[x.name]) for x in tensors if x.name in scales.ranges} if scales else {},
        "in_fp16": [layer.name for layer in subgraph.layers if scales and kept_in_fp16(layer, scales)],
    }


def _in_order(network: Network) -> Iterator[PlanLayer]:
    """A subgraph may read what a layer in the midst of its own has made."""
    return iter(graphlib.TopologicalSorter({layer: network.before(layer) for layer in network.layers}).static_order())
