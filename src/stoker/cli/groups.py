"""Groups of options that several commands take. Each group reaches a command as one argument."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli import options
from stoker.files.fitting import Fitting, SampleFolder
from stoker.spelling import BOX_FORMATS, CHANNEL_ORDERS, FRAME_FORMATS, HEADS, PAD_PLACES

Command = Callable[..., None]


def with_groups(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Replace parameters of a command with those of the functions that make them. A group may use earlier ones."""

    def decorate(command: Command) -> Command:
        signatures = [inspect.signature(each, eval_str=True).parameters for each in (command, *groups.values())]

        @functools.wraps(command)
        def grouped(**given: Any) -> None:
            for (name, group), wanted in zip(groups.items(), signatures[1:], strict=True):
                given[name] = group(**{key: given[key] for key in wanted})
            command(**{key: given[key] for key in signatures[0]})

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for signature in signatures
            for name, parameter in signature.items()
            if name not in groups
        ]
        grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(grouped)["__signature__"] = inspect.Signature(parameters)
        return grouped

    return decorate


def pictures(
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Pictures: subtract this from each channel.")
    ] = None,
    deviation: Annotated[
        str | None, typer.Option("--std", "--deviation", metavar="R,G,B", help="Pictures: then divide by this.")
    ] = None,
    channel_order: Annotated[
        str, options.choice("--channel-order", CHANNEL_ORDERS, "Pictures: as the model wants them.")
    ] = "rgb",
    letterbox: Annotated[bool, typer.Option("--letterbox", help="Pictures: keep proportions; pad with grey.")] = False,
    pixel_range: Annotated[
        float | None, typer.Option(min=0, help="Pictures: white, as a float. Default: 1, or 255 to suit --mean.")
    ] = None,
    pad_value: Annotated[int, typer.Option(min=0, max=255, help="With --letterbox: the padding's grey level.")] = 114,
    pad_at: Annotated[
        str, options.choice("--pad-at", PAD_PLACES, "With --letterbox: end is below and right.")
    ] = "sides",
) -> Fitting:
    deviations = _numbers(deviation, "--std")
    if 0 in deviations:
        raise typer.BadParameter("a deviation cannot be 0.", param_hint="--std")
    return Fitting(_numbers(mean, "--mean"), deviations, channel_order, letterbox, pixel_range, pad_value, pad_at)


def _numbers(text: str | None, flag: str) -> tuple[float, ...]:
    try:
        numbers = () if text is None else tuple(map(float, re.split(r"[\s,]+", text.strip("[]() "))))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise typer.BadParameter(f"'{text}' is not like 0.485,0.456,0.406.", param_hint=flag)
    return numbers


def seeing(
    fitting: Fitting,
    frames: Annotated[
        str | None,
        options.choice("--frames", FRAME_FORMATS, "Build the options for pictures in, and take frames of any size."),
    ] = None,
    detect: Annotated[
        bool, typer.Option("--detect", help="Build a detector's decoding and NMS in, and give labelled boxes.")
    ] = False,
    score_threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="With --detect: keep boxes that score more. Default: 0.25.")
    ] = None,
    iou_threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="With --detect: the overlap that NMS allows. Default: 0.45.")
    ] = None,
    max_boxes: Annotated[int | None, typer.Option(min=1, help="With --detect: the most boxes. Default: 300.")] = None,
    class_agnostic: Annotated[
        bool, typer.Option("--class-agnostic", help="With --detect: NMS compares boxes of different classes too.")
    ] = False,
    head: Annotated[str | None, options.choice("--head", HEADS, "With --detect, if it asks.")] = None,
    box_format: Annotated[str | None, options.choice("--box-format", BOX_FORMATS, "With --detect, if it asks.")] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The classes' names, one a line. Default: the model's own.")
    ] = None,
) -> dict[str, Any]:
    """Keywords for `stoker.build`, on what the engine does around a model of pictures."""
    built_in = {
        "frames": frames,
        "mean": fitting.mean,
        "std": fitting.deviation,
        "channel_order": fitting.channel_order,
        "letterbox": fitting.letterbox,
        "pixel_range": fitting.pixel_range,
        "pad_value": fitting.pad_value,
        "pad_at": fitting.pad_at,
    }
    return (built_in if frames else {}) | {
        "detect": detect,
        "score_threshold": score_threshold,
        "iou_threshold": iou_threshold,
        "max_boxes": max_boxes,
        "class_agnostic": class_agnostic,
        "head": head,
        "box_format": box_format,
        "labels": labels,
    }


def building(
    fitting: Fitting,
    sight: dict[str, Any],
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    weights: options.Weights = None,
    shape: options.Shapes = None,
    pin: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=PRECISION", help="The precision of the nodes that match, as in '/head/*=fp32'."),
    ] = None,
    pin_output: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=TYPE", help="The type in which the nodes that match store their outputs."),
    ] = None,
    dla: Annotated[
        str | None,
        typer.Option(metavar="BOARD", help="Place layers on a Jetson's DLA. With no --target, emulate them here."),
    ] = None,
    place: options.Places = None,
    calibration: options.Calibration = None,
    calibration_method: options.CalibrationMethod = None,
    calibration_cache: options.CalibrationCache = None,
    state: options.State = None,
    capacity: options.Capacity = None,
    logits: options.Logits = "all",
    threads: options.Threads = None,
    workspace: Annotated[
        int | None, typer.Option(min=0, metavar="MIB", help="Rule out tactics that need more scratch memory.")
    ] = None,
    optimization_level: Annotated[int, typer.Option(min=0, max=5, help="0 times no tactic, and 5 times them all.")] = 3,
    timing_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the tuner's results here, not in the usual place.")
    ] = None,
    dump_kernels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each layer's generated source, and its PTX or assembly.")
    ] = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Use and keep no earlier engines, kernels or timings.")
    ] = False,
) -> dict[str, Any]:
    """Keywords for `stoker.build`."""
    return {
        "device": device,
        "precision": precision,
        "weights": weights,
        "shapes": options.parse_shapes(shape),
        "layer_precisions": options.parse_pins(pin, "--pin"),
        "layer_output_types": options.parse_pins(pin_output, "--pin-output"),
        "dla": dla,
        "layer_devices": options.parse_pins(place, "--place"),
        "calibration": calibration and SampleFolder(calibration, fitting),
        "calibration_method": calibration_method,
        "calibration_cache": calibration_cache,
        "state": options.parse_state(state),
        "capacity": capacity,
        "logits": logits,
        "threads": threads,
        "workspace": None if workspace is None else workspace << 20,
        "optimization_level": optimization_level,
        "timing_cache": timing_cache or True,
        "dump_kernels": dump_kernels,
        "cache": not no_cache,
        **sight,
    }


takes_pictures = with_groups(fitting=pictures)
builds = with_groups(fitting=pictures, sight=seeing, settings=building)
