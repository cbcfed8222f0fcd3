"""Kernels for contractions and attention. Each takes its region's epilogue, whatever that computes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from stoker.ir.dtypes import FLOAT32, HALVES
from stoker.ir.primitives import Attention, Conv, MatMul
from stoker.loops.contraction import Contraction, contraction_of
from stoker.loops.kernels import Candidate
from stoker.loops.nests import count_of
from stoker.loops.prologue import with_prologue
from stoker.loops.regions import Region
from stoker.targets.cuda.attention.search import attention_candidates
from stoker.targets.cuda.gemm import gemv
from stoker.targets.cuda.gemm.arithmetic import Arithmetic, arithmetic_for
from stoker.targets.cuda.gemm.depthwise import depthwise_candidates, is_depthwise
from stoker.targets.cuda.gemm.first_layer import first_layer_gemms
from stoker.targets.cuda.gemm.groups import merged_groups
from stoker.targets.cuda.gemm.halo import halo_candidates, staged_halo_candidates
from stoker.targets.cuda.gemm.large_windows import has_large_window, large_window_candidates
from stoker.targets.cuda.gemm.offers import offered_for
from stoker.targets.cuda.gemm.operands import Gemm, gemm_of
from stoker.targets.cuda.gemm.pooled import pooled_candidates
from stoker.targets.cuda.gemm.search import any_size, gemm_candidates
from stoker.targets.cuda.gemm.separable import fused_gemm
from stoker.targets.cuda.gemm.shortcut import with_shortcut
from stoker.targets.cuda.nests import nest_candidates
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.simt import search as simt
from stoker.targets.cuda.simt.multipliers import Multiplier, multiplier_for
from stoker.targets.cuda.simt.rewriting import packing_for

ANCHORS = (MatMul, Conv, Attention)
_NARROW_GROUP, _NARROW_SLOWNESS = 16, 2.0
"""Such groups waste most of each cache line. On an H100 they took 1.7 to 3.5 times their estimate."""
_GATHERING_SLOWNESS = 1.4
"""On an H100 the estimate of a first layer that gathers its windows is so much more hopeful than a packed one's."""
_PLAIN_FLOAT32 = Arithmetic(FLOAT32, FLOAT32, on_tensor_cores=False)
_MOST_FOR_EACH_MERGING = 2
_BEHIND = 1.5


def _arithmetic(region: Region, setting: Setting) -> Arithmetic | None:
    if not isinstance(region.anchor, ANCHORS) or any(0 in x.shape for x in region.operands):
        return None
    contraction = contraction_of(region)
    rows = count_of(contraction.m) if contraction else region.shape[-2]
    arithmetic = arithmetic_for(region.operands[0].dtype, region.operands[1].dtype, rows, setting)
    if arithmetic == _PLAIN_FLOAT32 and setting.gpu.gains_by_3xtf32 and gemv.has_few_rows(region, setting):
        # A GEMV is faster on weights that are packed for tensor cores, and so is a prefill that shares them.
        arithmetic = replace(_PLAIN_FLOAT32, on_tensor_cores=True, splits=True)
    return arithmetic if arithmetic and arithmetic.accumulator == region.accumulator_dtype else None


def _has_wide_weights(region: Region) -> bool:
    """As steep depthwise filters have in FP16. Only kernels that widen their operands anyway take the pair."""
    if not isinstance(region.anchor, Conv) or any(0 in x.shape for x in region.operands):
        return False
    return region.operands[0].dtype in HALVES and region.operands[1].dtype == FLOAT32


def candidates(region: Region, setting: Setting) -> Iterator[Candidate]:
    arithmetic = _arithmetic(region, setting)
    return _tolerating(arithmetic, _candidates(region, arithmetic, setting))


def _tolerating(arithmetic: Arithmetic | None, found: Iterable[Candidate]) -> Iterator[Candidate]:
    return (replace(each, tolerance=each.tolerance + arithmetic.tolerance) if arithmetic else each for each in found)


def _multiplier(arithmetic: Arithmetic | None, setting: Setting) -> Multiplier | None:
    """For a GPU on which Triton's main loops would leave most of the chip idle."""
    return multiplier_for(arithmetic.left, arithmetic.right, setting.gpu) if arithmetic else None


def _in_reserve(widening: Iterable[Candidate], own: Sequence[Candidate]) -> Iterator[Candidate]:
    """Triton's best kernel for such a GPU competes with the `simt` ones, behind the first three of those."""
    costs = sorted(each.cost for each in own if each.cost < math.inf)[:3]
    for each in itertools.islice(widening, 1):
        yield replace(each, cost=max([each.cost, *(_BEHIND * cost for cost in costs)]), cost_with=None)


def _candidates(region: Region, arithmetic: Arithmetic | None, setting: Setting) -> Iterator[Candidate]:
    contraction, multiplier = contraction_of(region), _multiplier(arithmetic, setting)
    is_typed = arithmetic or _has_wide_weights(region)
    if is_typed and contraction and (is_depthwise(region) or has_large_window(contraction)):
        yield from depthwise_candidates(region, setting) if is_depthwise(region) else ()
        yield from large_window_candidates(region, contraction, setting) if has_large_window(contraction) else ()
    elif arithmetic and contraction:
        yield from _contraction_candidates(contraction, arithmetic, setting)
        if not multiplier:
            yield any_size(gemm_of(contraction, arithmetic), setting)
    elif arithmetic and region.scores and len({x.dtype for x in region.operands}) == 1:
        own = simt.attention_candidates(region, region.scores, multiplier, setting) if multiplier else []
        others = list(attention_candidates(region, region.scores, arithmetic, setting))
        tiled = [each for each in others if own and each.cost < math.inf and "split-kv" not in each.name]
        yield from (*own, *_in_reserve(tiled, own), *(each for each in others if each not in tiled))
    else:
        plain = nest_candidates(region.nests, setting.hints, setting.gpu)
        yield from (replace(each, is_fallback=True) for each in plain)


def _contraction_candidates(contraction: Contraction, arithmetic: Arithmetic, setting: Setting) -> Iterator[Candidate]:
    if multiplier := _multiplier(arithmetic, setting):
        own = list(simt.contraction_candidates(contraction, multiplier, setting))
        yield from _in_reserve(gemm_candidates(gemm_of(contraction, arithmetic), setting), own)
        yield from own
        return
    plain = gemm_of(contraction, arithmetic)
    yield from halo_candidates(contraction, plain, setting)
    slowness = 1.0
    for merged, gemm in merged_groups(contraction, arithmetic):
        slowness = _NARROW_SLOWNESS if setting.hint(plain.n_extent) <= _NARROW_GROUP else 1.0
        yield from itertools.islice(halo_candidates(merged, gemm, setting), 1)
        yield from itertools.islice(gemm_candidates(gemm, setting), _MOST_FOR_EACH_MERGING)
    packed = list(first_layer_gemms(contraction, arithmetic))
    for gemm in packed:
        yield from staged_halo_candidates(gemm, setting)
    slowness = _GATHERING_SLOWNESS if packed else slowness
    yield from (replace(each, cost=each.cost * slowness) for each in offered_for(plain, setting))
    for gemm in packed:
        yield from offered_for(gemm, setting)


def plain_gemm(region: Region, setting: Setting) -> Gemm | None:
    """The region as a GEMM that reads its operands where they lie."""
    arithmetic, contraction = _arithmetic(region, setting), contraction_of(region)
    return gemm_of(contraction, arithmetic) if arithmetic and contraction else None


def _shortcut_gemm(regions: Sequence[Region], setting: Setting) -> Gemm | None:
    if not all(region.anchor and not gemv.has_few_rows(region, setting) for region in regions):
        return None
    first, second = (plain_gemm(region, setting) for region in regions)
    return with_shortcut(first, second) if first and second else None


def joint_candidates(regions: Sequence[Region], setting: Setting) -> Iterator[Candidate]:
    if len(regions) == 2 and regions[1].anchor is None and (first := plain_gemm(regions[0], setting)):
        yield from _tolerating(first.arithmetic, pooled_candidates(first, regions[1], setting))
    if not (arithmetic := _arithmetic(regions[-1], setting)):
        return
    multiplier = _multiplier(arithmetic, setting)
    if len(regions) == 2 and not multiplier and (both := _shortcut_gemm(regions, setting)):
        yield from _tolerating(arithmetic, gemm_candidates(both, setting))
        return
    packing = packing_for(multiplier) if multiplier else arithmetic.unsplit()
    if gemm := fused_gemm(regions, packing):
        if multiplier:
            yield from () if gemm.expansion else simt.gemm_candidates(gemm, multiplier, setting)
            return
        yield from _tolerating(arithmetic, gemm_candidates(gemm, setting))
    elif len(regions) == 2 and not is_depthwise(regions[1]) and (contraction := with_prologue(*regions)):
        yield from _tolerating(arithmetic, _contraction_candidates(contraction, arithmetic, setting))
    elif len(regions) == 2 and gemv.has_few_rows(regions[1], setting):
        normalizing = with_prologue(*regions, reduces=True)
        if normalizing and gemv.takes(whole := gemm_of(normalizing, packing if multiplier else arithmetic), setting):
            yield from _tolerating(arithmetic, gemv.gemv_candidates(whole, setting))
