"""The support code that queues a GPU's work and replays it from CUDA graphs.

Launches and device copies are not issued as the plan reaches them, but written to a queue with their operands
resolved. The queue is flushed when the host needs the GPU's results, and at the end of a run. Its bytes are an exact
key: a piece that was seen before is made into a graph, and replayed from then on. A graph has branches where the queue
says so. Plain launches follow each other on one stream.

Only stream capture could put a call of cuBLASLt into a graph, so such calls lie between the pieces.
"""

from __future__ import annotations

from stoker.native import F32, I32, I64, PTR, Module, Value
from stoker.plan.commands import Kind
from stoker.plan.gpu_graphs import NO_GRAPH, write_gpu_graphs
from stoker.plan.gpu_launches import each_entry, is_ordering, write_gpu_launches
from stoker.plan.routines import Private, Routine, Words, is_capturing
from stoker.runtime.abi import Outcome, Word

GRAPHS = 32
_QUEUE_WORDS = 1 << 17
_FEWEST_NODES = 2
# A graph's first kernel cannot start by PDL, so short pieces are quicker without one. They would crowd the cache too.
_FEWEST_NODES_BESIDE_A_CALL = 8

# The cache lies behind the queue. An entry's graph is 0 before it is built, and `NO_GRAPH` if that failed.
_KEY, _LENGTH, _GRAPH, _LAST_USE, _ENTRY_WORDS = range(5)


def write_gpu_queue(module: Module) -> None:
    write_gpu_launches(module)
    write_gpu_graphs(module)
    _write_forget(Routine(module, "forget", 1))
    _write_replay(Routine(module, "replay", 3))
    _write_flush(Routine(module, "flush"))
    _write_queue(Routine(module, "queue", 3))


def _entry(r: Routine, index: Value) -> Words:
    return r.words(r.words(r.state[Private.QUEUE]).at(_QUEUE_WORDS + index * _ENTRY_WORDS))


def _write_forget(r: Routine) -> None:
    f, entry = r.f, _entry(r, r.parameters[0])
    with f.when((entry[_GRAPH] != 0) & (entry[_GRAPH] != NO_GRAPH)):
        r.try_driver("cuGraphExecDestroy", entry[_GRAPH])
    f.call("free", entry[_KEY].cast(PTR))
    f.zero(entry.address, 8 * _ENTRY_WORDS)
    r.succeed()


def _write_replay(r: Routine) -> None:
    f, state, (start, end, is_worth_a_graph) = r.f, r.state, r.parameters
    state[Private.PIECES] += 1
    with f.when(is_worth_a_graph == 0):
        f.return_(r.call("issue", start, end, 0))
    state[Private.REPLAYS] = now = state[Private.REPLAYS] + 1
    length, oldest = end - start, f.variable(0)
    with f.loop(0, GRAPHS) as index:
        entry = _entry(r, index)
        with f.when(entry[_LAST_USE] < _entry(r, oldest.value)[_LAST_USE]):
            oldest.value = index
        with f.when(entry[_LENGTH] != length):
            f.continue_()
        with f.when(f.call("memcmp", entry[_KEY].cast(PTR), start.cast(PTR), length, returns=I32) != 0):
            f.continue_()
        entry[_LAST_USE] = now
        with f.when(entry[_GRAPH] == 0):
            entry[_GRAPH] = r.call("build_graph", start, end)
        with f.when(entry[_GRAPH] == NO_GRAPH):
            f.return_(r.call("issue", start, end, 0))
        r.driver("cuGraphLaunch", entry[_GRAPH], state[Word.STREAM])
        state[Private.WHOLE_GRAPH] = f.select(state[Private.PIECES] == 1, entry[_GRAPH], 0)
        r.succeed()

    r.call("forget", oldest.value)
    key = f.call("malloc", length, returns=PTR)
    with f.when(key.cast(I64) != 0):
        f.copy(key, start.cast(PTR), length)
        entry = _entry(r, oldest.value)
        entry[_KEY], entry[_LENGTH], entry[_LAST_USE] = key, length, now
    f.return_(r.call("issue", start, end, 0))


def _write_flush(r: Routine) -> None:
    f, state = r.f, r.state
    first = state[Private.QUEUE]
    end = first + 8 * state[Private.QUEUED_WORDS]
    r.return_if(end == first)
    state[Private.QUEUED_WORDS] = state[Private.WHOLE_GRAPH] = 0
    with f.when(is_capturing(r, state[Word.STREAM])):
        f.return_(r.call("issue_captured", first, end))
    with f.when(state[Word.STEPPING] != 0):
        f.return_(r.call("issue", first, end, 0))
    start, nodes = f.variable(first), f.variable(0)
    with each_entry(r, first, end) as entry:
        with f.when(entry[1] == Kind.LIBRARY_CALL):
            r.check("replay", start.value, entry.address, nodes.value // _FEWEST_NODES_BESIDE_A_CALL)
            r.check("call_library", entry.address)
            state[Private.WHOLE_GRAPH] = 0
            start.value, nodes.value = entry.at(2 + entry[0]).cast(I64), 0
        with f.otherwise():
            nodes.value += f.select(is_ordering(entry), 0, 1)
    fewest = f.select(start.value == first, _FEWEST_NODES, _FEWEST_NODES_BESIDE_A_CALL)
    f.return_(r.call("replay", start.value, end, nodes.value // fewest))


def _write_queue(r: Routine) -> None:
    f, state, (kind, operands, count) = r.f, r.state, r.parameters
    with f.when(state[Private.QUEUE] == 0):
        state[Private.QUEUE] = f.call("calloc", _QUEUE_WORDS + GRAPHS * _ENTRY_WORDS, 8, returns=PTR)
        r.return_if(state[Private.QUEUE] == 0, Outcome.OUT_OF_MEMORY)
    with f.when(state[Private.QUEUED_WORDS] + count + 2 > _QUEUE_WORDS):
        r.check("flush")
    entry = r.words(r.words(state[Private.QUEUE]).at(state[Private.QUEUED_WORDS]))
    entry[0], entry[1] = count, kind
    f.copy(entry.at(2), operands.cast(PTR), count * 8)
    state[Private.QUEUED_WORDS] += count + 2
    r.succeed()


def release_queue(r: Routine) -> None:
    with r.f.when(r.state[Private.QUEUE] != 0):
        with r.f.loop(0, GRAPHS) as index:
            r.call("forget", index)
        r.f.call("free", r.state[Private.QUEUE].cast(PTR))
        r.state[Private.QUEUE] = 0


def layer_nanoseconds(r: Routine) -> Value:
    """Finishes the queued work, and gives the GPU's time since the start event."""
    r.check("flush")
    r.driver("cuEventRecord", r.state[Word.END_EVENT], r.state[Word.STREAM])
    r.check("wait")
    milliseconds = r.f.variable(0, F32)
    r.driver("cuEventElapsedTime", milliseconds.address, r.state[Word.START_EVENT], r.state[Word.END_EVENT])
    return (milliseconds.value * 1e6).cast(I64)
