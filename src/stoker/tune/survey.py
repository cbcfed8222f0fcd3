"""What the tuner needs to know of a program as a whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.hints import size_hint
from stoker.loops.regions import Region
from stoker.loops.steps import Append, Branch, Call, Check, Grow, Move, Read, Repeat, Step, walk_steps

_LONGEST_RUN = 3


def runnable_regions(steps: Sequence[Step], hints: Mapping[Symbol, int]) -> set[Region]:
    """The regions that may run at these sizes. Past a check that the sizes fail, a kernel could leave its buffers."""
    found: set[Region] = set()

    def visit(block: Sequence[Step], invalid: frozenset[Symbol]) -> None:
        def unless(condition: Size) -> frozenset[Symbol]:
            return invalid if size_hint(condition, hints) else invalid | sizes.symbols_of([condition])

        for step in block:
            if isinstance(step, Check):
                invalid = unless(step.condition)
            elif isinstance(step, Branch):
                visit(step.then, unless(step.condition))
                visit(step.otherwise, unless(1 - step.condition))
            elif isinstance(step, Repeat):
                visit(step.body, unless(sizes.less(step.iteration.size, step.limit)))
            elif isinstance(step, Region):
                counts = [buffer.count for buffer in (step.result.buffer, *step.reads)]
                offsets = [x.placement.offset for x in step.operands if not x.is_constant]
                used = sizes.symbols_of([*counts, *offsets, *step.shape])
                if invalid.isdisjoint(used) and all(size_hint(count, hints) > 0 for count in counts):
                    found.add(step)

    visit(steps, frozenset())
    return found


def buffers_used(step: Step) -> set[Buffer]:
    if isinstance(step, Region):
        return {*step.writes, *step.reads}
    if isinstance(step, Move | Grow | Append):
        return {step.source, step.target}
    if isinstance(step, Call):
        return {*step.inputs, *step.outputs}
    return {step.buffer} if isinstance(step, Read) else set()


def private_runs(steps: Sequence[Step]) -> Iterator[tuple[Region, ...]]:
    """Runs of consecutive regions in which nothing but the next one reads what each writes."""
    everything = list(walk_steps(steps))
    readers = Counter(
        b for step in everything for b in (step.reads if isinstance(step, Region) else buffers_used(step))
    )

    def is_private(writer: Region, reader: Region) -> bool:
        buffer = writer.result.buffer
        is_single = len(writer.writes) == len(reader.writes) == 1
        return is_single and buffer.storage is Storage.TEMPORARY and readers[buffer] == 1 and buffer in reader.reads

    blocks = [steps]
    for step in everything:
        if isinstance(step, Branch | Repeat):
            blocks += [step.then, step.otherwise] if isinstance(step, Branch) else [step.body]
    for block in blocks:
        run: list[Region] = []
        for step in block:
            if not isinstance(step, Region):
                run = []
                continue
            run = [*run[1 - _LONGEST_RUN :], step] if run and is_private(run[-1], step) else [step]
            yield from (tuple(run[start:]) for start in range(len(run) - 1))
