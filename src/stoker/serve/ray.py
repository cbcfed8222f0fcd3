"""Engines on Ray: a Serve application for requests, and a Data callable for offline inference.

Both ship the engine's bytes, so it is built once and the workers only load it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.api import load
from stoker.errors import OptionError
from stoker.runtime import Engine, InputError
from stoker.serve.auth import Guard
from stoker.serve.extras import importing_extra
from stoker.serve.limits import Limits
from stoker.serve.rows import Shape, merges_rows, row_limit, run_merged
from stoker.serve.tensors import Array, Tensors

with importing_extra("ray"):
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import Response

    from stoker.serve.http_app import Delegated, create_app
    from stoker.serve.models import Repository

__all__ = ["Predictor", "application"]


def application(
    engine: Engine, name: str, *, limits: Limits | None = None, token: str | None = None, **options: Any
) -> Any:
    """An application for `ray.serve.run` that serves `engine` as model `name`, over the HTTP protocol.

    `options` go to `ray.serve.deployment`: `num_replicas`, `autoscaling_config`, `ray_actor_options` and the rest.
    """
    limits = limits or Limits()
    if engine.state and (options.get("num_replicas", 1) != 1 or "autoscaling_config" in options):
        raise OptionError("a sequence lives in one replica, so an engine with state cannot be served by several.")
    defaults: dict[str, Any] = {
        "name": name,
        # Ray's default of 5 would starve batches. Above the queue's size, it is the replica that refuses, with 429.
        "max_ongoing_requests": 2 * limits.max_queue,
        "max_queued_requests": limits.max_queue,
        "ray_actor_options": {"num_gpus": 1} if engine.device == "cuda" else {},
    }
    deployment: Any = serve.deployment(**defaults | options)(_Replica)
    return deployment.bind(engine.serialize(), name, limits, Guard(token))


class _Replica:
    def __init__(self, engine: bytes, name: str, limits: Limits, guard: Guard) -> None:
        self._app = create_app(Repository({name: {1: load(engine)}}, limits), guard)

    async def __call__(self, _: Request) -> Response:
        return Delegated(self._app)


class Predictor:
    """For `Dataset.map_batches(Predictor, fn_constructor_args=[engine])`.

    Each row holds one sample, without the batch axis, in columns named after the model's inputs. The result has a
    column for each output, and keeps the columns that the model does not read.
    """

    def __init__(self, engine: Engine | bytes) -> None:
        self._engine = load(engine) if isinstance(engine, bytes) else engine
        self._merges = merges_rows(self._engine)

    def __call__(self, batch: Tensors) -> dict[str, Array]:
        names = [info.name for info in self._engine.inputs]
        if missing := [name for name in names if name not in batch]:
            raise InputError(f"The dataset has no columns for the inputs {missing}. Its columns are {list(batch)}.")
        samples = [self._sample(values) for values in zip(*(batch[name] for name in names), strict=True)]
        results: dict[int, Tensors] = {}
        for rows in self._groups(samples):
            results.update(zip(rows, run_merged(self._engine, [samples[row] for row in rows]), strict=True))
        columns = {name: column for name, column in batch.items() if name not in names}
        batch_axes = {1, *(info.shape[0] for info in self._engine.inputs if info.shape)}
        for info in self._engine.outputs:
            has_batch_axis = self._merges or (bool(info.shape) and info.shape[0] in batch_axes)
            values = [results[row][info.name] for row in range(len(samples))]
            columns[info.name] = _column([value[0] for value in values] if has_batch_axis else values)
        return columns

    def _sample(self, values: tuple[Any, ...]) -> Tensors:
        """One row as a batch of one."""
        sample = {}
        for info, value in zip(self._engine.inputs, values, strict=True):
            array = _cast(info.name, np.asarray(value), info.dtype)
            sample[info.name] = array[np.newaxis] if info.shape else array
        return sample

    def _groups(self, samples: list[Tensors]) -> Iterator[list[int]]:
        """Rows that run together. How Ray happens to cut the dataset into batches must not show in the results."""
        by_shapes: dict[tuple[Shape, ...], list[int]] = defaultdict(list)
        for row, sample in enumerate(samples):
            by_shapes[tuple(array.shape for array in sample.values())].append(row)
        for rows in by_shapes.values():
            shapes = {name: array.shape for name, array in samples[rows[0]].items()}
            step = max(row_limit(self._engine, shapes), 1) if self._merges else 1
            for start in range(0, len(rows), step):
                yield rows[start : start + step]


def _cast(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Datasets made from Python numbers hold 64-bit types, whatever the model takes."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf":
        converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    raise InputError(f"Column '{name}' holds {array.dtype} values that do not fit the model's {dtype}.")


def _column(values: list[Array]) -> Array:
    if len({value.shape for value in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, dtype=object, count=len(values))
