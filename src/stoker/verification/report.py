"""What `stoker.verify` finds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.vision.agreement import Agreement


@dataclass(frozen=True)
class Comparison:
    """One output against onnxruntime's. It passes if `error`, which is in the terms of `measure`, is within `limit`."""

    name: str
    passed: bool
    measure: str
    error: float
    limit: float
    cosine: float | None = None
    top_1: float | None = None
    """The share of rows whose greatest element is in the same place."""
    top_5: float | None = None
    """The share of each row's five greatest that are among the reference's."""


@dataclass(frozen=True)
class Run:
    """One set of inputs."""

    label: str
    shapes: Mapping[str, tuple[int, ...]]
    outputs: tuple[Comparison, ...]
    detections: Agreement | None = None

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


@dataclass(frozen=True)
class Fault:
    """The first source node that goes wrong. `nodes` are those fused with it, which the engine computes as one."""

    node: str
    operator: str
    tensor: str
    nodes: tuple[str, ...]
    cause: str
    """One of "overflow", "saturation", "rounding", "wrong result" and "invalid input"."""
    detail: str
    cure: str
    saved: str | None = None


@dataclass(frozen=True)
class Report:
    """It is true if every run passed."""

    device: str
    precision: str
    runs: tuple[Run, ...]
    fault: Fault | None
    evaluated: tuple[str, ...] = ()
    """The operators that onnxruntime lacks, for which Stoker's own definitions were evaluated in NumPy."""
    overall: tuple[Comparison, ...] = ()
    """What is judged over all runs together, as a detector's boxes are."""
    reference: str = "onnxruntime"

    @property
    def passed(self) -> bool:
        return all(run.passed for run in self.runs) and all(each.passed for each in self.overall)

    @property
    def detections(self) -> Agreement | None:
        """For an engine that detects: how many boxes the `reference` has, and how many are `found` again and `new`."""
        parts = [run.detections for run in self.runs if run.detections is not None]
        return Agreement.total(parts) if parts else None

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in fields}

        document = {"passed": self.passed, **dataclasses.asdict(self, dict_factory=plain)}
        counts = [self.detections, *(run.detections for run in self.runs)]
        for entry, boxes in zip((document, *document["runs"]), counts, strict=True):
            entry["detections"] = boxes and boxes.to_json()
        return document

    def __str__(self) -> str:
        lines = []
        for run in self.runs:
            shapes = ", ".join(f"{name} {list(shape)}" for name, shape in run.shapes.items())
            lines += [f"{run.label}: {shapes}", *map(_describe, run.outputs)]
            lines += [f"  {run.detections}"] if run.detections else []
        if (total := self.detections) is not None:
            lines += [f"In all: {total}.", *map(_describe, self.overall)]
            if not total.reference:
                lines.append("The model finds nothing in these inputs, so its layers were checked one by one instead.")
                lines.append("  To compare boxes, give pictures of what it detects, with --samples FOLDER.")
        verdict = "matches" if self.passed else "does NOT match"
        lines.append(f"The {self.precision} engine on {self.device} {verdict} {self.reference}.")
        if self.evaluated:
            lines.append(
                f"onnxruntime cannot run {', '.join(self.evaluated)}, so Stoker's own definitions stood in, evaluated "
                "in NumPy. That checks their kernels, but not their meaning."
            )
        if fault := self.fault:
            lines.append(f"The first node to go wrong is '{fault.node}' ({fault.operator}): {fault.cause}.")
            lines.append(f"  {fault.detail}")
            if len(fault.nodes) > 1:
                lines.append(f"  It is computed together with: {', '.join(n for n in fault.nodes if n != fault.node)}.")
            lines.append(f"  {fault.cure}")
            if fault.saved:
                lines.append(f"  A small model that shows it is in '{fault.saved}', with its inputs beside it.")
        return "\n".join(lines)


def _describe(output: Comparison) -> str:
    figures = [f"{output.measure} {output.error:.2g} (limit {output.limit:.2g})"]
    if output.cosine is not None:
        figures.append(f"cosine {output.cosine:.6f}")
    if output.top_1 is not None and output.top_5 is not None:
        figures.append(f"top-1 agreement {output.top_1:.0%}, top-5 {output.top_5:.0%}")
    return f"  {'ok  ' if output.passed else 'FAIL'} {output.name}: {', '.join(figures)}"
