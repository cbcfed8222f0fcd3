"""The timing cache: which tactic won for each region on each processor.

Format 1 is one JSON object: `{"format": 1, "kind": "stoker-timing-cache", "entries": {KEY: [TACTIC, SECONDS]}}`.
A key is a digest of the processor, the region, its sizes, and the tactics on offer with their kernels' sources, so an
entry is never stale.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stoker.runtime.engine_file import save_atomically
from stoker.runtime.errors import StokerError

FORMAT_VERSION = 1
_KIND = "stoker-timing-cache"
_MOST_ENTRIES = 100_000
_log = logging.getLogger("stoker")


class TimingCacheError(StokerError):
    """The bytes are not a timing cache that this release can read."""


class _NewerFormatError(TimingCacheError):
    pass


class Timing(NamedTuple):
    tactic: str
    seconds: float


class TimingCache:
    def __init__(self, entries: dict[str, Timing] | None = None) -> None:
        self.entries = entries or {}

    @classmethod
    def from_bytes(cls, data: bytes) -> TimingCache:
        try:
            document = json.loads(data)
            if document["kind"] != _KIND:
                raise ValueError
            if document["format"] > FORMAT_VERSION:
                raise _NewerFormatError(f"it has format {document['format']}, from a later release of Stoker")
            entries = document["entries"].items()
            return cls({key: Timing(str(tactic), float(seconds)) for key, (tactic, seconds) in entries})
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise TimingCacheError("it is damaged, or is not one of Stoker's timing caches") from None

    def to_bytes(self) -> bytes:
        newest = dict(list(self.entries.items())[-_MOST_ENTRIES:])
        return json.dumps({"format": FORMAT_VERSION, "kind": _KIND, "entries": newest}).encode()


def _read(path: Path) -> TimingCache:
    try:
        data = path.read_bytes()
        return TimingCache.from_bytes(data) if data else TimingCache()
    except FileNotFoundError:
        return TimingCache()
    except _NewerFormatError:
        raise
    except TimingCacheError as error:
        aside = path.with_name(f"{path.name}.damaged")
        os.replace(path, aside)
        _log.warning("The timing cache %s was moved to %s: %s. A new one takes its place.", path, aside, error)
        return TimingCache()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is on the folder, since saving replaces the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not do, since a process forked in the meantime shares the lock.
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


@contextlib.contextmanager
def cache_file(path: Path) -> Iterator[TimingCache]:
    """The cache at `path`. What it learns is merged into the file afterwards, also if the build fails or is stopped."""
    try:
        with _locked(path):
            cache = _read(path)
    except (OSError, _NewerFormatError) as error:
        _log.warning("The timing cache %s is not used: %s.", path, error)
        yield TimingCache()
        return
    known = dict(cache.entries)
    try:
        yield cache
    finally:
        learnt = {key: timing for key, timing in cache.entries.items() if known.get(key) != timing}
        try:
            if learnt:
                with _locked(path):
                    save_atomically(path, [TimingCache(_read(path).entries | learnt).to_bytes()])
        except (OSError, StokerError) as error:
            _log.warning("The timing cache %s was not updated: %s", path, error)
