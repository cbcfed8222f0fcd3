"""Refitting: an earlier engine's code, with new weights and no compiler.

The new model is imported, simplified and scheduled as in any build, so weights that are folded or scaled follow. Code
fits it if all that the code was made from is the same: the portable graph but for its constants' values, the regions,
in which any value that became a literal or decided a precision shows, and the tactics' premises.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.caches import digest, engine_cache, source_digest
from stoker.compiler.build_cache import is_watched, options_digest, versions
from stoker.compiler.options import BuildOptions
from stoker.compiler.processors import Processor
from stoker.compiler.profiles import Profile
from stoker.ir.graph import Graph
from stoker.loops.regions import Region
from stoker.loops.steps import Program, walk_steps
from stoker.plan.writer import Contents, MachineCode, TargetBuild
from stoker.runtime import Engine
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.errors import EngineFileError
from stoker.tune.choosing import Point

_SETTLED_BY_THE_GRAPH = ("calibration", "calibration_cache", "dynamic_ranges", "header", "metric", "peaks", "refit")
_ONLY_DESCRIBING = ("auto", "encodings", "labels", "metadata", "tensorrt")
"""Entries of the header that no code depends on."""
_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Scheduled:
    """A model as far as it gets for one processor before any kernel is written. `graph` is what was scheduled."""

    processor: Processor
    graph: Graph
    program: Program
    points: Sequence[Point]


def fit_of(
    contents: Contents, profiles: Sequence[Profile], schedules: Sequence[Scheduled], options: BuildOptions
) -> str:
    """Equal for builds whose code serves for each other's weights."""

    def facts(each: Scheduled) -> Iterator[str]:
        target = each.processor.target
        yield repr((each.processor.name, target.architecture, each.processor.host.architecture))
        for region in (step for step in walk_steps(each.program.steps) if isinstance(step, Region)):
            yield repr((region.name, region.key, region.precision, target.premises(region)))
        # One number can become a literal in a recipe too.
        arrays = [x.array for x in each.graph.captured() if x.array is not None]
        yield repr([x.flat[:1].tobytes() if x.size == 1 or not any(x.strides) else None for x in arrays])

    header = {key: entry for key, entry in options.header.items() if key not in _ONLY_DESCRIBING}
    chosen = repr((options.precision, options.workspace, options.calls_library, options.has_branches, profiles, header))
    return digest(
        source_digest(), chosen, contents.graph, contents.places, *(fact for each in schedules for fact in facts(each))
    )


def is_refittable(graphs: Sequence[Graph], builds: Sequence[TargetBuild]) -> bool:
    """Whether all that the code brings along is constants of its tactics, which no weight went into."""
    own = {id(x.array): x.array for graph in graphs for x in graph.captured() if x.array is not None}
    preparations = [each for build in builds for each in build.program.preparations]
    sources = (each.weight.recipe.captured() for each in preparations if each.weight.recipe)
    if any(constants and not any(id(x.array) in own for x in constants) for constants in sources):
        return False
    # A file holds equal small constants once, so one of the code's could change with one of the model's.
    read = (buffer.array for each in preparations for buffer in each.constants)
    others = {array.tobytes() for array in read if array is not None and id(array) not in own}
    lengths = set(map(len, others))
    return not any(array.nbytes in lengths and array.tobytes() in others for array in own.values())


def code_key(fit: str, schedules: Sequence[Scheduled], options: BuildOptions) -> str | None:
    """Code from the cache must also have been tuned as this build would tune it."""
    if engine_cache(options.cache).folder is None or not (chosen := options_digest(options, _SETTLED_BY_THE_GRAPH)):
        return None
    tuned: list[Any] = [[each.processor.target.identity, each.processor.host.identity] for each in schedules]
    return digest("code", fit, chosen, json.dumps([tuned, versions()]))


def earlier_code(fit: str, key: str | None, options: BuildOptions) -> MachineCode | None:
    if options.refit is not None:
        given = options.refit.file if isinstance(options.refit, Engine) else options.refit
        file = given if isinstance(given, EngineFile) else EngineFile(given)
        if (code := MachineCode.of(file)) and code.fit == fit:
            return code
        name = f"'{os.fspath(given)}'" if isinstance(given, str | os.PathLike) else "the engine"
        _log.warning(
            "The code of %s cannot be refitted, so it is built again. It was made by another version, for other "
            "options or another graph, or relies on values that have changed, such as a bias that was zero.",
            name,
        )
    if key and not is_watched() and (data := engine_cache(options.cache).get(key)):
        with contextlib.suppress(EngineFileError):
            return MachineCode.of(EngineFile(data, verify=False))
    return None


def keep_code(file: EngineFile, key: str | None, options: BuildOptions) -> None:
    if key and (code := MachineCode.of(file)):
        engine_cache(options.cache).put(key, code.to_bytes())
