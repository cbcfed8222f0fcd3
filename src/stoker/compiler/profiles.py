"""Optimization profiles: the shapes that a user wants an engine tuned for, and limited to."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx_ir

from stoker.compiler.options import Shapes
from stoker.errors import OptionError
from stoker.ir.sizes import LARGEST
from stoker.spelling import suggestion

Extents: TypeAlias = tuple[int, ...]
Profile: TypeAlias = dict[str, tuple[Extents, Extents, Extents]]

_FORM = "Give one shape such as (1, 3, 224, 224), or three: the least, the optimum and the greatest."


def read_profiles(shapes: Shapes | None, model: onnx_ir.Model) -> list[Profile]:
    listed = [shapes] if isinstance(shapes, Mapping) else shapes or []
    if not isinstance(listed, Sequence) or not all(isinstance(profile, Mapping) for profile in listed):
        raise OptionError(f"shapes must map input names to shapes, or be a list of such maps, not {shapes!r}.")
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs if value.name and value.name not in graph.initializers}
    for name in (name for profile in listed for name in profile if name not in inputs):
        known = ", ".join(f"'{each}'" for each in inputs) or "none"
        raise OptionError(f"the model has no input named {name!r}.{suggestion(name, inputs)} Its inputs: {known}.")
    return [{name: read_range(inputs[name], given) for name, given in profile.items()} for profile in listed if profile]


def read_range(value: onnx_ir.Value, given: Any) -> tuple[Extents, Extents, Extents]:
    try:
        is_range = len(given) > 0 and hasattr(given[0], "__len__")
        least, optimum, most = (tuple(map(operator.index, shape)) for shape in (given if is_range else [given] * 3))
    except (TypeError, ValueError, KeyError):
        raise OptionError(f"{given!r} is not a shape for input '{value.name}'. {_FORM}") from None
    declared = None if value.shape is None else [n if isinstance(n, int) and n >= 0 else str(n) for n in value.shape]
    for shape in (least, optimum, most):
        if len(shape) != len(least if declared is None else declared):
            raise OptionError(
                f"input '{value.name}' has shape {declared or list(least)}, so it cannot be {list(shape)}."
            )
    for axis, extents in enumerate(zip(least, optimum, most, strict=True)):
        if not 0 <= extents[0] <= extents[1] <= extents[2] <= LARGEST:
            raise OptionError(
                f"axis {axis} of input '{value.name}' is given the sizes {', '.join(map(str, extents))}.\n"
                f"  The least, the optimum and the greatest must be in that order, from 0 to {LARGEST}."
            )
        if declared is not None and isinstance(declared[axis], int) and set(extents) != {declared[axis]}:
            raise OptionError(
                f"input '{value.name}' has shape {declared}: the model fixes axis {axis} at {declared[axis]}.\n"
                f"  Give that size, or export the model again with a dynamic axis."
            )
    return least, optimum, most


def overall_ranges(profiles: Sequence[Profile]) -> dict[str, tuple[Extents, Extents]]:
    """The least and greatest shape of each input that every profile limits."""
    limited = [name for name in (profiles[0] if profiles else ()) if all(name in profile for profile in profiles)]
    ranges = {}
    for name in limited:
        shapes = [shape for profile in profiles for shape in profile[name]]
        if len({len(shape) for shape in shapes}) > 1:
            raise OptionError(f"the profiles give input '{name}' different numbers of axes.")
        axes = list(zip(*shapes, strict=True))
        ranges[name] = tuple(map(min, axes)), tuple(map(max, axes))
    return ranges
