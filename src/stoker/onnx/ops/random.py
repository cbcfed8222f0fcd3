"""Random operators and Dropout.

Each number is a hash of the node's seed, the run's number, the round of each Loop around the node, and the element's
position. So a seed gives the same sequence on every target. A node without one takes the engine's, and its own name.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, working_dtype
from stoker.ir.graph import Value
from stoker.ir.low_precision import convert
from stoker.ir.primitives import RandomState
from stoker.ir.sizes import Size
from stoker.ir.trace import constant, current, emit
from stoker.onnx.ops.numerics import is_zero, reduce_away, widen
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of

# The constants of SplitMix64, by Steele, Lea and Flood.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def _mixed(state: Value) -> Value:
    for shift, multiplier in _ROUNDS:
        state = (state ^ (state >> shift)) * multiplier
    return state ^ (state >> 31)


def _advanced(state: Value, steps: Value) -> Value:
    return _mixed(functions.cast(steps, UINT64) * _INCREMENT + state)


class _Source:
    """One draw of a node. A function's node, or one in a Loop's peeled round, is traced several times."""

    def __init__(self, seed: float | None, node_name: str) -> None:
        trace, state = current(), emit(RandomState())
        engine_seed, run = (shaping.reshape(shaping.narrow(state, 0, at, 1), ()) for at in range(2))
        trace.draws[seed, node_name] += 1
        label = repr((node_name if seed is None else float(seed), trace.draws[seed, node_name]))
        key = constant(int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest(), "big"), UINT64)
        rounds = (shaping.from_sizes([iteration], ()) for iteration in trace.iterations)
        self._key = functools.reduce(_advanced, [engine_seed] * (seed is None) + [run, *rounds], key)

    def uniform(self, shape: Sequence[Size], dtype: DType, stream: int = 0) -> Value:
        """Floats from 0 up to, but not including, 1. Each stream is independent of the others."""
        first = 1 + stream * sizes.product(shape)
        position = shaping.indexed(shape, lambda *at: first + sizes.dot(at, sizes.strides_of(shape)))
        bits: int = ml_dtypes.finfo(dtype).nmant + 1
        whole = functions.cast(_advanced(self._key, position) >> (64 - bits), INT64)
        return functions.cast(whole, working_dtype(dtype)) * math.ldexp(1, -bits)


def _uniform(source: _Source, shape: Sequence[Size], dtype: DType, *, low: float = 0, high: float = 1) -> Value:
    return source.uniform(shape, dtype) * (high - low) + low


def _normal(source: _Source, shape: Sequence[Size], dtype: DType, *, mean: float = 0, scale: float = 1) -> Value:
    """Box and Muller's transform."""
    first, second = (source.uniform(shape, working_dtype(dtype), stream) for stream in (0, 1))
    return functions.sqrt(-2 * functions.log(1 - first)) * functions.cos(second * (2 * math.pi)) * scale + mean


def _draw(
    distribution: Callable[..., Value],
    like: Value | None = None,
    *,
    node_name: str,
    shape: Sequence[Size] = (),
    dtype: int = 0,
    seed: float | None = None,
    **parameters: Any,
) -> Value:
    wanted = like.dtype if like is not None and not dtype else dtype_of(dtype)
    drawn = distribution(_Source(seed, node_name), shape if like is None else like.shape, wanted, **parameters)
    return functions.cast(drawn, wanted)


for _suffix in ("", "Like"):
    onnx_op(f"RandomUniform{_suffix}")(functools.partial(_draw, _uniform))
    onnx_op(f"RandomNormal{_suffix}")(functools.partial(_draw, _normal))


@onnx_op("Bernoulli")
def bernoulli(chances: Value, *, node_name: str, dtype: int = 0, seed: float | None = None) -> Value:
    wide = widen(chances)
    hits = _Source(seed, node_name).uniform(wide.shape, wide.dtype) < wide
    return functions.cast(hits, dtype_of(dtype) if dtype else chances.dtype)


@onnx_op("Multinomial")
def multinomial(logits: Value, *, node_name: str, dtype: int, sample_size: int, seed: float | None = None) -> Value:
    batch, _ = logits.shape
    wide = functions.cast(logits, FLOAT64)
    running = functions.prefix_scan("add", functions.exp(wide - functions.reduce("max", wide, [1])), 1)
    limits = shaping.unsqueeze(running / functions.reduce("max", running, [1]), 1)
    passed = limits <= _Source(seed, node_name).uniform((batch, sample_size, 1), FLOAT64)
    return reduce_away("add", functions.cast(passed, dtype_of(dtype)), 2)


@onnx_op("Dropout", since=7)
def dropout(
    x: Value,
    ratio: Value | float = 0.5,
    training_mode: Value | None = None,
    *,
    node_name: str,
    opset: int,
    seed: int | None = None,
) -> tuple[Value, Value]:
    if training_mode is None or is_zero(training_mode):
        return x, shaping.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)
    chance = functions.where(training_mode, convert(functions.as_value(ratio, FLOAT32), FLOAT32), 0)
    is_kept = _Source(seed, node_name).uniform(x.shape, FLOAT32) >= chance
    wide = convert(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    return convert(functions.where(is_kept, wide / functions.cast(1 - chance, wide.dtype), 0), x.dtype), is_kept
