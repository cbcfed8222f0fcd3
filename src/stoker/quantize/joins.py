"""Finds the tensors that hold parts of very different ranges, such as boxes and scores. No one scale suits them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

MOST_RATIO = 8
"""A part whose range is smaller than its scale's by more than this keeps fewer than 16 of a byte's 127 steps."""

JOINS = frozenset({"Concat", "Where", "ScatterND", "ScatterElements", "Scatter"})
SUMS = frozenset({"Add", "Sum", "Sub", "Max", "Min"})
_KEEP_PARTS_APART = SUMS | {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Cast", "Dropout", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherND", "GatherElements", "Pad", "Resize", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "HardSwish", "Clip", "Abs", "Neg", "Mul", "Div"),
}


@dataclass(frozen=True)
class Step:
    """A node, with the float tensors that it reads and writes at run time."""

    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    is_final: bool = False
    """Whether no later layer sums over its channels, so that each of them reaches an output as it is."""
    gains: Sequence[float] = ()
    """The factors, or filters' norms, by which it scales its channels."""


def is_lopsided(peaks: Iterable[float]) -> bool:
    """Zero is exact on any scale, so it does not count."""
    others = [peak for peak in peaks if peak > 0]
    return bool(others) and max(others) > MOST_RATIO * min(others)


def mixed_tensors(steps: Iterable[Step], ranges: Mapping[str, float]) -> dict[str, str]:
    """Each such tensor, with the name of the node that joined its parts."""
    found: dict[str, str] = {}
    least: dict[str, float] = {}
    for step in steps:
        # Within a network a sum's small term is a small matter, but Pad and Add may also spell an output's Concat.
        joins = step.op in JOINS or (step.is_final and step.op in SUMS)
        peaks = [known[name] for name in step.inputs for known in (ranges, least) if known.get(name)]
        causes = [found[name] for name in step.inputs if name in found]
        keeps = step.op in _KEEP_PARTS_APART and len(causes) == len(step.inputs)
        if causes and (joins or keeps or step.is_final):
            found.update(dict.fromkeys(step.outputs, causes[0]))
        elif (joins and is_lopsided(peaks)) or (step.is_final and is_lopsided(step.gains)):
            found.update(dict.fromkeys(step.outputs, step.name))
        elif peaks and (step.op in JOINS or not least.keys().isdisjoint(step.inputs)) and (joins or _arranges(step)):
            least.update(dict.fromkeys(step.outputs, min(peaks)))
    return found


def _arranges(step: Step) -> bool:
    return step.op in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity")
