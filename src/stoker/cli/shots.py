"""The inputs that `stoker run` makes of a picture, of each file in a folder, or of each frame of a video."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stoker import InputError
from stoker.cli.results import Placed
from stoker.files.fitting import Array, Fitting
from stoker.files.pictures import fit_picture, picture_channels
from stoker.files.pixels import MODES, Picture, open_picture
from stoker.files.tensors import PICTURE_SUFFIXES, is_picture, read_inputs, sample_files, sole_input
from stoker.files.video import VideoFrame
from stoker.runtime import TensorInfo

_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Shot:
    """`name` says which it is in a message, and `place` in a record. One that is broken has a `problem`."""

    name: str
    place: Mapping[str, Any]
    inputs: Mapping[str, Array] = field(default_factory=dict)
    placed: Placed | None = None
    shown: Image.Image | None = None
    problem: str | None = None


def files_in(folder: Path) -> list[Path]:
    """Its pictures, or else its other inputs. `2.jpg` comes before `10.jpg`."""

    def order(path: Path) -> list[Any]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]

    files = sample_files(folder)
    if not files:
        raise InputError(
            f"the folder '{folder}' holds no pictures. Those that are read: {', '.join(PICTURE_SUFFIXES)}."
        )
    return sorted([path for path in files if path.suffix.lower() in PICTURE_SUFFIXES] or files, key=order)


@dataclass(frozen=True)
class Feeder:
    """Fills the input that is called `name`, or the only one. If it `draws`, each shot keeps its picture."""

    tensors: Sequence[TensorInfo]
    name: str | None
    fitting: Fitting
    draws: bool

    def from_file(self, path: Path, place: Mapping[str, Any], *, quiet: bool = False) -> Shot:
        shot = Shot(str(path), place)
        if not is_picture(path):
            return replace(shot, inputs=read_inputs(path, self.tensors, self.fitting, self.name, quiet=quiet))
        channels = self._channels(path)
        picture = open_picture(path, channels)
        if self.draws:
            shot = replace(shot, shown=_in_bytes(picture if channels == 3 else open_picture(path, 3)))
        return self._filled(shot, path, picture, quiet)

    def from_files(self, folder: Path, files: Sequence[Path]) -> Iterator[Shot]:
        for number, path in enumerate(files):
            place = {"frame": number, "file": str(path.relative_to(folder))}
            try:
                yield self.from_file(path, place, quiet=number > 0)
            except InputError as error:
                yield Shot(str(path), place, problem=str(error))

    def from_video(self, path: Path, frames: Iterable[VideoFrame]) -> Iterator[Shot]:
        mode = MODES[self._channels(path)]
        for number, (seconds, image) in enumerate(frames):
            when = "" if seconds is None else f" ({seconds:.2f} s)"
            shot = Shot(f"frame {number}{when}", {"frame": number, "time": seconds and round(seconds, 6)})
            if isinstance(image, str):
                yield replace(shot, problem=image)
            else:
                picture = Picture([image if image.mode == mode else image.convert(mode)], 255)
                yield self._filled(replace(shot, shown=image if self.draws else None), path, picture, number > 0)

    def _channels(self, path: Path) -> int:
        return picture_channels(path, sole_input(path, self.tensors, self.name), self.fitting)

    def _filled(self, shot: Shot, path: Path, picture: Picture, quiet: bool) -> Shot:
        tensor = sole_input(path, self.tensors, self.name)
        fitted = fit_picture(picture, tensor, self.fitting)
        _log.log(logging.DEBUG if quiet else logging.INFO, "Input '%s' from %s: %s.", tensor.name, path, fitted.steps)
        width, height = picture.images[0].size
        return replace(shot, inputs={tensor.name: fitted.array}, placed=Placed((height, width), fitted.window))


def _in_bytes(picture: Picture) -> Image.Image:
    if len(picture.images) == 1:
        return picture.images[0]
    values = np.nan_to_num(np.dstack([np.asarray(image, np.float64) for image in picture.images]))
    return Image.fromarray((values * 255 / (picture.white or values.max() or 1)).clip(0, 255).astype(np.uint8))
