"""`IAlgorithmSelector`'s view of the tuner: each layer's tactics, by numbers that are the same in every build."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stoker.errors import OptionError
from stoker.ir.sizes import Symbol, strides_of
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate
from stoker.runtime import tensorrt as standalone
from stoker.runtime.tensorrt import DataType, Dims
from stoker.runtime.tensorrt.callbacks import call_back
from stoker.runtime.tensorrt.dtypes import nearest_type
from stoker.tune.selection import Run

_FAILED = object()


@dataclass(frozen=True)
class _IOInfo(standalone.IAlgorithmIOInfo):
    """A layer's tactics all read and write the same memory, so these do not tell them apart."""

    dtype: DataType
    shape: tuple[int, ...]
    vectorized_dim = -1
    components_per_element = 1

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(size_hint(stride, {}) for stride in strides_of(self.shape))


@dataclass(frozen=True)
class _Context(standalone.IAlgorithmContext):
    name: str
    num_inputs: int
    num_outputs: int
    _tensors: Sequence[_IOInfo]

    def get_shape(self, index: int) -> list[Dims]:
        """The least, usual and greatest shape, which are all the one that is being tuned for."""
        return [Dims(self._tensors[index].shape) for _ in range(3)]


@dataclass(frozen=True)
class IAlgorithmVariant:
    implementation: int
    tactic: int


@dataclass(frozen=True)
class _Algorithm(standalone.IAlgorithm):
    algorithm_variant: IAlgorithmVariant
    timing_msec: float  # The tuner's estimate.
    workspace_size: int
    _tensors: Sequence[_IOInfo]

    def get_algorithm_io_info(self, index: int) -> _IOInfo:
        return self._tensors[index]


class Selecting:
    """The tuner's `Selector`, which asks a script's."""

    def __init__(self, selector: standalone.IAlgorithmSelector, rejects_empty: bool) -> None:
        self._selector, self._rejects_empty = selector, rejects_empty
        self._offers: dict[tuple[Run, int], tuple[_Context, dict[str, _Algorithm]]] = {}
        self._names: Counter[str] = Counter()

    def select(
        self, run: Run, point: int, hints: Mapping[Symbol, int], candidates: Sequence[Candidate]
    ) -> Sequence[Candidate]:
        context = self._context(run, point, hints)
        fitting = [each for each in candidates if size_hint(each.guard.condition, hints)]
        choices = {each.name: _algorithm(each, hints, context) for each in fitting}
        self._offers[run, point] = context, choices
        chosen = call_back(self._selector, "select_algorithms", context, list(choices.values()), failed=_FAILED)
        if chosen is _FAILED or not all(index in range(len(fitting)) for index in chosen or ()):
            raise OptionError(
                f"the algorithm selector's select_algorithms() failed for layer '{context.name}'. "
                f"It must return a list of indices below {len(fitting)}."
            )
        if not chosen and self._rejects_empty:
            raise OptionError(f"no algorithm was selected for '{context.name}', and REJECT_EMPTY_ALGORITHMS is set.")
        return [each for index, each in enumerate(fitting) if not chosen or index in chosen]

    def report(self, winner: Callable[[Run, int], str]) -> None:
        offers, self._offers, self._names = self._offers, {}, Counter()
        taken = [(context, choices.get(winner(*key))) for key, (context, choices) in offers.items()]
        contexts, choices = ([pair[side] for pair in taken if pair[1]] for side in (0, 1))
        if call_back(self._selector, "report_algorithms", contexts, choices, failed=_FAILED) is _FAILED:
            raise OptionError("the algorithm selector's report_algorithms() failed.")

    def _context(self, run: Run, point: int, hints: Mapping[Symbol, int]) -> _Context:
        name = " + ".join(region.name for region in run) + (f" [sizes {point}]" if point else "")
        self._names[name] += 1
        result = run[-1].result
        typed = [(each.dtype, each.shape) for each in run[0].operands] + [(result.buffer.dtype, result.shape)]
        tensors = [_IOInfo(nearest_type(dtype), tuple(size_hint(n, hints) for n in shape)) for dtype, shape in typed]
        count = self._names[name]
        return _Context(name if count == 1 else f"{name} ({count})", len(tensors) - 1, 1, tensors)


def _algorithm(candidate: Candidate, hints: Mapping[Symbol, int], context: _Context) -> _Algorithm:
    # The inspector shows the same number as TacticValue.
    tactic = int.from_bytes(hashlib.sha256(candidate.name.encode()).digest()[:8], "big", signed=True)
    workspace = size_hint(candidate.workspace, hints)
    return _Algorithm(IAlgorithmVariant(0, tactic), candidate.cost * 1000, workspace, context._tensors)
