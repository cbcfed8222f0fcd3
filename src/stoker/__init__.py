"""Stoker builds tuned inference engines from ONNX models.

The public interface is what docs/reference.md names. Everything else is private.
"""

from stoker import forking  # noqa: F401 (it registers what must happen around a fork)
from stoker.api import build, load, register_operator, verify
from stoker.errors import ModelError, OptionError, UnsupportedError
from stoker.runtime import (
    DeviceError,
    Engine,
    EngineFileError,
    InputError,
    ProfileError,
    RunError,
    StokerError,
    __version__,
    read_header,
)
from stoker.text.generation import LanguageModel, generate

__all__ = [
    "DeviceError",
    "Engine",
    "EngineFileError",
    "InputError",
    "LanguageModel",
    "ModelError",
    "OptionError",
    "ProfileError",
    "RunError",
    "StokerError",
    "UnsupportedError",
    "__version__",
    "build",
    "generate",
    "load",
    "read_header",
    "register_operator",
    "verify",
]
