"""The step of a build that settles what the engine does around the model: `frames` before it, and `detect` after it."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir

from stoker.compiler.options import BuildOptions
from stoker.compiler.profiles import Profile, read_profiles, read_range
from stoker.errors import OptionError
from stoker.files.fitting import FRAME
from stoker.files.labels import labels_in
from stoker.ir import sizes
from stoker.ir.dtypes import Array
from stoker.ir.evaluate import EvaluationError, evaluate
from stoker.ir.graph import Model
from stoker.onnx.describing import declarations_of, metadata_of
from stoker.onnx.importer import survey
from stoker.onnx.inputs import declared_shape, graph_inputs
from stoker.onnx.problems import error_for
from stoker.quantize.samples import samples_for
from stoker.vision.boxes import Head
from stoker.vision.ends import Bounds, Ends, attach
from stoker.vision.frames import Frames, PictureInput
from stoker.vision.heads import Evidence, find_head
from stoker.vision.inputs import find_picture, with_full_mask

_USUAL_FRAME, _USUAL_INPUT = (1080, 1920), 640
_log = logging.getLogger("stoker")


def settle_ends(model: onnx_ir.Model, options: BuildOptions) -> tuple[onnx_ir.Model, BuildOptions]:
    """The model, and options whose shapes are the model's own and whose header has its metadata and labels."""
    metadata = metadata_of(model)
    labels = tuple(options.labels or labels_in(metadata))
    ends = None
    if options.frames is not None:
        model, options, ends = _with_frames(with_full_mask(model), options, metadata)
    if (request := options.detect) is not None:
        ends = ends or Ends(find_picture(model, _optimal_shapes(read_profiles(options.shapes, model))))
        evidence = _evidence(model, options, ends.picture, len(labels), metadata)
        head = find_head(evidence, request.head, request.box_format)
        ends, labels = dataclasses.replace(ends, head=head, selection=request.selection), _aligned(labels, head)
        _log.info("The outputs are read as the head '%s', with boxes as %s.", head.name, head.box_format)
    header = {
        "metadata": metadata,
        "labels": labels,
        **declarations_of(model),
        **(ends.header() if ends else {}),
        **options.header,
    }
    samples = None if options.calibration is None else samples_for(header, options.calibration)
    return model, dataclasses.replace(options, ends=ends, header=header, calibration=samples)


def _aligned(labels: tuple[str, ...], head: Head) -> tuple[str, ...]:
    return ("background", *labels) if head.background == 0 and len(labels) == head.scores.count - 1 > 0 else labels


def _optimal_shapes(profiles: Sequence[Profile]) -> dict[str, tuple[int, ...]]:
    return {name: bounds[1] for name, bounds in profiles[0].items()} if profiles else {}


def _with_frames(
    model: onnx_ir.Model, options: BuildOptions, metadata: Mapping[str, str]
) -> tuple[onnx_ir.Model, BuildOptions, Ends]:
    assert options.frames is not None
    frames = Frames(options.frames, options.fitting)
    listed: Any = [options.shapes] if isinstance(options.shapes, Mapping) else options.shapes or []
    if not isinstance(listed, Sequence) or not all(isinstance(each, Mapping) for each in listed):
        read_profiles(options.shapes, model)
    listed = list(filter(None, listed))
    profiles = [
        next(iter(read_profiles({name: shape for name, shape in each.items() if name != FRAME}, model)), {})
        for each in listed
    ]
    model, picture = _with_sides(model, profiles, options, metadata)
    _check_frames(model, picture, frames)
    (source,) = (value for value in graph_inputs(model.graph) if value.name == picture.name)
    own = dict(zip(picture.axes, declared_shape(source) or [None] * len(picture.axes), strict=True))
    declared = [own.get("N", 1) if isinstance(own.get("N", 1), int) else "batch", "height", "width", frames.channels]
    frame = onnx_ir.val(FRAME, onnx_ir.DataType.UINT8, declared)
    frame_shapes = tuple(read_range(frame, each[FRAME]) if FRAME in each else None for each in listed)
    for profile, bounds in zip(profiles, frame_shapes, strict=True):
        if bounds is not None:
            profile[picture.name] = _model_bounds(bounds, picture, frames, profile.get(picture.name))
    shapes = [profile for profile in profiles if profile]
    return model, dataclasses.replace(options, shapes=shapes), Ends(picture, frames, frame_shapes=frame_shapes)


def _with_sides(
    model: onnx_ir.Model, profiles: Sequence[Profile], options: BuildOptions, metadata: Mapping[str, str]
) -> tuple[onnx_ir.Model, PictureInput]:
    """The model with its picture's sides fixed, where a shape or its metadata gives them. A DLA needs its batch too."""
    picture = find_picture(model, _optimal_shapes(profiles))
    if picture is None:
        inputs = ", ".join(f"'{value.name}' {declared_shape(value)}" for value in graph_inputs(model.graph))
        raise OptionError(
            f"frames need a model with exactly one input for pictures, but its inputs are {inputs or 'none'}.\n"
            "  Leave out frames (--frames), or export the model with one such input."
        )
    shapes = [shape for profile in profiles for shape in profile.get(picture.name, ())]
    fixed = {"C": picture.channels} | {
        letter: extents[0]
        for letter, extents in zip(picture.axes, zip(*shapes, strict=True), strict=False)
        if len(set(extents)) == 1 and letter != "N"
    }
    if not shapes and (match := re.fullmatch(r"\W*([1-9]\d{0,4})(?:\W+([1-9]\d{0,4}))?\W*", metadata.get("imgsz", ""))):
        fixed |= {"H": int(match[1]), "W": int(match[2] or match[1])}
    if not profiles and options.dla is not None:
        fixed["N"] = 1
    model = model.clone()
    (value,) = (value for value in graph_inputs(model.graph) if value.name == picture.name)
    axes = zip(picture.axes, declared_shape(value) or [None] * len(picture.axes), strict=True)
    shape = {letter: axis if isinstance(axis, int) else fixed.get(letter, axis) for letter, axis in axes}
    if shape.get("N", 1) is None:
        shape["N"] = "batch"
    value.shape = onnx_ir.Shape(shape.values())
    height, width = (side if isinstance(side := shape[letter], int) else None for letter in "HW")
    return model, dataclasses.replace(picture, height=height, width=width)


def _check_frames(model: onnx_ir.Model, picture: PictureInput, frames: Frames) -> None:
    fitting, name = frames.fitting, picture.name
    if name != FRAME and any(value.name == FRAME for value in graph_inputs(model.graph)):
        raise OptionError(f"the model has another input that is named '{FRAME}'. Export it with a different name.")
    if picture.channels not in (1, 3):
        raise OptionError(
            f"frames fill 1 or 3 channels, but input '{name}' has {picture.channels}. Leave out --frames."
        )
    if None in (picture.height, picture.width) and (fitting.letterbox or frames.format == "nv12"):
        example = {
            "N": 1,
            "C": picture.channels,
            "H": picture.height or _USUAL_INPUT,
            "W": picture.width or _USUAL_INPUT,
        }
        raise OptionError(
            f"input '{name}' takes any size, and {'letterboxing' if fitting.letterbox else 'NV12'} needs a fixed one.\n"
            f"  Give it, as in --shape {name}={'x'.join(str(example[letter]) for letter in picture.axes)}."
        )
    if "float" not in picture.dtype and (fitting.mean or fitting.deviation):
        raise OptionError(
            f"a mean and deviation need an input of floats, but '{name}' is {picture.dtype}. Leave them out."
        )
    for numbers in (fitting.mean, fitting.deviation):
        if len(numbers) not in (0, 1, picture.channels):
            raise OptionError(f"input '{name}' has {picture.channels} channel(s), but {list(numbers)} were given.")


def _model_bounds(frame: Bounds, picture: PictureInput, frames: Frames, given: Bounds | None) -> Bounds:
    def for_model(shape: tuple[int, ...]) -> tuple[int, ...]:
        batch, rows, width, _ = shape
        if not rows * width or (frames.format == "nv12" and (rows % 3 or width % 2)):
            rule = "has an even width, and 3 rows for every 2 of the picture's" if rows * width else "is never empty"
            raise OptionError(f"input '{FRAME}' cannot be {list(shape)}: a frame of {frames.format} {rule}.")
        extents = {"N": batch, "C": picture.channels, "H": picture.height or rows, "W": picture.width or width}
        return tuple(extents[letter] for letter in picture.axes)

    least, optimum, most = map(for_model, frame)
    if given not in (None, (least, optimum, most)):
        raise OptionError(
            f"the shapes of '{FRAME}' would make '{picture.name}' {list(least)} to {list(most)}, and others are given "
            "for it.\n  Give both the same batch."
        )
    return least, optimum, most


def _evidence(
    model: onnx_ir.Model,
    options: BuildOptions,
    picture: PictureInput | None,
    label_count: int,
    metadata: Mapping[str, str],
) -> Evidence:
    shapes, size = _optimal_shapes(read_profiles(options.shapes, model)), None
    for value in graph_inputs(model.graph):
        name, declared = value.name or "", declared_shape(value)
        if name not in shapes and declared is not None:
            letters = picture.axes if picture and picture.name == name else "N" * len(declared)
            free = {"N": 1, "C": picture.channels if picture else 1, "H": _USUAL_INPUT, "W": _USUAL_INPUT}
            shapes[name] = tuple(n if isinstance(n, int) else free[x] for n, x in zip(declared, letters, strict=True))
    if picture is not None:
        size = shapes[picture.name][picture.axes.index("H")], shapes[picture.name][picture.axes.index("W")]
    found = survey(model, {name: (shape, shape) for name, shape in shapes.items()})
    if found.problems:
        raise error_for(found.problems)
    graph, names = found.model.graph, found.model.output_names

    @functools.cache
    def probe() -> dict[str, Array]:
        random = np.random.default_rng(0)
        noise = [
            np.asarray(random.random(sizes.static(x.shape)) + (x.dtype.kind != "f"), x.dtype) for x in graph.inputs
        ]
        try:
            return dict(zip(names, evaluate(graph, noise), strict=True))
        except EvaluationError as error:
            raise OptionError(
                f"the model's head is in doubt, and a trial run that would show it failed: {error}\n"
                "  Give --head and --box-format."
            ) from None

    outputs = {name: value.type for name, value in zip(names, graph.outputs, strict=True)}
    nodes = [*model.graph.all_nodes(), *(node for function in model.functions.values() for node in function)]
    is_channels_last = picture is not None and picture.axes.endswith("C")
    return Evidence(outputs, size, is_channels_last, label_count, metadata, {node.op_type for node in nodes}, probe)


def with_ends(
    model: Model, profiles: list[Profile], options: BuildOptions
) -> tuple[Model, list[Profile], BuildOptions]:
    """The whole engine's graph, and the profiles to tune it for. Those that limit it go into the header."""
    ends = options.ends
    if ends is None:
        return model, profiles, options
    model = attach(model, ends)
    if ends.frames is None or ends.picture is None:
        return model, profiles, options
    picture, frame = ends.picture, model.graph.inputs[model.input_names.index(FRAME)]
    rows = _USUAL_FRAME[0] * 3 // 2 if ends.frames.format == "nv12" else _USUAL_FRAME[0]

    def frame_for(shape: tuple[int, ...]) -> tuple[int, ...]:
        own = dict(zip(picture.axes, shape, strict=False))
        height = rows if picture.height else own.get("H", _USUAL_INPUT)
        guess = own.get("N", 1), height, _USUAL_FRAME[1] if picture.width else own.get("W", _USUAL_INPUT), 1
        limits = map(sizes.bounds, frame.shape)
        return tuple(int(min(max(n, low), high)) for n, (low, high) in zip(guess, limits, strict=True))

    tuned, limiting = [], []
    for profile, bounds in zip(profiles or [{}], ends.frame_shapes or [None], strict=True):
        others = {name: shapes for name, shapes in profile.items() if name != picture.name}
        least, optimum, most = map(frame_for, profile.get(picture.name, [()] * 3))
        tuned.append({**others, FRAME: bounds or (least, optimum, most)})
        limiting.append({**others, FRAME: bounds} if bounds else others)
    header = {"profiles": limiting if all(limiting) else [], **options.header}
    return model, tuned, dataclasses.replace(options, header=header)
