"""A bundle's self-test: stored inputs, a sample of each expected output, and the comparison."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from typing import Any, Dict, List, Mapping, NamedTuple, Optional

import numpy as np

from .board_report import dla_lines, find_trtexec, layer_lines, machine_lines, tensorrt_line
from .comparison import difference, list_rows, matched, peak, spare_rows, tied_share
from .engine import Engine, load
from .engine_file import is_same_file, save_atomically
from .errors import EngineFileError, StokerError
from .program import Settings
from .session import with_own_ranks
from .tables import dtype_named, linked_tensors

MODEL_FILE = "model.onnx"

_SAMPLE_ELEMENTS = 4096
_TIMED_RUNS, _TIMED_SECONDS = 50, 2.0


class Stored(NamedTuple):
    """`samples` has a `sample` of each output, and `scales` the magnitude against which each element of that is judged.

    That is infinite where a near tie decides. For an output in `lists`, they hold the entries that no near tie decides,
    and the magnitudes of their fields. `lists` gives the least and the greatest number of its entries.
    """

    inputs: Dict[str, np.ndarray]
    shapes: Dict[str, List[int]]
    samples: Dict[str, np.ndarray]
    tolerance: float
    scales: Mapping[str, np.ndarray] = {}
    lists: Mapping[str, List[int]] = {}


def sample(array: np.ndarray) -> np.ndarray:
    """Evenly spread elements. The step shares no factor with any axis, so that it visits every channel."""
    step = max(array.size // _SAMPLE_ELEMENTS, 1)
    while array.size and math.gcd(step, array.size) != 1:
        step += 1
    return array.reshape(-1)[::step].copy()


def errors(found: np.ndarray, expected: np.ndarray, scales: Any) -> np.ndarray:
    """Each element's error as a share of its scale."""
    with np.errstate(all="ignore"):
        gaps = np.where((found != found) & (expected != expected), 0, difference(found, expected))
        shares = np.where((gaps == 0) | np.isinf(scales), 0, gaps / scales)
    return np.where(np.isnan(shares), np.inf, shares)


def deviation(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest error as a share of the largest magnitude. Integers must be equal."""
    if found.shape != expected.shape:
        return float("inf")
    if "float" not in expected.dtype.name:
        return 0.0 if np.array_equal(found, expected) else float("inf")
    return float(errors(found, expected, max(peak(expected), 1e-6)).max()) if expected.size else 0.0


def pack(stored: Stored) -> Dict[str, Any]:
    """Arrays for `numpy.savez`, as bytes: a board's NumPy may lack their types, and not every name can be saved."""
    groups = {"inputs": stored.inputs, "samples": stored.samples, "scales": stored.scales}
    listed = [(group, name, array) for group, arrays in groups.items() for name, array in arrays.items()]
    described = [(group, name, array.dtype.name, array.shape) for group, name, array in listed]
    manifest = {"arrays": described, "shapes": stored.shapes, "tolerance": stored.tolerance, "lists": stored.lists}
    contents = [json.dumps(manifest).encode()] + [array.tobytes() for _, _, array in listed]
    return {f"part{number}": np.array(bytearray(content), np.uint8) for number, content in enumerate(contents)}


def read_stored(path: str) -> Stored:
    groups: Dict[str, Dict[str, np.ndarray]] = {"inputs": {}, "samples": {}, "scales": {}}
    try:
        with np.load(path, allow_pickle=False) as parts:
            manifest = json.loads(parts["part0"].tobytes().decode())
            for number, (group, name, dtype, shape) in enumerate(manifest["arrays"], 1):
                groups[group][name] = parts[f"part{number}"].view(dtype_named(dtype)).reshape(shape)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise EngineFileError(f"cannot read the self-test's data '{path}': {error}. Copy the bundle again.") from None
    shapes, tolerance = manifest["shapes"], manifest["tolerance"]
    return Stored(groups["inputs"], shapes, groups["samples"], tolerance, groups["scales"], manifest["lists"])


def _list_mismatch(name: str, result: np.ndarray, stored: Stored) -> Optional[str]:
    rows, expected, (least, most) = (
        list_rows(result, tuple(stored.shapes[name])),
        stored.samples[name],
        stored.lists[name],
    )
    spare = spare_rows(most, stored.tolerance)
    if not least - spare <= len(rows) <= most + spare:
        return f"has {len(rows)} entries, and should have about {(least + most) // 2}"
    missing = int((~matched(rows, expected, stored.scales[name] * stored.tolerance)).sum())
    if missing > spare_rows(len(expected), stored.tolerance):
        return f"lacks {missing} of the {len(expected)} entries that were looked for"
    return None


def _mismatch(name: str, result: Optional[np.ndarray], stored: Stored) -> Optional[str]:
    if result is not None and name in stored.lists:
        return _list_mismatch(name, result, stored)
    if result is None or list(result.shape) != stored.shapes[name]:
        return f"does not have the expected shape {stored.shapes[name]}"
    expected, scales = stored.samples[name], stored.scales.get(name)
    if scales is None or not expected.size:
        error = deviation(sample(result), expected)
    else:
        # Where some elements are near ties, so may a few others be.
        spare = int(tied_share(stored.tolerance) * expected.size) if np.isinf(scales).any() else 0
        error = np.sort(errors(sample(result), expected, scales))[-1 - spare]
    return f"is off by {error:.2g} of its range; {stored.tolerance:g} is allowed" if error > stored.tolerance else None


def mismatches(results: Mapping[str, np.ndarray], stored: Stored) -> List[str]:
    problems = ((name, _mismatch(name, results.get(name), stored)) for name in stored.shapes)
    return [f"output '{name}' {problem}" for name, problem in problems if problem]


def latency(engine: Engine, inputs: Mapping[str, np.ndarray]) -> float:
    """The median seconds of a run, copies to and from a GPU included."""
    times: List[float] = []
    while len(times) < 3 or (len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS):
        start = time.perf_counter()
        engine.run(inputs)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def _run_in_c(program: str, engine_path: str, engine: Engine, inputs: Mapping[str, np.ndarray]) -> Dict[str, Any]:
    """The outputs that `frame_loop`, the C runtime's example, gives."""
    with tempfile.TemporaryDirectory() as folder:
        command = [os.path.abspath(program), engine_path, "--frames", "1", "--seed", "0", "--save", folder]
        for number, (name, array) in enumerate(inputs.items()):
            array.tofile(f"{folder}/input{number}")
            command += ["--input", f"{name}={folder}/input{number}"]
            command += ["--shape", f"{name}={'x'.join(map(str, array.shape))}"]
        try:
            printed = subprocess.check_output(command)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "strerror", "it failed")
            raise StokerError(f"cannot run '{program}': {reason}. README.md says how to build frame_loop.") from None
        directory, shapes = engine.file.directory, re.findall(rb": \w+ (\[[\d, ]*\])$", printed, re.MULTILINE)
        linked = {number - len(directory.inputs) for number in linked_tensors(directory)}
        outputs = [(number, tensor) for number, tensor in enumerate(directory.outputs) if number not in linked]
        results = {
            tensor.name: np.fromfile(f"{folder}/{number}.bin", tensor.dtype).reshape(json.loads(shape.decode()))
            for (number, tensor), shape in zip(outputs, shapes)
        }
    return with_own_ranks(results)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Report:
    """Its `summary` is printed too."""

    def __init__(self, path: Optional[str]) -> None:
        self.path = path
        self.summary: List[str] = []
        self.details: List[str] = []

    def say(self, line: str) -> None:
        print(line, flush=True)
        self.summary.append(line)

    def save(self, verdict: str) -> None:
        if self.path is not None:
            lines = ["Stoker self-test report, version 1", verdict, *machine_lines(), *self.summary, *self.details, ""]
            try:
                save_atomically(self.path, ["\n".join(lines).encode(errors="replace")])
            except StokerError as error:
                _note(f"There is no report: {error}")
                self.path = None


def _verdict(problems: List[str]) -> str:
    return f"FAIL: {'; '.join(problems)}" if problems else "PASS"


def _problems(
    engine_path: str, data_path: str, program: Optional[str], model: Optional[str], report: _Report
) -> List[str]:
    engine, stored = load(engine_path, Settings(repeats_draws=True)), read_stored(data_path)
    report.say(f"Loaded for {engine.device} ({engine.target['name']}).")
    problems = mismatches(engine.run(stored.inputs), stored)
    if engine.dla_counters:
        alone = load(engine_path, Settings(repeats_draws=True, dla_core=-1))
        problems += [f"without the DLA, {problem}" for problem in mismatches(alone.run(stored.inputs), stored)]
    if program:
        in_c = mismatches(_run_in_c(program, engine_path, engine, stored.inputs), stored)
        problems += [f"in C, {problem}" for problem in in_c]
    for name in stored.lists:
        print(f"Output '{name}' is compared in any order, by {len(stored.samples[name])} entries and by its length.")
    report.say(f"Latency: {latency(engine, stored.inputs) * 1e3:.3f} ms")
    for line in dla_lines(engine):
        report.say(line)
    if report.path is not None:
        report.details = layer_lines(engine, stored.inputs)
        trtexec = find_trtexec()
        if trtexec and model:
            report.save(_verdict(problems))  # What follows is long, and may be interrupted.
            _note("Timing TensorRT on the same model. Building its engine may take many minutes.")
            report.say(tensorrt_line(trtexec, model, engine, stored.inputs))
        elif trtexec:
            report.say("TensorRT was not timed, for want of the model. Give it with --onnx FILE.")
        else:
            report.summary.append("TensorRT was not timed: its trtexec is not installed.")
    return problems


def run_selftest(
    engine_path: str,
    data_path: str,
    program: Optional[str] = None,
    report_path: Optional[str] = None,
    model: Optional[str] = None,
) -> int:
    """Prints the result, and returns the exit status.

    `program` is the C example, which is then checked too. `model` is the ONNX file, on which TensorRT is timed.
    """
    report = _Report(report_path)
    try:
        problems = _problems(engine_path, data_path, program, model, report)
    except StokerError as error:
        problems = [str(error)]
    report.save(_verdict(problems))
    if report.path is not None:
        _note(f"Please send us {report.path!a}. It names the model's layers, and holds none of its data.")
    print(_verdict(problems))
    return 1 if problems else 0


def main(engine_path: str) -> int:
    """A bundle's `selftest.py`. Its other files lie beside the engine."""
    folder = os.path.dirname(engine_path)
    model, data = os.path.join(folder, MODEL_FILE), os.path.join(folder, "selftest.npz")
    parser = argparse.ArgumentParser(description="Check the engine's answers here, and write a report.")
    parser.add_argument("program", nargs="?", help="the built C example, frame_loop, to check the C runtime too")
    parser.add_argument("--onnx", metavar="FILE", help="the model, to time TensorRT on it where that is installed")
    parser.add_argument("--report", metavar="FILE", default=os.path.join(folder, "selftest-report.txt"))
    options = parser.parse_args()
    if options.onnx and not os.path.isfile(options.onnx):
        parser.error(f"there is no file '{options.onnx}'")
    model = options.onnx or model
    for path in filter(None, (engine_path, data, model, options.program)):
        if is_same_file(options.report, path):
            parser.error(f"the report would overwrite '{path}'")
    return run_selftest(engine_path, data, options.program, options.report, model if os.path.isfile(model) else None)
