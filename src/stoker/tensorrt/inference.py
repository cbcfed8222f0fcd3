"""The types and shapes of a network's tensors, worked out on demand and kept until an edit affects them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import onnx_ir as ir

from stoker.onnx import trial
from stoker.onnx.importer import survey
from stoker.runtime import StokerError
from stoker.runtime.tensorrt import Dims, LayerType, LoopOutput, TripLimit

from .assembly import Assembler, Scope
from .constructs import trip_limit
from .records import Construct, Facts, LayerRecord, Network, NetworkError, TensorRecord, in_dependency_order
from .scaling import is_scaled

# Larger constants cannot be shapes or axes, so inference has no use for their values.
_SMALL = 64


def facts_of(network: Network, tensor: TensorRecord) -> Facts:
    if tensor not in network.facts:
        _infer_up_to(network, tensor)
    facts = network.facts[tensor]
    if facts is None:
        raise NetworkError(f"The type and rank of tensor '{tensor.name}' cannot be worked out before a run.")
    return facts


def _infer_up_to(network: Network, tensor: TensorRecord) -> None:
    def pending(tensors: Sequence[TensorRecord]) -> list[LayerRecord]:
        for each in tensors:
            if each.producer is None and each not in network.facts:
                network.facts[each] = _given(network, each)
        return [each.producer for each in tensors if each.producer and each not in network.facts]

    roots = pending([tensor])
    if roots and roots[0].node is not None:
        # Scripts walk over every layer, and one pass over the whole model is much cheaper than a pass for each.
        roots = pending([each for layer in network.layers if layer.node is not None for each in layer.outputs])
    layers = in_dependency_order(roots, lambda layer: pending(_deciding_inputs(layer)))
    for is_parsed, run in groupby(layers, key=lambda layer: layer.node is not None):
        for group in [list(run)] if is_parsed else [[layer] for layer in run]:
            if group[0].construct is None:
                _infer_together(network, group)
            else:
                network.facts[group[0].outputs[0]] = _across_boundary(network, group[0], group[0].construct)


def _given(network: Network, tensor: TensorRecord) -> Facts | None:
    if tensor.declared and is_scaled(network, tensor):
        return replace(tensor.declared, dtype=np.dtype(np.float32))
    if tensor.declared and tensor.weights is not None and tensor.weights.size <= _SMALL:
        return replace(tensor.declared, constant=tensor.weights.numpy())
    return tensor.declared


def _deciding_inputs(layer: LayerRecord) -> list[TensorRecord]:
    if layer.kind is LayerType.LOOP_OUTPUT and layer.construct:
        count = trip_limit(layer.construct, TripLimit.COUNT)
        return [*layer.sources, count] if count else layer.sources
    return layer.sources[:1] if layer.kind is LayerType.RECURRENCE else layer.sources


def _across_boundary(network: Network, layer: LayerRecord, construct: Construct) -> Facts:
    source = facts_of(network, layer.required_input(0))
    shape, axis = list(source.shape), layer.settings.get("axis", 0)
    stacks = layer.kind is LayerType.LOOP_OUTPUT and layer.settings["kind"] is not LoopOutput.LAST_VALUE
    if (stacks or layer.kind is LayerType.ITERATOR) and not 0 <= axis < len(shape) + stacks:
        raise NetworkError(f"Layer '{layer.name}' has no axis {axis}: its input has {len(shape)} axes.")
    if layer.kind is LayerType.ITERATOR:
        del shape[axis]
    elif stacks:
        counted = None if trip_limit(construct, TripLimit.WHILE) else trip_limit(construct, TripLimit.COUNT)
        length = layer.input(1) or counted
        known = facts_of(network, length).constant if length else None
        shape.insert(axis, None if known is None else int(known.item()))
    elif layer.kind is LayerType.CONDITIONAL_OUTPUT:
        other = facts_of(network, layer.required_input(1))
        if (other.dtype, len(other.shape)) != (source.dtype, len(shape)):
            raise NetworkError(f"The two branches of layer '{layer.name}' differ in type or in rank.")
        shape = [size if size == rival else None for size, rival in zip(shape, other.shape, strict=True)]
    return Facts(source.dtype, tuple(shape), None)


def _infer_together(network: Network, layers: list[LayerRecord]) -> None:
    """Infers the outputs of layers whose other inputs are known, from a model of these layers alone."""

    def shape_arithmetic(layer: LayerRecord) -> list[LayerRecord]:
        # Small constants and shapes say more through the layers that make them than their own types and shapes do.
        small = [each for each in layer.sources if each.producer in wanted or _may_be_a_shape(network.facts.get(each))]
        producers = [each.producer for each in small if each.producer and each.producer.construct is None]
        # Next to a layer built by hand, parsed nodes would change opset, which needs the very facts that are sought.
        return [each for each in producers if each.node is not None or layers[0].node is None]

    wanted = set(layers)
    included = in_dependency_order(layers, shape_arithmetic)
    assembler = Assembler(network, included, partial(facts_of, network))
    scope: Scope = {}
    inputs = []
    for layer in included:
        for tensor in layer.sources:
            if tensor in scope or tensor.weights is not None:
                continue
            if (known := facts_of(network, tensor).constant) is not None:
                scope[tensor] = assembler.emit.constant(known, known.dtype)
            else:
                inputs.append(assembler.declare(tensor, scope))
        assembler.write(layer, scope)
    results = [tensor for layer in layers for tensor in layer.outputs]
    model = assembler.finish(inputs, [])
    found = _trial(model, is_parsed=layers[0].node is not None)
    network.facts.update({tensor: found.get(scope[tensor]) or _as_declared(network, tensor) for tensor in results})


def _as_declared(network: Network, tensor: TensorRecord) -> Facts | None:
    """What a parsed model says of its output. Edits may have changed its sizes."""
    if tensor.declared and network.edited:
        return replace(tensor.declared, shape=(None,) * len(tensor.declared.shape))
    return tensor.declared


def _may_be_a_shape(facts: Facts | None) -> bool:
    if facts is None or len(facts.shape) > 1:
        return False
    is_short = all(size is not None and size <= Dims.MAX_DIMS for size in facts.shape)
    return is_short and (facts.dtype.kind in "ib" or facts.constant is not None)


def _trial(model: ir.Model, *, is_parsed: bool) -> dict[str, Facts]:
    """A problem in a parsed model leaves some facts unknown, and is the build's to report."""
    try:
        found = survey(model, {})
    except StokerError as error:
        raise NetworkError(str(error)) from error
    if found.problems and not is_parsed:
        raise NetworkError(str(found.problems[0]))
    return {
        name: facts if facts.constant is None or facts.constant.size <= _SMALL else replace(facts, constant=None)
        for name, facts in trial.facts_of(found).items()
    }
