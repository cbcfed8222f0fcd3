"""Multiplies bytes where a model multiplies their decoded values. Zero points and scales move to the epilogue.

The importer leaves the decoding of byte weights unfolded, so this runs first, and in a trace that does not fold.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT32, FLOATS, INT8, INT32, UINT8, Array, DType
from stoker.ir.graph import Node, Value
from stoker.ir.low_precision import FLOAT8, decoded_from
from stoker.ir.sizes import Size
from stoker.ir.trace import constant, emit, folding_constants
from stoker.optimize.flow import viewed
from stoker.optimize.rules.driver import Match, op_of, rule
from stoker.optimize.rules.operands import along, as_vector, channel_axis, weight_axis, without_repeats

_MAX_DEPTH = 1 << 16
"""So many products of bytes still sum within int32."""
_MAX_BORDER_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class _Decoding:
    """`(codes - zero) * scale`"""

    codes: Value
    zero: Value | None = None
    scale: Value | None = None


def _decoding(match: Match, value: Value) -> _Decoding | None:
    if (floats := decoded_from(value)) is not None:
        return _Decoding(floats)
    node = match.producer(value, "cast", "sub", "mul", p.View, p.Reshape, uses=None, any_pins=True)
    if node is None:
        return None
    first, op = node.inputs[0], op_of(node)
    if op == "cast":
        return _Decoding(first) if first.dtype in (INT8, UINT8) else None
    if op is None:
        inner = _decoding(match, first)
        return None if inner is None else _rearranged(inner, node)
    for x, other in [node.inputs] if op == "sub" else [node.inputs, node.inputs[::-1]]:
        is_next = op_of(x.node) in (("cast",) if op == "sub" else ("cast", "sub")) or decoded_from(x) is not None
        if is_next and x.shape == value.shape and (inner := _decoding(match, x)) is not None:
            if op == "mul":
                return dataclasses.replace(inner, scale=other)
            return _Decoding(inner.codes, other) if _holds_bytes(other) else None
    return None


def _holds_bytes(zero: Value) -> bool:
    if zero.array is not None:
        return bool(np.isin(zero.array, np.arange(-128, 256)).all())
    cast = viewed(zero).node
    return cast is not None and op_of(cast) == "cast" and cast.inputs[0].dtype in (INT8, UINT8)


def _rearranged(decoding: _Decoding, node: Node) -> _Decoding | None:
    view, parts = node.primitive, []
    for part in (decoding.zero, decoding.scale):
        if part is None or part.count == 1:
            parts.append(None if part is None else shaping.reshape(part, ()))
        elif isinstance(view, p.View):
            parts.append(without_repeats(shaping.view(part, view.shape, lambda *at: view.at(at))))
        else:
            return None
    return _Decoding(emit(view, decoding.codes), *parts)


def _per_output(part: Value | None, default: int, anchor: Node) -> Array | None:
    return np.array([default]) if part is None else as_vector(part, weight_axis(anchor))


def _operands(match: Match, precision: str, dtypes: Container[DType]) -> tuple[_Decoding, _Decoding] | None:
    """An activation with one scale and zero point, and constant weights, if both are decoded from these types."""
    if match.node.origin.pins.precision not in (None, precision) or match.node.output.dtype not in FLOATS:
        return None
    left, right = (_decoding(match, x) for x in match.node.inputs)
    if left is None or right is None or right.codes.array is None:
        return None
    is_uniform = all(part is None or part.count == 1 for part in (left.zero, left.scale))
    return (left, right) if is_uniform and left.codes.dtype in dtypes and right.codes.dtype in dtypes else None


def _joint_scale(anchor: Node, left: _Decoding, scales: Array) -> Value:
    scale = constant(scales.reshape(along(channel_axis(anchor), anchor.output.rank)), FLOAT32)
    return scale if left.scale is None else scale * functions.cast(shaping.reshape(left.scale, ()), FLOAT32)


@rule(p.MatMul, p.Conv)
def multiply_float8(match: Match, *_: Value) -> Value | None:
    """(a * sa) @ (b * sb) == (a @ b) * sa * sb, with sums in float32."""
    with folding_constants():
        found = _operands(match, "fp8", [FLOAT8])
        scales = None if found is None else _per_output(found[1].scale, 1, match.node)
        if found is None or scales is None or any(operand.zero is not None for operand in found):
            return None
        anchor = match.node.primitive
        assert isinstance(anchor, p.MatMul | p.Conv)
        if isinstance(anchor, p.Conv) and anchor.groups != 1:
            return None
        total = emit(dataclasses.replace(anchor, dtype=FLOAT32), found[0].codes, found[1].codes)
        return functions.cast(total * _joint_scale(match.node, found[0], scales), match.node.output.dtype)


@rule(p.MatMul, p.Conv)
def multiply_bytes(match: Match, *_: Value) -> Value | None:
    """((a - za) * sa) @ ((b - zb) * sb) == (a @ (b - zb) - za * sum(b - zb)) * sa * sb, with exact sums in int32."""
    with folding_constants():
        found = _operands(match, "int8", (INT8, UINT8))
        return None if found is None else _byte_product(match.node, *found)


def _byte_product(anchor: Node, left: _Decoding, right: _Decoding) -> Value | None:
    primitive, result, codes = anchor.primitive, anchor.output, right.codes.array
    assert isinstance(primitive, p.MatMul | p.Conv) and codes is not None
    zeros, scales = _per_output(right.zero, 0, anchor), _per_output(right.scale, 1, anchor)
    outputs = codes.shape[weight_axis(anchor)]
    is_matrix = isinstance(primitive, p.Conv) or math.prod(codes.shape[:-2]) == 1
    if zeros is None or scales is None or not is_matrix or not 0 < codes.size <= _MAX_DEPTH * outputs:
        return None
    centred = codes.astype(np.int16) - zeros.astype(np.int16).reshape(along(weight_axis(anchor), codes.ndim))
    fits = centred.min() >= -128 and centred.max() <= 127
    if not fits and isinstance(primitive, p.Conv):
        return None
    middle = 128 if codes.dtype == UINT8 else 0
    weights = (centred if fits else codes.astype(np.int16) - middle).astype(INT8)
    by_channel = along(channel_axis(anchor), result.rank)
    x, zero = left.codes, functions.cast(shaping.reshape(left.zero, ()), INT32) if left.zero is not None else None
    if zero is not None and functions.scalar_constant(zero) == 0:
        zero = None
    offset = None if zero is None else _offset_of_zero(anchor, weights, zero)
    if zero is not None and offset is None:
        return None
    total = emit(dataclasses.replace(primitive, dtype=INT32), x, constant(weights))
    if not fits:
        rows = functions.reduce("add", functions.cast(x, INT32), [-1]) - (0 if zero is None else zero * x.shape[-1])
        total -= rows * (zeros.astype(INT32) - middle).reshape(by_channel)
    scale = _joint_scale(anchor, left, scales)
    if (
        offset is not None
        and offset.array is not None
        and scale.array is not None
        and offset.array.size <= scale.array.size
    ):
        # As a float it joins the bias. What that rounds away is a tiny share of one step of the input.
        shift = -functions.cast(offset, FLOAT32) * scale
        return functions.cast(functions.cast(total, FLOAT32) * scale + shift, result.dtype)
    return functions.cast(functions.cast(total if offset is None else total - offset, FLOAT32) * scale, result.dtype)


def _offset_of_zero(anchor: Node, weights: Array, zero: Value) -> Value | None:
    """For each element of the result, the zero point times the weights that meet the input and not its padding."""
    conv, result = anchor.primitive, anchor.output
    if not isinstance(conv, p.Conv):
        return zero * constant(weights.sum(-2, INT32, keepdims=True))
    before, after = sizes.static(conv.before), sizes.static(conv.after)
    if before is None or after is None or min(*before, *after) < 0:
        return None
    # The table has two axes for each of the window's: how many taps hang over its start, and how many over its end.
    table = np.moveaxis(weights.sum(1, INT32), 0, -1)
    for axis, (dilation, *amounts) in enumerate(zip(conv.dilations, before, after, strict=True)):
        length = weights.shape[2 + axis]
        first, last, tap = np.ogrid[: -(-amounts[0] // dilation) + 1, : -(-amounts[1] // dilation) + 1, :length]
        meets = ((first <= tap) & (tap < length - last)).astype(INT32)
        if table.size // length * first.size * last.size > _MAX_BORDER_ELEMENTS:
            return None
        table = np.moveaxis(np.tensordot(meets, table, (2, 2 * axis)), (0, 1), (2 * axis, 2 * axis + 1))

    def source(_: Size, channel: Size, *position: Size) -> list[Size]:
        found = []
        for axis, at in enumerate(position):
            dilation, start = conv.dilations[axis], at * conv.strides[axis] - before[axis]
            overhang = start + (weights.shape[2 + axis] - 1) * dilation + 1 - anchor.inputs[0].shape[2 + axis]
            for amount, most in zip((-start, overhang), table.shape[2 * axis :], strict=False):
                found.append(sizes.clamp(sizes.ceil_div(amount, dilation), 0, most - 1))
        return [*found, channel]

    space = [n if before[axis] or after[axis] else 1 for axis, n in enumerate(result.shape[2:])]
    return shaping.view(zero * np.ascontiguousarray(table), (1, result.shape[1], *space), source)
