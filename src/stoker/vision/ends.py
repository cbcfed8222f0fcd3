"""An engine's two ends around its model: joining them to the graph, recording them, and evaluating them in NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from stoker.files.fitting import FRAME, Fitting
from stoker.ir import functions, shaping
from stoker.ir.dtypes import UINT8, Array
from stoker.ir.evaluate import evaluate
from stoker.ir.graph import Graph, Model, Origin, Value
from stoker.ir.sizes import Size, Symbol
from stoker.ir.trace import Trace, originating, placeholder, retrace
from stoker.vision.boxes import OUTPUTS, Columns, Head, detect, per_corner
from stoker.vision.frames import LONGEST_SIDE, Frames, PictureInput, fitted
from stoker.vision.selection import Selection

Bounds: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The least, the usual and the greatest shape."""


@dataclass(frozen=True)
class Ends:
    picture: PictureInput | None
    frames: Frames | None = None
    head: Head | None = None
    selection: Selection = dataclasses.field(default_factory=Selection)
    frame_shapes: tuple[Bounds | None, ...] = ()
    """What each of the build's profiles says of the frame."""
    gives_input: bool = False
    """Whether the model's input is an output too."""

    def for_calibration(self) -> Ends | None:
        return dataclasses.replace(self, head=None, gives_input=True) if self.frames else None

    def engine_names(self, names: Sequence[str], outputs: Collection[str]) -> list[str]:
        """The engine's inputs and outputs, for a model that has these. Those that the head reads must be among them."""
        if self.frames and self.picture:
            names = [FRAME if name == self.picture.name else name for name in names]
        if self.head and {self.head.boxes.output, self.head.scores.output} <= set(outputs):
            names = [*(name for name in names if name not in outputs), *OUTPUTS]
        return list(names)

    def header(self) -> dict[str, Any]:
        entries = {
            "picture": self.picture and dataclasses.asdict(self.picture),
            "frames": self.frames and dataclasses.asdict(self.frames),
            "detect": self.head and {"head": dataclasses.asdict(self.head), **dataclasses.asdict(self.selection)},
        }
        return {key: entry for key, entry in entries.items() if entry}

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Ends:
        ends = cls(PictureInput(**header["picture"]) if "picture" in header else None)
        if frames := header.get("frames"):
            ends = dataclasses.replace(ends, frames=Frames(frames["format"], Fitting(**frames["fitting"])))
        if selection := dict(header.get("detect", {})):
            head: dict[str, Any] = {
                key: Columns(**x) if isinstance(x, dict) else x for key, x in selection.pop("head").items()
            }
            ends = dataclasses.replace(ends, head=Head(**head), selection=Selection(**selection))
        return ends


def attach(model: Model, ends: Ends) -> Model:
    inputs, before = dict(zip(model.input_names, model.graph.inputs, strict=True)), Graph((), (), ())
    graph, picture = model.graph, inputs[ends.picture.name] if ends.picture else None
    if ends.frames and ends.picture and picture is not None:
        with Trace() as trace, originating(Origin((f"({ends.frames.format} frames)",))):
            frame = _frame_for(picture, ends)
            given = shaping.with_shape(fitted(frame, ends.frames, ends.picture), picture.shape)
            before = trace.finish([frame], [given])
        given.names += picture.names
        graph = retrace(graph, lambda *_: None, given={picture: given})
        inputs = {FRAME if x is picture else name: frame if x is picture else x for name, x in inputs.items()}
    outputs = dict(zip(model.output_names, graph.outputs, strict=True))
    with Trace() as trace:
        trace.nodes += (*before.nodes, *graph.nodes)
        if ends.head is not None:
            with originating(Origin((f"({ends.head.name} boxes)",))):
                outputs = _boxes(inputs, outputs, ends)
        if ends.gives_input and ends.picture:
            outputs.setdefault(ends.picture.name, before.outputs[0])
        return Model(trace.finish(list(inputs.values()), list(outputs.values())), tuple(inputs), tuple(outputs))


def _frame_for(picture: Value, ends: Ends) -> Value:
    """Its batch is the model's, and so is a side that the model leaves free."""
    assert ends.picture is not None and ends.frames is not None
    own = dict(zip(ends.picture.axes, picture.shape, strict=True))
    is_nv12, limits = ends.frames.format == "nv12", [bounds for bounds in ends.frame_shapes if bounds]

    def side(axis: int, name: str, least: int, most: int) -> Size:
        if limits and all(ends.frame_shapes):
            least, most = min(bounds[0][axis] for bounds in limits), max(bounds[2][axis] for bounds in limits)
        return least if least == most else Symbol(name, least, most).size

    rows = side(1, "rows", 3, LONGEST_SIDE * 3 // 2) if is_nv12 else side(1, "height", 1, LONGEST_SIDE)
    width = side(2, "width", 1 + is_nv12, LONGEST_SIDE)
    shape = rows if ends.picture.height else own["H"], width if ends.picture.width else own["W"]
    return placeholder(UINT8, (own.get("N", 1), *shape, ends.frames.channels))


def _boxes(inputs: Mapping[str, Value], outputs: Mapping[str, Value], ends: Ends) -> dict[str, Value]:
    """From the engine's inputs, of which only the shapes count, and the model's outputs."""
    assert ends.head is not None
    picture, frames = ends.picture, ends.frames
    if picture is None:
        return detect(outputs, ends.head, ends.selection, None).outputs()
    if frames is None:
        own = dict(zip(picture.axes, inputs[picture.name].shape, strict=True))
        size = whole = own["H"], own["W"]
    else:
        size, whole = frames.input_size(inputs[FRAME], picture), frames.picture_size(inputs[FRAME])
    found = detect(outputs, ends.head, ends.selection, size)
    boxes = found.boxes
    if frames is not None:
        window = frames.window(inputs[FRAME], picture)
        gain = per_corner(*whole) / per_corner(window.height, window.width)
        boxes = (boxes - per_corner(window.top, window.left)) * gain
    return dataclasses.replace(found, boxes=functions.clip(boxes, 0, per_corner(*whole))).outputs()


def model_inputs(ends: Ends, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """What the model gets when the engine gets these."""
    if ends.frames is None or ends.picture is None:
        return dict(inputs)
    with Trace() as trace:
        frame = placeholder(UINT8, inputs[FRAME].shape)
        (array,) = evaluate(trace.finish([frame], [fitted(frame, ends.frames, ends.picture)]), [inputs[FRAME]])
    return {**{name: x for name, x in inputs.items() if name != FRAME}, ends.picture.name: array.copy()}


def engine_outputs(ends: Ends, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
    """What the engine should give for its `inputs`, if the model gives `outputs`."""
    if ends.head is None:
        return dict(outputs)
    with Trace() as trace:
        shapes, given = ({name: placeholder(x.dtype, x.shape) for name, x in end.items()} for end in (inputs, outputs))
        graph = trace.finish(list(given.values()), list(_boxes(shapes, given, ends).values()))
    return dict(zip(OUTPUTS, evaluate(graph, list(outputs.values())), strict=True))
