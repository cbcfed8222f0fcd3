"""Tactics for matmul, convolution and attention. All but depthwise convolution share one microkernel."""

from __future__ import annotations

from collections.abc import Iterator

from stoker.ir import sizes
from stoker.ir.primitives import Attention, Conv, MatMul
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Region
from stoker.targets.cpu.attention.kernel import attention_candidates
from stoker.targets.cpu.gemm.bottleneck import bottleneck_candidates as joint_candidates
from stoker.targets.cpu.gemm.conv import Convolution, direct_candidates
from stoker.targets.cpu.gemm.depthwise import depthwise_candidates, is_depthwise
from stoker.targets.cpu.gemm.matmul import matmul_candidates
from stoker.targets.cpu.gemm.toeplitz import toeplitz_candidates
from stoker.targets.cpu.gemm.winograd import winograd_candidates
from stoker.targets.cpu.setting import Setting

__all__ = ["Setting", "candidates", "joint_candidates"]


def candidates(region: Region, setting: Setting) -> Iterator[Candidate]:
    if any(extent == 0 for operand in region.operands for extent in (*operand.shape, *region.shape)):
        return
    match region.anchor:
        case MatMul():
            yield from matmul_candidates(region, setting)
        case Attention() if region.scores:
            yield from attention_candidates(region, region.scores, setting)
        case Conv() as conv if (window := sizes.static(region.operands[1].shape[2:])) is not None:
            if is_depthwise(region, conv, window):
                yield from depthwise_candidates(region, conv, window, setting)
            else:
                yield from winograd_candidates(region, conv, window, setting)
                yield from toeplitz_candidates(region, conv, window, setting)
                yield from direct_candidates(Convolution.of(region), setting)
