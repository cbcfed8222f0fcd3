"""Unrolling recurrent layers in time. Each step works on [batch, features, 1, 1], so that its products are Convs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from stoker.dla.network import PlanLayer, PlanTensor
from stoker.dla.rewrites.draft import Draft, rewrite

# Each step takes some fifteen layers; a longer sequence makes a graph too large to be worth compiling.
_MOST_STEPS = 64
_PLAIN_ATTRIBUTES = {"hidden_size", "direction", "linear_before_reset"}


@dataclass(frozen=True)
class _Cell:
    """One direction. The weights and biases have one entry for each gate, in ONNX's order."""

    draft: Draft
    input_weights: np.ndarray
    state_weights: np.ndarray
    input_biases: np.ndarray
    state_biases: np.ndarray

    def of_input(self, gate: int, x: PlanTensor) -> PlanTensor:
        return self.draft.add("Conv", x, self.input_weights[gate], self.input_biases[gate])

    def of_state(self, gate: int, hidden: PlanTensor) -> PlanTensor:
        return self.draft.add("Conv", hidden, self.state_weights[gate], self.state_biases[gate])

    def gate(self, activation: str, gate: int, x: PlanTensor, hidden: PlanTensor) -> PlanTensor:
        return self.draft.add(activation, self.draft.add("Add", self.of_input(gate, x), self.of_state(gate, hidden)))

    def step(self, x: PlanTensor, state: Sequence[PlanTensor]) -> list[PlanTensor]:
        add, layer, hidden = self.draft.add, self.draft.layer, state[0]
        if layer.op == "RNN":
            return [self.gate("Tanh", 0, x, hidden)]
        if layer.op == "LSTM":
            admit, emit, keep = (self.gate("Sigmoid", gate, x, hidden) for gate in range(3))
            cell = add("Add", add("Mul", keep, state[1]), add("Mul", admit, self.gate("Tanh", 3, x, hidden)))
            return [add("Mul", emit, add("Tanh", cell)), cell]
        update, reset = (self.gate("Sigmoid", gate, x, hidden) for gate in range(2))
        if layer.attributes.get("linear_before_reset"):
            candidate = add("Tanh", add("Add", self.of_input(2, x), add("Mul", reset, self.of_state(2, hidden))))
        else:
            candidate = self.gate("Tanh", 2, x, add("Mul", reset, hidden))
        return [add("Add", candidate, add("Mul", update, add("Sub", hidden, candidate)))]


def _cell(layer: PlanLayer, draft: Draft, direction: int) -> _Cell:
    weights, recurrence = (cast(np.ndarray, layer.constant(index))[direction] for index in (1, 2))
    hidden, given = recurrence.shape[1], layer.constant(3)
    biases = (np.zeros(2 * len(weights)) if given is None else given[direction]).reshape(2, -1, hidden)
    kernels = [matrix.reshape(-1, hidden, matrix.shape[1], 1, 1) for matrix in (weights, recurrence)]
    return _Cell(draft, kernels[0], kernels[1], biases[0], biases[1])


def _rows(draft: Draft, x: PlanTensor) -> Sequence[PlanTensor]:
    """The slices of a [count, batch, features] tensor, each as [batch, features, 1, 1]."""
    count, batch, features = x.shape
    columns = draft.adapt("Transpose", draft.reshape(x, (count, batch, features, 1)), perm=[1, 2, 0, 3])
    return draft.split(columns, 2, [1] * count) if count > 1 else [columns]


def _stacked(draft: Draft, rows: Sequence[PlanTensor]) -> PlanTensor:
    """The inverse of `_rows`."""
    batch, features = rows[0].shape[:2]
    joined = draft.adapt("Concat", *rows, axis=1) if len(rows) > 1 else rows[0]
    return draft.adapt("Transpose", draft.reshape(joined, (batch, len(rows), features, 1)), perm=[1, 0, 2, 3])


@rewrite("RNN", "GRU", "LSTM")
def unroll_in_time(layer: PlanLayer, draft: Draft) -> list[PlanTensor] | None:
    lengths, *initial, peepholes = (*layer.inputs, *[None] * 5)[4:8]
    unusual = any(value and key not in _PLAIN_ATTRIBUTES for key, value in layer.attributes.items())
    computed_weights = any(tensor in layer.variables for tensor in layer.inputs[1:4])
    if unusual or computed_weights or lengths or peepholes or layer.x.shape[0] > _MOST_STEPS:
        return None
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = backwards[layer.attributes.get("direction", "forward")]
    steps = _rows(draft, layer.x)
    given = [tensor and _rows(draft, tensor) for tensor in initial[: 2 if layer.op == "LSTM" else 1]]
    outputs, finals = {}, []
    for direction, backward in enumerate(directions):
        cell = _cell(layer, draft, direction)
        # The DLA takes no constant as a layer's input, so a state of zeros is computed from the first step.
        zeros = draft.add("Conv", steps[0], np.zeros_like(cell.input_weights[0]))
        state = [rows[direction] if rows else zeros for rows in given]
        for time in sorted(range(len(steps)), reverse=backward):
            state = cell.step(steps[time], state)
            outputs[time, direction] = state[0]
        finals.append(state)
    sequence = [outputs[key] for key in sorted(outputs)]
    return [_stacked(draft, rows) for rows in (sequence, *zip(*finals, strict=True))]
