"""An autotuning task: the candidates for one region, or a few consecutive ones, at one set of sizes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Argument, Bench, Candidate, Launch, Target, TensorMap
from stoker.loops.regions import Region
from stoker.loops.scalars import extent_of
from stoker.runtime.errors import DeviceError
from stoker.tune import reference

SLOW_ESTIMATE = "its estimate is too slow"
_log = logging.getLogger("stoker")


def operations(region: Region) -> Size:
    """The multiplications and additions of an anchor, or the steps of plain loops."""
    count = sizes.product(region.shape)
    if isinstance(region.anchor, p.MatMul):
        return 2 * count * region.operands[0].shape[-1]
    if isinstance(region.anchor, p.Conv):
        return 2 * count * sizes.product(region.operands[1].shape[1:])
    if isinstance(region.anchor, p.Attention):
        return 2 * (count + sizes.product(region.operands[0].shape)) * region.operands[1].shape[2]
    if region.recurrence is not None:
        return region.recurrence.operations
    if region.anchor is not None:
        return sizes.product(region.operands[0].shape)
    return sizes.total(nest.work for nest in region.nests)


def depth(region: Region) -> Size:
    """The length of the sum, if a run can change it. At equal work, long and short sums suit different tiles.

    For a recurrence it is the number of rows, since that of its steps changes nothing.
    """
    if region.recurrence is not None:
        return extent_of(region.recurrence.row)
    if isinstance(region.anchor, p.MatMul):
        return region.operands[0].shape[-1]
    return region.operands[1].shape[2] if isinstance(region.anchor, p.Attention) else 1


def buffer_of(argument: Argument) -> Buffer | None:
    if isinstance(argument, TensorMap):
        return argument.buffer
    return argument if isinstance(argument, Buffer) else None


def weights_of(launches: Sequence[Launch]) -> dict[Buffer, None]:
    buffers = (buffer_of(argument) for launch in launches for argument in launch.arguments)
    return {buffer: None for buffer in buffers if buffer is not None and buffer.recipe is not None}


def task_key(regions: Sequence[Region], hints: Mapping[Symbol, int]) -> str:
    shapes = [shape for region in regions for shape in (region.shape, *(x.shape for x in region.operands))]
    return repr(([region.key for region in regions], [[size_hint(n, hints) for n in shape] for shape in shapes]))


@dataclass
class TuningTask:
    """`candidates` are in order of merit: by their estimates at first, and by their times once `run`."""

    regions: Sequence[Region]
    hints: Mapping[Symbol, int]
    candidates: list[Candidate]
    is_timed: bool
    seconds: float | None = None
    runners_up: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each candidate that has been dropped."""
    reserves: list[Candidate] = field(default_factory=list)
    """Those that cannot win, and are compiled only if all the others turn out wrong."""
    revised: dict[str, float] = field(default_factory=dict)
    """Estimates that were made again after compiling, by the candidate's name."""
    weights: Set[Buffer] | None = None
    """The packed weights that a candidate may read, where a task at other sizes has settled them."""
    _launches: dict[str, Sequence[Launch]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " + ".join(region.name for region in self.regions)

    @property
    def wanted(self) -> list[Candidate]:
        """Those that must be compiled."""
        return self.candidates if self.is_timed else self.candidates[:1]

    def cache_key(self, target: Target) -> str:
        """A hit skips the check, so the key holds the symbols too, which are digests of the kernels' sources."""
        offered = sorted((each.name, [at.kernel.symbol for at in self.launches(each)]) for each in self.candidates)
        text = repr((target.identity, task_key(self.regions, self.hints), offered))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def launches(self, candidate: Candidate) -> Sequence[Launch]:
        if candidate.name not in self._launches:
            self._launches[candidate.name] = candidate.launches()
        return self._launches[candidate.name]

    def drop_favourites_with_other_weights(self, count: int = 1) -> None:
        """Until the first `count` candidates read only the settled weights."""
        for candidate in list(self.candidates):
            if self.weights is None or candidate not in self.candidates[:count]:
                break
            if not weights_of(self.launches(candidate)).keys() <= self.weights:
                self.skip(candidate, "it would need a second copy of the weights")

    def rivals(self, most: int) -> list[Candidate]:
        """The best few after the favourite that need no other copy of the weights."""
        weights = weights_of(self.launches(self.candidates[0])).keys() if self.candidates else {}.keys()
        sharing = (each for each in self.candidates[1:] if weights_of(self.launches(each)).keys() <= weights)
        return list(itertools.islice(sharing, most))

    def sort_by_estimates(self) -> None:
        self.candidates.sort(key=lambda candidate: self.revised.get(candidate.name, candidate.cost))

    def skip(self, candidate: Candidate, reason: str) -> None:
        _log.debug("%s: skipped %s: %s", self.name, candidate.name, reason)
        self.skipped[candidate.name] = reason
        self.candidates.remove(candidate)

    def _runs(self, bench: Bench, candidate: Candidate) -> bool:
        try:
            bench.run(self.launches(candidate))
        except DeviceError as error:
            if not candidate.guard.needs_library:
                raise
            self.skip(candidate, str(error))
        return candidate in self.candidates

    def _expected_after_first(self, target: Target, bench: Bench, noise: reference.Contents) -> reference.Expected:
        """The first region's own loops give what the next one reads, since all of it would take NumPy long."""
        producer, *others = self.regions
        buffer, contents = producer.result.buffer, reference.Contents(self.hints)
        for each in (buffer, *producer.reads):
            bench.write(each, noise[each])
        launches = [launch for nest in producer.nests for launch in target.nest(nest, self.hints)]
        for weight in weights_of(launches).keys() - producer.reads:
            bench.write(weight, reference.weight_content(weight))
        bench.run(launches)
        contents.arrays = {each: noise[each] for region in others for each in region.reads} | {
            buffer: bench.read(buffer)
        }
        return reference.expect(others, contents)

    def run(self, target: Target) -> None:
        """Check each candidate, then time those that are right."""
        bench = target.bench(self.hints)
        assert bench is not None
        contents, regions = reference.Contents(self.hints), self.regions
        with contextlib.closing(bench):
            if None in (regions[0].anchor, regions[-1].anchor) and len(regions) > 1:
                expected = self._expected_after_first(target, bench, contents)
            else:
                expected = reference.expect(regions, contents)
            between = [region.result.buffer for region in regions[:-1] if region.anchor]
            filled = {buffer for region in regions for buffer in region.reads}.difference(between)
            for buffer in filled:
                bench.write(buffer, contents[buffer])
            for candidate in list(self.candidates):
                launches = self.launches(candidate)
                for weight in weights_of(launches).keys() - filled:
                    bench.write(weight, reference.weight_content(weight))
                    filled.add(weight)
                if expected.buffer in filled:
                    # One part of a concatenation is computed from another.
                    bench.write(expected.buffer, contents[expected.buffer])
                else:
                    bench.poison(expected.buffer, size_hint(expected.buffer.count, self.hints))
                if not self._runs(bench, candidate):
                    continue
                if (fault := expected.mismatch(bench.read(expected.buffer), candidate.tolerance)) is not None:
                    _log.warning(
                        "%s: the tactic %s is not used, as %s. Please report this.", self.name, candidate.name, fault
                    )
                    self.skip(candidate, "it failed the check of its results")
            if not self.candidates:
                return
            times = bench.time([self.launches(candidate) for candidate in self.candidates])
        ranked = sorted(zip(times, self.candidates, strict=True), key=lambda pair: pair[0])
        for seconds, candidate in ranked:
            estimate = candidate.cost * 1e6
            _log.debug("%s: tried %s: %.1f µs (estimated %.1f)", self.name, candidate.name, seconds * 1e6, estimate)
        self.candidates, self.seconds = [candidate for _, candidate in ranked], ranked[0][0]
