"""Rounding a matrix of weights to a few bits, with a scale for each block of a row."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from stoker.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, Array, DType, dtype_named

SPAN = 1024
"""Inputs further apart than this are taken to be uncorrelated, so that time and memory grow as the weights do."""

_CHUNK = 1 << 18
"""Elements, which stay in the cache."""
_DAMPING = 0.02
_SMALLEST_SCALE, _LARGEST_SCALE = float(np.finfo(FLOAT16).smallest_normal) / 8, float(np.finfo(FLOAT16).max)


@dataclass(frozen=True)
class BlockFormat:
    """A block's scale takes its largest weight to the first of the `peaks`, or with samples to whichever errs least.

    Least squares over the weights alone shrink the outliers, and gave SmolLM2 a higher perplexity.
    """

    dtype: DType
    block: int
    peaks: tuple[float, ...]
    low: int
    high: int


FORMATS = {
    "int8": BlockFormat(INT8, 128, (127.0,), -127, 127),
    "int4": BlockFormat(dtype_named("int4"), 32, (-8.0, -7.5, -8.5), -8, 7),
}


def _codes(weights: Array, scales: Array, form: BlockFormat) -> Array:
    codes = weights / np.where(scales == 0, 1, scales)
    return np.clip(np.rint(codes, out=codes), form.low, form.high, out=codes)


def _scales(blocks: Array, form: BlockFormat, importance: Array | None = None) -> Array:
    """One for each run along the last axis. FP16 holds them, unless they are near an end of its range."""
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    best = peak / FLOAT32.type(form.peaks[0])
    if importance is not None and len(form.peaks) > 1:
        unit, gain = blocks / np.where(peak == 0, 1, peak), np.zeros_like(peak)
        for target in form.peaks:
            codes = np.clip(np.rint(unit * FLOAT32.type(target)), form.low, form.high)
            weighted = codes * importance
            along, squares = (np.einsum("...k,...k", weighted, x)[..., None] for x in (unit, codes))
            fitted = along / np.where(squares == 0, 1, squares)  # The least squares for these codes.
            best, gain = np.where(fitted * along > gain, fitted * peak, best), np.maximum(gain, fitted * along)
    is_held = (np.abs(best) >= _SMALLEST_SCALE) & (np.abs(best) <= _LARGEST_SCALE)
    return np.where(is_held, np.where(is_held, best, 0).astype(FLOAT16).astype(FLOAT32), best)


def _nearest(weights: Array, form: BlockFormat) -> tuple[Array, Array]:
    rows, depth = weights.shape
    blocks = np.pad(np.ascontiguousarray(weights, FLOAT32), ((0, 0), (0, -depth % form.block))).reshape(
        rows, -1, form.block
    )
    scales = _scales(blocks, form)
    return _codes(blocks, scales, form).astype(INT8).reshape(rows, -1)[:, :depth], scales[..., 0]


def _compensated(weights: Array, moments: Array, form: BlockFormat) -> tuple[Array, Array]:
    """GPTQ (Frantar et al., 2022): the weights still to be rounded make up for each error, as the inputs correlate."""
    mean = float(np.trace(moments)) / len(moments)
    if not 0 < mean < np.inf:
        return _nearest(weights, form)
    damped = moments.astype(FLOAT64) / mean + _DAMPING * np.eye(len(moments))
    upper = np.linalg.cholesky(np.linalg.inv(damped)).T
    spread, importance = (upper / np.diag(upper)[:, None]).astype(FLOAT32), (np.diag(upper) ** -2).astype(FLOAT32)
    rest = np.array(weights.T, FLOAT32, order="C")
    codes, scales = np.empty(rest.shape, INT8), []
    for start in range(0, len(rest), form.block):
        span = slice(start, start + form.block)
        block, errors = rest[span], np.zeros_like(rest[span])
        scales.append(scale := _scales(np.ascontiguousarray(block.T), form, importance[span])[:, 0])
        for at, row in enumerate(block):
            wanted = row - spread[span, start + at] @ errors
            codes[start + at] = code = _codes(wanted, scale, form)
            errors[at] = wanted - code * scale
        rest[span.stop :] -= spread[span, span.stop :].T @ errors
    return codes.T, np.stack(scales, 1)


def round_in_blocks(weights: Array, form: BlockFormat, moments: Sequence[Array] = ()) -> tuple[Array, Array]:
    """The codes and float32 scales of finite `weights[N, K]`. `moments` are `x.T @ x` for each `SPAN` of the inputs."""
    if moments:
        parts = [_compensated(weights[:, at * SPAN : (at + 1) * SPAN], x, form) for at, x in enumerate(moments)]
    else:
        step = max(_CHUNK // weights.shape[1], 16)
        with ThreadPoolExecutor() as pool:
            parts = list(pool.map(lambda at: _nearest(weights[at : at + step], form), range(0, len(weights), step)))
    codes, scales = (
        np.ascontiguousarray(np.concatenate(each, int(bool(moments)))) for each in zip(*parts, strict=True)
    )
    return codes if form.dtype == INT8 else (codes & form.high - form.low).view(form.dtype), scales
