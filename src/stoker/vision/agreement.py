"""How many of a reference's boxes an engine finds again, and how many are new."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

import numpy as np

from stoker.ir.dtypes import Array

WIDEST_TIE = 0.05
"""How near to the threshold a score may lie in 8 bits, and fall either way."""
_SAME_OBJECT = 0.5
"""The least IoU of a box that is found again, as in Pascal VOC and COCO's AP50."""
_LEAST_SIDE = 1e-3
"""So that a box that is clipped to nothing still matches itself."""


@dataclass(frozen=True)
class Agreement:
    """Counts of boxes. A box is a near tie if a small change of its score takes it off the list."""

    reference: int = 0
    found: int = 0
    new: int = 0
    missed_near_ties: int = 0
    new_near_ties: int = 0
    score_gaps: float = 0.0
    """The sum of the differences in score, over the boxes that were found again."""
    overlaps: float = 0.0
    """Likewise, the sum of their IoU."""

    @classmethod
    def total(cls, parts: Iterable[Agreement]) -> Agreement:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    @property
    def wrong(self) -> int:
        """The missed boxes or the new ones, whichever are more, without near ties."""
        return max(self.reference - self.found - self.missed_near_ties, self.new - self.new_near_ties)

    @property
    def error(self) -> float:
        return self.wrong / max(self.reference, 1)

    def to_json(self) -> dict[str, int]:
        counts = {"reference": self.reference, "found": self.found, "new": self.new}
        return counts | {"near_ties": self.missed_near_ties + self.new_near_ties}

    def __str__(self) -> str:
        ties = self.missed_near_ties + self.new_near_ties
        share = f" ({self.found / self.reference:.1%})" if self.reference else ""
        text = f"{self.found} of {self.reference} boxes found again{share}, {self.new} new"
        return text + (f"; {ties} of the missed and new lie at the threshold" if ties else "")


def agreement(got: Mapping[str, Array], want: Mapping[str, Array], threshold: float, margin: float) -> Agreement:
    """Of two engines' outputs. Scores within `margin` of the threshold, or of a full list's last, are near ties."""

    def in_image(image: int) -> Agreement:
        (boxes, scores, classes), (wanted_boxes, wanted_scores, wanted_classes) = (
            [side[name][image, : max(side["count"][image], 0)] for name in ("boxes", "scores", "classes")]
            for side in (got, want)
        )
        is_new, is_missed, gaps, overlaps = np.ones(len(boxes), bool), np.ones(len(wanted_boxes), bool), 0.0, 0.0
        for at, box in enumerate(wanted_boxes if len(boxes) else ()):
            each = np.where(is_new & (classes == wanted_classes[at]), np.nan_to_num(_overlaps(box, boxes)), 0)
            if each[best := int(each.argmax())] >= _SAME_OBJECT:
                is_new[best] = is_missed[at] = False
                gaps, overlaps = gaps + abs(float(scores[best] - wanted_scores[at])), overlaps + float(each[best])
        doubtful = max(threshold, got["scores"][image, -1], want["scores"][image, -1]) + margin
        counts = (~is_missed, is_new, is_missed & (wanted_scores <= doubtful), is_new & (scores <= doubtful))
        found, new, missed_ties, new_ties = (int(flags.sum()) for flags in counts)
        return Agreement(len(wanted_boxes), found, new, missed_ties, new_ties, gaps, overlaps)

    return Agreement.total(map(in_image, range(len(want["count"]))))


def _overlaps(box: Array, others: Array) -> Array:
    def area(low: Array, high: Array) -> Array:
        return np.asarray(np.maximum(high - low + _LEAST_SIDE, 0).prod(-1))

    shared = area(np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:]))
    return np.asarray(shared / (area(box[:2], box[2:]) + area(others[:, :2], others[:, 2:]) - shared))
