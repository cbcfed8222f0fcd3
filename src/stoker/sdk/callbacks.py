"""Stand-ins for the objects of a C++ program that a build calls. cpp/src/callbacks.h is the other end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.quantize.statistics import PERCENTILE
from stoker.tensorrt import CalibrationAlgoType, ILogger, IProgressMonitor
from stoker.tensorrt.precision import ArrayCalibrator, BatchLayouts

Ask = Callable[..., Any]
"""Calls the program: `ask(call, address, *arguments)`."""


@dataclass(eq=False)
class InProgram:
    ask: Ask
    address: int


class Logger(InProgram, ILogger):
    def log(self, severity: Any, msg: str) -> None:
        self.ask("log", self.address, int(severity), msg)


class ProgressMonitor(InProgram, IProgressMonitor):
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self.ask("phase_start", self.address, phase_name, parent_phase, num_steps)

    def step_complete(self, phase_name: str, step: int) -> bool:
        return bool(self.ask("step_complete", self.address, phase_name, step))

    def phase_finish(self, phase_name: str) -> None:
        self.ask("phase_finish", self.address, phase_name)


class Calibrator(InProgram, ArrayCalibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType(self.ask("get_algorithm", self.address))

    def get_quantile(self) -> float:
        is_legacy = self.get_algorithm() is CalibrationAlgoType.LEGACY_CALIBRATION
        return float(self.ask("get_quantile", self.address) if is_legacy else PERCENTILE / 100)

    def get_batch_size(self) -> int:
        return int(self.ask("get_batch_size", self.address))

    def read_batch(self, layouts: BatchLayouts) -> dict[str, Any]:
        sizes = [(name, math.prod(shape) * dtype.itemsize) for name, (dtype, shape) in layouts.items()]
        blobs = zip(layouts.items(), self.ask("get_batch", self.address, sizes) or (), strict=False)
        return {name: np.frombuffer(blob, dtype).reshape(shape) for (name, (dtype, shape)), blob in blobs}

    def read_calibration_cache(self) -> Any:
        return self.ask("read_calibration_cache", self.address)

    def write_calibration_cache(self, cache: memoryview) -> None:
        self.ask("write_calibration_cache", self.address, cache)


CALLBACKS: dict[str, type[InProgram]] = {
    "ILogger": Logger,
    "IProgressMonitor": ProgressMonitor,
    "IInt8Calibrator": Calibrator,
}
