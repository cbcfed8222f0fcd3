"""Made-up inputs that a model accepts, for when the user gives none."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from stoker.runtime import Engine, TensorInfo
from stoker.runtime.host import byte_count, check_fits
from stoker.runtime.signature import check_shape, unknown_name
from stoker.runtime.tables import CACHE_FLAG

# Exporters' names for a decoder's inputs.
_TOKENS = ("input_ids", "decoder_input_ids", "inputs_embeds")
_WRITTEN_AT = ("write_indices", "nonpad_kv_seqlen")
_PRESENT = re.compile(r"present(?:_key_values?)?(.*)")
_SHORT_PAST = 15


def paired_by_name(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """For each of a decoder's outputs that is its next cache, the input that it feeds."""
    pairs = {}
    for output in outputs:
        if found := _PRESENT.fullmatch(output):
            names = (prefix + found[1] for prefix in ("past_key_values", "past_key_value", "past"))
            if name := next(filter(inputs.__contains__, names), None):
                pairs[output] = name
    return pairs


def covers_past(name: str, last_axis: str) -> bool:
    """Whether exporters' names say that an input's last axis spans the cached positions and the new ones."""
    return ("mask" in name and "encoder" not in name) or "total" in last_axis or "+" in last_axis


def _lengths(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]]) -> tuple[int, int] | None:
    """For a decoder with a cache: how many positions it has seen, and how many are new."""
    caches = [x for x in inputs if x.name.startswith("past") and len(x.shape) > 2 and x.name in shapes]
    tokens = next((name for name in _TOKENS if len(shapes.get(name, ())) > 1), None)
    if tokens is None or not any(x.name.startswith("past") for x in inputs):
        return None
    has_room = any(x.name in _WRITTEN_AT for x in inputs) or (
        any(x.name == "cache_position" for x in inputs) and all(isinstance(x.shape[-2], int) for x in caches)
    )
    return (0 if has_room or not caches else shapes[caches[0].name][-2]), shapes[tokens][1]


def with_whole_masks(
    inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]], given: Container[str]
) -> dict[str, tuple[int, ...]]:
    """The shapes, in which a decoder's mask spans the cached positions and the new ones, unless it is `given`."""
    found, lengths = {name: tuple(shape) for name, shape in shapes.items()}, _lengths(inputs, shapes)
    rooms = {x.shape[-2] for x in inputs if x.name.startswith("past") and len(x.shape) > 2}
    for name, _, axes in inputs:
        if lengths and axes and isinstance(axes[-1], str) and covers_past(name, axes[-1]) and axes[-1] not in rooms:
            found[name] = found[name] if name in given else (*found[name][:-1], sum(lengths))
    return found


def _short_step(engine: Engine) -> dict[int | str, int]:
    """Sizes by name that any decoder has room for, where it was tuned for a guess."""
    tuned = engine.header["usual_shapes"]
    if engine.profiles or not _lengths(engine.inputs, tuned):
        return {}
    steps = {x.shape[1]: 1 for x in engine.inputs if x.name in _TOKENS and len(x.shape) > 1}
    pasts = {
        x.shape[-2]: min(tuned[x.name][-2], _SHORT_PAST)
        for x in engine.inputs
        if x.name.startswith("past") and len(x.shape) > 2
    }
    return {axis: size for axis, size in (pasts | steps).items() if isinstance(axis, str)}


def position_input(name: str, shape: tuple[int, ...], past: int, count: int) -> Any:
    """The value of a decoder's input that says where a step is, or None."""
    if name in ("position_ids", "cache_position"):
        return past + np.arange(shape[-1] if shape else 1)
    ends = {"total_sequence_length": 0, "total_seq_len": 0, "nonpad_kv_seqlen": 0, "seqlens_k": 1}
    starts = {"write_indices": past, "past_sequence_length": past, "past_seq_len": past, CACHE_FLAG: past > 0}
    return past + count - ends[name] if name in ends else starts.get(name)


def usual_shapes(
    engine: Engine, given: Mapping[str, Sequence[int]], without: Container[str] = ()
) -> dict[str, tuple[int, ...]]:
    """The shapes that the engine was tuned for, but for those given and the axes that share a name with theirs."""
    tensors = {tensor.name: tensor for tensor in engine.inputs}
    named = _short_step(engine)
    for name, shape in given.items():
        if name not in tensors:
            raise unknown_name(name, "input", engine.inputs)
        check_shape(tensors[name], tuple(shape))
        named.update(zip(tensors[name].shape, shape, strict=True))
    tuned = engine.header["usual_shapes"]
    shapes: dict[str, Any] = {
        name: tuple(given[name] if name in given else map(named.get, tensor.shape, tuned[name]))
        for name, tensor in tensors.items()
    }
    fixed = {*given, *(engine.profiles[0] if engine.profiles else ())}
    return with_whole_masks(engine.inputs, {name: x for name, x in shapes.items() if name not in without}, fixed)


def made_up_inputs(
    engine: Engine, shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0, *, is_first_step: bool = False
) -> dict[str, npt.NDArray[Any]]:
    """Noise for floats and bytes, indices that fit their table, and ones for other integers, such as masks.

    A decoder's positions and lengths agree with its cache. The first step of a sequence is given no state.
    """
    random, limits = np.random.default_rng(seed), engine.header["index_limits"]
    chosen = usual_shapes(engine, shapes or {}, engine.kept_names if is_first_step else ())
    lengths = _lengths(engine.inputs, chosen)

    def made_up(tensor: TensorInfo, shape: tuple[int, ...]) -> npt.NDArray[Any]:
        check_fits(byte_count(tensor.dtype, shape), f"input '{tensor.name}'")
        if lengths and (known := position_input(tensor.name, shape, *lengths)) is not None:
            return np.resize(known, shape).astype(tensor.dtype)
        if tensor.dtype.kind in "iu" and (tensor.name in limits or tensor.dtype.itemsize == 1):
            most = np.iinfo(tensor.dtype).max + 1
            return random.integers(0, max(min(limits.get(tensor.name, most), most), 1), shape, tensor.dtype)
        if tensor.dtype.kind in "iub":
            return np.ones(shape, tensor.dtype)
        return np.asarray(random.standard_normal(shape, np.float32)).astype(tensor.dtype, copy=False)

    return {tensor.name: made_up(tensor, chosen[tensor.name]) for tensor in engine.inputs if tensor.name in chosen}
