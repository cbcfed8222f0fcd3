"""From a detector's outputs to a list of boxes of fixed size, in primitives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.ops.detection import Candidates
from stoker.vision.selection import Selection

OUTPUTS = ("count", "boxes", "scores", "classes")

_ASSUMED_SIDE = 1 << 13
"""For a model that takes no picture, and so does not show how far its boxes reach."""


@dataclass(frozen=True)
class Columns:
    """Some of the numbers that an output has for each candidate. They run along `axis`, or there is just one."""

    output: str
    axis: int | None = -1
    start: int = 0
    count: int = 1

    def read(self, outputs: Mapping[str, Value]) -> Value:
        """As float32 `[image, candidate, column]`."""
        x = outputs[self.output]
        x = shaping.unsqueeze(x, -1) if self.axis is None else shaping.move_axis(x, self.axis, -1)
        x = shaping.with_rank(shaping.narrow(x, -1, self.start, self.count), 3)
        return functions.cast(shaping.reshape(x, (x.shape[0], sizes.product(x.shape[1:-1]), self.count)), FLOAT32)


@dataclass(frozen=True)
class Head:
    """What a detector's outputs mean."""

    name: str
    box_format: str
    boxes: Columns
    scores: Columns
    objectness: Columns | None = None
    classes: Columns | None = None
    """If the model has chosen each candidate's class."""
    activation: str | None = None
    background: int | None = None
    """The column of scores that stands for no object: 0 or -1."""
    is_multi_label: bool = False
    """Whether a candidate competes in every class, and not only in its best."""
    needs_nms: bool = True


@dataclass(frozen=True)
class Detections:
    """Each `[image, slot]`, best first. `boxes` are corners in the pixels of the model's input."""

    is_found: Value
    boxes: Value
    scores: Value
    classes: Value

    def outputs(self) -> dict[str, Value]:
        count = shaping.squeeze(functions.reduce("add", functions.cast(self.is_found, INT32), [1]), 1)
        boxes = functions.where(shaping.unsqueeze(self.is_found, 2), self.boxes, 0)
        classes = functions.where(self.is_found, functions.cast(self.classes, INT32), -1)
        return dict(zip(OUTPUTS, (count, boxes, functions.where(self.is_found, self.scores, 0), classes), strict=True))


def per_corner(vertical: Size, horizontal: Size) -> Value:
    """What applies to a box's four coordinates, given what applies to its rows and to its columns."""
    along = shaping.indexed((4,), lambda at: sizes.select(at % 2, vertical, horizontal), INT32)
    return functions.cast(along, FLOAT32)


def detect(
    outputs: Mapping[str, Value], head: Head, selection: Selection, size: tuple[Size, Size] | None
) -> Detections:
    """`size` is the height and width of the model's input."""
    boxes, scores = _corners(head.boxes.read(outputs), head.box_format), _scores(outputs, head)
    if size is not None and head.box_format.endswith("-normalized"):
        boxes = boxes * per_corner(*size)
    class_count, classes = head.scores.count, None
    if head.classes is not None:
        classes = functions.cast(head.classes.read(outputs), INT64)
    elif scores.shape[2] != 1 and (not head.is_multi_label or (head.needs_nms and selection.class_agnostic)):
        scores, classes = functions.reduce("max", scores, [2]), functions.arg_extreme("max", scores, 2)
    if head.objectness is not None:
        scores = scores * head.objectness.read(outputs)
    if not sizes.at_most(1, scores.shape[1]):
        # A model's own NMS may leave nothing, and the empty slots must still have a candidate to point at.
        boxes, scores = (shaping.pad(x, (0, 0, 0), (0, 1, 0)) for x in (boxes, scores))
        classes = None if classes is None else shaping.pad(classes, (0, 0, 0), (0, 1, 0))
    rivals = boxes
    if head.needs_nms and classes is not None and not selection.class_agnostic:
        rivals = _apart_by_class(boxes, classes, class_count, sizes.maximum(*size) if size else _ASSUMED_SIDE)
    candidates = Candidates(shaping.unsqueeze(rivals, 1), shaping.move_axis(scores, 2, 1))
    is_found, column, position = _best(candidates, selection, needs_nms=head.needs_nms)
    image = shaping.iota(position.shape, 0)
    return Detections(
        is_found,
        shaping.gather(boxes, *(shaping.unsqueeze(x, 2) for x in (image, position)), shaping.iota((4,), 0)),
        shaping.gather(scores, image, position, column),
        (column if classes is None else shaping.gather(classes, image, position, column)) + int(head.background == 0),
    )


def _corners(boxes: Value, box_format: str) -> Value:
    """One expression for all four, which a concatenation would spread over several kernels."""
    order = box_format.removesuffix("-normalized")
    swap = int(order == "yxyx")
    first, second = (
        shaping.remap_axis(shaping.narrow(boxes, 2, start, 2), 2, 4, lambda at: (at + swap) % 2) for start in (0, 2)
    )
    if order == "cxcywh":
        return first + functions.absolute(second) * np.array([-0.5, -0.5, 0.5, 0.5], FLOAT32)
    is_low = shaping.indexed((4,), lambda at: sizes.less(at, 2), BOOL)
    return functions.where(is_low, functions.minimum(first, second), functions.maximum(first, second))


def _scores(outputs: Mapping[str, Value], head: Head) -> Value:
    scores = head.scores.read(outputs)
    if head.activation is not None:
        scores = functions.softmax(scores, [2]) if head.activation == "softmax" else functions.sigmoid(scores)
    if head.background is not None:
        scores = shaping.narrow(scores, 2, int(head.background == 0), head.scores.count - 1)
    return scores


def _apart_by_class(boxes: Value, classes: Value, class_count: int, side: Size) -> Value:
    """Each class in a cell of its own, so that one pass of NMS serves all, and leaves the boxes best first.

    The cells form a square, and not the usual diagonal, which would cost the last classes most of their digits.
    """
    across = math.isqrt(class_count - 1) + 1
    is_vertical = shaping.indexed((4,), lambda at: at % 2, BOOL)
    number = functions.cast(classes, INT32)
    cell = functions.where(is_vertical, number / across, functions.apply("rem", number, across))
    return functions.clip(boxes, -side, 2 * side) + functions.cast(cell, FLOAT32) * (4 * side)


def _best(candidates: Candidates, selection: Selection, *, needs_nms: bool) -> tuple[Value, Value, Value]:
    """For each slot: whether it is filled, the column of its score, and its candidate."""
    most, floor = selection.max_boxes, selection.score_threshold
    if not needs_nms:
        return candidates.best(
            functions.where(candidates.scores > floor, shaping.iota(candidates.scores.shape, 2), -1), most
        )
    taken = candidates.survivors(most, selection.iou_threshold, floor)
    if taken.shape[1] != 1:
        return candidates.best(taken, most)
    batch, _, slots = taken.shape
    taken = shaping.with_shape(shaping.pad(shaping.squeeze(taken, 1), (0, 0), (0, most - slots), -1), (batch, most))
    position = functions.clip(taken, 0, candidates.scores.shape[2] - 1)
    return taken >= 0, functions.as_value(0, INT64), position
