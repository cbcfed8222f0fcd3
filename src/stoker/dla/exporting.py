"""Writing what a Jetson needs to build the plan: the rewritten model, the plan, a trtexec line and a build script."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import resources
from itertools import chain
from pathlib import Path

import onnx

from stoker.dla.eligibility import Target
from stoker.dla.network import GPU, Network, PlanLayer
from stoker.dla.planning import Plan
from stoker.dla.report import NOTICE, to_json, to_text
from stoker.dla.rewrites.older_opsets import defined_in
from stoker.dla.scales import kept_in_fp16
from stoker.dla.writing import in_opset, to_model
from stoker.errors import OptionError, UnsupportedError
from stoker.files.overwriting import OutputFolder
from stoker.quantize.cache import format_cache

MODEL_FILE = "model.onnx"
_SCRIPT_FILE = "build_engine.py"
_CACHE_FILE = "calibration.cache"
_OTHER_FILES = ("plan.json", "plan.txt", "trtexec.sh", _SCRIPT_FILE)
# The first release whose trtexec has --layerDeviceTypes.
_PLACING_TRTEXEC = (8, 6)


def in_older_opset(network: Network, opset: int, target: Target) -> tuple[onnx.ModelProto, dict[str, PlanLayer]]:
    """The model, and the layer that each of its nodes comes from."""
    board = target.board
    defined = {layer: defined_in(opset, layer, network, target) for layer in network.layers}
    origins = {
        written.name: layer for layer, parts in defined.items() for part in parts for written in in_opset(part, opset)
    }
    model = to_model(replace(network, layers=tuple(chain.from_iterable(defined.values())), opset=opset))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"the model cannot be written in opset {opset} for TensorRT {board.tensorrt}: {error}\n"
            f"Export it from its framework with opset {opset}."
        ) from error
    return model, origins


def _exported(plan: Plan) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The rewritten model in an opset that the board's TensorRT reads, and the device of each of its nodes."""
    network = plan.partition.network
    model, origins = in_older_opset(network, min(network.opset, plan.target.board.opset), plan.target)
    return model, {name: plan.partition.device(layer) for name, layer in origins.items()}


def export_files(precision: str) -> list[str]:
    return [MODEL_FILE, *_OTHER_FILES, *([_CACHE_FILE] if precision == "int8" else [])]


def export_folder(directory: str | Path, precision: str, inputs: Iterable[Path]) -> OutputFolder:
    """Refuses a folder in which an export would overwrite an input, or a file of the user's."""
    return OutputFolder(Path(directory), export_files(precision), inputs, marks=_OTHER_FILES)


def export(plan: Plan, directory: str | Path, ranges: Mapping[str, float] | None = None) -> list[Path]:
    """Writes the files into `directory`, which is made if need be, and returns their paths.

    INT8 needs `ranges`, the largest magnitude of tensors by name, unless the model had Q/DQ nodes.
    """
    if plan.target.precision == "int8" and ranges:
        plan = plan.with_ranges({**plan.partition.network.ranges, **ranges})
    if plan.target.precision == "int8" and plan.scales is None:
        raise OptionError(
            "an INT8 export needs scales. Give samples with --calibration FOLDER, or a model with Q/DQ nodes."
        )
    folder = export_folder(directory, plan.target.precision, plan.sources)
    model, devices = _exported(plan)
    inputs = {tensor.name: tensor.sizes for tensor in plan.partition.network.inputs}
    halves = [x.name for x in plan.partition.network.layers if plan.scales and kept_in_fp16(x, plan.scales)]
    document = to_json(plan) | {"exported_inputs": inputs, "exported_devices": devices, "exported_fp16": halves}
    contents = {
        MODEL_FILE: model.SerializeToString(),
        "plan.json": f"{json.dumps(document, indent=2)}\n".encode(),
        "plan.txt": f"{to_text(plan, verbose=True)}\n".encode(),
        "trtexec.sh": _trtexec_script(plan).encode(),
        _SCRIPT_FILE: resources.files("stoker.dla").joinpath(f"{_SCRIPT_FILE}.in").read_bytes(),
    }
    if plan.scales is not None:
        contents[_CACHE_FILE] = format_cache(plan.scales.ranges)
    return folder.write(contents)


def _trtexec_script(plan: Plan) -> str:
    target = plan.target
    words = ["trtexec", f"--onnx={MODEL_FILE}", "--saveEngine=model.engine", "--useDLACore=0", "--allowGPUFallback"]
    words += ["--int8", "--fp16", f"--calib={_CACHE_FILE}"] if target.precision == "int8" else ["--fp16"]
    # TensorRT moves ineligible layers by itself; it must be told only of those that the plan chose to move.
    chosen = [
        layer.name
        for layer, fallback in plan.partition.fallbacks.items()
        if fallback.violation is None or fallback.violation.key in ("subgraphs", "shuffle.batch")
    ]
    comments = [NOTICE]
    can_place = tuple(map(int, target.board.tensorrt.split("."))) >= _PLACING_TRTEXEC
    if chosen and can_place and not any("," in name for name in chosen):
        words.append("--layerDeviceTypes=" + ",".join(f"{name}:{GPU}" for name in chosen))
    elif chosen:
        comments.append(f"This trtexec cannot hold {len(chosen)} layer(s) on the GPU as planned; {_SCRIPT_FILE} can.")
    return "\n".join(["#!/bin/sh", *(f"# {comment}" for comment in comments), f'{shlex.join(words)} "$@"', ""])
