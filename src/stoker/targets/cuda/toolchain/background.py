"""Compiling kernels while the build goes on to write and time others."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from stoker.loops.kernels import Kernel
from stoker.targets.cuda.kernel import GpuKernel
from stoker.targets.cuda.toolchain.compile import MOST_WORKERS, Binary


class BackgroundCompiler:
    """`known` are the kernels that need no compiling."""

    def __init__(self, compile_one: Callable[[GpuKernel], Binary | None], known: Collection[Kernel]) -> None:
        self._compile, self._known = compile_one, known
        self._pool: ThreadPoolExecutor | None = None
        self._futures: dict[Kernel, Future[Binary | None]] = {}

    def start(self, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            if isinstance(kernel, GpuKernel) and kernel not in self._known and kernel not in self._futures:
                self._pool = self._pool or ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_WORKERS))
                self._futures[kernel] = self._pool.submit(self._compile, kernel)

    def results(self, kernels: Sequence[Kernel]) -> dict[Kernel, Binary | None]:
        """Waits for those of the kernels that were started."""
        return {kernel: self._futures.pop(kernel).result() for kernel in kernels if kernel in self._futures}

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._futures = (
            None,
            {kernel: each for kernel, each in self._futures.items() if not each.cancelled()},
        )
