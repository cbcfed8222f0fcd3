"""The support code that queues a GPU's work and replays it from CUDA graphs.

Launches and device copies are not issued as the plan reaches them, but written to a queue with their operands
resolved. The queue is flushed when the host needs the GPU's results, and at the end of a run. Its bytes are an exact
key: a segment that was seen before is captured, and from then on replayed as a graph. An entry of the queue is its
number of operands, its kind, and the operands.

A graph has branches where the queue says so. Plain launches follow each other on one stream.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.native import F32, I8, I32, I64, PTR, Module, Value
from stoker.plan.commands import MOST_OPERANDS, MOST_TENSOR_MAPS, TENSOR_MAP_OPERANDS, TENSOR_MAP_RANK, Kind
from stoker.plan.routines import Private, Routine, Words, is_capturing
from stoker.runtime.abi import Outcome, Request, Word

GRAPHS = 32
_QUEUE_WORDS = 1 << 17
_FEWEST_COMMANDS_FOR_A_GRAPH = 2

# The cache lies behind the queue. An entry's graph is 0 before it is captured, and `_UNCAPTURABLE` if that failed.
_KEY, _LENGTH, _GRAPH, _LAST_USE, _ENTRY_WORDS = range(5)
_UNCAPTURABLE = -1

_CAPTURE_RELAXED = 2
_SET_DEPENDENCIES = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_NOT_INTERLEAVED, _L2_PROMOTION_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_TENSOR_MAP_BYTES = 128


def write_gpu_queue(module: Module) -> None:
    _write_encode_map(Routine(module, "encode_map", 2))
    _write_launch(Routine(module, "launch", 3))
    _write_count_groups(Routine(module, "count_groups", 1))
    _write_follow(Routine(module, "follow", 3))
    _write_issue_with(Routine(module, "issue_with", 3))
    _write_issue(Routine(module, "issue", 2))
    _write_issue_captured(Routine(module, "issue_captured", 2))
    _write_capture(Routine(module, "capture", 1))
    _write_forget(Routine(module, "forget", 1))
    _write_flush(Routine(module, "flush"))
    _write_queue(Routine(module, "queue", 3))


def _entry(r: Routine, index: Value) -> Words:
    return r.words(r.words(r.state[Private.QUEUE]).at(_QUEUE_WORDS + index * _ENTRY_WORDS))


def _write_encode_map(r: Routine) -> None:
    f, (destination, operands) = r.f, r.parameters
    described = r.words(operands)
    box, steps = f.stack(I32, TENSOR_MAP_RANK), f.stack(I32, TENSOR_MAP_RANK)
    for axis in range(TENSOR_MAP_RANK):
        f.store(described[6 + 2 * TENSOR_MAP_RANK + axis].cast(I32), box.at(axis, I32))
        f.store(f.constant(1, I32), steps.at(axis, I32))
    element, rank, address, offset, swizzle = (described[position] for position in range(1, 6))
    # The driver takes no stride for the innermost axis.
    layout = described.at(6), described.at(6 + TENSOR_MAP_RANK + 1), box, steps
    options = _NOT_INTERLEAVED, swizzle, _L2_PROMOTION_128_BYTES, _FILL_WITH_ZEROS
    r.driver("cuTensorMapEncodeTiled", destination, element, rank, address + offset, *layout, *options)
    r.succeed()


def _write_launch(r: Routine) -> None:
    f, (address, count, stream) = r.f, r.parameters
    operands = r.words(address)
    number, x, y, z, threads, shared, dependent, arguments = (operands[position] for position in range(8))
    function = r.words(r.state[Word.KERNELS])[number]
    pointers = r.words(f.stack(I64, MOST_OPERANDS))
    with f.loop(0, arguments) as index:
        pointers[index] = operands.at(8 + index)
    next_map = f.variable(f.stack(I8, MOST_TENSOR_MAPS * _TENSOR_MAP_BYTES, align=128))
    with f.loop(8 + arguments, count, TENSOR_MAP_OPERANDS) as start:
        r.check("encode_map", next_map.value, operands.at(start))
        pointers[operands[start]] = next_map.value
        next_map.value += _TENSOR_MAP_BYTES
    with f.when((dependent != 0) & (r.driver_function("cuLaunchKernelEx") != 0)):
        # A CUlaunchAttribute is a padded identifier and a 64-byte union. In a CUlaunchConfig, seven 32-bit fields and
        # padding come before the stream, the attributes and their number.
        attribute, config = r.words(f.stack(I64, 9)), r.words(f.stack(I64, 7))
        f.zero(attribute.address, 72)
        attribute[0], attribute[1] = _PROGRAMMATIC_STREAM_SERIALIZATION, 1
        config[0], config[1], config[2], config[3] = x | y << 32, z | threads << 32, 1 | 1 << 32, shared
        config[4], config[5], config[6] = stream, attribute.address, 1
        r.driver("cuLaunchKernelEx", config.address, function, pointers.address, 0)
    with f.otherwise():
        r.driver("cuLaunchKernel", function, x, y, z, threads, 1, 1, shared, stream, pointers.address, 0)
    r.succeed()


@contextmanager
def _each_entry(r: Routine, length: Value) -> Iterator[Words]:
    queue, position = r.words(r.state[Private.QUEUE]), r.f.variable(0)
    with r.f.while_(lambda: position.value < length):
        entry = r.words(queue.at(position.value))
        yield entry
        position.value += entry[0] + 2


def _is_ordering(entry: Words) -> Value:
    return (entry[1] == Kind.FOLLOW) | (entry[1] == Kind.JOIN)


def _write_count_groups(r: Routine) -> None:
    """Returns 0 unless the queue holds its branches whole. A flush may have cut them, or a layer may be empty."""
    f = r.f
    groups, has_work, is_open = f.variable(0), f.variable(0), f.variable(0)
    with _each_entry(r, r.parameters[0]) as entry:
        with f.when(_is_ordering(entry)):
            r.return_if(has_work.value == 0, 0)
            groups.value += 1
            with f.loop(0, entry[0]) as index:
                r.return_if(entry[2 + index] > groups.value, 0)
            is_open.value = f.select(entry[1] == Kind.FOLLOW, 1, 0)
        has_work.value = f.select(_is_ordering(entry), 0, 1)
    f.return_(f.select(is_open.value == 0, groups.value, 0))


def _write_follow(r: Routine) -> None:
    """Notes the node with which a group has ended at `end`, after those of the groups before it."""
    f, (address, end, stream) = r.f, r.parameters
    entry, ends, awaited = r.words(address), r.words(end), r.words(f.stack(I64, MOST_OPERANDS))
    status, nodes, count = f.variable(0), f.variable(0), f.variable(0)
    r.driver("cuStreamGetCaptureInfo_v2", stream, status.address, 0, 0, nodes.address, count.address)
    r.return_if(count.value != 1, Outcome.DRIVER_FAILED)
    ends[0] = r.words(nodes.value)[0]
    with f.loop(0, entry[0]) as index:
        awaited[index] = ends[1 - entry[2 + index]]
    r.driver("cuStreamUpdateCaptureDependencies", stream, awaited.address, entry[0], _SET_DEPENDENCIES)
    r.succeed()


def _write_issue_with(r: Routine) -> None:
    """With room for each group's last node, it makes branches."""
    f, (length, stream, ends) = r.f, r.parameters
    end = f.variable(ends)
    with _each_entry(r, length) as entry:
        with f.when(entry[1] == Kind.GPU_KERNEL):
            r.check("launch", entry.at(2), entry[0], stream)
        with f.when(entry[1] == Kind.DEVICE_COPY):
            r.driver("cuMemcpyDtoDAsync_v2", entry[2], entry[3], entry[4], stream)
        with f.when(entry[1] == Kind.LIBRARY_CALL):
            r.check("serve", Request.MULTIPLY, entry.at(2), entry[0], stream)
        with f.when(_is_ordering(entry) & (ends != 0)):
            r.check("follow", entry.address, end.value, stream)
            end.value += 8
    r.succeed()


def _write_issue(r: Routine) -> None:
    r.f.return_(r.call("issue_with", *r.parameters, 0))


def _write_issue_captured(r: Routine) -> None:
    f, (length, stream) = r.f, r.parameters
    groups, ends = r.call("count_groups", length), f.variable(0)
    with f.when((groups != 0) & (r.driver_function("cuStreamUpdateCaptureDependencies") != 0)):
        ends.value = f.call("malloc", 8 * groups, returns=PTR).cast(I64)
    outcome = r.call("issue_with", length, stream, ends.value)
    f.call("free", ends.value.cast(PTR))
    f.return_(outcome)


def _write_capture(r: Routine) -> None:
    """Returns the graph. It is captured on a stream of the plan's own, as the legacy default stream cannot capture."""
    f, (length,) = r.f, r.parameters
    stream = r.state[Word.CAPTURE_STREAM]
    r.return_if(r.try_driver("cuStreamBeginCapture", stream, _CAPTURE_RELAXED) != 0, _UNCAPTURABLE)
    failed = f.variable(r.call("issue_captured", length, stream))
    graph, executable = f.variable(0), f.variable(0)
    failed.value |= r.try_driver("cuStreamEndCapture", stream, graph.address)
    with f.when(failed.value == 0):
        failed.value = r.try_driver("cuGraphInstantiate", executable.address, graph.value, 0, 0, 0)
    with f.when(graph.value != 0):
        r.try_driver("cuGraphDestroy", graph.value)
    f.return_(f.select(failed.value == 0, executable.value, _UNCAPTURABLE))


def _write_forget(r: Routine) -> None:
    f, entry = r.f, _entry(r, r.parameters[0])
    with f.when((entry[_GRAPH] != 0) & (entry[_GRAPH] != _UNCAPTURABLE)):
        r.try_driver("cuGraphExecDestroy", entry[_GRAPH])
    f.call("free", entry[_KEY].cast(PTR))
    f.zero(entry.address, 8 * _ENTRY_WORDS)
    r.succeed()


def _write_flush(r: Routine) -> None:
    f, state = r.f, r.state
    length, commands, stream = state[Private.QUEUED_WORDS], state[Private.QUEUED_COMMANDS], state[Word.STREAM]
    queue = state[Private.QUEUE].cast(PTR)
    r.return_if(length == 0)
    state[Private.QUEUED_WORDS] = state[Private.QUEUED_COMMANDS] = state[Private.WHOLE_GRAPH] = 0
    state[Private.PIECES] += 1
    with f.when((commands < _FEWEST_COMMANDS_FOR_A_GRAPH) | (state[Word.STEPPING] != 0)):
        f.return_(r.call("issue", length, stream))
    with f.when(is_capturing(r, stream)):
        f.return_(r.call("issue_captured", length, stream))

    state[Private.FLUSHES] = now = state[Private.FLUSHES] + 1
    oldest = f.variable(0)
    with f.loop(0, GRAPHS) as index:
        entry = _entry(r, index)
        with f.when(entry[_LAST_USE] < _entry(r, oldest.value)[_LAST_USE]):
            oldest.value = index
        with f.when(entry[_LENGTH] != length):
            f.continue_()
        with f.when(f.call("memcmp", entry[_KEY].cast(PTR), queue, length * 8, returns=I32) != 0):
            f.continue_()
        entry[_LAST_USE] = now
        with f.when(entry[_GRAPH] == 0):
            entry[_GRAPH] = r.call("capture", length)
        with f.when(entry[_GRAPH] == _UNCAPTURABLE):
            f.return_(r.call("issue", length, stream))
        r.driver("cuGraphLaunch", entry[_GRAPH], stream)
        state[Private.WHOLE_GRAPH] = f.select(state[Private.PIECES] == 1, entry[_GRAPH], 0)
        r.succeed()

    r.call("forget", oldest.value)
    key = f.call("malloc", length * 8, returns=PTR)
    with f.when(key.cast(I64) != 0):
        f.copy(key, queue, length * 8)
        entry = _entry(r, oldest.value)
        entry[_KEY], entry[_LENGTH], entry[_LAST_USE] = key, length, now
    f.return_(r.call("issue", length, stream))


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
    state[Private.QUEUED_COMMANDS] += 1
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
