"""The options of a build, checked."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stoker.caches import CacheOption
from stoker.errors import OptionError
from stoker.files.fitting import Fitting
from stoker.quantize.samples import Samples
from stoker.runtime import Engine
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.selection import NUMBERED_GPU
from stoker.spelling import (
    BOX_FORMATS,
    CALIBRATION_METHODS,
    CHANNEL_ORDERS,
    DEVICES,
    FRAME_FORMATS,
    HEADS,
    PAD_PLACES,
    PRECISIONS,
    WEIGHT_TYPES,
    suggestion,
)
from stoker.tune.cache import TimingCache
from stoker.tune.progress import Progress, Stopwatch
from stoker.tune.selection import Selector
from stoker.vision.selection import Selection

if TYPE_CHECKING:
    from stoker.vision.ends import Ends

_MOST_THREADS = 256
_MOST_BOXES = 100_000

Metric: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, Any]], float]
ShapeRange: TypeAlias = Sequence[int] | Sequence[Sequence[int]]
Shapes: TypeAlias = Mapping[str, ShapeRange] | Sequence[Mapping[str, ShapeRange]]


@dataclass(frozen=True)
class DlaRequest:
    """Place layers on a board's DLA, to run on its `core` unless the engine only `emulates` them.

    Without `rewrite` the placement is TensorRT's own.
    """

    board: str
    devices: Mapping[str, str] | None = None
    default_device: str = "DLA"
    fallback: bool = True
    rewrite: bool = True
    core: int = 0
    emulates: bool = True


@dataclass(frozen=True)
class DetectRequest:
    """Decode a detector's outputs. `head` and `box_format` are found out where they are None."""

    selection: Selection = field(default_factory=Selection)
    head: str | None = None
    box_format: str | None = None


@dataclass(frozen=True)
class BuildOptions:
    """`stoker.build` documents these."""

    device: str = "auto"
    precision: str = "fp32"
    shapes: Shapes | None = None
    target: str | Sequence[str] | None = None
    calibration: Samples | None = None
    calibration_method: str | None = None
    calibration_cache: str | os.PathLike[str] | None = None
    dynamic_ranges: Mapping[str, float | Sequence[float]] | None = None
    save_quantized: str | os.PathLike[str] | None = None
    layer_precisions: Mapping[str, str] | None = None
    layer_output_types: Mapping[str, str] | None = None
    dla: DlaRequest | None = None
    tolerance: float | None = None
    metric: Metric | None = None
    state: str | Mapping[str, str] | None = None
    capacity: int | None = None
    logits: str = "all"
    threads: int | None = None
    workspace: int | None = None
    optimization_level: int = 3
    timing_cache: bool | str | os.PathLike[str] | TimingCache = True
    dump_kernels: str | os.PathLike[str] | None = None
    cache: CacheOption = True
    refit: Engine | EngineFile | str | os.PathLike[str] | bytes | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    frames: str | None = None
    fitting: Fitting = field(default_factory=Fitting)
    detect: DetectRequest | None = None
    labels: tuple[str, ...] = ()
    ends: Ends | None = None
    """What `frames`, `fitting` and `detect` come to for this model. The build settles it."""
    progress: Progress = field(default_factory=Progress)
    header: Mapping[str, Any] = field(default_factory=dict)
    """More entries for the engine's header."""
    calls_library: bool = True
    """Whether cuBLASLt may compete."""
    selector: Selector | None = None
    """Narrows the tactics that compete, and learns which won."""
    has_branches: bool = True
    """Whether a GPU's independent layers may run side by side."""
    made_up_range: float | None = None
    """The range of any activation that has none, for an INT8 engine that is only to be timed."""
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitudes that samples gave to the model's tensors."""
    weights: str | None = None
    ordinal: int | None = None
    """The GPU's number. A device such as "cuda:1" is split into "cuda" and this."""

    def __post_init__(self) -> None:
        if numbered := NUMBERED_GPU.fullmatch(str(self.device).lower()):
            object.__setattr__(self, "ordinal", int(numbered[1]))
        object.__setattr__(self, "device", "cuda" if numbered else one_of("device", self.device, DEVICES))
        object.__setattr__(self, "precision", one_of("precision", self.precision, PRECISIONS))
        if self.calibration_method is not None:
            method = one_of("calibration method", self.calibration_method, CALIBRATION_METHODS)
            object.__setattr__(self, "calibration_method", method)
        if self.weights is not None:
            object.__setattr__(self, "weights", one_of("type of weights", self.weights, WEIGHT_TYPES))
            if self.save_quantized is not None or self.dla is not None:
                raise OptionError(
                    "weights= (--weights) quantises inside the engine, so a model for save_quantized or for a DLA "
                    'would not hold the result. Leave one of them out, or use precision="int8".'
                )
            if isinstance(self.calibration, Iterator):  # They are read for the weights and for the ranges.
                object.__setattr__(self, "calibration", list(self.calibration))
        if self.frames is not None:
            object.__setattr__(self, "frames", one_of("format of frames", self.frames, FRAME_FORMATS))
        elif self.fitting != Fitting():
            raise OptionError(
                "mean, std and the other options for pictures are built in only with frames. Name their format, as in "
                'frames="rgb".'
            )
        check_tolerance(self.tolerance)
        if not isinstance(self.cache, bool | str | os.PathLike) or self.cache == "":
            raise OptionError(f"cache must be True, False or a folder, not {self.cache!r}.")
        object.__setattr__(self, "logits", one_of("choice of logits", self.logits, ("all", "last")))
        if self.capacity is not None:
            _check_number("capacity", self.capacity, 1, 2**40)
            if not self.state:
                raise OptionError('only state has a capacity. Pass state="auto" or state={OUTPUT: INPUT} (--state).')
        _check_number("optimization_level", self.optimization_level, 0, 5)
        if self.threads is not None:
            _check_number("threads", self.threads, 1, _MOST_THREADS)
        if self.workspace is not None:
            _check_number("workspace", self.workspace, 0, 2**64)

    @property
    def numbered_device(self) -> str:
        return self.device if self.ordinal is None else f"{self.device}:{self.ordinal}"


def read_fitting(
    mean: object,
    std: object,
    channel_order: str,
    letterbox: bool,
    pixel_range: float | None,
    pad_value: int,
    pad_at: str,
) -> Fitting:
    means, deviations, white = _numbers("mean", mean), _numbers("std", std), _numbers("pixel_range", pixel_range)
    if 0 in deviations or len(white) > 1 or min(white, default=0) < 0:
        raise OptionError(f"std cannot be 0, and pixel_range is one positive number, not {std!r} and {pixel_range!r}.")
    _check_number("pad_value", pad_value, 0, 255)
    order, place = one_of("channel order", channel_order, CHANNEL_ORDERS), one_of("pad_at", pad_at, PAD_PLACES)
    return Fitting(means, deviations, order, bool(letterbox), white[0] if white else None, pad_value, place)


def read_detection(detect: object, head: str | None, box_format: str | None, **limits: Any) -> DetectRequest | None:
    """`limits` are the fields of a `Selection`, or None for its defaults."""
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    if detect not in (True, False):
        raise OptionError(f"detect is True or False, not {detect!r}. A head is named with head=.")
    if not detect:
        if given := [*limits, *["head"] * (head is not None), *["box_format"] * (box_format is not None)]:
            raise OptionError(f"{given[0]} (--{given[0].replace('_', '-')}) needs detect=True (--detect).")
        return None
    for name in limits.keys() & {"score_threshold", "iou_threshold"}:
        if not (isinstance(limits[name], numbers.Real) and 0 <= float(limits[name]) <= 1):
            raise OptionError(f"{name} must be a number from 0 to 1, not {limits[name]!r}.")
        limits[name] = float(limits[name])
    selection = Selection(**limits)
    _check_number("max_boxes", selection.max_boxes, 1, _MOST_BOXES)
    head = None if head is None else one_of("head", head, HEADS)
    return DetectRequest(selection, head, None if box_format is None else one_of("box format", box_format, BOX_FORMATS))


def _numbers(option: str, given: object) -> tuple[float, ...]:
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(() if given is None else given, np.float64).reshape(-1)
        if np.isfinite(array).all():
            return tuple(array.tolist())
    raise OptionError(f"{option} must be a number, or one for each channel, not {given!r}.")


def one_of(option: str, given: object, choices: Collection[str]) -> str:
    word = str(given).lower()
    if word not in choices:
        raise OptionError(
            f"there is no {option} {given!r}.{suggestion(word, choices)} Choose from {', '.join(choices)}."
        )
    return word


def check_tolerance(given: object) -> None:
    if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
        raise OptionError(f"tolerance must be a number that is not negative, such as 0.05, not {given!r}.")


def _check_number(option: str, given: object, least: int, most: int) -> None:
    if not isinstance(given, int) or not least <= given <= most:
        raise OptionError(f"{option} must be a whole number from {least} to {most}, not {given!r}.")
