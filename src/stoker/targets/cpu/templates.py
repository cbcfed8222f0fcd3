"""Tactics for contractions and attention. All but depthwise convolution share one microkernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.ir import sizes
from stoker.ir.dtypes import INT8
from stoker.loops.contraction import Contraction, contraction_of
from stoker.loops.kernels import Candidate
from stoker.loops.nests import count_of
from stoker.loops.prologue import with_prologue
from stoker.loops.regions import Region
from stoker.native import Machine
from stoker.targets.cpu.attention.kernel import attention_candidates
from stoker.targets.cpu.gemm.arithmetic import FLOATS, widened
from stoker.targets.cpu.gemm.block_dot import block_dot_candidates
from stoker.targets.cpu.gemm.bottleneck import bottleneck_candidates
from stoker.targets.cpu.gemm.decoding import GEMV_ROWS, WeightVectors, decoding_candidates
from stoker.targets.cpu.gemm.depthwise import depthwise_candidates, is_depthwise
from stoker.targets.cpu.gemm.direct import direct_candidates
from stoker.targets.cpu.gemm.packing import Panels
from stoker.targets.cpu.gemm.toeplitz import toeplitz_candidates
from stoker.targets.cpu.gemm.winograd import winograd_candidates
from stoker.targets.cpu.recurrence import recurrence_candidates
from stoker.targets.cpu.setting import Setting

__all__ = ["Setting", "candidates", "joint_candidates", "premises"]


def _is_empty(region: Region) -> bool:
    return any(extent == 0 for operand in region.operands for extent in (*operand.shape, *region.shape))


def candidates(region: Region, setting: Setting) -> Iterator[Candidate]:
    if _is_empty(region):
        return
    if region.scores:
        yield from attention_candidates(region, region.scores, setting)
    elif region.recurrence:
        yield from recurrence_candidates(region, region.recurrence, setting)
    elif (contraction := contraction_of(region)) and (window := sizes.static(contraction.window)) is not None:
        if (conv := contraction.conv) and is_depthwise(region, conv, window, setting.machine.lanes):
            yield from depthwise_candidates(region, conv, window, setting)
            return
        if conv:
            yield from winograd_candidates(region, conv, window, setting)
            yield from toeplitz_candidates(region, conv, window, setting)
        yield from _contraction_candidates(contraction, setting)


def _contraction_candidates(contraction: Contraction, setting: Setting) -> Iterator[Candidate]:
    a, b = contraction.a.operand, contraction.b.operand
    # Weights that merely fit 16 bits are widened at load, unless the rows are so few that memory sets the pace.
    is_worth_decoding = b.array is None or setting.hint(count_of(contraction.m)) <= GEMV_ROWS
    if not (is_worth_decoding and b.decoding and widened(a.dtype, b.dtype) is FLOATS):
        yield from direct_candidates(contraction, setting)
        return
    weights = WeightVectors(contraction, b.decoding, setting)
    rounding = list(block_dot_candidates(contraction, weights, setting)) if contraction.rounds_a else []
    yield from rounding
    # Timings must not decide whether A is rounded.
    yield from (
        replace(x, cost=math.inf) if rounding else x for x in decoding_candidates(contraction, weights, setting)
    )


def premises(region: Region, machine: Machine) -> list[str]:
    has_bytes = any(x.array is not None and x.dtype == INT8 for x in region.operands)
    if not has_bytes or not (contraction := contraction_of(region)):
        return []
    return [kind.name for kind in Panels.of(contraction).arithmetics(contraction.a.operand.dtype, machine)]


def joint_candidates(regions: Sequence[Region], setting: Setting) -> Iterator[Candidate]:
    yield from bottleneck_candidates(regions, setting)
    if len(regions) == 2 and not _is_empty(regions[1]) and (contraction := with_prologue(*regions)):
        # A prologue is computed while its operand is packed, so it saves a pass only where that has to happen anyway.
        is_packed = contraction.a.is_padded or not contraction.b.operand.is_stored
        if is_packed and sizes.static(contraction.window) is not None:
            yield from _contraction_candidates(contraction, setting)
