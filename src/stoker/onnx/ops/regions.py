"""Pooling regions of interest: ONNX's operators, and the plugins of TensorRT and mmdeploy."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.ir.trace import constant
from stoker.onnx.axes import extents
from stoker.onnx.ops.interpolation import is_inside, nearest_index
from stoker.onnx.ops.numerics import reduce_away, widen, widened
from stoker.onnx.ops.sampling import Image, clamped, component, counting
from stoker.onnx.registry import contrib_op, onnx_op, plugin


def _most(counts: Value) -> Size:
    """The greatest of some whole-numbered floats, as a size."""
    greatest = functions.reduce("max", functions.cast(counts, INT64), range(counts.rank))
    return control.read_size(functions.maximum(greatest, 0), low=0, name="samples")


def _per_region(vector: Value) -> Value:
    """Against the axes `[region, channel, row, column, sample's row, sample's column]`."""
    return shaping.unsqueeze(vector, 1, 2, 3, 4, 5)


def _counting_along(axis: int, extent: Size, like: Value) -> Value:
    return counting(shaping.with_extent((1,) * 6, axis, extent), axis, like)


def _of_regions(x: Value, images: Value) -> Image:
    return Image.of(x, _per_region(functions.cast(images, INT64)), shaping.iota((1, x.shape[1], 1, 1, 1, 1), 1))


@dataclass(frozen=True)
class _Pooling:
    """How RoIAlign samples a region. With a `ratio` of 0, a bin takes as many samples as it is pixels wide."""

    bins: tuple[int, int]
    ratio: int
    mode: str = "avg"
    """Besides "avg": "max" is the greatest sample, and "corner" ONNX's greatest of the four weighted corners of any."""
    least_size: float = -math.inf
    least_samples: int = 0
    offset: float = 0.5

    def __call__(self, image: Image, regions: Value) -> Value:
        """`regions` holds x and y of a low and a high corner, in the image's pixels."""
        if self.mode not in ("avg", "max", "corner"):
            raise ModelError(f"its mode '{self.mode}' is neither avg nor max")
        coordinates, conditions, counts = [], [], []
        for axis, (bins, extent) in enumerate(zip(self.bins, image.extents, strict=True)):
            start, end = (_per_region(component(regions, 1, corner - axis)) for corner in (1, 3))
            step = functions.maximum(end - start, self.least_size) / bins
            fitted = functions.maximum(functions.ceil(step), self.least_samples)
            count = functions.as_value(self.ratio, step.dtype) if self.ratio > 0 else fitted
            sample = _counting_along(4 + axis, _most(count), step)
            at = start + _counting_along(2 + axis, bins, step) * step + (sample + self.offset) * step / count
            coordinates.append(clamped(at, extent))
            conditions.append((sample < count, (at >= -1) & (at <= extent)))
            counts.append(count)
        is_sampled, is_near = (rows & columns for rows, columns in zip(*conditions, strict=True))
        joined = functions.maximum if self.mode == "corner" else operator.add
        samples = functools.reduce(joined, image.terms(coordinates, edge=clamped))
        if self.mode != "avg":
            return _greatest_sample(functions.where(is_near, samples, 0), is_sampled)
        total = functions.reduce("add", functions.where(is_sampled & is_near, samples, 0), (4, 5))
        return shaping.squeeze(total / functions.maximum(counts[0] * counts[1], 1), 4, 5)

    def scaled(self, image: Image, regions: Value, scale: Value | float, *, is_centred: bool) -> Value:
        if is_centred:
            return self(image, regions * scale - 0.5)
        return dataclasses.replace(self, least_size=1)(image, regions * scale)


@onnx_op("RoiAlign")
@widened
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    pooling = _Pooling((output_height, output_width), sampling_ratio, "corner" if mode == "max" else mode)
    regions = functions.cast(shaping.with_shape(regions, (*images.shape, 4)), x.dtype)
    is_centred = coordinate_transformation_mode == "half_pixel"
    return pooling.scaled(_of_regions(x, images), regions, spatial_scale, is_centred=is_centred)


@plugin("ROIAlign_TRT")
def roi_align_plugin(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: bool = True,
    mode: bool = True,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    **ignored: object,
) -> Value:
    pooling = _Pooling((output_height, output_width), sampling_ratio, "avg" if mode else "corner")
    regions = widen(shaping.with_shape(regions, (*images.shape, 4)))
    y = pooling.scaled(_of_regions(widen(x), images), regions, spatial_scale, is_centred=coordinate_transformation_mode)
    return functions.cast(y, x.dtype)


def _image_and_corners(regions: Value) -> tuple[Value, Value]:
    regions = widen(shaping.with_shape(regions, (regions.shape[0], 5)))
    return component(regions, 1, 0), shaping.narrow(regions, 1, 1, 4)


@plugin("MMCVRoiAlign")
@widened
def mmcv_roi_align(
    x: Value,
    regions: Value,
    *,
    mode: str,
    output_height: int = 7,
    output_width: int = 7,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    aligned: bool = True,
    **ignored: object,
) -> Value:
    images, corners = _image_and_corners(regions)
    pooling = _Pooling((output_height, output_width), sampling_ratio, mode)
    return pooling.scaled(_of_regions(x, images), corners, spatial_scale, is_centred=aligned)


def _pyramid(maps: Sequence[Value], images: Value, levels: Value) -> Image:
    """Each region's own level of some feature maps. They are joined, so that a sample is read once."""
    areas = [sizes.product(x.shape[2:]) for x in maps]
    joined = shaping.concat([shaping.reshape(widen(x), (*x.shape[:2], n)) for x, n in zip(maps, areas, strict=True)], 2)
    tables = (
        [x.shape[2] for x in maps],
        [x.shape[3] for x in maps],
        [sizes.total(areas[:at]) for at in range(len(maps))],
    )
    height, width, start = (_per_region(shaping.take(shaping.from_sizes(table), levels, 0)) for table in tables)
    read = _of_regions(joined, images).read
    lengths = [functions.cast(extent, joined.dtype) for extent in (height, width)]
    return Image(lambda row, column: read(start + row * width + column), lengths)


def _sides(corners: Value) -> Value:
    return shaping.narrow(corners, 1, 2, 2) - shaping.narrow(corners, 1, 0, 2)


def _count_true(conditions: Iterable[Value], like: Value) -> Value:
    return sum((functions.cast(each, INT64) for each in conditions), shaping.full(like.shape, 0, INT64))


@plugin("MMCVMultiLevelRoiAlign")
def multi_level_roi_align(
    regions: Value,
    *maps: Value,
    featmap_strides: Sequence[float],
    output_height: int = 7,
    output_width: int = 7,
    pool_mode: bool = False,
    sampling_ratio: int = 2,
    roi_scale_factor: float = -1.0,
    finest_scale: int = 56,
    aligned: bool = False,
    **ignored: object,
) -> Value:
    images, corners = _image_and_corners(regions)
    size = functions.sqrt(reduce_away("mul", _sides(corners), 1)) / finest_scale + 1e-6
    levels = _count_true((size >= 2**level for level in range(1, len(maps))), size)
    if roi_scale_factor > 0:
        growth = (_sides(corners) + 1) * ((roi_scale_factor - 1) / 2)
        corners = corners + shaping.concat([-growth, growth], 1)
    scales = shaping.take(constant([1 / stride for stride in featmap_strides], size.dtype), levels, 0)
    pooling = _Pooling((output_height, output_width), sampling_ratio, "avg" if pool_mode else "max", least_size=0)
    y = pooling.scaled(_pyramid(maps, images, levels), corners, shaping.unsqueeze(scales, 1), is_centred=aligned)
    return functions.cast(y, maps[0].dtype)


@plugin("PyramidROIAlign_TRT")
def pyramid_roi_align(
    regions: Value,
    *maps: Value,
    pooled_size: int = 7,
    image_size: Sequence[int] = (1024, 1024),
    fpn_scale: int = 224,
    sampling_ratio: int = 0,
    roi_coords_absolute: bool = True,
    roi_coords_swap: bool = False,
    roi_coords_plusone: bool = False,
    roi_coords_transform: int = 2,
    legacy: bool = False,
    **ignored: object,
) -> Value:
    if legacy or roi_coords_transform not in (0, 1, 2):
        raise UnsupportedError("its legacy mode is not supported")
    batch, count = regions.shape[:2]
    points = widen(shaping.reshape(regions, (batch * count, 2, 2)))
    points = shaping.flip(points, 2) if roi_coords_swap else points
    whole = constant(image_size[::-1], points.dtype)
    points = functions.clip(points / whole if roi_coords_absolute else points, 0, 1)
    low, high = (reduce_away(op, points, 1) for op in ("min", "max"))
    area = reduce_away("mul", (high - low) * whole + int(roi_coords_plusone), 1)
    levels = _count_true((area > fpn_scale**2 * 4.0 ** (level - 2) for level in range(1, len(maps))), area)
    image = _pyramid(maps, shaping.indexed((batch * count,), lambda at: at // count), levels)
    scales = shaping.concat(
        [shaping.reshape(functions.as_value(n, area.dtype), (area.count, 1)) for n in image.extents[::-1]], 1
    )
    corners = shaping.concat([low * scales, high * scales], 1) - 0.5 * (roi_coords_transform == 2)
    pooling = _Pooling((pooled_size,) * 2, sampling_ratio, least_samples=1, offset=0.5 * (roi_coords_transform > 0))
    y = functions.cast(pooling(image, corners), maps[0].dtype)
    return shaping.reshape(y, (batch, count, *y.shape[1:]))


def _crops(x: Value, regions: Value, images: Value, space: Sequence[Size], mode: str, outside: float) -> Value:
    """TensorFlow's crop_and_resize. `regions` holds y and x of two corners, as shares of the image."""
    regions = functions.cast(shaping.with_shape(regions, (*images.shape, 4)), x.dtype)
    coordinates = []
    for axis, (length, extent) in enumerate(zip(space, x.shape[2:], strict=True)):
        start, end = (_per_region(component(regions, 1, corner + axis)) for corner in (0, 2))
        step = (end - start) * (extent - 1) / sizes.maximum(length - 1, 1)
        spread = start * (extent - 1) + _counting_along(2 + axis, length, x) * step
        at = functions.where(functions.as_value(length, INT64) > 1, spread, (start + end) * 0.5 * (extent - 1))
        coordinates.append(at)
    is_read = is_inside(coordinates[0], x.shape[2]) & is_inside(coordinates[1], x.shape[3])
    rounded = [functions.floor(at + 0.5) for at in coordinates] if mode == "nearest" else coordinates
    return shaping.squeeze(functions.where(is_read, _of_regions(x, images).at(rounded, mode, clamped), outside), 4, 5)


@contrib_op("CropAndResize")
@widened
def crop_and_resize(
    x: Value, regions: Value, images: Value, size: Value, *, mode: str = "bilinear", extrapolation_value: float = 0.0
) -> Value:
    if mode.lower() not in ("bilinear", "nearest"):
        raise ModelError(f"its mode '{mode}' is neither bilinear nor nearest")
    return _crops(x, regions, images, extents(size), mode.lower().removeprefix("bi"), extrapolation_value)


@plugin("CropAndResize", "CropAndResizeDynamic")
@widened
def crop_and_resize_plugin(x: Value, regions: Value, *, crop_height: int, crop_width: int, **ignored: object) -> Value:
    batch, count = regions.shape[:2]
    images = shaping.indexed((batch * count,), lambda at: at // count)
    y = _crops(x, shaping.reshape(regions, (batch * count, 4)), images, (crop_height, crop_width), "linear", 0)
    return shaping.reshape(y, (batch, count, *y.shape[1:]))


def _greatest_sample(samples: Value, is_sampled: Value) -> Value:
    peak = functions.reduce("max", functions.where(is_sampled, samples, -math.inf), (4, 5))
    return shaping.squeeze(functions.where(functions.reduce("max", is_sampled, (4, 5)), peak, 0), 4, 5)


@onnx_op("MaxRoiPool")
@widened
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float) -> Value:
    regions = functions.cast(shaping.with_shape(regions, (regions.shape[0], 5)), x.dtype)
    scaled = regions * spatial_scale
    corners = functions.where(scaled < 0, functions.ceil(scaled - 0.5), functions.floor(scaled + 0.5))
    indices, conditions = [], []
    for axis, bins in enumerate(pooled_shape):
        extent = x.shape[2 + axis]
        start, end = (_per_region(component(corners, 1, corner - axis)) for corner in (2, 4))
        step, number = functions.maximum(end - start + 1, 1) / bins, _counting_along(2 + axis, bins, x)
        first = functions.clip(functions.floor(number * step) + start, 0, extent)
        stop = functions.clip(functions.ceil((number + 1) * step) + start, 0, extent)
        at = first + _counting_along(4 + axis, _most(stop - first), x)
        indices.append(nearest_index(at, extent))
        conditions.append(at < stop)
    samples = _of_regions(x, component(regions, 1, 0)).read(*indices)
    return _greatest_sample(samples, conditions[0] & conditions[1])
