"""The names of a model's classes: from its metadata, from a file, or as given."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from stoker.errors import OptionError

Labels: TypeAlias = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]

_KEYS = ("names", "id2label", "labels", "class_names", "classes")
"""Where exporters keep them. The first is Ultralytics', and the second that of transformers."""
_MOST_CLASSES = 1 << 20
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,]\s*|\s+)(.+)")
_FORM = "Write one name on each line, in the order of the classes, or JSON: a list of names, or names by number."


def read_labels(given: Labels) -> tuple[str, ...]:
    if not isinstance(given, str | os.PathLike):
        if not (labels := _listed(given)):
            raise OptionError(f"labels are a file, a list of names, or names by number, not {given!r:.80}.")
        return labels
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OptionError(f"cannot read the labels '{given}': {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise OptionError(f"the labels '{given}' are not UTF-8 text. Save the file again as UTF-8.")
    if Path(given).suffix.lower() in (".yaml", ".yml"):
        raise OptionError(f"the labels '{given}' are YAML, which is not read.\n  {_FORM}")
    if not (labels := _parsed(text) if text.lstrip().startswith(("[", "{")) else _from_lines(text, given)):
        raise OptionError(f"'{given}' holds no list of labels.\n  {_FORM}")
    return labels


def labels_in(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Empty if the metadata has none."""
    return next((labels for key in _KEYS if (labels := _parsed(metadata.get(key, "")))), ())


def label_of(labels: Sequence[str], number: int) -> str:
    return (labels[number] if 0 <= number < len(labels) else "") or str(number)


def _from_lines(text: str, path: object) -> tuple[str, ...]:
    lines = [line.strip() for line in text.rstrip().split("\n")]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    # Names such as "20 km/h" are not numbered lines, which count from 0.
    if len(numbered) == sum(map(bool, lines)) > 1 and int(numbered[0][1]) == 0:
        return _listed({match[1]: match[2] for match in numbered})
    if "" in lines and any(lines):
        raise OptionError(
            f"line {lines.index('') + 1} of the labels '{path}' is empty, so the later classes' numbers are in doubt.\n"
            "  Delete the line, or write a name on it if it stands for a class."
        )
    return tuple(filter(None, lines))


def _parsed(text: str) -> tuple[str, ...]:
    """From JSON, or from the Python literal that Ultralytics writes."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return _listed(parse(text.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
    return ()


def _listed(names: object) -> tuple[str, ...]:
    if isinstance(names, Mapping):
        if inner := next((names[key] for key in _KEYS if key in names), None):
            return _listed(inner)
        if not all(re.fullmatch(r"\d{1,9}", str(key)) and int(key) < _MOST_CLASSES for key in names):
            return ()
        by_number = {int(key): name for key, name in names.items()}
        names = [by_number.get(number, "") for number in range(max(by_number, default=-1) + 1)]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | int) for name in names):
        return ()
    return tuple(str(name).encode(errors="replace").decode() for name in names)
