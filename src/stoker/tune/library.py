"""Lets a library that is installed compete with the winners among the generated kernels."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

from stoker.loops.hints import usual
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Region
from stoker.tune.choosing import Chooser
from stoker.tune.contests import Contest, contest_key, operations

_LEAST_LEVEL = 3
_LEAST_OPERATIONS = 1 << 25
_LEAST_SAVING = 0.02
"""As a share of the whole run. The library takes hundreds of megabytes, and a noticeable time to load."""
_log = logging.getLogger("stoker")


def library_winners(chooser: Chooser, regions: Sequence[Region]) -> dict[Region, Candidate]:
    """The regions that the library runs faster, if together they are worth loading it for."""
    hints, limit = chooser.program.hints, chooser.tuning.workspace
    contests: dict[str, Contest] = {}
    entered: list[tuple[Region, Candidate, Contest, float]] = []
    for region in regions if chooser.tuning.calls_library and chooser.tuning.level >= _LEAST_LEVEL else ():
        own = chooser.entered.get(((region,), 0))
        if own is None or own.seconds is None or usual(operations(region), hints) < _LEAST_OPERATIONS:
            continue
        rival = chooser.target.library_candidate(region, hints)
        if rival and (limit is None or usual(rival.workspace, hints) <= limit):
            contest = Contest((region,), hints, [chooser.winner((region,), 0), rival], is_timed=True)
            entered.append((region, rival, contests.setdefault(contest_key([region], hints), contest), own.seconds))
    if not entered:
        return {}
    chooser.settle("Tuning library calls", contests.values())
    winners, saving = {}, 0.0
    for region, rival, contest, seconds in entered:
        if contest.seconds is not None and contest.seconds < seconds and contest.candidates[0].name == rival.name:
            winners[region] = rival
            saving += seconds - contest.seconds
    share = saving / sum(filter(math.isfinite, (chooser.seconds((region,)) for region in regions)))
    _log.debug("the library is faster for %d of %d layers, and saves %.1f%%", len(winners), len(entered), 100 * share)
    return winners if share >= _LEAST_SAVING else {}
