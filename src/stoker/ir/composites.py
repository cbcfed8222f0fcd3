"""Primitives that are defined in terms of simpler ones. A target may have a faster way; this one always works."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stoker.ir import functions, shaping
from stoker.ir.dtypes import working_dtype
from stoker.ir.graph import Primitive, Value
from stoker.ir.low_precision import convert
from stoker.ir.primitives import Conv, MatMul, Softmax
from stoker.ir.sizes import Size


def define_softmax(softmax: Softmax, x: Value) -> Value:
    wide = functions.cast(x, working_dtype(x.dtype))
    weights = functions.exp(wide - functions.reduce("max", wide, softmax.axes))
    return functions.cast(weights * (1 / functions.reduce("add", weights, softmax.axes)), x.dtype)


def define_matmul(matmul: MatMul, a: Value, b: Value) -> Value:
    a, b = (convert(x, working_dtype(matmul.dtype)) for x in (a, b))
    products = shaping.unsqueeze(a, -2) * shaping.unsqueeze(shaping.swap_last_axes(b), -3)
    return functions.cast(shaping.squeeze(functions.reduce("add", products, [-1]), -1), matmul.dtype)


def define_conv(conv: Conv, x: Value, w: Value) -> Value:
    x, w = (convert(operand, working_dtype(conv.dtype)) for operand in (x, w))
    outputs, inputs, *window = w.shape
    patches = functions.windows(
        x, window, strides=conv.strides, dilations=conv.dilations, before=conv.before, after=conv.after
    )
    space = patches.shape[2 : x.rank]

    def source(image: Size, output: Size, *at: Size) -> list[Size]:
        channel = output // (outputs // conv.groups) * inputs + at[-1]
        return [image, channel, *at[:-1]]

    taps = shaping.view(patches, (x.shape[0], outputs, *space, *window, inputs), source)
    filters = shaping.unsqueeze(shaping.move_axis(w, 1, -1), 0, *range(2, x.rank))
    summed = range(x.rank, taps.rank)
    return functions.cast(shaping.squeeze(functions.reduce("add", taps * filters, summed), *summed), conv.dtype)


_DEFINITIONS: dict[type[Primitive], Callable[..., Value]] = {
    Softmax: define_softmax,
    MatMul: define_matmul,
    Conv: define_conv,
}


def define(primitive: Primitive, inputs: Sequence[Value]) -> Value:
    return _DEFINITIONS[type(primitive)](primitive, *inputs)
