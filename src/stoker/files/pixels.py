"""Decoding a picture, with every bit that its file holds."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from stoker.files.fitting import Array
from stoker.runtime import InputError

_FORMATS = ["PNG", "JPEG", "BMP", "WEBP", "TIFF"]
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow's own conversion.
# Pillow keeps the high byte of 16-bit colour. Told that the bytes are in the other order, it keeps the low one.
_SWAPPED = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB" if sys.byteorder == "little" else "NL")
}


@dataclass(frozen=True)
class Picture:
    """One image of bytes, or one image for each channel of wider values."""

    images: list[Image.Image]
    white: int | None
    """None for signed, 32-bit and floating values, which are measurements."""


def open_picture(path: Path, channels: int) -> Picture:
    """Upright, and with that many channels."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=_FORMATS) as file:
                if (deep := _deep_pixels(path, file)) is None:
                    return Picture([_upright(file).convert(MODES[channels])], 255)
        pixels, white = deep
        return Picture([Image.fromarray(plane) for plane in _planes(pixels, channels, white or 1)], white)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture '{path}': {error}\n  Save it again as PNG or JPEG.") from None


def _upright(file: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(file) or file


def _deep_pixels(path: Path, file: ImageFile.ImageFile) -> tuple[Array, int | None] | None:
    """For a picture of over 8 bits, its rows, columns and channels, and its white."""
    tags = getattr(file, "tag_v2", {})
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [0]))
    is_signed = tags.get(TiffImagePlugin.SAMPLEFORMAT, [1])[0] != 1
    if file.mode == "F" or file.mode.startswith("I"):
        pixels = np.asarray(_upright(file)).astype(np.float32 if file.mode == "F" else np.int32)[..., np.newaxis]
        if not is_signed and pixels.min() < 0:
            raise ValueError("it has values of 2**31 or more")
        return pixels, None if is_signed or bits == 32 else 2 ** (bits or 16) - 1
    layout = _raw_mode(file.tile[0][3]) if file.format in ("PNG", "TIFF") and file.tile else ""
    if bits <= 8 and ";16" not in layout:
        return None
    if layout == "LA;16B":
        grey_and_alpha = _decoded_as(path, "RGBA").view(">u2").astype(np.int32)
        return grey_and_alpha[..., [0, 0, 0, 1]], 65535
    if layout not in _SWAPPED or tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        raise ValueError("16-bit colour is read only as interleaved RGB or RGBA")
    return np.asarray(_upright(file)).astype(np.int32) << 8 | _decoded_as(path, _SWAPPED[layout]), 65535


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decoded_as(path: Path, raw_mode: str) -> Array:
    with Image.open(path, formats=_FORMATS) as file:
        file.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in file.tile
        ]
        return np.array(_upright(file))


def _planes(pixels: Array, channels: int, opaque: int) -> list[Array]:
    planes = list(np.moveaxis(pixels, -1, 0))
    if channels == 1:
        return planes if len(planes) == 1 else [np.rint(pixels[..., :3] @ _LUMA).astype(np.int32)]
    colours = planes * 3 if len(planes) == 1 else planes
    return [*colours, np.full_like(planes[0], opaque)][:channels]
