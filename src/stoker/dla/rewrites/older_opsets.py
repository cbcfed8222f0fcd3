"""Definitions of newer operators in older ones, for boards whose TensorRT reads only an old opset."""

from collections.abc import Callable
from math import pi, sqrt

import onnx

from stoker.dla.eligibility import Target
from stoker.dla.network import Network, PlanLayer, PlanTensor
from stoker.dla.rewrites.draft import Draft


def _hard_swish(layer: PlanLayer, draft: Draft) -> PlanTensor:
    return draft.add("Mul", layer.x, draft.add("HardSigmoid", layer.x, alpha=1 / 6, beta=0.5))


def _mish(layer: PlanLayer, draft: Draft) -> PlanTensor:
    return draft.add("Mul", layer.x, draft.add("Tanh", draft.add("Softplus", layer.x)))


def _gelu(layer: PlanLayer, draft: Draft) -> PlanTensor:
    add, x = draft.add, layer.x
    if layer.attributes.get("approximate") == "tanh":
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715))
        curve = add("Tanh", add("Mul", cubic, sqrt(2 / pi)))
    else:
        curve = add("Erf", add("Mul", x, sqrt(0.5)))
    return add("Mul", add("Mul", x, 0.5), add("Add", curve, 1.0))


def _layer_normalization(layer: PlanLayer, draft: Draft) -> PlanTensor:
    add, axes = draft.add, list(range(layer.axis(-1), layer.x.rank))
    centred = add("Sub", layer.x, add("ReduceMean", layer.x, axes=axes))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=axes)
    deviation = add("Sqrt", add("Add", variance, layer.attributes.get("epsilon", 1e-5)))
    scaled = add("Mul", add("Div", centred, deviation), layer.operands[1])
    return add("Add", scaled, layer.operands[2]) if len(layer.operands) > 2 else scaled


def _inclusive_comparison(layer: PlanLayer, draft: Draft) -> PlanTensor:
    strict = draft.add(layer.op.removesuffix("OrEqual"), *layer.operands)
    return draft.add("Or", strict, draft.add("Equal", *layer.operands))


_DEFINITIONS: dict[str, Callable[[PlanLayer, Draft], PlanTensor]] = {
    "HardSwish": _hard_swish,
    "Mish": _mish,
    "Gelu": _gelu,
    "LayerNormalization": _layer_normalization,
    "GreaterOrEqual": _inclusive_comparison,
    "LessOrEqual": _inclusive_comparison,
}


def defined_in(opset: int, layer: PlanLayer, network: Network, target: Target) -> list[PlanLayer]:
    """`layer`, or its definition if `opset` lacks the operator."""
    if layer.op not in _DEFINITIONS or len(layer.outputs) > 1 or onnx.defs.has(layer.op, opset, ""):
        return [layer]
    draft = Draft(layer, network, target)
    return draft.finish([_DEFINITIONS[layer.op](layer, draft)])
