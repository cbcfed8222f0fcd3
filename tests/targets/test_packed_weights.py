"""Weights of few bits stay packed in the file and in memory, and kernels decode them as they multiply."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.ir import storage
from tests.support.onnx_models import assert_matches, assert_same, build, floats, parse


def blocked(dtype, depth, width, block, *, zeros=False, rows="M"):
    """A MatMul by a blocked DequantizeLinear, and its weights in float64."""
    random, dtype = np.random.default_rng([depth, width]), np.dtype(getattr(ml_dtypes, dtype, dtype))
    is_float, blocks = "float" in dtype.name, -(-depth // block)
    limits = ml_dtypes.finfo(dtype) if is_float else ml_dtypes.iinfo(dtype)

    def draw(*shape):
        return random.integers(int(limits.min), int(limits.max) + 1, shape).astype(np.float32).astype(dtype)

    arrays = {"q": draw(depth, width), "s": floats(blocks, width) / 8} | ({"z": draw(blocks, width)} if zeros else {})
    scale, zero = (arrays.get(name, 0 * arrays["s"]).astype(np.float64).repeat(block, 0)[:depth] for name in "sz")
    nodes = f"w = DequantizeLinear<axis=0, block_size={block}>({', '.join(arrays)})  y = MatMul(x, w)"
    model = parse(f"(float[{rows},{depth}] x) => (y) {{ {nodes} }}", 25 if "2" in dtype.name[-1] else 23, **arrays)
    return model, (arrays["q"].astype(np.float64) - zero) * scale


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(storage.SUB_BYTE, key=str)), st.binary(max_size=21))
def test_packing_is_onnxs_and_loses_nothing(dtype, data):
    array = (np.frombuffer(data, np.uint8) & 2 ** storage.SUB_BYTE[dtype] - 1).view(dtype)
    packed = storage.pack(array).view(np.uint8)
    assert packed.tobytes() == onnx.numpy_helper.from_array(array).raw_data
    assert storage.unpack(packed, dtype, array.size).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("dtype", "depth", "width", "block", "zeros"),
    [
        ("int4", 128, 48, 32, False),
        ("uint4", 101, 43, 16, True),
        ("int2", 150, 30, 64, True),
        ("int8", 70, 67, 70, False),
        ("uint8", 90, 50, 5, True),
        ("float4_e2m1fn", 96, 44, 16, False),
    ],
)
def test_encoded_weights_multiply_at_any_number_of_rows(dtype, depth, width, block, zeros, device):
    model, weights = blocked(dtype, depth, width, block, zeros=zeros)
    engine = build(model, device=device)
    assert ["decoding" in layer["tactic"] for layer in engine.layers] == [True]
    for rows in (1, 2, 19, 0):
        x = floats(rows, depth)
        assert_same(engine.run({"x": x}), {"y": (x @ weights).astype(np.float32)}, 1e-5)


@pytest.mark.parametrize("dtype", ["int4", "uint2", "int8"])
def test_an_engine_is_hardly_larger_than_its_model(dtype):
    model, weights = blocked(dtype, 1024, 1536, 32, rows=1)
    saved, x = build(model).serialize(), floats(1, 1024)
    assert len(saved) <= 1.2 * model.ByteSize()
    assert_same(stoker.load(saved, trusted=False).run({"x": x}), {"y": (x @ weights).astype(np.float32)}, 1e-5)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_16_bit_engine_stores_16_bits(precision, cuda):
    text = "(int64[3] ids) => (y) { x = Gather(table, ids)  h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"
    model = parse(text, table=floats(200, 384), a=floats(384, 512) / 20, b=floats(512, 400) / 20)
    for device in ("cuda", "cpu")[: 1 + (precision == "fp16")]:
        engine = assert_matches(model, {"ids": [5, 0, 199]}, tolerance=2e-2, device=device, precision=precision)
        assert len(engine.serialize()) <= 0.6 * model.ByteSize()


def test_a_convolution_decodes_its_weights_as_it_loads():
    codes = np.random.default_rng(0).integers(-128, 128, (64, 64, 3, 3), np.int8)
    text = "(float[1,64,6,6] x) => (y) { w = DequantizeLinear<axis=0>(q, s)  y = Conv(x, w) }"
    engine = assert_matches(parse(text, q=codes, s=floats(64)), {"x": floats(1, 64, 6, 6)})
    assert len(engine.serialize()) < 3 * codes.size
