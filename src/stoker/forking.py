"""Lets a process fork while another of its threads builds an engine.

The child has no such thread, so a lock that the thread held would stay held for ever. A fork therefore waits for the
short steps that hold one, which are imports, calls of LLVM and the start of a worker. It does not wait for the build.
"""

from __future__ import annotations

import contextlib
import functools
import logging  # noqa: F401 (its own hook takes a lock that imports need, and hooks run newest first)
import os
import sys
import threading
import time
import traceback

# The thread may itself be waiting for a module that the forking one is importing.
_PATIENCE_SECONDS = 30
_HOLDING_MODULES = ("importlib._bootstrap", "_frozen_importlib")
_forking = threading.local()


def _is_held_up() -> bool:
    """Whether another thread, called by Stoker, is importing a module or starting a process."""
    for thread, innermost in sys._current_frames().items():
        holds = False
        for frame, _ in traceback.walk_stack(innermost) if thread != threading.get_ident() else ():
            module = str(frame.f_globals.get("__name__"))
            if holds and module.startswith("stoker."):
                return True
            holds = holds or module in _HOLDING_MODULES or frame.f_code.co_name == "_execute_child"
    return False


def _before() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _forking.held = contextlib.ExitStack()
    while True:
        if (library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)) is not None:
            _forking.held.enter_context(library._lock)
        if not _is_held_up() or time.monotonic() > deadline:
            return
        _forking.held.close()
        time.sleep(0.005)


def _after() -> None:
    if hasattr(_forking, "held"):
        _forking.held.close()


def _in_child() -> None:
    _after()
    if sys.version_info < (3, 12):
        # Until then, all the instances of a class share a lock for each cached property.
        modules = [module for name, module in sys.modules.items() if name.startswith("stoker.") and module]
        for kind in {item for module in modules for item in vars(module).values() if isinstance(item, type)}:
            for attribute in vars(kind).values():
                if isinstance(attribute, functools.cached_property):
                    vars(attribute)["lock"] = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
