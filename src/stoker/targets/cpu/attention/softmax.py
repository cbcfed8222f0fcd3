"""The softmax of one row of an attention's scores."""

from __future__ import annotations

import math

from stoker.ir.dtypes import FLOAT32, DType
from stoker.ir.primitives import Attention
from stoker.native import F32, Value
from stoker.targets.cpu.elements import memory_type, sums_to_memory
from stoker.targets.cpu.gemm.macrokernel import Span
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.math import exp_nonpositive, rough_exp_nonpositive

SPARE = 32


def softmax(
    writer: KernelWriter, attention: Attention, scores: Value, weights: Value, dtype: DType, span: Span, keys: Value
) -> tuple[Value, Value]:
    """Writes the weights of a span of the keys. Gives the largest score, and the factor that makes them sum to one.

    Both rows have room for `SPARE` more.
    """
    # Several registers at once hide the latency of the maximum and of the polynomial.
    f, lanes, element = writer.f, 2 * writer.machine.lanes, memory_type(dtype)
    vector = F32.vector(lanes)
    f.store(f.constant(-math.inf, vector), scores.at(span[1], F32))
    greatest, total = f.variable(-math.inf, vector), f.variable(0, vector)
    with f.loop(*span, lanes) as at:
        greatest.value = f.maximum(f.load(vector, scores.at(at, F32)), greatest.value)
    peak = f.reduce("maximum", greatest.value)
    shift = f.select(peak == -math.inf, 0, peak)
    with f.loop(*span, lanes) as at:
        shifted = f.load(vector, scores.at(at, F32)) - shift
        weight = (exp_nonpositive if dtype == FLOAT32 else rough_exp_nonpositive)(f, shifted)
        f.store(sums_to_memory(f, writer.machine, weight, dtype), weights.at(at, element))
        total.value += weight
    whole = f.reduce("add", total.value)
    if attention.zero_nan_rows:
        with f.when(~(whole == whole)), f.loop(*span, lanes) as at:
            f.store(f.constant(0, element.vector(lanes)), weights.at(at, element))
        return peak, f.select(whole > 0, 1 / whole, 0)
    is_zero = whole == 0 if attention.zero_masked_rows else keys == 0
    return peak, f.select(is_zero, 0, 1 / whole)
