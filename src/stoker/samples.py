"""Made-up inputs that a model accepts, for when the user gives none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from stoker.runtime import Engine, TensorInfo
from stoker.runtime.host import byte_count, check_fits
from stoker.runtime.signature import check_shape, unknown_name


def covers_past(name: str, last_axis: str) -> bool:
    """Whether exporters' names say that an input's last axis spans the cached positions and the new ones."""
    return ("mask" in name and "encoder" not in name) or "total" in last_axis or "+" in last_axis


def usual_shapes(engine: Engine, given: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """The shapes that the engine was tuned for, but for those given and the axes that share a name with theirs."""
    tensors = {tensor.name: tensor for tensor in engine.inputs}
    named: dict[int | str, int] = {}
    for name, shape in given.items():
        if name not in tensors:
            raise unknown_name(name, "input", engine.inputs)
        check_shape(tensors[name], tuple(shape))
        named.update(zip(tensors[name].shape, shape, strict=True))
    tuned = engine.header["usual_shapes"]
    return {
        name: tuple(given[name] if name in given else map(named.get, tensor.shape, tuned[name]))
        for name, tensor in tensors.items()
    }


def made_up_inputs(
    engine: Engine, shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0
) -> dict[str, npt.NDArray[Any]]:
    """Noise for floats and bytes, indices that fit their table, and ones for other integers, such as masks."""
    random, limits = np.random.default_rng(seed), engine.header["index_limits"]

    def made_up(tensor: TensorInfo, shape: tuple[int, ...]) -> npt.NDArray[Any]:
        check_fits(byte_count(tensor.dtype, shape), f"input '{tensor.name}'")
        if tensor.dtype.kind in "iu" and (tensor.name in limits or tensor.dtype.itemsize == 1):
            most = np.iinfo(tensor.dtype).max + 1
            return random.integers(0, max(min(limits.get(tensor.name, most), most), 1), shape, tensor.dtype)
        if tensor.dtype.kind in "iub":
            return np.ones(shape, tensor.dtype)
        return np.asarray(random.standard_normal(shape, np.float32)).astype(tensor.dtype, copy=False)

    chosen = usual_shapes(engine, shapes or {})
    return {tensor.name: made_up(tensor, chosen[tensor.name]) for tensor in engine.inputs}
