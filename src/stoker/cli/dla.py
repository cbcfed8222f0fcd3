"""`stoker dla`: placement on a Jetson's DLA, with reasons, and export."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import options
from stoker.cli.console import say, say_json
from stoker.cli.engines import files_of
from stoker.cli.groups import takes_pictures
from stoker.cli.saving import check_writable, save_text
from stoker.files.fitting import Fitting, SampleFolder
from stoker.files.overwriting import check_outputs
from stoker.files.tensors import files_of_samples
from stoker.report.page import render
from stoker.report.pages import dla_page


@takes_pictures
def dla(
    model: options.Model,
    fitting: Fitting,
    target: Annotated[str, typer.Option(envvar="STOKER_TARGET", help="jetson-orin or jetson-xavier.")] = "jetson-orin",
    precision: Annotated[str, typer.Option(help="fp16 or int8.")] = "fp16",
    tensorrt: Annotated[str | None, typer.Option(help="The board's TensorRT, such as 7.1 for JetPack 4.")] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="NAME=1x3x224x224", help="Fix an input's size.")] = None,
    place: options.Places = None,
    calibration: options.Calibration = None,
    calibration_method: options.CalibrationMethod = None,
    calibration_cache: options.CalibrationCache = None,
    rewrite: Annotated[bool, typer.Option(help="Without rewrites, predict what TensorRT does with the model.")] = True,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the model and its build scripts.")] = None,
    html: options.Html = None,
    as_json: options.Json = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="List every layer.")] = False,
) -> None:
    """Predict which layers run on a Jetson's DLA and why the others do not, and repair the model.

    Example: stoker dla model.onnx --target jetson-orin --shape images=1x3x640x640
    """
    import stoker.dla
    from stoker.compiler.options import BuildOptions
    from stoker.compiler.pipeline import calibrate_for_dla
    from stoker.dla.exporting import export_files, export_folder

    check_writable(
        [("--html", html)], files_of(model), {"calibration": calibration, "calibration_cache": calibration_cache}
    )
    if export is not None:
        exported = [("--export", export / name) for name in export_files(precision.lower())]
        check_outputs([("--calibration-cache", calibration_cache), ("--html", html), *exported], ())
        export_folder(export, precision.lower(), chain(files_of(model), files_of_samples(calibration)))
    plan = stoker.dla.plan(
        model,
        target=target,
        precision=precision.lower(),
        tensorrt=tensorrt,
        shapes=_fixed_shapes(shape),
        devices=options.parse_pins(place, "--place"),
        rewrite=rewrite,
    )
    if (export or calibration or calibration_cache) and plan.target.precision == "int8":
        samples = calibration and SampleFolder(calibration, fitting)
        sources = BuildOptions(
            calibration=samples, calibration_method=calibration_method, calibration_cache=calibration_cache
        )
        plan = calibrate_for_dla(plan, sources)
    written = [] if export is None else stoker.dla.export(plan, export)
    if html is not None:
        save_text(html, render(dla_page(Path(model).name, stoker.dla.to_json(plan))))
    if as_json:
        say_json(stoker.dla.to_json(plan))
    else:
        say(stoker.dla.to_text(plan, verbose=verbose))
    for path in written:
        typer.echo(f"Wrote {path}", err=as_json)


def _fixed_shapes(given: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = options.parse_shapes(given)
    for name, shape in shapes.items():
        shapes[name], *others = set(shape) if shape and isinstance(shape[0], tuple) else [shape]
        if others or 0 in shapes[name]:
            message = f"the DLA takes only static shapes that are not empty, so give '{name}' one such shape."
            raise typer.BadParameter(message, param_hint="--shape")
    return shapes
