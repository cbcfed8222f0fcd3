"""An engine's outputs as people read them: labelled boxes, a classifier's best classes, or each output in brief."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stoker import Engine
from stoker.cli.console import plain, say, say_table
from stoker.files.fitting import Array, Window
from stoker.files.labels import label_of

Found: TypeAlias = dict[str, list[dict[str, Any]]]
"""Holds `detections`, or `top`, or nothing."""

_SHOWN_VALUES, _TOP = 6, 5


@dataclass(frozen=True)
class Placed:
    """A picture's height and width, and where it lies in the input that was made from it."""

    size: tuple[int, int]
    window: Window


def interpret(engine: Engine, labels: Sequence[str], outputs: Mapping[str, Array], placed: Placed | None) -> Found:
    """For a picture, boxes are in its own pixels. Any other input may be a batch, and then each has its `image`."""
    if "detect" in engine.header:
        key, images = "detections", [_boxes(outputs, at, labels, placed) for at in range(len(outputs["count"]))]
    elif (scores := _class_scores(outputs)) is not None and (placed or len(labels) == scores.shape[1]):
        key, images = "top", [_top(row, labels) for row in scores]
    else:
        return {}
    if placed or len(images) == 1:
        return {key: images[0]}
    return {key: [{"image": at, **item} for at, items in enumerate(images) for item in items]}


def _entry(labels: Sequence[str], number: int, score: float) -> dict[str, Any]:
    return {"label": label_of(labels, number), "class": number, "score": round(score, 6)}


def _boxes(
    outputs: Mapping[str, Array], image: int, labels: Sequence[str], placed: Placed | None
) -> list[dict[str, Any]]:
    boxes, scores, classes = (
        outputs[name][image, : outputs["count"][image]] for name in ("boxes", "scores", "classes")
    )
    boxes, scores = (np.nan_to_num(x).astype(np.float64) for x in (boxes, scores))
    if placed is not None:
        (height, width), window = placed.size, placed.window
        gains = [width / window.width, height / window.height] * 2
        boxes = np.clip((boxes - [window.left, window.top] * 2) * gains, 0, [width, height] * 2)
    rows = zip(classes.tolist(), scores.tolist(), boxes.round(2).tolist(), strict=True)
    return [{**_entry(labels, number, score), "box": box} for number, score, box in rows]


def _class_scores(outputs: Mapping[str, Array]) -> Array | None:
    """A row for each image, if the outputs are shaped as a classifier's."""
    array, *others = outputs.values() or [np.empty(0)]
    if others or "float" not in array.dtype.name or not array.size or not array.ndim:
        return None
    rows = np.atleast_2d(array).astype(np.float64)
    rows = rows.reshape(len(rows), -1)
    return rows if rows.shape[1] == max(np.atleast_2d(array).shape[1:]) > 1 and np.isfinite(rows).all() else None


def _top(scores: Array, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Logits go through a softmax."""
    if scores.min() < 0 or scores.max() > 1:
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    return [_entry(labels, int(at), float(scores[at])) for at in np.argsort(-scores, kind="stable")[:_TOP]]


def say_found(found: Found) -> None:
    for key, items in found.items():
        if key == "detections":
            say(f"{len(items) or 'No'} box{'es' * (len(items) != 1)}{':' if items else '.'}")
        if items:
            titles = [
                "Score",
                "Label",
                *["Left, top, right, bottom"] * (key == "detections"),
                *["Image"] * ("image" in items[0]),
            ]
            say_table(titles, list(map(_cells, items)))


def _cells(item: Mapping[str, Any]) -> list[str]:
    box = [", ".join(f"{x:.0f}" for x in item["box"])] if "box" in item else []
    return [f"{item['score']:.3f}", plain(item["label"]), *box, *([str(item["image"])] if "image" in item else [])]


def summary(name: str, array: Any) -> dict[str, Any]:
    numbers = array.reshape(-1) if array.dtype.kind in "iub" else array.astype(np.float64).reshape(-1)
    finite = numbers[np.isfinite(numbers)]
    first = [x if math.isfinite(x) else str(x) for x in numbers[:_SHOWN_VALUES].tolist()]
    facts = {"name": name, "dtype": array.dtype.name, "shape": array.shape, "first": first}
    facts["not_finite"] = numbers.size - finite.size
    if finite.size:
        facts |= {"min": finite.min().item(), "max": finite.max().item(), "mean": float((finite / finite.size).sum())}
    return facts


def say_summary(output: Mapping[str, Any]) -> None:
    def brief(number: Any) -> str:
        return f"{number:.5g}" if isinstance(number, float) else str(number)

    facts = [f"{key} {brief(output[key])}" for key in ("min", "max", "mean") if key in output]
    facts += [f"{output['not_finite']} NaN or infinite"] if output["not_finite"] else []
    say(f"{output['name']}: {output['dtype']}{list(output['shape'])}  {', '.join(facts)}".rstrip())
    more = ", ..." if math.prod(output["shape"]) > _SHOWN_VALUES else ""
    say(f"  [{', '.join(map(brief, output['first']))}{more}]")
