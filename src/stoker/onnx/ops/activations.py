"""Activation functions."""

from __future__ import annotations

import math

from stoker.errors import ModelError
from stoker.ir import functions, shaping
from stoker.ir.graph import Value
from stoker.onnx.ops.numerics import log1p, widened
from stoker.onnx.registry import onnx_op


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return functions.maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return functions.where(x < 0, x * alpha, x)


@onnx_op("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return functions.where(x < 0, x * slope, x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return functions.where(x > alpha, x, 0)


@onnx_op("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    for limit, bound in ((min, functions.maximum), (max, functions.minimum)):
        if limit is not None:
            x = bound(x, shaping.reshape(limit, ()) if isinstance(limit, Value) else limit)
    return x


@onnx_op("Elu")
@widened
def elu(x: Value, *, alpha: float) -> Value:
    return functions.where(x < 0, (functions.exp(x) - 1) * alpha, x)


@onnx_op("Selu")
@widened
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return elu(x, alpha=alpha) * gamma


@onnx_op("Celu")
@widened
def celu(x: Value, *, alpha: float) -> Value:
    return functions.where(x < 0, (functions.exp(x / alpha) - 1) * alpha, x)


@onnx_op("HardSigmoid")
@widened
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return functions.clip(x * alpha + beta, 0, 1)


@onnx_op("HardSwish")
@widened
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@onnx_op("Swish")
@widened
def swish(x: Value, *, alpha: float) -> Value:
    return x * functions.sigmoid(x if alpha == 1 else x * alpha)


@onnx_op("Softplus")
@widened
def softplus(x: Value) -> Value:
    return functions.maximum(x, 0) + log1p(functions.exp(-functions.absolute(x)))


@onnx_op("Softsign")
@widened
def softsign(x: Value) -> Value:
    return x / (1 + functions.absolute(x))


@onnx_op("Mish")
@widened
def mish(x: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2), and has reached 1 by x = 20.
    growth = functions.exp(functions.minimum(x, 20))
    numerator = growth * (growth + 2)
    return x * (numerator / (numerator + 2))


@onnx_op("Gelu")
@widened
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return x * 0.5 * (functions.erf(x * math.sqrt(0.5)) + 1)
    if approximate != "tanh":
        raise ModelError(f"its approximation '{approximate}' is neither 'none' nor 'tanh'")
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which is cheaper and does not cancel.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * functions.sigmoid(x * (x * x * (0.044715 * slope) + slope))


@onnx_op("Shrink")
@widened
def shrink(x: Value, *, bias: float, lambd: float) -> Value:
    return functions.where(x < -lambd, x + bias, functions.where(x > lambd, x - bias, 0))
