"""Nests as kernels: the plain form that always runs, and the faster ones that run under a guard."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Symbol
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Nest, count_of
from stoker.loops.partials import long_reductions
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.pointwise import write_pointwise, write_side_by_side
from stoker.targets.cuda.reduction import partial_buffers, write_reduction
from stoker.targets.cuda.tiling import (
    PointwiseTiling,
    ReductionTiling,
    Tiling,
    chunk_tilings,
    combining_tiling,
    tilings,
)
from stoker.targets.cuda.writer import KernelWriter

_BRIEF_STEPS, _MOST_BESIDE = 8192, 16384
"""For each multiprocessor."""


def render_nest(nest: Nest, hints: Mapping[Symbol, int], gpu: GpuModel) -> list[Launch]:
    """Right for any sizes and addresses, with no scratch memory."""
    tiling = next(each for each in tilings(nest, hints, gpu) if not _is_split(each))
    return _render([nest], [tiling], gpu, int32=_guard([nest]).condition == 1, guard=Guard())


def nest_candidates(nests: Sequence[Nest], hints: Mapping[Symbol, int], gpu: GpuModel) -> Iterator[Candidate]:
    """The nests with 32-bit indices and aligned memory, in each tiling that may pay."""
    guard = _guard(nests)
    int32 = guard.condition != 0
    guard = guard if int32 else Guard(aligned=guard.aligned)
    options = [tilings(nest, hints, gpu) for nest in nests]
    cost = sum(gpu.seconds_to_move(4 * size_hint(nest.work, hints)) for nest in nests)
    is_brief = len(nests) == 1 and size_hint(nests[0].work, hints) <= _BRIEF_STEPS * gpu.multiprocessors
    long = long_reductions(nests[0], hints) if len(nests) == 1 and int32 else None
    for rank, first in enumerate(chunk_tilings(long, hints, gpu) if long else ()):
        assert long is not None
        stages = long.in_chunks(first.width)
        last = combining_tiling(stages[1], hints)
        both = _guard(stages)
        yield Candidate(
            f"chunked {first}",
            functools.partial(_render, stages, [first, last], gpu, int32=True, guard=both),
            cost * (0.5 + rank / 32),
            both,
            sizes.total(item.buffer.nbytes for item in stages[0].stores),
        )
    for rank in range(max(map(len, options), default=0)):
        chosen = [each[min(rank, len(each) - 1)] for each in options]
        scratch = [
            buffer.nbytes
            for nest, tiling in zip(nests, chosen, strict=True)
            if isinstance(tiling, ReductionTiling)
            for buffer in partial_buffers(nest, tiling).values()
        ]
        yield Candidate(
            ", ".join(dict.fromkeys(map(str, chosen))),
            functools.partial(_render, nests, chosen, gpu, int32=int32, guard=guard, is_brief=is_brief),
            cost * (1 + rank / 16),
            guard,
            sizes.total(scratch),
        )


def side_by_side_candidates(nests: Sequence[Nest], hints: Mapping[Symbol, int], gpu: GpuModel) -> Iterator[Candidate]:
    """One launch for nests that may run at the same time, if all are pointwise and none is large."""
    guard, work = _guard(nests), [size_hint(nest.work, hints) for nest in nests]
    chosen = [first for nest in nests if isinstance(first := tilings(nest, hints, gpu)[0], PointwiseTiling)]
    if len(chosen) == len(nests) and guard.condition != 0 and max(work) <= _MOST_BESIDE * gpu.multiprocessors:
        new_writer = functools.partial(KernelWriter, "pointwise", gpu, int32=True, aligned=guard.aligned, yields=True)
        seconds = gpu.seconds_to_move(4 * sum(work))
        yield Candidate(
            "pointwise side by side", lambda: [write_side_by_side(new_writer(), nests, chosen)], seconds, guard
        )


def _is_split(tiling: Tiling) -> bool:
    return isinstance(tiling, ReductionTiling) and tiling.splits > 1


def _guard(nests: Sequence[Nest]) -> Guard:
    stores = [store for nest in nests for store in nest.stores]
    return fast_guard(stores, [count_of(nest.rows + nest.columns) for nest in nests])


def _render(
    nests: Sequence[Nest],
    chosen: Sequence[Tiling],
    gpu: GpuModel,
    *,
    int32: bool,
    guard: Guard,
    is_brief: bool = False,
) -> list[Launch]:
    launches = []
    for nest, tiling in zip(nests, chosen, strict=True):
        if count_of(nest.rows + nest.columns) == 0:
            continue
        kind = "pointwise" if isinstance(tiling, PointwiseTiling) else "reduction"
        # A normalisation is too brief for the product after it to fetch its weights meanwhile.
        yields = is_brief and isinstance(tiling, ReductionTiling) and not _is_split(tiling)
        new_writer = functools.partial(KernelWriter, kind, gpu, int32=int32, aligned=guard.aligned, yields=yields)
        if isinstance(tiling, PointwiseTiling):
            launches.append(write_pointwise(new_writer(), nest, tiling))
        else:
            launches += write_reduction(new_writer, nest, tiling)
    return launches
