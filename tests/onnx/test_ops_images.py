"""Convolution, pooling, resizing and sampling against onnxruntime, mostly with sizes known only at run time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from stoker.ir.primitives import ReadSizes, View
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from tests.support.onnx_models import ONNXRUNTIME, assert_matches, assert_same, build, floats, parse
from tests.support.single_nodes import check, fed, single_node

seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)
IMAGE = floats(2, 4, 9, 7)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def scales(*values):
    return np.array([1, 1, *values], np.float32)


@seeded
@given(pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(0, 2), st.sampled_from([1, 2, 4]), st.booleans())
def test_conv_transpose(window, strides, dilations, before, after, group, is_free):
    x = fed(IMAGE, 0, 2, 3) if is_free else fed(IMAGE)
    movement = {"strides": strides, "dilations": dilations, "pads": before + after}
    extra = [stride - 1 for stride in strides]
    check("ConvTranspose", x, floats(4, 3, *window), floats(3 * group), group=group, output_padding=extra, **movement)


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 2, 1), (1, 2, 1), (5, 3, 1), (3, 2, 2), (4, 3, 2)])
def test_conv_transpose_keeps_an_infinity_to_the_outputs_that_read_it(taps, stride, dilation):
    x = floats(1, 2, 4, 5)
    x[0, 0, 1, 1], x[0, 1, 3, 4] = np.inf, np.nan
    check("ConvTranspose", fed(x), floats(2, 3, taps, taps), strides=[stride] * 2, dilations=[dilation] * 2)


def test_linear_resize_keeps_an_infinity_at_the_edge():
    x = fed(np.float32([[[[1, 2, np.inf]]]]))
    check("Resize", x, None, scales(1, 3), mode="linear", coordinate_transformation_mode="asymmetric")


@pytest.mark.parametrize("padding", [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [18]}])
def test_conv_transpose_finds_its_padding(padding):
    check("ConvTranspose", fed(floats(1, 2, 9), 2), floats(2, 3, 5), strides=[2], **padding)


@seeded
@given(pairs(2, 3), pairs(1, 3), pairs(1, 2), pairs(0, 1), pairs(0, 1), st.booleans(), st.booleans())
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_pooling(op, window, strides, dilations, before, after, ceil_mode, flag):
    own = {"storage_order": flag, "outputs": 2} if op == "MaxPool" else {"count_include_pad": flag}
    if op == "AveragePool" and flag and ONNXRUNTIME < (1, 24):
        after = [before[1], after[1]]  # It takes the padding on the left for that at the bottom.
    movement = {"strides": strides, "dilations": dilations, "pads": before + after, "ceil_mode": ceil_mode}
    check(op, fed(IMAGE, 0, 2, 3), kernel_shape=window, **movement, **own)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pooling(p):
    check("LpPool", fed(IMAGE, 2, 3), kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER", p=p, opset=11)
    check("GlobalLpPool", fed(IMAGE, 2, 3), p=p)


@settings(seeded, max_examples=60)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.sampled_from(
        [[scales(2, 3)], [scales(0.5, 1.7)], [scales(1, 0.6)], [None, [2, 4, 1, 12]], [None, [2, 4, 5, 14]]]
    ),
    st.booleans(),
)
def test_resize(mode, coordinates, rounding, target, is_free):
    x = fed(IMAGE, 2, 3) if is_free else fed(IMAGE)
    check("Resize", x, None, *target, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode=rounding)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_against_aliasing(mode):
    check("Resize", fed(IMAGE, 2, 3), None, None, [4, 3], axes=[2, 3], mode=mode, antialias=1)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_before_opset_11(mode):
    check("Upsample", fed(IMAGE, 2, 3), scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    check("Upsample", fed(IMAGE), fed(scales(2.5, 2)), mode=mode, opset=9)
    check("Resize", fed(IMAGE, 2, 3), scales(0.6, 1.5), mode=mode, opset=10)


def test_resize_with_the_empty_operands_of_opset_11():
    nothing = np.zeros(0, np.float32)
    check("Resize", fed(IMAGE), nothing, nothing, [2, 4, 5, 9], mode="linear", opset=11)
    check(
        "Resize", fed(IMAGE), nothing, scales(1.5, 2), coordinate_transformation_mode="tf_half_pixel_for_nn", opset=11
    )


def test_resize_keeps_sizes_on_the_host_and_repeats_by_a_view():
    def primitives(**attributes):
        model, _ = single_node("Resize", fed(IMAGE, 0, 2, 3), None, scales(2, 2), **attributes)
        assert_matches(model, {"x0": IMAGE}, {"x0": floats(1, 4, 1, 3)})
        return [type(node.primitive) for node in import_model(read_model(model), {}).graph.nodes]

    assert primitives(mode="nearest") == [View]
    assert ReadSizes not in primitives(mode="linear")


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 3), ("cubic", 2)])
def test_grid_sample(mode, rank, padding, align_corners):
    x, grid = floats(2, 3, *[4, 5, 3][:rank]), floats(2, *[3, 6, 2][:rank], rank)
    check("GridSample", fed(x, 0, 2), fed(grid, 0, 1), mode=mode, padding_mode=padding, align_corners=align_corners)


REGIONS = np.array([[0, 0, 6, 8], [1.2, 2.4, 3.9, 5], [-3, 4, 12, 20], [2, 2, 2, 2]], np.float32)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 1)])
@pytest.mark.parametrize("count", [0, 4])
def test_roi_align(count, mode, ratio, opset):
    operands = fed(IMAGE, 2, 3), fed(REGIONS[:count], 0), fed(np.array([0, 1, 1, 0])[:count], 0)
    bins = {"output_height": 2, "output_width": 3}
    check("RoiAlign", *operands, mode=mode, sampling_ratio=ratio, spatial_scale=0.8, opset=opset, **bins)


def test_max_roi_pool():
    regions = np.column_stack([np.float32([0, 1, 1, 0]), REGIONS])
    check("MaxRoiPool", fed(IMAGE, 2, 3), fed(regions, 0), pooled_shape=[2, 3], spatial_scale=0.8)


def test_deformable_conv():
    offsets, mask = floats(2, 24, 5, 6), floats(2, 12, 5, 6)
    operands = fed(IMAGE, 0), floats(6, 2, 3, 2), fed(offsets, 0), floats(6), fed(mask, 0)
    model, feed = single_node("DeformConv", *operands, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0])
    assert_same(build(model).run(feed), {"y0": ReferenceEvaluator(model).run(None, feed)[0]})


def test_col2im():
    check("Col2Im", fed(floats(2, 12, 12), 0), [7, 5], [3, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 0])


@pytest.mark.parametrize(
    ("images", "classes", "boxes", "most"), [(2, 3, 30, 4), (1, 1, 30, 99), (2, 3, 30, 0), (2, 3, 0, 4), (40, 30, 3, 2)]
)
@pytest.mark.parametrize("is_free", [False, True])
def test_suppression_lists_its_boxes_by_image_and_class(images, classes, boxes, most, is_free):
    count = "K" if is_free else boxes
    text = f"""(float[{images},{count},4] boxes, float[{images},{classes},{count}] scores) => (y) {{
        y = NonMaxSuppression(boxes, scores, most, overlap, floor) }}"""
    model = parse(text, most=[most], overlap=np.float32([0.2]), floor=np.float32([0.8]))
    feed = {"boxes": floats(images, boxes, 4), "scores": floats(images, classes, boxes)}
    assert_matches(model, feed, feed | {"scores": feed["scores"] - 9})
