"""A few layers of each family of benchmarks/zoo, as PyTorch's exporter spells them, small and without PyTorch."""

import numpy as np

from tests.cases.net import INT64

FAMILIES = {}
WIDTH, TOKENS = 64, 32


def family(function):
    FAMILIES[function.__name__] = function
    return function


def conv(g, x, before, after, *window, group=1, dilation=1, stride=1):
    weights = g.normal(after, before // group, *window, std=0.1)
    options = {"pads": [dilation * (n // 2) for n in window] * 2, "dilations": [dilation] * len(window)}
    return g.op("Conv", x, weights, g.normal(after), group=group, strides=[stride] * len(window), **options)


def normalized(g, x, shape, groups):
    scale, shift = g.normal(2, groups)
    grouped = g.op("InstanceNormalization", g.op("Reshape", x, [0, groups, -1]), scale, shift)
    return g.op("Reshape", grouped, shape)


def doubled(g, x):
    return g.op("Resize", x, "", [1.0, 1.0, 2.0, 2.0])


def heads(g, x, count, size, width=WIDTH):
    return g.transpose(g.op("Reshape", g.dense(x, width, count * size), [0, 0, count, size]), 0, 2, 1, 3)


def attend(g, q, k, v, change=lambda scores: scores):
    scores = change(g.op("Mul", g.op("MatMul", q, g.transpose(k, 0, 1, 3, 2)), 0.125))
    return g.op("Reshape", g.transpose(g.op("MatMul", g.op("Softmax", scores), v), 0, 2, 1, 3), [0, 0, -1])


@family
def resnet(g):
    """With ResNeXt's groups and DeepLab's dilation."""
    x = g.op("Relu", conv(g, g.input("x", [2, 3, 32, 32]), 3, 32, 7, 7, stride=2))
    x = g.op("Relu", conv(g, conv(g, x, 32, 32, 3, 3, group=8), 32, 32, 3, 3, dilation=4))
    return g.dense(g.op("Flatten", g.op("GlobalAveragePool", conv(g, x, 32, 64, 1, 1, stride=2))), 64, 10)


@family
def depthwise(g):
    """ConvNeXt's large window, and a Conformer's long one."""
    x = conv(g, g.input("x", [1, 32, 16, 16]), 32, 32, 7, 7, group=32)
    return conv(g, g.op("Reshape", g.op("Relu", x), [1, 32, -1]), 32, 32, 31, group=32)


@family
def unet3d(g):
    skip = g.op("Relu", normalized(g, conv(g, g.input("x", [1, 1, 8, 8, 8]), 1, 16, 3, 3, 3), [1, 16, 8, 8, 8], 16))
    x = g.op("ConvTranspose", conv(g, skip, 16, 32, 3, 3, 3, stride=2), g.normal(32, 16, 2, 2, 2), strides=[2] * 3)
    return conv(g, g.concat(1, x, skip), 32, 3, 1, 1, 1)


@family
def esrgan(g):
    x = g.input("x", [1, 32, 16, 16])
    x = conv(g, g.concat(1, x, g.op("LeakyRelu", conv(g, x, 32, 16, 3, 3))), 48, 64, 3, 3)
    return conv(g, doubled(g, g.op("DepthToSpace", x, blocksize=2, mode="CRD")), 16, 3, 3, 3)


@family
def diffusion(g):
    """Stable Diffusion's cross-attention and GEGLU, and its decoder's one wide head."""
    x = normalized(g, g.input("x", [1, WIDTH, 8, 8]), [1, WIDTH, 8, 8], 32)
    x, text = g.transpose(g.op("Reshape", x, [1, WIDTH, -1]), 0, 2, 1), g.input("text", [1, 77, WIDTH])
    x = attend(g, *(heads(g, each, 2, 40) for each in (x, text, text)))
    value, gate = g.multi(2, "Split", g.dense(x, 80, 2 * WIDTH), axis=2, num_outputs=2)
    x = g.op("Mul", value, g.op("Gelu", gate))
    return attend(g, *(heads(g, x, 1, 512) for _ in range(3)))


@family
def recurrent(g):
    x = g.input("x", [8, 2, 16])
    x = g.op("LSTM", x, g.normal(2, 128, 16), g.normal(2, 128, 32), hidden_size=32, direction="bidirectional")
    x = g.op("Reshape", g.transpose(x, 0, 2, 1, 3), [0, 0, -1])
    return g.op("GRU", x, g.normal(1, 96, 64), g.normal(1, 96, 32), hidden_size=32, linear_before_reset=1)


@family
def pointnet(g):
    local = g.op("Relu", conv(g, g.input("x", [2, 3, 256]), 3, 32, 1))
    whole = g.op("Expand", g.with_axes("ReduceMax", conv(g, local, 32, 64, 1), [2]), [2, 64, 256])
    return conv(g, g.concat(1, local, whole), 96, 13, 1)


@family
def whisper(g):
    x = g.transpose(g.op("Gelu", conv(g, g.input("x", [1, 80, 60]), 80, WIDTH, 3, stride=2)), 0, 2, 1)
    return attend(g, *(heads(g, x, 2, 32) for _ in range(3)))


@family
def deberta(g):
    """BERT's embedding and mask, and a term of relative position."""
    ids = g.input("ids", [2, TOKENS], INT64)
    x = g.op("LayerNormalization", g.op("Gather", g.normal(50, WIDTH), ids), g.normal(WIDTH))
    q, k, v = (heads(g, x, 2, 32) for _ in range(3))
    distances = np.clip(np.subtract.outer(range(TOKENS), range(TOKENS)) + 8, 0, 15)
    by_distance = g.op("MatMul", q, g.normal(1, 2, 32, 16))
    term = g.op("GatherElements", by_distance, g.op("Expand", distances, [2, 2, TOKENS, TOKENS]), axis=3)
    mask = g.with_axes("Unsqueeze", g.op("Greater", ids, 0), [1, 2])
    return attend(g, q, k, v, lambda scores: g.op("Where", mask, g.op("Add", scores, term), -3e38))


def decoder(g, tokens):
    x = g.input("x", [1, tokens, WIDTH])
    k, v = (g.concat(2, g.input(name, [1, 1, 15, 32]), heads(g, x, 1, 32)) for name in ("keys", "values"))
    k, v = (g.op("Expand", each, [1, 2, 1, 1]) for each in (k, v))
    causal = np.tri(tokens, 15 + tokens, 15, bool)
    x = attend(g, heads(g, x, 2, 32), k, v, lambda scores: g.op("Where", causal, scores, -np.inf))
    gate, up = (g.op("MatMul", x, g.normal(WIDTH, 128)) for _ in range(2))
    return g.op("MatMul", g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up), g.normal(128, WIDTH))


@family
def prefill(g):
    return decoder(g, TOKENS)


@family
def step(g):
    return decoder(g, 1)
