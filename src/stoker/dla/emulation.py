"""A model that computes in the DLA's number formats, so that an engine here shows what accuracy to expect there."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir

from stoker.dla.network import DLA, PlanLayer, PlanTensor
from stoker.dla.partition import Partition
from stoker.dla.scales import STEPS, runs_in_int8
from stoker.dla.source import DEVICE_PIN
from stoker.dla.writing import to_model

NOTICE = (
    "The layers placed on the DLA are emulated in its number formats. Nothing runs on a DLA, the results are not "
    "bit-identical to one's, and their times are not a DLA's."
)
# What the DLA applies to a convolution's result before it rounds it.
_FUSED_AFTER_CONV = frozenset({"Relu", "Clip", "LeakyRelu", "PRelu", "BatchNormalization", "Add"})


def emulating_model(placed: Partition, ranges: Mapping[str, float] | None) -> onnx_ir.Model:
    """With `ranges`, the DLA's layers are in INT8 where they can be. Their nodes carry the device as a pin."""
    network = placed.network
    on_dla = {layer for layer in network.layers if placed.device(layer) == DLA}
    in_int8 = {layer for layer in on_dla if ranges is not None and runs_in_int8(layer, ranges)}
    layers: list[PlanLayer] = []
    pins: dict[str, dict[str, str]] = {}
    rounded: dict[PlanTensor, PlanTensor] = {}

    def stays_inside(layer: PlanLayer) -> bool:
        readers = network.after(layer)
        continues = layer.op == "Conv" or (layer.op in ("BatchNormalization", "Add") and layer.y.size > 1)
        is_fused = continues and len(readers) == 1 and readers[0].op in _FUSED_AFTER_CONV and readers[0] in in_int8
        return is_fused and layer.y not in network.outputs

    def add_rounding(owner: PlanLayer, source: PlanTensor, result: PlanTensor, name: str) -> None:
        assert ranges is not None
        steps = _rounding(owner, source, result, ranges[name], f"{owner.name}/int8 of {name}")
        layers.extend(steps)
        pins.update({step.name: {DEVICE_PIN: DLA} for step in steps})

    for layer in network.layers:
        if layer not in in_int8:
            layers.append(layer)
            pins[layer.name] = {DEVICE_PIN: DLA, "stoker.precision": "fp16"} if layer in on_dla else {}
            continue
        for x in layer.variables:
            if x not in rounded and x.dtype.kind == "f":
                rounded[x] = replace(x, name=f"{x.name}/int8")
                add_rounding(layer, x, rounded[x], x.name)
        inputs = [x and rounded.get(x, x) for x in layer.inputs]
        if layer.op in ("Conv", "ConvTranspose") and inputs[1] is not None and inputs[1].constant is not None:
            inputs[1] = _rounded_weights(inputs[1], int(layer.op == "ConvTranspose"))
        leaving = [] if stays_inside(layer) else [y for y in layer.outputs if y.dtype.kind == "f"]
        exact = {y: replace(y, name=f"{y.name}/exact") for y in leaving}
        layers.append(replace(layer, inputs=tuple(inputs), outputs=tuple(exact.get(y, y) for y in layer.outputs)))
        pins[layer.name] = {DEVICE_PIN: DLA, "stoker.precision": "fp32"}
        for y in leaving:
            add_rounding(layer, exact[y], y, y.name)
        rounded.update({y: y for y in layer.outputs})
    model = onnx_ir.from_proto(to_model(replace(network, layers=tuple(layers))))
    for node in model.graph:
        node.metadata_props.update(pins.get(node.name or "", {}))
    return model


def _rounding(owner: PlanLayer, source: PlanTensor, result: PlanTensor, peak: float, name: str) -> list[PlanLayer]:
    """Q/DQ with one symmetric scale."""
    scale = PlanTensor(f"{name}/scale", source.dtype, (), np.array(peak / STEPS, source.dtype))
    zero = PlanTensor(f"{name}/zero", np.dtype(np.int8), (), np.zeros((), np.int8))
    codes = PlanTensor(f"{name}/codes", zero.dtype, source.sizes)
    return [
        PlanLayer(f"{name}/{op}", op, (x, scale, zero), (y,), {}, owner.opset, owner.source)
        for op, x, y in (("QuantizeLinear", source, codes), ("DequantizeLinear", codes, result))
    ]


def _rounded_weights(weights: PlanTensor, axis: int) -> PlanTensor:
    """Weights have a scale for each output channel."""
    values = weights.constant
    assert values is not None
    peaks = np.abs(values).max(tuple(other for other in range(values.ndim) if other != axis), keepdims=True)
    step = np.where(peaks > 0, peaks / STEPS, 1)
    return replace(weights, name=f"{weights.name}/int8", constant=(np.rint(values / step) * step).astype(values.dtype))
