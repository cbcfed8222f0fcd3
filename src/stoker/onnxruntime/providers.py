"""Execution providers and their options, as the options of a build."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.errors import OptionError
from stoker.runtime.cuda import find_gpu

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
STOKER = "StokerExecutionProvider"
"""It ends the list of a session that Stoker runs. Asked for, it stands for the GPU if there is one."""

Providers = dict[str, dict[str, str]]
_PROFILE = "trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"
_log = logging.getLogger("stoker")


def get_all_providers() -> list[str]:
    return [TENSORRT, CUDA, CPU]


def get_available_providers() -> list[str]:
    return get_all_providers() if find_gpu() and importlib.util.find_spec("triton") else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def read_providers(providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> Providers:
    """Each with its options, in the order of precedence."""
    if isinstance(providers, str) or (options and len(options) != len(providers or ())):
        raise ValueError("'providers' must be a list, and 'provider_options' one of the same length.")
    found: Providers = {}
    for number, given in enumerate(providers or ()):
        name, own = (given, options[number] if options else {}) if isinstance(given, str) else given
        found.setdefault(name, {str(key): str(value) for key, value in own.items()})
    return found


def usable(asked: Providers) -> Providers:
    """As in onnxruntime, one that this machine lacks gives way to the next, and the CPU comes last."""
    available = [*(get_available_providers() if asked.keys() - {CPU} else [CPU]), STOKER]
    for name in asked:
        if name not in available:
            _log.warning("%s is not available here, so the next provider is used.", name)
    found = {CUDA if name == STOKER and CUDA in available else name: asked[name] for name in asked if name in available}
    return {name: options for name, options in found.items() if name != STOKER} | {CPU: asked.get(CPU, {})}


def build_options(asked: Providers, chosen: Providers) -> dict[str, Any]:
    """TensorRT's shapes and cache folder hold on any device. Its precisions are for a GPU."""
    name, own = next(iter(chosen.items()))
    tensorrt, found = asked.get(TENSORRT, {}), {"device": "cpu" if name == CPU else f"cuda:{own.get('device_id', 0)}"}
    return found | _tuning(tensorrt) | _precision(own)


def _is_on(options: Mapping[str, str], name: str) -> bool:
    return options.get(name, "").lower() in ("1", "true")


def _tuning(options: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if _is_on(options, "trt_engine_cache_enable"):
        found["cache"] = options.get("trt_engine_cache_path") or os.curdir
    for key, option in (
        ("trt_builder_optimization_level", "optimization_level"),
        ("trt_max_workspace_size", "workspace"),
    ):
        if key in options:
            if not options[key].isdecimal():
                raise OptionError(f"{key} must be a whole number, not {options[key]!r}.")
            found[option] = int(options[key])
    if found.get("workspace") == 0:  # That stands for no limit.
        del found["workspace"]
    return found | ({"shapes": _profiles(options)} if any(map(options.get, _PROFILE)) else {})


def _profiles(options: Mapping[str, str]) -> list[dict[str, Any]]:
    """From lists such as `image:1x3x224x224,mask:1x128`, in which a name's next mention is for the next profile."""
    shapes: dict[str, tuple[list[tuple[int, ...]], ...]] = {}
    for place, key in enumerate(_PROFILE):
        for item in options.get(key, "").split(","):
            if not (found := re.fullmatch(r"\s*'?(.+?)'?:(\d+(?:x\d+)*)\s*", item)):
                raise OptionError(f"{key} must be given, as in 'image:1x3x224x224,mask:1x128', not {item!r}.")
            shapes.setdefault(found[1], ([], [], []))[place].append(tuple(map(int, found[2].split("x"))))
    count, *others = {len(listed) for lists in shapes.values() for listed in lists}
    if others:
        raise OptionError(f"{', '.join(_PROFILE)} must name the same inputs, equally often.")
    return [{name: [each[number] for each in lists] for name, lists in shapes.items()} for number in range(count)]


def _precision(options: Mapping[str, str]) -> dict[str, Any]:
    if _is_on(options, "trt_int8_enable"):
        if not (table := options.get("trt_int8_calibration_table_name")):
            return {"precision": "int8"}
        if not _is_on(options, "trt_int8_use_native_calibration_table"):
            raise OptionError(
                "Stoker reads TensorRT's own calibration table. Name that, with trt_int8_use_native_calibration_table."
            )
        return {"precision": "int8", "calibration_cache": os.path.join(options.get("trt_engine_cache_path", ""), table)}
    flags = {"trt_fp16_enable": "fp16", "trt_bf16_enable": "bf16", "use_tf32": "tf32"}
    return {"precision": next((precision for flag, precision in flags.items() if _is_on(options, flag)), "fp32")}
