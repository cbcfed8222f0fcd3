"""The fused operators of onnxruntime, against onnxruntime."""

import functools

import numpy as np
import pytest

import stoker
from tests.support import single_nodes
from tests.support.onnx_models import floats
from tests.support.single_nodes import assert_close, fed, standard

check = functools.partial(single_nodes.check, domain="com.microsoft")
run = functools.partial(single_nodes.run, domain="com.microsoft")
TOKENS = fed(floats(2, 5, 8), 0, 1)
MASKS = {
    "none": None,
    "flags": fed(np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]), 0, 1),
    "ends": fed(np.int32([3, 5]), 0),
    "pairs": fed(np.int32(floats(2, 5, 5) > -1), 0),
}


def test_activations():
    check("Gelu", TOKENS)
    check("BiasGelu", TOKENS, floats(8))
    check("FastGelu", TOKENS)
    check("FastGelu", TOKENS, floats(8))
    check("QuickGelu", TOKENS)


def test_fused_products():
    check("FusedMatMul", TOKENS, fed(floats(2, 3, 8)), transB=1, alpha=0.25)
    check("FusedMatMul", fed(floats(4, 2, 3)), fed(floats(4, 2, 5)), transA=1, transBatchA=1, transBatchB=1)
    check(
        "FusedGemm", fed(floats(3, 4)), floats(5, 4), floats(5), transB=1, activation="LeakyRelu", activation_alpha=0.2
    )


@pytest.mark.parametrize(
    ("name", "parameters"), [("Relu", None), ("Clip", [0.0, 2.0]), ("HardSigmoid", [0.1, 0.4]), ("LeakyRelu", [0.3])]
)
def test_fused_conv(name, parameters):
    operands = fed(floats(1, 3, 5, 5), 0), floats(4, 3, 3, 3), floats(4), fed(floats(1, 4, 5, 5), 0)
    check("FusedConv", *operands, pads=[1] * 4, activation=name, activation_params=parameters)


def test_layer_normalizations():
    scale, shift, bias = (floats(8, seed=seed) for seed in range(3))
    skip = fed(floats(2, 5, 8, seed=1), 0, 1)
    check("SkipLayerNormalization", TOKENS, skip, scale, shift, bias, epsilon=1e-5, outputs=["y", "", "", "sum"])
    check("SkipLayerNormalization", TOKENS, skip, scale)
    single_nodes.check("LayerNormalization", TOKENS, scale, shift, opset=12)


@pytest.mark.parametrize("has_extras", [False, True])
def test_embedding(has_extras):
    words = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]])
    segments, table = (fed(words % 2, 0, 1), floats(2, 8)) if has_extras else (None, None)
    extras = [fed(np.int32(words > 0), 0, 1), fed(words[::-1] % 7, 0, 1)] if has_extras else []
    operands = fed(words, 0, 1), segments, floats(10, 8), floats(7, 8), table, floats(8), floats(8, seed=1), *extras
    check("EmbedLayerNormalization", *operands, outputs=3)


@pytest.mark.parametrize("mask", [*MASKS.values(), fed(np.int32([4, 5, 1, 0]))], ids=[*MASKS, "ends and starts"])
def test_attention(mask):
    check("Attention", TOKENS, floats(8, 24) / 3, floats(24), mask, num_heads=2)


def test_attention_with_a_bias_and_other_widths():
    bias = fed(floats(1, 2, 5, 5))
    check("Attention", TOKENS, floats(8, 20), floats(20), None, None, bias, num_heads=2, qkv_hidden_sizes=[4, 4, 12])


def test_causal_attention_with_a_past():
    past = fed(floats(2, 2, 2, 3, 4), 1, 3)
    check("Attention", TOKENS, floats(8, 24) / 3, floats(24), None, past, num_heads=2, unidirectional=1, outputs=2)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_multi_head_attention(mask):
    key, value = (fed(floats(2, 5, width, seed=1), 0, 1) for width in (8, 6))
    check("MultiHeadAttention", TOKENS, key, value, floats(22), mask, num_heads=2, scale=0.3)


def test_multi_head_attention_with_caches():
    key, value = (fed(floats(2, 2, 3, 4, seed=seed), 0, 2) for seed in (1, 2))
    check("MultiHeadAttention", TOKENS, key, value, floats(24), num_heads=2)
    operands = TOKENS, TOKENS, TOKENS, None, None, None, key, value
    check("MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs=3)


def test_standard_attention_of_any_size():
    cache = fed(floats(2, 1, 3, 4), 0, 2)
    new = fed(floats(2, 5, 4), 0, 1)
    heads = {"q_num_heads": 2, "kv_num_heads": 1}
    single_nodes.check("Attention", TOKENS, new, new, None, cache, cache, is_causal=1, outputs=3, opset=23, **heads)
    positions = fed(np.int64([[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]), 0, 1)
    single_nodes.check("RotaryEmbedding", TOKENS, floats(9, 2), floats(9, 2, seed=1), positions, num_heads=2, opset=23)


def test_simplified_layer_normalizations():
    skip = fed(floats(2, 5, 8, seed=1), 0, 1)
    check("SkipSimplifiedLayerNormalization", TOKENS, skip, floats(8), floats(8, seed=1), outputs=["y", "", "", "sum"])
    single_nodes.check("SimplifiedLayerNormalization", TOKENS, floats(8), outputs=2)


def test_plain_operators():
    check("TransposeMatMul", TOKENS, fed(floats(2, 3, 8)), transB=1)
    check(
        "FusedGemm", fed(floats(3, 4)), floats(4, 5), activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.3
    )
    check("Trilu", TOKENS, np.int64(1), upper=0)
    check("ExpandDims", TOKENS, fed(np.int32(-1)))
    check("Range", fed(np.int32(2)), np.int32(7))
    check("Pad", TOKENS, np.int64([[0, 1, 0, 0, 0, 2]]), mode="edge")
    check("GridSample", fed(floats(1, 2, 3, 4)), fed(floats(1, 2, 2, 2)))
    check("UnfoldTensor", TOKENS, dim=1, size=2, step=2)
    check("CDist", fed(floats(3, 4), 0), floats(5, 4), metric="euclidean")
    check("Inverse", fed(floats(2, 4, 4), 0))


@pytest.mark.parametrize(("mode", "size"), [("bilinear", [3, 4]), ("nearest", [1, 5])])
def test_crop_and_resize(mode, size):
    regions = fed(np.float32([[0.1, 0.2, 0.7, 0.9], [0.9, -0.3, 0.2, 1.2]]), 0)
    operands = fed(floats(2, 3, 6, 7)), regions, fed(np.int32([1, 0]), 0), np.int32(size)
    check("CropAndResize", *operands, mode=mode, extrapolation_value=7.0)


# onnxruntime has the rest only for GPUs.


def test_biases_of_diffusion_models():
    x, bias, skip = TOKENS.array, floats(8), floats(2, 5, 8, seed=1)
    assert_close(run("BiasAdd", TOKENS, bias, skip), [x + bias + skip])
    left, right = np.split(x + bias, 2, -1)
    assert_close(run("BiasSplitGelu", TOKENS, bias), [left * standard("Gelu", right)])
    w = floats(8, 8)
    assert_close(run("GemmFastGelu", TOKENS, w, bias), [standard("Gelu", x @ w + bias, approximate="tanh")])
    fused = run("FusedMatMulActivation", TOKENS, w, alpha=0.5, activation="Softmax", activation_axis=1)
    assert_close(fused, [standard("Softmax", x @ w / 2, axis=1)])


@pytest.mark.parametrize("shape", [(2, 1, 8), (1, 5, 8)])
def test_bias_softmax(shape):
    actual = run("BiasSoftmax", fed(TOKENS.array), floats(*shape), axis=2, is_inner_broadcast=shape[1] == 1)
    assert_close(actual, [standard("Softmax", TOKENS.array + floats(*shape))])


def test_channels_last():
    x, w, bias, scale = floats(2, 4, 5, 3), floats(4, 4, 3, 2), floats(4), floats(4, seed=1)
    last = functools.partial(np.moveaxis, source=1, destination=-1)
    convolved = standard("Conv", x, w, bias, pads=[1, 0, 1, 1])
    assert_close(run("NhwcConv", fed(last(x), 0), last(w), bias, pads=[1, 0, 1, 1]), [last(convolved)])
    fused = run("NhwcFusedConv", fed(last(x)), w, bias, last(x), pads=[1, 0, 1, 1], activation="Relu")
    assert_close(fused, [last(np.maximum(convolved + x, 0))])
    normalized = standard("GroupNormalization", x, scale, bias, num_groups=2)
    assert_close(run("GroupNorm", fed(x, 0), scale, bias, groups=2, activation=0, channels_last=0), [normalized])
    skip = floats(2, 4)
    total = x + (skip + bias)[..., None, None]
    normalized = last(standard("GroupNormalization", total, scale, bias, num_groups=2))
    actual = run("SkipGroupNorm", fed(last(x), 0), scale, bias, skip, bias, groups=2, activation=1, outputs=2)
    assert_close(actual, [normalized / (1 + np.exp(-normalized)), last(total)])


@pytest.mark.parametrize(
    ("op", "domain", "step"),
    [("Conv", "com.microsoft.nchwc", "ORT_ENABLE_EXTENDED"), ("BeamSearch", "com.microsoft", "the decoder")],
)
def test_refusals_say_what_to_do(op, domain, step):
    with pytest.raises(stoker.StokerError, match=step):
        single_nodes.run(op, TOKENS, domain=domain)
