"""How long do builds take, and how fast are their engines, beside another checkout of Stoker?

    python benchmarks/build_speed.py --peer OTHER_CHECKOUT --work FOLDER [--target jetson-orin] MODEL.onnx ...

Each build is a new process with empty caches, and counts with all of its workers. The peer's times and engines stay in
FOLDER for later runs. `--again` also builds each model a second time, and a third with other weights. `--race` times
the two engines in turns.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import onnx

HERE = Path(__file__).resolve().parents[1]
BUILD = "import json, sys, stoker; stoker.build(sys.argv[1], **json.loads(sys.argv[2])).save(sys.argv[3])"
ROUNDS, SECONDS_PER_TURN = 6, 0.05


class Seconds(NamedTuple):
    processor: float
    wall: float


def build(checkout: Path, model: Path, options: dict[str, Any], engine: Path, cache: str) -> Seconds:
    environment = {**os.environ, "PYTHONPATH": str(checkout / "src"), "XDG_CACHE_HOME": cache}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-c", BUILD, model, json.dumps(options), engine], env=environment, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Seconds(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, time.perf_counter() - start)


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from [attribute.t] if attribute.type == attribute.TENSOR else tensors_of(attribute.g)


def retrained(model: Path, path: Path) -> Path:
    """The model with each of its float tensors changed by about a percent."""
    proto, random = onnx.load(model), np.random.default_rng(0)
    for tensor in tensors_of(proto.graph):
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > 4:
            noise = 1 + random.random(array.shape, np.float32) / 100
            tensor.CopyFrom(onnx.numpy_helper.from_array(array * noise, tensor.name))
    onnx.save(proto, path)
    return path


def runtime_of(checkout: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, checkout / "src/stoker/runtime/__init__.py")
    if name not in sys.modules:
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def race(engines: list[Any]) -> list[float]:
    """The least time of each, at the shapes that they were tuned for."""
    shapes, random = engines[0].header["usual_shapes"], np.random.default_rng(0)
    inputs = {
        x.name: np.asarray(random.random(shapes[x.name]) + (np.dtype(x.dtype).kind != "f")).astype(x.dtype)
        for x in engines[0].inputs
    }
    least = [np.inf] * len(engines)
    for _ in range(ROUNDS):
        for number, engine in enumerate(engines):
            end = time.perf_counter() + SECONDS_PER_TURN
            while (start := time.perf_counter()) < end:
                engine.run(inputs)
                least[number] = min(least[number], time.perf_counter() - start)
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--target")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--race", action="store_true", help="time the engines of an earlier run, and build nothing")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    options = {name: getattr(arguments, name) for name in ("target", "precision", "threads")}
    ratios = []
    for model in arguments.models:
        name = model.parent.name if model.stem == "model" else model.stem
        stem = "-".join(map(str, [name, *options.values()]))
        theirs, ours, record = (arguments.work / f"{stem}.{end}" for end in ("peer.engine", "engine", "json"))
        if arguments.race:
            sides = (runtime_of(arguments.peer, "peer"), theirs), (runtime_of(HERE, "own"), ours)
            peer_seconds, seconds = race([runtime.load(path, threads=arguments.threads) for runtime, path in sides])
            ratios.append(peer_seconds / seconds)
            print(f"{name}: the peer's engine {peer_seconds * 1e3:.3f} ms, ours {seconds * 1e3:.3f}", flush=True)
            continue
        if not record.exists():
            with tempfile.TemporaryDirectory() as cache:
                record.write_text(json.dumps(build(arguments.peer, model, options, theirs, cache)))
        with tempfile.TemporaryDirectory() as cache:
            peer, first = Seconds(*json.loads(record.read_text())), build(HERE, model, options, ours, cache)
            ratios.append(peer.processor / first.processor)
            line = f"{name}: peer {peer.processor:.1f} s, ours {first.processor:.1f} (wall {first.wall:.1f})"
            if arguments.again:
                for label, path in (("again", model), ("other weights", retrained(model, Path(cache, "other.onnx")))):
                    line += f", {label} {build(HERE, path, options, Path(cache, 'engine'), cache).processor:.2f}"
        print(f"{line}, ratio {ratios[-1]:.2f}", flush=True)
    print(f"geometric mean of the peer's time over ours: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
