"""Sizes that change in every step of a sequence, such as the length of a KV cache, and that a GPU's kernels load.

The host knows them, and uploads them before a run. No launch and no address then depends on them, so that one CUDA
graph serves every length.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.ir import sizes
from stoker.ir.dtypes import INT64
from stoker.ir.sizes import Size
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import THREADS, Launch, Target
from stoker.loops.steps import Branch, Layer, Program, Publish, Repeat, Step
from stoker.plan.fetched_sizes import with_fetched_sizes
from stoker.plan.lifetimes import mentioned_buffers
from stoker.runtime.tables import Link


class ResidentSizes:
    """`steps` replace the program's. `rooms` gives the bytes, at the capacity, of the buffers that grow."""

    def __init__(self, program: Program, target: Target, state: Mapping[str, Any] | None) -> None:
        self.steps: tuple[Step, ...] = program.steps
        self.rooms: dict[Buffer, Size] = {}
        if state is None or not state["resident"] or target.device != "cuda":
            return
        inputs = {buffer.name: buffer for buffer in program.inputs}
        symbols = tuple(
            dict.fromkeys(
                each for name, axis in state["resident"] for each in sizes.symbols_of([inputs[name].shape[axis]])
            )
        )
        cache = next(link for link in (Link(*each) for each in state["links"]) if link.axis >= 0)
        self._buffer = Buffer(INT64, (len(symbols),), name="lengths")
        self._places = {symbol: (self._buffer, at) for at, symbol in enumerate(symbols)}
        self._largest = dict.fromkeys(symbols, program.inputs[cache.input].shape[cache.axis])
        self._early = sizes.symbols_of(size for buffer in program.inputs for size in buffer.shape) | {THREADS}
        self._target = target
        self.steps = (Publish(self._buffer, symbols), *self._steps(program.steps))

    def _steps(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(map(self._step, steps))

    def _step(self, step: Step) -> Step:
        if isinstance(step, Branch):
            return Branch(step.condition, self._steps(step.then), self._steps(step.otherwise))
        if isinstance(step, Repeat):
            return dataclasses.replace(step, body=self._steps(step.body))
        if not isinstance(step, Layer):
            return step
        for buffer in mentioned_buffers(step):
            used = sizes.symbols_of(buffer.shape)
            if buffer.storage is Storage.TEMPORARY and used <= self._early and not used.isdisjoint(self._places):
                self.rooms[buffer] = sizes.maximum(buffer.nbytes, sizes.substitute(buffer.nbytes, self._largest))
        choices = [dataclasses.replace(each, launches=tuple(map(self._launch, each.launches))) for each in step.choices]
        return dataclasses.replace(step, choices=tuple(choices), reads=step.reads | {self._buffer})

    def _launch(self, launch: Launch) -> Launch:
        """One that cannot load the sizes is told them. That is as right, and leaves the run without a graph."""
        return with_fetched_sizes(launch, self._places, self._target, are_ready=True) or launch
