"""Rough times for layers and boundaries. They rank plans and give the labelled estimate; none is a measurement."""

from math import prod

from stoker.dla.eligibility import DENSE, Target
from stoker.dla.network import PlanLayer, PlanTensor

# No figure is published for either of these, so they are assumptions, and the report says so.
KERNEL_LAUNCH_SECONDS = 3e-6
SUBMISSION_SECONDS = 200e-6


def arithmetic(layer: PlanLayer) -> int:
    """Operations in the layer, a multiply-add counting as two."""
    if layer.op in ("Conv", "ConvTranspose"):
        positions = layer.y if layer.op == "Conv" else layer.x
        return 2 * positions.size * prod(layer.operands[1].shape[1:])
    if layer.op in DENSE and layer.x.rank:
        return 2 * layer.y.size * layer.x.shape[0 if layer.attributes.get("transA") else -1]
    return 0 if layer.adapter else max(tensor.size for tensor in (*layer.variables, *layer.outputs))


def gpu_seconds(layer: PlanLayer, target: Target) -> float:
    return KERNEL_LAUNCH_SECONDS + arithmetic(layer) / target.board.gpu_rate[target.precision]


def dla_seconds(layer: PlanLayer, target: Target) -> float:
    return arithmetic(layer) / target.board.dla_rate[target.precision]


def reformat_seconds(tensor: PlanTensor, target: Target) -> float:
    """A tensor that crosses a boundary is read and written once, by a GPU kernel."""
    return KERNEL_LAUNCH_SECONDS + 2 * tensor.size * target.element_bytes / target.board.memory_bandwidth
