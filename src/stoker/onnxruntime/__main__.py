"""`python -m stoker.onnxruntime SCRIPT [ARGS]`."""

import argparse

from stoker.onnxruntime.real import install_alias
from stoker.runtime.launching import modules_in_front, parse_program, run_program

_ALIAS = "import sys; del sys.modules[__name__]; from stoker.onnxruntime.real import install_alias; install_alias()"

parser = argparse.ArgumentParser(
    "python -m stoker.onnxruntime", description="Run a program with `import onnxruntime` resolving to Stoker."
)
options = parse_program(parser, None)
with modules_in_front({"onnxruntime": _ALIAS}):
    install_alias()
    run_program(options)
