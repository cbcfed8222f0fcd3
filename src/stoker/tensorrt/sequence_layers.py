"""`IRNNv2Layer` and a transformer's layers. Some set their weights and optional inputs through members of their own."""

from __future__ import annotations

from typing import Any

from stoker.runtime.tensorrt import (
    AttentionNormalizationOp,
    DataType,
    KVCacheMode,
    LayerType,
    RNNDirection,
    RNNGateType,
    RNNInputMode,
    Weights,
)
from stoker.runtime.tensorrt.memory import as_weights

from .layer import ILayer, Setting, append_layer
from .records import Network
from .tensor import ITensor, checked


def _fixed(name: str) -> Any:
    return property(lambda view: view._layer.settings[name])


def _optional_input(index: int) -> Any:
    return property(lambda view: view.get_input(index), lambda view, tensor: view.set_input(index, tensor))


def _set_gate(view: ILayer, table: str, index: int, gate: RNNGateType, is_w: bool, values: Any) -> None:
    view._layer.settings[table][index, checked("gate", gate, RNNGateType), bool(is_w)] = as_weights(values)
    view._network.changed(view._layer.outputs)


class IRNNv2Layer(ILayer, kind=LayerType.RNN_V2, most_inputs=4):
    __slots__ = ()
    num_layers = _fixed("num_layers")
    hidden_size = _fixed("hidden_size")
    max_seq_length = _fixed("max_seq_length")
    op = _fixed("op")
    data_length = property(lambda view: view.get_input(0).shape[-1])
    input_mode = Setting(RNNInputMode.LINEAR)
    direction = Setting(RNNDirection.UNIDIRECTION)
    hidden_state = _optional_input(1)
    cell_state = _optional_input(2)
    seq_lengths = _optional_input(3)

    def set_weights_for_gate(self, layer_index: int, gate: RNNGateType, is_w: bool, weights: Any) -> None:
        _set_gate(self, "weights", layer_index, gate, is_w, weights)

    def set_bias_for_gate(self, layer_index: int, gate: RNNGateType, is_w: bool, bias: Any) -> None:
        _set_gate(self, "biases", layer_index, gate, is_w, bias)

    def get_weights_for_gate(self, layer_index: int, gate: RNNGateType, is_w: bool) -> Any:
        return self._layer.settings["weights"].get((layer_index, gate, is_w), Weights()).numpy()

    def get_bias_for_gate(self, layer_index: int, gate: RNNGateType, is_w: bool) -> Any:
        return self._layer.settings["biases"].get((layer_index, gate, is_w), Weights()).numpy()


class IRotaryEmbeddingLayer(ILayer, kind=LayerType.ROTARY_EMBEDDING, most_inputs=4):
    __slots__ = ()
    interleaved = Setting(False)
    rotary_embedding_dim = Setting(0)


class IKVCacheUpdateLayer(ILayer, kind=LayerType.KV_CACHE_UPDATE):
    __slots__ = ()
    cache_mode = Setting(KVCacheMode.LINEAR)


class IAttentionBoundaryLayer(ILayer):
    __slots__ = ()
    attention = _fixed("attention")


class IAttentionInputLayer(IAttentionBoundaryLayer, kind=LayerType.ATTENTION_INPUT):
    __slots__ = ()


class IAttentionOutputLayer(IAttentionBoundaryLayer, kind=LayerType.ATTENTION_OUTPUT, most_inputs=5):
    __slots__ = ()


class IAttention:
    """An input layer for each of the query, the key and the value, and an output layer that holds the settings."""

    num_outputs = 1
    norm_op = Setting(AttentionNormalizationOp.SOFTMAX)
    causal = Setting(False)
    normalization_quantize_to_type = Setting(None, convert=DataType)
    mask = _optional_input(3)
    normalization_quantize_scale = _optional_input(4)

    def __init__(
        self, network: Network, entries: list[ILayer], norm_op: AttentionNormalizationOp, causal: bool
    ) -> None:
        self.name, self.metadata, self.decomposable = f"(Unnamed Attention* {len(network.layers)})", "", False
        self._entries = entries
        operands = [ITensor(network, each._layer.outputs[0]) for each in entries]
        self._exit: ILayer = append_layer(network, LayerType.ATTENTION_OUTPUT, operands)
        self._network, self._layer = network, self._exit._layer
        for layer in (*entries, self._exit):
            layer._layer.settings["attention"] = self
        self.norm_op, self.causal, self._layer.settings["normalization_quantize_to_type"] = norm_op, causal, None

    @property
    def num_inputs(self) -> int:
        return len(self._layer.inputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._entries[index].get_input(0) if index in range(3) else self._exit.get_input(index)

    def set_input(self, index: int, tensor: ITensor) -> bool:
        layer, place = (self._entries[index], 0) if index in range(3) else (self._exit, index)
        layer.set_input(place, tensor)
        return self.get_input(index) == tensor

    def get_output(self, index: int) -> ITensor | None:
        return self._exit.get_output(index)
