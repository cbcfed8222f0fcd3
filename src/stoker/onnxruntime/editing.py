"""The options that change a model before it is built."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from stoker.errors import OptionError
from stoker.onnxruntime.options import SessionOptions


def edited(source: Any, options: SessionOptions, overridden: Collection[str]) -> Any:
    """With the options' sizes and initializers, and with the `overridden` initializers as plain inputs."""
    if not (overridden or options._initializers or options._sizes_by_name or options._sizes_by_denotation):
        return source
    import onnx_ir  # A start that finds its engine in the cache needs none of this.

    from stoker.onnx.reading import read_model
    from stoker.onnx.writing import to_proto

    model = read_model(source)
    for name, array in options._initializers.items():
        if name not in model.graph.initializers:
            raise OptionError(f"a value is given for '{name}', which is no initializer of the model.")
        model.graph.initializers[name].const_value = onnx_ir.tensor(array, name=name)
    for name in overridden:
        model.graph.initializers.pop(name).const_value = None
    for value in model.graph.inputs:
        if (shape := value.shape) is not None:
            sizes = (options._sizes_by_denotation.get(shape.get_denotation(at) or "", x) for at, x in enumerate(shape))
            value.shape = onnx_ir.Shape(
                [x if isinstance(x, int) else options._sizes_by_name.get(str(x), x) for x in sizes]
            )
    return to_proto(model)
