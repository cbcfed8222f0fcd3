"""Asking a Python plugin for the types and shapes of its outputs, and placing a call to it in the graph."""

from __future__ import annotations

import json
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import control, shaping, sizes
from stoker.ir.graph import TensorType, Value
from stoker.ir.primitives import HostCall
from stoker.ir.sizes import LARGEST, Size, Symbol
from stoker.ir.trace import emit_all
from stoker.onnx.axes import extents
from stoker.runtime.host_calls import PLUGIN_CALL
from stoker.runtime.tensorrt import (
    DimensionOperation,
    DynamicPluginTensorDesc,
    IPluginV3,
    PluginCapabilityType,
    PluginTensorDesc,
)
from stoker.runtime.tensorrt.dtypes import from_numpy_dtype, to_numpy_dtype
from stoker.runtime.tensorrt.plugin.definitions import DecoratedPlugin
from stoker.runtime.tensorrt.plugin_calls import blaming, recreate

_OPERATIONS: dict[DimensionOperation, Callable[[Size, Size], Size]] = {
    DimensionOperation.SUM: operator.add,
    DimensionOperation.PROD: operator.mul,
    DimensionOperation.MAX: sizes.maximum,
    DimensionOperation.MIN: sizes.minimum,
    DimensionOperation.SUB: operator.sub,
    DimensionOperation.EQUAL: sizes.equal,
    DimensionOperation.LESS: sizes.less,
    DimensionOperation.FLOOR_DIV: operator.floordiv,
    DimensionOperation.CEIL_DIV: sizes.ceil_div,
}

IN_NETWORKS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The plugins that networks hold, by their record. Any other is made again by its creator."""


class CompiledPlugin(IPluginV3):
    """A C++ program's plugin. It works on the engine's stream alone, and is serialised only once it is configured."""

    configured_record = ""


class IDimensionExpr:
    def __init__(self, size: Size) -> None:
        self._size = size

    def is_constant(self) -> bool:
        return isinstance(self._size, int)

    def get_constant_value(self) -> int | None:
        return self._size if isinstance(self._size, int) else None


class DimsExprs(list[Any]):
    """Made from a rank, or from `IDimensionExpr`s."""

    def __init__(self, source: int | Iterable[IDimensionExpr] = 0) -> None:
        super().__init__([None] * source if isinstance(source, int) else source)


class IExprBuilder:
    def __init__(self) -> None:
        self._declared: dict[Symbol, tuple[int, Size]] = {}

    def constant(self, value: int) -> IDimensionExpr:
        return IDimensionExpr(operator.index(value))

    def operation(self, op: DimensionOperation, first: IDimensionExpr, second: IDimensionExpr) -> IDimensionExpr:
        return IDimensionExpr(_OPERATIONS[op](first._size, second._size))

    def declare_size_tensor(self, output_index: int, opt: IDimensionExpr, upper: IDimensionExpr) -> IDimensionExpr:
        """A size that the plugin writes to one of its outputs."""
        symbol = Symbol("size")
        self._declared[symbol] = output_index, upper._size
        return IDimensionExpr(symbol.size)


def trace_plugin(*operands: Value, record: str, shape_input_count: int, node_name: str) -> list[Value]:
    split = len(operands) - shape_input_count
    inputs, builder = operands[:split], IExprBuilder()
    shapes = [DimsExprs(map(IDimensionExpr, x.shape)) for x in inputs]
    values = [DimsExprs(map(IDimensionExpr, control.read_sizes(x))) for x in operands[split:]]
    with blaming(node_name, ModelError):
        plugin = IN_NETWORKS.get(record) or recreate(record)
        build = plugin.get_capability_interface(PluginCapabilityType.BUILD)
        input_types = [from_numpy_dtype(x.dtype) for x in inputs]
        if isinstance(build, DecoratedPlugin):
            dtypes, built = build.types_and_shapes(input_types, shapes, builder)
        else:
            dtypes, built = build.get_output_data_types(input_types), build.get_output_shapes(shapes, values, builder)
        declared = [[each._size for each in shape] for shape in built]
        greatest = {symbol: upper for symbol, (_, upper) in builder._declared.items()}
        types = tuple(
            TensorType(to_numpy_dtype(dtype), extents([sizes.substitute(size, greatest) for size in shape]))
            for dtype, shape in zip(dtypes, declared, strict=True)
        )
        _configure(build, [x.type for x in inputs], types)
        tactic = next(iter(build.get_valid_tactics() or ()), 0)
    attributes = {"name": node_name, "record": record, "tactic": int(tactic)}
    if isinstance(plugin, CompiledPlugin):
        attributes |= {"record": plugin.configured_record, "is_on_stream": True}
    outputs = emit_all(HostCall(PLUGIN_CALL, json.dumps(attributes), types), *inputs)
    written = {
        symbol: sizes.clamp(control.read_size(outputs[index], name="size"), 0, upper)
        for symbol, (index, upper) in builder._declared.items()
    }
    return [
        _front(x, [sizes.substitute(n, written) for n in shape]) for x, shape in zip(outputs, declared, strict=True)
    ]


def _front(x: Value, shape: Sequence[Size]) -> Value:
    """An output whose size the plugin decides lies densely at the front of its buffer."""
    if tuple(shape) == x.shape:
        return x
    return shaping.reshape(shaping.narrow(shaping.reshape(x, (x.count,)), 0, 0, sizes.product(shape)), shape)


def _configure(build: Any, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> None:
    descriptors = list(map(_descriptor, (*inputs, *outputs)))
    for position, each in enumerate(descriptors):
        if not build.supports_format_combination(position, descriptors, len(inputs)):
            raise UnsupportedError(
                f"the plugin does not take tensor {position} as a linear {each.desc.type.name} tensor, "
                "which is the only form that it can be given"
            )
    build.configure_plugin(descriptors[: len(inputs)], descriptors[len(inputs) :])


def _descriptor(type_: TensorType) -> DynamicPluginTensorDesc:
    dims = [size if isinstance(size, int) else -1 for size in type_.shape]
    least = [int(max(sizes.bounds(size)[0], 0)) for size in type_.shape]
    most = [int(min(sizes.bounds(size)[1], LARGEST)) for size in type_.shape]
    return DynamicPluginTensorDesc(PluginTensorDesc(dims, from_numpy_dtype(type_.dtype)), least, least, most)
