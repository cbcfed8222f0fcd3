"""An engine, and loading one."""

import contextlib
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, FrozenSet, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np

from .captures import release_unused
from .context import Context, Pause
from .cuda import Gpu
from .engine_file import EngineFile, Path, Source
from .errors import InputError, StokerError
from .host import byte_count, memory_limit
from .program import Program, Settings
from .pytorch import TorchCaller
from .selection import NoCodeError, choose_target, parse_device
from .sequence import Sequence, run_once
from .session import Observer, Session, with_own_ranks
from .shared_memory import pinned_array
from .signature import unknown_name
from .tables import CACHE_FLAG, RANK_SUFFIX, Profile, Shape, TensorInfo, seen_tensors

if TYPE_CHECKING:
    from .dla import DlaCounters

Regenerate = Callable[[EngineFile, str], EngineFile]
"""Given a file and the reason why its code does not fit, makes one whose code does."""

_MOST_THREADS = 256
_WARM_UP_RUNS = 16
_RUNS_UNTIL_A_GRAPH = 3
_WARM_UP_SECONDS = 0.005  # Once so long has passed, a further run would teach the caches nothing.
_WARM_UP_TIMEOUT = 0.2


class LayerTime(NamedTuple):
    """`seconds` covers all `calls` of a layer in one run: more than one in a Loop, none in a branch not taken."""

    name: str
    seconds: float
    calls: int


class Engine:
    """A compiled model. One that was built for another machine can be saved and inspected here, but not run."""

    def __init__(self, file: EngineFile, settings: Settings) -> None:
        parse_device(settings.device)
        threads = settings.threads
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MOST_THREADS):
            raise StokerError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}.")
        core = settings.dla_core
        if core is not None and not (isinstance(core, int) and core >= -1):
            raise StokerError(f"dla_core must be the number of a core, or -1 for none, not {core!r}.")
        self.file = file
        seen, count = seen_tensors(file.directory), len(file.directory.inputs)
        self.inputs: Tuple[TensorInfo, ...] = tuple(tensor for number, tensor in seen.items() if number < count)
        self.outputs: Tuple[TensorInfo, ...] = tuple(
            tensor for number, tensor in seen.items() if number >= count and not tensor.name.endswith(RANK_SUFFIX)
        )
        self._ranks_vary = any(tensor.name.endswith(RANK_SUFFIX) for tensor in file.directory.outputs)
        links = [link for link in file.directory.links if link.input in seen]
        self.state: Dict[str, str] = {seen[link.output].name: seen[link.input].name for link in links}
        if links and file.header["state"]["is_merged"]:
            self.inputs += (TensorInfo(CACHE_FLAG, np.dtype(bool), (1,)),)
        self.profiles: Tuple[Profile, ...] = file.directory.profiles
        self._settings = settings
        self._program: Optional[Program] = None
        self._idle: List[Session] = []
        self._caller: Optional[TorchCaller] = None
        self._result_structure: Any = None  # Of a module's results, where the header cannot hold it.
        self._idle_sequences: List[Sequence] = []

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(tensor.name for tensor in side) for side in (self.inputs, self.outputs))
        return f"<stoker.Engine on {self.device}: ({inputs}) -> ({outputs})>"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs on PyTorch's tensors and current stream, with the arguments and results of its module."""
        if self._caller is None:
            self.create_context()
            self._caller = TorchCaller(self._loaded(), self.header.get("call"), self._result_structure)
        return self._caller(arguments, keywords)

    def __reduce__(self) -> Tuple[Any, ...]:
        return load, (
            self.serialize(),
            Settings(self._settings.device, self._settings.threads, dla_core=self._settings.dla_core),
        )

    def _loaded(self, exact: bool = False) -> Program:
        if self._program is None:
            choice = choose_target(self.file, self._settings.device, self._settings.driver, exact)
            self._program = Program(self.file, choice, self._settings)
        return self._program

    @property
    def _target_number(self) -> int:
        return 0 if self._program is None else self._program.number

    @property
    def device(self) -> str:
        """'cpu' or 'cuda'."""
        return self.file.directory.targets[self._target_number].device

    @property
    def gpu(self) -> Optional[Gpu]:
        return self._loaded().gpu

    @property
    def threads(self) -> int:
        return self._loaded().threads

    @property
    def header(self) -> Dict[str, Any]:
        return self.file.header

    @property
    def metadata(self) -> Dict[str, str]:
        """The model's `metadata_props`."""
        return dict(self.file.directory.metadata)

    @property
    def labels(self) -> Tuple[str, ...]:
        """The name of each class. Empty if neither the metadata nor the build gave any."""
        return self.file.directory.labels

    @property
    def target(self) -> Dict[str, Any]:
        """The header's description of the target in use."""
        target: Dict[str, Any] = self.header["targets"][self._target_number]
        return target

    @property
    def layers(self) -> List[Dict[str, Any]]:
        layers: List[Dict[str, Any]] = self.target["layers"]
        return layers

    @property
    def kept_names(self) -> FrozenSet[str]:
        """The inputs and outputs that a sequence sees to by itself."""
        return frozenset([*self.state, *self.state.values(), CACHE_FLAG] if self.state else ())

    @property
    def in_place(self) -> Dict[str, str]:
        """By output, the input whose memory it may be given."""
        return dict(self.target.get("in_place", {}))

    @property
    def dla_counters(self) -> List["DlaCounters"]:
        """For each subgraph that is meant for a DLA: its runs there, those on the GPU instead, and the last error."""
        dla = self._loaded().dla
        return dla.counters if dla else []

    def empty(self, name: str, shape: Optional[Shape] = None) -> np.ndarray:
        """An unfilled array for an input or output. A GPU that shares the host's memory uses it where it lies."""
        tensor = next((each for each in self.inputs + self.outputs if each.name == name), None)
        if tensor is None:
            raise unknown_name(name, "tensor", self.inputs + self.outputs)
        sizes: Any = tensor.shape if shape is None else tuple(shape)
        if not all(isinstance(size, (int, np.integer)) and size >= 0 for size in sizes):
            raise InputError(f"an array for '{name}' needs a shape of whole numbers, and {list(sizes)} is none.")
        gpu = self._loaded().gpu
        return np.empty(sizes, tensor.dtype) if gpu is None else pinned_array(gpu, tensor.dtype, sizes)

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Optional[Mapping[str, Any]] = None,
        timeout: Optional[float] = None,
        observer: Optional[Observer] = None,
    ) -> Dict[str, Any]:
        """Returns new arrays by output name, in the model's order. Safe from any thread.

        `outputs` holds buffers to fill instead, `timeout` is in seconds, and `observer` is called after each layer.
        """
        if self.state:
            return self._run_with_state(inputs, outputs or {}, timeout, observer)
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self._loaded())
        try:
            if outputs is None and timeout is None and observer is None:
                results = session.run_plainly(inputs)
                if results is not None:
                    return with_own_ranks(results) if self._ranks_vary else results
            results = session.run(inputs, outputs or {}, timeout, observer)
            return with_own_ranks(results) if self._ranks_vary else results
        finally:
            self._idle.append(session)

    def _run_with_state(
        self,
        inputs: Mapping[str, Any],
        given: Mapping[str, Any],
        timeout: Optional[float],
        observer: Optional[Observer],
    ) -> Dict[str, Any]:
        try:
            sequence = self._idle_sequences.pop()
        except IndexError:
            sequence = self.create_sequence()
        try:
            results = run_once(sequence, self.state, inputs, given, timeout, observer)
        finally:
            self._idle_sequences.append(sequence)
        return {tensor.name: results[tensor.name] for tensor in self.outputs}

    def create_sequence(self, capacity: Optional[int] = None, initial: Optional[Mapping[str, Any]] = None) -> Sequence:
        """For runs that follow each other, with the engine's `state` kept on the device between them.

        `capacity` is the most positions that the state may grow to, and `initial` is as for `Sequence.reset`.
        """
        if not self.state:
            raise StokerError(
                "the engine has no state, so it has no sequences. Build it with state={OUTPUT: INPUT} "
                '(--state OUTPUT=INPUT), or for a decoder with state="auto".'
            )
        return Sequence(self._loaded(), self.header["state"], capacity, initial)

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> List[LayerTime]:
        """The median time of each of `layers`."""
        self.run(inputs)
        samples = []
        for _ in range(max(runs, 1)):
            pauses: List[Pause] = []
            self.run(inputs, observer=pauses.append)
            seconds, calls = [0.0] * len(self.layers), [0] * len(self.layers)
            for pause in pauses:
                seconds[pause.layer] += pause.seconds
                calls[pause.layer] += 1
            samples.append(seconds)
        return [
            LayerTime(layer["name"], float(np.median([sample[number] for sample in samples])), calls[number])
            for number, layer in enumerate(self.layers)
        ]

    def create_context(self, profile: Optional[int] = None) -> Context:
        """For running on addresses and streams of one's own."""
        if any(link.length >= 0 or link.undo >= 0 for link in self.file.directory.links):
            raise StokerError(
                "the engine keeps its KV cache itself, so it runs through create_sequence() and has no contexts. "
                "For a cache in memory of your own, build it without state."
            )
        return Context(self._loaded(), profile)

    def seed(self, number: Optional[int] = None) -> None:
        """Starts every random operator's sequence again. `number` seeds those that have no seed of their own.

        Without it, and after loading, they have a seed from the operating system.
        """
        if number is not None and not (isinstance(number, (int, np.integer)) and 0 <= number < 1 << 64):
            raise InputError(f"the seed must be a whole number from 0 to 2**64 - 1, not {number!r}.")
        self._loaded().seed(None if number is None else int(number))

    def release_memory(self) -> None:
        """Frees the working memory that `run` keeps between calls."""
        del self._idle[:], self._idle_sequences[:]
        release_unused()

    def serialize(self) -> bytes:
        return b"".join(map(bytes, self.file.chunks()))

    def save(self, path: Path) -> None:
        """Writes the engine file atomically: on failure, whatever was at `path` stays as it was."""
        self.file.save(path)

    def _usual_shapes(self) -> Dict[str, Shape]:
        """The first profile's optimum, with 1 for any axis that is still free."""
        shapes = {name: best for name, (_, best, _) in (self.profiles[0] if self.profiles else {}).items()}
        sizes: Dict[object, int] = {}
        for name, _, axes in self.inputs:
            sizes.update((axes[axis], size) for axis, size in enumerate(shapes.get(name, ())))
        return {
            name: shapes.get(name) or tuple(sizes.get(axis, 1) if isinstance(axis, str) else axis for axis in axes)
            for name, _, axes in self.inputs
        }

    def _warm_up(self) -> None:
        """Runs on zeros, so that the first real run finds its memory mapped, its threads started and its graph made."""
        if self.state:
            return  # Each sequence has memory and a graph of its own.
        program, shapes = self._loaded(), self._usual_shapes()
        self._idle.append(Session(program))
        if program.details["calls"]:
            return  # A user's function is not called behind their back.
        with contextlib.suppress(StokerError, MemoryError):
            needed = self._idle[-1].working_bytes(shapes)
            needed += sum(byte_count(tensor.dtype, shapes[tensor.name]) for tensor in self.inputs)
            if needed > memory_limit() // 8:
                return
            inputs = {tensor.name: np.zeros(shapes[tensor.name], tensor.dtype) for tensor in self.inputs}
            start = time.perf_counter()
            for count in range(_WARM_UP_RUNS):
                self.run(inputs, timeout=_WARM_UP_TIMEOUT if program.details["loops"] and not count else None)
                has_graph = program.gpu is None or count + 1 >= _RUNS_UNTIL_A_GRAPH
                if has_graph and time.perf_counter() - start > _WARM_UP_SECONDS:
                    break
        self.seed()


def load(
    source: "Source | EngineFile",
    settings: Optional[Settings] = None,
    regenerate: Optional[Regenerate] = None,
    warm_up: bool = True,
    *,
    device: str = "auto",
    threads: Optional[int] = None,
    dla_core: Optional[int] = None,
) -> Engine:
    """Loads an engine from a path or bytes, ready to run. The last three arguments are short for `settings`."""
    settings = settings or Settings(device, threads, dla_core=dla_core)
    file = source if isinstance(source, EngineFile) else EngineFile(source)
    engine = Engine(file, settings)
    try:
        engine._loaded(exact=regenerate is not None)
    except NoCodeError as error:
        if regenerate is None:
            raise
        return load(regenerate(file, " ".join(error.reasons)), settings, None, warm_up)
    if warm_up:
        engine._warm_up()
    return engine
