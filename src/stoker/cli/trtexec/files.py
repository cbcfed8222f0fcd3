"""Reading and writing the files that flags name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.cli.engines import files_of
from stoker.cli.trtexec.arguments import Options
from stoker.errors import OptionError
from stoker.runtime.engine_file import save_atomically

_WRITTEN = ("timingCacheFile", "saveEngine", "exportOutput", "exportProfile", "exportTimes", "exportLayerInfo")


def read(path: Path, what: str) -> bytes:
    try:
        if path.is_char_device():
            raise OptionError(f"Cannot read {what} '{path}': it is a device.")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot read {what} '{path}': {getattr(error, 'strerror', error)}.") from None


def inputs(options: Options) -> Iterator[Path]:
    yield from files_of(*(str(options[flag]) for flag in ("onnx", "refitFromOnnx") if options[flag]))
    yield from (options[flag] for flag in ("loadEngine", "calib") if options[flag])
    for flag in ("loadInputs", "loadRefOutputs"):
        yield from (options[flag] or {}).values()


def outputs(options: Options) -> list[tuple[str, Path | None]]:
    return [(f"--{flag}", options[flag]) for flag in _WRITTEN]


def write_json(path: Path | None, document: Any) -> None:
    if path is not None:
        save_atomically(path, [json.dumps(document).encode(), b"\n"])
