"""The real onnxruntime, if it is installed, and taking its place."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

_NAME = "onnxruntime"


def _import_real() -> Any:
    """Under the launcher, a module of that name stands in front of the package."""
    if _NAME in sys.modules:
        return getattr(sys.modules[_NAME], "__wrapped__", sys.modules[_NAME])
    specs = (importlib.machinery.PathFinder.find_spec(_NAME, [entry]) for entry in sys.path)
    spec = next((spec for spec in specs if spec and spec.origin and spec.submodule_search_locations), None)
    if spec is None or spec.loader is None:
        return None
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


REAL = _import_real()


def install_alias() -> None:
    """Makes `import onnxruntime` give Stoker's names, and the real package's other names and its submodules."""
    ours, alias = sys.modules["stoker.onnxruntime"], types.ModuleType(_NAME)
    vars(alias).update(vars(REAL or ours), __wrapped__=REAL, __name__=_NAME)
    vars(alias).update((name, getattr(ours, name)) for name in ours.__all__ if not (REAL and name == "capi"))
    sys.modules[_NAME] = alias
