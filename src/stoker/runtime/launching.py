"""Running a program unchanged, with modules of ours in front of those that it imports."""

import argparse
import contextlib
import os
import runpy
import shutil
import sys
import tempfile
from typing import Iterator, Mapping, Optional, Sequence


def parse_program(parser: argparse.ArgumentParser, arguments: Optional[Sequence[str]]) -> argparse.Namespace:
    """Reads `[options] [-m] SCRIPT [ARGS]`. The parser brings the options."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("script", metavar="SCRIPT", nargs=argparse.PARSER, help="a file or a Python command, and ARGS")
    options = parser.parse_args(arguments)
    script = options.script[0]
    if not options.is_module and not os.path.exists(script):
        search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        found = shutil.which(script, path=search_path)
        options.script[0] = found or parser.error(f"there is no file or command '{script}'")
    return options


@contextlib.contextmanager
def modules_in_front(sources: Mapping[str, str]) -> Iterator[str]:
    """Gives their folder. They are files, so that the program's subprocesses find them too."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        for name, source in sources.items():
            with open(os.path.join(folder, name + ".py"), "w") as file:
                file.write(source)
        prepend("PYTHONPATH", folder)
        sys.path.insert(0, folder)
        yield folder


def run_program(options: argparse.Namespace) -> None:
    sys.argv, script = list(options.script), options.script[0]
    if options.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(1, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(script, run_name="__main__")


def prepend(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))
