"""What keeps a job from overwriting the files that it reads, and the user's own files in a folder that it fills."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import TypeAlias

from stoker.errors import OptionError
from stoker.runtime.engine_file import MAGIC, is_same_file, save_atomically

File: TypeAlias = str | os.PathLike[str]

RECORD = ".written-by-stoker.json"


def check_outputs(outputs: Iterable[tuple[str, File | None]], inputs: Iterable[File | None]) -> None:
    """Refuse an output that is one of the inputs or another output. Each comes with the option that names it."""
    named = [(option, path) for option, path in outputs if path is not None]
    for (first, path), (second, other) in combinations(named, 2):
        if is_same_file(path, other):
            raise OptionError(f"{second} would overwrite '{other}', the file of {first}. Give each a path of its own.")
    _check_inputs(named, inputs)


def _check_inputs(outputs: Iterable[tuple[str, File]], inputs: Iterable[File | None]) -> None:
    """Finding a job's inputs may take time, so they are gone through only if an output exists already."""
    present = [(option, path) for option, path in outputs if os.path.isfile(path)]
    for source in filter(None, inputs) if present else ():
        for option, path in present:
            if is_same_file(path, source):
                raise OptionError(f"{option} would overwrite '{source}', which is an input. Choose another path.")


class OutputFolder:
    """A folder for a set of files. It keeps a record of them, by which they are told from the user's next time."""

    def __init__(self, path: Path, names: Collection[str], inputs: Iterable[File | None], marks: Iterable[str]) -> None:
        """Refuses if one of `names` is there, and is an input or is not as it was written.

        The first release kept no record. Its folders are known by having all the files in `marks`.
        """
        self.path = path
        _check_inputs([(f"writing to '{path}'", path / name) for name in names], inputs)
        found = {name: _digest_of(path / name) for name in names if os.path.lexists(path / name)}
        self._record = _read_record(path / RECORD)
        if not self._record and all(os.path.isfile(path / name) for name in marks):
            self._record = {name: [digest] for name, digest in found.items()}
        if foreign := [name for name, digest in found.items() if digest not in self._record.get(name, ())]:
            raise OptionError(
                f"writing to '{path}' would overwrite what Stoker did not write there, or what was edited since: "
                f"{', '.join(foreign)}.\n  Move or delete that, or choose another folder."
            )
        self._found = found

    def write(self, contents: Mapping[str, bytes]) -> list[Path]:
        try:
            for parent in {(self.path / name).parent for name in contents}:
                parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"cannot make the folder '{error.filename}': {error.strerror}. Choose another.") from None
        # The record comes first and has both versions of each file, so that an interrupted job can be run again.
        for name, content in contents.items():
            self._record[name] = sorted({_digest(content), self._found.get(name) or _digest(content)})
        save_atomically(self.path / RECORD, [json.dumps(self._record, indent=0).encode()])
        for name, content in contents.items():
            save_atomically(self.path / name, [content])
        return [self.path / name for name in contents]


def _read_record(path: Path) -> dict[str, list[str]]:
    try:
        return {name: list(digests) for name, digests in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _digest(content: bytes) -> str:
    # Tuning on a board changes a bundle's engine, which is still the bundle's.
    return "engine" if content.startswith(MAGIC) else hashlib.sha256(content).hexdigest()


def _digest_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():
            return _digest(path.read_bytes())
    return "unreadable"
