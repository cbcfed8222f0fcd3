"""How a picture becomes numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy.typing as npt

from stoker.runtime import TensorInfo

Array: TypeAlias = npt.NDArray[Any]

FRAME = "frame"
"""The input of an engine that fits pictures itself."""


class Window(NamedTuple):
    """Where a picture lies in a model's input. The fields are integers, or symbolic sizes."""

    top: Any
    left: Any
    height: Any
    width: Any


@dataclass(frozen=True)
class Fitting:
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    channel_order: str = "rgb"
    letterbox: bool = False
    pixel_range: float | None = None
    pad_value: int = 114  # What YOLO models are trained with.
    pad_at: str = "sides"
    is_nv12: bool = False
    """Whether the input is a frame of that format."""

    @property
    def white(self) -> float:
        """In an input of floats."""
        return self.pixel_range or (255 if any(abs(number) > 1 for number in self.mean + self.deviation) else 1)

    def window(
        self,
        picture: tuple[Any, Any],
        size: tuple[Any, Any],
        clamp: Callable[[Any, Any, Any], Any] = lambda x, low, high: min(max(x, low), high),
    ) -> Window:
        """For a picture and an input of these heights and widths. It rounds as YOLO's own letterboxing does."""
        if not self.letterbox:
            return Window(0, 0, *size)
        height = clamp(_divide_to_even(picture[0] * size[1], picture[1]), 1, size[0])
        width = clamp(_divide_to_even(picture[1] * size[0], picture[0]), 1, size[1])
        if self.pad_at == "end":
            return Window(0, 0, height, width)
        return Window((size[0] - height) // 2, (size[1] - width) // 2, height, width)


@dataclass(frozen=True)
class Layout:
    """`axes` spells the input's axes with the letters N, C, H and W."""

    axes: str
    shape: tuple[int | str, ...]

    def fixed(self, letter: str, otherwise: int) -> int:
        size = self.shape[self.axes.index(letter)] if letter in self.axes else 1
        return size if isinstance(size, int) else otherwise


def layout_of(tensor: TensorInfo) -> Layout | None:
    """None if it has no axes for a picture's rows, columns and channels."""
    shape = tuple(tensor.shape)
    if len(shape) in (3, 4):
        for channels in (3, 1, 4):
            for axes in ("CHW", "HWC"):
                if shape[-3:][axes.index("C")] == channels:
                    return Layout("N" * (len(shape) - 3) + axes, shape)
    if len(shape) == 4 and isinstance(shape[1], str):
        return Layout("NCHW", shape)
    if len(shape) in (2, 3) and tensor.dtype.name not in ("int32", "int64", "bool") and shape[-2] != 1:
        return Layout("NHW"[-len(shape) :], shape)
    return None


def _divide_to_even(dividend: Any, divisor: Any) -> Any:
    return (2 * dividend + divisor - 1 + dividend // divisor % 2) // (2 * divisor)


def fitting_for(header: Mapping[str, Any], given: Fitting) -> Fitting:
    """For the engine with this header. One that fits frames itself wants only the pixels, in its format."""
    if (frames := header.get("frames")) is None:
        return given
    own = frames["fitting"]
    return Fitting(
        channel_order="bgr" if frames["format"] == "bgr" else "rgb",
        is_nv12=frames["format"] == "nv12",
        # These serve only where the frame's size is fixed, and a picture has another.
        letterbox=own["letterbox"],
        pad_value=own["pad_value"],
        pad_at=own["pad_at"],
    )


@dataclass(frozen=True)
class SampleFolder:
    """A folder of samples, with how its pictures are to be fitted."""

    path: Path
    fitting: Fitting = Fitting()
