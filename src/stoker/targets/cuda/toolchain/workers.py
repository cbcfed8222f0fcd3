"""The processes that run Triton.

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


class _Worker:
    def __init__(self) -> None:
        # Triton's switches, such as its interpreter's, are meant for the user's own kernels.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            # As a script, since `-m` would look for modules in the user's folder first.
            [sys.executable, Path(__file__).with_name("worker.py")],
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


_idle: collections.deque[_Worker] = collections.deque()
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def ask_worker(request: dict[str, Any]) -> dict[str, Any]:
    """Have a kernel compiled. Safe from any thread; each call in progress has a process to itself."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    line = worker.ask(json.dumps(request))
    if not line:
        # It may just have tired of waiting.
        worker.close()
        worker = _Worker()
        line = worker.ask(json.dumps(request))
    if not line:
        return {"error": worker.close()}
    _idle.append(worker)
    reply: dict[str, Any] = json.loads(line)
    return reply
