"""Inputs and outputs in INT8 and with their channels last, and conversions to INT8 inside a network."""

import numpy as np
import pytest

import stoker.tensorrt as trt
from tests.support.networks import Buffer, random

RAMP = np.arange(-400, 400, 10, dtype=np.float32)


def in_steps(x, peak):
    return np.round(np.float64(x) * 127 / peak).clip(-128, 127)


@pytest.mark.parametrize("spelling", ["cast", "identity", "dtype"])
def test_an_int8_output_is_scaled_by_its_range_and_saturates(bench, network, spelling):
    bench.config.set_flag(trt.BuilderFlag.INT8)
    x = bench.input(RAMP)
    layer = network.add_cast(x, trt.int8) if spelling == "cast" else network.add_identity(x)
    if spelling == "identity":
        layer.set_output_type(0, trt.int8)
    if spelling == "dtype":
        layer.get_output(0).dtype = trt.int8
    x.dynamic_range = layer.get_output(0).dynamic_range = (-301, 301)
    bench.check(layer, in_steps(RAMP, 301).astype(np.int8))


def test_int8_inside_a_network_stands_for_real_numbers(bench, network):
    bench.config.set_flag(trt.BuilderFlag.INT8)
    x = bench.input(RAMP)
    x.dynamic_range = (-301, 301)
    narrow = network.add_cast(x, trt.int8).get_output(0)
    bench.check(network.add_cast(narrow, trt.float32), np.float32(in_steps(RAMP, 301) * 301 / 127))


def test_an_int8_input_is_scaled_by_its_range(bench, network):
    steps = np.int8([-128, -1, 0, 127])
    x = bench.input(steps)
    x.dynamic_range = (-2, 2)
    bench.check(network.add_unary(x, trt.UnaryOperation.EXP), np.exp(np.float32(steps) * 2 / 127))


def test_int8_with_no_range_is_an_integer_or_is_refused(bench, network):
    layer = network.add_cast(bench.input(np.float32([-3.5, 100])), trt.int8)
    bench.check(layer, np.int8([-3, 100]))
    bench.config.set_flag(trt.BuilderFlag.INT8)
    assert bench.plan() is None and "has no range" in bench.logger.text


def test_channels_last_changes_memory_and_no_shape(bench, network):
    image = random(2, 3, 4, 5)
    x = bench.input(image, (-1, 3, -1, 5))
    y = network.add_softmax(x).get_output(0)
    network.mark_output(y)
    x.allowed_formats = y.allowed_formats = 1 << trt.TensorFormat.HWC
    bench.add_profile(input0=[(1, 3, 1, 5), image.shape, (2, 3, 8, 5)])
    engine = bench.engine()
    context = engine.create_execution_context()
    assert context.set_input_shape(x.name, image.shape)
    assert engine.get_tensor_format(y.name) is trt.TensorFormat.HWC
    assert (
        engine.get_tensor_profile_shape(x.name, 0)[2] == engine.get_tensor_profile_shape(y.name, 0)[2] == (2, 3, 8, 5)
    )
    assert (context.get_tensor_shape(y.name), context.get_tensor_strides(y.name)) == (image.shape, (60, 1, 15, 3))
    pixels = np.ascontiguousarray(image.transpose(0, 2, 3, 1))
    buffers = [Buffer(pixels), Buffer(pixels)]
    assert context.execute_v2(buffers)
    np.testing.assert_allclose(buffers[1].read(), np.exp(pixels) / np.exp(pixels).sum(3, keepdims=True), rtol=1e-5)


def in_lanes(x, lanes, axis, is_last, filler):
    """As TensorRT's manual lays each format out."""
    x = np.moveaxis(x, axis, -1)
    x = np.concatenate([x, np.full((*x.shape[:-1], -x.shape[-1] % lanes), filler, x.dtype)], -1)
    return np.ascontiguousarray(x if is_last else np.moveaxis(x.reshape(*x.shape[:-1], -1, lanes), -2, axis))


@pytest.mark.parametrize(
    ("given", "taken", "dtype"),
    [(("HWC8", 8, 2), ("CHW2", 2, 2), np.float16), (("CHW4", 4, 2), ("DHWC8", 8, 1), np.int8)],
)
def test_vectorised_formats_pad_the_channels(bench, network, given, taken, dtype):
    values = np.arange(-90, 90).reshape(2, 3, 5, 3, 2).astype(dtype)
    x = bench.input(values, (-1, 3, 5, -1, 2))
    y = network.add_identity(x).get_output(0)
    network.mark_output(y)
    x.allowed_formats, y.allowed_formats = (1 << trt.TensorFormat[name] for name, _, _ in (given, taken))
    bench.add_profile(input0=[(1, 3, 5, 1, 2), values.shape, values.shape])
    engine = bench.engine()
    context = engine.create_execution_context()
    assert not context.set_input_shape(x.name, (2, 3, 6, 3, 2)) and context.set_input_shape(x.name, values.shape)
    assert context.get_tensor_shape(y.name) == values.shape == engine.get_tensor_profile_shape(x.name, 0)[2]
    assert (engine.get_tensor_components_per_element(y.name), engine.get_tensor_vectorized_dim(y.name)) == taken[1:]
    source, expected = (in_lanes(values, *x[1:], "WC" in x[0], filler) for x, filler in ((given, 99), (taken, 0)))
    buffers = [Buffer(source), Buffer(np.ones_like(expected))]
    assert context.execute_v2(buffers) and context.get_max_output_size(y.name) == expected.nbytes
    np.testing.assert_array_equal(buffers[1].read(), expected)
