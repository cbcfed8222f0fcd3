"""The thread pool, as one object that serves the whole process.

    i64 stoker_parallel(ptr pool, ptr kernel, ptr arguments, i64 tasks, i64 threads)    always returns 0
    void kernel(ptr arguments, i64 begin, i64 end, i64 thread)                          does tasks [begin, end)

`pool` is a zeroed block of 64 KiB, aligned to 64 bytes, that lives as long as the process, as must this code. Zeroing
it again in a forked child is all that `fork` needs. No two calls of `kernel` that overlap have the same `thread`,
which is below `threads`.

The tasks are cut into units, and each thread is dealt a share of neighbouring units. A thread repeatedly claims the
front half of what is left of its share, and then the back half of other shares. So a slow core does less, and the
caller never waits for a worker that has not started. A job cannot end while a claim on it is open, so a worker
that reads the job only after its claim has succeeded never sees a stale one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from stoker.native import I32, I64, PTR, VOID, Function, Machine, Module, Operand, Value, compile_object

_MOST_THREADS = 256
_UNITS_PER_SHARE = 16

# About half a millisecond, which outlasts the gaps between a model's parallel kernels. Waking costs some 80 µs.
_SPINS = 20_000
# Beside a busy process a yield gives away a whole time slice, so the short gaps between kernels must not cause one.
_SPINS_PER_YIELD = 4096

# Offsets in the pool. What different threads write lies 128 bytes apart, since cache lines are fetched in pairs.
_BUSY, _STARTED = 0, 8
_KERNEL, _ARGUMENTS, _TASKS, _UNITS = 128, 136, 144, 152
_UNFINISHED = 256
_SEATS, _SEAT_BYTES = 384, 128
# Offsets in a thread's seat. Seat 0 is the caller's.
_SHARE, _ASLEEP, _NUMBER = 0, 8, 16

_FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129


@cache
def pool_object(machine: Machine) -> bytes:
    """The ELF object that defines `stoker_parallel`."""
    module = Module()
    work = _write_work(module, machine)
    _write_parallel(module, machine, work, _write_worker(module, machine, work))
    return compile_object(module.text(), machine)


@dataclass(frozen=True)
class _Share:
    """The units [begin, end) of a job for `threads` threads. It fits one word, so that it is claimed atomically."""

    begin: Value
    end: Value
    threads: Value

    @staticmethod
    def unpack(word: Value) -> _Share:
        return _Share(word & 0xFFFF, word >> 16 & 0xFFFF, word >> 32)

    def pack(self) -> Value:
        return self.begin | self.end << 16 | self.threads << 32


def _seat(pool: Value, thread: Value | int) -> Value:
    return pool + (thread * _SEAT_BYTES + _SEATS)


def pause(f: Function, machine: Machine) -> None:
    if machine.architecture == "x86_64":
        f.call("llvm.x86.sse2.pause")
    else:
        # Arm's `yield` hint takes no time on most cores; a barrier takes about as long as x86's `pause`.
        f.call("llvm.aarch64.isb", f.constant(15, I32))


def _futex(f: Function, machine: Machine, seat: Value, operation: int) -> None:
    f.call("syscall", _FUTEX_CALL[machine.architecture], seat + _ASLEEP, operation, 1, 0, returns=I64, fixed=1)


def _set_asleep(f: Function, seat: Value, asleep: int) -> None:
    f.atomic_store(f.constant(asleep, I32), seat + _ASLEEP)


def _wake(f: Function, machine: Machine, seat: Value) -> None:
    with f.when(f.atomic_load(I32, seat + _ASLEEP) != 0):
        _set_asleep(f, seat, 0)
        _futex(f, machine, seat, _FUTEX_WAKE_PRIVATE)


def _finish(f: Function, machine: Machine, pool: Value, units: Value) -> None:
    with f.when(f.atomic_update("sub", pool + _UNFINISHED, units) == units):
        _wake(f, machine, _seat(pool, 0))


def _write_work(module: Module, machine: Machine) -> Function:
    """work(pool, thread, threads) does whatever it can claim, starting with its own share."""
    f = module.function("work", [PTR, I64, I64], internal=True, inline="never")
    pool, thread, threads = f.parameters
    with f.loop(0, threads) as distance:
        owner = thread + distance
        address = _seat(pool, f.select(owner < threads, owner, owner - threads)) + _SHARE
        done = f.variable(0)
        with f.while_():
            word = f.atomic_load(I64, address)
            share = _Share.unpack(word)
            # A worker that lags behind may find a newer job, with too few threads to include it.
            with f.when((share.begin == share.end) | (thread >= share.threads)):
                f.break_()
            count = (share.end - share.begin + 1) >> 1
            own = distance == 0
            first = f.select(own, share.begin, share.end - count)
            rest = _Share(f.select(own, first + count, share.begin), f.select(own, share.end, first), share.threads)
            with f.when(f.compare_exchange(address, word, rest.pack())):
                tasks, units = f.load(I64, pool + _TASKS), f.load(I64, pool + _UNITS)
                begin, end = first * tasks // units, (first + count) * tasks // units
                f.call(f.load(PTR, pool + _KERNEL), f.load(PTR, pool + _ARGUMENTS), begin, end, thread)
                done.value += count
        with f.when(done.value != 0):
            _finish(f, machine, pool, done.value)
        with f.when(f.atomic_load(I64, pool + _UNFINISHED) == 0):
            f.break_()
    return f


def _write_worker(module: Module, machine: Machine, work: Function) -> Function:
    f = module.function("worker", [PTR], PTR, internal=True)
    (seat,) = f.parameters
    thread = f.load(I64, seat + _NUMBER)
    pool = seat + -(thread * _SEAT_BYTES + _SEATS)
    spins = f.variable(0)
    with f.while_():
        share = _Share.unpack(f.atomic_load(I64, seat + _SHARE))
        with f.when(share.begin != share.end):
            f.call(work.symbol, pool, thread, share.threads)
            spins.value = 0
            f.continue_()
        pause(f, machine)
        spins.value += 1
        with f.when(spins.value % _SPINS_PER_YIELD == 0):
            f.call("sched_yield", returns=I32)
        with f.when(spins.value == _SPINS):
            _set_asleep(f, seat, 1)
            share = _Share.unpack(f.atomic_load(I64, seat + _SHARE))
            with f.when(share.begin == share.end):
                _futex(f, machine, seat, _FUTEX_WAIT_PRIVATE)
            _set_asleep(f, seat, 0)
            spins.value = 0
    return f


def _write_parallel(module: Module, machine: Machine, work: Function, worker: Function) -> None:
    f = module.function("stoker_parallel", [PTR, PTR, PTR, I64, I64], I64)
    pool, kernel, arguments, tasks, asked = f.parameters
    threads = f.minimum(f.minimum(asked, tasks), _MOST_THREADS)

    def run_alone() -> None:
        with f.when(tasks > 0):
            f.call(kernel, arguments, 0, tasks, 0)
        f.return_(0)

    with f.when(threads <= 1):
        run_alone()
    with f.when(~f.compare_exchange(pool + _BUSY, 0, 1)):
        run_alone()

    units = f.minimum(tasks, threads * _UNITS_PER_SHARE)
    job: dict[int, Operand] = {_KERNEL: kernel, _ARGUMENTS: arguments, _TASKS: tasks, _UNITS: units, _UNFINISHED: units}
    for offset, field in job.items():
        f.store(field, pool + offset)
    with f.loop(0, threads) as thread:
        share = _Share(thread * units // threads, (thread + 1) * units // threads, threads)
        f.atomic_store(share.pack(), _seat(pool, thread) + _SHARE, "release")
    # A worker raises its flag and then looks at its share; the fence makes sure that one side sees the other.
    f.emit(VOID, "fence seq_cst")
    with f.loop(1, threads) as thread:
        _wake(f, machine, _seat(pool, thread))
    _start_workers(f, pool, threads, worker)

    f.call(work.symbol, pool, 0, threads)
    _await_workers(f, machine, pool)
    f.atomic_store(0, pool + _BUSY, "release")
    f.return_(0)


def _start_workers(f: Function, pool: Value, threads: Value, worker: Function) -> None:
    with f.loop(f.load(I64, pool + _STARTED) + 1, threads) as thread:
        seat, handle = _seat(pool, thread), f.stack(I64)
        f.store(thread, seat + _NUMBER)
        # If the system refuses a thread, the others claim its share.
        with f.when(f.call("pthread_create", handle, f.constant(0, PTR), worker.symbol, seat, returns=I32) != 0):
            f.break_()
        f.call("pthread_detach", f.load(I64, handle), returns=I32)
        f.store(thread, pool + _STARTED)


def _await_workers(f: Function, machine: Machine, pool: Value) -> None:
    # The caller sleeps but never yields: beside a busy process a yield would cost it a whole time slice.
    seat, spins = _seat(pool, 0), f.variable(0)
    with f.while_(lambda: f.atomic_load(I64, pool + _UNFINISHED) != 0):
        pause(f, machine)
        spins.value += 1
        with f.when(spins.value >= _SPINS):
            _set_asleep(f, seat, 1)
            with f.when(f.atomic_load(I64, pool + _UNFINISHED) != 0):
                _futex(f, machine, seat, _FUTEX_WAIT_PRIVATE)
            _set_asleep(f, seat, 0)
