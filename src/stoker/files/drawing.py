"""Drawing results on a picture."""

from __future__ import annotations

import colorsys
import functools
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from stoker.runtime.engine_file import save_atomically

_GOLDEN_RATIO = 0.618034  # Steps of this around the hues keep neighbouring classes far apart.
_font = functools.cache(ImageFont.load_default)


def drawn(picture: Image.Image, found: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Each has a `label`, `class` and `score`. Those with no `box` are listed in the corner. The best is on top."""
    picture = picture.convert("RGB")
    canvas, line = ImageDraw.Draw(picture), max(round(sum(picture.size) / 500), 1)
    font = _font(max(7 * line, 11))
    for rank, item in reversed(list(enumerate(found))):
        red, green, blue = (round(255 * x) for x in colorsys.hsv_to_rgb(item["class"] * _GOLDEN_RATIO % 1, 0.65, 1))
        text = f"{' '.join(item['label'].split())[:80]} {item['score']:.2f}"
        width, height = canvas.textlength(text, font) + 2 * line, canvas.textbbox((0, 0), "Ag", font)[3] + line
        left, top = 0.0, rank * height
        if "box" in item:
            canvas.rectangle(item["box"], outline=(red, green, blue), width=line)
            left, top = max(min(item["box"][0], picture.width - width), 0), max(item["box"][1] - height, 0)
        canvas.rectangle((left, top, left + width, top + height), (red, green, blue))
        canvas.text((left + line, top), text, "black", font)
    return picture


def save_picture(path: Path, picture: Image.Image) -> None:
    content = io.BytesIO()
    kind = Image.registered_extensions()[path.suffix.lower()]
    picture.save(content, kind, **({"quality": 90} if kind in ("JPEG", "WEBP") else {}))
    save_atomically(path, [content.getbuffer()])
