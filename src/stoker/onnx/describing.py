"""What a model says of itself, for its engine's header."""

from __future__ import annotations

from typing import Any

import onnx_ir

from stoker.onnx.inputs import declared_shape
from stoker.onnx.pytorch import CALL

_FIRST_VERSION_WITH_DEFAULTS = 4
"""Before this IR version, every initializer had to be listed as an input."""


def _text(entry: str | bytes | None) -> str:
    # Protobuf gives a string that is not UTF-8 as bytes.
    return entry.decode(errors="replace") if isinstance(entry, bytes) else entry or ""


def metadata_of(model: onnx_ir.Model) -> dict[str, str]:
    return {_text(key): _text(value) for key, value in model.metadata_props.items()}


def declarations_of(model: onnx_ir.Model) -> dict[str, Any]:
    """As onnxruntime's API tells them, and for a PyTorch module, how it is called."""
    graph = model.graph
    inputs = graph.inputs if model.ir_version >= _FIRST_VERSION_WITH_DEFAULTS else ()
    texts = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": graph.doc_string,
    }
    shapes = ((value, declared_shape(value)) for value in (*graph.outputs, *graph.inputs))
    declared = {
        "about": {key: _text(text) for key, text in texts.items()} | {"version": model.model_version or 0},
        "shapes": {
            _text(value.name): shape and [_text(axis) if isinstance(axis, bytes) else axis for axis in shape]
            for value, shape in shapes
        },
        "defaults": {_text(x.name): x.const_value.dtype.numpy().name for x in inputs if x.const_value is not None},
    }
    return {"declared": declared} | ({"call": model.meta[CALL]} if CALL in model.meta else {})
