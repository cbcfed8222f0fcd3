"""From a camera's frame to a model's input, in primitives.

Colours and resizing use OpenCV's fixed-point arithmetic, since models are trained and checked with that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from stoker.files.fitting import Fitting, Window
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOATS, INT8, INT32, INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size

LONGEST_SIDE = 65535
"""That of a JPEG."""

_Pick: TypeAlias = Callable[[Value], Value]
"""Takes some pixels from a view of the frame's bytes, as int32."""

_WEIGHT_BITS, _FINE_BITS = 11, 14
# ITU-R BT.601. With the limited range of video: luma's gain, and what U and V add to red, green and blue.
_YUV_BITS, _FROM_Y, _FROM_U, _FROM_V = 20, 1220542, (0, -409993, 2116026), (1673527, -852492, 0)
_GREY_BITS, _TO_GREY = 15, (9798, 19235, 3735)


@dataclass(frozen=True)
class PictureInput:
    """A model's input for pictures. `axes` spells its axes with N, C, H and W, and a side is None if it is free."""

    name: str
    dtype: str
    axes: str
    channels: int
    height: int | None
    width: int | None


@dataclass(frozen=True)
class Frames:
    """An engine takes frames of this format, and fits them so."""

    format: str
    fitting: Fitting

    @property
    def channels(self) -> int:
        return 3 if self.format in ("rgb", "bgr") else 1

    def picture_size(self, frame: Value) -> tuple[Size, Size]:
        """Below the rows of NV12's luma lie half as many of interleaved U and V."""
        return frame.shape[1] // 3 * 2 if self.format == "nv12" else frame.shape[1], frame.shape[2]

    def input_size(self, frame: Value, model: PictureInput) -> tuple[Size, Size]:
        height, width = self.picture_size(frame)
        return model.height or height, model.width or width

    def window(self, frame: Value, model: PictureInput) -> Window:
        size = self.input_size(frame, model)
        window = self.fitting.window(self.picture_size(frame), size, lambda *args: sizes.hoisted(sizes.clamp(*args)))
        return window._replace(top=sizes.hoisted(window.top), left=sizes.hoisted(window.left))


def fitted(frame: Value, frames: Frames, model: PictureInput) -> Value:
    colours = functools.partial(_from_nv12 if frames.format == "nv12" else _recoloured, frame, frames, model)
    whole, size, window = frames.picture_size(frame), frames.input_size(frame, model), frames.window(frame, model)
    pixels = (
        colours(lambda plane: functions.cast(plane, INT32)) if whole == size else _resized(colours, whole, size, window)
    )
    if (window.height, window.width) != size:

        def is_inside(row: Size, column: Size, _: Size) -> Size:
            return sizes.in_range(row - window.top, window.height) * sizes.in_range(column - window.left, window.width)

        pixels = functions.where(shaping.indexed((*size, 1), is_inside, BOOL), pixels, frames.fitting.pad_value)
    values = _normalised(pixels, frames.fitting, np.dtype(model.dtype))
    shape = [values.shape["NHWC".index(letter)] for letter in model.axes]
    return shaping.view(values, shape, lambda *at: [dict(zip(model.axes, at, strict=True)).get(x, 0) for x in "NHWC"])


def _recoloured(frame: Value, frames: Frames, model: PictureInput, pick: _Pick) -> Value:
    if frames.channels == 1:
        return pick(shaping.expand(frame, (*frame.shape[:3], model.channels)))
    if model.channels == 3:
        return pick(frame if frames.format == frames.fitting.channel_order else shaping.flip(frame, 3))
    weights = _TO_GREY if frames.format == "rgb" else _TO_GREY[::-1]
    first, second, third = (pick(shaping.narrow(frame, 3, at, 1)) * weights[at] for at in range(3))
    return (first + second + third + (1 << _GREY_BITS - 1)) >> _GREY_BITS


def _from_nv12(frame: Value, frames: Frames, model: PictureInput, pick: _Pick) -> Value:
    batch, rows, width, _ = frame.shape
    message = "an NV12 frame has an even width, and 3 rows for every 2 of the picture's, but this has {} rows of {}"
    shaping.require(sizes.equal(rows % 3, 0) * sizes.equal(width % 2, 0), message, rows, width)
    height, _ = frames.picture_size(frame)
    shape = (batch, height, width, model.channels)
    luma = pick(shaping.view(frame, shape, lambda n, y, x, _: (n, y, x, 0)))
    if model.channels == 1:
        return luma

    def chroma(plane: int, gains: tuple[int, ...]) -> Value:
        values = shaping.view(frame, shape, lambda n, y, x, _: (n, height + y // 2, x // 2 * 2 + plane, 0))
        return (pick(values) - 128) * np.array(gains if frames.fitting.channel_order == "rgb" else gains[::-1], INT32)

    total = functions.maximum(luma - 16, 0) * _FROM_Y + chroma(0, _FROM_U) + chroma(1, _FROM_V)
    return functions.clip((total + (1 << _YUV_BITS - 1)) >> _YUV_BITS, 0, 255)


def _taps(source: Size, length: Size, start: Size, resized: Size, axis: int) -> list[tuple[Value, Value]]:
    """For each position along an axis of the input: the two nearest in the picture, and their weights.

    The host divides, once. Kernels step along in fixed point, with its high and its low bits in an int32 each.
    """
    one, low = 1 << _WEIGHT_BITS + _FINE_BITS, 1 << _FINE_BITS
    step = sizes.hoisted(source * one // resized)
    origin = (step - one + low) // 2 - start * step
    shape = [length if each == axis else 1 for each in range(4)]

    def line(slope: Size, offset: Size) -> Value:
        return shaping.indexed(shape, lambda *at: at[axis] * sizes.hoisted(slope) + sizes.hoisted(offset), INT32)

    fixed = functions.maximum(line(step // low, origin // low) + (line(step % low, origin % low) >> _FINE_BITS), 0)
    first, weight = functions.cast(fixed >> _WEIGHT_BITS, INT64), fixed & (1 << _WEIGHT_BITS) - 1
    # Clipped like this, an index needs no check at run time.
    near, far = (functions.clip(first + offset, 0, source - 1) for offset in (0, 1))
    return [(near, (1 << _WEIGHT_BITS) - weight), (far, weight)]


def _resized(
    colours: Callable[[_Pick], Value], whole: tuple[Size, Size], size: tuple[Size, Size], window: Window
) -> Value:
    """Bilinear, with no antialiasing. Only the pixels that it reads are converted."""
    rows = _taps(whole[0], size[0], window.top, window.height, 1)
    columns = _taps(whole[1], size[1], window.left, window.width, 2)

    def pixel(row: Value, column: Value) -> Value:
        def pick(plane: Value) -> Value:
            image, channel = (shaping.iota(plane.shape, axis) for axis in (0, 3))
            return functions.cast(shaping.gather(plane, image, row, column, channel), INT32)

        return colours(pick)

    def along(row: Value) -> Value:
        left, right = (pixel(row, column) * weight for column, weight in columns)
        return left + right

    # The three shifts drop both weights' bits, in steps that keep within 32.
    upper, lower = ((along(row) >> 4) * weight >> 16 for row, weight in rows)
    return (upper + lower + 2) >> 2


def _normalised(pixels: Value, fitting: Fitting, dtype: np.dtype) -> Value:
    if dtype not in FLOATS:
        return functions.cast(pixels - 128 if dtype == INT8 else pixels, dtype)
    mean, deviation = np.array(fitting.mean or [0.0]), np.array(fitting.deviation or [1.0])
    values = functions.cast(pixels, FLOAT32) * (fitting.white / 255 / deviation).astype(FLOAT32)
    return functions.cast(values - (mean / deviation).astype(FLOAT32) if mean.any() else values, dtype)
