"""RNN, GRU and LSTM. One GEMM projects the inputs of all steps and directions, and one Loop takes the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.errors import ModelError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import INT64, working_dtype
from stoker.ir.graph import Value
from stoker.ir.sizes import Size
from stoker.onnx.attributes import forwarded
from stoker.onnx.registry import default_values, find_operator, onnx_op

Activation = Callable[[Value], Value]

_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")
_ACTIVATION_OPSET = 22


@dataclass(frozen=True)
class _Shared:
    """What all steps share. The directions run side by side, along the first axis of every tensor.

    `weights` is `[directions, hidden, gates * hidden]`.
    """

    weights: Value
    bias: Value
    activations: Sequence[Sequence[Activation]]
    clip: float | None

    def gates(self, x: Value) -> list[Value]:
        hidden = self.weights.shape[1]
        count = x.shape[-1] // hidden
        assert isinstance(count, int)
        return [shaping.narrow(x, -1, gate * hidden, hidden) for gate in range(count)]

    def activate(self, which: int, x: Value, *, clips: bool = True) -> Value:
        x = functions.clip(x, -self.clip, self.clip) if clips and self.clip is not None else x
        first, last = (self.activations[direction][which](x) for direction in (0, -1))
        return first if first is last else functions.where(shaping.iota((2, 1, 1), 0) < 1, first, last)


Cell = Callable[[_Shared, Value, Sequence[Value]], Sequence[Value]]
"""From a step's projected input and the state to the next state, whose first part is the output."""


def _activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    if name.lower() in ("affine", "scaledtanh"):
        alpha, beta = next(alphas, 0.0), next(betas, 0.0)
        return (lambda x: x * alpha + beta) if name.lower() == "affine" else lambda x: functions.tanh(x * beta) * alpha
    spelt = {known.lower(): known for known in _ACTIVATIONS}.get(name.lower(), "")
    operator = find_operator("", spelt, _ACTIVATION_OPSET)
    if operator is None:
        raise ModelError(f"its activation '{name}' is unknown")
    defaults = default_values("", spelt, _ACTIVATION_OPSET)
    given = {
        key: next(supply, defaults[key]) for key, supply in (("alpha", alphas), ("beta", betas)) if key in defaults
    }
    return lambda x: operator.call([x], given, defaults)[0]


@forwarded
def _recur(
    cell: Cell,
    gates: int,
    default_activations: Sequence[str],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    keeps_hidden_bias: bool = False,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> list[Value]:
    x, w, r, bias, lengths = operands
    senses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(direction)
    if senses is None or x.rank != 3 or r.rank != 3:
        raise ModelError(
            f"it cannot run in direction '{direction}' over shape {list(x.shape)} with R of {list(r.shape)}"
        )
    dtype, wide = x.dtype, working_dtype(x.dtype)
    x = functions.cast(shaping.transpose(x, (1, 0, 2)) if layout else x, wide)
    (steps, batch, _), hidden = x.shape, hidden_size or r.shape[2]

    def prepared(given: Value | None, *shape: Size) -> Value:
        return shaping.full(shape, 0, wide) if given is None else shaping.with_shape(functions.cast(given, wide), shape)

    w, r = prepared(w, len(senses), gates * hidden, w.shape[-1]), prepared(r, len(senses), gates * hidden, hidden)
    bias = shaping.reshape(prepared(bias, len(senses), 2 * gates * hidden), (len(senses), 2, gates * hidden))
    turned = (shaping.transpose(part, (1, 0, 2)) if layout and part is not None else part for part in initial)
    state = [prepared(part, len(senses), batch, hidden) for part in turned]
    if lengths is not None:
        lengths = shaping.unsqueeze(functions.cast(shaping.with_shape(lengths, (batch,)), INT64), 1)
        lengths = functions.ensure(lengths, (lengths >= 0) & (lengths <= steps), "a sequence length is out of range")
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    chosen = [_activation(name, alphas, betas) for name in activations or [*default_activations] * len(senses)]

    directions, width, each = len(senses), gates * hidden, len(default_activations)
    input_bias, hidden_bias = (shaping.narrow(bias, 1, half, 1) for half in (0, 1))
    projected = functions.matmul(x, shaping.swap_last_axes(shaping.reshape(w, (directions * width, w.shape[-1]))))
    projected += shaping.reshape(input_bias if keeps_hidden_bias else input_bias + hidden_bias, (directions * width,))
    shared = _Shared(shaping.swap_last_axes(r), hidden_bias, [chosen[at * each :] for at in range(directions)], clip)

    def time(number: Size, count: Size) -> Size:
        """Where a direction is after so many steps."""
        return sizes.select(sizes.equal(number, 1) if directions == 2 else int(senses[0]), steps - 1 - count, count)

    def step(count: Size, before: Sequence[Value]) -> control.Round:
        shape = directions, batch, width
        own = shaping.view(projected, shape, lambda number, row, at: [time(number, count), row, number * width + at])
        after = cell(shared, own, before)
        if lengths is None:
            return control.Round(after, after[:1])
        is_live = lengths > shaping.indexed((directions, 1, 1), lambda number, *_: time(number, count))
        kept = [functions.where(is_live, new, old) for new, old in zip(after, before, strict=True)]
        return control.Round(kept, [functions.where(is_live, after[0], 0)])

    if steps == 1:
        only = step(0, state)
        last, stacked = list(only.carried), shaping.unsqueeze(only.stacked[0], 0)
    else:
        *last, stacked = control.loop(step, state, limit=steps)
    if lengths is not None:
        # onnxruntime gives an empty sequence a state of zeros, whatever it started with.
        last = [functions.where(lengths > 0, part, 0) for part in last]
    y = shaping.view(stacked, stacked.shape, lambda count, number, *at: [time(number, count), number, *at])
    if layout:
        y, last = shaping.transpose(y, (2, 0, 1, 3)), [shaping.transpose(part, (1, 0, 2)) for part in last]
    return [functions.cast(part, dtype) for part in (y, *last)]


@onnx_op("RNN", since=7)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def cell(shared: _Shared, projected: Value, state: Sequence[Value]) -> list[Value]:
        return [shared.activate(0, projected + functions.matmul(state[0], shared.weights))]

    return _recur(cell, 1, ["Tanh"], (x, w, r, bias, lengths), [initial], **attributes)


@onnx_op("GRU", since=7)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    *,
    linear_before_reset: bool,
    **attributes: Any,
) -> list[Value]:
    def cell(shared: _Shared, projected: Value, state: Sequence[Value]) -> list[Value]:
        (hidden,), size = state, shared.weights.shape[1]
        if linear_before_reset:
            recurrent = shared.gates(functions.matmul(hidden, shared.weights) + shared.bias)
        else:
            recurrent = shared.gates(functions.matmul(hidden, shaping.narrow(shared.weights, 2, 0, 2 * size)))
        *direct, candidate = shared.gates(projected)
        update, reset = (shared.activate(0, a + b) for a, b in zip(direct, recurrent, strict=False))
        if linear_before_reset:
            candidate += reset * recurrent[2]
        else:
            candidate += functions.matmul(reset * hidden, shared.gates(shared.weights)[2])
        return [(1 - update) * shared.activate(1, candidate) + update * hidden]

    operands = (x, w, r, bias, lengths)
    return _recur(
        cell, 3, ["Sigmoid", "Tanh"], operands, [initial], keeps_hidden_bias=linear_before_reset, **attributes
    )


@onnx_op("LSTM", since=7)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_hidden: Value | None = None,
    initial_memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: bool,
    **attributes: Any,
) -> list[Value]:
    def cell(shared: _Shared, projected: Value, state: Sequence[Value]) -> list[Value]:
        hidden, memory = state
        gates = shared.gates(projected + functions.matmul(hidden, shared.weights))

        def gate(which: int, seen: Value) -> Value:
            if peepholes is None:
                return shared.activate(0, gates[which])
            peephole = shared.gates(shaping.unsqueeze(peepholes, 1))[which]
            return shared.activate(0, gates[which] + functions.cast(peephole, seen.dtype) * seen)

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * shared.activate(1, gates[3])
        return [gate(1, memory) * shared.activate(2, memory, clips=False), memory]

    if peepholes is not None:
        peepholes = shaping.with_shape(peepholes, (r.shape[0], 3 * r.shape[-1]))
    state = [initial_hidden, initial_memory]
    return _recur(cell, 4, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, bias, lengths), state, **attributes)
