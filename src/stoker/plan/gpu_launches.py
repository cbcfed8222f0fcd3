"""The support code that issues entries of the GPU's queue on a stream, which the caller may be capturing.

An entry is its number of operands, its kind, and the operands. Routines take the entries between two addresses.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.native import I8, I32, I64, PTR, Module, Value
from stoker.plan.commands import MOST_OPERANDS, MOST_TENSOR_MAPS, TENSOR_MAP_OPERANDS, TENSOR_MAP_RANK, Kind
from stoker.plan.routines import Routine, Words
from stoker.runtime import cublas
from stoker.runtime.abi import Outcome, Request, Word

_SET_DEPENDENCIES = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_NOT_INTERLEAVED, _L2_PROMOTION_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_TENSOR_MAP_BYTES = 128


def write_gpu_launches(module: Module) -> None:
    _write_encode_map(Routine(module, "encode_map", 2))
    _write_launch(Routine(module, "launch", 1))
    _write_call_library(Routine(module, "call_library", 1))
    _write_count_groups(Routine(module, "count_groups", 2))
    _write_follow(Routine(module, "follow", 2))
    _write_issue(Routine(module, "issue", 3))
    _write_issue_captured(Routine(module, "issue_captured", 2))


@contextmanager
def each_entry(r: Routine, start: Value, end: Value) -> Iterator[Words]:
    position = r.f.variable(start)
    with r.f.while_(lambda: position.value < end):
        entry = r.words(position.value)
        yield entry
        position.value += 8 * (entry[0] + 2)


def is_ordering(entry: Words) -> Value:
    return (entry[1] == Kind.FOLLOW) | (entry[1] == Kind.JOIN)


def uses_pdl(r: Routine, entry: Words) -> Value:
    """Whether a kernel is to start by programmatic dependent launch."""
    return (entry[8] != 0) & (r.driver_function("cuLaunchKernelEx") != 0)


def kernel_function(r: Routine, entry: Words) -> Value:
    return r.words(r.state[Word.KERNELS])[entry[2]]


def write_dimensions(entry: Words, fields: Words) -> None:
    """The grid, the block and the shared bytes, as the seven 32-bit fields that the driver's structures have."""
    x, y, z, threads, shared = (entry[position] for position in range(3, 8))
    fields[0], fields[1], fields[2], fields[3] = x | y << 32, z | threads << 32, 1 | 1 << 32, shared


def kernel_parameters(r: Routine, entry: Words) -> Value:
    """The address of each argument, valid until the routine returns."""
    f, arguments = r.f, entry[9]
    pointers = r.words(f.stack(I64, MOST_OPERANDS))
    with f.loop(0, arguments) as index:
        pointers[index] = entry.at(10 + index)
    next_map = f.variable(f.stack(I8, MOST_TENSOR_MAPS * _TENSOR_MAP_BYTES, align=128))
    with f.loop(10 + arguments, 2 + entry[0], TENSOR_MAP_OPERANDS) as start:
        r.check("encode_map", next_map.value, entry.at(start))
        pointers[entry[start]] = next_map.value
        next_map.value += _TENSOR_MAP_BYTES
    return pointers.address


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
    r.words(destination)[1] &= ~described[TENSOR_MAP_OPERANDS - 1]
    r.succeed()


def _write_launch(r: Routine) -> None:
    f, entry, stream = r.f, r.words(r.parameters[0]), r.state[Word.STREAM]
    function, parameters = kernel_function(r, entry), kernel_parameters(r, entry)
    with f.when(uses_pdl(r, entry)):
        # A CUlaunchAttribute is a padded identifier and a 64-byte union. In a CUlaunchConfig, the dimensions come
        # before the stream, the attributes and their number.
        attribute, config = r.words(f.stack(I64, 9)), r.words(f.stack(I64, 7))
        f.zero(attribute.address, 72)
        attribute[0], attribute[1] = _PROGRAMMATIC_STREAM_SERIALIZATION, 1
        write_dimensions(entry, config)
        config[4], config[5], config[6] = stream, attribute.address, 1
        r.driver("cuLaunchKernelEx", config.address, function, parameters, 0)
    with f.otherwise():
        x, y, z, threads, shared = (entry[position] for position in range(3, 8))
        r.driver("cuLaunchKernel", function, x, y, z, threads, 1, 1, shared, stream, parameters, 0)
    r.succeed()


def _write_call_library(r: Routine) -> None:
    """Calls cuBLASLt as the runtime last did for this layer, if the problem is the same. Else the runtime does it."""
    f, entry = r.f, r.words(r.parameters[0])
    operands = cublas.Operands.parse([entry[3 + position] for position in range(cublas.OPERAND_WORDS)])
    with f.when(r.state[entry[2]] != 0):
        words, is_same = r.words(r.state[entry[2]]), f.variable(1)
        for position, value in enumerate(operands.key, len(cublas.Call._fields)):
            is_same.value &= f.select(words[position] == value, 1, 0)
        with f.when(is_same.value != 0):
            call = cublas.Call._make(words[position] for position in range(len(cublas.Call._fields)))
            arguments = call.arguments(operands, r.state[Word.STREAM])
            r.return_if(f.call(words[0].cast(PTR), *arguments, returns=I32) == 0)
    f.return_(r.call("serve", Request.MULTIPLY, entry.at(3), entry[2], 0))


def _write_count_groups(r: Routine) -> None:
    """Returns 0 unless the entries hold their branches whole. A flush may have cut them, or a layer may be empty."""
    f = r.f
    groups, has_work, is_open = f.variable(0), f.variable(0), f.variable(0)
    with each_entry(r, *r.parameters) as entry:
        with f.when(is_ordering(entry)):
            r.return_if(has_work.value == 0, 0)
            groups.value += 1
            with f.loop(0, entry[0]) as index:
                r.return_if(entry[2 + index] > groups.value, 0)
            is_open.value = f.select(entry[1] == Kind.FOLLOW, 1, 0)
        has_work.value = f.select(is_ordering(entry), 0, 1)
    f.return_(f.select(is_open.value == 0, groups.value, 0))


def call_with_branches(r: Routine, name: str, start: Value, end: Value, *others: Value) -> Value:
    """Calls `name(start, end, ends, *others)`. `ends` has room for each group's last node, or is null for a chain."""
    groups, ends = r.call("count_groups", start, end), r.f.variable(0)
    with r.f.when(groups != 0):
        ends.value = r.f.call("malloc", 8 * groups, returns=PTR).cast(I64)
    outcome = r.call(name, start, end, ends.value, *others)
    r.f.call("free", ends.value.cast(PTR))
    return outcome


def find_awaited(r: Routine, entry: Words, ends: Words, last: Value, awaited: Words) -> None:
    """Notes the `last` node of a group in `ends`, after those of earlier groups, and lists the next one's parents."""
    ends[0] = last
    with r.f.loop(0, entry[0]) as index:
        awaited[index] = ends[1 - entry[2 + index]]


def _write_follow(r: Routine) -> None:
    f, (entry, ends), stream = r.f, map(r.words, r.parameters), r.state[Word.STREAM]
    status, nodes, count, awaited = f.variable(0), f.variable(0), f.variable(0), r.words(f.stack(I64, MOST_OPERANDS))
    r.driver("cuStreamGetCaptureInfo_v2", stream, status.address, 0, 0, nodes.address, count.address)
    r.return_if(count.value != 1, Outcome.DRIVER_FAILED)
    find_awaited(r, entry, ends, r.words(nodes.value)[0], awaited)
    r.driver("cuStreamUpdateCaptureDependencies", stream, awaited.address, entry[0], _SET_DEPENDENCIES)
    r.succeed()


def _write_issue(r: Routine) -> None:
    f, (start, end, ends) = r.f, r.parameters
    next_end = f.variable(ends)
    with each_entry(r, start, end) as entry:
        with f.when(entry[1] == Kind.GPU_KERNEL):
            r.check("launch", entry.address)
        with f.when(entry[1] == Kind.DEVICE_COPY):
            r.driver("cuMemcpyDtoDAsync_v2", entry[2], entry[3], entry[4], r.state[Word.STREAM])
        with f.when(entry[1] == Kind.LIBRARY_CALL):
            r.check("call_library", entry.address)
        with f.when(is_ordering(entry) & (ends != 0)):
            r.check("follow", entry.address, next_end.value)
            next_end.value += 8
    r.succeed()


def _write_issue_captured(r: Routine) -> None:
    start, end = r.parameters
    r.check("serve", Request.CAPTURED, 0, 0, 0)
    with r.f.when(r.driver_function("cuStreamUpdateCaptureDependencies") == 0):
        r.f.return_(r.call("issue", start, end, 0))
    r.f.return_(call_with_branches(r, "issue", start, end))
