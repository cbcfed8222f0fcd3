"""Fits the constants of the GPU's GEMM cost model, `targets/cuda/gemm/cost_model.py`, to timings.

    python benchmarks/fit_costs.py record timings.jsonl MODEL.onnx ...    # on the GPU; it adds to the file
    python benchmarks/fit_costs.py fit timings.jsonl                      # anywhere

`record` builds each model at optimization level 4 and notes every tile that the tuner times. `fit` prints the new
constants, and how the old and the new ones do on layers that the fit has not seen. The regret is the time lost by
timing only the first few tiles, so it says how many the tuner must compile.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import stoker
from stoker.targets.cuda.gemm import cost_model, search
from stoker.targets.cuda.gemm.cost_model import COSTS, Costs, Work
from stoker.targets.cuda.gemm.tiles import SplitK, Tile
from stoker.targets.cuda.gpus import GpuModel

STEPS, NUDGE, FOLDS = 20, 1e-3, 3
PRIOR = 0.1
"""The weight that holds a constant near its old value, so that one which the timings say little of stays there."""
LEVEL = 0.3
"""The weight of a layer's mean error. The order of its tiles matters more."""


class Timing(NamedTuple):
    work: Work
    tile: Tile
    gpu: GpuModel
    seconds: float


def record(path: Path, models: list[Path], precision: str) -> None:
    estimated: dict[float, tuple[Work, Tile, GpuModel]] = {}
    rank = search.ranked_tiles

    def ranked_tiles(gemm: Any, setting: Any) -> list[tuple[float, Tile]]:
        ranked, work = rank(gemm, setting), cost_model.work_of(gemm, setting)
        for cost, tile in ranked:
            estimated[cost * 1e6] = work, tile._replace(n=tile.columns, gates=1), setting.gpu
        return ranked

    def note(entry: logging.LogRecord) -> bool:
        # A candidate that does more than the GEMM has another estimate, and is left out.
        if " tried " in entry.msg and (found := estimated.get(entry.args[3])):
            with path.open("a") as file:
                fields = [*map(dataclasses.asdict, found), entry.args[2] / 1e6]
                print(json.dumps(fields, default=lambda split: split.value), file=file)
        return entry.levelno >= logging.WARNING

    log = logging.getLogger("stoker")
    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    with mock.patch.object(search, "ranked_tiles", ranked_tiles):
        for model in models:
            stoker.build(model, device="cuda", precision=precision, optimization_level=4, timing_cache=False)


def read(path: Path) -> list[list[Timing]]:
    """The timings of each layer."""
    layers = defaultdict(list)
    for work, tile, gpu, seconds in map(json.loads, path.read_text().splitlines()):
        timing = Timing(
            Work(**work | {"row_shape": tuple(work["row_shape"])}),
            Tile(**tile | {"box": tuple(tile["box"]), "split": SplitK(tile["split"])}),
            GpuModel(**gpu),
            seconds,
        )
        layers[timing.work, timing.gpu].append(timing)
    return list(layers.values())


def errors(layer: list[Timing], costs: Costs) -> np.ndarray:
    return np.log([cost_model.seconds(work, tile, gpu, costs) / seconds for work, tile, gpu, seconds in layer])


def fitted(layers: list[list[Timing]]) -> Costs:
    """Levenberg-Marquardt on the logarithms of the constants, which keeps them positive."""

    def residuals(change: np.ndarray) -> np.ndarray:
        each = [errors(layer, Costs(*np.exp(change) * COSTS)) for layer in layers]
        return np.concatenate([*(error - (1 - LEVEL) * error.mean() for error in each), PRIOR * change])

    change, damping, unit = np.zeros(len(COSTS)), 1.0, np.eye(len(COSTS))
    for _ in range(STEPS):
        now = residuals(change)
        slopes = np.stack([(residuals(change + NUDGE * axis) - now) / NUDGE for axis in unit], 1)
        trial = change - np.linalg.solve(slopes.T @ slopes + damping * unit, slopes.T @ now)
        is_better = np.square(residuals(trial)).sum() < np.square(now).sum()
        change, damping = (trial, damping / 3) if is_better else (change, damping * 5)
    return Costs(*(float(f"{cost:.2g}") for cost in np.exp(change) * COSTS))


def judge(name: str, cases: list[tuple[list[Timing], Costs]]) -> None:
    error = np.sqrt(np.square(np.concatenate([errors(*case) for case in cases])).mean())
    orders = [
        [timing.seconds for timing in sorted(layer, key=lambda timing: cost_model.seconds(*timing[:3], costs))]
        for layer, costs in cases
    ]
    regrets = (f"{most}: {np.mean([min(each[:most]) / min(each) - 1 for each in orders]):.1%}" for most in (1, 2, 4, 6))
    print(f"{name}: error {error:.1%}; regret with {', '.join(regrets)}")


def fit(path: Path) -> None:
    layers = read(path)
    print(f"{sum(map(len, layers))} timings of {len(layers)} layers")
    judge("as shipped", [(layer, COSTS) for layer in layers])
    unseen = []
    for fold in range(FOLDS):
        costs = fitted([layer for at, layer in enumerate(layers) if at % FOLDS != fold])
        unseen += [(layer, costs) for layer in layers[fold::FOLDS]]
    judge("fitted to the other layers", unseen)
    for name, old, new in zip(Costs._fields, COSTS, fitted(layers), strict=True):
        print(f"    {name}: float = {new:g}  # was {old:g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("record", "fit"))
    parser.add_argument("timings", type=Path)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    if arguments.command == "record":
        record(arguments.timings, arguments.models, arguments.precision)
    else:
        fit(arguments.timings)


if __name__ == "__main__":
    main()
