"""Gives the layers that share an activation its encoding, from samples or from a given range."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Mapping

from stoker.ir.dtypes import DType
from stoker.onnx.definitions import node_name
from stoker.onnx.trial import Facts
from stoker.quantize.calibration import Calibration
from stoker.quantize.encodings import best_encoding, encoding_of_range
from stoker.quantize.insertion import Group
from stoker.quantize.layers import QuantizedLayer, is_never_negative

_log = logging.getLogger("stoker")


def group_layers(
    layers: Mapping[QuantizedLayer, DType],
    facts: Mapping[str, Facts],
    *,
    ranges: Mapping[str, float],
    calibration: Calibration | None,
    method: str,
) -> list[Group]:
    """A range that the user gave comes before the samples. A layer with neither stays in floating point."""
    sharing: defaultdict[tuple[str, int, DType, object], list[QuantizedLayer]] = defaultdict(list)
    for layer, dtype in layers.items():
        sharing[layer.activation, layer.channel_axis, dtype, layer.node.graph].append(layer)
    groups, left_out = [], []
    for (name, axis, dtype, _), members in sharing.items():
        if name in ranges:
            activation = members[0].node.inputs[0]
            low = 0 if activation is not None and is_never_negative(activation, facts) else -ranges[name]
            groups.append(Group(tuple(members), encoding_of_range(low, ranges[name], dtype)))
        elif calibration is not None and (name, axis) in calibration.channels:
            threshold = calibration.histograms[name].threshold(method) if name in calibration.histograms else math.inf
            channels = calibration.channels[name, axis]
            encoding, noise = best_encoding(members, channels, threshold, dtype)
            groups.append(Group(tuple(members), encoding, channels, noise))
        else:
            left_out += members
    if left_out:
        _log.warning(
            "%d layer(s) stay in floating point because their input has no range, such as '%s', which reads '%s'.",
            *(len(left_out), node_name(left_out[0].node), left_out[0].activation),
        )
    return groups
