"""The calls that TensorRT has in C++ and not in Python, in terms of those that it has in both."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import stoker.tensorrt as trt
from stoker.errors import OptionError

from .plugins import Plugin

ADAPTERS: dict[str, Callable[..., Any]] = {}
"""By name. Each takes the object, and then the call's arguments."""

_BOUNDS = 3


def adapter(function: Callable[..., Any]) -> Callable[..., Any]:
    ADAPTERS[function.__name__] = function
    return function


class Profile(trt.IOptimizationProfile):
    """C++ gives one bound at a time, so they need agree only when the profile is used."""

    def __init__(self) -> None:
        super().__init__()
        self._given_shapes: dict[str, dict[int, Sequence[int]]] = {}
        self._given_values: dict[str, dict[int, Sequence[int]]] = {}

    def set_dimensions(self, name: str, bound: int, shape: Sequence[int]) -> bool:
        if any(size < 0 for size in shape):
            raise OptionError(f"the profile's shapes for '{name}' cannot have negative sizes: {shape}.")
        self._given_shapes.setdefault(name, {})[bound] = shape
        return True

    def get_dimensions(self, name: str, bound: int) -> trt.Dims | None:
        shape = self._given_shapes.get(name, {}).get(bound)
        return None if shape is None else trt.Dims(shape)

    def set_shape_values(self, name: str, bound: int, values: Sequence[int]) -> bool:
        self._given_values.setdefault(name, {})[bound] = values
        return True

    def get_nb_shape_values(self, name: str) -> int:
        return next(map(len, self._given_values.get(name, {}).values()), -1)

    def get_shape_values(self, name: str, bound: int) -> Any:
        return np.array(self._given_values.get(name, {}).get(bound, ()), np.int32)

    def get_shape_values_v2(self, name: str, bound: int) -> Any:
        return np.array(self._given_values.get(name, {}).get(bound, ()), np.int64)

    def settle(self) -> None:
        """Raises unless each input has three bounds, in order."""
        for given, put in ((self._given_shapes, self.set_shape), (self._given_values, self.set_shape_input)):
            for name, bounds in given.items():
                if len(bounds) < _BOUNDS:
                    raise OptionError(f"the profile needs all of kMIN, kOPT and kMAX for '{name}'.")
                put(name, *(bounds[bound] for bound in range(_BOUNDS)))

    def is_valid(self) -> bool:
        try:
            self.settle()
        except (OptionError, ValueError):
            return False
        return True


class Builder(trt.Builder):
    def __init__(self, logger: trt.ILogger, refresh: Callable[[trt.INetworkDefinition], None]) -> None:
        super().__init__(logger)
        self._refresh = refresh
        self.own_config = self.create_builder_config()  # Release 7 keeps the DLA's settings in the builder.

    def create_optimization_profile(self) -> Profile:
        return Profile()

    def build_plan(self, network: trt.INetworkDefinition, config: trt.IBuilderConfig) -> trt.IHostMemory | None:
        for profile in (*config._profiles, config.get_calibration_profile()):
            if isinstance(profile, Profile):
                profile.settle()
        self._refresh(network)
        return self.build_serialized_network(network, config)

    def build_cuda_plan(self, network: trt.INetworkDefinition) -> trt.IHostMemory | None:
        self.max_batch_size = (
            self.max_batch_size
        )  # Only release 7 has this call, so a batch is implicit unless flagged.
        return self.build_plan(network, self.own_config)

    def allow_gpu_fallback(self, is_allowed: bool) -> None:
        (self.own_config.set_flag if is_allowed else self.own_config.clear_flag)(trt.BuilderFlag.GPU_FALLBACK)


@adapter
def add_valid_profile(config: trt.IBuilderConfig, profile: Profile) -> int:
    profile.settle()
    return config.add_optimization_profile(profile)


@adapter
def create_parser(network: trt.INetworkDefinition, logger: trt.ILogger) -> trt.OnnxParser:
    return trt.OnnxParser(network, logger)


@adapter
def add_program_plugin(network: trt.INetworkDefinition, inputs: Any, shape_inputs: Any, plugin: Any) -> Any:
    if isinstance(plugin, Plugin):
        plugin.network = network
    return network.add_plugin_v3(inputs, shape_inputs, plugin)


def kind_of(layer: trt.ILayer) -> trt.LayerType:
    is_v2 = getattr(layer._layer.settings.get("plugin"), "is_v2", False)
    return trt.LayerType.PLUGIN_V2 if is_v2 else layer._layer.kind


ADAPTERS.update(
    layer_type=kind_of,
    has_range=lambda tensor: tensor.dynamic_range is not None,
    range_min=lambda tensor: (tensor.dynamic_range or [math.nan])[0],
    range_max=lambda tensor: (tensor.dynamic_range or [math.nan])[-1],
    set_operation_at=lambda layer, index, op: setattr(layer, ("op0", "op1")[index], op),
    operation_at=lambda layer, index: (layer.op0, layer.op1)[index],
    scale_array=lambda layer: np.array(layer.scales, np.float32),
    subgraph_array=lambda parser, index: np.array(parser.get_subgraph_nodes(index), np.int64),
    plugin_to_serialize_count=lambda config: len(config.plugins_to_serialize),
    plugin_to_serialize_at=lambda config, index: config.plugins_to_serialize[index],
)
