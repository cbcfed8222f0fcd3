"""The finished model of a network, as `stoker.build` takes it."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from stoker.onnx.writing import value_info
from stoker.runtime.tensorrt import DataType, LayerType, TensorFormat
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype
from stoker.runtime.tensorrt.layouts import Layout

from .assembly import Assembler, Scope, named_shape
from .constructs import steps_for, write_steps
from .emitter import Operand
from .implicit_batch import Batch
from .inference import facts_of
from .layouts import from_memory, to_memory
from .operators import DOMAIN
from .records import Facts, LayerRecord, Network, NetworkError, TensorRecord
from .scaling import bound_type, from_steps, to_steps

INNER_NAMES = "stoker.inner_names"
"""The key in a model's `meta` of what each input and output is called on the inner side of its conversion."""


def to_model(
    network: Network,
    pins: Mapping[LayerRecord, Mapping[str, str]] | None = None,
    peak_of: Callable[[TensorRecord], float] | None = None,
) -> ir.Model:
    """The layers that the outputs need. `pins` is further metadata for the nodes of a layer, such as its device.

    Without `peak_of`, which gives an INT8 tensor's range, this is the model to calibrate: nothing is scaled by a range,
    and every input is linear.
    """
    _check_boundary(network)
    assertions = [layer for layer in network.layers if layer.kind is LayerType.ASSERTION]
    steps = steps_for([*network.outputs, *(layer.required_input(0) for layer in assertions)])
    if network.max_batch_size > 1:  # Its stand-ins for tensors must not stay among the caller's facts.
        network = copy.copy(network)
        network.facts = dict(network.facts)
    assembler = Assembler(network, network.layers, partial(facts_of, network), pins, peak_of)
    scope: Scope = {}
    inputs = [_write_input(assembler, tensor, scope) for tensor in network.inputs]
    batch = Batch(assembler, steps, scope) if network.max_batch_size > 1 else None
    # An output that is converted, repeated or guarded hands its name on to the result.
    guarded = network.outputs[0] if assertions else None
    names = {
        each: assembler.claim(each)
        for each in network.outputs
        if each is guarded
        or bound_type(network, each)
        or each.format is not TensorFormat.LINEAR
        or (batch and each not in batch.tensors)
    }
    if batch:
        batch.write()
    else:
        write_steps(assembler, steps, scope)
    outputs = []
    for tensor in network.outputs:
        if tensor not in names and tensor.producer and tensor.producer.node and not _has_facts(network, tensor):
            # Its rank varies, or the model has a problem that the build will name.
            outputs.append(onnx.ValueInfoProto(name=assembler.name_of(tensor, scope)))
            continue
        facts = _output_facts(network, tensor)
        assembler.emit.prefix = tensor.name
        name = batch.repeated(tensor) if batch else assembler.name_of(tensor, scope)
        if tensor in names:
            result = _bound_output(assembler, tensor, Operand(name, facts))
            for assertion in assertions if tensor is guarded else ():
                result = _guard(assembler, assertion, result, scope)
            name = names[tensor]
            assembler.emit.nodes.append(onnx.helper.make_node("Identity", [str(result)], [name]))
        outputs.append(value_info(name, *_as_bound(assembler, tensor, facts)[:2]))
    model = assembler.finish(inputs, outputs)
    model.meta[INNER_NAMES] = {each.name: scope[each] for each in (*network.inputs, *network.outputs) if each in scope}
    return model


def _check_boundary(network: Network) -> None:
    if not network.outputs:
        raise NetworkError("The network has no output. Call mark_output(), or check that parsing succeeded.")
    for name, count in Counter(tensor.name for tensor in {*network.inputs, *network.outputs}).items():
        if count > 1:
            raise NetworkError(f"{count} of the network's inputs and outputs are named '{name}'. Rename all but one.")


def _as_bound(
    assembler: Assembler, tensor: TensorRecord, facts: Facts
) -> tuple[np.dtype[np.generic], list[int | str | None], Layout, float | None]:
    """An input or output in the caller's memory: its type, its shape there, its layout, and any INT8 range."""
    network, peak_of = assembler.network, assembler.peak_of
    bound, shape, peak = bound_type(network, tensor), named_shape(tensor, facts), None
    if bound is DataType.INT8 and facts.dtype.kind not in "biu":
        bound, peak = (bound, peak_of(tensor)) if peak_of else (DataType.FLOAT, None)
    if len(shape) < tensor.layout.from_end:
        raise NetworkError(f"'{tensor.name}' has {len(shape)} axes, too few for {tensor.format}. Allow LINEAR.")
    if tensor.is_vectorised and not isinstance(shape[-tensor.layout.from_end], int):
        raise NetworkError(f"'{tensor.name}' has no fixed number of channels, as {tensor.format} needs. Allow LINEAR.")
    if network.max_batch_size > 1 and not (tensor.is_broadcast and tensor in network.inputs):
        shape.insert(0, "batch")
    layout = tensor.layout if peak_of else Layout()
    return to_numpy_dtype(bound) if bound else facts.dtype, list(layout.stored(shape)), layout, peak


def _write_input(assembler: Assembler, tensor: TensorRecord, scope: Scope) -> onnx.ValueInfoProto:
    emit, facts = assembler.emit, assembler.facts_of(tensor)
    dtype, shape, layout, peak = _as_bound(assembler, tensor, facts)
    name = value = assembler.claim(tensor)
    emit.prefix = tensor.name
    value = from_memory(emit, value, layout, len(shape), facts)
    if peak is not None:
        value = from_steps(emit, emit.cast(value, np.float32), peak)
    scope[tensor] = value if facts.dtype == (dtype if peak is None else np.float32) else emit.cast(value, facts.dtype)
    return value_info(name, dtype, shape)


def _bound_output(assembler: Assembler, tensor: TensorRecord, value: Operand) -> str:
    emit = assembler.emit
    facts = _output_facts(assembler.network, tensor)
    dtype, shape, layout, peak = _as_bound(assembler, tensor, facts)
    result = emit.cast(value if peak is None else to_steps(emit, value, peak), dtype)
    return to_memory(emit, result, layout, len(shape), facts)


def _output_facts(network: Network, tensor: TensorRecord) -> Facts:
    return tensor.declared if tensor.declared and not network.edited else facts_of(network, tensor)


def _has_facts(network: Network, tensor: TensorRecord) -> bool:
    try:
        _output_facts(network, tensor)
    except NetworkError:
        return False
    return True


def _guard(assembler: Assembler, assertion: LayerRecord, value: str, scope: Scope) -> str:
    """`value`, unless the assertion fails."""
    emit, condition = assembler.emit, assembler.operand(assertion.required_input(0), scope)
    emit.prefix, message = assertion.name, f"an assertion failed: {assertion.settings['message']}"
    if condition.constant is not None and not condition.constant.all():
        raise NetworkError(f"An assertion is always false. {assertion.name}: {assertion.settings['message']}")
    holds = emit.op("Cast", emit.op("ReduceMin", emit.cast(condition, np.int32), keepdims=0), to=onnx.TensorProto.BOOL)
    return emit.op("Assert", value, holds, domain=DOMAIN, message=message)
