"""The names that TensorRT gives to layers and tensors that have none. Its calibration caches are keyed by them."""

import re
from collections.abc import Iterable, Mapping

from stoker.runtime.tensorrt import LayerType

# As TensorRT's logs show them. Every other title is its type's words, joined: [GridSample].
_TITLES = {
    LayerType.CONDITIONAL_INPUT: "Input",
    LayerType.CONDITIONAL_OUTPUT: "Output",
    LayerType.ELEMENTWISE: "ElementWise",
    LayerType.FULLY_CONNECTED: "Fully Connected",
    LayerType.KV_CACHE_UPDATE: "KVCacheUpdate",
    LayerType.LRN: "LRN",
    LayerType.MATRIX_MULTIPLY: "Matrix Multiply",
    LayerType.NMS: "NMS",
    LayerType.PARAMETRIC_RELU: "Parametric ReLU",
    LayerType.PLUGIN_V2: "PluginV2DynamicExt",
    LayerType.PLUGIN_V3: "PluginV3_V3ONE",
    LayerType.RAGGED_SOFTMAX: "Ragged SoftMax",
    LayerType.RNN_V2: "RNN",
    LayerType.TOPK: "TopK",
}
# Releases 7 and 8 number every output of these, from this number.
_FIRST_OUTPUTS = {LayerType.TOPK: 1, LayerType.RNN_V2: 1, LayerType.PLUGIN_V2: 0}
_TENSOR_NAME = re.compile(r"\(Unnamed Layer\* (\d+)\) \[(.+)\]_output(?:_(\d+)| \((\d+)\))?")


def layer_name(kind: LayerType, number: int, title: str = "") -> str:
    return f"(Unnamed Layer* {number}) [{title or _TITLES.get(kind, kind.name.title().replace('_', ''))}]"


def output_name(layer: str, kind: LayerType, index: int, release: int) -> str:
    if release < 10 and kind in _FIRST_OUTPUTS:
        return f"{layer}_output_{_FIRST_OUTPUTS[kind] + index}"
    suffix = f"_{index}" if kind is LayerType.DYNAMIC_QUANTIZE else f" ({index})"
    return f"{layer}_output{suffix if index else ''}"


def respelled(ranges: Mapping[str, float], names: Iterable[str]) -> dict[str, float]:
    """The ranges of those `names` that a cache spells another way.

    TensorRT's releases differ in titles and in how they number outputs. So do the caches of Stoker 0.1, whose titles
    are the types' words with spaces between them.
    """
    cached = {place: ranges[name] for name, place in _places(ranges).items()}
    return {name: cached[place] for name, place in _places(names).items() if place in cached}


def _places(names: Iterable[str]) -> dict[str, tuple[str, LayerType, int]]:
    """What each default name stands for: a layer's number and type, and one of its outputs."""
    found = [(match, int(match[3] or match[4] or 0)) for match in map(_TENSOR_NAME.fullmatch, names) if match]
    # A cache leaves out integer tensors, so a plugin's first output may be missing.
    from_zero = {match[1] for match, index in found if not index or match[4] or match[2].startswith("PluginV")}
    return {
        match[0]: (match[1], kind, index - (match[1] not in from_zero))
        for match, index in found
        if (kind := _kind_titled(match[2])) is not None
    }


def _kind_titled(title: str) -> LayerType | None:
    letters = title.replace(" ", "").upper()
    exact = (kind for kind, usual in _TITLES.items() if usual == title)
    beginnings = (kind for kind in LayerType if letters.startswith(kind.name.replace("_", "")))
    return next(exact, None) or max(beginnings, key=lambda kind: len(kind.name), default=None)
