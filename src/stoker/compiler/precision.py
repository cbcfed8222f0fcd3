"""From a source graph to an engine in the precision asked for. Some precisions need trial engines on the way."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx_ir

from stoker import runtime
from stoker.compiler import quantization
from stoker.compiler.auto import Mix, choose_mix
from stoker.compiler.options import BuildOptions
from stoker.compiler.pins import describe_pins, with_pins
from stoker.compiler.processors import Processor, processors_for
from stoker.quantize.calibration import Builder
from stoker.quantize.insertion import insert_quantization
from stoker.runtime import Engine, Settings
from stoker.runtime.engine_file import EngineFile

Compile: TypeAlias = Callable[[onnx_ir.Model, BuildOptions, Sequence[Processor]], EngineFile]
"""Builds a source graph as it stands."""

_BF16_FEATURES = frozenset({"avx512bf16", "bf16"})
_VNNI_FEATURES = frozenset({"avx512vnni", "avxvnni"})
_log = logging.getLogger("stoker")


def reference_builder(options: BuildOptions, compile_graph: Compile, *, is_whole: bool = False) -> Builder:
    """Builds untuned float32 engines for this machine's CPU, whatever the model's pins.

    They take the build's frames. Unless they are whole they give the model's own outputs, and no boxes.
    """
    ends = options.ends if is_whole or options.ends is None else options.ends.for_calibration()
    plain = BuildOptions(
        "cpu",
        shapes=options.shapes,
        threads=options.threads,
        optimization_level=0,
        timing_cache=False,
        cache=options.cache,
        ends=ends,
    )

    def build(model: onnx_ir.Model) -> Engine:
        if describe_pins(model):
            model = model.clone()
            for node in onnx_ir.traversal.RecursiveGraphIterator(model.graph):
                node.metadata_props.clear()
        file = compile_graph(model, plain, processors_for(plain))
        return runtime.load(file, Settings("cpu", options.threads, repeats_draws=True), warm_up=False)

    return build


def compile_in_precision(
    model: onnx_ir.Model, options: BuildOptions, processors: Sequence[Processor], compile_graph: Compile
) -> EngineFile:
    model = with_pins(model, options)
    pins, device = describe_pins(model), processors[0].target.device
    options = dataclasses.replace(options, device=device)
    model = quantization.ready_for_bytes(model, options)
    reference = reference_builder(options, compile_graph)

    features = processors[0].host.machine.features
    has_only_avx2 = device == "cpu" and "avx2" in features and _VNNI_FEATURES.isdisjoint(features)

    def compile_mix(mix: Mix, options: BuildOptions) -> EngineFile:
        graph, header = model, {"pins": pins} if pins else {}
        if mix.findings.groups:
            graph, header["encodings"] = insert_quantization(model, mix.findings.groups, in_pairs=has_only_avx2)
        if options.save_quantized is not None:
            quantization.save_model(graph, Path(options.save_quantized))
        options = dataclasses.replace(
            options, precision=mix.precision, peaks=mix.findings.peaks, header={**header, **options.header}
        )
        return compile_graph(graph, options, processors)

    if options.precision == "auto":

        def build_mix(mix: Mix, options: BuildOptions) -> Engine:
            file = compile_mix(mix, dataclasses.replace(options, save_quantized=None, dump_kernels=None))
            return runtime.load(file, Settings(options.numbered_device, options.threads, repeats_draws=True))

        floats = _floating_precisions(processors[0])
        whole = reference_builder(options, compile_graph, is_whole=True)
        mix, record = choose_mix(
            model, options, floats=floats, build_reference=whole, build_calibration=reference, build_mix=build_mix
        )
        return compile_mix(mix, dataclasses.replace(options, header={"auto": record, **options.header}))
    with options.stopwatch.stage("Calibrating"):
        findings = quantization.examine(model, options, reference)
    if findings.is_made_up:
        options = dataclasses.replace(options, header={"timing_only": True, **options.header})
    return compile_mix(Mix(_available(options.precision, processors[0]), findings), options)


def _floating_precisions(processor: Processor) -> tuple[str, ...]:
    """Those that are worth trying on a processor, the fastest first. TF32 has no more digits than FP16."""
    if processor.target.device == "cuda":
        return "fp16", "fp32"
    return ("fp32",) if _BF16_FEATURES.isdisjoint(processor.host.machine.features) else ("bf16", "fp32")


def _available(precision: str, processor: Processor) -> str:
    if precision == "fp8" and not processor.target.has_float8:
        _log.warning("This processor cannot multiply FP8. The engine rounds to FP8 to show its results, and is slower.")
    if processor.target.device == "cuda" or precision in ("int8", "fp8", *_floating_precisions(processor)):
        return precision
    if precision == "fp16":
        _log.warning("On a CPU, fp16 rounds wherever a GPU would, to show its results. It is no faster than fp32.")
        return precision
    _log.warning("This CPU has no %s instructions, so the engine is built in fp32.", precision.upper())
    return "fp32"
