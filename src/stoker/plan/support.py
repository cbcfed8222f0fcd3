"""The part of a plan that is the same for every model. It holds the entries, and carries out commands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from stoker.native import I32, I64, PTR, Machine, Module, Value, compile_object
from stoker.plan.commands import EXECUTE, MOST_OPERANDS, PLAN_RUN, PLAN_SETUP, Kind
from stoker.plan.gpu_queue import layer_nanoseconds, release_queue, write_gpu_queue
from stoker.plan.overlaps import write_overlap_check
from stoker.plan.routines import Private, Routine, Words, is_capturing
from stoker.runtime import abi
from stoker.runtime.abi import Outcome, Request, Word
from stoker.runtime.cuda import CAPTURE_RELAXED

_POLL_NANOSECONDS = 50_000_000


@cache
def support_object(machine: Machine, *, gpu: bool) -> bytes:
    module = Module()
    if gpu:
        write_gpu_queue(module)
        _write_copy_kernel(module)
    write_overlap_check(module)
    _write_serve(Routine(module, "serve", 4))
    _write_wait(Routine(module, "wait"), gpu)
    _write_poll(Routine(module, "poll"))
    _write_start_layer(Routine(module, "start_layer"), gpu)
    _write_perform(Routine(module, "perform", 3), gpu)
    _write_execute(Routine(module, EXECUTE, 2, exported=True))
    for entry, plan in ((abi.SETUP, PLAN_SETUP), (abi.RUN, PLAN_RUN)):
        _write_body(Routine(module, f"{entry}.body"), plan, gpu)
        _write_entry(Routine(module, entry, exported=True), f"{entry}.body", gpu)
    close = Routine(module, abi.CLOSE, exported=True)
    if gpu:
        release_queue(close)
    close.succeed()
    return compile_object(module.text(), machine)


def _write_copy_kernel(module: Module) -> None:
    f = module.function(abi.COPY, [PTR, I64, I64, I64])
    arguments, begin, end, _ = f.parameters
    destination, source, count = (f.load(I64, arguments.at(position, I64)) for position in range(3))
    start, stop = begin * abi.COPY_TASK_BYTES, f.minimum(end * abi.COPY_TASK_BYTES, count)
    f.copy((destination + start).cast(PTR), (source + start).cast(PTR), stop - start)


def _write_entry(r: Routine, body: str, gpu: bool) -> None:
    """On a GPU it does for its body what `with gpu:` does in the runtime."""
    f = r.f
    if not gpu:
        f.return_(r.call(body))
        return
    mode = f.variable(CAPTURE_RELAXED, I32)

    def exchange_capture_mode() -> None:
        with f.when(r.driver_function("cuThreadExchangeStreamCaptureMode") != 0):
            r.try_driver("cuThreadExchangeStreamCaptureMode", mode.address)

    r.driver("cuCtxPushCurrent_v2", r.state[Word.CUDA_CONTEXT])
    exchange_capture_mode()
    outcome = r.call(body)
    exchange_capture_mode()
    r.try_driver("cuCtxPopCurrent_v2", f.stack(I64))
    f.return_(outcome)


def _write_body(r: Routine, plan: str, gpu: bool) -> None:
    state = r.state
    state[Word.CANCEL] = state[Private.QUEUED_WORDS] = 0
    with r.f.when(state[Word.TIMEOUT] != 0):
        state[Private.RUN_STARTED] = r.nanoseconds()
    with r.f.when(state[Word.STEPPING] != 0):
        r.check("start_layer")
    r.check(plan)
    if gpu:
        r.check("flush")
    r.succeed()


def _write_serve(r: Routine) -> None:
    for offset, value in enumerate(r.parameters):
        r.state[Word.REQUEST + offset] = value
    r.state[Word.REPLY] = 0
    r.f.call(r.state[Word.SERVICE].cast(PTR), r.state.address)
    r.f.return_(r.f.select(r.state[Word.REPLY] == 0, Outcome.SERVICE_FAILED, Outcome.SUCCESS))


def _write_wait(r: Routine, gpu: bool) -> None:
    """Waits for every kernel so far, and returns the fault that one has reported."""
    if gpu:
        r.check("flush")
        r.driver("cuStreamSynchronize", r.state[Word.STREAM])
    status = r.words(r.state[Word.STATUS])
    fault = status[0]
    status[0] = 0
    r.f.return_(fault)


def _write_poll(r: Routine) -> None:
    state, now = r.state, r.nanoseconds()
    r.return_if(r.f.atomic_load(I64, state.at(Word.CANCEL)) != 0, Outcome.CANCELLED)
    timeout = state[Word.TIMEOUT]
    r.return_if((timeout != 0) & (now - state[Private.RUN_STARTED] > timeout), Outcome.TIMED_OUT)
    r.return_if(now - state[Private.POLLED] < _POLL_NANOSECONDS)
    state[Private.POLLED] = now
    r.f.return_(r.call("serve", Request.POLL, 0, 0, 0))


def _write_start_layer(r: Routine, gpu: bool) -> None:
    if gpu:
        r.driver("cuEventRecord", r.state[Word.START_EVENT], r.state[Word.STREAM])
    else:
        r.state[Private.LAYER_STARTED] = r.nanoseconds()
    r.succeed()


def _write_execute(r: Routine) -> None:
    f, state, (table, length) = r.f, r.state, r.parameters
    operands, position = r.words(f.stack(I64, MOST_OPERANDS)), f.variable(0)
    with f.while_(lambda: position.value < length):
        command = r.words(r.words(table).at(position.value))
        count, guard = command[0], command[1]
        position.value += 3 + 2 * count
        with f.when((guard != 0) & (state[guard] == 0)):
            f.continue_()
        with f.loop(0, count) as index:
            operands[index] = state[command[3 + 2 * index]] + command[4 + 2 * index]
        r.check("perform", command[2], operands.address, count)
    r.succeed()


def _write_perform(r: Routine, gpu: bool) -> None:
    f, state, (kind, address, count) = r.f, r.state, r.parameters
    operands = r.words(address)

    @contextmanager
    def case(which: Kind) -> Iterator[None]:
        with f.when(kind == which):
            yield
            r.succeed()

    if gpu:
        with case(Kind.GPU_KERNEL):
            r.return_if((operands[1] <= 0) | (operands[2] <= 0) | (operands[3] <= 0))
            r.check("queue", kind, address, count)
        for queued in (Kind.FOLLOW, Kind.JOIN, Kind.LIBRARY_CALL):
            with case(queued):
                r.check("queue", kind, address, count)
        with case(Kind.ISSUE):
            r.check("flush")
        with case(Kind.MARK):
            r.check("flush")
            r.return_if(is_capturing(r, state[Word.STREAM]))
            r.driver("cuEventRecord", state[Word.END_EVENT], state[Word.STREAM])
    with case(Kind.HOST_KERNEL):
        _run_host_kernel(r, operands)
    with case(Kind.RESERVE):
        capacity = state[operands[0] + 1]
        # Even an empty buffer can be read, as a Gather does at element 0 once it has reported a fault.
        wanted = f.maximum(operands[1], 16)
        r.return_if(wanted <= capacity)
        if gpu:
            r.check("flush")  # Queued commands may hold the old address.
        r.check("serve", Request.RESIZE, operands[0], f.maximum(wanted, capacity + capacity // 4), operands[2])
    with case(Kind.SERVE):
        if gpu:
            r.check("flush")
        r.check("serve", *(operands[position] for position in range(4)))
    with case(Kind.POLL):
        r.check("poll")
    with case(Kind.WAIT):
        r.check("wait")
    with case(Kind.PAUSE):
        elapsed = layer_nanoseconds(r) if gpu else r.nanoseconds() - state[Private.LAYER_STARTED]
        r.check("serve", Request.PAUSE, operands[0], elapsed, 0)
        r.check("start_layer")
    r.return_if(kind == Kind.FAIL, operands[0])
    _copy(r, kind, operands, gpu)


def _run_host_kernel(r: Routine, operands: Words) -> None:
    f, state = r.f, r.state
    r.return_if(operands[1] <= 0)
    kernel = r.words(state[Word.KERNELS])[operands[0]]
    f.call(abi.PARALLEL, state[Word.POOL], kernel, operands.at(2), operands[1], state[Word.THREADS], returns=I64)
    with f.when(r.words(state[Word.STATUS])[0] != 0):
        r.check("wait")
    with f.when((state[Word.TIMEOUT] | state[Word.CANCEL]) != 0):
        r.check("poll")


def _copy(r: Routine, kind: Value, operands: Words, gpu: bool) -> None:
    f, (destination, source, count) = r.f, (operands[position] for position in range(3))
    r.return_if(count <= 0)
    if gpu:
        with f.when(kind == Kind.DEVICE_COPY):
            f.return_(r.call("queue", kind, operands.address, 3))
        # A graph would read and write host memory at replay, so these copies stay outside.
        for which, function in ((Kind.UPLOAD, "cuMemcpyHtoDAsync_v2"), (Kind.DOWNLOAD, "cuMemcpyDtoHAsync_v2")):
            with f.when(kind == which):
                r.check("flush")
                r.driver(function, destination, source, count, r.state[Word.STREAM])
                r.succeed()
    f.call("memmove", destination.cast(PTR), source.cast(PTR), count, returns=PTR)
    r.succeed()
