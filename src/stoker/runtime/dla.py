"""Running an engine's subgraphs on a Jetson's DLA, with the GPU's kernels standing behind each.

The plan asks twice for each subgraph. `DLA_RUN` fills its outputs with NaN, and has TensorRT run it. A kernel then
looks for a NaN that is left, and `DLA_VERDICT` says whether the outputs are this run's. If not, the plan computes them
itself. So nothing of an earlier frame can pass for a result.
"""

import contextlib
import ctypes
import functools
import importlib
import logging
import threading
import time
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from .abi import DLA_RUN, Word
from .cuda import Gpu, find_gpu
from .dla_plans import DlaError, Loadable, TensorRt
from .engine_file import EngineFile
from .errors import StokerError
from .host import address_of
from .state import State
from .tensors import RawTensor, locate

NO_DLA = -1
"""As a core: everything runs on the engine's own kernels."""

_FAILURES_BEFORE_RESTING = 3
_LONGEST_REST = 1024
"""In runs. A DLA that has stopped answering may take seconds to say so, which must not happen in every frame."""
_log = logging.getLogger("stoker")


class DlaCounters(NamedTuple):
    """What has become of one subgraph's runs since the engine was loaded."""

    name: str
    core: int
    on_dla: int = 0
    on_gpu: int = 0
    """The runs that the engine's own kernels finished, since the DLA had failed, was resting, or refused it."""
    failures: int = 0
    last_error: str = ""
    seconds: float = 0.0
    """Of the last run on the DLA."""


class _Subgraph:
    def __init__(self, counters: DlaCounters, loadable: Optional[Loadable]) -> None:
        self.counters, self.loadable = counters, loadable
        self.failures_in_a_row = self.runs_to_rest = 0


class _Attempt:
    """What a state keeps for a subgraph: TensorRT's context, and how the present run has gone."""

    def __init__(self) -> None:
        self.context: Any = None
        self.was_made = False
        self.error = ""
        self.seconds = 0.0


@functools.lru_cache(maxsize=None)
def _wrapped(module: Any) -> TensorRt:
    """TensorRT keeps the first logger that it is given for the whole process."""
    return TensorRt(module)


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, (DlaError, StokerError)) else f"{type(error).__name__}: {error}"


class Dla:
    """The subgraphs of one loaded engine. Nothing that TensorRT does makes loading or a run fail."""

    def __init__(self, file: EngineFile, gpu: Optional[Gpu], core: Optional[int]) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._tensorrt: Optional[TensorRt] = None
        self._subgraphs: Dict[int, _Subgraph] = {}
        core = file.header["dla"]["core"] if core is None else core
        for number, (offset, count) in file.header["attachments"].items():
            described = file.header["dla"]["loadables"][int(number)]
            counters, loadable = DlaCounters(described["name"], core), None
            try:
                if core != NO_DLA:
                    onnx = np.empty(count, np.uint8)
                    file.read_weights(address_of(onnx), offset, count)
                    loadable = self._load(onnx.tobytes(), described, core)
            except Exception as error:
                counters = counters._replace(last_error=_described(error))
                _log.warning(
                    "%s does not run on the DLA, but on the %s: %s", counters.name, self._own, _described(error)
                )
            self._subgraphs[int(number)] = _Subgraph(counters, loadable)

    @property
    def _own(self) -> str:
        return "CPU" if self._gpu is None else "GPU"

    @property
    def counters(self) -> List[DlaCounters]:
        return [subgraph.counters for subgraph in self._subgraphs.values()]

    def _load(self, onnx: bytes, described: Mapping[str, Any], core: int) -> Loadable:
        try:
            module = importlib.import_module("tensorrt")
        except ImportError as error:
            raise DlaError(
                f"only TensorRT can compile for it, and this Python cannot import that ({error}). JetPack's package "
                "python3-libnvinfer has it, and a virtual environment needs --system-site-packages."
            ) from None
        if not hasattr(module, "Builder"):
            raise DlaError("`import tensorrt` gives a module that cannot build. Run the program without the launcher.")
        if self._gpu is None and find_gpu() is not None:
            raise DlaError("TensorRT works on the GPU's memory, and the engine was loaded for the CPU.")
        self._tensorrt = _wrapped(module)
        with contextlib.ExitStack() as stack:
            if self._gpu is not None:
                stack.enter_context(self._gpu)
            return Loadable(self._tensorrt, onnx, described, core, self._gpu.name if self._gpu else "")

    def serve(self, calls: Sequence[Mapping[str, Any]], state: State, number: int, word: int, _: int) -> None:
        call, words = calls[number], state.words
        which = call["attributes"]["subgraph"]
        subgraph, attempt = self._subgraphs[which], state.call_data.setdefault(-1 - which, _Attempt())
        inputs, outputs = ([locate(words, place, self._gpu) for place in call[side]] for side in ("inputs", "outputs"))
        if call["name"] == DLA_RUN:
            self._run(subgraph, attempt, inputs, outputs, words[Word.STREAM])
            return
        if attempt.was_made and not attempt.error and inputs[0].read(words[Word.STREAM]).any():
            attempt.error = "it left outputs unwritten, or not a number."
        words[word] = attempt.was_made and not attempt.error
        self._count(subgraph, attempt)

    def _run(
        self, subgraph: _Subgraph, attempt: _Attempt, inputs: List[RawTensor], outputs: List[RawTensor], stream: int
    ) -> None:
        attempt.was_made, attempt.error = subgraph.loadable is not None and not subgraph.runs_to_rest, ""
        if not attempt.was_made:
            return
        assert subgraph.loadable is not None and self._tensorrt is not None
        known, start = self._tensorrt.error_count, time.perf_counter()
        try:
            for output in outputs:
                self._poison(output, stream)
            if attempt.context is None:
                attempt.context = subgraph.loadable.create_context()
            try:
                subgraph.loadable.enqueue(attempt.context, [tensor.address for tensor in inputs + outputs], stream)
            finally:
                if self._gpu is not None:
                    self._gpu.synchronize(stream)
            self._tensorrt.require(self._tensorrt.error_count == known, "TensorRT reported an error", known)
        except Exception as error:
            attempt.error = _described(error)
        attempt.seconds = time.perf_counter() - start

    def _poison(self, tensor: RawTensor, stream: int) -> None:
        if self._gpu is None:
            ctypes.memset(tensor.address, 0xFF, tensor.nbytes)
        else:
            self._gpu.driver.call("cuMemsetD8Async", tensor.address, 0xFF, tensor.nbytes, stream)

    def _count(self, subgraph: _Subgraph, attempt: _Attempt) -> None:
        with self._lock:
            old = subgraph.counters
            if not attempt.was_made:
                subgraph.counters = old._replace(on_gpu=old.on_gpu + 1)
                subgraph.runs_to_rest = max(subgraph.runs_to_rest - 1, 0)
            elif not attempt.error:
                subgraph.counters = old._replace(on_dla=old.on_dla + 1, seconds=attempt.seconds)
                subgraph.failures_in_a_row = 0
            else:
                subgraph.counters = old._replace(
                    on_gpu=old.on_gpu + 1, failures=old.failures + 1, last_error=attempt.error
                )
                subgraph.failures_in_a_row += 1
                beyond = subgraph.failures_in_a_row - _FAILURES_BEFORE_RESTING
                subgraph.runs_to_rest = min(1 << min(beyond, 16), _LONGEST_REST) if beyond >= 0 else 0
        if attempt.error:
            attempt.context = None  # A context that has failed may go on doing so.
            rest = f" So are the next {subgraph.runs_to_rest}." if subgraph.runs_to_rest else ""
            message = "The DLA failed at %s: %s This run is finished on the %s.%s"
            _log.warning(message, old.name, attempt.error, self._own, rest)
