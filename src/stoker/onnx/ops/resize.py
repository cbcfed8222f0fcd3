"""Resizing, one axis after another.

Filters take their coordinates in single precision, as onnxruntime's do. The nearest element is found exactly, since a
rounding error at a tie would pick another.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from stoker.errors import ModelError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, extremes
from stoker.ir.graph import Value
from stoker.ir.primitives import Concat
from stoker.ir.sizes import Size
from stoker.ir.trace import constant
from stoker.onnx.axes import extents
from stoker.onnx.ops.interpolation import RADIUS, is_inside, nearest_index, weight_at
from stoker.onnx.ops.numerics import reduce_away
from stoker.onnx.registry import onnx_op

_MOST_UNROLLED_TAPS = 4
_GREATEST_DENOMINATOR = 4096
_SCALE_ERROR = 1.001 * 2**-24
"""By this share of itself a float32 may miss the fraction that it stands for."""
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": functions.floor,
    "ceil": functions.ceil,
    "round_prefer_floor": lambda x: functions.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: functions.floor(x + 0.5),
}


@dataclass(frozen=True)
class _Axis:
    """How one axis changes. `scale` is a scalar, and `region` holds the two ends of the part that is read.

    `ratio` is the scale as a numerator and a denominator, where it is known to be a fraction.
    """

    number: int
    old: Size
    new: Size
    scale: Value
    ratio: tuple[Size, Size] | None = None
    region: tuple[Value, Value] | None = None

    def placed(self, table: Value, x: Value) -> Value:
        """A table with a row for each new position, shaped to broadcast against what is read from x."""
        return shaping.reshape(table, (*table.shape, *[1] * (x.rank - 1 - self.number)))


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str = "asymmetric"
    rounding: str | None = None
    """None is the rule before opset 11: down when enlarging, and up when shrinking."""
    steepness: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False


def _number(size: Size, dtype: DType = FLOAT32) -> Value:
    return functions.as_value(size, dtype)


def _element(vector: Value, position: int) -> Value:
    """Exporters join constants for the leading axes to computed scales; this keeps those constant."""
    if vector.node is not None and isinstance(vector.node.primitive, Concat):
        for part in vector.node.inputs:
            assert isinstance(part.count, int)
            if position < part.count:
                return _element(part, position)
            position -= part.count
    return functions.cast(shaping.reshape(shaping.narrow(vector, 0, position, 1), ()), FLOAT32)


def _truncated(x: Value) -> Size:
    return extents(functions.cast(x, INT64))[0]


def _scale_between(old: Size, new: Size) -> Value:
    multiple = sizes.known_multiple(new) // max(sizes.known_multiple(old), 1)
    return _number(multiple) if multiple > 0 and new == old * multiple else _number(new) / _number(old)


def _as_ratio(scale: Value) -> tuple[int, int] | None:
    """The plain fraction that a constant scale was rounded from, as 0.6 from 3/5."""
    number = functions.scalar_constant(scale)
    if number is None or not 0 < number < np.inf:
        return None
    fraction = Fraction(number).limit_denominator(_GREATEST_DENOMINATOR)
    return fraction.as_integer_ratio() if float(np.float32(float(fraction))) == number else None


def _source_coordinates(axis: _Axis, convention: str, dtype: DType = FLOAT32) -> Value:
    at, scale = (functions.cast(x, dtype) for x in (shaping.iota((axis.new,), 0), axis.scale))
    old, new, last, steps = (
        _number(n, dtype) for n in (axis.old, axis.new, axis.old - 1, sizes.maximum(axis.new - 1, 1))
    )
    is_single = new <= 1
    centred = (at + 0.5) / scale - 0.5
    if axis.region is not None:
        start, end = (functions.cast(x, dtype) for x in axis.region)
        return functions.where(is_single, (start + end) * 0.5 * last, start * last + at * (end - start) * last / steps)
    match convention:
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * last / steps
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return functions.where(is_single, 0, centred)
        case "half_pixel_symmetric":
            return centred + (old - new / scale) * 0.5
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
    raise ModelError(f"its coordinate_transformation_mode '{convention}' is unknown, or needs a roi")


def _exact_coordinate(axis: _Axis, convention: str, at: Size) -> tuple[Size, Size] | None:
    """`_source_coordinates` as a numerator and a denominator."""
    if axis.region is not None:
        return None
    if convention == "align_corners":
        return at * (axis.old - 1), sizes.maximum(axis.new - 1, 1)
    if axis.ratio is None:
        return None
    up, down = sizes.maximum(axis.ratio[0], 1), axis.ratio[1]
    centred = (2 * at + 1) * down - up
    twice = {
        "asymmetric": 2 * at * down,
        "half_pixel": centred,
        "pytorch_half_pixel": centred * sizes.less(1, axis.new),
        "half_pixel_symmetric": centred + axis.old * up - axis.new * down,
        "tf_half_pixel_for_nn": centred + up,
    }
    return (twice[convention], 2 * up) if convention in twice else None


def _exact_nearest(axis: _Axis, method: _Method, at: Size) -> Size:
    coordinate = _exact_coordinate(axis, method.coordinates, at)
    assert coordinate is not None
    top, bottom = sizes.maximum(coordinate[0], 0), coordinate[1]
    if method.rounding is None:
        assert axis.ratio is not None
        top += (bottom - 1) * sizes.less(*axis.ratio)
    else:
        steps = {
            "floor": 0,
            "ceil": bottom - 1,
            "round_prefer_floor": (bottom - 1) // 2,
            "round_prefer_ceil": bottom // 2,
        }
        top += steps[method.rounding]
    return sizes.minimum(top // bottom, axis.old - 1)


def _nearest(x: Value, axis: _Axis, method: _Method) -> Value:
    scale = functions.scalar_constant(axis.scale)
    if scale is not None and scale >= 1 and scale.is_integer():
        rounds_down = method.coordinates in ("asymmetric", "tf_half_pixel_for_nn") and method.rounding in (
            "floor",
            None,
        )
        if rounds_down or (method.coordinates in _CENTRED and method.rounding not in ("floor", "ceil")):
            return shaping.remap_axis(x, axis.number, axis.new, lambda at: at // int(scale))
    if _exact_coordinate(axis, method.coordinates, 0) is not None:
        shaping.require(sizes.either(sizes.less(0, axis.old), sizes.equal(axis.new, 0)), "it cannot fill an empty axis")
        return shaping.remap_axis(x, axis.number, axis.new, functools.partial(_exact_nearest, axis, method))
    at = _source_coordinates(axis, method.coordinates, FLOAT64)
    # What the scale's own rounding could have moved off a tie is put back on it.
    tie = functions.round_even(at * 2) * 0.5
    reach = (
        at + 0.5 if axis.region is None and method.coordinates != "half_pixel_symmetric" else _number(axis.old, FLOAT64)
    )
    at = functions.where(functions.absolute(at - tie) <= reach * _SCALE_ERROR, tie, at)
    if method.rounding is None:
        at = functions.where(axis.scale < 1, functions.ceil(at), functions.floor(at))
    else:
        at = _ROUNDINGS[method.rounding](at)
    return shaping.take(x, nearest_index(at, axis.old), axis.number)


def _filtered(x: Value, axis: _Axis, method: _Method) -> Value:
    if axis.old == 1 and not (method.exclude_outside or method.antialias):
        return shaping.remap_axis(x, axis.number, axis.new, lambda _: 0)
    at = shaping.unsqueeze(_source_coordinates(axis, method.coordinates), 1)
    # Against aliasing, the filter widens by as much as the axis shrinks.
    sharpness = functions.minimum(axis.scale, 1) if method.antialias else _number(1)
    reach = functions.where(_number(axis.new) > 0, functions.ceil(RADIUS[method.mode] / sharpness), 1)
    radius = control.read_size(functions.cast(reach, INT64), low=1) if method.antialias else RADIUS[method.mode]
    count = 2 * radius
    taps = functions.floor(at) + functions.cast(shaping.indexed((count,), lambda tap: tap + 1 - radius), FLOAT32)
    weights = weight_at((taps - at) * sharpness, method.mode, method.steepness)
    if method.exclude_outside:
        weights = functions.where(is_inside(taps, axis.old), weights, 0)
    if method.exclude_outside or method.antialias:
        total = functions.reduce("add", weights, [1])
        weights = weights / functions.where(functions.equal(total, 0), 1, total)
    elif method.mode == "linear":
        # At an edge both taps are one element, and a weight of 0 would turn its infinity into NaN.
        weights = functions.where((at < 0) | (at >= axis.old - 1), 0.5, weights)
    indices, weights = nearest_index(taps, axis.old), functions.cast(weights, x.dtype)
    if not isinstance(count, int) or count > _MOST_UNROLLED_TAPS:
        return reduce_away("add", shaping.take(x, indices, axis.number) * axis.placed(weights, x), axis.number + 1)

    def term(tap: int) -> Value:
        index, weight = (shaping.squeeze(shaping.narrow(table, 1, tap, 1), 1) for table in (indices, weights))
        return shaping.take(x, index, axis.number) * axis.placed(weight, x)

    return functools.reduce(operator.add, map(term, range(count)))


def _resize(x: Value, axes: Sequence[_Axis], method: _Method, outside: float = 0) -> Value:
    if method.mode != "nearest" and method.mode not in RADIUS:
        raise ModelError(f"its mode '{method.mode}' is unknown")
    axes = [axis for axis in axes if axis.region is not None or functions.scalar_constant(axis.scale) != 1]
    y = x if method.mode == "nearest" or not axes else functions.cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    # The last axis comes first: its reads are scattered, and so are best made before the others grow.
    for axis in sorted(axes, key=lambda axis: -axis.number):
        y = (_nearest if method.mode == "nearest" else _filtered)(y, axis, method)
    if y.dtype != x.dtype and x.dtype not in FLOATS:
        y = functions.clip(functions.round_even(y), *map(float, extremes(x.dtype)))
    y = functions.cast(y, x.dtype)
    for axis in axes:
        if axis.region is not None:
            is_read = is_inside(_source_coordinates(axis, method.coordinates), axis.old)
            y = functions.where(axis.placed(is_read, y), y, outside)
    return y


def _scaled_axes(x: Value, numbers: Sequence[int], scales: Value) -> list[_Axis]:
    scales = shaping.with_shape(scales, (len(numbers),))
    axes = []
    for position, number in enumerate(numbers):
        old, scale = x.shape[number], _element(scales, position)
        axes.append(_Axis(number, old, _truncated(_number(old) * scale), scale, _as_ratio(scale)))
    return axes


def _sized_axes(x: Value, numbers: Sequence[int], wanted: Value, policy: str) -> list[_Axis]:
    pairs = zip(numbers, extents(shaping.with_shape(wanted, (len(numbers),))), strict=True)
    changes = ((number, x.shape[number], new) for number, new in pairs)
    axes = [_Axis(number, old, new, _scale_between(old, new), (new, old)) for number, old, new in changes]
    if policy == "stretch":
        return axes
    choose = {"not_larger": functions.minimum, "not_smaller": functions.maximum}[policy]
    scale = functools.reduce(choose, (axis.scale for axis in axes))
    return [_Axis(axis.number, axis.old, _truncated(_number(axis.old) * scale + 0.5), scale) for axis in axes]


@onnx_op("Upsample", since=7)
@onnx_op("Resize", since=10, before=11)
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str) -> Value:
    scales = scales if isinstance(scales, Value) else constant(scales, FLOAT32)
    return _resize(x, _scaled_axes(x, range(x.rank), scales), _Method(mode.removeprefix("bi")))


@onnx_op("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    wanted: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: bool,
    extrapolation_value: float,
    antialias: bool = False,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if nearest_mode not in _ROUNDINGS:
        raise ModelError(f"its nearest_mode '{nearest_mode}' is unknown")
    numbers = [x.resolve_axis(axis) for axis in axes or range(x.rank)]
    if wanted is not None and wanted.count != 0:
        changes = _sized_axes(x, numbers, wanted, keep_aspect_ratio_policy)
    elif scales is not None:
        changes = _scaled_axes(x, numbers, scales)
    else:
        raise ModelError("it needs either scales or sizes")
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        ends = shaping.with_shape(roi, (2 * len(numbers),))
        changes = [
            replace(axis, region=(_element(ends, at), _element(ends, len(numbers) + at)))
            for at, axis in enumerate(changes)
        ]
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, exclude_outside, antialias)
    return _resize(x, changes, method, extrapolation_value)
