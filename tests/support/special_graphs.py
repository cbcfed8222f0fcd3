"""Seeded random graphs whose constants cancel, on inputs with zeros, tiny beside large, infinities and NaN.

    python -m tests.support.special_graphs FIRST_SEED COUNT [DEVICE]

Each element must be onnxruntime's, or float64's within the error that rounding to float32 allows there. An element
whose value hangs on that error, such as the logarithm of a sum that cancels, cannot be judged, and is counted apart.
"""

import math
import random
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from tests.support.error_bounds import Bounded, chosen, distance, greatest, pointwise, summed
from tests.support.onnx_models import build, reference
from tests.support.random_graphs import make_model

TOGETHER = 10
ORDINARY = (0, 1, -1, 2, 0.5, 0.1, -0.3, 3, 41, 255)
EXTREME = (-0.0, 1e-8, -1e-8, 1e-20, 1e-30, 1000, 1e8, -1e9, 1e20, 1e30, 3e38, -3.4e38)
NOT_FINITE = (math.inf, -math.inf, math.nan)
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Max": np.maximum, "Min": np.minimum}
EXACT = {"Neg": np.negative, "Abs": abs, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Floor": np.floor}
EXACT |= {"Round": np.rint}
SMOOTH = {
    "Log": np.log,
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


class Growing:
    """Tensors have four axes. Each image of the batch holds values of another kind, and no node mixes them."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.input = [], {}, f"seed{seed}"
        shape = (self.choose(1, 2, 3, 8), self.choose(1, 3, 4), self.choose(2, 5, 9))
        images = [self.values(shape, *kinds) for kinds in ((), (ORDINARY,), (ORDINARY, EXTREME), (NOT_FINITE,))]
        self.tensors = {self.input: Bounded.of([*images, np.full(shape, self.choose(*ORDINARY))])}

    def choose(self, *options):
        return self.random.choice(options)

    def values(self, shape, *kinds):
        array = self.numbers.standard_normal(shape)
        for kind in kinds:
            share = {ORDINARY: 0.9, EXTREME: 0.2, NOT_FINITE: 0.06}[kind]
            array = np.where(self.numbers.random(shape) < share, self.numbers.choice(kind, shape), array)
        return np.float32(array)

    def weights(self, *shape):
        return self.values(shape, *self.choose((), (ORDINARY,), (ORDINARY,), (ORDINARY, EXTREME)))

    def pick(self):
        name = self.choose(*list(self.tensors)[-self.choose(1, 1, 1, 1, 2, 99) :])
        return name, self.tensors[name]

    def constant(self, x):
        """One that is special, that cancels an element of x, or that undoes an earlier constant."""
        earlier = [array.flat[0] for array in self.constants.values() if array.dtype == np.float32] or [1]
        last = np.float32(earlier[-1])
        if self.random.random() < 0.2:
            return self.weights(x.value.shape[1], 1, 1)
        element = self.choose(*x.value[self.choose(1, 4)].flat)
        special = self.choose(*ORDINARY * 2, *EXTREME, *NOT_FINITE)
        return np.float32(self.choose(special, special, special, 1e-8, element, -element, last, -last, 1 / last))

    def add(self, operator, result, *operands, **attributes):
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"{self.input}_c{len(self.constants)}")
            if not isinstance(operand, str):
                self.constants[names[-1]] = np.asarray(operand)
        name = f"{self.input}_t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        if result is not None:
            self.tensors[name] = result
        return name

    def partner(self, x):
        """The operand of a node, and its values: a constant, or a tensor that broadcasts with x."""
        name, other = self.pick()
        fits = all(a == b or 1 in (a, b) for a, b in zip(x.value.shape, other.value.shape, strict=True))
        if fits and self.random.random() < 0.3:
            return name, other
        constant = self.constant(x)
        return constant, Bounded.of(constant)


def arithmetic(g):
    operator, first = g.choose(*BINARY, "Add", "Sub", "Mul", "Mul"), g.pick()
    names, values = zip(*[first, g.partner(first[1])][:: g.choose(1, 1, 1, -1)], strict=True)
    g.add(operator, pointwise(BINARY[operator], *values), *names)


def function(g):
    operator, (name, x) = g.choose(*EXACT, *SMOOTH, "Relu", "Relu", "Pow", "Gelu"), g.pick()
    if operator == "Pow":
        exponent = np.float32(g.choose(2, 3, 4, 0.5, -0.5, -1, -2, 1.5))
        # With a scalar exponent, NumPy would take a square root.
        power = pointwise(np.power, x, np.full(x.value.shape, exponent), ulps=4)
        g.add(operator, power, name, exponent)
    elif operator == "Gelu":
        error = pointwise(SMOOTH["Erf"], pointwise(np.multiply, x, math.sqrt(0.5)), ulps=8)
        g.add(operator, pointwise(lambda x, error: x * 0.5 * (error + 1), x, error), name)
    elif operator == "Relu":
        g.add(operator, pointwise(np.maximum, x, 0), name)
    else:
        floor = 1e-37 * (operator in ("Exp", "Sigmoid", "Softplus"))
        g.add(operator, pointwise((EXACT | SMOOTH)[operator], x, ulps=8 * (operator in SMOOTH), floor=floor), name)


def choice(g):
    name, x = g.pick()
    (limit, bound), fill = g.partner(x), g.constant(x)
    condition = pointwise(lambda a, b: (a < b) * 1.0, x, bound)
    g.add("Where", chosen(condition, Bounded.of(fill), x), g.add("Less", None, name, limit), fill, name)


def _mean(x, axis):
    return pointwise(np.divide, summed(lambda x, _: x.sum(axis, keepdims=True), x), x.value.shape[axis])


def reduction(g):
    operator, (name, x), axis = g.choose("Mean", "Max", "Softmax", "Norm"), g.pick(), g.choose(1, 3)
    peak = greatest(lambda x: x.max(axis, keepdims=True), x)
    if operator == "Softmax":
        powers = pointwise(np.exp, pointwise(np.subtract, x, peak), ulps=8, floor=1e-37)
        total = summed(lambda x, _: x.sum(axis, keepdims=True), powers)
        g.add(operator, pointwise(np.divide, powers, total), name, axis=axis)
    elif operator == "Norm" and x.value.shape[3] > 1:
        centred = pointwise(np.subtract, x, _mean(x, 3))
        deviation = pointwise(lambda v: np.sqrt(v + 1e-5), _mean(pointwise(np.square, centred), 3))
        g.add("LayerNormalization", pointwise(np.divide, centred, deviation), name, np.ones(x.value.shape[3], "f"))
    else:
        g.add(*(("ReduceMax", peak) if operator == "Max" else ("ReduceMean", _mean(x, axis))), name, [axis])


def batch_norm(g):
    name, x = g.pick()
    scale, bias, mean, variance = (g.weights(x.value.shape[1], 1, 1) for _ in range(4))
    variance = abs(variance)
    factor = pointwise(lambda scale, variance: scale / np.sqrt(variance + 1e-5), scale, variance, ulps=2)
    result = pointwise(np.add, pointwise(np.multiply, pointwise(np.subtract, x, mean), factor), bias)
    g.add("BatchNormalization", result, name, *(part.ravel() for part in (scale, bias, mean, variance)))


def matmul(g):
    name, x = g.pick()
    w = g.weights(x.value.shape[3], g.choose(1, 2, 5, 9))
    g.add("MatMul", summed(lambda x, w: (x[..., None] * w).sum(-2), x, w), name, w)


def convolution(g):
    (name, x), side, stride = g.pick(), g.choose(1, 1, 3), g.choose(1, 1, 2)
    channels, pad = x.value.shape[1], side // 2
    groups = g.choose(1, 1, channels)
    w = g.weights(channels if groups > 1 else g.choose(1, 3, channels, 8), channels // groups, side, side)

    def convolve(x, w):
        padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        windows = sliding_window_view(padded, (side, side), (2, 3))[:, :, ::stride, ::stride]
        return ((windows[:, :, None] if groups > 1 else windows[:, None]) * w[:, :, None, None]).sum((2, 5, 6))

    bias = g.weights(len(w), 1, 1)
    result = pointwise(np.add, summed(convolve, x, w), bias)
    g.add("Conv", result, name, w, bias.ravel(), pads=[pad] * 4, strides=[stride] * 2, group=groups)


def transposed_convolution(g):
    (name, x), taps, stride, gap = g.pick(), g.choose(1, 2, 3, 4), g.choose(1, 2, 2, 3), g.choose(1, 1, 2)
    w, reach = g.weights(x.value.shape[1], g.choose(1, 3), 1, taps), (x.value.shape[3] - 1) * stride + 1

    def scatter(x, w):
        y = np.zeros((len(x), w.shape[1], x.shape[2], reach + (taps - 1) * gap))
        for tap in range(taps):
            y[..., tap * gap : tap * gap + reach : stride] += (x[:, :, None] * w[..., tap, None]).sum(1)
        return y

    g.add("ConvTranspose", summed(scatter, x, w), name, w, strides=[1, stride], dilations=[1, gap])


def movement(g):
    name, x = g.pick()
    if g.choose(True, False):
        g.add("Transpose", x.moved(lambda x: x.transpose(0, 3, 2, 1)), name, perm=[0, 3, 2, 1])
    else:
        g.add("Pad", x.moved(lambda x: np.pad(x, [(0, 0), (0, 0), (0, 0), (1, 0)])), name, [0, 0, 0, 1, 0, 0, 0, 0])


MAKERS = [*[arithmetic] * 12, *[function] * 4, *(convolution, matmul) * 2, batch_norm, reduction, choice, movement]
MAKERS += [transposed_convolution]


def special_case(seeds):
    """One model that holds a graph for each seed, which builds sooner; its inputs; and the bounds on its outputs."""
    nodes, inputs, constants, feed, bounds = [], [], [], {}, {}
    for g in map(Growing, seeds):
        for _ in range(g.random.randint(3, 9)):
            g.choose(*MAKERS)(g)
        used = {name for node in g.nodes for name in node.input}
        bounds |= {name: x for name, x in g.tensors.items() if name not in used}
        x = feed[g.input] = np.float32(g.tensors[g.input].value)
        inputs.append(helper.make_tensor_value_info(g.input, TensorProto.FLOAT, [g.choose("N", len(x)), *x.shape[1:]]))
        constants += [numpy_helper.from_array(array, name) for name, array in g.constants.items()]
        nodes += g.nodes
    return make_model(nodes, inputs, [ValueInfoProto(name=name) for name in bounds], constants), feed, bounds


@np.errstate(all="ignore")
def judge(seeds, device="cpu"):
    """A description of each wrong output, and for each element whether it could be judged."""
    model, feed, bounds = special_case(seeds)
    actual, peer = build(model, device=device).run(feed), reference(model)(feed)
    faults, judged = {}, []
    for name, bound in bounds.items():
        got = actual[name]
        assert got.shape == bound.value.shape, name
        rounding = 1e-6 * np.nan_to_num(abs(got), posinf=0)
        is_same = (distance(got, peer[name]) <= rounding) | (distance(got, np.float32(bound.wide)) <= rounding)
        is_wrong = ~(is_same | (distance(got, bound.value) <= bound.slack))
        if is_wrong.any():
            found = {"got": got, "onnxruntime": peer[name], "float64": bound.wide, "slack": bound.slack}
            faults[name] = {key: array[is_wrong][:3].tolist() for key, array in found.items()}
        judged.append((is_same | np.isfinite(bound.slack)).ravel())
    return faults, np.concatenate(judged)


def main(first, count, device="cpu"):
    seeds, failed, judged = range(first, first + count), set(), []
    for start in range(0, count, TOGETHER):
        faults, elements = judge(seeds[start : start + TOGETHER], device)
        for name, fault in faults.items():
            print(name, fault, flush=True)
            failed.add(name.split("_")[0])
        judged.append(elements)
    share = np.concatenate(judged).mean()
    print(f"{count - len(failed)} of {count} graphs agree with onnxruntime or float64; {share:.2%} of elements judged")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
