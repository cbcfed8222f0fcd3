"""A bundle's self-test: stored inputs, a sample of each expected output, and the comparison."""

import json
import time
import zipfile
from typing import Any, Dict, List, Mapping, NamedTuple, Optional

import numpy as np

from .engine import Engine, load
from .errors import EngineFileError, StokerError
from .program import Settings
from .tables import dtype_named

_SAMPLE_ELEMENTS = 4096
_TIMED_RUNS, _TIMED_SECONDS = 50, 2.0


class Stored(NamedTuple):
    """`shapes` has only the outputs whose values can be relied on, and `samples` a `sample` of each."""

    inputs: Dict[str, np.ndarray]
    shapes: Dict[str, List[int]]
    samples: Dict[str, np.ndarray]
    tolerance: float


def sample(array: np.ndarray) -> np.ndarray:
    """Evenly spread elements. The step is odd, so that it does not keep to one channel."""
    return array.reshape(-1)[:: array.size // _SAMPLE_ELEMENTS | 1].copy()


def deviation(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest error as a share of the largest magnitude. Integers must be equal."""
    if found.shape != expected.shape:
        return float("inf")
    if "float" not in expected.dtype.name:
        return 0.0 if np.array_equal(found, expected) else float("inf")
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if not (same | (finite & np.isfinite(found))).all():
        return float("inf")
    if same.all():
        return 0.0
    return float(np.abs(found[finite] - expected[finite]).max() / max(np.abs(expected[finite]).max(), 1e-6))


def pack(stored: Stored) -> Dict[str, Any]:
    """Arrays for `numpy.savez`, as bytes: a board's NumPy may lack their types, and not every name can be saved."""
    groups = {"inputs": stored.inputs, "samples": stored.samples}
    listed = [(group, name, array) for group, arrays in groups.items() for name, array in arrays.items()]
    described = [(group, name, array.dtype.name, array.shape) for group, name, array in listed]
    manifest = json.dumps({"arrays": described, "shapes": stored.shapes, "tolerance": stored.tolerance}).encode()
    contents = [manifest] + [array.tobytes() for _, _, array in listed]
    return {f"part{number}": np.array(bytearray(content), np.uint8) for number, content in enumerate(contents)}


def read_stored(path: str) -> Stored:
    groups: Dict[str, Dict[str, np.ndarray]] = {"inputs": {}, "samples": {}}
    try:
        with np.load(path, allow_pickle=False) as parts:
            manifest = json.loads(parts["part0"].tobytes().decode())
            for number, (group, name, dtype, shape) in enumerate(manifest["arrays"], 1):
                groups[group][name] = parts[f"part{number}"].view(dtype_named(dtype)).reshape(shape)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise EngineFileError(f"cannot read the self-test's data '{path}': {error}. Copy the bundle again.") from None
    return Stored(groups["inputs"], manifest["shapes"], groups["samples"], manifest["tolerance"])


def mismatches(results: Mapping[str, np.ndarray], stored: Stored) -> List[str]:
    found = []
    for name, shape in stored.shapes.items():
        if name not in results or list(results[name].shape) != shape:
            found.append(f"output '{name}' does not have the expected shape {shape}")
            continue
        error = deviation(sample(results[name]), stored.samples[name])
        if error > stored.tolerance:
            found.append(f"output '{name}' is off by {error:.2g} of its range; {stored.tolerance:g} is allowed")
    return found


def latency(engine: Engine, inputs: Mapping[str, np.ndarray]) -> float:
    """The median seconds of a run, copies to and from a GPU included."""
    times: List[float] = []
    while len(times) < 3 or (len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS):
        start = time.perf_counter()
        engine.run(inputs)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def _problem(engine_path: str, data_path: str) -> Optional[str]:
    engine, stored = load(engine_path, Settings(repeats_draws=True)), read_stored(data_path)
    print(f"Loaded for {engine.device} ({engine.target['name']}).")
    results = engine.run(stored.inputs)
    for name in results:
        if name not in stored.shapes:
            print(f"Output '{name}' is not compared: at this precision, near ties change it.")
    print(f"Latency: {latency(engine, stored.inputs) * 1e3:.3f} ms")
    return "; ".join(mismatches(results, stored)) or None


def run_selftest(engine_path: str, data_path: str) -> int:
    """Prints the result, and returns the exit status."""
    try:
        problem = _problem(engine_path, data_path)
    except StokerError as error:
        problem = str(error)
    print(f"FAIL: {problem}" if problem else "PASS")
    return 1 if problem else 0
