"""Lifting layers of rank 2 and 3 to rank 4 by appending axes of size 1, which leaves every axis its number."""

from collections.abc import Sequence

import numpy as np

from stoker.dla.network import PlanLayer, PlanTensor, window_of
from stoker.dla.rewrites.draft import Draft, integers, rewrite

_FAULTS = ("rank", "shuffle.rank")
_POINTWISE = ("Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "Abs", "Sin", "Cos", "Atan")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum")


def _lifted(draft: Draft, tensor: PlanTensor, rank: int) -> PlanTensor:
    """`tensor` as it broadcasts to `rank`, followed by the new axes."""
    return draft.reshape(tensor, (1,) * (rank - tensor.rank) + tensor.shape + (1,) * (4 - rank))


@rewrite(
    *_POINTWISE,
    *_BROADCASTING,
    *("BatchNormalization", "Clip", "Concat", "Split", "Slice", "Softmax", "Transpose"),
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool"),
    faults=_FAULTS,
)
def lift_to_rank_4(layer: PlanLayer, draft: Draft) -> PlanTensor | Sequence[PlanTensor] | None:
    rank = layer.y.rank
    if rank not in (2, 3):
        return None
    if layer.op in (*_POINTWISE, *_BROADCASTING):
        return draft.again(*(_lifted(draft, tensor, rank) for tensor in layer.operands))
    if layer.op == "Concat":
        return draft.again(*(_lifted(draft, tensor, rank) for tensor in layer.operands), axis=layer.axis(0))
    x, parameters = _lifted(draft, layer.x, rank), layer.inputs[1:]
    match layer.op:
        case "BatchNormalization" | "Clip":
            return draft.again(x, *parameters)
        case "Split":
            axis = layer.axis(0)
            return draft.split(x, axis, [tensor.shape[axis] for tensor in layer.outputs], adapter=False)
        case "Slice":
            if layer.variables != (layer.x,):
                return None
            axes = layer.constant(3)
            axes = integers(range(layer.operands[1].size)) if axes is None else axes % rank
            return draft.again(x, *parameters[:2], axes.astype(layer.operands[1].dtype), *parameters[3:])
        case "Softmax":
            return draft.again(x, axis=layer.axis(1 if layer.opset < 13 else -1))
        case "Transpose":
            return draft.again(x, perm=[*layer.attributes.get("perm", reversed(range(rank))), *range(rank, 4)])
        case _:
            return _two_dimensional(layer, draft, x)


def _two_dimensional(layer: PlanLayer, draft: Draft, x: PlanTensor) -> PlanTensor:
    window = window_of(layer)
    weights = [_lifted(draft, tensor, 3) for tensor in layer.operands[1:2]]
    extra = layer.attributes.get("output_padding")
    return draft.again(
        x,
        *weights,
        *layer.inputs[2:],
        kernel_shape=[*window.kernel, 1],
        strides=[*window.strides, 1],
        dilations=[*window.dilations, 1] if "dilations" in layer.attributes else None,
        pads=np.insert(window.pads, [1, 2], 0).tolist(),
        output_padding=extra and [*extra, 0],
        output_shape=None,
        auto_pad=None,
    )
