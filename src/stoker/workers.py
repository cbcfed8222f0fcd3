"""Processes that compile, with Triton or LLVM.

They are fresh interpreters, not forks and not `multiprocessing`'s: a fork would inherit CUDA, and `spawn` would run
the user's script again. Each starts when it is first needed, and ends by itself when idle or when its parent does.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_LOG_TAIL = 2000
# Modules are looked for neither in the user's folder nor in the script's.
_START = "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_path(sys.argv[1], None, '__main__')"


class _Worker:
    def __init__(self, script: Path) -> None:
        # Triton's switches, such as its interpreter's, are meant for the user's own kernels.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,
        )

    def ask(self, request: str) -> bytes:
        """The reply, or nothing if the process has ended."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request.encode() + b"\n")
            self._process.stdin.flush()
        reply = self._process.stdout.readline()
        return reply if reply.endswith(b"\n") else b""

    def close(self) -> str:
        """End the process, and give its last words."""
        self._process.communicate()
        with self._log as log:
            log.seek(0)
            words = log.read()[-_LOG_TAIL:].decode(errors="replace")
        return f"the compiler ended with status {self._process.returncode}. {words}"


class Workers:
    """Processes that run `script`, which answers each line of JSON with one."""

    def __init__(self, script: Path) -> None:
        self._script = script
        self._idle: collections.deque[_Worker] = collections.deque()
        os.register_at_fork(after_in_child=self._idle.clear)
        atexit.register(self._close_idle)

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The reply, or an "error". Safe from any thread; each call in progress has a process to itself."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker(self._script)
        line = worker.ask(json.dumps(request))
        if not line:
            # It may just have tired of waiting.
            worker.close()
            worker = _Worker(self._script)
            line = worker.ask(json.dumps(request))
        if not line:
            return {"error": worker.close()}
        self._idle.append(worker)
        reply: dict[str, Any] = json.loads(line)
        return reply
