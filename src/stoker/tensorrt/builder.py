"""`Builder`: from a network and a config to an engine. The compiler does the work."""

import operator
from typing import Any

from stoker import api
from stoker.errors import OptionError
from stoker.runtime import Engine, StokerError
from stoker.runtime import tensorrt as standalone
from stoker.runtime.tensorrt import BuilderFlag, ICudaEngine, IHostMemory, IInt8Calibrator, ILogger, IPluginRegistry
from stoker.runtime.tensorrt.callbacks import call_back
from stoker.runtime.tensorrt.reporting import Reporter, fails_with, idle_setting

from . import dla
from .building import build_plan, check_network
from .config import IBuilderConfig
from .network import INetworkDefinition
from .profile import IOptimizationProfile
from .relaying import relayed_to
from .tensor import checked


class Runtime(standalone.Runtime):
    """With the compiler at hand, a plan made for another machine or release gets its code regenerated."""

    num_DLA_cores: Any = property(lambda _: dla.cores())

    def _load(self, plan: bytes) -> Engine:
        with relayed_to(self._logger):
            return api.load(plan)


class Builder(Reporter):
    # Scripts set a precision's flag only if these hold, and a laptop should build what their board would.
    platform_has_fast_fp16 = platform_has_fast_int8 = platform_has_tf32 = True
    num_DLA_cores = property(lambda _: dla.cores())
    max_DLA_batch_size = property(lambda _: 4096 if dla.cores() else 0)
    gpu_allocator = idle_setting("gpu_allocator", None)
    max_threads = idle_setting("max_threads", 1)
    min_find_iterations = idle_setting("min_find_iterations", 1)
    average_find_iterations = idle_setting("average_find_iterations", 1)
    debug_sync = idle_setting("debug_sync", False)

    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self.logger = logger
        self.reset()

    def reset(self) -> None:
        """Forgets the settings that release 7 kept here. They apply to every build call, beside the config's."""
        self._max_batch_size: int | None = None
        self.max_workspace_size = 0
        self.fp16_mode = self.int8_mode = self.strict_type_constraints = self.refittable = False
        self.int8_calibrator: IInt8Calibrator | None = None

    @property
    def max_batch_size(self) -> int:
        return self._max_batch_size or 1

    @max_batch_size.setter
    def max_batch_size(self, size: int) -> None:
        if operator.index(size) < 1:
            self._fail("setMaxBatchSize", OptionError(f"max_batch_size must be at least 1, not {size}."))
        else:
            self._max_batch_size = int(size)

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self._logger, flags, self)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def get_plugin_registry(self) -> IPluginRegistry:
        return standalone.get_plugin_registry()

    def _with_own_settings(self, config: IBuilderConfig) -> IBuilderConfig:
        merged: IBuilderConfig = checked("config", config, IBuilderConfig)._copy()
        for flag, is_set in (
            (BuilderFlag.FP16, self.fp16_mode),
            (BuilderFlag.INT8, self.int8_mode),
            (BuilderFlag.STRICT_TYPES, self.strict_type_constraints),
            (BuilderFlag.REFIT, self.refittable),
        ):
            merged.flags |= bool(is_set) << flag
        if merged.int8_calibrator is None:
            merged.int8_calibrator = self.int8_calibrator
        if self.max_workspace_size and merged._workspace is None:
            merged.max_workspace_size = self.max_workspace_size
        return merged

    @fails_with(None)
    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        network, config = checked("network", network, INetworkDefinition), self._with_own_settings(config)
        with relayed_to(self._logger):
            return IHostMemory(build_plan(network, config, self._logger))

    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        plan = self.build_serialized_network(network, config)
        return None if plan is None else Runtime(self._logger).deserialize_cuda_engine(plan)

    build_engine_with_config = build_engine

    def build_cuda_engine(self, network: INetworkDefinition) -> ICudaEngine | None:
        self.max_batch_size = (
            self.max_batch_size
        )  # Only release 7 has this call, so a batch is implicit unless flagged.
        return self.build_engine(network, self.create_builder_config())

    @fails_with(False)
    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: Any
    ) -> bool:
        plan = self.build_serialized_network(network, config)
        remaining = memoryview(plan or b"")
        while remaining:
            written = call_back(writer, "write", remaining.tobytes())
            if not isinstance(written, int) or written <= 0:
                raise OptionError(f"the stream writer stopped with {len(remaining)} bytes of the plan left to write.")
            remaining = remaining[written:]
        return plan is not None

    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        try:
            check_network(network, self._with_own_settings(config), self._logger)
        except StokerError as error:
            self._fail("isNetworkSupported", error)
            return False
        return True
