"""The NMS plugins, against onnxruntime's NonMaxSuppression with the padding done here."""

import numpy as np
import pytest

from tests.support.onnx_models import reference
from tests.support.single_nodes import assert_close, fed, run, single_node

RANDOM = np.random.default_rng(0)
CENTRED = np.concatenate([RANDOM.random((2, 40, 3, 2)), RANDOM.uniform(0.2, 0.6, (2, 40, 3, 2))], -1).astype(np.float32)
SCORES = RANDOM.random((2, 40, 3), np.float32)
OVERLAP = 0.3


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def survivors(boxes, scores, floor):
    operands = fed(boxes[None]), fed(scores[None, None]), [len(boxes)], np.float32([OVERLAP]), np.float32([floor])
    model, feed = single_node("NonMaxSuppression", *operands)
    return reference(model)(feed)["y0"][:, 2]


def detections(boxes, scores, most, floor, *, labels=(0, 1, 2), agnostic=False, top=None, margin=0, no_label=0):
    """The four padded outputs, for `boxes[image, box, 1 or class, 4]`."""
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    counts, rows = np.zeros((len(boxes), 1)), np.zeros((len(boxes), most, 6))
    rows[..., 5] = no_label
    for image in range(len(boxes)):
        groups = [np.column_stack([boxes[image, :, n], scores[image, :, n], [n] * boxes.shape[1]]) for n in labels]
        kept = []
        for group in [np.concatenate(groups)] if agnostic else groups:
            best = group[np.argsort(-group[:, 4])[:top]].astype(np.float32)
            kept.extend(best[survivors(best[:, :4] + np.float32([0, 0, margin, margin]), best[:, 4], floor)])
        kept = sorted(kept, key=lambda row: -row[4])[:most]
        counts[image], rows[image, : len(kept)] = len(kept), np.reshape(kept, (-1, 6))
    return [counts, rows[..., :4], rows[..., 4], rows[..., 5]]


def assert_detections(actual, expected, label_dtype):
    assert [x.dtype for x in actual] == [np.int32, np.float32, np.float32, label_dtype]
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def efficient(boxes, scores, *anchors, most=20, floor=0.5, **attributes):
    limits = {"max_output_boxes": most, "score_threshold": floor, "iou_threshold": OVERLAP, "plugin_version": "1"}
    return run("EfficientNMS_TRT", fed(boxes, 0, 1), fed(scores, 0, 1), *anchors, outputs=4, **limits, **attributes)


@pytest.mark.parametrize(("most", "floor"), [(5, 0.2), (200, 0.5), (10, 2.0)])
def test_efficient_nms_cuts_or_pads(most, floor):
    boxes = corners(CENTRED[:, :, :1])
    actual = efficient(boxes[:, :, 0], SCORES, most=most, floor=floor, domain="TRT")
    assert_detections(actual, detections(boxes, SCORES, most, floor), np.int32)


@pytest.mark.parametrize("agnostic", [False, True])
def test_efficient_nms_with_centred_boxes_for_each_class(agnostic):
    actual = efficient(CENTRED, SCORES, box_coding=1, background_class=1, class_agnostic=agnostic)
    expected = detections(corners(CENTRED), SCORES, 20, 0.5, labels=(0, 2), agnostic=agnostic)
    assert_detections(actual, expected, np.int32)


def test_efficient_nms_decodes_anchors_and_logits():
    anchors, offsets = CENTRED[:1, :, 0], CENTRED[:, :, 1] - 0.5
    centres = offsets[..., :2] * anchors[..., 2:] + anchors[..., :2]
    boxes = corners(np.concatenate([centres, np.exp(offsets[..., 2:]) * anchors[..., 2:]], -1))
    actual = efficient(offsets, np.log(SCORES / (1 - SCORES)), anchors, box_coding=1, score_activation=1)
    assert_detections(actual, detections(boxes[:, :, None], SCORES, 20, 0.5), np.int32)


@pytest.mark.parametrize("op", ["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
@pytest.mark.parametrize(("shared", "normalized", "top"), [(True, True, 100), (True, False, 9), (False, True, 9)])
def test_batched_nms(op, shared, normalized, top):
    boxes = corners(CENTRED[:, :, :1] if shared else CENTRED) * (1 if normalized else 10)
    form = {"shareLocation": shared, "numClasses": 3, "isNormalized": normalized, "clipBoxes": normalized}
    limits = {"topK": top, "keepTopK": 30, "scoreThreshold": 0.4, "iouThreshold": OVERLAP, "backgroundLabelId": 0}
    actual = run(op, fed(boxes, 0), fed(SCORES, 0), outputs=4, **form, **limits)
    expected = detections(boxes, SCORES, 30, 0.4, labels=(1, 2), top=top, margin=not normalized, no_label=-1)
    expected[1] = expected[1].clip(0, 1) if normalized else expected[1]
    assert_detections(actual, expected, np.float32)


def test_attributes_may_be_lists_of_one():
    """As YOLOv7's export has them."""
    actual = efficient(CENTRED, SCORES, box_coding=[1], background_class=[-1], score_activation=[0], domain="TRT")
    assert_detections(actual, detections(corners(CENTRED), SCORES, 20, 0.5), np.int32)


@pytest.mark.parametrize(("shared", "top"), [(True, -1), (True, 9), (False, 9)])
def test_mmdeploys_nms(shared, top):
    boxes = corners(CENTRED[:, :, :1] if shared else CENTRED) * 10
    form = {"num_classes": 3, "is_normalized": 0, "clip_boxes": 0, "return_index": 1, "background_label_id": -1}
    limits = {"topk": top, "keep_topk": 30, "score_threshold": 0.6, "iou_threshold": OVERLAP}
    rows, labels, places = run(
        "TRTBatchedNMS", fed(boxes, 0), fed(SCORES, 0), domain="mmdeploy", outputs=3, **form, **limits
    )
    _, kept, scores, classes = detections(boxes, SCORES, 30, 0.6, top=None if top < 0 else top, no_label=-1)
    assert_close([rows, labels], [np.dstack([kept, scores]), classes])
    assert (labels.dtype, places.dtype) == (np.int32, np.int32)
    listed = boxes.transpose(0, 2, 1, 3).reshape(2, -1, 4)
    assert_close([np.take_along_axis(listed, places[..., None], 1) * (places >= 0)[..., None]], [kept])
