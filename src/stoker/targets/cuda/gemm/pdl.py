"""Programmatic dependent launch (PDL): what a kernel does while the one before it is still running."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size
from stoker.loops.buffers import Storage
from stoker.loops.nests import Store, parts_of
from stoker.loops.scalars import Load, lookups_in
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.tiles import Tile
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import LINE_BYTES, SUPPORT, VECTOR_BYTES, Setting
from stoker.targets.cuda.writer import KernelWriter

_MOST_BYTES_PER_MULTIPROCESSOR = 64 << 10
_MOST_RESULTS_PER_THREAD = 64


def prefetch_weights(writer: KernelWriter, gemm: Gemm, blocks: Size, setting: Setting) -> None:
    """The first blocks each ask for a share of the weights, so that the sum waits for memory once, not at each step."""
    gpu, scope = setting.gpu, writer.body
    for buffer in dict.fromkeys([*gemm.operands, *(load.buffer for load in _plain_loads(gemm.stores))]):
        is_small = sizes.at_most(buffer.nbytes, _MOST_BYTES_PER_MULTIPROCESSOR * gpu.multiprocessors)
        if gpu.has_tma and buffer.storage is Storage.WEIGHT and is_small:
            writer.use(SUPPORT, "prefetch")
            count = setting.hint(buffer.nbytes) // VECTOR_BYTES * VECTOR_BYTES
            takers = min(setting.hint(blocks), gpu.multiprocessors)
            share = sizes.round_up(sizes.ceil_div(count, takers), LINE_BYTES)
            first = scope.block.value(f"tl.minimum(tl.program_id(0), {takers}) * {share}")
            start = f"{scope.parameters.pointer(buffer)}.to(tl.pointer_type(tl.int8)) + {first}"
            scope.block.line(f"prefetch({start}, tl.minimum({count} - {first}, {share}))")


def has_room(tile: Tile) -> bool:
    """Whether a thread has registers to spare, during the sum, for what the epilogue will add to it."""
    return tile.m // tile.subtiles * tile.columns <= _MOST_RESULTS_PER_THREAD * 32 * tile.warps


def _plain_loads(stores: Sequence[Store]) -> list[Load]:
    return [part for part in parts_of(stores) if isinstance(part, Load) and not lookups_in(part.sizes)]


def wait_between_loads(
    wait: Callable[[], None], stores: Sequence[Store], scopes: Sequence[Scope], but: Collection[Load] = ()
) -> None:
    """Start the stores' loads in each scope now, so that later work hides their latency: weights before the wait."""
    loads = [load for load in _plain_loads(stores) if load not in but]
    for scope in scopes:
        for load in loads:
            if load.buffer.storage is Storage.WEIGHT:
                scope.scalar(load)
    wait()
    for scope in scopes:
        for load in loads:
            scope.scalar(load)
