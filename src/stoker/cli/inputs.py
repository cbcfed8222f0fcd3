"""The inputs of a run: the user's files, or made-up ones."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker import Engine
from stoker.cli.console import note
from stoker.files.fitting import Fitting
from stoker.files.tensors import read_inputs, with_shapes
from stoker.samples import made_up_inputs


def gather_inputs(
    engine: Engine, options: Sequence[str] | None, shapes: Mapping[str, Any], fitting: Fitting
) -> dict[str, Any]:
    """A single `--shape` is also the size that pictures and raw bytes are fitted to."""
    ranges = {name: shape[1] for name, shape in shapes.items() if shape and isinstance(shape[0], tuple)}
    inputs: dict[str, Any] = {}
    if options or not engine.inputs:
        tensors = with_shapes(engine.inputs, {name: shape for name, shape in shapes.items() if name not in ranges})
        for name, path in (_named_file(engine, option) for option in options or ()):
            inputs |= read_inputs(Path(path).expanduser(), tensors, fitting, name)
        return inputs
    inputs = made_up_inputs(engine, {**shapes, **ranges})
    listed = ", ".join(f"{name} {array.dtype.name}{list(array.shape)}" for name, array in inputs.items())
    note(f"No --input was given, so these inputs are made up, with sizes picked for any free axes: {listed}")
    return inputs


def input_files(options: Sequence[str] | None) -> Iterator[str]:
    """What each `--input` may name. Before there is an engine, it is not known which equals sign ends the name."""
    for option in options or ():
        parts = option.split("=")
        yield from (os.path.expanduser("=".join(parts[start:])) for start in range(len(parts)))


def _named_file(engine: Engine, option: str) -> tuple[str | None, str]:
    """Both a name and a path may hold an equals sign."""
    for name in sorted((tensor.name for tensor in engine.inputs), key=len, reverse=True):
        if option.startswith(f"{name}="):
            return name, option.removeprefix(f"{name}=")
    name, sign, path = option.partition("=")
    return (name, path) if sign and not Path(option).exists() else (None, option)
