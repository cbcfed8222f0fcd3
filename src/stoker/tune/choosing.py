"""Chooses a tactic for each region of a program, and for runs of neighbouring ones."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stoker.ir import sizes
from stoker.ir.primitives import NMS, Loop, Sort
from stoker.ir.sizes import Symbol
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate, Kernel, Launch, Target
from stoker.loops.regions import Region
from stoker.loops.steps import Program, walk_steps
from stoker.tune import survey
from stoker.tune.cache import Timing, TimingCache
from stoker.tune.progress import COMPILING, Progress, Stopwatch
from stoker.tune.selection import Run as Run
from stoker.tune.selection import Selector
from stoker.tune.tasks import SLOW_ESTIMATE, TuningTask, depth, operations, task_key, weights_of

PLAIN = "loops"
"""The tactic that every region has: its generated loop nests."""

SEPARATE = "separate"
_LEAST_TIMED_OPERATIONS = 1 << 18
_LEAST_OPERATIONS_FOR_OTHER_SIZES = 1 << 24
_TOO_HUNGRY = "it needs more workspace than the limit"
_RUNNERS_UP = 2
_SHARE_WITH_RUNNERS_UP, _SHARE_FOR_ALL_RUNNERS_UP = 0.5, 0.2
_WORTH_ANOTHER_KERNEL = 1.08
"""At sizes that cannot be timed, a smaller gain lies within the estimates' error."""
_USUAL_LEVEL = 3
_MOST_REVISIONS = 8
_WORTH_REVISING = 1.05
_WORTH_TRYING_FUSED = 1.5
"""Estimates err by less than this factor, so a fused kernel that they put further behind is not even compiled."""
_MOST_TIMED_BYTES = 1 << 30
_MOST_TIMED_WEIGHTS = 1 << 26
"""NumPy packs the weights for a timing, and multiplies by them, which takes it seconds at this size."""
_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Point:
    """Sizes to choose tactics for, beside the program's own hints. One that is not timed goes by estimates."""

    hints: Mapping[Symbol, int]
    is_timed: bool
    spacing: int = 3
    """A layer passes it over unless its work, or its depth, differs by this factor from that at each earlier point."""


@dataclass(frozen=True)
class Tuning:
    cache: TimingCache
    progress: Progress
    level: int = 3
    workspace: int | None = None
    points: Sequence[Point] = ()
    calls_library: bool = True
    selector: Selector | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


class Chooser:
    def __init__(self, program: Program, target: Target, tuning: Tuning) -> None:
        self.program, self.target, self.tuning = program, target, tuning
        self.points = [Point(program.hints, is_timed=True), *tuning.points]
        self.runnable = [survey.runnable_regions(program.steps, point.hints) for point in self.points]
        self.can_time: bool | None = None
        self.tasks: dict[str, TuningTask] = {}
        self.entered: dict[tuple[Run, int], TuningTask] = {}
        self.offers: dict[tuple[Run, int], dict[str, Candidate]] = {}
        self._joint: dict[Run, list[Candidate]] = {}
        self.too_hungry: dict[tuple[Run, int], dict[str, str]] = {}

    def run(self) -> dict[Region, Run]:
        """Settles every task, and returns the run that each region joins, if any."""
        regions = [step for step in walk_steps(self.program.steps) if isinstance(step, Region)]
        for region in regions:
            _log.debug("fused into one layer: %s", region.name)
        private = list(survey.private_runs(self.program.steps))
        later = itertools.chain(self._likely_fused(private), self._last_resorts())
        self.settle("Tuning layers", (self._enter((region,), 0) for region in regions), later)
        runs = [run for run in private if len(self.offered(run, 0)) > 1]
        wholes = {run[start : start + 2]: run for run in runs if len(run) > 2 for start in (0, 1)}
        parts = [run for run in runs if run in wholes and self._names(run) == self._names(wholes[run])]
        self.settle("Tuning fused layers", (self._enter(run, 0) for run in runs if run not in parts))
        # Where a tactic has won three regions, it need not be tried on two of them.
        runs = [run for run in runs if run not in parts or self.winner(wholes[run], 0).name == SEPARATE]
        self.settle("Tuning fused layers", [self._enter(run, 0) for run in runs if run in parts])
        joined = self._best_runs(runs)
        while self._review([(run, 0) for run in joined.values()]):
            joined = self._best_runs(runs)
        alone = [region for region in regions if region not in joined or self._falls_apart(joined[region])]
        resorts = [region for region in joined if self._is_last_resort(region, joined[region])]
        self._review([((region,), 0) for region in (*alone, *resorts)])
        others = [((region,), point) for region in alone for point in self._other_points(region)]
        self.settle("Tuning other sizes", itertools.starmap(self._enter, others))
        self._review(others)
        if self.can_time is False:
            self._keep_runners_up(self._tasks_of([((region,), 0) for region in regions if region not in joined]))
        if self.tuning.selector is not None:
            self.tuning.selector.report(
                lambda run, point: self.winner(run, point).name if run in (run[:1], joined.get(run[0])) else SEPARATE
            )
        return joined

    def _falls_apart(self, run: Run) -> bool:
        return self.winner(run, 0).takes_few_rows

    def _is_last_resort(self, region: Region, run: Run) -> bool:
        """Whether the region's own favourite is what runs where the guard of the fused layer fails."""
        return self.winner((region,), 0).guard.always_holds and not self.winner(run, 0).guard.always_holds

    # Candidates

    def _plain(self, region: Region) -> Candidate:
        def launches() -> list[Launch]:
            return [launch for nest in region.nests for launch in self.target.nest(nest, self.program.hints)]

        return Candidate(PLAIN, launches, math.inf, is_fallback=True)

    def offered(self, run: Run, point: int) -> dict[str, Candidate]:
        """The candidates that the workspace allows, by name. The last resort is among them."""
        if (run, point) not in self.offers:
            hints, limit = self.points[point].hints, self.tuning.workspace
            if len(run) == 1:
                offered = list(self.target.candidates(run[0], hints))
                resort = [] if isinstance(run[0].anchor, Sort | NMS | Loop) else [self._plain(run[0])]
            else:
                offered = self._fused(run)
                resort = [self._separately(run)] if offered else []
                offered = [each for each in offered if each.cost <= _WORTH_TRYING_FUSED * resort[0].cost]
            made = [each.workspace for each in offered if not each.is_fallback]
            if limit is not None and made and len(run) == 1 and run[0].anchor is not None:
                # The least that a kernel needs is a copy of an operand or so, and the fallback is many times slower.
                limit = max(limit, min(size_hint(workspace, hints) for workspace in made))
            allowed = [c for c in offered if limit is None or not resort or size_hint(c.workspace, hints) <= limit]
            for candidate in offered:
                if candidate not in allowed:
                    self.too_hungry.setdefault((run, point), {})[candidate.name] = _TOO_HUNGRY
                    _log.debug("%s: skipped %s: %s", run[0].name, candidate.name, _TOO_HUNGRY)
            self.offers[run, point] = {candidate.name: candidate for candidate in [*allowed, *resort]}
        return self.offers[run, point]

    def _fused(self, run: Run) -> list[Candidate]:
        if run not in self._joint:
            found = self.target.joint_candidates(run, self.program.hints)
            self._joint[run] = [replace(each, launches=functools.cache(each.launches)) for each in found]
        return self._joint[run]

    def _likely_fused(self, runs: Sequence[Run]) -> Iterator[Candidate]:
        """Those that will be timed whichever tactics win their regions, so that nothing need wait for them."""
        if not any(task.is_timed for task in self.tasks.values()):
            return
        wholes = [run for run in runs if len(run) > 2 and self._fused(run)]
        parts = {run[start : start + 2] for run in wholes for start in (0, 1)}
        for run in {task_key(run, self.program.hints): run for run in reversed(runs) if run not in parts}.values():
            if (found := self._fused(run)) and self._is_worth_timing(run, 0):
                bound = _WORTH_TRYING_FUSED * self._separately(run).cost
                best = sorted((each for each in found if each.cost <= bound), key=lambda each: each.cost)
                yield from best[: self._most_timed(run) - 1]

    def _names(self, run: Run) -> list[str]:
        return list(self.offered(run, 0))

    def _separately(self, run: Run) -> Candidate:
        winners = [self.winner((region,), 0) for region in run]
        return Candidate(
            SEPARATE,
            lambda: [launch for winner in winners for launch in winner.launches()],
            sum(winner.cost for winner in winners if math.isfinite(winner.cost)),
            tolerance=max(winner.tolerance for winner in winners),
        )

    def _other_points(self, region: Region) -> list[int]:
        """The points at which an anchor's work differs enough from that at the others to choose again."""
        if region.anchor is None or len(self.offered((region,), 0)) < 3:
            return []
        work, depths = (
            [size_hint(size, at.hints) for at in self.points] for size in (operations(region), depth(region))
        )

        def are_far(point: int, other: int) -> bool:
            pairs = (work[point], work[other]), (depths[point], depths[other])
            return any(max(pair) >= self.points[point].spacing * min(pair) for pair in pairs)

        chosen = [0]
        for point in range(1, len(work)) if max(work) >= _LEAST_OPERATIONS_FOR_OTHER_SIZES else ():
            if region in self.runnable[point] and all(are_far(point, other) for other in chosen):
                chosen.append(point)
        return chosen[1:]

    # Tuning tasks

    def _enter(self, run: Run, point: int) -> TuningTask | None:
        """The task for these regions, which equal ones share. Plain loops with no rival need none."""
        offered, hints = self.offered(run, point), self.points[point].hints
        allowed: Sequence[Candidate] = list(offered.values())
        if self.tuning.selector is not None:
            allowed = self.tuning.selector.select(run, point, hints, allowed)
        if list(offered) == [PLAIN]:
            return None
        key = task_key(run, hints) + repr([candidate.name for candidate in allowed] if self.tuning.selector else "")
        if key not in self.tasks:
            ranked = sorted(allowed, key=lambda candidate: candidate.cost)
            task = self.tasks[key] = TuningTask(run, hints, ranked, self._is_worth_timing(run, point))
            for candidate in list(ranked):
                if not size_hint(candidate.guard.condition, hints):
                    task.skip(candidate, "it does not take these sizes")
            if point:
                self._keep_those_sharing_weights(task)
            most = self._most_timed(run) if task.is_timed else len(ranked)
            error = self.target.estimate_error if task.is_timed and self.tuning.level <= _USUAL_LEVEL else math.inf
            for place, candidate in enumerate(list(task.candidates)):
                if place and (candidate.cost == math.inf or (place >= most and candidate.name != SEPARATE)):
                    task.skip(candidate, SLOW_ESTIMATE)
                elif place and candidate.cost > error * task.candidates[0].cost > 0 and candidate.name != SEPARATE:
                    task.skip(candidate, SLOW_ESTIMATE)
                    task.reserves.append(candidate)
        self.entered[run, point] = self.tasks[key]
        return self.tasks[key]

    def _most_timed(self, run: Run) -> int:
        most = self.target.candidates_at_level[self.tuning.level]
        if self.tuning.level > _USUAL_LEVEL or not self.target.candidates_below_share:
            return most
        share = sum(self._shares[task_key((region,), self.program.hints)] for region in run)
        return min([most, *(fewer for below, fewer in self.target.candidates_below_share if share < below)])

    @functools.cached_property
    def _shares(self) -> dict[str, float]:
        """Of the estimated time, for each set of equal layers."""
        alike: defaultdict[str, list[Region]] = defaultdict(list)
        for region in (step for step in walk_steps(self.program.steps) if isinstance(step, Region)):
            alike[task_key((region,), self.program.hints)].append(region)
        seconds = {}
        for key, regions in alike.items():
            costs = [each.cost for each in self.offered((regions[0],), 0).values() if math.isfinite(each.cost)]
            seconds[key] = len(regions) * min(costs, default=0)
        total = sum(seconds.values())
        return {key: each / total if total else 1 for key, each in seconds.items()}

    def _keep_those_sharing_weights(self, task: TuningTask) -> None:
        winner = self.winner(tuple(task.regions), 0)
        task.weights = weights_of(winner.launches()).keys()
        usual = next((each for each in task.candidates if each.name == winner.name), None)
        if task.is_timed:
            most = self.target.candidates_at_level[max(self.tuning.level - 1, 0)]
            task.drop_favourites_with_other_weights(most)
            kept = task.candidates[:most]
        elif usual and usual.cost <= _WORTH_ANOTHER_KERNEL * task.candidates[0].cost:
            kept = [usual]
        else:
            # The others stay, unwritten, in case the favourite spills.
            task.drop_favourites_with_other_weights()
            return
        for candidate in [each for each in task.candidates if each not in kept]:
            task.skip(candidate, SLOW_ESTIMATE)

    def _is_worth_timing(self, run: Run, point: int) -> bool:
        hints = self.points[point].hints
        buffers = {buffer for region in run for buffer in (region.result.buffer, *region.reads)}
        weights = sizes.total(sizes.product(x.shape) for region in run for x in region.operands if x.is_constant)
        if not (
            self.tuning.level > 0
            and self.points[point].is_timed
            and self.runnable[point].issuperset(run)
            and all(
                region.anchor is not None or (len(region.nests) == 1 and not region.nests[0].updates_in_place)
                for region in run
            )
            and size_hint(sizes.total(map(operations, run)), hints) >= _LEAST_TIMED_OPERATIONS
            and size_hint(sizes.total(buffer.nbytes for buffer in buffers), hints) <= _MOST_TIMED_BYTES
            and size_hint(weights, hints) <= _MOST_TIMED_WEIGHTS
        ):
            return False
        if self.can_time is None:
            bench = self.target.bench(hints)
            self.can_time = bench is not None
            if bench is not None:
                bench.close()
        return self.can_time

    def settle(self, phase: str, entered: Iterable[TuningTask | None], later: Iterable[Candidate] = ()) -> None:
        """Where the target compiles in the background, tasks are timed meanwhile. `later` ones come last.

        Where estimates decide, nothing is compiled until it is known which layers are fused away.
        """
        ahead, keys, distinct = self.target.background, dict[int, str](), dict[int, TuningTask]()
        for task in entered:
            if task is not None and id(task) not in distinct:
                distinct[id(task)], keys[id(task)] = task, self._recall(task)
                if self.can_time:
                    self._start(task)
        tasks = list(distinct.values())
        if self._goes_by_estimates:
            return
        if ahead is None or not self.can_time:
            self._drop_those_that_do_not_compile(tasks)
        else:
            for task in tasks:
                self._start(task)
            ahead.start([launch.kernel for candidate in later for launch in candidate.launches()])
        for task in self.tuning.progress.track(phase, [task for task in tasks if task.is_timed]):
            self._drop_those_that_do_not_compile([task])
            with self.tuning.stopwatch.stage("Checking and timing"):
                task.run(self.target)
                if task.reserves and not task.candidates:
                    task.candidates, task.reserves = task.reserves, []
                    self._drop_those_that_do_not_compile([task])
                    task.run(self.target)
            if task.seconds is not None:
                self.tuning.cache.entries[keys[id(task)]] = Timing(task.candidates[0].name, task.seconds)
        self._drop_those_that_do_not_compile([task for task in tasks if not task.is_timed])

    def _start(self, task: TuningTask) -> None:
        if (ahead := self.target.background) is not None:
            ahead.start([at.kernel for each in task.wanted for at in task.launches(each)])

    def _recall(self, task: TuningTask) -> str:
        """Looks a task up in the timing cache, if it is to be timed, and gives its key there."""
        task.is_timed = task.is_timed and len(task.candidates + task.reserves) > 1
        key = task.cache_key(self.target) if task.is_timed else ""
        known = self.tuning.cache.entries.get(key) if task.is_timed else None
        if known is not None and any(candidate.name == known.tactic for candidate in task.candidates):
            task.candidates.sort(key=lambda candidate: candidate.name != known.tactic)
            task.seconds = known.seconds
            _log.debug("%s: %s is in the timing cache", task.name, known.tactic)
        task.is_timed = task.is_timed and task.seconds is None
        return key

    def _last_resorts(self) -> Iterator[Candidate]:
        """Those of the layers so far whose favourite has a guard."""
        for task in self.tasks.values():
            if task.candidates and not task.candidates[0].guard.always_holds:
                offered = sorted(self.offered(tuple(task.regions), 0).values(), key=lambda each: each.cost)
                yield from [each for each in offered if each.guard.always_holds][:1]

    @property
    def _goes_by_estimates(self) -> bool:
        return self.can_time is False or self.tuning.level == 0

    def _tasks_of(self, entries: Iterable[tuple[Run, int]]) -> list[TuningTask]:
        return list({id(task): task for entry in entries if (task := self.entered.get(entry))}.values())

    def _review(self, entries: Sequence[tuple[Run, int]]) -> bool:
        """Compiles the favourites that estimates have chosen, and says whether any has lost its place."""
        if not self._goes_by_estimates:
            return False
        before = [self.winner(*entry) for entry in entries]
        self._revise_estimates([task for task in self._tasks_of(entries) if not task.revised])
        return any(self.winner(*entry) is not winner for entry, winner in zip(entries, before, strict=True))

    def _revise_estimates(self, tasks: Sequence[TuningTask]) -> None:
        """Where nothing can be timed, the compiler is the only witness: of spills, and of how many blocks fit."""
        for task in tasks:
            self._start(task)
        self._drop_those_that_do_not_compile(tasks)
        for _ in range(_MOST_REVISIONS):
            favourites = [(task, task.candidates[0]) for task in tasks if len(task.candidates) > 1]
            for task, favourite in favourites:
                cost = self.target.revised_cost(favourite, task.launches(favourite))
                task.revised[favourite.name] = cost if cost > _WORTH_REVISING * favourite.cost else favourite.cost
                task.sort_by_estimates()
            tasks = [task for task, favourite in favourites if task.candidates[0].name not in task.revised]
            self._drop_those_that_do_not_compile(tasks)

    def compiled(self, kernels: Sequence[Kernel], *, are_spare: bool = False) -> Collection[Kernel]:
        with self.tuning.stopwatch.stage(COMPILING):
            return (self.target.compile_spare if are_spare else self.target.compile)(kernels).kernels

    def _keep_runners_up(self, tasks: Sequence[TuningTask]) -> None:
        """Each takes as long to compile as the favourite, so up to the usual level only the heaviest layers get any."""
        shares = {id(task): self._shares.get(task_key(task.regions, task.hints), 0) for task in tasks}
        rivals, covered = [], 0.0
        for task in sorted(tasks, key=lambda task: -shares[id(task)]):
            share = shares[id(task)]
            is_lavish = self.tuning.level > _USUAL_LEVEL or share >= _SHARE_FOR_ALL_RUNNERS_UP
            most = _RUNNERS_UP if is_lavish else int(share > 0 and covered < _SHARE_WITH_RUNNERS_UP)
            if most and size_hint(sizes.total(map(operations, task.regions)), task.hints) >= _LEAST_TIMED_OPERATIONS:
                rivals += [(task, rival) for rival in task.rivals(most)]
            covered += share
        compiled = self.compiled([at.kernel for c, rival in rivals for at in c.launches(rival)], are_spare=True)
        for task, rival in rivals:
            if all(launch.kernel in compiled for launch in task.launches(rival)):
                task.runners_up.append(rival.name)

    def _drop_those_that_do_not_compile(self, tasks: Sequence[TuningTask]) -> None:
        """Compile all that will be timed, and the favourite of every other task, side by side."""
        while tasks:
            for task in tasks:
                task.drop_favourites_with_other_weights()
            wanted = [(task, each) for task in tasks for each in task.wanted]
            kernels = {launch.kernel: None for task, each in wanted for launch in task.launches(each)}
            compiled = self.compiled(list(kernels))
            failed = [(c, each) for c, each in wanted if any(at.kernel not in compiled for at in c.launches(each))]
            for task, candidate in failed:
                task.skip(candidate, "it does not fit this processor")
            tasks = [task for task, _ in failed if not task.is_timed]

    def winner(self, run: Run, point: int) -> Candidate:
        offered, task = self.offered(run, point), self.entered.get((run, point))
        names = [candidate.name for candidate in task.candidates] if task else []
        if name := next((name for name in names if name in offered), None):
            return offered[name]
        return self.winner(run, 0) if point else list(offered.values())[-1]

    def seconds(self, run: Run) -> float:
        task = self.entered.get((run, 0))
        return task.seconds if task and task.seconds is not None else self._estimate(run) * self._slowness

    def _estimate(self, run: Run) -> float:
        return cost if math.isfinite(cost := self.winner(run, 0).cost) else 0.0

    @functools.cached_property
    def _slowness(self) -> float:
        """Times over their estimates, so that a layer that was not timed can be compared with those that were."""
        timed = [(task.seconds, task.candidates[0].cost) for task in self.tasks.values() if task.seconds]
        ratios = [seconds / cost for seconds, cost in timed if 0 < cost < math.inf]
        return statistics.median(ratios) if ratios else 1.0

    def _best_runs(self, runs: Sequence[Run]) -> dict[Region, Run]:
        """The run that each region joins. Of those that overlap, the one that saves most is taken."""
        joined: dict[Region, Run] = {}
        winning = [run for run in runs if self.winner(run, 0).name != SEPARATE]
        for run in sorted(winning, key=lambda run: self.seconds(run) - sum(self.seconds((each,)) for each in run)):
            if joined.keys().isdisjoint(run):
                joined.update(dict.fromkeys(run, run))
        return joined
