"""`IBuilderConfig`: the settings of a build. Scripts read back what they set, so even idle ones are kept."""

import copy
from typing import Any

from stoker.runtime import StokerError
from stoker.runtime.tensorrt import (
    BuilderFlag,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    IInt8Calibrator,
    ILogger,
    IProgressMonitor,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    RuntimePlatform,
    TacticSource,
    TilingOptimizationLevel,
)
from stoker.runtime.tensorrt.conventions import Flagged, Scoped
from stoker.runtime.tensorrt.enumeration import Arithmetic
from stoker.runtime.tensorrt.logger import report_misuse

from .dla import Eligibility, cores
from .layer import ILayer
from .profile import IOptimizationProfile
from .tensor import checked
from .timing import ITimingCache

_DLA_POOLS = {
    MemoryPoolType.DLA_MANAGED_SRAM: 1 << 20,
    MemoryPoolType.DLA_LOCAL_DRAM: 1 << 30,
    MemoryPoolType.DLA_GLOBAL_DRAM: 1 << 29,
}
_DEFAULT_POOLS = {**_DLA_POOLS, MemoryPoolType.TACTIC_SHARED_MEMORY: 1 << 30}
_SMALLEST_DLA_POOL = 4096
_UNLIMITED = (1 << 63) - 1


class IBuilderConfig(Flagged, Scoped):
    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self.reset()

    def reset(self) -> None:
        self.flags = 1 << BuilderFlag.TF32
        self.int8_calibrator: IInt8Calibrator | None = None
        self.progress_monitor: IProgressMonitor | None = None
        self.algorithm_selector: Any = None
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self.builder_optimization_level = 3
        self.default_device_type = DeviceType.GPU
        self.DLA_core = -1
        self._eligibility = Eligibility()
        self.avg_timing_iterations = 1
        self.min_timing_iterations = 1
        self.engine_capability = EngineCapability.STANDARD
        self.profile_stream = 0
        self.hardware_compatibility_level = HardwareCompatibilityLevel.NONE
        self.max_aux_streams = -1
        self.plugins_to_serialize: list[str] = []
        self.max_num_tactics = -1
        self.runtime_platform = RuntimePlatform.SAME_AS_BUILD
        self.tiling_optimization_level = TilingOptimizationLevel.NONE
        self.l2_limit_for_tiling = -1
        self.quantization_flags = 0
        self._pool_limits: dict[MemoryPoolType, int] = {}
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._devices: dict[ILayer, DeviceType] = {}
        self._tactic_sources = 1 << TacticSource.EDGE_MASK_CONVOLUTIONS | 1 << TacticSource.JIT_CONVOLUTIONS
        self._calls_library = True  # cuBLASLt competes until a script names its sources, and leaves it out.
        self._preview_features = {PreviewFeature.PROFILE_SHARING_0806: True}
        # The flag starts set, but TF32 misses the tolerance that FP32 engines keep, so it is used only on request.
        self._asks_for_tf32 = False
        self._timing_cache: ITimingCache | None = None
        self._made_up_range: float | None = None  # Only stoker-exec makes up INT8 ranges, as trtexec does.

    def set_flag(self, flag: Arithmetic) -> None:
        super().set_flag(flag)
        self._asks_for_tf32 |= flag is BuilderFlag.TF32

    def _copy(self) -> "IBuilderConfig":
        twin = copy.copy(self)
        twin._pool_limits = dict(self._pool_limits)
        return twin

    @property
    def _workspace(self) -> int | None:
        return self._pool_limits.get(MemoryPoolType.WORKSPACE)

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        size = int(pool_size)
        if size < 0 or (pool in _DLA_POOLS and (size < _SMALLEST_DLA_POOL or size.bit_count() != 1)):
            rule = f"a power of two of at least {_SMALLEST_DLA_POOL}" if pool in _DLA_POOLS else "at least 0"
            report_misuse(self._logger, "IBuilderConfig::setMemoryPoolLimit", f"{pool} must be {rule}, not {size}")
            return
        self._pool_limits[checked("pool", pool, MemoryPoolType)] = size

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        if pool is MemoryPoolType.DLA_MANAGED_SRAM and not cores():
            return self._pool_limits.get(pool, 0)
        return self._pool_limits.get(pool, _DEFAULT_POOLS.get(pool, _UNLIMITED))

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, size: int) -> None:
        self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(checked("profile", profile, IOptimizationProfile))
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = checked("profile", profile, IOptimizationProfile)
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def set_device_type(self, layer: ILayer, device_type: DeviceType) -> None:
        self._devices[checked("layer", layer, ILayer)] = checked("device_type", device_type, DeviceType)

    def get_device_type(self, layer: ILayer) -> DeviceType:
        return self._devices.get(layer, self.default_device_type)

    def is_device_type_set(self, layer: ILayer) -> bool:
        return layer in self._devices

    def reset_device_type(self, layer: ILayer) -> None:
        self._devices.pop(layer, None)

    def can_run_on_DLA(self, layer: ILayer) -> bool:
        network = checked("layer", layer, ILayer)._network
        precision = "int8" if self.get_flag(BuilderFlag.INT8) else "fp16"
        try:
            return self._eligibility.holds(network, layer._layer, precision, self._profiles)
        except StokerError as error:
            report_misuse(self._logger, "IBuilderConfig::canRunOnDLA", str(error))
            return False

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        return ITimingCache(self._logger, serialized_timing_cache)

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = checked("cache", cache, ITimingCache)
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = int(tactic_sources)
        self._calls_library = bool(self._tactic_sources & 1 << TacticSource.CUBLAS_LT)
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_preview_feature(self, feature: PreviewFeature, enable: bool) -> None:
        # Profiles are always shared, as from release 10.
        self._preview_features[feature] = bool(enable) or feature is PreviewFeature.PROFILE_SHARING_0806

    def get_preview_feature(self, feature: PreviewFeature) -> bool:
        return self._preview_features.get(feature, False)

    def set_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags |= 1 << flag

    def clear_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags &= ~(1 << flag)

    def get_quantization_flag(self, flag: QuantizationFlag) -> bool:
        return bool(self.quantization_flags & 1 << flag)
