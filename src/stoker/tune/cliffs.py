"""Finds the heavy layers that are far slower than the processor allows, and says why."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.loops import scalars
from stoker.loops.contraction import contraction_of
from stoker.loops.hints import count_hint, size_hint
from stoker.loops.nests import parts_of
from stoker.loops.regions import Region
from stoker.runtime.host import describe_bytes
from stoker.tune.choosing import Chooser, Run
from stoker.tune.tasks import SLOW_ESTIMATE, operations

_HEAVY_OPERATIONS = 1 << 21
_LEAST_SHARE_OF_TIME = 0.05
_FAR = 10
"""The roofline comes from a data sheet, which good kernels may miss by a factor of three."""
_LATENCY = 1e-6
"""Seconds that no layer, or step of a recurrence, can beat."""
_NARROW = 16
_MOST_LOGGED = 5
_log = logging.getLogger("stoker")


def find_cliffs(chooser: Chooser, runs: Sequence[Run]) -> dict[Run, str]:
    """What to say of each such layer. The heaviest are logged too."""
    hints, total = chooser.program.hints, sum(map(chooser.seconds, runs))
    found: dict[Run, str] = {}
    for run in sorted(runs, key=lambda run: -size_hint(sizes.total(map(operations, run)), hints)):
        is_heavy = size_hint(sizes.total(map(operations, run)), hints) >= _HEAVY_OPERATIONS
        fallen = fallback_reason(chooser, run) if is_heavy else None
        if reason := fallen or _roofline_reason(chooser, run, total) or (is_heavy and _workspace_reason(chooser, run)):
            found[run] = reason
            level = logging.DEBUG if len(found) > _MOST_LOGGED else logging.WARNING if fallen else logging.INFO
            _log.log(level, "The layer %s %s.", " + ".join(region.name for region in run), reason)
    if len(found) > _MOST_LOGGED:
        _log.info("`stoker inspect` lists %d more such layers.", len(found) - _MOST_LOGGED)
    return found


def fallback_reason(chooser: Chooser, run: Run) -> str | None:
    """Why a GEMM, convolution or attention has no kernel that was made for it, if so."""
    region = run[0]
    if len(run) > 1 or not isinstance(region.anchor, p.MatMul | p.Conv | p.Attention):
        return None
    if not (winner := chooser.winner(run, 0)).is_fallback:
        return None
    start, task = f"runs in the slow fallback '{winner.name}'", chooser.entered.get((run, 0))
    if task and any(not each.is_fallback for each in task.candidates):
        return None  # It won on merit.
    if passed := _passed_over(chooser, run):
        return f"{start}, as {passed}"
    hints, kind = chooser.program.hints, type(region.anchor).__name__
    operands = " by ".join(f"{x.dtype.name}{list(x.shape)}" for x in region.operands)
    is_wide = any(x.dtype.itemsize > 4 or (x.dtype.kind in "iu" and x.dtype.itemsize > 1) for x in region.operands)
    is_free = any(size_hint(x.shape[-1], hints) != x.shape[-1] for x in region.operands)
    advice = "Export it in float32" if is_wide else "Fix its last axis with --shape" if is_free else "Please report it"
    return f"{start}, as no kernel takes a {kind} of {operands}. {advice}"


def _passed_over(chooser: Chooser, run: Run) -> str:
    task, offered = chooser.entered.get((run, 0)), chooser.offered(run, 0)
    skipped = {**chooser.too_hungry.get((run, 0), {}), **(task.skipped if task else {})}
    counts = Counter(
        reason
        for name, reason in skipped.items()
        if reason != SLOW_ESTIMATE and not (name in offered and offered[name].is_fallback)
    )
    return " and ".join(
        f"{count} tactic{'s were' if count > 1 else ' was'} passed over ({reason})" for reason, count in counts.items()
    )


def _workspace_reason(chooser: Chooser, run: Run) -> str | None:
    limit, needed = chooser.tuning.workspace, size_hint(chooser.winner(run, 0).workspace, chooser.program.hints)
    if limit is None or needed <= limit:
        return None
    return f"takes {describe_bytes(needed)} of scratch memory, beyond the workspace, as no fast kernel needs less"


def _roofline_reason(chooser: Chooser, run: Run, total: float) -> str | None:
    task, hints = chooser.entered.get((run, 0)), chooser.program.hints
    if task is None or task.seconds is None or task.seconds < _LEAST_SHARE_OF_TIME * total:
        return None
    main = next((region for region in run if region.anchor is not None), run[0])
    if isinstance(main.anchor, p.Sort | p.NMS | p.PrefixScan):
        return None
    operations_rate, bytes_rate = chooser.target.roofline(main.precision)
    work = size_hint(sizes.total(operations(region) for region in run if region.anchor), hints)
    moved = [buffer.nbytes for buffer in {*run[-1].writes, *(x for region in run for x in region.reads)}]
    moved += [sizes.product(x.shape) * x.dtype.itemsize for region in run for x in region.operands if x.is_constant]
    steps = count_hint([main.recurrence.step], hints) * len(main.recurrence.phases) if main.recurrence else 1
    least = steps * _LATENCY + max(work / operations_rate, size_hint(sizes.total(moved), hints) / bytes_rate)
    if task.seconds <= _FAR * least:
        return None
    cause = _passed_over(chooser, run) or next(_causes(main, chooser), "")
    remedy = "A higher optimization level times more tactics; on a busy machine, timings are too high"
    figures = f"takes {task.seconds * 1e3:.3g} ms, and reaches about {least / task.seconds:.0%} of its roofline"
    return f"{figures}, as {cause}" if cause else f"{figures}. {remedy}"


def _causes(region: Region, chooser: Chooser) -> Iterator[str]:
    hints = chooser.program.hints
    if region.recurrence:
        yield f"its {count_hint([region.recurrence.step], hints)} steps each wait for the one before"
    if contraction := contraction_of(region):
        if (columns := count_hint([contraction.n], hints)) < _NARROW:
            yield f"its {columns} output channels to a group leave most of a tile idle"
        if (terms := count_hint([contraction.channel], hints)) < _NARROW:
            yield f"its {terms} input channels to a group leave most of a tile idle"
    parts = [part for nest in region.nests for part in parts_of(nest.stores)] if region.anchor is None else []
    if any(scalars.lookups_in(part.sizes) for part in parts):
        yield "it looks each element up by an index"
    if (results := size_hint(sizes.product(region.shape), hints)) * _NARROW < chooser.target.room_beside:
        yield f"its {results} results are too few to fill the processor"
