"""Imports onnx-ir without SymPy, which it needs only for arithmetic on sizes, and which is slow to import.

onnx-ir is left holding stand-ins, which import the real modules when they are first used. Nobody else sees them.
"""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType
from typing import Any

_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        _withdraw()
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw() -> None:
    for name in _DEFERRED:
        if isinstance(sys.modules.get(name), _StandIn):
            del sys.modules[name]


def import_onnx_ir() -> None:
    # Another thread might import SymPy meanwhile.
    if threading.active_count() == 1 and sys.modules.keys().isdisjoint(("onnx_ir", *_DEFERRED)):
        sys.modules.update((name, _StandIn(name)) for name in _DEFERRED)
        try:
            importlib.import_module("onnx_ir")
        finally:
            _withdraw()
