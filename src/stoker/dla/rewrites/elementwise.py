"""Pointwise operations that the DLA lacks, in terms of its Scale, Elementwise and activation layers."""

from functools import reduce

import numpy as np
from onnx import TensorProto

from stoker.dla.eligibility import clip_bounds
from stoker.dla.network import PlanLayer, PlanTensor
from stoker.dla.rewrites.draft import Draft, integers, rewrite


@rewrite("LeakyRelu", faults=["operator"])
def leaky_relu_as_maximum(layer: PlanLayer, draft: Draft) -> PlanTensor:
    """leaky_relu(x) == max(x, alpha * x), or the minimum when alpha exceeds 1."""
    alpha = layer.attributes.get("alpha", 0.01)
    return draft.add("Max" if alpha <= 1 else "Min", layer.x, draft.add("Mul", layer.x, alpha))


@rewrite("HardSigmoid", "HardSwish")
def hard_sigmoid_as_scale_and_clip(layer: PlanLayer, draft: Draft) -> PlanTensor:
    """hard_sigmoid(x) == clip(alpha * x + beta, 0, 1), and hard_swish(x) is that times x."""
    alpha = 1 / 6 if layer.op == "HardSwish" else layer.attributes.get("alpha", 0.2)
    line = draft.add("Add", draft.add("Mul", layer.x, alpha), layer.attributes.get("beta", 0.5))
    gate = draft.add("Clip", line, 0.0, 1.0)
    return draft.add("Mul", layer.x, gate) if layer.op == "HardSwish" else gate


@rewrite("Clip", faults=["clip.lower", "clip.upper"])
def clip_as_maximum_and_minimum(layer: PlanLayer, draft: Draft) -> PlanTensor:
    """clip(x, low, high) == min(max(x, low), high)."""
    low, high = clip_bounds(layer)
    x = layer.x
    if np.isfinite(low):
        x = draft.add("Relu", x) if low == 0 else draft.add("Max", x, float(low))
    return draft.add("Min", x, float(high)) if np.isfinite(high) else x


@rewrite("Neg", "Identity")
def sign_as_scale(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """-x == x * -1, and x == x * 1."""
    return draft.add("Mul", layer.x, -1.0 if layer.op == "Neg" else 1.0) if layer.x.dtype.kind == "f" else None


@rewrite("Div")
def division_as_scale(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """x / c == x * (1 / c) for a constant c."""
    divisor = layer.constant(1)
    if divisor is None or divisor.dtype.kind != "f" or not divisor.all():
        return None
    return draft.add("Mul", layer.x, 1 / divisor)


@rewrite("Pow")
def power_as_product(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """x ** n == x * ... * x for a small whole n."""
    exponent = layer.constant(1)
    if exponent is None or exponent.size != 1 or exponent.item() not in (2, 3, 4):
        return None
    return reduce(lambda product, x: draft.add("Mul", product, x), [layer.x] * int(exponent.item()))


@rewrite("Add", "Sub", "Mul", "Max", "Min", faults=["broadcast", "broadcast.equal"])
def broadcast_as_resize(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """A 1x1 convolution of ones repeats a single channel, and a nearest resize repeats a single row or column."""
    full = layer.y.shape
    if len(full) != 4 or any(x.batch != full[0] for x in layer.operands):
        return None
    operands = []
    for x in layer.operands:
        if x.shape[1] != full[1]:
            x = draft.add("Conv", x, np.ones((full[1], 1, 1, 1)))
        operands.append(x if x.shape == full else draft.add("Resize", x, None, None, integers(full)))
    return draft.again(*operands)


@rewrite("Not", "And", "Or", "Xor")
def logic_as_arithmetic(layer: PlanLayer, draft: Draft) -> PlanTensor:
    """With booleans held as 0 and 1: not is 1 - a, and is a * b, or is clip(a + b, 0, 1), xor is abs(a - b)."""
    operands = [draft.adapt("Cast", tensor, to=TensorProto.FLOAT) for tensor in layer.operands]
    match layer.op:
        case "Not":
            result = draft.add("Sub", 1.0, *operands)
        case "And":
            result = draft.add("Mul", *operands)
        case "Or":
            result = draft.add("Clip", draft.add("Add", *operands), 0.0, 1.0)
        case _:
            result = draft.add("Abs", draft.add("Sub", *operands))
    return draft.adapt("Cast", result, to=TensorProto.BOOL)
