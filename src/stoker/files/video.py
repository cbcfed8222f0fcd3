"""Reading and writing videos, with PyAV."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from stoker.errors import OptionError
from stoker.runtime import InputError
from stoker.runtime.engine_file import save_atomically

WRITTEN_FORMATS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".avi": "avi"}
VIDEO_SUFFIXES = (*WRITTEN_FORMATS, ".m4v", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".ogv", ".3gp", ".gif")
VIDEO_SUFFIXES += (".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m")
USUAL_RATE = Fraction(25)


class VideoFrame(NamedTuple):
    seconds: float | None
    picture: Image.Image | str
    """Upright, or else why it cannot be had."""


def require_pyav() -> ModuleType:
    try:
        import av
    except ImportError:
        raise OptionError(
            "videos need PyAV, which comes with the extra stoker[video].\n"
            "  In Stoker's source folder, run: pip install '.[video]'"
        ) from None
    return av


class Video(contextlib.ExitStack):
    """The first video stream of a file. `count` is None if the file does not say how many frames it has."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._av = require_pyav()
        try:
            # A playlist that is named like a video must not lead to the network.
            options = {"protocol_whitelist": "file"}
            self._container = self.enter_context(
                self._av.open(str(path.absolute()), options=options, metadata_errors="replace")
            )
        except (self._av.FFmpegError, OSError) as error:
            raise InputError(
                f"cannot read the video '{path}': {error.strerror}. Check the path and the file."
            ) from None
        if not self._container.streams.video or self._container.streams.video[0].codec_context is None:
            self.close()
            raise InputError(f"'{path}' holds no video that PyAV can decode. Convert it to H.264.")
        self._stream = self._container.streams.video[0]
        self.count: int | None = self._stream.frames or None
        self.rate: Fraction = self._stream.guessed_rate or self._stream.average_rate or USUAL_RATE

    def __iter__(self) -> Iterator[VideoFrame]:
        packets = 0
        try:
            for packet in self._container.demux(self._stream):
                packets += packet.size > 0
                yield from self._decoded(packet)
        except self._av.FFmpegError as error:
            yield VideoFrame(None, f"the rest of the file cannot be read: {error.strerror}")
        else:
            # An AVI counts the frames that its camera dropped too.
            if packets < (self.count or 0) and self._container.format.name != "avi":
                yield VideoFrame(None, f"the file ends after {packets} of its {self.count} frames")

    def _decoded(self, packet: Any) -> Iterator[VideoFrame]:
        try:
            frames = packet.decode()
        except self._av.FFmpegError as error:
            yield VideoFrame(None if packet.pts is None else float(packet.pts * packet.time_base), error.strerror)
            return
        for frame in frames:
            if frame.is_corrupt:
                yield VideoFrame(frame.time, "its data is damaged")
            else:
                picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
                yield VideoFrame(frame.time, picture.rotate(frame.rotation, expand=True) if frame.rotation else picture)


def save_video(path: Path, frames: Iterable[tuple[float | None, Image.Image]], rate: Fraction) -> None:
    """From each picture and its time. All get the first one's size, and its sides are made even, as codecs need."""
    av = require_pyav()
    try:
        with tempfile.TemporaryFile(dir=path.parent) as file:
            with av.open(file, "w", format=WRITTEN_FORMATS[path.suffix.lower()]) as container:
                stream, tick, start = container.add_stream(container.default_video_codec, rate), -1, None
                for seconds, picture in frames:
                    if start is None:
                        start, stream.pix_fmt = seconds or 0, "yuv420p"
                        stream.width, stream.height = (side + side % 2 for side in picture.size)
                    size = stream.width, stream.height
                    frame = av.VideoFrame.from_image(picture if picture.size == size else ImageOps.pad(picture, size))
                    tick = max(tick + 1, round(((seconds or 0) - start) * rate))
                    frame.pts, frame.time_base = tick, 1 / rate
                    container.mux(stream.encode(frame))
                container.mux(stream.encode())
            file.seek(0)
            save_atomically(path, iter(functools.partial(file.read, 1 << 20), b""))
    except (av.FFmpegError, OSError) as error:
        raise OptionError(f"cannot write the video '{path}': {error.strerror}. Nothing was changed.") from None
