"""The finished model of a network, as `stoker.build` takes it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from stoker.runtime.tensorrt import LayerType
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype

from .assembly import Assembler, Scope, named_shape
from .constructs import steps_for, write_steps
from .emitter import Operand, value_info
from .inference import facts_of
from .operators import DOMAIN
from .records import Facts, LayerRecord, Network, NetworkError, TensorRecord


def to_model(network: Network, pins: Mapping[LayerRecord, Mapping[str, str]] | None = None) -> ir.Model:
    """The layers that the outputs need. `pins` is further metadata for the nodes of a layer, such as its device."""
    _check_boundary(network)
    assertions = [layer for layer in network.layers if layer.kind is LayerType.ASSERTION]
    steps = steps_for([*network.outputs, *(layer.required_input(0) for layer in assertions)])
    assembler = Assembler(network, network.layers, partial(facts_of, network), pins)
    scope: Scope = {}
    inputs = [_write_input(assembler, tensor, scope) for tensor in network.inputs]
    # An output that is converted or guarded hands its name on to the result.
    guarded = network.outputs[0] if assertions else None
    names = {each: assembler.claim(each) for each in network.outputs if each is guarded or each.boundary_type}
    write_steps(assembler, steps, scope)
    outputs = []
    for tensor in network.outputs:
        if tensor not in names and tensor.producer and tensor.producer.node and not _has_facts(network, tensor):
            # Its rank varies, or the model has a problem that the build will name.
            outputs.append(onnx.ValueInfoProto(name=assembler.name_of(tensor, scope)))
            continue
        facts = _output_facts(network, tensor)
        dtype = to_numpy_dtype(tensor.boundary_type) if tensor.boundary_type else facts.dtype
        name = assembler.name_of(tensor, scope)
        if tensor in names:
            assembler.emit.prefix = tensor.name
            result = assembler.emit.cast(Operand(name, facts), dtype)
            for assertion in assertions if tensor is guarded else ():
                result = _guard(assembler, assertion, result, scope)
            name = names[tensor]
            assembler.emit.nodes.append(onnx.helper.make_node("Identity", [str(result)], [name]))
        outputs.append(value_info(name, dtype, named_shape(tensor, facts)))
    return assembler.finish(inputs, outputs)


def _check_boundary(network: Network) -> None:
    if not network.outputs:
        raise NetworkError("The network has no output. Call mark_output(), or check that parsing succeeded.")
    for name, count in Counter(tensor.name for tensor in {*network.inputs, *network.outputs}).items():
        if count > 1:
            raise NetworkError(f"{count} of the network's inputs and outputs are named '{name}'. Rename all but one.")


def _write_input(assembler: Assembler, tensor: TensorRecord, scope: Scope) -> onnx.ValueInfoProto:
    declared = assembler.declare(tensor, scope)
    facts = assembler.facts_of(tensor)
    if tensor.boundary_type is None or to_numpy_dtype(tensor.boundary_type) == facts.dtype:
        return declared
    assembler.emit.prefix = tensor.name
    scope[tensor] = assembler.emit.cast(declared.name, facts.dtype)
    return value_info(declared.name, to_numpy_dtype(tensor.boundary_type), named_shape(tensor, facts))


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
