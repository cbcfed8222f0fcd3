"""Tells Linux's `perf` the names, code and source lines of linked functions, in its jitdump format."""

import functools
import mmap
import os
import struct
import threading
import time
from typing import Iterator, List, Sequence, Tuple

VARIABLE = "STOKER_JITDUMP"
"""Names the folder for the dump. Without it, none is written."""

_MAGIC, _CODE_LOAD, _DEBUG_INFO = 0x4A695444, 0, 2
_lock = threading.Lock()

Line = Tuple[int, int]
"""An address and the number of its line."""


def _now() -> int:
    return int(time.monotonic() * 1e9)


@functools.lru_cache(maxsize=None)
def _dump(process: int, machine: int) -> Tuple[int, mmap.mmap]:
    """perf learns of the file by seeing it mapped as code."""
    file = os.open(os.path.join(os.environ[VARIABLE], f"jit-{process}.dump"), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.write(file, struct.pack("<6I2Q", _MAGIC, 1, 40, machine, 0, process, _now(), 0))
    return file, mmap.mmap(file, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)


def announce(machine: int, name: str, address: int, code: bytes, source: bytes, lines: Sequence[Line]) -> None:
    own = [struct.pack("<Qii", at, line, 0) + source + b"\0" for at, line in lines if 0 <= at - address < len(code)]
    process = os.getpid()
    with _lock:
        file, _ = _dump(process, machine)
        place = struct.pack("<2I4Q", process, process, address, address, len(code), os.fstat(file).st_size)
        records = [(_DEBUG_INFO, struct.pack("<2Q", address, len(own)) + b"".join(own))] if own else []
        for kind, body in [*records, (_CODE_LOAD, place + name.encode() + b"\0" + code)]:
            os.write(file, struct.pack("<2IQ", kind, 16 + len(body), _now()) + body)


def _leb128(stream: Iterator[int], signed: bool = False) -> int:
    number = 0
    for shift, byte in enumerate(stream):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return number - (1 << 7 * shift + 7 if signed and byte & 0x40 else 0)
    raise ValueError("its line table is cut off")


def line_table(section: bytes, address: int) -> Tuple[bytes, List[Line]]:
    """The file and the lines of a DWARF 4 `.debug_line` of one file and one sequence, which starts at `address`."""
    header_length, step, base, span, first_special = struct.unpack_from("<6xIB2xbBB", section)
    folder, _, files = section[15 + first_special :].partition(b"\0")
    source = os.path.join(folder, files.lstrip(b"\0").partition(b"\0")[0])
    stream, line, lines = iter(section[10 + header_length :]), 1, []
    for opcode in stream:
        if opcode >= first_special:
            address += (opcode - first_special) // span * step
            line += base + (opcode - first_special) % span
        elif opcode == 0:
            for _ in range(_leb128(stream)):
                next(stream)
        elif opcode == 2:
            address += _leb128(stream) * step
        elif opcode == 3:
            line += _leb128(stream, signed=True)
        elif opcode == 8:
            address += (255 - first_special) // span * step
        else:
            for _ in range(section[15 + opcode]):
                _leb128(stream)
        if line and (opcode == 1 or opcode >= first_special):
            lines.append((address, line))
    return source, lines
