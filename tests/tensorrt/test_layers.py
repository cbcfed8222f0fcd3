"""Each layer that is built by hand, against its NumPy formula."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import stoker.tensorrt as trt
from stoker.errors import ModelError
from tests.support.networks import random

X = random(2, 4, 5, 6)
ERF = np.vectorize(math.erf, otypes=[np.float32])


def padded_windows(x, size, before=0, after=0, fill=0.0):
    x = np.pad(x, [(0, 0), (0, 0), (before, after), (before, after)], constant_values=fill)
    return sliding_window_view(x, (size, size), axis=(2, 3))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_grouped_convolution(bench, network):
    kernel, bias = random(6, 2, 3, 3), random(6)
    windows = padded_windows(X, 3, 1, 1)[:, :, ::2, ::2].reshape(2, 2, 2, 3, 3, 3, 3)
    expected = np.einsum("ngchwrs,gkcrs->ngkhw", windows, kernel.reshape(2, 3, 2, 3, 3)).reshape(2, 6, 3, 3)
    layer = network.add_convolution_nd(bench.input(X, (-1, 4, 5, 6)), 6, (3, 3), kernel, trt.Weights(bias))
    bench.check(layer, expected + bias[:, None, None], num_groups=2, stride_nd=(2, 2), padding=trt.DimsHW(1, 1))
    assert layer.get_output(0).shape == (-1, 6, 3, 3)


def test_convolution_rounds_up_with_a_kernel_tensor(bench, network):
    kernel = random(3, 4, 2, 2)
    layer = network.add_convolution(bench.input(X), 3, (2, 2), trt.Weights())
    layer.set_input(1, bench.input(kernel))
    expected = np.einsum("nchwrs,kcrs->nkhw", padded_windows(X, 2, 0, 1)[:, :, ::2, ::2], kernel)
    bench.check(layer, expected, stride=(2, 2), padding_mode=trt.PaddingMode.EXPLICIT_ROUND_UP)


def test_deconvolution(bench, network):
    kernel = random(4, 3, 2, 2)
    expected = np.einsum("nchw,ckrs->nkhrws", X, kernel).reshape(2, 3, 10, 12)
    bench.check(network.add_deconvolution_nd(bench.input(X), 3, (2, 2), kernel), expected, stride_nd=(2, 2))


@pytest.mark.parametrize(
    ("mode", "kernel", "expected"),
    [("SAME_UPPER", [1], [1, 0, 2]), ("SAME_UPPER", [1, 2, 3], [1, 2, 5, 4]), ("SAME_LOWER", [1, 2, 3], [2, 5, 4, 6])],
)
def test_deconvolution_with_same_padding(bench, network, mode, kernel, expected):
    layer = network.add_deconvolution_nd(bench.input(np.float32([[[[1, 2]]]])), 1, (1, len(kernel)), np.float32(kernel))
    bench.check(layer, np.float32([[[expected]]]), stride_nd=(1, 2), padding_mode=trt.PaddingMode[mode])


@pytest.mark.parametrize(("kind", "blend"), [("MAX", 0), ("AVERAGE", 1), ("MAX_AVERAGE_BLEND", 0.25)])
def test_pooling(bench, network, kind, blend):
    windows = padded_windows(X, 3, 1, 1, np.nan)
    expected = (1 - blend) * np.nanmax(windows, (4, 5)) + blend * np.nanmean(windows, (4, 5))
    layer = network.add_pooling_nd(bench.input(X), trt.PoolingType[kind], (3, 3))
    bench.check(layer, expected, padding_nd=(1, 1), blend_factor=blend)


def test_fully_connected(bench, network):
    kernel, bias = random(3, 120), random(3)
    expected = (X.reshape(2, -1) @ kernel.T + bias).reshape(2, 3, 1, 1)
    bench.check(network.add_fully_connected(bench.input(X), 3, kernel, bias), expected)


ACTIVATIONS = {
    "RELU": np.maximum(X, 0),
    "SIGMOID": 1 / (1 + np.exp(-X)),
    "TANH": np.tanh(X),
    "LEAKY_RELU": np.where(X > 0, X, 0.3 * X),
    "ELU": np.where(X > 0, X, 0.3 * np.expm1(X)),
    "SELU": 0.7 * np.where(X > 0, X, 0.3 * np.expm1(X)),
    "SOFTSIGN": X / (1 + abs(X)),
    "SOFTPLUS": 0.3 * np.log1p(np.exp(0.7 * X)),
    "CLIP": X.clip(0.3, 0.7),
    "HARD_SIGMOID": (0.3 * X + 0.7).clip(0, 1),
    "SCALED_TANH": 0.3 * np.tanh(0.7 * X),
    "THRESHOLDED_RELU": np.where(X > 0.3, X, 0),
    "GELU_ERF": X / 2 * (1 + ERF(X / math.sqrt(2))),
    "GELU_TANH": X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3))),
}


@pytest.mark.parametrize("kind", trt.ActivationType)
def test_activation(bench, network, kind):
    bench.check(network.add_activation(bench.input(X), kind), ACTIVATIONS[kind.name], alpha=0.3, beta=0.7)


@pytest.mark.parametrize("op", trt.ElementWiseOperation)
def test_elementwise(bench, network, op):
    names = "add multiply maximum minimum subtract divide power floor_divide "
    names += "logical_and logical_or logical_xor equal greater less"
    a, b = (X > 0, X[:1] > 1) if op.name in ("AND", "OR", "XOR") else (abs(X), X[:1])
    bench.check(network.add_elementwise(bench.input(a), bench.input(b), op), getattr(np, names.split()[op])(a, b))


def test_integers_of_two_widths_divide_towards_minus_infinity(bench, network):
    a, b = np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2], np.int32)
    bench.check(network.add_elementwise(bench.input(a), bench.input(b), trt.ElementWiseOperation.FLOOR_DIV), a // b)


@pytest.mark.parametrize("op", trt.UnaryOperation)
def test_unary(bench, network, op):
    name = op.name.lower()
    special = {"recip": np.reciprocal, "neg": np.negative, "erf": ERF, "not": np.logical_not}
    special |= {f"a{each}": getattr(np, f"arc{each}") for each in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    x = X > 0 if name == "not" else abs(X) % 0.9 + (1.05 if name == "acosh" else 0.05)
    bench.check(network.add_unary(bench.input(x), op), (special.get(name) or getattr(np, name))(x))


def test_matrix_multiply(bench, network):
    operation, vectors = trt.MatrixOperation, random(2, 4, 5)
    layer = network.add_matrix_multiply(bench.input(X), operation.TRANSPOSE, bench.input(vectors), operation.VECTOR)
    bench.check(layer, np.einsum("abij,abi->abj", X, vectors))
    bench.check(
        network.add_einsum([bench.input(X), bench.input(X)], "abij,abkj->aik"), np.einsum("abij,abkj->aik", X, X)
    )


def test_shuffle(bench, network):
    expected = X.transpose(0, 2, 3, 1).reshape(2, -1, 4).transpose(1, 0, 2)
    layer = network.add_shuffle(bench.input(X))
    bench.check(layer, expected, first_transpose=(0, 2, 3, 1), reshape_dims=(0, -1, 4), second_transpose=(1, 0, 2))


def test_shape_arithmetic_keeps_known_sizes(bench, network):
    x = bench.input(X, (-1, 4, 5, 6))
    sizes = network.add_gather(network.add_shape(x).get_output(0), bench.constant([3, 2, 1, 0]), 0).get_output(0)
    layer = network.add_shuffle(x)
    layer.set_input(1, sizes)
    bench.check(layer, X.reshape(6, 5, 4, 2))
    assert sizes.is_shape_tensor and not x.is_shape_tensor


def test_default_axes_are_the_channels(bench, network):
    x = bench.input(X)
    bench.check(network.add_concatenation([x, x]), np.concatenate([X, X], 1))
    bench.check(network.add_softmax(x), softmax(X, 1))


@pytest.mark.parametrize(("mode", "shape"), [("UNIFORM", (1,)), ("CHANNEL", (4, 1, 1)), ("ELEMENTWISE", (4, 5, 6))])
def test_scale(bench, network, mode, shape):
    scale = random(*shape)
    layer = network.add_scale(bench.input(X), trt.ScaleMode[mode], scale + 1, scale, np.full(shape, 2, np.float32))
    bench.check(layer, (X * scale + scale + 1) ** 2)


def test_slices(bench, network):
    x = bench.input(X)
    bench.check(network.add_slice(x, (0, 1, 4, 0), (2, 2, 3, 3), (1, 1, -2, 2)), X[:, 1:3, ::-2, ::2])
    bench.check(network.add_slice(x, (1,), (3,), (0,)), X[[1, 1, 1]], axes=(0,))
    layer = network.add_slice(x, (0, 0, 0, 1), (), (1, 1, 1, 1))
    layer.set_input(2, bench.input(np.array([1, 2, 3, 4], np.int32)))
    bench.check(layer, X[:1, :2, :3, 1:5])


@pytest.mark.parametrize(
    ("mode", "padding"), [("WRAP", "wrap"), ("CLAMP", "edge"), ("FILL", "constant"), ("REFLECT", "reflect")]
)
def test_slice_outside_the_tensor(bench, network, mode, padding):
    layer = network.add_slice(bench.input(X[0, 0]), (-6, -1), (13, 9), (1, 1))
    bench.check(layer, np.pad(X[0, 0], [(6, 2), (1, 2)], padding), mode=trt.SampleMode[mode])


@pytest.mark.parametrize(
    ("op", "formula"), [("SUM", np.sum), ("PROD", np.prod), ("MAX", np.max), ("MIN", np.min), ("AVG", np.mean)]
)
def test_reduce(bench, network, op, formula):
    bench.check(network.add_reduce(bench.input(X), trt.ReduceOperation[op], 0b1010, False), formula(X, (1, 3)))


def test_top_k(bench, network):
    layer = network.add_topk(bench.input(X), trt.TopKOperation.MIN, 2, 1 << 3)
    bench.check(layer, np.sort(X)[..., :2], np.argsort(X)[..., :2].astype(np.int32))


def test_resize(bench, network):
    bench.check(network.add_resize(bench.input(X)), X.repeat(2, 2).repeat(3, 3), scales=[1, 1, 2, 3])
    ramp = network.add_resize(bench.input(np.float32([[[[0, 4]]]])))
    expected = np.float32([[[[0, 1, 2, 3, 4]]]])
    bench.check(ramp, expected, shape=(1, 1, 1, 5), resize_mode=trt.ResizeMode.LINEAR, align_corners=True)


def test_gathers_and_scatters(bench, network):
    x, indices = bench.input(X), np.int32([[1, 0, 3], [2, 2, 0]])
    picks, matrix = bench.input(indices), X[:, :, 0, 0]
    bench.check(network.add_gather(x, picks, 2), X[:, :, indices])
    bench.check(
        network.add_gather(x, picks, 2), np.stack([X[i][:, indices[i]] for i in range(2)]), num_elementwise_dims=1
    )
    layer = network.add_gather_v2(bench.input(matrix), picks, trt.GatherMode.ELEMENT)
    bench.check(layer, np.take_along_axis(matrix, indices, 1), axis=1)
    bench.check(network.add_gather_v2(x, bench.constant([[1, 2]]), trt.GatherMode.ND), X[1:, 2])
    layer = network.add_scatter(x, bench.constant([[1]]), bench.input(X[:1]), trt.ScatterMode.ND)
    bench.check(layer, X[[0, 0]])
    layer = network.add_scatter(
        bench.constant([[1, 2]]), bench.constant([[1]]), bench.constant([[9]]), trt.ScatterMode.ELEMENT
    )
    bench.check(layer, np.int32([[1, 9]]), axis=1)


def test_a_gather_gives_zero_outside_its_data_and_broadcasts_a_batch_of_one(bench, network):
    matrix, indices = X[0, 0, :2, :3], np.int32([[1, 3, -1], [-4, 0, 9]])
    data, picks, inside = bench.input(matrix), bench.input(indices), np.float32([[1, 0, 1], [0, 1, 0]])
    bench.check(network.add_gather(data, picks, 1), matrix[:, indices % 3] * inside)
    by_row = np.take_along_axis(matrix, indices % 3, 1) * inside
    bench.check(network.add_gather_v2(data, picks, trt.GatherMode.ELEMENT), by_row, axis=1)
    bench.check(network.add_gather(data, picks, 1), by_row, num_elementwise_dims=1)
    bench.check(network.add_gather(data, bench.constant([[2]]), 1), matrix[:, 2:], num_elementwise_dims=1)
    pairs = bench.input(np.int32([[1, 2], [2, 1]]))
    bench.check(network.add_gather_v2(data, pairs, trt.GatherMode.ND), np.float32([matrix[1, 2], 0]))


def test_resize_obeys_its_last_setting_and_samples_by_the_ratio_of_sizes(bench, network):
    layer = network.add_resize(bench.input(np.float32([0, 1, 2])))
    bench.check(layer, np.float32([0, 0.75, 1.5, 2]), shape=(9,), scales=[1.6], resize_mode=trt.ResizeMode.LINEAR)


def test_shapes_are_int32_before_release_10(bench, network, monkeypatch):
    monkeypatch.setattr(trt, "__version__", "8.6.1")
    bench.check(network.add_shape(bench.input(X)), np.int32(X.shape))


def test_casts(bench, network):
    bench.check(network.add_cast(bench.input(X), trt.int32), X.astype(np.int32))
    bench.check(network.add_cast(bench.input(np.float32([-10, 3.9, 255])), trt.uint8), np.uint8([0, 3, 255]))
    identity = network.add_identity(bench.input(X))
    identity.set_output_type(0, trt.float16)
    bench.check(identity, X.astype(np.float16))


def test_small_layers(bench, network):
    x, slopes = bench.input(X), random(1, 4, 1, 1)
    bench.check(network.add_select(bench.input(X > 0), x, bench.input(-X)), abs(X))
    bench.check(network.add_parametric_relu(x, bench.input(slopes)), np.where(X > 0, X, X * slopes))
    bench.check(network.add_padding_nd(x, (1, 0), (0, -2)), np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 0)])[..., :4])
    bench.check(network.add_non_zero(bench.input(X > 1)), np.int32(np.nonzero(X > 1)))
    wider = network.add_unsqueeze(x, bench.constant([1]))
    bench.check(wider, X[:, None])
    bench.check(network.add_squeeze(wider.get_output(0), bench.constant([1])), X)
    bench.check(network.add_cumulative(x, bench.constant(2), trt.CumulativeOperation.SUM, True, False), X.cumsum(2) - X)
    hot = network.add_one_hot(bench.input(np.int32([2, 0])), bench.constant([0, 1], np.float32), bench.constant(3), -1)
    bench.check(hot, np.eye(3, dtype=np.float32)[[2, 0]])


def test_local_response(bench, network):
    squares = sliding_window_view(np.pad(X**2, [(0, 0), (1, 1), (0, 0), (0, 0)]), 3, axis=1).mean(-1)
    bench.check(network.add_lrn(bench.input(X), 3, 0.5, 0.75, 2.0), X / (2 + 0.5 * squares) ** 0.75)


def test_ragged_softmax(bench, network):
    x, expected = random(1, 2, 4), np.zeros((1, 2, 4), np.float32)
    expected[0, 0, :3] = softmax(x[0, 0, :3], 0)
    bench.check(network.add_ragged_softmax(bench.input(x), bench.input(np.int32([[[3], [0]]]))), expected)


def test_linspace(bench, network):
    bench.check(network.add_fill((3,), trt.FillOperation.LINSPACE), np.float32([1, 3, 5]), alpha=1, beta=2)
    layer = network.add_fill((), trt.FillOperation.LINSPACE)
    for index, values in enumerate([[2, 3], 5, [10, 1]]):
        layer.set_input(index, bench.constant(values))
    bench.check(layer, np.int32([[5, 6, 7], [15, 16, 17]]))


@pytest.mark.parametrize(("op", "mean", "deviation"), [("RANDOM_UNIFORM", 3, 2 / 12**0.5), ("RANDOM_NORMAL", 2, 4)])
def test_random_fill(bench, network, op, mean, deviation):
    layer = network.add_fill((400, 400), trt.FillOperation[op])
    layer.alpha, layer.beta = 2, 4
    network.mark_output(layer.get_output(0))
    (values,) = bench.run()
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.1)


@pytest.mark.parametrize("scale", [np.float32([0.02]), np.float32([0.01, 0.02, 0.03, 0.04])])
def test_quantize_and_dequantize(bench, network, scale):
    scales, wide = bench.constant(scale, np.float32), scale.reshape(-1, 1, 1)
    quantized = network.add_quantize(bench.input(X), scales)
    quantized.axis = 1
    bench.check(
        network.add_dequantize(quantized.get_output(0), scales), np.round(X / wide).clip(-128, 127) * wide, axis=1
    )


@pytest.mark.parametrize("own_boxes", [False, True])
def test_nms(bench, network, own_boxes):
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3]]] * 2)
    scores = np.float32([[[0.5, 0], [0.6, 0], [0.3, 0.7]], [[0.9, 0], [0, 0.8], [0.05, 0]]])
    corners = bench.input(np.stack([boxes, boxes], 2) if own_boxes else boxes)
    layer = network.add_nms(corners, bench.input(scores), bench.constant(5))
    layer.set_input(3, bench.constant(0.5, np.float32))
    layer.set_input(4, bench.constant(0.1, np.float32))
    bench.check(layer, np.int32([[0, 1, 2], [0, 0, 1], [0, 0, 2], [1, 0, 0], [1, 1, 1]]), np.int32(5))
    bench.check(layer, np.int32([[0, 1, 2], [1, 0, 0]]), np.int32(2), topk_box_limit=1)


def test_nms_considers_5000_boxes(bench, network):
    corners = np.arange(2100, dtype=np.float32).reshape(1, -1, 1) + np.float32([0, 0, 0.5, 0.5])
    layer = network.add_nms(bench.input(corners), bench.input(3000 - corners[..., :1]), bench.constant(5000))
    assert layer.topk_box_limit == 5000
    bench.check(layer, np.int32([[0, 0, box] for box in range(2100)]), np.int32(2100))


def test_grid_sample(bench, network):
    grid = np.float32([[[[-1, -1], [1, 1]]]] * 2)
    expected = np.stack([X[:, :, :1, 0], X[:, :, -1:, -1]], -1)
    bench.check(network.add_grid_sample(bench.input(X), bench.input(grid)), expected, align_corners=True)


@pytest.mark.parametrize(
    ("shape", "axes", "groups", "plain"),
    [
        ((1, 1, 1, 6), 0b1000, 1, standardised(X, 3)),
        ((1, 4, 1, 1), 0b1100, 1, standardised(X, (2, 3))),
        ((1, 4, 1, 1), 0b1100, 2, standardised(X.reshape(2, 2, -1), 2).reshape(X.shape)),
        ((1, 2, 1, 1), 0b1100, 2, standardised(X.reshape(2, 2, -1), 2).reshape(X.shape)),
    ],
)
def test_normalization(bench, network, shape, axes, groups, plain):
    gain = random(*shape)
    layer = network.add_normalization(bench.input(X), bench.input(gain), bench.input(gain + 1), axes)
    wide = gain.repeat(4 // shape[1], 1)
    bench.check(layer, plain * wide + wide + 1, num_groups=groups)


def test_reverse_sequence(bench, network):
    expected = X.copy()
    expected[0, :, :3], expected[1] = X[0, :, 2::-1], X[1, :, ::-1]
    bench.check(
        network.add_reverse_sequence(bench.input(X), bench.input(np.int32([3, 5]))),
        expected,
        batch_axis=0,
        sequence_axis=2,
    )
    square = X[0, 0, :3, :3]
    bench.check(network.add_reverse_sequence(bench.input(square), bench.input(np.int32([3, 3, 3]))), square[::-1])


def test_assertion(bench, network):
    network.add_assertion(bench.input(np.array([True, True])), "sizes agree")
    bench.check(network.add_identity(bench.input(X)), X)
    bench.feeds["input0"][1] = False
    assert bench.run() is None
    assert "sizes agree" in bench.logger.text
    network.add_assertion(bench.constant(False, np.bool_), "never")
    with pytest.raises(ModelError, match="never"):
        bench.model()


def test_a_wrong_layer_is_named(bench, network):
    layer = network.add_convolution_nd(bench.input(X), 6, (3, 3), random(5))
    layer.name = "stem"
    with pytest.raises(ValueError):
        len(layer.get_output(0).shape)
    assert "'stem': its kernel has 5 values" in bench.logger.text
    network.mark_output(layer.get_output(0))
    with pytest.raises(ModelError, match="stem"):
        bench.model()


def test_wrong_arguments(bench, network):
    foreign = trt.INetworkDefinition(bench.logger).add_input("x", trt.float32, (1,))
    assert network.add_identity(foreign) is None
    assert "another network" in bench.logger.text
    with pytest.raises(TypeError):
        network.add_unary(bench.input(X), trt.ActivationType.RELU)
    with pytest.raises(AttributeError):
        network.add_shuffle(bench.input(X)).reshape = (1,)
