"""Finds the first source node that goes wrong, why it does, and what cures it."""

from __future__ import annotations

import io
import math
import shlex
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stoker.ir.dtypes import FLOAT16, HALVES, Array
from stoker.onnx.writing import value_info
from stoker.optimize.precision_ranges import FP16_MAX
from stoker.runtime import Engine
from stoker.runtime.comparison import channel_error, norm_error, peak
from stoker.runtime.engine_file import save_atomically
from stoker.verification.reference import names_read
from stoker.verification.replay import Observation, Replay, nodes_behind
from stoker.verification.report import Fault

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "ConvInteger", "MatMulInteger")
_WITHOUT_ARITHMETIC = ("Constant", "Shape", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_HEALTHY_ERROR = {"fp32": 2e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.2, "fp8": 0.2}
"""The most relative L2 error that one sound layer adds."""


@dataclass(frozen=True)
class _Suspect:
    observation: Observation
    error: float
    precision: str

    @property
    def is_broken(self) -> bool:
        return not self.error <= _HEALTHY_ERROR[self.precision]


def _name(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type}_{next(filter(None, node.output), '')}"


def _suspect(item: Observation, want: Array, engine_precision: str) -> _Suspect:
    got = item.array
    error = channel_error(got, want, by_norm=True)[0] if got.shape == want.shape else math.inf
    # An engine rounds in places that have no name, such as on the way into a multiplier.
    precisions = [item.precision, engine_precision, "fp16" if item.stored in HALVES else "fp32"]
    precisions += ["int8"] if item.stored.itemsize == 1 else []
    return _Suspect(item, error, max(precisions, key=lambda precision: _HEALTHY_ERROR.get(precision, 0)))


def diagnose(model: onnx.ModelProto, engine: Engine, found: Replay) -> Fault | None:
    """The first layer that errs more than its precision explains, or failing that the one that errs most."""
    precision = "int8" if "weight_type" in engine.header else engine.header["precision"]
    suspects = [_suspect(item, found.expected[name], precision) for name, item in found.observations.items()]
    if not suspects:
        return None
    suspect = next((each for each in suspects if each.is_broken), None) or max(suspects, key=lambda each: each.error)
    return _Examination(model.graph, found, suspect, engine.header.get("pins", {})).fault()


class _Examination:
    def __init__(self, graph: onnx.GraphProto, found: Replay, suspect: _Suspect, pinned: Iterable[str]) -> None:
        self._graph, self._found, self._suspect, self._pinned = graph, found, suspect, set(pinned)
        self._tensor = suspect.observation.name
        behind = nodes_behind(graph, self._tensor, found.given)
        self._nodes = [node for node in behind if self._computes(node)] or behind[-1:]
        self._main = next((node for node in self._nodes[::-1] if node.op_type in _PRODUCTS), self._nodes[-1])

    def fault(self) -> Fault:
        return self._invalid_input() or self._overflow() or self._saturation() or self._inexact()

    def _computes(self, node: onnx.NodeProto) -> bool:
        """Whether a node works on the tensor's elements, and does not just arrange them or work out a shape."""
        is_sizing = self._value(self._tensor).dtype != np.int64 and self._value(node.output[0]).dtype == np.int64
        return node.op_type not in _WITHOUT_ARITHMETIC and not is_sizing

    def _fault(self, node: onnx.NodeProto, cause: str, detail: str, cure: str) -> Fault:
        return Fault(_name(node), node.op_type, self._tensor, tuple(map(_name, self._nodes)), cause, detail, cure)

    def _value(self, name: str) -> Array:
        return self._found.expected.get(name, self._found.given.get(name, np.zeros(0)))

    def _readers(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        wanted = set(names)
        return [node for node in self._graph.node if not wanted.isdisjoint(node.input)]

    def _invalid_input(self) -> Fault | None:
        if not np.isnan(self._value(self._tensor).astype(np.float64)).any():
            return None
        nodes = (n for n in self._nodes if any(np.isnan(self._value(x).astype(np.float64)).any() for x in n.output))
        detail = "It gives NaN in onnxruntime too, so the model or its inputs are at fault, and not the engine."
        return self._fault(next(nodes, self._main), "invalid input", detail, "Give real inputs with --input NAME=FILE.")

    def _overflow(self) -> Fault | None:
        observation = self._suspect.observation
        is_half = observation.stored == FLOAT16 or self._suspect.precision in ("fp16", "int8", "fp8") or self._pinned
        if not is_half or not self._suspect.is_broken:
            return None
        names = dict.fromkeys(name for node in self._nodes for name in (*node.input, *node.output))
        large = [name for name in names if self._value(name).dtype.kind == "f" and peak(self._value(name)) > FP16_MAX]
        if not large or (np.isfinite(observation.array).all() and self._suspect.error < 0.5):
            return None
        writers = [node for node in self._nodes if not set(large).isdisjoint(node.output)]
        node = (writers or [node for node in self._nodes if large[0] in node.input])[0]
        name = next(name for name in (*node.output, *node.input) if name in large)
        detail = f"The tensor '{name}' reaches {peak(self._value(name)):.3g}, and FP16 ends at {FP16_MAX:.0f}."
        cure = _pinning([*self._nodes, *self._readers(large)])
        if _name(node) not in self._pinned:
            cure = f"Build with samples (--calibration FOLDER), which keep such tensors in float32. Or: {cure}"
        return self._fault(node, "overflow", detail, cure)

    def _saturation(self) -> Fault | None:
        observation, want = self._suspect.observation, self._value(self._tensor)
        if observation.encoding is None or want.shape != observation.array.shape:
            return None
        low, high = observation.encoding.bounds(want.shape)
        if norm_error(np.clip(want, low, high), want) < norm_error(observation.array, want) / 2:
            return None
        detail = (
            f"The tensor '{self._tensor}' reaches {peak(want):.3g}, but its 8-bit range ends at "
            f"{max(peak(low), peak(high)):.3g}, so {np.mean((want < low) | (want > high)):.1%} of it is clipped."
        )
        cure = "Calibrate again on samples like these inputs (--calibration FOLDER), or widen that tensor's range."
        return self._fault(self._main, "saturation", detail, f"{cure} Or: {_pinning(self._readers([self._tensor]))}")

    def _inexact(self) -> Fault:
        suspect, observation, want = self._suspect, self._suspect.observation, self._value(self._tensor)
        detail = f"From the same inputs, '{self._tensor}' has a relative L2 error of {suspect.error:.2g}"
        if observation.array.shape != want.shape:
            detail = f"'{self._tensor}' has shape {list(observation.array.shape)}, not {list(want.shape)}"
        is_coarse = observation.encoding is not None and observation.encoding.step > peak(want) / 16
        if (
            suspect.is_broken
            and not is_coarse
            and not (suspect.precision in ("int8", "fp8") and observation.encoding is None)
        ):
            cure = (
                "Check that the engine was built from this very model. If it was, a kernel is wrong: build with "
                "--optimization-level 0 to choose others, and report it with the model that --save-fault writes."
            )
            return self._fault(
                self._main, "wrong result", f"{detail}, which {suspect.precision} does not explain.", cure
            )
        if is_coarse:
            detail += f": its 8-bit range is far wider than its values, which reach {peak(want):.3g}."
        else:
            detail += "." if suspect.is_broken else ", the most of any layer. No layer is broken, but errors add up."
        cure = _pinning([*self._nodes, *(self._readers([self._tensor]) if observation.encoding else ())])
        if suspect.precision == "fp32":
            cure = "The model magnifies float32's own rounding. Allow more with --tolerance."
        else:
            cure = f"{cure} Or let --precision auto choose, with --calibration FOLDER."
        return self._fault(self._main, "rounding", detail, cure)


def _pinning(nodes: Sequence[onnx.NodeProto]) -> str:
    pins = (f"--pin {shlex.quote(f'{name}=fp32')}" for name in dict.fromkeys(map(_name, nodes)))
    return f"Build with {' '.join(pins)} (layer_precisions= in Python)."


def save_fault(model: onnx.ModelProto, found: Replay, fault: Fault, path: Path) -> None:
    """Write the faulty layer as a model of its own, and beside it the inputs that it had, as an .npz file."""
    nodes = nodes_behind(model.graph, fault.tensor, found.given)
    read = {name for node in nodes for name in names_read(node)}
    inputs = {name: array for name, array in found.given.items() if name in read}
    result = found.expected[fault.tensor]
    graph = onnx.helper.make_graph(
        nodes,
        f"the fault at {fault.node}",
        [value_info(name, array.dtype, array.shape) for name, array in inputs.items()],
        [value_info(fault.tensor, result.dtype, result.shape)],
        [tensor for tensor in model.graph.initializer if tensor.name in read],
    )
    small = onnx.helper.make_model(
        graph, opset_imports=model.opset_import, functions=model.functions, ir_version=max(model.ir_version, 4)
    )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        # `numpy.savez` takes names as keywords, of which it reserves some.
        for name, array in inputs.items():
            with files.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, array)
    save_atomically(path, [small.SerializeToString()])
    save_atomically(path.with_name(f"{path.stem}.inputs.npz"), [archive.getvalue()])
