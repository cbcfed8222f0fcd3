"""INT8 on the DLA: one symmetric range for each tensor, and the rules that tie ranges together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stoker.dla.network import DLA, RESHAPES, Network, PlanLayer, PlanTensor, live_layers
from stoker.dla.partition import Partition
from stoker.quantize.joins import JOINS, MOST_RATIO, SUMS, Step, mixed_tensors

STEPS = 127
FUSED = float(STEPS)
"""A scale of 1 between a convolution and an addition means "none", and lets the DLA fuse the two."""

_CARRIERS = RESHAPES | {"Pad", "Transpose", "MaxPool", "AveragePool", "Relu", "Slice", "Split", "Resize", "Identity"}
_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalMaxPool"})
_ELEMENTWISE = SUMS | {"Mul"}
_GATES = frozenset({"Sigmoid", "HardSigmoid", "Tanh"})
_GATE_BEND = 4
"""Beyond this magnitude of its input, a gate is nearly flat."""
_MOST_GATE_RATIO = 2
"""A gate's rounding is multiplied by what it gates, so it can spare fewer of its steps than other tensors can."""
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN"})


@dataclass(frozen=True)
class Scales:
    ranges: Mapping[str, float]
    withheld: Mapping[str, str]
    """The tensors that get no scale, so that the layers around them run in FP16, each with the reason."""


def _range_of(quantize: PlanLayer, dequantize: PlanLayer) -> float | None:
    """The largest magnitude that survives a pair of nodes with one scale."""
    scale, zero = dequantize.constant(1), dequantize.constant(2)
    if quantize.op != "QuantizeLinear" or scale is None or scale.size != 1 or quantize.y.dtype.name[-4:] != "int8":
        return None
    centre = 0 if zero is None else int(zero.item())
    return float(scale.item()) * max(
        np.iinfo(quantize.y.dtype).max - centre, centre - np.iinfo(quantize.y.dtype).min - 1
    )


def without_quantization(network: Network) -> Network:
    """The DLA takes no Q/DQ nodes, so each pair gives way to a range. Those of weights have been folded."""
    merged: dict[PlanTensor, PlanTensor] = {}
    peaks: dict[PlanTensor, float] = {}
    dropped = set()
    for layer in network.layers:
        quantize = network.producer.get(layer.x) if layer.op == "DequantizeLinear" else None
        peak = None if quantize is None else _range_of(quantize, layer)
        if quantize is None or peak is None:
            continue
        source = merged.get(quantize.x, quantize.x)
        if layer.y not in network.outputs:
            merged[layer.y] = source
        elif source in network.producer and source not in network.outputs:
            merged[source] = layer.y  # An output keeps its name.
        else:
            continue
        peaks[source] = max(peak, peaks.get(source, 0.0))
        dropped.add(layer)

    def final(tensor: PlanTensor) -> PlanTensor:
        return final(merged[tensor]) if tensor in merged else tensor

    layers = (
        replace(layer, inputs=tuple(x and final(x) for x in layer.inputs), outputs=tuple(map(final, layer.outputs)))
        for layer in network.layers
        if layer not in dropped
    )
    ranges = {final(tensor).name: peak for tensor, peak in peaks.items()}
    return replace(network, layers=live_layers(layers, network.outputs), ranges=ranges)


def _floats(tensors: tuple[PlanTensor, ...]) -> list[str]:
    return [tensor.name for tensor in tensors if tensor.dtype.kind == "f"]


def _carried(network: Network, given: Mapping[str, float]) -> dict[str, float]:
    """Ranges for the tensors that have none, from their neighbours across layers that do not compute."""
    ranges, final = dict(given), _final_layers(network)
    for layer in (*network.layers, *reversed(network.layers), *network.layers):
        inputs, outputs = _floats(layer.variables), _floats(layer.outputs)
        known = [ranges[name] for name in inputs + outputs if name in ranges]
        if layer.op in ("Sigmoid", "Tanh"):
            ranges.setdefault(layer.y.name, 1.0)
        elif layer.op == "Concat" and set(inputs) - ranges.keys() and (layer in final or layer.y.name not in ranges):
            # One part's range says nothing of another's, and in an output the parts are often of different kinds.
            ranges.pop(layer.y.name, None)
        elif known and layer.op in _CARRIERS | {"Concat", "Clip", "LeakyRelu"}:
            ranges.update({name: max(known) for name in inputs + outputs if name not in ranges})
    return ranges


def _sums_channels(layer: PlanLayer) -> bool:
    """A depthwise convolution does not, nor one that a rewrite wrote to move data."""
    weights = layer.constant(1) if layer.op == "Conv" else None
    if weights is None:
        return layer.op in _PRODUCTS
    return int(np.count_nonzero(weights.reshape(*weights.shape[:2], -1).any(2))) > len(weights)


def _final_layers(network: Network, sums: int = 0) -> set[PlanLayer]:
    """Those whose channels reach an output one by one, or through at most so many layers that sum over them."""
    after, found = dict.fromkeys(network.outputs, 0), set()
    for layer in reversed(network.layers):
        if (count := min((after.get(y, sums + 1) for y in layer.outputs), default=sums + 1)) <= sums:
            found.add(layer)
            count += _sums_channels(layer)
            after |= {x: min(count, after.get(x, count)) for x in layer.variables}
    return found


def _gains(layer: PlanLayer) -> list[float]:
    """By how much a layer scales each channel of its result."""
    constants = [x.constant for x in layer.operands if x.constant is not None and x.dtype.kind == "f"]
    if layer.op == "Conv" and (weights := layer.constant(1)) is not None:
        return [float(np.linalg.norm(each)) for each in weights]
    if layer.op in ("Mul", "Div") and constants:
        return [float(gain) for gain in np.unique(np.abs(constants[0]))]
    return []


def _adds_positions(layer: PlanLayer) -> bool:
    """A constant that varies from place to place is a grid or anchors. A bias varies only with the channel."""
    for constant in (x.constant for x in layer.operands if layer.op in SUMS and x.constant is not None):
        varying = [axis for axis in range(-constant.ndim, 0) if np.any(np.diff(constant, axis=axis))]
        if len(varying) > 1 or (varying and len(layer.y.shape) > 3 and varying[0] > 1 - len(layer.y.shape)):
            return True
    return False


def _detection_head(network: Network) -> dict[str, str]:
    """The results of a detector's last three convolutions and of its decoding, each with the reason to withhold it.

    Objects are a head's rarest and largest activations, so a range from samples clips them and lowers their scores.
    """
    final = _final_layers(network)
    if not (decoder := next((x for x in network.layers if x in final and _adds_positions(x)), None)):
        return {}
    head = _final_layers(network, sums=2)
    reason = f"'{decoder.source}' decodes boxes, and one byte is too coarse for them and their scores"
    return {name: reason for layer in network.layers if layer in head for name in _floats(layer.outputs)}


def _mixed(network: Network, ranges: Mapping[str, float]) -> dict[str, str]:
    final, steps, peaks = _final_layers(network), [], dict(ranges)
    for layer in network.layers:
        is_final = layer in final and not _sums_channels(layer)
        parts = layer.operands if is_final and layer.op in JOINS else layer.variables
        peaks |= {x.name: float(np.abs(x.constant).max(initial=0)) for x in parts if x.constant is not None}
        # A last convolution may give boxes and scores at once, but what is mixed in its input ends there.
        inputs = [] if _sums_channels(layer) else _floats(parts)
        gains = _gains(layer) if layer in final else []
        op = "Identity" if layer.op == "Conv" and inputs else layer.op
        steps.append(Step(layer.source, op, inputs, _floats(layer.outputs), layer in final, gains))
    return mixed_tensors(steps, peaks)


def _tied(layers: Iterable[PlanLayer], given: Mapping[str, float]) -> dict[str, float]:
    """In INT8 a pool, a concatenation and the operands of an element-wise layer each use one range, the largest."""
    ranges, ties = dict(given), []
    for layer in layers:
        if layer.op in _POOLS | _ELEMENTWISE | {"Concat"} and runs_in_int8(layer, ranges):
            ties.append(_floats(layer.variables if layer.op in _ELEMENTWISE else layer.variables + layer.outputs))
    while uneven := [tie for tie in ties if len({ranges[name] for name in tie}) > 1]:
        for tie in uneven:
            ranges.update(dict.fromkeys(tie, max(ranges[name] for name in tie)))
    return ranges


def conformed(placed: Partition, given: Mapping[str, float]) -> Scales:
    """The ranges that the DLA accepts, without those that would leave a tensor or a part of one only a few steps."""
    network = placed.network
    on_dla = [layer for layer in network.layers if placed.device(layer) == DLA]
    fusing = [x for x in on_dla if x.op == "Conv" and [after.op for after in network.after(x)] == ["Add"]]
    unscaled = {layer.y.name for layer in fusing if given.get(layer.y.name) == FUSED}
    own = _carried(network, {name: peak for name, peak in given.items() if name not in unscaled})
    withheld = {
        name: f"'{join}' joins values of very different ranges, and one scale would wipe out the small ones"
        for name, join in _mixed(network, own).items()
    }
    withheld |= {
        layer.x.name: f"'{layer.x.name}' has too wide a range for the few units in which '{layer.source}' bends"
        for layer in network.layers
        if layer.op in _GATES and own.get(layer.x.name, 0) > MOST_RATIO * _GATE_BEND
    }
    withheld |= _detection_head(network)
    # What is only added to something larger loses no more than the sum does.
    exposed = {name for layer in network.layers if layer.op not in SUMS for name in _floats(layer.variables)}
    exposed.update(tensor.name for tensor in network.outputs)
    gates = {layer.y.name for layer in network.layers if layer.op in _GATES}
    allowed = {name: own[name] * (_MOST_GATE_RATIO if name in gates else MOST_RATIO) for name in exposed & own.keys()}
    while True:
        ranges = _tied(on_dla, {name: peak for name, peak in own.items() if name not in withheld})
        crushed = [name for name, peak in ranges.items() if 0 < allowed.get(name, 0) < peak]
        if not crushed:
            break
        withheld |= {name: f"'{name}' would have to share the scale of a far larger tensor" for name in crushed}
    for layer in fusing:
        fused = {layer.y.name: FUSED}
        if layer.y.name not in own and runs_in_int8(network.after(layer)[0], ranges | fused):
            ranges |= fused
    names = _floats((*network.inputs, *(tensor for layer in network.layers for tensor in layer.outputs)))
    # A tensor that was all zeros still needs a scale to divide by.
    return Scales({name: ranges[name] or 1.0 for name in names if name in ranges}, withheld)


def kept_in_fp16(layer: PlanLayer, scales: Scales) -> str | None:
    """Why a layer is kept out of INT8 for the sake of accuracy, if it is."""
    return next((scales.withheld[x.name] for x in layer.outputs + layer.variables if x.name in scales.withheld), None)


def runs_in_int8(layer: PlanLayer, ranges: Mapping[str, float]) -> bool:
    """The DLA raises some operations to FP16, and any layer that lacks a scale."""
    has_scales = all(name in ranges for name in _floats(layer.variables + layer.outputs))
    return has_scales and layer.op not in ("Sigmoid", "Tanh", "LRN")
