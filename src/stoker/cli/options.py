"""The options that commands share, so that they are spelt alike everywhere."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli.console import log_everything
from stoker.runtime.selection import NUMBERED_GPU
from stoker.spelling import CALIBRATION_METHODS, DEVICES, PRECISIONS, WEIGHT_TYPES, suggestion

Extents = tuple[int, ...]


def choice(option: str, choices: Sequence[str], about: str, others: re.Pattern[str] | None = None) -> Any:
    def parse(text: str) -> str:
        if text.lower() not in choices and not (others and others.fullmatch(text.lower())):
            raise typer.BadParameter(f"'{text}' is not one of {', '.join(choices)}.{suggestion(text.lower(), choices)}")
        return text.lower()

    return typer.Option(option, parser=parse, metavar="|".join(choices), help=about, autocompletion=lambda: choices)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPOSITORY/FILE.")]
ModelOrEngine = Annotated[
    str, typer.Argument(metavar="MODEL_OR_ENGINE", help="An ONNX file, hf://OWNER/REPOSITORY/FILE, or an engine.")
]
Device = Annotated[
    str, choice("--device", DEVICES, "auto takes the GPU if there is one, and cuda:1 the second GPU.", NUMBERED_GPU)
]
Precision = Annotated[str, choice("--precision", PRECISIONS, "The type that layers multiply and store in.")]
Weights = Annotated[
    str | None, choice("--weights", WEIGHT_TYPES, "Round the weights alone, in blocks. --calibration lowers the error.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=SHAPE", help="Fix an input, as NAME=1x3x224x224, or give NAME=MIN/OPT/MAX."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FILE",
        help="A picture, .npy, .npz, .pb, .json or raw file. With one input, NAME= may be left out.",
    ),
]
Places = Annotated[
    list[str] | None,
    typer.Option("--place", metavar="PATTERN=GPU|DLA", help="The device of the nodes that match, as in '/head/*=GPU'."),
]
Calibration = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER", help="Samples, as pictures or tensors: for int8 and auto, and to keep fp16 in range."
    ),
]
CalibrationMethod = Annotated[
    str | None, choice("--calibration-method", CALIBRATION_METHODS, "Where INT8 clips. Default: minmax.")
]
CalibrationCache = Annotated[
    Path | None, typer.Option(metavar="FILE", help="TensorRT's calibration cache: read if it exists, or else written.")
]
State = Annotated[
    list[str] | None,
    typer.Option(metavar="OUTPUT=INPUT|auto", help="An output that feeds the next run. auto pairs a decoder's cache."),
]
Capacity = Annotated[int | None, typer.Option(min=1, help="The most positions that state may grow to. Default: 4096.")]
Logits = Annotated[str, choice("--logits", ("all", "last"), "For which positions a decoder computes them.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: as many as the process may use.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", callback=log_everything, help="Log each fusion, each tactic and each stage's time.")
]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a page to look at, which needs no network.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def parse_shapes(options: Sequence[str] | None) -> dict[str, Any]:
    """Each `--shape`, as `stoker.build` takes it: one shape, or three."""
    shapes: dict[str, Any] = {}
    for option in options or ():
        name, _, text = option.rpartition("=")
        bounds = [_extents(bound) for bound in text.split("/")]
        if not name or None in bounds or len(bounds) not in (1, 3):
            message = f"'{option}' is not like NAME=1x3x224x224 or NAME=MIN/OPT/MAX."
            raise typer.BadParameter(message, param_hint="--shape")
        shapes[name] = tuple(bounds) if len(bounds) == 3 else bounds[0]
    return shapes


def _extents(text: str) -> Extents | None:
    inner = text.strip().strip("[]()").strip().rstrip(",")
    parts = re.split(r"\s*[xX,\u00d7]\s*", inner) if inner else []
    return tuple(map(int, parts)) if text.strip() and all(part.isdecimal() for part in parts) else None


def parse_state(options: Sequence[str] | None) -> str | dict[str, str] | None:
    if not options or list(options) == ["auto"]:
        return "auto" if options else None
    pairs = [option.split("=") for option in options]
    for option, pair in zip(options, pairs, strict=True):
        if len(pair) != 2 or not all(pair):
            raise typer.BadParameter(f"'{option}' is not like OUTPUT=INPUT, or auto by itself.", param_hint="--state")
    return {pair[0]: pair[1] for pair in pairs}


def parse_pins(options: Sequence[str] | None, flag: str) -> dict[str, str]:
    example = "GPU" if flag == "--place" else "fp32"
    pins = {}
    for option in options or ():
        pattern, _, word = option.rpartition("=")
        if not pattern or not word:
            raise typer.BadParameter(f"'{option}' is not like NAME={example} or '/head/*={example}'.", param_hint=flag)
        pins[pattern] = word
    return pins
