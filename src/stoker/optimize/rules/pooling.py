"""A rule that lets a max pooling read bytes."""

from __future__ import annotations

import math

import numpy as np

from stoker.ir import functions, shaping
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT32, INT8, UINT8
from stoker.ir.functions import scalar_constant
from stoker.ir.graph import Node, Value
from stoker.ir.trace import constant, emit, folding_constants
from stoker.optimize.rules.driver import Match, op_of, rule
from stoker.optimize.rules.operands import split_constant

_MOST_STEPS = 6


def _rising(node: Node) -> tuple[Value, tuple[Value, ...]] | None:
    """The variable operand and the constant ones of a step that keeps each channel's values in their order."""
    op = op_of(node)
    if op == "round":
        return node.inputs[0], ()
    x, amount = split_constant(node) or (None, None)
    if x is None or amount is None or amount.array is None or x.shape != node.output.shape:
        return None
    is_by_channel = (
        all(extent == 1 for extent in (*amount.shape[:1], *amount.shape[2:])) and np.isfinite(amount.array).all()
    )
    keeps_order = op not in ("mul", "div") or (bool((amount.array > 0).all()) and (op == "mul" or x is node.inputs[0]))
    return (x, (amount,)) if is_by_channel and keeps_order else None


def _follows_a_convolution(x: Value, depth: int = _MOST_STEPS) -> bool:
    if x.node is None or not isinstance(x.primitive, p.Map):
        return isinstance(x.primitive, p.Conv)
    return depth > 0 and any(_follows_a_convolution(each, depth - 1) for each in x.node.inputs)


@rule("cast")
def quantize_before_pooling(match: Match, x: Value) -> Value | None:
    """quantize(max(windows(x))) == max(windows(quantize(x))), so that the convolution before it stores bytes."""
    result, steps = match.node.output, []
    if result.dtype not in (INT8, UINT8) or x.dtype != FLOAT32:
        return None
    while (node := match.producer(x, "round", "add", "mul", "div", "min", "max")) and (parts := _rising(node)):
        x = parts[0]
        steps.append((op_of(node) or "", parts[1]))
    squeeze = match.producer(x, p.Reshape, p.View)
    peak = squeeze and match.producer(squeeze.inputs[0], p.Reduce)
    windows = peak and match.producer(peak.inputs[0], p.View)
    if not (squeeze and peak and windows and isinstance(view := windows.primitive, p.View)):
        return None
    taps = tuple(range(x.rank, windows.output.rank))
    if peak.primitive != p.Reduce("max", taps) or x is not shaping.squeeze(peak.output, *taps):
        return None
    pad = match.producer(windows.inputs[0], p.Pad)
    source = (pad or windows).inputs[0]
    keeps_channels = source.shape[:2] == x.shape[:2] == windows.inputs[0].shape[:2] and source.rank == x.rank
    if not keeps_channels or view.at(axes := [axis.size for axis in p.AXES[: len(view.shape)]])[1] != axes[1]:
        return None

    def quantized(value: Value) -> Value:
        for op, amounts in reversed(steps):
            value = functions.apply(op, value, *amounts)
        return value

    limits = np.iinfo(result.dtype)
    with folding_constants():
        lowest, highest = (quantized(constant(end, FLOAT32)).array for end in (-math.inf, math.inf))
    if lowest is None or highest is None or (lowest != limits.min).any() or (highest > limits.max).any():
        return None
    if not (match.is_alone(source) and _follows_a_convolution(source)) or (
        pad and scalar_constant(pad.inputs[1]) != -math.inf
    ):
        return None
    codes = functions.cast(quantized(source), result.dtype)
    padded = emit(pad.primitive, codes, constant(limits.min, result.dtype)) if pad else codes
    return shaping.squeeze(emit(peak.primitive, emit(view, padded)), *taps)
