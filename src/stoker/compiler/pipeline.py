"""The stages of a build, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir

from stoker import runtime
from stoker.caches import folder_of
from stoker.compiler import refitting, sizing, state, traits
from stoker.compiler.ends import settle_ends, with_ends
from stoker.compiler.options import BuildOptions
from stoker.compiler.precision import compile_in_precision, reference_builder
from stoker.compiler.processors import Processor, notices_for, processors_for
from stoker.compiler.profiles import Profile, overall_ranges, read_profiles
from stoker.compiler.quantization import calibrate_ranges
from stoker.compiler.refitting import Scheduled
from stoker.ir.graph import Model
from stoker.ir.low_precision import with_native_float8
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.kernels import THREADS
from stoker.loops.steps import Layer, Preparation, walk_steps
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.horizontal import fuse_horizontally
from stoker.optimize.memory import in_file
from stoker.optimize.precision import choose_widths
from stoker.optimize.precision_weights import round_weights
from stoker.optimize.rules import simplify
from stoker.optimize.schedule import expand_composites, recipe_nests, schedule
from stoker.plan.writer import Contents, TargetBuild, write_engine, write_refitted
from stoker.quantize.samples import Samples
from stoker.quantize.statistics import PERCENTILE
from stoker.quantize.weights import measure_moments, quantize_weights
from stoker.runtime.engine_file import EngineFile
from stoker.targets.cpu.target import CpuTarget
from stoker.tune.cache import TimingCache, cache_file
from stoker.tune.choosing import Tuning
from stoker.tune.progress import COMPILING
from stoker.tune.survey import buffers_used
from stoker.tune.tasks import weights_of
from stoker.tune.tuner import tune

if TYPE_CHECKING:
    from stoker.dla import Plan

_log = logging.getLogger("stoker")


def compile_source(source: Any, options: BuildOptions) -> EngineFile:
    """Build an engine from anything that `read_model` takes."""
    model, options = settle_ends(read_model(source), options)
    if options.dla is not None:
        from stoker.compiler import dla  # Most builds need not wait for it to be imported.

        model, options = dla.placed(model, options, reference_builder(options, _compile_graph))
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
    model, profiles, options = with_ends(model, profiles, options)
    if options.weights is not None:
        samples = options.calibration
        moments = (
            {} if samples is None else measure_moments(model, samples, pairs.values(), _builder(profiles, options))
        )
        model = dataclasses.replace(model, graph=quantize_weights(model.graph, options.weights, moments))
    if options.logits == "last":
        model = state.with_last_logits(model, pairs)
    model = dataclasses.replace(
        model,
        graph=simplify(
            model.graph,
            has_float8=all(each.target.has_float8 for each in processors),
            has_winograd=all(each.target.device == "cpu" for each in processors),
        ),
    )
    if pairs:
        model, profiles, header = state.with_state(model, source, pairs, profiles, options)
        options = dataclasses.replace(options, header={**options.header, **header})
    graph = round_weights(model.graph, options.precision, processors[0].target.device, options.peaks)
    return compile_model(dataclasses.replace(model, graph=graph), profiles, processors, options)


def _builder(profiles: Sequence[Profile], options: BuildOptions) -> Callable[[Model], runtime.Engine]:
    """Builds untuned float32 engines of portable graphs, for this machine's CPU."""
    plain = BuildOptions("cpu", threads=options.threads, optimization_level=0, timing_cache=False, cache=options.cache)
    if "profiles" in options.header:  # An engine that takes frames is tuned for one size, and not limited to it.
        plain = dataclasses.replace(plain, header={"profiles": options.header["profiles"]})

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
    stage = options.stopwatch.stage
    with stage("Fusing and scheduling"):
        schedules = [_schedule_for(processor, model, profiles, options) for processor in processors]
        graphs = [each.graph for each in schedules]
        contents = Contents.of(model, graphs)
        fit = refitting.fit_of(contents, profiles, schedules, options)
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
        **traits.describe(model, schedules[0].program.hints),
        **options.header,
    }
    key = refitting.code_key(fit, schedules, options)
    if options.dump_kernels is None and (code := refitting.earlier_code(fit, key, options)):
        with stage("Writing the engine"):
            return write_refitted(contents, schedules[0].program, code, header)
    with stage("Writing kernels"), _timing_cache(options) as cache:
        builds = [_build_for(each, options, cache) for each in schedules]
    if options.dump_kernels is not None:
        parts = [build.name or build.target.architecture for build in builds] if len(builds) > 1 else [""]
        folders = (Path(options.dump_kernels, part) for part in parts)
        builds = [dataclasses.replace(build, dump_folder=at) for build, at in zip(builds, folders, strict=True)]
    with stage("Writing the engine"):
        is_refittable = refitting.is_refittable([model.graph, *graphs], builds)
        file = write_engine(contents, builds, header, fit if is_refittable else None)
        refitting.keep_code(file, key, options)
    return file


@contextlib.contextmanager
def _timing_cache(options: BuildOptions) -> Iterator[TimingCache]:
    given = options.timing_cache
    if given is True:
        folder = folder_of(options.cache)
        given = folder / "timings.json" if folder else False
    if isinstance(given, TimingCache | bool):
        yield given if isinstance(given, TimingCache) else TimingCache()
    else:
        with cache_file(Path(given)) as cache:
            yield cache


def _schedule_for(processor: Processor, model: Model, profiles: Sequence[Profile], options: BuildOptions) -> Scheduled:
    target, threads = processor.target, {THREADS: processor.host.threads}
    optimum, others = sizing.tuned_sizes(model, profiles, options.header.get("state"), target.device)
    hints = optimum | threads
    points = [dataclasses.replace(point, hints={**point.hints, **threads}) for point in others]
    # On a CPU, 16 bits would only imitate the GPU, and a fallback is there to be used.
    precision = "fp32" if processor.is_fallback and options.precision in ("fp16", "bf16") else options.precision
    graph = expand_composites(with_native_float8(model.graph) if target.has_float8 else model.graph)
    graph, widths = choose_widths(graph, precision, target.device, options.peaks)
    program = schedule(dataclasses.replace(model, graph=graph), hints, widths, rematerializes=target.rematerializes)
    if target.room_beside:
        program = dataclasses.replace(program, steps=fuse_horizontally(program.steps, hints, target.room_beside))
    return Scheduled(processor, graph, program, points)


def _build_for(scheduled: Scheduled, options: BuildOptions, cache: TimingCache) -> TargetBuild:
    processor, threads = scheduled.processor, {THREADS: scheduled.processor.host.threads}
    tuning = Tuning(
        cache,
        options.progress,
        options.optimization_level,
        options.workspace,
        scheduled.points,
        options.calls_library,
        options.selector,
        options.stopwatch,
    )
    program = tune(scheduled.program, processor.target, tuning)
    layers = (step for step in walk_steps(program.steps) if isinstance(step, Layer))
    weights = weights_of([launch for layer in layers for choice in layer.choices for launch in choice.launches])
    read_directly = (buffer for step in walk_steps(program.steps) for buffer in buffers_used(step) if buffer.recipe)
    preparations = tuple(
        _preparation(weight, processor.host, threads) for weight in weights | dict.fromkeys(read_directly)
    )
    program = dataclasses.replace(program, preparations=preparations)
    compiling = functools.partial(options.stopwatch.stage, COMPILING)
    return TargetBuild(program, processor.target, processor.host, processor.name, options.has_branches, None, compiling)


def _preparation(weight: Buffer, host: CpuTarget, hints: Mapping[Any, int]) -> Preparation:
    assert weight.recipe is not None
    (content,) = weight.recipe.outputs
    if content.array is not None and (stored := in_file(content)).dtype == weight.dtype:
        return Preparation(weight, (stored,), ())
    launches = tuple(launch for nest in recipe_nests(weight) for launch in host.nest_at_load(nest, hints))
    buffers = (argument for launch in launches for argument in launch.arguments if isinstance(argument, Buffer))
    constants = {buffer: None for buffer in buffers if buffer.storage is Storage.CONSTANT}
    return Preparation(weight, tuple(constants), launches)
