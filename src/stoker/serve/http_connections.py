"""What an HTTP connection may hold outside a model's queue, and for how long."""

import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Triton's HTTP client fails a request on a pooled connection that the server has closed, so idle ones are kept long.
KEEP_ALIVE_SECONDS = 3600
_MOST_HEADER_BYTES = 64 * 2**10
_MOST_HEADERS = 256
_MOST_PIPELINED = 64
_MOST_UNFINISHED = 256


class Connection(HttpToolsProtocol):
    """uvicorn's fast protocol would by itself store headers, trailers and pipelined requests without bound or end.

    `unfinished` is shared. It has the connections that hold such things, oldest first.
    """

    def __init__(self, *arguments: Any, unfinished: dict["Connection", None], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unfinished = unfinished
        self._began = time.monotonic()
        self._held_bytes = 0
        self._is_receiving = False
        self._is_in_headers = False

    def cut_off_if_overdue(self, seconds: float) -> None:
        """A request has that long from its first byte to the last byte of its reply."""
        is_idle = self._is_answered() and not self._is_receiving and not self.transport.get_write_buffer_size()
        if time.monotonic() - self._began > (max(seconds, KEEP_ALIVE_SECONDS) if is_idle else seconds):
            self.transport.abort()

    def _is_answered(self) -> bool:
        return self.cycle is not None and self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        self._held_bytes += len(data)
        super().data_received(data)
        if self._held_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {_MOST_HEADER_BYTES} bytes.")
        # Bytes that are not of a body, after the headers, are trailers.
        if self._is_in_headers or self.pipeline or (self._is_receiving and self._held_bytes):
            self._unfinished[self] = None
            if len(self._unfinished) > _MOST_UNFINISHED:
                oldest = next(iter(self._unfinished))
                del self._unfinished[oldest]
                oldest.transport.abort()
        else:
            self._unfinished.pop(self, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unfinished.pop(self, None)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            # The parser stops at any exception, and the request is refused as a malformed one.
            raise ValueError("too many pipelined requests")
        if self.cycle is None or self._is_answered():
            self._began = time.monotonic()
        self._is_receiving = self._is_in_headers = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MOST_HEADERS:
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._held_bytes, self._is_in_headers = 0, False
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held_bytes, self._is_receiving = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._began = time.monotonic()
        else:
            self.cycle.body = bytearray()  # What came of a refused request's body.
            if not self._is_receiving:
                self._unfinished.pop(self, None)
        super().on_response_complete()
