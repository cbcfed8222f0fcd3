"""Tuning with no compiler: timing the runners-up that an engine keeps, and writing the winners into its file."""

import json
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from .context import Pause
from .engine import Engine, load
from .engine_file import EngineFile, frame_sections, save_atomically
from .errors import StokerError
from .host import address_of
from .program import Settings
from .selftest import Stored, deviation, latency, mismatches, read_stored, sample
from .tables import Pick, decode_code, encode_code, encode_directory

_WORTHWHILE = 0.97  # A rival must be clearly faster, or noise would pick it.
_PROFILED_RUNS = 9
_CHUNK_BYTES = 1 << 20

Picks = Dict[int, int]
"""By layer, which runner-up runs, counted from 1."""


class Trace(NamedTuple):
    """A sample of what each layer wrote, in the order in which they first ran, and the outputs."""

    layers: Dict[int, List[np.ndarray]]
    outputs: Dict[str, np.ndarray]


class _Trials:
    def __init__(self, engine: Engine, stored: Stored) -> None:
        self._engine, self._stored = engine, stored
        self._program = engine._loaded()
        self.offered: Sequence[Pick] = self._program.code.picks
        self._reference = self._trace({})

    def use(self, picks: Mapping[int, int]) -> None:
        chosen = tuple(pick._replace(value=picks.get(pick.layer, 0)) for pick in self.offered)
        self._program.code = self._program.code._replace(picks=chosen)
        self._engine.release_memory()

    def _trace(self, picks: Picks) -> Trace:
        layers: Dict[int, List[np.ndarray]] = {}

        def observe(pause: Pause) -> None:
            if pause.layer not in layers:
                layers[pause.layer] = [sample(tensor) for tensor in pause.read().values()]

        self.use(picks)
        return Trace(layers, self._engine.run(self._stored.inputs, observer=observe))

    def _culprit(self, picks: Picks) -> Optional[int]:
        """The last picked layer before the results part from those of the plain engine, if they do."""
        trace, tolerance, latest = self._trace(picks), self._stored.tolerance, None
        for layer, samples in trace.layers.items():
            latest = layer if layer in picks else latest
            expected = self._reference.layers.get(layer, [])
            # Near ties may fall either way, so floats of one shape are all that can be compared.
            comparable = (at for at, known in enumerate(expected) if known.shape == samples[at].shape)
            floats = (at for at in comparable if expected[at].dtype.kind == "f")
            if layer in picks and any(deviation(samples[at], expected[at]) > tolerance for at in floats):
                return layer
        return latest if mismatches(trace.outputs, self._stored) else None

    def agreeing(self, picks: Picks) -> Picks:
        """Those of the picks that give the right results."""
        picks = dict(picks)
        while picks:
            culprit = self._culprit(picks)
            if culprit is None:
                break
            layer = self._engine.layers[culprit]
            print(
                f"Passing over {layer['runners_up'][picks.pop(culprit) - 1]} for {layer['name']}: its results differ."
            )
        return picks

    def seconds(self, picks: Picks) -> List[float]:
        self.use(picks)
        return [layer.seconds for layer in self._engine.profile(self._stored.inputs, _PROFILED_RUNS)]

    def latency(self, picks: Picks) -> float:
        self.use(picks)
        return latency(self._engine, self._stored.inputs)


def _best_picks(trials: _Trials) -> Picks:
    best: Picks = {}
    to_beat = [seconds * _WORTHWHILE for seconds in trials.seconds({})]
    for rank in range(1, max(pick.runners_up for pick in trials.offered) + 1):
        picks = trials.agreeing({pick.layer: rank for pick in trials.offered if rank <= pick.runners_up})
        for layer, seconds in enumerate(trials.seconds(picks)):
            if layer in picks and seconds < to_beat[layer]:
                best[layer], to_beat[layer] = rank, seconds
    return trials.agreeing(best)


def _weights(file: EngineFile) -> Iterator[memoryview]:
    chunk = np.empty(_CHUNK_BYTES, np.uint8)
    for offset in range(0, file.weight_bytes, _CHUNK_BYTES):
        count = min(_CHUNK_BYTES, file.weight_bytes - offset)
        file.read_weights(address_of(chunk), offset, count)
        yield chunk.data[:count]


def _save(path: str, engine: Engine, picks: Picks) -> None:
    file, targets = engine.file, list(engine.file.directory.targets)
    number = engine.header["targets"].index(engine.target)
    code = decode_code(targets[number].code)
    for pick in code.picks:
        layer = engine.layers[pick.layer]
        untuned = layer.setdefault("untuned_tactic", layer["tactic"])
        layer["tactic"] = [untuned, *layer["runners_up"]][picks.get(pick.layer, 0)]
    code = code._replace(picks=tuple(pick._replace(value=picks.get(pick.layer, 0)) for pick in code.picks))
    targets[number] = targets[number]._replace(code=encode_code(code))
    directory = encode_directory(file.directory._replace(targets=tuple(targets)))
    header = json.dumps(engine.header).encode()
    save_atomically(path, frame_sections(header, file.section("graph"), directory, file.weight_bytes, _weights(file)))


def tune(path: str, stored: Stored, settings: Optional[Settings] = None) -> None:
    engine = load(path, (settings or Settings())._replace(repeats_draws=True))
    problems = mismatches(engine.run(stored.inputs), stored)
    if problems:
        raise StokerError(f"the engine fails its self-test, so it is not tuned: {'; '.join(problems)}")
    trials = _Trials(engine, stored)
    if not trials.offered:
        print(f"The code for {engine.device} keeps no runners-up, so there is nothing to tune.")
        return
    print(f"Timing {sum(pick.runners_up for pick in trials.offered)} runners-up of {len(trials.offered)} layers.")
    current, picks = {pick.layer: pick.value for pick in trials.offered if pick.value}, _best_picks(trials)
    before, after = np.min([(trials.latency(current), trials.latency(picks)) for _ in range(2)], axis=0)
    if picks == current or after >= before:
        print(f"The engine is kept as it is, at {before * 1e3:.3f} ms.")
        return
    _save(path, engine, picks)
    print(f"Saved {path} with {len(picks)} runners-up: {before * 1e3:.3f} ms before, {after * 1e3:.3f} ms now.")


def run_tuning(engine_path: str, data_path: str) -> int:
    """Prints its progress, and returns the exit status."""
    try:
        tune(engine_path, read_stored(data_path))
    except StokerError as error:
        print(f"FAIL: {error}")
        return 1
    return 0
