"""What an engine's header says of its tensors and layers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.ir.sizes import Size, Symbol
from stoker.loops.buffers import Buffer, Storage
from stoker.loops.steps import Layer
from stoker.plan.lifetimes import launched_buffers
from stoker.plan.memory import hinted_value
from stoker.runtime.tables import TensorInfo


def _axes(shape: Sequence[Size]) -> tuple[int | str, ...]:
    return tuple(extent if isinstance(extent, int) else repr(extent) for extent in shape)


def tensor_info(buffer: Buffer) -> TensorInfo:
    return TensorInfo(buffer.name, buffer.dtype, _axes(buffer.shape))


def describe_tensor(tensor: TensorInfo) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}


def describe_layers(layers: Sequence[Layer], hints: Mapping[Symbol, int]) -> list[dict[str, Any]]:
    """Amounts, and the tactic named first, are those of the sizes that the engine was tuned for."""
    known: dict[Buffer, list[TensorInfo]] = {}
    hinted: dict[Size, int] = {}

    def amount(size: Size) -> int:
        if size not in hinted:
            hinted[size] = hinted_value(size, hints)
        return hinted[size]

    described: list[dict[str, Any]] = []
    writers: dict[Buffer, list[int]] = {}
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, layer in enumerate(layers):
        choices = [choice for choice in layer.choices if not choice.runner_up]
        choice = next((choice for choice in choices if amount(choice.guard.condition)), choices[-1])
        buffers = list(dict.fromkeys(launched_buffers(choice.launches)))
        outputs: dict[Buffer, list[TensorInfo]] = {}
        for tensor in layer.tensors:
            buffer = tensor.placement.buffer
            name = tensor.names[0] if tensor.names else buffer.name
            outputs.setdefault(buffer, []).append(TensorInfo(name, buffer.dtype, _axes(tensor.placement.shape)))
        known.update((buffer, [tensor_info(buffer)]) for buffer in buffers if buffer.storage is Storage.INPUT)
        inputs = [known[buffer][0] for buffer in buffers if buffer in known and buffer not in outputs]
        known.update(outputs)
        after = sorted({writer for buffer in buffers if buffer not in outputs for writer in writers.get(buffer, ())})
        for buffer in outputs:
            writers.setdefault(buffer, []).append(number)
        for buffer in buffers:
            spans[buffer] = spans.get(buffer, (number,))[0], number
        described.append(
            {
                "name": f"{layer.name} [DLA, emulated]" if layer.origin.pins.device == "DLA" else layer.name,
                **({"device": "DLA, emulated"} if layer.origin.pins.device == "DLA" else {}),
                "kind": layer.kind,
                "precision": layer.precision,
                "nodes": list(layer.origin.nodes),
                "after": after,
                "tactic": choice.tactic,
                "tactics": [each.tactic for each in choices],
                "runners_up": [each.tactic for each in layer.choices if each.runner_up],
                **({"cliff": layer.cliff} if layer.cliff else {}),
                "kernels": len(choice.launches),
                "inputs": list(map(describe_tensor, inputs)),
                "outputs": [describe_tensor(tensor) for tensors in outputs.values() for tensor in tensors],
                "operations": amount(layer.operations),
                "bytes": sum(amount(buffer.nbytes) for buffer in buffers),
                "weight_bytes": sum(amount(buffer.nbytes) for buffer in buffers if buffer.storage is Storage.WEIGHT),
            }
        )
    changes = [0] * (len(layers) + 1)
    for buffer, (first, last) in spans.items():
        if buffer.storage is not Storage.WEIGHT:
            changes[first] += amount(buffer.nbytes)
            changes[last + 1] -= amount(buffer.nbytes)
    for description, live in zip(described, itertools.accumulate(changes), strict=False):
        description["live_bytes"] = live
    return described
