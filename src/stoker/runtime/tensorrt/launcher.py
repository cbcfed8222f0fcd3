"""Running a program unchanged, with `import tensorrt` giving Stoker's module."""

import argparse
import importlib
import os
import re
import runpy
import shutil
import sys
import tempfile
from typing import List, Optional, Sequence

from ..cuda import find_gpu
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
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("script", metavar="SCRIPT", nargs=argparse.PARSER, help="a file or a Python command, and ARGS")
    options = parser.parse_args(arguments)
    script = options.script[0]
    if not options.is_module and not os.path.exists(script):
        search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        script = shutil.which(script, path=search_path) or parser.error(f"there is no file or command '{script}'")
    names, c_libraries = ["tensorrt"], [libraries.PLUGINS]
    if not _has_gpu():
        names += stand_ins.PACKAGES
        c_libraries.append(libraries.CUDART)
        print(_NO_GPU, file=sys.stderr)
    # They are files, so that the program's subprocesses find them too.
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        _write_aliases(folder, names, package, options.tensorrt_version, c_libraries)
        for library in c_libraries:
            libraries.install(library)
        if libraries.CUDART in c_libraries:
            # Polygraphy looks for a file before it loads one. The dynamic linker never asks for this name.
            open(os.path.join(folder, "libcudart.so.stand-in"), "w").close()
            _prepend("LD_LIBRARY_PATH", folder)
        sys.argv = [script, *options.script[1:]]
        sys.path.insert(0, folder)
        if options.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(1, os.path.dirname(os.path.realpath(script)))
            runpy.run_path(script, run_name="__main__")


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


def _write_aliases(folder: str, names: List[str], package: str, version: Optional[str], c_libraries: List[str]) -> None:
    for name in names:
        with open(os.path.join(folder, name + ".py"), "w") as file:
            file.write(f"from {__name__} import install; install{(name, package, version, c_libraries)!r}\n")
    _prepend("PYTHONPATH", folder)


def _prepend(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))
