"""Which inputs an engine can run together as one batch, and running them so."""

import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from stoker.runtime import Engine
from stoker.runtime.signature import fits_profile
from stoker.runtime.tables import Profile
from stoker.serve.tensors import Tensors

Shape = tuple[int, ...]


def merges_rows(engine: Engine) -> bool:
    """Whether axis 0 of every tensor is one free batch axis, whose rows do not affect each other."""
    free = all(tensor.shape and isinstance(tensor.shape[0], str) for tensor in engine.inputs)
    return bool(engine.header.get("rows_independent") and engine.inputs and free)


def most_rows(engine: Engine) -> int:
    """The largest first axis that all the inputs can have at once."""
    fixed = [tensor.shape[0] for tensor in engine.inputs if tensor.shape and isinstance(tensor.shape[0], int)]
    return min([*fixed, max(map(_rows_within, engine.profiles or ({},)))])


def _rows_within(profile: Profile) -> int:
    return min((largest[0] for _, _, largest in profile.values()), default=sys.maxsize)


def row_limit(engine: Engine, shapes: Mapping[str, Shape]) -> int:
    """The most rows that inputs of these shapes can grow to within a profile; 0 if they must run as they are."""
    counts = {shape[0] for shape in shapes.values()}
    # Inputs that disagree on their rows could agree once merged, and would then be split in the wrong places.
    if len(counts) != 1 or 0 in counts:
        return 0
    limits = (_rows_within(profile) for profile in engine.profiles or ({},) if fits_profile(profile, shapes))
    return max(limits, default=0)


def run_merged(engine: Engine, parts: Sequence[Tensors], timeout: float | None = None) -> list[Tensors]:
    """Runs `parts`, which differ only along axis 0, as one batch, and gives each its own rows of the outputs."""
    if len(parts) == 1:
        return [engine.run(parts[0], timeout=timeout)]
    inputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    outputs = engine.run(inputs, timeout=timeout)
    bounds = pairwise(accumulate(map(count_rows, parts), initial=0))
    return [{name: array[start:stop] for name, array in outputs.items()} for start, stop in bounds]


def count_rows(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))
