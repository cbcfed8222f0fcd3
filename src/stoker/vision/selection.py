"""The limits on a detector's list. A build's options hold them, so this imports nothing of the compiler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Selection:
    """Which boxes are kept."""

    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_boxes: int = 300
    class_agnostic: bool = False
