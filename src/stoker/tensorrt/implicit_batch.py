"""Implicit batch, as in TensorRT 7 and 8: a network's shapes are those of one row, and each run says how many it has.

A tensor that differs between rows gets the batch as its first axis. Constants, and what follows from them, do not.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stoker.onnx.writing import value_info
from stoker.runtime.tensorrt import FillOperation, GatherMode, LayerType, MatrixOperation

from .assembly import Assembler, Scope
from .constructs import results_of, sources_of, write_steps
from .emitter import Operand
from .plugin_layers import lacks_batch_axis
from .records import Construct, Facts, LayerRecord, NetworkError, TensorRecord

_BROADCASTING = (
    LayerType.ACTIVATION,
    LayerType.CAST,
    LayerType.ELEMENTWISE,
    LayerType.IDENTITY,
    LayerType.PARAMETRIC_RELU,
    LayerType.SELECT,
    LayerType.UNARY,
)
_RANDOM = (FillOperation.RANDOM_UNIFORM, FillOperation.RANDOM_NORMAL)
_ON_LAST_AXES = (
    LayerType.CONVOLUTION,
    LayerType.DECONVOLUTION,
    LayerType.FULLY_CONNECTED,
    LayerType.LRN,
    LayerType.PADDING,
    LayerType.POOLING,
)


class Batch:
    """Writes steps for all rows. `scope` must hold the network's inputs, with the batch axis where they have one."""

    def __init__(self, assembler: Assembler, steps: Sequence[LayerRecord | Construct], scope: Scope) -> None:
        self._assembler, self._steps, self._scope = assembler, steps, scope
        inputs = [tensor for tensor in assembler.network.inputs if not tensor.is_broadcast]
        if not inputs:
            raise NetworkError("An implicit batch needs an input that is not broadcast across it.")
        assembler.emit.prefix = "batch"
        self._size = assembler.emit.op("Shape", scope[inputs[0]], end=1)
        self.tensors = set(inputs)
        for step in steps:
            if self._differs_by_row(step):
                self.tensors.update(results_of(step))

    def _differs_by_row(self, step: LayerRecord | Construct) -> bool:
        if isinstance(step, LayerRecord) and step.kind is LayerType.SHAPE:
            return False
        is_random = isinstance(step, LayerRecord) and step.settings.get("operation") in _RANDOM
        return is_random or not self.tensors.isdisjoint(sources_of(step))

    def write(self) -> None:
        for step in self._steps:
            if self.tensors.isdisjoint([*sources_of(step), *results_of(step)]):
                write_steps(self._assembler, [step], self._scope)
                continue
            self._assembler.emit.prefix = step.name
            shapes = [self._row_shape(tensor) for tensor in results_of(step)]
            if isinstance(step, LayerRecord) and (widened := self._widened(step)) is not None:
                self._assembler.write(widened, self._scope)
            else:
                self._write_row_by_row(step, shapes)

    def repeated(self, tensor: TensorRecord) -> str:
        """The tensor with a batch axis, whether or not its rows differ."""
        name = self._assembler.name_of(tensor, self._scope)
        if tensor in self.tensors:
            return name
        return self._assembler.emit.op("Expand", name, self._whole_shape(self._row_shape(tensor)))

    def _row_shape(self, tensor: TensorRecord) -> list[int]:
        shape = self._assembler.facts_of(tensor).shape
        if None in shape:
            raise NetworkError(
                f"The size of '{tensor.name}' is not fixed, as an implicit batch needs it to be. "
                "Leave max_batch_size at 1, or create the network with EXPLICIT_BATCH."
            )
        return [size or 0 for size in shape]

    def _whole_shape(self, row: Sequence[int]) -> str:
        return self._assembler.emit.op("Concat", self._size, self._assembler.emit.constant(row), axis=0)

    def _widened(self, layer: LayerRecord) -> LayerRecord | None:
        """The layer that does to the whole batch what this one does to a row, if there is one."""
        operands = [self._assembler.operand(tensor, self._scope) for tensor in layer.sources]
        found = _for_whole_batch(layer, operands, [tensor in self.tensors for tensor in layer.sources])
        if found is None:
            return None
        changes, repeats = found
        inputs = [
            self._with_batch(each) if each and (repeats or each in self.tensors) else each for each in layer.inputs
        ]
        return replace(layer, inputs=inputs, settings=layer.settings | changes)

    def _with_batch(self, tensor: TensorRecord) -> TensorRecord:
        facts = self._assembler.facts_of(tensor)
        whole = TensorRecord(tensor.name, declared=Facts(facts.dtype, (None, *facts.shape), None))
        self._scope[whole] = self.repeated(tensor)
        return whole

    def _write_row_by_row(self, step: LayerRecord | Construct, shapes: Sequence[Sequence[int]]) -> None:
        assembler, emit, results = self._assembler, self._assembler.emit, results_of(step)
        names = [assembler.claim(tensor) for tensor in results]
        with emit.subgraph() as nodes:
            row, running = emit.fresh("row"), emit.fresh("running")
            batched = [tensor for tensor in dict.fromkeys(sources_of(step)) if tensor in self.tensors]
            scope = self._scope | {tensor: emit.op("Gather", self._scope[tensor], row) for tensor in batched}
            write_steps(assembler, [step], scope)
            outputs = [value_info(emit.op("Identity", running), np.bool_, [])]
            outputs += [value_info(scope[each], assembler.facts_of(each).dtype, None) for each in results]
        counters = [value_info(row, np.int64, []), value_info(running, np.bool_, [])]
        body = onnx.helper.make_graph(nodes, "row", counters, outputs)
        stacks = emit.op_with_outputs(len(results), "Loop", emit.reshape(self._size, []), None, body=body)
        for tensor, name, stack, shape in zip(results, names, stacks, shapes, strict=True):
            emit.nodes.append(onnx.helper.make_node("Reshape", [stack, self._whole_shape(shape)], [name], allowzero=1))
            self._scope[tensor] = name


def _for_whole_batch(
    layer: LayerRecord, operands: Sequence[Operand], batched: Sequence[bool]
) -> tuple[dict[str, Any], bool] | None:
    """The settings that change, and whether operands that have no batch axis must be given one."""
    kind, settings = layer.kind, layer.settings
    if kind in _BROADCASTING or kind is LayerType.MATRIX_MULTIPLY:
        ranks = [each.rank + (settings.get(f"op{n}") is MatrixOperation.VECTOR) for n, each in enumerate(operands)]
        least = max(ranks) if kind in _BROADCASTING else max(*ranks, 2)
        is_aligned = all(rank == least for rank, has_batch in zip(ranks, batched, strict=True) if has_batch)
        return ({}, False) if is_aligned else None
    if kind is LayerType.CONCATENATION:
        return {"axis": _after_batch(settings["axis"])}, True
    if kind is LayerType.RNN_V2 or (kind is LayerType.PLUGIN_V2 and lacks_batch_axis(settings["plugin"], operands)):
        return {}, True
    if kind is LayerType.GATHER and settings["mode"] is GatherMode.DEFAULT and not settings["num_elementwise_dims"]:
        if not batched[0] and settings["axis"] == 0:
            return {}, False
        return {"axis": settings["axis"] % operands[0].rank + 1, "num_elementwise_dims": int(batched[1])}, batched[1]
    if not any(batched[:1]) or any(batched[1:]):
        return None
    changes = _for_first_operand(layer, operands)
    return None if changes is None else (changes, False)


def _for_first_operand(layer: LayerRecord, operands: Sequence[Operand]) -> dict[str, Any] | None:
    kind, settings = layer.kind, layer.settings
    if kind in _ON_LAST_AXES:
        return {}
    if kind in (LayerType.SHAPE, LayerType.RESIZE):
        return {"first_axis": 1}
    if kind in (LayerType.REDUCE, LayerType.SOFTMAX, LayerType.TOPK):
        return {"axes": settings["axes"] << 1}
    if kind is LayerType.SCALE:
        return {"channel_axis": _after_batch(settings["channel_axis"])}
    if kind in (LayerType.QUANTIZE, LayerType.DEQUANTIZE) and operands[1].rank < 2:
        return {"axis": _after_batch(settings["axis"])}
    if kind is LayerType.SLICE and layer.input(5) is None:
        return {"axes": list(map(_after_batch, settings["axes"] or range(operands[0].rank)))}
    if kind is LayerType.SHUFFLE and layer.input(1) is None and settings["zero_is_placeholder"]:
        sizes = settings["reshape_dims"]
        orders = {name: _batch_first(settings[name]) for name in ("first_transpose", "second_transpose")}
        return {**orders, "reshape_dims": None if sizes is None else [0, *sizes]}
    return None


def _after_batch(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def _batch_first(permutation: Iterable[int]) -> list[int]:
    return [0, *(axis + 1 for axis in permutation)]
