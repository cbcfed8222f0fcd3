"""Running a program unchanged, with `import tensorrt` giving Stoker's module."""

import argparse
import importlib
import os
import re
import sys
from typing import Optional, Sequence

from ..cuda import find_gpu
from ..launching import modules_in_front, parse_program, prepend, run_program
from . import stand_ins
from .stand_ins import libraries

_NO_GPU = (
    "Stoker: there is no GPU, so engines run on the CPU, and pycuda, cuda-python and libcudart are stand-ins "
    "whose device memory is host memory."
)


def install(name: str, package: str, version: Optional[str], c_libraries: Sequence[str]) -> None:
    """Makes the top-level `name` and its submodules importable. The one-line modules that `launch` writes call this."""
    for library in c_libraries:
        libraries.install(library)
    if name != "tensorrt":
        sys.modules.update(stand_ins.modules(name))
        return
    module = sys.modules[name] = importlib.import_module(package)
    sys.modules.update({"tensorrt.plugin": module.plugin, "tensorrt.tensorrt": module})
    vars(module)["tensorrt"] = module
    if version:
        vars(module)["__version__"] = version


def _version(text: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){0,3}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a version such as 8.6.1")
    return text + ".0" * (2 - text.count("."))


def launch(package: str, command: str, arguments: Optional[Sequence[str]] = None) -> None:
    """Runs `command [options] SCRIPT [ARGS]`, with `package` as TensorRT."""
    parser = argparse.ArgumentParser(command, description="Run a program with `import tensorrt` resolving to Stoker.")
    parser.add_argument(
        "--tensorrt-version",
        type=_version,
        metavar="VERSION",
        help="the release to report. Below 10, int64 inputs and outputs become int32, as they did then",
    )
    options = parse_program(parser, arguments)
    names, c_libraries = ["tensorrt"], [libraries.PLUGINS]
    if not _has_gpu():
        names += stand_ins.PACKAGES
        c_libraries.append(libraries.CUDART)
        print(_NO_GPU, file=sys.stderr)
    calls = {name: (name, package, options.tensorrt_version, c_libraries) for name in names}
    aliases = {name: f"from {__name__} import install; install{call!r}\n" for name, call in calls.items()}
    with modules_in_front(aliases) as folder:
        for library in c_libraries:
            libraries.install(library)
        if libraries.CUDART in c_libraries:
            # Polygraphy looks for a file before it loads one. The dynamic linker never asks for this name.
            open(os.path.join(folder, "libcudart.so.stand-in"), "w").close()
            prepend("LD_LIBRARY_PATH", folder)
        run_program(options)


def _has_gpu() -> bool:
    """Asks in a child: starting CUDA here would fix the choice of devices before the program has made it."""
    child = os.fork()
    if not child:
        found = False
        try:
            found = find_gpu() is not None
        finally:
            os._exit(0 if found else 1)
    return os.waitpid(child, 0)[1] == 0
