"""The short way for a run that is like the one before it: launching the same graph, without listing its kernels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from stoker.plan.commands import Kind
from stoker.plan.emitting import Emitter
from stoker.plan.routines import Private, is_capturing
from stoker.runtime.abi import Word

_SETTINGS = (Word.PART, Word.STEPPING, Word.UNATTENDED)


class Repetition:
    """For a plan that never waits. Its launches follow from the shapes, the addresses and a few settings."""

    def __init__(self, shapes: Emitter, run: Emitter, addresses: Sequence[int]) -> None:
        self._run, self._key = run, [*_SETTINGS, *addresses]
        self._graph, self._last_key = run.ledger.new_words(), run.ledger.new_words(len(self._key))
        shapes.state[self._graph] = 0

    def attempt(self, *, marks: bool) -> None:
        """Ends the run, if it can."""
        run, state = self._run, self._run.state
        same = (state[word] == state[last] for last, word in enumerate(self._key, self._last_key))
        is_same = functools.reduce(operator.and_, same, state[self._graph] != 0)
        with run.f.when(is_same), run.f.when(~is_capturing(run, state[Word.STREAM])):
            run.driver("cuGraphLaunch", state[self._graph], state[Word.STREAM])
            if marks:
                run.driver("cuEventRecord", state[Word.END_EVENT], state[Word.STREAM])
            run.succeed()
        state[self._graph] = state[Private.PIECES] = state[Private.WHOLE_GRAPH] = 0

    def note(self) -> None:
        """Issues what is queued, and keeps the graph if one held all of the run."""
        run, state = self._run, self._run.state
        run.add(Kind.ISSUE)
        run.flush()
        state[self._graph] = state[Private.WHOLE_GRAPH]
        for last, word in enumerate(self._key, self._last_key):
            state[last] = state[word]
