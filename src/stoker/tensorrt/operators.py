"""Operators for what TensorRT's networks can say and ONNX cannot."""

from collections.abc import Sequence

import onnx_ir as ir

from stoker.ir import control, functions, shaping, sizes
from stoker.ir.graph import Value
from stoker.onnx.definitions import USER_OPERATORS
from stoker.onnx.registry import Operator

from .plugin_tracing import trace_plugin

DOMAIN = "stoker.tensorrt"


def _as_sizes(x: Value, *, to: int, places: Sequence[int] = (), values: Sequence[int] = ()) -> Value:
    """The elements at `places` are known to have these `values`."""
    fixed = dict(zip(places, values, strict=True))
    elements = [fixed.get(place, size) for place, size in enumerate(control.read_sizes(x))]
    return shaping.from_sizes(elements, sizes.static(x.shape), ir.DataType(to).numpy())


def _assert(x: Value, holds: Value, *, message: str) -> Value:
    return functions.ensure(x, holds, message)


for _name, _function in (("Sizes", _as_sizes), ("Assert", _assert), ("Plugin", trace_plugin)):
    USER_OPERATORS[DOMAIN, _name] = Operator(_function)
