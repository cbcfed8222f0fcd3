"""Turns every region of a program into a layer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set

from stoker.ir import sizes
from stoker.ir.graph import Origin
from stoker.ir.sizes import Size, Symbol
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate, Guard, Kernel, Target
from stoker.loops.regions import Region
from stoker.loops.steps import Branch, Choice, Layer, Program, Repeat, Step, walk_steps
from stoker.tune.choosing import SEPARATE, Chooser, Run, Tuning
from stoker.tune.cliffs import find_cliffs
from stoker.tune.library import library_winners
from stoker.tune.tasks import depth, operations

_SHORT_NAMES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float64": "fp64",
    "uint8": "int8",
    "float8_e4m3fn": "fp8",
}
_log = logging.getLogger("stoker")

Hints = Mapping[Symbol, int]


def tune(program: Program, target: Target, tuning: Tuning) -> Program:
    try:
        return _tune(program, target, tuning)
    finally:
        if target.background is not None:
            target.background.stop()


def _tune(program: Program, target: Target, tuning: Tuning) -> Program:
    chooser = Chooser(program, target, tuning)
    joined = chooser.run()
    alone = [step for step in walk_steps(program.steps) if isinstance(step, Region) and step not in joined]
    calls = library_winners(chooser, alone)
    runs = [*dict.fromkeys(joined.values()), *((region,) for region in alone if region not in calls)]
    cliffs, unfit = find_cliffs(chooser, runs), set[Kernel]()
    while True:
        # The last resorts are compiled side by side. It is rare that one does not fit, and the next has its turn.
        assembler = _Assembler(chooser, calls, cliffs, unfit)
        steps = assembler.with_layers(program.steps, joined)
        if not (failed := set(assembler.untried).difference(chooser.compiled(assembler.untried, are_spare=True))):
            return dataclasses.replace(program, steps=steps)
        unfit |= failed


class _Assembler:
    """Makes layers of the winners: each a list of guarded choices that ends in one for any size."""

    def __init__(
        self, chooser: Chooser, calls: Mapping[Region, Candidate], cliffs: Mapping[Run, str], unfit: Set[Kernel]
    ) -> None:
        self._chooser, self._calls, self._cliffs = chooser, calls, cliffs
        self._unfit = unfit
        self.untried: list[Kernel] = []
        self._names: Counter[str] = Counter()

    def _choice(self, run: Run, point: int, limit: Size = 1) -> Choice:
        winner, task = self._chooser.winner(run, point), self._chooser.entered.get((run, point))
        is_own = task is not None and task.regions == run and winner in task.candidates
        launches = task.launches(winner) if task and is_own else winner.launches()
        return Choice(winner.name, Guard(winner.guard.condition * limit, winner.guard.aligned), tuple(launches))

    def _last_resort(self, run: Run) -> Choice:
        if len(run) > 1:
            launches = tuple(launch for region in run for launch in self._last_resort((region,)).launches)
            return Choice(SEPARATE, Guard(), launches)
        if self._chooser.winner(run, 0).guard.always_holds:
            return self._choice(run, 0)
        for candidate in sorted(self._chooser.offered(run, 0).values(), key=lambda candidate: candidate.cost):
            if candidate.guard.always_holds:
                launches = tuple(candidate.launches())
                kernels = [launch.kernel for launch in launches]
                if self._unfit.isdisjoint(kernels):
                    self.untried += kernels if run[0].anchor else []
                    return Choice(candidate.name, Guard(), launches)
        raise AssertionError(f"{run[0].name} has no kernel for every size")

    def _choices(self, run: Run) -> tuple[Choice, ...]:
        """The nearest point's winner serves: the nearest in depth, and of those the nearest in work."""
        chooser = self._chooser
        hints = {
            point: at.hints for point, at in enumerate(chooser.points) if not point or (run, point) in chooser.entered
        }
        limits = {
            point: in_depth * in_work
            for alike, in_depth in _ranges(depth(run[0]), hints)
            for (point, *_), in_work in _ranges(sizes.total(map(operations, run)), alike)
        }
        choices: list[Choice] = []
        for _, group in itertools.groupby(limits, lambda point: chooser.winner(run, point).name):
            points = list(group)
            choices.append(
                self._choice(run, min(points), functools.reduce(sizes.either, [limits[at] for at in points]))
            )
        certain = next((place for place, choice in enumerate(choices) if choice.guard.always_holds), None)
        if certain is not None:
            return tuple(choices[: certain + 1])
        is_partial = len(run) > 1 and chooser.winner(run, 0).takes_few_rows
        return (*choices, *(self._separately(run) if is_partial else [self._last_resort(run)]))

    def _separately(self, run: Run) -> Iterator[Choice]:
        """Each region's own choices, in every combination."""
        for each in itertools.product(*(self._choices((region,)) for region in run)):
            aligned = dict.fromkeys(buffer for choice in each for buffer in choice.guard.aligned)
            guard = Guard(sizes.product(choice.guard.condition for choice in each), tuple(aligned))
            launches = tuple(launch for choice in each for launch in choice.launches)
            yield Choice(" + ".join(choice.tactic for choice in each), guard, launches)

    def _runners_up(self, run: Run) -> list[Choice]:
        """Where estimates had to choose, the next best are kept, for the machine itself to time."""
        task, offered = self._chooser.entered.get((run, 0)), self._chooser.offered(run, 0)
        if self._chooser.can_time is not False or task is None:
            return []
        return [
            Choice(name, offered[name].guard, tuple(offered[name].launches()), runner_up=True)
            for name in task.runners_up
            if name in offered
        ]

    def _layer(self, run: Run) -> Layer:
        first, name = run[0], " + ".join(region.name for region in run)
        main = next((region for region in run if region.anchor is not None), first)
        self._names[name] += 1
        choices = self._choices(run)
        if call := self._calls.get(first):
            choices = Choice(call.name, call.guard, tuple(call.launches())), *choices
        runners_up = self._runners_up(run)
        _log.debug("%s: chose %s", name, ", else ".join(choice.tactic for choice in choices))
        return Layer(
            name if self._names[name] == 1 else f"{name} ({self._names[name]})",
            " + ".join(map(_kind, run)),
            _SHORT_NAMES.get(main.precision.name, main.precision.name),
            Origin(tuple({node: None for region in run for node in region.origin.nodes}), main.origin.pins),
            (*runners_up, *choices),
            run[-1].tensors,
            sizes.total(map(operations, run)),
            frozenset(buffer for region in run for buffer in region.reads),
            frozenset(buffer for region in run for buffer in (region.result.buffer, *region.writes)),
            self._cliffs.get(run, ""),
        )

    def with_layers(self, steps: Sequence[Step], joined: Mapping[Region, Run]) -> tuple[Step, ...]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Region):
                run = joined.get(step, (step,))
                result += [self._layer(run)] if step is run[-1] else []
            elif isinstance(step, Branch):
                then, otherwise = (self.with_layers(body, joined) for body in (step.then, step.otherwise))
                result.append(Branch(step.condition, then, otherwise))
            elif isinstance(step, Repeat):
                result.append(dataclasses.replace(step, body=self.with_layers(step.body, joined)))
            else:
                result.append(step)
        return tuple(result)


def _ranges(size: Size, hints: Mapping[int, Hints]) -> Iterator[tuple[dict[int, Hints], Size]]:
    """The points at each value of `size`, from the least, and whether it is at most halfway, by ratio, to the next."""
    values = {point: size_hint(size, at) for point, at in hints.items()}
    for value, larger in itertools.pairwise([*sorted(set(values.values())), 0]):
        is_within = sizes.less_equal(size, math.isqrt(value * larger)) if larger else 1
        yield {point: at for point, at in hints.items() if values[point] == value}, is_within


def _kind(region: Region) -> str:
    if region.anchor is not None:
        return type(region.anchor).__name__
    return "Reduce" if any(nest.reductions for nest in region.nests) else "Pointwise"
