"""Putting a network and its config into the compiler's terms."""

import contextlib
import copy
import dataclasses
import logging
import os
import time
from functools import partial
from typing import Any

import onnx_ir as ir

from stoker.compiler.options import BuildOptions, DlaRequest
from stoker.compiler.pipeline import compile_source
from stoker.errors import OptionError
from stoker.onnx.trial import trial_import
from stoker.runtime.tensorrt import BuilderFlag, DeviceType, ILogger, ProfilingVerbosity, TensorFormat
from stoker.runtime.tensorrt.description import HEADER_KEY
from stoker.tune.cache import TimingCache

from . import dla
from .algorithms import Selecting
from .config import IBuilderConfig
from .details import node_details
from .export import to_model
from .network import INetworkDefinition
from .precision import int8_ranges, peak_of, precision_options
from .records import LayerRecord
from .refittable import REFIT_FLAGS, with_source
from .relaying import Monitored
from .scaling import is_int8
from .settings import check_settings
from .shapes import profile_shapes, profile_values, read_on_host, shape_inputs
from .tensor import ITensor

_HIGHEST_LEVEL = 5
_log = logging.getLogger("stoker")


def check_network(network: INetworkDefinition, config: IBuilderConfig, logger: ILogger) -> None:
    """Raises what a build would, short of compiling."""
    check_settings(network, config, logger)
    trial_import(to_model(_as_built(network, config)._network, peak_of=lambda _: 1.0))


def build_plan(network: INetworkDefinition, config: IBuilderConfig, logger: ILogger) -> bytes:
    start = time.perf_counter()
    check_settings(network, config, logger)
    network = _as_built(network, config)
    records, ranges = network._network, int8_ranges(network, config)
    pins = _device_pins(config) if _dla_request(config) else None
    model = to_model(records, pins, partial(peak_of, ranges, config))
    boundary = (*records.inputs, *records.outputs)
    on_host = shape_inputs(network, config)
    notes = {
        "name": network.name,
        "verbosity": int(config.profiling_verbosity),
        "nodes": node_details(model) if config.profiling_verbosity is ProfilingVerbosity.DETAILED else {},
        "tactic_sources": config.get_tactic_sources(),
        "hardware_compatibility_level": int(config.hardware_compatibility_level),
        "debug_tensors": sorted(tensor.name for tensor in network._debug_tensors),
        "shape_inputs": {tensor.name: int(tensor.dtype) for tensor in on_host},
        "profile_values": profile_values(config, on_host),
        "formats": {each.name: int(each.format) for each in boundary if each.format is not TensorFormat.LINEAR},
        "channels": {x.name: ITensor(records, x).shape[-x.layout.from_end] for x in boundary if x.is_vectorised},
        "has_implicit_batch": network.has_implicit_batch_dimension,
        "max_batch_size": records.max_batch_size if network._may_be_implicit else None,
        "broadcast": [each.name for each in records.inputs if each.is_broadcast],
    }
    choices = {
        "shapes": profile_shapes(network, config),
        "dla": _dla_request(config),
        "target": os.environ.get("STOKER_TARGET") or None,
        "workspace": config._workspace,
        "optimization_level": max(min(config.builder_optimization_level, _HIGHEST_LEVEL), 0),
        # A library picks its own kernels, which a selector could not replay.
        "calls_library": config._calls_library and config.algorithm_selector is None,
        "has_branches": config.max_aux_streams != 0,
        **precision_options(network, config, model, ranges),
    }
    read_on_host(model, [tensor.name for tensor in on_host], config)
    plan = _compile(model, config, choices, notes)
    _log.info("Engine generation completed in %.3g seconds.", time.perf_counter() - start)
    return plan


def _as_built(network: INetworkDefinition, config: IBuilderConfig) -> INetworkDefinition:
    """A copy of the network that also knows what the builder and the config decide about it."""
    built = copy.copy(network)
    records = built._network = copy.copy(network._network)
    records.has_ranges = config.get_flag(BuilderFlag.INT8)
    if records.has_ranges and any(is_int8(tensor) for layer in records.layers for tensor in layer.outputs):
        records.facts = {}
    if network.has_implicit_batch_dimension:
        records.max_batch_size = getattr(network.builder, "max_batch_size", 1)
    return built


def _device_pins(config: IBuilderConfig) -> dict[LayerRecord, dict[str, str]]:
    return {layer._layer: {"stoker.device": device.name} for layer, device in config._devices.items()}


def _dla_request(config: IBuilderConfig) -> DlaRequest | None:
    if DeviceType.DLA not in (config.default_device_type, *config._devices.values()):
        return None
    if not (config.get_flag(BuilderFlag.FP16) or config.get_flag(BuilderFlag.INT8)):
        raise OptionError("the DLA cannot compute in FP32. Set BuilderFlag.FP16 or BuilderFlag.INT8.")
    if config.DLA_core >= dla.CORES:
        raise OptionError(
            f"Cannot create DLA engine, {config.DLA_core} not available: {dla.board()} has cores 0 and 1."
        )
    fallback = config.get_flag(BuilderFlag.GPU_FALLBACK)
    return DlaRequest(dla.board(), default_device=config.default_device_type.name, fallback=fallback, rewrite=False)


def _compile(model: ir.Model, config: IBuilderConfig, choices: dict[str, Any], notes: dict[str, Any]) -> bytes:
    attached, is_refittable = config.get_timing_cache(), any(map(config.get_flag, REFIT_FLAGS))
    is_cached = not config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE)
    cache = attached._cache if attached and is_cached else TimingCache()
    known = len(cache.entries)
    # A refit must find this build's timings, and no others, in the plan.
    options = BuildOptions(
        **choices, timing_cache=cache if attached or is_refittable else is_cached, header={HEADER_KEY: notes}
    )
    with contextlib.ExitStack() as stack:
        if config.progress_monitor is not None:
            progress = Monitored(config.progress_monitor)
            stack.enter_context(progress.whole_build())
            options = dataclasses.replace(options, progress=progress)
        if config.algorithm_selector is not None:
            selector = Selecting(config.algorithm_selector, config.get_flag(BuilderFlag.REJECT_EMPTY_ALGORITHMS))
            options = dataclasses.replace(options, selector=selector)
        file = compile_source(model, options)
    if config.get_flag(BuilderFlag.ERROR_ON_TIMING_CACHE_MISS) and attached and len(cache.entries) > known:
        missed = len(cache.entries) - known
        raise OptionError(f"{missed} layers were not in the timing cache, and ERROR_ON_TIMING_CACHE_MISS is set.")
    return with_source(file, model, choices, cache) if is_refittable else b"".join(map(bytes, file.chunks()))
