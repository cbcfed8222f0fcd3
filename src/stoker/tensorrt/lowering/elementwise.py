"""Layers that compute each element on its own."""

import numpy as np

from stoker.runtime.tensorrt import (
    ActivationType,
    DataType,
    ElementWiseOperation,
    LayerType,
    ScaleMode,
    UnaryOperation,
    Weights,
)
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype

from ..emitter import Emitter, Operand
from ..records import NetworkError
from .registry import lowers

# The activations that are one ONNX operator, with that operator's names for alpha and beta.
ACTIVATIONS: dict[ActivationType, tuple[str, tuple[str, ...]]] = {
    ActivationType.RELU: ("Relu", ()),
    ActivationType.SIGMOID: ("Sigmoid", ()),
    ActivationType.TANH: ("Tanh", ()),
    ActivationType.LEAKY_RELU: ("LeakyRelu", ("alpha",)),
    ActivationType.ELU: ("Elu", ("alpha",)),
    ActivationType.SELU: ("Selu", ("alpha", "gamma")),
    ActivationType.SOFTSIGN: ("Softsign", ()),
    ActivationType.HARD_SIGMOID: ("HardSigmoid", ("alpha", "beta")),
    ActivationType.THRESHOLDED_RELU: ("ThresholdedRelu", ("alpha",)),
    ActivationType.GELU_ERF: ("Gelu", ()),
}
# Alpha and beta before they are set, which are ONNX's defaults where it has any.
ACTIVATION_DEFAULTS = {
    ActivationType.LEAKY_RELU: (0.01, 0.0),
    ActivationType.ELU: (1.0, 0.0),
    ActivationType.SELU: (1.6732632, 1.050701),
    ActivationType.SOFTPLUS: (1.0, 1.0),
    ActivationType.CLIP: (-np.inf, np.inf),
    ActivationType.HARD_SIGMOID: (0.2, 0.5),
    ActivationType.SCALED_TANH: (1.0, 1.0),
    ActivationType.THRESHOLDED_RELU: (1.0, 0.0),
}
BINARY_OPERATORS = {operation: operation.name.title() for operation in ElementWiseOperation} | {
    ElementWiseOperation.SUM: "Add",
    ElementWiseOperation.PROD: "Mul",
}
del BINARY_OPERATORS[ElementWiseOperation.FLOOR_DIV]
UNARY_OPERATORS = {operation: operation.name.title() for operation in UnaryOperation} | {
    UnaryOperation.RECIP: "Reciprocal",
    UnaryOperation.ISINF: "IsInf",
    UnaryOperation.ISNAN: "IsNaN",
}


@lowers(LayerType.ACTIVATION)
def activation(emit: Emitter, x: Operand, *, type: ActivationType, alpha: float, beta: float) -> str:
    if type in ACTIVATIONS:
        op_type, parameters = ACTIVATIONS[type]
        return emit.op(op_type, x, **dict(zip(parameters, (alpha, beta), strict=False)))
    if type is ActivationType.GELU_TANH:
        return emit.op("Gelu", x, approximate="tanh")
    first, second = emit.constant(alpha, x.dtype), emit.constant(beta, x.dtype)
    if type is ActivationType.CLIP:
        return emit.op("Clip", x, first, second)
    curve = "Softplus" if type is ActivationType.SOFTPLUS else "Tanh"
    return emit.op("Mul", emit.op(curve, emit.op("Mul", x, second)), first)


@lowers(LayerType.ELEMENTWISE)
def elementwise(emit: Emitter, left: Operand, right: Operand, *, op: ElementWiseOperation) -> str:
    a, b = promoted(emit, left, right)
    if op is not ElementWiseOperation.FLOOR_DIV:
        return emit.op(BINARY_OPERATORS[op], a, b)
    if left.dtype.kind in "iu" and right.dtype.kind in "iu":
        # Div truncates. Mod takes the divisor's sign, so taking it off first leaves an exact, floored quotient.
        return emit.op("Div", emit.op("Sub", a, emit.op("Mod", a, b)), b)
    return emit.op("Floor", emit.op("Div", a, b))


def promoted(emit: Emitter, *operands: Operand) -> list[str]:
    """The operands in one type. Weakly typed networks mix widths freely, above all int32 with int64 shapes."""
    widest = max((operand.dtype for operand in operands), key=lambda dtype: (dtype.kind not in "biu", dtype.itemsize))
    return [emit.cast(operand, widest) for operand in operands]


@lowers(LayerType.UNARY)
def unary(emit: Emitter, x: Operand, *, op: UnaryOperation) -> str:
    return emit.op(UNARY_OPERATORS[op], x)


@lowers(LayerType.SELECT)
def select(emit: Emitter, condition: Operand, chosen: Operand, otherwise: Operand) -> str:
    return emit.op("Where", condition, *promoted(emit, chosen, otherwise))


@lowers(LayerType.PARAMETRIC_RELU)
def parametric_relu(emit: Emitter, x: Operand, slopes: Operand) -> str:
    return emit.op("PRelu", x, emit.cast(slopes, x.dtype))


@lowers(LayerType.SCALE)
def scale_and_shift(
    emit: Emitter, x: Operand, *, mode: ScaleMode, shift: Weights, scale: Weights, power: Weights, channel_axis: int
) -> str:
    shape: list[int] = []
    if mode is not ScaleMode.UNIFORM:
        if not 0 <= channel_axis < x.rank:
            raise NetworkError(f"channel_axis is {channel_axis}, but '{x}' has {x.rank} axes")
        shape = [-1 if size is None else size for size in x.shape[channel_axis:]]
    if mode is ScaleMode.CHANNEL:
        shape[1:] = [1] * len(shape[1:])
    result: str = x
    for op_type, role, weights in (("Mul", "scale", scale), ("Add", "shift", shift), ("Pow", "power", power)):
        # Converters pass a power of all ones by habit, and Pow is slow.
        if weights.size and not (role == "power" and np.all(weights.numpy() == 1)):
            result = emit.op(op_type, result, emit.weights(role, weights, shape, x.dtype))
    return result


@lowers(LayerType.IDENTITY)
@lowers(LayerType.CAST)
def cast(emit: Emitter, x: Operand, *, to_type: DataType | None = None) -> str:
    if to_type is DataType.UINT8 and x.dtype.kind == "f":  # In TensorRT a negative number gives 0.
        return emit.cast(emit.op("Relu", x), np.uint8)
    return x if to_type is None else emit.cast(x, to_numpy_dtype(to_type))
