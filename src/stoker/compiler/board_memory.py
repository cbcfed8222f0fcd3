"""How much of a board's memory an engine needs. The CPU and the GPU share it."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.runtime import Engine
from stoker.runtime.host import byte_count, describe_bytes
from stoker.targets.boards import BOARDS


@dataclass(frozen=True)
class BoardMemory:
    """In bytes, for one context at the usual shapes. `tensors` counts the inputs, and the outputs of known size."""

    board: str
    weights: int
    working: int
    tensors: int
    code: int
    dla: int
    """An estimate of TensorRT's copy of the DLA's weights."""
    has: int

    @property
    def needs(self) -> int:
        return self.weights + self.working + self.tensors + self.code + self.dla

    def __str__(self) -> str:
        parts = {
            "weights": self.weights,
            "working memory": self.working,
            "inputs and outputs": self.tensors,
            "code": self.code,
            "the DLA's weights": self.dla,
        }
        listed = ", ".join(f"{describe_bytes(count)} for {what}" for what, count in parts.items() if count)
        advice = " That does not fit: use a lower precision or smaller shapes." * (self.needs > self.has)
        return (
            f"On {self.board} it needs {describe_bytes(self.needs)} of the board's {describe_bytes(self.has)} "
            f"({self.needs / self.has:.1%}): {listed}. The system and CUDA take their own share.{advice}"
        )


def board_memory(engine: Engine) -> list[BoardMemory]:
    """For each board among its targets, on the device that it will use there."""
    header, found = engine.header, {}
    shapes = engine._usual_shapes()
    shapes |= {x.name: tuple(map(int, x.shape)) for x in engine.outputs if all(isinstance(n, int) for n in x.shape)}
    tensors = sum(byte_count(x.dtype, shapes[x.name]) for x in (*engine.inputs, *engine.outputs) if x.name in shapes)
    # The ONNX files hold float32, and the DLA 16 or 8 bits.
    dla = sum(count for _, count in header.get("attachments", {}).values()) // (
        4 if header["precision"] == "int8" else 2
    )
    for target in sorted(header["targets"], key=lambda each: each["device"] == "cuda"):
        if (name := target["name"]) in BOARDS:
            memory, has = target["memory"], BOARDS[name].memory_gib << 30
            found[name] = BoardMemory(name, memory["weights"], memory["arena"] or 0, tensors, memory["code"], dla, has)
    return list(found.values())
