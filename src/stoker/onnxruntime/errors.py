"""onnxruntime's kinds of error. Where it is installed they are its own, so that its users' handlers catch ours."""

from __future__ import annotations

import functools
from typing import Any

from stoker.onnxruntime.real import REAL
from stoker.runtime import StokerError


def _kind(name: str) -> type[Exception]:
    return getattr(REAL.capi.onnxruntime_pybind11_state, name) if REAL else type(name, (Exception,), {})


EngineError = _kind("EngineError")
EPFail = _kind("EPFail")
Fail = _kind("Fail")
InvalidArgument = _kind("InvalidArgument")
InvalidGraph = _kind("InvalidGraph")
InvalidProtobuf = _kind("InvalidProtobuf")
ModelLoaded = _kind("ModelLoaded")
NoModel = _kind("NoModel")
NoSuchFile = _kind("NoSuchFile")
NotImplemented = _kind("NotImplemented")
RuntimeException = _kind("RuntimeException")

OF_A_RUN = InvalidArgument, Fail, RuntimeException
"""onnxruntime raises any of these for sizes or values that a node cannot take, as each kernel's author chose."""


def error_class(*kinds: Any) -> type[Exception]:
    """One that is all of these, and a `StokerError`."""
    return _class_of(kinds)


@functools.cache
def _class_of(kinds: tuple[Any, ...]) -> type[Exception]:
    return type(kinds[0].__name__, (*kinds, StokerError), {"__reduce__": lambda self: (_error, (kinds, *self.args))})


def _error(kinds: tuple[Any, ...], message: str) -> Exception:
    return error_class(*kinds)(message)
