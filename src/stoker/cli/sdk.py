"""`stoker sdk`: headers and libraries for programs written against TensorRT's C++ API."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import options
from stoker.cli.console import say, say_json


def sdk(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write include/ and lib/.")],
    tensorrt_version: Annotated[
        str,
        typer.Option(metavar="VERSION", help="The release that the headers report: 7, 8, 10, or one such as 8.2.1."),
    ] = "10",
    compiler: Annotated[
        str, typer.Option(metavar="COMMAND", envvar="CXX", help="Such as aarch64-linux-gnu-g++, for a Jetson.")
    ] = "c++",
    flags: Annotated[str, typer.Option(metavar="TEXT", envvar="CXXFLAGS", help="More flags for the compiler.")] = "",
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Write headers and libraries with which TensorRT's C++ programs compile unchanged.

    Example: stoker sdk ~/tensorrt && g++ main.cpp -I ~/tensorrt/include -L ~/tensorrt/lib -lnvinfer
    """
    from stoker.bundle.nvinfer import RELEASES  # Most commands start without the compiler's packages.
    from stoker.sdk.writing import write_sdk

    if not re.fullmatch(r"(7|8|10)(\.[0-9]{1,2}){0,3}", tensorrt_version):
        problem = f"'{tensorrt_version}' is not 7, 8, 10, or a version of one, such as 8.2.1."
        raise typer.BadParameter(problem, param_hint="--tensorrt-version")
    major, *rest = map(int, tensorrt_version.split("."))
    release = (major, rest[0], [*rest, 0][1]) if rest else RELEASES[major]
    files = write_sdk(folder, release, _words(compiler, "--compiler") or ["c++"], _words(flags, "--flags"))
    version, include, lib = ".".join(map(str, release)), folder / "include", (folder / "lib").absolute()
    if as_json:
        say_json({"folder": str(folder), "tensorrt_version": version, "files": list(map(str, files))})
    else:
        say(f"Wrote {folder}, which reports TensorRT {version}. Compile and link with:")
        paths = shlex.join([f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}"])
        say(f"  {paths} -lnvinfer -lnvonnxparser -lnvinfer_plugin")


def _words(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise typer.BadParameter(f"{error}.", param_hint=option) from None
