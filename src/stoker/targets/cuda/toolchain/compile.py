"""Compiling kernels ahead of time, side by side, through a cache on disk."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import re
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.caches import NO_CACHE, Cache, digest
from stoker.errors import OptionError
from stoker.loops.kernels import Image
from stoker.targets.cuda.gpus import GPUS, GpuModel
from stoker.targets.cuda.kernel import ENTRY, GpuKernel, LlvmKernel, TritonKernel
from stoker.workers import Workers

_log = logging.getLogger("stoker")
_PACKAGE = Path(__file__).parents[1]
_OLDEST_TRITON = 3, 6
_NEEDS_TRITON = {110: (3, 7)}
MOST_WORKERS = 32
_workers = Workers(Path(__file__).with_name("worker.py"))
_PTX_FOR_LLVM = 65
"""The first version with all of Turing's tensor-core instructions."""


@dataclass(frozen=True)
class Binary:
    image: Image
    threads: int
    shared_bytes: int
    registers: int = 0
    spills: bool = False


@functools.cache
def triton_version() -> str:
    advice = "In Stoker's source folder run `pip install '.[cuda]'`, or build for the CPU."
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        raise OptionError(f"building for a GPU needs Triton, which is not installed. {advice}") from None
    if _release(version) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise OptionError(f"building for a GPU needs Triton {oldest} or later, and {version} is installed. {advice}")
    return version


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def knows(gpu: GpuModel) -> bool:
    """Whether the Triton that is installed compiles for this very architecture."""
    return gpu.architecture in GPUS and _release(triton_version()) >= _NEEDS_TRITON.get(gpu.sm, _OLDEST_TRITON)


@functools.cache
def toolchain_digest() -> str:
    """Changes with all that a kernel's code depends on besides its own source."""
    modules = sorted(path for folder in ("device", "toolchain") for path in (_PACKAGE / folder).glob("*.py"))
    return hashlib.sha256(b"".join([triton_version().encode(), *map(Path.read_bytes, modules)])).hexdigest()[:16]


def compile_kernels(
    kernels: Sequence[GpuKernel],
    gpu: GpuModel,
    files: Sequence[str] = (),
    cache: Cache = NO_CACHE,
    *,
    assembles: bool = True,
) -> list[Binary | None]:
    """The code of each kernel, or None for one that the GPU cannot hold or Triton cannot compile.

    Given the `files` that hold the kernels' sources, the code has line information.
    Unless it `assembles`, it is PTX alone.
    """
    triton_version()
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_WORKERS))
    try:
        return list(
            pool.map(
                functools.partial(_compile, gpu=gpu, cache=cache, assembles=assembles),
                kernels,
                files or [""] * len(kernels),
            )
        )
    finally:
        pool.shutdown(cancel_futures=True)


def _llvm_request(kernel: LlvmKernel, gpu: GpuModel) -> dict[str, Any]:
    return {
        "llvm": {"shared": kernel.shared_bytes, "num_warps": kernel.warps},
        "options": {"ptx_version": min(gpu.ptx_version or _PTX_FOR_LLVM, _PTX_FOR_LLVM)},
    }


def _triton_request(kernel: TritonKernel, gpu: GpuModel) -> dict[str, Any]:
    return {
        "parameters": kernel.parameters,
        "gluon": kernel.gluon,
        "cluster": kernel.cluster,
        "unsigned": kernel.unsigned,
        "options": {
            "num_warps": kernel.warps,
            "maxnreg": kernel.registers,
            "num_stages": kernel.stages,
            "ptx_version": gpu.ptx_version,
            "enable_fp_fusion": kernel.contracts,
            "enable_reflect_ftz": False,
            "sanitize_overflow": False,
        },
    }


def _compile(kernel: GpuKernel, file: str, gpu: GpuModel, cache: Cache, assembles: bool) -> Binary | None:
    request = {
        "source": kernel.source,
        "file": file,
        "entry": ENTRY,
        "symbol": kernel.symbol,
        "sm": gpu.sm,
        "assemble": assembles,
        "shared_bytes": gpu.shared_bytes_per_block,
        **(_llvm_request(kernel, gpu) if isinstance(kernel, LlvmKernel) else _triton_request(kernel, gpu)),
    }
    key = digest(json.dumps(request), toolchain_digest())
    if known := cache.get(key):
        reply = json.loads(zlib.decompress(known))
    else:
        reply = _workers.ask(request)
        if "error" in reply:
            _log.warning("Triton could not compile %s for %s: %s", kernel.symbol, gpu.architecture, reply["error"])
            return None
        cache.put(key, zlib.compress(json.dumps(reply).encode(), 1))
    if reply["shared_bytes"] > gpu.shared_bytes_per_block:
        return None
    # An old driver cannot load the cubin. It was made all the same, for what the assembler says about it.
    image = Image(b"" if gpu.ptx_version else base64.b64decode(reply["cubin"]), reply["ptx"])
    return Binary(image, reply["threads"], reply["shared_bytes"], reply["registers"], reply["spills"])
