"""Loops and conditionals. TensorRT marks only their boundaries, so their bodies are found here."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from stoker.onnx.writing import value_info
from stoker.runtime.tensorrt import LayerType, LoopOutput, TripLimit

from .assembly import Assembler, Scope
from .lowering.shaping import BEFORE_THE_START
from .records import Construct, LayerRecord, NetworkError, TensorRecord, in_dependency_order

_ENTRIES = (LayerType.RECURRENCE, LayerType.ITERATOR, LayerType.CONDITIONAL_INPUT)
_EXITS = (LayerType.LOOP_OUTPUT, LayerType.CONDITIONAL_OUTPUT)


def steps_for(tensors: Iterable[TensorRecord]) -> list[LayerRecord | Construct]:
    """What must run to give the tensors, in order. A whole construct is one step, and the search ends at entries."""
    return in_dependency_order(_producers(tensors), lambda step: _producers(sources_of(step)))


def _producers(tensors: Iterable[TensorRecord]) -> list[LayerRecord | Construct]:
    layers = [tensor.producer for tensor in tensors if tensor.producer]
    return [layer.construct or layer for layer in layers if layer.kind not in _ENTRIES]


def sources_of(step: LayerRecord | Construct) -> list[TensorRecord]:
    """What a step reads from outside itself."""
    if isinstance(step, LayerRecord):
        return step.sources
    body, inner = _body(step, _inner_results(step))
    read = [tensor for layer in step.boundaries for tensor in layer.sources]
    return [tensor for tensor in read + [t for each in body for t in sources_of(each)] if tensor not in inner]


def results_of(step: LayerRecord | Construct) -> list[TensorRecord]:
    return step.outputs if isinstance(step, LayerRecord) else [layer.outputs[0] for layer in step.layers(*_EXITS)]


def _inner_results(construct: Construct) -> list[TensorRecord]:
    results = [layer.required_input(1) for layer in construct.layers(LayerType.RECURRENCE)]
    results += [tensor for layer in construct.layers(*_EXITS) for tensor in layer.sources]
    condition = trip_limit(construct, TripLimit.WHILE)
    return [*results, condition] if condition else results


def _body(
    construct: Construct, results: Iterable[TensorRecord]
) -> tuple[list[LayerRecord | Construct], set[TensorRecord]]:
    """The steps towards `results` that depend on the construct's entries, and the tensors that exist only inside."""
    inner = {layer.outputs[0] for layer in construct.layers(*_ENTRIES)}
    body = []
    for step in steps_for(results):
        if not inner.isdisjoint(sources_of(step)):
            body.append(step)
            inner.update(results_of(step))
    return body, inner


def trip_limit(loop: Construct, kind: TripLimit) -> TensorRecord | None:
    return next(
        (layer.inputs[0] for layer in loop.layers(LayerType.TRIP_LIMIT) if layer.settings["kind"] is kind), None
    )


def write_steps(assembler: Assembler, steps: Iterable[LayerRecord | Construct], scope: Scope) -> None:
    for step in steps:
        if isinstance(step, LayerRecord):
            assembler.write(step, scope)
            continue
        first = len(assembler.emit.nodes)
        assembler.emit.prefix = step.name
        results = (_write_loop if step.is_loop else _write_conditional)(assembler, step, scope)
        assembler.bind(results_of(step), results, first, scope)


def _compute(assembler: Assembler, construct: Construct, tensors: Sequence[TensorRecord], scope: Scope) -> list[str]:
    """Writes the part of the body that gives `tensors`, given a scope that holds the entries."""
    scope = dict(scope)
    write_steps(assembler, _body(construct, tensors)[0], scope)
    assembler.emit.prefix = construct.name
    # A subgraph's outputs must be distinct, and made inside it.
    return [assembler.emit.op("Identity", assembler.name_of(tensor, scope)) for tensor in tensors]


def _typed(assembler: Assembler, names: Sequence[str], tensors: Sequence[TensorRecord]) -> list[onnx.ValueInfoProto]:
    return [value_info(name, assembler.facts_of(each).dtype, None) for name, each in zip(names, tensors, strict=True)]


def _write_conditional(assembler: Assembler, conditional: Construct, scope: Scope) -> list[str]:
    conditions = conditional.layers(LayerType.CONDITION)
    if not conditions:
        raise NetworkError(f"Conditional '{conditional.name}' has no condition. Call set_condition().")
    entries = conditional.layers(LayerType.CONDITIONAL_INPUT)
    inner = scope | {layer.outputs[0]: assembler.name_of(layer.required_input(0), scope) for layer in entries}
    exits = conditional.layers(LayerType.CONDITIONAL_OUTPUT)
    branches = {}
    for index, branch in enumerate(("then_branch", "else_branch")):
        results = [layer.required_input(index) for layer in exits]
        with assembler.emit.subgraph() as nodes:
            names = _compute(assembler, conditional, results, inner)
        branches[branch] = onnx.helper.make_graph(nodes, branch, [], _typed(assembler, names, results))
    condition = assembler.name_of(conditions[0].required_input(0), scope)
    return assembler.emit.op_with_outputs(len(exits), "If", condition, **branches)


def _write_loop(assembler: Assembler, loop: Construct, scope: Scope) -> list[str]:
    emit = assembler.emit
    count, condition = trip_limit(loop, TripLimit.COUNT), trip_limit(loop, TripLimit.WHILE)
    if count is None and condition is None:
        raise NetworkError(f"Loop '{loop.name}' would never end. Call add_trip_limit().")
    recurrences = loop.layers(LayerType.RECURRENCE)
    carried = [layer.outputs[0] for layer in recurrences]
    exits = loop.layers(LayerType.LOOP_OUTPUT)
    stacked = [layer for layer in exits if layer.settings["kind"] is not LoopOutput.LAST_VALUE]
    results = [layer.required_input(1) for layer in recurrences] + [layer.required_input(0) for layer in stacked]

    def entered(iteration: str, values: Sequence[str]) -> Scope:
        items = {
            layer.outputs[0]: _item(assembler, layer, iteration, scope) for layer in loop.layers(LayerType.ITERATOR)
        }
        return scope | items | dict(zip(carried, values, strict=True))

    def goes_on(iteration: str, values: Sequence[str]) -> str:
        # TensorRT tests before an iteration, and ONNX after the one before. So the test is written twice.
        if condition is None:
            return emit.op("Identity", emit.constant(True, np.bool_))
        return emit.reshape(_compute(assembler, loop, [condition], entered(iteration, values))[0], [])

    initial = [assembler.name_of(layer.required_input(0), scope) for layer in recurrences]
    starts = goes_on(emit.constant(0), initial)
    with emit.subgraph() as nodes:
        iteration, current = emit.fresh("iteration"), [assembler.claim(tensor) for tensor in carried]
        names = _compute(assembler, loop, results, entered(iteration, current))
        # A recurrence keeps its shape, and saying so makes the loop's shapes known before it runs.
        for index, first in enumerate(initial):
            names[index] = emit.op("Reshape", names[index], emit.op("Shape", first), allowzero=1)
        again = goes_on(emit.op("Add", iteration, emit.constant(1)), names[: len(carried)])
    counters = [value_info(iteration, np.int64, []), value_info(emit.fresh("running"), np.bool_, [])]
    body = onnx.helper.make_graph(
        nodes,
        "body",
        counters + _typed(assembler, current, carried),
        [value_info(again, np.bool_, []), *_typed(assembler, names, results)],
    )
    trips = emit.reshape(emit.cast(assembler.operand(count, scope), np.int64), []) if count else None
    outputs = emit.op_with_outputs(len(results), "Loop", trips, starts, *initial, body=body)
    finals = dict(zip(carried, outputs, strict=False))
    stacks = dict(zip(stacked, outputs[len(carried) :], strict=True))
    return [
        _arranged(assembler, each, stacks[each], scope) if each in stacks else _last(each, finals) for each in exits
    ]


def _item(assembler: Assembler, iterator: LayerRecord, iteration: str, scope: Scope) -> str:
    emit, axis = assembler.emit, iterator.settings["axis"]
    sequence = assembler.name_of(iterator.required_input(0), scope)
    if iterator.construct and trip_limit(iterator.construct, TripLimit.WHILE):
        # The test that ends the loop looks one item ahead, which may be past the end.
        iteration = emit.op("Min", iteration, emit.op("Sub", emit.size(sequence, axis), emit.constant(1)))
    if iterator.settings["reverse"]:
        # It starts from the last item that the loop's count reaches, which may not be the last of all.
        count = trip_limit(iterator.construct, TripLimit.COUNT) if iterator.construct else None
        end = emit.reshape(emit.cast(assembler.operand(count, scope), np.int64), []) if count else None
        end = emit.op("Min", emit.size(sequence, axis), end) if end else emit.size(sequence, axis)
        iteration = emit.op("Sub", emit.op("Sub", end, emit.constant(1)), iteration)
    return emit.op("Gather", sequence, iteration, axis=axis)


def _last(layer: LayerRecord, finals: Scope) -> str:
    if layer.required_input(0) not in finals:
        raise NetworkError(f"Layer '{layer.name}' gives a LAST_VALUE, so its input must be a recurrence of its loop.")
    return finals[layer.required_input(0)]


def _arranged(assembler: Assembler, layer: LayerRecord, stack: str, scope: Scope) -> str:
    """ONNX stacks along a new first axis, in order, and only as far as the loop ran."""
    emit, axis, length = assembler.emit, layer.settings["axis"], layer.input(1)
    first_axis = emit.constant([0])
    if layer.settings["kind"] is LoopOutput.REVERSE:
        backwards = emit.constant([-1])
        stack = emit.op("Slice", stack, backwards, emit.constant([BEFORE_THE_START]), first_axis, backwards)
    if length is not None:
        wanted = emit.reshape(emit.cast(assembler.operand(length, scope), np.int64), [1])
        missing = emit.op("Sub", wanted, emit.op("Shape", stack, end=1))
        stack = emit.op("Pad", stack, emit.op("Concat", first_axis, missing, axis=0), None, first_axis)
    rank = len(assembler.facts_of(layer.outputs[0]).shape)
    return emit.op("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)]) if axis else stack
