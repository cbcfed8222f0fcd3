"""TensorRT's calibration cache: a header line, then `name: scale` lines with each float32 scale in hexadecimal.

A name that a line cannot hold as it is, such as one with a line break, is written as a JSON string.
"""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Mapping

from stoker.errors import OptionError

_STEPS = 127
_ALGORITHMS = {"minmax": "MinMaxCalibration", "entropy": "EntropyCalibration2", "percentile": "LegacyCalibration"}
_VERSION = "TRT-101300"
_HEADER = re.compile(r"(TRT-\d+-\w+|\d+)", re.IGNORECASE)
_ENTRY = re.compile(r"(.*\S)\s*:\s*(?:0x)?([0-9a-f]{1,8})", re.IGNORECASE)


def _written(name: str) -> str:
    is_plain = name and name.isprintable() and name == name.strip() and _read(name) == name
    return name if is_plain else json.dumps(name)


def _read(text: str) -> str:
    try:
        name = json.loads(text) if text.startswith('"') else text
    except ValueError:
        return text
    return name if name == text or _written(name) == text else text


def format_cache(ranges: Mapping[str, float], method: str = "entropy") -> bytes:
    """The cache for these largest magnitudes, by tensor name."""
    entries = (f"{_written(name)}: {struct.pack('>f', peak / _STEPS).hex()}" for name, peak in ranges.items())
    return "\n".join([f"{_VERSION}-{_ALGORITHMS[method]}", *entries, ""]).encode()


def parse_cache(data: bytes, where: str = "") -> dict[str, float]:
    """The largest magnitude of each tensor in a cache. `where` names it in errors."""
    data = bytes(data)
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    ranges: dict[str, float] = {}
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = raw.strip(" \t\0\x1a\xa0")
        if not line or (not ranges and _HEADER.fullmatch(line)):
            continue
        entry = _ENTRY.fullmatch(line)
        scale = struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))[0] if entry else math.nan
        if entry is None or not 0 <= scale < math.inf:
            raise OptionError(
                f"line {number} of the calibration cache{where} is not a tensor's name and its scale: {line[:80]!r}.\n"
                "  A line looks like 'input: 3c010a14'. Delete the cache to calibrate again."
            )
        ranges[_read(entry[1])] = scale * _STEPS
    if not ranges:
        raise OptionError(f"the calibration cache{where} has no scales in it. Delete it to calibrate again.")
    return ranges
