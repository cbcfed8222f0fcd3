"""onnxruntime's Python API, on Stoker's engines: `import stoker.onnxruntime as ort`."""

from stoker.onnxruntime import capi
from stoker.onnxruntime.binding import IOBinding
from stoker.onnxruntime.descriptions import ModelMetadata, NodeArg
from stoker.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from stoker.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from stoker.onnxruntime.real import REAL
from stoker.onnxruntime.session import InferenceSession
from stoker.onnxruntime.values import OrtValue

__version__: str = REAL.__version__ if REAL else "1.23.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
