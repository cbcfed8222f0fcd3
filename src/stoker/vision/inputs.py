"""The inputs of a model of pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir

from stoker.files.fitting import layout_of
from stoker.onnx.inputs import declared_shape, graph_inputs
from stoker.onnx.writing import GraphBuilder
from stoker.runtime import TensorInfo
from stoker.vision.frames import PictureInput

_MASK = "pixel_mask"


def find_picture(model: onnx_ir.Model, shapes: Mapping[str, Sequence[int]]) -> PictureInput | None:
    """Its one input for pictures, if it has one. `shapes` stand in for those that it does not declare."""
    found = []
    for value in graph_inputs(model.graph):
        name, declared = value.name or "", declared_shape(value)
        shape = tuple("?" if axis is None else axis for axis in declared or ["?"] * len(shapes.get(name, ())))
        if value.dtype is None:
            continue
        tensor = TensorInfo(name, value.dtype.numpy(), tuple(shapes.get(name, shape)))
        if (layout := layout_of(tensor)) is not None:
            height, width = (side if isinstance(side := shape[layout.axes.index(x)], int) else None for x in "HW")
            found.append(PictureInput(name, tensor.dtype.name, layout.axes, layout.fixed("C", 3), height, width))
    # Whatever has rows and columns could be a grey picture, so it counts only if nothing else does.
    found = [each for each in found if len(each.axes) == 4] or [each for each in found if len(each.axes) == 3]
    return found[0] if len(found) == 1 else None


def with_full_mask(model: onnx_ir.Model) -> onnx_ir.Model:
    """The models of transformers take a mask of the pixels that count. For a frame, all of them do."""
    picture = find_picture(model, {})
    masks = [value for value in graph_inputs(model.graph) if value.name == _MASK and len(value.shape or ()) == 3]
    if not masks or picture is None or picture.axes != "NCHW":
        return model
    model = model.clone()
    values = {value.name or "": value for value in model.graph.inputs}
    mask, builder = values[_MASK], GraphBuilder()
    assert mask.dtype is not None
    builder.prefix = f"({_MASK})"
    sides = builder.op("Shape", picture.name)
    extents = [
        builder.constant([own], np.int64)
        if isinstance(own, int)
        else builder.op("Gather", sides, builder.constant([at]))
        for own, at in zip(declared_shape(mask) or (), (0, 2, 3), strict=True)
    ]
    one = onnx.numpy_helper.from_array(np.ones(1, mask.dtype.numpy()))
    full = builder.op("ConstantOfShape", builder.op("Concat", *extents, axis=0), value=one)
    builder.move_into(model.graph, values)
    for node, place in list(mask.uses()):
        node.replace_input_with(place, values[full])
    model.graph.inputs.remove(mask)
    model.graph.sort()
    return model
