"""How many gRPC calls may be in progress, and for how long."""

import contextlib
import threading
import time
from collections.abc import Iterator

import grpc

from stoker.serve.errors import Cause, RequestError


class Calls:
    """The places for one kind of call. A call has one from its headers until its last reply has been taken."""

    def __init__(self, most: int, timeout: float) -> None:
        self._most = most
        self._timeout = timeout
        self._lock = threading.Lock()
        # When each began what it is doing, and whether that is waiting for a stream's next request.
        self._states: dict[grpc.ServicerContext, tuple[float, bool]] = {}

    @contextlib.contextmanager
    def place(self, call: grpc.ServicerContext) -> Iterator[None]:
        with self._lock:
            if len(self._states) >= self._most:
                # gRPC does not tell an idle stream from one that stalls mid-request, so both stay until there is need.
                silent = next(iter(self._older_than(self._timeout, is_idle=True)), None)
                if silent is None:
                    message = f"The server has {self._most} such calls in progress. Try again later."
                    raise RequestError(message, Cause.OVERLOADED)
                del self._states[silent]
                silent.cancel()
            self._states[call] = time.monotonic(), False
        try:
            yield
        finally:
            with self._lock:
                self._states.pop(call, None)

    def restart_clock(self, call: grpc.ServicerContext, *, is_idle: bool) -> None:
        with self._lock:
            if self._states.pop(call, None):
                self._states[call] = time.monotonic(), is_idle

    def cut_off_overdue(self, seconds: float) -> None:
        with self._lock:
            overdue = self._older_than(seconds, is_idle=False)
        for call in overdue:
            call.cancel()

    def _older_than(self, seconds: float, *, is_idle: bool) -> list[grpc.ServicerContext]:
        limit = time.monotonic() - seconds
        return [call for call, (began, idles) in self._states.items() if began < limit and idles == is_idle]
