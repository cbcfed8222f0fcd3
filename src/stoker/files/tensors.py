"""Reading inputs from a file, of whichever kind its content or name says."""

from __future__ import annotations

import functools
import heapq
import json
import logging
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.files.fitting import Array, Fitting, SampleFolder
from stoker.runtime import InputError, TensorInfo
from stoker.runtime.conversion import as_input
from stoker.runtime.signature import describe, unknown_name

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
RAW_SUFFIXES = (".bin", ".raw", ".dat")
SUFFIXES = (".npy", ".npz", ".pb", ".json", *RAW_SUFFIXES, *PICTURE_SUFFIXES)

_PICTURE_START = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_log = logging.getLogger("stoker")


def read_inputs(
    path: Path, inputs: Sequence[TensorInfo], fitting: Fitting, name: str | None = None, *, quiet: bool = False
) -> dict[str, Array]:
    """The input called `name`, or with no name all the inputs that the file holds."""
    tensors = {tensor.name: tensor for tensor in inputs}
    if name is not None and name not in tensors:
        raise unknown_name(name, "input", inputs)
    sole = functools.partial(sole_input, path, inputs, name)

    def tell(tensor: TensorInfo, what: str) -> None:
        _log.log(logging.DEBUG if quiet else logging.INFO, "Input '%s' from %s: %s.", tensor.name, path, what)

    try:
        kind = _kind_of(path)
        if kind in PICTURE_SUFFIXES:
            from stoker.files.pictures import read_picture  # Pillow is slow to import.

            fitted = read_picture(path, sole(), fitting)
            tell(sole(), fitted.steps)
            return {sole().name: fitted.array}
        content = _read_raw(path, sole()) if kind in RAW_SUFFIXES else _READERS[kind](path)
    except OSError as error:
        raise InputError(f"cannot read the input '{path}': {error.strerror or error}. Check the path.") from None
    if not isinstance(content, dict):
        content = {sole().name: content}
    elif len(content) == 1 and (name is not None or not content.keys() <= tensors.keys()):
        content = {sole().name: next(iter(content.values()))}
    elif name is not None:
        if name not in content:
            raise InputError(f"'{path}' has nothing named '{name}'. It holds: {', '.join(content) or 'nothing'}.")
        content = {name: content[name]}
    arrays = {}
    for key, value in content.items():
        if key not in tensors:
            raise unknown_name(key, "input", inputs)
        arrays[key] = array = as_input(tensors[key], value)
        wanted = tensors[key].shape
        if array.ndim == len(wanted) - 1 and array.ndim > 0 and (wanted[0] == 1 or isinstance(wanted[0], str)):
            arrays[key] = array[np.newaxis]
            tell(tensors[key], f"a batch axis was added to its shape {list(array.shape)}")
    return arrays


def sole_input(path: Path, inputs: Sequence[TensorInfo], name: str | None) -> TensorInfo:
    """The input that a file of one tensor is for."""
    matches = [tensor for tensor in inputs if name in (None, tensor.name)]
    if name is not None and not matches:
        raise unknown_name(name, "input", inputs)
    if len(matches) != 1:
        listed = ", ".join(map(describe, inputs)) or "none"
        raise InputError(f"'{path}' does not say which input it is for: write NAME={path}.\n  The inputs: {listed}.")
    return matches[0]


def is_picture(path: Path) -> bool:
    try:
        return path.is_file() and _kind_of(path) in PICTURE_SUFFIXES
    except (OSError, InputError):
        return False


def _kind_of(path: Path) -> str:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(b"\x93NUMPY"):
        return ".npy"
    if suffix not in RAW_SUFFIXES and _PICTURE_START.match(start):
        return ".png"
    if suffix and suffix not in SUFFIXES:
        raise InputError(f"'{path}' is not a kind of file that holds an input.\n  Use one of {', '.join(SUFFIXES)}.")
    return suffix or ".raw"


def _read_numpy(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"'{path}' is not a whole NumPy file of numbers. Write it again with numpy.save.") from None


def _read_proto(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.TensorProto.FromString(path.read_bytes())
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError
        return {proto.name: onnx.numpy_helper.to_array(proto)}
    except (DecodeError, ValueError, TypeError, KeyError):
        raise InputError(f"'{path}' is not a whole ONNX tensor. Write it again with onnx.save_tensor.") from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"'{path}' is not JSON: {error}.\n  Write nested lists of numbers, or an object of them by input name."
        ) from None


def _read_raw(path: Path, tensor: TensorInfo) -> Array:
    """Row-major elements of the input's own type. Their number can settle one free axis, beside a batch of 1."""
    data, free = path.read_bytes(), [axis for axis, size in enumerate(tensor.shape) if isinstance(size, str)]
    if len(free) > 1 + (0 in free):
        raise InputError(
            f"raw bytes have no shape, and input {describe(tensor)} has several free axes.\n"
            f"  Give --shape {tensor.name}=..., or pass a .npy file."
        )
    shape = [size if isinstance(size, int) else 1 for size in tensor.shape]
    unit = math.prod(shape) * tensor.dtype.itemsize
    if free and unit:
        shape[free[-1]] = len(data) // unit
    if math.prod(shape) * tensor.dtype.itemsize != len(data):
        raise InputError(
            f"'{path}' has {len(data)} bytes, but {describe(tensor)} needs {'a multiple of ' * bool(free)}{unit}.\n"
            f"  Write it with array.astype('{tensor.dtype.name}').tofile(...)."
        )
    return np.frombuffer(data, tensor.dtype).reshape(shape)


_READERS = {".npy": _read_numpy, ".npz": _read_numpy, ".pb": _read_proto, ".json": _read_json}


def with_shapes(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]]) -> list[TensorInfo]:
    """The inputs with some of their shapes fixed, so that files are fitted to those."""
    return [tensor._replace(shape=tuple(shapes.get(tensor.name, tensor.shape))) for tensor in inputs]


def sample_files(folder: Path, *, quiet: bool = False) -> list[Path]:
    """The files in and below a folder that can hold inputs. The others are skipped, with a note."""
    files = sorted(_files_below(folder))
    usable = [path for path in files if path.suffix.lower() in SUFFIXES and not _is_hidden(path, folder)]
    # Beside pictures or arrays, a JSON file holds labels or settings.
    usable = [path for path in usable if path.suffix.lower() != ".json"] or usable
    stray = sorted(str(path.relative_to(folder)) for path in set(files).difference(usable))
    if stray and not quiet:
        shown = ", ".join(stray[:5]) + (", ..." if len(stray) > 5 else "")
        _log.warning("Skipped %d file(s) in '%s' that are not samples: %s", len(stray), folder, shown)
    return usable


def files_of_samples(samples: object) -> Iterator[Path]:
    """The files that samples are read from; none if they are in memory."""
    given = samples.path if isinstance(samples, SampleFolder) else samples
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        yield from sample_files(path, quiet=True) if path.is_dir() else [path]


def _files_below(folder: Path) -> Iterator[Path]:
    """Links are followed, and a folder that several lead to is entered once, by a name that is not hidden if it can."""
    seen, waiting = set[Path](), [(False, folder)]
    while waiting:
        _, path = heapq.heappop(waiting)
        if path.is_file():
            yield path
        elif path.is_dir() and (real := path.resolve()) not in seen:
            # A link to a folder above would take in everything beside the samples.
            seen.update([real, *real.parents] if path == folder else [real])
            for entry in path.glob("*"):
                heapq.heappush(waiting, (_is_hidden(entry, folder), entry))


def _is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
