"""Recurrent layers, attention and block quantisation, against the formulas of TensorRT's headers."""

import ml_dtypes
import numpy as np
import pytest

import stoker.tensorrt as trt
from tests.support.networks import Buffer, random

GATES = {"RELU": "INPUT", "TANH": "INPUT", "LSTM": "INPUT FORGET OUTPUT CELL", "GRU": "UPDATE RESET HIDDEN"}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(op, gates, x, h, c):
    """`gates` gives each gate's input weights and bias, then its recurrent ones."""
    given, kept = [w @ x + b for w, b, _, _ in gates], [r @ h + b for _, _, r, b in gates]
    total = np.add(given, kept)
    if op == "LSTM":
        c = sigmoid(total[1]) * c + sigmoid(total[0]) * np.tanh(total[3])
        return sigmoid(total[2]) * np.tanh(c), c
    if op == "GRU":
        update = sigmoid(total[0])
        return (1 - update) * np.tanh(given[2] + sigmoid(total[1]) * kept[2]) + update * h, c
    return np.maximum(total[0], 0) if op == "RELU" else np.tanh(total[0]), c


@pytest.mark.parametrize(("op", "ways", "skips"), [("LSTM", 2, False), ("GRU", 1, False), ("RELU", 2, True)])
def test_two_recurrent_layers_with_an_implicit_batch(bench, network, op, ways, skips):
    generator, lengths, width = np.random.default_rng(0), np.int32([4, 2]), 3 if skips else 5
    x, hidden = random(2, 4, width), random(2, 2 * ways, 3)
    bench.builder.max_batch_size = 2
    layer = network.add_rnn_v2(bench.input(x, x.shape[1:]), 2, 3, 4, trt.RNNOperation[op])
    layer.direction, layer.input_mode = trt.RNNDirection(ways - 1), trt.RNNInputMode(skips)
    layer.hidden_state, layer.seq_lengths = bench.input(hidden, hidden.shape[1:]), bench.input(lengths, ())
    parameters = []
    for index in range(2 * ways):
        shapes = [(3, width if index < ways else 3 * ways), 3, (3, 3), 3]
        parameters.append([[generator.standard_normal(s, np.float32) for s in shapes] for _ in GATES[op].split()])
        for gate, arrays in zip(GATES[op].split(), parameters[-1], strict=True):
            for is_w, weights, bias in ((True, *arrays[:2]), (False, *arrays[2:])):
                layer.set_weights_for_gate(index, trt.RNNGateType[gate], is_w, weights)
                layer.set_bias_for_gate(index, trt.RNNGateType[gate], is_w, bias)
            arrays[0] = np.eye(3) if skips and index < ways else arrays[0]
    sequences, finals = np.zeros((2, 4, 3 * ways)), np.zeros(hidden.shape)
    for row, length in enumerate(lengths):
        items = x[row, :length]
        for first in (0, ways):
            results = np.zeros((length, ways, 3))
            for way in range(ways):
                h, c = hidden[row, first + way], 0
                for time in range(length)[:: 1 - 2 * way]:
                    h, c = step(op, parameters[first + way], items[time], h, c)
                    results[time, way] = finals[row, first + way] = h
            items = results.reshape(length, -1)
        sequences[row, :length] = items
    for index in (0, 1):
        network.mark_output(layer.get_output(index))
    outputs = [Buffer(np.zeros(each.shape, np.float32)) for each in (sequences, finals)]
    assert bench.engine().create_execution_context().execute(2, [*map(Buffer, bench.feeds.values()), *outputs])
    for actual, expected in zip(outputs, (sequences, finals), strict=True):
        np.testing.assert_allclose(actual.read(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("interleaved", "turned", "is_looked_up"), [(False, 0, True), (True, 4, False), (False, 4, False)]
)
def test_rotary_embedding(bench, network, interleaved, turned, is_looked_up):
    x, half, positions = random(2, 2, 3, 8), (turned or 8) // 2, np.array([[4, 0, 2], [1, 1, 3]])
    angles = random(5, half)
    tables = (bench.input(wave(angles if is_looked_up else angles[positions])) for wave in (np.cos, np.sin))
    layer = network.add_rotary_embedding(bench.input(x), *tables, interleaved, turned)
    if is_looked_up:
        layer.set_input(3, bench.input(positions))
    real, imaginary = (
        np.s_[..., at : 2 * half : 2] if interleaved else np.s_[..., at * half : (at + 1) * half] for at in (0, 1)
    )
    expected, product = x.copy(), (x[real] + 1j * x[imaginary]) * np.exp(1j * angles[positions][:, None])
    expected[real], expected[imaginary] = product.real, product.imag
    bench.check(layer, expected)


def test_a_kv_cache_is_updated_in_place(bench, network):
    cache, update = random(2, 2, 6, 4), random(2, 2, 2, 4)
    layer = network.add_kv_cache_update(*map(bench.input, (cache, update, np.int32([4, 1]))), trt.KVCacheMode.LINEAR)
    expected = cache.copy()
    expected[0, :, 4:], expected[1, :, 1:3] = update
    bench.check(layer, expected)
    assert bench.engine().get_aliased_input_tensor(layer.get_output(0).name) == layer.get_input(0).name


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "added"])
def test_attention_with_shared_heads(bench, network, masking):
    q, k, v = random(1, 4, 3, 8), random(1, 2, 5, 8), random(1, 2, 5, 8)[..., ::-1].copy()
    allowed = np.tri(3, 5, dtype=bool) if masking == "causal" else np.arange(15).reshape(1, 1, 3, 5) % 4 > 0
    bias = {"none": 0, "added": random(1, 1, 3, 5)}.get(masking, np.where(allowed, 0, -np.inf))
    attention = network.add_attention(*map(bench.input, (q, k, v)), trt.AttentionNormalizationOp.SOFTMAX, False)
    if masking in ("bool", "added"):
        attention.mask = bench.input(allowed if masking == "bool" else bias)
    weights = np.exp(q @ k.repeat(2, 1).swapaxes(2, 3) + bias)
    bench.check(
        attention, np.float32(weights / weights.sum(3, keepdims=True) @ v.repeat(2, 1)), causal=masking == "causal"
    )


@pytest.mark.parametrize(
    ("stored", "narrow", "scale_type"),
    [
        (trt.fp8, ml_dtypes.float8_e4m3fn, trt.float32),
        (trt.fp4, ml_dtypes.float4_e2m1fn, trt.fp8),
        (trt.fp8, ml_dtypes.float8_e4m3fn, trt.e8m0),
    ],
)
def test_blocks_are_quantised_by_their_own_peaks(bench, network, stored, narrow, scale_type):
    x, largest = random(3, 32), np.float32(ml_dtypes.finfo(narrow).max)
    blocks = x.reshape(3, 2, 16)
    scales = np.abs(blocks).max(2, keepdims=True) / largest
    if scale_type is not trt.float32:
        scales = np.float32(
            scales.astype(ml_dtypes.float8_e4m3fn) if scale_type is trt.fp8 else 2 ** np.ceil(np.log2(scales))
        )
    expected = np.float32((blocks / scales).clip(-largest, largest).astype(narrow)) * scales
    layer = network.add_dynamic_quantize(bench.input(x), 1, 16, stored, scale_type)
    bench.check(network.add_dequantize(layer.get_output(0), layer.get_output(1)), expected.reshape(x.shape))
