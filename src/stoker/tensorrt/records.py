"""What a network consists of. TensorRT's classes are views of these records, and hold no state of their own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.onnx.trial import Facts as Facts
from stoker.runtime.tensorrt import DataType, ILogger, LayerType, TensorFormat, TensorLocation
from stoker.runtime.tensorrt.layouts import LAYOUTS, Layout

from .names import layer_name, output_name


def reported_release() -> int:
    """The major release that scripts take this for. They may assign `__version__`."""
    return int(sys.modules["stoker.tensorrt"].__version__.split(".")[0])


class NetworkError(ModelError):
    """A network was put together in a way that has no meaning."""


@dataclass(eq=False)
class TensorRecord:
    name: str
    producer: LayerRecord | None = field(default=None, repr=False)
    declared: Facts | None = None  # For inputs, initializers and a parsed model's outputs.
    weights: ir.TensorProtocol | None = None
    dimension_names: dict[int, str] = field(default_factory=dict)
    boundary_type: DataType | None = None  # The type in which the caller gives or takes it, if that was changed.
    dynamic_range: tuple[float, float] | None = None
    allowed_formats: int = 1 << TensorFormat.LINEAR
    location: TensorLocation = TensorLocation.DEVICE
    is_broadcast: bool = False  # For an input that all rows of an implicit batch share.

    @property
    def format(self) -> TensorFormat:
        """The layout of an input or output."""
        for each in LAYOUTS:
            if self.allowed_formats >> int(each) & 1:
                return each
        raise NetworkError(
            f"allowed_formats of '{self.name}' has none of {', '.join(each.name for each in LAYOUTS)}, the layouts of "
            "Stoker's inputs and outputs. Allow one of them."
        )

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.format]

    @property
    def is_vectorised(self) -> bool:
        return any(self.allowed_formats >> int(each) & 1 for each in LAYOUTS) and self.layout.lanes > 1


@dataclass(eq=False)
class LayerRecord:
    """A parsed ONNX `node`, or else a layer of TensorRT's own, which its `kind` and `settings` define."""

    kind: LayerType
    name: str
    inputs: list[TensorRecord | None]
    outputs: list[TensorRecord] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    node: onnx.NodeProto | None = None
    captures: dict[str, TensorRecord] = field(
        default_factory=dict
    )  # What the node's subgraphs read, by its name there.
    construct: Construct | None = field(default=None, repr=False)
    precision: DataType | None = None
    output_types: dict[int, DataType] = field(default_factory=dict)
    metadata: str = ""

    def input(self, index: int) -> TensorRecord | None:
        return self.inputs[index] if 0 <= index < len(self.inputs) else None

    def required_input(self, index: int) -> TensorRecord:
        tensor = self.input(index)
        if tensor is None:
            raise NetworkError(f"Layer '{self.name}' lacks input {index}. Give it one with set_input({index}, tensor).")
        return tensor

    @property
    def sources(self) -> list[TensorRecord]:
        return [tensor for tensor in self.inputs if tensor is not None] + list(self.captures.values())


@dataclass(eq=False)
class Construct:
    """A loop or a conditional. Its body is whatever lies between its boundary layers."""

    name: str
    is_loop: bool
    boundaries: list[LayerRecord] = field(default_factory=list)

    def layers(self, *kinds: LayerType) -> list[LayerRecord]:
        return [layer for layer in self.boundaries if layer.kind in kinds]


@dataclass(eq=False)
class Network:
    logger: ILogger
    name: str = "Unnamed Network 0"
    strongly_typed: bool = False
    inputs: list[TensorRecord] = field(default_factory=list)
    outputs: list[TensorRecord] = field(default_factory=list)
    layers: list[LayerRecord] = field(default_factory=list)
    opsets: dict[str, int] = field(default_factory=dict)  # Those of the parsed nodes.
    metadata: dict[str, str] = field(default_factory=dict)
    weight_names: dict[tuple[int, int], str] = field(default_factory=dict)  # By `weights_identity`.
    facts: dict[TensorRecord, Facts | None] = field(default_factory=dict)  # A cache; producers precede their consumers.
    edited: bool = False  # Whether what the parsed model declared about its outputs may no longer hold.
    revision: int = 0
    # These two are known only at a build, which sets them on a copy.
    max_batch_size: int = 1  # Of an implicit batch.
    has_ranges: bool = False  # Whether INT8 is permitted, so that a conversion to it rounds to the tensor's range.

    def append(self, layer: LayerRecord, output_count: int = 1, title: str = "") -> LayerRecord:
        """Adds a layer, naming it and its outputs as TensorRT does where they have no names."""
        layer.name = layer.name or layer_name(layer.kind, len(self.layers), title)
        names = (output_name(layer.name, layer.kind, index, reported_release()) for index in range(output_count))
        layer.outputs = [TensorRecord(name, layer) for name in names]
        self.layers.append(layer)
        return layer

    def changed(self, tensors: Iterable[TensorRecord]) -> None:
        """Forgets what was known of these tensors, and of all that is computed from them."""
        self.edited = True
        self.revision += 1
        stale = {tensor for tensor in tensors if tensor in self.facts}
        if not stale:
            return
        for tensor in list(self.facts):
            layer = tensor.producer
            if tensor in stale or (layer and (layer.construct or not stale.isdisjoint(layer.sources))):
                stale.add(tensor)
                del self.facts[tensor]


def weights_identity(values: NDArray[Any]) -> tuple[int, int]:
    """TensorRT tells weights apart by their address and count."""
    return values.ctypes.data, values.size


Step = TypeVar("Step", bound="LayerRecord | Construct")


def in_dependency_order(roots: Iterable[Step], needs: Callable[[Step], Iterable[Step]]) -> list[Step]:
    """The roots and all that they need, each after its needs. Networks are too deep for recursion."""
    finished: dict[Step, None] = {}
    entered: set[Step] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        step, leaving = stack.pop()
        if leaving:
            finished[step] = None
        elif step not in finished:
            if step in entered:
                raise NetworkError(f"'{step.name}' depends on its own output. Use add_loop() for a recurrence.")
            entered.add(step)
            stack.append((step, True))
            stack.extend((need, False) for need in reversed(list(needs(step))))
    return list(finished)
