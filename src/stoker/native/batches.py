"""Compiling many modules: side by side where that pays, and through a cache on disk."""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import llvmlite

from stoker.caches import Cache, digest
from stoker.native.compile import compile_object
from stoker.native.machine import Machine
from stoker.workers import Workers

_CHARACTERS_PER_PROCESS = 600_000
"""They take LLVM about four times as long as a worker takes to start."""
_workers = Workers(Path(__file__).with_name("worker.py"))


class Unit(NamedTuple):
    text: str
    quick: bool = False


@functools.cache
def _compiler_digest() -> str:
    return digest(llvmlite.__version__, Path(__file__).with_name("compile.py").read_bytes())


def compile_objects(units: Sequence[Unit], machine: Machine, cache: Cache, most_processes: int = 1) -> list[bytes]:
    described = [machine.name, machine.architecture, machine.cpu, sorted(machine.features)]
    keys = {unit: digest(_compiler_digest(), repr((described, unit.quick)), unit.text) for unit in units}
    objects = {unit: code for unit, key in keys.items() if (code := cache.get(key))}
    waiting = collections.deque(sorted(keys.keys() - objects.keys(), key=lambda unit: len(unit.text)))

    def finish(unit: Unit, code: bytes) -> None:
        objects[unit] = code
        cache.put(keys[unit], code)

    def employ_worker() -> None:
        # What a worker fails at is left to this process, where an error has its proper form.
        with contextlib.suppress(IndexError, KeyError, OSError):
            while unit := waiting.pop():
                reply = _workers.ask({"text": unit.text, "quick": unit.quick, "machine": described})
                finish(unit, base64.b64decode(reply["object"]))

    processes = min(most_processes, sum(len(unit.text) for unit in waiting) // _CHARACTERS_PER_PROCESS)
    if processes > 1:
        with ThreadPoolExecutor(processes - 1) as pool:
            for _ in range(processes - 1):
                pool.submit(employ_worker)
            try:
                with contextlib.suppress(IndexError):
                    while unit := waiting.popleft():
                        finish(unit, compile_object(unit.text, machine, quick=unit.quick))
            finally:
                waiting.clear()
    for unit in keys.keys() - objects.keys():
        finish(unit, compile_object(unit.text, machine, quick=unit.quick))
    return [objects[unit] for unit in units]
