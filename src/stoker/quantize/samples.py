"""Calibration samples: from an iterable or a folder, checked one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from stoker.errors import OptionError
from stoker.files.fitting import Fitting, SampleFolder, fitting_for
from stoker.files.tensors import read_inputs, sample_files
from stoker.ir.dtypes import Array
from stoker.runtime import InputError, TensorInfo

Sample: TypeAlias = dict[str, Array]
Samples: TypeAlias = Iterable[Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str] | SampleFolder

_FORM = "Each sample is a dictionary of arrays by input name; in a folder, an .npz file, or a picture or .npy file."


class NoSamples(OptionError):
    """Their folder is missing, or their source is empty."""


def samples_for(header: Mapping[str, Any], given: Samples) -> Samples:
    """For the engine with this header, which may take a folder's pictures as frames."""
    if "frames" not in header or not isinstance(given, str | os.PathLike | SampleFolder):
        return given
    return SampleFolder(given.path if isinstance(given, SampleFolder) else Path(given), fitting_for(header, Fitting()))


def read_samples(
    given: Samples, inputs: Sequence[TensorInfo], kind: str = "calibration sample"
) -> Iterator[tuple[str, Sample]]:
    """Each sample, with what to call it in a message."""
    labelled: Iterable[tuple[str, Any]]
    if isinstance(given, str | os.PathLike | SampleFolder):
        labelled = _from_files(given if isinstance(given, SampleFolder) else SampleFolder(Path(given)), inputs, kind)
    elif isinstance(given, Iterable):
        listed = [given] if isinstance(given, Mapping) else given
        labelled = ((f"{kind} {number}", sample) for number, sample in enumerate(listed))
    else:
        raise OptionError(f"samples come from an iterable or a folder, not {given!r}.\n  {_FORM}")
    is_empty = True
    for label, sample in labelled:
        is_empty = False
        yield label, _checked(label, sample, inputs)
    if is_empty:
        raise NoSamples(f"no samples were given: the source of {kind}s is empty, or was used up.\n  {_FORM}")


def _from_files(folder: SampleFolder, inputs: Sequence[TensorInfo], kind: str) -> Iterator[tuple[str, Sample]]:
    path = folder.path.expanduser()
    if not path.exists():
        raise NoSamples(f"the folder of samples '{path}' does not exist. Check the path.")
    for number, file in enumerate(sample_files(path) if path.is_dir() else [path]):
        try:
            sample = read_inputs(file, inputs, folder.fitting, quiet=number > 0)
        except InputError as error:
            if str(file) in str(error):
                raise
            raise type(error)(f"{kind} '{file}' does not fit the model: {error}") from None
        yield f"{kind} '{file}'", sample


def _checked(label: str, sample: Any, inputs: Sequence[TensorInfo]) -> Sample:
    if isinstance(sample, np.ndarray) and len(inputs) == 1:
        sample = {inputs[0].name: sample}
    if not isinstance(sample, Mapping):
        raise InputError(f"{label} is a {type(sample).__name__}.\n  {_FORM}")
    arrays = {name: np.asarray(value) for name, value in sample.items()}
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            flaw = "NaN" if np.isnan(array).any() else "an infinite value"
            raise InputError(f"{label} has {flaw} in input '{name}'. Remove the sample, or fix its preprocessing.")
    return arrays
