"""The nodes of TensorRT's plugins, mmdeploy and Model Optimizer, against ONNX's operators and NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.onnx_models import build, floats, parse
from tests.support.single_nodes import assert_close, fed, run, single_node, standard

X = floats(2, 4, 6, 8)
IMAGE = fed(X, 0)
SCALE, BIAS = floats(4, seed=1), floats(4, seed=2)


def test_normalizations():
    actual = run("GroupNormalizationPlugin", IMAGE, SCALE[:, None], BIAS, num_groups=2, eps=0.1, plugin_version="1")
    assert_close(actual, [standard("GroupNormalization", X, SCALE, BIAS, num_groups=2, epsilon=0.1)])
    y = standard("InstanceNormalization", X, SCALE, BIAS, epsilon=0.1)
    assert_close(run("TRTInstanceNormalization", IMAGE, SCALE, BIAS, epsilon=0.1, domain="mmdeploy"), [y])
    weights = {"scales": SCALE.tolist(), "bias": BIAS.tolist()}
    actual = run("InstanceNormalization_TRT", IMAGE, epsilon=0.1, relu=1, alpha=0.2, **weights)
    assert_close(actual, [np.maximum(y, 0.2 * y)])
    actual = run("Normalize_TRT", IMAGE, weights=SCALE.tolist(), acrossSpatial=0, channelShared=0, eps=0.1)
    assert_close(actual, [X / np.sqrt((X * X).sum(1, keepdims=True) + 0.1) * SCALE[:, None, None]])


def test_activations():
    assert_close(run("Clip_TRT", IMAGE, clipMin=0, clipMax=0.5), [X.clip(0, 0.5)])
    assert_close(run("LReLU_TRT", IMAGE, negSlope=0.1, domain="trt.plugins"), [np.maximum(X, 0.1 * X)])


def test_the_layers_of_bert():
    x, skip, w = floats(3, 2, 4), floats(3, 2, 4, seed=1), floats(4, 5)
    tokens = fed(x[..., None, None], 0, 1)
    weights = {"gamma": SCALE.tolist(), "beta": BIAS.tolist(), "bias": SCALE.tolist()}
    actual = [
        *run("CustomGeluPluginDynamic", tokens, bias=BIAS.tolist(), type_id=0),
        *run("CustomSkipLayerNormPluginDynamic", tokens, skip[..., None, None], ld=4, type_id=0, **weights),
        *run("CustomFCPluginDynamic", tokens, W=w.ravel().tolist(), out_dims=5, type_id=0),
    ]
    normalized = standard("LayerNormalization", x + skip + SCALE, SCALE, BIAS, epsilon=1e-12)
    expected = standard("Gelu", x + BIAS, approximate="tanh"), normalized, x @ w
    assert_close(actual, [y[..., None, None] for y in expected])


def test_disentangled_attention():
    content, rows, columns = floats(2, 20, 20), floats(2, 20, 16), floats(2, 20, 16, seed=1)
    expected = content.copy()
    for query, key in itertools.product(range(20), repeat=2):
        distance = query - key
        if abs(distance) > 4:
            distance = np.sign(distance) * (np.ceil(np.log(abs(distance) / 4) / np.log(15 / 4) * 3) + 4)
        at = int(np.clip(distance + 8, 0, 15))
        expected[:, query, key] += rows[:, query, at] + columns[:, key, at]
    assert_close(run("DisentangledAttention_TRT", fed(content), rows, columns, span=8, factor=0.5), [expected / 2])


def test_rearrangements():
    assert_close(run("ResizeNearest_TRT", IMAGE, scale=2.0), [X.repeat(2, 2).repeat(2, 3)])
    assert_close(run("FlattenConcat_TRT", IMAGE, IMAGE, axis=1), [np.tile(X.reshape(2, -1, 1, 1), (1, 2, 1, 1))])
    assert_close(run("BatchTilePlugin_TRT", IMAGE, X[:1]), [X[[0, 0]]])
    assert_close(run("SpecialSlice_TRT", fed(X[..., 0])), [X[:, :, :4, 0]])
    rows, columns = np.meshgrid(np.linspace(-1, 1, 6), np.linspace(-1, 1, 8), indexing="ij")
    assert_close(run("CoordConvAC", IMAGE), [np.concatenate([X, [[rows, columns]] * 2], 1)])
    order = np.argsort(X, 1)[:, :2]
    actual = run("TopkLastDim", IMAGE, k=2, is_largest=0, axis=1, outputs=2)
    assert_close(actual, [np.take_along_axis(X, order, 1), order])


def test_reorg_is_darknets():
    expected = np.empty((2, X[0].size), np.float32)
    for at, (channel, row, column) in enumerate(np.ndindex(4, 6, 8)):
        expected[:, at] = X.reshape(2, 12, 16)[:, row * 2 + channel // 2, column * 2 + channel % 2]
    assert_close(run("Reorg_TRT", IMAGE, stride=2), [expected.reshape(2, 16, 3, 4)])


def test_pillar_scatter():
    pillars, places = floats(2, 2, 3), np.int32([[[0, 0, 1, 2], [0, 0, 0, 3]], [[1, 0, 0, 1], [1, 0, 99, 99]]])
    expected = np.zeros((2, 3, 2, 4))
    expected[0, :, 1, 2], expected[0, :, 0, 3], expected[1, :, 0, 1] = pillars.reshape(4, 3)[:3]
    actual = run("PillarScatterPlugin", fed(pillars, 0), fed(places, 0), fed(np.int32([2, 1]), 0), dense_shape=[2, 4])
    assert_close(actual, [expected])


def test_mmdeploys_sampling():
    grid = floats(2, 3, 5, 2)
    actual = run("grid_sampler", IMAGE, grid, interpolation_mode=0, padding_mode=1, align_corners=1, domain="mmdeploy")
    assert_close(actual, [standard("GridSample", X, grid, padding_mode="border", align_corners=1)])
    actual = run("TRTBicubicInterpolate", IMAGE, scale_factor=[2.0, 3.0], align_corners=0, domain="mmdeploy")
    assert_close(actual, [standard("Resize", X, None, np.float32([1, 1, 2, 3]), mode="cubic")])


def test_mmdeploys_helpers_of_detectors():
    best = np.int32([[3, 0, 0], [1, 2, 3]])
    assert_close(run("GatherTopk", IMAGE, fed(best, 0, 1), domain="mmdeploy"), [X[[[0], [1]], best]])
    assert_close(run("Mark", IMAGE, domain="mmdeploy", func="head"), [X])
    anchors, lengths = floats(2, 4), (fed(np.zeros(count, np.float32), 0) for count in (2, 3))
    expected = np.concatenate([anchors + np.tile([x * 8, y * 4], 2) for y, x in np.ndindex(2, 3)])
    assert_close(run("GridPriorsTRT", anchors, *lengths, stride_h=4, stride_w=8, domain="mmdeploy"), [expected])
    q, k, v, bias = floats(2, 3, 4), floats(2, 5, 4), floats(2, 5, 6), floats(3, 5)
    weights = standard("Softmax", q @ k.transpose(0, 2, 1) / 2 + bias)
    assert_close(run("ScaledDotProductAttentionTRT", fed(q), k, v, bias, outputs=2), [weights @ v, weights])


REGIONS = np.float32([[1, 2, 9, 7], [0.5, 0.5, 3, 2], [-2, 1, 17, 13], [4, 3, 4.2, 3.1]])
IMAGES = np.int64([0, 0, 1, 1])
BINS = {"output_height": 2, "output_width": 3}


def aligned(x, regions, is_centred, **attributes):
    convention = "half_pixel" if is_centred else "output_half_pixel"
    return standard("RoiAlign", x, regions, IMAGES, coordinate_transformation_mode=convention, **attributes)


@pytest.mark.parametrize(("is_centred", "ratio"), [(1, 0), (0, 2)])
def test_roi_align(is_centred, ratio):
    common = {**BINS, "sampling_ratio": ratio, "spatial_scale": 0.5}
    expected = [aligned(X, REGIONS, is_centred, **common)]
    operands = IMAGE, fed(REGIONS, 0), fed(np.int32(IMAGES), 0)
    assert_close(run("ROIAlign_TRT", *operands, coordinate_transformation_mode=is_centred, **common), expected)
    rows = fed(np.float32(np.column_stack([IMAGES, REGIONS])), 0)
    assert_close(run("MMCVRoiAlign", IMAGE, rows, aligned=is_centred, mode="avg", domain="mmcv", **common), expected)


def test_mmcv_takes_the_greatest_sample():
    samples = aligned(X, REGIONS, True, output_height=4, output_width=6, sampling_ratio=1)
    rows = fed(np.float32(np.column_stack([IMAGES, REGIONS])))
    actual = run("MMCVRoiAlign", IMAGE, rows, mode="max", sampling_ratio=2, **BINS)
    assert_close(actual, [samples.reshape(4, 4, 2, 2, 3, 2).max((3, 5))])


MAPS = [floats(2, 3, 16 >> level, 24 >> level) for level in range(3)]


def from_own_levels(regions, levels, is_centred, **attributes):
    assert set(levels) == {0, 1, 2}
    each = [aligned(x, regions, is_centred, spatial_scale=0.5**level, **attributes) for level, x in enumerate(MAPS)]
    return np.array(each)[levels, range(len(levels))]


@pytest.mark.parametrize(("is_centred", "ratio", "factor"), [(1, 0, -1.0), (0, 2, 1.5)])
def test_multi_level_roi_align(is_centred, ratio, factor):
    centres, sides = (REGIONS[:, 2:] + REGIONS[:, :2]) / 2, REGIONS[:, 2:] - REGIONS[:, :2]
    levels = np.int64(np.floor(np.log2(np.sqrt(sides.prod(1)) / 3 + 1e-6)).clip(0, 2))
    halves = (sides + 1) * factor / 2 - 0.5 if factor > 0 else sides / 2
    grown = np.hstack([centres - halves, centres + halves])
    operands = fed(np.float32(np.column_stack([IMAGES, REGIONS])), 0), *(fed(x, 2, 3) for x in MAPS)
    choice = {"featmap_strides": [1.0, 2.0, 4.0], "finest_scale": 3, "roi_scale_factor": factor, "pool_mode": 1}
    actual = run("MMCVMultiLevelRoiAlign", *operands, aligned=is_centred, sampling_ratio=ratio, **choice, **BINS)
    assert_close(actual, [from_own_levels(grown, levels, is_centred, sampling_ratio=ratio, **BINS)])


def test_pyramid_roi_align():
    regions = REGIONS.clip(0)
    levels = np.int64(np.floor(2 + np.log2(np.sqrt((regions[:, 2:] - regions[:, :2]).prod(1)) / 10)).clip(0, 2))
    expected = from_own_levels(regions, levels, True, output_height=2, output_width=2, sampling_ratio=0)
    turned = fed(REGIONS[:, [1, 0, 3, 2]].reshape(2, 2, 4))
    actual = run(
        "PyramidROIAlign_TRT", turned, *MAPS, pooled_size=2, image_size=[16, 24], fpn_scale=10, roi_coords_swap=1
    )
    assert_close(actual, [expected.reshape(2, 2, 3, 2, 2)])


def test_crop_and_resize():
    regions = REGIONS / 16
    expected = standard("CropAndResize", X, regions, np.int32(IMAGES), np.int32([2, 3]), domain="com.microsoft")
    actual = run("CropAndResizeDynamic", IMAGE, fed(regions.reshape(2, 2, 4, 1), 0), crop_height=2, crop_width=3)
    assert_close(actual, [expected.reshape(2, 2, 4, 2, 3)])


def test_deformable_convolutions():
    x, w, offsets, mask = X[:1, :, :4, :4], floats(2, 2, 3, 2), floats(1, 24, 2, 3), floats(1, 12, 2, 3)

    def expected(bias, mask):
        movement = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 1]}
        model, feed = single_node("DeformConv", fed(x), w, offsets, bias, mask, group=2, offset_group=2, **movement)
        return ReferenceEvaluator(model).run(None, feed)

    common = {"stride": [2, 1], "dilation": [1, 1]}
    operands = fed(x), fed(offsets), fed(mask), w, BIAS[:2]
    actual = run("ModulatedDeformConv2d", *operands, padding=[1, 0], group=2, deformable_group=2, **common)
    assert_close(actual, expected(BIAS[:2], mask))
    actual = run("MMCVDeformConv2d", *operands[:2], w, padding=[1, 1, 0, 0], groups=2, deform_groups=2, **common)
    assert_close(actual, expected(np.zeros(2, np.float32), None))


def test_deformable_attention():
    """Against its definition by GridSample."""
    shapes, starts = np.int32([[3, 4], [2, 2]]), np.int32([0, 12])
    values, places, weights = floats(2, 16, 3, 4), floats(2, 5, 3, 2, 6, 2) / 3 + 0.5, floats(2, 5, 3, 2, 6)
    expected = 0
    for level, (start, shape) in enumerate(zip(starts, shapes, strict=True)):
        image = values[:, start : start + shape.prod()].transpose(0, 2, 3, 1).reshape(6, 4, *shape)
        grid = places[:, :, :, level].transpose(0, 2, 1, 3, 4).reshape(6, 5, 6, 2) * 2 - 1
        samples = standard("GridSample", image, grid).reshape(2, 3, 4, 5, 6)
        expected += np.einsum("bhcqp,bqhp->bqhc", samples, weights[:, :, :, level])
    operands = fed(values, 0), fed(shapes), starts, fed(places, 0, 1), fed(weights, 0, 1)
    assert_close(run("MultiscaleDeformableAttnPlugin_TRT", *operands), [expected])
    assert_close(run("MMCVMultiScaleDeformableAttention", *operands, im2col_step=64), [expected.reshape(2, 5, 12)])


WIDE = floats(4, 32) * np.float32([[0], [0.01], [3], [500]])


def through(nodes, **constants):
    return build(parse(f"(float[4,32] x) => (y) {{ {nodes} }}", 23, **constants)).run({"x": WIDE})["y"]


def rounded(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.float32(x).clip(-limit, limit).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("scale", [np.float32(0.25), np.float32([1, 0.001, 0.1, 2])], ids=["tensor", "rows"])
def test_fp8(scale):
    actual = through("q = trt.TRT_FP8QuantizeLinear(x, s) y = trt.TRT_FP8DequantizeLinear(q, s)", s=scale)
    column = scale.reshape(-1, 1)
    np.testing.assert_array_equal(actual, rounded(WIDE / column, ml_dtypes.float8_e4m3fn) * column)


def test_fp8_weights_that_are_declared_as_bytes():
    codes = floats(4, 32).astype(ml_dtypes.float8_e4m3fn)
    actual = through("w = trt.TRT_FP8DequantizeLinear(q, s) y = Add(x, w)", q=codes.view(np.uint8), s=np.float32(2))
    np.testing.assert_array_equal(actual, WIDE + codes.astype(np.float32) * 2)


def test_int4_finds_its_blocks():
    scale = np.abs(floats(4, 2))
    actual = through("q = trt.TRT_INT4QuantizeLinear(x, s) y = trt.TRT_INT4DequantizeLinear(q, s)", s=scale)
    spread = scale.repeat(16, 1)
    np.testing.assert_array_equal(actual, np.rint(WIDE / spread).clip(-8, 7) * spread)


def block_peaks(size):
    return np.abs(WIDE).reshape(4, -1, size).max(2).repeat(size, 1)


def test_nvfp4():
    actual = through(
        "q, b = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(x, s) "
        "f = DequantizeLinear(b, s) y = trt.DequantizeLinear<axis=-1, block_size=16>(q, f)",
        s=np.float32(0.5),
    )
    scales = rounded(block_peaks(16) / 6 / 0.5, ml_dtypes.float8_e4m3fn) * 0.5
    np.testing.assert_array_equal(actual, rounded(WIDE / np.where(scales, scales, 1), ml_dtypes.float4_e2m1fn) * scales)


def test_mxfp8():
    actual = through(
        "q, s = trt.TRT_MXFP8DynamicQuantize<axis=-1, block_size=32, output_dtype=17>(x) "
        "y = trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=1>(q, s)"
    )
    scales = 2 ** np.ceil(np.log2(np.maximum(block_peaks(32) / 448, 1e-30)))
    np.testing.assert_array_equal(actual, rounded(WIDE / scales, ml_dtypes.float8_e4m3fn) * scales)
