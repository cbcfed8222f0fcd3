"""The settings that Stoker does not act on. One that would change results fails the build, and any other warns."""

from collections.abc import Iterator

from stoker.errors import OptionError
from stoker.runtime import cuda
from stoker.runtime.tensorrt import (
    BuilderFlag,
    EngineCapability,
    ILogger,
    MemoryPoolType,
    PreviewFeature,
    RuntimePlatform,
    TacticSource,
    TensorLocation,
)
from stoker.runtime.tensorrt.logger import warn_once
from stoker.runtime.tensorrt.plugins import COMPILED_PLUGINS
from stoker.runtime.tensorrt.reporting import warn_idle

from .config import IBuilderConfig
from .network import INetworkDefinition
from .tensor import ITensor

IDLE_FLAGS = (
    BuilderFlag.DEBUG,
    BuilderFlag.SPARSE_WEIGHTS,
    BuilderFlag.DIRECT_IO,
    BuilderFlag.EXCLUDE_LEAN_RUNTIME,
    BuilderFlag.DISABLE_COMPILATION_CACHE,
    BuilderFlag.WEIGHT_STREAMING,
    BuilderFlag.MONITOR_MEMORY,
    BuilderFlag.EDITABLE_TIMING_CACHE,
    BuilderFlag.ENABLE_TACTIC_HEURISTIC,
    BuilderFlag.STRICT_NANS,
    BuilderFlag.DISTRIBUTIVE_INDEPENDENCE,
)
IDLE_SETTINGS = (
    "avg_timing_iterations",
    "min_timing_iterations",
    "hardware_compatibility_level",
    "l2_limit_for_tiling",
    "max_num_tactics",
    "profile_stream",
    "quantization_flags",
    "tiling_optimization_level",
)
_IDLE_POOLS = (MemoryPoolType.TACTIC_DRAM, MemoryPoolType.TACTIC_SHARED_MEMORY)


def check_settings(network: INetworkDefinition, config: IBuilderConfig, logger: ILogger) -> None:
    refusals = [*_refusals(config), *_boundary_refusals(network)]
    if refusals:
        raise OptionError("\n".join(refusals))
    for setting in _idle(network, config):
        warn_idle(logger, setting)
    if config.get_flag(BuilderFlag.STRIP_PLAN):
        warn_once(logger, "BuilderFlag.STRIP_PLAN makes the plan refittable, but in Stoker it keeps its weights.")


def _refusals(config: IBuilderConfig) -> Iterator[str]:
    if config.engine_capability is not EngineCapability.STANDARD:
        yield f"engine_capability {config.engine_capability.name} needs TensorRT's own runtime. Use STANDARD."
    if config.get_flag(BuilderFlag.SAFETY_SCOPE):
        yield "BuilderFlag.SAFETY_SCOPE cannot be honoured: Stoker is not certified for safety. Clear the flag."
    if config.runtime_platform is not RuntimePlatform.SAME_AS_BUILD:
        yield f"runtime_platform {config.runtime_platform.name} cannot be honoured: Stoker's engines run on Linux."
    if config.plugins_to_serialize:
        yield f"plugins_to_serialize names '{config.plugins_to_serialize[0]}', and {COMPILED_PLUGINS}."


def _boundary_refusals(network: INetworkDefinition) -> Iterator[str]:
    records = network._network
    for tensor in (*records.inputs, *records.outputs):
        if tensor.location is TensorLocation.HOST and cuda.find_gpu() and not ITensor(records, tensor).is_shape_tensor:
            yield f"the location of '{tensor.name}' cannot be HOST: only shape inputs are read there. Use DEVICE."


def _idle(network: INetworkDefinition, config: IBuilderConfig) -> Iterator[str]:
    usual = IBuilderConfig(config._logger)
    yield from (str(flag) for flag in IDLE_FLAGS if config.get_flag(flag))
    yield from (name for name in IDLE_SETTINGS if getattr(config, name) != getattr(usual, name))
    yield from (str(pool) for pool in _IDLE_POOLS if pool in config._pool_limits)
    yield from (
        str(feature)
        for feature in PreviewFeature
        if config.get_preview_feature(feature) > usual.get_preview_feature(feature)
    )
    changed = config.get_tactic_sources() ^ usual.get_tactic_sources()
    if others := [each.name for each in TacticSource if changed & 1 << each and each is not TacticSource.CUBLAS_LT]:
        yield f"set_tactic_sources, for {' and '.join(others)},"
    if config.max_aux_streams > 0:
        yield "max_aux_streams above 0"
    if network._debug_tensors:
        yield "mark_debug"
