"""Checking an engine's GPU code against what a Jetson's oldest driver can load.

`python -m tests.support.boards MODEL...` cross-builds each model for every board in FP16, and checks it.
No kernel may spill registers.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import stoker
from stoker.runtime.tables import decode_code

# The GPU, the newest PTX that the driver reads, and the shared memory of a block in KiB.
BOARDS = {
    "jetson-nano": (53, 6.3, 48),
    "jetson-tx2": (62, 6.3, 48),
    "jetson-xavier": (72, 6.3, 96),
    "sm_75": (75, 8.7, 64),
    "jetson-orin": (87, 7.4, 163),
}


def old_assembler():
    """ptxas 11.8, the oldest to be had. It refuses an instruction that is newer than the PTX's own version."""
    paths = (Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path)
    return next((path for path in paths if path.exists()), None) or pytest.skip("nvidia-cuda-nvcc-cu11 is missing")


def ptx_kernels(engine):
    (target,) = (target for target in engine.file.directory.targets if target.device == "cuda")
    return [kernel for kernel in decode_code(target.code).kernels if kernel.ptx]


def check_kernels(engine, board, scratch):
    """Returns how many kernels there are."""
    sm, newest, shared_kib = BOARDS[board]
    kernels = ptx_kernels(engine)
    for kernel in kernels:
        ptx = kernel.ptx.decode().rstrip("\0")
        assert float(re.search(r"\.version (\S+)", ptx)[1]) <= newest
        assert kernel.shared_bytes <= shared_kib * 1024
        Path(scratch, "kernel.ptx").write_text(ptx.replace(f".version {newest}", f".version {min(newest, 7.8)}"))
        command = [old_assembler(), "-v", f"-arch=sm_{sm}", "kernel.ptx"]
        report = subprocess.run(command, cwd=scratch, check=True, capture_output=True, text=True).stderr
        assert not re.search(r"[1-9]\d* bytes spill", report), report
    return len(kernels)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for model in sys.argv[1:]:
            for name in BOARDS:
                built = stoker.build(model, target=name, precision="fp16", optimization_level=0)
                print(f"{model} for {name}: {check_kernels(built, name, folder)} kernels assemble", flush=True)
