"""The `add_*` calls of `INetworkDefinition`. Each gives the new layer, or None and a line in the log."""

from collections.abc import Iterable, Sequence
from typing import Any

from stoker.runtime.tensorrt import (
    ActivationType,
    AttentionNormalizationOp,
    CumulativeOperation,
    DataType,
    Dims,
    ElementWiseOperation,
    FillOperation,
    GatherMode,
    IPluginV3,
    KVCacheMode,
    LayerType,
    MatrixOperation,
    PoolingType,
    ReduceOperation,
    RNNOperation,
    ScaleMode,
    ScatterMode,
    TopKOperation,
    UnaryOperation,
)
from stoker.runtime.tensorrt.logger import report_misuse
from stoker.runtime.tensorrt.plugin.definitions import DecoratedPlugin

from .control_flow import IIfConditional, ILoop
from .layer import append_layer
from .lowering.elementwise import ACTIVATION_DEFAULTS
from .plugin_layers import IPluginV2, output_count
from .records import Construct, Network, reported_release
from .sequence_layers import IAttention
from .tensor import ITensor, checked

Shape = Iterable[int]


def _channel_axis(tensor: ITensor) -> int:
    """TensorRT's default axis: the third from the end, as C is in CHW."""
    return max(0, len(list(iter(checked("input", tensor, ITensor).shape))) - 3)


def _unpadded(window: Dims) -> dict[str, list[int]]:
    return {"stride_nd": [1] * len(window), "pre_padding": [0] * len(window), "post_padding": [0] * len(window)}


class LayerAdder:
    _network: Network

    def _add(self, kind: LayerType, *inputs: ITensor, outputs: int = 1, title: str = "", **settings: Any) -> Any:
        return append_layer(self._network, kind, list(inputs), outputs, title, **settings)

    def _add_convolving(self, kind: LayerType, input: ITensor, maps: int, window: Dims, kernel: Any, bias: Any) -> Any:
        geometry = _unpadded(window) | {"kernel_size_nd": list(window), "dilation_nd": [1] * len(window)}
        return append_layer(self._network, kind, [input], num_output_maps=maps, kernel=kernel, bias=bias, **geometry)

    def add_convolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Shape, kernel: Any, bias: Any = None
    ) -> Any:
        return self._add_convolving(LayerType.CONVOLUTION, input, num_output_maps, Dims(kernel_shape), kernel, bias)

    def add_deconvolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Shape, kernel: Any, bias: Any = None
    ) -> Any:
        return self._add_convolving(LayerType.DECONVOLUTION, input, num_output_maps, Dims(kernel_shape), kernel, bias)

    def add_pooling_nd(self, input: ITensor, type: PoolingType, window_size: Shape) -> Any:
        window = Dims(window_size)
        return append_layer(
            self._network, LayerType.POOLING, [input], type=type, window_size_nd=window, **_unpadded(window)
        )

    def add_padding_nd(self, input: ITensor, pre_padding: Shape, post_padding: Shape) -> Any:
        return self._add(LayerType.PADDING, input, pre_padding_nd=pre_padding, post_padding_nd=post_padding)

    add_convolution = add_convolution_nd
    add_deconvolution = add_deconvolution_nd
    add_pooling = add_pooling_nd
    add_padding = add_padding_nd

    def add_fully_connected(self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None) -> Any:
        return self._add(LayerType.FULLY_CONNECTED, input, num_output_channels=num_outputs, kernel=kernel, bias=bias)

    def add_activation(self, input: ITensor, type: ActivationType) -> Any:
        alpha, beta = ACTIVATION_DEFAULTS.get(type, (0, 0))
        return self._add(LayerType.ACTIVATION, input, type=type, alpha=alpha, beta=beta)

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: ElementWiseOperation) -> Any:
        return self._add(LayerType.ELEMENTWISE, input1, input2, op=op)

    def add_unary(self, input: ITensor, op: UnaryOperation) -> Any:
        return self._add(LayerType.UNARY, input, op=op)

    def add_constant(self, shape: Shape, weights: Any) -> Any:
        return self._add(LayerType.CONSTANT, shape=shape, weights=weights)

    def add_matrix_multiply(self, input0: ITensor, op0: MatrixOperation, input1: ITensor, op1: MatrixOperation) -> Any:
        return self._add(LayerType.MATRIX_MULTIPLY, input0, input1, op0=op0, op1=op1)

    def add_shuffle(self, input: ITensor) -> Any:
        return self._add(LayerType.SHUFFLE, input)

    def add_concatenation(self, inputs: Iterable[ITensor]) -> Any:
        parts = list(inputs)
        if not parts:
            report_misuse(self._network.logger, "INetworkDefinition::addConcatenation", "there are no inputs")
            return None
        return self._add(LayerType.CONCATENATION, *parts, axis=_channel_axis(parts[0]))

    def add_softmax(self, input: ITensor) -> Any:
        return self._add(LayerType.SOFTMAX, input, axes=1 << _channel_axis(input))

    def add_scale(
        self, input: ITensor, mode: ScaleMode, shift: Any = None, scale: Any = None, power: Any = None
    ) -> Any:
        return self.add_scale_nd(input, mode, shift, scale, power, _channel_axis(input))

    def add_scale_nd(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int = 1,
    ) -> Any:
        return self._add(
            LayerType.SCALE, input, mode=mode, shift=shift, scale=scale, power=power, channel_axis=channel_axis
        )

    def add_slice(self, input: ITensor, start: Shape, shape: Shape, stride: Shape) -> Any:
        return self._add(LayerType.SLICE, input, start=start, shape=shape, stride=stride)

    def add_reduce(self, input: ITensor, op: ReduceOperation, axes: int, keep_dims: bool) -> Any:
        return self._add(LayerType.REDUCE, input, op=op, axes=axes, keep_dims=keep_dims)

    def add_topk(
        self, input: ITensor, op: TopKOperation, k: int, axes: int, indices_type: DataType = DataType.INT32
    ) -> Any:
        return self._add(LayerType.TOPK, input, outputs=2, op=op, k=k, axes=axes, indices_type=indices_type)

    def add_resize(self, input: ITensor) -> Any:
        return self._add(LayerType.RESIZE, input)

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> Any:
        return self._add(LayerType.GATHER, input, indices, axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: GatherMode) -> Any:
        return self._add(LayerType.GATHER, input, indices, mode=mode)

    def add_identity(self, input: ITensor) -> Any:
        return self._add(LayerType.IDENTITY, input)

    def add_cast(self, input: ITensor, to_type: DataType) -> Any:
        return self._add(LayerType.CAST, input, to_type=to_type)

    def add_shape(self, input: ITensor) -> Any:
        layer = self._add(LayerType.SHAPE, input)
        if layer is not None and reported_release() < 10:
            layer._layer.settings["to_type"] = DataType.INT32
        return layer

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> Any:
        return self._add(LayerType.SELECT, condition, then_input, else_input)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> Any:
        return self._add(LayerType.PARAMETRIC_RELU, input, slopes)

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> Any:
        return self._add(LayerType.LRN, input, window_size=window, alpha=alpha, beta=beta, k=k)

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> Any:
        return self._add(LayerType.RAGGED_SOFTMAX, input, bounds)

    def add_fill(self, shape: Shape, op: FillOperation, output_type: DataType | None = None) -> Any:
        layer = self._add(LayerType.FILL, shape=shape, operation=op)
        if output_type is not None:
            layer.to_type = output_type
        return layer

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: DataType = DataType.INT8) -> Any:
        return self._add(LayerType.QUANTIZE, input, scale, to_type=output_type)

    def add_dequantize(self, input: ITensor, scale: ITensor, output_type: DataType = DataType.FLOAT) -> Any:
        return self._add(LayerType.DEQUANTIZE, input, scale, to_type=output_type)

    def add_dynamic_quantize(
        self, input: ITensor, axis: int, block_size: int, output_type: DataType, scale_type: DataType
    ) -> Any:
        settings: dict[str, Any] = {
            "axis": axis,
            "block_size": block_size,
            "to_type": output_type,
            "scale_type": scale_type,
        }
        return self._add(LayerType.DYNAMIC_QUANTIZE, input, outputs=2, **settings)

    def add_rnn_v2(
        self, input: ITensor, layer_count: int, hidden_size: int, max_seq_length: int, op: RNNOperation
    ) -> Any:
        outputs = 3 if checked("op", op, RNNOperation) is RNNOperation.LSTM else 2
        sizes = {"num_layers": layer_count, "hidden_size": hidden_size, "max_seq_length": max_seq_length}
        return self._add_fixed(LayerType.RNN_V2, [input], outputs, "", op=op, weights={}, biases={}, **sizes)

    def add_attention(
        self, query: ITensor, key: ITensor, value: ITensor, norm_op: AttentionNormalizationOp, causal: bool
    ) -> IAttention | None:
        entries = [self._add(LayerType.ATTENTION_INPUT, each) for each in (query, key, value)]
        return None if None in entries else IAttention(self._network, entries, norm_op, causal)

    def add_rotary_embedding(
        self, input: ITensor, cos_cache: ITensor, sin_cache: ITensor, interleaved: bool, rotary_embedding_dim: int
    ) -> Any:
        settings: dict[str, Any] = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
        return self._add(LayerType.ROTARY_EMBEDDING, input, cos_cache, sin_cache, **settings)

    def add_kv_cache_update(
        self, cache: ITensor, update: ITensor, write_indices: ITensor, cache_mode: KVCacheMode
    ) -> Any:
        return self._add(LayerType.KV_CACHE_UPDATE, cache, update, write_indices, cache_mode=cache_mode)

    def add_scatter(self, data: ITensor, indices: ITensor, updates: ITensor, mode: ScatterMode) -> Any:
        return self._add(LayerType.SCATTER, data, indices, updates, mode=mode)

    def add_einsum(self, inputs: Iterable[ITensor], equation: str) -> Any:
        return self._add(LayerType.EINSUM, *inputs, equation=equation)

    def add_assertion(self, condition: ITensor, message: str) -> Any:
        return self._add(LayerType.ASSERTION, condition, outputs=0, message=message)

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: DataType = DataType.INT32,
    ) -> Any:
        return self._add(LayerType.NMS, boxes, scores, max_output_boxes_per_class, outputs=2, indices_type=indices_type)

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> Any:
        return self._add(LayerType.GRID_SAMPLE, input, grid)

    def add_one_hot(self, indices: ITensor, values: ITensor, depth: ITensor, axis: int) -> Any:
        return self._add(LayerType.ONE_HOT, indices, values, depth, axis=axis)

    def add_non_zero(self, input: ITensor, indices_type: DataType = DataType.INT32) -> Any:
        return self._add(LayerType.NON_ZERO, input, indices_type=indices_type)

    def add_normalization(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> Any:
        return self._add(LayerType.NORMALIZATION, input, scale, bias, axes=axesMask)

    def add_normalization_v2(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> Any:
        return self._add(LayerType.NORMALIZATION, input, scale, bias, title="NormalizationV2", axes=axesMask)

    def add_reverse_sequence(self, input: ITensor, sequence_lens: ITensor) -> Any:
        return self._add(LayerType.REVERSE_SEQUENCE, input, sequence_lens)

    def add_squeeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(LayerType.SQUEEZE, input, axes)

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(LayerType.UNSQUEEZE, input, axes)

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: CumulativeOperation, exclusive: bool, reverse: bool
    ) -> Any:
        return self._add(LayerType.CUMULATIVE, input, axis, op=op, exclusive=exclusive, reverse=reverse)

    def add_loop(self) -> ILoop:
        return ILoop(self._network, Construct(f"(Unnamed Loop* {len(self._network.layers)})", is_loop=True))

    def add_if_conditional(self) -> IIfConditional:
        name = f"(Unnamed IfConditional* {len(self._network.layers)})"
        return IIfConditional(self._network, Construct(name, is_loop=False))

    def _add_fixed(self, kind: LayerType, inputs: Iterable[ITensor], outputs: int, title: str, **settings: Any) -> Any:
        """For settings that are no writable properties of the layer."""
        layer = self._add(kind, *inputs, outputs=outputs, title=title)
        if layer is not None:
            layer._layer.settings.update(settings)
        return layer

    def add_plugin_v2(self, inputs: Iterable[ITensor], plugin: Any) -> Any:
        if not isinstance(plugin, IPluginV2):
            reason = "V2 plugins come only from the registry's built-in creators. Write your own as IPluginV3"
            report_misuse(self._network.logger, "INetworkDefinition::addPluginV2", reason)
            return None
        title = "PluginV2Ext" if plugin.plugin_type == "BatchedNMS_TRT" else ""
        return self._add_fixed(LayerType.PLUGIN_V2, inputs, plugin.num_outputs, title, plugin=plugin)

    def add_plugin_v3(self, inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any) -> Any:
        if isinstance(plugin, IPluginV2):
            return self.add_plugin_v2(inputs, plugin)
        settings = {"plugin": checked("plugin", plugin, IPluginV3), "shape_input_count": len(shape_inputs)}
        title = "PluginV3_V3QUICK" if isinstance(plugin, DecoratedPlugin) else ""
        return self._add_fixed(LayerType.PLUGIN_V3, [*inputs, *shape_inputs], output_count(plugin), title, **settings)

    def add_plugin(self, tuple: Sequence[Any], aot: bool = False) -> Any:
        """Takes what `plugin.op.NAMESPACE.NAME(...)` gives."""
        return self.add_plugin_v3(*tuple)
