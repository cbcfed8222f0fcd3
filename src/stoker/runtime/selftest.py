"""A bundle's self-test: stored inputs, a sample of each expected output, and the comparison."""

import json
import math
import os
import re
import subprocess
import tempfile
import time
import zipfile
from typing import Any, Dict, List, Mapping, NamedTuple, Optional

import numpy as np

from .comparison import difference, list_rows, matched, peak, spare_rows, tied_share
from .engine import Engine, load
from .errors import EngineFileError, StokerError
from .program import Settings
from .session import with_own_ranks
from .tables import dtype_named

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
        outputs, shapes = engine.file.directory.outputs, re.findall(rb": \w+ (\[[\d, ]*\])$", printed, re.MULTILINE)
        results = {
            tensor.name: np.fromfile(f"{folder}/{number}.bin", tensor.dtype).reshape(json.loads(shape.decode()))
            for number, (tensor, shape) in enumerate(zip(outputs, shapes))
        }
    return with_own_ranks(results)


def _problem(engine_path: str, data_path: str, program: Optional[str]) -> Optional[str]:
    engine, stored = load(engine_path, Settings(repeats_draws=True)), read_stored(data_path)
    print(f"Loaded for {engine.device} ({engine.target['name']}).")
    results = engine.run(stored.inputs)
    in_c = mismatches(_run_in_c(program, engine_path, engine, stored.inputs), stored) if program else []
    for name in stored.lists:
        print(f"Output '{name}' is compared in any order, by {len(stored.samples[name])} entries and by its length.")
    print(f"Latency: {latency(engine, stored.inputs) * 1e3:.3f} ms")
    return "; ".join(mismatches(results, stored) + [f"in C, {problem}" for problem in in_c]) or None


def run_selftest(engine_path: str, data_path: str, program: Optional[str] = None) -> int:
    """Prints the result, and returns the exit status. `program` is the C example, which is then checked too."""
    try:
        problem = _problem(engine_path, data_path, program)
    except StokerError as error:
        problem = str(error)
    print(f"FAIL: {problem}" if problem else "PASS")
    return 1 if problem else 0
