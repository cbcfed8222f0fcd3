"""Folders of results, by the digest of all that they depend on. A cache that fails only costs time.

An entry is a SHA-256 of its format, key and content, and then the content, so that one which is damaged, or lies under
another's name, reads as missing. Entries are renamed into place, and those that were used longest ago make room.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from stoker.errors import OptionError
from stoker.folders import cache_folder

CacheOption: TypeAlias = bool | str | os.PathLike[str]
"""True for the usual folder, False for none, or a folder."""

_FORMAT = b"stoker-cache-1"
_SEAL_BYTES = 32
_MOST_SHARE = 8
"""No entry takes more than this part of its folder's room."""


def digest(*parts: bytes | memoryview | str) -> str:
    whole = hashlib.sha256()
    for part in parts:
        data = memoryview(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
        whole.update(data.nbytes.to_bytes(8, "little"))
        whole.update(data)
    return whole.hexdigest()


@functools.cache
def source_digest() -> str:
    """Changes with any line of Stoker."""
    root = Path(__file__).parent
    return digest(*(part for at in sorted(root.rglob("*.py")) for part in (str(at.relative_to(root)), at.read_bytes())))


@dataclass(frozen=True)
class Cache:
    """With no `folder` it keeps nothing. Many small entries go into subfolders, so that a write looks at few others."""

    folder: Path | None = None
    most_bytes: int = 0
    prefix_digits: int = 0

    def takes(self, size: int) -> bool:
        return self.folder is not None and size <= self.most_bytes // _MOST_SHARE

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / name[: self.prefix_digits] / name

    def open(self, name: str) -> BinaryIO | None:
        """A file as `write` left it, for content that has a checksum of its own. Another user's is not trusted."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            if self.folder is not None:
                file = cleanup.enter_context(self._path(name).open("rb"))
                if os.fstat(file.fileno()).st_uid == os.geteuid():
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())
                    cleanup.pop_all()
                    return file
        return None

    def write(self, name: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        if self.folder is None or not self.takes(size):
            return
        path = self._path(name)
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _make_room(path.parent, (self.most_bytes >> 4 * self.prefix_digits) - size)
            descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines(pieces)
                os.replace(partial, path)
            except BaseException:
                os.unlink(partial)
                raise

    def get(self, key: str) -> bytes | None:
        if (file := self.open(key)) is not None:
            with contextlib.suppress(OSError), file:
                seal, content = file.read(_SEAL_BYTES), file.read()
                return content if seal == _seal(key, content) else None
        return None

    def put(self, key: str, content: bytes) -> None:
        if self.folder is not None:
            self.write(key, _SEAL_BYTES + len(content), [_seal(key, content), content])


NO_CACHE = Cache()


def _seal(key: str, content: bytes) -> bytes:
    return bytes.fromhex(digest(_FORMAT, key, content))


def _make_room(folder: Path, most_bytes: int) -> None:
    """It removes only what is named as an entry is, since a user may have named a folder with files of their own."""
    entries = []
    for entry in os.scandir(folder):
        stem, _, suffix = entry.name.partition(".")
        if suffix == "partial" or (len(stem) in (32, 64) and not stem.strip("0123456789abcdef")):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)


def folder_of(option: CacheOption) -> Path | None:
    if isinstance(option, bool):
        return cache_folder() if option else None
    return Path(option).expanduser()


def _cache(option: CacheOption, name: str, variable: str, megabytes: int, prefix_digits: int = 0) -> Cache:
    given, folder = os.environ.get(variable, "").strip() or str(megabytes), folder_of(option)
    if not given.isdecimal():
        raise OptionError(f"{variable} must be a whole number of megabytes, or 0 for no cache, not {given!r}.")
    return Cache(folder / name, int(given) << 20, prefix_digits) if folder and int(given) else NO_CACHE


def engine_cache(option: CacheOption = True) -> Cache:
    return _cache(option, "engines", "STOKER_ENGINE_CACHE_MB", 2048)


def kernel_cache(option: CacheOption = True) -> Cache:
    return _cache(option, "kernels", "STOKER_KERNEL_CACHE_MB", 512, prefix_digits=2)
