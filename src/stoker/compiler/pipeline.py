"""The stages of a build, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir

from stoker import runtime
from stoker.compiler import sizing, state, traits
from stoker.compiler.options import BuildOptions
from stoker.compiler.precision import compile_in_precision, reference_builder
from stoker.compiler.processors import Processor, notices_for, processors_for
from stoker.compiler.profiles import Profile, overall_ranges, read_profiles
from stoker.compiler.quantization import calibrate_ranges
from stoker.files.labels import labels_in
from stoker.folders import cache_folder
from stoker.ir.graph import Model
from stoker.ir.narrow import with_native_float8
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import THREADS
from stoker.loops.steps import Layer, Preparation, walk_steps
from stoker.onnx.importer import import_model
from stoker.onnx.reading import metadata_of, read_model
from stoker.optimize.memory import in_file
from stoker.optimize.precision import choose_widths
from stoker.optimize.precision_weights import round_weights
from stoker.optimize.rules import simplify
from stoker.optimize.schedule import expand_composites, recipe_nests, schedule
from stoker.plan.writer import TargetBuild, write_engine
from stoker.quantize.samples import Samples
from stoker.quantize.statistics import PERCENTILE
from stoker.quantize.weights import measure_moments, quantize_weights
from stoker.runtime.engine_file import EngineFile
from stoker.targets.cpu.target import CpuTarget
from stoker.tune.cache import TimingCache, cache_file
from stoker.tune.choosing import Tuning
from stoker.tune.survey import buffers_used
from stoker.tune.tasks import weights_of
from stoker.tune.tuner import tune

if TYPE_CHECKING:
    from stoker.dla import Plan

_log = logging.getLogger("stoker")


def compile_source(source: Any, options: BuildOptions) -> EngineFile:
    """Build an engine from anything that `read_model` takes."""
    model = read_model(source)
    metadata = metadata_of(model)
    header = {"metadata": metadata, "labels": labels_in(metadata), **options.header}
    options = dataclasses.replace(options, header=header)
    if options.dla is not None:
        from stoker.compiler import dla  # Most builds need not wait for it to be imported.

        model, options = dla.emulated(model, options, reference_builder(options, _compile_graph))
    return compile_in_precision(model, options, processors_for(options), _compile_graph)


def calibrate_for_dla(plan: Plan, options: BuildOptions) -> Plan:
    from stoker.compiler import dla

    return dla.with_scales(plan, options, reference_builder(BuildOptions(), _compile_graph))


def calibrate(
    source: Any, samples: Samples, method: str = "entropy", percentile: float = PERCENTILE
) -> dict[str, float]:
    """The magnitude at which to clip each float activation of a model, as a calibration cache holds it."""
    build = reference_builder(BuildOptions(), _compile_graph)
    return calibrate_ranges(read_model(source), samples, method, build, percentile)


def _compile_graph(source: onnx_ir.Model, options: BuildOptions, processors: Sequence[Processor]) -> EngineFile:
    pairs = state.read_pairs(options.state, source)
    profiles = state.from_empty(read_profiles(options.shapes, source), pairs)
    model = import_model(source, overall_ranges(profiles), pairs.values())
    if options.weights is not None:
        samples = options.calibration
        moments = (
            {} if samples is None else measure_moments(model, samples, pairs.values(), _builder(profiles, options))
        )
        model = dataclasses.replace(model, graph=quantize_weights(model.graph, options.weights, moments))
    if options.logits == "last":
        model = state.with_last_logits(model, pairs)
    model = dataclasses.replace(
        model, graph=simplify(model.graph, has_float8=all(each.target.has_float8 for each in processors))
    )
    if pairs:
        model, profiles, header = state.with_state(model, source, pairs, profiles, options)
        options = dataclasses.replace(options, header={**options.header, **header})
    graph = round_weights(model.graph, options.precision, processors[0].target.device, options.peaks)
    return compile_model(dataclasses.replace(model, graph=graph), profiles, processors, options)


def _builder(profiles: Sequence[Profile], options: BuildOptions) -> Callable[[Model], runtime.Engine]:
    """Builds untuned float32 engines of portable graphs, for this machine's CPU."""
    plain = BuildOptions("cpu", threads=options.threads, optimization_level=0, timing_cache=False)

    def build(tapped: Model) -> runtime.Engine:
        file = compile_model(
            dataclasses.replace(tapped, graph=simplify(tapped.graph)), profiles, processors_for(plain), plain
        )
        return runtime.load(file, runtime.Settings("cpu", options.threads), warm_up=False)

    return build


def compile_model(
    model: Model, profiles: Sequence[Profile], processors: Sequence[Processor], options: BuildOptions
) -> EngineFile:
    """Build an engine from a portable graph, which the file then holds too."""
    with _timing_cache(options) as cache:
        builds = [_build_for(processor, model, profiles, options, cache) for processor in processors]
    if options.dump_kernels is not None:
        parts = [build.name or build.target.architecture for build in builds] if len(builds) > 1 else [""]
        folders = (Path(options.dump_kernels, part) for part in parts)
        builds = [dataclasses.replace(build, dump_folder=at) for build, at in zip(builds, folders, strict=True)]
    notices = notices_for(processors)
    for notice in notices:
        _log.warning("%s", notice)
    header = {
        "notices": notices,
        "precision": options.precision,
        **({"weight_type": options.weights} if options.weights else {}),
        "options": {
            "workspace": options.workspace,
            "optimization_level": options.optimization_level,
            "peaks": options.peaks,
            "calls_library": options.calls_library,
            "has_branches": options.has_branches,
        },
        "profiles": [{name: list(map(list, shapes)) for name, shapes in profile.items()} for profile in profiles],
        **traits.describe(model, builds[0].program.hints),
        **options.header,
    }
    return write_engine(model, builds, header)


@contextlib.contextmanager
def _timing_cache(options: BuildOptions) -> Iterator[TimingCache]:
    given = options.timing_cache
    if isinstance(given, TimingCache) or given is False:
        yield given or TimingCache()
    else:
        with cache_file(cache_folder() / "timings.json" if given is True else Path(given)) as cache:
            yield cache


def _build_for(
    processor: Processor, model: Model, profiles: Sequence[Profile], options: BuildOptions, cache: TimingCache
) -> TargetBuild:
    target, threads = processor.target, {THREADS: processor.host.threads}
    usual, others = sizing.tuned_sizes(model, profiles, options.header.get("state"), target.device)
    hints = usual | threads
    points = [dataclasses.replace(point, hints={**point.hints, **threads}) for point in others]
    # On a CPU, 16 bits would only imitate the GPU, and a fallback is there to be used.
    precision = "fp32" if processor.is_fallback and options.precision in ("fp16", "bf16") else options.precision
    graph = expand_composites(with_native_float8(model.graph) if target.has_float8 else model.graph)
    graph, widths = choose_widths(graph, precision, target.device, options.peaks)
    program = schedule(dataclasses.replace(model, graph=graph), hints, widths)
    tuning = Tuning(
        cache,
        options.progress,
        options.optimization_level,
        options.workspace,
        points,
        options.calls_library,
        options.selector,
    )
    program = tune(program, target, tuning)
    layers = (step for step in walk_steps(program.steps) if isinstance(step, Layer))
    weights = weights_of([launch for layer in layers for choice in layer.choices for launch in choice.launches])
    read_directly = (buffer for step in walk_steps(program.steps) for buffer in buffers_used(step) if buffer.recipe)
    preparations = tuple(
        _preparation(weight, processor.host, threads) for weight in weights | dict.fromkeys(read_directly)
    )
    program = dataclasses.replace(program, preparations=preparations)
    return TargetBuild(program, target, processor.host, processor.name, options.has_branches)


def _preparation(weight: Buffer, host: CpuTarget, hints: Mapping[Any, int]) -> Preparation:
    assert weight.recipe is not None
    (content,) = weight.recipe.outputs
    if content.array is not None and (stored := in_file(content)).dtype == weight.dtype:
        return Preparation(weight, (stored,), ())
    launches = tuple(launch for nest in recipe_nests(weight) for launch in host.nest_at_load(nest, hints))
    buffers = (argument for launch in launches for argument in launch.arguments if isinstance(argument, Buffer))
    constants = {buffer: None for buffer in buffers if buffer.storage is Storage.CONSTANT}
    return Preparation(weight, tuple(constants), launches)
