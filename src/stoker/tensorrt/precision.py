"""The precision that a config permits, with INT8's ranges and the layers' pins."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir

from stoker.compiler.pipeline import calibrate
from stoker.errors import OptionError
from stoker.onnx.definitions import node_name
from stoker.quantize.cache import format_cache, parse_cache
from stoker.quantize.layers import has_quantized_nodes
from stoker.quantize.nesting import values_of
from stoker.quantize.statistics import PERCENTILE
from stoker.runtime import cuda
from stoker.runtime.tensorrt import BuilderFlag, CalibrationAlgoType, IInt8Calibrator
from stoker.runtime.tensorrt.buffers import current
from stoker.runtime.tensorrt.callbacks import call_back
from stoker.runtime.tensors import RawTensor

from .config import IBuilderConfig
from .export import INNER_NAMES, to_model
from .names import respelled
from .network import INetworkDefinition
from .records import TensorRecord
from .scaling import is_int8
from .shapes import inputs_of

# The narrowest that is permitted is taken.
_PERMISSIONS = {"int8": BuilderFlag.INT8, "fp16": BuilderFlag.FP16, "bf16": BuilderFlag.BF16}
_METHODS = {CalibrationAlgoType.MINMAX_CALIBRATION: "minmax", CalibrationAlgoType.LEGACY_CALIBRATION: "percentile"}
_FIRST_SM_WITH_TF32 = 80
_log = logging.getLogger("stoker")

BatchLayouts = Mapping[str, tuple[Any, tuple[int, ...]]]
"""The type and shape of each input."""


class ArrayCalibrator(IInt8Calibrator, ABC):
    """One whose addresses mean nothing in this process, so that it gives the arrays themselves."""

    @abstractmethod
    def read_batch(self, layouts: BatchLayouts) -> dict[str, Any]:
        """Empty once the data has run out."""


def precision_options(
    network: INetworkDefinition, config: IBuilderConfig, model: ir.Model, ranges: Mapping[str, float]
) -> dict[str, Any]:
    """Keywords for `BuildOptions`. Pins that cannot hold are taken off the model."""
    permitted = [word for word, flag in _PERMISSIONS.items() if config.get_flag(flag)]
    if permitted and network._network.strongly_typed:
        _log.warning("%s is ignored: a strongly typed network takes its types from the model.", permitted[0].upper())
        permitted = []
    _drop_impossible_pins(model, config, "int8" in permitted)
    gpu = cuda.find_gpu() if config._asks_for_tf32 and config.get_flag(BuilderFlag.TF32) else None
    widest = "tf32" if gpu and gpu.sm >= _FIRST_SM_WITH_TF32 else "fp32"
    options: dict[str, Any] = {"precision": [*permitted, widest][0]}
    if "int8" in permitted and not has_quantized_nodes(model):
        options.update(dynamic_ranges=_in_model(ranges, config, model), made_up_range=config._made_up_range)
    return options


def _drop_impossible_pins(model: ir.Model, config: IBuilderConfig, permits_int8: bool) -> None:
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        pins = node.metadata_props
        if pins.get("stoker.output_type") in ("int8", "fp8"):
            # A quantised layer rounds its own operands, so 8 bits between layers follow from their precisions.
            del pins["stoker.output_type"]
        if pins.get("stoker.precision") == "int8" and not permits_int8:
            fact = f"layer '{node_name(node)}' is set to INT8, and BuilderFlag.INT8 is not set"
            if config.get_flag(BuilderFlag.OBEY_PRECISION_CONSTRAINTS):
                raise OptionError(f"{fact}. Set the flag, or reset the layer's precision.")
            _log.warning("The %s, so it stays in floating point.", fact)
            del pins["stoker.precision"]


def int8_ranges(network: INetworkDefinition, config: IBuilderConfig) -> dict[str, float]:
    """The largest magnitudes that the script has given, and those that its calibrator finds, by tensor name."""
    records = network._network
    tensors = (*records.inputs, *(tensor for layer in records.layers for tensor in layer.outputs))
    given = {tensor.name: max(map(abs, tensor.dynamic_range)) for tensor in tensors if tensor.dynamic_range}
    if config.int8_calibrator is None or not records.has_ranges or records.strongly_typed:
        return given
    model = to_model(records)
    if has_quantized_nodes(model):
        return given
    _drop_impossible_pins(model, config, permits_int8=True)
    cached = parse_cache(_calibration_cache(network, config, model))
    calibrated = respelled(cached, (tensor.name for tensor in tensors)) | cached
    if _value_names(model).isdisjoint(calibrated):
        raise OptionError("the calibration cache names no tensor of this network. Delete it to calibrate again.")
    return calibrated | given


def peak_of(ranges: Mapping[str, float], config: IBuilderConfig, tensor: TensorRecord) -> float:
    """The range of a tensor that is held as INT8. A conversion that has none keeps that of its input."""
    converted = tensor.producer.sources if tensor.producer and is_int8(tensor) else []
    peak = next((ranges[each.name] for each in (tensor, *converted) if each.name in ranges), config._made_up_range)
    if peak is None:
        raise OptionError(
            f"'{tensor.name}' is INT8, and has no range to scale it by. Call set_dynamic_range() on it, "
            "set config.int8_calibrator with BuilderFlag.INT8, or use add_quantize() and add_dequantize()."
        )
    return peak


def _value_names(model: ir.Model) -> set[str | None]:
    return {value.name for graph in model.graphs() for value in values_of(graph)}


def _in_model(ranges: Mapping[str, float], config: IBuilderConfig, model: ir.Model) -> dict[str, float]:
    if not ranges and config._made_up_range is None:
        raise OptionError(
            "BuilderFlag.INT8 needs the range of each activation, and the model has no Q/DQ nodes to give them.\n"
            "  Set config.int8_calibrator, or call set_dynamic_range() on the tensors."
        )
    inner = {inside: ranges[name] for name, inside in model.meta[INNER_NAMES].items() if name in ranges}
    names = _value_names(model)
    return {name: peak for name, peak in {**ranges, **inner}.items() if name in names}


def _calibration_cache(network: INetworkDefinition, config: IBuilderConfig, model: ir.Model) -> bytes:
    calibrator = config.int8_calibrator
    stored = call_back(calibrator, "read_calibration_cache")
    if stored is not None and len(stored):
        _log.info("Calibration is read from the calibrator's cache.")
        return stored.encode() if isinstance(stored, str) else bytes(stored)
    method = _METHODS.get(call_back(calibrator, "get_algorithm"), "entropy")
    quantile = call_back(calibrator, "get_quantile") if hasattr(calibrator, "get_quantile") else PERCENTILE / 100
    if quantile is None or not 0 < quantile <= 1:
        raise OptionError(f"the calibrator's get_quantile() must give a number above 0 and at most 1, not {quantile}.")
    cache = format_cache(calibrate(model, _batches(network, config, model), method, 100 * quantile), method)
    call_back(calibrator, "write_calibration_cache", memoryview(cache))
    return cache


def _batches(network: INetworkDefinition, config: IBuilderConfig, model: ir.Model) -> Iterator[dict[str, Any]]:
    calibrator, inputs = config.int8_calibrator, inputs_of(network)
    profile = config.get_calibration_profile() or next(iter(config._profiles), None)
    batch_size = call_back(calibrator, "get_batch_size") or 1
    is_implicit = network.has_implicit_batch_dimension
    batched = {tensor.name for tensor in inputs if is_implicit and not tensor.broadcast_across_batch}
    dtypes = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype is not None}
    layouts = {}
    for tensor in inputs:
        bounds = profile._shapes.get(tensor.name) if profile else None
        if not bounds and -1 in tensor.shape[1:]:
            raise OptionError(f"calibration needs the shape of '{tensor.name}'. Add an optimization profile for it.")
        shape = bounds[1] if bounds else tuple(batch_size if size < 0 else size for size in tensor.shape)
        layouts[tensor.name] = dtypes[tensor.name], (batch_size, *shape) if tensor.name in batched else shape
    read = calibrator.read_batch if isinstance(calibrator, ArrayCalibrator) else partial(_read_batch, calibrator)
    while batch := read(layouts):
        if batched and network._network.max_batch_size == 1:  # The model then has no batch axis.
            for row in range(batch_size):
                yield {name: array[row] if name in batched else array for name, array in batch.items()}
        else:
            yield batch


def _read_batch(calibrator: Any, layouts: BatchLayouts) -> dict[str, Any]:
    addresses, gpu = call_back(calibrator, "get_batch", list(layouts)), cuda.find_gpu()
    if not addresses:
        return {}
    if len(addresses) != len(layouts) or not all(map(int, addresses)):
        raise OptionError(f"the calibrator's get_batch() must give an address for each of {list(layouts)}.")
    with current(gpu):
        if gpu is not None:
            gpu.driver.call("cuCtxSynchronize")  # The calibrator may have copied on a stream of its own.
        return {
            name: RawTensor(int(address), *layout, gpu).read()
            for (name, layout), address in zip(layouts.items(), addresses, strict=True)
        }
