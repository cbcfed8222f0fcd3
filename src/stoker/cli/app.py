"""The table of commands, and how a failure reaches the user."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from stoker import StokerError, __version__
from stoker.cli import build, bundle, check, dla, generate, inspect, run, sdk, serve, verify
from stoker.cli.console import logging_to_console, plain

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    run.run,
    build.build,
    check.check,
    verify.verify,
    inspect.inspect,
    dla.dla,
    bundle.bundle,
    sdk.sdk,
    serve.serve,
    generate.generate,
):
    # Left to itself, the table of commands would cut each summary off at the end of its line.
    app.command(short_help=re.split(r"(?<=\.)\s", command.__doc__ or "")[0])(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"stoker {__version__}")
        raise typer.Exit


@app.callback(epilog="Example: stoker run model.onnx --input image.npy")
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Build tuned inference engines from ONNX models, for NVIDIA GPUs and CPUs."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with logging_to_console():
            app(arguments, prog_name="stoker")
    except StokerError as error:
        typer.echo(plain(f"{type(error).__name__}: {error}"), err=True)
        sys.exit(1)
