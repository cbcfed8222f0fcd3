"""What a step of a key/value cache costs as the cache grows, in place and with an output of its own.

python -m benchmarks.in_place [--device cuda]

On a GPU the tensors are PyTorch's, since host arrays would cross the bus whole.
"""

import argparse
import functools
import statistics

import numpy as np
import onnx

import stoker
from benchmarks.overhead import ROUNDS, microseconds

HEADS, WIDTH, ROWS, CALLS = 8, 64, (64, 16384), 10


def step(rows, device):
    """The run in place, and the run into another buffer."""
    cache, row = f"float[1, {HEADS}, {rows}, {WIDTH}]", f"float[1, {HEADS}, 1, {WIDTH}]"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 24]>
        g ({cache} past, {row} new, int64[1] at) => ({cache} present) {{ present = TensorScatter(past, new, at) }}""")
    engine, past = stoker.build(model, device=device), np.zeros((1, HEADS, rows, WIDTH), np.float32)
    arrays = [past, np.ones((1, HEADS, 1, WIDTH), np.float32), np.array([rows - 1]), past.copy()]
    if engine.device == "cuda":
        import torch

        arrays = [torch.from_numpy(array).to(device) for array in arrays]
    feed = dict(zip(("past", "new", "at"), arrays, strict=False))
    runs = [functools.partial(engine.run, feed, {"present": present}) for present in (arrays[0], arrays[3])]
    assert all(run()["present"].sum() == HEADS * WIDTH for run in runs)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    runs = [run for rows in ROWS for run in step(rows, device)]
    rounds = [[microseconds(run, CALLS) for run in runs] for _ in range(ROUNDS)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, (short, long) in {"in place": times[::2], "apart": times[1::2]}.items():
        print(f"{name}: {short:.1f} µs at {ROWS[0]} rows, {long:.1f} µs at {ROWS[1]}: {long / short:.2f} times")


if __name__ == "__main__":
    main()
