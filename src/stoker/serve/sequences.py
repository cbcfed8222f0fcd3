"""Triton's sequence extension: the open sequences of a model with state, and the threads that run their steps."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from stoker.runtime import DeviceError, Engine, Sequence
from stoker.serve.errors import Cause, RequestError
from stoker.serve.interface import SequenceStep
from stoker.serve.limits import Limits
from stoker.serve.metrics import ModelMetrics
from stoker.serve.tensors import Tensors


@dataclass(eq=False)
class _Slot:
    """`sequence` is None until a first step has succeeded, and after the last."""

    sequence: Sequence | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0
    last_used: float = 0


class Sequences:
    """Runs each sequence's steps in the order of their arrival. Use it from one event loop.

    A step that fails changes nothing: one that was to start a sequence opens none, and one that was to end it does not.
    """

    def __init__(self, engine: Engine, limits: Limits, metrics: ModelMetrics) -> None:
        self._engine, self._limits, self._metrics = engine, limits, metrics
        self._slots: dict[int | str, _Slot] = {}
        self._spare: list[Sequence] = []
        self._threads = ThreadPoolExecutor(limits.workers)

    def __len__(self) -> int:
        return len(self._slots)

    async def run(self, inputs: Tensors, step: SequenceStep) -> Tensors:
        slot = self._slot_for(step)
        slot.requests += 1
        try:
            async with slot.turn:
                if slot.sequence is None and not step.is_first:
                    raise _not_open(step)
                return await self._step(slot, inputs, step)
        finally:
            slot.requests, slot.last_used = slot.requests - 1, time.monotonic()
            if slot.sequence is None and not slot.requests:
                del self._slots[step.id]

    def _slot_for(self, step: SequenceStep) -> _Slot:
        if not step.id:
            raise RequestError("The model has state, so a request needs a sequence_id, and the first sequence_start.")
        if step.id not in self._slots:
            if not step.is_first:
                raise _not_open(step)
            self._close_idle()
            if len(self._slots) >= self._limits.max_sequences:
                message = f"The model has {len(self._slots)} open sequences, which is its limit. End one, or try later."
                raise RequestError(message, Cause.OVERLOADED)
            self._slots[step.id] = _Slot()
        return self._slots[step.id]

    def _close_idle(self) -> None:
        oldest = time.monotonic() - self._limits.sequence_timeout
        for key in [key for key, slot in self._slots.items() if not slot.requests and slot.last_used < oldest]:
            self._retire(self._slots.pop(key).sequence)

    def _retire(self, sequence: Sequence | None) -> None:
        """Keeps a few, whose memory and CUDA graph spare the next ones their start."""
        if sequence is not None and len(self._spare) < self._limits.workers:
            self._spare.append(sequence)

    async def _step(self, slot: _Slot, inputs: Tensors, step: SequenceStep) -> Tensors:
        sequence = slot.sequence if not step.is_first else self._spare.pop() if self._spare else None
        job = self._threads.submit(self._work, sequence, inputs, step.is_first, time.monotonic())
        try:
            sequence, outputs = await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            # The client cannot know whether a step that had begun has counted, so it must not go on from there.
            if not job.cancel():
                slot.sequence = None
            raise
        if sequence is not slot.sequence:
            self._retire(slot.sequence)
        slot.sequence = None if step.is_last else sequence
        self._retire(sequence if step.is_last else None)
        return outputs

    def _work(
        self, sequence: Sequence | None, inputs: Tensors, is_first: bool, queued: float
    ) -> tuple[Sequence, Tensors]:
        self._metrics.queue_seconds.observe(time.monotonic() - queued)
        started = time.thread_time()
        try:
            sequence = sequence or self._engine.create_sequence()
            if is_first:
                sequence.reset()
            return sequence, sequence.run(inputs, timeout=self._limits.timeout)
        except DeviceError as error:
            if "out of GPU memory" not in str(error):
                raise
            raise RequestError("The GPU has no memory left for this sequence. Try later.", Cause.OVERLOADED) from None
        finally:
            self._metrics.engine_cpu_seconds.inc(time.thread_time() - started)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def _not_open(step: SequenceStep) -> RequestError:
    return RequestError(
        f"Sequence {step.id!r} is not open: it has not started, has ended, was idle for too long, or had a step cut "
        "short. Start it with sequence_start."
    )
