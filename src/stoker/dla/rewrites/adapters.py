"""Cancelling the adapters between neighbouring rewritten layers, so that whole sections stay in the new form."""

from dataclasses import replace

from stoker.dla.network import RESHAPES, Network, PlanLayer, PlanTensor, live_layers
from stoker.dla.rewrites.draft import integers


def cancel_adapters(network: Network) -> Network:
    same: dict[PlanTensor | None, PlanTensor] = {}
    producer: dict[PlanTensor, PlanLayer] = {}
    layers = []
    for layer in network.layers:
        if any(tensor in same for tensor in layer.inputs):
            layer = replace(layer, inputs=tuple(same.get(tensor, tensor) for tensor in layer.inputs))
        layer = _merge_reshapes(layer, producer)
        if originals := _undone(layer, producer):
            # The layer itself stays for as long as an output of the model, or the body of a loop, reads it.
            same.update(zip(layer.outputs, originals, strict=True))
        producer.update(dict.fromkeys(layer.outputs, layer))
        layers.append(layer)
    return replace(network, layers=live_layers(layers, network.outputs))


def _plain_reshape(layer: PlanLayer) -> bool:
    # A pinned reshape, or one across the batch, stays a layer of its own.
    static = layer.op in RESHAPES and layer.x.static and layer.y.static
    return static and (layer.adapter or (not layer.pin and layer.x.shape[:1] == layer.y.shape[:1]))


def _merge_reshapes(layer: PlanLayer, producer: dict[PlanTensor, PlanLayer]) -> PlanLayer:
    if not _plain_reshape(layer):
        return layer
    origin, adapted = layer.x, layer.adapter
    while (earlier := producer.get(origin)) and _plain_reshape(earlier) and origin.shape != layer.y.shape:
        origin, adapted = earlier.x, adapted or earlier.adapter
    if not adapted or origin is layer.x:
        return layer
    shape = PlanTensor(f"{layer.name}/shape", integers(0).dtype, (layer.y.rank,), integers(layer.y.shape))
    return replace(layer, op="Reshape", inputs=(origin, shape), attributes={})


def _undone(layer: PlanLayer, producer: dict[PlanTensor, PlanLayer]) -> tuple[PlanTensor, ...] | None:
    """Earlier tensors that equal the outputs of `layer`."""
    if not layer.adapter:
        return None
    if layer.op == "Reshape" and layer.x.shape == layer.y.shape:
        return (layer.x,)
    earlier = producer.get(layer.x)
    if earlier is None or not earlier.adapter or (earlier.op, layer.op) not in (("Concat", "Split"), ("Cast", "Cast")):
        return None
    before, after = ([(tensor.shape, tensor.dtype) for tensor in side] for side in (earlier.operands, layer.outputs))
    return earlier.operands if before == after else None
