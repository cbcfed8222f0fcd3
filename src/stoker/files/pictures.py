"""Fitting a picture to an input's layout, size and type."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from stoker.files.fitting import Array, Fitting
from stoker.files.pixels import open_picture
from stoker.runtime import InputError, TensorInfo
from stoker.runtime.signature import describe

_LETTERBOX_GREY = 114  # What YOLO models are trained with.


@dataclass(frozen=True)
class _Layout:
    """`axes` spells the input's axes with the letters N, C, H and W."""

    axes: str
    shape: tuple[int | str, ...]

    def fixed(self, letter: str, otherwise: int) -> int:
        size = self.shape[self.axes.index(letter)] if letter in self.axes else 1
        return size if isinstance(size, int) else otherwise


def _layout_of(tensor: TensorInfo, path: Path) -> _Layout:
    shape = tuple(tensor.shape)
    if len(shape) in (3, 4):
        for channels in (3, 1, 4):
            for axes in ("CHW", "HWC"):
                if shape[-3:][axes.index("C")] == channels:
                    return _Layout("N" * (len(shape) - 3) + axes, shape)
    if len(shape) == 4 and isinstance(shape[1], str):
        return _Layout("NCHW", shape)
    if len(shape) in (2, 3) and tensor.dtype.name not in ("int32", "int64", "bool") and shape[-2] != 1:
        return _Layout("NHW"[-len(shape) :], shape)
    raise InputError(
        f"'{path}' is a picture, but input {describe(tensor)} has no axes for a picture's rows, columns and channels.\n"
        "  Prepare the tensor yourself, and pass it as a .npy file."
    )


def read_picture(path: Path, tensor: TensorInfo, fitting: Fitting) -> tuple[Array, str]:
    """The input, and a sentence on what was done to make it."""
    layout = _layout_of(tensor, path)
    channels = layout.fixed("C", 3)
    picture = open_picture(path, channels)
    images, (width, height) = picture.images, picture.images[0].size
    steps = [f"{width}x{height} picture"]
    size = layout.fixed("W", width), layout.fixed("H", height)
    if size != (width, height) and fitting.letterbox:
        grey = (_LETTERBOX_GREY * (picture.white or 0) // 255,) * (channels // len(images))
        images = [ImageOps.pad(image, size, Image.Resampling.BILINEAR, grey) for image in images]
        steps.append(f"letterboxed to {size[0]}x{size[1]}")
    elif size != (width, height):
        images = [image.resize(size, Image.Resampling.BILINEAR) for image in images]
        steps.append(f"resized to {size[0]}x{size[1]}")
    pixels = np.dstack([np.asarray(image) for image in images])
    is_swapped = fitting.channel_order == "bgr" and channels > 1
    pixels = pixels[..., [2, 1, 0, 3][:channels]] if is_swapped else pixels
    steps.append("grey" if channels == 1 else ("BGRA" if is_swapped else "RGBA")[:channels])
    values = _scaled(pixels, picture.white, tensor, fitting, steps)
    copies = layout.fixed("N", 1)
    steps += [f"repeated {copies} times"] if copies > 1 else []
    batch = np.repeat(values[np.newaxis], copies, 0)
    order = [*("NHWC".index(letter) for letter in "NHWC" if letter not in layout.axes), *map("NHWC".index, layout.axes)]
    array = batch.transpose(order).reshape([batch.shape["NHWC".index(letter)] for letter in layout.axes])
    return array, f"{', '.join(steps)}, as {layout.axes} {tensor.dtype.name}{list(array.shape)}"


def _as_integers(pixels: Array, white: int | None, tensor: TensorInfo, steps: list[str]) -> Array:
    """An input of bytes gets black to white in its own range. A wider one gets the values as they are stored."""
    if white is not None and tensor.dtype.itemsize == 1:
        is_signed = tensor.dtype == np.int8
        steps.append("values -128 to 127" if is_signed else "values 0 to 255")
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
    top = fitting.pixel_range or (255 if any(abs(number) > 1 for number in fitting.mean + fitting.deviation) else 1)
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
