"""An immutable view of the source graph with its constants folded, so that trying a rewrite needs no undoing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

DLA = "DLA"
GPU = "GPU"
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


@dataclass(frozen=True, eq=False)
class PlanTensor:
    """`sizes` has None for a free axis, and is None when even the rank is unknown."""

    name: str
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...] | None
    constant: np.ndarray | None = None

    @property
    def static(self) -> bool:
        return self.sizes is not None and None not in self.sizes

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The sizes, with a free axis counted as 1."""
        return tuple(1 if size is None else size for size in self.sizes or ())

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def batch(self) -> int:
        """The DLA's batch: everything before the last three axes, or the first axis of a smaller tensor."""
        return prod(self.shape[: max(1, self.rank - 3)])


@dataclass(frozen=True, eq=False)
class PlanLayer:
    """One operation, whose attributes mean what they do in `opset`. Constant `axes` and `split` are attributes.

    `source` names the node of the user's model that it computes. An adapter only carries data into or out of a
    rewritten form. `captured` holds what the bodies of an If or Loop read from outside.
    """

    name: str
    op: str
    inputs: tuple[PlanTensor | None, ...]
    outputs: tuple[PlanTensor, ...]
    attributes: Mapping[str, Any]
    opset: int
    source: str
    pin: str | None = None
    adapter: bool = False
    domain: str = ""
    captured: tuple[PlanTensor, ...] = ()

    @cached_property
    def operands(self) -> tuple[PlanTensor, ...]:
        return (*(tensor for tensor in self.inputs if tensor is not None), *self.captured)

    @cached_property
    def variables(self) -> tuple[PlanTensor, ...]:
        return tuple(tensor for tensor in self.operands if tensor.constant is None)

    @property
    def x(self) -> PlanTensor:
        return self.operands[0]

    @property
    def y(self) -> PlanTensor:
        return self.outputs[0]

    def constant(self, index: int) -> np.ndarray | None:
        """The value of an input, or None when it is absent or computed at run time."""
        tensor = self.inputs[index] if index < len(self.inputs) else None
        return None if tensor is None else tensor.constant

    def axis(self, default: int) -> int:
        return int(self.attributes.get("axis", default)) % max(1, self.x.rank)

    def reduced_axes(self) -> list[int]:
        if self.op.startswith("Global"):
            return list(range(2, self.x.rank))
        everything = [] if self.attributes.get("noop_with_empty_axes") else range(self.x.rank)
        return sorted(axis % self.x.rank for axis in self.attributes.get("axes") or everything)


@dataclass(frozen=True, eq=False)
class Network:
    """Layers in an order in which they can run."""

    layers: tuple[PlanLayer, ...]
    inputs: tuple[PlanTensor, ...]
    outputs: tuple[PlanTensor, ...]
    opset: int
    metadata: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitudes, by tensor name, that Q/DQ nodes gave before they were removed."""

    @cached_property
    def producer(self) -> dict[PlanTensor, PlanLayer]:
        return {tensor: layer for layer in self.layers for tensor in layer.outputs}

    @cached_property
    def consumers(self) -> dict[PlanTensor, list[PlanLayer]]:
        found = defaultdict(list)
        for layer in self.layers:
            for tensor in layer.variables:
                found[tensor].append(layer)
        return found

    def before(self, layer: PlanLayer) -> list[PlanLayer]:
        return [self.producer[tensor] for tensor in layer.variables if tensor in self.producer]

    def after(self, layer: PlanLayer) -> list[PlanLayer]:
        return [consumer for tensor in layer.outputs for consumer in self.consumers[tensor]]


def live_layers(layers: Iterable[PlanLayer], outputs: Iterable[PlanTensor]) -> tuple[PlanLayer, ...]:
    """The layers on which `outputs` depend."""
    needed = set(outputs)
    kept = []
    for layer in reversed(list(layers)):
        if not needed.isdisjoint(layer.outputs):
            needed.update(layer.variables)
            kept.append(layer)
    return tuple(reversed(kept))


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or pool, with `auto_pad` resolved. `pads` holds all starts, then all ends."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    @property
    def extent(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def attributes(self) -> dict[str, Any]:
        dilations = {"dilations": self.dilations} if max(self.dilations) > 1 else {}
        return {"kernel_shape": self.kernel, "strides": self.strides, "pads": self.pads, **dilations}


def window_of(layer: PlanLayer) -> Window:
    attributes = layer.attributes
    kernel = list(attributes.get("kernel_shape") or layer.operands[1].shape[2:])
    ones = [1] * len(kernel)
    pads = list(attributes.get("pads", [0] * 2 * len(kernel)))
    window = Window(kernel, list(attributes.get("strides", ones)), list(attributes.get("dilations", ones)), pads)
    mode = attributes.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME") and "output_shape" not in attributes:
        return window
    wide, narrow = (layer.y, layer.x) if layer.op == "ConvTranspose" else (layer.x, layer.y)
    extra = attributes.get("output_padding", [0] * len(kernel))
    totals = [
        max(0, (narrow.shape[2 + i] - 1) * window.strides[i] + window.extent[i] + extra[i] - wide.shape[2 + i])
        for i in range(len(kernel))
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return Window(kernel, window.strides, window.dilations, less + more if mode == "SAME_UPPER" else more + less)
