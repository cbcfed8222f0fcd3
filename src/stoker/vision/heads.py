"""Tells which head a detector has. Where the evidence leaves more than one, it asks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.errors import OptionError
from stoker.ir.dtypes import FLOATS, Array
from stoker.ir.graph import TensorType
from stoker.vision.boxes import Columns, Head

_MEANINGS = {
    "yolov5": "a box, its objectness and a score for each class",
    "yolov8": "a box and a score for each class",
    "end-to-end": "a box, its score and its class, with no need of NMS",
    "detr": "logits for a softmax whose last class is no object",
    "rt-detr": "a sigmoid for each class, with no need of NMS",
    "ssd": "scores whose first class is the background",
}
_STRIDES, _ANCHORS = (4, 8, 16, 32, 64), 3
_LONG_AXIS = 8
"""A last axis that is so many times as long as the one before it runs over candidates, and not over classes."""
_LARGEST_NORMALIZED = 2
_REFINING = re.compile("GridSample|Deform|TopK|^Log$")
"""The DETRs that refine reference boxes, which takes these operators, are trained with a sigmoid for each class."""


@dataclass(frozen=True)
class Evidence:
    """`outputs` are for an input of this height and width. `probe` gives their values for noise, which takes time."""

    outputs: Mapping[str, TensorType]
    size: tuple[int, int] | None
    is_channels_last: bool
    label_count: int
    metadata: Mapping[str, str]
    operators: Collection[str]
    probe: Callable[[], Mapping[str, Array]]

    def __str__(self) -> str:
        return ", ".join(f"'{name}' {type_}" for name, type_ in self.outputs.items())

    @property
    def refines_boxes(self) -> bool:
        return any(map(_REFINING.search, self.operators))

    def values(self, columns: Columns) -> Array:
        """A row for each candidate."""
        array = np.moveaxis(self.probe()[columns.output].astype(np.float64), columns.axis or -1, -1)
        return array.reshape(-1, array.shape[-1])[:, columns.start : columns.start + columns.count]


def find_head(evidence: Evidence, name: str | None, box_format: str | None) -> Head:
    """`name` and `box_format` are the user's answers, if there are any."""
    if (task := evidence.metadata.get("task")) in ("classify", "obb"):
        raise OptionError(f"the model's task is '{task}', which gives no upright boxes. Leave out detect (--detect).")
    heads = _listed(evidence, box_format) or _paired(evidence, name, box_format) or _packed(evidence, name, box_format)
    fitting = [head for head in heads if name in (None, head.name)]
    if len(fitting) > 1:
        choices = "".join(f"\n    --head {head.name}: {_MEANINGS[head.name]}" for head in fitting)
        hint = "" if evidence.label_count else " The classes' names (--labels FILE) may settle it too."
        raise OptionError(
            f"the layout of the model's outputs, {evidence}, is in doubt.\n"
            f"  Say which it is with --head (head= in Python).{hint}{choices}"
        )
    if not fitting:
        kind = f"the head '{name}'" if name else "any detector's head that Stoker knows"
        counted = f" with {evidence.label_count} classes, as its labels have" if evidence.label_count else ""
        raise OptionError(
            f"the model's outputs, {evidence}, do not fit {kind}{counted}.\n"
            f"  Check --head and --labels, and export the model with decoded boxes. The heads: {', '.join(_MEANINGS)}."
        )
    return fitting[0]


def _measured_format(evidence: Evidence, boxes: Columns, orders: Sequence[str] = ("xyxy", "cxcywh")) -> str:
    """The first of these orders that the model's boxes bear out, in the unit that they show."""
    rows = evidence.values(boxes)
    rows = rows[np.isfinite(rows).all(1) & rows.any(1)]
    is_valid = {"xyxy": (rows[:, 2:] >= rows[:, :2]).all(1), "cxcywh": (rows[:, 2:] >= 0).all(1)}
    for order in orders if len(rows) else ():
        if is_valid[order].mean() > 0.95:
            return order + "-normalized" * bool(np.median(np.abs(rows).max(1)) <= _LARGEST_NORMALIZED)
    reason = "holds neither corners nor centres with sizes" if len(rows) else "is empty on a trial input"
    raise OptionError(
        f"the format of the boxes in the output '{boxes.output}' is in doubt: it {reason}.\n"
        "  If they are offsets from anchors or from a grid, export the model with its boxes decoded. If not, give "
        "--box-format (box_format= in Python), such as xyxy for corners in pixels."
    )


# Boxes, scores and classes in outputs of their own, as after a model's own NMS


def _listed(evidence: Evidence, box_format: str | None) -> list[Head]:
    for name, type_ in evidence.outputs.items():
        if len(type_.shape) not in (2, 3) or type_.shape[-1] not in (4, 5):
            continue
        rest = {key: x for key, x in evidence.outputs.items() if len(x.shape) == len(type_.shape) - 1}
        rest = {key: x for key, x in rest.items() if _may_equal(x.shape[-1], type_.shape[-2])}
        classes = [key for key, x in rest.items() if x.dtype not in FLOATS or re.search("class|label", key, re.I)]
        scores = [Columns(key, None) for key in rest if key not in classes]
        scores = scores or [Columns(name, start=4)] * (type_.shape[-1] == 5)
        if len(classes) == len(scores) == 1:
            boxes = Columns(name, count=4)
            # TensorFlow's Object Detection API puts rows first, which no measurement would show.
            known = "yxyx-normalized" if name.startswith("detection_boxes") and evidence.is_channels_last else None
            form = box_format or known or _measured_format(evidence, boxes, ["xyxy"])
            return [Head("end-to-end", form, boxes, scores[0], classes=Columns(classes[0], None), needs_nms=False)]
    return []


def _may_equal(first: object, second: object) -> bool:
    return first == second or not (isinstance(first, int) or isinstance(second, int))


# Boxes in one output, and a score for each class in another


def _pairs(evidence: Evidence) -> Iterator[tuple[Columns, Columns]]:
    for (name, boxes), (other, scores) in itertools.permutations(evidence.outputs.items(), 2):
        shape = (*boxes.shape[:2], 4) if boxes.shape[2:] == (1, 4) else boxes.shape
        if len(shape) == len(scores.shape) == 3 and 4 in shape[1:] and scores.dtype in FLOATS:
            axis, count = (-1, shape[1]) if shape[2] == 4 else (-2, shape[2])
            for own in (axis, -3 - axis):
                if scores.shape[-3 - own] == count and isinstance(classes := scores.shape[own], int):
                    yield Columns(name, axis, count=4), Columns(other, own, count=classes)
                    break


def _paired(evidence: Evidence, name: str | None, box_format: str | None) -> list[Head]:
    pairs = list(_pairs(evidence))
    if len(pairs) > 1:
        pairs = [pair for pair in pairs if re.search("box|loc|det", pair[0].output, re.I)] or pairs
        pairs = [pair for pair in pairs if re.search("logit|score|conf|prob|label", pair[1].output, re.I)] or pairs
    if len(pairs) > 1:
        raise OptionError(
            f"it is in doubt which of the model's outputs, {evidence}, hold its boxes and its scores.\n"
            "  Export it with just those two, named 'boxes' and 'scores'."
        )
    if not pairs:
        return []
    ((boxes, scores),) = pairs
    if "logit" in scores.output and boxes.output == "pred_boxes" and name in (None, "detr", "rt-detr"):
        kind, form = "logits", box_format or "cxcywh-normalized"  # As DETR and all its descendants name them.
    else:
        kind = _kind_of_scores(evidence.values(scores))
        form = box_format or _measured_format(
            evidence, boxes, ["cxcywh"] if "detr" in (name or "") else ["xyxy", "cxcywh"]
        )
    softmax, sigmoid = ("softmax", "sigmoid") if kind == "logits" else (None, None)
    head = functools.partial(Head, box_format=form, boxes=boxes, scores=scores)
    heads = [
        head("detr", activation=softmax, background=-1, needs_nms=False),
        head("rt-detr", activation=sigmoid, is_multi_label=True, needs_nms=False),
        head("ssd", activation=softmax, background=0, is_multi_label=True),
        head("yolov8", activation=sigmoid),
    ]
    spare = scores.count - evidence.label_count if evidence.label_count else None
    heads = [
        each
        for each in heads
        if spare in (None, 0, int(each.background is not None)) and scores.count > (each.background is not None)
    ]
    if name is not None:
        return heads
    likely = _likely_pairs(evidence, kind, form, spare)
    return [each for each in heads if each.name in likely] or heads


def _kind_of_scores(rows: Array) -> str:
    if rows.min() < 0 or rows.max() > 1:
        return "logits"
    return "shares" if rows.shape[1] > 1 and np.allclose(rows.sum(1), 1, atol=1e-2) else "probabilities"


def _likely_pairs(evidence: Evidence, kind: str, box_format: str, spare_columns: int | None) -> Collection[str]:
    if kind == "logits" and box_format == "cxcywh-normalized":
        if evidence.refines_boxes:
            return ["rt-detr", "detr"] if spare_columns == 1 else ["rt-detr"]
        return ["rt-detr", "detr"] if spare_columns == 0 else ["detr"]
    if kind == "shares":
        return ["detr", "ssd"] if box_format.startswith("cxcywh") else ["ssd"]
    if kind == "probabilities" and box_format == "xyxy" and spare_columns != 1:
        return ["yolov8"]
    return _MEANINGS


# Everything in one output, as the YOLOs have it


def _cell_counts(size: tuple[int, int] | None, fewest_levels: int) -> set[int]:
    """How many cells a pyramid of feature maps may have."""
    cells = [math.prod(-(-side // stride) for side in size) for stride in _STRIDES] if size else []
    spans = itertools.combinations(range(len(cells) + 1), 2)
    return {sum(cells[start:stop]) for start, stop in spans if stop - start >= fewest_levels}


def _further_columns(evidence: Evidence) -> int:
    """Those that follow the scores: the coefficients of masks, or key points."""
    if match := re.fullmatch(r"\W*(\d{1,4})\W+(\d)\W*", evidence.metadata.get("kpt_shape", "")):
        return int(match[1]) * int(match[2])
    prototypes = [type_.shape[1] for type_ in evidence.outputs.values() if len(type_.shape) == 4]
    return prototypes[0] if len(prototypes) == 1 and isinstance(prototypes[0], int) else 0


def _packed_along(evidence: Evidence, output: str, axis: int) -> Iterator[Head]:
    width, labels = evidence.outputs[output].shape[axis], evidence.label_count
    if not isinstance(width, int):
        return
    width -= _further_columns(evidence)
    columns = functools.partial(Columns, output, axis)
    boxes = columns(0, 4)
    if width > 5 and labels in (0, width - 5):
        yield Head("yolov5", "cxcywh", boxes, columns(5, width - 5), objectness=columns(4))
    if width > 4 and labels in (0, width - 4):
        yield Head("yolov8", "cxcywh", boxes, columns(4, width - 4))
        yield Head("rt-detr", "cxcywh-normalized", boxes, columns(4, width - 4), needs_nms=False)
    if width == 6:
        yield Head("end-to-end", "xyxy", boxes, columns(4), classes=columns(5), needs_nms=False)


def _packed(evidence: Evidence, name: str | None, box_format: str | None) -> list[Head]:
    outputs = [key for key, type_ in evidence.outputs.items() if len(type_.shape) == 3 and type_.dtype in FLOATS]
    if len(outputs) != 1:
        return []
    (output,), shape = outputs, evidence.outputs[outputs[0]].shape
    # The shorter axis holds the columns, unless the labels show otherwise.
    axes = (-2, -1) if isinstance(shape[1], int) and isinstance(shape[2], int) and shape[1] < shape[2] else (-1, -2)
    along = ([head for head in _packed_along(evidence, output, axis) if name in (None, head.name)] for axis in axes)
    heads = next(filter(None, along), [])
    if name is None and heads:
        likely = _likely_packed(evidence, heads, shape)
        heads = [head for head in heads if head.name in likely] or heads
    if len(heads) != 1:
        return heads
    (head,) = heads
    assert head.boxes.axis is not None
    # YOLOX leaves its grid to the application, and converters to TensorFlow normalise the boxes.
    may_be_raw = head.name == "yolov5" and shape[-3 - head.boxes.axis] in _cell_counts(evidence.size, 2)
    is_unusual = head.name == "end-to-end" and "GridSample" in evidence.operators
    if box_format is None and (may_be_raw or is_unusual or evidence.is_channels_last):
        orders = ["xyxy", "cxcywh"] if is_unusual else [head.box_format.removesuffix("-normalized")]
        box_format = _measured_format(evidence, head.boxes, orders)
    return [dataclasses.replace(head, box_format=box_format or head.box_format)]


def _likely_packed(evidence: Evidence, heads: Sequence[Head], shape: Sequence[object]) -> Collection[str]:
    names, axis = {head.name for head in heads}, heads[0].boxes.axis or -1
    width, count = shape[axis], shape[-3 - axis]
    says_so = evidence.metadata.get("end2end", "").lower() == "true" or "'nms': True" in evidence.metadata.get(
        "args", ""
    )
    if "end-to-end" in names and says_so:
        return ["end-to-end"]
    if "GridSample" in evidence.operators:
        return ["rt-detr", "end-to-end"]
    if "end-to-end" in names and not {"TopK", "NonMaxSuppression"}.isdisjoint(evidence.operators):
        return ["end-to-end"]
    # A short list may by chance be as long as one map has cells.
    cells = _cell_counts(evidence.size, 2 if "end-to-end" in names else 1)
    is_anchored = isinstance(count, int) and count / _ANCHORS in cells
    if axis == -1:
        if is_anchored and count not in cells:
            return ["yolov5"] if "yolov5" in names else ["yolov8"]
        return ["yolov5", "yolov8"] if count in cells else names - {"rt-detr"} if evidence.label_count else names
    is_long = isinstance(count, int) and isinstance(width, int) and count >= _LONG_AXIS * width
    if count in cells or (is_long and not is_anchored) or (evidence.label_count and "yolov8" in names):
        return ["yolov8"]
    return names - {"rt-detr"}
