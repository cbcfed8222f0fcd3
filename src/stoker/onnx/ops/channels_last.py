"""onnxruntime's operators on images whose channels come last. Layout is the optimiser's affair, so these are views."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker.ir import functions, shaping
from stoker.ir.graph import Value
from stoker.onnx.attributes import forwarded
from stoker.onnx.ops import contrib, convolution, normalization, pooling
from stoker.onnx.registry import contrib_op


def _channels_first(x: Value) -> Value:
    return shaping.move_axis(x, -1, 1)


def in_layout(channels_last: bool, function: Callable[[Value], Value], x: Value) -> Value:
    """Apply a function that takes and gives its channels on the second axis."""
    return shaping.move_axis(function(_channels_first(x)), 1, -1) if channels_last else function(x)


@contrib_op("NhwcConv")
def conv(x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return in_layout(True, lambda x: convolution.conv(x, _channels_first(w), bias, **attributes), x)


@contrib_op("NhwcFusedConv")
def fused_conv(
    x: Value, w: Value, bias: Value | None = None, residual: Value | None = None, **attributes: Any
) -> Value:
    """Unlike NhwcConv's, its weights are in the standard order."""
    addend = None if residual is None else _channels_first(residual)
    return in_layout(True, lambda x: forwarded(contrib.fused_conv)(x, w, bias, addend, **attributes), x)


@contrib_op("NhwcMaxPool")
def max_pool(x: Value, **attributes: Any) -> Value:
    return in_layout(True, lambda x: forwarded(pooling.max_pool)(x, output_count=1, **attributes)[0], x)


@contrib_op("GroupNorm")
@forwarded
def group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    groups: int,
    activation: bool,
    epsilon: float = 1e-5,
    channels_last: bool = True,
) -> Value:
    def normalized(x: Value) -> Value:
        y = normalization.group_normalization(x, scale, shift, num_groups=groups, epsilon=epsilon, opset=21)
        return y * functions.sigmoid(y) if activation else y

    return in_layout(channels_last, normalized, x)


@contrib_op("SkipGroupNorm")
def skip_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    channels_last: bool = True,
    **attributes: Any,
) -> list[Value]:
    space = (1, 2) if channels_last else (2, 3)
    total = x + (shaping.unsqueeze(skip, *space) if skip.rank == 2 else skip)
    if bias is not None:
        total = total + shaping.unsqueeze(bias, 0, *space)
    return [group_norm(total, scale, shift, channels_last=channels_last, **attributes), total]
