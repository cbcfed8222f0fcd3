"""Where Stoker keeps what it can make again."""

from pathlib import Path

from stoker.runtime import host


def cache_folder() -> Path:
    return Path(host.cache_folder())
