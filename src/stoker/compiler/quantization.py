"""The step of a build that uses samples and ranges: it finds the layers for 8 bits, and what would overflow FP16."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir

from stoker.compiler.options import BuildOptions
from stoker.compiler.pins import precision_pin
from stoker.errors import OptionError
from stoker.ir.dtypes import UINT8, DType
from stoker.ir.low_precision import FLOAT8
from stoker.onnx.definitions import node_name
from stoker.onnx.trial import Facts, trial_import
from stoker.onnx.writing import to_proto
from stoker.quantize.cache import format_cache, parse_cache
from stoker.quantize.calibration import Builder, Calibration, measure
from stoker.quantize.grouping import group_layers
from stoker.quantize.insertion import OPSETS, Group
from stoker.quantize.joins import JOINS, mixed_tensors
from stoker.quantize.layers import QuantizedLayer, activations, find_layers, has_quantized_nodes, steps_of
from stoker.quantize.nesting import values_of, with_distinct_names
from stoker.quantize.samples import NoSamples, Samples
from stoker.quantize.statistics import PERCENTILE
from stoker.runtime.engine_file import save_atomically
from stoker.spelling import suggestion

# Activations are unsigned, which is what VNNI takes, and what spares a ReLU's output a zero point.
_BYTES = {"int8": UINT8, "auto": UINT8, "fp8": FLOAT8}
_FITTING_ERROR = 0.03
"""A cached range fits the samples if it gives their tensor no more error than this, or than twice their own."""
_log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Findings:
    groups: Sequence[Group] = ()
    peaks: Mapping[str, float] = field(default_factory=dict)
    samples: int = 0
    is_made_up: bool = False


def _measure_all(model: onnx_ir.Model, samples: Samples, build: Builder) -> Calibration:
    tensors = activations((value for graph in model.graphs() for value in values_of(graph)), trial_import(model))
    return measure(model, samples, build, tensors=tensors)


def calibrate_ranges(
    model: onnx_ir.Model, samples: Samples, method: str, build: Builder, percentile: float = PERCENTILE
) -> dict[str, float]:
    """The magnitude at which to clip each float activation, as a calibration cache holds it."""
    return _measure_all(with_distinct_names(model), samples, build).ranges(method, percentile)


def _pinned_to_bytes(model: onnx_ir.Model) -> list[onnx_ir.Node]:
    return [node for node in model.graph.all_nodes() if precision_pin(node) in _BYTES]


def ready_for_bytes(model: onnx_ir.Model, options: BuildOptions) -> onnx_ir.Model:
    """The model as `examine` takes it."""
    if options.precision in _BYTES or _pinned_to_bytes(model):
        model = with_distinct_names(model)
    return model if options.save_quantized is None else _with_standard_opset(model, options)


def examine(model: onnx_ir.Model, options: BuildOptions, build: Builder) -> Findings:
    pinned = _pinned_to_bytes(model)
    wants_bytes = (options.precision in _BYTES or pinned) and not has_quantized_nodes(model)
    samples = options.calibration
    if not wants_bytes:
        if samples is None or options.precision in ("fp32", "tf32", "bf16"):
            return Findings()
        found = measure(model, samples, build)
        return Findings((), found.peaks, found.count)
    facts = trial_import(model)
    layers = {layer: dtype for layer in find_layers(model, facts) if (dtype := _bytes_for(layer, options)) is not None}
    ranges, calibration, steps = _given_ranges(options, facts), None, steps_of(model, facts)
    # Smoothing makes room for outlying channels, and then clipping gains nothing.
    method = options.calibration_method or "minmax"
    if options.calibration_cache is not None:
        ranges = cached_ranges(Path(options.calibration_cache), model, options, build, writes=True) | ranges
    elif samples is not None:
        clipped = [layer.activation for layer in layers] if method != "minmax" else []
        parts = [name for step in steps if step.op in JOINS for name in step.inputs]
        calibration = measure(model, samples, build, tensors=clipped + parts, layers=layers)
    elif options.made_up_range is not None:
        _log.warning("INT8 ranges are made up, so this engine's outputs are wrong: it is fit for timing alone.")
        ranges = {layer.activation: options.made_up_range for layer in layers} | ranges
    elif not ranges:
        asker = f"the node '{node_name(pinned[0])}' is pinned to 8 bits, which" if pinned else options.precision
        raise OptionError(
            f"{asker} needs the range of each activation, and the model has no Q/DQ nodes to give them.\n"
            "  Pass samples with calibration= (--calibration FOLDER), a TensorRT cache with calibration_cache= "
            "(--calibration-cache FILE), or dynamic_ranges=."
        )
    if layers and calibration is None and not any(name in facts for name in ranges):
        raise OptionError("the calibration cache names no tensor of this model. Delete it to calibrate again.")
    mixed = mixed_tensors(steps, (calibration.ranges(method) if calibration else {}) | ranges)
    for layer in [layer for layer in layers if layer.activation in mixed and layers[layer] == UINT8]:
        if not precision_pin(layer.node):
            del layers[layer]
            reason = "'%s' stays in floating point: '%s' joins tensors of very different ranges in its input."
            _log.info(reason, node_name(layer.node), mixed[layer.activation])
    if not layers:
        _log.warning("No layer of this model gains from 8 bits, so it stays in floating point.")
    groups = group_layers(layers, facts, ranges=ranges, calibration=calibration, method=method)
    if calibration is not None:
        return Findings(groups, calibration.peaks, calibration.count)
    return Findings(groups, is_made_up=options.made_up_range is not None and options.calibration_cache is None)


def _bytes_for(layer: QuantizedLayer, options: BuildOptions) -> DType | None:
    pin = precision_pin(layer.node)
    wanted = pin or options.precision
    if wanted == "fp8" and len(layer.blocks) > 1:
        if pin:
            raise OptionError(f"the Conv '{node_name(layer.node)}' is pinned to fp8, which no grouped one takes.")
        return None
    return _BYTES.get(wanted) if pin or layer.gains_from_bytes(options.device) else None


def _given_ranges(options: BuildOptions, facts: Mapping[str, Facts]) -> dict[str, float]:
    ranges = {}
    for name, given in (options.dynamic_ranges or {}).items():
        if name not in facts:
            raise OptionError(f"a range is given for '{name}', but no tensor has that name.{suggestion(name, facts)}")
        bounds = given if isinstance(given, Sequence) else [given]
        if not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in bounds) or len(bounds) not in (1, 2):
            raise OptionError(
                f"the range of '{name}' is {given!r}. Give a finite number, or the least and the greatest."
            )
        ranges[name] = float(max(map(abs, bounds)))
    return ranges


def cached_ranges(
    path: Path, model: onnx_ir.Model, options: BuildOptions, build: Builder, *, writes: bool
) -> dict[str, float]:
    """The ranges in a cache, unless they do not fit the samples that are given with it.

    If it `writes`, a missing cache is made from the samples first, so that a later build gives the same engine.
    """
    samples, method = options.calibration, options.calibration_method or "percentile"
    if samples is not None and not path.exists():
        cache = format_cache(calibrate_ranges(model, samples, method, build), method)
        if writes:
            save_atomically(path, [cache])
        return parse_cache(cache)
    try:
        cached = parse_cache(path.read_bytes(), f" '{path}'")
    except OSError as error:
        raise OptionError(
            f"cannot read the calibration cache '{path}': {error.strerror}. Check the path, or pass samples too."
        ) from None
    try:
        found = None if samples is None else _measure_all(model, samples, build)
    except NoSamples:
        found = None  # Scripts name their samples on machines that have only the cache.
    if found is None or not (misfit := _misfit(cached, found, method)):
        return cached
    _log.warning(
        "The calibration cache '%s' does not fit the samples: %s. The samples are used, and the file is left as it "
        "is. Delete it to have it written again.",
        *(path, misfit),
    )
    return found.ranges(method)


def _misfit(cached: Mapping[str, float], found: Calibration, method: str) -> str | None:
    known = {name: histogram for name, histogram in found.histograms.items() if name in cached}
    for name, histogram in known.items():
        if histogram.error(cached[name]) > max(_FITTING_ERROR, 2 * histogram.error(histogram.threshold(method))):
            return f"it gives '{name}' a range of {cached[name]:.3g}, and they reach {histogram.peak:.3g}"
    return None if known else "it names no tensor of this model"


def _with_standard_opset(model: onnx_ir.Model, options: BuildOptions) -> onnx_ir.Model:
    """The model in an opset that has per-channel Q/DQ, so that other tools can read it once it is quantised."""
    opset = OPSETS[FLOAT8 if "fp8" in (options.precision, *map(precision_pin, model.graph.all_nodes())) else UINT8]
    if model.opset_imports.get("", opset) >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(to_proto(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise OptionError(
            f"the quantised model cannot be saved, since ONNX cannot convert it to opset {opset}: {error}\n"
            "  Export the model with a newer opset, or build without save_quantized."
        ) from None
    proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
    converted = onnx_ir.from_proto(proto)
    tags = {node_name(node): node.metadata_props for node in model.graph.all_nodes()}
    for node in converted.graph.all_nodes():
        node.metadata_props.update(tags.get(node_name(node), {}))
    return converted


def save_model(model: onnx_ir.Model, path: Path) -> None:
    save_atomically(path, [to_proto(model).SerializeToString()])
