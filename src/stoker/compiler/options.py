"""The options of a build, checked."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stoker.caches import CacheOption
from stoker.errors import OptionError
from stoker.quantize.samples import Samples
from stoker.runtime import Engine
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.selection import NUMBERED_GPU
from stoker.spelling import CALIBRATION_METHODS, DEVICES, PRECISIONS, WEIGHT_TYPES, suggestion
from stoker.tune.cache import TimingCache
from stoker.tune.progress import Progress, Stopwatch
from stoker.tune.selection import Selector

_MOST_THREADS = 256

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
