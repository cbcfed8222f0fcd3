"""A config's optimization profiles, and the inputs whose values decide shapes."""

import logging
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from stoker.errors import OptionError
from stoker.runtime.tensorrt import DataType, volume
from stoker.spelling import suggestion

from .config import IBuilderConfig
from .network import INetworkDefinition
from .operators import DOMAIN
from .tensor import ITensor

_log = logging.getLogger("stoker")


def inputs_of(network: INetworkDefinition) -> list[ITensor]:
    return [ITensor(network._network, tensor) for tensor in network._network.inputs]


def profile_shapes(network: INetworkDefinition, config: IBuilderConfig) -> list[dict[str, list[tuple[int, ...]]]]:
    """As `stoker.build` takes them: with any implicit batch, and with the axes in the order of memory."""
    records = network._network
    profiles, most = _given_shapes(network, config), records.max_batch_size
    if most > 1:
        rows = [tensor for tensor in inputs_of(network) if not tensor.broadcast_across_batch]
        profiles = [{tensor.name: [(size, *tensor.shape) for size in (1, most, most)] for tensor in rows}]
    layouts = {tensor.name: tensor.layout for tensor in records.inputs}
    return [
        {name: [layouts[name].stored(shape) for shape in bounds] for name, bounds in profile.items()}
        for profile in profiles
    ]


def _given_shapes(network: INetworkDefinition, config: IBuilderConfig) -> list[dict[str, list[tuple[int, ...]]]]:
    shapes = {tensor.name: tuple(tensor.shape) for tensor in inputs_of(network)}
    profiles = []
    for number, given in enumerate([profile._shapes for profile in config._profiles] or [{}]):
        free = [name for name, shape in shapes.items() if -1 in shape and name not in given]
        for name in given.keys() - shapes.keys():
            stray = f"profile {number} names '{name}', which is not an input.{suggestion(name, shapes)}"
            if free:
                raise OptionError(f"{stray} The inputs are {', '.join(map(repr, shapes))}.")
            _log.warning("Optimization %s It is ignored.", stray)
        if free and len(config._profiles) > 1:
            raise OptionError(f"profile {number} has no shapes for the dynamic input '{free[0]}'. Call set_shape().")
        for name in free:
            _log.warning(
                "The dynamic input '%s' %s has no optimization profile. The engine takes any size; "
                "add a profile to have it tuned for yours.",
                name,
                shapes[name],
            )
        profiles.append({name: given.get(name, [shape] * 3) for name, shape in shapes.items() if name not in free})
    return profiles if config._profiles else []


def shape_inputs(network: INetworkDefinition, config: IBuilderConfig) -> list[ITensor]:
    bounded = {name for profile in config._profiles for name in profile._values}
    inputs = inputs_of(network)
    for name in bounded - {tensor.name for tensor in inputs if _can_hold_sizes(tensor)}:
        raise OptionError(f"set_shape_input() names '{name}', which is not an integer input of a fixed, short length.")
    return [each for each in inputs if each.name in bounded or each.is_shape_tensor]


def _can_hold_sizes(tensor: ITensor) -> bool:
    return tensor.dtype in (DataType.INT32, DataType.INT64) and tensor._is_short


def profile_values(config: IBuilderConfig, inputs: Sequence[ITensor]) -> list[dict[str, list[tuple[int, ...]]]]:
    for tensor in inputs:
        for bounds in (profile._values[tensor.name] for profile in config._profiles if tensor.name in profile._values):
            if len(bounds[0]) != volume(tensor.shape):
                raise OptionError(
                    f"shape input '{tensor.name}' holds {volume(tensor.shape)} values, "
                    f"and set_shape_input() gave it {len(bounds[0])}."
                )
    return [profile._values for profile in config._profiles]


def read_on_host(model: ir.Model, names: Sequence[str], config: IBuilderConfig) -> None:
    """Has the plan read these inputs as sizes, so that the shapes that follow from them are known before a run."""
    for value in (value for value in model.graph.inputs if value.name in names):
        assert value.dtype is not None
        sizes = ir.Value(name=f"{value.name} (as sizes)", type=ir.TensorType(value.dtype), shape=value.shape)
        value.replace_all_uses_with(sizes)
        bounds = [each for profile in config._profiles for each in profile._values.get(value.name or "", [()])]
        fixed = {place: column[0] for place, column in enumerate(zip(*bounds, strict=False)) if len(set(column)) == 1}
        attributes: dict[str, Any] = {"places": list(fixed), "values": list(fixed.values())} if fixed else {}
        node = ir.node(
            "Sizes", [value], {"to": int(value.dtype), **attributes}, domain=DOMAIN, outputs=[sizes], name=sizes.name
        )
        model.graph.insert_before(model.graph[0], node)
        value.type = ir.TensorType(ir.DataType.INT64)
