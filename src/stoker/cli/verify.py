"""`stoker verify`: compare an engine with onnxruntime, and find the layer at fault."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import stoker
from stoker import OptionError
from stoker.api import fault_files
from stoker.cli import options
from stoker.cli.console import note, say, say_json
from stoker.cli.engines import files_of, is_engine, open_engine, target_of
from stoker.cli.groups import builds
from stoker.cli.inputs import gather_inputs, input_files
from stoker.cli.saving import check_writable, save_text
from stoker.files.fitting import Fitting, SampleFolder
from stoker.files.overwriting import File
from stoker.files.tensors import files_of_samples
from stoker.report.page import render
from stoker.report.pages import verification_page


@builds
def verify(
    source: options.ModelOrEngine,
    fitting: Fitting,
    settings: dict[str, Any],
    other: Annotated[
        str | None,
        typer.Option("--engine", "--model", metavar="FILE", help="A saved engine to check, or that engine's model."),
    ] = None,
    inputs: options.Inputs = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Compare on each picture or tensor in a folder.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest error that passes. Default: by precision.")
    ] = None,
    save_fault: Annotated[
        Path | None, typer.Option(metavar="FILE", help="On a mismatch, save the faulty layer as a model.")
    ] = None,
    html: options.Html = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Compare an engine's outputs with onnxruntime's. On a mismatch, name the first node that goes wrong, and why.

    Example: stoker verify model.onnx --precision fp16
    """
    models = [path for path in (source, other) if path is not None and not is_engine(path)]
    if len(models) != 1:
        raise OptionError("onnxruntime needs one ONNX model to compare with: stoker verify MODEL --engine ENGINE.")
    read = chain[File](files_of(source, other), input_files(inputs), files_of_samples(samples))
    check_writable([("--html", html), *fault_files(save_fault)], read, settings)
    shapes = settings["shapes"]
    engine = open_engine(other if other is not None and is_engine(other) else source, **settings)
    given: Any = samples and SampleFolder(samples, fitting)
    if settings["calibration"] is not None and not (samples or inputs):
        # Made-up noise would lie outside the calibrated ranges, and fail an engine that is fine.
        note("Comparing on the calibration samples. For a fairer test, give others with --samples.")
        given = settings["calibration"]
    elif inputs or (shapes and other and not samples):
        given = gather_inputs(engine, inputs, shapes, fitting)
    report = stoker.verify(models[0], engine, inputs=given, tolerance=tolerance, save_fault=save_fault)
    if html is not None:
        save_text(
            html, render(verification_page(Path(source).name, engine.header, target_of(engine), report.to_json()))
        )
    if as_json:
        say_json(report.to_json())
    else:
        say(str(report))
    if not report.passed:
        raise typer.Exit(1)
