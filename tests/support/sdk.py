"""Compiling and running C++ programs against an SDK."""

import os
import subprocess
from pathlib import Path

from tests.support.c_runtime import STRICT, tool

ROOT = Path(__file__).parents[2]
SANITIZED = [*STRICT, "-O0", "-fsanitize=address"]


def succeed(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env={**os.environ, **environment})
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-4000:]
    return done.stdout


def program(sdk, source, folder, release):
    output = folder / f"{source.stem}_{release}"
    paths = [f"-I{sdk}/include", f"-I{sdk}/include/host_cuda", f"-L{sdk}/lib", f"-Wl,-rpath,{sdk}/lib"]
    flags = [*SANITIZED, "-std=c++14", f"-DNV_TENSORRT_MAJOR={release}"]
    succeed(tool("c++"), *flags, source, *paths, "-lnvinfer", "-lnvonnxparser", "-lnvinfer_plugin", "-o", output)
    return output
