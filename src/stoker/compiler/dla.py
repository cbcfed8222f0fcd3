"""Building with DLA placement. The engine uses the DLA on a board, or else emulates it on this machine."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir

from stoker import dla
from stoker.compiler.options import BuildOptions, DlaRequest
from stoker.compiler.pins import describe_pins, with_pins
from stoker.compiler.processors import notices_for, processors_for, target_names
from stoker.compiler.profiles import overall_ranges, read_profiles
from stoker.compiler.quantization import cached_ranges, calibrate_ranges
from stoker.dla import emulation, log, offloading
from stoker.dla.boards import find_board
from stoker.dla.writing import to_model
from stoker.errors import OptionError, UnsupportedError
from stoker.quantize.calibration import Builder
from stoker.targets.boards import BOARDS

_log = logging.getLogger("stoker")


def with_scales(plan: dla.Plan, options: BuildOptions, build: Builder) -> dla.Plan:
    """The plan with INT8 ranges from a cache or samples, the model's Q/DQ nodes, and those set by hand."""
    network, found = plan.partition.network, {}
    if options.calibration is not None or options.calibration_cache is not None:
        model = onnx_ir.from_proto(to_model(network))
        if options.calibration_cache is not None:
            found = cached_ranges(Path(options.calibration_cache), model, options, build, writes=False)
        elif options.calibration is not None:
            found = calibrate_ranges(model, options.calibration, options.calibration_method or "percentile", build)
    elif options.made_up_range is not None and not network.ranges:
        tensors = (*network.inputs, *(tensor for layer in network.layers for tensor in layer.outputs))
        found = {tensor.name: options.made_up_range for tensor in tensors}
    by_hand = {name: _magnitude(given) for name, given in (options.dynamic_ranges or {}).items()}
    if not (given := {**found, **network.ranges, **by_hand}):
        raise OptionError(
            "INT8 on the DLA needs the range of each tensor, and the model has no Q/DQ nodes to give them.\n"
            "  Pass samples with calibration= (--calibration FOLDER), or a cache with calibration_cache= "
            "(--calibration-cache FILE)."
        )
    return plan.with_ranges(given)


def _magnitude(given: float | Sequence[float]) -> float:
    return float(max(map(abs, given if isinstance(given, Sequence) else [given])))


def placed(model: onnx_ir.Model, options: BuildOptions, build: Builder) -> tuple[onnx_ir.Model, BuildOptions]:
    """The model and options of an ordinary build that follows, or emulates, the plan for `options.dla`."""
    request = options.dla
    assert request is not None
    if not request.emulates:
        _check_targets(request, options)
    limits = overall_ranges(read_profiles(options.shapes, model))
    plan = dla.plan(
        model,
        target=request.board,
        precision=options.precision,
        shapes={name: least for name, (least, most) in limits.items() if least == most},
        devices=request.devices,
        default_device=request.default_device,
        rewrite=request.rewrite,
    )
    if not request.fallback and log.at_fault(plan):
        raise UnsupportedError(log.refusal(plan))
    for line in log.fallback_lines(plan):
        _log.warning("%s", line)
    for line in log.placement_lines(plan):
        _log.info("%s", line)
    notice = emulation.NOTICE if request.emulates else offloading.NOTICE
    _log.warning("%s", notice)
    plan = with_scales(plan, options, build) if options.precision == "int8" else plan
    scales = plan.scales if options.precision == "int8" else None
    ranges = scales.ranges if scales else None
    for reason in dict.fromkeys(scales.withheld.values() if scales else ()):
        _log.info("Some layers run in FP16: %s.", reason)
    described = {"target": request.board, "subgraphs": len(plan.partition.subgraphs), "emulated": request.emulates}
    if request.emulates:
        rewritten = emulation.emulating_model(plan.partition, ranges)
    else:
        rewritten, loadables = offloading.offloading_model(plan)
        described |= {"core": request.core, "loadables": loadables}
    pinned = with_pins(model, options)
    _keep_pins(pinned, rewritten)
    header = {
        "precision": options.precision,
        "dla": described,
        "pins": describe_pins(pinned),
        "notices": [notice, *([] if request.emulates else notices_for(processors_for(options)))],
        **({"timing_only": True} if ranges and _is_made_up(plan, options) else {}),
        **options.header,
    }
    plain = BuildOptions(options.numbered_device, "fp16", options.shapes, threads=options.threads, header=header)
    kept = ("workspace", "optimization_level", "timing_cache", "progress", "dump_kernels", "cache", "ends")
    target = None if request.emulates else options.target
    return rewritten, dataclasses.replace(plain, target=target, **{name: getattr(options, name) for name in kept})


def _check_targets(request: DlaRequest, options: BuildOptions) -> None:
    kind = find_board(request.board).name
    for name in target_names(options):
        if name not in BOARDS or BOARDS[name].dla != kind:
            raise OptionError(
                f"the target {name} does not have the DLA of {request.board}. Name that board as the target too, "
                "or no target to emulate its DLA here."
            )
        if not isinstance(request.core, int) or not 0 <= request.core < BOARDS[name].dla_cores:
            cores = " and ".join(map(str, range(BOARDS[name].dla_cores)))
            raise OptionError(f"there is no DLA core {request.core!r}: {name} has {cores}.")


def _is_made_up(plan: dla.Plan, options: BuildOptions) -> bool:
    sources = (options.calibration, options.calibration_cache, plan.partition.network.ranges or None)
    return options.made_up_range is not None and all(source is None for source in sources)


def _keep_pins(source: onnx_ir.Model, placed: onnx_ir.Model) -> None:
    """The floating-point pins of layers on the GPU still hold."""
    pins: Mapping[str | None, Mapping[str, str]] = {node.name: node.metadata_props for node in source.graph}
    for node in placed.graph:
        if not node.metadata_props:
            own = pins.get(node.name, {}).items()
            node.metadata_props.update({key: word for key, word in own if key != "stoker.device" and word != "int8"})
