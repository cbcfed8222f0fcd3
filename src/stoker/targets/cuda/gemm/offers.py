"""Which kernels are offered for a GEMM, by how its weights lie and how many rows it may have."""

from __future__ import annotations

from collections.abc import Iterable

from stoker.ir import sizes
from stoker.loops.kernels import Candidate
from stoker.loops.nests import count_of
from stoker.targets.cuda.gemm import gemv
from stoker.targets.cuda.gemm.decoding import MainLoops, decoding_candidates, slower
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.search import gemm_candidates
from stoker.targets.cuda.setting import Setting, for_any_rows

_ROWS_BEYOND_GEMV = 64
_ROWS_BOUND_BY_MEMORY = 2
"""With more, a large GEMV waits for its multipliers, and tensor cores overtake it."""
_TILES_LATENCY = 2e-6


def _tiled(gemm: Gemm, setting: Setting, main_loops: MainLoops) -> list[Candidate]:
    return list(decoding_candidates(gemm, setting, main_loops) if gemm.b.encoding else main_loops(gemm, setting))


def offered_for(gemm: Gemm, setting: Setting, main_loops: MainLoops = gemm_candidates) -> Iterable[Candidate]:
    """Where the rows vary, a GEMV comes with a tiled kernel for when they are more."""
    m, tiled = count_of(gemm.m), _tiled(gemm, setting, main_loops)
    is_few, hints_at_few = sizes.less_equal(m, gemv.MOST_ROWS), setting.hint(m) <= gemv.MOST_ROWS
    is_wanted = is_few != 0 and gemv.takes(gemm, setting) and (hints_at_few or gemm.b.encoding)
    gemvs = gemv.gemv_candidates(gemm, setting) if is_wanted else []
    if not gemvs:
        return tiled
    if not hints_at_few:
        # Whatever sizes were hinted, a decoder's single token must not pay for decoding whole tiles.
        return [for_any_rows(gemvs[0], each, is_few, like=each) for each in tiled]
    if is_few != 1:
        more = setting.lengthened(m, _ROWS_BEYOND_GEMV)
        partner = min(_tiled(gemm, more, main_loops), key=lambda each: (each.workspace != 0, each.cost))
        gemvs = [for_any_rows(each, partner, is_few, like=each) for each in gemvs]
    # The tiles' estimates were fitted on many rows, and are too hopeful for a few.
    least = gemvs[-1].cost if setting.hint(m) <= gemv.MOST_ROWS // 2 else 0
    if setting.hint(m) > _ROWS_BOUND_BY_MEMORY and not gemm.b.encoding:
        least = min(least, _TILES_LATENCY)
    return [*gemvs, *(slower(each, least) for each in tiled)]
