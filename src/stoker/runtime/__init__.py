"""Loads and runs engines. This package stands alone: it needs only Python 3.6 and NumPy 1.13."""

from .context import Context, Pause
from .engine import Engine, LayerTime, load
from .engine_file import read_header
from .errors import DeviceError, EngineFileError, InputError, ProfileError, RunError, StokerError
from .program import Settings
from .sequence import Sequence
from .tables import TensorInfo
from .version import __version__

__all__ = [
    "Context",
    "DeviceError",
    "Engine",
    "EngineFileError",
    "InputError",
    "LayerTime",
    "Pause",
    "ProfileError",
    "RunError",
    "Sequence",
    "Settings",
    "StokerError",
    "TensorInfo",
    "__version__",
    "load",
    "read_header",
]
