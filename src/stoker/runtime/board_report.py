"""What a self-test tells of the machine that it ran on, as a short text to send to the project.

It names the model's layers, and holds none of its weights, inputs or outputs.
"""

import contextlib
import os
import platform
import re
import shutil
import subprocess
from typing import List, Mapping, Optional

import numpy as np

from .cuda import find_gpu
from .engine import Engine
from .version import __version__

_JETPACK_TOOLS = "/usr/src/tensorrt/bin"
_TRTEXEC_SECONDS = 3600
_PRECISION_FLAGS = {"fp16": ["--fp16"], "bf16": ["--bf16"], "int8": ["--int8", "--fp16"], "fp8": ["--fp8", "--fp16"]}


def _first_line(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="ascii", errors="replace") as file:
        return file.readline().strip("\0\n #")
    return ""


def machine_lines() -> List[str]:
    gpu = find_gpu()
    lines = [
        f"Board: {_first_line('/proc/device-tree/model') or platform.machine()}",
        f"System: {_first_line('/etc/nv_tegra_release') or platform.platform()}",
        f"Software: Stoker {__version__}, Python {platform.python_version()}, NumPy {np.__version__}",
    ]
    if gpu is None:
        return [*lines, "GPU: none"]
    return [
        *lines,
        f"GPU: {gpu.name}, sm_{gpu.sm}, {gpu.multiprocessors} multiprocessors",
        f"Driver: CUDA {gpu.driver.release}",
    ]


def dla_lines(engine: Engine) -> List[str]:
    return [
        f"DLA core {each.core}, {each.name}: {each.on_dla} runs on the DLA, the last in {each.seconds * 1e3:.3f} ms, "
        f"and {each.on_gpu} without it. {each.last_error}".rstrip()
        for each in engine.dla_counters
    ]


def layer_lines(engine: Engine, inputs: Mapping[str, np.ndarray]) -> List[str]:
    lines = ["", "Each layer, timed alone:", f"{'ms':>9}  {'Tactic':40}  Layer"]
    for layer, time in zip(engine.layers, engine.profile(inputs)):
        if time.calls:
            lines.append(f"{time.seconds * 1e3:9.3f}  {layer['tactic']:40}  {time.name[:80]}")
    return lines


def find_trtexec() -> Optional[str]:
    return shutil.which("trtexec") or shutil.which("trtexec", path=_JETPACK_TOOLS)


def _output_of(command: List[str]) -> str:
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_TRTEXEC_SECONDS)
    return finished.stdout.decode(errors="replace")


def _arguments(trtexec: str, model: str, engine: Engine, inputs: Mapping[str, np.ndarray]) -> List[str]:
    arguments = [f"--onnx={os.path.abspath(model)}", *_PRECISION_FLAGS.get(engine.header["precision"], [])]
    if "--memPoolSize" not in _output_of([trtexec, "--help"]):
        arguments.append("--workspace=1024")  # Before release 8.4 it allows itself only 16 MiB.
    if engine.profiles or any(isinstance(size, str) for tensor in engine.inputs for size in tensor.shape):
        shapes = (f"'{name}':{'x'.join(map(str, array.shape))}" for name, array in inputs.items() if array.ndim)
        arguments.append(f"--shapes={','.join(shapes)}")
    for counters in engine.dla_counters[:1]:
        arguments += [f"--useDLACore={max(counters.core, 0)}", "--allowGPUFallback"]
    return arguments


def tensorrt_line(trtexec: str, model: str, engine: Engine, inputs: Mapping[str, np.ndarray]) -> str:
    """TensorRT's time for the same model, precision and shapes."""
    try:
        arguments = _arguments(trtexec, model, engine, inputs)
        output = _output_of([trtexec, *arguments])
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"TensorRT: trtexec did not finish: {error}"
    # Release 7 gives each figure a line of its own.
    medians = [
        re.search(rf"\] {title}\b.*?median ?[=:] ([\d.e+-]+) ms", output, re.DOTALL)
        for title in ("(?:Host )?Latency", "GPU Compute")
    ]
    if medians[0] is None or medians[1] is None:
        errors = re.findall(r"\[E\] (.*)", output) or output.strip().splitlines()[-1:]
        return f"TensorRT: trtexec failed: {' '.join(errors[:2])[:400]}"
    release = re.search(r"\[TensorRT (v\d+)\]", output)
    return (
        f"TensorRT{f' {release.group(1)}' if release else ''}: {float(medians[0].group(1)):.3f} ms with copies, "
        f"{float(medians[1].group(1)):.3f} ms without (trtexec {' '.join(arguments[1:])})"
    )
