"""The host's time for `enqueueV3`, beside the C runtime's `stoker_enqueue`: medians of interleaved rounds.

python -m benchmarks.cpp_enqueue SDK      # A folder from `stoker sdk`. With a GPU, it needs nvcc.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import stoker
from benchmarks.overhead import chain
from stoker.runtime.cuda import find_gpu

SOURCE = Path(__file__).with_suffix(".cpp")


def main(sdk: Path) -> None:
    gpu = find_gpu()
    compiler = ["nvcc"] if gpu else ["c++", f"-I{sdk}/include/host_cuda"]
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"-I{sdk}/include", f"-L{sdk}/lib", "-Xlinker", f"-rpath={sdk}/lib"]
        subprocess.run([*compiler, "-O2", SOURCE, *paths, "-lnvinfer", "-o", f"{folder}/program"], check=True)
        for layers in (1, 10):
            stoker.build(chain(layers), optimization_level=0).save(f"{folder}/model.engine")
            plain, ours = map(float, subprocess.check_output([f"{folder}/program", f"{folder}/model.engine"]).split())
            times = f"stoker_enqueue {plain:.2f} µs, enqueueV3 {ours:.2f} µs ({ours - plain:+.2f}, {ours / plain:.2f}x)"
            print(f"{gpu.name if gpu else 'CPU'}, {layers} layers: {times}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
