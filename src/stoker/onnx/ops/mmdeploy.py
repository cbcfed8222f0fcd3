"""The nodes of mmdeploy and MMCV. Those for boxes, regions, norms and deformed filters are with their families."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT64
from stoker.ir.graph import Value
from stoker.ir.trace import constant
from stoker.onnx.ops import resize, sampling
from stoker.onnx.registry import default_values, onnx_op, plugin

_INTERPOLATIONS = dict(enumerate(("linear", "nearest", "cubic")))
_PADDINGS = dict(enumerate(("zeros", "border", "reflection")))


@onnx_op("Mark", domain="mmdeploy")
def mark(x: Value, **ignored: object) -> Value:
    return x


@plugin("grid_sampler")
def grid_sampler(
    x: Value, grid: Value, *, interpolation_mode: int, padding_mode: int, align_corners: bool, **ignored: object
) -> Value:
    if interpolation_mode not in _INTERPOLATIONS or padding_mode not in _PADDINGS:
        raise ModelError(f"its interpolation_mode {interpolation_mode} or its padding_mode {padding_mode} is unknown")
    mode, padding = _INTERPOLATIONS[interpolation_mode], _PADDINGS[padding_mode]
    return sampling.grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding)


@plugin("TRTBicubicInterpolate")
def bicubic(x: Value, *, scale_factor: Sequence[float], align_corners: bool = True, **ignored: object) -> Value:
    convention = "align_corners" if align_corners else "half_pixel"
    attributes: dict[str, Any] = {
        **default_values("", "Resize", 13),
        "mode": "cubic",
        "coordinate_transformation_mode": convention,
    }
    return resize.resize(x, None, constant([1, 1, scale_factor[0], scale_factor[-1]], FLOAT32), **attributes)


@plugin("GatherTopk")
def gather_top_k(x: Value, indices: Value, **ignored: object) -> Value:
    axis = indices.rank - 1
    indices = shaping.unsqueeze(functions.cast(indices, INT64), *range(indices.rank, x.rank))
    return shaping.take_along(x, shaping.expand(indices, shaping.with_extent(x.shape, axis, indices.shape[axis])), axis)


@plugin("GridPriorsTRT")
def grid_priors(
    anchors: Value, rows: Value, columns: Value, *, stride_h: int, stride_w: int, **ignored: object
) -> Value:
    """The anchors at each place of a feature map. `rows` and `columns` count by their lengths alone."""
    shape = (rows.shape[0], columns.shape[0], 1, 4)
    shifts = shaping.indexed(
        shape, lambda y, x, _, side: sizes.select(sizes.equal(side % 2, 0), x * stride_w, y * stride_h)
    )
    placed = functions.cast(shifts, anchors.dtype) + anchors
    return shaping.reshape(placed, (sizes.product(placed.shape[:3]), 4))


@plugin("ScaledDotProductAttentionTRT")
def scaled_dot_product_attention(
    q: Value, k: Value, v: Value, bias: Value | None = None, **ignored: object
) -> list[Value]:
    """The result, and the weights. Its heads are part of the batch."""
    scores = functions.matmul(q, shaping.swap_last_axes(k)) / functions.sqrt(functions.as_value(q.shape[2], q.dtype))
    weights = functions.softmax(scores if bias is None else scores + bias, [2])
    return [functions.matmul(weights, v), weights]
