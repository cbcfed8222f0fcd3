"""Compiling the libraries with the user's compiler."""

from __future__ import annotations

import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stoker.errors import OptionError

# All the code is in libnvinfer. The others exist so that link lines and FindTensorRT.cmake files need no change.
_EMPTY = ("nvonnxparser", "nvinfer_plugin", "nvparsers", "nvinfer_lean", "nvinfer_dispatch", "nvinfer_vc_plugin")
_EMPTY_ARCHIVES = ("nvonnxparser_static", "nvinfer_plugin_static")
LIBRARIES = (
    *(f"lib{name}.so" for name in ("nvinfer", *_EMPTY)),
    *(f"lib{name}.a" for name in ("nvinfer_static", *_EMPTY_ARCHIVES)),
)

_EMPTY_SOURCE = "cpp/src/empty.c"
_CPP = ("-std=c++14", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-Icpp/include")
# Building waits for Python, so optimising that half would only make it slower to compile.
_SOURCES = {
    "cpp/src/running.cpp": (*_CPP, "-O1"),
    "building/src/building.cpp": (*_CPP, "-O0"),
    "cpp/src/core.c": ("-x", "c", "-std=gnu99", "-O2"),
    _EMPTY_SOURCE: ("-x", "c"),
}
_LAST_LINES = 20


def compile_libraries(sources: Mapping[str, bytes], compiler: Sequence[str], flags: Sequence[str]) -> dict[str, bytes]:
    """The contents of each of `LIBRARIES`. `flags` come last, and so override ours."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as name:
        folder = Path(name)
        for path, content in sources.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        # The compiler stays in the user's folder, where any relative path of theirs leads somewhere.
        objects = {source: f"{folder / Path(source).stem}.o" for source in _SOURCES}

        def compile_one(source: str) -> None:
            own = [each.replace("-I", f"-I{folder}/") for each in _SOURCES[source]]
            given = [each for each in flags if source.endswith(".cpp") or not each.startswith("-std=")]
            _run([*compiler, *own, "-fPIC", "-pthread", *given, "-c", str(folder / source), "-o", objects[source]])

        def link(library: str, *inputs: str) -> None:
            _run(
                [
                    *compiler,
                    *flags,
                    "-shared",
                    f"-Wl,-soname,lib{library}.so",
                    *inputs,
                    "-o",
                    f"{folder}/lib{library}.so",
                ]
            )

        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_one, _SOURCES))
        empty, archiver = objects.pop(_EMPTY_SOURCE), _run([*compiler, "-print-prog-name=ar"]).strip()
        link("nvinfer", *objects.values(), "-Wl,-Bsymbolic-functions", "-pthread", "-ldl")
        _run([archiver, "rcsD", f"{folder}/libnvinfer_static.a", *objects.values()])
        for library in _EMPTY:
            link(library, empty)
        for library in _EMPTY_ARCHIVES:
            _run([archiver, "rcsD", f"{folder}/lib{library}.a", empty])
        return {library: (folder / library).read_bytes() for library in LIBRARIES}


def _run(command: Sequence[str]) -> str:
    advice = "Give a compiler for C++14, such as GCC 7 or later, with --compiler or CXX."
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise OptionError(f"cannot run '{command[0]}': {error.strerror}. {advice}") from None
    if done.returncode:
        said = "".join(f"\n  {line}" for line in done.stderr.splitlines()[-_LAST_LINES:])
        raise OptionError(f"the libraries did not compile. {advice}\n  {shlex.join(command)}{said}")
    return done.stdout
