"""The support code that makes a CUDA graph of entries of the GPU's queue.

It adds the nodes and edges one by one. Capturing a stream would be shorter, but for as long as any stream is being
captured, another thread's `cudaDeviceSynchronize` fails.
"""

from __future__ import annotations

from stoker.native import I32, I64, Module
from stoker.plan.commands import MOST_OPERANDS, Kind
from stoker.plan.gpu_launches import (
    call_with_branches,
    each_entry,
    find_awaited,
    is_ordering,
    kernel_function,
    kernel_parameters,
    uses_pdl,
    write_dimensions,
)
from stoker.plan.routines import Routine
from stoker.runtime.abi import Word
from stoker.runtime.cuda import PDL_EDGE

NO_GRAPH = -1

_KERNEL_NODE = 0
_DEVICE_MEMORY = 2
# The words of a CUDA_MEMCPY3D: the source's side, the destination's, and then width, height and depth.
_SIDE_WORDS, _MEMORY_TYPE, _DEVICE_ADDRESS = 11, 4, 6
_COPY_WORDS = 2 * _SIDE_WORDS + 3


def write_gpu_graphs(module: Module) -> None:
    _write_add_node(Routine(module, "add_node", 3))
    _write_add_edge(Routine(module, "add_edge", 4))
    _write_fill_graph(Routine(module, "fill_graph", 4))
    _write_build_graph(Routine(module, "build_graph", 2))


def _write_add_node(r: Routine) -> None:
    f, (node, graph, address) = r.f, r.parameters
    entry, fields = r.words(address), r.words(f.stack(I64, _COPY_WORDS))
    f.zero(fields.address, 8 * _COPY_WORDS)
    with f.when(entry[1] == Kind.GPU_KERNEL):
        # A CUDA_KERNEL_NODE_PARAMS_v1 is the function, the dimensions, the parameters, and extra options.
        fields[0], fields[5] = kernel_function(r, entry), kernel_parameters(r, entry)
        write_dimensions(entry, r.words(fields.at(1)))
        r.driver("cuGraphAddKernelNode", node, graph, 0, 0, fields.address)
    with f.otherwise():
        for side, memory in ((0, entry[3]), (_SIDE_WORDS, entry[2])):
            fields[side + _MEMORY_TYPE], fields[side + _DEVICE_ADDRESS] = _DEVICE_MEMORY, memory
        fields[_COPY_WORDS - 3], fields[_COPY_WORDS - 2], fields[_COPY_WORDS - 1] = entry[4], 1, 1
        r.driver("cuGraphAddMemcpyNode", node, graph, 0, 0, fields.address, r.state[Word.CUDA_CONTEXT])
    r.succeed()


def _write_add_edge(r: Routine) -> None:
    """`parent` and `child` are the addresses of nodes. Only an edge between two kernels can be programmatic."""
    f, (graph, parent, child, address) = r.f, r.parameters
    entry, kind, edge = r.words(address), f.variable(0, I32), f.variable(PDL_EDGE)
    with f.when(entry[1] == Kind.GPU_KERNEL), f.when(uses_pdl(r, entry)):
        r.driver("cuGraphNodeGetType", r.words(parent)[0], kind.address)
        with f.when(kind.value == _KERNEL_NODE):
            r.driver("cuGraphAddDependencies_v2", graph, parent, child, edge.address, 1)
            r.succeed()
    r.driver("cuGraphAddDependencies", graph, parent, child, 1)
    r.succeed()


def _write_fill_graph(r: Routine) -> None:
    f, (start, end, ends, graph) = r.f, r.parameters
    node, next_end = f.variable(0), f.variable(ends)
    parents, count = r.words(f.stack(I64, MOST_OPERANDS)), f.variable(0)
    with each_entry(r, start, end) as entry:
        with f.when(is_ordering(entry) & (ends != 0)):
            find_awaited(r, entry, r.words(next_end.value), node.value, parents)
            count.value = entry[0]
            next_end.value += 8
        with f.when(~is_ordering(entry)):
            r.check("add_node", node.address, graph, entry.address)
            with f.loop(0, count.value) as index:
                r.check("add_edge", graph, parents.at(index), node.address, entry.address)
            parents[0], count.value = node.value, 1
    r.succeed()


def _write_build_graph(r: Routine) -> None:
    """Returns the executable graph, or `NO_GRAPH`."""
    f, (start, end) = r.f, r.parameters
    graph, executable = f.variable(0), f.variable(0)
    r.return_if(r.try_driver("cuGraphCreate", graph.address, 0) != 0, NO_GRAPH)
    failed = f.variable(call_with_branches(r, "fill_graph", start, end, graph.value))
    with f.when(failed.value == 0):
        failed.value = r.try_driver("cuGraphInstantiate", executable.address, graph.value, 0, 0, 0)
    r.try_driver("cuGraphDestroy", graph.value)
    f.return_(f.select(failed.value == 0, executable.value, NO_GRAPH))
