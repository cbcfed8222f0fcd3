"""A C++ program's plugins and their creators, as Python's. cpp/src/plugins.h is the other end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from stoker.errors import ModelError
from stoker.ir.sizes import LARGEST
from stoker.runtime.tensorrt.plugin_calls import record_of
from stoker.runtime.tensorrt.plugins import FIELD_DTYPES
from stoker.tensorrt import (
    DataType,
    DimensionOperation,
    DynamicPluginTensorDesc,
    IExprBuilder,
    INetworkDefinition,
    IPluginCreatorV3One,
    PluginField,
    PluginFieldCollection,
    PluginFieldType,
    get_plugin_registry,
)
from stoker.tensorrt.plugin_tracing import CompiledPlugin, IDimensionExpr

from .callbacks import Ask, InProgram

Shapes = Sequence[Sequence[IDimensionExpr]]
Spelled = Sequence[tuple[str, int, bytearray]]


def _fields(spelled: Spelled) -> PluginFieldCollection:
    return PluginFieldCollection(PluginField(name, data, PluginFieldType(kind)) for name, kind, data in spelled)


def stock_plugin(name: str, spelled: Spelled) -> Any:
    fields = [PluginField(each.name, each.data.view(FIELD_DTYPES[each.type])) for each in _fields(spelled)]
    return get_plugin_registry().get_creator(name, "1").create_plugin(name, fields)


@dataclass(eq=False)
class Plugin(CompiledPlugin):
    ask: Ask
    number: int
    address: int
    plugin_name: str
    plugin_version: str
    plugin_namespace: str
    num_outputs: int
    is_v2: bool
    is_dynamic: bool
    network: INetworkDefinition | None = None  # None for a parsed node, whose batch is always explicit.
    _tactic: int = field(default=0, init=False)

    @property
    def _lacks_batch(self) -> bool:
        """A plugin for fixed shapes never sees the batch axis, so one that the network has is taken off for it."""
        return not self.is_dynamic and not (self.network is not None and self.network.has_implicit_batch_dimension)

    def get_fields_to_serialize(self) -> PluginFieldCollection:
        """Until it is configured, it is known by its number."""
        return PluginFieldCollection([PluginField("stoker.number", np.int64(self.number))])

    def get_output_data_types(self, input_types: Sequence[DataType]) -> list[DataType]:
        return list(map(DataType, self.ask("plugin_types", self.number, list(map(int, input_types)))))

    def get_output_shapes(self, inputs: Shapes, shape_inputs: Shapes, builder: IExprBuilder) -> Shapes:
        given = [*(shape[self._lacks_batch :] for shape in inputs), *shape_inputs]
        constants = [[size.get_constant_value() for size in shape] for shape in given]
        steps, shapes = self.ask("plugin_shapes", self.number, constants, len(shape_inputs))
        sizes = [size for shape in given for size in shape]
        if any(None in places for places in (*steps, *shapes)):
            raise ModelError("it gave a size that came from neither its inputs nor the IExprBuilder")
        for kind, *operands in steps[len(sizes) :]:
            if kind == "constant":
                sizes.append(builder.constant(*operands))
            elif kind == "size":
                sizes.append(builder.declare_size_tensor(operands[0], sizes[operands[1]], sizes[operands[2]]))
            else:
                sizes.append(builder.operation(DimensionOperation(operands[0]), sizes[operands[1]], sizes[operands[2]]))
        batch = inputs[0][:1] if self._lacks_batch and inputs else []
        return [[*batch, *(sizes[place] for place in shape)] for shape in shapes]

    def _described(self, tensors: Sequence[DynamicPluginTensorDesc]) -> list[Any]:
        """Plugins allocate by the greatest shape, so an axis with no bound is given its least. A run says more."""
        start, rows = int(self._lacks_batch), []
        for each in tensors:
            most = [high if high < LARGEST else max(low, 1) for low, high in zip(each.min, each.max, strict=True)]
            rows.append([list(each.desc.dims), list(each.min), most, most])
        batch_size = rows[0][-1][0] if start and rows[0][-1] else 1
        types = (int(each.desc.type) for each in tensors)
        return [batch_size, [[kind, *(x[start:] for x in row)] for kind, row in zip(types, rows, strict=True)]]

    def supports_format_combination(self, pos: int, in_out: Sequence[DynamicPluginTensorDesc], num_inputs: int) -> bool:
        return bool(self.ask("plugin_supports", self.number, pos, self._described(in_out)))

    def configure_plugin(self, inp: Sequence[DynamicPluginTensorDesc], out: Sequence[DynamicPluginTensorDesc]) -> None:
        spelled, self._tactic, workspace = self.ask("plugin_finish", self.number, self._described([*inp, *out]))
        fields = _fields(spelled)
        if self._lacks_batch:
            fields.append(PluginField("stoker.lacks_batch"))
        # A V3 plugin need not be able to say this once the build is over.
        if workspace is not None and all(size < LARGEST for each in (*inp, *out) for size in each.max):
            fields.append(PluginField("stoker.workspace", np.int64(workspace)))
        configured = SimpleNamespace(**vars(self), get_fields_to_serialize=lambda: fields)
        self.configured_record = record_of(SimpleNamespace(get_capability_interface=lambda _: configured))

    def get_valid_tactics(self) -> list[int]:
        return [self._tactic]


class Creator(InProgram, IPluginCreatorV3One):
    def create_plugin(self, name: str, fc: PluginFieldCollection, phase: Any) -> Any:
        spelled = [(each.name, int(each.type), each.data.tobytes()) for each in fc]
        return self.ask("create_plugin", self.address, name, spelled)


def register_creators(ask: Ask) -> None:
    """Makes the program's creators those that the ONNX parser finds."""
    registry = get_plugin_registry()
    for stale in [each for each in registry.all_creators if isinstance(each, Creator)]:
        registry.deregister_creator(stale)
    for address, name, version, namespace, spelled in filter(None, ask("creators", 0)):
        creator = Creator(ask, address)
        creator.name, creator.plugin_version, creator.field_names = name, version, _fields(spelled)
        if registry.get_creator(name, version, namespace) is None:
            registry.register_creator(creator, namespace)
