"""Messages to and from a C++ program: a count, then JSON and the blobs that it refers to, each behind its size."""

from __future__ import annotations

import json
import socket
import struct
from collections.abc import Callable
from typing import Any

_SIZE = struct.Struct("<Q")
_REAL, _BITS = struct.Struct("<d"), struct.Struct("<q")


def real(value: float) -> dict[str, int]:
    """A float travels as its bits, which no locale changes."""
    return {"real": _BITS.unpack(_REAL.pack(value))[0]}


class Wire:
    """Bytes travel as `{"bytes": N}`. `revive` is given the key and the value of any other object of one member."""

    def __init__(self, connection: socket.socket, revive: Callable[[str, Any], Any]) -> None:
        self._connection, self._revive = connection, revive

    def send(self, message: dict[str, Any]) -> None:
        blobs: list[memoryview] = []

        def refer(data: Any) -> dict[str, int]:
            blobs.append(memoryview(data))
            return {"bytes": len(blobs) - 1}

        text = json.dumps(message, default=refer).encode()
        self._connection.sendall(_SIZE.pack(len(blobs) + 1) + _SIZE.pack(len(text)) + text)
        for blob in blobs:
            self._connection.sendall(_SIZE.pack(blob.nbytes))
            self._connection.sendall(blob)

    def receive(self) -> dict[str, Any]:
        """Raises `EOFError` once the program has gone. The values are as they travelled, until `revived`."""
        text, *blobs = [self._read(self._size()) for _ in range(self._size())]
        message: dict[str, Any] = json.loads(
            text.decode(errors="surrogateescape"), object_hook=lambda x: blobs[x["bytes"]] if "bytes" in x else x
        )
        return message

    def revived(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.revived, value))
        if not isinstance(value, dict):
            return value
        ((key, inner),) = value.items()
        return _REAL.unpack(_BITS.pack(inner))[0] if key == "real" else self._revive(key, inner)

    def _size(self) -> int:
        return int(_SIZE.unpack(self._read(_SIZE.size))[0])

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (done := self._connection.recv_into(rest)):
                raise EOFError
            rest = rest[done:]
        return data
