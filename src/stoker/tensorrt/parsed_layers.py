"""How a parsed ONNX node looks as one of TensorRT's layers: its `LayerType`, and its settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from stoker.onnx.registry import ANY_DOMAIN, OPERATORS
from stoker.runtime.tensorrt import (
    ActivationType,
    Dims,
    GatherMode,
    InterpolationMode,
    LayerType,
    MatrixOperation,
    PaddingMode,
    Permutation,
    PoolingType,
    ResizeCoordinateTransformation,
    ScaleMode,
    TopKOperation,
    Weights,
)
from stoker.runtime.tensorrt.dtypes import from_numpy_dtype

from .inference import facts_of
from .lowering.elementwise import ACTIVATION_DEFAULTS, ACTIVATIONS, BINARY_OPERATORS, UNARY_OPERATORS
from .lowering.reductions import REDUCTIONS
from .lowering.windows import ROUNDING
from .plugin_layers import BUILT_IN
from .records import LayerRecord, Network, NetworkError

_ACTIVATIONS = {op_type: kind for kind, (op_type, _) in ACTIVATIONS.items()}
_ACTIVATIONS |= {"Clip": ActivationType.CLIP, "Softplus": ActivationType.SOFTPLUS}
_BINARY = {op_type: operation for operation, op_type in BINARY_OPERATORS.items()}
_UNARY = {op_type: operation for operation, op_type in UNARY_OPERATORS.items()}
_REDUCTIONS = {op_type: operation for operation, op_type in REDUCTIONS.items()}
_OPERATORS = {
    LayerType.ACTIVATION: " ".join([*_ACTIVATIONS, "Celu HardSwish Mish Swish"]),
    LayerType.UNARY: " ".join(_UNARY),
    LayerType.REDUCE: " ".join(
        [*_REDUCTIONS, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare GlobalAveragePool GlobalMaxPool"]
    ),
    LayerType.CONVOLUTION: "Conv ConvInteger QLinearConv DeformConv",
    LayerType.DECONVOLUTION: "ConvTranspose",
    LayerType.POOLING: "MaxPool AveragePool LpPool GlobalLpPool",
    LayerType.MATRIX_MULTIPLY: "MatMul Gemm MatMulInteger QLinearMatMul Attention",
    LayerType.SCALE: "BatchNormalization",
    LayerType.NORMALIZATION: " ".join(f"{over}Normalization" for over in ("Layer", "Instance", "Group", "RMS", "Lp")),
    LayerType.SOFTMAX: "Softmax LogSoftmax",
    LayerType.SHUFFLE: "Reshape Transpose Flatten DepthToSpace SpaceToDepth",
    LayerType.SLICE: "Slice Split Pad Expand Tile",
    LayerType.GATHER: "Gather GatherElements GatherND",
    LayerType.SCATTER: "Scatter ScatterElements ScatterND",
    LayerType.TOPK: "TopK ArgMax ArgMin",
    LayerType.FILL: "Range ConstantOfShape RandomUniform RandomUniformLike RandomNormal RandomNormalLike EyeLike",
    LayerType.RESIZE: "Resize Upsample",
    LayerType.CAST: "Cast CastLike",
    LayerType.IDENTITY: "Identity Dropout",
    LayerType.SHAPE: "Shape Size",
    LayerType.SELECT: "Where Trilu",
    LayerType.QUANTIZE: "QuantizeLinear DynamicQuantizeLinear",
    LayerType.LOOP_OUTPUT: "Loop Scan LSTM GRU RNN",
    LayerType.CONDITIONAL_OUTPUT: "If",
    LayerType.DEQUANTIZE: "DequantizeLinear",
    LayerType.CONCATENATION: "Concat",
    LayerType.CONSTANT: "Constant",
    LayerType.PARAMETRIC_RELU: "PRelu",
    LayerType.LRN: "LRN",
    LayerType.EINSUM: "Einsum",
    LayerType.ONE_HOT: "OneHot",
    LayerType.NON_ZERO: "NonZero",
    LayerType.GRID_SAMPLE: "GridSample",
    LayerType.NMS: "NonMaxSuppression",
    LayerType.REVERSE_SEQUENCE: "ReverseSequence",
    LayerType.SQUEEZE: "Squeeze",
    LayerType.UNSQUEEZE: "Unsqueeze",
    LayerType.CUMULATIVE: "CumSum",
    LayerType.PLUGIN_V2: " ".join(BUILT_IN),
}
_KINDS = {op_type: kind for kind, op_types in _OPERATORS.items() for op_type in op_types.split()}


def kind_of(op_type: str) -> LayerType:
    """TensorRT composes the remaining operators, mostly from element-wise layers."""
    return _KINDS.get(op_type, LayerType.PLUGIN_V2 if (ANY_DOMAIN, op_type) in OPERATORS else LayerType.ELEMENTWISE)


@dataclass(frozen=True)
class Description:
    """A node's settings. Where they say all that the node does, `input_count` of its inputs go with them."""

    settings: dict[str, Any]
    input_count: int | None = None


class _Node:
    def __init__(self, network: Network, layer: LayerRecord, node: onnx.NodeProto) -> None:
        self._network = network
        self.layer = layer
        self.op_type = node.op_type
        self.opset = network.opsets.get("", 0)
        self._attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def shape(self, index: int = 0) -> tuple[int | None, ...]:
        return facts_of(self._network, self.layer.required_input(index)).shape

    def axis(self, axis: int) -> int:
        return axis + len(self.shape()) if axis < 0 else axis

    def constant(self, index: int) -> NDArray[Any] | None:
        tensor = self.layer.input(index)
        if tensor and tensor.producer and tensor.producer.node and tensor.producer.kind is LayerType.CONSTANT:
            return _constant_value(_Node(self._network, tensor.producer, tensor.producer.node))
        return tensor.weights.numpy() if tensor and tensor.weights is not None else None

    def weights(self, index: int) -> Weights:
        values = self.constant(index)
        return Weights() if values is None else Weights(np.ascontiguousarray(values))

    def exactly(self, is_exact: bool = True, /, **settings: Any) -> Description:
        return Description(settings, len(self.layer.inputs) if is_exact else None)


def describe(network: Network, layer: LayerRecord) -> Description:
    if layer.node is None or layer.kind not in _DESCRIBERS:
        return Description({})
    try:
        return _DESCRIBERS[layer.kind](_Node(network, layer, layer.node))
    except (NetworkError, ValueError):  # A rank that is unknown, or a type that TensorRT's API lacks.
        return Description({})


def _placement(node: _Node, rank: int) -> dict[str, Any]:
    pads, rounding = node.get("pads", [0] * 2 * rank), "UP" if node.get("ceil_mode") else "DOWN"
    return {
        "stride_nd": Dims(node.get("strides", [1] * rank)),
        "pre_padding": Dims(pads[:rank]),
        "post_padding": Dims(pads[rank:]),
        "padding_mode": PaddingMode.__members__.get(node.get("auto_pad"), PaddingMode[f"EXPLICIT_ROUND_{rounding}"]),
    }


def _convolution(node: _Node) -> Description:
    if node.op_type not in ("Conv", "ConvTranspose") or None in node.shape(1):
        return Description({})
    first, second, *window = (size or 0 for size in node.shape(1))
    groups = node.get("group", 1)
    return node.exactly(
        not any(node.get("output_padding", [])) and not node.get("output_shape"),
        kernel_size_nd=Dims(window),
        dilation_nd=Dims(node.get("dilations", [1] * len(window))),
        num_output_maps=first if node.op_type == "Conv" else second * groups,
        num_groups=groups,
        kernel=node.weights(1),
        bias=node.weights(2),
        **_placement(node, len(window)),
    )


def _pooling(node: _Node) -> Description:
    window = node.get("kernel_shape", [])
    return node.exactly(
        "Lp" not in node.op_type and len(node.layer.outputs) == 1 and set(node.get("dilations", [])) <= {1},
        type=PoolingType.MAX if node.op_type == "MaxPool" else PoolingType.AVERAGE,
        window_size_nd=Dims(window),
        average_count_excludes_padding=not node.get("count_include_pad"),
        **_placement(node, len(window)),
    )


def _activation(node: _Node) -> Description:
    if node.op_type not in _ACTIVATIONS:
        return Description({})
    kind = ActivationType.GELU_TANH if node.get("approximate") == "tanh" else _ACTIVATIONS[node.op_type]
    alpha, beta = ACTIVATION_DEFAULTS.get(kind, (0.0, 0.0))
    values = [node.get("alpha", node.get("min", alpha)), node.get("beta", node.get("gamma", node.get("max", beta)))]
    for index in (1, 2):  # Clip's bounds.
        if (bound := node.constant(index)) is not None:
            values[index - 1] = float(bound.item())
        elif node.layer.input(index):
            return Description({"type": kind})
    return Description({"type": kind, "alpha": values[0], "beta": values[1]}, 1)


def _elementwise(node: _Node) -> Description:
    return (
        node.exactly(len(node.layer.inputs) == 2, op=_BINARY[node.op_type])
        if node.op_type in _BINARY
        else Description({})
    )


def _reduce(node: _Node) -> Description:
    rank, listed = len(node.shape()), node.constant(1)
    is_global = node.op_type.startswith("Global")
    operation = _REDUCTIONS.get(
        {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}.get(node.op_type, node.op_type)
    )
    if operation is None or node.get("noop_with_empty_axes") or (listed is None and node.layer.input(1)):
        return Description({})
    axes = (node.get("axes") if listed is None else listed.tolist()) or range(2 if is_global else 0, rank)
    mask = sum(1 << node.axis(axis) for axis in axes)
    return Description({"op": operation, "axes": mask, "keep_dims": bool(node.get("keepdims", 1))}, 1)


def _softmax(node: _Node) -> Description:
    axis = node.axis(node.get("axis", -1 if node.opset >= 13 else 1))
    return node.exactly(
        node.op_type == "Softmax" and (node.opset >= 13 or axis == len(node.shape()) - 1), axes=1 << axis
    )


def _shuffle(node: _Node) -> Description:
    if node.op_type == "Transpose":
        return node.exactly(first_transpose=Permutation(node.get("perm") or reversed(range(len(node.shape())))))
    sizes = node.constant(1)
    known = {} if sizes is None else {"reshape_dims": Dims(sizes)}
    return node.exactly(node.op_type == "Reshape", zero_is_placeholder=not node.get("allowzero"), **known)


def _gather(node: _Node) -> Description:
    mode = {"Gather": GatherMode.DEFAULT, "GatherElements": GatherMode.ELEMENT, "GatherND": GatherMode.ND}[node.op_type]
    return node.exactly(axis=node.axis(node.get("axis", 0)), mode=mode, num_elementwise_dims=node.get("batch_dims", 0))


def _matrix_multiply(node: _Node) -> Description:
    op0, op1 = (MatrixOperation.TRANSPOSE if node.get(name) else MatrixOperation.NONE for name in ("transA", "transB"))
    return node.exactly(node.op_type == "MatMul", op0=op0, op1=op1)


def _batch_normalization(node: _Node) -> Description:
    gain, offset, mean, variance = (node.constant(index) for index in range(1, 5))
    if gain is None or offset is None or mean is None or variance is None or len(node.layer.outputs) > 1:
        return Description({"mode": ScaleMode.CHANNEL})
    scale = gain / np.sqrt(variance + node.get("epsilon", 1e-5))
    return Description({"mode": ScaleMode.CHANNEL, "scale": Weights(scale), "shift": Weights(offset - mean * scale)}, 1)


def _normalization(node: _Node) -> Description:
    first = 2 if node.op_type.startswith(("Instance", "Group")) else node.axis(node.get("axis", -1))
    axes = (1 << len(node.shape())) - (1 << first)
    return Description({"epsilon": node.get("epsilon", 1e-5), "axes": axes, "num_groups": node.get("num_groups", 1)})


def _top_k(node: _Node) -> Description:
    is_top_k, count = node.op_type == "TopK", node.constant(1)
    return Description(
        {
            "op": TopKOperation.MAX if node.get("largest", node.op_type != "ArgMin") else TopKOperation.MIN,
            "k": node.get("k", 1) if count is None else int(count.item()),
            "axes": 1 << node.axis(node.get("axis", -1 if is_top_k else 0)),
        }
    )


def _resize(node: _Node) -> Description:
    scales, sizes = node.constant(2 if node.opset >= 11 else 1), node.constant(3)
    transformation = node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 11 else "asymmetric")
    choices = ResizeCoordinateTransformation
    rounding = node.get("nearest_mode", "round_prefer_floor")
    return Description(
        {
            "scales": [] if scales is None else scales.tolist(),
            "shape": Dims(() if sizes is None else sizes),
            "resize_mode": InterpolationMode.__members__.get(
                node.get("mode", "nearest").upper(), InterpolationMode.LINEAR
            ),
            "coordinate_transformation": choices.__members__.get(transformation.upper(), choices.HALF_PIXEL),
            "nearest_rounding": {name: mode for mode, name in ROUNDING.items()}.get(rounding),
        }
    )


def _constant_value(node: _Node) -> NDArray[Any] | None:
    if node.get("value") is not None:
        return onnx.numpy_helper.to_array(node.get("value"))
    for name, dtype in (("float", np.float32), ("floats", np.float32), ("int", np.int64), ("ints", np.int64)):
        if node.get(f"value_{name}") is not None:
            return np.array(node.get(f"value_{name}"), dtype)
    return None


def _constant(node: _Node) -> Description:
    values = _constant_value(node)
    return Description({}) if values is None else node.exactly(shape=Dims(values.shape), weights=Weights(values))


def _cast(node: _Node) -> Description:
    if node.op_type != "Cast":
        return Description({})
    return node.exactly(to_type=from_numpy_dtype(onnx.helper.tensor_dtype_to_np_dtype(node.get("to"))))


def _local_response(node: _Node) -> Description:
    return node.exactly(
        window_size=node.get("size"),
        alpha=node.get("alpha", 1e-4),
        beta=node.get("beta", 0.75),
        k=node.get("bias", 1.0),
    )


_DESCRIBERS: dict[LayerType, Callable[[_Node], Description]] = {
    LayerType.CONVOLUTION: _convolution,
    LayerType.DECONVOLUTION: _convolution,
    LayerType.POOLING: _pooling,
    LayerType.ACTIVATION: _activation,
    LayerType.ELEMENTWISE: _elementwise,
    LayerType.REDUCE: _reduce,
    LayerType.SOFTMAX: _softmax,
    LayerType.SHUFFLE: _shuffle,
    LayerType.GATHER: _gather,
    LayerType.MATRIX_MULTIPLY: _matrix_multiply,
    LayerType.SCALE: _batch_normalization,
    LayerType.NORMALIZATION: _normalization,
    LayerType.TOPK: _top_k,
    LayerType.RESIZE: _resize,
    LayerType.CONSTANT: _constant,
    LayerType.CAST: _cast,
    LayerType.LRN: _local_response,
    LayerType.UNARY: lambda node: node.exactly(op=_UNARY[node.op_type]),
    LayerType.CONCATENATION: lambda node: node.exactly(axis=node.axis(node.get("axis"))),
    LayerType.EINSUM: lambda node: node.exactly(equation=node.get("equation")),
    LayerType.QUANTIZE: lambda node: Description({"axis": node.get("axis", 1)}),
    LayerType.DEQUANTIZE: lambda node: Description({"axis": node.get("axis", 1)}),
}
