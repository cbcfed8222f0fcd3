"""Telling the user how far a build has come."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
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
