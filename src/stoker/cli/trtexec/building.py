"""From the build flags to a plan, through TensorRT's API."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import stoker.tensorrt as trt
from stoker.cli.trtexec import files, log
from stoker.cli.trtexec.arguments import BOUNDS, Options
from stoker.cli.trtexec.values import Shape, check_names, lookup
from stoker.errors import ModelError, OptionError
from stoker.runtime import TensorInfo
from stoker.runtime.engine_file import save_atomically
from stoker.samples import paired_by_name, with_whole_masks
from stoker.tensorrt.shapes import inputs_of

_FLAGS = {
    "fp16": [trt.BuilderFlag.FP16],
    "bf16": [trt.BuilderFlag.BF16],
    "int8": [trt.BuilderFlag.INT8],
    "fp8": [trt.BuilderFlag.FP8],
    "int4": [trt.BuilderFlag.INT4],
    "best": [trt.BuilderFlag.FP16, trt.BuilderFlag.INT8],
    "refit": [trt.BuilderFlag.REFIT],
    "stripWeights": [trt.BuilderFlag.STRIP_PLAN],
    "noBuilderCache": [trt.BuilderFlag.DISABLE_TIMING_CACHE],
    "errorOnTimingCacheMiss": [trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS],
    "allowGPUFallback": [trt.BuilderFlag.GPU_FALLBACK],
}
_CONSTRAINTS = {
    "obey": trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS,
    "prefer": trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS,
}
_FLOATS = (trt.float32, trt.float16, trt.bfloat16)
_MADE_UP_RANGE = 4.0


class _CachedCalibration(trt.IInt8EntropyCalibrator2):
    def __init__(self, cache: bytes) -> None:
        self._cache = cache

    def read_calibration_cache(self) -> bytes:
        return self._cache


def build(options: Options, logger: trt.ILogger) -> bytes:
    builder = trt.Builder(logger)
    network = builder.create_network(bool(options["stronglyTyped"]) << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    start = time.perf_counter()
    if not trt.OnnxParser(network, logger).parse_from_file(options["onnx"]):
        raise ModelError("Failed to parse onnx file")
    log.info(f"Finished parsing network model. Parse time: {time.perf_counter() - start:g}")
    config = _config(builder, options)
    outputs = [output for output in map(network.get_output, range(network.num_outputs)) if output]
    for profile in _profiles(builder, inputs_of(network), outputs, options):
        config.add_optimization_profile(profile)
    _set_formats(inputs_of(network), options, "inputIOFormats")
    _set_formats(outputs, options, "outputIOFormats")
    _pin(network, config, options)
    start = time.perf_counter()
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ModelError("Engine could not be created from network")
    log.info(f"Engine built in {time.perf_counter() - start:g} sec.")
    log.info(f"Created engine with size: {len(plan) / (1 << 20):g} MiB")
    if options["saveEngine"]:
        save_atomically(options["saveEngine"], [plan])
    if (cache := config.get_timing_cache()) is not None:
        save_atomically(options["timingCacheFile"], [cache.serialize()])
    return plan


def _config(builder: trt.Builder, options: Options) -> trt.IBuilderConfig:
    config = builder.create_builder_config()
    for flag in (flag for name, flags in _FLAGS.items() if options[name] for flag in flags):
        config.set_flag(flag)
    if options["noTF32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options["sparsity"] == "enable":
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if options["precisionConstraints"] in _CONSTRAINTS:
        config.set_flag(_CONSTRAINTS[options["precisionConstraints"]])
    if options["workspace"] is not None:
        config.max_workspace_size = options["workspace"]
    for pool, size in (options["memPoolSize"] or {}).items():
        config.set_memory_pool_limit(pool, size)
    config.builder_optimization_level = options["builderOptimizationLevel"]
    config.max_aux_streams = options["maxAuxStreams"]
    sources = config.get_tactic_sources() | 1 << trt.TacticSource.CUBLAS_LT
    for source, is_on in options["tacticSources"] or ():
        sources = sources & ~(1 << source) | int(is_on) << source
        config.set_tactic_sources(sources)
    config.profiling_verbosity = options["profilingVerbosity"] or config.profiling_verbosity
    config.runtime_platform = options["runtimePlatform"] or config.runtime_platform
    if not options["calib"]:
        config._made_up_range = _MADE_UP_RANGE
    elif config.get_flag(trt.BuilderFlag.INT8):
        config.int8_calibrator = _CachedCalibration(files.read(options["calib"], "the calibration cache"))
    else:
        log.warning("--calib has no effect without --int8.")
    if path := options["timingCacheFile"]:
        stored = files.read(path, "the timing cache") if os.path.exists(path) else b""
        config.set_timing_cache(config.create_timing_cache(stored), False)
    if options["useDLACore"] >= 0:
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, options["useDLACore"]
        if not config.get_flag(trt.BuilderFlag.INT8):
            config.set_flag(trt.BuilderFlag.FP16)
    if options["buildDLAStandalone"]:
        config.engine_capability = trt.EngineCapability.DLA_STANDALONE
    return config


def _profiles(
    builder: trt.Builder, inputs: Sequence[trt.ITensor], outputs: Sequence[trt.ITensor], options: Options
) -> Iterator[trt.IOptimizationProfile]:
    for_run = options["shapes"] or {}
    for given in [options.profiles[number] for number in sorted(options.profiles)] or [{}]:
        for shapes in (for_run, *given.values()):
            check_names(shapes, (tensor.name for tensor in inputs), "input tensor")
        profile = builder.create_optimization_profile()
        for tensor, bounds in zip(inputs, _all_bounds(inputs, outputs, given, for_run), strict=True):
            try:
                (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(tensor.name, *bounds)
            except ValueError as error:
                raise OptionError(str(error)) from None
        yield profile


def _all_bounds(
    inputs: Sequence[trt.ITensor],
    outputs: Sequence[trt.ITensor],
    given: Mapping[str, Mapping[str, Shape]],
    for_run: Mapping[str, Shape],
) -> list[list[Shape]]:
    """trtexec gives 1 to an axis that has no shape. A decoder's cache and mask get what they need instead."""
    named = {x.name for x in inputs if any(lookup(shapes, x.name) is not None for shapes in (for_run, *given.values()))}
    bounds = {tensor.name: _bounds(tensor, given, for_run) for tensor in inputs}
    infos = [
        TensorInfo(x.name, np.dtype(bool), (*(f"{x.name}{at}" if n < 0 else n for at, n in enumerate(x.shape)),))
        for x in inputs
    ]
    pairs = paired_by_name(list(bounds), [x.name for x in outputs])
    heads = {pairs[x.name]: x.shape[-1] for x in outputs if x.name in pairs and len(x.shape) == 4 and x.shape[-1] > 0}
    fitted = {name: [(*x[:-1], heads[name]) for x in bounds[name]] for name in heads.keys() - named}
    corners = [
        with_whole_masks(infos, {name: x[at] for name, x in (bounds | fitted).items()}, named) for at in range(3)
    ]
    for name in (name for name, each in bounds.items() if each[1] != corners[1][name]):
        log.warning(f"To suit the decoder, {name} is {'x'.join(map(str, corners[1][name]))} instead.")
    return [[corner[tensor.name] for corner in corners] for tensor in inputs]


def _bounds(tensor: trt.ITensor, given: Mapping[str, Mapping[str, Shape]], for_run: Mapping[str, Shape]) -> list[Shape]:
    least, optimum, most = found = [lookup(given.get(flag, {}), tensor.name) for flag in BOUNDS]
    filler = next((each for each in (optimum, most, least, lookup(for_run, tensor.name)) if each is not None), None)
    if filler is None:
        declared = [-1] * trt.volume(tensor.shape) if tensor.is_shape_tensor else tensor.shape
        filler = tuple(1 if size < 0 else size for size in declared)
        if -1 in declared:
            log.warning(
                f"Dynamic dimensions required for input: {tensor.name}, but no shapes were provided. "
                f"Automatically overriding shape to: {'x'.join(map(str, filler))}"
            )
    elif found != [None] * 3:
        for flag in (flag for flag, each in zip(BOUNDS, found, strict=True) if each is None):
            log.warning(f"--{flag} is not given for {tensor.name}, so it is {'x'.join(map(str, filler))}.")
    return [filler if each is None else each for each in found]


def _set_formats(tensors: Sequence[Any], options: Options, flag: str) -> None:
    formats = options[flag] or []
    if len(formats) not in (0, 1, len(tensors)):
        raise OptionError(f"--{flag} needs one entry for all tensors, or {len(tensors)}, and has {len(formats)}.")
    for tensor, (dtype, mask) in zip(tensors, formats * len(tensors), strict=False):
        tensor.allowed_formats = mask
        if dtype is not None and dtype != tensor.dtype:
            tensor.dtype = dtype


def _pin(network: trt.INetworkDefinition, config: trt.IBuilderConfig, options: Options) -> None:
    precisions, types, devices = (
        options[f"layer{kind}"] or {} for kind in ("Precisions", "OutputTypes", "DeviceTypes")
    )
    layers = [network[index] for index in range(network.num_layers)]
    check_names([*precisions, *types, *devices], (layer.name for layer in layers), "layer")
    if (precisions or types) and options["stronglyTyped"]:
        raise OptionError("--layerPrecisions and --layerOutputTypes cannot be given with --stronglyTyped.")
    if (precisions or types) and options["precisionConstraints"] == "none":
        log.warning("Without --precisionConstraints, trtexec ignores layers' precisions and types. Here they hold.")
    for layer in layers:
        if device := lookup(devices, layer.name):
            config.set_device_type(layer, device)
        if (precision := lookup(precisions, layer.name)) and (layer.name in precisions or _computes_floats(layer)):
            layer.precision = precision
        if (listed := lookup(types, layer.name)) and (layer.name in types or _computes_floats(layer)):
            if len(listed) not in (1, layer.num_outputs):
                raise OptionError(f"Layer '{layer.name}' has {layer.num_outputs} outputs, not {len(listed)}.")
            for index in range(layer.num_outputs):
                layer.set_output_type(index, listed[index % len(listed)])


def _computes_floats(layer: trt.ILayer) -> bool:
    return all(layer.get_output_type(index) in _FLOATS for index in range(layer.num_outputs))
