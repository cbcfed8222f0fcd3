"""The options of a session and of a run. Those that only tune onnxruntime's insides are kept for its sake."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from stoker.onnxruntime.real import REAL


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict)
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, Any] = field(default_factory=dict)
    _libraries: list[str] = field(default_factory=list)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation] = size

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def register_custom_ops_library(self, path: str) -> None:
        self._libraries.append(path)


def _settings(options: type) -> list[str]:
    return [each.name for each in fields(options) if not each.name.startswith("_")]


def own_options(given: Any) -> SessionOptions:
    """Of the real onnxruntime's, only the plain settings can be read."""
    if given is None or isinstance(given, SessionOptions):
        return given or SessionOptions()
    return SessionOptions(**{name: getattr(given, name) for name in _settings(SessionOptions)})


def real_options(options: SessionOptions) -> Any:
    real = REAL.SessionOptions()
    for name in _settings(SessionOptions):
        setattr(real, name, type(getattr(real, name))(getattr(options, name)))
    for key, value in options._entries.items():
        real.add_session_config_entry(key, value)
    for name, size in options._sizes_by_name.items():
        real.add_free_dimension_override_by_name(name, size)
    for denotation, size in options._sizes_by_denotation.items():
        real.add_free_dimension_override_by_denotation(denotation, size)
    for name, array in options._initializers.items():
        real.add_initializer(name, REAL.OrtValue.ortvalue_from_numpy(array))
    for path in options._libraries:
        real.register_custom_ops_library(path)
    return real


@dataclass(slots=True)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"RunOptions does not have configuration with key: {key}")
        return self._entries[key]


SEEDS: list[int] = []
"""The last is that of new sessions."""


def set_seed(seed: int) -> None:
    SEEDS[:] = [seed]
    _for_the_real_one("set_seed")(seed)


def _for_the_real_one(name: str) -> Any:
    return getattr(REAL, name, lambda *arguments, **keywords: None)


disable_telemetry_events = _for_the_real_one("disable_telemetry_events")
enable_telemetry_events = _for_the_real_one("enable_telemetry_events")
preload_dlls = _for_the_real_one("preload_dlls")
set_default_logger_severity = _for_the_real_one("set_default_logger_severity")
set_default_logger_verbosity = _for_the_real_one("set_default_logger_verbosity")
