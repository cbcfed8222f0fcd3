"""Non-maximum suppression: ONNX's operator, and the plugins of TensorRT and mmdeploy, with padded outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from stoker.errors import ModelError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT32, INT64
from stoker.ir.graph import Value
from stoker.ir.primitives import NMS
from stoker.ir.sizes import Size
from stoker.ir.trace import emit
from stoker.onnx.axes import integer
from stoker.onnx.registry import onnx_op, plugin

_MOST_SEARCHED_ROWS = 1024
"""Up to here, each kept box finds its image and class by looking at all. That takes half as many kernels."""


def _halves(boxes: Value) -> tuple[Value, Value]:
    return shaping.narrow(boxes, -1, 0, 2), shaping.narrow(boxes, -1, 2, 2)


def _corners(boxes: Value, *, centred: bool) -> Value:
    """Boxes as their two low coordinates and then their two high ones."""
    first, second = _halves(boxes)
    if centred:
        first, second = first - second / 2, first + second / 2
    return shaping.concat([functions.minimum(first, second), functions.maximum(first, second)], -1)


def _nms(corners: Value, scores: Value, slots: Size, overlap: Value | float, floor: Value | float) -> Value:
    shaping.require(sizes.less(scores.shape[2], 1 << 32), "NMS takes fewer than 2**32 boxes, not {}", scores.shape[2])
    limits = (shaping.reshape(functions.as_value(limit, FLOAT32), ()) for limit in (overlap, floor))
    return emit(NMS(slots), corners, scores, *limits)


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | int = 0,
    overlap: Value | float = 0.0,
    floor: Value | float = -math.inf,
    *,
    center_point_box: bool,
) -> Value:
    batch, classes, count = scores.shape
    corners = _corners(shaping.with_shape(boxes, (batch, count, 4)), centred=center_point_box)
    slots = sizes.clamp(integer(most), 0, count)
    rows, kept = _filled(shaping.reshape(_nms(corners, scores, slots, overlap, floor), (batch * classes, slots)))
    column = shaping.iota((rows.shape[0], 3), 1)
    return functions.where(
        column < 2, functions.where(column < 1, rows / classes, functions.apply("rem", rows, classes)), kept
    )


def _filled(taken: Value) -> tuple[Value, Value]:
    """As columns: the row and the content of each slot that is filled. In every row those come first."""
    rows, slots = taken.shape
    if not sizes.at_most(rows, _MOST_SEARCHED_ROWS):
        flat = shaping.reshape(taken, (rows * slots,))
        places = shaping.unsqueeze(control.compact(flat >= 0), 1)
        return places / slots, shaping.gather(flat, places)
    counts = functions.reduce("add", functions.cast(taken >= 0, INT64), [1])
    ends = shaping.reshape(counts if rows == 1 else functions.prefix_scan("add", counts, 0), (1, rows))
    place = shaping.iota((control.read_count(counts, rows * slots), 1), 0)
    row = functions.reduce("add", functions.cast(ends <= place, INT64), [1])
    slot = place - functions.reduce("max", functions.where(ends <= place, ends, 0), [1])
    return row, shaping.gather(taken, functions.clip(row, 0, rows - 1), functions.clip(slot, 0, slots - 1))


@dataclass(frozen=True)
class Candidates:
    """Float32 `boxes[image, 1 or class, box, 4]` and `scores[image, class, box]`."""

    boxes: Value
    scores: Value

    def survivors(self, most: int, overlap: float, floor: float) -> Value:
        """The boxes that each class keeps, as `NMS` gives them."""
        batch, classes, count = self.scores.shape
        groups, slots = batch * self.boxes.shape[1], sizes.minimum(count, most)
        scores = shaping.reshape(self.scores, (groups, classes if self.boxes.shape[1] == 1 else 1, count))
        taken = _nms(shaping.reshape(self.boxes, (groups, count, 4)), scores, slots, overlap, floor)
        return shaping.reshape(taken, (batch, classes, slots))

    def pooled(self) -> Candidates:
        """With all classes as one. A box's position is `box * classes + class`."""
        batch, classes, count = self.scores.shape
        boxes = shaping.move_axis(shaping.expand(self.boxes, (batch, classes, count, 4)), 1, 2)
        scores = shaping.reshape(shaping.move_axis(self.scores, 1, 2), (batch, 1, count * classes))
        return Candidates(shaping.reshape(boxes, (batch, 1, count * classes, 4)), scores)

    def best(self, taken: Value, most: int) -> tuple[Value, Value, Value]:
        """The best `most` of the survivors in each image: whether there is one, its class and its position."""
        batch, classes, slots = taken.shape
        scores = functions.where(taken >= 0, shaping.take_along(self.scores, taken, 2), -math.inf)
        scores, taken = (shaping.reshape(x, (batch, classes * slots)) for x in (scores, taken))
        missing = sizes.maximum(most - classes * slots, 0)
        order = functions.sorted_positions(
            shaping.pad(scores, [0, 0], [0, missing], -math.inf), 1, most, descending=True
        )
        positions = shaping.take_along(shaping.pad(taken, [0, 0], [0, missing], -1), order, 1)
        return positions >= 0, functions.minimum(order / slots, classes - 1), functions.maximum(positions, 0)

    def detections(
        self, considered: int, most: int, overlap: float, floor: float, margin: int = 0
    ) -> tuple[Value, Value, Value]:
        """`best` of what survives among each class's `considered` best boxes, whose sides count `margin` longer."""
        batch, classes, count = self.scores.shape
        if most < 0:
            raise ModelError(f"it cannot keep {most} boxes")
        if considered > 0 and not sizes.at_most(count, considered):
            order = functions.sorted_positions(self.scores, 2, sizes.minimum(count, considered), descending=True)
            owner = shaping.indexed((classes, 1, 1), lambda at, *_: 0 if self.boxes.shape[1] == 1 else at)
            image, side = shaping.iota((batch, 1, 1, 1), 0), shaping.iota((4,), 0)
            boxes = shaping.gather(self.boxes, image, owner, shaping.unsqueeze(order, 3), side)
            leaders = Candidates(boxes, shaping.take_along(self.scores, order, 2))
            found, labels, ranks = leaders.detections(0, most, overlap, floor, margin)
            return found, labels, shaping.gather(order, shaping.iota(found.shape, 0), labels, ranks)
        low, high = _halves(_corners(self.boxes, centred=False))
        measured = Candidates(shaping.concat([low, high + margin], -1), self.scores)
        return self.best(measured.survivors(most, overlap, floor), most)

    def outputs(self, found: Value, classes: Value, positions: Value) -> tuple[Value, Value, Value]:
        """How many boxes each image has, and those boxes and their scores, followed by zeros."""
        image = shaping.iota(found.shape, 0)
        place = (image, functions.minimum(classes, self.boxes.shape[1] - 1), positions)
        boxes = shaping.gather(self.boxes, *(shaping.unsqueeze(x, 2) for x in place), shaping.iota((4,), 0))
        return (
            functions.reduce("add", functions.cast(found, INT32), [1]),
            functions.where(shaping.unsqueeze(found, 2), boxes, 0),
            functions.where(found, shaping.gather(self.scores, image, classes, positions), 0),
        )


def _by_class(boxes: Value, scores: Value, background: int) -> Candidates:
    """From `boxes[image, box, 4]` or `[image, box, 1 or class, 4]`, and `scores[image, box, class]`."""
    scores = shaping.squeeze(scores, 3) if scores.rank == 4 else scores
    batch, count, classes = scores.shape
    boxes = shaping.unsqueeze(boxes, 2) if boxes.rank == 3 else boxes
    boxes = shaping.with_shape(boxes, (batch, count, 1 if boxes.shape[2] == 1 else classes, 4))
    if background >= 0:
        scores = functions.where(functions.equal(shaping.iota(scores.shape, 2), background), -math.inf, scores)
    return Candidates(*(shaping.move_axis(functions.cast(x, FLOAT32), 2, 1) for x in (boxes, scores)))


def _just_below(threshold: float) -> float:
    return float(np.nextafter(np.float32(threshold), np.float32(-math.inf)))


def _from_anchors(offsets: Value, anchors: Value, *, centred: bool) -> Value:
    anchors = shaping.unsqueeze(shaping.with_rank(functions.cast(anchors, FLOAT32), 3), 1)
    if not centred:
        return _corners(offsets, centred=False) + _corners(anchors, centred=False)
    (shift, growth), (centre, size) = _halves(offsets), _halves(anchors)
    return shaping.concat([shift * size + centre, functions.exp(growth) * size], -1)


@plugin("EfficientNMS_TRT")
def efficient_nms(
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    score_threshold: float = 0.0,
    iou_threshold: float = 0.5,
    max_output_boxes: int = 100,
    background_class: int = -1,
    score_activation: bool = False,
    class_agnostic: bool = False,
    box_coding: int = 0,
    **ignored: object,
) -> list[Value]:
    given = _by_class(boxes, functions.sigmoid(scores) if score_activation else scores, background_class)
    decoded = given.boxes if anchors is None else _from_anchors(given.boxes, anchors, centred=box_coding == 1)
    candidates = Candidates(_corners(decoded, centred=box_coding == 1), given.scores)
    rivals = candidates.pooled() if class_agnostic else candidates
    # Unlike ONNX's, this plugin's thresholds include their own value.
    taken = rivals.survivors(max_output_boxes, _just_below(iou_threshold), _just_below(score_threshold))
    found, classes, positions = rivals.best(taken, max_output_boxes)
    count, *kept = rivals.outputs(found, classes, positions)
    if class_agnostic:
        classes = functions.apply("rem", positions, candidates.scores.shape[1])
    labels = functions.cast(functions.where(found, classes, 0), INT32)
    return [count, *(functions.cast(x, boxes.dtype) for x in kept), labels]


@plugin("BatchedNMS_TRT", "BatchedNMSDynamic_TRT")
def batched_nms(
    boxes: Value,
    scores: Value,
    *,
    topK: int,
    keepTopK: int,
    scoreThreshold: float,
    iouThreshold: float,
    backgroundLabelId: int = -1,
    isNormalized: bool = True,
    clipBoxes: bool = True,
    caffeSemantics: bool = True,
    **ignored: object,
) -> list[Value]:
    given = _by_class(boxes, scores, backgroundLabelId)
    # In pixels, Caffe counts both ends of a side.
    margin = int(caffeSemantics and not isNormalized)
    found, labels, positions = given.detections(topK, keepTopK, iouThreshold, scoreThreshold, margin)
    total, kept, kept_scores = given.outputs(found, labels, positions)
    floats = (functions.clip(kept, 0, 1) if clipBoxes else kept, kept_scores, functions.where(found, labels, -1))
    return [total, *(functions.cast(x, boxes.dtype) for x in floats)]


@plugin("TRTBatchedNMS")
def mmdeploy_batched_nms(
    boxes: Value,
    scores: Value,
    *,
    topk: int,
    keep_topk: int,
    score_threshold: float,
    iou_threshold: float,
    background_label_id: int = -1,
    clip_boxes: bool = True,
    **ignored: object,
) -> list[Value]:
    """Boxes with their scores, labels, and each box's place among the boxes of all classes."""
    given = _by_class(boxes, scores, background_label_id)
    found, labels, positions = given.detections(topk, keep_topk, iou_threshold, score_threshold)
    _, kept, kept_scores = given.outputs(found, labels, positions)
    rows = shaping.concat([functions.clip(kept, 0, 1) if clip_boxes else kept, shaping.unsqueeze(kept_scores, 2)], 2)
    places = positions if given.boxes.shape[1] == 1 else labels * given.boxes.shape[2] + positions
    integers = (functions.cast(functions.where(found, x, -1), INT32) for x in (labels, places))
    return [functions.cast(rows, boxes.dtype), *integers]
