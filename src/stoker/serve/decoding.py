"""Where requests are decoded: small ones on the event loop, and large ones in other processes.

Parsing JSON, and going through values one by one, hold the GIL, so a thread would stall the server just as long. A
process can also be stopped at the deadline. The usual process pools copy each message several times with the GIL held;
pickling straight to a pipe does not.
"""

import asyncio
import contextlib
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from stoker.serve.errors import RequestError

_MOST_BYTES_ON_THE_LOOP = 256 * 2**10
# While it works, each may take twenty times a request's size.
_PROCESSES = 2
_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import work; work()"

T = TypeVar("T")


def is_quick(slow_bytes: int) -> bool:
    """`slow_bytes` is the size of a request, less its binary tensors."""
    return slow_bytes <= _MOST_BYTES_ON_THE_LOOP


class Decoders:
    """The processes start when they are first needed, and end with the server."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[subprocess.Popen[bytes]] = []

    async def run(self, slow_bytes: int, decode: Callable[..., T], *arguments: Any) -> T:
        if is_quick(slow_bytes):
            return decode(*arguments)
        async with self._turns:
            self._idle = [worker for worker in self._idle if worker.poll() is None]
            worker = self._idle.pop() if self._idle else _start()
            try:
                outcome: T | RequestError = await asyncio.to_thread(_ask, worker, decode, arguments)
            except BaseException:
                asyncio.get_running_loop().run_in_executor(None, _stop, worker)
                worker.kill()
                raise
            self._idle.append(worker)
        if isinstance(outcome, RequestError):
            raise outcome.copy()
        return outcome

    def close(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _start() -> subprocess.Popen[bytes]:
    # In a session of its own, it outlives a Ctrl-C, after which the server still answers what it has accepted.
    command = [sys.executable, "-c", _WORKER, *sys.path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


def _ask(worker: subprocess.Popen[bytes], decode: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    assert worker.stdin is not None and worker.stdout is not None
    pickle.dump((decode, arguments), worker.stdin, pickle.HIGHEST_PROTOCOL)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def work() -> None:
    def outcome(decode: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            return decode(*arguments)
        except RequestError as error:
            return error.copy()

    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(outcome(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
