"""The classes that scripts subclass in order to be called back. Each method's default does the least that is valid."""

import sys
from typing import Any, List, Optional, Sequence

from .dims import Dims
from .enums import CalibrationAlgoType


def call_back(target: object, method: str, *arguments: object, failed: Any = None) -> Any:
    """Calls a user's method. As in TensorRT, an exception is printed, and the call then gives `failed`."""
    try:
        return getattr(target, method)(*arguments)
    except Exception as error:
        print(f"[ERROR] Exception caught in {method}(): {type(error).__name__}: {error}", file=sys.stderr)
        return failed


class IProfiler:
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        """Called once per layer of the engine and per run, in order."""


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name}: {ms:g}ms")


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> Optional[int]:
        """The address of at least `size` bytes for an output, or None when there is no room."""
        return None

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> Optional[int]:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        """Called once the output's shape is known."""


class IProgressMonitor:
    def phase_start(self, phase_name: str, parent_phase: Optional[str], num_steps: int) -> None:
        """Called when a phase of the build begins."""

    def step_complete(self, phase_name: str, step: int) -> bool:
        """Returning False cancels the build."""
        return True

    def phase_finish(self, phase_name: str) -> None:
        """Called when a phase of the build ends."""


class IInt8Calibrator:
    _ALGORITHM = CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_algorithm(self) -> CalibrationAlgoType:
        return self._ALGORITHM

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: List[str]) -> Optional[Sequence[int]]:
        """One address per input name, or None when the data has run out."""
        return None

    def read_calibration_cache(self) -> Any:
        """The bytes of an earlier calibration, or None."""
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        """Called with the result of a calibration."""


class IInt8EntropyCalibrator2(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8EntropyCalibrator(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8MinMaxCalibrator(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.LEGACY_CALIBRATION


class IDebugListener:
    """Subclasses define `process_debug_tensor(addr, location, type, shape, name, stream)`."""


class IGpuAllocator:
    """Subclasses define `allocate(size, alignment, flags)` and `deallocate(memory)`."""


class IErrorRecorder:
    """Subclasses define `report_error(val, desc)`."""


class IStreamWriter:
    """Subclasses define `write(data)`, which returns the number of bytes written."""


class IStreamReader:
    """Subclasses define `read(size)`, which returns bytes."""


class IStreamReaderV2:
    """Subclasses define `read(size, stream)` and `seek(offset, where)`."""


class IAlgorithmSelector:
    def select_algorithms(self, context: "IAlgorithmContext", choices: List["IAlgorithm"]) -> List[int]:
        """The indices of the tactics that may compete for a layer."""
        return list(range(len(choices)))

    def report_algorithms(self, contexts: List["IAlgorithmContext"], choices: List["IAlgorithm"]) -> None:
        """Called with the tactic that each layer took."""


class IAlgorithm:
    """One tactic for a layer."""


class IAlgorithmContext:
    """The layer that a tactic is chosen for."""


class IAlgorithmIOInfo:
    """The format of one of a tactic's tensors."""
