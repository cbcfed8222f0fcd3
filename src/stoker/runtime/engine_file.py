"""The engine file: its sections, its checksum, and saving it atomically."""

import contextlib
import ctypes
import json
import os
import signal
import stat
import struct
import threading
import zlib
from typing import Any, BinaryIO, Dict, Iterable, Iterator, Optional, Tuple, Union

import numpy as np

from .errors import EngineFileError
from .host import address_of, libc
from .tables import decode_directory

MAGIC = b"\x89STOKER\n"
FORMAT_VERSION = 1
ALIGNMENT = 64
# The magic, the format version, the file's size, and the offset and size of each section.
PREAMBLE = struct.Struct("<8s10Q")
SECTIONS = ("header", "graph", "directory", "weights")
TRAILER = struct.Struct("<Q")

_BLOCK_SHAPE = (64, 512)
_BLOCK_BYTES = 64 * 512 * 8
_LARGEST_HELD_IN_MEMORY = 4 << 20
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)

Path = Union[str, "os.PathLike[str]"]
Source = Union[Path, bytes, bytearray, memoryview, BinaryIO]


class Checksum:
    """CRC-32 in which each whole 256 KiB block is replaced by its row and column sums, as 64 x 512 words.

    The sums change with any word of the block, or if words change places, and cost a fifth of a plain CRC.
    """

    def __init__(self) -> None:
        self._crc = 0
        self._pending = b""

    def update(self, data: Union[bytes, memoryview]) -> None:
        view = memoryview(data)
        if self._pending:
            missing = _BLOCK_BYTES - len(self._pending)
            self._pending += view[:missing]
            if len(self._pending) < _BLOCK_BYTES:
                return
            self._add_block(self._pending)
            view = view[missing:]
        while len(view) >= _BLOCK_BYTES:
            self._add_block(view[:_BLOCK_BYTES])
            view = view[_BLOCK_BYTES:]
        self._pending = bytes(view)

    def _add_block(self, block: Union[bytes, memoryview]) -> None:
        words = np.asarray(memoryview(block)).view("<u8").reshape(_BLOCK_SHAPE)
        self._crc = zlib.crc32(words.sum(axis=1).tobytes() + words.sum(axis=0).tobytes(), self._crc)

    def value(self) -> int:
        return zlib.crc32(self._pending, self._crc)


class EngineFile:
    """An engine file whose checksum has been verified.

    A large file stays on disk, and is read and never mapped: it then takes no memory, and cannot crash the process by
    being cut short. An open binary file given as the source belongs to this object from then on.
    """

    def __init__(self, source: Source, verify: bool = True) -> None:
        self._file: Optional[BinaryIO] = None
        self._data = np.empty(0, np.uint8)
        self._header: Optional[Dict[str, Any]] = None
        self.name = "the engine"
        self.sources: Tuple[Path, ...] = ()  # The files that this process built it from.
        try:
            self._open(source)
        except (OSError, ValueError) as error:
            raise EngineFileError(f"cannot read {self.name}: {getattr(error, 'strerror', error)}.") from None
        self._sections = self._read_preamble()
        self.checksum: int = TRAILER.unpack(self._read(self.size - TRAILER.size, TRAILER.size))[0]
        if verify:
            for _ in self.chunks():
                pass
        self.directory = decode_directory(self.section("directory"))

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def _open(self, source: Any) -> None:
        if isinstance(source, (str, os.PathLike)):
            self.name = f"'{os.fspath(source)}'"
            source = open(source, "rb")  # noqa: SIM115
        if hasattr(source, "fileno") and hasattr(source, "seekable"):
            self._file = source
            status = os.fstat(source.fileno())
            self.size = status.st_size
            if self.size > _LARGEST_HELD_IN_MEMORY:
                return
            with source:
                if stat.S_ISREG(status.st_mode):
                    source.seek(0)
                start = source.read(len(MAGIC))
                source = start + source.read() if start == MAGIC else start  # A pipe or device may never end.
            self._file = None
        if not isinstance(source, bytes):
            try:
                source = memoryview(source).tobytes()
            except TypeError:
                raise EngineFileError(
                    f"an engine is loaded from a path or bytes, not {type(source).__name__}."
                ) from None
        self._data = np.asarray(memoryview(source))
        self.size = len(source)

    def leave_memory(self) -> None:
        """Moves a large engine that came as bytes to a nameless file, if there is room for one."""
        if self._file is None and self.size > _LARGEST_HELD_IN_MEMORY:
            import tempfile  # It takes long to import.

            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                file = cleanup.enter_context(tempfile.TemporaryFile())
                file.write(self._data.data)
                file.flush()
                cleanup.pop_all()
                self._file, self._data = file, np.empty(0, np.uint8)

    def damaged(self, how: str) -> EngineFileError:
        return EngineFileError(f"{self.name} is damaged: {how}. Copy it again, or build it again from the model.")

    def _read_preamble(self) -> Dict[str, Tuple[int, int]]:
        start = self._read(0, min(self.size, PREAMBLE.size))
        if start[:4] in (b"ptrt", b"ftrt"):
            raise EngineFileError(
                f"{self.name} was made by TensorRT, whose format is closed. "
                "Build a Stoker engine from the ONNX model: stoker build MODEL -o ENGINE"
            )
        if not start.startswith(MAGIC):
            raise EngineFileError(
                f"{self.name} is {'not a Stoker engine file' if start else 'empty'}. "
                "Build one from an ONNX model: stoker build MODEL -o ENGINE"
            )
        if self.size < PREAMBLE.size + TRAILER.size:
            raise self.damaged(f"it has only {self.size} bytes")
        _, version, size, *extents = PREAMBLE.unpack(start)
        if version != FORMAT_VERSION:
            raise EngineFileError(
                f"{self.name} has format version {version}, and this Stoker reads version {FORMAT_VERSION}. "
                "It is damaged, or needs a newer Stoker."
            )
        if size != self.size:
            raise self.damaged(f"it has {self.size} bytes and should have {size}")
        sections = {name: (extents[2 * number], extents[2 * number + 1]) for number, name in enumerate(SECTIONS)}
        if any(offset + count > size for offset, count in sections.values()):
            raise self.damaged("a section runs past its end")
        return sections

    def _read_into(self, address: int, offset: int, count: int) -> None:
        if self._file is None:
            ctypes.memmove(address, address_of(self._data) + offset, count)
            return
        while count:
            done = libc.pread(self._file.fileno(), address, count, offset)
            if done <= 0:
                raise self.damaged("it was cut short, or became unreadable, after it was opened")
            address, offset, count = address + done, offset + done, count - done

    def _read(self, offset: int, count: int) -> bytes:
        data = np.empty(count, np.uint8)
        self._read_into(address_of(data), offset, count)
        return data.tobytes()

    def section(self, name: str) -> bytes:
        return self._read(*self._sections[name])

    @property
    def weight_bytes(self) -> int:
        return self._sections["weights"][1]

    def read_weights(self, address: int, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.weight_bytes:
            raise self.damaged("a weight lies outside it")
        self._read_into(address, self._sections["weights"][0] + offset, count)

    def json_section(self, name: str) -> Dict[str, Any]:
        try:
            document = json.loads(self.section(name).decode())
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise self.damaged(f"its {name} is not a JSON object")
        return document

    @property
    def header(self) -> Dict[str, Any]:
        if self._header is None:
            self._header = self.json_section("header")
        return self._header

    def chunks(self) -> Iterator[memoryview]:
        """The file's bytes, each chunk valid until the next. Raises before the last if they fail the checksum."""
        checksum = Checksum()
        end = self.size - TRAILER.size
        chunk = np.empty(min(end, _BLOCK_BYTES), np.uint8)
        for offset in range(0, end, _BLOCK_BYTES):
            count = min(_BLOCK_BYTES, end - offset)
            self._read_into(address_of(chunk), offset, count)
            checksum.update(chunk.data[:count])
            yield chunk.data[:count]
        if checksum.value() != self.checksum:
            raise self.damaged("its checksum does not match its contents")
        yield memoryview(TRAILER.pack(self.checksum))

    def save(self, path: Path) -> None:
        for source in self.sources:
            if os.path.exists(source) and is_same_file(path, source):
                raise EngineFileError(
                    f"saving would overwrite '{source}', which the engine was built from. Choose another path."
                )
        save_atomically(path, self.chunks())


def read_header(source: Source) -> Dict[str, Any]:
    """The description of an engine. None of its code is loaded."""
    return EngineFile(source).header


def frame_sections(
    header: bytes, graph: bytes, directory: bytes, weight_bytes: int, weights: Iterable[Union[bytes, memoryview]]
) -> Iterator[Union[bytes, memoryview]]:
    """The pieces of a file with these sections, in order."""
    front, extents = b"", []
    for section in (header, graph, directory):
        extents += [PREAMBLE.size + len(front), len(section)]
        front += section + bytes(-(PREAMBLE.size + len(front) + len(section)) % ALIGNMENT)
    extents += [PREAMBLE.size + len(front), weight_bytes]
    front = PREAMBLE.pack(MAGIC, FORMAT_VERSION, sum(extents[-2:]) + TRAILER.size, *extents) + front
    checksum = Checksum()
    checksum.update(front)
    yield front
    for piece in weights:
        checksum.update(piece)
        yield piece
    yield TRAILER.pack(checksum.value())


def is_same_file(first: Path, second: Path) -> bool:
    """By any spelling or link, and whether or not it exists yet. Writing to a pipe or a device overwrites nothing."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)
    try:
        return os.path.realpath(first) == os.path.realpath(second)
    except ValueError:
        return False


def save_atomically(path: Path, pieces: Iterable[Union[bytes, memoryview]]) -> None:
    """Afterwards `path` holds all the pieces, or what it held before."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:  # Renaming would replace the pipe or device itself.
                stream.writelines(pieces)
        else:
            _replace(os.path.realpath(path), pieces)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise EngineFileError(f"cannot write '{os.fspath(path)}': {reason}. Nothing was changed.") from None


def _replace(path: str, pieces: Iterable[Union[bytes, memoryview]]) -> None:
    temporary = os.path.join(os.path.dirname(path), f".stoker-{os.urandom(6).hex()}.partial")
    with _removing(temporary):
        with open(temporary, "xb") as stream:
            with contextlib.suppress(OSError):
                os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            stream.writelines(pieces)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)


@contextlib.contextmanager
def _removing(path: str) -> Iterator[None]:
    """Removes the file after the block, or before a signal that the program does not handle ends the process."""

    def remove() -> None:
        with contextlib.suppress(OSError):
            os.unlink(path)

    def remove_and_end(number: int, _: object) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _ENDING_SIGNALS if may_handle and signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, remove_and_end)
    try:
        yield
    finally:
        remove()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
