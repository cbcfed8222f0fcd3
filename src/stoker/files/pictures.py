"""Fitting a picture to an input's layout, size and type."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from stoker.files.fitting import Array, Fitting, Window, layout_of
from stoker.files.pixels import Picture, open_picture
from stoker.runtime import InputError, TensorInfo
from stoker.runtime.signature import describe


@dataclass(frozen=True)
class Fitted:
    """An input that was made from a picture, and a sentence on what was done."""

    array: Array
    steps: str
    window: Window


def picture_channels(path: Path, tensor: TensorInfo, fitting: Fitting) -> int:
    """How many the picture in this file needs, to become that input."""
    if (layout := layout_of(tensor)) is None:
        raise InputError(
            f"'{path}' is a picture, but input {describe(tensor)} has no axes for a picture's rows, columns and "
            "channels.\n  Prepare the tensor yourself, and pass it as a .npy file."
        )
    return 3 if fitting.is_nv12 else layout.fixed("C", 3)


def read_picture(path: Path, tensor: TensorInfo, fitting: Fitting) -> Fitted:
    return fit_picture(open_picture(path, picture_channels(path, tensor, fitting)), tensor, fitting)


def fit_picture(picture: Picture, tensor: TensorInfo, fitting: Fitting) -> Fitted:
    """For a picture that has the input's `picture_channels`."""
    layout = layout_of(tensor)
    assert layout is not None
    images, (width, height) = picture.images, picture.images[0].size
    steps = [f"{width}x{height} picture"]
    size = layout.fixed("H", height), layout.fixed("W", width)
    if fitting.is_nv12:
        size = layout.fixed("H", 0) // 3 * 2 or height, size[1]
    window = fitting.window((height, width), size)
    if size != (height, width):
        images = [_placed(image, size, window, fitting.pad_value * (picture.white or 0) // 255) for image in images]
        steps.append(f"{'letterboxed' if fitting.letterbox else 'resized'} to {size[1]}x{size[0]}")
    planes = [np.atleast_3d(np.asarray(image)) for image in images]
    pixels = np.dstack(planes) if len(planes) > 1 else planes[0]
    channels = pixels.shape[-1]
    is_swapped = fitting.channel_order == "bgr" and channels > 1
    pixels = pixels[..., [2, 1, 0, 3][:channels]] if is_swapped else pixels
    steps.append(
        "NV12" if fitting.is_nv12 else "grey" if channels == 1 else ("BGRA" if is_swapped else "RGBA")[:channels]
    )
    values = _scaled(pixels, picture.white, tensor, fitting, steps)
    copies = layout.fixed("N", 1)
    steps += [f"repeated {copies} times"] if copies > 1 else []
    batch = np.repeat((_as_nv12(values) if fitting.is_nv12 else values)[np.newaxis], copies, 0)
    order = [*("NHWC".index(letter) for letter in "NHWC" if letter not in layout.axes), *map("NHWC".index, layout.axes)]
    array = batch.transpose(order).reshape([batch.shape["NHWC".index(letter)] for letter in layout.axes])
    return Fitted(array, f"{', '.join(steps)}, as {layout.axes} {tensor.dtype.name}{list(array.shape)}", window)


def _placed(image: Image.Image, size: tuple[int, int], window: Window, grey: int) -> Image.Image:
    canvas = Image.new(image.mode, size[::-1], (grey,) * len(image.getbands()))
    canvas.paste(image.resize((window.width, window.height), Image.Resampling.BILINEAR), (window.left, window.top))
    return canvas


def _as_nv12(rgb: Array) -> Array:
    """As a camera gives it: BT.601, in video's limited range. An odd side repeats its last line."""
    even = np.pad(rgb, [(0, side % 2) for side in rgb.shape[:2]] + [(0, 0)], "edge")
    luma, *chroma = Image.fromarray(even).convert("YCbCr").split()
    planes = [plane.reduce(2).point(lambda level: round(128 + (level - 128) * 224 / 255)) for plane in chroma]
    interleaved = np.dstack([np.asarray(plane) for plane in planes]).reshape(-1, luma.width)
    return np.vstack([np.asarray(luma.point(lambda level: round(16 + level * 219 / 255))), interleaved])[
        ..., np.newaxis
    ]


def _as_integers(pixels: Array, white: int | None, tensor: TensorInfo, steps: list[str]) -> Array:
    """An input of bytes gets black to white in its own range. A wider one gets the values as they are stored."""
    if white is not None and tensor.dtype.itemsize == 1:
        is_signed = tensor.dtype == np.int8
        steps.append("values -128 to 127" if is_signed else "values 0 to 255")
        if pixels.dtype == tensor.dtype:
            return pixels
        return ((pixels.astype(np.int32) >> white.bit_length() - 8) - 128 * is_signed).astype(tensor.dtype)
    steps.append("values as stored" if white is None else f"values 0 to {white}")
    with np.errstate(invalid="ignore"):
        values = pixels.astype(tensor.dtype)
    if not np.array_equal(values, pixels):
        raise InputError(
            f"the picture's values, from {pixels.min()} to {pixels.max()}, do not fit input {describe(tensor)}.\n"
            "  Prepare the tensor yourself, and pass it as a .npy file."
        )
    return values


def _scaled(pixels: Array, white: int | None, tensor: TensorInfo, fitting: Fitting, steps: list[str]) -> Array:
    if "float" not in tensor.dtype.name:
        if fitting.mean or fitting.deviation:
            raise InputError(f"a mean and deviation need an input of floats, not {describe(tensor)}. Leave them out.")
        return _as_integers(pixels, white, tensor, steps)
    top = fitting.white
    values = pixels if white is None else pixels * (top / white)
    steps.append("values as stored" if white is None else f"values 0 to {top:g}")
    for name, numbers, operation in (("minus", fitting.mean, np.subtract), ("over", fitting.deviation, np.divide)):
        if len(numbers) not in (0, 1, pixels.shape[-1]):
            raise InputError(
                f"input {describe(tensor)} has {pixels.shape[-1]} channel(s), but {list(numbers)} were given."
            )
        if numbers:
            values = operation(values, numbers)
            steps.append(f"{name} {list(numbers)}")
    return np.asarray(values).astype(tensor.dtype)
