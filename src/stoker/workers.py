"""Processes that compile, with Triton or LLVM.

One fresh interpreter imports the compiler, and forks a worker whenever another is needed. The build itself is not
forked, since it may hold CUDA, and `multiprocessing`'s `spawn` would run the user's script again. Each process ends by
itself when idle or when the build's does.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import gc
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

Message = dict[str, Any]
_LOG_TAIL = 2000
_IDLE_SECONDS = 60
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# Compilers allocate and free millions of small objects. With deep free lists, huge pages and a heap that is not given
# back after each kernel, Triton takes a sixth less time. Other C libraries than glibc ignore this.
_MALLOC = "tcache_count=65535 mxfast=0 hugetlb=1 top_pad=16777216 trim_threshold=268435456 mmap_threshold=33554432"
# Modules are not looked for in the user's folder. Stoker's packages are left empty, since running their `__init__`
# would take longer than most of a worker's work.
_START = """
import sys
sys.path[:] = filter(None, sys.path)
import runpy, types
for name in ("stoker", "stoker.native"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [sys.argv[2] + name.removeprefix("stoker").replace(".", "/")]
runpy.run_path(sys.argv[1], None, "__main__")
"""


class _ForkServer:
    def __init__(self, script: Path) -> None:
        # Triton's switches, such as its interpreter's, are meant for the user's own kernels.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        environment.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{each}" for each in _MALLOC.split()))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._control, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, script, Path(__file__).parent],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,
            )

    def fork(self) -> socket.socket:
        """The channel to a new worker. Raises OSError if the server has ended."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as cleanup:
            cleanup.enter_context(ours)
            socket.send_fds(self._control, [b"+"], [theirs.fileno()], socket.MSG_NOSIGNAL)
            cleanup.pop_all()
        ours.setblocking(True)  # Whatever default timeout the program has set.
        return ours

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), _LOG_TAIL, max(size - _LOG_TAIL, 0)).decode(errors="replace")

    def close(self) -> None:
        """Waits for its workers too."""
        _hang_up(self._control)
        self._process.wait()
        self._log.close()


def _hang_up(channel: socket.socket) -> None:
    """Closing would not do, since a process forked in the meantime has the socket too."""
    with channel, contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)


class Workers:
    """Processes that run `script`, which calls `serve`."""

    def __init__(self, script: Path) -> None:
        self._script = script
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._close)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._servers: list[_ForkServer] = []
        self._channels: set[socket.socket] = set()
        self._idle: collections.deque[socket.socket] = collections.deque()

    def _close(self) -> None:
        for channel in list(self._channels):
            _hang_up(channel)
        for server in self._servers:
            server.close()

    def _new(self) -> socket.socket:
        with self._lock:
            try:
                channel = self._servers[-1].fork()
            except (IndexError, OSError):
                while self._servers and self._servers[0].has_ended():
                    self._servers.pop(0).close()
                self._servers.append(_ForkServer(self._script))
                channel = self._servers[-1].fork()
            self._channels.add(channel)
        return channel

    def _exchange(self, channel: socket.socket, request: Message) -> Message:
        reply: Message = {"ended": ""}
        with contextlib.suppress(OSError, ValueError), channel.makefile("rb") as replies:
            channel.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
            reply = json.loads(replies.readline())
        if "ended" in reply:
            self._channels.discard(channel)
            _hang_up(channel)
        else:
            self._idle.append(channel)
        return reply

    def ask(self, request: Message) -> Message:
        """The reply, or an "error". Safe from any thread; each call in progress has a process to itself."""
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self._new()
        if "ended" in (reply := self._exchange(channel, request)):
            # It may just have tired of waiting.
            reply = self._exchange(self._new(), request)
        if "ended" in reply:
            return {"error": f"the compiler ended{reply['ended']}. {self._servers[-1].last_words()}"}
        return reply


def serve(answer: Callable[[Message], Message]) -> NoReturn:
    """Forks a worker for each channel that arrives on the standard input."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with socket.socket(fileno=os.dup(0)) as control:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        while select.select([control], [], [], _IDLE_SECONDS)[0] and (received := socket.recv_fds(control, 1, 1)[1]):
            with socket.socket(fileno=received[0]) as channel:
                if not os.fork():
                    control.close()
                    _supervise(channel, answer)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _supervise(channel: socket.socket, answer: Callable[[Message], Message]) -> NoReturn:
    """Runs a worker, and tells how it ended."""
    channel.setblocking(True)
    with contextlib.suppress(OSError):
        if worker := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
            channel.sendall(json.dumps({"ended": f" with status {status}"}).encode() + b"\n")
        else:
            requests = channel.makefile("rb")
            while select.select([channel], [], [], _IDLE_SECONDS)[0] and (line := requests.readline()):
                channel.sendall(json.dumps(answer(json.loads(line))).encode() + b"\n")
    os._exit(0)
