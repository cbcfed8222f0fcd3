"""What onnxruntime's quantisers write, against onnxruntime."""

import functools

import ml_dtypes
import numpy as np
import pytest

from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from tests.support import single_nodes
from tests.support.onnx_models import build, floats, parse, reference
from tests.support.single_nodes import assert_close, fed, single_node, standard

check = functools.partial(single_nodes.check, domain="com.microsoft")
run = functools.partial(single_nodes.run, domain="com.microsoft")


def codes(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def weights(*shape, seed=0):
    """Within 7 bits, since onnxruntime's products of bytes saturate on some processors."""
    return codes(*shape, dtype=np.int8, seed=seed) // 2


def scales(*shape):
    return np.abs(floats(*shape)) / 100 + np.float32(0.002)


def grid(scale, zero, dtype=np.uint8):
    return np.float32(scale), np.dtype(dtype).type(zero)


def check_codes(op, *operands, **attributes):
    """Near a tie, either may round the other way."""
    model, feed = single_node(op, *operands, domain="com.microsoft", **attributes)
    got, want = build(model).run(feed)["y0"], reference(model)(feed)["y0"]
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert len(np.unique(want)) > 2
    assert np.abs(got.astype(int) - want).max() <= 1
    assert (got != want).mean() < 0.05


IMAGE = fed(codes(2, 5, 6, 4), 0), *grid(0.04, 120)


@pytest.mark.parametrize(("op", "dtype"), [("QLinearAdd", np.uint8), ("QLinearMul", np.int8)])
def test_binary(op, dtype):
    a, b = fed(codes(3, 40, dtype=dtype), 0), codes(40, dtype=dtype)
    check_codes(op, a, *grid(0.013, 100, dtype), b, *grid(0.021, 0, dtype), *grid(0.031, 7, dtype))


@pytest.mark.parametrize(
    ("op", "output", "attributes"),
    [
        ("QLinearSigmoid", (1 / 256, 0), {}),
        ("QLinearLeakyRelu", (0.027, 30), {"alpha": 0.13}),
        ("QLinearSoftmax", (1 / 256, 0), {"axis": 1, "opset": 13}),
        ("QLinearAveragePool", (0.033, 128), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        ("QLinearAveragePool", (0.033, 128), {"kernel_shape": [2, 3], "channels_last": 1, "auto_pad": "SAME_UPPER"}),
        ("QLinearGlobalAveragePool", (0.011, 128), {"channels_last": 0}),
        ("QLinearGlobalAveragePool", (0.011, 128), {"channels_last": 1}),
    ],
)
def test_unary(op, output, attributes):
    check_codes(op, *IMAGE, *grid(*output), attributes=attributes)


def test_softmax_of_an_old_opset_takes_all_later_axes():
    check_codes("QLinearSoftmax", *IMAGE, *grid(1 / 256, 0), attributes={"axis": 2, "opset": 11})


def test_reduce_mean():
    (got,) = run("QLinearReduceMean", *IMAGE, *grid(0.013, 128), axes=[1, -1], keepdims=0)
    want = (IMAGE[0].array - 120.0).mean((1, 3)) * 0.04 / 0.013 + 128
    assert np.abs(got - want.clip(0, 255)).max() < 0.501


def test_concat_and_where():
    other = fed(codes(2, 5, 6, 4, seed=1), 0), *grid(0.07, 3)
    check_codes("QLinearConcat", *grid(0.053, 90), *IMAGE, *other, axis=-2)
    check_codes("QLinearWhere", fed(floats(6, 4) > 0), *IMAGE, *other, *grid(0.053, 90))


def test_channels_last():
    filters = weights(6, 2, 3, 3), scales(6), np.zeros(6, np.int8)
    bias = np.int32(floats(6) * 1000)
    check_codes("QLinearConv", *IMAGE, *filters, *grid(0.2, 128), bias, channels_last=1, group=2, pads=[1] * 4)
    check_codes("NhwcMaxPool", IMAGE[0], kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)


def test_gemm():
    a, bias = (fed(codes(12, 9)), *grid(0.04, 120)), np.int32(floats(7) * 1000)
    check("QGemm", *a, weights(7, 9), scales(7), np.zeros(7, np.int8), bias, transB=1, alpha=0.5)
    check_codes("QGemm", *a, codes(12, 7), *grid(0.01, 131), bias, *grid(0.3, 128), transA=1)


def test_products_that_give_floats():
    b, bias = weights(9, 7), floats(7)
    a = fed(codes(2, 4, 9), 0, 1)
    check("MatMulIntegerToFloat", a, b, fed(np.float32(0.03)), scales(7), fed(np.uint8(99)), weights(7), bias)
    check("DynamicQuantizeMatMul", fed(floats(2, 4, 9), 0, 1), b, scales(7), np.zeros(7, np.int8), bias)
    check("DynamicQuantizeMatMul", fed(floats(4, 9)), codes(9, 7), *grid(0.01, 120))
    check("MatMulInteger16", fed(np.int16(floats(3, 4) * 999)), np.int16(floats(4, 2) * 999))


@pytest.mark.parametrize("shape", [(2,), (2, 12)], ids=["per tensor", "per channel"])
def test_lstm(shape):
    operands = fed(floats(5, 2, 4), 0, 1), weights(2, 4, 12), weights(2, 3, 12), floats(2, 24), None, None, None, None
    grids = scales(*shape), np.zeros(shape, np.int8), scales(*shape) * 2, np.zeros(shape, np.int8)
    check("DynamicQuantizeLSTM", *operands, *grids, hidden_size=3, direction="bidirectional", outputs=3, tolerance=2e-2)


def test_attention():
    x, mask = fed(codes(2, 5, 8), 0, 1), fed(np.int32([3, 5]), 0)
    operands = x, weights(8, 24), floats(24), fed(np.float32(0.01)), scales(24), mask, fed(np.uint8(130))
    check("QAttention", *operands, np.zeros(24, np.int8), num_heads=2)
    past = fed(floats(2, 2, 2, 3, 4), 3)
    check("QAttention", *operands[:5], None, *operands[6:], None, past, num_heads=2, unidirectional=1, outputs=2)


def test_embedding():
    words = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]])
    tables = codes(10, 8), codes(7, 8), codes(2, 8), codes(8), codes(8, seed=1)
    operands = fed(words, 0, 1), fed(words % 2, 0, 1), *tables, fed(np.int32(words > 0), 0, 1)
    check("QEmbedLayerNormalization", *operands, *scales(5), *codes(5), outputs=2)


def test_ordered_operators():
    """onnxruntime runs these only on a GPU."""
    x, w, bias = codes(2, 5, 8, dtype=np.int8), weights(3, 8, 8), floats(3, 8)
    step, real, by_columns = np.float32(0.02), x * np.float32(0.02), w.transpose(0, 2, 1).copy()

    def assert_rounds(expected, op, *operands, **attributes):
        (got,) = run(op, fed(x, 0, 1), step, *operands, **attributes)
        assert got.dtype == np.int8
        assert np.abs(got - (expected / step).clip(-128, 127)).max() < 0.501

    assert_rounds(standard("Gelu", real), "QOrderedGelu", step)
    assert_rounds(standard("LayerNormalization", real, *bias[:2]), "QOrderedLayerNormalization", *bias[:2], step)
    projected = [real @ w[at] * scales(8) + bias[at] for at in range(3)]
    operands = by_columns[0], scales(8), step, bias[0], x, step
    assert_rounds(projected[0] + real, "QOrderedMatMul", *operands, order_A=1, order_B=0, order_Y=1)
    heads, mask = [np.float32(np.rint(y / step).clip(-128, 127) * step) for y in projected], np.int32([3, 5])
    expected = standard("MultiHeadAttention", *heads, None, mask, num_heads=2, domain="com.microsoft")
    operands = *[step] * 3, *by_columns, *[scales(8)] * 3, *bias, *[step] * 3, fed(mask, 0)
    assert_rounds(expected, "QOrderedAttention", *operands, num_heads=2, order_input=1, order_weight=0, order_output=1)


TOKENS = fed(floats(2, 3, 40), 0, 1)


def unpacked(packed, bits):
    return (packed[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(len(packed), -1)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["none", "packed", "floats"])
def test_block_weights(bits, zeros):
    """Three blocks, of which the last is half full."""
    packed, given = codes(5, 3, 2 * bits), {"packed": codes(5, -(-3 * bits // 8)), "floats": floats(5, 3)}.get(zeros)
    operands, shape = (TOKENS, packed, scales(5, 3), given), {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    if bits == 4:
        check("MatMulNBits", *operands, None, floats(5), **shape)
        return
    zero = 2 ** (bits - 1) if given is None else given if zeros == "floats" else unpacked(given, bits)[:, :3]
    matrix = (unpacked(packed, bits).reshape(5, 3, 16) - np.atleast_3d(zero)) * np.float64(scales(5, 3))[..., None]
    want = TOKENS.array @ matrix.reshape(5, 48)[:, :40].T
    np.testing.assert_allclose(run("MatMulNBits", *operands, **shape)[0], want, atol=1e-5 * np.abs(want).max())


def test_block_weights_in_another_order_and_as_inputs():
    groups = np.random.default_rng(0).permutation(np.arange(32, dtype=np.int32) // 16)
    x, packed, factors, zeros = floats(3, 32), codes(5, 2, 8), scales(5, 2), codes(5, 1)
    shape = {"K": 32, "N": 5, "bits": 4, "block_size": 16}
    check("MatMulNBits", fed(x), fed(packed), factors, None, groups, **shape)
    # Given an order, onnxruntime's CPU kernel leaves the zero points out.
    matrix = (unpacked(packed, 4) - unpacked(zeros, 4)[:, groups]) * factors[:, groups]
    assert_close(run("MatMulNBits", fed(x), packed, factors, zeros, groups, **shape), [x @ matrix.T])


def test_block_weights_are_traced_as_a_blocked_dequantize_linear_is():
    def primitives(model):
        return [node.primitive for node in import_model(read_model(model), {}).graph.nodes]

    packed, factors, x = codes(600, 16, 16), scales(600, 16), fed(floats(1, 512))
    fused, _ = single_node("MatMulNBits", x, packed, factors, domain="com.microsoft", K=512, N=600, block_size=32)
    plain = parse(
        "(float[1,512] x) => (y) { w = DequantizeLinear<block_size=32>(q, s) t = Transpose(w) y = MatMul(x, t) }",
        21,
        q=(unpacked(packed, 4) - 8).astype(ml_dtypes.int4),
        s=factors,
    )
    assert primitives(fused) == primitives(plain)


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_bitsandbytes_weights(kind):
    check("MatMulBnb4", TOKENS, codes(100), scales(13), K=40, N=5, block_size=16, quant_type=kind, tolerance=1e-5)


@pytest.mark.parametrize(
    ("table", "zeros", "axes"),
    [
        ((codes(6, 48) % 16).astype(ml_dtypes.uint4), (codes(6, 3) % 16).astype(ml_dtypes.uint4), (0, 1)),
        ((codes(6, 48) % 16).astype(ml_dtypes.uint4), None, (0, 1)),
        ((codes(6, 48, dtype=np.int8) // 16).astype(ml_dtypes.int4), None, (1, 1)),
        (codes(6, 24), None, (0, 1)),
    ],
    ids=["with zeros", "unsigned", "along the blocks", "bytes"],
)
def test_block_embedding(table, zeros, axes):
    indices = fed(np.int64([[0, 5, -1], [2, 2, -4]]), 0, 1)
    attributes = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16}
    check("GatherBlockQuantized", table, indices, scales(6, 3), zeros, **attributes)
