"""Tactics for contractions and attention. All but depthwise convolution share one microkernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stoker.ir import sizes
from stoker.loops.contraction import contraction_of
from stoker.loops.kernels import Candidate
from stoker.loops.prologue import with_prologue
from stoker.loops.regions import Region
from stoker.targets.cpu.attention.kernel import attention_candidates
from stoker.targets.cpu.gemm.bottleneck import bottleneck_candidates
from stoker.targets.cpu.gemm.depthwise import depthwise_candidates, is_depthwise
from stoker.targets.cpu.gemm.direct import direct_candidates
from stoker.targets.cpu.gemm.toeplitz import toeplitz_candidates
from stoker.targets.cpu.gemm.winograd import winograd_candidates
from stoker.targets.cpu.recurrence import recurrence_candidates
from stoker.targets.cpu.setting import Setting

__all__ = ["Setting", "candidates", "joint_candidates"]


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
        if (conv := contraction.conv) and is_depthwise(region, conv, window):
            yield from depthwise_candidates(region, conv, window, setting)
            return
        if conv:
            yield from winograd_candidates(region, conv, window, setting)
            yield from toeplitz_candidates(region, conv, window, setting)
        yield from direct_candidates(contraction, setting)


def joint_candidates(regions: Sequence[Region], setting: Setting) -> Iterator[Candidate]:
    yield from bottleneck_candidates(regions, setting)
    if len(regions) == 2 and not _is_empty(regions[1]) and (contraction := with_prologue(*regions)):
        # A prologue is computed while its operand is packed, so it saves a pass only where that has to happen anyway.
        is_packed = contraction.a.is_padded or not contraction.b.operand.is_stored
        if is_packed and sizes.static(contraction.window) is not None:
            yield from direct_candidates(contraction, setting)
