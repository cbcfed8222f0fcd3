"""Fourier transforms, as matrix products, and the mel filter bank."""

from __future__ import annotations

import math

from stoker.errors import ModelError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT64, working_dtype
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.axes import extents, integer, per_axis, pick, resolved
from stoker.onnx.ops.numerics import expm1, log1p
from stoker.onnx.registry import onnx_op
from stoker.onnx.tensors import dtype_of

_LONGEST_IN_DOUBLES = 64
"""Shorter transforms cost little in double precision, in which terms that should cancel do."""
_LONGEST_DIRECT = 512
"""Longer transforms are split into two rounds of shorter ones, since their matrix would not stay in the cache."""
_TRACE = 2.0**-60
"""A share of a number that is lost beside it, even in double precision."""


def _turns(rows: Size, columns: Size, period: Size, direction: int, like: Value) -> tuple[Value, Value]:
    """The cosine and sine of `direction * 2 * pi * row * column / period`."""
    steps = functions.cast(shaping.indexed((rows, columns), lambda row, column: row * column % period), FLOAT64)
    angle = steps * (direction * 2 * math.pi) / period
    return functions.cast(functions.cos(angle), like.dtype), functions.cast(functions.sin(angle), like.dtype)


def _complex(real: Value, imaginary: Value) -> Value:
    return shaping.concat([shaping.unsqueeze(part, -1) for part in (real, imaginary)], -1)


def _factor(length: Size) -> int:
    """The greatest divisor that is not above the square root, or 1 where splitting does not pay."""
    if not isinstance(length, int) or length <= _LONGEST_DIRECT:
        return 1
    return next(divisor for divisor in range(math.isqrt(length), 0, -1) if length % divisor == 0)


def _fourier(x: Value, bins: Size, direction: int) -> Value:
    """The first `bins` sums of `x[*batch, length, 1 or 2]`, which is real or complex."""
    *batch, length, parts = x.shape
    if (first := _factor(length)) == 1:
        cosine, sine = _turns(length, bins, length, direction, x)
        rows = [shaping.unsqueeze(row, 1) for row in (_complex(cosine, sine), _complex(-sine, cosine))]
        matrix = shaping.reshape(shaping.narrow(shaping.concat(rows, 1), 1, 0, parts), (length * parts, bins * 2))
        signals = shaping.reshape(x, (sizes.product(batch), length * parts))
        return shaping.reshape(functions.matmul(signals, matrix), (*batch, bins, 2))
    # One step of Cooley and Tukey's method.
    second = length // first
    inner = _fourier(shaping.move_axis(shaping.reshape(x, (*batch, first, second, parts)), -3, -2), first, direction)
    real, imaginary = (shaping.squeeze(shaping.narrow(inner, -1, part, 1), -1) for part in (0, 1))
    cosine, sine = _turns(second, first, length, direction, x)
    turned = _complex(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
    outer = _fourier(shaping.move_axis(turned, -3, -2), second, direction)
    return shaping.narrow(shaping.reshape(shaping.move_axis(outer, -3, -2), (*batch, length, 2)), -2, 0, bins)


def _transform(x: Value, length: Size, *, inverse: bool, onesided: bool) -> Value:
    """The transform of `x[*batch, samples, 1 or 2]`, whose samples are cut or padded to `length`."""
    shaping.require(sizes.less(0, length), "a transform cannot have the length {}", length)
    shaping.require(sizes.in_range(x.shape[-1] - 1, 2), "its last axis has length {}, and not 1 or 2", x.shape[-1])
    is_long = isinstance(length, int) and length > _LONGEST_IN_DOUBLES
    wide = functions.cast(x, working_dtype(x.dtype) if is_long else FLOAT64)
    wide = shaping.pad(wide, [0] * x.rank, [*[0] * (x.rank - 2), length - x.shape[-2], 0])
    if not inverse:
        y = _fourier(wide, length // 2 + 1 if onesided else length, -1)
        return functions.cast(_with_settled_phase(y, length) if x.shape[-1] == 1 else y, x.dtype)
    if onesided:
        # Each bin between the first and the middle one also stands for its mirror image.
        copies = shaping.indexed((length, 1), lambda at, _: sizes.less_equal(2 * at, length) + _is_mirrored(at, length))
        wide = wide * functions.cast(copies, wide.dtype)
    y = _fourier(wide, length, 1) / length
    return functions.cast(shaping.narrow(y, -1, 0, 1) if onesided else y, x.dtype)


def _with_settled_phase(spectrum: Value, length: Size) -> Value:
    """The first and the middle bin of a real signal are real, so a negative one lies on the cut between π and -π.

    NumPy and PyTorch give it π. The atan2 that exporters write gives π only if the imaginary part is above 0, and a
    vocoder such as Kokoro's hears the difference. So that part is a trace of the right sign, and not rounding noise.
    """
    is_noise = shaping.indexed(
        spectrum.shape[-2:], lambda at, part: sizes.equal(2 * at % length, 0) * sizes.equal(part, 1), BOOL
    )
    return functions.where(is_noise, shaping.narrow(spectrum, -1, 0, 1) * -_TRACE, spectrum)


def _is_mirrored(at: Size, length: Size) -> Size:
    return sizes.less(0, at) * sizes.less(2 * at, length)


@onnx_op("DFT")
def dft(x: Value, length: Value | None = None, axis: Value | int = -2, *, inverse: bool, onesided: bool) -> Value:
    (chosen,) = resolved([integer(axis)], x.rank)
    shaping.require(sizes.less(chosen, x.rank - 1), "it cannot transform along the last axis, which holds the parts")
    *shape, parts = x.shape
    before = pick([sizes.product(shape[:at]) for at in range(len(shape))], chosen)
    after = pick([sizes.product(shape[at + 1 :]) for at in range(len(shape))], chosen)
    samples = pick(shape, chosen)
    usual = 2 * (samples - 1) if inverse and onesided else samples
    (size,) = extents([usual if length is None else integer(length)])
    signals = shaping.move_axis(shaping.reshape(x, (before, samples, after, parts)), 1, 2)
    y = shaping.move_axis(_transform(signals, size, inverse=inverse, onesided=onesided), 2, 1)
    return shaping.reshape(y, (*per_axis([chosen], [y.shape[1]], shape), y.shape[3]))


@onnx_op("STFT")
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: bool
) -> Value:
    signal = shaping.unsqueeze(signal, 2) if signal.rank == 2 else signal
    if signal.rank != 3:
        raise ModelError(f"its signal has the shape {list(signal.shape)}, and not [batch, samples, 1 or 2]")
    batch, samples, parts = signal.shape
    (size,) = extents([integer(length)]) if window is None and length is not None else (samples,)
    size, hop = size if window is None else window.count, integer(step)
    shaping.require(sizes.less(0, hop), "its frame step is {}, and must be positive", hop)
    count = sizes.maximum((samples - size) // sizes.maximum(hop, 1) + 1, 0)
    frames = shaping.view(signal, (batch, count, size, parts), lambda b, frame, at, part: [b, frame * hop + at, part])
    frames = frames if window is None else frames * shaping.reshape(window, (size, 1))
    return _transform(frames, size, inverse=False, onesided=onesided)


@onnx_op("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int
) -> Value:
    count, size = extents([integer(bands), integer(length)])
    low, high = (log1p(functions.cast(hertz, FLOAT64) / 700) for hertz in (lowest, highest))

    def edge(offset: int) -> Value:
        step = functions.cast(shaping.indexed((count,), lambda band: band + offset), FLOAT64)
        hertz = 700 * expm1(step * ((high - low) / (count + 2)) + low)
        return functions.floor(hertz * (size + 1) / functions.cast(rate, FLOAT64))

    start, peak, end = map(edge, range(3))
    at = functions.cast(shaping.iota((size // 2 + 1, 1), 0), FLOAT64)
    slopes = functions.where(at < peak, (at - start) / (peak - start), (end - at) / (end - peak))
    weights = functions.where(functions.equal(at, peak), 1, functions.maximum(slopes, 0))
    return functions.cast(weights, dtype_of(output_datatype))
