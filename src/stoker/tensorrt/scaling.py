"""INT8 tensors that stand for real numbers. In a network without Q/DQ layers, such a tensor's range gives its step.

Inside a model they are float32, rounded to that step. Only an input or an output holds the integers themselves.
"""

import numpy as np
import onnx

from stoker.runtime.tensorrt import DataType, LayerType

from .emitter import Emitter
from .records import Network, TensorRecord

_STEPS = 127


def is_int8(tensor: TensorRecord) -> bool:
    """Whether it is an INT8 input, or the result of a conversion to INT8."""
    layer = tensor.producer
    if layer is None:
        return tensor.weights is None and tensor.declared is not None and tensor.declared.dtype == np.int8
    if layer.kind is LayerType.CAST and layer.node is not None:
        return any(each.name == "to" and each.i == onnx.TensorProto.INT8 for each in layer.node.attribute)
    if layer.kind is LayerType.IDENTITY and layer.node is None:
        return layer.output_types.get(0) is DataType.INT8
    return layer.kind is LayerType.CAST and layer.settings["to_type"] is DataType.INT8


def is_scaled(network: Network, tensor: TensorRecord) -> bool:
    """An input, or a parsed model's tensor, holds plain integers unless the script has given it a range."""
    is_built = tensor.producer is not None and tensor.producer.node is None
    if not (tensor.dynamic_range or (is_built and network.has_ranges)) or not is_int8(tensor):
        return False
    has_qdq = any(layer.kind in (LayerType.QUANTIZE, LayerType.DEQUANTIZE) for layer in network.layers)
    return not network.strongly_typed and not has_qdq


def bound_type(network: Network, tensor: TensorRecord) -> DataType | None:
    """The type in which a caller gives or takes the tensor, where that may differ from the model's."""
    return tensor.boundary_type or (DataType.INT8 if is_scaled(network, tensor) else None)


def to_steps(emit: Emitter, x: str, peak: float) -> str:
    """The nearest whole number of steps that INT8 holds, as float32."""
    per_unit = emit.constant(np.float32(1) / _step(peak), np.float32)  # TensorRT multiplies, which decides near ties.
    nearest = emit.op("Round", emit.op("Mul", emit.cast(x, np.float32), per_unit))
    return emit.op("Clip", nearest, emit.constant(-_STEPS - 1, np.float32), emit.constant(_STEPS, np.float32))


def from_steps(emit: Emitter, steps: str, peak: float) -> str:
    return emit.op("Mul", steps, emit.constant(_step(peak), np.float32))


def _step(peak: float) -> np.float32:
    return np.float32(max(peak / _STEPS, float(np.finfo(np.float32).tiny)))
