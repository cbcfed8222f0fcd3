"""Lets a library that is installed compete with the winners among the generated kernels."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Region
from stoker.tune.choosing import Chooser
from stoker.tune.tasks import TuningTask, operations, task_key

_LEAST_LEVEL = 3
_LEAST_OPERATIONS = 1 << 25
_LEAST_SHARE = 0.04
"""Of the whole run, for all the layers that are alike. Timing the others would only lengthen the build."""
_LEAST_SAVING = 0.02
"""As a share of the whole run. The library takes hundreds of megabytes, and a noticeable time to load."""
_REACH = 1.5
"""A verdict holds for so many times more or less work than was timed."""
_log = logging.getLogger("stoker")


@dataclasses.dataclass(frozen=True)
class _Challenge:
    regions: Sequence[Region]
    task: TuningTask
    share: float
    """Of the run's time, with the generated kernels."""
    seconds: float

    @property
    def saving(self) -> float:
        timed, winners = self.task.seconds, self.task.candidates
        return self.share * max(1 - timed / self.seconds, 0) if timed and winners[0].guard.needs_library else 0.0


def library_winners(chooser: Chooser, regions: Sequence[Region]) -> dict[Region, Candidate]:
    """The regions that the library runs faster, near those sizes where together they are worth loading it for."""
    if not chooser.tuning.calls_library or chooser.tuning.level < _LEAST_LEVEL:
        return {}
    timed = (region for region in regions if (own := chooser.entered.get(((region,), 0))) and own.seconds)
    rivals = {region: rival for region in timed if (rival := _rival(chooser, region))}
    challenges = [list(_challenges(chooser, regions, rivals, point)) for point in range(len(chooser.points))]
    if any(challenges):
        chooser.settle("Tuning library calls", [each.task for at_point in challenges for each in at_point])
    wins: defaultdict[Region, list[Size]] = defaultdict(list)
    for at_point in filter(None, challenges):
        saving = sum(each.saving for each in at_point)
        _log.debug("the library saves %.1f%% at one set of sizes", 100 * saving)
        for each in at_point:
            for region in each.regions if each.saving and saving >= _LEAST_SAVING else ():
                work, tried = operations(region), size_hint(operations(region), each.task.hints)
                wins[region].append(sizes.less(int(tried / _REACH), work) * sizes.less(work, int(tried * _REACH)))
    return {region: _only_if(functools.reduce(sizes.either, near), rivals[region]) for region, near in wins.items()}


def _only_if(condition: Size, candidate: Candidate) -> Candidate:
    return dataclasses.replace(candidate, guard=dataclasses.replace(candidate.guard, condition=condition))


def _rival(chooser: Chooser, region: Region) -> Candidate | None:
    hints, limit = chooser.program.hints, chooser.tuning.workspace
    if max(size_hint(operations(region), point.hints) for point in chooser.points) < _LEAST_OPERATIONS:
        return None
    rival = chooser.target.library_candidate(region, hints)
    return rival if rival and (limit is None or size_hint(rival.workspace, hints) <= limit) else None


def _seconds(chooser: Chooser, region: Region, point: int) -> float:
    """As timed at this point, or else in proportion to the work."""
    if (own := chooser.entered.get(((region,), point))) and own.seconds:
        return own.seconds
    there, usually = (size_hint(operations(region), chooser.points[at].hints) for at in (point, 0))
    return chooser.seconds((region,)) * there / max(usually, 1)


def _challenges(
    chooser: Chooser, regions: Sequence[Region], rivals: dict[Region, Candidate], point: int
) -> Iterator[_Challenge]:
    hints = chooser.points[point].hints
    alike: defaultdict[str, list[Region]] = defaultdict(list)
    for region in rivals:
        own = chooser.entered.get(((region,), point))
        if own and own.seconds and size_hint(operations(region), hints) >= _LEAST_OPERATIONS:
            alike[task_key([region], hints)].append(region)
    total = sum(filter(math.isfinite, (_seconds(chooser, region, point) for region in regions if alike)))
    for group in alike.values():
        run, seconds = (group[0],), _seconds(chooser, group[0], point)
        if (share := seconds * len(group) / total) >= _LEAST_SHARE:
            task = TuningTask(run, hints, [chooser.winner(run, point), rivals[group[0]]], is_timed=True)
            yield _Challenge(group, task, share, seconds)
