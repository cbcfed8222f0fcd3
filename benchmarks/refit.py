"""How long does a refit take, and does it equal a fresh build?

    python -m benchmarks.refit MODEL.onnx [--device cuda] [--precision fp16]

Builds the model, changes its weights, and times `stoker.build(..., refit=engine)` from the new file.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import stoker
from benchmarks.build_speed import retrained

RUNS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--optimization-level", type=int, default=3)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        model = options.pop("model")
        other = retrained(model, Path(folder, "other.onnx"))
        # With a timing cache of their own, the builds have the same tactics and take no engine from the cache.
        options["timing_cache"] = Path(folder, "timings.json")
        old, seconds = stoker.build(model, **options), []
        for _ in range(RUNS):
            start = time.perf_counter(), time.process_time()
            refitted = stoker.build(other, refit=old, **options)
            seconds.append((time.perf_counter() - start[0], time.process_time() - start[1]))
        print("A refit takes {:.2f} s, and {:.2f} s of processor time.".format(*np.min(seconds, 0)), flush=True)
        shapes, random = old.header["usual_shapes"], np.random.default_rng(0)
        inputs = {x.name: np.asarray(random.random(shapes[x.name])).astype(x.dtype) for x in old.inputs}
        after, fresh, before = (engine.run(inputs) for engine in (refitted, stoker.build(other, **options), old))
        for label, outputs in (("a fresh build's", fresh), ("the old weights'", before)):
            print(f"Its outputs equal {label}: {all(np.array_equal(after[name], outputs[name]) for name in after)}")


if __name__ == "__main__":
    main()
