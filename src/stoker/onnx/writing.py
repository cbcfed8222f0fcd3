"""Writing ONNX: new nodes under names of their own, and a source graph as a protocol buffer that stands alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir
from numpy.typing import ArrayLike, DTypeLike

from stoker.errors import UnsupportedError


def element_type(dtype: DTypeLike) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def value_info(name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, element_type(dtype), shape)


class GraphBuilder:
    """Collects nodes and initializers. Tensors go by name, and it hands out names that nothing else has."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx_ir.TensorProtocol] = {}
        self.prefix = ""
        self._taken = set(reserved)

    def unique(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def fresh(self, hint: str) -> str:
        return self.unique(f"{self.prefix}/{hint}")

    def op(self, op_type: str, *inputs: str | None, **attributes: Any) -> str:
        return self.op_with_outputs(1, op_type, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, op_type: str, *inputs: str | None, **attributes: Any) -> list[str]:
        names = [str(name or "") for name in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.fresh(op_type) for _ in range(count)]
        self.nodes.append(onnx.helper.make_node(op_type, names, outputs, name=outputs[0], **attributes))
        return outputs

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = self.fresh("constant")
        self.initializers[name] = onnx_ir.Tensor(np.asarray(value, dtype), name=name)
        return name

    def move_into(self, graph: onnx_ir.Graph, values: dict[str, onnx_ir.Value], version: int | None = None) -> None:
        """Append what was collected to a graph. `values` holds what the nodes read, and gains what they write."""
        for name, tensor in self.initializers.items():
            values[name] = onnx_ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            graph.register_initializer(values[name])
        for proto in self.nodes:
            values.update({name: onnx_ir.Value(name=name) for name in proto.output})
            inputs, outputs = list(map(values.get, proto.input)), [values[name] for name in proto.output]
            attributes = list(map(onnx_ir.serde.deserialize_attribute, proto.attribute))
            node = onnx_ir.Node(
                "", proto.op_type, inputs, attributes, outputs=outputs, name=proto.name, version=version
            )
            graph.append(node)
        self.nodes, self.initializers = [], {}

    def to_proto(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto], opsets: Mapping[str, int]
    ) -> onnx.ModelProto:
        tensors = [onnx_ir.serde.serialize_tensor(tensor) for tensor in self.initializers.values()]
        imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
        version = max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
        graph = onnx.helper.make_graph(self.nodes, "model", inputs, outputs, tensors)
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="stoker")


def to_proto(model: onnx_ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside it."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    size = sum(value.const_value.nbytes for value in values if value.const_value is not None)
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError(
            f"this step needs the model in one piece of under 2 GB, and its weights take {size} bytes."
        )
    if any(isinstance(value.const_value, onnx_ir.ExternalTensor) for value in values):
        model = onnx_ir.external_data.load_to_model(model.clone())
    return onnx_ir.to_proto(model)
