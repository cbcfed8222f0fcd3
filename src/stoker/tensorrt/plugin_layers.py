"""Plugins as layers: the built-in ones, which are operators of the compiler, and the user's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from stoker.runtime.tensorrt import (
    LayerType,
    PluginCapabilityType,
    PluginField,
    PluginFieldCollection,
    PluginFieldType,
    TensorRTPhase,
    get_plugin_registry,
)
from stoker.runtime.tensorrt.plugin_calls import blaming, record_of
from stoker.runtime.tensorrt.plugins import FIELD_DTYPES

from .emitter import Emitter, Operand
from .lowering.registry import lowers
from .operators import DOMAIN
from .plugin_tracing import IN_NETWORKS
from .records import NetworkError

_BATCHED_NMS = (
    "scoreThreshold iouThreshold",
    "shareLocation backgroundLabelId numClasses topK keepTopK isNormalized clipBoxes scoreBits caffeSemantics",
)
# The names of each one's float fields, and of its integer ones.
BUILT_IN = {
    "EfficientNMS_TRT": (
        "score_threshold iou_threshold",
        "max_output_boxes background_class score_activation class_agnostic box_coding",
    ),
    "BatchedNMS_TRT": _BATCHED_NMS,
    "BatchedNMSDynamic_TRT": _BATCHED_NMS,
}


@dataclass(frozen=True)
class IPluginV2:
    """A built-in plugin."""

    plugin_type: str
    _attributes: Mapping[str, float]
    plugin_version = "1"
    plugin_namespace = ""
    num_outputs = 4


class IPluginCreator:
    plugin_version = "1"
    plugin_namespace = ""

    def __init__(self, name: str) -> None:
        self.name = name
        kinds = zip(BUILT_IN[name], (PluginFieldType.FLOAT32, PluginFieldType.INT32), strict=True)
        self.field_names = PluginFieldCollection(
            PluginField(field, None, kind) for fields, kind in kinds for field in fields.split()
        )

    def create_plugin(self, name: str, field_collection: Sequence[PluginField], phase: Any = None) -> IPluginV2:
        kinds = {field.name: float if field.type is PluginFieldType.FLOAT32 else int for field in self.field_names}
        given = (field for field in field_collection if field.name in kinds and field.size)
        return IPluginV2(self.name, {field.name: kinds[field.name](field.data[0]) for field in given})


for _name in BUILT_IN:
    get_plugin_registry().register_creator(IPluginCreator(_name))


@lowers(LayerType.PLUGIN_V2)
def _built_in(emit: Emitter, *inputs: Operand, plugin: IPluginV2) -> list[str]:
    is_row = lacks_batch_axis(plugin, inputs)
    operands = [emit.unsqueeze(each, [0]) if is_row else each for each in inputs]
    results = emit.op_with_outputs(plugin.num_outputs, plugin.plugin_type, *operands, **plugin._attributes)
    return [emit.op("Squeeze", each, emit.constant([0])) for each in results] if is_row else results


def lacks_batch_axis(plugin: IPluginV2, inputs: Sequence[Operand]) -> bool:
    """Whether the boxes and scores are those of one picture, as with an implicit batch."""
    if len(inputs) < 2:
        return False
    return inputs[1].rank == 2 or (plugin.plugin_type.startswith("Batched") and inputs[0].rank == 3)


@lowers(LayerType.PLUGIN_V3)
def _in_python(emit: Emitter, *inputs: Operand, plugin: Any, shape_input_count: int) -> list[str]:
    with blaming(emit.prefix, NetworkError):
        record = record_of(plugin)
    IN_NETWORKS[record] = plugin
    attributes = {"domain": DOMAIN, "record": record, "shape_input_count": shape_input_count}
    return emit.op_with_outputs(output_count(plugin), "Plugin", *inputs, **attributes)


def output_count(plugin: Any) -> int:
    return int(plugin.get_capability_interface(PluginCapabilityType.BUILD).num_outputs)


def creator_for(node: onnx.NodeProto) -> Any:
    """The user's creator of the plugin that an ONNX node names, if there is one."""
    texts = {each.name: each.s.decode(errors="replace") for each in node.attribute}
    namespaces = [texts["plugin_namespace"]] if "plugin_namespace" in texts else ["", node.domain]
    found = (get_plugin_registry().get_creator(node.op_type, texts.get("plugin_version") or "1", n) for n in namespaces)
    return next((each for each in found if each is not None and not isinstance(each, IPluginCreator)), None)


def plugin_settings(node: onnx.NodeProto, creator: Any) -> dict[str, Any]:
    """The settings of the layer for such a node. Its attributes become the fields that the creator lists."""
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    with blaming(node.name or node.op_type, NetworkError):
        fields = [_field(field, attributes[field.name]) for field in creator.field_names if field.name in attributes]
        plugin = creator.create_plugin(node.name, PluginFieldCollection(fields), TensorRTPhase.BUILD)
        if output_count(plugin) != len(node.output):
            raise NetworkError(f"Its plugin has {output_count(plugin)} outputs, and it has {len(node.output)}.")
    return {"plugin": plugin, "shape_input_count": len(attributes.get("tensorrt_plugin_shape_input_indices", ()))}


def _field(listed: PluginField, value: Any) -> PluginField:
    if isinstance(value, bytes):
        return PluginField(listed.name, value, PluginFieldType.CHAR)
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return PluginField(listed.name, array.astype(FIELD_DTYPES.get(listed.type, array.dtype)))
