"""The files that commands write beside their main result. Each appears whole or not at all."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from stoker import OptionError
from stoker.api import files_written
from stoker.cli.console import note
from stoker.files.overwriting import File, check_outputs
from stoker.files.tensors import files_of_samples
from stoker.runtime.engine_file import save_atomically


def check_writable(
    outputs: Sequence[tuple[str, File | None]], inputs: Iterable[File | None], settings: Mapping[str, Any] | None = None
) -> None:
    """Refuse, before the work is done, an output that cannot be written or that is one of the command's other files.

    `settings` are those of the command's build, which reads and writes files too.
    """
    settings = settings or {}
    read = chain(inputs, files_of_samples(settings.get("calibration")), [settings.get("labels")])
    check_outputs([*files_written(settings), *outputs], read)
    for flag, path in outputs:
        if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
            raise OptionError(f"cannot write '{path}'. Give {flag} a file in a folder that exists.")


def save_text(path: Path, text: str) -> None:
    save_atomically(path, [text.encode()])
    note(f"Wrote {path}.")


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As `numpy.savez`, which cannot take every name. The floats that NumPy lacks are widened to float32."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            is_native = array.dtype.type.__module__ == "numpy"
            plain = array if is_native else array.astype(np.float32 if "float" in array.dtype.name else np.int8)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain)
    save_atomically(path, [content.getbuffer()])
    note(f"Wrote {path}.")
