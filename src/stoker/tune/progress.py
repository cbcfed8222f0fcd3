"""Telling the user how far a build has come, and where its time went."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
COMPILING = "Compiling kernels"
_SECONDS_BETWEEN_LINES = 10
_log = logging.getLogger("stoker")


class Progress:
    """A bar on a terminal, and otherwise a log line now and then. A subclass may raise to stop the build."""

    def track(self, phase: str, items: Sequence[Item]) -> Iterator[Item]:
        if items and sys.stderr is not None and sys.stderr.isatty() and not _log.isEnabledFor(logging.DEBUG):
            import rich.console  # It takes longer to import than a small model to build.
            import rich.progress

            yield from rich.progress.track(
                items, phase, console=rich.console.Console(stderr=True), transient=True, refresh_per_second=2
            )
            return
        last = time.monotonic()
        for done, item in enumerate(items):
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                _log.info("%s: %d of %d", phase, done, len(items))
                last = time.monotonic()
            yield item


class Stopwatch:
    """The seconds that each stage of a build takes, without those of the stages inside it."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._open: list[str] = []
        self._since = time.perf_counter()

    def _lap(self) -> None:
        before, self._since = self._since, time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] = self.seconds.get(self._open[-1], 0) + self._since - before

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._lap()
        self._open.append(name)
        try:
            yield
        finally:
            self._lap()
            self._open.pop()

    def table(self) -> str:
        total = sum(self.seconds.values())
        rows = [*self.seconds.items(), ("Total", total)]
        lines = (f"{name:<28}{seconds:8.2f}{seconds / (total or 1):7.0%}" for name, seconds in rows)
        return "\n".join([f"{'Stage':<28}{'Seconds':>8}{'Share':>7}", *lines])
